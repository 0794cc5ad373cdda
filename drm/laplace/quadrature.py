"""Adaptive Gauss-Hermite quadrature, for effects that fall into small independent units.

With a unit's mode u, R R' = H^-1 and the standard normal rule (z_q, w_q), its marginal likelihood is

    |R| sum_q w_q exp(J(u + R z_q) + z_q' z_q / 2),

of which Laplace's method is the rule with one point. Its gradient is E dJ/dtheta over the points' shares of that
sum, plus what the moving u and R add. That has the form of Laplace's Lagrangian, with E dJ/du for the score and
R (I + sym(lower(E z dJ/du' R))) R' for S. The Hessian is Louis's, E d2J + Var dJ, exact to the order of the rule.
"""

from collections.abc import Iterator
from itertools import product
from numbers import Integral

import numpy as np
from scipy import sparse, special
from scipy.sparse import csgraph

from drm.arrays import Floats, Ints
from drm.description import Description
from drm.effects.factor import padded
from drm.laplace import rows
from drm.laplace.marginal import EXACT, Marginal, Penalty, Point

MAX_POINTS = 20_000  # for each unit
MAX_ORDER = 100


class Quadrature(Marginal):
    unit: Ints  # of each node
    nodes: Ints  # of each unit, padded with -1
    z: Floats
    log_weights: Floats
    _cells: tuple[Ints, Ints, Ints]
    _owners: list[tuple[Ints, Ints]]

    def __init__(self, description: Description, points: int, penalty: Penalty | None = None) -> None:
        if not (isinstance(points, Integral) and 3 <= points <= MAX_ORDER):
            raise ValueError(
                f"quadrature takes 3 to {MAX_ORDER} points for each dimension, such as 15, not {points!r}."
            )
        super().__init__(description, (), penalty)
        self.quadrature, pattern = int(points), self.pattern
        links = sparse.coo_array((np.ones(len(pattern.rows)), (pattern.rows, pattern.columns)), (pattern.size,) * 2)
        count, self.unit = csgraph.connected_components(links, directed=False)
        dimensions = int(np.bincount(self.unit).max())
        if self.shaped or dimensions * np.log(points) > np.log(MAX_POINTS):
            raise ValueError(
                f"Quadrature needs independent units with few effects each, and at most {MAX_POINTS:,} points for a "
                f"unit. Here {dimensions:,} effects are tied together, which takes {points}^{dimensions} points"
                f"{', and their source has a parameter' if self.shaped else ''}. Use fewer points or method='nuts'."
            )
        # A last unit, without nodes, takes the rows that have no effects. A missing node is a standard normal.
        self.nodes = padded(self.unit, count + 1)
        position = np.empty(pattern.size, int)
        position[self.nodes[self.nodes >= 0]] = np.nonzero(self.nodes >= 0)[1]
        self._cells = self.unit[pattern.rows], position[pattern.rows], position[pattern.columns]
        self._owners = [self._owner(part.rows) for part in self.layout.parts]
        z, w = special.roots_hermitenorm(points)
        grid = np.array(list(product(range(points), repeat=dimensions)))
        self.z, self.log_weights = z[grid], (np.log(w / w.sum()) + z**2 / 2)[grid].sum(axis=1)
        self.gradient_cost, self.hessian_cost = len(grid) * self.gradient_cost, 1.0

    def for_description(self, description: Description) -> Marginal:
        return Quadrature(description, self.quadrature, self.penalty)

    def _owner(self, own: rows.Rows) -> tuple[Ints, Ints]:
        """The bundle of each step, and the unit of each step and lane."""
        bundle = np.repeat(np.arange(len(own.run)), np.diff(own.steps))
        by_run = self.unit[own.nodes[:, 0]] if own.nodes.shape[1] else np.full(len(own.nodes), len(self.nodes) - 1)
        return bundle, by_run[own.run[bundle]]

    def _root(self, point: Point) -> Floats:
        unit, i, j = self._cells
        curvature = np.tile(np.eye(self.nodes.shape[1]), (len(self.nodes), 1, 1))
        curvature[unit, i, j] = curvature[unit, j, i] = point.joint.curvature
        return np.linalg.cholesky(np.linalg.inv(curvature))

    def _visit(self, point: Point, root: Floats, order: int) -> Iterator[tuple[Floats, list[Floats], Floats]]:
        """At each point of the rule: u, the rows' tables, and each unit's J."""
        real, count = self.nodes >= 0, len(self.nodes)
        for z in self.z:
            u, move = point.u.copy(), root @ z
            u[self.nodes[real]] += move[real]
            tables = self.tables(point.multipliers, u, order)
            joint = -np.bincount(self.unit, u * self.pattern.multiply(point.precision, u), count) / 2
            joint -= (move**2 * ~real).sum(axis=1) / 2
            for (_, owner), table in zip(self._owners, tables):
                joint += np.bincount(owner.ravel(), table[:, 0].ravel(), count)
            yield u, tables, np.nan_to_num(joint, nan=-np.inf)

    def _terms(self, point: Point, root: Floats) -> Floats:
        return self.log_weights[:, None] + np.array([joint for _, _, joint in self._visit(point, root, 2)])

    @np.errstate(all="ignore")
    def at(self, theta: Floats, u: Floats | None = None, accuracy: float = EXACT) -> Point | None:
        if (point := super().at(theta, u)) is not None:
            gain = float(special.logsumexp(self._terms(point, self._root(point)), axis=0).sum()) - point.joint.value
            point.loglik, point.value = point.loglik + gain, point.value + gain
        return point

    @np.errstate(all="ignore")
    def differentiate(self, point: Point, hessian: bool = True) -> None:
        multipliers, root, real = point.multipliers, self._root(point), self.nodes >= 0
        shares, nothing = special.softmax(self._terms(point, root), axis=0), np.zeros(len(point.precision))
        sums = rows.Sums.zeros(len(multipliers.values), self.size, len(point.u), len(nothing))
        table, jacobian = self.layout.multipliers, multipliers.jacobian
        cells = np.repeat(np.arange(table.size), table.touched.shape[1]), table.touched.ravel()
        to_theta = sparse.csr_array((jacobian.ravel(), cells), (table.size, self.size))
        mean, square = np.zeros((len(self.nodes), self.size)), np.zeros((self.size, self.size))
        score, moment = np.zeros(len(point.u)), np.zeros_like(root)
        for z, share, (u, tables, _) in zip(self.z, shares, self._visit(point, root, 4)):
            slopes = np.nan_to_num(self._unit_slopes(u, tables) @ to_theta) * (share > 0)[:, None]
            mean += share[:, None] * slopes
            square += slopes.T @ (share[:, None] * slopes)
            pull = -share[self.unit] * self.pattern.multiply(point.precision, u)
            for part, (_, owner), each in zip(self.layout.parts, self._owners, tables):
                each = np.where(share[owner][:, None] > 0, each * share[owner][:, None], 0.0)
                rows.assemble(part.rows, multipliers.values, each, pull, nothing.copy())
                arguments = multipliers.values, table.touched, jacobian, each, u, 0 * u, nothing
                rows.differentiate(part.rows, *arguments, sums, np.zeros((0, 0, 0)))
            score += pull
            moment += z[:, None] * np.where(real, pull[self.nodes], -share[:, None] * z)[:, None, :]

        turned = np.tril((moment @ root).swapaxes(1, 2))
        middle = turned + np.triu(turned.swapaxes(1, 2), 1) + np.eye(root.shape[1])
        self.differentiate_lagrangian(point, nothing, 0 * score, hessian=False)
        at_mode = point.gradient
        self.differentiate_lagrangian(point, (root @ middle @ root.swapaxes(1, 2))[self._cells], score, hessian=True)
        prior_slope, prior_curvature = self.penalty.slopes(point.theta) if self.penalty else (0.0, 0.0)
        assert point.gradient is not None and at_mode is not None
        point.gradient = point.gradient - at_mode + mean.sum(axis=0) + prior_slope
        point.hessian = sums.outer + sums.outer.T + square - mean.T @ mean + prior_curvature
        multipliers.add_curvature(sums.multipliers, point.hessian)

    def _unit_slopes(self, u: Floats, tables: list[Floats]) -> Floats:
        """dJ / d lambda at a fixed u, for each unit."""
        width = self.layout.multipliers.size
        slopes = np.zeros(len(self.nodes) * width)
        for part, (bundle, owner), table in zip(self.layout.parts, self._owners, tables):
            own = part.rows
            for e in np.unique(own.terms[:, 0]):
                each = own.z[e] * table[:, 1 + own.predictor[e]]
                if own.slot[e] >= 0:
                    each *= u[own.nodes[:, own.slot[e]]][own.run[bundle]]
                slopes += np.bincount((owner * width + own.multiplier[e, bundle]).ravel(), each.ravel(), len(slopes))
        return slopes.reshape(-1, width)


def laplace_error(marginal: Marginal, point: Point, points: int) -> float:
    """Laplace's log-likelihood less that of quadrature, at the same parameters."""
    if marginal.description.is_gaussian:
        return 0.0
    if marginal.integrated:
        raise ValueError("REML ties all the groups together, so quadrature cannot take them in turn. Use method='ml'.")
    values = [
        each.at(point.theta, point.u)
        for each in (Marginal(marginal.description), Quadrature(marginal.description, points))
    ]
    assert values[0] is not None and values[1] is not None
    return values[0].loglik - values[1].loglik
