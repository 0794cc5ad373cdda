"""Loops over rows, the same for every model.

Row i has the predictors eta = offset + sum over its entries of z * lambda * (u at the entry's node, or 1), so
eta = fixed + A u. Below, l1 to l4 are the derivatives of its log density in eta, S = H^-1 and C = A S A'.

The rows of a segment share their nodes and multipliers, so these are read, and the sums written, once for all of
them. Eight segments form a bundle, and go through a loop side by side, one in each lane.
"""

from typing import NamedTuple

import numpy as np

from drm.arrays import Floats, Ints
from drm.kernels import inlined, kernel
from drm.lanes import Lanes, add_at, equal, lanes, take, zeros


class Rows(NamedTuple):
    """Rows of one density. A run is all the segments with the same nodes, and a node's place in it is its slot."""

    offset: Floats  # predictors by steps by lanes
    z: Floats  # entries by steps by lanes
    steps: Ints  # the first step of each bundle
    multiplier: Ints  # entries by bundles by lanes
    run: Ints  # bundles by lanes
    nodes: Ints  # runs by slots
    pairs: Ints  # runs by pairs of slots, by rows of the lower triangle: their entries of H
    predictor: Ints  # of each entry
    slot: Ints  # of each entry; -1 for a fixed one
    terms: Ints  # (entry, column of `touched`) for each theta in each entry. The entries that have any come first
    random: Ints  # the predictors that have random effects
    second: Ints  # where derivatives lie in a row of the density's table; the first follow the value
    third: Ints
    fourth: Ints


@inlined
def _read(table: Floats, index: Ints, run: Lanes, found: Lanes) -> None:
    for j in range(len(found)):
        found[j] = take(table, (take(index, (run, j)),))


@inlined
def _multipliers(lam: Floats, multiplier: Lanes, bundle: int, own: Lanes) -> None:
    for e in range(len(own)):
        own[e] = take(lam, (multiplier[e, bundle],))


@inlined
def _loadings(predictor: Ints, slot: Ints, random: Ints, z: Lanes, i: int, own: Lanes, A: Lanes) -> None:
    for a in random:
        for s in range(A.shape[1]):
            A[a, s] = 0.0
    for e in range(len(slot)):
        if slot[e] >= 0:
            A[predictor[e], slot[e]] += z[e, i] * own[e]


@inlined
def _pair(s: int, t: int) -> int:
    return s * (s + 1) // 2 + t if s >= t else t * (t + 1) // 2 + s


@inlined
def _spread(random: Ints, A: Lanes, S: Lanes, AS: Lanes, C: Lanes) -> None:
    for a in random:
        for s in range(A.shape[1]):
            total = A[a, 0] * S[_pair(s, 0)]
            for t in range(1, A.shape[1]):
                total += A[a, t] * S[_pair(s, t)]
            AS[a, s] = total
        for b in random:
            total = AS[a, 0] * A[b, 0]
            for s in range(1, A.shape[1]):
                total += AS[a, s] * A[b, s]
            C[a, b] = total


@inlined
def _add_sandwich(random: Ints, A: Lanes, M: Lanes, packed: Lanes, j: int) -> None:
    """packed[j] += the lower triangle of A' M A."""
    for a in random:
        at = 0
        for s in range(A.shape[1]):
            left = 0.0
            for b in random:
                left += A[b, s] * M[b, a]
            for t in range(s + 1):
                packed[j, at + t] += left * A[a, t]
            at += s + 1


@inlined
def _times_counted(nodes: Ints, run: Lanes, times: Lanes) -> None:
    """Two slots can hold one node. Their pair then lies on the diagonal of H, where it counts twice."""
    for s in range(nodes.shape[1]):
        for t in range(s + 1):
            times[_pair(s, t)] = 1.0 + (s != t) * 1.0 * equal(take(nodes, (run, s)), take(nodes, (run, t)))


