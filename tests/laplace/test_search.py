"""Starts, several maxima, and what a fit says when its maximum is not proper."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special

import drm
import gllvm
from drm.transfer import transfer

pytestmark = pytest.mark.filterwarnings("error::drm.FitWarning")


def grouped(seed=0, groups=30, each=6):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({"g": np.repeat(np.arange(groups), each), "x": rng.normal(3, 1, groups * each)})
    effects = rng.normal(size=(groups, 2))[data.g]
    return data.assign(y=effects[:, 0] + (1 + 0.5 * effects[:, 1]) * data.x + rng.normal(size=len(data)))


def test_the_higher_of_two_maxima_is_found_and_both_are_listed():
    """One factor, and two unrelated sets of traits for it to follow."""
    rng = np.random.default_rng(2)
    values = np.repeat(rng.normal(size=(300, 2)), 4, axis=1) + rng.normal(size=(300, 8)) * np.repeat([0.5, 0.6], 4)
    data = pd.DataFrame(values, columns=list("abcdefgh")).rename_axis("site").reset_index()
    formula = "traits(a, b, c, d, e, f, g, h) ~ 1 + latent(1 | site, d = 1, unique = TRUE)"
    best, other, *_ = gllvm.fit(formula, data).optima
    assert best.loglik > other.loglik + 1
    assert (best.extract_communality().to_numpy().ravel() > 0.5).tolist() == [True] * 4 + [False] * 4
    assert (other.extract_communality().to_numpy().ravel() > 0.5).tolist() == [False] * 4 + [True] * 4
    assert gllvm.fit(formula, data, start=other).loglik == pytest.approx(other.loglik)
    apart = [[each.loglik for each in gllvm.fit(formula, data, starts=6, n_jobs=jobs).optima] for jobs in (1, 2)]
    assert_allclose(*apart)


@pytest.mark.parametrize("formula", ["y ~ x + (1 + x | g)", "y ~ x + (1 + x || g)"])
def test_values_carry_between_the_parameters_of_likelihoods_and_priors(formula):
    fit = drm.fit(formula, grouped())
    linear, linked = fit.estimates.description, fit.model.description
    there = transfer(fit.estimates.values, linear, linked)
    back = transfer(there, linked, linear)
    assert_allclose(linked.blocks[0].covariance(there), linear.blocks[0].covariance(fit.estimates.values), atol=1e-10)
    assert_allclose(linear.blocks[0].covariance(back), linked.blocks[0].covariance(there), atol=1e-10)
    assert_allclose(back["b_mu"], fit.coef())


def test_starts_may_be_values_or_a_fit_of_another_model():
    data, formula = grouped(), "y ~ x + (1 + x | g)"
    fit = drm.fit(formula, data)
    for start in ({"sd_g": [2, 0.1], "b_mu": {"x": 4}}, drm.fit("y ~ 1 + (1 | g)", data, method="map")):
        assert drm.fit(formula, data, start=start).loglik == pytest.approx(fit.loglik, abs=1e-6)
    with pytest.raises(ValueError, match="Did you mean 'sd_g'"):
        drm.fit(formula, data, start={"sd_h": 1})
    with pytest.raises(ValueError, match="inside its range"):
        drm.fit(formula, data, start={"sd_g": -1})


@pytest.mark.parametrize("family", ["binomial", "poisson", "nbinom2"])
@pytest.mark.parametrize("random", ["", " + (1 | g)"])
def test_separation_names_its_term(family, random):
    rng = np.random.default_rng(1)
    data = grouped().assign(habitat=rng.choice(["bog", "fen", "wood"], 180), y=rng.integers(0, 2, 180))
    data.loc[data.habitat == "wood", "y"] = 0
    with pytest.warns(drm.FitWarning, match=r"Separation in mu: 'habitat\[wood\]' can"):
        drm.fit("y ~ x + habitat" + random, data, family=family)
    assert drm.fit("y ~ x + habitat" + random, data, family=family, method="map").converged


def test_separation_by_a_numeric_predictor():
    data = grouped()
    with pytest.warns(drm.FitWarning, match="Separation in mu: 'x'"):
        drm.fit("y ~ x", data.assign(y=data.x > 3), family="binomial")


def test_a_runaway_is_never_converged():
    rng = np.random.default_rng(0)
    eta = rng.normal(size=(60, 1)) * np.ones(6)
    data = pd.DataFrame(1 * (rng.random(eta.shape) < special.expit(eta)), columns=list("abcdef"))
    data = data.assign(b=data.a, site=data.index)
    formula = "traits(a, b, c, d, e, f) ~ 1 + latent(1 | site, d = 1)"
    with pytest.warns(drm.FitWarning, match="ran away"):
        assert not gllvm.fit(formula, data, family="binomial", method="ml").converged
    assert gllvm.fit(formula, data, family="binomial").converged


def test_a_variance_of_zero_is_an_ordinary_result():
    data = grouped()
    data["y"] -= data.groupby("g").y.transform("mean")
    fit = drm.fit("y ~ 1 + (1 | g)", data)
    assert fit.converged and fit.sds().estimate.item() < 1e-4
    assert fit.loglik == pytest.approx(drm.fit("y ~ 1", data).loglik)


def test_singular_curvature_spoils_only_the_errors_at_fault():
    data = grouped().assign(h=lambda frame: frame.g + 100)
    with pytest.warns(drm.FitWarning, match="cannot determine"):
        twice = drm.fit("y ~ x + (1 | g) + (1 | h)", data)
    assert_allclose(twice.coef_table().std_error, drm.fit("y ~ x + (1 | g)", data).coef_table().std_error, rtol=1e-4)
