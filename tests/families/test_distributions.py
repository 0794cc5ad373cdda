"""The density, distribution function, moments and sampler of each family tell one story, which is SciPy's."""

import jax
import numpy as np
import pandas as pd
import pytest
from families.table import ROWS
from numpy.testing import assert_allclose
from scipy import special, stats

from drm import families
from drm.errors import DataError
from drm.families import resolve

every = pytest.mark.parametrize("row", ROWS, ids=lambda row: row.label)


def log_density(family, y, eta):
    with jax.enable_x64(True):
        compute = jax.jit(family.kernel.log_density, compiler_options={"xla_backend_optimization_level": 0})
        return np.asarray(
            compute(family.prepare(y), dict(zip(family.kernel.predictors, map(eta.get, family.predictors))))
        )


def quadrature(family):
    """Nodes and weights that sum or integrate over the support of one response."""
    step = 0.1
    t = np.arange(-36, 36, step)
    whole = np.arange(150.0)
    if family.discrete:
        nodes, weights = whole, np.ones(150)
    elif family.support.contains(np.array(-1.0)):
        nodes, weights = np.sinh(t / 4), np.cosh(t / 4) * step / 4
    else:
        bounded = not family.support.contains(np.array(2.0))
        nodes = special.expit(t) if bounded else np.exp(t[t < 7])
        weights = step * nodes * (special.expit(-t) if bounded else 1)
        atoms = whole[: 1 + bounded]
        nodes, weights = np.append(nodes, atoms), np.append(weights, np.ones_like(atoms))
    inside = family.support.contains(nodes)
    return nodes[inside], weights[inside]


def grid(row):
    if row.family.responses == 1:
        nodes, weights = quadrature(row.family)
    else:
        (first, w1), (second, w2) = map(quadrature, row.family.margins)
        nodes, weights = np.stack(np.meshgrid(first, second), -1).reshape(-1, 2), np.outer(w2, w1).ravel()
    trials = [value for name, value in row.constants.items() if name.startswith("trials")]
    possible = nodes.reshape(len(nodes), -1)[:, 0] <= (trials or [np.inf])[0]
    return nodes[possible], weights[possible]


