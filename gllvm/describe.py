"""Compile a multivariate formula and its data to a model description."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from drm.arrays import Bools, Floats
from drm.description import Description, Response
from drm.effects.block import Block
from drm.effects.regression import Coder
from drm.errors import FormulaError, listing, warn
from drm.families import Family, gaussian, gaussian_by_variance
from drm.formula import Call, Coding, Expr, Table, Terms
from drm.sources import Source
from drm.specify import Formulas, responses
from drm.specify.describe import SPECIALS, known_covariance
from drm.specify.fixed import fit_fixed_parts
from drm.specify.formulas import Roles, Statement, assign_roles, response_formulas
from drm.specify.level_models import add_level_models, level_terms
from drm.specify.random import RandomTerm, build_blocks, random_terms
from drm.specify.residual import link_constants, private_members
from gllvm import identification
from gllvm.cells import Cells, observe, trait_families
from gllvm.coding import ByTrait
from gllvm.keywords import KEYWORDS, Keyword, read_keywords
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


class Written(NamedTuple):
    """The formulas, read as terms over the cells."""

    by_dpar: dict[str, Terms]  # the response's own formula is under "mu"
    keywords: list[Keyword]
    bars: list[RandomTerm]
    variables: list[Expr]

    @classmethod
    def read(cls, right: Expr, rest: list[Statement], stacking: Stacking, env: Mapping[str, Any]) -> "Written":
        by_dpar, variables = {"mu": stacking.terms(right, ALL_SPECIALS, response=True)}, list[Expr]()
        for statement in rest:
            if isinstance(statement.right, float):
                continue
            if statement.subject:
                by_dpar.setdefault(statement.subject, stacking.terms(statement.right, ALL_SPECIALS, response=False))
            elif isinstance(statement.left, Call):
                variables += level_terms(statement.left, statement.right).variables
        keywords = [k for dpar, each in by_dpar.items() for k in read_keywords(dpar, each, stacking.trait, env)]
        bars = [bar for dpar, each in by_dpar.items() for bar in random_terms(dpar, each)]
        parts: list[Terms | Keyword | RandomTerm] = [*by_dpar.values(), *keywords, *bars]
        return cls(by_dpar, keywords, bars, [*variables, *(v for part in parts for v in part.variables)])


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
    written = Written.read(first.right, rest, stacking, data.env)
    cells, sampling = _observe(stacking, data, written, trait_families(family, stacking, formulas.subjects), weight)
    assigned = assign_roles([first], rest, list(dict.fromkeys(cells.families)))
    terms, residual, pooled, notes = _checked_terms(written, cells, roles, assigned.constants)

    table, parts = cells.table, _responses(cells, residual, str(first.left))
    row_weights = responses.read_weights(table, weight)
    # A bar in the response's formula moves every contrast of a multinomial trait, each in its own way.
    bars = [b._replace(dpar=dpar) for b in written.bars for dpar in (cells.locations if b.dpar == "mu" else [b.dpar])]
    random = {bar.dpar for bar in bars} | {term.keyword.dpar for term in terms}
    codings = _codings(written, assigned, parts, cells, residual)
    regressions, units = fit_fixed_parts(codings, parts, table, row_weights, random, strata=cells.code)

    groups = [(cells.trait,), *(term.keyword.group for term in terms)]
    groups += [tuple(named_group(role, column, table)) for role, column in roles.items() if column is not None]
    blocks = [term.block(units, groups) for term in terms]
    blocks = [_as_residual(b, t, parts, row_weights) if t is residual.term else b for b, t in zip(blocks, terms)]
    ordinary = build_blocks(bars, table, units, cells.coder, taken=[term.name for term in terms])
    blocks += add_level_models(ordinary, assigned.level_models, table)
    if sampling is not None:
        blocks.append(responses.sampling_block(sampling, ["mu"], units))

    doubts = identification.shared_scales(terms, ordinary, cells, pooled)
    doubts += _lacks_intercepts(written, cells, stacking.wide and not says_intercept(first.right))
    for doubt in doubts:
        warn(doubt)
    constants, notes = _constants(assigned, parts, residual), [*notes, *doubts]
    description = Description(table, parts, regressions, tuple(blocks), row_weights, units, constants, tuple(notes))
    return Compiled(description, stacking, cells, {term.name: term for term in terms}, residual)


def _observe(
    stacking: Stacking, data: Table, written: Written, families: list[Family], weight: Expr | None
) -> tuple[Cells, Source | None]:
    """The cells that can be used, with their known variances, and the source of any correlated sampling errors."""
    table, variance, matrix = _known_variances(written.by_dpar, families, stacking.cells(data))
    cells, kept = observe(stacking, data, table, [*written.variables, *filter(None, [weight, variance])], families)
    if variance is not None:
        cells.y["known"] = responses.non_negative(cells.table, variance, "a sampling variance")
    if matrix is None:
        return cells, None
    if weight is not None:
        raise FormulaError(responses.WEIGHTS_WITH_MATRIX)
    diagonal, sampling = responses.split_sampling_matrix(matrix, kept, np.ones((len(cells.table), 1), bool))
    cells.y["known"] = diagonal[:, 0]
    return cells, sampling


def _checked_terms(
    written: Written, cells: Cells, roles: Mapping[str, str | None], constants: Mapping[str, float]
) -> tuple[list[Term], Residual, bool, list[str]]:
    """The terms, the residual, whether the normal traits share an estimated sigma, and notes for the summary."""
    sigma, terms = written.by_dpar.get("sigma"), []
    notes = identification.check_traits_vary(cells, written.by_dpar["mu"])
    for keyword, name in zip(written.keywords, name_levels(written.keywords, roles, cells.table)):
        term, said = trim_diagonal(Term(keyword, name, cells, np.zeros(len(cells.traits), bool)), sigma is not None)
        terms.append(term)
        notes += said
    residual = settle_residual(terms, cells, sigma, constants)
    estimated, by_trait = cells.normal & np.isnan(residual.sd), sigma is not None and cells.trait in sigma.variables
    pooled = bool(estimated.any()) and not by_trait
    identification.check_terms(terms, written.bars, written.by_dpar, estimated & by_trait, pooled)
    if "sigma" not in constants:
        identification.check_bars(written.bars, cells, sigma)
    return terms, residual, pooled, [*notes, *filter(None, [residual.note])]


def _codings(
    written: Written, assigned: Roles, parts: tuple[Response, ...], cells: Cells, residual: Residual
) -> dict[str, Coder]:
    fixed = dict.fromkeys(cells.locations, written.by_dpar["mu"]) | written.by_dpar
    return {
        dpar: cells.coder(dpar, fixed[dpar], cells.table) if dpar in fixed else _default(dpar, cells, residual)
        for dpar in dict.fromkeys(dpar for part in parts for dpar in part.family.dpars)
        if dpar in assigned.predictors
    }


def _constants(assigned: Roles, parts: tuple[Response, ...], residual: Residual) -> dict[str, float]:
    found: dict[str, float] = {}
    for family in (part.family for part in parts):
        found |= link_constants({d: value for d, value in assigned.constants.items() if d in family.dpars}, family)
    if found.get("sigma") == -np.inf:  # lognormal traits, which have no known variance to carry the floor
        found["sigma"] = float(np.log(np.nanmin(residual.sd)))
    return found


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


def _as_residual(block: Block, term: Term, parts: tuple[Response, ...], weights: Floats) -> Block:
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


def _lacks_intercepts(written: Written, cells: Cells, unsaid: bool) -> list[str]:
    """`unsaid` is whether a wide formula wrote neither 0 nor 1."""
    fixed, bars = written.by_dpar["mu"], [each.bar for each in written.keywords] + [each.bar for each in written.bars]
    random = any(bar.group == (cells.trait,) and bar.terms.intercept for bar in bars)
    if random or identification.has_own(fixed, frozenset(), cells):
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
