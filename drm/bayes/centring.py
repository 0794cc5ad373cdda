"""Effects that are centred as far as the data warrant, for each level and at each value of the parameters.

Near the MAP fit the log-likelihood is about quadratic in the features c: linear'c - c'Gc / 2. Under that stand-in,
u given theta is normal with the precision H(theta) = Q + A'GA = L L' and the mean H^-1 s. So the sampler moves z, with

    u = H(theta)^-1 s(theta) + L(theta)'^-1 z.

A level without information keeps H = Q and is non-centred; one with much is centred; and z is nearly standard normal
whatever the SDs are, which removes the funnels. It is a change of variables with the Jacobian 1 / |L|, and the density
is the model's own, so the stand-in decides the speed of sampling and never its result.
"""

from copy import copy
from typing import Self

import numpy as np
import qdldl
from scipy import sparse

from drm.arrays import Array, Floats, Ints
from drm.bayes import sweeps
from drm.bayes.features import Features
from drm.derivatives import Derivatives
from drm.effects.factor import FUNCTIONS
from drm.effects.parameters import namespace
from drm.lanes import LANES
from drm.laplace.marginal import Marginal, Point

CROSSING = 100  # operations for each row, past which the factor of H ignores how different fields overlap


class Centred:
    """The joint log density of the responses and z. It holds work arrays, so each thread takes a `copy`."""

    note = "The effects were centred level by level, as far as the data warrant."
    work: sweeps.Work
    densities: list[Derivatives]
    chunks: Floats  # of all the densities, end to end

    def __init__(self, marginal: Marginal, point: Point) -> None:
        layout, features = marginal.layout, Features(marginal.layout)
        self.marginal, self.features, self.size = marginal, features, layout.size
        linear, gram = _stand_in(marginal, features, point)
        in_prior = np.concatenate([np.empty(0, int), *(places.ravel() for places in layout.priors.values())])
        prior_cells = layout.pattern.rows[in_prior], layout.pattern.columns[in_prior]
        self.precision, self.in_prior = point.precision[in_prior], in_prior

        first, second = features.node[gram.row], features.node[gram.col]
        both = (second >= 0) & (first >= second)
        self.rank, start, row = _fill(self.size, *np.hstack([prior_cells, (first[both], second[both])]))
        rank = np.append(self.rank, self.size)
        keys = np.repeat(np.arange(self.size), np.diff(start)) * self.size + row

        def place(i: Ints, j: Ints) -> Ints:
            return np.searchsorted(keys, np.minimum(rank[i], rank[j]) * self.size + np.maximum(rank[i], rank[j]))

        # An entry of G between a node's feature and a fixed one moves the score, and not H.
        target = np.where(both, place(first, second), len(row) + rank[first])
        kept = both | (second < 0)
        pairs = np.column_stack([features.multiplier[gram.row], features.multiplier[gram.col], target])[kept]
        pairs, curvature = _merged(pairs, np.where(both, gram.data, -gram.data)[kept])

        cells, places = self._places()
        matrix, multipliers = features.matrix[cells], layout.multipliers
        arrays = {
            "product": np.where(multipliers.product < 0, multipliers.atoms, multipliers.product),
            "multiplier": features.multiplier,
            "node": rank[features.node],
            "z_start": matrix.indptr,
            "z_feature": matrix.indices,
            "places": places,
            "pairs": pairs,
            "prior": np.column_stack([*(rank[each] for each in prior_cells), place(*prior_cells)]),
            "row": row,
        }
        self.tables = sweeps.Tables(
            constant=multipliers.constant,
            z_value=matrix.data,
            offset=features.offset.ravel()[cells],
            linear=linear,
            curvature=curvature,
            start=start.astype(np.int64),
            **{name: np.ascontiguousarray(array, np.uint32) for name, array in arrays.items()},  # spares sign checks
        )

    def _places(self) -> tuple[Ints, Ints]:
        """The rows of Z that a density reads, and where they lie in the densities' chunks and tables, end to end."""
        cells, places, first = [], [], np.zeros(2, int)
        for density, rows, columns in zip(self.features.densities(), self.features.rows, self.features.columns):
            chunk, lane = np.divmod(np.arange(len(rows))[:, None, None], LANES)
            widths, column = np.array([density.chunks.shape[1], len(columns) + 1]), np.arange(len(columns))[:, None]
            cells.append((rows[:, None] * self.features.shape[1] + columns).ravel())
            places.append((first + (chunk * widths + column + [0, 1]) * LANES + lane).reshape(-1, 2))
            first = first + len(density.chunks) * widths * LANES
        return np.concatenate(cells), np.concatenate(places)

    def copy(self) -> Self:
        own, tables = copy(self), self.tables
        own.work = sweeps.Work(*map(np.ones, (len(tables.constant), len(tables.row) + self.size + 1, self.size + 1)))
        own.densities = self.features.densities()
        own.chunks = np.concatenate([density.chunks.ravel() for density in own.densities])
        ends = np.cumsum([density.chunks.size for density in own.densities])
        for density, piece in zip(own.densities, np.split(own.chunks, ends)):
            density.chunks = piece.reshape(density.chunks.shape)
            density.chunks[-1, -1, density.rows % LANES or LANES :] = 0  # the weights of the lanes left over
        return own

    def inputs(self, theta: Array) -> Array:
        """The atoms of the covariance factors, in NumPy or JAX. They begin with theta itself."""
        xp, table = namespace(theta), self.marginal.layout.multipliers
        pieces, at = [theta], len(theta)
        x = table.origin[at:] + (theta[table.index[at:]] * table.weight[at:]).sum(1)
        for function, which in table.functions:
            pieces += [x[at - len(theta) : which.start - len(theta)]] * (at < which.start)
            pieces.append(FUNCTIONS[function].value(x[which.start - len(theta) : which.stop - len(theta)], xp))
            at = which.stop
        return xp.concatenate([*pieces, x[at - len(theta) :]])

    def _prior(self, theta: Floats) -> tuple[Floats, float]:
        if not self.marginal.shaped:
            return self.precision, 0.0
        with np.errstate(all="ignore"):
            precision, constant = self.marginal.prior(theta)
        return precision[self.in_prior], constant

    def __call__(self, inputs: Floats, result: Floats) -> None:
        """For inputs = (atoms, z), write the log density, up to a constant, and then its gradient."""
        q, value = self._prior(inputs)
        value += sweeps.forward(self.tables, self.work, inputs, q, self.chunks)
        tables = [density(1) for density in self.densities]
        result[0] = sum((table[:, 0].sum() for table in tables), value)
        table = tables[0].ravel() if len(tables) == 1 else np.concatenate([table.ravel() for table in tables])
        q_bar = np.zeros(len(q) if self.marginal.shaped else 0)
        sweeps.backward(self.tables, self.work, inputs, q, table, result[1:], q_bar)
        for field in self.marginal.shaped if np.isfinite(result[0]) else ():
            assert field.shape is not None
            layout, by_place = self.marginal.layout, np.bincount(self.in_prior, q_bar)
            at = layout.outer.slices[field.shape.name].start
            values, logdet = field.source.slopes(inputs[at])[0]
            result[1 + at] += values @ by_place[layout.priors[field.name]].sum(1) + field.factor.rank * logdet / 2

    def nodes(self, theta: Floats, z: Floats, rng: np.random.Generator) -> Floats:
        """u, in the order of the layout."""
        inputs = np.concatenate([self.inputs(theta), z])
        sweeps.forward(self.tables, self.work, inputs, self._prior(theta)[0], self.chunks)
        return self.work.u[self.rank]


