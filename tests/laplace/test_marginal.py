"""The marginal likelihood's exact derivatives, and what it compiles, over generated models."""

import jax.monitoring
import numpy as np
import pandas as pd
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from numba.core import event

import drm
import gllvm
from drm.laplace.fitting import marginal_for

TREE = drm.random_tree(12, seed=1)


def frame(rows, seed=0):
    rng = np.random.default_rng(seed)
    g, h = rng.permutation(rows) % 12, rng.permutation(rows) % 7
    data = pd.DataFrame({"g": np.array(TREE.tips)[g], "h": h, "x": rng.normal(size=rows), "w": np.cos(g)})
    data["f"], data["t"] = rng.choice(list("abc"), rows), rng.integers(0, 6, rows)
    eta = 0.5 * data.x + rng.normal(0, 0.5, 12)[g] + rng.normal(0, 0.4, 7)[h]
    data["y"], data["y2"] = eta + rng.normal(size=rows), rng.normal(size=rows) - eta
    data["count"], data["score"] = rng.poisson(np.exp(eta + 1)), np.digitize(data.y, [-0.7, 0.2, 1])
    return data


def check_derivatives(marginal, seed):
    rng = np.random.default_rng(seed)
    theta, direction = rng.normal(0, 0.1, marginal.size), rng.normal(size=marginal.size)
    here, up, down = (marginal.at(theta + step * direction) for step in (0, 1e-5, -1e-5))
    for point in (here, up, down):
        marginal.differentiate(point, hessian=point is here)
    assert here.gradient @ direction == pytest.approx((up.value - down.value) / 2e-5, rel=1e-5, abs=1e-5)
    np.testing.assert_allclose(here.hessian @ direction, (up.gradient - down.gradient) / 2e-5, rtol=1e-4, atol=1e-4)
    np.testing.assert_allclose(here.sensitivity @ direction, (up.u - down.u) / 2e-5, rtol=1e-4, atol=1e-5)


RESPONSES = {"gaussian": "y", "student": "y", "nbinom2": "count", "cumulative_logit": "score"}
LOCATION = [
    "(1 | g)",
    "(1 + x | p | g)",
    "(1 + f | g)",
    "(0 + f || g)",
    "(1 + x + f || h)",
    "(1 | g) + (1 | h)",
    "(1 | g/f)",
    "phylo(1 + x | p | g, tree = TREE)",
    "phylo(1 | g, tree = TREE, rho = NULL)",
    "phylo(1 | g, tree = TREE, model = 'OU')",
    "ar1(1 | h, time = t)",
]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    family=st.sampled_from(list(RESPONSES)),
    fixed=st.sampled_from(["1", "x", "x * f", "poly(x, 2) + offset(w)"]),
    random=st.sampled_from(LOCATION),
    scale=st.sampled_from(["1", "x + f", "(1 | p | g)", "x + (1 | h)"]),
    model=st.booleans(),
    method=st.sampled_from(["ml", "reml", "map"]),
    rows=st.integers(60, 400),
)
def test_derivatives_equal_finite_differences(family, fixed, random, scale, model, method, rows):
    formulas = [f"{RESPONSES[family]} ~ {fixed} + {random}"]
    formulas += [f"sigma ~ {scale}"] * (family != "cumulative_logit")
    formulas += ["sd(g) ~ w"] * (model and random.startswith("(1 ") and "| g)" in random)
    try:
        description = drm.Model(drm.bf(*formulas), frame(rows, rows), family=family).description
    except drm.FormulaError:
        assume(False)
    check_derivatives(marginal_for(description, method), rows)


@pytest.mark.parametrize("method", ["ml", "reml", "map"])
@pytest.mark.parametrize(
    "family, terms",
    [
        ("gaussian", "latent(0 + trait | g, d = 2, unique = TRUE)"),
        ("gaussian", "phylo_dep(0 + trait | g, tree = TREE) + indep(0 + trait | g)"),
        ("poisson", "latent(0 + trait | g, d = 2, unique = FALSE, lv = ~ w)"),
        ("poisson", "phylo_latent(0 + trait | g, tree = TREE, d = 1, unique = TRUE, rho = NULL)"),
    ],
)
def test_derivatives_of_latent_factors(family, terms, method):
    rng = np.random.default_rng(3)
    data = pd.DataFrame({"g": np.repeat(TREE.tips, 6), "trait": np.tile(list("abcdef"), 12)})
    data["w"], data["value"] = np.repeat(rng.normal(size=12), 6), rng.poisson(4, 72)
    model = gllvm.Model(f"value ~ 0 + trait + {terms}", data, family=family, trait="trait", unit="g")
    check_derivatives(marginal_for(model.description, method), 0)


def test_other_formulas_and_sizes_compile_nothing():
    drm.fit("y ~ x + phylo(1 | g, tree = TREE)", frame(100)).coef_table()
    compilations = []
    jax.monitoring.register_event_duration_secs_listener(listener := lambda name, *_, **__: compilations.append(name))
    with event.install_recorder("numba:compile") as recorder:
        for rows, random in zip(range(90, 5000, 431), LOCATION):
            for method in ("ml", "reml"):
                formula = drm.bf(f"y ~ x * f + {random}", "sigma ~ x + (1 | t)")
                drm.fit(formula, frame(rows), method=method).coef_table()
    jax.monitoring.unregister_event_duration_listener(listener)
    assert not compilations
    assert not recorder.buffer
