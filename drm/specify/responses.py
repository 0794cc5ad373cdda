"""Responses, weights and known sampling covariances, as the families and blocks take them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from drm.arrays import Bools, Floats, Ints
from drm.description import Response
from drm.effects.block import Block, Incidence, Member
from drm.effects.covariances import Known
from drm.effects.parameters import Parameter
from drm.errors import DataError, FormulaError, listing
from drm.families import Family
from drm.formula import Call, Design, Expr, Factor, Name, Table
from drm.formula.factors import as_factor
from drm.sources import Source, sampling_covariance

WEIGHTS = "(weights)"  # the column that holds weights given as an array
MAX_ORDERED, MAX_UNORDERED = 1000, 30  # categories; unordered ones each have a predictor, with mixed derivatives
MAX_WITH_EFFECTS = 15  # unordered categories with random effects, which need those derivatives to the fourth order
WEIGHTS_WITH_MATRIX = "Weights multiply each row's own density, and rows tied by a full V have none. Drop one."


def with_vector(table: Table, name: str, values: Any, role: str) -> Table:
    """The table with one more column. A Series is matched to the rows by its index."""
    if isinstance(values, pd.Series) and not values.index.equals(table.index):
        if not (values.index.is_unique and table.index.isin(values.index).all()):
            raise DataError(f"The index of {role} does not match the data's. To go by position, use .to_numpy().")
        values = values.loc[table.index]
    if np.ndim(values) != 1 or len(values) != len(table):
        raise DataError(f"{role.capitalize()} must have one value for each of the {len(table):,} rows of the data.")
    return table.with_columns(**{name: values})


def weights_column(table: Table, weights: Any) -> tuple[Table, Expr | None]:
    if isinstance(weights, str) and weights not in table and not weights.isidentifier():
        raise FormulaError(f"weights='{weights}' names no column. To compute weights, pass them as an array.")
    if weights is None or isinstance(weights, str):
        return table, None if weights is None else Name(weights)
    return with_vector(table, WEIGHTS, weights, "the weights"), Name(WEIGHTS)


def non_negative(table: Table, column: Expr, role: str) -> Floats:
    values = table.numeric(column, role)
    if (values < 0).any():
        raise DataError(f"'{column}' cannot be {role}, as it is negative: {table.describe(values < 0, values)}.")
    return values


def read_weights(table: Table, column: Expr | None) -> Floats:
    weights = np.ones(len(table)) if column is None else non_negative(table, column, "the weights")
    if not weights.any():
        raise DataError("Every weight is 0, so there is nothing to fit.")
    return weights


def categories(family: Family, left: Expr, table: Table) -> Family:
    """A categorical family with the levels of its response."""
    if not family.categorical:
        return family
    values = table.variable(left)
    levels, ordered = as_factor(values).take(slice(None)).levels, "lower" in family.predictors
    if len(levels) < 2:
        raise DataError(f"The response '{left}' is {listing(levels)} in every row used, so there is nothing to model.")
    if len(levels) > (most := MAX_ORDERED if ordered else MAX_UNORDERED):
        raise DataError(
            f"'{left}' has {len(levels):,} categories, and the {family.name} family takes up to {most:,}. Merge "
            "categories; for measurements or counts, choose a family such as 'gaussian' or 'nbinom2'."
        )
    if isinstance(values, Factor) and not values.declared and values.text().any() and ordered:
        raise DataError(
            f"'{left}' is text, so the order of its categories ({listing(values.levels)}) is unknown. "
            "Declare it with pd.Categorical(values, categories=[lowest, ..., highest])."
        )
    return family.with_categories(levels)


def check_effects_can_compile(family: Family) -> None:
    if family.categorical and (count := len(family.predictors) + 1) > MAX_WITH_EFFECTS:
        raise DataError(
            f"The response has {count} categories, and with random effects the {family.name} family takes up to "
            f"{MAX_WITH_EFFECTS}. Merge categories, or fit their counts with gllvm.fit and family='poisson'."
        )


def response_columns(family: Family, lefts: Sequence[Expr], table: Table) -> dict[str, Floats]:
    """The family's columns: responses, numbers of trials, and known variances of 0."""
    y = {column: np.zeros(len(table)) for column in family.columns}
    for left, suffix in zip(lefts, [""] if family.responses == 1 else "12"):
        counted = f"trials{suffix}" in y
        if isinstance(left, Call) and left.name == "cbind":
            if not counted or len(left.args) != 2 or left.kwargs:
                raise FormulaError(
                    f"'{left}' must be cbind(successes, failures), under 'binomial' or 'beta_binomial'. "
                    "For two responses write mvbind(y1, y2)."
                )
            successes, failures = (non_negative(table, side, "a count") for side in left.args)
            y[f"y{suffix}"], y[f"trials{suffix}"] = successes + 0 * failures, np.nan_to_num(successes + failures)
            continue
        values = table.variable(left)
        if family.categorical:
            y["y"] = as_factor(values).recoded(family.levels).codes.astype(float)  # type: ignore[attr-defined]
        elif counted and isinstance(values, Factor) and len(values.levels) == 2 and values.text().any():
            y[f"y{suffix}"] = np.where(values.codes < 0, np.nan, values.codes)  # as in R, the second level is a success
        else:
            y[f"y{suffix}"] = table.numeric(left, "the response")
        if counted:
            y[f"trials{suffix}"] += 1
    return y


