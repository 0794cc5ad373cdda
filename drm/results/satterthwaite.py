"""Satterthwaite's degrees of freedom: 2 v^2 / var(v), where v(theta) is a coefficient's variance given the others."""

import numpy as np

from drm.arrays import Floats
from drm.description import Description
from drm.errors import DataError
from drm.estimates import Estimates
from drm.laplace.approximation import Approximation
from drm.laplace.fitting import fit_laplace, integrated_dpars, marginal_for
from drm.quantities import estimated_blocks
from drm.threads import serial_blas

STEP = 1e-4
BUDGET = 3e10  # rough nanoseconds, past which a model is so large that its degrees of freedom are left infinite


def dpars_with_df(estimates: Estimates) -> list[str]:
    """The formulas whose coefficients' errors rest on estimated variances."""
    if not isinstance(estimates, Approximation) or estimates.method == "map":
        return []
    description: Description = estimates.description
    if estimates.marginal.gradient_cost * description.coordinates.size > BUDGET:
        return []
    random = any(True for _ in estimated_blocks(description))
    normal = all(response.family.gaussian_in for response in description.responses)
    return integrated_dpars(description) if random or normal else []


def restricted(estimates: Estimates) -> Estimates:
    """For an ML fit, that of REML, whose variances allow for the coefficients and so give intervals that cover."""
    if estimates.method != "ml" or not dpars_with_df(estimates) or estimates.options["quadrature"] > 1:  # type: ignore[attr-defined]
        return estimates
    try:
        found = fit_laplace(estimates.description, "reml", start=estimates)[0]
    except DataError:  # a separated coefficient has no integral
        return estimates
    return found if found.converged and not found.problems else estimates


def method_name(method: str, basis: Estimates, estimates: Estimates) -> str:
    """It names the likelihood too, if that is not the fit's own."""
    return method if basis is estimates else f"{method} ({basis.method.upper()})"


def student(fit: Approximation, name: str, contrasts: Floats) -> tuple[Floats, Floats]:
    """The error and degrees of freedom of each row of `contrasts`, a linear combination of the coefficients `name`."""
    error = fit.summarise(lambda values: values[name] @ contrasts.T, 0.95).std_error
    return error, _degrees_of_freedom(fit, name, contrasts)


@serial_blas()
def _degrees_of_freedom(fit: Approximation, name: str, contrasts: Floats) -> Floats:
    """REML's own H holds the coefficients beside the effects, so v is a corner of its inverse, under ML as well."""
    marginal = fit.marginal if fit.method == "reml" else marginal_for(fit.description, "reml")
    layout, every = marginal.layout, np.arange(fit.coordinates.size)
    places = np.concatenate([every[:0], *(every[fit.coordinates.slices[outer]] for outer in layout.outer.slices)])
    u = np.concatenate([layout.flat.theta(fit.values), *(fit.nodes[field].ravel() for field in layout.nodes)])
    columns = np.zeros((layout.size, len(contrasts)))
    columns[layout.flat.slices[name]] = (contrasts @ layout.flat.parameters[name].basis).T

    def variance(theta: Floats) -> Floats:
        point = marginal.at(theta, u)
        return np.full(len(contrasts), np.nan) if point is None else (columns * point.factor.solve(columns)).sum(axis=0)

    theta, steps = fit.theta[places], STEP * np.eye(len(places))
    slopes = np.array([variance(theta + step) - variance(theta - step) for step in steps]).reshape(-1, len(contrasts))
    slopes /= 2 * STEP
    spread = (slopes * (fit.spread.covariance[places][:, places] @ slopes)).sum(axis=0)
    with np.errstate(divide="ignore"):
        return 2 * variance(theta) ** 2 / spread.clip(0)
