"""Gaussian models as one dense multivariate normal, written without the library."""

import numpy as np
import pandas as pd
from scipy import linalg, optimize


def log_density(y, mean, covariance):
    root = linalg.cholesky(covariance, lower=True)
    z = linalg.solve_triangular(root, y - mean, lower=True)
    return -(z @ z + len(y) * np.log(2 * np.pi)) / 2 - np.log(root.diagonal()).sum()


def least_squares(y, design, covariance):
    weighted = linalg.cho_solve(linalg.cho_factor(covariance), design)
    return np.linalg.solve(design.T @ weighted, weighted.T @ y), design.T @ weighted


def profiled(y, design, covariance, reml=False):
    """The log-likelihood at the best coefficients, or with them integrated out."""
    beta, information = least_squares(y, design, covariance)
    correction = (len(beta) * np.log(2 * np.pi) - np.linalg.slogdet(information)[1]) / 2
    return log_density(y, design @ beta, covariance) + reml * correction


def dummies(column):
    return pd.get_dummies(column).to_numpy(float)


def related(kernel, groups, rho=1.0):
    """K_rho between the rows, from a labelled matrix or None for independent groups."""
    same = np.equal.outer(*[np.asarray(groups)] * 2)
    if kernel is None:
        return same * 1.0
    whole = kernel.loc[list(groups), list(groups)].to_numpy()
    return whole * np.where(same, 1, rho)


def root(covariance):
    """A square root of a covariance that may be singular."""
    values, vectors = np.linalg.eigh(np.asarray(covariance))
    return vectors * np.sqrt(values.clip(0))


def _packed(function, arrays):
    arrays = [np.asarray(array, float) for array in arrays]
    ends = np.cumsum([array.size for array in arrays])[:-1]

    def of_vector(vector):
        return function(*(part.reshape(array.shape) for part, array in zip(np.split(vector, ends), arrays)))

    return of_vector, np.concatenate([array.ravel() for array in arrays])


def assert_maximum(fit, loglik, *arrays, tolerance=1e-6):
    """The fit's log-likelihood is `loglik(*arrays)`, and a general optimiser cannot raise that."""
    function, start = _packed(loglik, arrays)
    assert fit.converged
    assert abs(function(start) - fit.loglik) < tolerance
    best = optimize.minimize(lambda vector: -function(vector), start, method="BFGS", options={"gtol": 2e-3})
    assert -best.fun - fit.loglik < 1e-4


def covariance_of_estimates(loglik, arrays, step=1e-4):
    """The inverse of the differenced information, over the directions in which it is not 0."""
    function, centre = _packed(loglik, arrays)
    steps, hessian = step * np.eye(len(centre)), np.empty((len(centre),) * 2)
    for i, j in zip(*np.tril_indices(len(centre))):
        corners = [a * b * function(centre + a * steps[i] + b * steps[j]) for a in (1, -1) for b in (1, -1)]
        hessian[i, j] = hessian[j, i] = sum(corners) / (4 * step**2)
    return np.linalg.pinv(-hessian, rtol=1e-6, hermitian=True)


def delta_error(quantity, arrays, covariance):
    function, centre = _packed(lambda *parts: np.ravel(quantity(*parts)), arrays)
    slopes = np.array([function(centre + step) - function(centre - step) for step in 1e-6 * np.eye(len(centre))]) / 2e-6
    return np.sqrt(np.einsum("ik,ij,jk->k", slopes, covariance, slopes))
