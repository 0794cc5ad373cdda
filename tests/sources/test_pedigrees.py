"""Pedigrees as people have them."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from drm.errors import DataError, FitWarning
from drm.sources import animal

# Mrode (2005), Linear Models for the Prediction of Animal Breeding Values, table 2.1.
TABLE = pd.DataFrame({"id": [3, 4, 5, 6], "sire": [1, 1, 4, 5], "dam": [2, np.nan, 3, 2]})
LEVELS = ["6", "5", "1"]
A = np.array([[1.125, 0.6875, 0.25], [0.6875, 1.125, 0.5], [0.25, 0.5, 1]])

FORMS = {
    "plain": TABLE,
    "reversed, with a repeat": TABLE.iloc[[3, 2, 2, 1, 0]],
    "nullable": TABLE.astype("Int64"),
    "categorical": TABLE.astype("category"),
    "other names": TABLE.assign(sex="F")[["sex", "dam", "id", "sire"]].set_axis(
        ["s", "Mother", "ID", "sire_id"], axis=1
    ),
    "by position": TABLE.set_axis(["bird", "p1", "p2"], axis=1).assign(year=1),
    "indexed": TABLE.set_index("id").assign(year=1),
    "blank rows": TABLE.reindex(range(6)),
    **{f"unknown is {code!r}": TABLE.astype(object).fillna(code) for code in (0, "0", "", " ", "NA")},
}


@pytest.mark.parametrize("table", FORMS.values(), ids=FORMS)
def test_forms(table):
    source = animal(LEVELS, table)
    P = source.projection[:3].toarray()
    assert sorted(source.labels) == list("123456")
    assert_allclose(P @ np.linalg.solve(source.matrix(0).toarray(), P.T), A)


def test_an_animal_may_be_called_zero():
    table = pd.DataFrame({"id": [0, 1], "sire": [None, 0], "dam": [None, 0]})
    assert_allclose(animal(["0", "1"], table).variance(0), [1, 1.5])


def test_founders_alone():
    source = animal(["a"], pd.DataFrame({"id": ["a", "b"], "sire": None, "dam": None}))
    assert_allclose(source.matrix(0).toarray(), np.eye(2))


def test_another_code_for_unknown_is_pointed_out():
    with pytest.warns(FitWarning, match="'-9'"):
        animal(["1"], pd.DataFrame({"id": [1, 2], "sire": -9, "dam": -9}))


def test_matrices_in_place_of_the_pedigree():
    assert_allclose(animal(LEVELS, A=(A, LEVELS)).matrix(0).toarray(), np.linalg.inv(A))
    assert_allclose(animal(LEVELS, Ainv=(np.linalg.inv(A), LEVELS)).variance(0), A.diagonal())


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (TABLE.assign(sire=[6, 1, 4, 5]), "cycle through '3', '5', '6'"),
        (TABLE.assign(sire=[1, 4, 4, 5]), "cycle through '4':"),
        (TABLE.assign(id=[3, 5, 5, 6]), "'5' is in the pedigree twice"),
        (TABLE.assign(id=[3, None, 5, 6]), "Row 1 .* no id"),
        (TABLE.iloc[:3], "'6' is in the data but not in the pedigree"),
        (TABLE.rename(columns={"sire": "sex"}), "Name them"),
        (TABLE[["sire", "dam"]], "Name them"),
        (pd.DataFrame({"id": range(1, 60), "sire": [None, *range(1, 59)], "dam": [None, *range(1, 59)]}), "A = "),
        (TABLE.to_numpy(), "DataFrame"),
    ],
)
def test_faulty_pedigrees(table, message):
    with pytest.raises(DataError, match=message):
        animal(LEVELS, table)
