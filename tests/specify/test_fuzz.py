"""Generated and mutated sets of formulas give a model or a named reason."""

import contextlib
import warnings

import numpy as np
from stacked import mutated, sources, wide

import drm

DATA = wide().assign(h=lambda frame: np.where(frame["row"] % 2, "u", "v"), year=lambda frame: frame["row"] % 3)
ENV = sources(sorted(set(DATA["g"])))[0] | {"V": np.eye(len(DATA)) + 0.1}
TERMS = ["x", "0", "h * z", "ns(x, 2)", "offset(z)", "(1 | g)", "(1 + x | p | g)", "(0 + h || g)", "(1 | g / h)"]
TERMS += ["(1 | row)", "meta_V(V = V)", "meta_V(V = abs(x))", "ar1(1 | g, time = year)", "relmat(1 | g, K = K)"]
TERMS += ["phylo(1 | p | g, tree = tree)", "phylo(x | g, tree = tree, rho = NULL)", "animal(1 | g, pedigree = ped)"]
TERMS += ["spatial(1 | g, coords = xy, range = NULL)", "phylo(1 | g, tree = tree, model = 'OU')"]
RESPONSES = [["a ~", "sigma ~"], ["mu1 = a ~", "mu2 = b ~", "sigma2 ~", "rho12 ~"], ["mvbind(a, b) ~", "sigma1 ~"]]
OTHERS = ["sd(g) ~ z", "sd1(g) ~ z", "corpair(g) ~ z", "sigma = 0", "sigma1 = 0", "rho12 = 0.5"]
OTHERS += ["sd(g, coef = 'x', level = 'phylogenetic') ~ z", "corpair(g, from = 'mu1', to = 'sigma2') ~ 0 + z"]


def build(seed):
    rng = np.random.default_rng(seed)
    lefts = RESPONSES[rng.integers(3)]
    formulas = [f"{left} {' + '.join(rng.choice(TERMS, rng.integers(1, 3)))}" for left in lefts if rng.random() < 0.8]
    formulas += list(rng.choice(OTHERS, rng.integers(2)))
    formulas = [mutated(text, rng) if rng.random() < 0.25 else str(text) for text in formulas]
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(drm.FormulaError, drm.DataError):
        return drm.Model(drm.bf(*formulas), DATA, env=ENV)
    return None


def test_formulas_give_a_model_or_a_reason():
    assert sum(build(seed) is not None for seed in range(500)) > 25