def _stand_in(marginal: Marginal, features: Features, point: Point) -> tuple[Floats, sparse.coo_array]:
    """`linear`, and the rows of G that belong to features with a node."""
    c, rows = features.values(point.theta, point.u), features.shape[0]
    _, first, second = (d[0] for d in features.derivatives(features.densities(), features.eta(c)[None], 2))
    information = sparse.bsr_array((_semidefinite(-second, features), np.arange(rows), np.arange(rows + 1)))
    random = features.matrix @ sparse.diags_array(1.0 * (features.node >= 0))
    gram = sparse.coo_array(random.T @ (information.tocsr() @ features.matrix))
    if marginal.pattern.cost > CROSSING * max(rows, 1000):
        field = np.full(marginal.layout.size + 1, -1)
        for at, nodes in enumerate(marginal.layout.nodes.values()):
            field[nodes] = at
        own, other = field[features.node[gram.row]], field[features.node[gram.col]]
        kept = (own == other) | (other < 0)
        gram = sparse.coo_array((gram.data[kept], (gram.row[kept], gram.col[kept])), shape=gram.shape)
    return random.T @ first.ravel() + gram @ c, gram


def _semidefinite(information: Floats, features: Features) -> Floats:
    """Each row's information, made semi-definite among the predictors with effects so that H always has a factor.

    It is indefinite mostly through the terms that join a location to a scale, and those have mean 0.
    """
    random = np.unique(features.entries[1])
    cells = np.ix_(np.arange(len(information)), random, random)
    if not len(random) or np.linalg.eigvalsh(information[cells]).min() >= 0:
        return information
    locations = {dpar for response in features.description.responses for dpar in response.family.locations}
    is_location = np.array([features.predictors[k] in locations for k in random])
    values, vectors = np.linalg.eigh(information[cells] * (is_location == is_location[:, None]))
    information[cells] = vectors * values.clip(0)[:, None] @ vectors.swapaxes(1, 2)
    return information


def _fill(size: int, i: Ints, j: Ints) -> tuple[Ints, Ints, Ints]:
    """Each node's rank in a fill-reducing order, and the columns of the factor of a matrix with these cells."""
    if not size:
        return np.empty(0, int), np.zeros(1, int), np.empty(0, int)
    upper = sparse.csc_matrix((np.ones(len(i)), (np.minimum(i, j), np.maximum(i, j))), shape=(size, size))
    upper.setdiag(upper.sum() + 1)
    lower, _, order = qdldl.Solver(upper, upper=True).factors()
    lower.data[:] = 1
    whole = sparse.csc_array(lower + sparse.eye_array(size)).sorted_indices()
    return np.argsort(order), whole.indptr, whole.indices


def _merged(pairs: Ints, values: Floats) -> tuple[Ints, Floats]:
    """Equal rows of `pairs` once, with their values summed, in the order of their places."""
    order = np.lexsort(pairs.T)
    pairs, values = pairs[order], values[order]
    new = np.flatnonzero(np.append(True, (pairs[1:] != pairs[:-1]).any(axis=1))[: len(pairs)])
    return pairs[new], np.add.reduceat(values, new)
