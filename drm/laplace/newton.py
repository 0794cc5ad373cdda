"""Newton's method for the marginal, in a trust region, with a test of convergence that has no scale."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
from scipy.linalg import lapack

from drm.arrays import Floats
from drm.laplace.marginal import EXACT, Point

# The Newton decrement g' B^-1 g is twice the gain that is left, and the squared distance in standard errors.
TOLERANCE = 1e-8
ROUNDING = 1e-4  # a decrement below this may be all that rounding lets a search reach
FLAT = 1e-7  # working parameters have sizes near 1, so a curvature below this changes nothing
MAX_STEPS = 300


class Objective(Protocol):
    hessian_cost: float  # in gradients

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


class Quadratic:
    """The model g' s - s' |B| s / 2 of the gain from a step s. Where B is indefinite, |B| turns it uphill."""

    def __init__(self, gradient: Floats, matrix: Floats) -> None:
        self.gradient, self.matrix = gradient, matrix
        self._spectrum: tuple[Floats, Floats] | None = None
        root, failed = lapack.dpotrf(matrix, lower=True)
        self.concave = not failed
        # How much of its own curvature the worst determined parameter keeps, given those before it.
        self.conditioning = 0.0 if failed else (root.diagonal() ** 2 / matrix.diagonal()).min()
        self.newton = self._damped(0.0) if failed else lapack.dpotrs(root, gradient, lower=True)[0]
        self.decrement = float(gradient @ self.newton)

    @property
    def spectrum(self) -> tuple[Floats, Floats]:
        self._spectrum = self._spectrum or np.linalg.eigh(self.matrix)
        return self._spectrum

    def _damped(self, damping: float) -> Floats:
        values, vectors = self.spectrum
        return vectors @ (vectors.T @ self.gradient / (np.maximum(np.abs(values), FLAT**2) + damping))

    def step(self, radius: float) -> Floats:
        """The best step that moves no parameter by much more than `radius`."""
        step, damping = self.newton, 0.0
        while (longest := np.abs(step).max()) > radius:
            curvature = (self.gradient @ step) / (step @ step)
            damping += curvature * (longest / radius - 0.8)
            step = self._damped(damping)
        return step

    def way_out(self) -> Floats | None:
        """At a saddle, such as a signed SD of 0 that should not be, a direction that curves upwards."""
        if self.concave or self.spectrum[0][0] > -10 * FLAT:
            return None
        direction = self.spectrum[1][:, 0]
        return direction if direction @ self.gradient >= 0 else -direction

    def updated(self, step: Floats, gradient: Floats) -> Floats:
        """|B| after the BFGS update, with Powell's damping to keep it positive definite."""
        matrix = self.matrix
        if not self.concave:
            values, vectors = self.spectrum
            matrix = (vectors * np.maximum(np.abs(values), FLAT)) @ vectors.T
        expected, seen = matrix @ step, self.gradient - gradient
        if (ratio := (step @ seen) / (step @ expected)) < 0.2:
            seen = expected + 0.8 / (1 - ratio) * (seen - expected)
        return matrix + np.outer(seen, seen / (step @ seen)) - np.outer(expected, expected / (step @ expected))


def maximise(
    objective: Objective, point: Point, tolerance: float = TOLERANCE, give_up: Callable[[Point], bool] | None = None
) -> Climb:
    """Climb from `point`. A converged point has its exact Hessian; `give_up` may stop a climb that leads nowhere."""
    radius, age, polish, accuracy = 1.0, np.inf, 3, EXACT
    model, step, anchor, cost = None, point.theta, point, 0.0
    for _ in range(MAX_STEPS):
        # A costly Hessian is updated from gradients until they have cost as much as a new one.
        exact = model is None or age + 2 >= objective.hessian_cost
        objective.differentiate(point, hessian=exact)
        cost += objective.hessian_cost if exact else 1
        assert point.gradient is not None
        if not len(point.theta):
            return Climb(point, True, cost)
        blind = objective.blind_directions(point.theta)
        gradient = point.gradient - blind @ (blind.T @ point.gradient)
        if point.hessian is not None:
            matrix, age, anchor = information(point.hessian, blind), 0, point
        else:
            assert model is not None
            matrix, age = information(-model.updated(step, gradient), blind), age + 1
        if not (np.isfinite(matrix).all() and np.isfinite(gradient).all()):
            break
        model = Quadratic(gradient, matrix)
        step = model.step(radius)
        gain = float(gradient @ step)

        if gain < tolerance:
            if not exact:
                age = np.inf
                continue
            if (way_out := model.way_out()) is not None:
                step, gain = radius * way_out, 0.0
            elif model.conditioning > 1e-3 or not polish or tolerance > TOLERANCE:
                return Climb(point, True, cost)
            else:
                polish -= 1  # a ridge that is flat shows it only very near its top

        accuracy = float(np.clip(1e-6 * gain**2, EXACT, 1e-4))
        found = _search(objective, point, anchor, step, gain, accuracy, extend=exact)
        if found is None:
            if not exact:
                age = np.inf
            elif (again := objective.at(point.theta, point.u)) and abs(again.value - point.value) > 1e-3 * gain + 1e-9:
                point, model = again, None  # the mode was too rough to compare with
            else:
                return Climb(point, gain < ROUNDING, cost)
            step = 1e-9 * step
            continue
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
        if length < 1e-6 or 0 < length * gain < TOLERANCE / 100:
            return None
    # On a quadratic the rise is half the slope. More means a slowly flattening hill, as towards a boundary.
    rise = found.value - point.value
    while extend and 1 <= length < 4 and rise > 0.6 * gain > TOLERANCE and np.abs(step).max() * length < 4:
        further = along(2 * length, found)
        if further is None or further.value <= found.value:
            break
        found, length = further, 2 * length
    return found
