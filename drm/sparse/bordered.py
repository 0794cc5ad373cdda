"""Factors of H = [[A, B], [B', C]] where A is sparse but B is nearly full, as when sites are crossed with species.

With X = A^-1 B, R R' = C - B' X and Y = X R^-T, the inverse is [[A^-1 + Y Y', -Y R^-1], [., (R R')^-1]], and all
the heavy work is in products of dense matrices.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg import blas, lapack

from drm.arrays import Floats, Ints
from drm.sparse.cholesky import DENSE_RATE, Factor, Pattern
from drm.threads import blas_for


def analyse(size: int, rows: Ints, columns: Ints) -> "Pattern | Bordered":
    """The quicker of the two ways to factor matrices with this lower triangle."""
    pattern = Pattern(size, rows, columns)
    head, border = size - pattern.full, pattern.full
    if not head or _dense_cost(head, border) > pattern.cost:
        return pattern
    bordered = Bordered(pattern)
    return bordered if bordered.cost < pattern.cost else pattern


def _dense_cost(head: int, border: int) -> float:
    return 5e4 + head * border * (8 + border / 20) + border**3 / DENSE_RATE


class Bordered:
    """A `Pattern` whose last, full columns are kept apart as a dense border."""

    def __init__(self, whole: Pattern) -> None:
        self.size, self.rows, self.columns, self.multiply = whole.size, whole.rows, whole.columns, whole.multiply
        self.dense = whole.full
        self.inner, self.outer = np.sort(whole.order[: -self.dense]), np.sort(whole.order[-self.dense :])
        number, is_outer = np.empty(self.size, int), np.zeros(self.size, bool)
        number[self.inner], number[self.outer], is_outer[self.outer] = range(len(self.inner)), range(self.dense), True
        i, j, ends = number[self.rows], number[self.columns], is_outer[self.rows] * 1 + is_outer[self.columns]
        self.in_a, self.in_b, self.in_c = (np.flatnonzero(ends == count) for count in range(3))
        self.head = Pattern(len(self.inner), i[self.in_a], j[self.in_a])
        self.b_cells = np.where(is_outer[self.rows], j * self.dense + i, i * self.dense + j)[self.in_b]
        self.c_cells = i[self.in_c], j[self.in_c]
        self.storage = self.head.storage + self.size * self.dense
        self.cost = _dense_cost(self.head.size, self.dense) + self.head.cost + self.head.storage * self.dense
        self.change_cost = self.cost + 10 * self.storage

    def borders(self, values: Floats) -> tuple[Floats, Floats]:
        """B, and the lower triangle of C."""
        b, c = np.zeros(self.head.size * self.dense), np.zeros((self.dense, self.dense), order="F")
        b[self.b_cells], c[self.c_cells] = values[self.in_b], values[self.in_c]
        return b.reshape(-1, self.dense), c

    def factor(self, values: Floats) -> "BorderedFactor | None":
        if (head := self.head.factor(values[self.in_a])) is None:
            return None
        b, c = self.borders(values)
        x = head.solve(b)
        with blas_for(2 * x.size * self.dense):
            root, failed = lapack.dpotrf(c - b.T @ x, lower=True)
        logdet = np.nan if failed else head.logdet + 2 * np.log(root.diagonal()).sum()
        return BorderedFactor(self, head, x, root, logdet) if np.isfinite(logdet) else None


@dataclass(frozen=True)
class BorderedFactor:
    """It offers what a `Factor` does."""

    pattern: Bordered
    head: Factor
    x: Floats
    root: Floats
    logdet: float

    def _joined(self, inner: Floats, outer: Floats) -> Floats:
        whole = np.empty((self.pattern.size, *outer.shape[1:]))
        whole[self.pattern.inner], whole[self.pattern.outer] = inner - self.x @ outer, outer
        return whole

    def solve(self, b: Floats) -> Floats:
        inner = b[self.pattern.inner]
        outer = lapack.dpotrs(self.root, b[self.pattern.outer] - self.x.T @ inner, lower=True)[0]
        return self._joined(self.head.solve(inner), outer)

    def correlate(self, z: Floats) -> Floats:
        return self._joined(self.head.correlate(z[self.pattern.inner]), self._whitener.T @ z[self.pattern.outer])

    @cached_property
    def _whitener(self) -> Floats:
        """R^-1."""
        return lapack.dtrtri(self.root, lower=True)[0]

    def inverse(self) -> Floats:
        pattern, entries = self.pattern, np.empty(len(self.pattern.rows))
        corner = self._whitener.T @ self._whitener
        with blas_for(2 * self.x.size * pattern.dense):
            side = self.x @ corner
        across = np.einsum("ij,ij->i", side[pattern.head.rows], self.x[pattern.head.columns])
        entries[pattern.in_a], entries[pattern.in_c] = self.head.inverse() + across, corner[pattern.c_cells]
        entries[pattern.in_b] = -side.ravel()[pattern.b_cells]
        return entries

    def curvature(self, changes: Floats) -> Floats:
        """With D = dB R^-T and W = D - dA Y, the trace is that of A alone, plus 2 tr(W_a' A^-1 W_b), plus that of the
        whitened change in the Schur complement, R^-1 dC R^-T - D' Y - Y' W."""
        pattern, whitener, count = self.pattern, self._whitener, changes.shape[1]
        y, half = self.x @ whitener.T, np.tril_indices(pattern.dense)
        sides, corners = np.empty((count, y.size)), np.empty((count, len(half[0])))
        for at, change in enumerate(np.ascontiguousarray(changes.T)):
            b, c = pattern.borders(change)
            d = blas.dtrmm(1.0, whitener, b.T, lower=True, overwrite_b=True).T
            w = d - pattern.head.multiply(change[pattern.in_a], y)
            c = lapack.dsygst(c, self.root, lower=True, overwrite_a=True)[0]
            corners[at] = blas.dsyr2k(-0.5, (d + w).T, y.T, 1.0, c, lower=True, overwrite_c=True)[half]
            sides[at] = self.head.whiten(w).ravel()
        corners[:, half[0] == half[1]] /= np.sqrt(2)
        with blas_for(count * sides.size):
            return self.head.curvature(changes[pattern.in_a]) + 2 * (sides @ sides.T + corners @ corners.T)
