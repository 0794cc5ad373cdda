"""Rotations against R's, and what every orientation must leave unchanged."""

import json
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from dense_normal import covariance_of_estimates, delta_error
from numpy.testing import assert_allclose
from scipy import stats

import gllvm
from gllvm.rotation import ROTATIONS, follow, orient

CASES = json.loads(Path(__file__).with_name("rotations.json").read_text())
PLANTS = gllvm.datasets.morphology().plants
Y = PLANTS.iloc[:, 2:]


@cache
def fitted():
    return gllvm.fit("traits(leaf_area:root_depth) ~ 1 + latent(1 | species, d = 2)", PLANTS)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("rotation", ["varimax", "promax"])
def test_against_r(case, rotation):
    loadings, expected = np.array(case["loadings"]), np.array(case[rotation])
    expected = (expected * np.sign(expected.sum(axis=0)))[:, np.argsort(-(expected**2).sum(axis=0))]
    assert_allclose(loadings @ orient(loadings, rotation), expected, atol=1e-6)


@pytest.mark.parametrize("rotation", ROTATIONS)
def test_the_result_does_not_depend_on_the_orientation_given(rotation):
    loadings = np.array(CASES[1]["loadings"])
    turned = loadings @ stats.ortho_group.rvs(3, 5, random_state=0)
    estimate = loadings @ orient(loadings, rotation)
    assert_allclose(turned[0] @ orient(turned[0], rotation), estimate, atol=1e-9)
    assert_allclose(turned @ follow(turned, estimate, rotation), [estimate] * 5, atol=1e-9)


@pytest.mark.parametrize("rotation", ROTATIONS)
def test_scores_times_loadings_and_sigma_are_kept(rotation):
    fit = fitted()
    found, shared = fit.extract_ordination(rotation=rotation), fit.extract_sigma(part="shared")
    total = fit.extract_sigma() + np.diag(1e-6 * Y.var())
    assert_allclose(found.loadings @ found.correlations @ found.loadings.T, shared, atol=1e-10)
    assert_allclose(
        found.scores @ found.loadings.T, (Y - fit.coef().to_numpy()) @ np.linalg.solve(total, shared), atol=1e-6
    )
    assert_allclose(np.diag(found.correlations), 1)
    assert np.allclose(found.correlations, np.eye(2)) == (rotation != "promax")


def test_unrotated_loadings_are_triangular():
    loadings = fitted().extract_loadings().to_numpy()
    assert loadings[0, 1] == 0 and loadings[0, 0] > 0 and loadings[1, 1] > 0


@pytest.mark.parametrize("rotation", ROTATIONS)
def test_errors_include_the_rotation(rotation):
    fit, free = fitted(), np.tril_indices(6, 0, 2)
    centred, stabiliser = (Y - Y.mean()).to_numpy(), 1e-6 * Y.var().to_numpy()

    def filled(entries):
        loadings = np.zeros((6, 2))
        loadings[free] = entries
        return loadings

    def loglik(entries, sds):
        sigma = filled(entries) @ filled(entries).T + np.diag(sds**2 + stabiliser)
        return stats.multivariate_normal.logpdf(centred, cov=sigma).sum()

    at = fit.extract_loadings().to_numpy()[free], np.sqrt(fit.extract_sigma(part="unique").to_numpy())
    expected = delta_error(
        lambda e, _: filled(e) @ orient(filled(e), rotation), at, covariance_of_estimates(loglik, at)
    )
    assert_allclose(fit.extract_loadings(rotation=rotation, conf_int=True)["std_error"], expected, rtol=2e-3, atol=1e-8)
