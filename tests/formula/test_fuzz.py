"""Whatever the text, the outcome is a finite design or one of our own errors."""

import contextlib

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from drm.errors import DataError, FormulaError
from drm.formula import Coding, Table, expand, parse
from drm.formula.functions import FUNCTIONS

pytestmark = pytest.mark.filterwarnings("error", "ignore::drm.errors.FitWarning")

x = np.linspace(-1, 2, 12)
TABLE = Table({"x": x, "z": np.exp(x), "a": list("pqr") * 4, "l": x > 0, "g": [1, 2] * 6}, {"k": 2, "v": [0.0, 1.0]})
ATOMS = [*"xzxzalgkv0123.", "0.5", "1e300", "'p'", "''", "TRUE", "NULL", "Inf", "`x`", "c()", "c(0, 1, 3)", "(x > 0)"]
OPERATORS = [*"++++-*:/^|&<~", "||", "==", "%in%", "%%"]
CALLS = [*(name for name in FUNCTIONS if name[0].isalpha()), "offset", "phylo", "eval"]
KEYS = ["", "", "", *(f"{key} = " for key in ("x", "df", "knots", "degree", "levels", "labels", "ref", "raw", "base"))]


def compound(inner):
    argument = st.builds(str.__add__, st.sampled_from(KEYS), inner)
    return st.one_of(
        st.builds("{} {} {}".format, inner, st.sampled_from(OPERATORS), inner),
        st.builds("{}({})".format, st.sampled_from(["", "I", "-", "!", *CALLS]), inner),
        st.builds(
            "{}({}, {})".format,
            st.sampled_from(CALLS),
            inner,
            st.lists(argument, min_size=1, max_size=2).map(", ".join),
        ),
    )


def mutate(text, place, cut, insert):
    place %= len(text)
    return text[:place] + insert + text[place + cut :]


generated = st.recursive(st.sampled_from(ATOMS), compound, max_leaves=6)
mutated = st.builds(
    mutate, generated, st.integers(0), st.integers(0, 2), st.text(max_size=2) | st.sampled_from("()`'\",=\\")
)


def attempt(text):
    with contextlib.suppress(FormulaError, DataError):
        expr = parse(text)
        try:
            assert parse(str(expr)) == expr
        except FormulaError as error:
            raise AssertionError(f"{expr} does not read back") from error
        whole = expand(expr, ["phylo"])
        for bar in whole.bars:
            assert len(TABLE.grouping(bar.group)) == len(TABLE)
        for terms in (whole, *(bar.terms for bar in whole.bars)):
            coding = Coding.learn(terms, TABLE)
            matrix = coding.design(TABLE).dense()
            assert matrix.shape == (len(TABLE), len(coding.names)) and np.isfinite(matrix).all()


@pytest.mark.parametrize("count", [600, pytest.param(100_000, marks=pytest.mark.study)])
def test_any_text_gives_a_design_or_a_named_error(count):
    quick = settings(max_examples=count, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))

    @quick
    @given(generated | mutated)
    def check(text):
        attempt(text)

    check()
