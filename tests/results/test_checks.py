"""Residuals of a true model are normal in every family, and `check` finds the faults that were planted."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import drm

RNG = np.random.default_rng(0)
N = 400
G, X, E = np.arange(N) // 10, RNG.normal(size=N), RNG.normal(size=N)
ETA = 0.5 * X + 0.5 * RNG.normal(size=N // 10)[G]
BASE = pd.DataFrame({"g": G, "x": X, "trials": 8})
P, COUNTS = special.expit(ETA), RNG.poisson(np.exp(1 + ETA))
RESPONSES = {
    "student": ETA + RNG.standard_t(4, N),
    "skew_normal": ETA + stats.skewnorm.rvs(3, size=N, random_state=1),
    "lognormal": np.exp(ETA + E),
    "gamma": RNG.gamma(3, np.exp(ETA)),
    "tweedie": RNG.gamma(2 * RNG.poisson(np.exp(ETA / 2)), np.exp(ETA / 2)),
    "beta": RNG.beta(9 * P, 9 - 9 * P),
    "zero_one_beta": np.where(E > 1, E > 1.5, RNG.beta(9 * P, 9 - 9 * P)),
    "binomial": RNG.binomial(1, P),
    "poisson": COUNTS,
    "nbinom2": RNG.poisson(RNG.gamma(2, np.exp(ETA))),
    "zero_inflated_poisson": COUNTS * (E < 0.7),
    "hurdle_lognormal": np.exp(ETA + RNG.normal(size=N)) * (E < 0.7),
    "cumulative_probit": np.digitize(ETA + E, [-1, 0, 1]),
}


def fit(y, right="x + (1 | g)", family="gaussian", **options):
    return drm.fit(f"y ~ {right}", BASE.assign(y=y), family=family, **options)


@pytest.mark.parametrize("family", RESPONSES)
def test_a_true_model_has_normal_residuals_and_nothing_to_report(family):
    found = fit(RESPONSES[family], family=family)
    assert stats.kstest(found.residuals("quantile"), "norm").pvalue > 0.01
    assert found.check().findings == []
    simulated = found.simulate(300, effects="conditional", seed=1).astype(float) + (family == "cumulative_probit")
    assert simulated.to_numpy().mean() == pytest.approx(found.fitted().mean(), abs=0.03, rel=0.02)
    assert 0 < found.r2()["marginal"].item() < found.r2()["conditional"].item() < 1


def test_residuals_follow_their_definitions():
    plain = fit(ETA + E, "x")
    assert_allclose(plain.residuals(), ETA + E - plain.fitted())
    assert_allclose(plain.residuals("quantile"), plain.residuals() / plain.sigma(), atol=1e-9)
    k = RNG.binomial(8, P)
    counted = drm.fit("cbind(k, trials - k) ~ x", BASE.assign(k=k), family="binomial")
    p = counted.fitted()
    assert_allclose(counted.residuals(), k / 8 - p)
    assert_allclose(counted.residuals("pearson"), (k - 8 * p) / np.sqrt(8 * p * (1 - p)))
    share = special.ndtr(counted.residuals("quantile"))
    assert ((stats.binom.cdf(k - 1, 8, p) <= share) & (share <= stats.binom.cdf(k, 8, p))).all()


def test_quantile_residuals_are_not_shrunk_with_the_effects():
    pairs = drm.fit("y ~ (1 | pair)", {"pair": np.arange(N) // 2, "y": 2 * E[np.arange(N) // 2] + X})
    assert pairs.residuals("pearson").std() < 0.8
    assert pairs.residuals("quantile").std() == pytest.approx(1, abs=0.08)


def test_the_tests_of_dispersion_and_zeros_measure_what_they_say():
    y = RESPONSES["nbinom2"]
    wrong = fit(y, "x", "poisson")
    dispersion, zeros = wrong.dispersion_test().iloc[0], wrong.zeros_test().iloc[0]
    assert dispersion["ratio"] == pytest.approx((wrong.residuals("pearson") ** 2).mean(), rel=0.03)
    assert_allclose(zeros[["observed", "expected"]], [np.sum(y == 0), np.exp(-wrong.fitted()).sum()], rtol=0.02)
    assert max(dispersion["p_value"], zeros["p_value"]) < 0.01
    right = fit(y, family="nbinom2")
    assert min(right.dispersion_test()["p_value"].item(), right.zeros_test()["p_value"].item()) > 0.05
    with pytest.raises(ValueError, match="no dispersion"):
        fit(RESPONSES["binomial"], family="binomial").dispersion_test()
    with pytest.raises(ValueError, match="family for counts"):
        fit(E).zeros_test()


@pytest.mark.filterwarnings("ignore::drm.FitWarning")
@pytest.mark.parametrize(
    ("topic", "advice", "arguments"),
    [
        ("dispersion", "nbinom2", (RESPONSES["nbinom2"], "x + (1 | g)", "poisson")),
        ("zeros", "zi ~ 1", (RESPONSES["zero_inflated_poisson"], "x + (1 | g)", "poisson")),
        ("shape", "lognormal", (RESPONSES["lognormal"],)),
        ("shape", "student", (ETA + stats.t.ppf(special.ndtr(E), 3),)),
        ("outliers", "'7'", (ETA + np.where(np.arange(N) == 7, 7, E),)),
        ("trend", "poly(x, 2)", (ETA + 0.5 * X**2 + E,)),
        ("spread", "formula for sigma", (ETA + E * np.exp(0.4 * X),)),
        ("boundary", "estimated as 0", (E - np.bincount(G, E)[G] / 10, "(1 | g)")),
        ("boundary", "1 or -1", (3 * np.sin(G) * (1 + X) + E - np.bincount(G, E)[G] / 10, "x + (1 + x | g)")),
        ("few groups", "fixed effect", (ETA + E + G % 3, "x + (1 | I(g %% 3))")),
        ("limit", "end of its range", (RNG.binomial(6, 0.5, N), "1", "nbinom2")),
        ("fit", "Separation", (X > 0, "I(x > 0)", "binomial")),
    ],
)
def test_a_planted_fault_is_found(topic, advice, arguments):
    report = fit(*arguments).check()
    assert not report.ok and any(advice in text for found, text in report.findings if found == topic), report


def test_a_rho_at_its_end_is_found():
    tree = drm.random_tree(40, 1)
    data = BASE.assign(sp=np.array(tree.tips)[G], y=E + G % 2)
    assert "rho_sp is estimated as 0" in repr(drm.fit("y ~ phylo(1 | sp, tree = tree, rho = NULL)", data).check())
