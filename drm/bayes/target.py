"""The posterior in the coordinates that the sampler moves, where it is about standard normal.

position --metric--> (free values of the parameters, z) --prior--> theta,   and   (theta, z) --likelihood--> u
"""

from typing import NamedTuple

import numpy as np

from drm.arrays import Array, Floats
from drm.bayes.centring import Centred
from drm.bayes.integrated import Integrated
from drm.bayes.priors import Prior
from drm.bayes.rotation import Anchors, turn_nodes, turn_values
from drm.description import Description
from drm.effects.parameters import namespace
from drm.laplace.approximation import Approximation
from drm.laplace.fitting import fit_laplace
from drm.laplace.marginal import Point

FLATTEST = 0.1  # the least curvature that whitening believes: parameters are free of units, and have priors
RIVAL = 4.0  # chains also start at any other maximum of the log posterior that is lower by less than this


class Metric(NamedTuple):
    """A linear map from positions: dense for the parameters, and diagonal for z."""

    centre: Floats
    root: Floats
    scale: Floats

    def __call__(self, position: Array) -> Array:
        xp, size = namespace(position), len(self.root)
        parts = [position[..., :size] @ self.root.T, position[..., size:] * self.scale]
        return self.centre + xp.concatenate(parts, axis=-1)

    def position(self, point: Floats) -> Floats:
        change, size = point - self.centre, len(self.root)
        return np.concatenate([np.linalg.solve(self.root, change[..., :size].T).T, change[..., size:] / self.scale], -1)

    def refitted(self, positions: Floats, gradients: Floats) -> "Metric":
        """The metric in which draws and their gradients have the same covariance, as they do under a standard normal.

        That is the geometric mean of cov(positions) and cov(gradients)^-1. For a normal posterior it is exact from few
        draws, as their sampling errors cancel; in directions that they do not span, a ridge leaves it unchanged.
        """
        size, count = len(self.root), len(positions)
        x, g = positions - positions.mean(axis=0), gradients - gradients.mean(axis=0)
        scale = (((x**2).sum(axis=0) + 1) / ((g**2).sum(axis=0) + 1)) ** 0.25
        spread, curvature = (
            (a.T @ a + size * np.eye(size)) / count for a in (x[:, :size] / scale[:size], g[:, :size] * scale[:size])
        )
        half = _power(spread, 0.5)
        root = scale[:size, None] * half @ _power(half @ curvature @ half, -0.25)
        return Metric(self.centre, self.root @ root, self.scale * scale[size:])


def _power(matrix: Floats, power: float, least: float = 1e-12) -> Floats:
    values, vectors = np.linalg.eigh(matrix)
    return vectors * np.abs(values).clip(least) ** power @ vectors.T


class Target:
    """A model's posterior, with its MAP fit as a guide."""

    def __init__(self, description: Description, prior: Prior, optima: list[Approximation] | None = None) -> None:
        self.description, self.prior = description, prior
        optima = optima or fit_laplace(description, "map", prior, start=prior.start or None)
        self.mode, marginal = optima[0], optima[0].marginal
        self.anchors = Anchors.choose(description, prior, self.mode.values)
        self.moving = np.setdiff1d(np.arange(marginal.size), self.anchors.zeros)
        matrix = prior.matrix
        self._to_theta = 1 / matrix.diagonal() if matrix.nnz == marginal.size else np.linalg.inv(matrix.toarray()).T

        points = [self._anchored(fit) for fit in optima if fit.point.value > self.mode.point.value - RIVAL]
        exact = description.is_gaussian and marginal.layout.size
        self.likelihood = (Integrated if exact else Centred)(marginal, points[0])
        free = [prior.elements.to_free(prior.shift + matrix @ point.theta) for point in points]
        self._fixed = free[0]
        self.starts = [np.append(each[self.moving], np.zeros(self.likelihood.size)) for each in free]
        self.laplace_root = self._whitening(points[0])
        self.metric = Metric(self.starts[0], _capped(self.laplace_root), np.ones(self.likelihood.size))

    def _anchored(self, fit: Approximation) -> Point:
        turns = self.anchors.turns(self.description, fit.values)
        if not turns:
            return fit.point
        theta = self.description.coordinates.theta(turn_values(self.description, fit.values, turns))
        u = np.concatenate([[], *(each.ravel() for each in turn_nodes(self.description, fit.nodes, turns).values())])
        point = fit.marginal.at(theta, u)
        assert point is not None
        return point

    def _whitening(self, point: Point) -> Floats:
        """A root of the Laplace covariance of the free values. Without one, the warm-up starts from the identity."""
        if point.hessian is None:
            self.mode.marginal.differentiate(point)
        assert point.hessian is not None
        free, steps = self._fixed[self.moving], 1e-6 * np.eye(len(self.moving))
        slope = (self.theta(self.elements(free + steps)) - self.theta(self.elements(free - steps))) / 2e-6
        information = -slope @ point.hessian @ slope.T
        if not np.isfinite(information).all():
            return np.eye(len(free))
        scale = np.abs(information.diagonal()).clip(1) ** -0.5
        return scale[:, None] * _power(information * np.outer(scale, scale), -0.5)

    def elements(self, free: Array) -> Array:
        """The prior's elements x, from the free values that move."""
        if len(self.anchors.zeros):
            source = np.full(len(self._fixed), -1)
            source[self.moving] = np.arange(len(self.moving))
            free = namespace(free).where(source < 0, self._fixed, free[..., source])
        return self.prior.elements.from_free(free)

    def theta(self, x: Array) -> Array:
        change = x - self.prior.shift
        return change * self._to_theta if self._to_theta.ndim == 1 else change @ self._to_theta

    def split(self, point: Array) -> tuple[Array, Array, Array]:
        """theta, z, and the log prior of the free values up to a constant."""
        x = self.elements(point[..., : len(self.moving)])
        log_prior = self.prior.elements.free_kernel(x)
        if len(self.anchors.diagonal):
            log_prior = log_prior + namespace(x).log(abs(x[..., self.anchors.diagonal])) @ self.anchors.powers
        return self.theta(x), point[..., len(self.moving) :], log_prior


def _capped(root: Floats) -> Floats:
    """A root of the same covariance, but no wider in any direction than `FLATTEST` allows."""
    axes, widths, _ = np.linalg.svd(root)
    return axes * widths.clip(None, FLATTEST**-0.5) @ axes.T
