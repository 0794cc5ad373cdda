"""Traits that evolve along a tree, from a root fixed at zero. Time is in units of the tree's height."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np
import pandas as pd

from drm.arrays import Array, Bools, Floats, Ints
from drm.errors import FormulaError, suggestion
from drm.lazy import jnp
from drm.sources.base import Shape, Source
from drm.sources.known import from_covariance
from drm.sources.matching import data_first, locate, the_one_given
from drm.sources.recursive import Recursive, product, reciprocal
from drm.sources.tree import Tree
from drm.sources.treefiles import read_tree

TINY = 1e-9  # a shorter branch would put a number in Q that swamps its neighbours


class Evolution(Recursive):
    """A process on the nodes marked `kept`. Any other is read at its nearest kept ancestor, or at the root."""

    origin = "the tree"

    def __init__(self, tree: Tree, labels: pd.Index, places: Ints, kept: Bools) -> None:
        child, parent = tree.graph
        node = tree.graph.descend(kept * np.cumsum(kept), ~kept[child]).astype(np.intp) - 1
        self.branch = tree.graph.descend(tree.length, ~kept[parent])[kept] / tree.height
        super().__init__(labels, node[places], node[tree.parent[kept]])


class Brownian(Evolution):
    """Each branch adds noise with its length as variance."""

    def steps(self, a: Array, xp: ModuleType = np) -> tuple[Array, Array]:
        return np.ones(len(self.graph.child)), self.branch

    def correlate(self, z: Array, a: Array) -> Array:
        """In preorder a branch covers a run of nodes: add its step where that starts, and take it off at the end."""
        ends = np.arange(self.nodes) + self.graph.ascend(np.ones(self.nodes)).astype(np.intp)
        step = jnp.sqrt(self.branch)[:, None] * z
        return jnp.cumsum(step.at[ends].add(-step, mode="drop"), axis=0)


class OrnsteinUhlenbeck(Evolution):
    """A branch of length t keeps exp(-alpha t) of its parent, and adds variance (1 - exp(-2 alpha t)) / c.

    With c = 1 - exp(-2 alpha) the highest tip has variance 1. Up to c this is phylolm's `OUfixedRoot`.
    """

    def __init__(self, tree: Tree, labels: pd.Index, places: Ints, kept: Bools) -> None:
        super().__init__(tree, labels, places, kept)
        self.shape = Shape("alpha", "positive", unit=1 / tree.height)

    def steps(self, a: Array, xp: ModuleType = np) -> tuple[Array, Array]:
        alpha = xp.exp(a)
        return xp.exp(-alpha * self.branch[self.graph.child]), xp.expm1(-2 * alpha * self.branch) / xp.expm1(-2 * alpha)

    def jets(self, a: float) -> tuple[Floats, Floats]:
        def decay(t: Array, exp: np.ufunc) -> Floats:
            x = np.exp(a) * t
            return np.array([exp(-x), -x * np.exp(-x), x * np.exp(-x) * (x - 1)])

        noise = product(decay(2 * self.branch, np.expm1), reciprocal(decay(2.0, np.expm1)))
        return decay(self.branch[self.graph.child], np.exp), noise


def phylo(levels: Sequence[str], tree: Any = None, vcv: Any = None, model: str = "BM") -> Source:
    """Brownian motion ("BM") or Ornstein-Uhlenbeck ("OU") on `tree`, or else the covariance `vcv` as it stands."""
    models = {"BM": Brownian, "OU": OrnsteinUhlenbeck}
    if model not in models:
        raise FormulaError(f"phylo() has no model '{model}'. {suggestion(model, models)}")
    if the_one_given("phylo", tree=tree, vcv=vcv) == "vcv":
        if model != "BM":
            raise FormulaError(f'phylo(model = "{model}") needs branch lengths. Write `tree = ...` in place of `vcv`.')
        return from_covariance(levels, vcv, "vcv")
    tree = read_tree(tree)
    labels, order = data_first(levels, [*tree.tips, *tree.ancestors], locate(levels, tree.tips, "the tree"))
    places = np.concatenate([tree.tip_nodes, list(tree.ancestors.values())])[order]
    return models[model](tree, labels, places, tree.length >= TINY * tree.height)
