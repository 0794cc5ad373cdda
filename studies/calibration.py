"""Simulation-based calibration of NUTS: the rank of the truth among the posterior draws must be uniform.

    python studies/calibration.py --figure docs/calibration.png

Each replicate draws the parameters from fixed priors, simulates data in plain NumPy, and samples one chain. The band
holds the whole distribution function of a quantity's ranks with probability 0.99 (Säilynoja, Bürkner and Vehtari 2022).
"""

import argparse
import sys
import warnings
from functools import cache

import numpy as np
import pandas as pd
from numpyro import distributions as dist
from scipy import stats

import drm
import gllvm

KEPT, THIN, LEVEL = 99, 3, 0.01
TREE = drm.random_tree(30, seed=1)
NORMAL, NARROW, HALF = dist.Normal(0, 1), dist.Normal(0, 0.5), dist.HalfNormal(0.7)
LOG_NORMAL, LKJ = dist.LogNormal(-0.7, 0.4), dist.LKJ(2, 2.0)


def location_scale(rng):
    b, c, sd = rng.normal(0, 1, 2), rng.normal(0, 0.5, 2), abs(rng.normal(0, 0.7, 2))
    cor, group, x = 2 * rng.beta(2, 2) - 1, np.arange(120) // 8, rng.normal(size=120)
    r = rng.multivariate_normal([0, 0], [[1, cor], [cor, 1]], 15) * sd
    y = rng.normal(b[0] + b[1] * x + r[group, 0], np.exp(c[0] + c[1] * x + r[group, 1]))
    formula = drm.bf("y ~ x + (1 | p | g)", "sigma ~ x + (1 | p | g)")
    priors = {"b_mu": NORMAL, "b_sigma": NARROW, "sd": HALF, "cor": LKJ}
    truth = {("b_mu", 1): b[1], ("b_sigma", 1): c[1], ("sd_g", 0): sd[0], ("sd_g", 1): sd[1], ("cor_g", 0): cor}
    return drm.Model(formula, pd.DataFrame({"y": y, "x": x, "g": group}), priors=priors), truth | {
        ("r_g", 0, 1): r[0, 1]
    }


def phylogenetic(rng):
    b, sd, sigma = rng.normal(0, 1, 2), abs(rng.normal(0, 0.7)), rng.lognormal(-0.7, 0.4)
    r, x = sd * np.linalg.cholesky(TREE.covariance()) @ rng.normal(size=30), rng.normal(size=30)
    data = pd.DataFrame({"y": rng.normal(b[0] + b[1] * x + r, sigma), "x": x, "sp": TREE.covariance().index})
    priors = {"b_mu": NORMAL, "sd": HALF, "sigma": LOG_NORMAL}
    model = drm.Model("y ~ x + phylo(1 | sp, tree = tree)", data, env={"tree": TREE}, priors=priors)
    first = data.sp.tolist().index(model.description.blocks[0].levels[0])
    return model, {("b_mu", 0): b[0], ("b_mu", 1): b[1], ("sd_sp", 0): sd, ("sigma",): sigma, ("r_sp", 0, 0): r[first]}


def counts(rng):
    b, sd, sigma = rng.normal(0, 1, 2), abs(rng.normal(0, 0.7)), rng.lognormal(-0.7, 0.4)
    r, group, x = rng.normal(0, sd, 15), np.arange(90) // 6, rng.normal(0, 0.5, 90)
    y = rng.poisson(np.exp(1 + b[0] + b[1] * x + r[group]) * rng.gamma(sigma**-2, sigma**2, 90))
    data, priors = (
        pd.DataFrame({"y": y, "x": x, "g": group, "one": 1.0}),
        {"b_mu": NORMAL, "sd": HALF, "sigma": LOG_NORMAL},
    )
    model = drm.Model("y ~ x + offset(one) + (1 | g)", data, family="nbinom2", priors=priors)
    return model, {("b_mu", 0): b[0], ("b_mu", 1): b[1], ("sd_g", 0): sd, ("sigma",): sigma, ("r_g", 0, 0): r[0]}


