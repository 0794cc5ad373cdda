"""The profile likelihood of any function of the parameters.

Let p(s) be the greatest log-likelihood at which the function has the value s. A maximum of

    f(theta) - k (s(theta) - c)^2 / 2

lies exactly on that profile, wherever it lands, and gives its slope there too: p'(s) = k (s - c). So Newton's method
for the fit serves for every point, no constraint has to be met, and a few points find a limit.
"""

from collections.abc import Callable
from copy import copy
from typing import NamedTuple

import numpy as np
from scipy import special

from drm.arrays import Floats, Ints
from drm.effects.block import Block
from drm.errors import warn
from drm.estimates import Quantity
from drm.laplace.approximation import Approximation
from drm.laplace.marginal import Penalty
from drm.laplace.newton import maximise
from drm.threads import serial_blas

BOUNDS = {"real": (-np.inf, np.inf), "positive": (0.0, np.inf), "correlation": (-1.0, 1.0), "proportion": (0.0, 1.0)}
STEP = 2e-5  # for differences in the working parameters
STIFFNESS = 30.0  # k, times the squared distance from the estimate to the value wanted
MOST_CURVED = 40  # a function of more parameters than this is taken as locally linear
MOST_POINTS = 25


class Pull:
    """The penalty -k (s - c)^2 / 2, added to the prior if there is one. `s` reads the `active` parameters alone."""

    def __init__(self, s: Callable[[Floats], Floats], active: Ints, size: int, prior: Penalty | None) -> None:
        self.s, self.active, self.prior = s, active, prior
        self.c = self.k = 0.0
        steps = STEP * np.eye(size)[active]
        self._pairs = np.tril_indices(len(active) * (len(active) <= MOST_CURVED), -1)
        self._stencil = np.vstack([np.zeros(size), steps, -steps, steps[self._pairs[0]] + steps[self._pairs[1]]])

    def value(self, theta: Floats) -> float:
        return (self.prior.value(theta) if self.prior else 0.0) - self.k * float(self.s(theta) - self.c) ** 2 / 2

    def slopes(self, theta: Floats) -> tuple[Floats, Floats]:
        count, (i, j) = len(self.active), self._pairs
        (centre,), up, down, both = np.split(self.s(theta + self._stencil), [1, 1 + count, 1 + 2 * count])
        slope, bend = (up - down) / (2 * STEP), np.diag(up + down - 2 * centre)
        bend[i, j] = bend[j, i] = both - up[i] - up[j] + centre
        bend[np.abs(bend) < 4e-15 * abs(centre)] = 0  # rounding
        gradient, hessian = np.zeros(len(theta)), np.zeros((len(theta), len(theta)))
        gradient[self.active] = -self.k * (centre - self.c) * slope
        hessian[np.ix_(self.active, self.active)] = -self.k * (
            np.outer(slope, slope) + (centre - self.c) * bend / STEP**2
        )
        prior_slope, prior_curvature = self.prior.slopes(theta) if self.prior else (0.0, 0.0)
        return gradient + prior_slope, hessian + prior_curvature

    def is_blind_to_rotation(self, block: Block) -> bool:
        return self.prior is None or self.prior.is_blind_to_rotation(block)


class Station(NamedTuple):
    """A point on the profile. `zeta` is the root of twice the fall in log-likelihood, and `rate` is |d zeta / d x|."""

    x: float
    zeta: float
    rate: float
    theta: Floats
    u: Floats


