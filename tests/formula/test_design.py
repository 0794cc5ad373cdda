import json
import pickle
import re
from pathlib import Path

import formulaic
import numpy as np
import pandas as pd
import pytest

from drm.errors import DataError, FormulaError
from drm.formula import Coding, Factor, Table, expand, parse

R = json.loads(Path(__file__).with_name("model_matrices.json").read_text())
DATA, NEW = pd.DataFrame(R["data"]), pd.DataFrame(R["new"])
each_case = pytest.mark.parametrize("case", R["cases"], ids=lambda case: case["formula"])


def learn(text, data=DATA, env=None):
    return Coding.learn(expand(parse(text)), Table(data, env))


def matrix(coding, data=DATA):
    return coding.design(Table(data)).dense()


@each_case
def test_columns_equal_those_of_r_on_training_and_new_rows(case):
    coding = learn(case["formula"])
    bare = re.compile(r"[()\[\]]")
    assert [bare.sub("", name) for name in coding.names] == [bare.sub("", name) for name in case["names"]]
    np.testing.assert_allclose(np.vstack([matrix(coding)[:6], matrix(coding, NEW)]), case["rows"], 1e-9, 1e-10)


@each_case
def test_any_rows_get_their_training_columns_after_pickling(case):
    coding = learn(case["formula"])
    whole, restored = coding.design(Table(DATA)), pickle.loads(pickle.dumps(coding))
    assert np.array_equal(whole.sparse().toarray(), whole.dense())
    assert whole.index.min() >= -1 and not whole.value[whole.index < 0].any()
    for rows in ([7], [20, 3, 3], []):
        np.testing.assert_allclose(matrix(restored, DATA.iloc[rows]), whole.take(rows).dense(), atol=1e-13)


@pytest.mark.parametrize("text", ["a * b * x", "0 + a + a:x + a:b", "a/b + z", "(a + b + x)^2", "x * poly(z, 3)"])
def test_columns_equal_those_of_formulaic(text):
    ours, theirs = matrix(learn(text)), formulaic.model_matrix(text, DATA).to_numpy()
    np.testing.assert_allclose(sorted(ours.T.round(9).tolist()), sorted(theirs.T.round(9).tolist()), atol=1e-8)


def test_columns_are_described():
    coding = learn("b * poly(x, 2) + l + offset(log(z)) + offset(x)")
    assert coding.names[:6] == ("Intercept", "b[v]", "poly(x, 2)[1]", "poly(x, 2)[2]", "l[TRUE]", "b[v]:poly(x, 2)[1]")
    assert coding.term_of[:4] == ("Intercept", "b", "poly(x, 2)", "poly(x, 2)")
    assert coding.indicator.tolist() == [True, True, False, False, True, False, False]
    assert coding.reads == ("b", "x", "l", "z")
    np.testing.assert_allclose(coding.design(Table(NEW)).offset, np.log(NEW.z) + NEW.x)
    assert matrix(learn("0")).shape == (24, 0)


def test_nested_transforms_and_constants_keep_their_training_state():
    coding = learn("0 + I(scale(x)^k) + I(z - mean(z))", env={"k": 2, "z": 100})
    expected = np.column_stack([((NEW.x - DATA.x.mean()) / DATA.x.std()) ** 2, NEW.z - DATA.z.mean()])
    np.testing.assert_allclose(matrix(coding, NEW.assign(k=5)), expected)
    with pytest.raises(FormulaError, match="'z' is not a column"):
        coding.design(Table(NEW.drop(columns="z"), {"z": 100}))
    knots = learn("ns(z, knots = knots)", env={"knots": np.array([3, 4, 5])})
    assert np.array_equal(matrix(knots), matrix(learn("ns(z, knots = 3:5)")))


@pytest.mark.parametrize("text", ["poly(x, 5)", "ns(x, 4)", "bs(x, 5)", "scale(x)"])
def test_bases_do_not_depend_on_units(text):
    moved = DATA.assign(x=1e9 + 1e6 * DATA.x)
    np.testing.assert_allclose(matrix(learn(text, moved), moved), matrix(learn(text)), atol=1e-9)


def test_a_thousand_traits_take_a_few_entries_per_row():
    traits = Factor(np.tile(np.arange(1000), 24), tuple(f"t{i}" for i in range(1000)))
    table = Table(DATA).take(np.repeat(np.arange(24), 1000)).with_columns(trait=traits)
    coding = Coding.learn(expand(parse("0 + trait + trait:x + trait:a")), table)
    design = coding.design(table)
    assert (design.index.shape, design.columns) == ((24_000, 3), 4000)
    assert coding.names[::1000] == ("trait[t0]", "trait[t0]:x", "trait[t0]:a[q]", "trait[t0]:a[r]")


def test_one_level_serves_where_it_needs_no_contrast():
    assert learn("0 + b + b:x", NEW).names == ("b[v]", "b[v]:x")


@pytest.mark.parametrize(
    ("text", "data", "error", "message"),
    [
        ("x + b", NEW, DataError, "only the level 'v'"),
        ("a * b", DATA.query("a != 'q' or b != 'u'"), DataError, r"1 of its 6 cells: 'a\[q\]:b\[u\]'"),
        ("x", DATA.iloc[:0], DataError, "No rows"),
        ("Intercept", DATA.assign(Intercept=DATA.x), DataError, "both be called"),
        ("poly(year, 3)", NEW, DataError, "3 distinct values"),
        ("scale(x)", DATA.assign(x=0.1), DataError, "all the same"),
        ("ns(pmax(x, 0), 8)", DATA, DataError, "strictly between"),
        ("scale(log(x))", DATA, DataError, r"'log\(x\)' is infinite or undefined"),
        ("relevel(a, 'qq')", DATA, DataError, "Did you mean 'q'"),
        ("factor(a, levels = c('p', 'q'))", DATA, DataError, "'a' has 'r' in row"),
        ("poly(x, degre = 2)", DATA, FormulaError, "Did you mean 'degree'"),
        ("poly(x, 2.5)", DATA, FormulaError, "whole number"),
        ("poly(x, z)", DATA, FormulaError, "one column"),
        ("sqrt(z, x)", DATA, FormulaError, "too many"),
        ("I(x * c(1, 2))", DATA, FormulaError, "single"),
        ("I(2)", DATA, FormulaError, "is a constant"),
        ("pi", DATA, FormulaError, "not a column"),
    ],
)
def test_designs_that_cannot_be_built_are_explained(text, data, error, message):
    with pytest.raises(error, match=message):
        learn(text, data)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"a": ["p", "Q", "q"]}, "not fitted to: 'Q' in row 1. Did you mean 'q'"),
        ({"a": ["p", None, "q"]}, "'a' is missing in row 1"),
        ({"x": [0, 1, np.nan]}, "'x' is missing in row 2"),
        ({"x": [0, "n/a", 1]}, "'n/a' in row 1"),
        ({"x": [np.inf, 0, 1]}, "inf in row 0"),
        ({"x": 1e200, "z": 1e200}, "overflows"),
    ],
)
def test_bad_new_rows_are_named(change, message):
    with pytest.raises(DataError, match=message):
        matrix(learn("a + x:z"), NEW.assign(**change))
