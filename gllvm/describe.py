"""Compile a multivariate formula and its data to a model description."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from drm.arrays import Bools, Floats
from drm.description import Description, Response
from drm.effects.regression import Coder
from drm.errors import FormulaError, listing, warn
from drm.families import Family, gaussian, gaussian_by_variance
from drm.formula import Coding, Expr, Table, Terms
from drm.specify import Formulas, responses
from drm.specify.describe import SPECIALS, known_covariance
from drm.specify.fixed import fit_fixed_parts
from drm.specify.formulas import assign_roles, response_formulas
from drm.specify.level_models import add_level_models, level_terms
from drm.specify.random import RandomTerm, build_blocks, random_terms
from drm.specify.residual import link_constants, private_members
from gllvm import identification
from gllvm.cells import Cells, observe, trait_families
from gllvm.coding import ByTrait
from gllvm.keywords import KEYWORDS, read_keywords
from gllvm.levels import name_levels, named_group
from gllvm.residual import Residual, settle_residual, trim_diagonal
from gllvm.stacking import Stacking, says_intercept
from gllvm.terms import Term

ALL_SPECIALS = (*KEYWORDS, *SPECIALS)


class Compiled(NamedTuple):
    description: Description
    stacking: Stacking
    cells: Cells
    terms: dict[str, Term]  # by level, which is also the name of the term's block
    residual: Residual


def compile_model(
    formulas: Formulas,
    data: Table,
    family: Any,
    weights: Any,
    trait: str,
    roles: Mapping[str, str | None],
    column_data: Any,
) -> Compiled:
    """`roles` gives the columns of `unit`, `unit_obs` and `cluster`."""
    if formulas.has_two_responses:
        raise FormulaError("gllvm takes its responses from one formula: write traits(a, b) ~ 1 + x.")
    (first,), rest = response_formulas(formulas, gaussian())
    assert first.left is not None and not isinstance(first.right, float)
    rights = [statement.right for statement in (first, *rest) if not isinstance(statement.right, float)]
    data, weight = responses.weights_column(data, weights)
    stacking = Stacking.learn(first.left, rights, data, trait, column_data)
    families = trait_families(family, stacking, formulas.subjects)

    written = {"mu": stacking.terms(first.right, ALL_SPECIALS, response=True)}
    for statement in rest:
        if statement.subject and not isinstance(statement.right, float):
            written.setdefault(statement.subject, stacking.terms(statement.right, ALL_SPECIALS, response=False))
    keywords = [k for dpar, each in written.items() for k in read_keywords(dpar, each, stacking.trait, data.env)]
    bars = [bar for dpar, each in written.items() for bar in random_terms(dpar, each)]
    needed: list[Expr] = [v for part in (*written.values(), *keywords, *bars) for v in part.variables]
    needed += [v for s in rest if not s.subject for v in level_terms(s.left, s.right).variables]  # type: ignore[arg-type]
    table, variance, matrix = _known_variances(written, families, stacking.cells(data))
    cells, kept = observe(stacking, data, table, [*needed, *filter(None, [weight, variance])], families)
    table, sampling = cells.table, None
    if variance is not None:
        cells.y["known"] = responses.non_negative(table, variance, "a sampling variance")
    elif matrix is not None:
        if weight is not None:
            raise FormulaError(responses.WEIGHTS_WITH_MATRIX)
        diagonal, sampling = responses.split_sampling_matrix(matrix, kept, np.ones((len(table), 1), bool))
        cells.y["known"] = diagonal[:, 0]

    families = list(dict.fromkeys(cells.families))
    assigned = assign_roles([first], rest, families)
    fixed = {dpar: written.get(dpar, written["mu"]) for dpar in cells.locations if dpar in assigned.predictors}
    fixed |= {dpar: each for dpar, each in written.items() if dpar in assigned.predictors}
    notes = identification.check_traits_vary(cells, written["mu"])
    terms = []
    for keyword, name in zip(keywords, name_levels(keywords, roles, table)):
        term, said = trim_diagonal(Term(keyword, name, cells, np.zeros(len(cells.traits), bool)), "sigma" in written)
        terms, notes = [*terms, term], notes + said
    residual = settle_residual(terms, cells, written.get("sigma"), assigned.constants)
    estimated = cells.normal & np.isnan(residual.sd)
    by_trait = "sigma" in written and cells.trait in written["sigma"].variables
    pooled = bool(estimated.any()) and not by_trait
    identification.check_terms(terms, bars, written, estimated & by_trait, pooled)
    if "sigma" not in assigned.constants:
        identification.check_bars(bars, cells, written.get("sigma"))

    parts, row_weights = _responses(cells, residual, str(first.left)), responses.read_weights(table, weight)
    codings: dict[str, Coder] = {}
    for dpar in dict.fromkeys(dpar for part in parts for dpar in part.family.dpars if dpar in assigned.predictors):
        codings[dpar] = cells.coder(dpar, fixed[dpar], table) if dpar in fixed else _default(dpar, cells, residual)
    constants = {}
    for dpar, value in assigned.constants.items():
        for each in (part.family for part in parts if dpar in part.family.dpars):
            constants |= link_constants({dpar: value}, each)
    if constants.get("sigma") == -np.inf:  # lognormal traits, which have no known variance to carry the floor
        constants["sigma"] = float(np.log(np.nanmin(residual.sd)))
    # A bar in the response's formula moves every contrast of a multinomial trait, each in its own way.
    bars = [bar._replace(dpar=dpar) for bar in bars for dpar in (cells.locations if bar.dpar == "mu" else [bar.dpar])]
    random = {each.dpar for each in (*bars, *keywords)}
    regressions, units = fit_fixed_parts(codings, parts, table, row_weights, random, strata=cells.code)

    groups = [(cells.trait,), *(k.group for k in keywords)]
    groups += [tuple(named_group(role, column, table)) for role, column in roles.items() if column is not None]
    blocks = [term.block(units, groups) for term in terms]
    if residual.term is not None:
        blocks = [
            _as_residual(b, residual.term, parts, row_weights) if b.name == residual.term.name else b for b in blocks
        ]
    ordinary = build_blocks(bars, table, units, cells.coder, taken=[term.name for term in terms])
    blocks += add_level_models(ordinary, assigned.level_models, table)
    if sampling is not None:
        blocks.append(responses.sampling_block(sampling, ["mu"], units))

    doubts = identification.shared_scales(terms, ordinary, cells, pooled)
    doubts += _lacks_intercepts(written["mu"], terms, bars, cells, stacking.wide and not says_intercept(first.right))
    for doubt in doubts:
        warn(doubt)
    notes += [*filter(None, [residual.note]), *doubts]
    description = Description(table, parts, regressions, tuple(blocks), row_weights, units, constants, tuple(notes))
    return Compiled(description, stacking, cells, {term.name: term for term in terms}, residual)


def _known_variances(written: dict[str, Terms], families: list[Family], table: Table) -> tuple[Table, Expr | None, Any]:
    """What `meta_V()` gives, which every trait's family must be able to take."""
    for family in dict.fromkeys(families):
        with_variances, (variance,), matrix = known_covariance(written, family, table)
    return with_variances, variance, matrix


