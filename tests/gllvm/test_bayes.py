"""A phylogenetic latent model by MAP and by NUTS: through ArviZ, and back to the simulated covariances."""

from functools import cache
from itertools import product

import arviz as az
import numpy as np
import pandas as pd
import pytest
from dense_normal import root
from numpy.testing import assert_allclose

import drm
import gllvm
from gllvm.rotation import orient

TREE, TRAITS = drm.random_tree(100, seed=1), list("abcde")
LOADINGS = np.array([[1.0, 0], [0.8, 0.4], [-0.6, 0.7], [0.2, -0.9], [0.7, 0.7]])
TRUTH = {"phy": LOADINGS @ LOADINGS.T, "unit": np.diag([0.2, 0.3, 0.2, 0.4, 0.3])}


def simulate():
    rng = np.random.default_rng(0)
    y = (
        root(TREE.covariance()) @ rng.normal(size=(100, 2)) @ LOADINGS.T
        + rng.normal(size=(100, 5)) @ TRUTH["unit"] ** 0.5
    )
    return pd.DataFrame(y, columns=TRAITS).assign(species=TREE.tips)


PLANTS = simulate()


@cache
def fitted(method):
    options = {"chains": 2, "draws": 900, "tune": 200, "seed": 1, "progress": False} if method == "nuts" else {}
    formula = "traits(a:e) ~ 1 + phylo_latent(species, tree = tree, d = 2) + indep(1 | species)"
    return gllvm.fit(formula, PLANTS, env={"tree": TREE}, method=method, **options)


@pytest.fixture(params=["map", "nuts"])
def fit(request):
    return fitted(request.param)


def test_arviz_recovers_the_covariances(fit):
    for level, truth in TRUTH.items():
        table = az.summary(fit.idata, var_names=[f"Sigma_{level}"], kind="stats", round_to="none")
        assert table.index[1] == f"Sigma_{level}[a, b]"
        assert (np.abs(table["mean"] - truth.ravel()) <= 3 * table["sd"]).all()
        assert (table["sd"] < 0.4).all()
        assert_allclose(fit.extract_sigma(level), truth, atol=0.4 * truth.max())


def test_the_loadings_are_aligned_and_give_sigma(fit):
    loadings, sigma = (fit.idata.posterior[f"{name}_phy"].to_numpy() for name in ("loadings", "Sigma"))
    assert_allclose(loadings @ loadings.mT, sigma, atol=1e-10)
    assert_allclose(loadings.mean(axis=(0, 1)), fit.extract_loadings("phy"), atol=0.06)
    assert az.summary(fit.idata, var_names=["loadings_phy"], round_to="none")["r_hat"].fillna(1).max() < 1.03


def test_extractors_are_quantiles_of_the_draws():
    fit = fitted("nuts")
    phy, unit = (fit.idata.posterior[f"Sigma_{level}"].to_numpy().reshape(-1, 5, 5) for level in TRUTH)
    variances, (i, j) = phy.diagonal(axis1=1, axis2=2), np.triu_indices(5, 1)
    for table, draws in [
        (fit.extract_sigma("phy", conf_int=True), np.hstack([variances, phy[:, i, j]])),
        (fit.extract_correlations("phy", conf_int=True), phy[:, i, j] / np.sqrt(variances[:, i] * variances[:, j])),
        (fit.extract_phylo_signal(conf_int=True)[::3], variances / (variances + unit.diagonal(axis1=1, axis2=2))),
    ]:
        found = table.rename(columns={"correlation": "estimate"})[["lower", "estimate", "upper"]]
        assert_allclose(found.T, np.quantile(draws, [0.025, 0.5, 0.975], axis=0))
    with pytest.raises(ValueError, match="posterior"):
        fit.extract_communality(method="profile")


def test_each_draw_is_rotated():
    fit = fitted("nuts")
    draws = fit.idata.posterior["loadings_phy"].to_numpy().reshape(-1, 5, 2)
    table = fit.extract_loadings("phy", "varimax", conf_int=True)
    centre, rotated = table["estimate"].to_numpy().reshape(5, 2), []
    for draw in draws:
        own = draw @ orient(draw, "varimax")
        choices = [own[:, order] * signs for order in ([0, 1], [1, 0]) for signs in product([1, -1], repeat=2)]
        rotated.append(min(choices, key=lambda each: ((each - centre) ** 2).sum()).ravel())
    assert_allclose(table[["lower", "upper"]].T, np.quantile(rotated, [0.025, 0.975], axis=0), atol=0.01)


def test_sampled_scores_and_loadings_agree_with_the_mode():
    sampled, mode = (fitted(m).extract_ordination(conf_int=True) for m in ("nuts", "map"))
    for part in ("scores", "loadings"):
        assert (np.abs(sampled[part]["estimate"] - mode[part]["estimate"]) <= mode[part]["std_error"]).all()
        assert_allclose(sampled[part]["std_error"], mode[part]["std_error"], rtol=0.35)


def test_every_table_and_the_summary(fit):
    assert np.isfinite(fit.extract_proportions(conf_int=True)[["lower", "upper"]]).all(axis=None)
    assert_allclose(fit.extract_coefficients()[["estimate", "std_error"]], fit.coef_table()[["estimate", "std_error"]])
    assert list(fit.summary()["Loadings"].index) == TRAITS


def test_saving_keeps_the_extractors(fit, tmp_path):
    fit.save(tmp_path / "fit.nc")
    loaded = drm.load(tmp_path / "fit.nc")
    pd.testing.assert_frame_equal(loaded.extract_sigma("phy", conf_int=True), fit.extract_sigma("phy", conf_int=True))
    pd.testing.assert_frame_equal(loaded.extract_ordination().scores, fit.extract_ordination().scores)
