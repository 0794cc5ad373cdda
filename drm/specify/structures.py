"""Structured terms, such as `phylo(1 | species, tree = tree)`: from their arguments to a source."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from drm import sources
from drm.errors import FormulaError
from drm.formula import Expr, Factor, Table
from drm.sources import Source
from drm.specify.arguments import value_of, word_of


class Kind(NamedTuple):
    level: str  # what tables call its variation
    build: Callable[..., Source]
    options: tuple[str, ...]


KINDS = {
    "phylo": Kind("phylogenetic", sources.phylo, ("tree", "vcv", "model")),
    "phylo_interaction": Kind("phylo_interaction", sources.phylo_interaction, ("tree1", "tree2")),
    "animal": Kind("animal", sources.animal, ("pedigree", "A", "Ainv")),
    "relmat": Kind("relmat", sources.relmat, ("K", "Q")),
    "spatial": Kind("spatial", sources.spatial, ("coords", "mesh", "range")),
    "ar1": Kind("ar1", lambda keys: sources.ar1(*zip(*keys)), ("time",)),
}


@dataclass(frozen=True)
class Structure:
    """How a term says that its levels are related. Terms with equal structures can share a block."""

    kind: str
    options: tuple[tuple[str, Expr], ...]  # with `rho`, if it is given

    @classmethod
    def of(cls, kind: str, arguments: Mapping[str, Expr]) -> "Structure":
        options = tuple((key, arguments[key]) for key in (*KINDS[kind].options, "rho") if key in arguments)
        needed = KINDS[kind].options if kind in ("phylo_interaction", "ar1") else ()
        if missing := [key for key in needed if key not in arguments]:
            example = "1 | id, time = year" if kind == "ar1" else "1 | a:b, tree1 = first, tree2 = second"
            raise FormulaError(f"{kind}() needs the argument `{missing[0]} = ...`, as in {kind}({example}).")
        return cls(kind, options)

    def group(self, written: tuple[Expr, ...]) -> tuple[Expr, ...]:
        """The columns that define the levels: a series has a level for each time in each group."""
        if self.kind == "phylo_interaction" and len(written) != 2:
            raise FormulaError("phylo_interaction() needs a pair of groups, as in phylo_interaction(1 | a:b, ...).")
        return (*written, dict(self.options)["time"]) if self.kind == "ar1" else written

    def keys(self, group: tuple[Expr, ...], grouping: Factor, table: Table) -> list[Any]:
        """What the source knows each level by: its label, or a pair."""
        if self.kind not in ("phylo_interaction", "ar1"):
            return list(grouping.levels)
        rows = table.take(first_rows(grouping))
        first = _labels(rows.grouping(group[:-1]))
        last = rows.numeric(group[-1], "a time").tolist() if self.kind == "ar1" else _labels(rows.grouping(group[-1:]))
        return list(zip(first, last))

    def source(self, group: tuple[Expr, ...], grouping: Factor, table: Table) -> Source:
        options = {
            key: (word_of if key == "model" else value_of)(expr, table.env)
            for key, expr in self.options
            if key not in ("rho", "time")
        }
        try:
            return KINDS[self.kind].build(self.keys(group, grouping, table), **options)
        except OSError as error:
            raise FormulaError(
                f"{self.kind}() cannot read a file: {error}. To name an object, use no quotes."
            ) from None

    def rho(self, env: Mapping[str, Any], default: float | None = 1.0) -> float | None:
        options = dict(self.options)
        rho = value_of(options["rho"], env) if "rho" in options else default
        if rho is not None and (isinstance(rho, bool) or not isinstance(rho, Real) or not 0 <= float(rho) <= 1):
            raise FormulaError(f"rho must be a number from 0 to 1, or NULL to estimate it, not {rho!r}.")
        return None if rho is None else float(rho)


def first_rows(grouping: Factor) -> np.ndarray:
    """The first row of each level."""
    first = np.empty(len(grouping.levels), np.int64)
    first[grouping.codes[::-1]] = np.arange(len(grouping.codes))[::-1]
    return first


def _labels(factor: Factor) -> list[str]:
    return [factor.levels[code] for code in factor.codes]
