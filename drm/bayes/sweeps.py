"""The loops of `drm.bayes.centring`: from standard normals to linear predictors, and the gradient back again."""

from typing import NamedTuple

import numpy as np

from drm.arrays import Floats, Ints
from drm.kernels import inlined, kernel


class Tables(NamedTuple):
    """Nodes are numbered in order of elimination, and the number after the last stands for u = 1."""

    constant: Floats  # lambda_j = constant[j] * prod(atoms[product[j]])
    product: Ints
    multiplier: Ints  # of each feature
    node: Ints
    z_start: Ints  # Z, by rows
    z_feature: Ints
    z_value: Floats
    offset: Floats
    places: Ints  # of each row of Z: where its predictor lies in the chunks, and its derivative in the tables
    linear: Floats  # the quadratic stand-in for the likelihood is linear'c - c'Gc / 2
    pairs: Ints  # entries of G: the two multipliers, and a place in H or, beyond H's end, in the score s
    curvature: Floats
    prior: Ints  # entries of Q: the two nodes, and a place in H
    start: Ints  # the Cholesky factor of H by columns, each beginning on the diagonal
    row: Ints


class Work(NamedTuple):
    """What the way back needs from the way forward."""

    lam: Floats
    x: Floats  # H, then its factor L; after it s, then w = L^-1 s
    u: Floats


@inlined
def _solve_lower(start: Ints, row: Ints, x: Floats, b: Floats) -> None:
    for j in range(len(start) - 1):
        b[j] = value = b[j] / x[start[j]]
        for a in range(start[j] + 1, start[j + 1]):
            b[row[a]] -= x[a] * value


@inlined
def _solve_upper(start: Ints, row: Ints, x: Floats, b: Floats) -> None:
    for j in range(len(start) - 2, -1, -1):
        total = b[j]
        for a in range(start[j] + 1, start[j + 1]):
            total -= x[a] * b[row[a]]
        b[j] = total / x[start[j]]


@inlined
def _factor(start: Ints, row: Ints, x: Floats) -> float:
    """H = L L' in place. Returns log|L|. Where two columns have the same rows, the inner loop needs no search."""
    logdet = 0.0
    for j in range(len(start) - 1):
        top, stop = start[j], start[j + 1]
        x[top] = root = np.sqrt(x[top])
        logdet += np.log(root)
        for a in range(top + 1, stop):
            x[a] /= root
        for a in range(top + 1, stop):
            at, entry = start[row[a]], x[a]
            if stop - a > 8 and start[row[a] + 1] - at == stop - a:
                target, source = x[at : at + stop - a], x[a:stop]
                for b in range(len(source)):
                    target[b] -= entry * source[b]
                continue
            for b in range(a, stop):
                while row[at] != row[b]:
                    at += 1
                x[at] -= entry * x[b]
    return logdet


@inlined
def _factor_back(start: Ints, row: Ints, x: Floats, bar: Floats) -> None:
    """`_factor` in reverse: from derivatives in the entries of L to those in the entries of H."""
    for j in range(len(start) - 2, -1, -1):
        top, stop = start[j], start[j + 1]
        for a in range(top + 1, stop):
            at, entry, total = start[row[a]], x[a], 0.0
            if stop - a > 8 and start[row[a] + 1] - at == stop - a:
                later, source, own = bar[at : at + stop - a], x[a:stop], bar[a:stop]
                for b in range(len(source)):
                    total += later[b] * source[b]
                    own[b] -= later[b] * entry
            else:
                for b in range(a, stop):
                    while row[at] != row[b]:
                        at += 1
                    total += bar[at] * x[b]
                    bar[b] -= bar[at] * entry
            bar[a] -= total
        for a in range(top + 1, stop):
            bar[a] /= x[top]
            bar[top] -= bar[a] * x[a]
        bar[top] /= 2 * x[top]


