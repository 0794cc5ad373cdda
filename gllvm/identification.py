"""Models that the data cannot identify, refused with the reason and what to write instead."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from drm.arrays import Bools
from drm.effects.block import Block
from drm.effects.covariances import MAX_UNSTRUCTURED
from drm.effects.regression import MAX_COEFFICIENTS
from drm.errors import DataError, FormulaError, listing
from drm.formula import Call, Coding, Expr, Factor, Terms
from drm.specify.random import RandomTerm
from gllvm.cells import Cells
from gllvm.residual import residual_terms
from gllvm.terms import Term

MAX_CHECKED = 2_000  # a pattern with more free loadings is left to the check of the fit's curvature
SCALE_RATIO = 10  # traits whose SDs differ by more than this should not share a variance


def has_own(fixed: Terms, coefficient: frozenset, cells: Cells) -> bool:
    """Whether the fixed part gives each trait its own version of a coefficient; the intercept is the empty term."""
    own = coefficient | {cells.trait}
    return any(own <= set(term) and _all_factors(set(term) - own, cells) for term in fixed.fixed)


def _all_factors(variables: Iterable[Expr], cells: Cells) -> bool:
    return all(isinstance(cells.table.variable(variable, {}), Factor) for variable in variables)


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
            f"Every row used has the same value of {listing(cells.named(which), most=12)}. Leave out any such trait."
        )
    return [f"{note}, so only the other traits inform its coefficients." for note in notes]


def check_terms(
    terms: Sequence[Term], bars: Sequence[RandomTerm], fixed: dict[str, Terms], free_variance: Bools, pooled: bool
) -> None:
    """`free_variance` marks the normal traits with a residual SD of their own; `pooled` says that they share one."""
    for term in terms:
        _check_against_fixed(term, fixed[term.keyword.dpar])
        row_effect = _check_against_bars(term, bars)
        if term.keyword.mode == "latent":
            _check_rank(term, free_variance, pooled, row_effect)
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
    spellings = [{trait, *keyword.group}, {trait, *(Call("factor", (each,), ()) for each in keyword.group)}]
    for each in fixed.fixed if term.has_intercepts else ():
        if set(each) in spellings and _all_factors(each, term.cells):
            raise FormulaError(
                f"The fixed part already gives each {keyword.grouping} its own mean of each {trait}, so nothing is "
                f"left for '{keyword.call}'. Leave it out, or in a wide formula write shared() around it."
            )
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


def _check_against_bars(term: Term, bars: Sequence[RandomTerm]) -> bool:
    """Also says whether a bar gives the term's levels an effect that all the traits share."""
    keyword, trait, found = term.keyword, term.cells.trait, False
    for dpar, bar, structure in bars:
        if (dpar, set(bar.group), structure) != (keyword.dpar, set(keyword.bar.group), keyword.structure):
            continue
        own = set(map(frozenset, bar.terms.with_intercept))
        shared = bool(own & keyword.coefficients)
        by_trait = any(trait in each and each - {trait} in keyword.coefficients for each in own)
        if keyword.rho == 1 and (by_trait or (shared and keyword.mode in ("dep", "coef"))):
            raise FormulaError(
                f"'{keyword.call}' and the ordinary random effect of {keyword.grouping} describe the same covariance, "
                "so they cannot be told apart. Keep one of them."
            )
        found |= shared
    return found


