"""Pairs of species from two trees, such as plants and pollinators: K[a:b, a':b'] = A1[a, a'] A2[b, b']."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from drm.arrays import Array, Floats, Ints
from drm.errors import DataError
from drm.sources.base import Extension, Precision, Source, lower_triangle, selection
from drm.sources.matching import locate
from drm.sources.phylogeny import Brownian
from drm.sources.tree import Tree
from drm.sources.treefiles import read_tree

TINY = 3e-6  # Q holds products of two inverse branch lengths, so short branches do harm sooner than on one tree
MAX_NODES = 1_000_000


class Margin:
    """One of the trees, cut down to the tips with data and the splits between them."""

    def __init__(self, tree: Tree, levels: Sequence[str], origin: str) -> None:
        self.tree, self.origin = tree, origin
        places = self.places(levels)
        # Each label of `whole` is a node of the tree, whose names are not needed.
        everything = np.arange(len(tree.parent))
        long = tree.length >= TINY * tree.height
        self.whole = Brownian(tree, pd.Index(everything), everything, long)

        observed = self.whole.projection[places].sum(axis=0) > 0
        child, parent = self.whole.graph
        informed = self.whole.graph.ascend(observed) > 0
        self.kept = observed | (np.bincount(parent, informed[child], minlength=len(observed)) > 1)
        kept = np.isin(everything, np.flatnonzero(long)[self.kept])
        self.pruned = Brownian(tree, pd.Index(levels), places, kept)

    def places(self, levels: Sequence[str]) -> Ints:
        return self.tree.tip_nodes[locate(levels, self.tree.tips, self.origin)]

    def condition(self, levels: Sequence[str]) -> tuple[sparse.csr_array, Floats, Floats]:
        """For any tips: their regression on the kept nodes, their covariance, and the part of it so explained."""
        places, inverse = np.unique(self.places(levels), return_inverse=True)
        projection = self.whole.projection[places]
        cross = self.whole.covariance_times(projection.T.toarray(), 0)
        weights = cross[self.kept].T @ self.pruned.matrix(0)
        weights[abs(weights) < 1e-9] = 0  # all but the kept nodes just above and below a tip
        pairs = np.ix_(inverse, inverse)
        return sparse.csr_array(weights)[inverse], (projection @ cross)[pairs], (weights @ cross[self.kept])[pairs]


class Interaction(Source):
    """A node for each pair of nodes, with Q = Q1 (x) Q2."""

    keyed_by = "pair"

    def __init__(self, pairs: Sequence[tuple[str, str]], tree1: Tree, tree2: Tree) -> None:
        left, right = zip(*pairs)
        self._margins = Margin(tree1, left, "the first tree"), Margin(tree2, right, "the second tree")
        self._first, self._second = first, second = [margin.pruned for margin in self._margins]
        if (nodes := first.nodes * second.nodes) > MAX_NODES:
            raise DataError(
                f"phylo_interaction() needs an effect for each of the {nodes:,} pairs of nodes of its trees, and the "
                f"limit is {MAX_NODES:,}. Group the species, as into genera, or give each tree a phylo() term alone."
            )
        self.labels = pd.Index([f"{a}:{b}" for a, b in pairs])
        self.projection = _row_products(first.projection, second.projection)
        self.pattern, values = lower_triangle(sparse.kron(first.matrix(0), second.matrix(0), format="coo"))
        logdet = second.nodes * first.precision(0).logdet + first.nodes * second.precision(0).logdet
        self._precision = Precision(values, logdet)

    def precision(self, a: float) -> Precision:
        return self._precision

    def correlate(self, z: Array, a: Array) -> Array:
        m, n = self._first.nodes, self._second.nodes
        down = self._first.correlate(z.reshape(m, -1), a).reshape(m, n, -1).swapaxes(0, 1)
        return self._second.correlate(down.reshape(n, -1), a).reshape(n, m, -1).swapaxes(0, 1).reshape(z.shape)

    def variance(self, a: float) -> Floats:
        return self._first.variance(a) * self._second.variance(a)

    def variance_at(self, new: Sequence[tuple[str, str]], a: float) -> Floats:
        first, second = (m.whole.variance(a)[m.places(side)] for m, side in zip(self._margins, zip(*new)))
        return first * second

    def extend(self, new: Sequence[tuple[str, str]], a: float) -> Extension:
        (w1, k1, e1), (w2, k2, e2) = (margin.condition(side) for margin, side in zip(self._margins, zip(*new)))
        return Extension(_row_products(w1, w2), k1 * k2 - e1 * e2)


def _row_products(a: sparse.csr_array, b: sparse.csr_array) -> sparse.csr_array:
    """Row i is kron(a[i], b[i])."""
    left = a.tocoo()
    right = (selection(left.row, b.shape[0]) @ b).tocoo()
    rows, columns = left.row[right.row], left.col[right.row].astype(np.intp) * b.shape[1] + right.col
    shape = (a.shape[0], a.shape[1] * b.shape[1])
    return sparse.csr_array((left.data[right.row] * right.data, (rows, columns)), shape=shape)


def phylo_interaction(pairs: Sequence[tuple[str, str]], tree1: Any, tree2: Any) -> Source:
    """Brownian motion on both trees at once, for `pairs` of a tip of `tree1` and a tip of `tree2`."""
    return Interaction(pairs, read_tree(tree1), read_tree(tree2))
