"""The sparse factor against dense algebra."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from drm.sparse import Bordered, Pattern, analyse


def random_matrix(size, density, rng):
    half = np.tril(rng.normal(size=(size, size)) * (rng.random((size, size)) < density), -1)
    return half + half.T + np.diag(np.abs(half + half.T).sum(1) + 1)


@pytest.mark.parametrize(
    ("size", "density", "border"),
    [(1, 0, 0), (30, 0, 0), (40, 0.05, 0), (300, 0.02, 0), (250, 1, 0), (900, 0.008, 0), (500, 0.001, 40)],
)
def test_factor_agrees_with_dense_algebra(size, density, border):
    rng = np.random.default_rng(size)
    crossed = rng.permutation(size) < border
    matrix = random_matrix(size, np.where(crossed[:, None] | crossed, 0.9, density), rng)
    rows, columns = np.nonzero(np.tril(matrix))
    pattern = analyse(size, rows, columns)
    assert isinstance(pattern, Bordered) or not border
    factor, inverse, b = pattern.factor(matrix[rows, columns]), np.linalg.inv(matrix), rng.normal(size=(size, 3))

    assert_allclose(factor.logdet, np.linalg.slogdet(matrix)[1], atol=1e-10)
    assert_allclose(factor.solve(b), inverse @ b, atol=1e-12)
    assert_allclose(factor.solve(b[:, 0]), inverse @ b[:, 0], atol=1e-12)
    assert_allclose(factor.inverse(), inverse[rows, columns], atol=1e-12)
    assert_allclose(pattern.multiply(matrix[rows, columns], b), matrix @ b, atol=1e-10)
    root = factor.correlate(np.eye(size))
    assert_allclose(root @ root.T, inverse, atol=1e-12)

    changes = rng.normal(size=(len(rows), 3))
    dense = np.zeros((3, size, size))
    dense[:, rows, columns] = dense[:, columns, rows] = changes.T
    assert_allclose(factor.curvature(changes), np.einsum("aij,bji->ab", inverse @ dense, inverse @ dense), atol=1e-10)


@pytest.mark.parametrize("size", [3, 100])
def test_an_indefinite_matrix_has_no_factor(size):
    matrix = np.ones((size, size)) - 0.5 * np.eye(size)
    rows, columns = np.tril_indices(size)
    assert Pattern(size, rows, columns).factor(matrix[rows, columns]) is None
