"""The special algorithms equal the general one, and the general one equals automatic differentiation."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from threadpoolctl import threadpool_info

import drm
import gllvm
from drm.laplace import fitting, marginal
from drm.laplace.sufficient import FromReduced
from drm.threads import serial_blas

NAMES = list("abcdefgh")


def matrix(sites=400):
    rng = np.random.default_rng(0)
    depth = rng.normal(50, 5, sites)
    values = rng.normal(size=(sites, 2)) @ rng.normal(size=(2, 8)) + rng.normal(size=(sites, 8)) + 0.1 * depth[:, None]
    return pd.DataFrame(values * np.arange(1, 9), columns=NAMES).assign(depth=depth, site=range(sites))


@pytest.mark.parametrize("method", ["ml", "map"])
@pytest.mark.parametrize("term", ["latent(1 | site, d = 2, unique = TRUE)", "dep(1 | site)"])
def test_sufficient_statistics_change_nothing(term, method, monkeypatch):
    model = gllvm.Model(f"traits(all_of(NAMES)) ~ 1 + depth + {term}", matrix())
    quick = model.fit(method)
    monkeypatch.setattr(fitting, "reduce", lambda *_: None)
    plain = model.fit(method)
    assert isinstance(quick.estimates, FromReduced) and not isinstance(plain.estimates, FromReduced)
    assert quick.loglik == pytest.approx(plain.loglik, abs=1e-3 if method == "map" else 1e-6)
    assert_allclose(quick.vcov(), plain.vcov(), rtol=1e-3, atol=1e-9)
    assert_allclose(quick.extract_sigma(), plain.extract_sigma(), rtol=1e-3, atol=1e-3)
    bands = [fit.predict_parameters(matrix().head(3), "mu", conf_int=True) for fit in (quick, plain)]
    assert_allclose(bands[0].select_dtypes(float), bands[1].select_dtypes(float), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("change", ["missing", "sigma"])
def test_units_that_differ_are_not_reduced(change):
    data, formulas = matrix(), ["traits(all_of(NAMES)) ~ 1 + latent(1 | site, d = 2, unique = FALSE)"]
    if change == "missing":
        data.loc[3, "c"] = np.nan
    formulas.append("sigma ~ 0 + trait" + " + depth" * (change == "sigma"))
    assert not isinstance(gllvm.fit(drm.bf(*formulas), data).estimates, FromReduced)


def counts():
    rng = np.random.default_rng(1)
    return rng.poisson(np.exp(2 + rng.normal(size=(30, 2)) @ rng.normal(size=(2, 8))))


def fit_counts():
    data = pd.DataFrame(counts(), columns=NAMES).assign(site=range(30))
    return gllvm.fit("traits(all_of(NAMES)) ~ 1 + latent(1 | site, d = 2, unique = FALSE)", data, family="poisson")


def test_a_hessian_by_differences_gives_the_same_errors(monkeypatch):
    exact = fit_counts()
    monkeypatch.setattr(marginal, "EXACT_BYTES", 0)
    assert_allclose(fit_counts().coef_table().std_error, exact.coef_table().std_error, rtol=1e-3)


def test_errors_of_a_factor_model_equal_those_of_a_dense_laplace_likelihood():
    fit, y = fit_counts(), counts()
    loadings = fit.estimates.values["loadings_unit"].reshape(8, 2)
    turn = np.linalg.qr(loadings.T)[0]
    scores = fit.estimates.nodes["unit"] @ turn

    def loglik(theta):
        intercepts, triangular, u = theta[:8], jnp.insert(theta[8:], 1, 0.0).reshape(8, 2), scores
        for _ in range(3):
            eta = intercepts + u @ triangular.T
            curvature = jnp.eye(2) + jnp.einsum("ij,ja,jb->iab", jnp.exp(eta), triangular, triangular)
            value = (y * eta - jnp.exp(eta)).sum() - (u**2).sum() / 2 - jnp.linalg.slogdet(curvature)[1].sum() / 2
            u = u + jnp.linalg.solve(curvature, ((y - jnp.exp(eta)) @ triangular - u)[..., None])[..., 0]
        return value

    with jax.enable_x64(True):
        hessian = jax.jit(jax.hessian(loglik))(np.r_[fit.coef(), np.delete((loadings @ turn).ravel(), 1)])
    assert_allclose(fit.coef_table().std_error, np.sqrt(np.linalg.inv(-np.asarray(hessian)).diagonal()[:8]), rtol=1e-5)


def test_the_blas_has_one_thread_in_any_thread_and_gets_its_own_back():
    def counts():
        return [library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"]

    before, limited = counts(), serial_blas()(counts)
    with ThreadPoolExecutor(1) as pool:
        assert limited() == pool.submit(limited).result() == [1] * len(before)
    assert counts() == before
