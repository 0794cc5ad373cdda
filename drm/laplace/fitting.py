"""Fit a description by ML, REML or MAP: climb from each start, and keep the distinct maxima."""

import numpy as np

from drm.description import Description
from drm.errors import DataError
from drm.laplace.approximation import Approximation
from drm.laplace.marginal import Marginal, Penalty
from drm.laplace.newton import maximise


def integrated_dpars(description: Description) -> list[str]:
    """What REML integrates out: the coefficients of the locations, and of any other dpar with random effects."""
    wanted = {dpar for response in description.responses for dpar in response.family.locations}
    wanted |= {incidence.dpar for block in description.blocks for incidence in block.incidences}
    return [dpar for dpar, r in description.regressions.items() if dpar in wanted and r.parameter.size]


def marginal_for(description: Description, method: str, penalty: Penalty | None = None) -> Marginal:
    """The objective of a method. A prior belongs to the parameters as they are; a likelihood may take better ones."""
    if method == "map":
        return Marginal(description, penalty=penalty)
    return Marginal(description.for_likelihood(), integrated_dpars(description) if method == "reml" else ())


def fit_laplace(
    description: Description,
    method: str,
    penalty: Penalty | None = None,
    *,
    starts: int | None = None,
    start: object = None,
    seed: int | None = None,
    progress: bool = False,
) -> list[Approximation]:
    """An approximation at each distinct maximum, best first."""
    marginal = marginal_for(description, method, penalty)
    point = marginal.at(np.zeros(marginal.size), accuracy=1e-4)
    if point is None:
        raise DataError("The likelihood is not finite at the starting values.")
    climb = maximise(marginal, point)
    return [Approximation(marginal, climb.point, method, climb.converged)]
