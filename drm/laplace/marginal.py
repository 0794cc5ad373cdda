"""The Laplace marginal likelihood, with its exact gradient and Hessian.

With the joint log density J(u, theta) = sum l_i - u'Qu / 2 + log|Q| / 2, its mode u and H = -d2 J / du2 there,

    f(theta) = J - log|H| / 2.

The mode is held in place by a multiplier v = H^-1 d(J - log|H| / 2) / du. Then the Lagrangian
phi = J + v' dJ/du - tr(S H) / 2, at a fixed S = H^-1, is a sum over rows, and with U = du / d theta and Z = [I; U],

    df / d theta = d phi / d theta,      d2 f / d theta2 = Z' phi'' Z + tr(S dH_a S dH_b) / 2.
"""

from collections.abc import Collection, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple, Protocol

import numpy as np
from scipy import linalg

from drm.arrays import Array, Floats
from drm.derivatives import Derivatives
from drm.description import Description, Response
from drm.effects.block import Block
from drm.errors import DataError
from drm.families import Family
from drm.laplace import rows
from drm.laplace.layout import Layout, Part
from drm.laplace.multipliers import MultipliersAt
from drm.sparse import BorderedFactor, Factor
from drm.threads import blas_for

EXACT = 1e-16  # a squared distance from the mode, in posterior SDs, that rounding hides
EXACT_BYTES = 3 * 2**30  # a Hessian whose work arrays would take more comes from differences of the gradient
MAX_BYTES = 8 * 2**30  # for the Hessian itself, and the slopes of the effects in the parameters
_SHORTER = 0.3 ** np.arange(25)


class Penalty(Protocol):
    """A log prior for the working parameters."""

    def value(self, theta: Floats) -> float: ...

    def slopes(self, theta: Floats) -> tuple[Floats, Floats]:
        """The gradient and the Hessian."""

    def is_blind_to_rotation(self, block: Block) -> bool:
        """Whether the prior, like the likelihood, is the same however the block's factors are turned."""


class Joint(NamedTuple):
    """J and its derivatives in u, less log|Q| / 2."""

    u: Floats
    value: float
    score: Floats
    curvature: Floats  # the entries of H
    tables: list[Floats]


@dataclass
class Point:
    """The marginal at one theta. `Marginal.differentiate` fills in the derivatives."""

    theta: Floats
    multipliers: MultipliersAt
    precision: Floats  # Q, on the pattern of H
    joint: Joint
    factor: Factor | BorderedFactor
    loglik: float
    value: float  # with the log prior, if any
    gradient: Floats | None = None
    hessian: Floats | None = None
    sensitivity: Floats | None = None  # U

    @property
    def u(self) -> Floats:
        return self.joint.u


