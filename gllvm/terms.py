"""A keyword meets the cells: its members, its covariance over them, and the block that it becomes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from drm.arrays import Bools, Floats, Ints
from drm.effects.block import Block, Incidence, Member
from drm.effects.covariances import Common, Correlated, Covariance, LowRank
from drm.effects.regression import Coder, LeastSquares
from drm.errors import DataError, FormulaError, listing, suggestion
from drm.formula import Coding, Expr, Factor, label
from drm.sources import Source, independent
from drm.specify.level_models import level_regression
from drm.specify.random import levels_of
from gllvm.cells import Cells
from gllvm.coding import ByTrait
from gllvm.keywords import Keyword


class Effect(NamedTuple):
    """A row of Sigma: one coefficient of one trait, or of every trait in a `*_coef` term."""

    trait: int
    dpar: str
    coefficient: str
    label: str


@dataclass(frozen=True, eq=False)
class Term:
    """A keyword, with what the data add to it."""

    keyword: Keyword
    name: str
    cells: Cells
    without_diagonal: Bools  # the traits that `latent()` gives no unique variance

    @cached_property
    def grouping(self) -> Factor:
        return levels_of(self.keyword.group, self.cells.table)

    @cached_property
    def coding(self) -> Coding:
        return Coding.learn(self.keyword.bar.terms, self.cells.table)

    @cached_property
    def dpars(self) -> tuple[str, ...]:
        return self.cells.locations if self.keyword.dpar == "mu" else (self.keyword.dpar,)

    @cached_property
    def effects(self) -> list[Effect]:
        """Each trait's coefficients are adjacent."""
        if self.keyword.mode == "coef":
            several = len(self.dpars) > 1
            return [Effect(-1, d, c, f"{d}:{c}" if several else c) for d in self.dpars for c in self.coding.names]
        has, found = {dpar: self.cells.having(dpar) for dpar in self.dpars}, []
        for t, trait in enumerate(self.cells.traits):
            for dpar in (dpar for dpar in self.dpars if has[dpar][t]):
                stem = trait if dpar == self.keyword.dpar else f"{trait}[{dpar.removeprefix('mu_')}]"
                found += [Effect(t, dpar, c, stem if c == "Intercept" else f"{stem}:{c}") for c in self.coding.names]
        return found

    @cached_property
    def labels(self) -> list[str]:
        return [effect.label for effect in self.effects]

    @cached_property
    def traits(self) -> Ints:
        """The trait of each effect."""
        return np.array([effect.trait for effect in self.effects])

    @cached_property
    def unique(self) -> Bools:
        """Which effects have a variance of their own."""
        return self.keyword.diagonal & ~self.without_diagonal[self.traits]

    @property
    def has_intercepts(self) -> bool:
        """Whether it gives each trait's location an effect at each level."""
        return self.keyword.mode != "coef" and self.keyword.dpar == "mu" and self.keyword.bar.terms.intercept

    def one_cell_each(self, among: Bools) -> bool:
        """Whether each effect on these traits has a cell to itself."""
        return self.has_intercepts and bool(among.any()) and self.cells.one_each(self.grouping, among)

    @cached_property
    def pattern(self) -> pd.DataFrame:
        """The loadings that are fixed, with NaN for those that are free."""
        keyword, coefficients = self.keyword, self.coding.names
        if keyword.loadings is not None:
            return _read_pattern(keyword, self.labels)
        pattern = np.full((len(self.effects), min(keyword.rank, len(self.effects) + 1)), np.nan)
        if not keyword.bar.correlated:  # each coefficient has factors of its own
            own = np.array([effect.coefficient for effect in self.effects])
            pattern = np.hstack([np.where((own == name)[:, None], pattern, 0.0) for name in coefficients])
        return pd.DataFrame(pattern, self.labels, [f"LV{k + 1}" for k in range(pattern.shape[1])])

    @cached_property
    def low_rank(self) -> LowRank:
        pattern = self.pattern.to_numpy()
        return LowRank(pattern.shape[1], None if np.isnan(pattern).all() else pattern, None, self.keyword.innovation)

    def _covariances(self) -> list[Covariance]:
        keyword, together = self.keyword, self.keyword.bar.correlated
        if keyword.mode == "coef":
            return [_sets(0 if together else at for at in range(len(self.effects)))]
        if keyword.mode == "dep":
            return [_sets(together or effect.coefficient for effect in self.effects)]
        found: list[Covariance] = [self.low_rank] if keyword.mode == "latent" else []
        if keyword.common and self.unique.any():
            found.append(Common())
        elif keyword.mode == "indep" and together:
            found.append(_sets(effect[:2] for effect in self.effects))
        elif self.unique.any():
            found.append(Correlated(tuple((at,) for at in np.flatnonzero(self.unique).tolist())))
        return found

    def _incidence(self, dpar: str) -> Incidence:
        cells, members = self.cells, np.flatnonzero([effect.dpar == dpar for effect in self.effects])
        has, names = cells.having(dpar), tuple(self.labels[at] for at in members)
        copy = has - 1 if self.keyword.mode == "coef" else np.where(has, np.cumsum(has) - 1, -1)
        plain = self.keyword.mode == "coef" and has.all()
        coder: Coder = self.coding if plain else ByTrait(cells.trait, cells.traits, copy, self.coding, names)
        return Incidence(dpar, members, coder.design(cells.table), self.grouping.codes, coder)

    def block(self, units: Mapping[str, Floats], others: Iterable[tuple[Expr, ...]]) -> Block:
        """`others` are the model's other groupings, to which a misplaced tree may belong."""
        keyword, table = self.keyword, self.cells.table
        if self.coding.terms.fixed:
            LeastSquares(str(keyword.call), self.coding, self.coding.design(table)).solve(0.0)
        members = tuple(Member(e.dpar, e.coefficient if keyword.mode == "coef" else e.label) for e in self.effects)
        incidences, covariances = tuple(map(self._incidence, self.dpars)), tuple(self._covariances())
        level, source = "ar1" if keyword.source == "ar1" else self.name, self._source(others)
        where = keyword.group, self.grouping.levels
        block = Block(self.name, level, *where, members, incidences, covariances, source, units, keyword.rho)
        if keyword.lv is None:
            return block
        scores = level_regression("lv", f"lv_{self.name}", keyword.lv, block, table, 0.0, intercept=False)
        return replace(block, covariances=(replace(self.low_rank, scores=scores), *covariances[1:]))

    def _source(self, others: Iterable[tuple[Expr, ...]]) -> Source:
        keyword, table = self.keyword, self.cells.table
        if keyword.structure is None:
            return independent(self.grouping.levels)
        try:
            return keyword.structure.source(keyword.group, self.grouping, table)
        except DataError as error:
            for group in (group for group in others if group != keyword.group and keyword.source != "ar1"):
                try:
                    keyword.structure.source(group, table.grouping(group).take(slice(None)), table)
                except DataError:
                    continue
                raise _wrong_axis(keyword, ":".join(map(str, group)), group == (self.cells.trait,)) from None
            raise error


