"""The negative binomial distribution, with a variance that is linear or quadratic in the mean."""

from abc import abstractmethod

import numpy as np
from scipy import special

from drm.arrays import Array
from drm.families.base import Columns
from drm.families.counts.poisson import Count, poisson_draws, poisson_log_density
from drm.families.links import LOG, Link, log_mean
from drm.families.special import exp_remainder, log_softplus, softplus, stirling, trigamma
from drm.lazy import jnp


def nbinom_log_density(y: Columns, log_mu: Array, log_size: Array, name: str = "y") -> Array:
    """A Poisson log density at the mean mu (r + y) / (r + mu), plus terms that vanish as the size r grows."""
    gap = jnp.where(y[name] == 0, 0.0, softplus(y[f"log_{name}"] - log_size))  # log((r + y) / r)
    shift = gap - softplus(log_mu - log_size)
    gammas = jnp.where(y[name] == 0, 0.0, stirling(log_size + gap) - stirling(log_size) - gap / 2)
    return poisson_log_density(y, log_mu + shift, name) - jnp.exp(log_size) * exp_remainder(shift) + gammas


class NegativeBinomial(Count):
    """f(y) = Gamma(y + r) / (Gamma(r) y!) (r / (r + mu))^r (mu / (r + mu))^y, for a size r that a subclass gives."""

    @abstractmethod
    def log_size(self, log_mu: Array, log_sigma: Array) -> Array: ...

    @property
    def links(self) -> dict[str, Link]:
        return {"mu": self.mu_link, "sigma": LOG}

    def log_density(self, y: Columns, eta: Columns) -> Array:
        log_mu = log_mean(self.link, eta["mu"])
        return nbinom_log_density(y, log_mu, self.log_size(log_mu, eta["sigma"]))

    def log_zero_rate(self, y: Columns, eta: Columns) -> Array:
        log_mu = log_mean(self.link, eta["mu"])
        log_size = self.log_size(log_mu, eta["sigma"])
        return log_size + log_softplus(log_mu - log_size)

    def _mean_and_size(self, eta: Columns) -> tuple[Array, Array]:
        mu = self.parameters(eta)[0]
        return mu, np.exp(self.log_size(np.log(mu), eta["sigma"]))

    def variance(self, eta: Columns, y: Columns) -> Array:
        mu, size = self._mean_and_size(eta)
        return mu + mu**2 / size

    def cdf(self, value: Array, eta: Columns, y: Columns) -> Array:
        mu, size = self._mean_and_size(eta)
        return np.where(value < 0, 0.0, _incomplete_beta(size, np.floor(value) + 1, size, mu))

    def survival(self, value: Array, eta: Columns, y: Columns) -> Array:
        mu, size = self._mean_and_size(eta)
        return np.where(value < 0, 1.0, _incomplete_beta(np.floor(value) + 1, size, mu, size))

    def sample(self, rng: np.random.Generator, eta: Columns, y: Columns) -> Array:
        mu, size = self._mean_and_size(eta)
        return poisson_draws(rng, rng.gamma(size, mu / size))


def _incomplete_beta(a: Array, b: Array, part: Array, rest: Array) -> Array:
    """I_x(a, b) at x = part / (part + rest), by way of 1 - x where x would round to 1."""
    x, complement = part / (part + rest), rest / (part + rest)
    return np.where(x < 0.5, special.betainc(a, b, x), special.betaincc(b, a, complement))


class Nbinom1(NegativeBinomial):
    """The negative binomial with size r = mu / sigma^2, and so variance mu (1 + sigma^2).

    >>> import drm
    >>> drm.families.nbinom1().dpars
    ('mu', 'sigma')
    """

    def log_size(self, log_mu: Array, log_sigma: Array) -> Array:
        return log_mu - 2 * log_sigma

    def start(self, y: Columns) -> dict[str, Array]:
        return super().start(y) | {"sigma": np.log1p(np.nanvar(y["y"]) / (np.nanmean(y["y"]) + 0.5) / 2) / 2}

    def link_residual(self, eta: Columns, y: Columns) -> float:
        mu, sigma = self._averages(eta)
        return float(np.log1p((1 + sigma**2) / mu))


class Nbinom2(NegativeBinomial):
    """The negative binomial with size r = 1 / sigma^2, and so variance mu + sigma^2 mu^2.

    >>> import drm
    >>> drm.families.nbinom2().dpars
    ('mu', 'sigma')
    """

    def log_size(self, log_mu: Array, log_sigma: Array) -> Array:
        return -2 * log_sigma

    def start(self, y: Columns) -> dict[str, Array]:
        # The likelihood is flat towards the Poisson limit, so begin with clear overdispersion.
        return super().start(y) | {"sigma": np.log(0.7)}

    def link_residual(self, eta: Columns, y: Columns) -> float:
        return trigamma(self._averages(eta)[1] ** -2)
