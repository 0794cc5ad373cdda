"""Known matrices as people have them."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from drm.errors import DataError
from drm.sources import relmat, sampling_covariance

LABELS = ["1", "2", "10"]
K = np.array([[2, 0.5, 0], [0.5, 1, 0.2], [0, 0.2, 3]])
TABLE = pd.DataFrame(K, [1, 2, 10], LABELS)

FORMS = {
    "columns in another order": TABLE.iloc[:, ::-1],
    "numeric label column": TABLE.reset_index(),
    "text label column, last": TABLE.assign(line=LABELS).reset_index(drop=True),
    "header only": TABLE.reset_index(drop=True),
    "index only": pd.DataFrame(K, LABELS),
    "text": TABLE.astype(str),
    "nullable": TABLE.astype("Float64"),
    "pandas sparse": TABLE.astype(pd.SparseDtype(float, 0)),
    "pandas from SciPy": pd.DataFrame.sparse.from_spmatrix(sparse.csc_matrix(K), LABELS, LABELS),
    "SciPy": (sparse.coo_matrix(K), [1.0, 2.0, 10.0]),
    "NumPy": (K, LABELS),
}


def covariance(source):
    P = source.projection.toarray()
    return P @ np.linalg.solve(source.matrix(0).toarray(), P.T)


@pytest.mark.parametrize("given", FORMS.values(), ids=FORMS)
def test_forms(given):
    assert_allclose(covariance(relmat(LABELS[::-1], K=given)), K[::-1, ::-1], atol=1e-14)
    assert_allclose(covariance(relmat(LABELS[::-1], Q=given)), np.linalg.inv(K)[::-1, ::-1], atol=1e-14)


def test_blocks_stay_sparse_and_copies_share_a_node():
    labels = [str(i) for i in range(3000)]
    twins = 0.7 * np.array([[1, 0.3, 1], [0.3, 1, 0.3], [1, 0.3, 1]])
    source = relmat(labels, K=(sparse.kron(sparse.eye(1000), twins), labels))
    assert (source.nodes, len(source.pattern[0]), source.projection.nnz) == (2000, 3000, 3000)


@pytest.mark.parametrize(("form", "error"), [(".3f", 3e-3), (".6f", 3e-6), (".4g", 3e-3), (".8g", 1e-6)])
def test_a_singular_matrix_rounded_on_saving(form, error):
    root = np.random.default_rng(1).normal(size=(60, 20))
    exact, labels = root @ root.T / 20, [str(i) for i in range(60)]
    saved = np.vectorize(lambda x: float(format(x, form)))(exact)
    assert_allclose(covariance(relmat(labels, K=(saved, labels))), exact, atol=error, rtol=0)


def changed(value, *places):
    table = TABLE.astype(object)
    for place in places:
        table.iloc[place] = value
    return table


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"K": changed(0.51, (0, 1))}, r"not symmetric: K\['1', '2'\] is 0.51"),
        ({"K": (np.tril(K), LABELS)}, "both triangles"),
        ({"K": changed(1.5, (0, 1), (1, 0))}, "not positive semi-definite.*'2', '1'"),
        ({"K": changed(0, (1, 1))}, "'2' has covariances but no variance"),
        ({"K": changed(-1, (2, 2))}, r"K\['10', '10'\] is -1"),
        ({"K": changed(None, (1, 2))}, r"K\['2', '10'\] is missing"),
        ({"K": changed("0,2", (1, 2))}, r"K\['2', '10'\] is missing or not"),
        ({"K": TABLE.add_prefix("X")}, "no such columns.*'X1'"),
        ({"K": TABLE.iloc[:, :2]}, "square"),
        ({"K": TABLE.iloc[:2, :2]}, "'10' is in the data but not in K"),
        ({"K": (K, ["1", 1, "2"])}, "repeated"),
        ({"K": (K, LABELS[:2])}, "2 by 2"),
        ({"K": 0 * TABLE}, "zero for every level"),
        ({"K": K}, "by label"),
        ({"Q": changed(1.5, (0, 1), (1, 0))}, "not positive definite"),
        ({"Q": (np.array([[1, -1, 0], [-1, 2, -1], [0, -1, 1]]), LABELS)}, "singular"),
    ],
)
def test_faulty_matrices(options, message):
    with pytest.raises(DataError, match=message):
        relmat(LABELS, **options)


def test_a_large_matrix_does_not_hide_a_small_fault():
    matrix, labels = np.eye(300) + 0.01, [str(i) for i in range(300)]
    matrix[7, 9] = matrix[9, 7] = 1.05
    with pytest.raises(DataError, match="rows '[79]', '[79]'\\."):
        relmat(labels, K=(matrix, labels))


def test_sampling_covariance():
    V = sparse.csr_array([[4, 1, 0], [1, 1, 0], [0, 0, 0.3]])
    variances, source = sampling_covariance(V)
    assert_allclose(variances, [1, 0.25, 0.3])
    assert source.nodes == 2 and source.projection[[2]].nnz == 0
    variances, source = sampling_covariance(np.diag([1.0, 0, 2]))
    assert source is None and variances.tolist() == [1, 0, 2]
    with pytest.raises(DataError, match="V is not positive semi-definite"):
        sampling_covariance(np.array([[1, 2], [2, 1]]))
