"""Bad input is refused before fitting, with what is wrong and what to write instead."""

import numpy as np
import pandas as pd
import pytest
from stacked import sources

import drm
from drm import DataError, FormulaError

LABELS = list("abcdefgh")
ENV, _ = sources(LABELS)
RNG = np.random.default_rng(0)
DATA = pd.DataFrame(RNG.normal(size=(32, 3)), columns=["y", "y2", "x"])
DATA = DATA.assign(g=LABELS * 4, z=np.tile(RNG.normal(size=8), 4), v=0.2, row=range(32), one="only")
PHYLO = "phylo(1 | p | g, tree = tree)"
FOUR = [f"mu1 = y ~ {PHYLO}", f"mu2 = y2 ~ {PHYLO}", f"sigma1 ~ {PHYLO}", f"sigma2 ~ {PHYLO}"]
SLOPES = "y ~ (1 + x + y2 | g)"


@pytest.mark.parametrize(
    ("formulas", "message"),
    [
        (["y ~ xx"], "'xx' is not a column.*Did you mean 'x'"),
        (["yy ~ x"], "'yy' is not a column"),
        (["y ~ x z"], "z"),
        (["y + x"], "no '~'"),
        (["~ x"], "no left side"),
        (["y ~ x", "sigam ~ x"], "Did you mean 'sigma'"),
        (["y ~ x", "sigma ~ x", "sigma ~ z"], "two formulas for sigma"),
        (["y ~ x", "y2 ~ x"], "mu1 = ...' and 'mu2"),
        (["mu1 = y ~ x"], "needs a response for mu2"),
        (["mvbind(y, y2, x) ~ 1"], "gllvm.fit"),
        (["cbind(y, y2) ~ x"], "mvbind"),
        (["y ~ x", "sigma = -1"], "outside the range"),
        (["y ~ x", "sigma = 0"], "something else must let each row differ"),
        (["y ~ (1 | row)"], "cannot be told from the residual"),
        (["y ~ (1 | g) + (1 + x | g)"], r"\(1 \| g\) \+ \(0 \+ x \| g\)"),
        (["y ~ x", "sd(g) ~ z"], "needs a random effect"),
        (["y ~ (1 | g)", "sd(g) ~ (1 | z)"], "takes no random effects"),
        (["y ~ (1 | g)", "sd(g) ~ z", "sd(g) ~ 1"], "model the same SD"),
        (["y ~ (1 | g)", 'sd(g, coef = "x") ~ z'], "which are 'mu:Intercept'"),
        (["y ~ (1 | g)", 'sd(g, level = "phylo") ~ z'], "matches 0 blocks"),
        (["y ~ (1 | g)", 'sd(g, dpars = "mu") ~ z'], "Did you mean 'dpar'"),
        ([SLOPES, "corpair(g) ~ z"], "must name its pair"),
        (["y ~ (1 | g)", "sigma ~ (1 | g)", 'corpair(g, from = "mu", to = "sigma") ~ z'], "one label"),
        (
            [SLOPES, 'corpair(g, from = "mu", to = "mu:x") ~ z', 'corpair(g, from = "mu:x", to = "mu:y2") ~ z'],
            "must share its `from`",
        ),
        ([*FOUR, 'sd1(g, level = "phylogenetic") ~ z'], "four-effect phylogenetic block"),
        ([f"y ~ {PHYLO}", "sigma ~ (1 | p | g)"], "label 'p' joins terms"),
        (["y ~ phylo(1 | g)"], "tree"),
        (["y ~ phylo(1 | g, tree = trees)"], "no object called 'trees'.*env="),
        (["y ~ phylo(1 | g, tree = read.tree('t.nwk'))"], "cannot compute"),
        (["y ~ phylo(1 | g, tre = tree)"], "Did you mean 'tree'"),
        (["y ~ phylo(1 | g, tree = tree, rho = 1.5)"], "from 0 to 1"),
        (["y ~ phylo(1 | g, tree = tree, model = 'EB')"], "no model 'EB'"),
        (["y ~ phylo_interaction(1 | g, tree1 = tree, tree2 = tree)"], "pair of groups"),
        (["y ~ ar1(1 | g)"], "`time = ...`"),
        (["y ~ x", "sigma ~ meta_V(V = v)"], "belongs in the formula of a Gaussian response"),
        (["y ~ meta_V(V = v) + meta_V(V = z)"], "two meta_V"),
        (["y ~ latent(1 | g, d = 2)"], "gllvm"),
    ],
)
def test_formulas(formulas, message):
    with pytest.raises(FormulaError, match=message):
        drm.Model(drm.bf(*formulas), DATA, env=ENV)