def _responses(cells: Cells, residual: Residual, name: str) -> tuple[Response, ...]:
    """The cells of one family together, except that each ordinal trait has its own cutpoints."""
    gathered: dict[tuple[Family, str], list[int]] = {}
    for t, family in enumerate(cells.families):
        if isinstance(family, gaussian) and not np.isnan(residual.sd[t]):
            family = gaussian_by_variance()
        gathered.setdefault((family, cells.traits[t] if family.cutpoints else ""), []).append(t)
    found = []
    for (family, trait), members in gathered.items():
        rows = np.arange(len(cells.code)) if len(gathered) == 1 else np.flatnonzero(np.isin(cells.code, members))
        y = {column: cells.y[column][rows] for column in family.columns}
        if isinstance(family, gaussian_by_variance):
            y["known"] = y["known"] + residual.sd[cells.code[rows]] ** 2
        title = trait.replace("/", "_") or ("value" if name.startswith("traits(") else name)
        found.append(responses.make_response(title, family, rows, y, anchored=True))
    return tuple(found)


def _default(dpar: str, cells: Cells, residual: Residual) -> Coder:
    """A value for each trait, except that the normal traits share their residual SD, or have it fixed."""
    normal = cells.normal & (dpar == "sigma")
    own, pooled = cells.having(dpar) & ~normal, normal & np.isnan(residual.sd)
    if pooled.all():
        return Coding.learn(Terms(), cells.table)
    if own.all():
        return Coding.learn(Terms(False, fixed=((cells.trait,),)), cells.table)
    names = ["residual"] * bool(pooled.any()) + [f"{cells.trait}[{trait}]" for trait in cells.named(own)]
    copy = np.where(own, np.cumsum(own) - 1 + pooled.any(), pooled - 1)
    offset = np.where(normal & ~pooled, np.log(residual.sd), 0.0)
    return ByTrait(cells.trait, cells.traits, copy, Coding.learn(Terms(), cells.table), tuple(names), offset)


def _as_residual(block: Any, term: Term, parts: tuple[Response, ...], weights: Floats) -> Any:
    """A diagonal becomes the variance of its Gaussian cells, and needs no latent variables."""
    rows: Bools = np.zeros(len(weights), bool)
    for part in parts:
        rows[part.rows] = isinstance(part.family, gaussian_by_variance)
    latent = term.cells.normal[term.cells.code] & ~(rows & (term.keyword.mode != "dep"))
    if (weights[latent] != 1).any():
        raise FormulaError(
            f"Weights multiply each cell's own density, and '{term.keyword.call}' leaves these cells none of their own."
            " Drop the weights, or write latent(..., unique = FALSE) with 'sigma ~ 0 + trait'."
        )
    return block if term.keyword.mode == "dep" else replace(block, absorbable=private_members(block, rows))


def _lacks_intercepts(fixed: Terms, terms: list[Term], bars: list[RandomTerm], cells: Cells, unsaid: bool) -> list[str]:
    """`unsaid` is whether a wide formula wrote neither 0 nor 1."""
    random = (each.bar for each in (*(term.keyword for term in terms), *bars) if each.group == (cells.trait,))
    if any(bar.terms.intercept for bar in random) or identification.has_own(fixed, frozenset(), cells):
        return []
    if ordinal := cells.named(np.array([family.cutpoints > 0 for family in cells.families])):
        return [
            f"The first cutpoint of {listing(ordinal)} is fixed at 0, and no intercept of the trait's own makes up for "
            f"that. Begin the right side with '1 +' in a wide formula, or with '0 + {cells.trait} +' in a long one."
        ]
    return [
        f"The traits have {'one intercept between them' if fixed.intercept else 'no intercepts'}, because in a "
        "traits() formula only a written 1 gives each its own, as in gllvmTMB. Begin the right side with '1 +'; "
        f"to keep this model, begin it with '{'shared(1)' if fixed.intercept else 0} +'."
    ] * unsaid
