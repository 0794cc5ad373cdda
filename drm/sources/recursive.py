"""Fields in which a node is a weighted sum of its parents plus noise: trees, pedigrees and series.

    u = W u + D^(1/2) z,    so    Q = (I - W)' D^-1 (I - W)    and    log|Q| = -sum log d

Derivatives in the shape travel as jets: arrays whose first axis holds a value and its first two derivatives.
"""

from abc import abstractmethod
from math import comb
from types import ModuleType

import numpy as np
import pandas as pd

from drm.arrays import Array, Floats, Ints
from drm.lazy import jnp
from drm.sources.base import Precision, Source, selection
from drm.sources.graph import Graph


def product(f: Floats, g: Floats) -> Floats:
    """Leibniz's rule, to the order that the jets hold."""
    return np.array([sum(comb(n, k) * f[k] * g[n - k] for k in range(n + 1)) for n in range(len(f))])


def reciprocal(f: Floats) -> Floats:
    first, second = f[1:] / f[0]
    return np.array([np.ones_like(first), -first, 2 * first**2 - second]) / f[0]


class Recursive(Source):
    """Label i is read at `node[i]` (-1 for a level fixed at zero), and a node has two parents at most."""

    def __init__(self, labels: pd.Index, node: Ints, parents: Ints) -> None:
        n = len(parents)
        self.labels, self.projection, self.graph = labels, selection(node, n), Graph.of(parents)
        child, parent = self.graph

        # Two edges into one child join their parents in Q. Under selfing both orders fall on the diagonal.
        edge, mate = np.arange(len(child)), np.flatnonzero(child[1:] == child[:-1])
        e, f = np.concatenate([edge, mate, mate + 1]), np.concatenate([edge, mate + 1, mate])
        lower = parent[e] >= parent[f]
        self._pairs = e, f = e[lower], f[lower]

        keys = np.concatenate([np.arange(n) * (n + 1), child * n + parent, parent[e] * n + parent[f]])
        entries, self._slots = np.unique(keys, return_inverse=True)
        self.pattern = np.divmod(entries, n)

    @abstractmethod
    def steps(self, a: Array, xp: ModuleType = np) -> tuple[Array, Array]:
        """The weight w of each edge and the noise variance d of each node, in NumPy or `jax.numpy`."""

    def jets(self, a: float) -> tuple[Floats, Floats]:
        """The jets of `steps`, for a source with a shape."""
        raise NotImplementedError

    def precision(self, a: float) -> Precision:
        w, d = self.steps(a)
        return Precision(self._entries(w[None], 1 / d[None])[0], -np.log(d).sum())

    def slopes(self, a: float) -> tuple[Precision, Precision]:
        w, d = self.jets(a)
        _, first, second = self._entries(w, reciprocal(d))
        slope, bend = d[1:] / d[0]
        return Precision(first, -slope.sum()), Precision(second, (slope**2 - bend).sum())

    def _entries(self, w: Floats, inverse: Floats) -> list[Floats]:
        e, f = self._pairs
        scaled = product(w, inverse[:, self.graph.child])
        terms = np.concatenate([inverse, -scaled, product(scaled[:, e], w[:, f])], axis=1)
        return [np.bincount(self._slots, order).astype(float, copy=False) for order in terms]

    def correlate(self, z: Array, a: Array) -> Array:
        w, d = self.steps(a, jnp)
        return self.graph.descend_in_jax(jnp.sqrt(d)[:, None] * z, w)

    def draw(self, rng: np.random.Generator, a: float, r: int) -> Floats:
        w, d = self.steps(a)
        return self.graph.descend(np.sqrt(d)[:, None] * rng.standard_normal((self.nodes, r)), w)

    def variance(self, a: float) -> Floats:
        """var u = w^2 var parent + d, which holds where nodes have one parent."""
        w, d = self.steps(a)
        return self.projection @ self.graph.descend(d, w**2)

    def covariance_times(self, x: Floats, a: float) -> Floats:
        """Q^-1 x, for a matrix x."""
        w, d = self.steps(a)
        return self.graph.descend(d[:, None] * self.graph.ascend(x, w), w)
