"""The values that a response may take, and what to tell a user whose data lie outside them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from drm.arrays import Bools, Floats
from drm.errors import DataError, listing


@dataclass(frozen=True)
class Support:
    """A set of finite numbers: `description` completes "the family needs ..."."""

    description: str
    contains: Callable[[Floats], Bools]


REAL = Support("finite numbers", np.isfinite)
POSITIVE = Support("numbers above 0", lambda y: y > 0)
NON_NEGATIVE = Support("numbers of 0 or more", lambda y: y >= 0)
OPEN_UNIT = Support("proportions strictly between 0 and 1", lambda y: (y > 0) & (y < 1))
CLOSED_UNIT = Support("proportions from 0 to 1", lambda y: (y >= 0) & (y <= 1))
COUNTS = Support("whole numbers of 0 or more", lambda y: (y >= 0) & (y == np.floor(y)))
POSITIVE_COUNTS = Support("whole numbers of 1 or more", lambda y: (y >= 1) & (y == np.floor(y)))

# From the narrowest support to the widest: the first that holds the whole column gives the advice.
_ADVICE = (
    (lambda y: (y == 0) | (y == 1), "For 0s and 1s use 'binomial'."),
    (
        COUNTS.contains,
        "For counts use 'poisson' or 'nbinom2', with a formula for 'zi' or 'hu' if zeros arise in their own way;"
        " for successes out of trials use 'binomial' with cbind(successes, failures).",
    ),
    (OPEN_UNIT.contains, "For proportions use 'beta', or 'binomial' with cbind(successes, failures)."),
    (
        CLOSED_UNIT.contains,
        "For proportions that reach 0 or 1 use 'zero_one_beta', or 'binomial' with cbind(successes, failures).",
    ),
    (POSITIVE.contains, "For positive amounts use 'gamma' or 'lognormal'; for a rate, model the count with an offset."),
    (NON_NEGATIVE.contains, "For amounts with exact zeros use 'tweedie', 'hurdle_gamma' or 'hurdle_lognormal'."),
    (REAL.contains, "For values of either sign use 'gaussian' or 'student'; write a missing value as NaN."),
)


def require(support: Support, values: Floats, family: str, column: object, index: pd.Index, advice: str = "") -> None:
    """Raise a DataError if any value, other than a missing one, lies outside the support."""
    values = np.asarray(values, dtype=float)
    outside = ~np.isnan(values) & ~(np.isfinite(values) & support.contains(values))
    if not outside.any():
        return
    if np.isinf(values).any():
        advice = "Correct the infinite values, or write them as NaN to leave them out."
    advice = advice or next(text for holds, text in _ADVICE if holds(values[~np.isnan(values)]).all())
    shown = ", ".join(str(value).removesuffix(".0") for value in values[outside][:5])
    rows = "rows" if outside.sum() > 1 else "row"
    raise DataError(
        f"The {family} family needs {support.description}, but '{column}' has {shown}"
        f" in {rows} {listing(index[outside])}. {advice}"
    )
