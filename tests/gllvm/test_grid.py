"""Every keyword against a dense multivariate normal: the likelihood at the reported estimates, and its maximum."""

import numpy as np
import pandas as pd
import pytest
from dense_normal import assert_maximum, dummies, profiled, related, root
from numpy.testing import assert_allclose
from stacked import TRAITS, long, sources, wide

import drm
import gllvm

ENV, SOURCES = sources([f"g{k:02}" for k in range(14)])
CELLS = long(wide(kernel=SOURCES["phylo_"][1]), missing=5)
Y, Z = CELLS["value"].to_numpy(), dummies(CELLS["trait"])
SLOPES = np.repeat(Z, 2, axis=1) * np.tile(np.column_stack([np.ones(len(Y)), CELLS["x"]]), 4)
LEVELS = {"": "unit", "phylo_": "phy", "animal_": "phy", "kernel_": "kernel", "spatial_": "spatial"}

# The keyword, its options, the free entries of a square root of the shared part, the kind of diagonal, and the df.
NONE, FULL = np.zeros((4, 1)), np.ones((4, 4))
MODES = {
    "indep": ("indep", "", NONE, "own", 4),
    "unique": ("unique", "", NONE, "own", 4),
    "common": ("indep", ", common = TRUE", NONE, "common", 1),
    "scalar": ("scalar", "", NONE, "common", 1),
    "dep": ("dep", "", FULL, None, 10),
    "latent": ("latent", ", d = 2, unique = FALSE", FULL[:, :2], None, 7),
    "latent and unique": ("latent", ", d = 1, unique = TRUE", FULL[:, :1], "own", 8),
    "latent and common": ("latent", ", d = 1, common = TRUE", FULL[:, :1], "common", 5),
}


def fitted(terms, data=CELLS, **options):
    return gllvm.fit(f"value ~ 0 + trait + {terms}", data, env=ENV | options.pop("env", {}), starts=1, **options)


def sigma(fit):
    return np.exp(fit.coef("sigma")["Intercept"])


def shared_root(fit, level, rank):
    return root(fit.extract_sigma(level, "shared"))[:, -rank:]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("source", "rho"),
    [*((source, 1.0) for source in SOURCES), ("phylo_", 0.6), ("animal_", 0.0), ("kernel_", None), ("phylo_", None)],
)
def test_each_cell_of_the_grid(source, rho, mode):
    (argument, kernel), (keyword, options, free, diagonal, df) = SOURCES[source], MODES[mode]
    options += "" if rho == 1 else f", rho = {'NULL' if rho is None else rho}"
    fit, level = fitted(f"{source}{keyword}(0 + trait | g{argument}{options})"), LEVELS[source]
    assert (fit.df, fit.nobs) == (4 + 1 + df + (rho is None), len(Y))

    def covariance(loadings, sds):
        unique = {"own": sds**2, "common": np.full(4, sds[0] ** 2), None: np.zeros(4)}[diagonal]
        return (loadings * free) @ (loadings * free).T + np.diag(unique)

    def loglik(loadings, sds, residual, angle):
        between = related(kernel, CELLS["g"], np.sin(angle) ** 2 if rho is None else rho)
        return profiled(Y, Z, between * (Z @ covariance(loadings, sds) @ Z.T) + residual**2 * np.eye(len(Y)))

    parts = shared_root(fit, level, free.shape[1]), np.sqrt(fit.extract_sigma(level, "unique").to_numpy())
    assert_allclose(fit.extract_sigma(level), covariance(*parts), atol=1e-10)
    assert_maximum(fit, loglik, *parts, sigma(fit), np.arcsin(np.sqrt(fit.rho if source else 1.0)))


@pytest.mark.parametrize(
    ("term", "free", "df"),
    [
        ("dep(1 + x | g)", np.ones((8, 8)), 36),
        ("dep(1 + x || g)", np.tile(np.eye(2), (4, 4)), 20),
        ("indep(1 + x | g)", np.kron(np.eye(4), np.ones((2, 2))), 12),
        ("indep(0 + trait + trait:x || g)", np.eye(8), 8),
        ("phylo_indep(1 + x | g, tree = tree)", np.kron(np.eye(4), np.ones((2, 2))), 12),
    ],
)
def test_slopes_in_a_keyword(term, free, df):
    fit, between = fitted(term), related(SOURCES["phylo_"][1] if "phylo" in term else None, CELLS["g"])
    total = fit.extract_sigma()
    assert fit.df == 5 + df
    assert list(total.index[:3]) == ["a", "a:x", "b"]
    assert not total.to_numpy()[free == 0].any()
    assert_allclose(fit.extract_sigma(part="unique"), np.diag(total) * ("indep" in term))

    def loglik(factor, residual):
        covariance = factor @ factor.T * free
        return profiled(Y, Z, between * (SLOPES @ covariance @ SLOPES.T) + residual**2 * np.eye(len(Y)))

    assert_maximum(fit, loglik, root(total), sigma(fit))