def check_bars(bars: Sequence[RandomTerm], cells: Cells, sigma: Terms | None) -> None:
    """A bar that gives each normal cell an effect of its own is the residual, which only a keyword can take over."""
    if not cells.normal.any() or (sigma is not None and not set(sigma.variables) <= {cells.trait}):
        return
    for dpar, bar, structure in bars:
        by_trait = cells.trait in bar.group or (cells.trait,) in bar.terms.fixed
        if (
            dpar == "mu"
            and by_trait
            and not structure
            and cells.one_each(cells.table.grouping(bar.group), cells.normal)
        ):
            group = ":".join(str(each) for each in bar.group if each != cells.trait) or "unit"
            raise FormulaError(
                f"Every {group} has one value of each trait, so a random effect for each trait cannot be told from the "
                f"residual sigma. Write dep(1 | {group}) or indep(1 | {group}), which take its place."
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


def _check_rank(term: Term, free_variance: Bools, pooled: bool, row_effect: bool) -> None:
    """Sigma has T (T + 1) / 2 distinct entries, and can identify no more parameters than that (Ledermann 1937)."""
    keyword, cells, size = term.keyword, term.cells, len(term.effects)
    low_rank, levels = term.low_rank, len(term.grouping.levels)
    if size * low_rank.rank > MAX_COEFFICIENTS:
        raise FormulaError(
            f"'{keyword.call}' has {size * low_rank.rank:,} loadings, and the limit is {MAX_COEFFICIENTS:,}. "
            "Lower d, or leave out the rarest traits."
        )
    # A variance that a cell has anyway, or that a single choice cannot show, takes up its entry of the diagonal.
    diagonal = np.zeros(size, bool) if keyword.common else term.unique.copy()
    shared = keyword.common and bool(term.unique.any())
    if not keyword.source and len(term.coding.names) == 1:
        for traits in (cells.single_choice, free_variance):
            diagonal |= traits[term.traits] & term.one_cell_each(traits)
        shared |= pooled and term.one_cell_each(cells.normal)
    room = size * (size + 1) // 2 - int(diagonal.sum()) - (shared and not diagonal.all()) - row_effect
    if keyword.lv:  # the predictors' effects identify loadings too
        room = size * (size + 1) // 2
        predictors = len(Coding.learn(replace(keyword.lv, intercept=True), cells.table).names) - 1
        if not keyword.innovation and keyword.rank > predictors:
            raise FormulaError(
                f"With innovation = FALSE the scores of '{keyword.call}' are made of its predictors, which span "
                f"{predictors} factor{'s' * (predictors > 1)} and no more. Write d = {predictors}, or add predictors."
            )
    if not keyword.bar.correlated and len(term.coding.names) > 1:  # each coefficient has a Sigma of its own
        size //= len(term.coding.names)
        room = size * (size + 1) // 2 - int(diagonal.sum()) // len(term.coding.names)
    most = max(d for d in range(min(size, levels - 1) + 1) if size * d - d * (d - 1) // 2 <= max(room, 0))
    if keyword.loadings is not None:
        _check_pattern(term, diagonal)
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


def _check_pattern(term: Term, diagonal: Bools) -> None:
    """The free loadings are identified if no change in them, rotations aside, leaves Sigma as it is.

    `diagonal` marks the variances that something else takes up. The rank of d Sigma / d Lambda is the same at almost
    every Lambda, so one arbitrary point settles it.
    """
    low_rank, size, call = term.low_rank, len(term.effects), term.keyword.call
    row, column = np.nonzero(low_rank.free(size))
    if not len(row):
        raise FormulaError(
            f"'{call}' has no free loading, and its factors have variance 1, so it estimates nothing. Free a loading "
            f"with a missing value; for one effect that all the traits share, write (1 | {term.keyword.grouping})."
        )
    if term.keyword.lv or len(row) > MAX_CHECKED:
        return
    loadings = low_rank.filled(np.random.default_rng(0).uniform(0.5, 1.5, len(row)), size)
    cross, own = loadings[np.ix_(row, column)], loadings[row, column]
    same = (loadings.T @ loadings)[np.ix_(column, column)] - 2 * np.outer(diagonal[row] * own, own)
    values = np.linalg.eigvalsh((row[:, None] == row) * same + cross * cross.T)
    if (spare := np.count_nonzero(values < 1e-10 * max(values.max(), 1)) - len(low_rank.symmetries())) > 0:
        raise FormulaError(
            f"'{call}' has {len(row)} free loadings, which is {spare} more than the covariances of these traits can "
            "identify. Beside unique variances a factor needs three traits. Fix more loadings, or use fewer factors."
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
