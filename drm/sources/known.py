"""Levels related by a matrix that the user supplies: a covariance, a precision, or sampling errors."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.linalg import lapack, solve_triangular

from drm.arrays import Array, Floats
from drm.errors import DataError
from drm.lazy import jnp
from drm.sources.base import Extension, Precision, Source, lower_triangle, selection
from drm.sources.graph import Graph
from drm.sources.matching import as_list, data_first, locate, the_one_given
from drm.sources.matrices import assemble, blocks, correlation, read_matrix, semidefinite, symmetric

REDUNDANT = 1e-8  # the share of a level's variance below which the other levels are taken to determine it


def multiply(matrix: sparse.sparray, x: Array) -> Array:
    """A constant sparse matrix times a matrix, in JAX."""
    if 10 * matrix.nnz > np.prod(matrix.shape):
        return jnp.asarray(matrix.toarray(), x.dtype) @ x
    entries = matrix.tocoo()
    terms = jnp.asarray(entries.data[:, None], x.dtype) * x[entries.col]
    return jnp.zeros((matrix.shape[0], x.shape[1]), x.dtype).at[entries.row].add(terms)


class KnownCovariance(Source):
    """K over the levels in the data, one connected block at a time.

    A pivoted Cholesky factor [L; M] of a block picks a basis of levels as nodes, with Q = (L L')^-1. Where the block is
    singular, the remaining levels are M L^-1 times the basis.
    """

    def __init__(self, levels: Sequence[str], whole: sparse.csr_array, labels: list[str], name: str) -> None:
        self.labels, self.origin, self._whole, self._whole_labels = pd.Index(levels), name, whole, labels
        found = locate(levels, labels, name)
        matrix = whole[found][:, found]
        self._variance = matrix.diagonal()
        alone, is_node = self._variance.copy(), self._variance > 0
        roots, inverses, projections = [], [], []
        for rows, block in blocks(matrix):
            r, sd = correlation(block)
            factor, pivots, rank, _ = lapack.dpstrf(r, tol=REDUNDANT, lower=True)
            factor = sd[pivots - 1, None] * np.tril(factor[:, :rank])
            basis, rest = rows[pivots[:rank] - 1], rows[pivots[rank:] - 1]
            inverse = lapack.dtrtri(factor[:rank], lower=True)[0]
            roots.append((basis, basis, factor[:rank]))
            inverses.append((basis, basis, inverse.T @ inverse))
            if len(rest):
                weights = solve_triangular(factor[:rank], factor[rank:].T, lower=True, trans="T").T
                # Without its rounding errors, a copy of another level touches one node.
                weights[abs(weights) * sd[pivots[:rank] - 1] < 1e-11 * sd[pivots[rank:] - 1, None]] = 0
                projections.append((rest, basis, weights))
            alone[rows], is_node[rest] = 0, False

        self._basis = found[is_node]
        self.projection = assemble(projections, 1.0 * is_node)[:, is_node]
        self._root = assemble(roots, np.sqrt(alone))[is_node][:, is_node]
        q = assemble(inverses, np.divide(1, alone, out=np.zeros_like(alone), where=alone > 0))
        self.pattern, values = lower_triangle(q[is_node][:, is_node])
        self._precision = Precision(values, -2 * np.log(self._root.diagonal()).sum())

    def precision(self, a: float) -> Precision:
        return self._precision

    def correlate(self, z: Array, a: Array) -> Array:
        return multiply(self._root, z)

    def variance(self, a: float) -> Floats:
        return self._variance

    def draw(self, rng: np.random.Generator, a: float, r: int) -> Floats:
        return self._root @ rng.standard_normal((self.nodes, r))

    def variance_at(self, new: Sequence[str], a: float) -> Floats:
        return self._whole.diagonal()[locate(new, self._whole_labels, self.origin)]

    def extend(self, new: Sequence[str], a: float) -> Extension:
        found = locate(new, self._whole_labels, self.origin)
        cross = self._whole[found][:, self._basis].toarray()
        # Through the factor, since K - k'Qk loses every digit where Q is large.
        factor = sparse.linalg.splu(self._root.tocsc())
        whitened = factor.solve(cross.T)
        weights = sparse.csr_array(factor.solve(whitened, trans="T").T)
        return Extension(weights, self._whole[found][:, found].toarray() - whitened.T @ whitened)


class KnownPrecision(Source):
    """Q as supplied, with a node for each of its labels.

    Read backwards, its factor Q = (I + L) D (I + L)' makes each node a weighted sum of earlier ones plus noise.
    """

    def __init__(self, levels: Sequence[str], q: sparse.csr_array, labels: list[str], name: str) -> None:
        lower, pivots, order = _factor(q, labels, name)
        order, self._sd, self.origin = order[::-1], pivots[::-1] ** -0.5, name
        edges = sparse.csr_array(lower.T)[::-1, ::-1].tocoo()
        self._graph, self._weights = Graph(edges.row, edges.col), -edges.data
        self.labels, places = data_first(levels, labels, locate(levels, labels, name))
        self.projection = selection(np.argsort(order)[places], len(labels))
        self.pattern, values = lower_triangle(q[order][:, order])
        self._precision = Precision(values, np.log(pivots).sum())

    def precision(self, a: float) -> Precision:
        return self._precision

    def correlate(self, z: Array, a: Array) -> Array:
        if 50 * len(self._weights) > self.nodes**2:  # so many edges that one dense product is quicker
            return jnp.asarray(self._graph.descend(np.diag(self._sd), self._weights)) @ z
        return self._graph.descend_in_jax(jnp.asarray(self._sd[:, None]) * z, self._weights)

    def variance(self, a: float) -> Floats:
        return self._variance

    @cached_property
    def _variance(self) -> Floats:
        from drm.sparse import Pattern

        rows, columns = self.pattern
        factor = Pattern(self.nodes, rows, columns).factor(self._precision.values)
        assert factor is not None
        return self.projection @ np.bincount(rows, factor.inverse() * (rows == columns))

    def draw(self, rng: np.random.Generator, a: float, r: int) -> Floats:
        return self._graph.descend(self._sd[:, None] * rng.standard_normal((self.nodes, r)), self._weights)


def _factor(q: sparse.csr_array, labels: list[str], name: str) -> tuple[sparse.sparray, Floats, Any]:
    """L, D and the order of a sparse LDL' factor, if Q is positive definite."""
    import qdldl

    diagonal = q.diagonal()
    culprit = int(diagonal.argmin())
    if diagonal[culprit] > 0:
        try:
            lower, pivots, order = qdldl.Solver(q.tocsc()).factors()
        except RuntimeError:  # a pivot of exactly zero, which a nudge lets us find
            lower, pivots, order = qdldl.Solver((q + sparse.diags_array(1e-15 * diagonal)).tocsc()).factors()
            pivots[np.argmin(pivots / diagonal[order])] = 0
        failed = pivots < 1e-10 * diagonal[order]
        if not failed.any():
            return lower, pivots, order
        culprit = order[failed.argmax()]
    raise DataError(
        f"{name} is not positive definite: it is singular or has a negative eigenvalue, which shows at the row "
        f"'{labels[culprit]}'. Check its entries, or give the covariance matrix, which may be singular."
    )


def from_covariance(levels: Sequence[str], given: Any, name: str) -> Source:
    matrix, labels = read_matrix(given, name)
    source = KnownCovariance(levels, semidefinite(matrix, labels, name), labels, name)
    if not source.nodes:
        raise DataError(f"{name} is zero for every level in the data, so the term has no effect. Remove it.")
    return source


def from_precision(levels: Sequence[str], given: Any, name: str) -> Source:
    return KnownPrecision(levels, *read_matrix(given, name), name)


def relmat(levels: Sequence[str], K: Any = None, Q: Any = None) -> Source:
    """Levels with the covariance `K` or the precision `Q`, not rescaled: a DataFrame or a pair (matrix, labels)."""
    if the_one_given("relmat", K=K, Q=Q) == "K":
        return from_covariance(levels, K, "K")
    return from_precision(levels, Q, "Q")


def sampling_covariance(V: Any) -> tuple[Floats, Source | None]:
    """Split V into diag(variances) + K, and give the source of K, or None if V is diagonal. Labels are positions.

    Half the least eigenvalue of a block's correlations is a share of its diagonal that leaves K well conditioned.
    """
    labels = as_list(np.arange(np.shape(V)[0]).astype(str))
    matrix = semidefinite(symmetric(V, labels, "V"), labels, "V")
    variances, share = matrix.diagonal(), np.ones(len(labels))
    for rows, block in blocks(matrix):
        least = np.linalg.eigvalsh(correlation(block)[0])[0]
        share[rows] = least / 2 if least > REDUNDANT else 0
    if (share == 1).all():
        return variances, None
    return share * variances, KnownCovariance(labels, matrix - sparse.diags_array(share * variances), labels, "V")
