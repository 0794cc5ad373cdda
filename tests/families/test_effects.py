"""Every family, with an ordinary and a structured effect in each of its dpars, against a dense Laplace likelihood."""

import jax
import numpy as np
import pandas as pd
import pytest
from families.table import ROWS

import drm

pytestmark = pytest.mark.filterwarnings("ignore::drm.FitWarning")
GROUPS, EACH, STEP = 10, 40, 1e-3
TREE = drm.random_tree(GROUPS, seed=2)
GROUP = np.repeat(np.arange(GROUPS), EACH)
TERMS = {"(1 | g)": np.eye(GROUPS), "phylo(1 | g, tree = TREE)": TREE.covariance().to_numpy()}


def simulate(row, dpar, rng):
    family, eta = row.family, row.predictors(shape=GROUP.shape)
    eta[dpar] = eta[dpar] + np.linspace(-0.5, 0.5, GROUPS)[GROUP]
    if dpar == "zi":  # extra zeros can be told from sampled ones only where counts are large
        eta["mu"] = eta["mu"] + 2
    constants = {name: np.full(len(GROUP), value * name.startswith("trials")) for name, value in row.constants.items()}
    y = family.sample(rng, eta, constants).reshape(len(GROUP), -1)
    data, sides = pd.DataFrame({"g": np.array(TREE.tips)[GROUP]}), []
    for at, column in enumerate(family.columns[: family.responses]):
        data[column], trials = y[:, at], constants.get(column.replace("y", "trials"))
        data[f"{column}_failed"] = 0 if trials is None else trials - y[:, at]
        sides.append(column if trials is None else f"cbind({column}, {column}_failed)")
    if family.name == "multinomial":
        data["y"] = pd.Categorical.from_codes(data.y.astype(int), ["low", "mid", "high"])
    return data, sides


def formulas(family, sides, dpar, term):
    if family.name == "multinomial":
        return ["y ~ 1", f"{dpar} ~ {term}"]
    means = [f"{name} = {side} ~ {term if name == dpar else 1}" for name, side in zip(family.locations, sides)]
    return means + [f"{dpar} ~ {term}"] * (dpar not in family.locations)


def dense_laplace(fit, dpar, kernel, density):
    description, values = fit.estimates.description, fit.estimates.values
    fixed, root = description.predictors(values, {}), fit.sds().estimate.item() * np.linalg.cholesky(kernel)
    (response,), u = description.responses, np.zeros(GROUPS)
    y = response.family.prepare(response.y)

    def by_group(effects):
        eta = response.predictors(fixed | {dpar: fixed[dpar] + effects[GROUP]}, values)
        own = dict(zip(response.family.kernel.predictors, map(eta.get, response.family.predictors)))
        with jax.enable_x64(True):
            return np.bincount(GROUP, density(y, own))

    for _ in range(30):
        down, here, up = (by_group(root @ u + shift) for shift in (-STEP, 0, STEP))
        curvature = np.eye(GROUPS) - root.T * ((up - 2 * here + down) / STEP**2) @ root
        step = np.linalg.solve(curvature, root.T @ (up - down) / (2 * STEP) - u)
        if np.abs(step).max() < 1e-8:
            break
        u += step.clip(-0.3, 0.3)
    return here.sum() - u @ u / 2 - np.linalg.slogdet(curvature)[1] / 2


@pytest.mark.parametrize("row", [r for r in ROWS if r.label != "gaussian_by_variance"], ids=lambda row: row.label)
def test_each_dpar_takes_effects(row):
    rng = np.random.default_rng(0)
    density = jax.jit(row.family.kernel.log_density, compiler_options={"xla_backend_optimization_level": 0})
    for dpar in row.family.dpars:
        data, sides = simulate(row, dpar, rng)
        for term, kernel in TERMS.items():
            fit = drm.fit(drm.bf(*formulas(row.family, sides, dpar, term)), data, family=row.family)
            assert fit.converged, (dpar, term)
            assert fit.loglik == pytest.approx(dense_laplace(fit, dpar, kernel, density), abs=1e-4), (dpar, term)
