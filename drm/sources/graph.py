"""Sums along the edges of a directed acyclic graph: solving (I - W) u = x in time linear in the edges."""

from typing import NamedTuple, Self

import numpy as np

from drm.arrays import Array, Floats, Ints
from drm.lazy import jax, jnp


class Graph(NamedTuple):
    """Edges from parents to children, sorted by child. Every parent is numbered before its children."""

    child: Ints
    parent: Ints

    @classmethod
    def of(cls, parents: Ints) -> Self:
        """From each node's parent, or row of parents; -1 is none."""
        known = np.nonzero(parents >= 0)
        return cls(known[0], parents[known])

    def descend(self, x: Array, weights: Array = 1.0) -> Floats:
        """(I - W)^-1 x: each node adds the weighted totals of its parents to its own x."""
        return _accumulate(self.child, self.parent, weights, x, step=1)

    def ascend(self, x: Array, weights: Array = 1.0) -> Floats:
        """(I - W')^-1 x: each node adds the weighted totals of its children to its own x."""
        return _accumulate(self.parent, self.child, weights, x, step=-1)

    def descend_in_jax(self, x: Array, weights: Array) -> Array:
        """`descend` for a matrix x, declared as a linear solve so that its gradient is one more sweep."""
        child, parent, weights = jnp.asarray(self.child), jnp.asarray(self.parent), jnp.asarray(weights, x.dtype)

        def sweep(target: Array, source: Array, x: Array, reverse: bool) -> Array:
            def add(x: Array, edge: Array) -> tuple[Array, None]:
                i, j, weight = edge
                return x.at[i].set(x[i] + weight * x[j]), None

            return jax.lax.scan(add, x, (target, source, weights), reverse=reverse)[0]

        return jax.lax.custom_linear_solve(
            lambda u: u.at[child].add(-weights[:, None] * u[parent]),
            x,
            solve=lambda _, x: sweep(child, parent, x, reverse=False),
            transpose_solve=lambda _, x: sweep(parent, child, x, reverse=True),
        )


def _accumulate(target: Ints, source: Ints, weights: Array, x: Array, step: int) -> Floats:
    from drm.sources.kernels import accumulate

    # Fresh contiguous arrays of fixed types, so that the kernel is compiled once.
    total = np.array(x, dtype=float, order="C")
    target, source = (np.array(nodes[::step], dtype=np.intp) for nodes in (target, source))
    weights = np.full(len(target), weights, dtype=float)[::step].copy()
    accumulate(target, source, weights, total if total.ndim == 2 else total[:, None])
    return total
