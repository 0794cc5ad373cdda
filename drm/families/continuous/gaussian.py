"""The normal distribution, with an optional known variance for each row."""

import numpy as np
from scipy import special

from drm.arrays import Array
from drm.families.base import Columns, Family, LinkedFamily, log_spread
from drm.families.links import IDENTITY, LOG, Link
from drm.families.special import LOG_2PI, softplus
from drm.lazy import jnp


def normal_log_density(residual: Array, log_sd: Array) -> Array:
    z = residual * jnp.exp(-log_sd)
    return -(z * z + LOG_2PI) / 2 - log_sd


def add_known(log_sigma: Array, known: Array) -> tuple[Array, Array]:
    """The log of the total SD, sqrt(sigma^2 + known), and of sigma's share of it. Sigma may be 0 where known > 0."""
    present = known > 0
    log_known = jnp.log(jnp.where(present, known, 1.0))
    log_ratio = 2 * log_sigma - log_known
    log_total = jnp.where(present, (log_known + softplus(log_ratio)) / 2, log_sigma)
    return log_total, jnp.where(present, -softplus(-log_ratio) / 2, 0.0)


class Normal(Family):
    """What follows from being normal with a given `mean` and `variance`."""

    columns = ("y", "known")

    def cdf(self, value: Array, eta: Columns, y: Columns) -> Array:
        return special.ndtr((value - self.mean(eta, y)) / np.sqrt(self.variance(eta, y)))

    def sample(self, rng: np.random.Generator, eta: Columns, y: Columns) -> Array:
        return rng.normal(self.mean(eta, y), np.sqrt(self.variance(eta, y)))

    def link_residual(self, eta: Columns, y: Columns) -> float:
        return 0.0


class Gaussian(LinkedFamily, Normal):
    """y ~ Normal(mu, v) with v = sigma^2 + known: f(y) = exp(-(y - mu)^2 / (2 v)) / sqrt(2 pi v).

    >>> import drm
    >>> {dpar: link.name for dpar, link in drm.families.gaussian(link="log").links.items()}
    {'mu': 'log', 'sigma': 'log'}
    """

    link_choices = ("identity", "log")

    @property
    def links(self) -> dict[str, Link]:
        return {"mu": self.mu_link, "sigma": LOG}

    @property
    def in_response_units(self) -> tuple[str, ...]:
        return ("mu",) if self.link == "identity" else ()

    @property
    def gaussian_in(self) -> tuple[str, ...]:
        return self.in_response_units

    @property
    def scale_of(self) -> dict[str, str]:
        return {"sigma": "mu"} if self.link == "identity" else {}

    def log_density(self, y: Columns, eta: Columns) -> Array:
        mu = eta["mu"] if self.link == "identity" else jnp.exp(eta["mu"])
        return normal_log_density(y["y"] - mu, add_known(eta["sigma"], y["known"])[0])

    def start(self, y: Columns) -> dict[str, Array]:
        spread = log_spread(y["y"])
        working = y["y"] if self.link == "identity" else np.log(np.maximum(y["y"], np.exp(spread) / 10))
        return {"mu": working, "sigma": spread}

    def variance(self, eta: Columns, y: Columns) -> Array:
        return self.parameters(eta)[1] ** 2 + y.get("known", 0.0)


class GaussianByVariance(Normal):
    """y ~ Normal(mu, variance + known), for a residual variance that is made of random effects."""

    links = {"mu": IDENTITY, "variance": IDENTITY}
    in_response_units = gaussian_in = ("mu",)

    def log_density(self, y: Columns, eta: Columns) -> Array:
        return normal_log_density(y["y"] - eta["mu"], jnp.log(eta["variance"] + y["known"]) / 2)

    def start(self, y: Columns) -> dict[str, Array]:
        return {"mu": y["y"], "variance": np.exp(2 * log_spread(y["y"]))}

    def mean(self, eta: Columns, y: Columns) -> Array:
        return self.parameters(eta)[0]

    def variance(self, eta: Columns, y: Columns) -> Array:
        return self.parameters(eta)[1] + y.get("known", 0.0)
