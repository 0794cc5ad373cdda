"""Coefficients that vary over the response columns, and each species' own, against dense algebra."""

import numpy as np
import pandas as pd
import pytest
from dense_normal import (
    assert_maximum,
    covariance_of_estimates,
    delta_error,
    dummies,
    log_density,
    profiled,
    related,
    root,
)
from numpy.testing import assert_allclose
from stacked import long, sources

import gllvm

SPECIES = [f"s{k:02}" for k in range(12)]
ENV, SOURCES = sources(SPECIES)
GUILDS = pd.DataFrame({"trait": SPECIES, "guild": ["early", "late"] * 6})


def simulate():
    rng = np.random.default_rng(2)
    sites = pd.DataFrame(
        {"site": np.arange(13), "x": 1 + rng.normal(size=13), "soil": rng.choice(["clay", "sand"], 13)}
    )
    own = root(related(SOURCES["phylo_"][1], SPECIES, 0.6)) @ rng.normal(size=(12, 2)) @ [[0.8, 0.2], [0, 0.5]]
    y = own[:, 0] + np.outer(sites["x"], own[:, 1] + [0, 1] * 6) + 0.5 * rng.normal(size=(13, 12))
    return sites.join(pd.DataFrame(y, columns=SPECIES))


SITES = simulate()
CELLS = long(SITES, SPECIES, missing=4).merge(GUILDS)
Y, R = CELLS["value"].to_numpy(), np.column_stack([np.ones(len(CELLS)), CELLS["x"]])
X = np.hstack([dummies(CELLS["guild"]), dummies(CELLS["guild"]) * R[:, 1:]])


def fitted(term):
    return gllvm.fit(f"value ~ 0 + guild + guild:x + {term}", CELLS, env=ENV)


def covariance(kernel, rho, sigma_b, residual):
    return related(kernel, CELLS["trait"], rho) * (R @ sigma_b @ R.T) + residual**2 * np.eye(len(Y))


@pytest.mark.parametrize("bar", ["|", "||"])
@pytest.mark.parametrize(
    ("source", "option", "rho"),
    [
        ("", "", 1),
        ("phylo_", "", None),
        ("phylo_", ", rho = 0.5", 0.5),
        ("animal_", "", 1),
        ("kernel_", ", rho = NULL", None),
        ("kernel_", ", rho = 1", 1),
        ("spatial_", "", 1),
    ],
)
def test_each_source(source, option, rho, bar):
    argument, kernel = SOURCES[source]
    fit = fitted(f"{source or 'column_'}coef(1 + x {bar} trait{argument}{option})")
    free = np.ones((2, 2)) if bar == "|" else np.eye(2)
    assert fit.df == 4 + 1 + (3 if bar == "|" else 2) + (rho is None)

    def loglik(factor, residual, angle):
        return profiled(Y, X, covariance(kernel, rho or np.sin(angle) ** 2, factor @ factor.T * free, residual))

    estimates = root(fit.extract_sigma("column_coef")), np.exp(fit.coef("sigma").item())
    assert_maximum(fit, loglik, *estimates, np.arcsin(np.sqrt(fit.rho if source else 1)))


def test_slope_is_coef_without_an_intercept():
    slope, coef = (
        fitted("phylo_slope(x | trait, tree = tree)"),
        fitted("phylo_coef(0 + x | trait, tree = tree, rho = 1)"),
    )
    assert (slope.df, slope.loglik) == (coef.df, pytest.approx(coef.loglik))


def test_own_coefficients_and_their_errors():
    fit, kernel = fitted("phylo_coef(1 + x | trait, tree = tree, rho = 0.5)"), SOURCES["phylo_"][1]
    incidence = np.repeat(dummies(CELLS["trait"]), 2, axis=1) * np.tile(R, 12)

    def pieces(lower, residual):
        factor = np.array([[lower[0], 0], lower[1:]])
        return np.kron(related(kernel, SPECIES, 0.5), factor @ factor.T), covariance(
            kernel, 0.5, factor @ factor.T, residual
        )

    def own(beta, lower, residual):
        prior, total = pieces(lower, residual)
        return np.tile(beta[[0, 2, 1, 3]], 6) + prior @ incidence.T @ np.linalg.solve(total, Y - X @ beta)

    lower = np.linalg.cholesky(fit.extract_sigma("column_coef"))[np.tril_indices(2)]
    at = fit.coef().to_numpy(), lower, np.exp(fit.coef("sigma").item())
    spread = covariance_of_estimates(lambda beta, *rest: log_density(Y, X @ beta, pieces(*rest)[1]), at)
    prior, total = pieces(*at[1:])
    conditional = np.diag(prior - prior @ incidence.T @ np.linalg.solve(total, incidence @ prior))
    table = fit.extract_coefficients()
    assert table[["trait", "term"]].values.tolist() == [[s, term] for s in SPECIES for term in ("Intercept", "x")]
    assert_allclose(table["estimate"], own(*at), atol=1e-8)
    assert_allclose(table["std_error"], np.sqrt(conditional + delta_error(own, at, spread) ** 2), rtol=1e-3)


def test_own_coefficients_of_fixed_terms_are_separate_regressions():
    formula = gllvm.bf("traits(s00:s11) ~ 1 + x + soil + offset(2 * x)", "sigma ~ 0 + trait")
    fit = gllvm.fit(formula, SITES)
    design = np.column_stack([np.ones(13), SITES["x"], SITES["soil"] == "sand"])
    beta, squares, *_ = np.linalg.lstsq(design, SITES[SPECIES].sub(2 * SITES["x"], axis=0))
    table = fit.extract_coefficients()
    assert list(table["term"][:3]) == ["Intercept", "x", "soil[sand]"]
    assert_allclose(table["estimate"], beta.T.ravel(), atol=1e-6)
    errors = np.sqrt(np.outer(squares / 13, np.diag(np.linalg.inv(design.T @ design))))
    assert_allclose(table["std_error"], errors.ravel(), rtol=1e-4)
    assert_allclose(fit.extract_coefficients("sigma")["estimate"], np.log(squares / 13) / 2, atol=1e-5)


def test_a_numeric_trait_of_the_species_moves_their_slopes():
    species = pd.DataFrame({"height": np.linspace(-1, 2, 12)}, SPECIES)
    fit = gllvm.fit("traits(s00:s11) ~ 1 + shared(x) + x:height", SITES, column_data=species[::-1])
    slopes = fit.extract_coefficients().query("term == 'x'")["estimate"]
    assert_allclose(slopes, fit.coef()["x"] + fit.coef()["x:height"] * species["height"])


def test_a_random_slope_within_a_fixed_curve():
    fit = gllvm.fit("value ~ poly(x, 2) + column_coef(1 + x | trait)", CELLS)
    own = fit.extract_coefficients().pivot(index="trait", columns="term", values="estimate")
    assert list(own) == ["Intercept", "poly(x, 2)[1]", "poly(x, 2)[2]"]
    basis = fit.model.description.regressions["mu"].design.dense()
    assert_allclose((basis * own.loc[CELLS["trait"]]).sum(axis=1), fit.fitted())
