"""Student's t distribution."""

import numpy as np
from scipy import special

from drm.arrays import Array
from drm.families.base import Columns, Family, log_spread
from drm.families.links import IDENTITY, LOG, LOG_MINUS_2
from drm.families.special import LOG_2, LOG_2PI, softplus, stirling
from drm.lazy import jnp


def t_log_density(distance: Array, dimension: Array, eta_nu: Array) -> Array:
    """The standard t log density in 0, 1 or 2 dimensions, at a squared distance from its centre."""
    log_half_nu = softplus(eta_nu - LOG_2)
    nu, inverse_nu = 2 + jnp.exp(eta_nu), jnp.exp(-log_half_nu) / 2
    # The ratio of gamma functions, relative to its normal limit; it is exactly 1 in an even dimension.
    step = jnp.log1p(inverse_nu)
    ratio = stirling(log_half_nu + step) - stirling(log_half_nu) + (nu * step - 1) / 2
    kernel = (nu + dimension) * jnp.log1p(distance * inverse_nu)
    return jnp.where(dimension == 1, ratio, 0.0) - (dimension * LOG_2PI + kernel) / 2


class Student(Family):
    """f(y) = Gamma((nu + 1) / 2) / (Gamma(nu / 2) sqrt(nu pi) sigma) (1 + z^2 / nu)^(-(nu + 1) / 2).

    Here z = (y - mu) / sigma, so sigma is the scale and not the SD; nu = 2 + exp(eta) keeps the variance finite.

    >>> import drm
    >>> drm.families.student().dpars
    ('mu', 'sigma', 'nu')
    """

    links = {"mu": IDENTITY, "sigma": LOG, "nu": LOG_MINUS_2}
    in_response_units = ("mu",)
    scale_of = {"sigma": "mu"}

    def log_density(self, y: Columns, eta: Columns) -> Array:
        z = (y["y"] - eta["mu"]) * jnp.exp(-eta["sigma"])
        return t_log_density(z * z, 1, eta["nu"]) - eta["sigma"]

    def start(self, y: Columns) -> dict[str, Array]:
        return {"mu": y["y"], "sigma": log_spread(y["y"]), "nu": LOG_MINUS_2.forward(8.0)}

    def mean(self, eta: Columns, y: Columns) -> Array:
        return self.parameters(eta)[0]

    def variance(self, eta: Columns, y: Columns) -> Array:
        return self.parameters(eta)[1] ** 2 * (1 + 2 * np.exp(-eta["nu"]))

    def cdf(self, value: Array, eta: Columns, y: Columns) -> Array:
        mu, sigma, nu = self.parameters(eta)
        return special.stdtr(nu, (value - mu) / sigma)

    def sample(self, rng: np.random.Generator, eta: Columns, y: Columns) -> Array:
        mu, sigma, nu = self.parameters(eta)
        return mu + sigma * rng.standard_t(nu)

    def link_residual(self, eta: Columns, y: Columns) -> float:
        return float(np.mean(self.variance(eta, y)))
