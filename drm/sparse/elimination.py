"""Column-by-column kernels of H = L D L'.

One flat array holds a factor. Column j starts at `start[j]` with D_j, and the entries of L below it follow, with
their row numbers in `row`. Columns from `split` on form a dense square, which the caller hands to LAPACK.
"""

import numpy as np

from drm.arrays import Floats, Ints
from drm.kernels import inlined, kernel


@inlined
def _find(start: Ints, row: Ints, split: int, column: int, wanted: int, after: int) -> int:
    """The place of entry (wanted, column), which lies at or beyond the place `after` in that column."""
    if column >= split:
        return start[column] + wanted - column
    while row[after] != wanted:
        after += 1
    return after


@kernel
def walk_fill(pointer: Ints, neighbour: Ints, parent: Ints, seen: Ints, end: Ints, row: Ints, split: int) -> None:
    """Row i of L is the union of the elimination tree's paths from its entries in H up to i.

    Advances `end[j]` once for each entry of column j, and writes the row numbers of the columns before `split`.
    """
    for i in range(len(parent)):
        parent[i] = -1
        seen[i] = i
        if i < split:
            row[end[i]] = i
        end[i] += 1
        for at in range(pointer[i], pointer[i + 1]):
            j = neighbour[at]
            while seen[j] != i:
                seen[j] = i
                if j < split:
                    row[end[j]] = i
                end[j] += 1
                if parent[j] < 0:
                    parent[j] = i
                j = parent[j]


def raise_to_ancestors(parent: Ints, values: Ints) -> None:
    """Give each column the greatest value in its subtree. It runs once, for large matrices, so it is not compiled."""
    found = values.tolist()
    for child, above in enumerate(parent.tolist()):
        if above >= 0 and found[above] < found[child]:
            found[above] = found[child]
    values[:] = found


@kernel
def locate(start: Ints, row: Ints, split: int, rows: Ints, columns: Ints, place: Ints) -> None:
    """The places of entries given in order of row, so that each column is walked once."""
    last = start.copy()
    for e in range(len(rows)):
        place[e] = last[columns[e]] = _find(start, row, split, columns[e], rows[e], last[columns[e]])


@kernel
def eliminate(start: Ints, row: Ints, split: int, x: Floats) -> float:
    """Factor the sparse columns in place, leaving the dense Schur complement. Returns their log determinant."""
    logdet = 0.0
    for j in range(split):
        pivot, stop = x[start[j]], start[j + 1]
        if not 0 < pivot < np.inf:
            return np.nan
        logdet += np.log(pivot)
        for a in range(start[j] + 1, stop):
            multiplier, at = x[a] / pivot, start[row[a]]
            for b in range(a, stop):
                at = _find(start, row, split, row[a], row[b], at)
                x[at] -= multiplier * x[b]
            x[a] = multiplier
    return logdet


@kernel
def forward(start: Ints, row: Ints, split: int, x: Floats, b: Floats) -> None:
    """b <- D^-1 L^-1 b over the sparse columns."""
    for j in range(split):
        for a in range(start[j] + 1, start[j + 1]):
            i, entry = row[a], x[a]
            for c in range(b.shape[1]):
                b[i, c] -= entry * b[j, c]
        reciprocal = 1 / x[start[j]]
        for c in range(b.shape[1]):
            b[j, c] *= reciprocal


@kernel
def backward(start: Ints, row: Ints, split: int, x: Floats, b: Floats) -> None:
    """b <- L'^-1 b over the sparse columns."""
    for j in range(split - 1, -1, -1):
        for a in range(start[j] + 1, start[j + 1]):
            i, entry = row[a], x[a]
            for c in range(b.shape[1]):
                b[j, c] -= entry * b[i, c]


@kernel
def invert(start: Ints, row: Ints, split: int, x: Floats, s: Floats) -> None:
    """Takahashi's recurrence for S = H^-1 on the pattern of L.

    With l the entries of column j, in the rows I: S_Ij = -S_II l, and S_jj = 1 / D_j - l' S_Ij.
    """
    for j in range(split - 1, -1, -1):
        diagonal, stop = 1 / x[start[j]], start[j + 1]
        for a in range(start[j] + 1, stop):
            at = start[row[a]]
            total = s[at] * x[a]
            for b in range(a + 1, stop):
                at = _find(start, row, split, row[a], row[b], at)
                total += s[at] * x[b]
                s[b] -= s[at] * x[a]
            s[a] -= total
            diagonal -= x[a] * s[a]
        s[start[j]] = diagonal


@kernel
def differentiate(start: Ints, row: Ints, split: int, x: Floats, s: Floats, dx: Floats, dual: Floats) -> None:
    """Carry changes dH, one in each column of `dx`, through the elimination.

    With w = D_j dl, tr(S dH_a S dH_b) = sum over j of dD_a dD_b / D_j^2 + 2 w_a' S_II w_b / D_j. This leaves (dD, w)
    in `dx` and (dD / D_j^2, 2 S_II w / D_j) in `dual`, so that one matrix product gives every pair (a, b).
    """
    changes = dx.shape[1]
    for j in range(split):
        top, stop = start[j], start[j + 1]
        for c in range(changes):
            dual[top, c] = dx[top, c] / (x[top] * x[top])
        for a in range(top + 1, stop):
            for c in range(changes):
                dx[a, c] -= x[a] * dx[top, c]
        for a in range(top + 1, stop):
            at = start[row[a]]
            for b in range(a, stop):
                at = _find(start, row, split, row[a], row[b], at)
                la, lb, weight = x[a], x[b], (1.0 if a == b else 2.0) * s[at] / x[top]
                for c in range(changes):
                    dx[at, c] -= la * dx[b, c] + lb * dx[a, c] + la * lb * dx[top, c]
                for c in range(changes):
                    dual[a, c] += weight * dx[b, c]
                for c in range(changes):
                    dual[b, c] += weight * dx[a, c]


@kernel
def multiply(rows: Ints, columns: Ints, values: Floats, b: Floats, product: Floats) -> None:
    """product += H b, for H given by its lower triangle."""
    for e in range(len(values)):
        i, j, entry = rows[e], columns[e], values[e]
        for c in range(b.shape[1]):
            product[i, c] += entry * b[j, c]
        if i != j:
            for c in range(b.shape[1]):
                product[j, c] += entry * b[i, c]
