"""Transforms that learn from the training rows: `scale`, `poly`, `bs` and `ns`, with R's arguments and values.

Each function takes the training values and returns a small record, which maps any values to the same columns.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from drm.arrays import Floats
from drm.errors import DataError, FormulaError

MAX_DEGREE = 25
MAX_DF = 1000


def _whole(value: Any, name: str, least: int, most: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int | float) or value % 1 or not least <= value <= most:
        raise FormulaError(f"'{name}' must be a whole number from {least} to {most}")
    return int(value)


def flag(value: Any, name: str) -> bool:
    """An option that must be TRUE or FALSE."""
    if not isinstance(value, bool):
        raise FormulaError(f"'{name}' must be TRUE or FALSE")
    return value


def ascending(values: Any, name: str) -> Floats:
    """An option that must be one or more numbers, sorted."""
    values = values if isinstance(values, tuple) else (values,)
    if not all(isinstance(value, int | float) and not np.isnan(value) for value in values):
        raise FormulaError(f"'{name}' must be numbers, as in c(1, 2)")
    return np.sort(np.array(values, dtype=float))


@dataclass(frozen=True)
class Scaling:
    center: float
    spread: float

    def __call__(self, x: Floats) -> Floats:
        return (x - self.center) / self.spread


def scale(x: Floats, center: Any = True, scale: Any = True) -> Scaling:
    """Subtract the mean and divide by the root mean square, with divisor n - 1. Either may be given as a number."""
    if not (isinstance(center, int | float) and isinstance(scale, int | float)):
        raise FormulaError("'center' and 'scale' must each be TRUE, FALSE or a number")
    middle = x.mean() if center is True else float(center)
    if scale is not True:
        return Scaling(middle, 1.0 if scale is False else scale)
    if np.ptp(x) == 0:
        raise DataError("the values are all the same, so they cannot be scaled. Leave the term out")
    return Scaling(middle, np.sqrt(np.sum((x - middle) ** 2) / (len(x) - 1)))


@dataclass(frozen=True, eq=False)
class Powers:
    degree: int

    def __call__(self, x: Floats) -> Floats:
        return x[:, None] ** np.arange(1, self.degree + 1)


@dataclass(frozen=True, eq=False)
class Orthogonal:
    """p[k + 1] is (x - center) p[k] less its projection on p[0..k], normalised; `steps[k]` holds those coefficients."""

    center: float
    constant: float
    steps: tuple[Floats, ...]

    def __call__(self, x: Floats) -> Floats:
        p = np.full((len(x), len(self.steps) + 1), self.constant)
        for k, step in enumerate(self.steps):
            p[:, k + 1] = ((x - self.center) * p[:, k] - p[:, : k + 1] @ step[:-1]) / step[-1]
        return p[:, 1:]


def poly(x: Floats, degree: Any = 1, *, raw: Any = False) -> Powers | Orthogonal:
    """Polynomials that are orthonormal over the training rows, by Arnoldi's process, or else raw powers."""
    degree = _whole(degree, "degree", 1, MAX_DEGREE)
    if flag(raw, "raw"):
        return Powers(degree)
    if (distinct := len(np.unique(x))) <= degree:
        raise DataError(f"degree {degree} needs more than the {distinct} distinct values here. Lower the degree")
    center, constant, steps = x.mean(), len(x) ** -0.5, []
    p = np.full((len(x), degree + 1), constant)
    for k in range(degree):
        raised = (x - center) * p[:, k]
        projection = raised @ p[:, : k + 1]
        rest = raised - p[:, : k + 1] @ projection
        steps.append(np.append(projection, np.linalg.norm(rest)))
        p[:, k + 1] = rest / steps[k][-1]
    return Orthogonal(center, constant, tuple(steps))


@dataclass(frozen=True, eq=False)
class Spline:
    """Combinations of B-splines. Beyond the boundary they continue as lines if `natural`, else as polynomials."""

    knots: Floats
    weights: Floats
    degree: int
    natural: bool = False

    def derivative(self, x: Floats, order: int) -> Floats:
        from scipy.interpolate import BSpline

        return BSpline(self.knots, self.weights, self.degree)(x, nu=order)

    def __call__(self, x: Floats) -> Floats:
        if not self.natural:
            return self.derivative(x, 0)
        inside = np.clip(x, self.knots[0], self.knots[-1])
        return self.derivative(inside, 0) + (x - inside)[:, None] * self.derivative(inside, 1)


def _splines(x: Floats, df: Any, knots: Any, degree: int, intercept: Any, boundary: Any, knotless_df: int) -> Spline:
    """B-splines on the given knots, or on as many quantiles as `df` asks for."""
    ends = np.array([x.min(), x.max()]) if boundary is None else ascending(boundary, "Boundary.knots")
    if len(ends) != 2 or not np.isfinite(ends).all():
        raise FormulaError("'Boundary.knots' must be two numbers, as in c(0, 10)")
    within = x[(x >= ends[0]) & (x <= ends[1])]
    if ends[0] == ends[1] or not len(within):
        raise DataError("the values do not vary between the boundary knots. Leave the term out")
    least = knotless_df + flag(intercept, "intercept")
    if knots is None:
        count = 0 if df is None else _whole(df, "df", least, MAX_DF) - least
        inner = np.quantile(within, np.arange(1, count + 1) / (count + 1))
    else:
        inner = ascending(knots, "knots")
        _whole(least + len(inner), "df", least, MAX_DF)
    if np.any((inner <= ends[0]) | (inner >= ends[1])):
        raise DataError(f"the knots must lie strictly between {ends[0]:g} and {ends[1]:g}. Lower 'df', or give 'knots'")
    padded = np.concatenate([np.repeat(ends[0], degree + 1), inner, np.repeat(ends[1], degree + 1)])
    return Spline(padded, np.eye(len(inner) + degree + 1)[:, 0 if intercept else 1 :], degree)


def bs(
    x: Floats, df: Any = None, knots: Any = None, degree: Any = 3, intercept: Any = False, Boundary_knots: Any = None
) -> Spline:
    """A B-spline basis."""
    degree = _whole(degree, "degree", 1, MAX_DEGREE)
    return _splines(x, df, knots, degree, intercept, Boundary_knots, knotless_df=degree)


def ns(x: Floats, df: Any = None, knots: Any = None, intercept: Any = False, Boundary_knots: Any = None) -> Spline:
    """A natural cubic spline basis: the combinations of B-splines that have no curvature at the boundary."""
    cubic = _splines(x, df, knots, 3, intercept, Boundary_knots, knotless_df=1)
    curvature = cubic.derivative(cubic.knots[[0, -1]], 2)
    null_space = np.linalg.qr(curvature.T + 0.0, mode="complete").Q[:, 2:]  # a zero's sign would steer the reflections
    return Spline(cubic.knots, cubic.weights @ null_space, 3, natural=True)
