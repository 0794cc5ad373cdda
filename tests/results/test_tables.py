"""The everyday tables and the summary, under every method."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import drm

RNG = np.random.default_rng(0)
G = np.repeat(np.arange(30), 6)
B = RNG.multivariate_normal([0, 0], [[1, 0.3], [0.3, 0.4]], 30)[G]
DATA = pd.DataFrame({"g": G, "x": RNG.normal(size=180), "z": G % 2}, index=np.arange(180) * 10)
DATA["y"] = B[:, 0] + (1 + B[:, 1]) * DATA["x"] + RNG.normal(size=180) * np.exp(0.3 * DATA["x"] - 0.5)
DATA["w"] = DATA["y"] / 2 + RNG.normal(size=180) + RNG.normal(size=30)[G]
DATA.loc[[20, 50], "x"] = np.nan
FORMULA = drm.bf("y ~ x + (1 + x | g)", "sigma ~ x")


def test_the_tables_agree_with_one_another_and_keep_the_datas_index():
    fit = drm.fit(FORMULA, DATA, weights=1 + G % 2)
    table, used = fit.coef_table(0.9), DATA.dropna()
    assert table.attrs == {"method": "wald", "prob": 0.9} and "wald 90%" in repr(table)
    assert_allclose(table["estimate"], [*fit.coef(), *fit.coef("sigma")])
    assert_allclose(table["std_error"] ** 2, np.diag(fit.vcov()))
    effects = fit.ranef().pivot(columns="term", values="estimate").loc[used["g"].astype(str)].to_numpy()
    X = np.column_stack([np.ones(len(used)), used["x"]])
    assert_allclose(fit.fitted(), (X * (fit.coef().to_numpy() + effects)).sum(axis=1))
    assert_allclose(fit.sigma(), np.exp(X @ fit.coef("sigma")))
    assert_allclose(fit.weights(), 1 + used["z"])
    assert all(each().index.equals(used.index) for each in (fit.fitted, fit.sigma, fit.residuals, fit.weights))
    assert fit.dropped.tolist() == [20, 50]
    with pytest.raises(ValueError, match="Did you mean 'sigma'"):
        fit.coef("sigam")


def test_the_summary_shows_ranges_covariances_and_dropped_rows():
    fit = drm.fit(FORMULA, DATA)
    summary = fit.summary()
    assert_allclose(summary["Fitted ranges"].set_index("dpar").loc["sigma"], fit.sigma().agg(["min", "mean", "max"]))
    assert_allclose(summary["Random-effect SDs"]["estimate"], fit.sds()["estimate"])
    assert len(summary["Correlations"]) == 1
    assert "95% Wald" in repr(summary) and "left out 2 of the rows: '20', '50'" in repr(summary)


def test_modelled_sds_and_correlations_are_marked_and_averaged():
    fit = drm.fit(drm.bf("mvbind(y, w) ~ x + (1 | p | g)", "rho12 ~ x", "sd1(g) ~ z", "corpair(g) ~ z"), DATA)
    sds, pairs = fit.sds(), fit.corpairs()
    assert sds["modelled"].tolist() == [True, False] and pairs["level"].tolist() == ["group", "residual"]
    assert sds["estimate"][0] == pytest.approx(fit.predict(dpar="sd1(g)").mean())
    assert_allclose(pairs["estimate"], [fit.predict(dpar="corpair(g)").mean(), fit.rho12().mean()])
    assert fit.corpairs("residual")["estimate"].item() == pairs["estimate"][1]
    assert list(fit.fitted()) == ["y", "w"] and list(fit.sigma()) == ["sigma1", "sigma2"]


def test_a_correlation_with_an_sd_of_zero_is_undefined():
    data = DATA.dropna().assign(y=lambda d: d["w"] - d.groupby("g")["w"].transform("mean"))
    fit = drm.fit("y ~ (0 + factor(z) | pair)", data.assign(pair=data["g"] // 2))
    row = fit.corpairs().iloc[0]
    assert np.isnan(row["estimate"]) and (row["lower"], row["upper"]) == (-1, 1)


def test_users_labels_are_escaped_in_html():
    data = DATA.assign(f=np.where(G % 2, "<script>alert(1)</script>", "&a"), **{"<b>": DATA["x"]})
    fit = drm.fit("y ~ f + `<b>`", data.set_axis([f"<i>{k}" for k in range(180)]))
    for shown in (fit, fit.summary(), fit.check()):
        html = shown._repr_html_()
        assert not any(tag in html for tag in ("<script>", "<b>", "<i>")) and "&lt;" in html


def test_a_posterior_has_the_same_methods_and_near_the_same_answers():
    formula, new = "y ~ x + (1 + x | g)", pd.DataFrame({"x": [0.5, -1], "g": [3, 99]})
    reml, nuts = (
        drm.fit(formula, DATA, method="reml"),
        drm.fit(formula, DATA, method="nuts", draws=500, tune=300, seed=1),
    )
    draws = nuts.idata.posterior
    eta = (draws["b_mu"] + draws["r_g"].sel(g_level="3").values).values @ [1, 0.5]
    found = nuts.predict(new[:1], interval="confidence").iloc[0]
    assert_allclose(found[["lower", "estimate", "upper"]], np.quantile(eta, [0.025, 0.5, 0.975]))
    for call in (
        lambda fit: fit.predict(new, new_groups="expected", interval="prediction"),
        lambda fit: fit.predict(new, effects="average", interval="confidence"),
        lambda fit: fit.ranef(conf_int=True),
        lambda fit: fit.confint(),
        lambda fit: fit.repeatability(),
        lambda fit: fit.contrasts("x", at={"x": [0, 1]}),
    ):
        ours, theirs = (call(fit)[["estimate", "lower", "upper"]].to_numpy() for fit in (nuts, reml))
        assert (np.abs(ours - theirs) < 0.2 * np.ptp(theirs, axis=1, keepdims=True)).all()
    assert set(nuts.confint()["method"]) == {"posterior"} and "not a maximum" in repr(nuts.summary())
    assert nuts.simulate(3).shape == (178, 3) and "spread" in dict(nuts.check().findings)
    with pytest.raises(ValueError, match="posterior draws take its place"):
        nuts.confint(method="profile")
    with pytest.raises(ValueError, match="loo"):
        drm.aic_table(nuts, nuts)


def test_everyday_results_import_nothing_heavy():
    script = (
        "import sys, drm; fit = drm.fit('body_mass_g ~ sex + (1 | species)', drm.datasets.penguins())\n"
        "repr(fit.summary()), fit.predict(interval='confidence'), fit.confint(), fit.bootstrap(3), fit.check()\n"
        "print(*{'arviz', 'xarray', 'matplotlib', 'joblib', 'numpyro', 'scipy.stats'} & set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout == "\n"
