"""Log-likelihoods of rows or groups, with the effects that are theirs alone integrated out.

Leaving out a row that has its own effect changes that effect's posterior so much that importance sampling fails. So
each unit's likelihood is taken given everything else: the other rows, where that is exact, or else the other effects.
Both are valid for leave-one-out, since 1 / p(y_i | y_-i) is the posterior mean of the reciprocal of either.
"""

from functools import cached_property

import numpy as np
from scipy import sparse, special

from drm.arrays import Floats, Ints
from drm.bayes.features import Features
from drm.description import Description
from drm.errors import DataError
from drm.estimates import Draws
from drm.laplace.marginal import Marginal
from drm.threads import serial_blas

BATCH = 2_000_000  # numbers in the largest array for one batch of draws
MOST_OWN = 100  # effects of one unit
POINTS = {0: 1, 1: 15, 2: 6, 3: 4}  # of Gauss-Hermite quadrature in each dimension
SAMPLES = 64  # in more dimensions than that


@serial_blas()
def log_likelihood(description: Description, draws: Draws, unit: Ints | None = None) -> tuple[Floats, bool]:
    """Draws by units, and whether anything was integrated out. `unit` numbers each row's; by default it is the row."""
    marginal = Marginal(description)
    own = OwnEffects(marginal, np.arange(description.size) if unit is None else unit)
    absorbed = any(field.absorbed for block in description.blocks for field in block.fields)
    if unit is None and description.is_gaussian and description.fields and (own.width or absorbed):
        return _given_other_rows(marginal, own.features, description.coordinates.theta(draws.values)), True
    count, step = len(next(iter(draws.values.values()))), max(1, BATCH // own.numbers)
    batches = (
        Draws(*({k: v[at : at + step] for k, v in part.items()} for part in draws)) for at in range(0, count, step)
    )
    return np.vstack([own.integrate(batch) for batch in batches]), bool(own.width)


def _given_other_rows(marginal: Marginal, features: Features, thetas: Floats) -> Floats:
    """With eta_i ~ N(mode, C) given all the rows, and the slope g and information W of row i there,

    log p(y_i | y_-i) = l_i + log|I - C W| / 2 - g' (I - C W)^-1 C g / 2.
    """
    rows, pattern, densities = features.shape[0], marginal.pattern, features.densities()
    row, predictor, feature, z = features.entries
    membership = sparse.csr_array((np.ones(len(row)), (row, np.arange(len(row)))))
    a, b = (membership.T @ membership).nonzero()  # the pairs of entries that share a row
    first, second = features.node[feature[a]], features.node[feature[b]]
    cells = np.maximum(first, second) * pattern.size + np.minimum(first, second)
    place = np.searchsorted(pattern.rows * pattern.size + pattern.columns, cells)
    random, number = np.unique(predictor, return_inverse=True)
    k, result, u = len(random), np.empty((len(thetas), rows)), None
    for at, theta in enumerate(thetas):
        if (point := marginal.at(theta, u)) is None:
            raise DataError("The likelihood is not finite at one of the draws, so rows cannot be left out.")
        u, loading = point.u, z * point.multipliers.values[features.multiplier[feature]]
        terms = loading[a] * loading[b] * point.factor.inverse()[place]
        C = np.bincount((row[a] * k + number[a]) * k + number[b], terms, rows * k * k).reshape(rows, k, k)
        value, g, second = (
            d[0] for d in features.derivatives(densities, features.eta(features.values(theta, u))[None], 2)
        )
        g, rest = g[:, random, None], np.eye(k) + C @ second[:, random[:, None], random]
        if k == 1:
            result[at] = value + (np.log(rest) - g * C * g / rest)[:, 0, 0] / 2
        else:
            result[at] = value + (np.linalg.slogdet(rest)[1] - (g * np.linalg.solve(rest, C @ g)).sum((1, 2))) / 2
    return result


class OwnEffects:
    """The nodes that only one unit's rows touch, padded to the same number for every unit."""

    def __init__(self, marginal: Marginal, unit: Ints) -> None:
        self.marginal, self.features, self.unit = marginal, Features(marginal.layout), unit
        row, predictor, feature, z = self.features.entries
        node, self.units = self.features.node[feature], unit.max() + 1
        touching = sparse.csr_array((np.ones(len(row)), (node, unit[row])), shape=(marginal.layout.size, self.units))
        own = np.flatnonzero(np.diff(touching.indptr) == 1)
        self.owner, self.slot = np.full((2, marginal.layout.size), -1)
        self.owner[own] = touching.indices[touching.indptr[own]]
        own = own[np.argsort(self.owner[own], kind="stable")]
        self.slot[own] = np.arange(len(own)) - np.searchsorted(self.owner[own], self.owner[own])
        self.own, self.width = own, int(self.slot.max(initial=-1)) + 1
        kept = self.owner[node] >= 0
        self.entries = (
            row[kept],
            predictor[kept],
            self.slot[node[kept]],
            self.features.multiplier[feature[kept]],
            z[kept],
        )
        self.sums = sparse.csr_array((np.ones(len(unit)), (unit, np.arange(len(unit)))))
        self.numbers = self.features.offset.size * max(self.width, self.features.shape[1]) ** 2
        self._densities: dict[int, list] = {}

    @cached_property
    def rule(self) -> tuple[Floats, Floats]:
        """Points for a standard normal, and the logs of their weights."""
        if self.width not in POINTS:
            half = np.random.default_rng(0).standard_normal((SAMPLES // 2, self.width))
            return np.vstack([half, -half]), np.full(SAMPLES, -np.log(SAMPLES))
        points, weights = special.roots_hermitenorm(POINTS[self.width])
        grid = np.array(list(np.ndindex((len(points),) * self.width)), int)
        return points[grid], np.log(weights / weights.sum())[grid].sum(axis=1)

    def _summed(self, by_row: Floats) -> Floats:
        """From (draws, rows, ...) to (draws, units, ...)."""
        totals = self.sums @ by_row.swapaxes(0, 1).reshape(len(self.unit), -1)
        return totals.reshape(self.units, len(by_row), *by_row.shape[2:]).swapaxes(0, 1)

    def _predictors(self, draws: Draws, count: int) -> Floats:
        description = self.features.description
        eta, result = description.predictors(draws.values, draws.effects), np.zeros((count, *self.features.shape))
        for response in description.responses:
            own = response.predictors(eta, draws.values)
            for name in response.family.predictors:
                result[:, response.rows, self.features.predictors.index(name)] = own[name]
        return result

    def _conditional(self, draws: Draws, count: int) -> tuple[Floats, Floats, Floats]:
        """A, by which the own nodes move eta; their block of Q; and their part of Q u."""
        marginal, layout, pattern = self.marginal, self.marginal.layout, self.marginal.pattern
        A = np.zeros((count, *self.features.shape, self.width))
        Q = np.tile(np.eye(self.width), (count, self.units, 1, 1))
        pull = np.zeros((count, self.units, self.width))
        u = np.hstack([draws.scores[name].reshape(count, -1) for name in layout.nodes])
        (row, predictor, slot, multiplier, z), i, j = self.entries, pattern.rows, pattern.columns
        inside = np.flatnonzero((self.owner[i] >= 0) & (self.owner[i] == self.owner[j]))
        unit, i, j = self.owner[i[inside]], self.slot[i[inside]], self.slot[j[inside]]
        for at, theta in enumerate(layout.outer.theta(draws.values)):
            np.add.at(A[at], (row, predictor, slot), z * layout.multipliers.at(theta).values[multiplier])
            precision = marginal.prior(theta)[0]
            Q[at, unit, i, j] = Q[at, unit, j, i] = precision[inside]
            pull[at, self.owner[self.own], self.slot[self.own]] = pattern.multiply(precision, u[at])[self.own]
        return A, Q, pull

    @np.errstate(all="ignore")
    def integrate(self, draws: Draws) -> Floats:
        """By adaptive quadrature about each unit's conditional mode, which is exact for Gaussian rows."""
        count = len(next(iter(draws.values.values())))
        if count not in self._densities:
            self._densities[count] = self.features.densities(count)
        eta, densities = self._predictors(draws, count), self._densities[count]
        if not self.width:
            return self._summed(self.features.derivatives(densities, eta, 0)[0])
        if self.width > MOST_OWN:
            raise DataError(
                f"One of the units to leave out has {self.width:,} effects of its own, and at most {MOST_OWN} can be "
                "integrated out. Leave out smaller groups, or refit without each group in turn."
            )
        A, Q, pull = self._conditional(draws, count)
        mean = -np.linalg.solve(Q, pull[..., None])  # like everything below, as a change from the drawn nodes

        def joint(change: Floats, order: int) -> list[Floats]:
            rows = self.features.derivatives(densities, eta + (A @ change[:, self.unit])[..., 0], order)
            force = Q @ (change - mean)
            results = [self._summed(rows[0]) - ((change - mean) * force).sum((2, 3)) / 2]
            if order:
                results.append(self._summed(A.swapaxes(2, 3) @ rows[1][..., None]) - force)
                results.append(-self._summed(A.swapaxes(2, 3) @ rows[2] @ A))
            return results

        mode = np.zeros_like(mean)
        for _ in range(30):
            value, score, information = joint(mode, 2)
            root = np.linalg.cholesky(np.linalg.inv(Q + _positive(information)))
            step = root @ (root.swapaxes(2, 3) @ score)
            decrement = (step * score).sum((2, 3))
            if np.nanmax(decrement) < 1e-4:
                break
            for _ in range(8 if decrement.max() > 1 else 0):
                if not (worse := ~(joint(mode + step, 0)[0] > value) & (decrement > 1)).any():
                    break
                step[worse] /= 3
            mode = mode + step
        terms = [joint(mode + root @ x[:, None], 0)[0] + x @ x / 2 + weight for x, weight in zip(*self.rule)]
        scale = np.log(root.diagonal(axis1=2, axis2=3)).sum(-1) + np.linalg.slogdet(Q)[1] / 2
        return special.logsumexp(np.nan_to_num(terms, nan=-np.inf), axis=0) + scale


def _positive(matrices: Floats) -> Floats:
    """Without their negative eigenvalues."""
    if matrices.shape[-1] == 1:
        return matrices.clip(0)
    values, vectors = np.linalg.eigh(matrices)
    return vectors * values.clip(0)[..., None, :] @ vectors.swapaxes(-1, -2)
