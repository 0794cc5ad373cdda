"""Loops over rows, the same for every model.

Row i has the predictors eta = offset + sum over its entries of z * lambda * (u at the entry's node, or 1), so
eta = fixed + A u. Below, l1 to l4 are the derivatives of its log density in eta, S = H^-1 and C = A S A'.
"""

from typing import NamedTuple

import numpy as np

from drm.arrays import Floats, Ints
from drm.kernels import inlined, kernel


class Rows(NamedTuple):
    """Rows of one density, sorted into runs that touch the same nodes. A node's place in its run is its slot."""

    offset: Floats  # rows by predictors
    z: Floats  # rows by entries
    multiplier: Ints  # rows by entries; -1 for no entry
    predictor: Ints  # of each entry
    slot: Ints  # runs by entries; -1 for a fixed entry
    bounds: Ints  # where each run starts: in the rows, in `nodes` and in `pairs`
    nodes: Ints
    pairs: Ints  # the entry of H for each pair of slots, by rows of the lower triangle
    widest: int  # the most slots in a run
    random: Ints  # the predictors that have random effects
    second: Ints  # where derivatives lie in a row of the density's table; the first follow the value
    third: Ints
    fourth: Ints


@inlined
def _loadings(rows: Rows, lam: Floats, run: int, i: int, slots: int, A: Floats) -> None:
    for a in rows.random:
        for s in range(slots):
            A[a, s] = 0.0
    for e in range(len(rows.predictor)):
        if rows.slot[run, e] >= 0:
            A[rows.predictor[e], rows.slot[run, e]] += rows.z[i, e] * lam[rows.multiplier[i, e]]


@inlined
def _unpack(rows: Rows, run: int, slots: int, entries: Floats, matrix: Floats) -> None:
    at = rows.bounds[run, 2]
    for s in range(slots):
        for t in range(s + 1):
            matrix[s, t] = matrix[t, s] = entries[rows.pairs[at]]
            at += 1


@inlined
def _spread(random: Ints, slots: int, A: Floats, S: Floats, AS: Floats, C: Floats) -> None:
    for a in random:
        for s in range(slots):
            total = 0.0
            for t in range(slots):
                total += A[a, t] * S[s, t]
            AS[a, s] = total
        for b in random:
            total = 0.0
            for s in range(slots):
                total += AS[a, s] * A[b, s]
            C[a, b] = total


@inlined
def _add_sandwich(random: Ints, slots: int, A: Floats, M: Floats, packed: Floats) -> None:
    """packed += the lower triangle of A' M A."""
    for a in random:
        at = 0
        for s in range(slots):
            left = 0.0
            for b in random:
                left += A[b, s] * M[b, a]
            for t in range(s + 1):
                packed[at + t] += left * A[a, t]
            at += s + 1


@kernel
def predict(rows: Rows, lam: Floats, u: Floats, chunks: Floats) -> None:
    """Write eta into the first columns of the density's chunks."""
    chunk, place = 0, 0
    for run in range(len(rows.slot)):
        first = rows.bounds[run, 1]
        for i in range(rows.bounds[run, 0], rows.bounds[run + 1, 0]):
            for k in range(rows.offset.shape[1]):
                chunks[chunk, k, place] = rows.offset[i, k]
            for e in range(len(rows.predictor)):
                if rows.multiplier[i, e] >= 0:
                    node = u[rows.nodes[first + rows.slot[run, e]]] if rows.slot[run, e] >= 0 else 1.0
                    chunks[chunk, rows.predictor[e], place] += rows.z[i, e] * lam[rows.multiplier[i, e]] * node
            place += 1
            if place == chunks.shape[2]:
                chunk, place = chunk + 1, 0


