"""Hard data give a right fit or a named reason: never another library's traceback or warning, or a silent NaN."""

import itertools
import re
import warnings
from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose
from robustness.generated import ONE_RESPONSE, STACKED, TWO_RESPONSES, Case, World, generate, intercept
from scipy import stats

import drm
import gllvm


@cache
def plain(package, family):
    world = World(np.random.default_rng(1), 20, 5)
    signal = 0.3 * world.data["x"] + 0.6 * world.among()[:, 0]

    def respond(name):
        return world.respond(name, family, lambda dpar: intercept(dpar) + signal * dpar.startswith("mu"))

    if package is gllvm:
        lefts = [respond(trait)[0] for trait in "abcd"]
        traits = ", ".join(left if left == trait else f"{trait} = {left}" for trait, left in zip("abcd", lefts))
        formula = f"traits({traits}) ~ 1 + x + f + latent(1 | g, unique = FALSE)"
        return Case(gllvm, [formula], world.data, family, "ml", list("abcd"))
    left, names = respond("y")
    left = left if len(names) == 1 else "mvbind(y1, y2)"
    return Case(drm, [f"{left} ~ x + f + (1 | g)"], world.data, family, "ml", names)


def first_row(data, name, value):
    return data.assign(**{name: data[name].where(data["row"] > 0, value)})


# Each takes the data and the names of the responses.
HARD = {
    "one level": lambda data, y: data.assign(f="p"),
    "one group": lambda data, y: data.assign(g="a"),
    "two groups": lambda data, y: data.assign(g=data["row"] % 2),
    "one row per group": lambda data, y: data.assign(g=data["row"]),
    "a group with one row": lambda data, y: first_row(data, "g", "alone"),
    "a level with one row": lambda data, y: first_row(data, "f", "alone"),
    "a constant response": lambda data, y: data.assign(**{y[0]: data[y[0]].median()}),
    "a response of zeros": lambda data, y: data.assign(**{y[0]: 0}),
    "a response constant in each group": lambda data, y: data.assign(**data.groupby("g")[y].transform("first")),
    "a constant predictor": lambda data, y: data.assign(x=3.7),
    "an empty frame": lambda data, y: data[:0],
    "one row": lambda data, y: data[:1],
    "more parameters than rows": lambda data, y: data.drop_duplicates("g").groupby("f").head(2)[:5],
    "all rows missing": lambda data, y: data.assign(**dict.fromkeys(y, np.nan)),
    "correlated predictors": lambda data, y: data.assign(x=1 + 2 * (data["f"] == "q")),
    "a predictor equal to the response": lambda data, y: data.assign(x=data[y[0]]),
    "equal responses": lambda data, y: data.assign(**{y[-1]: data[y[0]]}),
    "an outlying response": lambda data, y: first_row(data, y[0], np.round(1e6 * data[y[0]].std())),
    "an outlying predictor": lambda data, y: first_row(data, "x", 1e6),
    "responses times 1e7": lambda data, y: data.assign(**data[y] * 1e7),
    "responses near 1e7": lambda data, y: data.assign(**data[y] * 1e3 + 1e7),
}


def examine(package, family, name, method, **options):
    """The fit, unless it is refused, and the reasons given."""
    case = plain(package, family)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("error")
        warnings.simplefilter("always", drm.FitWarning)
        try:
            fit = case.fit(HARD[name](case.data, case.responses), method=method, **options)
        except (drm.FormulaError, drm.DataError) as error:
            return None, [str(error)]
        table, _ = fit.coef_table(), str(fit.summary())
        assert np.isfinite([fit.loglik, *table["estimate"]]).all()
        if not caught:
            assert fit.converged and np.isfinite(table["std_error"]).all() and fit.fitted().notna().all(axis=None)
    return fit, [str(each.message) for each in caught]


METHODS = ["ml", "reml", "map"]
GRID = [(drm, family) for family in ONE_RESPONSE + TWO_RESPONSES] + [(gllvm, family) for family in STACKED]


@pytest.mark.parametrize("name", HARD)
def test_each_kind_across_families_and_methods(name):
    """A diagonal of the whole grid, on which every family meets some kinds."""
    at = list(HARD).index(name)
    for turn, (package, family) in enumerate(GRID[at % 9 :: 9]):
        examine(package, family, name, METHODS[(at + turn) % 3])


