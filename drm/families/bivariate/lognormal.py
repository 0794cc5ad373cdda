"""The bivariate lognormal distribution."""

import numpy as np

from drm.arrays import Array
from drm.families.base import Columns
from drm.families.bivariate.elliptical import LINKS
from drm.families.bivariate.gaussian import BivGaussian
from drm.families.bivariate.margins import Bivariate
from drm.families.continuous.lognormal import Lognormal
from drm.lazy import jnp


class BivLognormal(Bivariate):
    """f(y1, y2) = g(log y1, log y2) / (y1 y2), where g is the bivariate normal density.

    >>> import drm
    >>> drm.families.biv_lognormal().dpars
    ('mu1', 'mu2', 'sigma1', 'sigma2', 'rho12')
    """

    links = LINKS
    margins = (Lognormal(), Lognormal())

    def log_density(self, y: Columns, eta: Columns) -> Array:
        logs = {"y1": y["log_y1"], "y2": y["log_y2"]}
        return BivGaussian().log_density(logs, eta) - sum(jnp.where(jnp.isnan(v), 0.0, v) for v in logs.values())

    def sample(self, rng: np.random.Generator, eta: Columns, y: Columns) -> Array:
        return np.exp(BivGaussian().sample(rng, eta, {}))
