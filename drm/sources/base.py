"""What every source offers: how the levels of a grouping are related."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd
from scipy import sparse

from drm.arrays import Array, Floats, Ints


@dataclass(frozen=True)
class Shape:
    """A source's one parameter, such as a range, as the unconstrained number `a`.

    `a` is free of the data's units: 0 is a sensible start, and Normal(0, `spread`) a weakly informative prior.
    The user reads `unit * link(a)`, where the link is `exp`, `tanh` or `expit` as `support` says.
    """

    name: str
    support: str  # "positive", "correlation" or "proportion"
    unit: float = 1.0
    spread: float = 1.5


class Precision(NamedTuple):
    """The entries of Q on a source's pattern and log|Q|, or a derivative of both in `a`."""

    values: Floats
    logdet: float


class Source(ABC):
    """A unit field over levels: `projection @ u`, where the nodes are u ~ N(0, Q^-1), so that K = P Q^-1 P'.

    `labels` begins with the levels found in the data, in their order. Levels without data follow: other tips,
    ancestors, relatives.
    """

    labels: pd.Index
    projection: sparse.csr_array  # labels by nodes
    pattern: tuple[Ints, Ints]  # rows and columns of the lower triangle of Q, each once, with the whole diagonal
    shape: Shape | None = None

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