def check_variation(family: Family, lefts: Sequence[Expr], y: Mapping[str, Floats]) -> None:
    """A density has no bound at a constant, unless known variances keep it wide."""
    for left, column, margin in zip(lefts, family.columns, getattr(family, "margins", [family] * len(lefts))):
        values, known = y[column], y.get(column.replace("y", "known"), 0)
        if not margin.discrete and np.nanmin(values) == np.nanmax(values) and not np.any(known):
            raise DataError(
                f"The response '{left}' is constant, at {np.nanmax(values):g}, so there is no variation to model."
            )


def make_response(name: str, family: Family, rows: Ints, y: Mapping[str, Floats], anchored: bool = False) -> Response:
    """`anchored` holds an ordinal family's first cutpoint at 0, for a model that has an intercept."""
    if family.cutpoints <= anchored:
        return Response(name, family, rows, y)
    start, levels = family.start(y)["cutpoints"], family.levels  # type: ignore[attr-defined]
    origin = np.append(start[0], np.log(np.diff(start)))[anchored:]
    labels = tuple(f"{low}|{high}" for low, high in zip(levels, levels[1:]))[anchored:]
    title, support = (f"cutpoint_gaps_{name}", "positive") if anchored else ("cutpoints", "ordered")
    return Response(name, family, rows, y, Parameter(title, "cutpoints", labels, support, origin, np.eye(len(origin))))


def split_sampling_matrix(V: Any, rows: Bools, observed: Bools) -> tuple[Floats, Source | None]:
    """The known variances (rows used by responses) and the source of the rest of V, for the rows that are kept."""
    total, responses = len(rows), observed.shape[1]
    size = total * responses
    if np.shape(V) != (size, size):
        order = "" if responses == 1 else ", ordered row 1 response 1, row 1 response 2, row 2 response 1 and so on"
        raise DataError(
            f"V is {' by '.join(map(str, np.shape(V)))}, but the data have {total} rows, so it must be {size} by {size}"
            f"{order}. If a column of it holds labels, make that its index."
        )
    try:
        matrix = sparse.coo_array(V if sparse.issparse(V) else np.asarray(V, dtype=float))
    except (TypeError, ValueError) as error:
        raise DataError(f"V must hold only numbers: {error}.") from None
    # A missing response keeps a unit variance that nothing reads.
    place = np.full(size, -1)
    place[np.repeat(rows, responses)] = np.where(observed.ravel(), np.arange(observed.size), -1)
    i, j, absent = place[matrix.row], place[matrix.col], np.flatnonzero(~observed)
    kept = (i >= 0) & (j >= 0)
    cells = np.append(matrix.data[kept], np.ones(len(absent))), (np.append(i[kept], absent), np.append(j[kept], absent))
    variances, source = sampling_covariance(sparse.csr_array(cells, shape=(observed.size, observed.size)))
    return variances.reshape(observed.shape), source


def sampling_block(source: Source, locations: Sequence[str], units: Mapping[str, Floats]) -> Block:
    """Correlated sampling errors, as a block whose covariance is known."""
    rows = len(source.labels) // len(locations)
    ones = Design(np.zeros((rows, 1), np.int32), np.ones((rows, 1)), 1, np.zeros(rows))
    incidences = tuple(
        Incidence(dpar, np.zeros(1, int), ones, np.arange(rows) * len(locations) + at)
        for at, dpar in enumerate(locations)
    )
    members = (Member(locations[0], "sampling error"),)
    return Block("meta_V", "known", (), tuple(source.labels), members, incidences, (Known(),), source, units)
