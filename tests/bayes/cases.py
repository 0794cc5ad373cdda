"""Small models of every kind, on one simulated table."""

import numpy as np
import pandas as pd

import drm
import gllvm

TREE, OTHER_TREE = drm.random_tree(12, seed=1), drm.random_tree(7, seed=2)
TIPS = list(TREE.tips)


def frame(rows=96, seed=0):
    rng = np.random.default_rng(seed)
    g, h = rng.permutation(rows) % 12, rng.permutation(rows) % 7
    data = pd.DataFrame({"g": np.array(TIPS)[g], "h": np.array(OTHER_TREE.tips)[h], "x": rng.normal(size=rows)})
    data["w"], data["f"], data["t"] = np.cos(g), rng.choice(list("abc"), rows), rng.integers(0, 4, rows)
    eta = 0.5 * data.x + rng.normal(0, 0.6, 12)[g] + rng.normal(0, 0.4, 7)[h]
    data["y"], data["y2"] = eta + rng.normal(size=rows), rng.normal(size=rows) - eta
    data["count"], data["score"] = rng.poisson(np.exp(eta + 0.7)), np.digitize(data.y, [-0.7, 0.2, 1])
    data["size"], data["size2"], data["share"] = np.exp(data.y / 2), np.exp(data.y2 / 2), 1 / (1 + np.exp(-data.y))
    data["amount"], data["cover"] = data["size"] * (data["count"] > 0), (1.3 * data.share - 0.15).clip(0, 1)
    data["some"], data["weight"], data["vi"] = data["count"] + 1, rng.integers(0, 3, rows), rng.uniform(0.1, 1, rows)
    data["gappy"], data["row"] = data.y2.where(data.t > 0), np.arange(rows)
    return data


def objects():
    rng = np.random.default_rng(5)
    xy = pd.DataFrame(rng.uniform(size=(12, 2)), TIPS, ["east", "north"])
    root = rng.normal(size=(12, 15))
    K, low = (pd.DataFrame(r @ r.T / 15, TIPS, TIPS) for r in (root, root[:, :5]))
    parents = [[None, None] if i < 4 else rng.choice(TIPS[:i], 2, replace=False) for i in range(12)]
    pedigree = pd.DataFrame([[tip, *pair] for tip, pair in zip(TIPS, parents)], columns=["id", "dam", "sire"])
    V = np.kron(np.eye(32), 0.2 * np.eye(3) + 0.1)
    named = {"xy": xy, "K": K, "low": low, "ped": pedigree, "V": V, "mesh": drm.mesh(xy, nodes=50)}
    return named | {"tree": TREE, "other": OTHER_TREE}


ENV = objects()
SOURCES = [
    "phylo(1 + x | g, tree = tree)",
    "phylo(1 | g, tree = tree, rho = NULL)",
    "phylo(1 | g, tree = tree, model = 'OU')",
    "phylo_interaction(1 | g:h, tree1 = tree, tree2 = other)",
    "animal(1 | g, pedigree = ped)",
    "relmat(1 | g, K = K)",
    "relmat(1 | g, K = low)",
    "relmat(1 | g, Q = K)",
    "spatial(1 | g, coords = xy)",
    "spatial(1 | g, coords = xy, range = NULL)",
    "spatial(1 | g, mesh = mesh)",
    "ar1(1 | h, time = t)",
]
LATENT = [
    ("gaussian", "latent(0 + trait | g, d = 2, unique = TRUE)"),
    ("poisson", "latent(0 + trait | g, d = 2, unique = FALSE, lv = ~ w)"),
    ("poisson", "phylo_latent(0 + trait | g, tree = tree, d = 1, unique = TRUE, rho = NULL)"),
    (dict(zip("abcdef", ["gaussian", "poisson", "cumulative_probit"] * 2)), "latent(0 + trait | g, d = 1)"),
]


def model(*formulas, data=None, **arguments):
    return drm.Model(drm.bf(*formulas), frame() if data is None else data, env=ENV, **arguments)


def community(family, terms, env=ENV, **arguments):
    rng = np.random.default_rng(3)
    data = pd.DataFrame({"g": np.repeat(TIPS, 6), "trait": np.tile(list("abcdef"), 12)})
    eta = (rng.normal(size=(12, 2)) @ rng.normal(0, 0.5, (2, 6))).ravel()
    data["w"], data["value"] = np.repeat(rng.normal(size=12), 6), rng.poisson(np.exp(1 + eta))
    if isinstance(family, dict):
        data["value"] = data.value.clip(1, 3)
    return gllvm.Model(f"value ~ 0 + trait + {terms}", data, family=family, unit="g", env=env, **arguments)


def tips(count=30, seed=0):
    """One row for each tip of a tree, and the covariance of the tips."""
    from drm.sources import phylo

    rng, tree = np.random.default_rng(seed), drm.random_tree(count, seed=seed)
    source = phylo(list(tree.tips), tree)
    projection = source.projection.toarray()[:count]
    K = projection @ np.linalg.inv(source.matrix(0).toarray()) @ projection.T
    data = pd.DataFrame({"species": tree.tips, "x": rng.normal(size=count)})
    eta = 1 + 0.5 * data.x + np.linalg.cholesky(K) @ rng.normal(size=count)
    return data.assign(y=eta + rng.normal(0, 0.3, count), count=rng.poisson(np.exp(eta))), tree, K
