"""Naming, saving and extending families."""

import json
import pickle
import re
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np
import pytest
from families.table import ROWS
from scipy import stats

from drm import families
from drm.errors import FormulaError
from drm.families import Family, Pair, describe, resolve, restore
from drm.families.catalogue import CONSTRUCTORS
from drm.families.links import LOG
from drm.families.support import COUNTS

DOCS = (Path(__file__).parents[2] / "docs" / "families.md").read_text(encoding="utf-8")


@pytest.mark.filterwarnings("ignore::DeprecationWarning:mpmath")  # pickle looks for a ufunc in every module
@pytest.mark.parametrize("family", [row.family for row in ROWS], ids=[row.label for row in ROWS])
def test_a_family_is_a_value(family):
    for copy in (
        pickle.loads(pickle.dumps(family)),
        restore(json.loads(json.dumps(describe(family)))),
        resolve(family),
    ):
        assert (copy, hash(copy), repr(copy)) == (family, hash(family), repr(family))
    assert pickle.loads(pickle.dumps(family.links)) == family.links
    assert resolve(family, family.dpars) == family
    assert family.builtin


def test_different_densities_have_different_reprs():
    assert len({repr(row.family) for row in ROWS}) == len({row.family for row in ROWS}) == len(ROWS)


def test_labels_are_not_compiled():
    ordinal, multinomial = resolve("cumulative_logit"), resolve("multinomial")
    assert ordinal.with_categories(("a", "b")).kernel == ordinal.with_categories(("x", "y", "z")).kernel
    assert multinomial.with_categories(("a", "b")).kernel == multinomial.with_categories(("x", "y")).kernel


def test_every_family_is_exported_tested_and_documented():
    for name in CONSTRUCTORS:
        assert resolve(getattr(families, name)).name == name
        assert name in {row.family.name for row in ROWS}
        assert f"`{name}`" in DOCS


@pytest.mark.parametrize(
    ("written", "dpars", "expected"),
    [
        ("binomial(link = 'probit')", (), families.binomial(link="probit")),
        ('binomial("cloglog")', (), families.binomial(link="cloglog")),
        ("Gamma(link = log)", (), families.gamma()),
        ("bernoulli()", (), families.binomial()),
        ("student(link = 'identity')", (), families.student()),
        ("ordinal_probit", (), families.cumulative_probit()),
        ("cumulative(link = 'probit')", (), families.cumulative_probit()),
        ("delta_gamma", (), families.hurdle_gamma()),
        ("lognormal", ["hu"], families.hurdle_lognormal()),
        ("truncated_nbinom2", ["sigma", "hu"], resolve("nbinom2", ["hu"])),
        (["gaussian", families.gaussian], ["rho12"], families.biv_gaussian()),
        (("poisson", "gamma"), ["zi1", "hu2"], Pair(resolve("zero_inflated_poisson"), families.hurdle_gamma())),
    ],
)
def test_spellings(written, dpars, expected):
    assert resolve(written, dpars) == expected


@pytest.mark.parametrize(
    ("written", "dpars", "message"),
    [
        ("poison", (), "Did you mean 'poisson'"),
        ("Gamma", (), "inverse link"),
        ("quasipoisson", (), "nbinom1"),
        ("binomial(link = 'probitt')", (), "Did you mean 'probit'"),
        ("student(link = 'log')", (), "no choice of link"),
        ("cumulative_logit(link = 'probit')", (), "no choice of link"),
        ("cumulative_logit(link = 'identity')", (), "no choice of link"),
        ("poisson() + 1", (), "Cannot read"),
        (3, (), "not a family"),
        (["gaussian"] * 3, (), "not a family"),
        ("gaussian", ["zi"], "cannot take 'zi'"),
        ("gaussian", ["hu"], "cannot take 'hu'"),
        ("gamma", ["zi"], "formula for 'hu'"),
        ("truncated_poisson", ["zi"], "formula for 'hu'"),
        ("poisson", ["zi", "hu"], "excludes 'zi'"),
        ("multinomial", ["zi"], "cannot take 'zi'"),
        ("truncated_gamma", (), "for counts"),
        ("biv_lognormal", ["hu1"], "pair of families"),
        (("ordinal", "poisson"), (), "gllvm"),
    ],
)
def test_refusals(written, dpars, message):
    with pytest.raises(FormulaError, match=message):
        resolve(written, dpars)


def test_a_pair_numbers_its_names():
    pair = resolve(("binomial", "gaussian"), ["zi1"])
    assert pair.dpars == ("mu1", "mu2", "zi1", "sigma2")
    assert pair.columns == ("y1", "y2", "trials1", "known2")
    assert (pair.locations, pair.gaussian_in, pair.scale_of) == (("mu1", "mu2"), ("mu2",), {"sigma2": "mu2"})


def documented_family():
    namespace = {"__name__": "example"}
    exec(re.search(r"```python\n(.*?)```", DOCS.partition("## Adding a family")[2], re.DOTALL)[1], namespace)
    return namespace["Weibull"]


def test_the_documented_family_works():
    family, y = resolve(documented_family(), ["hu"]), {"y": np.array([0.0, 0.5, 3.0])}
    with jax.enable_x64(True):
        found = np.asarray(family.log_density(family.prepare(y), {"mu": 0.3, "shape": 0.5, "hu": 0.0}))
    positive = stats.weibull_min.logpdf(y["y"][1:], np.exp(0.5), scale=np.exp(0.3))
    assert found == pytest.approx(np.log(0.5) + np.append(0, positive))
    assert family.name == "hurdle_weibull" and np.isfinite(family.start(y)["mu"]).all()
    with pytest.raises(NotImplementedError, match="weibull family has no method `sample"):
        family.sample(np.random.default_rng(), dict.fromkeys(family.dpars, 0.0), {})


def test_a_redefined_family_shares_no_compiled_code_but_restores_a_fit():
    before, after = (resolve(documented_family(), ["hu"]) for _ in range(2))
    assert repr(before) != repr(after) and not before.builtin
    assert restore(describe(before), after) == after
    with pytest.raises(FormulaError, match="Weibull"):
        restore(describe(before))


def test_a_users_count_family_can_be_truncated():
    @dataclass(frozen=True)
    class Geometric(Family):
        shift: float = 0.0
        links, support, discrete = {"mu": LOG}, COUNTS, True

        def log_density(self, y, eta):
            return y["y"] * (eta["mu"] + self.shift) - (y["y"] + 1) * jax.nn.softplus(eta["mu"] + self.shift)

    assert repr(Geometric(1.0)) != repr(Geometric()) and "#" in repr(Geometric())
    with jax.enable_x64(True):
        found = np.asarray(families.Truncated(Geometric()).log_density({"y": np.array([1.0, 4.0])}, {"mu": 0.0}))
    assert found == pytest.approx(stats.geom.logpmf([1, 4], 0.5))
