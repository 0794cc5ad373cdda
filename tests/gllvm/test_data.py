"""The fit does not depend on how the traits are stored, and bad input is named."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from stacked import TRAITS, long, sources, wide

import gllvm
from gllvm import DataError, FitWarning, FormulaError

ENV, _ = sources([f"g{k:02}" for k in range(14)])
ENV["traits_tree"] = sources(TRAITS)[0]["tree"]
FRAME = wide().assign(h=lambda frame: np.where(frame["row"] % 2, "u", "v"))
KINDS = pd.DataFrame({"trait": TRAITS, "kind": ["p", "q", "p", "q"]})
LATENT = "traits(a:d) ~ 1 + x + latent(1 | row, d = 1)"

FIXED = {
    "1": "0 + trait",
    "1 + x + h": "0 + trait + trait:x + trait:h",
    "1 + poly(x, 1) + shared(z)": "0 + trait + trait:x + z",
    "0 + kind + x:kind": "0 + kind + x:kind",
}
RANDOM = ["latent({} | row)", "dep({} | g)", "phylo_latent({} | g, tree = tree) + indep({} | row)", "(1 | g)"]


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.sampled_from(list(FIXED)), st.sampled_from(RANDOM), st.permutations(TRAITS), st.integers(0, 99))
def test_long_equals_wide_in_any_order_with_missing_cells(fixed, random, order, seed):
    rng, frame = np.random.default_rng(seed), FRAME.copy()
    frame[TRAITS] = frame[TRAITS].mask(rng.random((len(frame), 4)) < 0.1)
    before, cells = frame.copy(), long(frame).merge(KINDS).sample(frac=1, random_state=seed)
    formula = f"traits(all_of(names)) ~ {fixed} + {random.format(1, 1)}"
    first = gllvm.fit(formula, frame, column_data=KINDS[::-1], env=ENV | {"names": order})
    second = gllvm.fit(f"value ~ {FIXED[fixed]} + {random.format(*['0 + trait'] * 2)}", cells, env=ENV)
    assert first.model.traits == tuple(order) and first.nobs == frame[TRAITS].count().sum() == second.nobs
    assert (first.df, first.loglik) == (second.df, pytest.approx(second.loglik, abs=1e-6))
    for level in first.levels:
        assert_allclose(first.extract_sigma(level).loc[TRAITS, TRAITS], second.extract_sigma(level), atol=1e-3)
    pd.testing.assert_frame_equal(frame, before)


@settings(max_examples=8, deadline=None, derandomize=True)
@given(st.lists(st.integers(-6, 6), min_size=4, max_size=4), st.sampled_from(["latent(1 | row)", "dep(1 | row)"]))
def test_traits_in_any_units_fit_alike(powers, term):
    formula, scale = f"traits(a:d) ~ 1 + x + {term} + phylo_indep(g, tree = tree)", 10.0 ** np.array(powers)
    plain = gllvm.fit(formula, FRAME, env=ENV)
    scaled = gllvm.fit(formula, FRAME.assign(**(FRAME[TRAITS] + 1000) * scale), env=ENV)
    assert scaled.loglik == pytest.approx(plain.loglik - len(FRAME) * np.log(scale).sum(), abs=1e-5)
    assert_allclose(scaled.extract_sigma() / np.outer(scale, scale), plain.extract_sigma(), atol=1e-3)
    first, second = (fit.extract_correlations("unit", conf_int=True)["lower"] for fit in (plain, scaled))
    assert_allclose(first, second, atol=1e-3)


def test_other_frames_and_names():
    plain = gllvm.fit(LATENT, FRAME)
    assert gllvm.fit(LATENT, pl.from_pandas(FRAME)).loglik == pytest.approx(plain.loglik)
    renamed = FRAME.rename(columns={"a": "wing (mm)", "b": "é.b", "c": "class", "d": 7})
    fit = gllvm.fit("traits(`wing (mm)`, é.b, class, `7`) ~ 1 + x + latent(1 | row)", renamed)
    assert list(fit.extract_sigma()) == ["wing (mm)", "é.b", "class", "7"] and fit.loglik == pytest.approx(plain.loglik)
    cells = long(FRAME).rename(columns={"trait": "species"})
    fit = gllvm.fit("value ~ 0 + species + species:x + latent(0 + species | row)", cells, trait="species")
    assert fit.loglik == pytest.approx(plain.loglik)


def test_any_rows_predict_their_fitted_values():
    formula = "traits(a:d) ~ 0 + kind + scale(x) + column_coef(1 | trait) + latent(1 | g, unique = FALSE, lv = ~ z)"
    fit = gllvm.fit(formula, FRAME, column_data=KINDS)
    found = fit.predict(FRAME.iloc[[30, 2]].drop(columns=TRAITS))
    assert list(found.index) == [(row, trait) for row in (30, 2) for trait in TRAITS]
    assert_allclose(found, fit.fitted()[found.index])
    assert_allclose(fit.predict(FRAME.iloc[[30]].assign(trait="c")), found[30, "c"])


def test_a_weight_of_two_is_a_repeated_row():
    formula, weights = "traits(a:d) ~ 1 + latent(1 | g, unique = FALSE)", 1 + (FRAME["row"] % 4 == 0)
    repeated = gllvm.fit(formula, FRAME.loc[FRAME.index.repeat(weights)])
    assert gllvm.fit(formula, FRAME, weights=weights).loglik == pytest.approx(repeated.loglik)


def test_a_thousand_traits_make_no_dense_design():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.poisson(3, (20, 1000))).add_prefix("s").assign(site=range(20), x=rng.normal(size=20))
    model = gllvm.Model("traits(s0:s999) ~ 1 + x + latent(1 | site, d = 2, unique = FALSE)", frame, family="nbinom2")
    designs = [regression.design for regression in model.description.regressions.values()]
    designs += [each.design for block in model.description.blocks for each in block.incidences]
    assert [(each.columns, each.index.shape[1]) for each in designs] == [(2000, 2), (1000, 1), (1000, 1)]


def test_levels_are_named_by_their_roles():
    formula = "traits(a:d) ~ 1 + indep(1 | row) + indep(1 | g) + indep(1 | h) + kernel_indep(g, K = K, name = 'diet')"
    assert list(gllvm.Model(formula, FRAME, env=ENV).terms) == ["unit_obs", "unit", "h", "diet"]
    assert list(gllvm.Model(formula, FRAME, env=ENV, unit="row", cluster="g").terms) == ["unit", "cluster", "h", "diet"]


NAN = np.nan
PATTERNS = {"lone": [[NAN], [0], [0], [0]], "fixed": [[1.0]] * 4, "short": pd.DataFrame({"f": NAN}, ["a", "b", "c"])}


@pytest.mark.parametrize(
    ("right", "message"),
    [
        ("latent(1 | row, d = 2)", "4 traits can identify at most 1.*d = 1, or unique = FALSE"),
        ("latent(1 | row, d = 4, unique = FALSE)", "at most 3.*dep"),
        ("latent(1 | h, d = 2, unique = FALSE)", "2 levels of h can identify at most 1"),
        ("latent(1 + x || g, d = 2)", "4 traits can identify at most 1"),
        ("latent(1 | g, d = 0)", "whole number from 1"),
        ("latent(1 | g, dim = 2)", "no argument 'dim'"),
        ("latent(1 | g, unique = 2)", "TRUE or FALSE"),
        ("latent(1 | g) + dep(1 | g)", "cannot be told apart"),
        ("latent(1 | g, unique = TRUE) + indep(1 | g)", "cannot be told apart"),
        ("dep(1 | g) + (1 | g)", "cannot be told apart"),
        ("indep(1 | g) + (0 + trait | g)", "cannot be told apart"),
        ("(0 + trait | row)", r"residual sigma. Write dep\(1 \| row\)"),
        ("indep(1 | row) + indep(1 | g:row)", "both give each cell a variance"),
        ("g + indep(1 | g)", "already gives each g its own mean"),
        ("column_coef(1 | trait)", r"already gives each trait its own intercept.*shared\(1\)"),
        ("column_coef(0 + x | g)", "'trait' must stand after its bar"),
        ("latent(1 | trait)", "grouped by the traits themselves.*column_coef"),
        ("phylo_latent(1 | g)", "Add `tree = ...`"),
        ("phylo_dep(1 | g, tree = tree, rho = NULL) + dep(1 | g)", "estimated rho.*cannot be told"),
        ("phylo_indep(1 | g, tree = tree, rho = 2)", "from 0 to 1"),
        ("z + latent(1 | g, lv = ~ z)", "Leave z out of the fixed part"),
        ("latent(1 | g, lv = z)", "write lv = ~ z"),
        ("latent(1 | g, innovation = FALSE)", "Add `lv = ~ x`"),
        ("latent(1 | g, d = 2, lv = ~ z, innovation = FALSE)", "span 1 factor and no more"),
        ("latent(1 | g, loadings = lone)", "1 more than the covariances"),
        ("latent(1 | g, loadings = fixed)", "no free loading"),
        ("latent(1 | g, d = 2, loadings = lone)", "its loadings have 1 columns"),
        ("offset(x, z)", "one for each of the 4 traits"),
        ("latnt(1 | g)", "latent"),
    ],
)
def test_models_that_are_refused(right, message):
    with pytest.raises(FormulaError, match=message):
        gllvm.Model(f"traits(a:d) ~ 1 + {right}", FRAME, env=ENV | PATTERNS)


@pytest.mark.parametrize(
    ("formula", "changes", "options", "message"),
    [
        (
            "traits(a:d) ~ 1 + phylo_latent(g, tree = traits_tree)",
            {},
            {},
            r"response columns. Write phylo_coef\(1 \| trait",
        ),
        (
            "traits(a:d) ~ 1 + phylo_coef(0 + x | trait, tree = tree)",
            {},
            {"unit": "g"},
            r"rows. Write phylo_latent\(1 \| g",
        ),
        ("traits(a:d) ~ 0 + kind", {}, {"column_data": KINDS[1:]}, "no row for 'a'"),
        ("traits(a:d) ~ 0 + kind", {}, {"column_data": pd.concat([KINDS, KINDS[:1]])}, "more than one row for 'a'"),
        ("traits(a:d) ~ 0 + kind", {}, {"column_data": KINDS[["kind"]]}, "needs a column 'trait'"),
        ("traits(a:d) ~ 0 + kind", {"kind": 1}, {"column_data": KINDS}, "both the data and column_data"),
        ("traits(a:d) ~ 1 + latent(1 | g, lv = ~ x)", {}, {}, "'x' varies within g"),
        ("traits(a:d) ~ 1 + latent(1 | g, loadings = short)", {}, {}, "no row for 'd'"),
        ("traits(a:d) ~ 1 + dep(1 | row)", {"row": FRAME["row"].where(FRAME["row"] < 4)}, {}, "more levels than its 4"),
        ("traits(a:d) ~ 1 + indep(1 | g) + indep(1 | h)", {}, {"unit": "g", "unit_obs": "h"}, "write g:h"),
        (LATENT, {}, {"unit": "rows"}, "Did you mean 'row'"),
        (LATENT, {"b": NAN}, {}, "No cells are left for 'b'"),
        (LATENT, {"b": 3.0}, {}, "the same value of 'b'"),
        (LATENT, {"b": ["1,5", *FRAME["b"][1:].astype(str)]}, {}, "trait 'b'.*'1,5' in row 0"),
        (LATENT, {"b": np.inf}, {}, "'b' is infinite"),
        (LATENT, {"trait": 1}, {}, "already have one"),
        (LATENT, {}, {"family": "poisson"}, "trait 'a'.*whole numbers"),
        (LATENT, (FRAME[TRAITS] > 0).astype(int).assign(c=0), {"family": "poisson"}, "'c' is 0 in every row"),
        (LATENT, (FRAME[TRAITS] > 0).astype(int).assign(c=1), {"family": "binomial"}, "'c' is present in every row"),
        ("traits(a) ~ 1", {}, {}, "use drm.fit"),
        ("a ~ x", {}, {}, "no 'trait'.*traits"),
    ],
)
def test_data_that_are_refused(formula, changes, options, message):
    with pytest.raises(DataError, match=message):
        gllvm.Model(formula, FRAME.assign(**changes), env=ENV | PATTERNS, **options)


def test_wrong_families_and_arguments():
    with pytest.raises(FormulaError, match="no entry for 'd'.*Did you mean 'D'"):
        gllvm.Model(LATENT, FRAME, family=dict.fromkeys("abcD", "gaussian"))
    with pytest.raises(FormulaError, match="cannot show a variance of its own"):
        gllvm.Model("traits(a:d) ~ 1 + dep(1 | row)", FRAME.assign(**(FRAME[TRAITS] > 0) * 1), family="binomial")
    with pytest.raises(FormulaError, match="cannot be told from sigma"):
        gllvm.Model(gllvm.bf("traits(a:d) ~ 1 + indep(1 | row)", "sigma ~ 0 + trait"), FRAME)
    with pytest.raises(TypeError, match="Did you mean 'column_data'"):
        gllvm.fit(LATENT, FRAME, columndata=KINDS)
    with pytest.raises(DataError, match="the data are empty"):
        gllvm.fit(LATENT, FRAME[:0])


def test_an_absent_species_can_borrow_from_the_others():
    counts = FRAME.assign(**(FRAME[TRAITS] > 0).astype(int).assign(c=0))
    fit = gllvm.fit("traits(a:d) ~ shared(1) + column_coef(1 | trait)", counts, family="poisson")
    assert fit.converged and "'c' is 0 in every row" in str(fit.summary())


@pytest.mark.parametrize(
    ("formula", "changes", "family", "message"),
    [
        ("traits(a:d) ~ x + dep(1 | g)", {}, "gaussian", "only a written 1"),
        ("traits(a:d) ~ 1 + dep(1 | g)", {"a": 1000 * FRAME["a"]}, "gaussian", "sigma ~ 0 \\+ trait"),
        ("traits(a:d) ~ 0 + x", FRAME[TRAITS].round().clip(-1, 1), "cumulative_logit", "first cutpoint"),
    ],
)
def test_doubtful_models_warn_at_the_users_line(formula, changes, family, message):
    with pytest.warns(FitWarning, match=message) as caught:
        gllvm.Model(formula, FRAME.assign(**changes), family=family)
    assert caught[0].filename == __file__
