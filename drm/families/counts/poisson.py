"""The Poisson distribution, and what the other counts take from it."""

import numpy as np
from scipy import special

from drm.arrays import Array
from drm.families.base import Columns, LinkedFamily
from drm.families.links import Link, log_mean
from drm.families.special import exp_remainder, log_factorial_remainder
from drm.families.support import COUNTS
from drm.lazy import jnp


def count_columns(counts: Array, name: str = "y") -> dict[str, Array]:
    """A count, its log (0 for a zero), and its Poisson log density at a mean equal to itself."""
    log_counts = np.log(np.where(counts == 0, 1.0, counts))
    return {name: counts, f"log_{name}": log_counts, f"peak_{name}": -log_factorial_remainder(counts)}


def poisson_log_density(y: Columns, log_mu: Array, name: str = "y") -> Array:
    """The peak less half the deviance, neither of which is large where a large count fits."""
    return jnp.where(
        y[name] == 0, -jnp.exp(log_mu), y[f"peak_{name}"] - y[name] * exp_remainder(log_mu - y[f"log_{name}"])
    )


def poisson_draws(rng: np.random.Generator, mu: Array) -> Array:
    """NumPy's sampler loses accuracy for a huge mean and then refuses it; by then the distribution is normal."""
    ordinary = mu < 1e12
    return np.where(ordinary, rng.poisson(np.where(ordinary, mu, 0)), np.round(rng.normal(mu, np.sqrt(mu))))


class Count(LinkedFamily):
    """A family on 0, 1, 2, ... with mean mu."""

    link_choices = ("log", "sqrt", "identity")
    support = COUNTS
    discrete = True

    def prepare(self, y: Columns) -> dict[str, Array]:
        return {**y, **count_columns(y["y"])}

    def start(self, y: Columns) -> dict[str, Array]:
        return {"mu": self.mu_link.forward(y["y"] + 0.5)}


class Poisson(Count):
    """f(y) = mu^y exp(-mu) / y!.

    >>> import drm
    >>> {dpar: link.name for dpar, link in drm.families.poisson(link="sqrt").links.items()}
    {'mu': 'sqrt'}
    """

    @property
    def links(self) -> dict[str, Link]:
        return {"mu": self.mu_link}

    def log_density(self, y: Columns, eta: Columns) -> Array:
        return poisson_log_density(y, log_mean(self.link, eta["mu"]))

    def log_zero_rate(self, y: Columns, eta: Columns) -> Array:
        return log_mean(self.link, eta["mu"])

    def variance(self, eta: Columns, y: Columns) -> Array:
        return self.mean(eta, y)

    def cdf(self, value: Array, eta: Columns, y: Columns) -> Array:
        return np.where(value < 0, 0.0, special.gammaincc(np.floor(value) + 1, self.mean(eta, y)))

    def survival(self, value: Array, eta: Columns, y: Columns) -> Array:
        return np.where(value < 0, 1.0, special.gammainc(np.floor(value) + 1, self.mean(eta, y)))

    def sample(self, rng: np.random.Generator, eta: Columns, y: Columns) -> Array:
        return poisson_draws(rng, self.mean(eta, y))

    def link_residual(self, eta: Columns, y: Columns) -> float:
        return float(np.log1p(1 / self._averages(eta)[0]))
