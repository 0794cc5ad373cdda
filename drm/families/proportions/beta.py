"""The beta distribution, by its mean and precision."""

import numpy as np
from scipy import special

from drm.arrays import Array
from drm.families.base import Columns, LinkedFamily, log_spread
from drm.families.links import LOG, Link, log_probabilities, probabilities
from drm.families.special import LOG_2PI, divergence, stirling, trigamma
from drm.families.support import OPEN_UNIT
from drm.lazy import jnp


class Beta(LinkedFamily):
    """f(y) = y^(a - 1) (1 - y)^(b - 1) / B(a, b), with a = mu / sigma^2 and b = (1 - mu) / sigma^2.

    >>> import drm
    >>> {dpar: link.name for dpar, link in drm.families.beta(link="probit").links.items()}
    {'mu': 'probit', 'sigma': 'log'}
    """

    link_choices = ("logit", "probit", "cloglog")
    support = OPEN_UNIT

    @property
    def links(self) -> dict[str, Link]:
        return {"mu": self.mu_link, "sigma": LOG}

    def prepare(self, y: Columns) -> dict[str, Array]:
        return {**y, "log_y": np.log(y["y"]), "log_rest": np.log1p(-y["y"])}

    def log_density(self, y: Columns, eta: Columns) -> Array:
        log_phi = -2 * eta["sigma"]
        total = stirling(log_phi) + (log_phi - LOG_2PI) / 2
        sides = zip(log_probabilities(self.link, eta["mu"]), (y["y"], 1 - y["y"]), (y["log_y"], y["log_rest"]))
        for log_p, share, log_share in sides:
            misfit = jnp.exp(log_phi) * share * divergence(log_p - log_share)
            total = total + log_p / 2 - stirling(log_phi + log_p) - log_share - misfit
        return total

    def start(self, y: Columns) -> dict[str, Array]:
        mean = np.nanmean(y["y"])
        working = self.mu_link.forward(0.9 * y["y"] + 0.1 * mean)
        return {"mu": working, "sigma": log_spread(y["y"] / np.sqrt(mean * (1 - mean)))}

    def shapes(self, eta: Columns) -> tuple[Array, Array]:
        p, q = probabilities(self.link, eta["mu"])
        phi = np.exp(-2 * eta["sigma"])
        return p * phi, q * phi

    def variance(self, eta: Columns, y: Columns) -> Array:
        p, q = probabilities(self.link, eta["mu"])
        return p * q * special.expit(2 * eta["sigma"])

    def cdf(self, value: Array, eta: Columns, y: Columns) -> Array:
        return special.betainc(*self.shapes(eta), np.clip(value, 0, 1))

    def sample(self, rng: np.random.Generator, eta: Columns, y: Columns) -> Array:
        # Small shapes give draws that would round to 0 or 1: take the nearest float within the support.
        return np.clip(rng.beta(*self.shapes(eta)), np.finfo(float).tiny, np.nextafter(1, 0))

    def link_residual(self, eta: Columns, y: Columns) -> float:
        mu, sigma = self._averages(eta)
        return trigamma(mu / sigma**2) + trigamma((1 - mu) / sigma**2)
