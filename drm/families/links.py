"""Link functions: in NumPy for reporting, and in JAX on the log scale for the densities."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from scipy import special

from drm.arrays import Array
from drm.families.special import log_inv_cloglog, log_ndtr, softplus
from drm.lazy import jnp


@dataclass(frozen=True)
class Link:
    """`forward` takes a parameter to its linear predictor, and `inverse` takes it back.

    >>> Link("square root", np.sqrt, np.square).inverse(3.0).item()
    9.0
    """

    name: str
    forward: Callable[[Array], Array] = field(repr=False)
    inverse: Callable[[Array], Array] = field(repr=False)


def _reciprocal(x: Array) -> Array:
    return np.divide(1.0, x)


def _cloglog(p: Array) -> Array:
    return np.log(-np.log1p(-p))


def _inv_cloglog(eta: Array) -> Array:
    return -np.expm1(-np.exp(eta))


def _log_minus_2(nu: Array) -> Array:
    return np.log(nu - 2)


def _exp_plus_2(eta: Array) -> Array:
    return 2 + np.exp(eta)


def _logit_minus_1(nu: Array) -> Array:
    return special.logit(nu - 1)


def _expit_plus_1(eta: Array) -> Array:
    return 1 + special.expit(eta)


IDENTITY = Link("identity", np.positive, np.positive)
LOG = Link("log", np.log, np.exp)
SQRT = Link("sqrt", np.sqrt, np.square)
INVERSE = Link("inverse", _reciprocal, _reciprocal)
LOGIT = Link("logit", special.logit, special.expit)
PROBIT = Link("probit", special.ndtri, special.ndtr)
CLOGLOG = Link("cloglog", _cloglog, _inv_cloglog)
ATANH = Link("atanh", np.arctanh, np.tanh)
LOG_MINUS_2 = Link("logm2", _log_minus_2, _exp_plus_2)
LOGIT_MINUS_1 = Link("logitm1", _logit_minus_1, _expit_plus_1)

MEAN_LINKS = {link.name: link for link in (IDENTITY, LOG, SQRT, INVERSE, LOGIT, PROBIT, CLOGLOG)}

# The variance of the latent error whose distribution function is the inverse link.
LATENT_VARIANCE = {"logit": np.pi**2 / 3, "probit": 1.0, "cloglog": np.pi**2 / 6}


def log_mean(link: str, eta: Array) -> Array:
    """The log of a positive mean. Under a link other than the log it is NaN for a negative predictor."""
    return eta if link == "log" else {"identity": 1, "sqrt": 2, "inverse": -1}[link] * jnp.log(eta)


def log_probabilities(link: str, eta: Array) -> tuple[Array, Array]:
    """log p and log(1 - p), each accurate in both tails."""
    if link == "cloglog":
        return log_inv_cloglog(eta), -jnp.exp(eta)
    if link == "probit":
        return log_ndtr(eta), log_ndtr(-eta)
    return -softplus(-eta), -softplus(eta)


def probabilities(link: str, eta: Array) -> tuple[Array, Array]:
    """p and 1 - p in NumPy, each accurate in both tails."""
    inverse = MEAN_LINKS[link].inverse
    return inverse(eta), np.exp(-np.exp(eta)) if link == "cloglog" else inverse(-eta)
