"""Unrelated levels: K = I."""

from collections.abc import Sequence, Sized

import numpy as np
import pandas as pd
from scipy import sparse

from drm.arrays import Array, Floats
from drm.sources.base import Extension, Precision, Source, selection


class Independent(Source):
    def __init__(self, levels: Sequence[str]) -> None:
        diagonal = np.arange(len(levels))
        self.labels = pd.Index(levels)
        self.projection = selection(diagonal, len(levels))
        self.pattern = (diagonal, diagonal)

    def precision(self, a: float) -> Precision:
        return Precision(np.ones(self.nodes), 0.0)

    def correlate(self, z: Array, a: Array) -> Array:
        return z

    def variance(self, a: float) -> Floats:
        return np.ones(self.nodes)

    def variance_at(self, new: Sized, a: float) -> Floats:
        return np.ones(len(new))

    def draw(self, rng: np.random.Generator, a: float, r: int) -> Floats:
        return rng.standard_normal((self.nodes, r))

    def extend(self, new: Sequence[str], a: float) -> Extension:
        node = self.labels.get_indexer(pd.Index(new))
        return Extension(selection(node, self.nodes), sparse.diags_array(1.0 * (node < 0), format="csr"))


def independent(levels: Sequence[str]) -> Source:
    """The source of an ordinary random effect."""
    return Independent(levels)