class Marginal:
    """f(theta) for one description. It holds work arrays, so each thread needs its own."""

    quadrature = 1  # points in each latent dimension
    weight = 1.0  # how many times the data count

    def __init__(
        self, description: Description, integrated: Collection[str] = (), penalty: Penalty | None = None
    ) -> None:
        self.description, self.integrated, self.penalty = description, integrated, penalty
        self.layout = layout = Layout(description, integrated)
        self.pattern, self.size = layout.pattern, layout.outer.size
        if (needed := 8 * self.size * (4 * self.size + layout.size)) > MAX_BYTES:
            raise DataError(
                f"The {self.size:,} parameters and {layout.size:,} random effects would need {needed / 2**30:.0f} GB, "
                f"over the limit of {MAX_BYTES / 2**30:.0f} GB. A large factor belongs in a random effect; and in "
                "place of an effect for every cell, latent(unique = FALSE) can go with a family such as nbinom2."
            )
        self._parts = layout.parts
        self.densities = [row_density(part, description.weights) for part in layout.parts]
        self.quadratic = description.is_gaussian and all(
            set(integrated) & set(r.family.dpars) <= set(r.family.gaussian_in) for r in description.responses
        )
        self.shaped = [field for field in description.fields if field.shape]
        turning = [block for block in description.blocks if block.low_rank]
        self._turning = [block for block in turning if not penalty or penalty.is_blind_to_rotation(block)]
        self._precision = np.zeros(len(self.pattern.rows))
        # A flat prior is flat in the coefficients that the user reads, and lacks the normal's constant.
        self._constant = sum(np.linalg.slogdet(p.basis)[1] for p in layout.flat.parameters.values())
        self._constant += layout.flat.size * np.log(2 * np.pi) / 2
        for field in description.fields:
            if not field.shape:
                values, logdet = field.source.precision(0.0)
                self._precision[layout.priors[field.name]] = values[:, None]
                self._constant += field.factor.rank * logdet / 2

    def for_description(self, description: Description) -> "Marginal":
        """The same kind of objective for another description."""
        return Marginal(description, self.integrated, self.penalty)

    def with_responses(self, responses: Sequence[Response]) -> "Marginal":
        """The marginal of the same model for other responses, such as simulated ones, without laying it out again."""
        description = replace(self.description, responses=tuple(responses))
        if any(response.cutpoints for response in responses):  # which cutpoints a row meets depends on its response
            return self.for_description(description)
        other, new = copy(self), dict(zip(self.description.responses, responses))
        parts = (part._replace(responses=tuple(new[old] for old in part.responses)) for part in self._parts)
        other.description, other._parts = description, list(parts)
        other.densities = [row_density(part, description.weights) for part in other._parts]
        return other

    @cached_property
    def gradient_cost(self) -> float:
        """Rough nanoseconds for a step that needs only the gradient, from counts of operations."""
        entries = sum(part.rows.z.size for part in self.layout.parts)
        pairs = sum(part.bundles.row.size * part.rows.nodes.shape[1] ** 2 for part in self.layout.parts)
        densities = sum(part.rows.offset.size * len(part.rows.offset) for part in self.layout.parts)
        rounds = 1 if self.quadratic else 2.5  # of the search for the mode
        return 3e5 + rounds * (15 * entries + pairs + 30 * densities + 2 * self.pattern.cost) + 2 * self.size**2

    @cached_property
    def hessian_cost(self) -> float:
        """Roughly how many gradients an exact Hessian costs."""
        pattern, p, gradient = self.pattern, self.size, self.gradient_cost
        entries = sum(part.rows.z.size for part in self.layout.parts)
        products = p * p * (pattern.storage + 2 * pattern.size) / 25
        changes = p * (pattern.change_cost + 3 * len(pattern.rows) + 9 * pattern.size)
        return p if self._is_huge else 1 + (25 * entries + products + changes + p**3 / 10) / gradient

    @property
    def _is_huge(self) -> bool:
        pattern = self.pattern
        return 8 * self.size * (2 * pattern.storage + 2 * len(pattern.rows) + 4 * pattern.size) > EXACT_BYTES

    def blind_directions(self, theta: Floats) -> Floats:
        """The rotations of latent factors, which leave f as it is."""
        outer = self.layout.outer
        values = outer.values(theta) if self._turning else {}
        moves = [move for block in self._turning for move in block.symmetries(values)]
        if not moves:
            return np.empty((self.size, 0))
        return linalg.orth(np.column_stack([outer.direction(move) for move in moves]), rcond=1e-8)

    def prior(self, theta: Floats) -> tuple[Floats, float]:
        """Q, and the terms of J that are free of u."""
        precision, constant = self._precision.copy() if self.shaped else self._precision, self._constant
        for field in self.shaped:
            values, logdet = field.source.precision(theta[self._shape_place(field.shape)])
            precision[self.layout.priors[field.name]] = values[:, None]
            constant += field.factor.rank * logdet / 2
        return precision, constant

    def tables(self, multipliers: MultipliersAt, u: Floats, order: int) -> list[Floats]:
        """Each part's log densities and their derivatives."""
        for part, density in zip(self.layout.parts, self.densities):
            rows.predict(part.rows, multipliers.values, u, density.chunks)
        return [density(order) for density in self.densities]

    def joint(self, multipliers: MultipliersAt, precision: Floats, u: Floats) -> Joint:
        score, curvature = -self.pattern.multiply(precision, u), precision.copy()
        tables = self.tables(multipliers, u, 2)
        value = float(u @ score / 2 + sum(table[:, 0].sum() for table in tables))
        for part, table in zip(self.layout.parts, tables):
            rows.assemble(part.rows, multipliers.values, table, score, curvature)
        return Joint(u, value, score, curvature, tables)

    @np.errstate(all="ignore")
    def at(self, theta: Floats, u: Floats | None = None, accuracy: float = EXACT) -> Point | None:
        """f(theta), seeking the mode from `u`; None where there is no finite mode."""
        multipliers, (precision, constant) = self.layout.multipliers.at(theta), self.prior(theta)
        mode = self._mode(multipliers, precision, np.zeros(self.layout.size) if u is None else u, accuracy)
        if mode is None:
            return None
        joint, factor = mode
        loglik = self.weight * float(joint.value + constant - factor.logdet / 2)
        value = loglik + self.penalty.value(theta) if self.penalty else loglik
        return Point(theta, multipliers, precision, joint, factor, loglik, value) if np.isfinite(value) else None

    def _mode(
        self, multipliers: MultipliersAt, precision: Floats, u: Floats, accuracy: float
    ) -> tuple[Joint, Factor | BorderedFactor] | None:
        """Newton's method. Steps are damped where H is indefinite, but the H that is returned never is."""
        joint, decrement = self.joint(multipliers, precision, u), np.inf
        for _ in range(200):
            if not np.isfinite(joint.value):
                return None
            proper = self.pattern.factor(joint.curvature)
            if proper and decrement < np.sqrt(accuracy):  # the last step squared the error
                return joint, proper
            factor = proper or self._damped(joint.curvature)
            if factor is None:
                return None
            step = factor.solve(joint.score)
            decrement = float(step @ joint.score)
            if decrement < accuracy:
                return (joint, proper) if proper else None
            if proper and self.quadratic and decrement < 1e3:  # the step is exact, and so is the gain that it promises
                return Joint(joint.u + step, joint.value + decrement / 2, 0 * step, joint.curvature, []), proper
            for length in _SHORTER:
                trial = self.joint(multipliers, precision, joint.u + length * step)
                if proper and self.quadratic:
                    return trial, proper
                if trial.value > joint.value + 1e-3 * length * decrement or (proper and decrement < 1e-4):
                    break
            else:
                return None
            joint, decrement = trial, decrement if proper and length == 1 else np.inf
        return None

    def _damped(self, curvature: Floats) -> Factor | BorderedFactor | None:
        diagonal = np.where(self.pattern.rows == self.pattern.columns, np.abs(curvature) + 1, 0)
        factors = (self.pattern.factor(curvature + 2 * damping * diagonal) for damping in 4.0 ** np.arange(-3, 12))
        return next(filter(None, factors), None)

    def differentiate(self, point: Point, hessian: bool = True) -> None:
        exact = hessian and not self._is_huge
        self.differentiate_lagrangian(point, point.factor.inverse(), point.joint.score.copy(), exact)
        if hessian and not exact:
            self._difference(point)

    def _difference(self, point: Point, step: float = 1e-6) -> None:
        hessian, point.sensitivity = np.full((self.size, self.size), np.nan), np.zeros((len(point.u), self.size))
        for j in range(self.size):
            if moved := self.at(point.theta + step * (np.arange(self.size) == j), point.u, accuracy=EXACT * step):
                self.differentiate(moved, hessian=False)
                assert moved.gradient is not None and point.gradient is not None
                hessian[j], point.sensitivity[:, j] = (
                    (moved.gradient - point.gradient) / step,
                    (moved.u - point.u) / step,
                )
        point.hessian = (hessian + hessian.T) / 2

    def find_sensitivity(self, point: Point) -> None:
        """Fill in U alone."""
        if self._is_huge:
            self.differentiate(point)
        else:
            point.sensitivity = point.factor.solve(
                self._sums(point, 0 * point.precision, 0 * point.u, self.size)[0].pull
            )

    @np.errstate(all="ignore")
    def differentiate_lagrangian(self, point: Point, inverse: Floats, score: Floats, hessian: bool) -> None:
        """Fill in the derivatives, with `inverse` as S. `score` is the slope in u of all but log|H|."""
        sums, gradient, bends = self._sums(point, inverse, score, self.size if hessian else 0)
        prior_slope, prior_curvature = self.penalty.slopes(point.theta) if self.penalty else (0.0, 0.0)
        point.gradient = self.weight * gradient + prior_slope
        if not hessian:
            return
        shift = point.sensitivity = point.factor.solve(sums.pull)
        for part, bend in zip(self.layout.parts, bends):
            rows.follow_mode(part.rows.nodes, part.rows.pairs, bend, shift, sums.change)
        through_mode = sums.mixed + self.pattern.multiply(sums.inner - point.precision, shift) / 2
        with blas_for(2 * shift.size * self.size):
            half = sums.outer + shift.T @ through_mode
        active = np.flatnonzero(sums.change.any(axis=0))
        half[active[:, None], active] += point.factor.curvature(sums.change.take(active, axis=1)) / 4
        whole = half + half.T
        point.multipliers.add_curvature(sums.multipliers, whole)
        point.hessian = self.weight * whole + prior_curvature

    def _sums(self, point: Point, inverse: Floats, score: Floats, p: int) -> tuple[rows.Sums, Floats, list[Floats]]:
        """The sums over rows for a Hessian of size p, the gradient, and how each part's H bends with u."""
        layout, u, multipliers, lam = self.layout, point.u, point.multipliers, point.multipliers.values
        tables = self.tables(multipliers, u, 4) if layout.size else point.joint.tables
        for part, table in zip(layout.parts, () if self.quadratic else tables):
            rows.tilt(part.rows, lam, table, inverse, score)
        v = point.factor.solve(score)

        sums = rows.Sums.zeros(len(lam), p, len(u), len(inverse))
        bends = [
            np.zeros((len(r.nodes) if p and not self.quadratic else 0, r.nodes.shape[1], r.pairs.shape[1]))
            for r in (part.rows for part in layout.parts)
        ]
        for part, table, bend in zip(layout.parts, tables, bends):
            touched = layout.multipliers.touched
            rows.differentiate(part.rows, lam, touched, multipliers.jacobian, table, u, v, inverse, sums, bend)
        gradient = multipliers.gradient(sums.multipliers)
        self._differentiate_sources(point.theta, u, v, inverse, gradient, sums)
        return sums, gradient, bends

    def _differentiate_sources(
        self, theta: Floats, u: Floats, v: Floats, inverse: Floats, gradient: Floats, sums: rows.Sums
    ) -> None:
        """Add the part of phi in which a source's shape acts: (log|Q| - u'Qu - 2 v'Qu - tr(S Q)) / 2."""
        for field in self.shaped:
            at, places = self._shape_place(field.shape), self.layout.priors[field.name]
            i, j = self.pattern.rows[places], self.pattern.columns[places]
            moments = ((u[i] * u[j] + u[i] * v[j] + v[i] * u[j] + inverse[places]) * np.where(i == j, 1, 2)).sum(1)
            first, second = field.source.slopes(theta[at])
            gradient[at] += (field.factor.rank * first.logdet - first.values @ moments) / 2
            if len(sums.outer):
                change = np.zeros(len(inverse))
                change[places] = first.values[:, None]
                sums.outer[at, at] += (field.factor.rank * second.logdet - second.values @ moments) / 4
                sums.mixed[:, at] -= self.pattern.multiply(change, u + v)
                sums.pull[:, at] -= self.pattern.multiply(change, u)
                sums.change[:, at] += change

    def _shape_place(self, shape: object) -> int:
        return self.layout.outer.slices[shape.name].start  # type: ignore[attr-defined]


def row_density(part: Part, weights: Floats) -> Derivatives:
    """The derivatives of a part's density, in the order of its bundles."""
    kernel, order = part.responses[0].family.kernel, part.bundles.row.ravel()
    columns = [response.family.prepare(response.y) for response in part.responses]
    sizes = [len(response.rows) for response in part.responses]
    data = {
        name: np.concatenate([np.broadcast_to(own[name], size) for own, size in zip(columns, sizes)])[order]
        for name in columns[0]
    }
    own_weights = (weights[part.places] * part.bundles.real).ravel()
    return Derivatives(
        partial(_log_density, kernel),
        repr(kernel),
        kernel.builtin,
        len(kernel.predictors),
        data,
        own_weights,
    )


def _log_density(family: Family, eta: Sequence[Array], y: Mapping[str, Array]) -> Array:
    return family.log_density(y, dict(zip(family.predictors, eta)))
