"""A model description as the arrays that the row loops read."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from drm.arrays import Floats, Ints
from drm.derivatives import positions
from drm.description import Description, Response
from drm.effects.block import Block, Field, Incidence
from drm.effects.factor import Atoms, CovarianceFactor
from drm.effects.parameters import Coordinates
from drm.laplace.multipliers import Multipliers
from drm.laplace.rows import Rows
from drm.sparse import Pattern


class Entries(NamedTuple):
    """Terms z * lambda[multiplier] * u[node] of one predictor, rows by width; -1 marks no term, or no node."""

    predictor: str
    z: Floats
    multiplier: Ints
    node: Ints


class Part(NamedTuple):
    """Responses that share a compiled density."""

    responses: tuple[Response, ...]
    order: Ints  # sorts their rows, taken in turn, into runs
    rows: Rows


class Layout:
    """Numbers theta and the nodes u, lists each row's entries, and finds the pattern of H.

    The coefficients of the dpars in `integrated` become nodes with a flat prior, which gives REML.
    """

    def __init__(self, description: Description, integrated: Collection[str] = ()) -> None:
        self.description = description
        flat = {description.regressions[dpar].parameter.name for dpar in integrated}
        parameters = description.coordinates.parameters.values()
        self.outer = Coordinates(p for p in parameters if p.name not in flat)
        self.flat = Coordinates(p for p in parameters if p.name in flat)
        self.size = self.flat.size
        self.nodes: dict[str, Ints] = {}  # for each field, nodes by rank
        for field in description.fields:
            first, self.size = self.size, self.size + field.source.nodes * field.factor.rank
            self.nodes[field.name] = np.arange(first, self.size).reshape(-1, field.factor.rank)

        self.multipliers = Multipliers(self.outer)
        entries = [*self._fixed(), *self._cutpoints()]
        entries += [own for block in description.blocks for own in self._random(block)]
        self.multipliers.finish()

        sharing: dict[object, list[Response]] = {}
        for response in description.responses:
            sharing.setdefault((response.family.kernel, response.family.predictors), []).append(response)
        parts = [self._part(tuple(responses), entries) for responses in sharing.values()]

        priors = [self._prior_cells(field) for field in description.fields]
        cells = [np.arange(self.flat.size) * (self.size + 1), *priors, *(part.rows.pairs for part in parts)]
        distinct, places = np.unique(np.concatenate([c.ravel() for c in cells]), return_inverse=True)
        self.pattern = Pattern(self.size, *np.divmod(distinct, max(self.size, 1)))
        found = iter(np.split(places, np.cumsum([c.size for c in cells]))[1:])
        # Where each field's Q lies in H: its source's entries by rank.
        self.priors = {f.name: next(found).reshape(-1, f.factor.rank) for f in description.fields}
        self.parts = [part._replace(rows=part.rows._replace(pairs=next(found))) for part in parts]

    def _prior_cells(self, field: Field) -> Ints:
        nodes, (rows, columns) = self.nodes[field.name], field.source.pattern
        return nodes[rows] * self.size + nodes[columns]

    def _fixed(self) -> Iterator[Entries]:
        for dpar, regression in self.description.regressions.items():
            name, index, value = regression.parameter.name, regression.working.index, regression.working.value
            if name in self.outer.slices:
                yield Entries(dpar, value, _shifted(index, self.outer.slices[name].start), np.full_like(index, -1))
            elif name in self.flat.slices:
                one = np.where(index < 0, -1, self.multipliers.one)
                yield Entries(dpar, value, one, _shifted(index, self.flat.slices[name].start))

    def _cutpoints(self) -> Iterator[Entries]:
        """A cutpoint is the sum of the steps up to it."""
        ordinal = [response for response in self.description.responses if response.cutpoints]
        shape = self.description.size, max([0, *(response.family.cutpoints for response in ordinal)])
        sides = {side: np.full(shape, -1) for side in ("lower", "upper") if ordinal}
        for response in ordinal:
            assert response.cutpoints is not None
            count, anchored = response.cutpoints.size, response.cutpoints.support != "ordered"
            product = np.arange(count)[:, None]
            product[0] += 0 if anchored else count
            atoms = Atoms("exp", response.cutpoints), Atoms("identity", response.cutpoints)
            steps = self.multipliers.add(atoms, product, np.ones(count))[0]
            for side, number in response.around(response.y["y"]).items():
                sides[side][response.rows, :count] = np.where(np.arange(count) + anchored <= number[:, None], steps, -1)
        for side, multiplier in sides.items():
            yield Entries(side, np.ones(shape), multiplier, np.full(shape, -1))

    def _random(self, block: Block) -> Iterator[Entries]:
        for field in block.fields:
            node, weight = field.weights
            if field.absorbed:
                yield from self._through(block, field.factor.squared(), weight**2, None, power=2, predictor="variance")
            else:
                nodes = np.where(node[:, :, None] < 0, -1, self.nodes[field.name][node])
                yield from self._through(block, field.factor, weight, nodes)
        if trend := block.trend:
            alpha, rank = Atoms("identity", trend.coefficients), trend.factor.rank
            for j, column in enumerate(trend.design.dense().T):
                factor = trend.factor.times(alpha, j * rank + trend.factor.column)
                yield from self._through(block, factor, column[:, None], None)

    def _through(
        self,
        block: Block,
        factor: CovarianceFactor,
        weight: Floats,
        nodes: Ints | None,
        power: int = 1,
        predictor: str = "",
    ) -> Iterator[Entries]:
        """Row -> member -> entry of the factor -> node. `weight` is levels by width, and `nodes` that by rank."""
        numbers = self.multipliers.add(factor.atoms, factor.product, factor.constant)
        by_member = np.vstack([factor.by_member, np.full(factor.by_member.shape[1], -1)])

        def entries(incidence: Incidence, slot: int) -> Entries:
            entry, level = by_member[incidence.member[:, slot]], incidence.level
            entry = entry[:, (entry >= 0).any(axis=0)]
            z = np.where(
                entry[:, None] < 0, 0, incidence.design.value[:, slot, None, None] ** power * weight[level, :, None]
            )
            present = (entry[:, None] >= 0) & (weight[level, :, None] != 0)
            multiplier = np.where(present, numbers[level[:, None] if len(numbers) > 1 else 0, entry][:, None], -1)
            width = np.arange(weight.shape[1])[:, None]
            node = -1 if nodes is None else nodes[level[:, None, None], width, factor.column[entry][:, None]]
            tables = z, multiplier.astype(np.int32), np.where(present, node, -1).astype(np.int32)
            return Entries(predictor or incidence.dpar, *(table.reshape(len(level), -1) for table in tables))

        for incidence in block.working_incidences:
            for slot in range(incidence.member.shape[1]):
                yield entries(incidence, slot)

    def _part(self, responses: tuple[Response, ...], every: list[Entries]) -> Part:
        description, names = self.description, responses[0].family.predictors
        rows = np.concatenate([response.rows for response in responses])
        own = [entries for entries in every if entries.predictor in names]
        predictor = np.array([names.index(e.predictor) for e in own for _ in range(e.z.shape[1])], np.int64)

        def table(name: str, dtype: type, rows: Ints) -> np.ndarray:
            columns = [np.empty((description.size, 0), dtype), *(getattr(entries, name) for entries in own)]
            return np.concatenate(columns, axis=1, dtype=dtype).take(rows, axis=0)

        node = table("node", np.int32, rows)
        order = _similar_together(node)
        rows, node = rows[order], node[order]
        starts = np.flatnonzero(np.append(True, (node[1:] != node[:-1]).any(axis=1)))
        slot, counts, nodes = _slots(node[starts])
        bounds = np.zeros((len(starts) + 1, 3), np.int64)
        bounds[:, 0] = np.append(starts, len(rows))
        bounds[1:, 1], bounds[1:, 2] = np.cumsum(counts), np.cumsum(counts * (counts + 1) // 2)
        cells = np.empty(bounds[-1, 2], np.int64)
        for count in np.flatnonzero(np.bincount(counts)):
            i, j = np.nonzero(np.tri(count))
            _, first, pair = bounds[:-1][counts == count].T[:, :, None]
            cells[pair + np.arange(len(i))] = nodes[first + i] * self.size + nodes[first + j]

        offset = np.zeros((len(rows), len(names)))
        for k, name in enumerate(names):
            regression = description.regressions.get(name)
            offset[:, k] = regression.working.offset[rows] if regression else description.constants.get(name, 0.0)
        random = np.flatnonzero(np.bincount(predictor[(slot >= 0).any(axis=0)], minlength=1))
        z, multiplier = table("z", np.float64, rows), table("multiplier", np.int32, rows)
        places = (positions(len(names), order) for order in (2, 3, 4))
        arrays = Rows(offset, z, multiplier, predictor, slot, bounds, nodes, cells, int(counts.max()), random, *places)
        return Part(responses, order, arrays)


def _shifted(index: Ints, by: int) -> Ints:
    return np.where(index < 0, -1, index + by)


def _similar_together(node: Ints) -> Ints:
    """An order in which equal rows are neighbours, and rows with the same greatest node are near."""
    fingerprint = node @ (np.arange(1, node.shape[1] + 1) ** 3 * 2654435761 % 1000003) % 2**31
    return np.argsort(node.max(axis=1, initial=-1).astype(np.int64) * 2**31 + fingerprint, kind="stable")


def _slots(node: Ints) -> tuple[Ints, Ints, Ints]:
    """For each row of nodes: each one's rank among the distinct ones, how many those are, and all of them in turn."""
    order, run = np.argsort(node, axis=1), np.arange(len(node))[:, None]
    rising = node[run, order]
    fresh = rising >= 0
    fresh[:, 1:] &= rising[:, 1:] != rising[:, :-1]
    slot = np.empty(node.shape, np.int64)
    slot[run, order] = np.cumsum(fresh, axis=1) - 1
    return slot, fresh.sum(axis=1), rising[fresh].astype(np.int64)