def _sets(keys: Iterable[object]) -> Correlated:
    """Members with equal keys are correlated."""
    sets: dict[object, list[int]] = {}
    for member, key in enumerate(keys):
        sets.setdefault(key, []).append(member)
    return Correlated(tuple(map(tuple, sets.values())))


def _wrong_axis(keyword: Keyword, group: str, columns: bool) -> DataError:
    assert keyword.structure is not None
    key, value = keyword.structure.options[0]
    mode, axis = ("coef", "the response columns") if columns else ("latent", "the rows")
    return DataError(
        f"In '{keyword.call}', the labels of '{value}' are not those of {keyword.grouping}, but they match {group}: "
        f"it belongs on {axis}. Write {keyword.source}_{mode}(1 | {group}, {key} = {value})."
    )


def _read_pattern(keyword: Keyword, labels: list[str]) -> pd.DataFrame:
    """Rows are matched to the traits by label; a plain array is in their order."""
    given: Any = keyword.loadings
    try:
        frame = pd.DataFrame(given).astype(float)
    except (TypeError, ValueError):
        raise DataError(
            f"The loadings of '{keyword.call}' must be a table of numbers, traits by factors, with the traits as its "
            "index and a missing value for each free loading."
        ) from None
    if (
        isinstance(frame.index, pd.RangeIndex)
        and len(frame) == len(labels)
        and set(labels) != set(map(str, frame.index))
    ):
        frame.index = pd.Index(labels)
    frame.index = pd.Index([label(name) for name in frame.index])
    if absent := [name for name in labels if name not in frame.index]:
        spare = suggestion(absent[0], (name for name in frame.index if name not in labels))
        raise DataError(f"The loadings of '{keyword.call}' have no row for {listing(absent)}. {spare}")
    if not frame.index.is_unique or np.isinf(frame.to_numpy()).any():
        raise DataError(f"The loadings of '{keyword.call}' must have one row for each trait, and no infinite value.")
    frame = frame.loc[labels]
    numbered = isinstance(frame.columns, pd.RangeIndex)
    frame.columns = pd.Index([f"LV{k + 1}" if numbered else label(name) for k, name in enumerate(frame.columns)])
    if keyword.rank not in (0, frame.shape[1]):
        raise FormulaError(f"'{keyword.call}' has d = {keyword.rank}, but its loadings have {frame.shape[1]} columns.")
    if empty := frame.columns[(frame == 0).all()].tolist():
        raise FormulaError(f"In '{keyword.call}', every loading on {listing(empty)} is 0. Drop that column.")
    return frame