@kernel
def predict(rows: Rows, lam: Floats, u: Floats, chunks: Floats) -> None:
    """Write eta into the first columns of the density's chunks."""
    offset, z, eta, runs = lanes(rows.offset), lanes(rows.z), lanes(chunks), lanes(rows.run)
    own, u_at = zeros((len(z),)), zeros((rows.nodes.shape[1],))
    for bundle in range(len(runs)):
        _multipliers(lam, lanes(rows.multiplier), bundle, own)
        _read(u, rows.nodes, runs[bundle], u_at)
        for e in range(len(z)):
            if rows.slot[e] >= 0:
                own[e] *= u_at[rows.slot[e]]
        for i in range(rows.steps[bundle], rows.steps[bundle + 1]):
            for k in range(len(offset)):
                eta[i, k] = offset[k, i]
            for e in range(len(z)):
                eta[i, rows.predictor[e]] += z[e, i] * own[e]


@kernel
def assemble(rows: Rows, lam: Floats, derivatives: Floats, score: Floats, H: Floats) -> None:
    """score += A' l1 and H -= A' l2 A."""
    K, m, pairs, random = len(rows.second), rows.nodes.shape[1], rows.pairs.shape[1], rows.random
    z, table, runs = lanes(rows.z), lanes(derivatives), lanes(rows.run)
    own, A, l2 = zeros((len(z),)), zeros((K, m)), zeros((K, K))
    slope, packed, times = zeros((m,)), zeros((1, pairs)), zeros((pairs,))
    for bundle in range(len(runs) if m else 0):
        run = runs[bundle]
        _multipliers(lam, lanes(rows.multiplier), bundle, own)
        for i in range(rows.steps[bundle], rows.steps[bundle + 1]):
            _loadings(rows.predictor, rows.slot, random, z, i, own, A)
            for a in random:
                for s in range(m):
                    slope[s] += A[a, s] * table[i, 1 + a]
                for b in random:
                    l2[a, b] = table[i, rows.second[a, b]]
            _add_sandwich(random, A, l2, packed, 0)
        _times_counted(rows.nodes, run, times)
        for s in range(m):
            add_at(score, (take(rows.nodes, (run, s)),), slope[s])
            slope[s] = 0.0
        for at in range(pairs):
            add_at(H, (take(rows.pairs, (run, at)),), -1.0 * times[at] * packed[0, at])
            packed[0, at] = 0.0


@kernel
def tilt(rows: Rows, lam: Floats, derivatives: Floats, inverse: Floats, score: Floats) -> None:
    """score += the gradient of -log|H| / 2 in u, which is A' (l3 : C) / 2."""
    K, m, random = len(rows.second), rows.nodes.shape[1], rows.random
    z, table, runs = lanes(rows.z), lanes(derivatives), lanes(rows.run)
    own, A, AS, C = zeros((len(z),)), zeros((K, m)), zeros((K, m)), zeros((K, K))
    S, slope = zeros((rows.pairs.shape[1],)), zeros((m,))
    for bundle in range(len(runs) if m else 0):
        _multipliers(lam, lanes(rows.multiplier), bundle, own)
        _read(inverse, rows.pairs, runs[bundle], S)
        for i in range(rows.steps[bundle], rows.steps[bundle + 1]):
            _loadings(rows.predictor, rows.slot, random, z, i, own, A)
            _spread(random, A, S, AS, C)
            for j in random:
                total = 0.0
                for a in random:
                    for b in random:
                        total += table[i, rows.third[j, a, b]] * C[a, b]
                for s in range(m):
                    slope[s] += total * A[j, s]
        for s in range(m):
            add_at(score, (take(rows.nodes, (runs[bundle], s)),), 0.5 * slope[s])
            slope[s] = 0.0


class Sums(NamedTuple):
    """What `differentiate` adds up. All but the first are left empty when only the gradient is wanted."""

    multipliers: Floats  # d phi / d lambda
    outer: Floats  # half of d2 phi / d theta2, to be added to its transpose
    mixed: Floats  # d2 phi / du d theta
    inner: Floats  # d2 phi / du2, on the pattern of H
    pull: Floats  # d2 l / du d theta, which moves the mode
    change: Floats  # dH / d theta at a fixed u, on the pattern of H

    @classmethod
    def zeros(cls, multipliers: int, thetas: int, nodes: int, entries: int) -> "Sums":
        shapes = (multipliers,), (thetas, thetas), (nodes, thetas), (entries,), (nodes, thetas), (entries, thetas)
        return cls(*map(np.zeros, shapes))


