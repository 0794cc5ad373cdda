"""The normal approximation at a maximum of the marginal: errors, Wald intervals and draws."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import special
from scipy.linalg import lapack

from drm.arrays import Floats, Ints
from drm.effects.parameters import SUPPORTS, Values
from drm.estimates import Draws, Estimates, Quantity, Summary
from drm.laplace.marginal import Marginal, Point
from drm.laplace.newton import information
from drm.threads import blas_for

SINGULAR = 1e-7  # an eigenvalue of the information, scaled to a unit diagonal, that rounding could explain
STEP = 1e-5  # for differences in the working parameters


class Spread(NamedTuple):
    covariance: Floats  # of the working parameters, where the data determine them
    undetermined: Floats  # columns: the directions in which they do not


def invert_information(matrix: Floats) -> Spread:
    """The inverse, leaving out the directions in which the curvature is singular or of the wrong sign."""
    scale = np.sqrt(np.maximum(np.abs(matrix.diagonal()), 1e-12))
    scaled = matrix / np.outer(scale, scale)
    root, failed = lapack.dpotrf(scaled, lower=True)
    if not failed and len(matrix):
        half = np.tril(lapack.dpotri(root, lower=True)[0])
        if half.diagonal().max() * len(matrix) * SINGULAR < 1:
            return Spread((half + np.tril(half, -1).T) / np.outer(scale, scale), np.empty((len(matrix), 0)))
    values, vectors = np.linalg.eigh(scaled)
    vectors, good = vectors / scale[:, None], values > SINGULAR
    null = vectors[:, ~good]
    return Spread(vectors[:, good] / values[good] @ vectors[:, good].T, null / np.linalg.norm(null, axis=0))


class Approximation(Estimates):
    """(theta, u) is normal about the maximum: theta with the inverse information, and u given theta with H^-1."""

    interval_method = "wald"

    def __init__(
        self, marginal: Marginal, point: Point, method: str, converged: bool, problems: Sequence[str] = ()
    ) -> None:
        self._objective, self.top, self.description = marginal, point, marginal.description
        self.method, self.loglik, self.converged, self.problems = method, point.loglik, converged, tuple(problems)
        self.coordinates = self.description.coordinates
        layout = marginal.layout
        every = np.arange(self.coordinates.size)
        self._outer, self._flat = (
            np.concatenate([every[:0], *(every[self.coordinates.slices[name]] for name in part.slices)])
            for part in (layout.outer, layout.flat)
        )
        self.theta = self.join(point.theta, point.u)
        self.values = self.coordinates.values(self.theta)

    @property
    def marginal(self) -> Marginal:
        return self._objective

    @property
    def mode(self) -> Point:
        """The maximum, with the nodes of `marginal`."""
        return self.top

    @cached_property
    def point(self) -> Point:
        """`mode`, with its sensitivity."""
        if self.mode.sensitivity is None:
            self.marginal.find_sensitivity(self.mode)
        return self.mode

    @cached_property
    def nodes(self) -> dict[str, Floats]:
        return self.split(self.mode.u)

    @property
    def options(self) -> dict[str, int]:
        """What `marginal_for` needs beside the method to make this objective again."""
        return {"quadrature": self._objective.quadrature}

    def join(self, outer: Floats, u: Floats) -> Floats:
        """All the working parameters: REML keeps some of them at the head of u."""
        theta = np.empty((*outer.shape[:-1], self.coordinates.size))
        theta[..., self._outer], theta[..., self._flat] = outer, u[..., : len(self._flat)]
        return theta

    def split(self, u: Floats) -> dict[str, Floats]:
        return {name: u[..., numbers] for name, numbers in self.marginal.layout.nodes.items()}

    @cached_property
    def outer_spread(self) -> Spread:
        """For the parameters that the marginal is a function of."""
        if self.top.hessian is None:
            self._objective.differentiate(self.top)
        assert self.top.hessian is not None
        blind = self._objective.blind_directions(self.top.theta)
        if not np.isfinite(self.top.hessian).all():
            return Spread(np.zeros_like(self.top.hessian), np.eye(len(blind)))
        with blas_for(len(blind) ** 3):
            covariance, undetermined = invert_information(information(self.top.hessian, blind))
        return Spread(covariance - blind @ blind.T, undetermined)

    @cached_property
    def spread(self) -> Spread:
        """For all the parameters. An integrated coefficient adds its conditional variance to what theta passes on."""
        covariance, undetermined = self.outer_spread
        if not (flat := len(self._flat)):
            return self.outer_spread
        assert self.point.sensitivity is not None
        carry = self.join(np.eye(len(covariance)), self.point.sensitivity.T).T
        whole = carry @ covariance @ carry.T
        whole[np.ix_(self._flat, self._flat)] += self.point.factor.solve(np.eye(len(self.point.u), flat))[:flat]
        return Spread(whole, carry @ undetermined)

    def _places(self, names: Sequence[str]) -> Ints:
        every = np.arange(self.coordinates.size)
        return np.concatenate([every[:0], *(every[self.coordinates.slices[name]] for name in names)])

    def covariance(self, names: Sequence[str]) -> Floats:
        places, at = self._places(names), 0
        basis = np.zeros((len(places), len(places)))
        for parameter in (self.coordinates.parameters[name] for name in names):
            basis[at : at + parameter.size, at : at + parameter.size] = parameter.basis
            at += parameter.size
        covariance, undetermined = self.spread
        result = basis @ covariance[places][:, places] @ basis.T
        lost = np.abs(basis @ undetermined[places]).max(axis=1, initial=0) > 1e-4 * np.abs(basis).sum(axis=1)
        result[lost] = result[:, lost] = np.nan
        return result

    def coefficients(self, names: Sequence[str], prob: float) -> Summary:
        estimate = np.concatenate([np.empty(0), *(self.values[name] for name in names)])
        error = np.sqrt(self.covariance(names).diagonal())
        half = special.ndtri((1 + prob) / 2) * error
        return Summary(estimate, error, estimate - half, estimate + half)

    def estimate(self, quantity: Quantity) -> Floats:
        return np.asarray(quantity(self.values))

    @np.errstate(all="ignore")
    def summarise(self, quantity: Quantity, prob: float, support: str = "real") -> Summary:
        """The delta method, on the link scale of the support. Near a boundary, where that scale is infinitely long,
        it moves to a scale on which the boundary is an ordinary point: the SD itself, or an angle."""
        read = _Reading(self.values)
        estimate, closed = np.asarray(quantity(read)), _CLOSED[support]
        centre = closed.to(estimate)
        error = self._error(lambda values: closed.to(quantity(values)), list(read.names), centre)
        half = special.ndtri((1 + prob) / 2) * error
        natural_error = error * closed.slope(centre)
        inverse, link = SUPPORTS[support]
        link_half = half * closed.link_slope(centre)
        near = half >= 2 * np.minimum(centre - closed.low, closed.high - centre)
        lower, upper = (
            np.where(
                near,
                closed.back(np.clip(centre + sign * half, closed.low, closed.high)),
                inverse(link(estimate, np) + sign * link_half, np),
            )
            for sign in (-1, 1)
        )
        # At a correlation of 1 the delta method gives an error of 0, so there the interval's width stands in.
        width = (upper - lower) / (2 * special.ndtri((1 + prob) / 2))
        return Summary(estimate, np.where(near, np.maximum(natural_error, width), natural_error), lower, upper)

    def _error(self, quantity: Quantity, names: list[str], centre: Floats) -> Floats:
        """Sum squared slopes along the principal axes. Taking each side apart gives the slope at a kink too."""
        places = self._places(names)
        covariance, undetermined = self.spread
        variances, axes = np.linalg.eigh(covariance[places][:, places])
        total, lost = np.zeros(centre.shape), np.zeros(centre.shape)
        for weights, directions, sums in ((variances.clip(0), axes, total), (None, undetermined[places], lost)):
            batch = max(1, 2_000_000 // max(centre.size, self.coordinates.size))
            for start in range(0, directions.shape[1], batch):
                move = np.zeros((min(batch, directions.shape[1] - start), self.coordinates.size))
                move[:, places] = STEP * directions[:, start : start + batch].T
                up, down = (quantity(self._moved(names, sign * move)) - centre for sign in (1, -1))
                if weights is None:
                    sums += (np.abs(up - down) / (2 * STEP)).sum(axis=0)
                else:
                    sums += np.tensordot(weights[start : start + batch], (up**2 + down**2) / (2 * STEP**2), 1)
        error = np.sqrt(total)
        return np.where(lost > 1e-3 * error, np.nan, error)

    def _moved(self, names: list[str], move: Floats) -> dict[str, Floats]:
        parameters, slices = self.coordinates.parameters, self.coordinates.slices
        return {name: self.values[name] + move[:, slices[name]] @ parameters[name].basis.T for name in names}

    @cached_property
    def effects(self) -> dict[str, Floats]:  # type: ignore[override]
        return self.description.effects(self.values, self.nodes)

    def draws(self, count: int, rng: np.random.Generator, effects: bool = True) -> Draws:
        """The effects b = L(theta) u are linearised as a whole: the data pin down b, and not L or u apart."""
        variances, axes = np.linalg.eigh(self.outer_spread.covariance)
        outer = rng.standard_normal((count, len(axes))) * np.sqrt(variances.clip(0)) @ axes.T
        if not effects and not len(self._flat):
            return Draws(self._finite(outer), {}, {})
        assert self.point.sensitivity is not None
        inner = outer @ self.point.sensitivity.T
        inner += self.point.factor.correlate(rng.standard_normal((len(self.point.u), count))).T
        change = self.join(outer, inner)
        if not effects:
            return Draws(self._finite(change), {}, {})
        step = STEP / np.maximum(1, np.abs(change).max(axis=1, initial=0))
        nudged = self.coordinates.values(self.theta + step[:, None] * change)
        moved = self.description.effects(nudged, self.split(self.point.u + step[:, None] * inner))
        linear = {name: b + (moved[name] - b) / step[:, None, None] for name, b in self.effects.items()}
        return Draws(self._finite(change), self.split(self.point.u + inner), linear)

    def _finite(self, change: Floats) -> dict[str, Floats]:
        """The values after these changes. A log scale at its boundary has a huge error, so there the draws are those
        of a signed scale, s (1 + change)."""
        logs = {
            r.parameter.name for dpar, r in self.description.regressions.items() if dpar.startswith(("sigma", "nu"))
        }
        logs |= {name for name, p in self.coordinates.parameters.items() if p.support == "positive"}
        unbounded = self.spread.covariance.diagonal() > 1e4  # any other parameter that far out stays where it is
        unbounded[self._places([name for name in self.coordinates.slices if name in logs])] = False
        values = self.coordinates.values(self.theta + change * ~unbounded)
        for name in logs & set(values):
            working = self.spread.covariance.diagonal()[self.coordinates.slices[name]]  # free of any predictor's origin
            wide = np.flatnonzero((self.covariance([name]).diagonal() > 0.25) & (working > 0.25))
            centre = self.values[name][wide]
            values[name][:, wide] = centre + np.log(np.abs(1 + values[name][:, wide] - centre))
        return values


class _Closed(NamedTuple):
    """A scale on which a support's ends are finite and the likelihood is smooth through them."""

    to: Callable[[Floats], Floats]
    back: Callable[[Floats], Floats]
    slope: Callable[[Floats], Floats | float]  # of `back`
    link_slope: Callable[[Floats], Floats | float]  # of the support's link, per unit of this scale
    low: float
    high: float


_CLOSED = {
    "real": _Closed(np.asarray, np.asarray, lambda a: 1.0, lambda a: 1.0, -np.inf, np.inf),
    "positive": _Closed(np.asarray, np.asarray, lambda a: 1.0, lambda a: 1 / a, 0.0, np.inf),
    "correlation": _Closed(
        lambda r: np.arcsin(np.clip(r, -1, 1)), np.sin, np.cos, lambda a: 1 / np.cos(a), -np.pi / 2, np.pi / 2
    ),
    "proportion": _Closed(
        lambda p: np.arcsin(np.sqrt(np.clip(p, 0, 1))),
        lambda a: np.sin(a) ** 2,
        lambda a: np.sin(2 * a),
        lambda a: 4 / np.sin(2 * a),
        0.0,
        np.pi / 2,
    ),
}


class _Reading(Mapping[str, Floats]):
    """Values that note which parameters a quantity reads, so that only those are varied."""

    def __init__(self, values: Values) -> None:
        self._values = values
        self.names: dict[str, None] = {}

    def __getitem__(self, name: str) -> Floats:
        value = self._values[name]
        self.names[name] = None
        return value

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)
