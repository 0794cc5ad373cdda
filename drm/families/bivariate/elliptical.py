"""The correlated residuals that the bivariate normal, lognormal and Student families share."""

import numpy as np

from drm.arrays import Array
from drm.families.base import Columns
from drm.families.bivariate.margins import side_by_side
from drm.families.continuous.gaussian import add_known
from drm.families.links import ATANH, IDENTITY, LOG
from drm.families.special import softplus
from drm.lazy import jnp

LINKS = {"mu1": IDENTITY, "mu2": IDENTITY, "sigma1": LOG, "sigma2": LOG, "rho12": ATANH}


def geometry(y: Columns, eta: Columns, response: str = "y") -> tuple[Array, Array, Array]:
    """How many cells are observed, their squared Mahalanobis distance, and the log determinant of their covariance."""
    cells = distance = log_det = log_share = jnp.zeros(())
    z = []
    for k in "12":
        value, log_sd = y[response + k], eta["sigma" + k]
        seen = ~jnp.isnan(value)
        log_sd = jnp.where(seen, log_sd, 0.0)
        if "known" + k in y:
            log_sd, share = add_known(log_sd, jnp.where(seen, y["known" + k], 0.0))
            log_share += share
        z.append(jnp.where(seen, value - eta["mu" + k], 0.0) * jnp.exp(-log_sd))
        cells, log_det = cells + seen, log_det + 2 * log_sd
    # The total correlation is r = rho12 * share. As sums of positive terms, 1 + r and 1 - r stay accurate near 0.
    log_share = jnp.where(cells == 2, log_share, -jnp.inf)
    for sign in (1, -1):
        eigenvalue = 2 * jnp.exp(log_share - softplus(-2 * sign * eta["rho12"])) - jnp.expm1(log_share)
        projection = z[0] + sign * z[1]
        distance, log_det = distance + projection * projection / (2 * eigenvalue), log_det + jnp.log(eigenvalue)
    return cells, distance, log_det


def normal_residuals(rng: np.random.Generator, eta: Columns, y: Columns) -> Array:
    """Normal pairs with SDs `sigma1` and `sigma2` and correlation `rho12`, plus noise of any known variance."""
    known = side_by_side(y.get("known" + k, 0.0) for k in "12")
    shape = np.broadcast_shapes(known.shape[:-1], *(np.shape(value) for value in eta.values()))
    first, second = rng.standard_normal((2, *shape))
    second = np.tanh(eta["rho12"]) * first + second / np.cosh(eta["rho12"])
    correlated = side_by_side([np.exp(eta["sigma1"]) * first, np.exp(eta["sigma2"]) * second])
    return correlated + np.sqrt(known) * rng.standard_normal((*shape, 2))