@pytest.mark.parametrize(("bar", "free"), [("|", np.ones((8, 1))), ("||", np.tile(np.eye(2), (4, 1)))])
def test_slopes_on_factors(bar, free):
    fit = fitted(f"latent(1 + x {bar} g, d = 1, unique = FALSE)")
    loadings = fit.extract_loadings().to_numpy()
    assert fit.df == 5 + 8 and not loadings[free == 0].any()

    def loglik(loadings, residual):
        moved = SLOPES @ (loadings * free)
        return profiled(Y, Z, related(None, CELLS["g"]) * (moved @ moved.T) + residual**2 * np.eye(len(Y)))

    assert_maximum(fit, loglik, loadings, sigma(fit))


@pytest.mark.parametrize("method", ["ml", "reml"])
def test_three_levels_and_an_ordinary_bar(method):
    cells = CELLS.assign(batch=CELLS["row"] % 5)
    terms = "phylo_latent(g, tree = tree) + indep(0 + trait | g) + latent(0 + trait | row, d = 1) + (1 | batch)"
    fit = fitted(terms, cells, method=method)
    assert list(fit.levels) == ["phy", "unit", "unit_obs"] and fit.df == 4 + 4 + 4 + 8 + 1
    stabiliser = np.diag((1e-3 * cells.groupby("trait")["value"].transform("std")) ** 2)

    def loglik(phy, among, within, unique, batch):
        covariance = related(SOURCES["phylo_"][1], cells["g"]) * (Z @ phy @ phy.T @ Z.T)
        covariance += related(None, cells["g"]) * (Z * among**2 @ Z.T) + related(None, cells["batch"]) * batch**2
        covariance += related(None, cells["row"]) * (Z @ (within @ within.T + np.diag(unique**2)) @ Z.T)
        return profiled(Y, Z, covariance + stabiliser, method == "reml")

    among, unique = (np.sqrt(fit.extract_sigma(level, "unique")) for level in ("unit", "unit_obs"))
    batch = fit.sds().query("group == 'batch'")["estimate"].item()
    assert_maximum(fit, loglik, fit.extract_loadings("phy"), among, fit.extract_loadings("unit_obs"), unique, batch)


def test_dep_with_one_row_each_is_the_sample_covariance():
    frame = wide()
    fit = gllvm.fit("traits(a, b, c, d) ~ 1 + dep(1 | row)", frame)
    assert fit.df == 4 + 10
    assert_allclose(fit.extract_sigma() + np.diag(1e-6 * frame[TRAITS].var()), frame[TRAITS].cov(ddof=0), atol=1e-5)
    assert "sigma is fixed at 0.001 of each trait's SD" in " ".join(str(fit.summary()).split())


def test_a_formula_for_sigma():
    fit = gllvm.fit(drm.bf("value ~ 0 + trait + latent(0 + trait | row)", "sigma ~ 0 + trait + x"), CELLS)
    design = np.column_stack([Z, CELLS["x"]])

    def loglik(loadings, gamma):
        shared = related(None, CELLS["row"]) * (Z @ loadings @ loadings.T @ Z.T)
        return profiled(Y, Z, shared + np.diag(np.exp(2 * design @ gamma)))

    assert fit.df == 4 + 4 + 5
    assert_maximum(fit, loglik, fit.extract_loadings(), fit.coef("sigma"))


def test_no_residual_beside_a_tree():
    cells = CELLS[CELLS["row"] % 3 == 0]
    fit = gllvm.fit(drm.bf("value ~ 0 + trait + phylo_indep(g, tree = tree)", "sigma = 0"), cells, env=ENV)
    y, z, between = cells["value"].to_numpy(), dummies(cells["trait"]), related(SOURCES["phylo_"][1], cells["g"])
    sds = np.sqrt(fit.extract_sigma(part="unique"))
    assert_maximum(fit, lambda sds: profiled(y, z, between * (z * sds**2 @ z.T)), sds, tolerance=1e-5)


def test_a_field_on_a_mesh():
    mesh = drm.mesh(ENV["xy"])
    cells = CELLS.assign(value=CELLS["value"] + 6 * (Z @ [1, -1, 2, 1]) * ENV["xy"]["x"][CELLS["g"]].to_numpy())
    fit = fitted("spatial_latent(0 + trait | g, mesh = m, unique = FALSE)", cells, env={"m": mesh})
    mass, stiffness = mesh.elements()
    projection, estimates = mesh.project(ENV["xy"].to_numpy()).toarray(), fit.confint("range_spatial", method="wald")
    kappa2 = 8 / (estimates["estimate"].item() / mesh.scale) ** 2  # the mesh measures distance in units of its scale
    operator = kappa2 * np.diag(mass) + stiffness.toarray()
    kernel = projection @ np.linalg.solve(operator / mass @ operator / (4 * np.pi * kappa2), projection.T)
    between = related(pd.DataFrame(kernel, ENV["xy"].index, ENV["xy"].index), CELLS["g"])

    def loglik(loadings, residual):
        return profiled(
            cells["value"].to_numpy(), Z, between * (Z @ loadings @ loadings.T @ Z.T) + residual**2 * np.eye(len(Y))
        )

    assert fit.df == 4 + 4 + 1 + 1
    assert_maximum(fit, loglik, fit.extract_loadings(), sigma(fit))


