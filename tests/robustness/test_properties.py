"""What must not change a fit, and what a fit must not change, over generated models of both packages."""

import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import dendropy
import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from robustness.generated import distributional, generate
from threadpoolctl import threadpool_info

import drm

pytestmark = pytest.mark.filterwarnings("ignore::drm.FitWarning")
SEEDS = st.integers(0, 9999)


def examples(count):
    return settings(max_examples=count, deadline=None, derandomize=True, database=None, phases=[Phase.generate])


def proper(case):
    """Errors can be compared only at a maximum that is well inside the parameter space."""
    fit = case.fit()
    assume(fit.converged and not fit.estimates.problems and (fit.coef_table()["std_error"] < 20).all())
    return fit


def assert_same(fit, other):
    assert (other.loglik, other.df, other.nobs) == (pytest.approx(fit.loglik, abs=1e-4), fit.df, fit.nobs)
    pd.testing.assert_frame_equal(other.coef_table(), fit.coef_table(), rtol=1e-3, atol=1e-3)


def shuffled_objects(env, rng):
    tree = dendropy.Tree.get(data=env["tree"].newick(), schema="newick")
    tree.randomly_rotate(random.Random(0))
    rows = {name: env[name].sample(frac=1, random_state=rng) for name in ("ped", "K", "xy")}
    return rows | {"tree": tree, "K": rows["K"].sample(frac=1, axis=1, random_state=rng)}


@examples(20)
@given(SEEDS, st.sampled_from(["text", "repeated", "pairs", "dates"]))
def test_the_order_of_rows_tips_and_labels_and_the_index_do_not_matter(seed, index):
    case, rng = generate(seed), np.random.default_rng(seed)
    fit, data = proper(case), case.data.sample(frac=1, random_state=rng)
    data.index = {
        "text": "r" + data.index.astype(str),
        "repeated": [7] * len(data),
        "pairs": pd.MultiIndex.from_frame(data[["g", "year"]], names=["first", "second"]),
        "dates": pd.date_range("2020", periods=len(data)),
    }[index]
    other = case.fit(data[data.columns[::-1]], env=shuffled_objects(case.env, rng))
    assert_same(fit, other)
    assert len(other.fitted()) == len(fit.fitted())
    assert_allclose(np.sort(other.fitted(), axis=None), np.sort(fit.fitted(), axis=None), rtol=1e-3, atol=1e-3)


STORES = {
    "object": lambda data: data.astype(object),
    "nullable": lambda data: data.convert_dtypes(),
    "Arrow columns": lambda data: data.convert_dtypes(dtype_backend="pyarrow"),
    "narrow": lambda data: data.astype({"x": "float32", "h": "int8", "year": "uint8", "row": "int16"}),
    "groups as text": lambda data: data.astype({"h": str, "row": "string"}),
    "categories": lambda data: data.astype({"g": "category", "f": pd.CategoricalDtype([*"opqrs"])}),
    "Polars": pl.from_pandas,
    "Arrow": pa.table,
}


@pytest.mark.parametrize("store", STORES)
@examples(3)
@given(SEEDS)
def test_dtypes_do_not_matter(store, seed):
    case = generate(seed + list(STORES).index(store))
    case = replace(case, data=case.data.assign(x=case.data["x"].astype("float32").astype(float)))
    assert_same(proper(case), case.fit(STORES[store](case.data)))


@examples(20)
@given(SEEDS, st.sampled_from([1e-6, 1.0, 1e6]), st.sampled_from([0, 2020]))
def test_the_units_and_origin_of_a_predictor_change_only_its_coefficients(seed, scale, origin):
    case = generate(seed)
    # Slopes that are independent of their intercepts are so at one origin only.
    assume(not any(text in " ".join(case.formulas) for text in ("||", "column_coef", "poly", "ns(", "scale(")))
    case = replace(case, method="ml" if case.method == "map" and origin else case.method)
    fit, other = proper(case), case.fit(case.data.assign(x=scale * (case.data["x"] + origin)))
    table, moved = fit.coef_table(), other.coef_table()
    slopes = table["term"].str.contains(r"\bx\b")
    assume(slopes.any())
    integrated = (slopes & table["dpar"].isin(fit.estimates.marginal.integrated)).sum()  # REML's flat prior has units
    assert other.loglik == pytest.approx(fit.loglik - integrated * np.log(scale), abs=1e-4)
    numbers = ["estimate", "std_error"]
    assert_allclose(scale * moved.loc[slopes, numbers], table.loc[slopes, numbers], rtol=1e-3, atol=1e-3)
    assert_allclose(other.fitted(), fit.fitted(), rtol=1e-3, atol=1e-3)


