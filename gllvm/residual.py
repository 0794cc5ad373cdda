"""Who owns the variance of a single cell: the family's dispersion, or a term's diagonal."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from drm.arrays import Bools, Floats
from drm.errors import FormulaError, listing
from drm.families import Hurdle
from drm.formula import Terms
from drm.specify.residual import FLOOR
from gllvm.cells import Cells
from gllvm.terms import Term

STABILISER = 1e-3  # the residual SD left beside a term that is itself the residual, as a share of the trait's SD


class Residual(NamedTuple):
    """The residual SD of the normal traits, where it is not estimated."""

    sd: Floats  # for each trait; NaN if it is estimated, or the trait is not normal
    term: Term | None = None  # the one that takes its place
    note: str = ""


def trim_diagonal(term: Term, sigma_is_modelled: bool) -> tuple[Term, list[str]]:
    """Leave out the unique variances that `latent()` adds by itself, where they have no meaning."""
    keyword, cells, notes = term.keyword, term.cells, []
    if not (keyword.automatic and keyword.diagonal and term.has_intercepts):
        return term, []
    ordinal = np.array([family.cutpoints > 0 for family in cells.families])
    hurdle = np.array([isinstance(family, Hurdle) for family in cells.families])
    dropped = (cells.single_choice & ~ordinal) | (ordinal | hurdle).all() | (ordinal & term.one_cell_each(ordinal))
    if dropped.any():
        which = "" if dropped.all() else f" for {listing(cells.named(dropped))}"
        notes.append(
            f"The factors on {keyword.grouping} have no unique variances{which}: latent() leaves them out for "
            "presences, categories and hurdles."
        )
    if sigma_is_modelled and not keyword.asks_for_diagonal and term.one_cell_each(cells.normal):
        dropped = dropped | cells.normal
        notes.append(f"The formula for sigma takes the place of the unique variances on {keyword.grouping}.")
    return replace(term, without_diagonal=dropped), notes


def residual_terms(terms: Sequence[Term], among: Bools) -> list[Term]:
    """The terms that give each cell of these traits an independent effect with a variance of its own."""
    return [
        term
        for term in terms
        if (not term.keyword.source or term.keyword.rho == 0)
        and term.has_intercepts
        and (term.keyword.mode == "dep" or term.unique[among[term.traits]].any())
        and term.one_cell_each(among)
    ]


def settle_residual(
    terms: Sequence[Term], cells: Cells, formula: Terms | None, constants: Mapping[str, float]
) -> Residual:
    """`formula` is the one written for sigma, if any."""
    normal, estimated = cells.normal, Residual(np.full(len(cells.traits), np.nan))
    found = residual_terms(terms, normal)
    term, others = next(iter(found), None), found[1:]
    if term and others:
        raise FormulaError(
            f"'{term.keyword.call}' and '{others[0].keyword.call}' both give each cell a variance of its own, so they "
            "cannot be told apart. Drop one, or write latent(..., unique = FALSE)."
        )
    if normal.any() and "sigma" in constants:
        fixed = constants["sigma"]
        reached = any(
            each.one_cell_each(normal) and (each.keyword.mode == "dep" or each.unique.all()) for each in terms
        )
        if fixed == 0 and not (reached or cells.y.get("known", np.zeros(1)).all()):
            raise FormulaError(
                "With sigma = 0 something else must let each cell differ from its mean: an indep(), dep() or "
                "latent(unique = TRUE) term with one row for each level. Here there is none, so estimate sigma."
            )
        return Residual(np.where(normal, fixed or FLOOR * cells.spread, np.nan), term)
    if term is None:
        return estimated
    if formula is not None:
        if set(formula.variables) <= {cells.trait} and not (formula.bars or formula.specials):
            raise FormulaError(
                f"Every {term.keyword.grouping} has one value of each trait, so the variances of "
                f"'{term.keyword.call}' are the residual, and cannot be told from sigma. Leave out the formula for "
                "sigma, or use latent(..., unique = FALSE)."
            )
        return estimated
    sd = np.where(normal, STABILISER * cells.spread, np.nan)
    return Residual(
        sd,
        term,
        f"Every {term.keyword.grouping} has one value of each trait, so the variances at level '{term.name}' are the "
        f"residual. sigma is fixed at {STABILISER:g} of each trait's SD ({np.nanmin(sd):.3g} to {np.nanmax(sd):.3g}); "
        "it is not counted in df, and is left out of Sigma.",
    )
