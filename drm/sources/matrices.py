"""Reading and checking the symmetric matrices that users supply."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.linalg import lapack
from scipy.sparse.csgraph import connected_components

from drm.arrays import Floats, Ints
from drm.errors import DataError, listing
from drm.sources.matching import as_labels, is_numbered, require_unique

type Block = tuple[Ints, Floats]  # a connected set of rows, and its dense matrix
type Piece = tuple[Ints, Ints, Floats]  # rows, columns, and the dense matrix that goes there

NOISE = 1e-6  # what single precision can do to a correlation
MAX_DENSE = 20_000  # rows of a covariance that is factored as a dense matrix


def read_matrix(given: Any, name: str) -> tuple[sparse.csr_array, list[str]]:
    """A symmetric matrix and its labels, from a DataFrame or a pair (matrix, labels)."""
    if isinstance(given, tuple) and len(given) == 2:
        values, labels = given[0], as_labels(given[1])
        require_unique(labels, name)
    elif isinstance(given, pd.DataFrame):
        values, labels = _from_table(given, name)
    else:
        raise DataError(
            f"{name} is matched to the data by label, and a {type(given).__name__} has none. Give "
            f"`pd.DataFrame({name}, index=labels, columns=labels)` or the pair `({name}, labels)`."
        )
    return symmetric(values, labels, name), labels


def _from_table(table: pd.DataFrame, name: str) -> tuple[Any, list[str]]:
    if table.shape[1] == len(table) + 1:
        column = [*table.select_dtypes(exclude=["number", "bool"]), table.columns[0]][0]
        table = table.set_index(column)
    if table.shape[0] != table.shape[1]:
        raise DataError(f"{name} must be square, but has {table.shape[0]} rows and {table.shape[1]} columns.")
    rows, columns = as_labels(table.index), as_labels(table.columns)
    if set(rows) != set(columns):  # labels on one side serve both
        rows = columns if is_numbered(table.index) else rows
        columns = rows if is_numbered(table.columns) else columns
    require_unique(rows, f"the rows of {name}")
    if strays := sorted(set(rows) - set(columns)):
        raise DataError(
            f"{name} has rows {listing(strays, most=3)} but no such columns; the columns begin "
            f"{listing(columns[:3])}. Give the rows and the columns the same labels."
        )
    if rows != columns:
        table = table.iloc[:, pd.Index(columns).get_indexer(pd.Index(rows))]
    if all(isinstance(dtype, pd.SparseDtype) and not np.nan_to_num(dtype.fill_value) for dtype in table.dtypes):
        # pandas marks the absent entries of a SciPy matrix as NaN, so only the stored ones count.
        stored = [column.array for _, column in table.items()]
        starts = np.cumsum([0, *(column.npoints for column in stored)])
        values, places = zip(*((column.sp_values, column.sp_index.to_int_index().indices) for column in stored))
        return sparse.csc_array((np.concatenate(values), np.concatenate(places), starts), shape=table.shape), rows
    if not all(map(pd.api.types.is_numeric_dtype, set(table.dtypes))):
        table = table.apply(pd.to_numeric, errors="coerce")
    return table.to_numpy(dtype=float, na_value=np.nan), rows


def symmetric(values: Any, labels: Sequence[str], name: str) -> sparse.csr_array:
    """The matrix, checked to be finite and symmetric up to rounding, and then made exactly so."""
    if np.shape(values) != (len(labels), len(labels)):
        raise DataError(f"{name} must be {len(labels)} by {len(labels)}, but has the shape {np.shape(values)}.")
    matrix = sparse.csr_array(values if sparse.issparse(values) else np.asarray(values, dtype=float), dtype=float)

    def entry(i: int, j: int) -> str:
        return f"{name}['{labels[i]}', '{labels[j]}']"

    if not np.isfinite(matrix.data).all():
        entries = matrix.tocoo()
        k = np.argmin(np.isfinite(entries.data))
        raise DataError(f"{entry(entries.row[k], entries.col[k])} is missing or not a finite number. Fill it in.")
    diagonal = matrix.diagonal()
    if diagonal[i := int(diagonal.argmin())] < 0:
        raise DataError(f"{entry(i, i)} is {diagonal[i]:g}, but the diagonal of {name} cannot be negative.")
    gap = (matrix - matrix.T).tocoo()
    scale = np.sqrt(diagonal[gap.row] * diagonal[gap.col])
    if (abs(gap.data) > NOISE * scale).any():
        excess = abs(gap.data) - np.clip(1.5 * last_digit(matrix.data), NOISE * scale, 2e-3 * scale)
        if excess.max() > 0:
            i, j = gap.row[excess.argmax()], gap.col[excess.argmax()]
            raise DataError(
                f"{name} is not symmetric: {entry(i, j)} is {matrix[i, j]:g} but {entry(j, i)} is {matrix[j, i]:g}. "
                "Fill in both triangles, with rows and columns labelled alike."
            )
    return (matrix + matrix.T) / 2


def last_digit(values: Floats) -> float:
    """The step to which the largest value was rounded, if all have six digits at most; otherwise 0."""
    values = abs(values[values != 0])
    magnitude = 10.0 ** np.floor(np.log10(values))
    for step in (1e-2, 1e-3, 1e-4, 1e-5):
        units = values / magnitude / step
        if abs(units - units.round()).max() < 1e-6:
            return step * magnitude.max()
    return 0.0


def check_dense(size: int, what: str, instead: str) -> None:
    if size > MAX_DENSE:
        raise DataError(
            f"The {size:,} {what} would need several dense matrices of {8 * size**2 / 2**30:.0f} GB each, and the "
            f"limit is {MAX_DENSE:,} rows. {instead}"
        )


def blocks(matrix: sparse.csr_array) -> Iterator[Block]:
    """The connected components of two or more rows."""
    _, component = connected_components(matrix, directed=False)
    order, sizes = np.argsort(component, kind="stable"), np.bincount(component)
    instead = "Give a sparse precision, a tree or a pedigree; for sampling errors, a V that falls into blocks."
    check_dense(int(sizes.max(initial=0)), "rows that this covariance connects", instead)
    ends = np.cumsum(sizes)
    entries = matrix[order][:, order]
    row = np.repeat(np.arange(len(order)), np.diff(entries.indptr))
    for start, end in zip((ends - sizes)[sizes > 1], ends[sizes > 1]):
        block, run = np.zeros((end - start, end - start)), slice(entries.indptr[start], entries.indptr[end])
        block[row[run] - start, entries.indices[run] - start] = entries.data[run]
        yield order[start:end], block


def assemble(pieces: Sequence[Piece], diagonal: Floats) -> sparse.csr_array:
    """A sparse matrix from dense pieces and a diagonal."""
    places = np.arange(len(diagonal))
    rows = np.concatenate([places, *(np.repeat(i, len(j)) for i, j, _ in pieces)])
    columns = np.concatenate([places, *(np.tile(j, len(i)) for i, j, _ in pieces)])
    values = np.concatenate([diagonal, *(piece.ravel() for _, _, piece in pieces)])
    matrix = sparse.csr_array((values, (rows, columns)), shape=(len(places), len(places)))
    matrix.eliminate_zeros()
    return matrix


def correlation(block: Floats) -> tuple[Floats, Floats]:
    """The correlations and the SDs. Tolerances apply to correlations, so that the scale of a row does not matter."""
    sd = np.sqrt(block.diagonal())
    return block / np.outer(sd, sd), sd


def semidefinite(matrix: sparse.csr_array, labels: Sequence[str], name: str) -> sparse.csr_array:
    """The matrix without the negative eigenvalues that rounding explains. Any other is an error.

    If errors E turned a semi-definite matrix into this one, each eigenpair has lambda >= v'Ev >= -|v|'|E||v|.
    """
    repairs = []
    for rows, block in blocks(matrix):
        if not block.diagonal().all():
            level = labels[rows[block.diagonal().argmin()]]
            raise DataError(f"{name} is not positive semi-definite: '{level}' has covariances but no variance.")
        if lapack.dpotrf(block)[1] == 0:
            continue
        r, sd = correlation(block)
        values, vectors = np.linalg.eigh(r)
        values, vectors = values[values < 0], vectors[:, values < 0]
        errors = np.clip(last_digit(block) / 2 / np.outer(sd, sd), NOISE, 5e-3)
        beyond = -values > (abs(vectors) * (errors @ abs(vectors))).sum(axis=0)
        if beyond.any():
            weight = abs(vectors[:, beyond.argmax()])
            culprits = [labels[rows[i]] for i in np.argsort(-weight) if weight[i] > weight.max() / 3]
            raise DataError(
                f"{name} is not positive semi-definite: as correlations it has the eigenvalue {values[beyond][0]:.3g}, "
                f"mostly from the rows {listing(culprits)}. Check their entries, or save {name} with more digits."
            )
        root = sd[:, None] * vectors * np.sqrt(-values)
        repairs.append((rows, rows, root @ root.T))
    return matrix + assemble(repairs, np.zeros(len(labels))) if repairs else matrix
