"""Each plot draws the numbers of its extractor, on the axis that it is given."""

from functools import cache

import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import gllvm

SITES, SPECIES, TREE = gllvm.datasets.community()
SITES = SITES[::5].rename(columns={"latitude": "$x_"}).assign(soil=["clay", "sand"] * 15)


@cache
def fitted(count):
    fixed = "0 + pathway + `$x_`:pathway + shared(soil) + phylo_coef(1 + `$x_` | trait, tree = tree, rho = 0.5)"
    formula = f"traits(plant_001:plant_{count:03}) ~ {fixed} + latent(1 | site_id, d = 2, unique = FALSE)"
    return gllvm.fit(formula, SITES, column_data=SPECIES, env={"tree": TREE}, starts=1)


@pytest.fixture(params=[6, 50])
def fit(request):
    return fitted(request.param)


@pytest.fixture
def ax():
    axis = Figure().add_subplot()
    yield axis
    axis.figure.draw_without_rendering()  # a label read as mathematics would fail here


def test_correlations(fit, ax):
    assert fit.plot_correlations(link_residual="full", cluster=True, ax=ax) is ax
    order = [label.get_text() for label in ax.get_yticklabels()]
    sigma = fit.extract_sigma(link_residual="full").loc[order, order]
    assert_allclose(ax.images[0].get_array(), sigma / np.sqrt(np.outer(np.diag(sigma), np.diag(sigma))))


def test_variances(fit, ax):
    assert fit.plot_variances("full", ax=ax) is ax
    heights = np.array([[bar.get_height() for bar in bars] for bars in ax.containers])
    assert_allclose(heights.T.ravel(), fit.extract_proportions("full")["variance"])


def test_biplot(fit, ax):
    assert fit.plot_ordination(biplot=True, rotation="varimax", factors=(2, 1), by="soil", ax=ax) is ax
    found = fit.extract_ordination(rotation="varimax")
    assert_allclose(ax.collections[0].get_offsets(), found.scores[["LV2", "LV1"]][::2])
    longest = (found.loadings**2).sum(axis=1).idxmax()
    assert_allclose(np.divide(*ax.texts[0].xy), np.divide(*found.loadings.loc[longest, ["LV2", "LV1"]]))
    assert ax.texts[1].get_text().strip() == longest


def test_curves(fit, ax):
    assert fit.plot_curves("$x_", by="pathway", ax=ax) is ax
    slopes = [np.polyfit(*line.get_data(), 1)[0] for line in ax.lines]
    assert_allclose(slopes[:-2], fit.extract_coefficients().query("term == '`$x_`'")["estimate"])
    assert_allclose(slopes[-2:], fit.coef().filter(like="$x_"))


def test_coefficients_beside_the_tree(fit, ax):
    assert fit.plot_tree_coefficients("Intercept", ax=ax) is ax
    names = [label.get_text() for label in ax.get_yticklabels()]
    assert names == [tip for tip in TREE.tips if tip in fit.model.traits]
    own = fit.extract_coefficients().query("term == 'Intercept'").set_index("trait")
    x, y = ax.collections[1].get_offsets().T
    assert_allclose(x[np.argsort(y)], own["estimate"][names])


def test_wrong_arguments():
    fit = fitted(6)
    for call, message in [
        (lambda: fit.plot_curves("soils"), "Did you mean 'soil'"),
        (lambda: fit.plot_curves("soil", by="site_id"), "one value for each trait"),
        (lambda: fit.plot_ordination(factors=(1, 3)), "from 1 to 2"),
        (lambda: fit.plot_tree_coefficients(tree="(a:1,b:1);"), "not in the tree"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
