"""Simulated models of any size, each with the calls that fit it here and in R."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import drm
import gllvm


class Workload(NamedTuple):
    data: pd.DataFrame
    formulas: list[str]
    options: dict[str, Any] = {}
    peers: dict[str, str] = {}  # R calls on `d`, and on `tree` if there is one

    def model(self) -> drm.Model:
        package = gllvm if "latent(" in self.formulas[0] else drm
        return package.Model(drm.bf(*self.formulas), self.data, **self.options)


def grouped(rows: int, groups: int) -> pd.DataFrame:
    rng = np.random.default_rng(rows)
    g, h, x = rng.integers(groups, size=rows), rng.integers(groups // 3, size=rows), rng.normal(size=rows)
    b = rng.multivariate_normal([0, 0], [[0.5, 0.1], [0.1, 0.1]], groups)[g]
    eta, noise = 0.5 * x + b[:, 0], rng.normal(size=rows)
    return pd.DataFrame({"g": g, "h": h, "x": x}).assign(
        y=eta + b[:, 1] * x + noise,
        crossed=eta + rng.normal(0, 0.5, groups)[h] + noise,
        spread=eta + np.exp(0.2 * x + b[:, 1]) * noise,
        count=rng.negative_binomial(2, 2 / (2 + np.exp(1 + eta))),
        seen=rng.binomial(1, 1 / (1 + np.exp(-eta))),
    )


def mixed(formula: str, family: str = "gaussian", each: int = 10) -> Callable[[int], Workload]:
    peers = {"glmmTMB": f"glmmTMB({formula}, d, family = {family})"}
    if family != "nbinom2":
        peers["lme4"] = (
            f"lmer({formula}, d, REML = FALSE)" if family == "gaussian" else f"glmer({formula}, d, {family})"
        )
    return lambda rows: Workload(grouped(rows, rows // each), [formula], {"family": family}, peers)


def location_scale(rows: int) -> Workload:
    peer = "glmmTMB(spread ~ x + (1 | g), d, dispformula = ~ x + (1 | g))"
    return Workload(grouped(rows, rows // 20), ["spread ~ x + (1 | g)", "sigma ~ x + (1 | g)"], {}, {"glmmTMB": peer})


def correlated_scale(rows: int) -> Workload:
    return Workload(grouped(rows, rows // 50), ["spread ~ x + (1 | p | g)", "sigma ~ x + (1 | p | g)"])


def meta_analysis(rows: int) -> Workload:
    data = grouped(rows, rows // 4).assign(v=np.linspace(0.1, 0.8, rows), id=range(rows))
    peer = "rma.mv(y, v, mods = ~ x, random = ~ 1 | g/id, data = d, method = 'ML', sparse = nrow(d) > 300)"
    return Workload(data, ["y ~ x + meta_V(V = v) + (1 | g)"], {}, {"metafor": peer})


def brownian(tips: int, traits: int) -> tuple[drm.Tree, np.ndarray]:
    tree = drm.random_tree(tips, seed=1)
    data = pd.DataFrame({"sp": tree.tips, "y": np.cos(np.arange(tips))})
    source = drm.Model("y ~ phylo(1 | sp, tree = tree)", data, env={"tree": tree}).description.blocks[0].source
    values = source.projection @ source.draw(np.random.default_rng(tips), 0.0, traits)
    return tree, values[source.labels.get_indexer(pd.Index(tree.tips))]


def phylogeny(tips: int) -> Workload:
    (tree, effects), rng = brownian(tips, 1), np.random.default_rng(0)
    x = rng.normal(size=tips)
    data = pd.DataFrame({"sp": tree.tips, "x": x, "y": x + effects[:, 0] + rng.normal(0, 0.5, tips)})
    peer = "phylolm(y ~ x, `rownames<-`(d, d$sp), tree, measurement_error = TRUE)"
    return Workload(data, ["y ~ x + phylo(1 | sp, tree = tree)"], {"env": {"tree": tree}}, {"phylolm": peer})


def four_effects(tips: int) -> Workload:
    (tree, effects), rng = brownian(tips, 4), np.random.default_rng(0)
    b = np.repeat(effects @ np.linalg.cholesky(0.3 + 0.7 * np.eye(4)).T, 4, axis=0)
    y = b[:, :2] + np.exp(0.3 * b[:, 2:] - 0.5) * rng.multivariate_normal([0, 0], [[1, 0.3], [0.3, 1]], len(b))
    data, term = (
        pd.DataFrame({"sp": np.repeat(tree.tips, 4), "a": y[:, 0], "b": y[:, 1]}),
        "phylo(1 | p | sp, tree = t)",
    )
    formulas = [f"{side} ~ {term}" for side in ("mu1 = a", "mu2 = b", "sigma1", "sigma2")]
    return Workload(data, formulas, {"family": "biv_gaussian", "env": {"t": tree}})


def community(family: str, sites: int, species: int) -> Workload:
    rng, normal = np.random.default_rng(species), family == "gaussian"
    eta = rng.normal(size=(sites, 2)) @ rng.normal(0, 0.6, (2, species)) + rng.normal(0.5, 1, species)
    y = rng.normal(eta, rng.uniform(0.5, 1.5, species)) if normal else rng.poisson(np.exp(eta))
    names = np.array([f"s{k}" for k in range(species)], object)
    data = pd.DataFrame({"site": np.repeat(np.arange(sites), species), "trait": np.tile(names, sites), "y": y.ravel()})
    noise = "dispformula = ~ 0 + trait" if normal else "poisson"
    peer = f"glmmTMB(y ~ 0 + trait + rr(0 + trait | site, d = 2), d, {noise})"
    formula = f"y ~ 0 + trait + latent(0 + trait | site, d = 2, unique = {normal})"
    return Workload(data, [formula], {"family": family}, {"glmmTMB": peer})


def field(counts: int) -> Workload:
    rng = np.random.default_rng(counts)
    xy = pd.DataFrame(rng.random((counts, 2)), columns=["east", "north"])
    waves = np.cos(xy.to_numpy() @ (8 * rng.standard_t(2, (2, 100))) + rng.uniform(0, 2 * np.pi, 100))
    data = pd.DataFrame({"site": xy.index, "y": rng.poisson(np.exp(0.1 * waves.sum(axis=1)))})
    options = {"family": "poisson", "env": {"m": drm.mesh(xy, nodes=counts // 10)}}
    return Workload(data, ["y ~ spatial(1 | site, mesh = m)"], options)


# By name: the unit of its size, and the function from that size to a workload.
WORKLOADS: dict[str, tuple[str, Callable[[int], Workload]]] = {
    "random intercept": ("rows", mixed("y ~ x + (1 | g)")),
    "random slope": ("rows", mixed("y ~ x + (1 + x | g)")),
    "crossed groups": ("rows", mixed("crossed ~ x + (1 | g) + (1 | h)", each=25)),
    "binary": ("rows", mixed("seen ~ x + (1 | g)", "binomial")),
    "negative binomial": ("rows", mixed("count ~ x + (1 | g)", "nbinom2")),
    "location-scale": ("rows", location_scale),
    "correlated mu and sigma": ("rows", correlated_scale),
    "three-level meta-analysis": ("rows", meta_analysis),
    "phylogenetic effect": ("tips", phylogeny),
    "four phylogenetic effects": ("tips", four_effects),
    "Gaussian factors": ("species, ten sites each", lambda size: community("gaussian", 10 * size, size)),
    "Poisson factors": ("species, four sites each", lambda size: community("poisson", 4 * size, size)),
    "Poisson factors, 2,000 sites": ("species", lambda size: community("poisson", 2000, size)),
    "field on a mesh": ("counts, ten for each node", field),
}
