"""Profiles against exact results and brute force, and the bootstrap against known distributions."""

import math

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import drm

CRITICAL = stats.chi2.ppf(0.95, 1)


def grouped(seed, groups=8, each=5, sds=(0.8, 0.4)):
    rng = np.random.default_rng(seed)
    g = np.repeat(np.arange(groups), each)
    x, b = rng.normal(size=len(g)), rng.normal(size=(groups, 2)) * sds
    return pd.DataFrame({"g": g, "x": x, "y": 1 + b[g, 0] + (0.5 + b[g, 1]) * x + 0.6 * rng.normal(size=len(g))})


def dense_loglik(y, X, V):
    """With the coefficients at their best."""
    root = np.linalg.cholesky(V)
    X, y = np.linalg.solve(root, X), np.linalg.solve(root, y)
    r = y - X @ np.linalg.lstsq(X, y)[0]
    return -(r @ r + len(y) * np.log(2 * np.pi)) / 2 - np.log(root.diagonal()).sum()


def test_a_plain_regression_has_the_exact_t_interval():
    data = grouped(0, 3, 4)
    line = stats.linregress(data["x"], data["y"])
    half = stats.t.ppf(0.95, len(data) - 2) * line.stderr
    row = drm.fit("y ~ x", data, method="reml").confint("b_mu[x]", prob=0.9).iloc[0]
    assert_allclose([row.lower, row.upper, row.df], [line.slope - half, line.slope + half, 10], rtol=1e-4)


