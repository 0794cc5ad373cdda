"""Files as people save them, and calls as a user of R writes them: the clean result, or a message with the cause."""

import io
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest

import drm
import gllvm

pytestmark = pytest.mark.filterwarnings("error::drm.FitWarning")

RNG = np.random.default_rng(0)
SPECIES = ["Parus major", "Pica pica", "Apus apus", "Turdus merula"]
TREE = "((Parus_major:1,Turdus_merula:1):2,(Pica_pica:2.5,Apus_apus:2.5):0.5);"
BIRDS = pd.DataFrame({"species": SPECIES * 8, "site": RNG.choice(["Zürich", "north wood"], 32)}).assign(
    date=pd.date_range("2021-03-01", periods=32, freq="3D"),
    temp=RNG.normal(2, 5, 32).round(1),
    mass=(RNG.normal(1200, 30, 32) + np.tile([0, 90, -70, 20], 8)).round(1),
    eggs=RNG.poisson(4, 32),
)
CSV = BIRDS.to_csv(index=False, lineterminator="\n")
HEADER, FIRST, *REST = CSV.splitlines()
FORMULAS = {
    drm: "mass ~ site + temp + phylo(1 | species, tree = tree)",
    gllvm: drm.bf("traits(mass, eggs) ~ 1 + site + temp + phylo_indep(1 | species, tree = tree)", "sigma ~ 0 + trait"),
}


def fit(package, text, **reading):
    return package.fit(FORMULAS[package], pd.read_csv(io.BytesIO(text.encode()), **reading), env={"tree": TREE})


def with_first(column, text):
    cells = dict(zip(HEADER.split(","), FIRST.split(","))) | {column: text}
    return "\n".join([HEADER, ",".join(cells.values()), *REST])


CLEAN = {
    "Windows": "\ufeff" + CSV.replace("\n", "\r\n"),
    "blank rows": "\n".join([HEADER, FIRST, "", ",,,,,", *REST, ",,,,,", " "]),
    "spaces after commas": CSV.replace(",", ", "),
    "spaces after names": CSV.replace(",", " ,"),
    "a web page's spaces": with_first("species", "Parus\xa0major\u200b"),
    "underscores": CSV.replace("Pica pica", "Pica_pica"),
    "macOS accents": CSV.replace("ü", "u\u0308", 3),
}


@pytest.mark.parametrize("package", FORMULAS)
@pytest.mark.parametrize("text", CLEAN.values(), ids=CLEAN)
def test_files_that_give_the_clean_result(package, text):
    assert fit(package, text).loglik == pytest.approx(fit(package, CSV).loglik)


FAULTY = {
    "semicolons": (CSV.replace(",", ";"), {}, "sep=';'"),
    "decimal commas": (CSV.replace(",", ";").replace(".", ","), {"sep": ";"}, "in row 0.*decimal=','"),
    "thousands": (with_first("mass", '"1,234.5"'), {}, "'1,234.5' in row 0.*thousands=','"),
    "a title": ("Birds of 2021,,,,,\n" + CSV, {}, "title above its header.*skiprows"),
    "capitals": (CSV.replace("mass", "Mass"), {}, "Did you mean 'Mass'"),
    "a spreadsheet's error": (with_first("temp", "#DIV/0!"), {}, r"in row \(?0.*na_values"),
    "n/a": (with_first("mass", "n/a"), {"keep_default_na": False}, "'n/a' in row 0.*na_values"),
    "a typographic minus": (with_first("temp", "\u22121.5"), {}, r"in row \(?0.*typographic minus sign"),
    "numbers as text": (CSV, {"dtype": {"temp": str}}, r"as.numeric\(temp\)"),
    "a misspelt species": (with_first("species", "Parus minor"), {}, "'Parus minor'.*Did you mean 'Parus_major'"),
    "a row of totals": (CSV + "Total,Zürich,,1,1,1", {}, "'Total' is in the data but not in the tree.* and 1 more"),
    "a header alone": (HEADER, {}, "empty"),
}


@pytest.mark.parametrize("package", FORMULAS)
@pytest.mark.parametrize("name", FAULTY)
def test_files_whose_fault_is_named(package, name):
    text, reading, message = FAULTY[name]
    with pytest.raises((drm.DataError, drm.FormulaError), match=message):
        fit(package, text, **reading)


@pytest.mark.parametrize(
    "style", ["%Y-%m-%dT%H:%M", "%d.%m.%Y", "%m/%d/%y", "%d %b %Y", "%d-%b-%y", "%d-%b", "%B %d, %Y"]
)
def test_dates_never_become_a_factor_unnoticed(style):
    with pytest.raises(drm.DataError, match="holds dates or times.*pd.to_datetime"):
        drm.fit("mass ~ date", BIRDS.assign(date=BIRDS["date"].dt.strftime(style)))


