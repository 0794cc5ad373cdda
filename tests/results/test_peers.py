"""Intervals and predictions against lme4, lmerTest, glmmTMB and metafor, whose values `peers.R` recorded."""

import json
from pathlib import Path

import pandas as pd
import pytest
from numpy.testing import assert_allclose

import drm

PEERS = json.loads((Path(__file__).parent / "peers.json").read_text())
DATA, NEW = pd.DataFrame(PEERS["data"]), pd.DataFrame(PEERS["new"])


def our_name(name):
    name = name.replace("(Intercept)", "Intercept")
    if "|" not in name:
        return name if name == "sigma" else f"b_mu[{name}]"
    kind, terms, group = name.replace("|", "_").split("_")
    return f"{kind}_{group}[{', '.join(terms.split('.')[::-1])}]"


@pytest.mark.parametrize("case", PEERS["profiles"], ids=lambda case: case["formula"])
def test_profile_intervals_are_those_of_lme4(case):
    ours = drm.fit(case["formula"], DATA, family=case["family"]).confint(method="profile")
    theirs = pd.DataFrame(case["limits"], list(map(our_name, case["names"])))
    assert set(ours.index) == set(theirs.index)
    assert_allclose(ours.loc[theirs.index, ["lower", "upper"]], theirs, atol=1e-3)
    assert ((ours.loc[theirs.index, "lower"] == 0) == (theirs[0] == 0)).all()


@pytest.mark.parametrize("case", PEERS["satterthwaite"], ids=lambda case: case["method"])
def test_degrees_of_freedom_are_those_of_lmertest(case):
    table = drm.fit(case["formula"], DATA, method=case["method"]).confint("b_mu", "satterthwaite")
    assert set(table["method"]) == {"satterthwaite"}
    assert_allclose(table["df"], case["df"], rtol=2e-3)


@pytest.mark.parametrize("case", PEERS["predictions"], ids=lambda case: f"{case['family']}-{case['method']}")
def test_predictions_and_errors_are_those_of_glmmtmb(case):
    fit = drm.fit(drm.bf(*case["formulas"]), DATA, family=case["family"], method=case["method"])
    found = {
        "link": fit.predict(NEW, scale="link", interval="confidence"),
        "mean": fit.predict(NEW, "mean", interval="confidence"),
        "population": fit.predict(NEW, scale="link", effects="population", interval="confidence"),
        "fitted": fit.predict(dpar="mean", interval="confidence"),
    }
    for kind, table in found.items():
        assert_allclose(table["estimate"], case[kind][0], rtol=2e-4, atol=2e-4, err_msg=kind)
        assert_allclose(table["std_error"], case[kind][1], rtol=1e-3, err_msg=kind)

    theirs = pd.DataFrame(case["effects"]).replace("(Intercept)", "Intercept").set_index(["grp", "term"])
    ours = fit.ranef("g", conf_int=True).set_index("term", append=True).loc[theirs.index]
    assert_allclose(ours["estimate"], theirs["condval"], atol=2e-4)
    assert_allclose(ours["std_error"], theirs["condsd"], rtol=1e-3)


def test_i_squared_is_that_of_metafor():
    fit = drm.fit("y ~ x + meta_V(V = v)", DATA.assign(v=DATA["effort"] / 2), method="reml")
    assert 100 * fit.confint("I2")["estimate"].item() == pytest.approx(PEERS["I2"], abs=0.01)
