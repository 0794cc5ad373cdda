import io
import pickle
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from drm.errors import DataError, FitWarning, FormulaError
from drm.formula import Coding, Name, Table, expand, label, parse

pytestmark = pytest.mark.filterwarnings("error")
X = Name("x")


def read(factor):
    return [factor.levels[code] if code >= 0 else None for code in factor.codes]


def columns(text, data):
    return Coding.learn(expand(parse(text)), Table(data)).names


def stored(values, dtypes):
    frames = [pd.DataFrame({"x": pd.Series(values, dtype=dtype)}) for dtype in dtypes]
    return [
        *frames,
        *({"x": kind(values)} for kind in (list, pl.Series, pa.array)),
        *(kind({"x": values}) for kind in (pl.DataFrame, pa.table)),
    ]


@pytest.mark.parametrize(
    "data",
    [
        *stored([100, None, 2], ["float32", "float64", "Int8", "Float64", "int64[pyarrow]", object]),
        {"x": [Decimal(100), " ", 2.0]},
        {"x": np.ma.array([100, 0, 2], mask=[0, 1, 0])},
    ],
)
def test_numbers_do_not_depend_on_storage(data):
    np.testing.assert_array_equal(Table(data).evaluate(parse("x * x")), [10_000, np.nan, 4])
    assert Table(data).complete(["x"]).tolist() == [True, False, True]


@pytest.mark.parametrize(
    "data", stored(["b ", None, "a", "", " b"], [object, "str", "string", pd.ArrowDtype(pa.string())])
)
def test_text_does_not_depend_on_storage(data):
    factor = Table(data).column("x")
    assert (factor.levels, read(factor), factor.declared) == (("a", "b"), ["b", None, "a", None, "b"], False)


@pytest.mark.parametrize("data", stored([True, None, False], [object, "boolean", "bool[pyarrow]", "category"]))
def test_booleans_are_levels_or_numbers_as_needed(data):
    assert Table(data).column("x").levels == ("FALSE", "TRUE")
    np.testing.assert_array_equal(Table(data).numeric(X, "the response"), [1, np.nan, 0])


DECLARED = pd.DataFrame({"x": pd.Categorical(["hi", "lo"], ["none", "lo", "hi"], ordered=True)})


@pytest.mark.parametrize(
    "data",
    [
        DECLARED,
        pa.table(DECLARED),
        pa.table(DECLARED).to_pandas(types_mapper=pd.ArrowDtype),
        pl.DataFrame({"x": pl.Series(["hi", "lo"], dtype=pl.Enum(["none", "lo", "hi"]))}),
    ],
)
def test_a_declared_order_sets_the_reference(data):
    assert columns("x", data) == ("Intercept", "x[hi]")


def test_text_sorts_as_in_an_english_locale():
    ordered = "_a|(a|+|<5|>5|5-10|a|A|a b|a c|a_b|a-b|a.b|a/b|a1|a10|a2|aa|ab|Ab|b|B|e|é|f|ø|z".split("|")  # noqa: SIM905
    assert list(Table({"x": sorted(ordered)}).column("x").levels) == ordered


@pytest.mark.parametrize("values", [[10, 1, 2], [10.0, 1.0, 2.0], ["10", "1", " 2"], ["10.0", 1, 2.0]])
def test_groups_do_not_depend_on_storage(values):
    groups = Table({"x": values}).grouping([X])
    assert (groups.levels, groups.codes.tolist()) == (("1", "2", "10"), [2, 0, 1])


@pytest.mark.parametrize(
    "data", stored([2**60 + 1, None, 2**60], ["Int64", object])[:2] + stored([2**60 + 1, 2**60], [])
)
def test_long_identifiers_stay_apart(data):
    assert Table(data).grouping([X]).levels == (str(2**60), str(2**60 + 1))


def test_labels():
    values = [
        np.int8(3),
        np.float32(0.1),
        float(np.float32(0.1)),
        0.1 + 0.2,
        -0.0,
        "007",
        "1.10",
        b"a",
        "e\u0301",
        np.True_,
    ]
    assert list(map(label, values)) == ["3", "0.1", "0.1", "0.3", "0", "007", "1.10", "a", "é", "TRUE"]
    assert label(pd.Timestamp("2020-03-01")) == label(np.datetime64("2020-03-01")) == "2020-03-01"


def test_crossed_groups_never_collide_and_recur_in_new_data():
    table, both = Table({"x": ["a:b", "a", "a", None], "z": ["c", "b:c", "c", "c"]}), [X, Name("z")]
    labels = read(table.grouping(both))
    assert labels == ['"a:b":c', 'a:"b:c"', "a:c", None]
    assert [read(table.take([row]).grouping(both))[0] for row in range(4)] == labels


def test_the_callers_data_are_neither_changed_nor_watched():
    values = np.array([1.0, 2.0])
    frame = pd.DataFrame({" x": values}, copy=False)
    tables = [Table(frame), Table({"x": values}), Table(pl.DataFrame({"x": values})), Table(pa.table({"x": values}))]
    tables.append(tables[0].with_columns(x=values))
    values[0] = 9
    assert [table.column("x")[0] for table in tables] == [1] * 5
    assert frame.columns.tolist() == [" x"]