@kernel
def differentiate(
    rows: Rows,
    lam: Floats,
    touched: Ints,
    jacobian: Floats,
    derivatives: Floats,
    u: Floats,
    v: Floats,
    inverse: Floats,
    sums: Sums,
    bend: Floats,
) -> None:
    """Derivatives of each row's share of the Lagrangian, phi = l + l1' A v + tr(l2 A S A') / 2, with v and S fixed.

    `bend`, unless it is empty, gains -dH / du: runs by slots by pairs.
    """
    K, m, pairs, random = len(rows.second), rows.nodes.shape[1], rows.pairs.shape[1], rows.random
    z, table, runs, multiplier = lanes(rows.z), lanes(derivatives), lanes(rows.run), lanes(rows.multiplier)
    predictor, slot, terms, second, third = rows.predictor, rows.slot, rows.terms, rows.second, rows.third
    E = terms[-1, 0] + 1 if len(terms) else 0
    own, u_at, v_at, S, times = zeros((len(z),)), zeros((m,)), zeros((m,)), zeros((pairs,)), zeros((pairs,))
    A, AS, l2A, C, e2, M = zeros((K, m)), zeros((K, m)), zeros((K, m)), zeros((K, K)), zeros((K, K)), zeros((K, K))
    Av, e1, slope, move, reply = zeros((K,)), zeros((K,)), zeros((E,)), zeros((E,)), zeros((K, E))
    # A segment's sums, with lambda in the place of theta.
    wide, bends = E if len(sums.outer) else 0, m if len(bend) else 0
    outer, mixed, pull, change = zeros((wide, wide)), zeros((wide, m)), zeros((wide, m)), zeros((wide, pairs))
    inner, bent, own_bend = zeros((1, pairs)), zeros((K, pairs)), zeros((bends, pairs))

    for bundle in range(len(runs)):
        run = runs[bundle]
        _multipliers(lam, multiplier, bundle, own)
        _read(u, rows.nodes, run, u_at)
        _read(v, rows.nodes, run, v_at)
        _read(inverse, rows.pairs, run, S)
        for i in range(rows.steps[bundle], rows.steps[bundle + 1]):
            _loadings(predictor, slot, random, z, i, own, A)
            _spread(random, A, S, AS, C)
            for a in random:
                Av[a] = 0.0
                for s in range(m):
                    Av[a] += A[a, s] * v_at[s]
            for j in range(K):  # e1 = d phi / d eta
                total = table[i, 1 + j]
                for a in random:
                    total += table[i, second[j, a]] * Av[a]
                    for b in random:
                        total += 0.5 * table[i, third[j, a, b]] * C[a, b]
                e1[j] = total
            for e in range(E):
                k, s = predictor[e], slot[e]
                total = e1[k]
                if s >= 0:
                    total = total * u_at[s] + table[i, 1 + k] * v_at[s]
                    for a in random:
                        total += table[i, second[k, a]] * AS[a, s]
                slope[e] += z[e, i] * total
            if len(sums.outer) == 0:
                continue

            for j in range(K):  # e2 = d2 phi / d eta2, and bent[j] = A' (d l2 / d eta_j) A
                for k in range(j + 1):
                    total = table[i, second[j, k]]
                    for a in random:
                        total += table[i, third[j, k, a]] * Av[a]
                        for b in random:
                            total += 0.5 * table[i, rows.fourth[j, k, a, b]] * C[a, b]
                    e2[j, k] = e2[k, j] = total
                for at in range(pairs):
                    bent[j, at] = 0.0
                for s in range(m):
                    l2A[j, s] = 0.0
                for a in random:
                    for s in range(m):
                        l2A[j, s] += table[i, second[j, a]] * A[a, s]
                    for b in random:
                        M[a, b] = table[i, third[j, a, b]]
                _add_sandwich(random, A, M, bent, j)
            _add_sandwich(random, A, e2, inner, 0)
            for a in random:
                for s in range(bends):
                    for at in range(pairs):
                        own_bend[s, at] += A[a, s] * bent[a, at]

            for e in range(E):  # its lambda changes A[k, s] at the rate c, and eta[k] at the rate `move`
                k, s, c = predictor[e], slot[e], z[e, i]
                rate = move[e] = c * u_at[s] if s >= 0 else c
                for j in range(K):  # the change in e1, with half of the part that acts through eta
                    reply[j, e] = 0.5 * e2[j, k] * rate
                    if s >= 0:
                        total = table[i, second[j, k]] * v_at[s]
                        for a in random:
                            total += table[i, third[j, k, a]] * AS[a, s]
                        reply[j, e] += c * total
                for a in random:
                    total = reply[a, e] + 0.5 * e2[a, k] * rate
                    for t in range(m):
                        mixed[e, t] += A[a, t] * total
                for t in range(m):
                    pull[e, t] += l2A[k, t] * rate
                for at in range(pairs):
                    change[e, at] -= bent[k, at] * rate
                if s >= 0:
                    mixed[e, s] += c * e1[k]
                    pull[e, s] += c * table[i, 1 + k]
                    change[e, _pair(s, s)] -= c * l2A[k, s]
                    for t in range(m):
                        change[e, _pair(s, t)] -= c * l2A[k, t]
                for f in range(e + 1):
                    total = rate * reply[k, f] + move[f] * reply[predictor[f], e]
                    if s >= 0 and slot[f] >= 0:
                        total += c * z[f, i] * table[i, second[k, predictor[f]]] * S[_pair(s, slot[f])]
                    outer[e, f] += total

        for e in range(E):
            add_at(sums.multipliers, (multiplier[e, bundle],), slope[e])
            slope[e] = 0.0
        if len(sums.outer) == 0:
            continue
        _times_counted(rows.nodes, run, times)
        for x in range(len(terms)):
            e, which = terms[x, 0], (multiplier[terms[x, 0], bundle], terms[x, 1])
            theta, rate = take(touched, which), take(jacobian, which)
            for t in range(m):
                node = take(rows.nodes, (run, t))
                add_at(sums.mixed, (node, theta), rate * mixed[e, t])
                add_at(sums.pull, (node, theta), rate * pull[e, t])
            for at in range(pairs):
                add_at(sums.change, (take(rows.pairs, (run, at)), theta), rate * times[at] * change[e, at])
            for y in range(x + 1):
                which = multiplier[terms[y, 0], bundle], terms[y, 1]
                total = (0.5 if x == y else 1.0) * rate * take(jacobian, which) * outer[e, terms[y, 0]]
                add_at(sums.outer, (theta, take(touched, which)), total)
        for at in range(pairs):
            add_at(sums.inner, (take(rows.pairs, (run, at)),), times[at] * inner[0, at])
            inner[0, at] = 0.0
            for s in range(bends):
                add_at(bend, (run, s, at), times[at] * own_bend[s, at])
                own_bend[s, at] = 0.0
        for e in range(E):
            for f in range(e + 1):
                outer[e, f] = 0.0
            for t in range(m):
                mixed[e, t] = pull[e, t] = 0.0
            for at in range(pairs):
                change[e, at] = 0.0


@kernel
def follow_mode(nodes: Ints, pairs: Ints, bend: Floats, shift: Floats, change: Floats) -> None:
    """change += the change in H as the mode moves by each column of `shift`."""
    for run in range(len(bend)):
        for at in range(pairs.shape[1]):
            for s in range(nodes.shape[1]):
                entry, node, weight = pairs[run, at], nodes[run, s], bend[run, s, at]
                for c in range(shift.shape[1]):
                    change[entry, c] -= weight * shift[node, c]
