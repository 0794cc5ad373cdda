"""A random block as some rows meet it: at levels in the data, at levels that its source can place, or at new ones."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from drm.arrays import Array, Floats, Ints
from drm.effects.block import Block, Field, Incidence, Nodes
from drm.effects.factor import CovarianceFactor
from drm.effects.parameters import Values
from drm.effects.regression import Regression
from drm.errors import DataError
from drm.formula import Design, Name, Table, names
from drm.sources import Extension, Independent
from drm.sources.locations import read_locations
from drm.sources.matching import locate
from drm.sources.matrices import assemble, blocks
from drm.specify.structures import Structure

KNOTS = 24  # values of a source's shape at which it is extended to new levels, as each may cost n^3


class Reach:
    """Rows fall into slots: one for each level, or more if the predictors of its SD or trend differ between its rows.

    `mode` says what the effects are: "known" given the data, "new" draws from their distribution, or "zero".
    Rows without the grouping's columns all belong to one nameless level of typical variance.
    """

    def __init__(
        self, block: Block, mode: str, dpars: Sequence[str], table: Table | None = None, coords: Any = None
    ) -> None:
        """`table` holds other rows than the fitted ones, and `coords` the places of any new sites among them."""
        self.block, self.mode = block, mode
        self.fields = [field for field in block.fields if field.absorbed or mode != "zero"]
        self.incidences = [incidence for incidence in block.incidences if incidence.dpar in dpars]
        self.trend, self.keys = block.trend, list[Any]()
        self.sampled: dict[str, Floats] = {}  # scores drawn once for new levels, which then count as known
        self._extensions: dict[tuple[str, float], Extension] = {}
        self._coords: pd.DataFrame | None = None
        # `known` is each level's place among the block's levels, or -1; `level` is the level of each slot.
        self.labels: Sequence[str] | None = block.levels
        self.known = self.level = np.arange(len(block.levels))
        if table is not None:
            self._meet(table, coords)

    def _meet(self, table: Table, coords: Any) -> None:
        block, code = self.block, np.zeros(len(table), int)
        self.labels, self.known = None, np.full(1, -1)
        if self.fields and has_grouping(block, table):
            grouping = table.grouping(block.group).take(slice(None))
            if (absent := grouping.codes < 0).any():
                raise DataError(
                    f"'{block.grouping}' is missing in {table.describe(absent)}. Fill in or drop those rows."
                )
            code, self.labels = grouping.codes, grouping.levels
            self.known = pd.Index(block.levels).get_indexer(pd.Index(self.labels))
            kind = {"time": "ar1", "pair": "phylo_interaction"}.get(block.source.keyed_by, "")
            self.keys = Structure(kind, ()).keys(block.group, grouping, table)
        self._coords = read_locations(coords) if coords is not None and block.source.keyed_by == "place" else None

        used = {atoms.of for field in self.fields for atoms in field.factor.atoms if isinstance(atoms.of, Regression)}
        designs = {model: _level_design(model, table, self.known[code]) for model in block.regressions if model in used}
        scores = block.low_rank.scores.coding.design(table) if block.low_rank and block.low_rank.scores else None
        columns = [np.column_stack([d.index, d.value, d.offset]) for d in (*designs.values(), scores) if d is not None]
        cells = np.column_stack([code, *columns]) if columns else code
        _, first, slot = np.unique(cells, return_index=True, return_inverse=True, axis=0)
        self.level = code[first]

        def at_slots(factor: CovarianceFactor) -> CovarianceFactor:
            moved = {model: replace(model, design=design.take(first)) for model, design in designs.items()}
            return replace(factor, atoms=tuple(a._replace(of=moved.get(a.of, a.of)) for a in factor.atoms))  # type: ignore[arg-type]

        self.fields = [replace(field, factor=at_slots(field.factor)) for field in self.fields]
        if self.trend and scores is not None:
            self.trend = self.trend._replace(design=scores.take(first))
        wanted = self.incidences if self.fields or self.trend else []
        self.incidences = [
            replace(each, design=each.coding.design(table), level=slot) for each in wanted if each.coding
        ]

    @cached_property
    def latent(self) -> list[Field]:
        """The fields that have nodes."""
        return [field for field in self.fields if not field.absorbed]

    @property
    def unrelated(self) -> list[str]:
        """The levels that nothing ties to the data."""
        if not (self.latent and isinstance(self.block.source, Independent)):
            return []
        return [label for label, at in zip(self.labels or (), self.known) if at < 0]

    @cached_property
    def _places(self) -> dict[str, Ints]:
        """For each field, each level's place among the labels of its source, or -1."""
        if self.labels is None or (self.known >= 0).all():
            return dict.fromkeys((field.name for field in self.fields), self.known)
        return {field.name: field.source.labels.get_indexer(pd.Index(self.labels)) for field in self.fields}

    def _keys(self, which: Ints) -> Any:
        keys = [self.keys[at] for at in which]
        if self._coords is None:
            return keys
        return self._coords.iloc[locate(keys, self._coords.index, "coords")]

    def _source_variance(self, a: float) -> Floats:
        """The diagonal of K at each level."""
        source = self.block.source
        if self.labels is None:
            return source.variance(a)[: len(self.block.levels)].mean(keepdims=True)
        variance = source.variance(a)[self.known]
        if len(unseen := np.flatnonzero(self.known < 0)):
            variance[unseen] = source.variance_at(self._keys(unseen), a)
        return variance

    def _variance(self, field: Field, a: float) -> Floats:
        """The variance of a field's scores at each level."""
        if field.source is self.block.source:
            return field.spread[0] ** 2 * self._source_variance(a)
        return (1.0 if self.block.rho is None else 1 - self.block.rho) * self._own_variance

    @cached_property
    def _own_variance(self) -> Floats:
        return self._source_variance(0.0)

    def variance(self, field: Field, values: Values) -> Floats:
        """The variance of a field's scores before any data, shaped (..., slots)."""
        a = np.asarray(field.shape_value(values))
        variance = np.zeros((a.size, len(self.level)))
        for knot, own, share in _interpolation(a.ravel()):
            variance[own] += np.outer(share, self._variance(field, knot)[self.level])
        return variance.reshape(*a.shape, -1)

    def _extension(self, field: Field, a: float) -> Extension:
        """The scores at the levels that have no place in the source, given its nodes."""
        if (field.name, a) not in self._extensions:
            if len(self._extensions) > 2 * KNOTS:
                self._extensions.clear()
            new = np.flatnonzero(self._places[field.name] < 0)
            if self.labels is None or field.source is not self.block.source:
                alone = sparse.diags_array(self._variance(field, a)[new], format="csr")
                found = Extension(sparse.csr_array((len(new), field.source.nodes)), alone)
            else:
                weights, covariance = field.source.extend(self._keys(new), a)
                found = Extension(field.spread[0] * weights, field.spread[0] ** 2 * covariance)
            self._extensions[field.name, a] = found
        return self._extensions[field.name, a]

    def scores(self, field: Field, values: Values, nodes: Floats, rng: np.random.Generator | None = None) -> Floats:
        """From nodes (..., nodes, rank) to (..., slots, rank). `rng` adds what the nodes leave open at new levels."""
        place = self._places[field.name]
        node, weight = field.weights[0][place], field.weights[1][place]
        scores = (nodes[..., node, :] * weight[:, :, None]).sum(-2)
        if len(new := np.flatnonzero(place < 0)):
            flat = scores.reshape(-1, *scores.shape[-2:])
            nodes = nodes.reshape(len(flat), *nodes.shape[-2:])
            flat[:, new] = 0
            for knot, own, share in _interpolation(np.broadcast_to(field.shape_value(values), len(flat))):
                (weights, covariance), share = self._extension(field, knot), share.repeat(field.factor.rank)
                found = share * (weights @ nodes[own].transpose(1, 0, 2).reshape(nodes.shape[1], -1))
                if rng is not None:
                    found += np.sqrt(share) * (_root(covariance) @ rng.standard_normal(found.shape))
                flat[own[:, None], new] += found.reshape(len(new), len(own), -1).transpose(1, 0, 2)
            scores = flat.reshape(scores.shape)
        return scores[..., self.level, :]

    def draw(self, field: Field, values: Values, rng: np.random.Generator, count: int | None = None) -> Floats:
        """What the data leave open in a field's scores: all of them in the mode "new", else those of new levels."""
        source, rank = field.source, field.factor.rank
        nodes = np.zeros((count or 1, source.nodes, rank))
        if self.mode == "new":
            for knot, own, share in _interpolation(np.broadcast_to(field.shape_value(values), len(nodes))):
                drawn = source.draw(rng, knot, rank * len(own)).reshape(source.nodes, len(own), rank)
                nodes[own] += (drawn * np.sqrt(share)[:, None]).transpose(1, 0, 2)
        return self.scores(field, values, nodes if count else nodes[0], rng)

    def as_written(self, effects: Array) -> Floats:
        return effects if self.block.basis is None else effects @ self.block.basis.T

    def effects(self, values: Values, nodes: Nodes) -> Floats:
        """The expected effects given the nodes, shaped (..., slots, members)."""
        parts = [self.trend.factor.apply(values, self.trend.scores(values))] if self.trend else []
        for field in self.latent:
            if self.mode == "known":
                parts.append(field.factor.apply(values, self.scores(field, values, nodes[field.name])))
            if field.name in self.sampled:
                parts.append(field.factor.apply(values, self.sampled[field.name]))
        return self.as_written(sum(parts) if parts else np.zeros((len(self.level), len(self.block.members))))

    @cached_property
    def open_fields(self) -> list[Field]:
        """The fields with scores that the nodes do not settle."""
        unsettled = (f for f in self.latent if self.mode == "new" or (self._places[f.name] < 0).any())
        return [field for field in unsettled if field.name not in self.sampled]

    def sample(self, values: Values, rng: np.random.Generator) -> None:
        """Give each new level one drawn effect from now on."""
        self.sampled, self.open_fields = {f.name: self.draw(f, values, rng) for f in self.open_fields}, []

    def noise(self, values: Values, rng: np.random.Generator, count: int | None = None) -> Array:
        """A draw, or `count` of them, of what the effects add to their expectation."""
        parts = [field.factor.apply(values, self.draw(field, values, rng, count)) for field in self.open_fields]
        return self.as_written(sum(parts)) if parts else 0.0

    def open_variance(self, field: Field, values: Values) -> Floats:
        """The variance of that draw in each slot's scores."""
        if self.mode == "new":
            return self.variance(field, values)
        variance = np.zeros(len(self.known))
        variance[self._places[field.name] < 0] = self._extension(field, float(field.shape_value(values)))[1].diagonal()
        return variance[self.level].clip(0)

    def score_slopes(self, field: Field, values: Values, incidence: Incidence) -> sparse.csr_array:
        """d eta / d scores, rows by (slots, rank)."""
        factor, slots, members = field.factor, len(self.level), len(self.block.members)
        met = replace(incidence.design, index=incidence.member.astype(np.int32), columns=members).sparse()
        met = (met if self.block.basis is None else met @ sparse.csr_array(self.block.basis)).tocoo()
        places = met.row, incidence.level[met.row] * members + met.col
        design = sparse.csr_array((met.data, places), shape=(len(incidence.level), slots * members))
        entries, slot = factor.entries(values)[:, :-1], np.arange(slots)[:, None]
        places = (slot * members + factor.member).ravel(), (slot * factor.rank + factor.column).ravel()
        entries = np.broadcast_to(entries, (slots, len(factor.member))).ravel()
        return design @ sparse.csr_array((entries, places), shape=(slots * members, slots * factor.rank))

    def node_slopes(self, field: Field, values: Values) -> sparse.csr_array:
        """d scores / d nodes, (slots, rank) by (nodes, rank)."""
        place = self._places[field.name]
        weights = (sparse.diags_array(field.spread) @ field.source.projection).tocsr()
        if (new := place < 0).any():
            weights = sparse.vstack([weights, self._extension(field, float(field.shape_value(values))).weights], "csr")
            place = np.where(new, len(field.spread) + np.cumsum(new) - 1, place)
        return sparse.kron(weights[place[self.level]], sparse.eye_array(field.factor.rank), "csr")

    def covariance(self, values: Values, first: str, second: str, fields: Sequence[Field]) -> Array:
        """What these fields add to the covariance of two predictors in each row, before any data: (..., rows)."""
        total: Array = 0.0
        ends = [[each for each in self.incidences if each.dpar == dpar] for dpar in (first, second)]
        for field in fields if all(ends) else ():
            factor, variance = field.factor, self.variance(field, values)
            if self.block.basis is None and np.bincount(factor.column).max() == 1:  # no score is shared by two members
                squares = factor.squared().apply(values, variance[..., None] * np.ones(factor.rank))
                for each in ends[0] if first == second else ():
                    squared = replace(each.design, value=each.design.value**2)
                    total = total + replace(each, design=squared).predictor(squares)
            else:
                root = factor.matrix(values) if self.block.basis is None else self.block.basis @ factor.matrix(values)
                left, right = (sum(_rows_times(each, root) for each in end) for end in ends)
                total = total + np.sum(left * right, axis=-1) * variance[..., ends[0][0].level]
        return total