@pytest.mark.study
@pytest.mark.parametrize(("package", "family"), GRID, ids=lambda each: getattr(each, "__name__", str(each)))
def test_the_whole_grid(package, family):
    for name, method in itertools.product(HARD, METHODS):
        examine(package, family, name, method)


@pytest.mark.study
@pytest.mark.parametrize(("package", "family"), [(drm, "gaussian"), (drm, "nbinom2"), (gllvm, "poisson")])
@pytest.mark.parametrize("name", ["an outlying response", "responses times 1e7", "a response constant in each group"])
def test_sampling(package, family, name):
    examine(package, family, name, "nuts", draws=60, tune=60, chains=2, seed=1)


@pytest.mark.parametrize(
    ("package", "family", "name", "method", "reason"),
    [
        (drm, "gamma", "a constant response", "ml", "'y' is constant"),
        (drm, "multinomial", "a constant response", "ml", "'y' is .* in every row"),
        (drm, "cumulative_logit", "all rows missing", "ml", "no values in 'y'"),
        (drm, "beta", "a response constant in each group", "map", "did not converge.*b_sigma.*tighter prior"),
        (gllvm, "gamma", "more parameters than rows", "map", "did not converge.*b_sigma"),
        (drm, "biv_gaussian", "equal responses", "ml", "did not converge.*rho12"),
        (drm, "skew_normal", "more parameters than rows", "ml", "slant nu has gone to infinity"),
        (drm, "hurdle_nbinom2", "an outlying predictor", "ml", r"'x' has 1e\+06 in row 0"),
        (drm, "binomial(link = 'cloglog')", "a level with one row", "ml", "Separation in mu"),
        (drm, "zero_inflated_poisson", "responses near 1e7", "reml", "zi is estimated as 0.*other estimates hold"),
        (gllvm, "hurdle_lognormal", "responses near 1e7", "ml", "hu is estimated as 0.*trait"),
    ],
)
def test_the_reason_is_the_right_one(package, family, name, method, reason):
    assert re.search(reason, examine(package, family, name, method)[1][0])


@pytest.mark.parametrize("name", ["an outlying response", "an outlying predictor", "responses near 1e7"])
def test_extreme_values_give_the_estimates_of_least_squares_and_of_the_score_equations(name):
    for family in ("gaussian", "poisson"):
        case = plain(drm, family)
        data = HARD[name](case.data, ["y"])
        fit, design = drm.fit("y ~ x", data, family=family), np.column_stack([np.ones(len(data)), data["x"]])
        variance = fit.fitted().to_numpy() if family == "poisson" else np.full(len(data), fit.sigma().iloc[0] ** 2)
        weight = variance if family == "poisson" else 1 / variance
        covariance = np.linalg.inv(design.T * weight @ design)
        score = design.T @ ((data["y"] - fit.fitted()) * (1 if family == "poisson" else weight))
        assert score @ covariance @ score < 1e-6
        assert_allclose(fit.vcov().iloc[:2, :2], covariance, rtol=1e-3)


def test_a_slant_that_starts_on_the_wrong_side_does_not_stall_at_zero():
    """The predictor skews the response one way, and the errors the other."""
    rng = np.random.default_rng(0)
    x, errors = rng.exponential(size=300), stats.skewnorm.rvs(-3, size=300, random_state=rng)
    fit = drm.fit("y ~ offset(3 * x)", {"x": x, "y": 3 * x + errors}, family="skew_normal")
    best = stats.skewnorm.fit(errors)
    assert fit.loglik == pytest.approx(stats.skewnorm.logpdf(errors, *best).sum(), abs=1e-4)


@pytest.mark.parametrize("seed", [238, 458, 1012, 1341])
def test_a_singular_covariance_or_a_vague_range_gets_the_starts_that_it_needs(seed):
    case = generate(seed)
    best, *others = case.fit().optima
    assert others and best.loglik == pytest.approx(case.fit(starts=12, seed=1).loglik, abs=1e-3)


def test_reml_is_never_converged_where_its_integral_diverges():
    case = generate(396)  # a truncated_nbinom1 response with effects on sigma, and no overdispersion
    with pytest.warns(drm.FitWarning, match="REML is not defined"):
        assert not case.fit().converged
    assert case.fit(starts=21, seed=1).loglik < case.fit(method="ml").loglik + 10
