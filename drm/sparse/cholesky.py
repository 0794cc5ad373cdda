"""Sparse Cholesky factors whose dense trailing block goes to LAPACK."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import qdldl
from scipy import sparse
from scipy.linalg import blas, lapack

from drm.arrays import Floats, Ints
from drm.errors import DataError
from drm.sparse import elimination
from drm.threads import blas_for

MAX_FACTOR_BYTES = 8 * 2**30
DENSE_RATE = 60  # LAPACK factors a matrix of size n in about n^3 / DENSE_RATE nanoseconds


class Pattern:
    """Where a symmetric matrix has entries, with an order of elimination found once.

    `rows` and `columns` list the lower triangle, each entry once, with the whole diagonal.
    """

    def __init__(self, size: int, rows: Ints, columns: Ints) -> None:
        self.size, self.rows, self.columns = size, np.asarray(rows, np.int64), np.asarray(columns, np.int64)
        self.order = _fill_reducing_order(size, self.rows, self.columns)
        by_row, i, j, graph, counts = self._walk()
        costs = _split_costs(counts)
        if costs.min() > 1e6:
            # Any order that keeps children before parents has the same fill, so long columns can join the dense block.
            longest = counts.copy()
            elimination.raise_to_ancestors(graph[2], longest)
            later = np.argsort(longest, kind="stable")
            late = np.zeros(size, bool)
            late[later[_split_costs(counts[later]).argmin() :]] = True
            self.order = np.concatenate([self.order[~late], self.order[late]])
            by_row, i, j, graph, counts = self._walk()
            costs = _split_costs(counts)
        split = int(costs.argmin())
        self.split, self.dense, self.cost = split, size - split, float(costs[split])
        self.full = int(
            np.argmin(np.append(counts[::-1] == np.arange(1, size + 1), False))
        )  # last columns without a zero
        self.sparse_entries = int(counts[:split].sum())
        self.storage = self.sparse_entries + self.dense**2
        # Rough nanoseconds for `Factor.curvature` to carry one change through the factor.
        self.change_cost = (self.cost - self.dense**3 / DENSE_RATE) / 2 + self.dense**3 / 20 + 3 * self.storage
        if 8 * self.storage > MAX_FACTOR_BYTES:
            raise DataError(
                f"Factoring the {size:,} random effects would need {8 * self.storage / 2**30:.0f} GB, over the limit "
                f"of {MAX_FACTOR_BYTES / 2**30:.0f} GB. Large crossed groupings or dense matrices cause this."
            )
        start = np.concatenate([[0], np.cumsum(counts[:split]), np.zeros(self.dense, np.int64)])
        start[split:] = self.sparse_entries + np.arange(self.dense + 1) * (self.dense + 1)
        row = np.empty(self.sparse_entries, np.int64)
        elimination.walk_fill(*graph, start[:size].copy(), row, split)
        self.layout = start, row, split

        place = np.empty(len(i), np.int64)
        elimination.locate(*self.layout, i, j, place)
        self.place = np.empty_like(place)
        self.place[by_row] = place

    def _walk(self) -> tuple[Ints, Ints, Ints, tuple[Ints, ...], Ints]:
        """In the present order: the entries by row, their graph with its elimination tree, and each column's count."""
        size, self.rank = self.size, np.empty(self.size, np.int64)
        self.rank[self.order] = np.arange(size)
        first, second = self.rank[self.rows], self.rank[self.columns]
        i, j = np.maximum(first, second), np.minimum(first, second)
        by_row = np.argsort(i)
        i, j, counts = i[by_row], j[by_row], np.zeros(size, np.int64)
        graph = np.searchsorted(i, np.arange(size + 1)), j, np.empty(size, np.int64), np.empty(size, np.int64)
        elimination.walk_fill(*graph, counts, np.empty(0, np.int64), 0)
        return by_row, i, j, graph, counts

    def tail(self, x: Floats) -> Floats:
        """The dense trailing block of a flat factor, as a Fortran-ordered view."""
        return x[self.sparse_entries :].reshape(self.dense, self.dense).T

    def factor(self, values: Floats) -> "Factor | None":
        """The factor of the matrix with these entries, or None if it is not positive definite."""
        x = np.zeros(self.storage)
        x[self.place] = values
        logdet = elimination.eliminate(*self.layout, x)
        if self.dense and np.isfinite(logdet):
            with blas_for(self.dense**3 / 3):
                root, failed = lapack.dpotrf(self.tail(x), lower=True, clean=False, overwrite_a=True)
            logdet += np.nan if failed else 2 * np.log(root.diagonal()).sum()
        return Factor(self, x, logdet) if np.isfinite(logdet) else None

    def multiply(self, values: Floats, b: Floats) -> Floats:
        """H b, for a vector or the columns of a matrix."""
        product = np.zeros(b.shape)
        elimination.multiply(self.rows, self.columns, values, _columns(np.ascontiguousarray(b)), _columns(product))
        return product


