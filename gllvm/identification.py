"""Models that the data cannot identify, refused with the reason and what to write instead."""

import re
from collections.abc import Sequence

import numpy as np

from drm.arrays import Bools
from drm.effects.block import Block
from drm.errors import DataError, FormulaError, listing
from drm.formula import Factor, Terms
from gllvm.cells import Cells
from gllvm.residual import residual_terms
from gllvm.terms import Term

MAX_UNSTRUCTURED = 120  # effects in a dep() term: 7,260 parameters, whose Hessian takes 0.4 GB
MAX_LOADINGS = 20_000
SCALE_RATIO = 10  # traits whose SDs differ by more than this should not share a variance


def has_own(fixed: Terms, coefficient: frozenset, cells: Cells) -> bool:
    """Whether the fixed part gives each trait its own version of a coefficient; the intercept is the empty term."""
    return any(
        coefficient | {cells.trait} <= set(term)
        and all(isinstance(cells.table.variable(v, {}), Factor) for v in set(term) - coefficient - {cells.trait})
        for term in fixed.fixed
    )


def check_traits_vary(cells: Cells, fixed: Terms) -> list[str]:
    """Name the traits that are all zeros, all presences or constant. Random intercepts can carry the first two."""
    y, count = cells.y["y"], len(cells.traits)
    first = y[[rows[0] for rows in cells.rows]]
    constant = np.bincount(cells.code, y != first[cells.code], count) == 0
    counted = np.array(["trials" in family.columns for family in cells.families])
    full = counted & (np.bincount(cells.code, y != cells.y.get("trials", 0), count) == 0)
    continuous = np.array([not family.discrete for family in cells.families])
    notes = []
    for which, fault in ((constant & (first == 0), "0 in every row"), (full, "present in every row")):
        if which.any():
            notes.append(f"{listing(cells.named(which), most=12)} {'is' if which.sum() == 1 else 'are'} {fault}")
            if has_own(fixed, frozenset(), cells) or (which & continuous).any():
                raise DataError(
                    f"{notes[-1]} used, which says nothing about how it varies, and leaves its mean without a finite "
                    "estimate on the link scale. Leave out any such trait."
                )
    if (which := constant & continuous).any():
        raise DataError(
            f"{listing(cells.named(which), most=12)} has one value in every row used. Leave that trait out."
        )
    return [f"{note}, so only the other traits inform its coefficients." for note in notes]


def check_terms(terms: Sequence[Term], fixed: dict[str, Terms], free_variance: Bools, pooled: bool) -> None:
    """`free_variance` marks the normal traits with a residual SD of their own; `pooled` says that they share one."""
    for term in terms:
        _check_against_fixed(term, fixed[term.keyword.dpar])
        if term.keyword.mode == "latent":
            _check_rank(term, free_variance, pooled)
        elif term.keyword.mode == "dep":
            _check_unstructured(term)
        if term.keyword.rho is None:
            _check_rho(term, terms, free_variance, pooled)
    if terms:
        cells = terms[0].cells
        for term in residual_terms(terms, cells.single_choice):
            if term.keyword.common and not cells.single_choice.all():
                continue
            raise FormulaError(
                f"Every {term.keyword.grouping} has one presence or category for "
                f"{listing(cells.named(cells.single_choice), 3)}, which cannot show a variance of its own, so "
                f"'{term.keyword.call}' is not identified. For the associations "
                f"between traits write latent(1 | {term.keyword.grouping}, d = 2)."
            )


def _check_against_fixed(term: Term, fixed: Terms) -> None:
    keyword, trait = term.keyword, term.cells.trait
    lv = {frozenset(each) for each in keyword.lv.fixed} if keyword.lv else set()
    for coefficient in sorted(keyword.coefficients if keyword.mode == "coef" else lv, key=len):
        if has_own(fixed, coefficient, term.cells):
            name = ":".join(sorted(map(str, coefficient)))
            what = f"effect of {name}" if name else "intercept"
            advice = (
                f"Put only their mean there: {name or 1} in a long formula, shared({name or 1}) in a wide one."
                if keyword.mode == "coef"
                else f"Leave {name} out of the fixed part, or out of `lv`."
            )
            raise FormulaError(
                f"The fixed part already gives each {trait} its own {what}, so the one in '{keyword.call}' cannot be "
                f"told from it. {advice}"
            )


def _check_unstructured(term: Term) -> None:
    keyword, size, levels = term.keyword, len(term.effects), len(term.grouping.levels)
    instead = f"Write {keyword.call.name.replace('dep', 'latent')}(..., d = 2, unique = TRUE), with a few factors."
    if size > MAX_UNSTRUCTURED:
        raise FormulaError(
            f"'{keyword.call}' has {size * (size + 1) // 2:,} parameters for its {size:,} effects, and the limit is "
            f"{MAX_UNSTRUCTURED} effects. {instead}"
        )
    if levels <= size and term.one_cell_each(term.cells.normal):
        raise DataError(f"'{keyword.call}' needs more levels than its {size} traits, and has {levels}. {instead}")


