"""The bivariate normal distribution."""

import numpy as np

from drm.arrays import Array
from drm.families.base import Columns
from drm.families.bivariate.elliptical import LINKS, geometry, normal_residuals
from drm.families.bivariate.margins import Bivariate
from drm.families.continuous.gaussian import Gaussian
from drm.families.special import LOG_2PI


class BivGaussian(Bivariate):
    """f(y) = exp(-(y - mu)' S^-1 (y - mu) / 2) / (2 pi sqrt|S|).

    S has the variances sigma_k^2 + known_k and the covariance rho12 sigma1 sigma2.

    >>> import drm
    >>> drm.families.biv_gaussian().dpars
    ('mu1', 'mu2', 'sigma1', 'sigma2', 'rho12')
    """

    links = LINKS
    margins = (Gaussian(), Gaussian())

    def log_density(self, y: Columns, eta: Columns) -> Array:
        cells, distance, log_det = geometry(y, eta)
        return -(cells * LOG_2PI + distance + log_det) / 2

    def sample(self, rng: np.random.Generator, eta: Columns, y: Columns) -> Array:
        return self.mean(eta, y) + normal_residuals(rng, eta, y)