@dataclass(frozen=True)
class Factor:
    """H = L D L' in the sparse columns, and a Cholesky factor of the dense rest."""

    pattern: Pattern
    x: Floats
    logdet: float

    def solve(self, b: Floats) -> Floats:
        """H^-1 b, for a vector or the columns of a matrix."""
        pattern = self.pattern
        work = np.ascontiguousarray(b[pattern.order])
        elimination.forward(*pattern.layout, self.x, _columns(work))
        if pattern.dense:
            work[pattern.split :] = lapack.dpotrs(pattern.tail(self.x), work[pattern.split :], lower=True)[0]
        elimination.backward(*pattern.layout, self.x, _columns(work))
        return work[pattern.rank]

    def correlate(self, z: Floats) -> Floats:
        """Turn standard normals, one draw a column, into draws with covariance H^-1."""
        pattern = self.pattern
        work = np.array(z, order="C")
        columns = _columns(work)
        columns[: pattern.split] /= np.sqrt(self.x[pattern.layout[0][: pattern.split], None])
        if pattern.dense:
            tail = pattern.tail(self.x)
            columns[pattern.split :] = blas.dtrsm(1.0, tail, columns[pattern.split :], lower=True, trans_a=True)
        elimination.backward(*pattern.layout, self.x, columns)
        return work[pattern.rank]

    def whiten(self, b: Floats) -> Floats:
        """A matrix W with W' W = b' H^-1 b."""
        pattern, work = self.pattern, b[self.pattern.order]
        elimination.forward(*pattern.layout, self.x, work)
        work[: pattern.split] *= np.sqrt(self.x[pattern.layout[0][: pattern.split], None])
        if pattern.dense:
            work[pattern.split :] = blas.dtrsm(1.0, pattern.tail(self.x), work[pattern.split :], lower=True)
        return work

    def inverse(self) -> Floats:
        """S = H^-1 at the entries of the pattern."""
        return self._selected_inverse[self.pattern.place]

    def curvature(self, changes: Floats) -> Floats:
        """tr(S dH_a S dH_b) for every pair of columns of `changes`: minus the second derivative of log|H|."""
        pattern, count = self.pattern, changes.shape[1]
        dx, dual = np.zeros((pattern.storage, count)), np.zeros((pattern.sparse_entries, count))
        dx[pattern.place] = changes
        elimination.differentiate(*pattern.layout, self.x, self._selected_inverse, dx, dual)
        traces = symmetric_product(dx[: pattern.sparse_entries], dual)
        if size := pattern.dense:
            whitened = np.ascontiguousarray(dx[pattern.sparse_entries :].T)
            for change in whitened:  # the lower triangle of R^-1 dH R^-T, where the dense block is R R'
                with blas_for(size**3):
                    lapack.dsygst(change.reshape(size, size).T, pattern.tail(self.x), lower=True, overwrite_a=True)
            whitened[:, :: size + 1] /= np.sqrt(2)
            traces += 2 * (whitened @ whitened.T)
        return traces

    @cached_property
    def _selected_inverse(self) -> Floats:
        pattern, s = self.pattern, np.zeros_like(self.x)
        if pattern.dense:
            s[pattern.sparse_entries :] = self.x[pattern.sparse_entries :]
            with blas_for(pattern.dense**3):
                lapack.dpotri(pattern.tail(s), lower=True, overwrite_c=True)
        elimination.invert(*pattern.layout, self.x, s)
        return s


def _split_costs(counts: Ints) -> Floats:
    """Rough nanoseconds for each choice of split: scalar loops, then LAPACK with the cost of calling it."""
    dense = np.arange(len(counts), -1, -1.0)
    return np.concatenate([[0], np.cumsum(counts**2.0)]) + dense**3 / DENSE_RATE + 3e4 * (dense > 0)


def symmetric_product(a: Floats, b: Floats, band: int = 256) -> Floats:
    """a' b, where that is known to be symmetric, for little over half of the work."""
    if a.shape[1] <= band:
        return a.T @ b
    product = np.empty((a.shape[1], a.shape[1]))
    with blas_for(a.size * a.shape[1]):
        for start in range(0, len(product), band):
            strip = product[start : start + band, start:] = a[:, start : start + band].T @ b[:, start:]
            product[start + band :, start : start + band] = strip[:, band:].T
    return product


def _columns(b: Floats) -> Floats:
    return b[:, None] if b.ndim == 1 else b


def _fill_reducing_order(size: int, rows: Ints, columns: Ints) -> Ints:
    """Approximate minimum degree, with crowded nodes set aside to go last.

    QDLDL orders the pattern of A + A', and then factors the upper triangle of A, which could take hours. So it is
    given the lower triangle, which leaves it only a diagonal to factor.
    """
    degree = np.bincount(rows, minlength=size) + np.bincount(columns, minlength=size)
    crowded = degree > max(200, size // 4)
    rest = np.flatnonzero(~crowded)
    kept = ~(crowded[rows] | crowded[columns])
    if kept.sum() > len(rest):
        number = np.cumsum(~crowded) - 1
        i, j = number[rows[kept]], number[columns[kept]]
        lower = sparse.csc_matrix((np.ones(len(i)), (i, j)), shape=(len(rest), len(rest)))
        rest = rest[qdldl.Solver(lower, upper=True).factors()[2]]
    last = np.flatnonzero(crowded)
    return np.concatenate([rest, last[np.argsort(degree[last], kind="stable")]])
