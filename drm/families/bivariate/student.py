"""The elliptical bivariate t distribution."""

import numpy as np

from drm.arrays import Array
from drm.families.base import Columns
from drm.families.bivariate.elliptical import LINKS, geometry, normal_residuals
from drm.families.bivariate.margins import Bivariate
from drm.families.continuous.student import Student, t_log_density
from drm.families.links import LOG_MINUS_2


class BivStudent(Bivariate):
    """f(y) = (1 + (y - mu)' S^-1 (y - mu) / nu)^(-(nu + 2) / 2) / (2 pi sqrt|S|).

    S has the diagonal sigma_k^2 and the off-diagonal rho12 sigma1 sigma2. One nu = 2 + exp(eta) serves both responses.

    >>> import drm
    >>> drm.families.biv_student().dpars
    ('mu1', 'mu2', 'sigma1', 'sigma2', 'rho12', 'nu')
    """

    links = LINKS | {"nu": LOG_MINUS_2}
    margins = (Student(), Student())

    def log_density(self, y: Columns, eta: Columns) -> Array:
        cells, distance, log_det = geometry(y, eta)
        return t_log_density(distance, cells, eta["nu"]) - log_det / 2

    def sample(self, rng: np.random.Generator, eta: Columns, y: Columns) -> Array:
        nu = self.parameters(eta)[-1][..., None]
        return self.mean(eta, y) + normal_residuals(rng, eta, {}) * np.sqrt(nu / rng.chisquare(nu))
