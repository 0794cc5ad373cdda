"""Orientations of loadings. Each function gives the M for which Lambda M has that form, over any leading axes."""

from itertools import combinations

import numpy as np

from drm.arrays import Floats

PROMAX_POWER = 4
SWEEPS = 500


def triangular(loadings: Floats) -> Floats:
    """Zeros above a positive diagonal, as gllvmTMB and gllvm constrain them."""
    q, r = np.linalg.qr(loadings.mT, mode="complete")
    return q * np.where(np.diagonal(r, axis1=-2, axis2=-1) < 0, -1, 1)[..., None, :]


def principal(loadings: Floats) -> Floats:
    """Orthogonal columns, the longest first."""
    return np.linalg.eigh(loadings.mT @ loadings)[1][..., ::-1]


def procrustes(loadings: Floats, target: Floats) -> Floats:
    """The rotation or reflection that comes nearest to `target`."""
    u, _, vt = np.linalg.svd(loadings.mT @ target)
    return u @ vt


def varimax(loadings: Floats) -> Floats:
    """The nearest maximum of the variance of squared loadings, with each trait's row scaled to length 1.

    Kaiser (1958): with a pair of columns as z = x + i y, the best turn is a quarter of arg(sum z^4 - (sum z^2)^2 / T).
    """
    size, rank = loadings.shape[-2:]
    length = np.linalg.norm(loadings, axis=-1, keepdims=True)
    identity = np.broadcast_to(np.eye(rank), (*loadings.shape[:-2], rank, rank))
    both = np.concatenate([loadings / np.where(length > 0, length, 1), identity], axis=-2)
    for _ in range(SWEEPS):
        largest = 0.0
        for a, b in combinations(range(rank), 2):
            z = both[..., a] + 1j * both[..., b]
            squares = z[..., :size] ** 2
            angle = np.angle((squares**2).sum(-1) - squares.sum(-1) ** 2 / size) / 4
            z = z * np.exp(-1j * angle)[..., None]
            both[..., a], both[..., b], largest = z.real, z.imag, max(largest, np.abs(angle).max())
        if largest < 1e-12:
            break
    return both[..., size:, :]


def promax(loadings: Floats) -> Floats:
    """Varimax, then the oblique fit to its fourth powers (Hendrickson and White 1964), as R's `promax`."""
    first = varimax(loadings)
    simple = loadings @ first
    oblique = np.linalg.pinv(simple) @ (simple * np.abs(simple) ** (PROMAX_POWER - 1))
    return first @ oblique * np.linalg.norm(np.linalg.pinv(oblique), axis=-1)[..., None, :]


ROTATIONS = {"none": triangular, "principal": principal, "varimax": varimax, "promax": promax}


def orient(loadings: Floats, rotation: str) -> Floats:
    """M for one estimate, whatever orientation it came in. Rotated columns go by length, and sum to more than 0."""
    if rotation == "none":
        return triangular(loadings)
    start = principal(loadings)
    turn = start @ ROTATIONS[rotation](loadings @ start)
    turned = loadings @ turn
    return (turn * np.where(turned.sum(axis=0) < 0, -1, 1))[:, np.argsort(-(turned**2).sum(axis=0), kind="stable")]


def follow(loadings: Floats, estimate: Floats, rotation: str) -> Floats:
    """M for draws about an oriented `estimate`: each is rotated in the same way, keeping the order and signs."""
    start = procrustes(loadings, estimate)
    turn = start @ ROTATIONS[rotation](loadings @ start)
    return turn * np.where(((loadings @ turn) * estimate).sum(-2, keepdims=True) < 0, -1, 1)
