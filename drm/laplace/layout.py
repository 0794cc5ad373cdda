"""A model description as the arrays that the row loops read."""

from collections.abc import Collection, Hashable, Iterator
from typing import NamedTuple

import numpy as np

from drm.arrays import Array, Floats, Ints
from drm.derivatives import positions
from drm.description import Description, Response
from drm.effects.block import Block, Field
from drm.effects.factor import Atoms, CovarianceFactor
from drm.effects.parameters import Coordinates
from drm.laplace.bundles import Bundles, bundle
from drm.laplace.multipliers import Multipliers
from drm.laplace.rows import Rows
from drm.sparse import analyse


class Entry(NamedTuple):
    """A term z * lambda[multiplier] * (u at a slot's node, or 1) in one predictor of every row. Where z is 0, the
    multiplier and the node may be any."""

    predictor: str
    z: Floats
    multiplier: Ints | int
    slot: Hashable = None


class Part(NamedTuple):
    """Responses that share a compiled density."""

    responses: tuple[Response, ...]
    bundles: Bundles  # of their rows, taken in turn
    rows: Rows

    @property
    def places(self) -> Ints:
        """The description's row at each step and lane."""
        return np.concatenate([response.rows for response in self.responses])[self.bundles.row]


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
        self._slots: dict[Hashable, Ints] = {}  # each row's node
        entries = [*self._fixed(), *self._cutpoints()]
        entries += [own for block in description.blocks for own in self._random(block)]
        self.multipliers.finish()

        sharing: dict[object, list[Response]] = {}
        for response in description.responses:
            sharing.setdefault((response.family.kernel, response.family.predictors), []).append(response)
        parts = [self._part(tuple(responses), entries) for responses in sharing.values()]
        del self._slots

        priors = [self._prior_cells(field) for field in description.fields]
        cells = [np.arange(self.flat.size) * (self.size + 1), *priors, *(part.rows.pairs for part in parts)]
        distinct, places = np.unique(np.concatenate([c.ravel() for c in cells]), return_inverse=True)
        self.pattern = analyse(self.size, *np.divmod(distinct, max(self.size, 1)))
        ends = np.cumsum([c.size for c in cells]).tolist()
        found = (places[end - c.size : end].reshape(c.shape) for c, end in zip(cells[1:], ends[1:]))
        # Where each field's Q lies in H: its source's entries by rank.
        self.priors = {field.name: next(found) for field in description.fields}
        self.parts = [part._replace(rows=part.rows._replace(pairs=next(found).astype(np.int32))) for part in parts]

    def _prior_cells(self, field: Field) -> Ints:
        nodes, (rows, columns) = self.nodes[field.name], field.source.pattern
        return nodes[rows] * self.size + nodes[columns]

    def _fixed(self) -> Iterator[Entry]:
        for dpar, regression in self.description.regressions.items():
            name, design = regression.parameter.name, regression.working
            for at, (index, value) in enumerate(zip(np.maximum(design.index.T, 0), design.value.T)):
                if name in self.outer.slices:
                    yield Entry(dpar, value, index + self.outer.slices[name].start)
                elif name in self.flat.slices:
                    self._slots[name, at] = index + self.flat.slices[name].start
                    yield Entry(dpar, value, self.multipliers.one, (name, at))

    def _cutpoints(self) -> Iterator[Entry]:
        """A cutpoint is the sum of the steps up to it."""
        ordinal = [response for response in self.description.responses if response.cutpoints]
        shape = max([0, *(response.family.cutpoints for response in ordinal)]), self.description.size
        multiplier, sides = np.zeros(shape, int), {side: np.zeros(shape) for side in ("lower", "upper")}
        for response in ordinal:
            assert response.cutpoints is not None
            count, anchored = response.cutpoints.size, response.cutpoints.support != "ordered"
            product = np.arange(count)[:, None]
            product[:1] += 0 if anchored else count
            atoms = Atoms("exp", response.cutpoints), Atoms("identity", response.cutpoints)
            if count:
                multiplier[:count, response.rows] = self.multipliers.add(atoms, product, np.ones(count)).T
            for side, number in response.around(response.y["y"]).items():
                sides[side][:count, response.rows] = np.arange(count)[:, None] + anchored <= number
        for side, z in sides.items():
            yield from (Entry(side, *each) for each in zip(z, multiplier))

    def _random(self, block: Block) -> Iterator[Entry]:
        for field in block.fields:
            node, weight = field.weights
            if field.absorbed:
                yield from self._through(block, field.factor.squared(), weight**2, power=2, predictor="variance")
            else:
                nodes = self.nodes[field.name][np.where(node < 0, node[:, :1].clip(0), node)]
                yield from self._through(block, field.factor, weight, nodes, field.name)
        if trend := block.trend:
            alpha, rank = Atoms("identity", trend.coefficients), trend.factor.rank
            for j, column in enumerate(trend.design.dense().T):
                factor = trend.factor.times(alpha, j * rank + trend.factor.column)
                yield from self._through(block, factor, column[:, None])

    def _through(
        self,
        block: Block,
        factor: CovarianceFactor,
        weight: Floats,
        nodes: Ints | None = None,
        name: str = "",
        power: int = 1,
        predictor: str = "",
    ) -> Iterator[Entry]:
        """Row -> member -> entry of the factor -> node. `weight` is levels by width, and `nodes` that by rank."""
        numbers = self.multipliers.add(factor.atoms, factor.product, factor.constant).astype(np.int32)
        by_member = np.vstack([factor.by_member, np.full(factor.by_member.shape[1], -1)])
        incidences = block.working_incidences
        for incidence in incidences:
            level = incidence.level
            alike = next(at for at, other in enumerate(incidences) if np.array_equal(other.level, level))
            weights = weight.T.take(level, axis=1)
            for member, value in zip(incidence.member.T, incidence.design.value.T):
                met = np.flatnonzero(np.bincount(member + 1)) - 1
                for entry in by_member.T:  # of each member
                    if not len(used := entry[met][entry[met] >= 0]):
                        continue
                    z = value**power if len(used) == len(met) else value**power * (entry >= 0)[member]
                    own = np.where(entry < 0, used[0], entry)[member if len(used) > 1 else met[:1]]
                    multiplier, columns = numbers[level if len(numbers) > 1 else 0, own], factor.column[used]
                    shared = (columns == columns[0]).all()  # entries in one column of the factor meet the same node
                    for w in range(len(weights)):
                        slot = None if nodes is None else (name, alike, w, columns[0]) if shared else len(self._slots)
                        if nodes is not None and slot not in self._slots:
                            self._slots[slot] = (
                                nodes[:, w, columns[0]][level] if shared else nodes[level, w, factor.column[own]]
                            )
                        yield Entry(predictor or incidence.dpar, z * weights[w], multiplier, slot)

    def _part(self, responses: tuple[Response, ...], every: list[Entry]) -> Part:
        description, names = self.description, responses[0].family.predictors
        rows = np.concatenate([response.rows for response in responses])
        own = [entry for entry in every if entry.predictor in names]
        if len(rows) < description.size:
            own = [entry for entry in own if entry.z[rows].any()]
        widths = [self.multipliers.width[entry.multiplier].max() for entry in own]
        own, widths = [own[e] for e in np.argsort(np.equal(widths, 0), kind="stable")], list(filter(None, widths))
        slots = {slot: at for at, slot in enumerate(dict.fromkeys(e.slot for e in own if e.slot is not None))}

        def table(columns: list[Array], dtype: type, rows: Ints) -> np.ndarray:
            whole: np.ndarray = np.empty((len(columns), *rows.shape), dtype)
            for at, column in enumerate(columns):
                whole[at] = column[rows] if np.size(column) > 1 else column
            return whole

        node = table([self._slots[slot] for slot in slots], np.int32, rows)
        multiplier = table([entry.multiplier for entry in own], np.int32, rows)
        bundles = bundle(node, multiplier)
        nodes, (s, t) = np.ascontiguousarray(node[:, bundles.leaders].T), np.nonzero(np.tri(len(slots)))
        first, second = nodes[:, s].astype(np.int64), nodes[:, t]
        regressions, constants, rows = description.regressions, description.constants, rows[bundles.row]
        offsets = [regressions[k].working.offset if k in regressions else constants.get(k, 0.0) for k in names]
        arrays = Rows(
            table(offsets, float, rows),
            table([entry.z for entry in own], float, rows),
            bundles.steps,
            multiplier.take(bundles.first, axis=1),
            bundles.run,
            nodes,
            np.maximum(first, second) * self.size + np.minimum(first, second),
            np.array([names.index(entry.predictor) for entry in own], int),
            np.array([slots.get(entry.slot, -1) for entry in own], int),
            np.array([(e, at) for e, width in enumerate(widths) for at in range(width)], int).reshape(-1, 2),
            np.array(sorted({names.index(entry.predictor) for entry in own if entry.slot is not None}), int),
            *(positions(len(names), order) for order in (2, 3, 4)),
        )
        return Part(responses, bundles, arrays)
