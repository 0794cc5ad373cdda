"""The observed cells, with the family and the responses of each trait."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from drm.arrays import Bools, Floats, Ints
from drm.effects.regression import Coder
from drm.errors import DataError, FormulaError, listing, suggestion
from drm.families import Family, resolve
from drm.formula import Expr, Factor, Name, Table, Terms, label
from drm.formula.factors import rows_by_code
from drm.specify.responses import categories, response_columns
from gllvm.coding import ByTrait
from gllvm.stacking import Stacking


@dataclass(frozen=True, eq=False)
class Cells:
    """The rows of the description. Sequences run over the traits."""

    table: Table
    trait: Name
    traits: tuple[str, ...]
    code: Ints  # the trait of each cell
    rows: list[Ints]  # the cells of each trait
    families: list[Family]
    y: dict[str, Floats]  # over all the cells

    def having(self, dpar: str) -> Bools:
        """Which traits have this dpar."""
        has = {family: dpar in family.dpars for family in set(self.families)}
        return np.array([has[family] for family in self.families])

    def named(self, which: Bools) -> list[str]:
        return [trait for trait, chosen in zip(self.traits, which) if chosen]

    def coder(self, dpar: str, terms: Terms, table: Table) -> Coder:
        return ByTrait.among(self.trait, self.traits, self.having(dpar), terms, table)

    @cached_property
    def locations(self) -> tuple[str, ...]:
        """`mu`, and the contrasts of any multinomial trait."""
        return tuple(dict.fromkeys(dpar for family in dict.fromkeys(self.families) for dpar in family.locations))

    @cached_property
    def normal(self) -> Bools:
        """The traits that are normal about `mu`, as they stand or as logs."""
        return np.array([f.dpars == ("mu", "sigma") and f.gaussian_in == ("mu",) for f in self.families])

    @cached_property
    def single_choice(self) -> Bools:
        """The traits whose cells are one choice each, which says nothing about that cell's own variance."""
        trials = self.y.get("trials", np.zeros(len(self.code)))
        several = np.bincount(self.code, trials > 1, len(self.traits)) > 0
        return np.array([family.binary for family in self.families]) & ~several

    @cached_property
    def spread(self) -> Floats:
        """The SD of each trait whose `mu` has the response's units, and NaN for the others."""
        return np.array(
            [
                np.std(family.start({key: self.y[key][rows] for key in family.columns})["mu"], ddof=len(rows) > 1)
                if "mu" in family.in_response_units
                else np.nan
                for family, rows in zip(self.families, self.rows)
            ]
        )

    def one_each(self, grouping: Factor, among: Bools) -> bool:
        """Whether no level has two cells of one of these traits."""
        chosen = among[self.code]
        if np.count_nonzero(chosen) > len(grouping.levels) * np.count_nonzero(among):
            return False
        return all(np.bincount(grouping.codes[self.rows[t]]).max() == 1 for t in np.flatnonzero(among))


def trait_families(family: Any, stacking: Stacking, dpars: Collection[str]) -> list[Family]:
    """`dpars` have formulas; `zi` or `hu` among them is added to every family that can take it."""
    traits = stacking.traits
    if isinstance(family, list | tuple):
        raise FormulaError(f"Give each trait its family by name, as in family={{'{traits[0]}': 'poisson', ...}}.")
    if not isinstance(family, Mapping | pd.Series):
        families = [resolve(family, dpars)] * len(traits)
    else:
        given = {label(key): value for key, value in family.items()}
        if absent := [trait for trait in traits if trait not in given]:
            spare = suggestion(absent[0], (key for key in given if key not in traits))
            raise FormulaError(f"`family` has no entry for {listing(absent)}. Give every trait one. {spare}")
        families = [_with_zeros(resolve(given[trait]), dpars) for trait in traits]
    if pair := next((each for each in families if each.responses > 1), None):
        raise FormulaError(f"The {pair.name} family is for two responses in drm.fit. Here each trait has a family.")
    return families


def _with_zeros(family: Family, dpars: Collection[str]) -> Family:
    try:
        return resolve(family, dpars)
    except FormulaError:
        return family


def observe(
    stacking: Stacking, data: Table, table: Table, needed: Sequence[Expr], families: Sequence[Family]
) -> tuple[Cells, Bools]:
    """The cells of `table` that have a response and everything `needed`, and which those are."""
    traits, count = stacking.traits, len(stacking.traits)
    lefts = stacking.responses if stacking.wide else stacking.responses[:1]
    predictors = table.used([stacking.trait, *needed])
    observed = np.column_stack([data.complete(data.used([left])) for left in lefts]).ravel()
    kept = observed & table.complete(predictors)
    places = np.flatnonzero(kept)
    code = table.grouping([stacking.trait]).recoded(traits).codes[places]
    if empty := [trait for trait, cells in zip(traits, np.bincount(code, minlength=count)) if not cells]:
        gaps = [name for name in predictors if not table.complete([name]).all()]
        reason = "the response" + (f" or one of {listing(gaps)}" if gaps else "")
        if not len(places):
            raise DataError(f"No rows are left to fit: each lacks {reason}.")
        raise DataError(f"No cells are left for {listing(empty)}: each lacks {reason}. Leave out any such trait.")

    rows, y, found = rows_by_code(code), dict[str, Floats](), []
    for trait, left, family, own in zip(traits, stacking.responses, families, rows):
        part = data.take(places[own] // len(lefts))
        try:
            family = categories(family, left, part)
            columns = response_columns(family, [left], part)
            family.check(columns, left.name if isinstance(left, Name) else str(left), part.index)
        except DataError as error:
            raise DataError(f"For the trait '{trait}': {error}") from None
        for key, values in columns.items():
            if key not in y:
                y[key] = np.zeros(len(places))
            y[key][own] = values
        found.append(family)
    return Cells(table if kept.all() else table.take(places), stacking.trait, traits, code, rows, found, y), kept
