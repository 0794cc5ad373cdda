"""New responses from a fitted model."""

from copy import copy
from dataclasses import replace
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from drm.arrays import Floats
from drm.description import Response
from drm.effects.parameters import Values
from drm.errors import DataError, FormulaError
from drm.formula import Name
from drm.laplace.approximation import Approximation
from drm.results import uncertainty
from drm.results.rows import Effects, Predictors, Rows, response_names
from drm.specify.responses import non_negative

if TYPE_CHECKING:
    from drm.results.fit import Fit


def checked_count(argument: str, value: Any, least: int = 1) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < least:
        raise ValueError(f"{argument} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def response_keys(response: Response) -> tuple[str, ...]:
    return response.family.columns[: response.family.responses]


def observed(rows: Rows) -> Floats:
    """The responses, shaped (rows, 1 or 2)."""
    y = np.empty((rows.size, rows.responses[0].family.responses))
    for response in rows.responses:
        y[response.rows] = np.column_stack([response.y[key] for key in response_keys(response)])
    return y


def sample(rows: Rows, values: Values, eta: Predictors, rng: np.random.Generator) -> Floats:
    """A new response for each row of `eta`, shaped (..., rows, 1 or 2)."""
    leading = next(iter(eta.values())).shape[:-1]
    y = np.empty((*leading, rows.size, rows.responses[0].family.responses))
    for response, own in rows.by_response(eta, values):
        y[..., response.rows, :] = response.family.sample(rng, own, response.y).reshape(
            *leading, len(response.rows), -1
        )
    return y


def replicate(rows: Rows, fit: Approximation, rng: np.random.Generator, count: int | None = None) -> Floats:
    """Responses simulated at the estimates: one set, or `count` of them along a first axis."""
    effects = [r.effects(fit.values, fit.nodes) + r.noise(fit.values, rng, count) for r in rows.reaches]
    eta = rows.predictors(fit.values, effects)
    return sample(
        rows,
        fit.values,
        eta if count is None else {d: np.broadcast_to(x, (count, rows.size)) for d, x in eta.items()},
        rng,
    )


def with_constants(rows: Rows, trials: Any, known: Any) -> Rows:
    """The rows with these numbers of trials and known variances: each a number, an array, or the name of a column."""
    responses, columns = list(rows.responses), {key for r in rows.responses for key in r.y}
    counted = any((r.y[key] > 1).any() for r in rows.description.responses for key in r.y if key.startswith("trials"))
    if counted and trials is None and not rows.is_fitted:
        raise DataError("New counts of successes need their numbers of trials. Give trials=10, or a column's name.")
    for stem, given in (("trials", trials), ("known", known)):
        if given is None:
            continue
        if not any(key.startswith(stem) for key in columns):
            raise FormulaError(f"The family of this model takes no `{stem}`.")
        numbers = non_negative(rows.table, Name(given), stem) if isinstance(given, str) else np.asarray(given, float)
        whole = stem == "known" or (numbers % 1 == 0).all()
        if numbers.shape not in ((), (rows.size,)) or not (whole and np.isfinite(numbers).all() and numbers.min() >= 0):
            kind = "a whole number" if stem == "trials" else "a variance"
            raise DataError(f"`{stem}` must be {kind} of 0 or more, for all the rows or for each of the {rows.size:,}.")
        for at, r in enumerate(responses):
            own = np.broadcast_to(numbers, rows.size)[r.rows]
            responses[at] = replace(r, y={key: own if key.startswith(stem) else y for key, y in r.y.items()})
    rows = copy(rows)
    rows.responses = tuple(responses)
    return rows


def simulate(
    fit: "Fit",
    n: int = 1,
    newdata: Any = None,
    *,
    effects: Effects = "new",
    seed: int | None = None,
    coords: Any = None,
    trials: Any = None,
    known: Any = None,
) -> pd.DataFrame:
    """`n` sets of new responses, as the columns 0, 1, ...; with two responses the columns are (response, number).

    All random effects are drawn again, structured ones too, unless `effects` is "conditional", "population" or the
    groupings to keep. The parameters are the estimates, or under NUTS posterior draws. Offsets, trials and known
    variances stay as they were; for `newdata`, give `trials` and `known` as in `predict`.

    >>> import drm
    >>> fit = drm.fit("body_mass_g ~ sex + (1 | species)", drm.datasets.penguins())
    >>> fit.simulate(5, seed=1).shape
    (333, 5)
    """
    n, rng, estimates = checked_count("n", n), np.random.default_rng(seed), fit.estimates
    errors = "new" if known is None else None
    rows = Rows(fit, newdata, "new" if effects == "average" else effects, None, "expected", coords, errors=errors)
    rows = with_constants(rows, trials, known)
    if nameless := [reach.block.grouping for reach in rows.reaches if reach.labels is None and reach.latent]:
        raise DataError(
            f"The new data lack the grouping '{nameless[0]}', which says what rows share an effect. Add it."
        )
    if isinstance(estimates, Approximation):
        size = max(1, uncertainty.BATCH // rows.size)
        batches = [replicate(rows, estimates, rng, min(size, n - start)) for start in range(0, n, size)]
    else:
        batches = [sample(rows, *batch, rng) for batch in uncertainty.predictor_draws(estimates, rows, n, rng)]
    y, (response, *others) = np.concatenate(batches), rows.description.responses
    if y.shape[-1] == 2:
        columns = pd.MultiIndex.from_product([response_names(response, fit), range(n)])
        return pd.DataFrame(y.transpose(1, 2, 0).reshape(rows.size, -1), rows.index, columns)
    table = pd.DataFrame(y[..., 0].T, rows.index)
    if response.family.categorical and not others:
        kind = pd.CategoricalDtype(response.family.levels, bool(response.family.cutpoints))  # type: ignore[attr-defined]
        return table.apply(lambda codes: pd.Categorical.from_codes(codes.astype(int), dtype=kind))
    for each in (each for each in rows.responses if each.family.categorical):  # stacked with other families
        labels = np.array(each.family.levels, "O")  # type: ignore[attr-defined]
        table = table.astype(object)
        table.iloc[each.rows] = labels[y[:, each.rows, 0].T.astype(int)]
    return table
