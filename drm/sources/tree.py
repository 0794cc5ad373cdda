"""A rooted tree with branch lengths, as plain arrays."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from drm.arrays import Floats, Ints
from drm.errors import DataError, listing
from drm.sources.graph import Graph
from drm.sources.matching import as_labels, require_unique


@dataclass(frozen=True, eq=False, repr=False)
class Tree:
    """Nodes in preorder, so the root is node 0 and a clade is a run of nodes. Made by `read_tree`.

    >>> import drm
    >>> tree = drm.read_tree("((wren:1,robin:1):1,swift:2);")
    >>> tree
    Tree of height 2 with 3 tips: 'wren', 'robin', 'swift'
    """

    parent: Ints  # -1 at the root
    length: Floats  # of the branch above each node; 0 at the root, whose edge is ignored
    labels: tuple[str, ...]  # empty for an ancestor without one

    def __post_init__(self) -> None:
        parent, length = np.array(self.parent, dtype=np.intp), np.array(self.length, dtype=float)
        length[0] = 0
        parent.flags.writeable = length.flags.writeable = False
        vars(self).update(parent=parent, length=length, labels=tuple(as_labels(self.labels)))

        if "" in self.tips:
            place = self.tips.index("")
            after = f", after '{self.tips[place - 1]}'," if place else ""
            raise DataError(f"Tip {place + 1} of the tree{after} has no label. Name it or remove it.")
        require_unique(self.tips, "the tips of the tree")
        if not np.nan_to_num(length).any():
            raise DataError("The tree has no branch lengths. Supply a tree that has them, as in '((a:1,b:1):1,c:2);'.")
        if len(bad := np.flatnonzero(~np.isfinite(length) | (length < 0))):
            fault = "no length" if np.isnan(length[bad[0]]) else f"length {length[bad[0]]:g}"
            raise DataError(
                f"The branch to {self._describe(bad[0])} has {fault}. Give every branch a length of zero or more "
                f"({len(bad)} of {len(length) - 1} lack one)."
            )

    def __reduce__(self) -> tuple[type, tuple[Ints, Floats, tuple[str, ...]]]:
        return Tree, (self.parent, self.length, self.labels)

    def __repr__(self) -> str:
        return f"Tree of height {self.height:g} with {len(self.tips)} tips: {listing(self.tips, most=3)}"

    def _describe(self, node: int) -> str:
        below = [self.labels[i] for i in self.tip_nodes if node <= i < node + self.size[node]]
        return f"'{below[0]}'" if self.size[node] == 1 else f"the ancestor of {listing(below, most=3)}"

    @cached_property
    def graph(self) -> Graph:
        return Graph.of(self.parent)

    @cached_property
    def size(self) -> Ints:
        """How many nodes each clade has."""
        return self.graph.ascend(np.ones(len(self.parent))).astype(np.intp)

    @cached_property
    def tip_nodes(self) -> Ints:
        return np.flatnonzero(np.bincount(self.parent[1:], minlength=len(self.parent)) == 0)

    @cached_property
    def tips(self) -> tuple[str, ...]:
        """The labels of the tips.

        >>> import drm
        >>> tree = drm.read_tree("((wren:1,robin:1):1,swift:2);")
        >>> tree.tips
        ('wren', 'robin', 'swift')
        """
        return tuple(self.labels[i] for i in self.tip_nodes.tolist())

    @cached_property
    def height(self) -> float:
        """The greatest distance from the root to a tip.

        >>> import drm
        >>> tree = drm.read_tree("((wren:1,robin:1):1,swift:2);")
        >>> tree.height
        2.0
        """
        return float(self.graph.descend(self.length).max())

    @cached_property
    def ancestors(self) -> dict[str, int]:
        """A unique name for each inner node: its label, unless that is repeated or a support value.

        The others are `node<k>`, with k counted as ape does: on from the tips, in preorder.
        """
        count, named = Counter(name.replace("_", " ") for name in self.labels), {}
        for k, node in enumerate(np.flatnonzero(self.size > 1).tolist(), start=len(self.tips) + 1):
            name = self.labels[node]
            if count[name.replace("_", " ")] > 1 or re.fullmatch(r"([-+.\d/ %*]|(?<=\d)[eE])*", name):
                name = f"node{k}"
                while name.replace("_", " ") in count and (name != self.labels[node] or count[name] > 1):
                    name += "'"
            named[name] = node
        return named

    def covariance(self) -> pd.DataFrame:
        """The Brownian covariance of the tips: shared path length over the tree's height. Dense, so for small trees.

        >>> import drm
        >>> tree = drm.read_tree("((wren:1,robin:1):1,swift:2);")
        >>> tree.covariance().loc["wren"].tolist()
        [1.0, 0.5, 0.0]
        """
        node = np.arange(len(self.parent))[:, None]
        on_path = (node <= self.tip_nodes) & (self.tip_nodes < node + self.size[:, None])
        shared = self.graph.descend(self.length[:, None] * on_path)[self.tip_nodes]
        return pd.DataFrame(shared / self.height, index=list(self.tips), columns=list(self.tips))

    def newick(self) -> str:
        """Newick text from which `read_tree` recovers this tree exactly.

        >>> import drm
        >>> tree = drm.read_tree("((wren:1,robin:1):1,swift:2);")
        >>> tree.newick()
        '((wren:1.0,robin:1.0):1.0,swift:2.0);'
        """
        parent, length, text = self.parent.tolist(), self.length.tolist(), []
        for node, following in enumerate([*parent[1:], -1]):
            if following == node:
                text.append("(")
                continue
            while True:  # a tip closes every clade that the next node is not in
                text.append(_quoted(self.labels[node]) + (f":{length[node]!r}" if node else ";"))
                if parent[node] == following:
                    break
                node = parent[node]
                text.append(")")
            text.append("," if node else "")
        return "".join(text)


def _quoted(name: str) -> str:
    return name if re.fullmatch(r"[\w.]*", name) else "'" + name.replace("'", "''") + "'"


def random_tree(tips: int, seed: int | np.random.Generator | None = None) -> Tree:
    """A pure-birth tree of height 1 with the tips `t1`, `t2`, ..., for examples and benchmarks.

    >>> random_tree(3, seed=1).tips
    ('t1', 't2', 't3')
    """
    if tips < 2:
        raise ValueError(f"A random tree needs at least 2 tips, not {tips}.")
    rng = np.random.default_rng(seed)
    # While k lineages live, the next split comes at rate k, and falls on any of them.
    times = np.concatenate([[0], np.cumsum(rng.exponential(1 / np.arange(2, tips + 1)))])
    times = (times / times[-1]).tolist()
    children, lineages = np.full(2 * (tips - 1), tips - 1).tolist(), [0, 1]  # split s owns the places 2s and 2s + 1
    for split, chosen in enumerate(rng.integers(np.arange(2, tips)).tolist(), start=1):
        children[lineages[chosen]] = split
        lineages[chosen] = 2 * split
        lineages.append(2 * split + 1)

    nodes: list[tuple[int, float, str]] = []
    stack, names = [(0, -1, 0.0)], (f"t{k + 1}" for k in range(tips))
    while stack:
        split, parent, born = stack.pop()
        is_tip = split == tips - 1
        if not is_tip:
            stack += [(child, len(nodes), times[split]) for child in children[2 * split : 2 * split + 2]]
        nodes.append((parent, times[split] - born, next(names) if is_tip else ""))
    parents, lengths, labels = zip(*nodes)
    return Tree(np.array(parents), np.array(lengths), labels)