def test_taken_rows_keep_their_labels_and_survive_saving():
    data = pd.DataFrame({"x": ["c", "a", "b"], "z": [1, None, 3], "o": pd.Categorical([2, 1, 3], [3, 2, 1], True)})
    table = Table(data.set_axis(list("uvw"))).take([2, 0, 1]).with_columns(w=np.arange(3)).take([1, 1, 0])
    for same in (table, Table(table.frame(table.columns)), pickle.loads(pickle.dumps(table))):
        x, o = same.column("x"), same.column("o")
        assert (same.index.tolist(), same.column("w").tolist()) == (["u", "u", "w"], [1, 1, 0])
        assert (x.levels, read(x), x.declared) == (("b", "c"), ["c", "c", "b"], False)
        assert (o.levels, o.ordered, o.declared) == (("3", "2"), True, True)


def test_env_gives_constants_only():
    table = Table({"x": [1.0, 2.0]}, {"k": np.int64(2), "x": 7, "w": np.ones(2), "f": print, "log": print})
    assert table.used([parse("log(x)^k")]) == ("x",)
    assert table.evaluate(parse("c(-k, 1:k)")).tolist() == [-2, 1, 2]
    assert table.numeric(parse("k"), "a variance").tolist() == [2, 2]
    for text in ("f(x)", "f", "w", "x * w", "x - mean(x)", "__import__('os')"):
        with pytest.raises(FormulaError):
            table.numeric(parse(text), "the response")


def test_only_the_result_of_a_transform_must_be_finite():
    table = Table(pd.DataFrame({"x": [1, -1, np.nan]}, index=[7, 8, 9]))
    np.testing.assert_array_equal(table.evaluate(parse("ifelse(x > 0, log(x), 5)")), [0, 5, np.nan])
    for text in ("log(x)", "log(x) > 0", "1/(x + 1)"):
        with pytest.raises(DataError, match="in 1 of the rows; 'x' has -1 in row 8"):
            table.evaluate(parse(text))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["1,5", "2,5", "3"], "'1,5' in row 0.*decimal=','"),
        ([1.5, "n/a", 2], r"'n/a' in row 1.*na_values=\['n/a'\]"),
        ([*range(30), "3o"], "'3o' in row 30"),
        ([1, -np.inf], "-inf in row 1"),
        (pd.to_datetime(["2020-01-01", "2020-02-01"]), "dates"),
        (pd.to_timedelta([1, 2], "D"), "dates"),
        (["1/2/2020", "3/2/2020"], "dates"),
        ([[1], [2]], "collections"),
        ([1j, 2], "complex"),
    ],
)
def test_faulty_numbers_are_named_as_predictors_and_as_responses(values, message):
    with pytest.raises(DataError, match=message):
        columns("x", {"x": values})
    with pytest.raises(DataError, match=message):
        Table({"x": values}).numeric(X, "the response")


def test_numbers_stored_as_text_never_become_a_factor_unnoticed():
    data = {"x": [str(i / 2) for i in range(200)]}
    with pytest.raises(DataError, match=r"200 categories write factor\(x\); for a slope, as.numeric\(x\)"):
        columns("x", data)
    assert (len(columns("factor(x)", data)), len(columns("as.numeric(x)", data))) == (200, 2)
    assert Table(data).numeric(X, "the response")[3] == 1.5


@pytest.mark.parametrize(
    ("text", "values", "message"),
    [
        ("x", ["2019", "2020"], "read as categories"),
        ("x", ["open", "Open", "shut"], "only by case or spaces: 'open', 'Open'"),
        ("x", ["open", "n/a", "shut"], "'n/a' as a level"),
        ("as.numeric(x)", pd.Categorical([10, 20]), "where R would use their ranks"),
    ],
)
def test_doubtful_levels_are_pointed_out(text, values, message):
    with pytest.warns(FitWarning, match=message):
        columns(text, {"x": values})


@pytest.mark.parametrize(
    ("data", "error", "message"),
    [
        ({"Mass": [1]}, FormulaError, "Did you mean 'Mass'"),
        (pd.read_csv(io.StringIO("mass;age\n1;2")), FormulaError, "sep=';'"),
        (pd.DataFrame({"mass": [1], "age": [2]}).set_index("mass"), FormulaError, "reset_index"),
        (pd.DataFrame([[1, 2]], columns=["mass", "mass "]), DataError, "more than one column"),
        (pd.DataFrame([[1, 2]], columns=["mass", "mass"]), DataError, "more than one column"),
        ({"mass": [1, 2], "age": [1]}, DataError, "equal length"),
        ("birds.csv", DataError, "read_csv"),
    ],
)
def test_faulty_frames_are_explained(data, error, message):
    with pytest.raises(error, match=message):
        columns("mass", data)