def has_grouping(block: Block, table: Table) -> bool:
    """Whether the table has the columns of the grouping. Only inside a call can a name be a constant."""
    constants = {
        name for expr in block.group if not isinstance(expr, Name) for name in names(expr) if name in table.env
    }
    return all(name in table or name in constants for expr in block.group for name in names(expr))


def _rows_times(incidence: Incidence, root: Floats) -> Floats:
    """z' L for each row: from (..., slots or 1, members, rank) to (..., rows, rank)."""
    slot = incidence.level[:, None] if root.shape[-3] > 1 else 0
    return (root[..., slot, incidence.member, :] * incidence.design.value[..., None]).sum(-2)


def _level_design(model: Regression, table: Table, known: Ints) -> Design:
    """The predictors of an SD or correlation for each row. A level in the data keeps its own."""
    fitted = model.design.take(known)
    if (known >= 0).all():
        return fitted
    given, new = model.coding.design(table), known < 0
    fitted.index[new], fitted.value[new], fitted.offset[new] = given.index[new], given.value[new], given.offset[new]
    return fitted


def _interpolation(a: Floats) -> Iterator[tuple[float, Ints, Floats]]:
    """Many values of a shape as linear mixtures of a few: each knot, the values with a share of it, and that share."""
    knots = a[:1] if (a == a[0]).all() else np.unique(a)
    if len(knots) > KNOTS:
        knots = np.quantile(knots, np.linspace(0, 1, KNOTS if np.ptp(knots) > 1e-3 else 2))
    for knot, unit in zip(knots, np.eye(len(knots))):
        share = np.interp(a, knots, unit)
        yield float(knot), np.flatnonzero(share), share[share != 0]


def _root(covariance: Any) -> sparse.csr_array:
    """R with R R' the covariance, which may be singular."""
    matrix = sparse.csr_array(covariance)
    alone, pieces = np.sqrt(matrix.diagonal().clip(0)), []
    for rows, block in blocks(matrix):
        variances, axes = np.linalg.eigh(block)
        pieces.append((rows, rows, axes * np.sqrt(variances.clip(0)) @ axes.T))
        alone[rows] = 0
    return assemble(pieces, alone)
