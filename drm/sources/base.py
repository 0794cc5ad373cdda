"""What every source offers: how the levels of a grouping are related."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from drm.arrays import Array, Floats, Ints
from drm.sources.matching import locate


@dataclass(frozen=True)
class Shape:
    """A source's one parameter, such as a range, as the unconstrained number `a`.

    `a` is free of the data's units: 0 is a sensible start, and Normal(0, `spread`) a weakly informative prior.
    The user reads `value(a)`, which is `unit * link(centre + a) ** power`, where the link is `exp`, `tanh` or
    `expit` as `support` says.
    """

    name: str
    support: str  # "positive", "correlation" or "proportion"
    unit: float = 1.0
    spread: float = 1.5
    centre: float = 0.0
    power: float = 1.0

    def value(self, a: Array, xp: ModuleType = np) -> Array:
        """The parameter in the user's units, increasing in `a`. Pass `jax.numpy` as `xp` to trace it."""
        x = self.centre + a
        if self.support == "correlation":
            return self.unit * xp.tanh(x)
        return self.unit * xp.exp(self.power * (x if self.support == "positive" else -xp.logaddexp(0, -x)))


class Precision(NamedTuple):
    """The entries of Q on a source's pattern and log|Q|, or a derivative of both in `a`."""

    values: Floats
    logdet: float


class Extension(NamedTuple):
    """The unit field at new levels, given the nodes u, is N(weights @ u, covariance)."""

    weights: sparse.csr_array
    covariance: sparse.csr_array | Floats


class Source(ABC):
    """A unit field over levels: `projection @ u`, where the nodes are u ~ N(0, Q^-1), so that K = P Q^-1 P'.

    `labels` begins with the levels found in the data, in their order. Levels without data follow: other tips,
    ancestors, relatives.
    """

    labels: pd.Index
    projection: sparse.csr_array  # labels by nodes
    pattern: tuple[Ints, Ints]  # rows and columns of the lower triangle of Q, each once, with the whole diagonal
    shape: Shape | None = None
    origin: str = "the source"  # what messages call the object that the labels came from
    keyed_by = "label"  # what `extend` takes for a new level: its "label", a "pair", an id and a "time", or a "place"

    @property
    def nodes(self) -> int:
        return self.projection.shape[1]

    @abstractmethod
    def precision(self, a: float) -> Precision:
        """Q at `a`, which a source without a shape ignores."""

    def slopes(self, a: float) -> tuple[Precision, Precision]:
        """The first and second derivatives of `precision`, for a source with a shape."""
        raise NotImplementedError

    @abstractmethod
    def correlate(self, z: Array, a: Array) -> Array:
        """The non-centred map, in JAX: standard normals (nodes, r) to r independent draws of the nodes."""

    @abstractmethod
    def variance(self, a: float) -> Floats:
        """The diagonal of K, for each label."""

    def matrix(self, a: float) -> sparse.csr_array:
        """Q with both of its triangles."""
        lower = sparse.csr_array((self.precision(a).values, self.pattern), shape=(self.nodes, self.nodes))
        return lower + sparse.tril(lower, -1).T

    def draw(self, rng: np.random.Generator, a: float, r: int) -> Floats:
        """r independent draws of the nodes, (nodes, r), in NumPy."""
        from drm.sparse import Pattern

        factor = Pattern(self.nodes, *self.pattern).factor(self.precision(a).values)
        if factor is None:
            raise np.linalg.LinAlgError(f"The precision from {self.origin} is singular at these parameter values.")
        return factor.correlate(rng.standard_normal((self.nodes, r)))

    def variance_at(self, new: Any, a: float) -> Floats:
        """The diagonal of K at the levels `new`, which are given as for `extend`."""
        return self.variance(a)[locate(new, self.labels, self.origin)]

    def extend(self, new: Any, a: float) -> Extension:
        """The field at the levels `new`, given the nodes. A level that the source cannot place is a DataError."""
        rows = locate(new, self.labels, self.origin)
        return Extension(self.projection[rows], sparse.csr_array((len(rows), len(rows))))


def selection(node: Ints, nodes: int) -> sparse.csr_array:
    """The projection that reads level i at `node[i]`; the row is empty where that is -1."""
    found = node >= 0
    starts = np.concatenate([[0], np.cumsum(found)])
    return sparse.csr_array((np.ones(starts[-1]), node[found], starts), shape=(len(node), nodes))


def lower_triangle(matrix: sparse.sparray) -> tuple[tuple[Ints, Ints], Floats]:
    """The pattern and the values of a symmetric matrix's lower triangle."""
    lower = sparse.tril(matrix, format="coo")
    return (lower.row.astype(np.intp), lower.col.astype(np.intp)), lower.data
