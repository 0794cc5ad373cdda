"""Bars and structured terms, gathered into one block for each grouping and source."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from drm.arrays import Floats
from drm.effects.block import Block, Incidence, Member
from drm.effects.covariances import MAX_UNSTRUCTURED, Correlated
from drm.effects.regression import MAX_COEFFICIENTS, Coder, LeastSquares
from drm.errors import DataError, FormulaError
from drm.formula import Bar, Coding, Expr, Factor, Table, Terms, bars_of
from drm.sources import Source, independent
from drm.specify.arguments import arguments
from drm.specify.structures import KINDS, Structure

type Learner = Callable[[str, Terms, Table], Coder]  # codes the terms of one dpar


class RandomTerm(NamedTuple):
    dpar: str
    bar: Bar
    structure: Structure | None = None

    @property
    def group(self) -> tuple[Expr, ...]:
        return self.structure.group(self.bar.group) if self.structure else self.bar.group

    @property
    def variables(self) -> tuple[Expr, ...]:
        return (*self.bar.terms.variables, *self.group)


def random_terms(dpar: str, terms: Terms) -> list[RandomTerm]:
    found = [RandomTerm(dpar, bar) for bar in terms.bars]
    for call in terms.specials:
        if call.name in KINDS:
            options = KINDS[call.name].options
            given = arguments(call, ("bar", *options[:1]), (*options, "rho"))
            found += [RandomTerm(dpar, bar, Structure.of(call.name, given)) for bar in bars_of(given["bar"])]
    return found


def levels_of(group: tuple[Expr, ...], table: Table) -> Factor:
    grouping = table.grouping(group).take(slice(None))
    if len(grouping.levels) < 2:
        raise DataError(
            f"The grouping '{':'.join(map(str, group))}' has only the level '{grouping.levels[0]}' in the rows used, "
            "so its variance cannot be estimated. Leave that random effect out."
        )
    return grouping


def build_blocks(
    terms: Sequence[RandomTerm],
    table: Table,
    units: Mapping[str, Floats],
    learn: Learner = lambda dpar, terms, table: Coding.learn(terms, table),
    taken: Collection[str] = (),
) -> list[Block]:
    """`taken` holds the names of the model's other blocks."""
    gathered: dict[tuple[frozenset[Expr], Structure | None], list[RandomTerm]] = {}
    for term in terms:
        gathered.setdefault((frozenset(term.group), term.structure), []).append(term)
    _check_labels(gathered)
    blocks: list[Block] = []
    # A block is named for its grouping. Where several share one, the ordinary block keeps the plain name.
    for own in sorted(gathered.values(), key=lambda own: own[0].structure is not None):
        structure, group = own[0].structure, own[0].group
        name = ":".join(getattr(expr, "name", None) or str(expr) for expr in own[0].bar.group).replace("/", "_")
        while name in taken or name in (block.name for block in blocks):
            name += f"_{structure.kind if structure else 'group'}"
        grouping = levels_of(group, table)
        members, incidences, sets = _members(own, grouping, table, learn)
        source: Source = structure.source(group, grouping, table) if structure else independent(grouping.levels)
        level, rho = (KINDS[structure.kind].level, structure.rho(table.env)) if structure else ("group", 1.0)
        covariance = Correlated(sets, symmetric=structure is not None)
        blocks.append(
            Block(name, level, group, grouping.levels, members, incidences, (covariance,), source, units, rho)
        )
    return blocks


def _members(
    terms: list[RandomTerm], grouping: Factor, table: Table, learn: Learner
) -> tuple[tuple[Member, ...], tuple[Incidence, ...], tuple[tuple[int, ...], ...]]:
    """The members of a block, and the sets in which they are correlated."""
    members: list[Member] = []
    incidences = []
    sets: dict[object, list[int]] = {}
    for at, (dpar, bar, structure) in enumerate(terms):
        coding = learn(dpar, bar.terms, table)
        design, where = coding.design(table), ":".join(map(str, bar.group))
        if design.columns > (most := MAX_UNSTRUCTURED if bar.correlated else MAX_COEFFICIENTS):
            raise FormulaError(
                f"A bar in {dpar} gives each {where} {design.columns:,} {'' if bar.correlated else 'un'}correlated "
                f"effects, and the limit is {most:,}. A factor f with so many levels belongs after the bar, as in "
                f"(1 | {where}:f)."
            )
        if bar.correlated and design.index.shape[1] > 1:
            LeastSquares(f"the effects of {where} on {dpar}", coding, design).solve(0.0)
        incidences.append(Incidence(dpar, len(members) + np.arange(design.columns), design, grouping.codes, coding))
        earlier = {member.term for member in members if member.dpar == dpar}
        for name in coding.names:
            if name in earlier:
                raise FormulaError(
                    f"{dpar} has two random effects of '{name}' for {where}, which cannot be told apart. "
                    "A bar has an intercept unless it begins with 0, as in (1 | g) + (0 + x | g)."
                )
            # Unlabelled structured terms are correlated across dpars, and not within one, as in drmTMB.
            together = ("label", bar.label) if bar.label else ("term", name) if structure else ("bar", at)
            sets.setdefault(together if bar.correlated else len(members), []).append(len(members))
            members.append(Member(dpar, name, bar.label))
    return tuple(members), tuple(incidences), tuple(map(tuple, sets.values()))


def _check_labels(gathered: Mapping[tuple[frozenset[Expr], Structure | None], list[RandomTerm]]) -> None:
    seen: dict[tuple[frozenset[Expr], str], Structure | None] = {}
    for (group, structure), terms in gathered.items():
        for label in filter(None, (term.bar.label for term in terms)):
            if seen.setdefault((group, label), structure) != structure:
                raise FormulaError(
                    f"The label '{label}' joins terms whose levels are related in different ways. Give all of them "
                    "the same function and arguments, or give each kind a label of its own."
                )
