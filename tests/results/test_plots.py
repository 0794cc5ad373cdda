"""Each figure draws the numbers of its table, and renders whatever the labels are."""

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose

import drm
import gllvm

matplotlib.use("agg")
RNG = np.random.default_rng(0)
G = np.repeat(np.arange(10), 6)
DATA = pd.DataFrame({"g": [f"$\\no{k}$" for k in G], "x": RNG.normal(size=60), "f": ["$\\bad$", "_b"] * 30})
DATA = DATA.assign(
    y=DATA["x"] + RNG.normal(size=10)[G] + RNG.normal(size=60), w=RNG.normal(size=60), v=RNG.uniform(0.1, 0.5, 60)
)


@pytest.fixture(autouse=True)
def rendered():
    yield
    for number in pyplot.get_fignums():
        pyplot.figure(number).draw_without_rendering()
    pyplot.close("all")


@pytest.fixture(scope="module")
def fit():
    return drm.fit(drm.bf("y ~ x + f + (1 | g)", "sigma ~ x"), DATA)


def test_a_parameter_is_drawn_with_its_band_and_the_data_only_on_their_own_scale(fit):
    ax = fit.plot_parameter("x", "sigma")
    x, y = ax.lines[0].get_data()
    expected = fit.predict({"x": x}, "sigma", interval="confidence")
    assert_allclose(y, expected["estimate"])
    assert ax.collections[0].get_paths()[0].vertices[:, 1].max() == pytest.approx(expected["upper"].max())
    assert len(ax.collections) == 1
    ax = fit.plot_parameter("x", by="f")
    assert len(ax.lines) == 2 == len(ax.get_legend().get_texts())
    assert_allclose(ax.collections[-1].get_offsets(), DATA[["x", "y"]])
    assert_allclose(fit.plot_parameter("f").lines[0].get_ydata(), fit.marginal_means("f")["estimate"])


def test_forests_draw_their_tables(fit):
    mu, _ = fit.plot_coefficients()
    assert_allclose(np.array(mu.collections[0].get_segments())[..., 0], fit.coef_table().iloc[1:3][["lower", "upper"]])
    (ax,) = fit.plot_ranef()
    assert_allclose(ax.collections[1].get_offsets()[:, 0], np.sort(fit.ranef()["estimate"])[::-1])
    with pytest.raises(ValueError, match="2 panels"):
        fit.plot_coefficients(axes=[ax])


def test_residual_and_profile_panels(fit):
    axes = fit.plot_residuals(seed=2)
    assert_allclose(axes[0].collections[1].get_offsets()[:, 1], np.sort(fit.residuals("quantile", seed=2)))
    (ax,) = fit.plot_profile("sd_g")
    limits = fit.confint("sd_g", "profile").iloc[0][["lower", "upper"]].astype(float)
    assert_allclose(np.interp(limits, *ax.lines[0].get_data()), 3.84, atol=0.05)


def test_a_meta_analysis_has_a_forest_and_a_funnel(fit):
    meta = drm.fit("y ~ meta_V(V = v)", DATA[:12])
    ax = meta.plot_forest("g")
    assert_allclose(
        ax.patches[0].get_xy()[:3, 0], meta.confint("b_mu").iloc[0][["lower", "estimate", "upper"]].astype(float)
    )
    assert_allclose(
        meta.plot_funnel().collections[1].get_offsets(), np.column_stack([DATA["y"], DATA["v"] ** 0.5])[:12]
    )
    moderated = drm.fit("y ~ x + meta_V(V = v)", pd.concat([DATA] * 2))
    assert_allclose(moderated.plot_forest().collections[2].get_offsets()[:, 0], moderated.fitted())
    assert_allclose(moderated.plot_funnel().collections[1].get_offsets()[:, 0], moderated.residuals())
    with pytest.raises(ValueError, match="meta_V"):
        fit.plot_funnel()


def test_several_responses_get_a_curve_each():
    for several in (drm.fit("mvbind(y, w) ~ x", DATA), gllvm.fit("traits(y, w) ~ 1 + x + indep(1 | g)", DATA)):
        ax = several.plot_parameter("x")
        assert [text.get_text() for text in ax.get_legend().get_texts()] == ["y", "w"]
        assert len(several.plot_residuals()) >= 3