@every
def test_density_cdf_and_moments_agree_with_scipy_and_each_other(row):
    family, eta, constants = row.family, row.predictors(), row.constants
    reference = row.scipy(*row.eta, *constants.values())
    nodes, weights = grid(row)
    density = np.exp(log_density(family, row.columns(nodes), row.predictors(nodes, len(nodes))))
    some = slice(None, None, 1 + len(nodes) // 1000)
    assert_allclose(density[some], reference.density(nodes[some]), rtol=1e-10, atol=1e-15)
    values = np.concatenate([nodes[some], nodes[:10] - 1.5, nodes[:10] + 0.5])
    assert_allclose(family.cdf(values, eta, constants), reference.cdf(values), atol=1e-12)

    mass = density * weights
    assert_allclose(mass.sum(), 1, rtol=1e-10)
    assert_allclose(family.expected(eta, constants), mass @ nodes, rtol=1e-9)
    assert_allclose(family.variance(eta, constants), mass @ (nodes - mass @ nodes) ** 2, rtol=1e-9)


@every
def test_quantile_residuals_of_samples_are_uniform(row):
    rng, eta = np.random.default_rng(1), row.predictors(shape=(4, 5000))
    draws = row.family.sample(rng, eta, row.constants)
    assert draws.dtype == float and draws.shape == (4, 5000, 2)[: 1 + row.family.responses]
    uniform = rng.uniform(row.family.cdf_below(draws, eta, row.constants), row.family.cdf(draws, eta, row.constants))
    assert (stats.kstest(uniform.reshape(20000, -1), "uniform").pvalue > 0.001).all()


@every
def test_any_one_predictor_may_carry_the_draw_axis(row):
    for dpar in row.family.dpars:
        eta = row.predictors() | {dpar: row.predictors(shape=60)[dpar]}
        draws = row.family.sample(np.random.default_rng(2), eta, row.constants).reshape(60, -1)
        assert (draws.std(axis=0) > 0).all()


@every
def test_starts_are_finite_except_for_missing_cells(row):
    family = row.family
    draws = family.sample(np.random.default_rng(3), row.predictors(shape=40), row.constants)
    for values in (draws, draws[[0] * 40], np.array([row.values[0]] * 40, float)):
        values[5] = np.nan
        family.check(y := row.columns(values), ("a", "b"), pd.RangeIndex(40))
        start = family.start(y)
        assert (np.diff(start.pop("cutpoints", [])) > 0).all()
        assert set(start) == set(family.dpars)
        for dpar, value in start.items():
            assert np.array_equal(np.isfinite(value), np.arange(40) != 5 if dpar in family.locations else True)


@every
def test_a_response_outside_the_support_is_named(row):
    values = np.array([row.values[0]] * 3, float)
    values[1] = row.outside
    column = "weight" if row.family.responses == 1 else ("weight", "length")
    with pytest.raises(DataError, match="'weight' has .* rows? 'b'"):
        row.family.check(row.columns(values), column, pd.Index(list("abc")))


@pytest.mark.parametrize(
    ("family", "values", "advice"),
    [
        ("beta", [0.2, 1], "zero_one_beta"),
        ("gamma", [0, 2.5], "tweedie"),
        ("poisson", [1.5, 2], "gamma"),
        ("poisson", [-1, 2], "gaussian"),
        ("truncated_nbinom2", [0, 4], "'hu'"),
        ("binomial", [0.2, 0.5], "beta"),
        ("binomial", [0, 7], "cbind"),
        ("beta_binomial", [0, 1], "plain 'binomial'"),
        ("zero_inflated_binomial", [0, 1], "plain 'binomial'"),
    ],
)
def test_the_error_names_a_family_that_would_fit(family, values, advice):
    with pytest.raises(DataError, match=advice):
        resolve(family).check({"y": np.array(values, float), "trials": np.ones(2)}, "y", pd.RangeIndex(2))


@pytest.mark.parametrize("name", ["biv_gaussian", "biv_lognormal", "biv_student"])
def test_samples_of_two_responses_have_the_joint_density(name):
    """The mean score is zero only if sampler and density agree on the dependence."""
    row = next(row for row in ROWS if row.family.name == name)
    eta = row.predictors(shape=40000)
    y = row.family.prepare(row.columns(row.family.sample(np.random.default_rng(4), eta, row.constants)))
    with jax.enable_x64(True):
        scores = np.array(list(jax.jit(jax.grad(lambda eta: row.family.log_density(y, eta).sum()))(eta).values()))
    assert (np.abs(scores.mean(axis=1)) < 4 * stats.sem(scores, axis=1)).all()


@pytest.mark.parametrize(
    ("name", "eta", "limit", "values"),
    [
        ("nbinom1", (1, -40), stats.poisson(np.e), [0, 2, 9]),
        ("nbinom2", (1, -40), stats.poisson(np.e), [0, 2, 9]),
        ("beta_binomial", (0, -40), stats.binom(9, 0.5), [0, 2, 9]),
        ("student", (0, 0, 40), stats.norm(), [-1, 2]),
        ("tweedie", (0, 0, 20), stats.expon(), [0.1, 2]),
        ("tweedie", (0, 0, 40), stats.expon(), [0.1, 2]),
        ("tweedie", (1, 0, -40), stats.poisson(np.e), [0.5, 2.5]),
        ("truncated_nbinom2", (-40, 0), stats.binom(1, 1.0), [0, 1, 2]),
        ("truncated_nbinom1", (-40, 0), stats.logser(0.5), [0, 1, 2]),
    ],
)
def test_distributions_reach_their_limits(name, eta, limit, values):
    family, constants = resolve(name), {"trials": 9.0}
    eta = dict(zip(family.dpars, np.array(eta, float)))
    assert_allclose(family.cdf(np.array(values), eta, constants), limit.cdf(values), atol=1e-8)
    assert_allclose(family.variance(eta, constants), limit.var(), atol=1e-8)
    draws = family.sample(np.random.default_rng(5), eta | {"mu": np.full(4000, eta["mu"])}, constants)
    assert abs(draws.mean() - limit.mean()) <= 4 * limit.std() / 4000**0.5


def test_differences_of_logs_never_round_above_zero():
    rng = np.random.default_rng(6)
    eta = {"mu": rng.uniform(-45, -25, 5000), "sigma": rng.uniform(-9, 3, 5000), "zi": rng.uniform(-45, 45, 5000)}
    for name, value in [("truncated_nbinom2", 1.0), ("beta_binomial", 0.0), ("zero_inflated_poisson", 0.0)]:
        assert log_density(resolve(name), {"y": np.array(value), "trials": np.array(9.0)}, eta).max() <= 0


def test_link_residuals():
    m, sigma, logistic = 2.0, 0.5, np.pi**2 / 3
    eta = {"mu": np.log([1.0, 3.0]), "sigma": np.log(sigma), "nu": 0.0, "zi": 1.0, "hu": 1.0}
    trigamma = special.polygamma(1, [4, 2.5, 1.5])  # at phi, and at the beta shapes for a mean of 0.625
    expected = {
        "gaussian": 0,
        "lognormal": 0,
        "student": 3 * sigma**2,
        "binomial": logistic,
        "binomial(probit)": 1,
        "binomial(cloglog)": logistic / 2,
        "cumulative_probit": 1,
        "multinomial": logistic,
        "poisson": np.log(1 + 1 / m),
        "zero_inflated_poisson": np.log(1 + 1 / m),
        "nbinom1": np.log(1 + (1 + sigma**2) / m),
        "truncated_nbinom2": trigamma[0],
        "gamma": trigamma[0],
        "tweedie": np.log(1 + sigma**2 / m**0.5),
        "beta": trigamma[1:].sum(),
        "beta_binomial": trigamma[1:].sum() + logistic,
        "hurdle_lognormal": logistic + sigma**2,
        "hurdle_gamma": logistic + trigamma[0],
    }
    assert {name: resolve(name).link_residual(eta, {}) for name in expected} == pytest.approx(expected)
    with pytest.raises(NotImplementedError, match="sqrt link"):
        families.poisson(link="sqrt").link_residual(eta, {})


def test_fitted_values_that_are_not_the_expected_response():
    assert resolve("binomial").mean({"mu": 0.0}, {"trials": 9.0}) == 0.5
    ordinal, multinomial = (resolve(name).with_categories(("a", "b", "c")) for name in ("ordinal", "multinomial"))
    assert_allclose(ordinal.mean({"mu": 0.0, "cutpoints": np.array([-1.0, 1.0])}, {}), 2)
    assert_allclose(multinomial.mean({"mu_b": np.log(2), "mu_c": np.log(5)}, {}), [1 / 8, 2 / 8, 5 / 8])