@kernel
def forward(t: Tables, work: Work, inputs: Floats, q: Floats, chunks: Floats) -> float:
    """From inputs = (atoms, z), find u = L'^-1 (L^-1 s + z) and write eta. Returns -u'Qu / 2 - log|L|."""
    lam, x, u, size = work.lam, work.x, work.u, len(t.start) - 1
    for j in range(len(lam)):
        lam[j] = t.constant[j]
        for at in range(t.product.shape[1]):
            lam[j] *= inputs[t.product[j, at]]
    x[:] = 0
    s = x[len(t.row) :]
    for e in range(len(q)):
        x[t.prior[e, 2]] += q[e]
    for k in range(len(t.node)):
        s[t.node[k]] += lam[t.multiplier[k]] * t.linear[k]
    for e in range(len(t.curvature)):
        x[t.pairs[e, 2]] += t.curvature[e] * lam[t.pairs[e, 0]] * lam[t.pairs[e, 1]]
    value = -_factor(t.start, t.row, x)
    _solve_lower(t.start, t.row, x, s)
    for j in range(size):
        u[j] = s[j] + inputs[len(inputs) - size + j]
    _solve_upper(t.start, t.row, x, u)
    for e in range(len(q)):
        i, j = t.prior[e, 0], t.prior[e, 1]
        value -= q[e] * u[i] * u[j] * (0.5 if i == j else 1.0)
    c = np.empty(len(t.node))
    for k in range(len(c)):
        c[k] = lam[t.multiplier[k]] * u[t.node[k]]
    for i in range(len(t.offset)):
        eta = t.offset[i]
        for a in range(t.z_start[i], t.z_start[i + 1]):
            eta += t.z_value[a] * c[t.z_feature[a]]
        chunks[t.places[i, 0]] = eta
    return value


@kernel
def backward(t: Tables, work: Work, inputs: Floats, q: Floats, table: Floats, slope: Floats, q_bar: Floats) -> None:
    """The derivatives of `forward`'s value plus the log densities, in `inputs` and in `q`."""
    lam, x, u, size, entries = work.lam, work.x, work.u, len(t.start) - 1, len(t.row)
    c_bar, lam_bar, bar = np.zeros(len(t.node)), np.zeros(len(lam)), np.zeros(len(x))
    for i in range(len(t.offset)):
        first = table[t.places[i, 1]]
        for a in range(t.z_start[i], t.z_start[i + 1]):
            c_bar[t.z_feature[a]] += t.z_value[a] * first
    v, w = bar[entries:], x[entries:]
    for k in range(len(c_bar)):
        lam_bar[t.multiplier[k]] += c_bar[k] * u[t.node[k]]
        v[t.node[k]] += c_bar[k] * lam[t.multiplier[k]]
    v[size] = 0
    for e in range(len(q)):
        i, j = t.prior[e, 0], t.prior[e, 1]
        v[i] -= q[e] * u[j]
        if i != j:
            v[j] -= q[e] * u[i]
    _solve_lower(t.start, t.row, x, v)
    slope[:] = 0
    z_bar = slope[len(slope) - size :]
    for j in range(size):
        z_bar[j] = v[j]
    _solve_upper(t.start, t.row, x, v)  # now the derivative in s
    for j in range(size):
        for a in range(t.start[j], t.start[j + 1]):
            bar[a] = -u[t.row[a]] * z_bar[j] - v[t.row[a]] * w[j]
        bar[t.start[j]] -= 1 / x[t.start[j]]
    _factor_back(t.start, t.row, x, bar)
    for e in range(len(q_bar)):
        i, j = t.prior[e, 0], t.prior[e, 1]
        q_bar[e] = bar[t.prior[e, 2]] - u[i] * u[j] * (0.5 if i == j else 1.0)
    for k in range(len(c_bar)):
        lam_bar[t.multiplier[k]] += v[t.node[k]] * t.linear[k]
    for e in range(len(t.curvature)):
        i, j, each = t.pairs[e, 0], t.pairs[e, 1], t.curvature[e] * bar[t.pairs[e, 2]]
        lam_bar[i] += each * lam[j]
        lam_bar[j] += each * lam[i]
    for j in range(len(lam)):
        for at in range(t.product.shape[1]):
            each = lam_bar[j] * t.constant[j]
            for other in range(t.product.shape[1]):
                each *= inputs[t.product[j, other]] if other != at else 1.0
            slope[t.product[j, at]] += each
