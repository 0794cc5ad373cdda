"""Generated and mutated formulas, and hard data, give a model or a named reason."""

import contextlib
import warnings

import numpy as np
import pandas as pd
import pytest
from stacked import TRAITS, long, mutated, sources, wide

import drm
import gllvm
from gllvm.keywords import KEYWORDS

ENV = sources([f"g{k:02}" for k in range(14)])[0] | {"names": TRAITS, "P": [[np.nan, 0]] * 2 + [[np.nan] * 2] * 2}
ENV["columns"] = sources(TRAITS)[0]["tree"]
FRAME = wide().assign(h=lambda frame: np.where(frame["row"] % 2, "u", "v"), year=lambda frame: frame["row"] % 3)
CELLS, KINDS = long(FRAME), pd.DataFrame({"trait": TRAITS, "kind": list("pqpq")})

GROUPS = ["g", "g", "g", "row", "trait", "g:h", "g / h", "kind", "x"]
EFFECTS = ["1", "1", "0 + trait", "1 + x", "0 + x", "0 + trait + trait:x", "0 + h", "0", "kind"]
RELATED = {"": "", "phylo": "tree = tree", "animal": "pedigree = ped", "kernel": "K = K", "spatial": "coords = xy"}
OPTIONS = ["d = 2", "unique = FALSE", "unique = TRUE", "common = TRUE", "rho = NULL", "rho = 0", "lv = ~ z"]
OPTIONS += ["lv = ~ z, innovation = FALSE", "loadings = P", "name = 'n'", "d = names", "loadings = tree"]
FIXED = ["1", "0", "x", "h", "trait", "trait:x", "shared(x)", "kind:x", "offset(z)", "(1 | g)", "(1 + x | trait)"]
FIXED += ["meta_V(V = abs(x))", "phylo(1 | g, tree = tree)", "poly(x, 2)", "phylo_coef(0 + x | trait, tree = columns)"]
LEFTS = ["traits(a:d)", "traits(all_of(names))", "traits(a, b, k = log(abs(c)))", "value", "value"]
OTHERS = ["sigma ~ 0 + trait", "sigma = 0", "sigma = 1", "sigma ~ x + indep(1 | g)", "sd(g) ~ z", "zi ~ 1"]


def generated(rng):
    def keyword():
        name = rng.choice(list(KEYWORDS))
        bar = f"{rng.choice(EFFECTS)} {rng.choice(['|', '|', '||'])} {rng.choice(GROUPS)}"
        options = [
            RELATED.get(KEYWORDS[name][0], "time = year"),
            *rng.choice(OPTIONS, rng.choice(3, p=[0.6, 0.3, 0.1])),
        ]
        return f"{name}({', '.join(filter(None, [bar, *options]))})"

    right = [
        *rng.choice(FIXED, rng.integers(1, 4), replace=False),
        *(keyword() for _ in range(rng.choice([0, 1, 1, 2]))),
    ]
    return [f"{rng.choice(LEFTS)} ~ {' + '.join(right)}", *rng.choice(OTHERS, int(rng.random() < 0.3))]


def build(seed):
    rng = np.random.default_rng(seed)
    formulas = generated(rng)
    formulas[0] = mutated(formulas[0], rng) if seed % 2 else formulas[0]
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(drm.FormulaError, drm.DataError):
        data = CELLS if formulas[0].startswith("value") else FRAME
        return gllvm.Model(drm.bf(*formulas), data, column_data=KINDS, env=ENV)
    return None


def test_formulas_give_a_model_or_a_reason():
    assert sum(build(seed) is not None for seed in range(600)) > 40


COUNTS = FRAME.assign(**np.exp(FRAME[TRAITS] / 2).round())
HARD = {
    "one row": (FRAME[:1], "gaussian"),
    "two rows": (FRAME[:2], "gaussian"),
    "as many rows as traits": (FRAME[:4], "gaussian"),
    "a trait seen once": (FRAME.assign(a=FRAME["a"][:1]), "gaussian"),
    "traits never seen together": (FRAME.assign(a=FRAME["a"][:20], b=FRAME["b"][20:]), "gaussian"),
    "a repeated trait": (FRAME.assign(a=FRAME["b"]), "gaussian"),
    "a trait that its predictor fits exactly": (FRAME.assign(a=2 * FRAME["x"]), "gaussian"),
    "an outlier": (FRAME.assign(a=FRAME["a"] + 1e6 * (FRAME["row"] == 0)), "gaussian"),
    "a constant predictor": (FRAME.assign(x=1), "gaussian"),
    "huge counts": (COUNTS.assign(**COUNTS[TRAITS] * 10**6), "poisson"),
    "a species seen once": (COUNTS.assign(a=1 * (FRAME["row"] == 7)), "nbinom2"),
    "an empty site": (COUNTS.assign(**COUNTS[TRAITS].mul(FRAME["row"] > 0, axis=0)), "poisson"),
    "identical presences": (FRAME.assign(**dict.fromkeys(TRAITS, 1 * (FRAME["a"] > 1))), "binomial"),
}


@pytest.mark.parametrize("term", ["latent(1 | row)", "dep(1 | row)"])
@pytest.mark.parametrize("name", HARD)
def test_hard_data_give_a_fit_or_a_reason(name, term):
    data, family = HARD[name]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            fit = gllvm.fit(f"traits(a:d) ~ 1 + x + {term}", data, family=family, starts=2)
        except (drm.FormulaError, drm.DataError):
            return
        table, _ = fit.extract_sigma(conf_int=True), str(fit.summary())
    assert all(each.category is drm.FitWarning for each in caught)
    assert np.isfinite(fit.loglik) and np.isfinite(table["estimate"]).all()
    assert caught or (fit.converged and np.isfinite(table["std_error"]).all())


@pytest.mark.parametrize("term", ["latent(1 | row)", "dep(1 | row)"])
@pytest.mark.parametrize(
    ("name", "named"), [("a repeated trait", "'a', 'b'"), ("a trait that its predictor fits exactly", "'a'")]
)
def test_a_likelihood_that_only_the_stabiliser_bounds_is_named(name, named, term):
    with pytest.warns(drm.FitWarning, match=f"fit {named} almost exactly"):
        fit = gllvm.fit(f"traits(a:d) ~ 1 + x + {term}", HARD[name][0])
    assert "almost exactly" in str(fit.summary())