def test_the_default_intervals_of_an_ml_fit_are_those_of_reml():
    ml, reml = (drm.fit("y ~ (1 | g)", grouped(0), method=method).confint() for method in ("ml", "reml"))
    assert ml["method"].tolist() == ["satterthwaite (REML)", "profile (REML)", "profile (REML)"]
    assert_allclose(ml[["lower", "upper"]], reml[["lower", "upper"]], rtol=1e-4)
    exact = stats.ttest_1samp(grouped(0).groupby("g")["y"].mean(), 0).confidence_interval()
    assert_allclose(ml[["lower", "upper"]].iloc[0], exact, rtol=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_each_limit_of_a_covariance_is_where_brute_force_finds_the_critical_deviance(seed):
    data = grouped(seed)
    fit = drm.fit("y ~ x + (1 + x | g)", data)
    X, same = np.column_stack([np.ones(len(data)), data["x"]]), data["g"].to_numpy() == data[["g"]].to_numpy()
    table = fit.confint(["sd_g", "cor_g", "sigma"], "profile")

    def deviance(at, value):
        def objective(free):
            sd0, sd1, r, sigma = np.insert(free, at, value)
            G = np.array([[sd0**2, r * sd0 * sd1], [r * sd0 * sd1, sd1**2]])
            return 2 * (fit.loglik - dense_loglik(data["y"], X, same * (X @ G @ X.T) + sigma**2 * np.eye(len(X))))

        bounds = np.delete([(0, 9), (0, 9), (-1, 1), (0.05, 9)], at, axis=0)
        starts = (np.delete([0.5, 0.2, r, 0.6], at) for r in (-0.6, 0.6))
        return min(optimize.minimize(objective, start, method="SLSQP", bounds=bounds).fun for start in starts)

    for at, row in enumerate(table.itertuples()):
        for limit in (row.lower, row.upper):
            if limit in (-1, 0, 1):
                assert deviance(at, limit) < CRITICAL
            else:
                assert deviance(at, limit) == pytest.approx(CRITICAL, abs=0.01)


@pytest.mark.parametrize("spread", [0.0, 0.12, 0.6])
def test_heterogeneity_reaches_zero_from_its_log_scale(spread):
    rng = np.random.default_rng(3)
    v = rng.uniform(0.02, 0.2, 12)
    y = rng.normal(0.3, np.sqrt(0.6 * v + spread**2))
    fit = drm.fit("y ~ 1 + meta_V(V = v)", {"y": y, "v": v})

    def excess(tau):
        return 2 * (fit.loglik - dense_loglik(y, np.ones((12, 1)), np.diag(v + tau**2))) - CRITICAL

    row = fit.confint("sigma", "profile").iloc[0]
    lower = optimize.brentq(excess, 0, row.estimate) if excess(0) > 0 else 0.0
    assert_allclose([row.lower, row.upper], [lower, optimize.brentq(excess, row.estimate, 5)], rtol=1e-3)
    on_link = fit.confint("b_sigma", "profile").iloc[0]
    assert_allclose(np.exp([on_link.lower, on_link.upper]), [row.lower, row.upper], rtol=2e-3)


def test_profiles_follow_any_change_of_units_or_function():
    data = grouped(1, 12)
    fit = drm.fit("y ~ x + (1 | g)", data)
    scaled = drm.fit("y ~ x + (1 | g)", data.assign(y=1e4 * data["y"] + 1e7, x=data["x"] + 2000))
    wanted = ["b_mu[x]", "sd_g", "sigma"]
    limits = fit.confint(wanted, "profile")[["lower", "upper"]].to_numpy()
    assert_allclose(scaled.confint(wanted, "profile")[["lower", "upper"]], 1e4 * limits, rtol=1e-3)

    own = {"log": lambda p: math.log(p["sd_g"]), "icc": lambda p: 1 / (1 + (p["sigma"] / p["sd_g[Intercept]"]) ** 2)}
    found = fit.confint(own, "profile")[["lower", "upper"]].to_numpy()
    assert_allclose(found[0], np.log(limits[1]), atol=1e-3)
    assert_allclose(found[1], fit.repeatability(method="profile")[["lower", "upper"]].iloc[0], atol=1e-3)


def test_a_separated_coefficient_has_one_infinite_limit():
    data = {"y": [0] * 6 + [1, 3, 0, 2, 4, 2], "f": ["a"] * 6 + ["b"] * 6}
    with pytest.warns(drm.FitWarning, match="Separation"):
        fit = drm.fit("y ~ 0 + f", data, family="poisson")
    row = fit.confint("b_mu[f[a]]").iloc[0]
    assert row.lower == -np.inf
    assert np.exp(row.upper) == pytest.approx(CRITICAL / 12, rel=2e-3)  # the deviance of six zeros is 12 mu


def test_phylogenetic_signal_is_pagels_lambda_under_either_formula():
    tree, rng = drm.random_tree(60, 1), np.random.default_rng(2)
    data = {"sp": tree.tips, "y": rng.multivariate_normal(np.zeros(60), tree.covariance() + 0.3 * np.eye(60))}
    residual = drm.fit("y ~ phylo(1 | sp, tree = tree)", data, env={"tree": tree}).phylo_signal()
    pagel = drm.fit(drm.bf("y ~ phylo(1 | sp, tree = tree, rho = NULL)", sigma=0), data, env={"tree": tree})
    columns = ["estimate", "lower", "upper"]
    assert_allclose(pagel.confint("rho_sp")[columns], residual[columns], atol=1e-3)
    assert_allclose(pagel.phylo_signal()[columns], residual[columns], atol=1e-3)


def test_variance_shares_follow_their_definitions():
    data = grouped(2, 15)
    fit = drm.fit("y ~ x + (1 + x | g)", data)
    (sd0, sd1), r, x = fit.sds()["estimate"], fit.corpairs()["estimate"].item(), data["x"]
    parts = np.array([(fit.coef()["x"] * x).var(), np.mean(sd0**2 + 2 * r * sd0 * sd1 * x + (sd1 * x) ** 2)])
    assert_allclose(fit.r2().iloc[0], parts.cumsum() / (parts.sum() + fit.sigma().iloc[0] ** 2))

    counts = drm.fit("n ~ (1 | g)", data.assign(n=np.exp(data["y"]).round()), family="poisson")
    v = counts.sds()["estimate"].item() ** 2
    expected = v / (v + np.log1p(np.exp(-counts.coef().item() - v / 2)))
    assert counts.repeatability(method="wald")["estimate"].item() == pytest.approx(expected)


def test_heritability_is_the_share_of_the_pedigree():
    rng = np.random.default_rng(0)
    family = np.repeat(np.arange(25), 4)
    pedigree = pd.DataFrame({"id": range(100), "sire": [f"s{k}" for k in family], "dam": [f"d{k}" for k in family]})
    data = {"id": range(100), "nest": family, "y": 0.5 * rng.normal(size=25)[family] + rng.normal(size=100)}
    animal = drm.fit("y ~ animal(1 | id, pedigree = pedigree)", data, env={"pedigree": pedigree}).heritability()
    sibs = drm.fit("y ~ (1 | nest)", data).repeatability()  # full sibs share half their additive variance
    assert_allclose(animal[["estimate", "lower"]], 2 * sibs[["estimate", "lower"]], atol=2e-3)


def test_the_bootstrap_of_a_normal_sample_has_the_exact_distributions():
    fit = drm.fit("y ~ 1", {"y": np.random.default_rng(0).normal(size=9)})
    draws, sigma = fit.bootstrap(600, seed=1).draws(), fit.sigma().iloc[0]
    assert stats.kstest(9 * (draws["sigma"] / sigma) ** 2, stats.chi2(8).cdf).pvalue > 0.01
    assert stats.kstest(3 * (draws["b_mu[Intercept]"] - fit.coef().item()) / sigma, stats.norm.cdf).pvalue > 0.01


@pytest.mark.parametrize("method", ["ml", "reml", "map"])
def test_a_replicate_is_the_fit_to_its_simulated_responses(method):
    from drm.results.bootstrap import Refitter

    data = grouped(4, 12)
    fit = drm.fit("y ~ x + (1 | g)", data, method=method)
    y = Refitter(fit).simulate(np.random.SeedSequence(5).spawn(2)[1])[:, 0]
    again = fit.refit(data.assign(y=y)).confint(method="wald")["estimate"]
    # The default priors are scaled to the data, and a replicate keeps those of the fit.
    assert_allclose(fit.bootstrap(2, seed=5).draws().iloc[1], again, atol=0.01 if method == "map" else 1e-3)


def test_a_bootstrap_leaves_a_scale_that_is_at_zero():
    fit = drm.fit("y ~ 1 + meta_V(V = v)", {"y": np.linspace(-0.1, 0.1, 10), "v": np.full(10, 0.1)})
    draws = fit.bootstrap(200).draws("sigma")["sigma"]
    assert (draws > 0.01).mean() == pytest.approx(stats.chi2(9).sf(10), abs=0.1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"parameters": "sd_G"}, "Did you mean 'sd_g'"),
        ({"parameters": "b_mu[X]"}, "Did you mean 'x'"),
        ({"parameters": lambda p: p["b_mu"]}, r"Pick one of 'b_mu\[Intercept\]'"),
        ({"method": "profil"}, "Did you mean 'profile'"),
        ({"prob": 95}, "between 0 and 1"),
        ({"level": 0.9}, "The level is prob="),
        ({"method": "bootstrap", "n": 0}, "whole number"),
    ],
)
def test_bad_requests_are_explained(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        drm.fit("y ~ x + (1 | g)", grouped(0)).confint(**arguments)
