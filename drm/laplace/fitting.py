"""Fit a description by ML, REML or MAP: climb from each start, and keep the distinct maxima."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from drm.arrays import Floats
from drm.description import Description
from drm.errors import DataError
from drm.estimates import Estimates
from drm.laplace.approximation import Approximation
from drm.laplace.marginal import Marginal, Penalty
from drm.laplace.quadrature import Quadrature
from drm.laplace.search import Search
from drm.laplace.sufficient import reduce
from drm.threads import serial_blas
from drm.transfer import read_values, transfer


def integrated_dpars(description: Description) -> list[str]:
    """What REML integrates out: the coefficients of the locations, and of any other dpar with random effects."""
    wanted = {dpar for response in description.responses for dpar in response.family.locations}
    wanted |= {incidence.dpar for block in description.blocks for incidence in block.incidences}
    return [dpar for dpar, r in description.regressions.items() if dpar in wanted and r.parameter.size]


def _parameterised(
    description: Description, method: str, penalty: Penalty | None
) -> tuple[Description, Penalty | None]:
    """A prior belongs to the parameters as they are; a likelihood may take better ones."""
    return (description, penalty) if method == "map" else (description.for_likelihood(), None)


def marginal_for(
    description: Description, method: str, penalty: Penalty | None = None, quadrature: int | None = None
) -> Marginal:
    """The objective of a method."""
    description, penalty = _parameterised(description, method, penalty)
    if quadrature in (None, 1) or description.is_gaussian:
        return Marginal(description, integrated_dpars(description) if method == "reml" else (), penalty)
    if method == "reml":
        raise ValueError("REML ties all the groups together, so quadrature cannot take them in turn. Use method='ml'.")
    return Quadrature(description, quadrature, penalty)


@serial_blas()
@np.errstate(all="ignore")  # a step into overflow is found by its value, and taken back
def fit_laplace(
    description: Description,
    method: str,
    penalty: Penalty | None = None,
    *,
    starts: int | None = None,
    start: Estimates | Mapping[str, Any] | None = None,
    seed: int | None = None,
    progress: bool = False,
    quadrature: int | None = None,
    n_jobs: int = 1,
) -> list[Approximation]:
    """An approximation at each distinct maximum, best first."""
    reduced = None if method == "reml" else reduce(*_parameterised(description, method, penalty))
    marginal = reduced or marginal_for(description, method, penalty, quadrature)
    laplace = marginal_for(description, method, penalty) if marginal.quadrature > 1 else marginal
    search = Search(laplace, 0 if seed is None else seed)
    given = None if start is None else _given_start(start, description, laplace)
    search.run(given, starts, isinstance(start, Estimates), n_jobs, progress)
    if not search.summits:
        flat = " REML also fails if the data cannot determine a coefficient, and method='ml' will say which."
        raise DataError(
            "The likelihood is not finite at any starting values. Look for extreme responses, predictors or offsets, "
            f"such as an offset that should be a log.{flat * (method == 'reml')}"
        )
    if marginal is not laplace:  # Laplace's maxima are near those of the quadrature, unless they ran away
        thetas = [summit.point.theta for summit in search.summits if not summit.runaways][:3]
        thetas, search = thetas or [search.starts.best()], Search(marginal, 0)
        for theta in thetas:
            search.finish(theta)
    return search.approximations(method)


def _given_start(start: Estimates | Mapping[str, Any], description: Description, marginal: Marginal) -> Floats:
    if isinstance(start, Estimates):
        values, description = start.values, start.description
    elif isinstance(start, Mapping):
        values = read_values(description, start)
    else:
        raise TypeError("start must be an earlier fit, or values by name, such as {'sd_site': 0.5}.")
    margin = 0.0 if marginal.penalty is None else 0.03
    return marginal.layout.outer.theta(transfer(values, description, marginal.description, margin))
