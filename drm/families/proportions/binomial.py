"""The binomial distribution, and what the beta-binomial takes from it."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from drm.arrays import Array
from drm.errors import DataError, listing
from drm.families.base import Columns, LinkedFamily
from drm.families.links import LATENT_VARIANCE, Link, log_probabilities, probabilities
from drm.families.special import log_factorial_remainder
from drm.families.support import COUNTS, Support, require

_ZERO_OR_ONE = Support("0s and 1s, or cbind(successes, failures)", lambda y: (y == 0) | (y == 1))


class Successes(LinkedFamily):
    """A family for `y` successes out of `trials`, each with probability mu on average."""

    link_choices = ("logit", "probit", "cloglog")
    columns = ("y", "trials")
    support = COUNTS
    discrete = binary = True

    def check(self, y: Columns, column: Any, index: pd.Index) -> None:
        observed = ~np.isnan(y["y"])
        if np.all((y["trials"] == 1) | ~observed):
            return require(_ZERO_OR_ONE, y["y"], self.name, column, index)
        super().check(y, column, index)
        if (wrong := observed & ~(np.isfinite(y["trials"]) & COUNTS.contains(y["trials"] - y["y"]))).any():
            raise DataError(
                f"The {self.name} family needs whole numbers of failures, 0 or more, but '{column}' has others in"
                f" rows {listing(index[wrong])}. Write cbind(successes, failures), where failures = trials - successes."
            )
        return None

    def start(self, y: Columns) -> dict[str, Array]:
        return {"mu": self.mu_link.forward((y["y"] + 0.5) / (y["trials"] + 1))}

    def expected(self, eta: Columns, y: Columns) -> Array:
        return y["trials"] * self.mean(eta, y)

    def variance(self, eta: Columns, y: Columns) -> Array:
        p, q = probabilities(self.link, eta["mu"])
        return y["trials"] * p * q


def binomial_draws(rng: np.random.Generator, trials: Array, p: Array) -> Array:
    known = ~np.isnan(trials + p)
    return np.where(known, rng.binomial(np.where(known, trials, 0).astype(np.int64), np.where(known, p, 0)), np.nan)


def require_repeated_trials(y: Columns, column: object, dpar: str) -> None:
    if not np.any(~np.isnan(y["y"]) & (y["trials"] > 1)):
        raise DataError(
            f"'{column}' has one trial in each row, so '{dpar}' cannot be told from the probability of success."
            " Use plain 'binomial', or give cbind(successes, failures)."
        )


class Binomial(Successes):
    """f(y) = C(n, y) mu^y (1 - mu)^(n - y), for n trials.

    >>> import drm
    >>> {dpar: link.name for dpar, link in drm.families.binomial(link="probit").links.items()}
    {'mu': 'probit'}
    """

    @property
    def links(self) -> dict[str, Link]:
        return {"mu": self.mu_link}

    def prepare(self, y: Columns) -> dict[str, Array]:
        n = y["trials"]
        parts = (log_factorial_remainder(k) + special.xlogy(k, k / np.maximum(n, 1)) for k in (y["y"], n - y["y"]))
        return {**y, "log_choose": log_factorial_remainder(n) - sum(parts)}

    def log_density(self, y: Columns, eta: Columns) -> Array:
        log_p, log_q = log_probabilities(self.link, eta["mu"])
        return y["log_choose"] + y["y"] * log_p + (y["trials"] - y["y"]) * log_q

    def cdf(self, value: Array, eta: Columns, y: Columns) -> Array:
        k, q = np.floor(value), probabilities(self.link, eta["mu"])[1]
        return np.where(k < 0, 0.0, np.where(k >= y["trials"], 1.0, special.betainc(y["trials"] - k, k + 1, q)))

    def sample(self, rng: np.random.Generator, eta: Columns, y: Columns) -> Array:
        return binomial_draws(rng, y["trials"], self.mean(eta, y))

    def link_residual(self, eta: Columns, y: Columns) -> float:
        return LATENT_VARIANCE[self.link]