@kernel
def assemble(rows: Rows, lam: Floats, table: Floats, score: Floats, H: Floats) -> None:
    """score += A' l1 and H -= A' l2 A."""
    K, random = len(rows.second), rows.random
    A, l2, packed = np.empty((K, rows.widest)), np.empty((K, K)), np.zeros(rows.widest**2)
    for run in range(len(rows.slot)):
        first, slots = rows.bounds[run, 1], rows.bounds[run + 1, 1] - rows.bounds[run, 1]
        for i in range(rows.bounds[run, 0], rows.bounds[run + 1, 0]):
            _loadings(rows, lam, run, i, slots, A)
            for a in random:
                for s in range(slots):
                    score[rows.nodes[first + s]] += A[a, s] * table[i, 1 + a]
                for b in random:
                    l2[a, b] = table[i, rows.second[a, b]]
            _add_sandwich(random, slots, A, l2, packed)
        for at in range(slots * (slots + 1) // 2):
            H[rows.pairs[rows.bounds[run, 2] + at]] -= packed[at]
            packed[at] = 0.0


@kernel
def tilt(rows: Rows, lam: Floats, table: Floats, inverse: Floats, score: Floats) -> None:
    """score += the gradient of -log|H| / 2 in u, which is A' (l3 : C) / 2."""
    K, m, random = len(rows.second), rows.widest, rows.random
    A, AS, C, S = np.empty((K, m)), np.empty((K, m)), np.empty((K, K)), np.empty((m, m))
    for run in range(len(rows.slot)):
        first, slots = rows.bounds[run, 1], rows.bounds[run + 1, 1] - rows.bounds[run, 1]
        _unpack(rows, run, slots, inverse, S)
        for i in range(rows.bounds[run, 0], rows.bounds[run + 1, 0]):
            _loadings(rows, lam, run, i, slots, A)
            _spread(random, slots, A, S, AS, C)
            for j in random:
                total = 0.0
                for a in random:
                    for b in random:
                        total += table[i, rows.third[j, a, b]] * C[a, b]
                for s in range(slots):
                    score[rows.nodes[first + s]] += 0.5 * total * A[j, s]


class Sums(NamedTuple):
    """What `differentiate` adds up. All but the first are left empty when only the gradient is wanted."""

    multipliers: Floats  # d phi / d lambda
    outer: Floats  # half of d2 phi / d theta2, to be added to its transpose
    mixed: Floats  # d2 phi / du d theta
    inner: Floats  # d2 phi / du2, on the pattern of H
    pull: Floats  # d2 l / du d theta, which moves the mode
    change: Floats  # dH / d theta at a fixed u, on the pattern of H


@kernel
def differentiate(
    rows: Rows,
    lam: Floats,
    touched: Ints,
    jacobian: Floats,
    table: Floats,
    u: Floats,
    v: Floats,
    inverse: Floats,
    sums: Sums,
) -> None:
    """Derivatives of each row's share of the Lagrangian, phi = l + l1' A v + tr(l2 A S A') / 2, with v and S fixed."""
    K, m, random, entries = len(rows.second), rows.widest, rows.random, len(rows.predictor)
    A, AS, l2A, S = np.empty((K, m)), np.empty((K, m)), np.empty((K, m)), np.empty((m, m))
    C, l2, e2, M = np.empty((K, K)), np.empty((K, K)), np.empty((K, K)), np.empty((K, K))
    Av, e1, packed, bent = np.empty(K), np.empty(K), np.zeros(m * m), np.empty((K, m * m))
    # One term for each theta in each entry: it changes A[k, slot] at the rate `rate`, and eta[k] at `moves`.
    most = entries * touched.shape[1]
    theta, k_of, slot_of = np.empty(most, np.int64), np.empty(most, np.int64), np.empty(most, np.int64)
    rate, moves, reply = np.empty(most), np.empty(most), np.empty((K, most))

    for run in range(len(rows.slot)):
        first, slots = rows.bounds[run, 1], rows.bounds[run + 1, 1] - rows.bounds[run, 1]
        pair, pairs = rows.bounds[run, 2], slots * (slots + 1) // 2
        _unpack(rows, run, slots, inverse, S)
        for i in range(rows.bounds[run, 0], rows.bounds[run + 1, 0]):
            _loadings(rows, lam, run, i, slots, A)
            _spread(random, slots, A, S, AS, C)
            for a in random:
                Av[a] = 0.0
                for s in range(slots):
                    Av[a] += A[a, s] * v[rows.nodes[first + s]]
            for j in range(K):  # e1 = d phi / d eta
                for k in range(K):
                    l2[j, k] = table[i, rows.second[j, k]]
                total = table[i, 1 + j]
                for a in random:
                    total += l2[j, a] * Av[a]
                    for b in random:
                        total += 0.5 * table[i, rows.third[j, a, b]] * C[a, b]
                e1[j] = total
            for e in range(entries):
                k, s = rows.predictor[e], rows.slot[run, e]
                if rows.multiplier[i, e] >= 0:
                    total = e1[k]
                    if s >= 0:
                        total = total * u[rows.nodes[first + s]] + table[i, 1 + k] * v[rows.nodes[first + s]]
                        for a in random:
                            total += l2[k, a] * AS[a, s]
                    sums.multipliers[rows.multiplier[i, e]] += rows.z[i, e] * total
            if len(sums.outer) == 0:
                continue

            for j in range(K):  # e2 = d2 phi / d eta2, and bent[j] = A' (d l2 / d eta_j) A
                for k in range(j + 1):
                    total = l2[j, k]
                    for a in random:
                        total += table[i, rows.third[j, k, a]] * Av[a]
                        for b in random:
                            total += 0.5 * table[i, rows.fourth[j, k, a, b]] * C[a, b]
                    e2[j, k] = e2[k, j] = total
                for at in range(pairs):
                    bent[j, at] = 0.0
                for s in range(slots):
                    total = 0.0
                    for a in random:
                        total += l2[j, a] * A[a, s]
                    l2A[j, s] = total
                for a in random:
                    for b in random:
                        M[a, b] = table[i, rows.third[j, a, b]]
                _add_sandwich(random, slots, A, M, bent[j])
            _add_sandwich(random, slots, A, e2, packed)

            terms = 0
            for e in range(entries):
                which = rows.multiplier[i, e]
                for at in range(touched.shape[1] if which >= 0 else 0):
                    if touched[which, at] >= 0:
                        theta[terms], k_of[terms], slot_of[terms] = (
                            touched[which, at],
                            rows.predictor[e],
                            rows.slot[run, e],
                        )
                        rate[terms] = rows.z[i, e] * jacobian[which, at]
                        terms += 1
            for x in range(terms):
                k, s, c, column = k_of[x], slot_of[x], rate[x], theta[x]
                move = moves[x] = c * u[rows.nodes[first + s]] if s >= 0 else c
                for j in range(K):  # the change in e1, with half of the part that acts through eta
                    total = 0.0
                    if s >= 0:
                        total = l2[j, k] * v[rows.nodes[first + s]]
                        for a in random:
                            total += table[i, rows.third[j, k, a]] * AS[a, s]
                    reply[j, x] = c * total + 0.5 * e2[j, k] * move
                for t in range(slots):
                    total = 0.0
                    for a in random:
                        total += A[a, t] * (reply[a, x] + 0.5 * e2[a, k] * move)
                    sums.mixed[rows.nodes[first + t], column] += total
                    sums.pull[rows.nodes[first + t], column] += l2A[k, t] * move
                for at in range(pairs):
                    sums.change[rows.pairs[pair + at], column] -= bent[k, at] * move
                if s >= 0:
                    sums.mixed[rows.nodes[first + s], column] += c * e1[k]
                    sums.pull[rows.nodes[first + s], column] += c * table[i, 1 + k]
                    for t in range(slots):
                        at = max(s, t) * (max(s, t) + 1) // 2 + min(s, t)
                        sums.change[rows.pairs[pair + at], column] -= (2 * c if s == t else c) * l2A[k, t]
            for x in range(terms):
                k, s = k_of[x], slot_of[x]
                for y in range(terms):
                    total = moves[x] * reply[k, y]
                    if s >= 0 and slot_of[y] >= 0:
                        total += 0.5 * rate[x] * rate[y] * l2[k, k_of[y]] * S[s, slot_of[y]]
                    sums.outer[theta[x], theta[y]] += total
        for at in range(pairs if len(sums.outer) else 0):
            sums.inner[rows.pairs[pair + at]] += packed[at]
            packed[at] = 0.0


@kernel
def follow_mode(rows: Rows, lam: Floats, table: Floats, shift: Floats, change: Floats) -> None:
    """change += the change in H as the mode moves by each column of `shift`."""
    K, m, random, columns = len(rows.second), rows.widest, rows.random, shift.shape[1]
    A, M, bent, moved = np.empty((K, m)), np.empty((K, K)), np.zeros(m * m), np.empty(columns)
    for run in range(len(rows.slot) if columns else 0):
        first, slots = rows.bounds[run, 1], rows.bounds[run + 1, 1] - rows.bounds[run, 1]
        for i in range(rows.bounds[run, 0], rows.bounds[run + 1, 0]):
            _loadings(rows, lam, run, i, slots, A)
            for j in random:
                for a in random:
                    for b in random:
                        M[a, b] = table[i, rows.third[j, a, b]]
                _add_sandwich(random, slots, A, M, bent)
                for c in range(columns):
                    moved[c] = 0.0
                for s in range(slots):
                    node, weight = rows.nodes[first + s], A[j, s]
                    for c in range(columns):
                        moved[c] += weight * shift[node, c]
                for at in range(slots * (slots + 1) // 2):
                    entry, weight = rows.pairs[rows.bounds[run, 2] + at], bent[at]
                    for c in range(columns):
                        change[entry, c] -= weight * moved[c]
                    bent[at] = 0.0
