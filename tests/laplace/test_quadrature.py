"""Adaptive quadrature against lme4, a plain grid and finite differences."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import drm
import gllvm
from drm.laplace.fitting import marginal_for

LME4 = json.loads(Path(__file__).with_name("quadrature.json").read_text())
BINARY = pd.DataFrame(LME4["data"])


def test_it_agrees_with_lme4():
    fit = drm.fit("y ~ x + (1 | g)", BINARY, family="binomial", quadrature=25)
    assert fit.converged and fit.loglik == pytest.approx(LME4["loglik"], abs=1e-6)
    assert_allclose(fit.coef(), LME4["coef"], atol=1e-4)
    assert_allclose(fit.coef_table().std_error, LME4["error"], rtol=1e-3)
    assert fit.sds().estimate.item() == pytest.approx(LME4["sd"], abs=1e-3)


def community():
    rng = np.random.default_rng(4)
    eta = rng.normal(size=(80, 2)) @ rng.normal(0, 0.8, (2, 8))
    return pd.DataFrame(1 * (rng.random(eta.shape) < special.expit(eta)), columns=list("abcdefgh"))


FACTORS = "traits(a, b, c, d, e, f, g, h) ~ 1 + latent(1 | site, d = 2)"


def test_laplace_error_is_the_gap_to_a_fine_grid():
    y = community()
    fit = gllvm.fit(FACTORS, y.assign(site=y.index), family="binomial")
    axis, values = np.linspace(-7, 7, 101), fit.estimates.values
    grid = np.stack(np.meshgrid(axis, axis), axis=-1).reshape(-1, 2)
    eta = values["b_mu"] + grid @ values["loadings_unit"].reshape(8, 2).T
    joint = y.to_numpy() @ eta.T - np.logaddexp(0, eta).sum(axis=1) + stats.norm.logpdf(grid).sum(axis=1)
    exact = (special.logsumexp(joint, axis=1) + 2 * np.log(axis[1] - axis[0])).sum()
    assert fit.laplace_error(21) == pytest.approx(fit.loglik - exact, abs=1e-5)


@pytest.mark.parametrize("points", [3, 15])
@pytest.mark.parametrize("method", ["ml", "map"])
@pytest.mark.parametrize("kind", ["factors", "uneven"])
def test_its_derivatives_equal_finite_differences(kind, method, points):
    if kind == "factors":
        model = gllvm.Model(FACTORS, community().rename_axis("site").reset_index(), family="binomial")
    else:  # units of two and of three effects
        model = drm.Model("y ~ x + (1 | a/g)", BINARY.assign(a=BINARY.g // 2), family="binomial")
    marginal = marginal_for(model.description, method, model.penalty, points)
    theta, direction = np.random.default_rng(0).normal(0, 0.3, (2, marginal.size))
    here, up, down = (marginal.at(theta + step * direction) for step in (0, 1e-5, -1e-5))
    for point in (here, up, down):
        marginal.differentiate(point)
    assert here.gradient @ direction == pytest.approx((up.value - down.value) / 2e-5, rel=1e-6)
    if points > 3:
        assert_allclose(here.hessian @ direction, (up.gradient - down.gradient) / 2e-5, atol=1e-4)


def test_it_refuses_effects_that_are_all_tied_together():
    with pytest.raises(ValueError, match="independent units"):
        drm.fit("y ~ (1 | g) + (1 | h)", BINARY.assign(h=BINARY.index % 7), family="binomial", quadrature=9)
