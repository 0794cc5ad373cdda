"""Azzalini's skew-normal distribution, by its mean and SD."""

import math

import numpy as np

from drm.arrays import Array
from drm.families.base import Columns, Family, log_spread
from drm.families.continuous.gaussian import normal_log_density
from drm.families.links import IDENTITY, LOG
from drm.families.special import LOG_2, log_ndtr
from drm.lazy import jnp


def _standard_moments(nu: Array) -> tuple[Array, Array]:
    """The mean and SD of the density 2 phi(x) Phi(nu x), in NumPy or JAX."""
    mean = math.sqrt(2 / math.pi) * nu * (1 + nu * nu) ** -0.5
    return mean, (1 - mean * mean) ** 0.5


class SkewNormal(Family):
    """f(y) = 2 phi(x) Phi(nu x) s / sigma, at x = m + s (y - mu) / sigma.

    With m = nu sqrt(2 / (pi (1 + nu^2))) and s = sqrt(1 - m^2), mu is the mean and sigma the SD; nu is the slant.

    >>> import drm
    >>> drm.families.skew_normal().dpars
    ('mu', 'sigma', 'nu')
    """

    links = {"mu": IDENTITY, "sigma": LOG, "nu": IDENTITY}
    in_response_units = ("mu",)
    scale_of = {"sigma": "mu"}

    def log_density(self, y: Columns, eta: Columns) -> Array:
        m, s = _standard_moments(eta["nu"])
        x = m + s * (y["y"] - eta["mu"]) * jnp.exp(-eta["sigma"])
        return LOG_2 + normal_log_density(x, 0.0) + log_ndtr(eta["nu"] * x) + jnp.log(s) - eta["sigma"]

    def start(self, y: Columns) -> dict[str, Array]:
        # The likelihood is stationary at nu = 0 whatever the data, so begin well to one side.
        skew = np.nanmean((y["y"] - np.nanmean(y["y"])) ** 3)
        return {"mu": y["y"], "sigma": log_spread(y["y"]), "nu": math.copysign(1.5, skew)}

    def mean(self, eta: Columns, y: Columns) -> Array:
        return self.parameters(eta)[0]

    def variance(self, eta: Columns, y: Columns) -> Array:
        return self.parameters(eta)[1] ** 2

    def cdf(self, value: Array, eta: Columns, y: Columns) -> Array:
        from scipy.stats import skewnorm  # slow to import

        mu, sigma, nu = self.parameters(eta)
        m, s = _standard_moments(nu)
        return skewnorm.cdf(m + s * (value - mu) / sigma, nu)

    def sample(self, rng: np.random.Generator, eta: Columns, y: Columns) -> Array:
        mu, sigma, nu = self.parameters(eta)
        m, s = _standard_moments(nu)
        folded, plain = rng.standard_normal((2, *mu.shape))
        return mu + sigma * ((nu * np.abs(folded) + plain) / np.hypot(1, nu) - m) / s

    def link_residual(self, eta: Columns, y: Columns) -> float:
        return float(np.mean(self.variance(eta, y)))
