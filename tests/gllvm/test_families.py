"""Families, dispersions and offsets for each trait, and the variances that they add on the link scale."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import drm
import gllvm


def simulate(sites=90):
    rng = np.random.default_rng(1)
    x, z, effort = rng.normal(size=sites), rng.normal(size=sites), rng.uniform(1, 3, sites)
    eta, frame = 0.4 + 0.4 * x + 0.7 * z, {"site": np.arange(sites), "x": x, "effort": effort}
    mean, p = np.exp(eta), special.expit(eta)
    for k, loading in enumerate([0.9, -0.6, 0.4, 0.7]):
        frame[f"count{k}"] = rng.poisson(effort * np.exp(0.5 + 0.3 * x + loading * z + 0.4 * rng.normal(size=sites)))
        frame[f"seen{k}"] = rng.binomial(1, special.expit(0.3 * x + 2 * loading * z))
        frame[f"size{k}"] = np.exp(x + loading * z + 0.5 * rng.normal(size=sites))
    choices = np.argmax(np.column_stack([0 * z, z, -z]) + rng.gumbel(size=(sites, 3)), axis=1)
    return pd.DataFrame(frame).assign(
        gaussian=eta + 0.5 * rng.normal(size=sites),
        poisson=rng.poisson(mean),
        nbinom1=rng.negative_binomial(2 * mean, 0.4),
        nbinom2=rng.negative_binomial(2, 1 / (1 + mean)),
        gamma=rng.gamma(3, mean / 3),
        beta=rng.beta(8 * p, 8 * (1 - p)),
        student=eta + 0.5 * rng.standard_t(4, sites),
        binomial=rng.binomial(1, p),
        cumulative_probit=np.digitize(eta + rng.normal(size=sites), [-0.5, 0.5, 1.5]),
        multinomial=pd.Categorical.from_codes(choices, ["p", "q", "r"]),
    )


SITES = simulate()
FAMILIES = list(SITES.loc[:, "gaussian":])
MIXED = {name: name for name in FAMILIES}
COUNTS = SITES.filter(like="count").to_numpy()


def test_traits_without_shared_terms_are_separate_models():
    fit = gllvm.fit("traits(gaussian:multinomial) ~ 1 + x", SITES, family=MIXED)
    apart = [drm.fit(f"{name} ~ x", SITES, family=name) for name in FAMILIES]
    assert (fit.df, fit.nobs) == (sum(each.df for each in apart), 10 * len(SITES))
    assert fit.loglik == pytest.approx(sum(each.loglik for each in apart), abs=1e-5)


@pytest.mark.parametrize(("family", "formulas"), [("nbinom2", []), ("poisson", ["zi ~ 0 + trait"])])
def test_each_trait_has_its_own_dispersion_and_offset(family, formulas):
    formula = gllvm.bf("traits(count0, count1) ~ 1 + x + offset(log(effort), 2 * x)", *formulas)
    fit, rest = gllvm.fit(formula, SITES, family=family), ["zi ~ 1"] * len(formulas)
    apart = [
        drm.fit(drm.bf(f"{name} ~ x + offset({offset})", *rest), SITES, family=family)
        for name, offset in [("count0", "log(effort)"), ("count1", "2 * x")]
    ]
    assert fit.loglik == pytest.approx(sum(each.loglik for each in apart), abs=1e-5)
    assert_allclose(fit.extract_coefficients()["estimate"], np.concatenate([each.coef() for each in apart]), atol=1e-4)


@pytest.mark.parametrize("unique", [False, True])
def test_counts_with_a_random_row_effect_against_a_plain_laplace(unique):
    terms = "latent(1 | site, d = 1)" if unique else "(1 | site) + latent(1 | site, d = 1, unique = FALSE)"
    fit = gllvm.fit(f"traits(starts_with('count')) ~ 1 + x + offset(log(effort)) + {terms}", SITES, family="poisson")
    row = fit.sds().query("level == 'group'")["estimate"].sum()
    factor = np.column_stack(
        [fit.extract_loadings(), np.diag(fit.extract_sigma(part="unique") ** 0.5), np.full(4, row)]
    )
    fixed = np.column_stack([np.ones(len(SITES)), SITES["x"]]) @ fit.coef().to_numpy().reshape(2, 4)
    total, scores = 0.0, []
    for y, eta in zip(COUNTS, fixed + np.log(SITES[["effort"]].to_numpy())):
        u = optimize.root(
            lambda u, y=y, eta=eta: factor.T @ (y - np.exp(eta + factor @ u)) - u, np.zeros(6), tol=1e-12
        ).x
        mean = np.exp(eta + factor @ u)
        total += stats.poisson.logpmf(y, mean).sum() - u @ u / 2
        total -= np.linalg.slogdet(np.eye(6) + factor.T * mean @ factor)[1] / 2
        scores.append(u[0])
    assert (fit.df, fit.loglik) == (16 if unique else 13, pytest.approx(total, abs=1e-6))
    assert_allclose(fit.extract_ordination().scores["LV1"], scores, atol=1e-5)


def test_fixed_row_effects_leave_each_site_its_total():
    fit = gllvm.fit(
        "traits(starts_with('count')) ~ 1 + shared(factor(site))", SITES[COUNTS.any(axis=1)], family="poisson"
    )
    counts = COUNTS[COUNTS.any(axis=1)]
    expected = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / counts.sum()
    assert fit.loglik == pytest.approx(stats.poisson.logpmf(counts, expected).sum())


@pytest.mark.parametrize("term", ["latent(1 | site, d = 1)", "latent(1 | site, unique = FALSE)", "dep(1 | site)"])
@pytest.mark.parametrize("first", ["lognormal", "gaussian"])
def test_lognormal_traits_are_gaussian_in_their_logs(term, first):
    logs = SITES.assign(**np.log(SITES.filter(like="size")))
    data = SITES if first == "lognormal" else SITES.assign(size0=logs["size0"])
    family = {"size0": first, **dict.fromkeys(["size1", "size2", "size3"], "lognormal")}
    formula = f"traits(size0:size0, size1, size2, size3) ~ 1 + x + {term}"
    fit, plain = gllvm.fit(formula, data, family=family), gllvm.fit(formula, logs)
    jacobian = logs[[name for name in family if family[name] == "lognormal"]].to_numpy().sum()
    assert (fit.df, fit.loglik) == (plain.df, pytest.approx(plain.loglik - jacobian, abs=1e-5))
    assert_allclose(fit.extract_sigma(), plain.extract_sigma(), atol=1e-4)


@cache
def mixed():
    return gllvm.fit("traits(gaussian:multinomial) ~ 1 + x + latent(1 | site, unique = FALSE)", SITES, family=MIXED)


def test_link_residuals():
    fit = mixed()
    sigma = {term[6:-1]: np.exp(value) for term, value in fit.coef("sigma").items()}
    mu, nu = fit.predict().groupby("trait").mean(), 2 + np.exp(fit.coef("nu").item())
    precision = {name: value**-2 for name, value in sigma.items()}
    expected = {
        "gaussian": 0,
        "poisson": np.log1p(1 / mu["poisson"]),
        "nbinom1": np.log1p((1 + sigma["nbinom1"] ** 2) / mu["nbinom1"]),
        "nbinom2": special.polygamma(1, precision["nbinom2"]),
        "gamma": special.polygamma(1, precision["gamma"]),
        "beta": special.polygamma(1, precision["beta"] * np.array([mu["beta"], 1 - mu["beta"]])).sum(),
        "student": sigma["student"] ** 2 * nu / (nu - 2),
        "binomial": np.pi**2 / 3,
        "cumulative_probit": 1,
        "multinomial[q]": np.pi**2 / 3,
        "multinomial[r]": np.pi**2 / 3,
    }
    added = np.diag(list(expected.values()))
    added[-1, -2] = added[-2, -1] = np.pi**2 / 6
    shared = fit.extract_sigma(link_residual="none")
    assert list(shared) == list(expected)
    assert_allclose(fit.extract_sigma() - shared, added, atol=1e-6)
    assert_allclose(fit.extract_communality(), np.diag(shared) / np.diag(shared + added), atol=1e-6)
    assert_allclose(
        fit.extract_proportions().query("component == 'link_residual'")["variance"], np.diag(added), atol=1e-6
    )


def test_intervals_carry_the_uncertainty_of_the_dispersion():
    fit = mixed()

    def communality(values):
        loading = fit.levels["unit"].loadings(values)[..., FAMILIES.index("gamma"), :]
        log_sigma = values["b_sigma"][..., [fit.coef("sigma").index.get_loc("trait[gamma]")]]
        return loading**2 / (loading**2 + special.polygamma(1, np.exp(-2 * log_sigma)))

    found = fit.extract_communality(conf_int=True).set_index("trait").loc["gamma"]
    assert_allclose(found, np.ravel(fit.estimates.summarise(communality, 0.95, "proportion")), rtol=1e-4)


@pytest.mark.parametrize(
    ("formula", "family", "method"),
    [
        ("traits(starts_with('seen')) ~ 1 + latent(1 | site)", "binomial", "map"),
        ("traits(seen0, seen1, cumulative_probit) ~ 1 + latent(1 | site)", "cumulative_logit", "map"),
        ("traits(starts_with('seen')) ~ 1 + (1 | site)", "binomial", "ml"),
        ("traits(starts_with('count')) ~ 1 + latent(1 | site)", "poisson", "ml"),
        (
            "traits(a = cbind(count0, count1), b = cbind(count2, 9), c = cbind(count3, 9)) ~ 1 + latent(site)",
            "binomial",
            "ml",
        ),
    ],
)
def test_the_default_method(formula, family, method):
    fit = gllvm.fit(formula, SITES, family=family)
    assert fit.method == method and fit.converged
    assert ("MAP is the default here" in str(fit.summary())) == (method == "map")


def test_presences_have_no_unique_variance_and_ml_is_still_there():
    fit = gllvm.fit("traits(starts_with('seen')) ~ 1 + latent(1 | site)", SITES, family="binomial", method="ml")
    assert (fit.method, fit.df) == ("ml", 8) and not fit.extract_sigma(part="unique").any()
    assert "MAP is the default" not in str(fit.summary())


def test_a_saved_fit_keeps_its_families_patterns_and_column_data(tmp_path):
    family = {"count0": "poisson", "count1": "nbinom2", "seen0": drm.families.binomial(link="probit"), "size0": "gamma"}
    kinds = pd.DataFrame({"kind": list("ppqq")}, list(family))
    env = {"names": list(family), "pattern": pd.DataFrame({"f": [np.nan, np.nan, 1, np.nan]}, list(family))}
    formula = "traits(all_of(names)) ~ 1 + x:kind + latent(1 | site, unique = FALSE, loadings = pattern)"
    fit = gllvm.fit(formula, SITES, family=family, column_data=kinds, env=env)
    fit.save(tmp_path / "fit.nc")
    loaded = gllvm.load(tmp_path / "fit.nc")
    pd.testing.assert_frame_equal(loaded.extract_communality(conf_int=True), fit.extract_communality(conf_int=True))
    pd.testing.assert_frame_equal(loaded.extract_coefficients(), fit.extract_coefficients())
