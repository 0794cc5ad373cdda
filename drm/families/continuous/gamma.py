"""The gamma distribution, by its mean and coefficient of variation."""

import numpy as np
from scipy import special

from drm.arrays import Array
from drm.families.base import Columns, LinkedFamily, log_spread
from drm.families.links import LOG, Link, log_mean
from drm.families.special import LOG_2PI, exp_remainder, stirling, trigamma
from drm.families.support import POSITIVE
from drm.lazy import jnp


class Gamma(LinkedFamily):
    """f(y) = (a y / mu)^a exp(-a y / mu) / (y Gamma(a)), with shape a = 1 / sigma^2 and variance sigma^2 mu^2.

    >>> import drm
    >>> {dpar: link.name for dpar, link in drm.families.gamma(link="inverse").links.items()}
    {'mu': 'inverse', 'sigma': 'log'}
    """

    link_choices = ("log", "inverse", "identity")
    support = POSITIVE

    @property
    def links(self) -> dict[str, Link]:
        return {"mu": self.mu_link, "sigma": LOG}

    def prepare(self, y: Columns) -> dict[str, Array]:
        return {**y, "log_y": np.log(y["y"])}

    def log_density(self, y: Columns, eta: Columns) -> Array:
        log_shape = -2 * eta["sigma"]
        misfit = jnp.exp(log_shape) * exp_remainder(y["log_y"] - log_mean(self.link, eta["mu"]))
        return (log_shape - LOG_2PI) / 2 - stirling(log_shape) - y["log_y"] - misfit

    def start(self, y: Columns) -> dict[str, Array]:
        return super().start(y) | {"sigma": log_spread(y["y"] / np.nanmean(y["y"]))}

    def variance(self, eta: Columns, y: Columns) -> Array:
        mu, sigma = self.parameters(eta)
        return (sigma * mu) ** 2

    def cdf(self, value: Array, eta: Columns, y: Columns) -> Array:
        mu, sigma = self.parameters(eta)
        return special.gammainc(sigma**-2, np.maximum(value, 0) / (mu * sigma**2))

    def sample(self, rng: np.random.Generator, eta: Columns, y: Columns) -> Array:
        mu, sigma = self.parameters(eta)
        return np.maximum(rng.gamma(sigma**-2, mu * sigma**2), np.finfo(float).tiny)  # a draw can underflow to 0

    def link_residual(self, eta: Columns, y: Columns) -> float:
        return trigamma(self._averages(eta)[1] ** -2)
