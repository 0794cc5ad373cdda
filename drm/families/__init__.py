"""Response families."""

from drm.families.base import Family
from drm.families.bivariate.gaussian import BivGaussian as biv_gaussian
from drm.families.continuous.gaussian import Gaussian as gaussian
from drm.families.continuous.gaussian import GaussianByVariance as gaussian_by_variance
from drm.families.links import Link
from drm.families.lookup import resolve

__all__ = ["Family", "Link", "biv_gaussian", "gaussian", "gaussian_by_variance", "resolve"]
