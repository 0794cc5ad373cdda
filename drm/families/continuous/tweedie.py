"""The Tweedie distribution with a power between 1 and 2."""

import numpy as np
from scipy import special

from drm.arrays import Array
from drm.families.base import Columns, LinkedFamily, log_spread
from drm.families.continuous.tweedie_series import log_series
from drm.families.counts.poisson import poisson_draws
from drm.families.links import LOG, LOGIT_MINUS_1, Link, log_mean, log_probabilities
from drm.families.special import LOG_2PI, exp_remainder, log_factorial_remainder
from drm.families.support import NON_NEGATIVE
from drm.lazy import jnp


class Tweedie(LinkedFamily):
    """Exact zeros and positive amounts, with mean mu and variance sigma^2 mu^nu, for nu = 1 + expit(eta).

    f(0) = exp(-r), and f(y) is the sum over j >= 1 of Poisson(j; r) Gamma(y; shape j alpha, mean j mu / r), where
    r = mu^(2 - nu) / (sigma^2 (2 - nu)) and alpha = (2 - nu) / (nu - 1).

    >>> import drm
    >>> drm.families.tweedie().dpars
    ('mu', 'sigma', 'nu')
    """

    link_choices = ("log",)
    support = NON_NEGATIVE

    @property
    def links(self) -> dict[str, Link]:
        return {"mu": self.mu_link, "sigma": LOG, "nu": LOGIT_MINUS_1}

    def prepare(self, y: Columns) -> dict[str, Array]:
        return {**y, "log_y": np.log(np.where(y["y"] == 0, 1.0, y["y"]))}

    def log_density(self, y: Columns, eta: Columns) -> Array:
        zero, log_mu, log_alpha = y["y"] == 0, log_mean(self.link, eta["mu"]), -eta["nu"]
        log_above, log_below = log_probabilities("logit", eta["nu"])  # of nu - 1 and 2 - nu
        below = jnp.exp(log_below)
        log_m = below * jnp.where(zero, log_mu, y["log_y"]) - 2 * eta["sigma"] - log_below
        m, d = jnp.exp(log_m), log_mu - y["log_y"]
        misfit = m * (exp_remainder(below * d) + jnp.exp(log_alpha) * exp_remainder(-jnp.exp(log_above) * d))
        series = log_series(jnp.where(zero, 0.0, log_m), log_alpha)
        return jnp.where(zero, -m, series + log_alpha / 2 - LOG_2PI - y["log_y"] - misfit)

    def start(self, y: Columns) -> dict[str, Array]:
        mean = np.nanmean(y["y"]) or 1.0
        return {"mu": np.log(y["y"] + mean / 2), "sigma": log_spread(y["y"] / mean**0.75), "nu": 0.0}

    def variance(self, eta: Columns, y: Columns) -> Array:
        mu, sigma, nu = self.parameters(eta)
        return sigma**2 * mu**nu

    def _compound(self, eta: Columns) -> tuple[Array, Array, Array]:
        """The Poisson rate, and the shape and scale of each gamma."""
        mu, sigma, _ = self.parameters(eta)
        below, alpha = special.expit(-eta["nu"]), np.exp(-eta["nu"])
        rate = mu**below / (sigma**2 * below)
        return rate, alpha, mu / (rate * alpha)

    def cdf(self, value: Array, eta: Columns, y: Columns) -> Array:
        rate, alpha, scale = self._compound(eta)
        # Where the terms vary slowly with j and lie far from 0, every stride-th one gives the same average.
        stride = np.where(rate > 100, np.maximum(np.floor(np.sqrt(rate / (1 + alpha)) / 2), 1), 1)
        j, last = np.maximum(np.floor(rate - 9 * np.sqrt(rate)), 1), rate + 9 * np.sqrt(rate) + 20
        total = mass = np.exp(-rate)
        while np.any(j < last):
            excess = (j - rate) / rate
            weight = np.exp(j - rate - special.xlog1py(j, excess) - log_factorial_remainder(j))
            total = total + weight * special.gammainc(j * alpha, np.maximum(value, 0) / scale)
            mass, j = mass + weight, np.maximum(j + stride, np.nextafter(j, np.inf))
        return np.where(value < 0, 0.0, total / mass)

    def cdf_below(self, value: Array, eta: Columns, y: Columns) -> Array:
        return np.where(value == 0, 0.0, self.cdf(value, eta, y))

    def sample(self, rng: np.random.Generator, eta: Columns, y: Columns) -> Array:
        rate, alpha, scale = self._compound(eta)
        return rng.gamma(poisson_draws(rng, rate) * alpha, scale)

    def link_residual(self, eta: Columns, y: Columns) -> float:
        mu, sigma, nu = self._averages(eta)
        return float(np.log1p(sigma**2 * mu ** (nu - 2)))
