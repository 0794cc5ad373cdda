"""Response, Pearson and randomised quantile residuals."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from scipy import special

from drm.arrays import Floats
from drm.effects.parameters import Values
from drm.results import uncertainty
from drm.results.prediction import shaped
from drm.results.rows import Predictors, Rows, response_names
from drm.results.simulation import observed
from drm.results.tables import choice

if TYPE_CHECKING:
    from drm.results.fit import Fit

TAIL = 1e-15  # nearer to 0 or 1, a probability is lost to rounding


def moments(rows: Rows, values: Values, eta: Predictors) -> tuple[Floats, Floats]:
    """The mean and variance of each response on the scale of `y`, shaped (..., rows, 1 or 2)."""
    leading = next(iter(eta.values())).shape[:-1]
    found = np.empty((2, *leading, rows.size, rows.responses[0].family.responses))
    for response, own in rows.by_response(eta, values):
        for whole, method in zip(found, (response.family.expected, response.family.variance)):
            whole[..., response.rows, :] = method(own, response.y).reshape(*leading, len(response.rows), -1)
    return found[0], found[1]


def quantile_residuals(rows: Rows, values: Values, eta: Predictors, rng: np.random.Generator) -> Floats:
    """The normal score of a point drawn uniformly between P(Y < y) and P(Y <= y) (Dunn and Smyth 1996)."""
    y = observed(rows)
    share = rng.random(y.shape)
    for response, own in rows.by_response(eta, values):
        family, value = response.family, y[response.rows] if y.shape[1] == 2 else y[response.rows, 0]
        low, high = (cdf(value, own, response.y).reshape(len(value), -1) for cdf in (family.cdf_below, family.cdf))
        share[response.rows] = low + share[response.rows] * (high - low)
    return np.where(np.isnan(y), np.nan, special.ndtri(share.clip(TAIL, 1 - TAIL)))


def drawn_quantile_residuals(fit: "Fit", rng: np.random.Generator) -> Floats:
    """Given one draw of the effects, and not their shrunken estimates, a true model's residuals are standard normal."""
    rows = Rows(fit, errors="known")
    values, eta = next(uncertainty.predictor_draws(fit.estimates, rows, 1, rng, at_estimates=True))
    return quantile_residuals(rows, {k: x[0] for k, x in values.items()}, {k: x[0] for k, x in eta.items()}, rng)


def residuals(fit: "Fit", type: str = "response", seed: int | None = 0) -> pd.Series | pd.DataFrame:
    """For each row, one of

    - "response": the response less `fitted()`; for a binomial, as proportions.
    - "pearson": that over its SD, given the random effects.
    - "quantile": randomised quantile residuals, given one draw of the random effects. They are standard normal under
      the model, whatever the family. `seed` repeats the draws.

    >>> import drm
    >>> fit = drm.fit("body_mass_g ~ sex", drm.datasets.penguins())
    >>> float(fit.residuals("pearson").std(ddof=0).round(3))
    1.0
    """
    rows = Rows(fit)
    if choice("type", type, ("response", "pearson", "quantile")) == "quantile":
        found = drawn_quantile_residuals(fit, np.random.default_rng(seed))
    else:
        if all(r.family.categorical and not r.family.cutpoints for r in rows.responses):
            raise ValueError("Unordered categories have no differences. Ask for residuals('quantile').")
        mean, variance = moments(rows, fit.estimates.values, uncertainty.central_predictors(fit.estimates, rows))
        scale = np.sqrt(variance) if type == "pearson" else np.ones(mean.shape)
        for response in rows.responses:
            if response.family.categorical and not response.family.cutpoints:
                scale[response.rows] = np.nan
            for at, key in enumerate(["trials"] if mean.shape[1] == 1 else ["trials1", "trials2"]):
                scale[response.rows, at] *= response.y.get(key, 1.0) if type == "response" else 1.0
        with np.errstate(all="ignore"):  # a row without trials has no residual
            found = (observed(rows) - mean) / scale
    return shaped(found, rows.index, response_names(rows.responses[0], fit), "residual")
