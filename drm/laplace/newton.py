"""Newton's method for the marginal, in a trust region, with a test of convergence that has no scale."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np
from scipy import linalg
from scipy.linalg import lapack

from drm.arrays import Floats, Ints
from drm.laplace.marginal import EXACT, Point
from drm.threads import blas_for

# The Newton decrement g' B^-1 g is twice the gain that is left, and the squared distance in standard errors.
TOLERANCE = 1e-8
ROUNDING = 1e-4  # a decrement below this may be all that rounding lets a search reach
NEAR = 1e-6  # from here one step reaches the top, and a costly Hessian is as good as that of the top
FLAT = 1e-7  # working parameters have sizes near 1, so a curvature below this changes nothing
MAX_STEPS = 300


class Objective(Protocol):
    @property
    def hessian_cost(self) -> float:
        """In gradients."""

    def at(self, theta: Floats, u: Floats | None = None, accuracy: float = EXACT) -> Point | None: ...

    def differentiate(self, point: Point, hessian: bool = True) -> None: ...

    def blind_directions(self, theta: Floats) -> Floats:
        """Orthonormal columns along which theta is not to move."""


class Climb(NamedTuple):
    point: Point
    converged: bool
    cost: float  # in gradients


def information(hessian: Floats, blind: Floats) -> Floats:
    """Minus the Hessian across the blind directions, and the identity along them."""
    if not blind.shape[1]:
        return -hessian
    along = hessian @ blind
    along -= blind @ (blind.T @ along - np.eye(blind.shape[1])) / 2
    return along @ blind.T + blind @ along.T - hessian


class Metric:
    """The B of the model g' s - s' B s / 2 for the gain from a step s.

    It begins as the information, with the sign of any negative eigenvalue changed, damped until its step is short
    enough. Later gradients correct it by BFGS, without another factorisation.
    """

    def __init__(self, matrix: Floats, gradient: Floats, radius: float) -> None:
        self.matrix, self.damping = matrix, 0.0
        self._pairs: list[tuple[Floats, Floats]] = []
        self.way_out: Floats | None = None  # at a saddle, such as a signed SD of 0, a direction that curves upwards
        if self._factor():
            # How much of its own curvature the worst determined parameter keeps, given those before it.
            self.conditioning = float((self._root.diagonal() ** 2 / matrix.diagonal()).min())
        else:
            self.conditioning, self.damping = 0.0, FLAT**2
            with blas_for(len(matrix) ** 3):
                values, vectors = linalg.eigh(matrix, subset_by_value=(-np.inf, 0), check_finite=False)
            self.matrix = matrix - 2 * (vectors * values) @ vectors.T
            if values.min(initial=0) < -10 * FLAT:
                self.way_out = vectors[:, 0] * np.copysign(1, vectors[:, 0] @ gradient)
            while not self._factor():
                self.damping *= 100
        while (longest := np.abs(step := self.solve(gradient)).max()) > radius:
            self.damping += max((gradient @ step) / (step @ step) * (longest / radius - 0.8), 0.3 * self.damping)
            self._factor()

    def _factor(self) -> bool:
        damped = self.matrix.copy().T
        damped.flat[:: len(damped) + 1] += self.damping
        with blas_for(len(damped) ** 3 / 3):
            self._root, failed = lapack.dpotrf(damped, lower=True, clean=False, overwrite_a=True)
        return not failed

    def solve(self, gradient: Floats) -> Floats:
        """B^-1 g, by the two loops of limited-memory BFGS."""
        shares = []
        for step, change in reversed(self._pairs):
            shares.append(step @ gradient)
            gradient = gradient - shares[-1] * change
        result = lapack.dpotrs(self._root, gradient, lower=True)[0]
        for (step, change), share in zip(self._pairs, reversed(shares)):
            result += (share - change @ result) * step
        return result

    def learn(self, step: Floats, change: Floats, slope: float) -> None:
        """Note that the gradient fell by `change` over a `step` up this `slope`, if the hill was concave there."""
        if (curvature := step @ change) > 0.01 * slope:
            self._pairs.append((step / np.sqrt(curvature), change / np.sqrt(curvature)))


def maximise(
    objective: Objective,
    point: Point,
    tolerance: float = TOLERANCE,
    give_up: Callable[[Point], bool] | None = None,
    held: Ints | None = None,
) -> Climb:
    """Climb from `point`; `give_up` may stop a climb that leads nowhere, and the `held` elements of theta stay put.

    Unless the tolerance is rough, a converged point has its exact Hessian.
    """
    radius, age, polish, cost, rough = 1.0, np.inf, 3, 0.0, tolerance > ROUNDING
    metric, step, anchor, before = None, point.theta, point, point.theta
    costly, gains = objective.hessian_cost > 3, [1.0, 1.0]
    for _ in range(MAX_STEPS):
        # A costly Hessian is updated from gradients until they have cost as much as a new one and have slowed, or
        # until their pace says that this point is the last.
        pace = gains[-1] / (gains[-2] + 1e-300)
        is_stale = age + 2 >= objective.hessian_cost and not (costly and pace < 1 / 3)
        exact = metric is None or is_stale or (not rough and gains[-1] * max(pace, 0.01) < NEAR / 3)
        objective.differentiate(point, hessian=exact)
        cost += objective.hessian_cost if exact else 1
        assert point.gradient is not None
        if not len(point.theta):
            return Climb(point, True, cost)
        blind = objective.blind_directions(point.theta)
        if held is not None:
            blind = np.hstack([blind, np.arange(len(blind))[:, None] == held])
        gradient = point.gradient - blind @ (blind.T @ point.gradient)
        if not np.isfinite(gradient).all():
            break
        if exact:
            assert point.hessian is not None
            if not np.isfinite(point.hessian).all():
                break
            metric, age, anchor = Metric(information(point.hessian, blind), gradient, radius), 0, point
        else:
            assert metric is not None
            metric.learn(step, before - gradient, float(step @ before))
            age += 1
        step, before = metric.solve(gradient), gradient
        step *= radius / max(radius, np.abs(step).max())
        gains.append(gain := float(gradient @ step))

        if not exact and not rough and gain < tolerance:
            age = np.inf
            continue
        if gain < tolerance:
            if exact and metric.way_out is not None:
                step, gain = radius * metric.way_out, 0.0
            elif metric.conditioning > min(1e-3, 100 * np.sqrt(abs(gain))) or not polish or tolerance > TOLERANCE:
                return Climb(point, True, cost)
            else:
                polish -= 1  # a ridge that is flat shows it only very near its top

        accuracy = float(np.clip(1e-6 * gain * gain, EXACT, 1e-4))
        found = _search(objective, point, anchor, step, gain, accuracy, extend=exact)
        if found is None:
            if not exact:
                age = np.inf
            elif (again := objective.at(point.theta, point.u)) and abs(again.value - point.value) > 1e-3 * gain + 1e-9:
                point, metric = again, None  # the mode was too rough to compare with
            else:
                return Climb(point, gain < max(ROUNDING, tolerance), cost)
            continue
        if exact and costly and 0 < gain < NEAR and metric.conditioning > 100 * np.sqrt(gain) and not metric.damping:
            return Climb(replace(found, hessian=point.hessian, sensitivity=point.sensitivity), True, cost)
        taken = found.theta - point.theta
        longest = np.abs(taken).max()
        radius = max(longest, radius / 4) if longest < 0.9 * np.abs(step).max() else max(radius, 2 * longest)
        point, step = found, taken
        if give_up and give_up(point):
            break
    return Climb(point, False, cost)


def _search(
    objective: Objective, point: Point, anchor: Point, step: Floats, gain: float, accuracy: float, extend: bool
) -> Point | None:
    """A point along `step` that is higher by a fair share of the slope `gain`."""

    def along(length: float, near: Point) -> Point | None:
        theta = point.theta + length * step
        assert anchor.sensitivity is not None
        return objective.at(theta, near.u + anchor.sensitivity @ (theta - near.theta), accuracy)

    noise = 1e-14 * (1 + abs(point.value)) if 0 < gain < TOLERANCE else 0.0
    length = 1.0
    while (found := along(length, point)) is None or found.value <= point.value + 1e-2 * length * gain - noise:
        rise = -np.inf if found is None else found.value - point.value
        length *= np.clip(length * gain / (2 * (length * gain - rise) + 1e-300), 0.15, 0.5)
        if not length >= 1e-6 or 0 < length * gain < TOLERANCE / 100:  # a gain that overflows makes the length NaN
            return None
    # On a quadratic the rise is half the slope. More means a slowly flattening hill, as towards a boundary.
    rise = found.value - point.value
    while extend and 1 <= length < 4 and rise > 0.6 * gain > TOLERANCE and np.abs(step).max() * length < 4:
        further = along(2 * length, found)
        if further is None or further.value <= found.value:
            break
        found, length = further, 2 * length
    return found
