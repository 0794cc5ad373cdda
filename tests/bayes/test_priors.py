"""Priors: their defaults, their names, how they print and how they are saved."""

import json

import jax
import numpy as np
import pytest
from bayes.cases import LATENT, SOURCES, community, frame, model
from numpyro import distributions as dist
from scipy import stats

import drm
from drm import demo
from drm.bayes.saving import priors_from_json, priors_to_json


def test_default_priors_follow_the_units_of_the_data():
    data, formulas = frame(), ("y ~ x + f + (1 + x | g)", "sigma ~ x")
    plain, scaled = (
        model(*formulas, data=d).fit("map") for d in (data, data.assign(y=1e4 * data.y + 1e7, x=data.x / 1e6))
    )
    assert scaled.coef()["x"] == pytest.approx(1e10 * plain.coef()["x"], rel=1e-5)
    np.testing.assert_allclose(scaled.sds().estimate, plain.sds().estimate * [1e4, 1e10], rtol=1e-5)


def test_default_priors_keep_a_separated_model_proper():
    fit = model("b ~ x", data=frame().assign(b=lambda data: 1 * (data.x > 0)), family="binomial").fit("map")
    assert fit.converged and 2 < fit.coef()["x"] < 15 and fit.coef_table().std_error.max() < 3


def test_prior_draws_follow_the_priors_as_they_are_printed():
    made = model("y ~ x + (1 + x + w | h)", priors={"b_mu[x]": dist.StudentT(4, 1, 2), "sigma": dist.Normal(0, 3)})
    prior, table = made.prior_predictive(3000, seed=1).prior, made._report()["Priors"].set_index("parameter").prior
    assert table["b_mu[x]"] == "StudentT(4, 1, 2)" and table["cor_h"] == "LKJ(1)"
    assert table["b_sigma[Intercept]"] == "Normal(0, 3) above 0 for sigma"
    scale = float(table["sd_h[x]"].removeprefix("HalfStudentT(3, ").removesuffix(")"))
    checks = [
        (prior.b_mu[0, :, 1], stats.t(4, 1, 2).cdf),
        (prior.sigma[0], stats.halfnorm(0, 3).cdf),
        (prior.sd_h[0, :, 1], lambda x: 2 * stats.t(3, 0, scale).cdf(x) - 1),
        (prior.cor_h[0, :, 2], stats.beta(1.5, 1.5, -1, 2).cdf),
        (prior.r_h[0, :, 3, 1] / prior.sd_h[0, :, 1], stats.norm.cdf),
    ]
    assert min(stats.kstest(draws.values, cdf).pvalue for draws, cdf in checks) > 0.001


@pytest.mark.parametrize(
    "priors, message",
    [
        ({"sd_gg": dist.HalfNormal(1)}, "Did you mean 'sd_g'"),
        ({"x": dist.Normal(0, 1)}, r"Did you mean 'b_mu\[x\]'"),
        ({"b": stats.norm()}, "NumPyro distribution"),
        ({"sd": dist.Uniform(-2, -1)}, "allows no value"),
        ({"b_mu": dist.Normal(np.zeros(3), 1)}, "is for 2 values"),
    ],
)
def test_a_wrong_prior_is_refused_with_advice(priors, message):
    with pytest.raises(drm.FormulaError, match=message):
        model("y ~ x + (1 | g)", priors=priors)


def test_a_model_prints_its_equations():
    text = " ".join(repr(model("count ~ x + phylo(1 | g, tree = tree)", "sigma ~ f", family="nbinom2")).split())
    assert "count ~ nbinom2(mu, sigma) log(mu) = b_mu[Intercept] + b_mu[x] * x + r_g[Intercept]" in text
    assert "r_g ~ Normal(0, sd_g^2), at 12 levels of g, related through the tree" in text
    assert "<b>" not in model("y ~ `<b>`", data=frame().rename(columns={"x": "<b>"}))._repr_html_()


def test_every_parameter_has_its_prior_printed():
    models = [model(f"score ~ x + {term}", family="cumulative_logit") for term in SOURCES]
    models += [community(*case) for case in LATENT] + [model("y ~ x + (1 | row) + meta_V(V = V)", "sigma = 0")]
    for made in models:
        assert all(name.replace("partial", "cor") in repr(made) for name in made.description.coordinates.parameters)


@pytest.mark.parametrize(
    "make",
    [
        lambda: dist.StudentT(3, 0.1, 2.5),
        lambda: dist.HalfCauchy(0.3),
        lambda: dist.LogNormal(0.1, 0.3),
        lambda: dist.InverseGamma(2.0, 0.3),
        lambda: dist.Beta(2.0, 3.0),
        lambda: dist.Uniform(0.1, np.array([1.0, 2.0])),
        lambda: dist.TruncatedNormal(0.1, 1.0, low=0.2),
        lambda: dist.Normal(0.1, 1.0).expand([2]).to_event(1),
        lambda: dist.MultivariateNormal(np.zeros(2), np.array([[1.0, 0.3], [0.3, 2.0]])),
        lambda: dist.FoldedDistribution(dist.StudentT(3.0, 0.0, 1.0)),
    ],
)
def test_a_prior_survives_json(make):
    with jax.enable_x64(True):
        prior, x = make(), np.array([0.3, 0.7])
        again = priors_from_json(json.loads(json.dumps(priors_to_json({"b": prior}))))["b"]
        assert type(again) is type(prior)
        np.testing.assert_allclose(*jax.jit(lambda x: (again.log_prob(x), prior.log_prob(x)))(x), rtol=1e-12)


def test_only_numpyros_distributions_are_saved_or_built():
    class Mine(dist.Normal):
        pass

    assert priors_from_json(priors_to_json({"cor": dist.LKJ(2, 3.0)}))["cor"].concentration == 3
    with pytest.raises(TypeError, match="cannot be saved"):
        priors_to_json({"b": Mine(0, 1)})
    with pytest.raises(ValueError, match="not a NumPyro distribution"):
        priors_from_json({"b": {"distribution": "biject_to", "arguments": {}}})


def test_the_demo_sets_ml_beside_nuts(capsys):
    demo.main()
    (line,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith("  b_mu[sex[male]]  "))
    ml, nuts = (float(line.split()[at]) for at in (1, 4))
    assert nuts == pytest.approx(ml, abs=10)
