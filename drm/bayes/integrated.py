"""Gaussian effects, integrated out exactly and drawn afterwards."""

from copy import copy
from typing import Self

import numpy as np

from drm.arrays import Array, Floats
from drm.laplace.marginal import Marginal, Point


class Integrated:
    """The marginal likelihood, which Laplace's method gives exactly. Each thread takes a `copy`."""

    note = "The effects are Gaussian given the parameters, so they were integrated out exactly and drawn afterwards."
    size = 0  # of z

    def __init__(self, marginal: Marginal, point: Point) -> None:
        self.marginal, self.start = marginal, point.u

    def copy(self) -> Self:
        own = copy(self)
        own.marginal = self.marginal.with_responses(self.marginal.description.responses)
        own.marginal.penalty = None
        return own

    def inputs(self, theta: Array) -> Array:
        return theta

    def __call__(self, theta: Floats, result: Floats) -> None:
        """Write the log-likelihood, and then its gradient."""
        if (point := self.marginal.at(theta, self.start)) is None:
            result[:] = np.nan
            return
        self.marginal.differentiate(point, hessian=False)
        result[0], result[1:] = point.loglik, point.gradient

    def nodes(self, theta: Floats, z: Floats, rng: np.random.Generator) -> Floats:
        point = self.marginal.at(theta, self.start)
        assert point is not None
        return point.u + point.factor.correlate(rng.standard_normal(len(point.u)))
