"""Every extractor and its Wald errors, from one dense model with a tree, species, and individuals within them."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from dense_normal import covariance_of_estimates, delta_error, dummies, least_squares, profiled, related
from numpy.testing import assert_allclose
from scipy import special, stats
from stacked import TRAITS, long, sources, wide

import gllvm

LABELS = [f"g{k:02}" for k in range(24)]
ENV, SOURCES = sources(LABELS)
KERNEL = SOURCES["phylo_"][1]
FRAME = wide(24, 2, KERNEL, seed=3)
CELLS = long(FRAME)
Y, Z = CELLS["value"].to_numpy(), dummies(CELLS["trait"])
BETWEEN = related(KERNEL, CELLS["g"]), related(None, CELLS["g"]), related(None, CELLS["row"])
STABILISER = np.diag((1e-3 * CELLS.groupby("trait")["value"].transform("std")) ** 2)
TERMS = "phylo_latent(g, tree = tree) + indep(0 + trait | g) + latent(0 + trait | row, d = 1)"
PAIRS = np.triu_indices(4, 1)


def sigmas(phy, among, within, unique):
    return np.outer(phy, phy), np.diag(among**2), np.outer(within, within) + np.diag(unique**2)


def covariance(*parts):
    return sum(between * (Z @ sigma @ Z.T) for between, sigma in zip(BETWEEN, sigmas(*parts))) + STABILISER


@cache
def reference():
    fit = gllvm.fit(f"value ~ 0 + trait + {TERMS}", CELLS, env=ENV)
    phy, within = (fit.extract_loadings(level)["LV1"].to_numpy() for level in ("phy", "unit_obs"))
    among, unique = (np.sqrt(fit.extract_sigma(level, "unique").to_numpy()) for level in ("unit", "unit_obs"))
    at = phy, among, within, unique
    assert profiled(Y, Z, covariance(*at)) == pytest.approx(fit.loglik)
    return fit, at, covariance_of_estimates(lambda *parts: profiled(Y, Z, covariance(*parts)), at)


def correlation(sigma):
    return (sigma / np.sqrt(np.outer(np.diag(sigma), np.diag(sigma))))[PAIRS]


def shares(*variances):
    return np.column_stack(variances) / sum(variances)[:, None]


@pytest.mark.parametrize(
    ("extractor", "arguments", "quantity"),
    [
        ("sigma", ["unit_obs"], lambda *p: np.append(np.diag(sigmas(*p)[2]), sigmas(*p)[2][PAIRS])),
        ("sigma", ["phy", "shared"], lambda *p: np.append(p[0] ** 2, sigmas(*p)[0][PAIRS])),
        ("sigma", ["unit_obs", "unique"], lambda *p: p[3] ** 2),
        ("communality", ["unit_obs"], lambda *p: p[2] ** 2 / (p[2] ** 2 + p[3] ** 2)),
        ("loadings", ["phy"], lambda *p: p[0]),
        ("phylo_signal", [], lambda *p: shares(p[0] ** 2, 0 * p[0], p[1] ** 2)),
    ],
)
def test_estimates_and_errors(extractor, arguments, quantity):
    fit, at, spread = reference()
    table = getattr(fit, f"extract_{extractor}")(*arguments, conf_int=True)
    assert_allclose(table["estimate"], np.ravel(quantity(*at)), atol=1e-10)
    assert_allclose(table["std_error"], delta_error(quantity, at, spread), rtol=2e-3, atol=1e-6)
    assert (table["lower"] <= table["estimate"] + 1e-12).all() and (table["estimate"] <= table["upper"] + 1e-12).all()


def test_repeatability_is_wald_on_the_log_ratio():
    fit, at, spread = reference()

    def ratio(phy, among, within, unique):
        return np.log(among**2 / (within**2 + unique**2))

    table, half = fit.extract_repeatability(prob=0.5), stats.norm.ppf(0.75) * delta_error(ratio, at, spread)
    assert list(table.index) == TRAITS and (table["method"] == "wald").all()
    assert_allclose(table[["R", "lower", "upper"]].T, special.expit(ratio(*at) + np.outer([0, -1, 1], half)), rtol=2e-3)


def test_correlations():
    fit, at, spread = reference()
    plain, wald = fit.extract_correlations(), fit.extract_correlations("unit_obs", conf_int=True)
    assert list(plain["tier"].unique()) == ["phy", "unit", "unit_obs"] and plain["lower"].isna().all()
    assert_allclose(plain["correlation"], np.concatenate([correlation(sigma) for sigma in sigmas(*at)]), atol=1e-10)
    z = np.arctanh(wald["correlation"])
    error = delta_error(lambda *p: np.arctanh(correlation(sigmas(*p)[2])), at, spread)
    assert_allclose(wald["upper"], np.tanh(z + 1.959964 * error), atol=1e-3)
    fisher = fit.extract_correlations("row", method="fisher-z")
    assert_allclose(fisher["lower"], np.tanh(z - 1.959964 / np.sqrt(48 - 3)), atol=1e-6)
    assert set(fit.extract_correlations("unit", conf_int=True)["interval_status"]) == {"fixed"}


def test_proportions_and_signal():
    fit, at, spread = reference()
    table, wide_table = fit.extract_proportions(conf_int=True, prob=0.2), fit.extract_proportions(format="wide")
    assert list(wide_table) == ["shared_phy", "unique_unit", "shared_unit_obs", "unique_unit_obs", "total_variance"]
    assert_allclose(table["variance"], np.column_stack(at).ravel() ** 2)
    assert_allclose(wide_table.iloc[:, :4], shares(*np.square(at)))
    assert_allclose(wide_table["total_variance"], np.square(at).sum(axis=0))
    error = delta_error(lambda *p: special.logit(shares(*np.square(p))), at, spread)
    expected = special.expit(special.logit(table["proportion"]) + stats.norm.ppf(0.6) * error)
    assert_allclose(table["upper"][error < 3], expected[error < 3], rtol=2e-3)
    signal = fit.extract_phylo_signal()
    assert list(signal) == ["H2", "C2_non", "Psi", "V_eta"]
    assert_allclose(signal["V_eta"], at[0] ** 2 + at[1] ** 2)


@pytest.mark.parametrize(("level", "group", "part"), [("phy", "g", 0), ("unit_obs", "row", 2)])
def test_scores_are_conditional_means(level, group, part):
    fit, at, spread = reference()
    levels = sorted(set(CELLS[group]))
    prior = related(KERNEL if level == "phy" else None, levels)

    def cross(*parts):
        return prior @ (dummies(CELLS[group]) * (Z @ parts[part])[:, None]).T

    def scores(*parts):
        total = covariance(*parts)
        return cross(*parts) @ np.linalg.solve(total, Y - Z @ least_squares(Y, Z, total)[0])

    found = fit.extract_ordination(level)
    assert list(found.scores.index) == list(map(str, levels)) and found["loadings"] is found.loadings
    assert_allclose(found.scores["LV1"], scores(*at), atol=1e-4)
    # The variance given the data, with the means integrated out, and then what the other parameters pass on.
    precision = np.linalg.inv(covariance(*at))
    precision -= precision @ Z @ np.linalg.solve(Z.T @ precision @ Z, Z.T @ precision)
    variance = np.diag(prior - cross(*at) @ precision @ cross(*at).T) + delta_error(scores, at, spread) ** 2
    assert_allclose(fit.extract_ordination(level, conf_int=True).scores["std_error"], np.sqrt(variance), rtol=0.06)


@pytest.mark.parametrize("rho", ["0.6", "NULL"])
def test_rho_splits_a_term_between_the_tree_and_the_rest(rho):
    fit = gllvm.fit(f"value ~ 0 + trait + phylo_latent(g, tree = tree, unique = TRUE, rho = {rho})", CELLS, env=ENV)
    shared, total = (np.diag(fit.extract_sigma("phylo", part)) for part in ("shared", "total"))
    expected = shares(fit.rho * total, (1 - fit.rho) * shared, (1 - fit.rho) * (total - shared))
    assert_allclose(fit.extract_phylo_signal().iloc[:, :3], expected)
    parts = fit.extract_proportions(format="wide")
    assert_allclose(parts["shared_phy"] + parts["unique_phy"], fit.rho)
    sigma, loadings = np.exp(fit.coef("sigma").item()), fit.extract_loadings().to_numpy()
    whole = related(KERNEL, CELLS["g"], fit.rho) * (Z @ fit.extract_sigma().to_numpy() @ Z.T) + sigma**2 * np.eye(
        len(Y)
    )
    cross = related(KERNEL, LABELS, fit.rho) @ (dummies(CELLS["g"]) * (Z @ loadings)).T
    assert_allclose(
        fit.extract_ordination().scores["LV1"], cross @ np.linalg.solve(whole, Y - Z @ fit.coef()), atol=1e-6
    )


def test_a_kernel_counts_at_its_own_scale():
    def proportions(scale):
        formula = "value ~ 0 + trait + kernel_indep(g, K = K, name = 'diet') + indep(0 + trait | row)"
        return gllvm.fit(formula, CELLS, env={"K": scale * KERNEL}).extract_proportions()

    pd.testing.assert_frame_equal(proportions(1), proportions(50), rtol=1e-4)
    assert proportions(1)["component"][0] == "unique_diet"


def test_full_counts_sigma_and_ordinary_bars():
    fit = gllvm.fit("value ~ 0 + trait + indep(0 + trait | g) + (1 | row)", CELLS)
    sigma, among = np.exp(fit.coef("sigma").item()), fit.extract_sigma(part="unique").to_numpy()
    row = fit.sds().query("group == 'row'")["estimate"].item()
    expected = shares(among, np.full(4, row**2), np.full(4, sigma**2))
    assert_allclose(fit.extract_proportions("full", "wide")[["unique_unit", "group_row", "link_residual"]], expected)
    assert_allclose(np.diag(fit.extract_sigma(link_residual="full")), among + sigma**2)
    assert_allclose(fit.extract_repeatability("full")["R"], among / (among + sigma**2))
    with pytest.raises(ValueError, match="link_residual='full'"):
        fit.extract_repeatability()


def test_repeatability_says_when_it_leaves_sigma_out():
    fit = gllvm.fit("value ~ 0 + trait + indep(0 + trait | g) + latent(0 + trait | row, unique = FALSE)", CELLS)
    with pytest.warns(gllvm.FitWarning, match="R is too high"):
        assert (fit.extract_repeatability()["R"] > fit.extract_repeatability("full")["R"]).all()


def test_a_variance_of_zero_has_an_interval_above_zero():
    frame = FRAME.assign(a=FRAME["a"] - FRAME.groupby("g")["a"].transform("mean"))
    table = gllvm.fit("traits(a:d) ~ 1 + indep(1 | g)", frame).extract_sigma(part="unique", conf_int=True)
    assert table["estimate"][0] < 1e-8 and table["lower"][0] == 0 and table["upper"][0] > 0.01


def test_profile_and_bootstrap_intervals():
    fit = gllvm.fit("traits(a, b) ~ 1 + dep(1 | row)", FRAME)
    r, count = FRAME["a"].corr(FRAME["b"]), len(FRAME)
    profile = fit.extract_correlations(method="profile").iloc[0]
    for end in (profile["lower"], profile["upper"]):  # the deviance of a bivariate normal's correlation
        deviance = count * np.log((1 - end * r) ** 2 / ((1 - end**2) * (1 - r**2)))
        assert deviance == pytest.approx(stats.chi2.ppf(0.95, 1), abs=0.02)
    variances = fit.extract_sigma(method="profile")[:2]
    ratio = variances["estimate"] / variances["upper"]
    assert_allclose(count * (ratio - 1 - np.log(ratio)), stats.chi2.ppf(0.95, 1), atol=0.02)
    bootstrap = fit.extract_correlations(method="bootstrap", n=100, seed=1).iloc[0]
    assert_allclose([bootstrap["lower"], bootstrap["upper"]], [profile["lower"], profile["upper"]], atol=0.1)


def test_one_bootstrap_serves_every_extractor():
    fit = gllvm.fit("traits(a:d) ~ 1 + latent(1 | row)", FRAME)
    replicates = fit.bootstrap(40)
    for extract in (fit.extract_sigma, fit.extract_communality, fit.extract_loadings):
        found, wald = extract(method=replicates), extract(conf_int=True)
        assert_allclose(found["estimate"], wald["estimate"])
        assert_allclose(found["std_error"], wald["std_error"], rtol=0.5)


def test_confint_knows_the_extractors_by_name():
    fit = reference()[0]
    for name, expected in {
        "H2": fit.extract_phylo_signal()["H2"],
        "repeatability": fit.extract_repeatability()["R"],
        "communality_unit_obs": fit.extract_communality("unit_obs"),
        "correlation_unit_obs": fit.extract_correlations("unit_obs")["correlation"],
        "loadings_phy": fit.extract_loadings("phy")["LV1"],
    }.items():
        assert_allclose(fit.confint(name, method="wald")["estimate"], expected)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda fit: fit.extract_sigma("units"), ValueError, "Did you mean 'unit'"),
        (lambda fit: fit.extract_sigma(part="share"), ValueError, "Did you mean 'shared'"),
        (lambda fit: fit.extract_sigma(link_residual=True), ValueError, "link_residual=True is not available"),
        (lambda fit: fit.extract_sigma(levels="phy"), TypeError, "no argument 'levels'"),
        (lambda fit: fit.extract_communality(conf_int=True, prob=95), ValueError, "between 0 and 1"),
        (lambda fit: fit.extract_communality(method="fisher-z"), ValueError, "not available"),
        (lambda fit: fit.extract_ordination("unit"), ValueError, "no latent factors.*phy"),
        (lambda fit: fit.extract_loadings("phy", "oblimin"), ValueError, "varimax"),
        (lambda fit: fit.extract_lv_effects("phy"), ValueError, "lv = ~ x"),
        (lambda fit: fit.extract_proportions(format="wide", conf_int=True), ValueError, "format='long'"),
    ],
)
def test_wrong_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(reference()[0])