@examples(15)
@given(
    SEEDS, st.sampled_from(["gaussian", "student", "biv_gaussian"]), st.sampled_from([(1e-6, 0), (1e6, 0), (1, 1e7)])
)
def test_the_units_and_origin_of_a_response_change_only_its_scale(seed, family, change):
    case, (scale, origin) = distributional(np.random.default_rng(seed), family), change
    data = case.data.assign(**scale * case.data[case.responses] + origin, v=scale**2 * case.data.get("v", 0))
    fit, other = proper(case), case.fit(data)
    table, moved = fit.coef_table(), other.coef_table()
    location, intercept = table["dpar"].str.startswith("mu"), table["term"] == "Intercept"
    logs = table["dpar"].str.startswith(("sigma", "sd(")) & intercept
    unit = np.where(location, scale, 1)
    estimates = (moved["estimate"] - origin * (location & intercept) - np.log(scale) * logs) / unit
    assert_allclose(estimates, table["estimate"], rtol=1e-3, atol=1e-3)
    assert_allclose(moved["std_error"] / unit, table["std_error"], rtol=1e-3, atol=1e-3)
    cells = case.data[case.responses].size - location.sum() * (case.method == "reml")
    assert other.loglik == pytest.approx(fit.loglik - cells * np.log(scale), abs=1e-3)


@examples(15)
@given(SEEDS)
def test_a_weight_of_two_is_a_repeated_row(seed):
    case = replace(distributional(np.random.default_rng(seed)), method="ml")
    assume(not any(basis in " ".join(case.formulas) for basis in ("poly", "ns(", "scale(", "ar1")))
    weights = 1 + (case.data["row"] % 3 == 0)
    repeated, weighted = (
        proper(replace(case, data=case.data.loc[case.data.index.repeat(weights)])),
        case.fit(weights=weights),
    )
    assert weighted.loglik == pytest.approx(repeated.loglik, abs=1e-4)
    assert_allclose(weighted.coef_table()["estimate"], repeated.coef_table()["estimate"], rtol=1e-3, atol=1e-3)


@examples(20)
@given(SEEDS, st.integers(1, 9))
def test_any_training_rows_predict_their_fitted_values(seed, count):
    case = generate(seed)
    fit, rows = case.fit(), case.data.sample(count, random_state=seed)
    whole = fit.predict(dpar="mean")
    assert_allclose(np.ravel(whole), np.ravel(fit.fitted()))
    assert_allclose(fit.predict(rows, dpar="mean"), whole.loc[rows.index])


def process_state():
    return (
        random.getstate(),
        np.random.get_state()[1].tobytes(),
        np.geterr(),
        dict(jax.config.values),
        [pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"],
    )


@examples(8)
@given(SEEDS)
def test_a_fit_leaves_the_callers_data_and_settings_alone(seed):
    case, untouched, before = generate(seed), generate(seed), process_state()
    fit = case.fit(starts=2)
    str(fit.summary()), fit.simulate(), fit.residuals("quantile" if case.family != "multinomial" else "response")
    assert process_state() == before
    pd.testing.assert_frame_equal(case.data, untouched.data)
    for name in ("ped", "K", "xy"):
        pd.testing.assert_frame_equal(case.env[name], untouched.env[name])
    assert case.env["tree"].newick() == untouched.env["tree"].newick()


def test_fits_in_threads_equal_those_run_in_turn():
    cases = list(map(generate, range(10)))
    shared = [cases[0].fit().model] * 4  # and one model fitted by several threads at once

    def numbers(job):
        fit = job.fit()
        return [fit.loglik, *fit.coef_table()["std_error"]]

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(numbers, shared + cases))
    for job, found in zip(shared + cases, together):
        assert_array_equal(found, numbers(job))


def test_float64_holds_whatever_the_caller_set():
    case = generate(1)
    with jax.enable_x64(False), jax.default_matmul_precision("bfloat16"), np.errstate(all="raise"):
        narrow = case.fit()
    with jax.enable_x64(True):
        assert case.fit().loglik == narrow.loglik
    assert isinstance(narrow, drm.Fit) and narrow.coef().dtype == np.float64


def test_an_sd_model_that_runs_off_says_so():
    with pytest.warns(drm.FitWarning, match=r"sd\(g\) have run off"):
        generate(2825).fit()
