"""Compile distributional formulas and their data to a model description."""

from typing import Any

import numpy as np

from drm.arrays import Bools
from drm.description import Description
from drm.effects.regression import Coder
from drm.errors import DataError, FormulaError, listing
from drm.families import Family, resolve
from drm.formula import Coding, Expr, Name, Table, Terms, expand
from drm.specify import responses
from drm.specify.arguments import arguments, value_of
from drm.specify.fixed import WithoutIntercept, fit_fixed_parts
from drm.specify.formulas import Formulas, assign_roles, response_formulas
from drm.specify.level_models import add_level_models, level_terms
from drm.specify.random import build_blocks, random_terms
from drm.specify.residual import check_residual_is_identified, link_constants, remove_residual
from drm.specify.structures import KINDS

SPECIALS = (*KINDS, "meta_V")


def describe(formulas: Formulas, table: Table, family_given: object = "gaussian", weights: Any = None) -> Description:
    family = resolve(family_given, formulas.subjects)
    if family.responses == 1 and formulas.has_two_responses:
        family = resolve((family, family), formulas.subjects)
    own, rest = response_formulas(formulas, family)
    lefts = [statement.left for statement in own if statement.left]
    usable_rows(table, [], [[left] for left in lefts])
    roles = assign_roles(own, rest, [responses.categories(family, lefts[0], table)])
    terms = {dpar: expand(right, SPECIALS) for dpar, right in roles.predictors.items()}

    table, weight = responses.weights_column(table, weights)
    table, variances, matrix = known_covariance(terms, family, table)
    if matrix is not None and weight is not None:
        raise FormulaError(responses.WEIGHTS_WITH_MATRIX)
    needed = [variable for each in terms.values() for variable in each.variables]
    needed += [v for dpar, each in terms.items() for term in random_terms(dpar, each) for v in term.variables]
    needed += [variable for left, right in roles.level_models for variable in level_terms(left, right).variables]
    cells = [[left, *filter(None, [variance])] for left, variance in zip(lefts, variances)]
    kept, observed = usable_rows(table, [*needed, *filter(None, [weight])], cells)
    table = table if kept.all() else table.take(np.flatnonzero(kept))

    family = responses.categories(family, lefts[0], table)
    roles = assign_roles(own, rest, [family])
    terms = {dpar: terms.get(dpar) or expand(right, SPECIALS) for dpar, right in roles.predictors.items()}
    y, sampling = responses.response_columns(family, lefts, table), None
    if matrix is not None:
        diagonal, sampling = responses.split_sampling_matrix(matrix, kept, observed)
    for at, suffix in enumerate([""] if family.responses == 1 else "12"):
        y[f"y{suffix}"] = np.where(observed[:, at], y[f"y{suffix}"], np.nan)
        if matrix is not None:
            y[f"known{suffix}"] = diagonal[:, at]
        elif (variance := variances[at]) is not None:
            y[f"known{suffix}"] = np.nan_to_num(responses.non_negative(table, variance, "a sampling variance"))
    family.check(y, str(lefts[0]) if family.responses == 1 else tuple(map(str, lefts)), table.index)
    responses.check_variation(family, lefts, y)
    response = responses.make_response(", ".join(map(str, lefts)), family, np.arange(len(table)), y)

    constants = link_constants(roles.constants, family)
    if "rho12" in family.dpars and -np.inf in constants.values():
        if "rho12" in formulas.subjects and "rho12" in terms:
            raise FormulaError("With a residual SD of 0 there is no residual correlation. Leave out 'rho12'.")
        constants["rho12"] = 0.0
        terms.pop("rho12", None)
    codings: dict[str, Coder] = {
        dpar: WithoutIntercept.learn(dpar, each, table) if family.cutpoints else Coding.learn(each, table)
        for dpar, each in terms.items()
    }
    random = [term for dpar, each in terms.items() for term in random_terms(dpar, each)]
    if random:
        responses.check_effects_can_compile(family)
    row_weights = responses.read_weights(table, weight)
    regressions, units = fit_fixed_parts(codings, [response], table, row_weights, {term.dpar for term in random})
    blocks = add_level_models(build_blocks(random, table, units), roles.level_models, table)
    if sampling is not None:
        blocks.append(responses.sampling_block(sampling, family.locations, units))
    description = Description(table, (response,), regressions, tuple(blocks), row_weights, units, constants)
    check_residual_is_identified(description)
    return remove_residual(description) if -np.inf in constants.values() else description


def usable_rows(table: Table, predictors: list[Expr], cells: list[list[Expr]]) -> tuple[Bools, Bools]:
    """The rows with every predictor and at least one response, and which responses each of those has."""
    columns = [table.used(cell) for cell in cells]
    observed = np.column_stack([table.complete(own) for own in columns])
    complete = table.complete(table.used(predictors))
    for own, present in zip(columns, observed.T):
        if not (complete & present).any():
            counts = {name: table.complete([name]).sum() for name in (*own, *table.used(predictors))}
            gaps = [name for name, count in counts.items() if count < len(table)]
            blank = [name for name in gaps if not counts[name]]
            reason = f"there are no values in {listing(blank)}" if blank else f"each row lacks one of {listing(gaps)}"
            reason = reason if gaps else "the data are empty"
            raise DataError(f"No rows are left to fit: {reason}.")
    kept = complete & observed.any(axis=1)
    return kept, observed[kept]


def known_covariance(terms: dict[str, Terms], family: Family, table: Table) -> tuple[Table, list[Expr | None], Any]:
    """What `meta_V()` gives: a column of variances for either response, or one matrix for all."""
    variances: list[Expr | None] = [None] * family.responses
    matrices = {}
    for dpar, call in ((dpar, c) for dpar, each in terms.items() for c in each.specials if c.name == "meta_V"):
        if dpar not in family.locations or f"known{dpar.removeprefix('mu')}" not in family.columns:
            raise FormulaError(f"meta_V() belongs in the formula of a Gaussian response, not in {family.name} {dpar}.")
        V, at = arguments(call, ("V",))["V"], family.locations.index(dpar)
        if isinstance(V, Name) and V.name not in table and V.name in table.env:
            value = value_of(V, table.env)
            if np.ndim(value) == 1 and len(value) == 2 * len(table) and family.responses == 2:
                value = np.diag(value)
            if np.ndim(value) > 1:
                matrices[V.name] = value
                continue
            if np.ndim(value) == 1:
                table = responses.with_vector(table, V.name, value, f"the variances in '{V.name}'")
        if variances[at] is not None:
            raise FormulaError(f"{dpar} has two meta_V() terms. Add their variances, and write one.")
        variances[at] = V
    if len(matrices) + any(variances) > 1:
        raise FormulaError("A matrix in meta_V() covers every response, so it must be the only meta_V() term.")
    if matrices and set(family.locations) - set(family.gaussian_in):
        raise FormulaError("A matrix in meta_V() needs Gaussian responses with the identity link.")
    return table, variances, next(iter(matrices.values()), None)
