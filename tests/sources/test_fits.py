"""Fits with a tree or a mesh, against R's phylolm and a dense multivariate normal."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from dense_normal import assert_maximum, profiled
from numpy.testing import assert_allclose
from scipy import special

import drm

FOLDER = Path(__file__).parents[1] / "data"
PHYLOLM = json.loads((FOLDER / "phylolm.json").read_text())


@pytest.mark.parametrize("shape", ["ultrametric", "uneven"])
@pytest.mark.parametrize("model, option", [("lambda", "rho = NULL"), ("OUfixedRoot", "model = 'OU'")])
def test_lambda_and_ou_agree_with_phylolm(shape, model, option):
    case = PHYLOLM[shape]
    tree, known = drm.read_tree(FOLDER / case["tree"]), case[model]
    formula = drm.bf(f"y ~ x + phylo(1 | species, tree = tree, {option})", "sigma = 0")
    fit = drm.fit(formula, pd.read_csv(FOLDER / case["data"]), env={"tree": tree})
    parameter = fit.confint("rho_species" if model == "lambda" else "alpha_species", method="wald").estimate.item()
    time = case["height"] if model == "lambda" else -np.expm1(-2 * parameter * case["height"]) / (2 * parameter)
    assert fit.loglik == pytest.approx(known["loglik"], abs=1e-5)
    assert_allclose(fit.coef(), known["coefficients"], atol=1e-4)
    assert parameter == pytest.approx(known["parameter"], rel=1e-3)
    assert fit.sds().estimate.item() ** 2 == pytest.approx(known["sigma2"] * time, rel=1e-3)


def repeated(labels, covariance):
    rng = np.random.default_rng(0)
    at = np.repeat(np.arange(len(labels)), 4)
    y = 2 * rng.multivariate_normal(np.zeros(len(labels)), covariance)[at] + rng.normal(size=len(at))
    return pd.DataFrame({"g": np.array(labels)[at], "y": y}), np.ix_(at, at)


def assert_is_the_dense_maximum(fit, data, between):
    def loglik(sd, sigma):
        return profiled(data.y.to_numpy(), np.ones((len(data), 1)), sd**2 * between + sigma**2 * np.eye(len(data)))

    assert_maximum(fit, loglik, fit.sds().estimate.item(), np.exp(fit.coef("sigma").item()))


@pytest.mark.parametrize(
    "newick, shared",
    [
        ("((a:1,b:1,c:1):1,d:2):7;", [[2, 1, 1, 0], [1, 2, 1, 0], [1, 1, 2, 0], [0, 0, 0, 2]]),
        ("((a:0,b:0):2,(c:1,d:1e-12):1);", [[2, 2, 0, 0], [2, 2, 0, 0], [0, 0, 2, 1], [0, 0, 1, 1]]),
        (
            "((((a:1):1,b:0.5):0,c:1):1,(d:1,unseen:3):1);",
            np.array([[3, 1, 1, 0], [1, 1.5, 1, 0], [1, 1, 2, 0], [0, 0, 0, 2]]) / 2,
        ),
    ],
    ids=["polytomy and root edge", "zero branches", "single child, uneven, tip without data"],
)
def test_awkward_trees(newick, shared):
    covariance = np.array(shared) / 2
    data, rows = repeated(list("abcd"), covariance)
    fit = drm.fit("y ~ phylo(1 | g, tree = tree)", data, env={"tree": drm.read_tree(newick)})
    assert_is_the_dense_maximum(fit, data, covariance[rows])


def test_a_fine_mesh_nears_the_matern_field():
    xy = pd.DataFrame(np.random.default_rng(1).random((25, 2)))
    scaled = np.sqrt(8) / 0.6 * np.linalg.norm(xy.to_numpy()[:, None] - xy.to_numpy(), axis=-1) + 1e-12
    covariance = scaled * special.k1(scaled)
    data, rows = repeated(xy.index, covariance)
    mesh = drm.mesh(xy, max_edge=0.02, margin=1.0)
    fit = drm.fit("y ~ spatial(1 | g, mesh = mesh, range = 0.6)", data, env={"mesh": mesh})
    whole = fit.sds().estimate.item() ** 2 * covariance[rows] + np.exp(2 * fit.coef("sigma").item()) * np.eye(100)
    assert fit.loglik == pytest.approx(profiled(data.y.to_numpy(), np.ones((100, 1)), whole), abs=0.1)
