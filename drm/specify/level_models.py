"""Formulas for a random effect's SD, `sd(g) ~ z`, and for a correlation between two, `corpair(g) ~ z`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from drm.effects.block import Block
from drm.effects.covariances import START, Correlated
from drm.effects.regression import Coder, LeastSquares, Regression
from drm.errors import DataError, FormulaError, listing, suggestion, warn
from drm.formula import Call, Coding, Expr, Factor, Table, Terms, expand
from drm.specify.arguments import arguments, word_of
from drm.specify.fixed import WithoutIntercept
from drm.specify.structures import first_rows


def level_terms(left: Call, right: Expr) -> Terms:
    terms = expand(right)
    if terms.bars:
        raise FormulaError(f"The formula for {left} describes the levels themselves, so it takes no random effects.")
    return terms


def level_regression(
    label: str, name: str, terms: Terms, block: Block, table: Table, start: float, intercept: bool = True
) -> Regression:
    """A regression with a row for each level of the block."""
    grouping = Factor(block.incidences[0].level, block.levels)
    first = first_rows(grouping)
    for column in table.used(terms.variables):
        values = table.column(column)
        numbers = values.codes if isinstance(values, Factor) else values
        if (varies := ~np.isclose(numbers, numbers[first][grouping.codes], rtol=1e-12, atol=0)).any():
            levels = listing([block.levels[code] for code in np.unique(grouping.codes[varies])], most=3)
            raise DataError(
                f"'{column}' varies within {block.grouping} {levels}, but the predictors of {label} must be constant "
                f"within each {block.grouping}. Use a summary such as its group mean, or put it in another formula."
            )
    rows = table.take(first)
    coding: Coder = Coding.learn(terms, rows) if intercept else WithoutIntercept.learn(label, terms, rows)
    squares = LeastSquares(label, coding, coding.design(rows))
    return squares.regression(name, squares.solve(start), np.ones(len(first)))


def add_level_models(blocks: Sequence[Block], formulas: Sequence[tuple[Call, Expr]], table: Table) -> list[Block]:
    blocks = list(blocks)
    for left, right in formulas:
        given = _read(left, table.env)
        at = _find_block(left, given, blocks)
        block, (covariance,) = blocks[at], blocks[at].covariances
        assert isinstance(covariance, Correlated)
        model = str(left), f"b_{left}".replace("/", "_"), level_terms(left, right), block, table
        if left.name == "corpair":
            pair, sets = _pair(left, given, block, covariance)
            pairs = {**covariance.pair_models, pair: level_regression(*model, 0.0)}
            covariance = replace(covariance, sets=sets, pair_models=pairs)
        else:
            member = _scaled_member(left, given, block, covariance)
            start = np.log(START * block.setting.scale[member])
            covariance = replace(
                covariance, sd_models={**covariance.sd_models, member: level_regression(*model, start)}
            )
        blocks[at] = replace(block, covariances=(covariance,))
    return blocks


def _read(left: Call, env: Mapping[str, Any]) -> dict[str, Any]:
    keywords = ("level", "block", "from", "to") if left.name == "corpair" else ("level", "block", "dpar", "coef")
    matched = arguments(left, ("group",), keywords)
    given: dict[str, Any] = {key: word_of(expr, env) for key, expr in matched.items() if key != "group"}
    given["groups"] = [frozenset(term) for term in expand(matched["group"]).fixed]
    if left.name[-1] in "12":
        given.setdefault("dpar", f"mu{left.name[-1]}")
    if left.name.startswith("sd_phylo"):
        _warn_of_old_spelling(left.name)
        given["level"] = "phylogenetic"
    return given


@cache
def _warn_of_old_spelling(name: str) -> None:
    current = name.replace("_phylo", "")
    warn(f'{name}(g) is deprecated. Write {current}(g, level = "phylogenetic").', FutureWarning)


def _find_block(left: Call, given: dict[str, Any], blocks: Sequence[Block]) -> int:
    # A series is found by its group alone, without the time.
    on_group = {at: b.level for at, b in enumerate(blocks) if given["groups"] == [frozenset(b.written_group)]}
    if not on_group:
        known = suggestion(left.args[0] if left.args else "", (":".join(map(str, b.written_group)) for b in blocks))
        raise FormulaError(
            f"{left} needs a random effect on that grouping, such as (1 | g), and there is none. {known}"
        )
    level = given.get("level", next(iter(on_group.values())) if len(on_group) == 1 else "group")
    found = [at for at, own in on_group.items() if own == level]
    if len(found) != 1:
        raise FormulaError(
            f'{left} matches {len(found)} blocks at level "{level}". {suggestion(level, on_group.values())}'
        )
    return found[0]


def _member(left: Call, block: Block, dpar: str | None, term: str | None, label: str | None) -> int:
    """The member meant. Left unsaid, it is the intercept of `mu`, or the only one that fits what was said."""
    term = "Intercept" if term == "(Intercept)" else term
    fitting = [
        at
        for at, member in enumerate(block.members)
        if dpar in (None, member.dpar) and label in (None, member.label) and _spelled(term or member.term, member.term)
    ]
    fitting = [at for at in fitting if block.members[at].dpar == "mu"] or fitting
    fitting = [at for at in fitting if block.members[at].term == "Intercept"] or fitting
    if len(fitting) != 1:
        effects = listing((f"{member.dpar}:{member.term}" for member in block.members), most=12)
        how = 'from = "mu:x"' if left.name == "corpair" else 'dpar = "mu", coef = "x"'
        raise FormulaError(
            f"{left} matches {len(fitting)} of the random effects of {block.grouping}, which are {effects}. "
            f"Pick one as in {how}."
        )
    return fitting[0]


def _spelled(written: str, term: str) -> bool:
    """Whether a term is named as here, `habitat[open]`, or as in R, `habitatopen`."""
    return written in (term, term.replace("[", "").replace("]", ""))


def _scaled_member(left: Call, given: dict[str, Any], block: Block, covariance: Correlated) -> int:
    member = _member(left, block, given.get("dpar"), given.get("coef"), given.get("block"))
    if member in covariance.sd_models:
        raise FormulaError(f"{left} and {covariance.sd_models[member].label} model the same SD. Keep one of them.")
    dpars = sorted(block.members[m].dpar for members in covariance.sets if member in members for m in members)
    if block.level == "phylogenetic" and dpars == ["mu1", "mu2", "sigma1", "sigma2"]:
        raise FormulaError(
            f"{left} models an SD directly, but the four-effect phylogenetic block in mu1, mu2, sigma1 and sigma2 "
            "already describes how the scales of those species vary. Keep the block, or keep the SD formula with "
            "phylo() in mu1 and mu2 alone."
        )
    return member


def _pair(
    left: Call, given: dict[str, Any], block: Block, covariance: Correlated
) -> tuple[tuple[int, int], tuple[tuple[int, ...], ...]]:
    """The two members, and the sets in an order that makes their partial correlation a plain one."""
    label = given.get("block")
    pairs = [s for s in covariance.sets if len(s) == 2 and label in (None, block.members[s[0]].label)]
    if "from" in given and "to" in given:
        ends = [given[end].partition(":") for end in ("from", "to")]
        first, second = (_member(left, block, dpar, term or None, label) for dpar, _, term in ends)
    elif len(pairs) == 1 and not {"from", "to"} & set(given):
        first, second = pairs[0]
    else:
        raise FormulaError(f'{left} must name its pair, as in from = "mu1", to = "mu2", or from = "mu", to = "mu:x".')
    members = next(members for members in covariance.sets if first in members)
    if second == first or second not in members:
        raise FormulaError(f"{left} needs two effects that are correlated. Give both bars one label: (1 | p | g).")
    earlier = [pair for pair in covariance.pair_models if pair[0] in members]
    if any(pair[0] != first or pair[1] == second for pair in earlier):
        raise FormulaError(
            f"{left} must share its `from` with {covariance.pair_models[earlier[0]].label} and differ in `to`. "
            "Other correlations could not vary freely and still make a valid covariance."
        )
    order = tuple(dict.fromkeys([first, *(pair[1] for pair in earlier), second, *members]))
    return (first, second), tuple(order if own == members else own for own in covariance.sets)
