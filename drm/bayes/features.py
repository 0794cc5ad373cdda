"""The linear predictors as one sparse matrix: eta = offset + Z c, where c_k = lambda[multiplier_k] * u[node_k].

A *feature* k is a distinct pair of a multiplier and a node; a fixed effect has the node -1, at which u is 1. Z is free
of the parameters, and its rows are the predictors of the first row of data, then those of the second, and so on.
"""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
from scipy import sparse

from drm.arrays import Floats, Ints
from drm.derivatives import Derivatives, positions
from drm.laplace.layout import Layout, Part
from drm.laplace.marginal import row_density


class Features:
    def __init__(self, layout: Layout) -> None:
        self.layout, self.description = layout, layout.description
        families = [part.responses[0].family for part in layout.parts]
        self.predictors = list(dict.fromkeys(name for family in families for name in family.predictors))
        self.shape = self.description.size, len(self.predictors)
        # For each part, its rows and its predictors.
        self.rows = [np.concatenate([response.rows for response in part.responses]) for part in layout.parts]
        self.columns = [np.array([self.predictors.index(name) for name in family.predictors]) for family in families]
        self.offset = np.zeros(self.shape)
        entries = [entry for part, columns in zip(layout.parts, self.columns) for entry in self._entries(part, columns)]
        place, key, z = (np.concatenate([np.empty(0, int), *(entry[at] for entry in entries)]) for at in range(3))
        keys, feature = np.unique(key, return_inverse=True)
        self.node, self.multiplier = keys // layout.multipliers.size - 1, keys % layout.multipliers.size
        self.matrix = sparse.csr_array((z, (place, feature)), shape=(self.offset.size, len(keys)), dtype=float)

    def _entries(self, part: Part, columns: Ints) -> Iterator[tuple[Ints, Ints, Floats]]:
        """Unpack the bundles of the Laplace path."""
        rows, real = part.rows, part.bundles.real
        bundle, places = np.repeat(np.arange(len(rows.run)), np.diff(rows.steps)), part.places[real]
        self.offset[places[:, None], columns] = rows.offset[:, real].T
        for z, multiplier, predictor, slot in zip(rows.z, rows.multiplier, rows.predictor, rows.slot):
            node = (rows.nodes[rows.run, slot] if slot >= 0 else np.full(rows.run.shape, -1)).astype(np.int64)
            key, used = ((node + 1) * self.layout.multipliers.size + multiplier)[bundle][real], z[real] != 0
            yield places[used] * self.shape[1] + columns[predictor], key[used], z[real][used]

    @cached_property
    def entries(self) -> tuple[Ints, Ints, Ints, Floats]:
        """The row, predictor, feature and value of each entry of Z that meets a node."""
        cells = self.matrix.tocoo()
        random = self.node[cells.col] >= 0
        return *np.divmod(cells.row[random], self.shape[1]), cells.col[random], cells.data[random]

    def values(self, theta: Floats, u: Floats) -> Floats:
        """c."""
        return self.layout.multipliers.at(theta).values[self.multiplier] * np.append(u, 1.0)[self.node]

    def eta(self, c: Floats) -> Floats:
        return self.offset + (self.matrix @ c).reshape(self.shape)

    def densities(self, copies: int = 1) -> list[Derivatives]:
        """The density of each part, for its rows in their own order, repeated `copies` times."""
        orders = (np.tile(np.arange(len(rows)), copies) for rows in self.rows)
        return [
            row_density(part._replace(bundles=part.bundles._replace(row=row, real=row >= 0)), self.description.weights)
            for part, row in zip(self.layout.parts, orders)
        ]

    def derivatives(self, densities: list[Derivatives], eta: Floats, order: int) -> list[Floats]:
        """Each row's weighted log density and its derivatives up to `order`, at eta (copies, rows, predictors)."""
        results = [np.zeros((*eta.shape[:2], *(self.shape[1],) * k)) for k in range(order + 1)]
        for density, rows, columns in zip(densities, self.rows, self.columns):
            own = eta[:, rows[:, None], columns]
            table = density.at(own.reshape(-1, len(columns)).T, max(order, 1)).reshape(*own.shape[:2], -1)
            for k, result in enumerate(results):
                result[:, *np.ix_(rows, *[columns] * k)] = table[..., positions(len(columns), k)]
        return results