@np.errstate(all="ignore")
def depends_on(fit: Approximation, function: Quantity) -> Floats:
    """Which working parameters move a scalar function, at a point near the estimates where no slope vanishes."""
    size = fit.coordinates.size
    theta, batch = fit.theta.clip(-3, 3) + 0.05 * np.cos(1 + np.arange(size) ** 2.0), max(1, 20_000 // size)
    moved = (theta + 0.1 * np.eye(size)[start : start + batch] for start in range(0, size, batch))
    centre = function(fit.coordinates.values(theta[None]))
    found = np.concatenate([np.broadcast_to(function(fit.coordinates.values(each)), len(each)) for each in moved])
    return ~(np.abs(found - centre) <= 1e-13 * np.abs(centre))


class Profile:
    """The profile of a scalar `function` of the values. Under REML it may not depend on the integrated coefficients."""

    def __init__(self, fit: Approximation, function: Quantity, support: str) -> None:
        self.fit, self.function, self.support = fit, function, support
        # An SD is the length of a row of the covariance's root, which has a kink at 0. Its square has none.
        self.power = 2 if support == "positive" else 1
        moves = depends_on(fit, function)
        self.active = np.flatnonzero(moves[fit._outer])
        self.is_defined = not moves[fit._flat].any()
        self.marginal = copy(fit.marginal)
        self.pull = Pull(
            lambda theta: self._x(theta) ** self.power, self.active, fit.marginal.size, fit.marginal.penalty
        )
        self.marginal.penalty = self.pull
        with np.errstate(all="ignore"):
            self.top = Station(float(self._x(fit.point.theta)), 0.0, 0.0, fit.point.theta, fit.point.u)
        self._guesses: dict[float, Floats] = {}
        self.excess = 0.0  # by how much any point was higher than the fit

    def _x(self, theta: Floats) -> Floats:
        return self.function(self.fit.coordinates.values(self.fit.join(theta, self.fit.point.u)))

    @serial_blas()
    def _solve(self, theta: Floats, u: Floats) -> Station | None:
        if (point := self.marginal.at(theta, u)) is None:
            return None
        point, pull = maximise(self.marginal, point, 1e-7).point, self.pull
        x = float(self._x(point.theta))
        miss = x**self.power - pull.c
        fall = self.fit.point.value - point.value - pull.k * miss**2 / 2
        self.excess, zeta = max(self.excess, -fall), np.sqrt(2 * max(fall, 1e-300))
        return Station(x, zeta, abs(pull.k * miss) * (2 * x if self.power == 2 else 1) / zeta, point.theta, point.u)

    @np.errstate(all="ignore")
    def station(self, x: float, near: Station, zeta: float, stiffness: float = STIFFNESS) -> Station | None:
        """A point of the profile near `x`, where `zeta` is the value expected."""
        s, span = x**self.power, x**self.power - self.top.x**self.power
        self.pull.k = stiffness / span**2
        # Aim past x by what the profile's own slope will take back.
        if x in BOUNDS[self.support]:
            beyond = 10 / abs(span)
        elif near.rate:
            beyond = zeta * near.rate / (2 * x if self.power == 2 else 1)
        else:
            beyond = zeta**2 / abs(span)
        self.pull.c = s + np.sign(span) * min(beyond / self.pull.k, abs(span))
        found = self._solve(near.theta, near.u)
        if near is self.top and (found is None or abs(found.x - near.x) < 0.05 * abs(x - near.x)):
            theta = near.theta.copy()  # a log scale at its limit has no slope to follow, so start inside
            theta[self.active] = 0.0
            again = self._solve(theta, near.u)
            found = again if again and (found is None or again.zeta < 2 * zeta or again.zeta < found.zeta) else found
        return found

    def limit(self, side: int, prob: float) -> float:
        """The lower (side -1) or upper (side 1) end of the interval."""
        critical, bound, top = special.ndtri((1 + prob) / 2), BOUNDS[self.support][side > 0], self.top
        if not len(self.active):
            return top.x
        x = self._first_guess(side, prob)
        if np.isnan(top.x) or (np.isfinite(bound) and abs(bound - top.x) <= 1e-5 * self._reach(prob)):
            return bound
        inner, outer, barrier = top, None, bound
        for attempt in range(MOST_POINTS):
            near = inner if outer is None or abs(x - inner.x) < 3 * abs(x - outer.x) else outer
            found = self.station(x, near, critical, STIFFNESS * 2.0 ** max(0, attempt - 1))
            if found is None:
                barrier, x = x, (x + inner.x) / 2
                continue
            newton = found.x + side * (critical - found.zeta) / (found.rate or np.inf)
            if abs(found.zeta - critical) < 3e-3:
                return float(np.clip(newton, *BOUNDS[self.support]))
            if found.zeta < critical:
                inner = found if side * (found.x - inner.x) > 0 else inner
                outer = None if outer and side * (inner.x - outer.x) >= 0 else outer  # that was on a lower ridge
                left = abs(inner.x**self.power - bound**self.power) / abs(top.x**self.power - bound**self.power)
                if left < 1e-5 or np.abs(inner.theta - top.theta)[self.active].max() > 200:
                    return bound
            elif outer is None or side * (found.x - outer.x) < 0:
                outer = found
            if outer is not None:
                if abs(outer.x - inner.x) < 1e-4 * abs(outer.x - top.x):
                    return outer.x
                x = newton if 0.02 < (newton - inner.x) / (outer.x - inner.x) < 0.999 else (inner.x + outer.x) / 2
                continue
            reach = 3 * max(abs(inner.x - top.x), abs(x - top.x) / 2)
            x = inner.x + side * (min(abs(newton - inner.x), reach) if side * (newton - inner.x) > 0 else reach)
            if side * (x - barrier) >= 0:
                x = bound if barrier == bound else (inner.x + barrier) / 2
        return outer.x if outer else bound if barrier == bound else np.nan

    def _wald(self, prob: float) -> Floats:
        found = self.fit.summarise(lambda values: self.function(values)[..., None], prob, self.support)
        return np.concatenate([found.lower, found.upper])

    def _reach(self, prob: float) -> float:
        return max(abs(self._first_guess(side, prob) - self.top.x) for side in (-1, 1))

    def _first_guess(self, side: int, prob: float) -> float:
        """Wald's limit, unless that is missing or absurd: then a move as large as one of the working parameters'."""
        if prob not in self._guesses:
            unit, theta = np.eye(len(self.top.theta))[self.active[:50]], self.top.theta
            with np.errstate(all="ignore"):
                around = self._x(np.vstack([theta + 2 * unit, theta - 2 * unit, theta * (1 - unit)]))
            most, distance = np.nanmax(np.abs(around - self.top.x), initial=0), np.abs(self._wald(prob) - self.top.x)
            distance = np.where(distance > 1e-3 * np.nanmax(distance, initial=0), np.minimum(distance, most), most / 4)
            self._guesses[prob] = np.clip(self.top.x + np.array([-1, 1]) * distance, *BOUNDS[self.support])
        return float(self._guesses[prob][int(side > 0)])

    def interval(self, prob: float) -> tuple[float, float]:
        limits = self.limit(-1, prob), self.limit(1, prob)
        if self.excess > 2e-3:
            message = (
                f"A profile found a log-likelihood {self.excess:.3g} above the fit's, so the fit is not the best "
                "maximum. Fit again with more `starts`."
            )
            warn(message)
        return limits

    def curve(self, prob: float, points: int) -> list[Station]:
        """Points from one limit of the `prob` interval to the other."""
        found, critical = [self.top], special.ndtri((1 + prob) / 2)
        for side, limit in zip((-1, 1), self.interval(prob)):
            end = limit if np.isfinite(limit) else self.top.x + side * 4 * self._reach(prob)
            near = self.top
            for share in np.linspace(0, 1, points // 2 + 1)[1:] if abs(end - near.x) > 1e-5 * self._reach(prob) else ():
                x = end if share == 1 else self.top.x + share * (end - self.top.x)
                found.append(near := self.station(x, near, share * critical, 30 * STIFFNESS) or near)
        return sorted(found, key=lambda station: station.x)
