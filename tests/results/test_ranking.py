"""Likelihood-ratio tests and AIC tables: their reference distributions, and what they refuse."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import drm
import gllvm

RNG = np.random.default_rng(1)
G = np.repeat(np.arange(20), 6)
DATA = pd.DataFrame({"g": G, "h": np.tile(range(6), 20), "x": RNG.normal(size=120), "z": RNG.normal(size=120)})
DATA["y"] = (
    0.2 * DATA["x"] + 0.4 * RNG.normal(size=20)[G] + 0.3 * DATA["x"] * RNG.normal(size=20)[G] + RNG.normal(size=120)
)
DATA["n"], DATA["sp"] = RNG.poisson(np.exp(0.5 + 0.4 * DATA["y"])), [f"t{k + 1}" for k in G]
ENV = {"tree": drm.random_tree(20, 1)}


def fit(formulas, data=DATA, **options):
    formulas, _, family = formulas.partition(" as ")
    return drm.fit(drm.bf(*formulas.split(";")), data, family=family or "gaussian", env=ENV, **options)


@pytest.mark.parametrize(
    ("small", "large", "dfs"),
    [
        ("y ~ x", "y ~ poly(x, 2) + z", [2]),
        ("y ~ x", "y ~ x; sigma ~ z", [1]),
        ("y ~ (1 + x || g)", "y ~ (1 + x | g)", [1]),
        ("y ~ (1 | g)", "y ~ (1 | g); sd(g) ~ g", [1]),
        ("y ~ x", "y ~ x as skew_normal", [1]),
        ("y ~ x", "y ~ x + (1 | g)", [0, 1]),
        ("y ~ (1 | g)", "y ~ (1 + x | g)", [1, 2]),
        ("n ~ x as poisson", "n ~ x as nbinom2", [0, 1]),
        ("n ~ x as poisson", "n ~ x + z; zi ~ 1 as poisson", [1, 2]),
        ("y ~ phylo(1 | sp, tree = tree)", "y ~ phylo(1 | sp, tree = tree, rho = NULL)", [0, 1]),
        ("y ~ phylo(1 | sp, tree = tree)", "y ~ phylo(1 | sp, tree = tree) + (1 | sp)", [0, 1]),
    ],
)
def test_the_reference_distribution_knows_of_boundaries(small, large, dfs):
    small, large = fit(small), fit(large)
    statistic, found = 2 * (large.loglik - small.loglik), drm.lrt(large, small)
    assert found["statistic"] == pytest.approx(statistic) and statistic > 1e-3
    assert found["p_value"] == pytest.approx(np.mean([stats.chi2.sf(statistic, df) if df else 0 for df in dfs]))


def test_a_variance_estimated_as_zero_has_the_p_value_one():
    flat = DATA.assign(y=DATA["y"] - DATA.groupby("g")["y"].transform("mean"))
    assert drm.lrt(fit("y ~ 1", flat), fit("y ~ (1 | g)", flat))["p_value"] == 1


def test_the_bootstrap_gives_the_exact_f_test():
    data = DATA.head(8)
    small, large = fit("y ~ 1", data), fit("y ~ x + z", data)
    ratio = np.exp(2 * (large.loglik - small.loglik) / 8)
    assert drm.lrt(small, large, "bootstrap", n=500)["p_value"] == pytest.approx(
        stats.f.sf((ratio - 1) * 2.5, 2, 5), abs=0.05
    )


def test_latent_factors_need_the_bootstrap():
    fits = [
        gllvm.fit(f"traits(x, y, z, h) ~ 1 + latent(1 | g, d = {d}, unique = FALSE)", DATA.assign(h=DATA["n"] / 2))
        for d in (1, 2)
    ]
    with pytest.raises(ValueError, match="number of latent factors.*bootstrap"):
        drm.lrt(*fits)
    assert 0 < drm.lrt(*fits, method="bootstrap", n=9)["p_value"] <= 1


def test_the_aic_table():
    fits = {"null": fit("y ~ 1"), "groups": fit("y ~ (1 | g)", DATA[::-1]), "slope": fit("y ~ x + z")}
    table = drm.aic_table(**fits, by="aicc")
    aicc = pd.Series({name: -2 * f.loglik + 2 * f.df * 120 / (119 - f.df) for name, f in fits.items()}).sort_values()
    assert table.index.tolist() == aicc.index.tolist()
    assert_allclose(table["weight"], np.exp(-aicc / 2) / np.exp(-aicc / 2).sum())
    assert len(drm.aic_table(fit("y ~ x + z", method="reml"), fit("y ~ z + x + (1 | g)", method="reml"))) == 2


@pytest.mark.parametrize("compare", [drm.lrt, drm.aic_table])
def test_likelihoods_of_different_things_are_refused(compare):
    pairs = [
        ("different rows", fit("y ~ 1"), fit("y ~ x", DATA[1:])),
        ("different rows", fit("y ~ 1", DATA[:-1]), fit("y ~ x", DATA[1:])),
        ("different responses", fit("n ~ 1"), fit("log(n + 1) ~ x")),
        ("or weights", fit("y ~ 1"), fit("y ~ x", weights=1 + G % 2)),
        ("densities", fit("n ~ 1"), fit("n ~ x as poisson")),
        ("different methods", fit("y ~ x"), fit("y ~ x + (1 | g)", method="reml")),
        ("different fixed effects", fit("y ~ 1", method="reml"), fit("y ~ x", method="reml")),
        (
            "different fixed effects",
            fit("y ~ x", method="reml"),
            fit("y ~ x + (1 | g)", DATA.eval("x = 2 * x"), method="reml"),
        ),
    ]
    for message, *fits in pairs:
        with pytest.raises(ValueError, match=message):
            compare(*fits)


@pytest.mark.parametrize(
    ("small", "large"),
    [
        ("y ~ z", "y ~ x + (1 | g)"),
        ("y ~ (1 | h)", "y ~ x + (1 | g)"),
        ("y ~ (0 + x | g)", "y ~ (1 + z | g)"),
        ("y ~ 1; sigma ~ z", "y ~ x + z"),
        ("y ~ offset(z)", "y ~ x"),
        ("n ~ 1 as nbinom1", "n ~ x as nbinom2"),
        ("y ~ (1 | sp)", "y ~ x + phylo(1 | sp, tree = tree)"),
        ("y ~ (1 | g); sd(g) ~ g", "y ~ x + z + (1 | g)"),
        ("y ~ (1 + x | g)", "y ~ x + z + (1 + x || g)"),
    ],
)
def test_models_that_are_not_nested_are_refused(small, large):
    with pytest.raises(ValueError, match="not nested: .*aic_table"):
        drm.lrt(fit(small), fit(large))