def _check_rank(term: Term, free_variance: Bools, pooled: bool) -> None:
    """Sigma has T (T + 1) / 2 distinct entries, and can identify no more parameters than that (Ledermann 1937)."""
    keyword, cells, size = term.keyword, term.cells, len(term.effects)
    low_rank, levels = term.low_rank, len(term.grouping.levels)
    if size * low_rank.rank > MAX_LOADINGS:
        raise FormulaError(f"'{keyword.call}' has over the limit of {MAX_LOADINGS:,} loadings. Lower d.")
    # A variance that a cell has anyway, or that a single choice cannot show, takes up its entry of the diagonal.
    diagonal = np.zeros(size, bool) if keyword.common else term.unique.copy()
    shared = keyword.common and term.unique.any()
    if not keyword.source and len(term.coding.names) == 1:
        for traits in (cells.single_choice, free_variance):
            diagonal |= traits[term.traits] & term.one_cell_each(traits)
        shared |= pooled and term.one_cell_each(cells.normal)
    room = size * (size + 1) // 2 - np.count_nonzero(diagonal) - (shared and not diagonal.all())
    if keyword.lv:  # the predictors' effects identify loadings too
        room = size * (size + 1) // 2
    most = max(d for d in range(min(size, levels - 1) + 1) if size * d - d * (d - 1) // 2 <= room)
    if low_rank.pattern is not None:
        free = np.count_nonzero(low_rank.free(size)) - len(low_rank.symmetries())
        if free > room or low_rank.rank > size:
            raise FormulaError(
                f"'{keyword.call}' has {free} free loadings on {low_rank.rank} factors, but the covariances of "
                f"{size} traits can identify {room}. Fix more of them, or use fewer factors."
            )
    elif keyword.rank > most:
        limit = f"{levels} levels of {keyword.grouping}" if most == levels - 1 else f"{size} traits"
        beside = " beside their own variances" if room < size * (size + 1) // 2 and most < levels - 1 else ""
        advice = [f"d = {most}"] * (most > 0) + ["unique = FALSE"] * bool(term.unique.any() and keyword.rank < size)
        advice += [re.sub("latent$", "dep", keyword.call.name) + "() for any covariance"] * (
            not cells.single_choice.any()
        )
        raise FormulaError(
            f"'{keyword.call}' has {keyword.rank} factor{'s' * (keyword.rank > 1)}, but {limit} can identify at most "
            f"{most}{beside}. Write {', or '.join(advice) or 'a model with more traits'}."
        )


def _check_rho(term: Term, terms: Sequence[Term], free_variance: Bools, pooled: bool) -> None:
    """The unrelated share of a term, (1 - rho) I (x) Sigma, must not be something that the model already holds."""
    keyword = term.keyword
    for other in (each.keyword for each in terms if not each.keyword.source):
        if set(other.group) != set(keyword.group) or other.dpar != keyword.dpar:
            continue
        diagonal = keyword.mode == "indep" and other.diagonal and keyword.common >= other.common
        if other.coefficients >= keyword.coefficients and (other.mode in ("dep", "coef") or diagonal):
            raise FormulaError(
                f"The estimated rho of '{keyword.call}' cannot be told from '{other.call}', which holds the variation "
                "unrelated to the source already. Write rho = 1, or drop the second term."
            )
    normal = term.cells.normal
    taken = normal.all() and (free_variance.all() or (pooled and keyword.common))
    if keyword.mode == "indep" and taken and term.one_cell_each(normal):
        raise FormulaError(
            f"With one row for each {keyword.grouping}, the estimated rho of '{keyword.call}' cannot be told from the "
            "residual sigma. Add 'sigma = 0' to the bf(), or write rho = 1."
        )


def shared_scales(terms: Sequence[Term], bars: Sequence[Block], cells: Cells, pooled: bool) -> list[str]:
    """Say where one variance serves traits of very different scale."""
    spread = np.where(cells.spread > 0, cells.spread, np.nan)
    if np.isnan(spread).all() or np.nanmax(spread) <= SCALE_RATIO * np.nanmin(spread):
        return []
    trait = cells.trait
    shared = [("sigma", f"add 'sigma ~ 0 + {trait}' in a bf()")] * pooled
    for keyword in (term.keyword for term in terms if term.keyword.dpar == "mu"):
        if keyword.mode == "coef":
            shared.append((f"'{keyword.call}'", f"give each trait fixed coefficients, as in 0 + {trait} + {trait}:x"))
        elif keyword.common:
            shared.append((f"'{keyword.call}'", f"write indep(0 + {trait} | {keyword.grouping})"))
    shared += [
        (f"the random effect of {block.grouping}", f"write dep(0 + {trait} | {block.grouping})")
        for block in bars
        if any(member[:2] == ("mu", "Intercept") for member in block.members)
    ]
    wide, narrow = cells.traits[np.nanargmax(spread)], cells.traits[np.nanargmin(spread)]
    return [
        f"The SD of '{wide}' is {np.nanmax(spread) / np.nanmin(spread):,.0f} times that of '{narrow}', but {what} has "
        f"one variance for all traits, so the fit depends on their units. Standardise the traits, or {advice}."
        for what, advice in shared
    ]