def test_a_series_of_factors():
    cells = CELLS.assign(year=CELLS["row"] % 3)
    fit = fitted("ar1_latent(0 + trait | g, time = year)", cells)
    shape = fit.levels["ar1"].block.shape.name
    lags = np.abs(np.subtract.outer(*[cells["year"].to_numpy()] * 2))

    def loglik(loadings, residual, phi):
        between = related(None, cells["g"]) * np.tanh(phi) ** lags
        return profiled(Y, Z, between * (Z @ loadings @ loadings.T @ Z.T) + residual**2 * np.eye(len(Y)))

    phi = np.arctanh(fit.confint(shape, method="wald")["estimate"].item())
    assert_maximum(fit, loglik, fit.extract_loadings(), sigma(fit), phi)


@pytest.mark.parametrize("innovation", [True, False])
def test_predictors_of_the_scores(innovation):
    cells = CELLS.assign(w=CELLS["z"] ** 2, v=CELLS["z"].abs() ** 0.5)
    fit = fitted(f"latent(0 + trait | g, d = 2, unique = FALSE, lv = ~ z + w + v, innovation = {innovation})", cells)
    assert fit.df == 4 + 1 + 8 + 6 - (1 if innovation else 4)

    def loglik(loadings, alpha, residual):
        mean = ((Z @ loadings) * (cells[["z", "w", "v"]].to_numpy() @ alpha.T)).sum(axis=1)
        shared = related(None, cells["g"]) * (Z @ loadings @ loadings.T @ Z.T) * innovation
        return profiled(Y - mean, Z, shared + residual**2 * np.eye(len(Y)))

    for rotation in ("none", "varimax"):
        loadings, alpha = (
            fit.extract_loadings(rotation=rotation),
            fit.extract_lv_effects(on="factors", rotation=rotation),
        )
        assert_maximum(fit, loglik, loadings, alpha, sigma(fit))
        assert_allclose(fit.extract_lv_effects(), loadings @ alpha)
    total, mean, rest = (fit.extract_ordination(component=part).scores for part in ("total", "mean", "innovation"))
    assert_allclose(mean, cells.groupby("g")[["z", "w", "v"]].first() @ fit.extract_lv_effects(on="factors").T)
    assert_allclose(total, mean + rest)
    own = fit.extract_coefficients().pivot(index="trait", columns="term", values="estimate")
    assert_allclose(own[["z", "w", "v"]], fit.extract_lv_effects())
    if not innovation:
        assert_allclose(total.cov(), np.eye(2), atol=1e-10)
        assert not fit.extract_sigma().to_numpy().any()


def test_a_pattern_of_loadings():
    pattern = pd.DataFrame({"size": [1.0, np.nan, np.nan, 0], "shape": [0, 0, np.nan, np.nan]}, TRAITS)
    fit = fitted("latent(0 + trait | g, unique = FALSE, loadings = pattern)", env={"pattern": pattern[::-1]})
    loadings = fit.extract_loadings()
    assert fit.df == 4 + 1 + 4
    assert loadings.where(pattern.notna()).equals(pattern)

    def loglik(free, residual):
        moved = Z @ np.where(pattern.isna(), free, pattern)
        return profiled(Y, Z, related(None, CELLS["g"]) * (moved @ moved.T) + residual**2 * np.eye(len(Y)))

    assert_maximum(fit, loglik, loadings, sigma(fit))
    errors = fit.extract_loadings(conf_int=True)["std_error"].to_numpy().reshape(4, 2)
    assert np.array_equal(errors > 0, pattern.isna())
    with pytest.raises(ValueError, match="pattern fixes the factors"):
        fit.extract_loadings(rotation="varimax")


def test_latent_and_indep_are_one_term():
    apart = fitted("phylo_latent(g, tree = tree) + phylo_indep(0 + trait | g, tree = tree)")
    together = fitted("phylo_latent(0 + trait | g, tree = tree, unique = TRUE)")
    assert (apart.df, apart.loglik) == (together.df, pytest.approx(together.loglik))


def test_both_maxima_of_the_morphology_example():
    """The table of the lower one is printed in the gllvmTMB article on where the tree goes."""
    plants, tree = gllvm.datasets.morphology()
    terms = "phylo_latent(1 | species, tree = tree, d = 2, unique = TRUE) + latent(1 | species, d = 2)"
    best, local = gllvm.fit(
        f"traits(leaf_area:root_depth) ~ 1 + elevation + {terms}", plants, env={"tree": tree}
    ).optima[:2]
    assert_allclose([best.loglik, local.loglik], [-449.745, -449.795], atol=1e-3)
    assert_allclose(np.diag(local.extract_sigma("phy")), [0.081, 0.028, 0.235, 0.363, 0.504, 0.059], atol=1e-3)
    assert_allclose(local.extract_communality("unit"), [0.550, 0.589, 0.742, 0.639, 0.797, 0.643], atol=1e-3)