@pytest.mark.parametrize("levels", [["1 marsh", "2 decoy"], ["50:50", "25:75"], ["May", "June"]])
def test_labels_that_only_resemble_dates_are_levels(levels):
    assert len(drm.fit("mass ~ kind", BIRDS.assign(kind=levels * 16)).coef()) == 2


def test_names_with_dots_spaces_accents_and_keywords():
    names = {"mass": "body.mass", "temp": "température (°C)", "site": "class", "species": "bird species"}
    formula = drm.bf("body.mass ~ class + `température (°C)` + (1 | `bird species`)", "sigma ~ class")
    plain = drm.fit(drm.bf("mass ~ site + temp + (1 | species)", "sigma ~ site"), BIRDS)
    assert drm.fit(formula, BIRDS.rename(columns=names)).loglik == pytest.approx(plain.loglik)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("mass ~ temp", {"family": "Gamma"}, "Write 'gamma'"),
        ("mass ~ temp", {"REML": True}, "method='reml'"),
        ("mass ~ temp", {"random": "~ 1 | species"}, r"\(1 \| g\)"),
        ("mass ~ temp", {"phy": TREE}, "env="),
        ("mass ~ temp", {"env": TREE}, "env must be a dict"),
        ("mass ~ temp", {"priors": "normal(0, 1)"}, "priors must be a dict"),
        ("mass ~ temp", {"weights": "1 / eggs"}, "pass them as an array"),
        ("mass ~ temp", {"famly": "gamma"}, "Did you mean 'family'"),
        ("eggs | trials(10) ~ temp", {"family": "binomial"}, r"cbind\(successes"),
        ("mass | se(temp) ~ 1", {}, "meta_V"),
        ("mass ~ C(site, contr.sum)", {}, "treatment contrasts"),
        ("mass ~ ar1(0 + date | species)", {}, r"ar1\(1 \| id, time = year\)"),
        ("site ~ temp", {}, "'binomial' .two."),
        (["eggs ~ temp", "shape ~ site"], {"family": "nbinom2"}, "called 'sigma'"),
        (["eggs ~ temp", "sigma ~ site"], {"family": "poisson"}, "family='nbinom2'"),
    ],
)
def test_spellings_from_r_point_to_ours(formula, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        drm.fit(formula, BIRDS, **options)


def test_formulas_from_r_paste_in_whole_and_lose_no_digits():
    formulas = drm.bf("mass ~ temp", "sigma = 30.123456789")
    assert drm.bf("drm_formula(mass ~ temp, sigma = 30.123456789)") == formulas == drm.bf(*formulas.texts)


def test_ordered_categories_keep_their_declared_or_numeric_order():
    codes = np.digitize(BIRDS["temp"] + BIRDS["eggs"], [3, 8])
    plain = drm.fit("y ~ temp", BIRDS.assign(y=codes), family="cumulative_logit")
    words = pd.Categorical.from_codes(codes + 1, ["none", "low", "medium", "high"])
    for values in (np.array([2, 10, 100])[codes], np.array(["2", "10", "100"])[codes], words):
        other = drm.fit("y ~ temp", BIRDS.assign(y=values), family="cumulative_logit")
        assert other.coef().item() == pytest.approx(plain.coef().item())
    with pytest.raises(drm.DataError, match="order of its categories.*pd.Categorical"):
        drm.fit("y ~ temp", BIRDS.assign(y=words.astype(str)), family="cumulative_logit")


def test_a_tree_whose_lengths_were_rounded_gives_the_same_fit():
    tree = drm.random_tree(32, seed=1)
    data = BIRDS.assign(species=tree.tips, mass=np.linalg.cholesky(tree.covariance()) @ BIRDS["temp"] + BIRDS["eggs"])
    exact, rounded = (
        drm.fit("mass ~ phylo(1 | species, tree = tree)", data, env={"tree": each})
        for each in (tree, drm.Tree(tree.parent, tree.length.round(4), tree.labels))
    )
    assert rounded.loglik == pytest.approx(exact.loglik, abs=1e-3)


@pytest.mark.parametrize("package", FORMULAS)
@pytest.mark.parametrize(
    "term",
    ["trap(temp)", "I(trap())", "trap.method(temp)", "{trap()}", "eval('trap()')", "phylo(1 | species, tree = trap())"],
)
def test_a_formula_calls_none_of_the_callers_functions(package, term):
    trap = Mock()
    with pytest.raises(drm.FormulaError):
        package.fit(f"{'mass' if package is drm else 'traits(mass, eggs)'} ~ 1 + {term}", BIRDS, env={"trap": trap})
    assert not trap.mock_calls