def latent_factors(rng):
    b, loadings = rng.normal(0, 0.5, 5), rng.normal(0, 0.5, (5, 2))
    r, sigma = rng.normal(size=(20, 2)) @ loadings.T, loadings @ loadings.T
    data = pd.DataFrame({"site": np.arange(100) // 5, "trait": np.tile(list("abcde"), 20), "base": 2.0})
    data["y"] = rng.poisson(np.exp(2 + b + r)).ravel()
    formula = "y ~ 0 + trait + offset(base) + latent(0 + trait | site, d = 2, unique = FALSE)"
    model = gllvm.Model(formula, data, family="poisson", unit="site", priors={"b_mu": NARROW, "loadings": NARROW})
    truth = {("Sigma_unit", i, j): sigma[i, j] for i, j in [(0, 0), (4, 4), (0, 1), (2, 3)]}
    return model, {("b_mu", 0): b[0], **truth, ("r_unit", 0, 0): r[0, 0]}


MODELS = {f.__name__.replace("_", " "): f for f in (location_scale, phylogenetic, counts, latent_factors)}


def ranks(simulate, seed):
    model, truth = simulate(np.random.default_rng([seed, len(simulate.__name__)]))
    fit = model.fit("nuts", chains=1, tune=100, draws=KEPT * THIN, seed=seed, progress=False)
    posterior = fit.idata.posterior.isel(chain=0, draw=slice(None, None, THIN))
    draws = {key: posterior[key[0]][:, *key[1:]] for key in truth}
    labels = {
        key: ", ".join(str(each[axis].item()) for axis in posterior[key[0]].dims[1:]) for key, each in draws.items()
    }
    return {f"{key[0]}[{labels[key]}]".removesuffix("[]"): int((draws[key] < truth[key]).sum()) for key in truth}


def extremity(found):
    """The least two-sided binomial tail probability along the distribution function of the ranks (last axis)."""
    below, shares = (found[..., None] < np.arange(1, KEPT + 1)).sum(axis=-2), np.arange(1, KEPT + 1) / (KEPT + 1)
    law = stats.binom(found.shape[-1], shares)
    return 2 * np.minimum(law.cdf(below), law.sf(below - 1)).min(axis=-1)


@cache
def under_uniformity(replicates):
    return extremity(np.random.default_rng(0).integers(KEPT + 1, size=(5000, replicates)))


def draw(tables, path):
    from drm.plots.axes import panels

    shares = np.arange(KEPT + 2) / (KEPT + 1)
    for ax, (name, table) in zip(panels(len(tables), 2, (5.0, 3.6)), tables.items()):
        band = stats.binom(len(table), shares).interval(1 - np.quantile(under_uniformity(len(table)), LEVEL))
        ax.fill_between(shares, *(np.clip(end / len(table), 0, 1) - shares for end in band), color="0.9")
        for label, found in table.items():
            ax.plot(shares, (found.to_numpy()[:, None] < np.arange(KEPT + 2)).mean(axis=0) - shares, lw=1, label=label)
        ax.set(title=name, xlabel="rank of the truth, as a share", ylabel="excess over uniform", ylim=(-0.15, 0.23))
        ax.legend(fontsize=6.5, ncols=2, frameon=False, loc="upper center")
    ax.figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", help="parts of the names of the models to run")
    parser.add_argument("--replicates", type=int, default=200)
    parser.add_argument("--figure", help="where to save the plot")
    args, tables, outside = parser.parse_args(), {}, 0
    warnings.simplefilter("ignore", drm.FitWarning)  # one short chain never has the effective draws that a fit asks for
    for name in (name for name in MODELS if not args.models or any(word in name for word in args.models)):
        tables[name] = pd.DataFrame([ranks(MODELS[name], seed) for seed in range(args.replicates)])
        for label, found in tables[name].items():
            p = (under_uniformity(args.replicates) <= extremity(found.to_numpy())).mean()
            outside += p < LEVEL
            print(f"{name:16}{label:40} p = {p:.3f}  {'OUTSIDE' if p < LEVEL else 'inside'}", flush=True)
    if args.figure:
        draw(tables, args.figure)
    return int(outside > 0)


if __name__ == "__main__":
    sys.exit(main())