@pytest.mark.parametrize(
    ("formulas", "changes", "message"),
    [
        (["y ~ (1 | g)", "sd(g) ~ x"], {}, "'x' varies within g 'a'.*group mean"),
        (["y ~ (1 + x | g)", "corpair(g) ~ x"], {}, "'x' varies within g"),
        (["y ~ x + twice"], {"twice": 2 * DATA["x"]}, "'twice' is aliased.*'x'"),
        (["y ~ x", "sigma ~ g + z"], {}, "formula for sigma.*'z' is aliased"),
        (["y ~ v"], {}, "'v' is aliased.*'Intercept'"),
        (["y ~ x + factor(row)"], {}, "33 coefficients but only 32 rows"),
        (["y ~ (1 | one)"], {}, "only the level 'only'"),
        (["y ~ one"], {}, "only the level 'only'"),
        (["v ~ x"], {}, "is constant"),
        (["y ~ x"], {"y": 3 * DATA["x"]}, "fit it exactly"),
        (["y ~ x"], {"x": np.nan}, "no values in 'x'"),
        (["y ~ x + z"], {"x": DATA["x"][:9], "z": DATA["z"][9:]}, "each row lacks one of 'x', 'z'"),
        (["y ~ meta_V(V = x)"], {}, "sampling variance, as it is negative"),
        (["y ~ phylo(1 | g, tree = tree)"], {"g": DATA["g"].replace("a", "aa")}, "'aa' is in the data but not.*'a'"),
    ],
)
def test_data(formulas, changes, message):
    with pytest.raises(DataError, match=message):
        drm.Model(drm.bf(*formulas), DATA.assign(**changes), env=ENV)


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        (np.eye(31), "31 by 31.*32 by 32"),
        (np.ones(31), "each of the 32 rows"),
        (2 * np.ones((32, 32)) - np.eye(32), "not positive semi-definite"),
        (np.eye(32) + 0.1 * np.eye(32, k=1), "not symmetric"),
    ],
)
def test_sampling_matrices(matrix, message):
    with pytest.raises(DataError, match=message):
        drm.Model("y ~ meta_V(V = V)", DATA, env={"V": matrix})


def test_weights():
    with pytest.raises(FormulaError, match="full V"):
        drm.Model("y ~ meta_V(V = V)", DATA, env={"V": np.eye(32) + 0.1}, weights="v")
    for weights, message in [("x", "negative"), (np.ones(5), "32 rows"), (np.zeros(32), "Every weight is 0")]:
        with pytest.raises(DataError, match=message):
            drm.Model("y ~ x", DATA, weights=weights)


def test_lambda_cannot_be_told_from_a_free_sigma():
    with pytest.raises(FormulaError, match="Pagel's lambda.*'sigma = 0'"):
        drm.Model("y ~ phylo(1 | g, tree = tree, rho = NULL)", DATA[:8], env=ENV)


def test_objects_come_from_the_caller_but_functions_do_not():
    own, degree, shout = ENV["tree"], 2, print  # noqa: F841
    assert drm.Model("y ~ poly(x, degree) + phylo(1 | g, tree = own)", DATA).env == {"own": own, "degree": 2}
    with pytest.raises(FormulaError, match="shout"):
        drm.Model("y ~ shout(x)", DATA)


def test_spellings_of_a_bf():
    texts = ["mu1 = y ~ x", "mu2 = y2 ~ 1", "sigma1 = ~ x"]
    assert drm.bf(*texts) == drm.bf(mu1="y ~ x", mu2="y2 ~ 1", sigma1="sigma1 ~ x") == drm.bf(f"bf({', '.join(texts)})")
    assert drm.bf(*drm.bf(*texts).texts) == drm.bf(*texts)
