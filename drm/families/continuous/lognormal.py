"""The lognormal distribution."""

import numpy as np
from scipy import special

from drm.arrays import Array
from drm.families.base import Columns, Family, log_spread
from drm.families.continuous.gaussian import normal_log_density
from drm.families.links import IDENTITY, LOG
from drm.families.support import POSITIVE


class Lognormal(Family):
    """log y ~ Normal(mu, sigma^2): f(y) = phi((log y - mu) / sigma) / (sigma y).

    >>> import drm
    >>> drm.families.lognormal().dpars
    ('mu', 'sigma')
    """

    links = {"mu": IDENTITY, "sigma": LOG}
    support = POSITIVE
    in_response_units = gaussian_in = ("mu",)
    scale_of = {"sigma": "mu"}

    def prepare(self, y: Columns) -> dict[str, Array]:
        return {**y, "log_y": np.log(y["y"])}

    def log_density(self, y: Columns, eta: Columns) -> Array:
        return normal_log_density(y["log_y"] - eta["mu"], eta["sigma"]) - y["log_y"]

    def start(self, y: Columns) -> dict[str, Array]:
        return {"mu": np.log(y["y"]), "sigma": log_spread(np.log(y["y"]))}

    def mean(self, eta: Columns, y: Columns) -> Array:
        mu, sigma = self.parameters(eta)
        return np.exp(mu + sigma**2 / 2)

    def variance(self, eta: Columns, y: Columns) -> Array:
        return self.mean(eta, y) ** 2 * np.expm1(np.exp(2 * eta["sigma"]))

    def cdf(self, value: Array, eta: Columns, y: Columns) -> Array:
        mu, sigma = self.parameters(eta)
        with np.errstate(divide="ignore"):
            return special.ndtr((np.log(np.maximum(value, 0)) - mu) / sigma)

    def sample(self, rng: np.random.Generator, eta: Columns, y: Columns) -> Array:
        return rng.lognormal(*self.parameters(eta))

    def link_residual(self, eta: Columns, y: Columns) -> float:
        return 0.0
