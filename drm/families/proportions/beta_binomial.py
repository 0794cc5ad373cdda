"""The beta-binomial distribution."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from drm.arrays import Array
from drm.families.base import Columns
from drm.families.counts.nbinom import nbinom_log_density
from drm.families.counts.poisson import count_columns
from drm.families.links import LATENT_VARIANCE, Link, log_probabilities
from drm.families.proportions.beta import Beta
from drm.families.proportions.binomial import Successes, binomial_draws, require_repeated_trials
from drm.families.special import log_probability


class BetaBinomial(Successes):
    """f(y) = C(n, y) B(y + a, n - y + b) / B(a, b), with a = mu / sigma^2 and b = (1 - mu) / sigma^2.

    >>> import drm
    >>> drm.families.beta_binomial().dpars
    ('mu', 'sigma')
    """

    @property
    def mixing(self) -> Beta:
        return Beta(self.link)

    @property
    def links(self) -> dict[str, Link]:
        return self.mixing.links

    def prepare(self, y: Columns) -> dict[str, Array]:
        failures = y["trials"] - y["y"]
        return {
            **y,
            **count_columns(y["y"]),
            **count_columns(failures, "failures"),
            **count_columns(y["trials"], "trials"),
        }

    def log_density(self, y: Columns, eta: Columns) -> Array:
        # Successes and failures are independent negative binomials of sizes a and b, given their sum.
        def part(name: str, log_share: Array) -> Array:
            return nbinom_log_density(y, y["log_trials"] + log_share, log_share - 2 * eta["sigma"], name)

        log_p, log_q = log_probabilities(self.link, eta["mu"])
        return log_probability(part("y", log_p) + part("failures", log_q) - part("trials", 0.0))

    def check(self, y: Columns, column: Any, index: pd.Index) -> None:
        super().check(y, column, index)
        require_repeated_trials(y, column, "sigma")

    def start(self, y: Columns) -> dict[str, Array]:
        return super().start(y) | {"sigma": np.log(0.4)}

    def variance(self, eta: Columns, y: Columns) -> Array:
        return super().variance(eta, y) * (1 + (y["trials"] - 1) * special.expit(2 * eta["sigma"]))

    def cdf(self, value: Array, eta: Columns, y: Columns) -> Array:
        value, trials, a, b = np.broadcast_arrays(value, y["trials"], *self.mixing.shapes(eta))
        result = np.full(value.shape, np.nan)
        for n in np.unique(trials[~np.isnan(trials + value)]):
            rows = np.flatnonzero((trials == n) & ~np.isnan(value))
            for chunk in np.array_split(rows, min(len(rows), 1 + int(len(rows) * n / 1e6))):  # bounds the memory
                mass = _probabilities(n, a.flat[chunk][:, None], b.flat[chunk][:, None])
                result.flat[chunk] = np.sum(mass, axis=1, where=np.arange(n + 1) <= value.flat[chunk][:, None])
        return np.minimum(result, 1)

    def sample(self, rng: np.random.Generator, eta: Columns, y: Columns) -> Array:
        trials, a, b = np.broadcast_arrays(y["trials"], *self.mixing.shapes(eta))
        return binomial_draws(rng, trials, rng.beta(a, b))

    def link_residual(self, eta: Columns, y: Columns) -> float:
        return self.mixing.link_residual(eta, y) + LATENT_VARIANCE[self.link]


def _probabilities(n: float, a: Array, b: Array) -> Array:
    """f(0), ..., f(n) from the ratios of neighbours, which stay accurate in the binomial limit."""
    k = np.arange(n)
    log_ratios = np.log((n - k) / (k + 1) * (a + k) / (b + (n - k - 1)))
    return special.softmax(np.cumulative_sum(log_ratios, axis=1, include_initial=True), axis=1)
