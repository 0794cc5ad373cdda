"""Simulated traits, and the sources that relate their rows or columns, each with its dense matrix."""

import re

import numpy as np
import pandas as pd
from dense_normal import root
from scipy.spatial.distance import cdist, pdist

import drm

TRAITS = ["a", "b", "c", "d"]


def sources(labels, seed=0):
    """For each prefix: its argument in a formula, and K. Also the objects that those arguments name."""
    rng, count = np.random.default_rng(seed), len(labels)
    tree = drm.random_tree(count, seed=seed + 1)
    names = dict(zip(tree.tips, rng.permutation(labels)))
    tree = drm.Tree(tree.parent, tree.length, tuple(names.get(tip, "") for tip in tree.labels))

    parents = [(None, None) if k < 3 else tuple(rng.choice(k, 2, replace=False)) for k in range(count)]
    additive = np.eye(count)
    for k, (dam, sire) in list(enumerate(parents))[3:]:  # the tabular method
        additive[k, :k] = additive[:k, k] = (additive[dam, :k] + additive[sire, :k]) / 2
        additive[k, k] = 1 + additive[dam, sire] / 2
    rows = [(label, *(None if p is None else labels[p] for p in pair)) for label, pair in zip(labels, parents)]

    basis, xy = rng.normal(size=(count, count)), pd.DataFrame(rng.uniform(size=(count, 2)), labels, ["x", "y"])
    kernel = pd.DataFrame(2 * basis @ basis.T / count + 0.3 * np.eye(count), labels, labels)
    decay = np.exp(-cdist(xy, xy) / np.median(pdist(xy))) + 1e-6 * np.eye(count)
    env = {"tree": tree, "ped": pd.DataFrame(rows, columns=["id", "dam", "sire"]), "K": kernel[::-1].T[::-1], "xy": xy}
    return env, {
        "": ("", None),
        "phylo_": (", tree = tree", tree.covariance()),
        "animal_": (", pedigree = ped", pd.DataFrame(additive, labels, labels)),
        "kernel_": (", K = K", kernel),
        "spatial_": (", coords = xy", pd.DataFrame(decay, labels, labels)),
    }


def wide(groups=14, repeats=3, kernel=None, seed=0):
    """Traits with a factor and unique variances among groups `g`, a factor within them, and slopes on `x` and `z`."""
    rng, labels = np.random.default_rng(seed), [f"g{k:02}" for k in range(groups)]
    loadings, group = np.array([[1.0], [0.8], [-0.7], [0.5]]), np.repeat(np.arange(groups), repeats)

    def among():
        return rng.normal(size=(groups, 1)) @ loadings.T + 0.6 * rng.normal(size=(groups, 4))

    effects = among() if kernel is None else root(kernel.loc[labels, labels]) @ among() + 0.5 * among()[:, ::-1]
    x, z = rng.normal(size=len(group)), rng.normal(size=groups)[group]
    y = effects[group] + x[:, None] * (0.5 * among()[group] + [0.5, 0, -0.5, 1]) * 0.5 + np.outer(z, loadings) / 2
    y += 0.4 * rng.normal(size=(len(group), 1)) + 0.4 * rng.normal(size=y.shape) + [1, 2, 0, -1]
    frame = pd.DataFrame({"g": np.array(labels)[group], "row": np.arange(len(group)), "x": x, "z": z})
    return frame.join(pd.DataFrame(y, columns=TRAITS))


def long(frame, traits=TRAITS, missing=0):
    """The cells in a random order, less a few."""
    cells = frame.melt([name for name in frame if name not in traits], traits, "trait")
    return cells.sample(len(cells) - missing, random_state=0)


def mutated(text, rng):
    """The formula with one token lost, added or changed."""
    tokens = re.findall(r"\w+|\|\||\S", text)
    at, other = rng.integers(len(tokens), size=2)
    tokens[at : at + rng.integers(2)] = [[], [tokens[other]], [rng.choice(["NULL", "-1", "'a'", "c()", "."])]][
        rng.integers(3)
    ]
    return " ".join(tokens)
