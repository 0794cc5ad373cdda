"""Centring and scaling of design columns, so that a fit never depends on the units of the data."""

from dataclasses import replace

import numpy as np

from drm.arrays import Floats, Ints
from drm.formula import Design
from drm.kernels import kernel


def centre(design: Design) -> tuple[Design, Floats]:
    """X T, and the T with determinant 1 that takes from each column what the columns inside it explain.

    One column is inside another when it has no rows that the other lacks, so the design stays as sparse as it was:
    `x` is centred overall, and `trait:x` within each trait.
    """
    value, basis = design.value.copy(), np.eye(design.columns)
    indicators_first = np.argsort((value != (design.index >= 0)).any(axis=0), kind="stable")
    _sweep(np.ascontiguousarray(design.index), value, indicators_first, basis)
    return replace(design, value=value), basis.T


def column_sizes(design: Design, unit: Floats) -> Floats:
    """The root mean square of each column over its own rows, in each row's `unit` of the predictor."""
    index = design.index.ravel() + 1
    squares = np.bincount(index, ((design.value / unit[:, None]) ** 2).ravel(), design.columns + 1)[1:]
    return np.sqrt(squares / np.maximum(np.bincount(index, minlength=design.columns + 1)[1:], 1))


def cross_products(design: Design, y: Floats) -> tuple[Floats, Floats]:
    """X'X and X'y."""
    gram, moment = np.zeros((design.columns, design.columns)), np.zeros(design.columns)
    _accumulate(np.ascontiguousarray(design.index), np.ascontiguousarray(design.value), y, gram, moment)
    return gram, moment


@kernel
def _sweep(index: Ints, value: Floats, order: Ints, basis: Floats) -> None:
    """Modified Gram-Schmidt over the design's slots. Row j of `basis` records how column j is made."""
    columns = len(basis)
    host, along, norm = np.empty(columns, np.int64), np.empty(columns), np.empty(columns)
    for later in range(1, len(order)):
        for earlier in range(later):
            j, k = order[later], order[earlier]
            for c in range(columns):
                host[c], along[c], norm[c] = -2, 0.0, 0.0
            for i in range(len(index)):
                c = index[i, k]
                if c >= 0:
                    host[c] = index[i, j] if host[c] == -2 or host[c] == index[i, j] else -1
                    along[c] += value[i, k] * value[i, j]
                    norm[c] += value[i, k] * value[i, k]
            for c in range(columns):
                along[c] = along[c] / norm[c] if host[c] >= 0 and norm[c] > 0 else 0.0
                if along[c] != 0:
                    for other in range(columns):
                        basis[host[c], other] -= along[c] * basis[c, other]
            for i in range(len(index)):
                if index[i, k] >= 0:
                    value[i, j] -= along[index[i, k]] * value[i, k]


@kernel
def _accumulate(index: Ints, value: Floats, y: Floats, gram: Floats, moment: Floats) -> None:
    for i in range(len(index)):
        for j in range(index.shape[1]):
            if index[i, j] >= 0:
                moment[index[i, j]] += value[i, j] * y[i]
                for k in range(index.shape[1]):
                    if index[i, k] >= 0:
                        gram[index[i, j], index[i, k]] += value[i, j] * value[i, k]
