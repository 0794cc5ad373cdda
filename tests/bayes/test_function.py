"""`model.numpyro`: the density of the Laplace path, and an ordinary NumPyro model."""

import jax
import numpy as np
import numpyro
import pytest
from bayes.cases import LATENT, SOURCES, community, frame, model
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from numpyro import distributions as dist
from numpyro.infer import SVI, Predictive, Trace_ELBO, autoguide
from numpyro.infer.util import log_density
from scipy import stats

import drm
from drm.bayes.laws import QUICK, Scale
from drm.laplace.marginal import Marginal


@pytest.fixture(autouse=True)
def double():
    with jax.enable_x64(True):
        yield


def check_densities_agree(model, seed=0):
    """In NumPyro a parameter is natural and a field is standard normal, so the densities differ by Jacobians."""
    description, rng = model.description, np.random.default_rng(seed)
    marginal, theta = Marginal(description), rng.normal(0, 0.2, description.coordinates.size)
    values, parameters = description.coordinates.values(theta), description.coordinates.parameters
    sites = {name: parameters[name].natural(link) for name, link in values.items()}
    sites |= {f"z_{name}": rng.normal(size=nodes.shape) for name, nodes in marginal.layout.nodes.items()}

    def in_jax(sites):
        roots = [f.source.correlate(jax.numpy.eye(f.source.nodes), f.shape_value(values)) for f in description.fields]
        return log_density(model.numpyro, (), {}, sites)[0], roots

    density, roots = jax.device_get(jax.jit(in_jax, compiler_options=QUICK)(sites))
    u = np.concatenate([[], *((root @ sites[f"z_{f.name}"]).ravel() for f, root in zip(description.fields, roots))])
    precision, constant = marginal.prior(theta)
    joint = marginal.joint(marginal.layout.multipliers.at(theta), precision, u).value + constant
    joint += model.penalty.value(theta) - len(u) * np.log(2 * np.pi) / 2
    jacobian = sum(f.factor.rank * np.linalg.slogdet(root)[1] for f, root in zip(description.fields, roots))
    jacobian -= sum(Scale.of(parameters[name]).log_jacobian(link) for name, link in values.items())
    assert density == pytest.approx(joint + jacobian, rel=1e-9)


RESPONSES = {"gaussian": "y", "student": "y", "nbinom2": "count", "gamma": "size", "cumulative_logit": "score"}


@settings(max_examples=20, deadline=None, derandomize=True)
@given(
    family=st.sampled_from(list(RESPONSES)),
    fixed=st.sampled_from(["1", "x", "x * f", "poly(x, 2) + offset(w)"]),
    random=st.sampled_from(["(1 | g)", "(1 + x | p | g)", "(1 + f | g)", "(1 + x || g) + (1 | h)", "(1 | g/f)"]),
    scale=st.sampled_from(["1", "x + f", "(1 | p | g)", "x + (1 | h)"]),
    level_model=st.sampled_from([[], ["sd(g) ~ w"]]),
    weights=st.sampled_from([None, "weight"]),
    rows=st.integers(60, 200),
)
def test_generated_formulas_have_the_density_of_the_laplace_path(
    family, fixed, random, scale, level_model, weights, rows
):
    formulas = [f"{RESPONSES[family]} ~ {fixed} + {random}", *level_model]
    formulas += [f"sigma ~ {scale}"] * (family != "cumulative_logit")
    try:
        made = model(*formulas, data=frame(rows, rows), family=family, weights=weights)
    except drm.FormulaError:
        assume(False)
    check_densities_agree(made, rows)


@pytest.mark.parametrize("term", [*SOURCES, "meta_V(V = V)", "meta_V(V = vi)"])
def test_each_source_has_the_density_of_the_laplace_path(term):
    check_densities_agree(model(f"y ~ x + {term}"))


@pytest.mark.parametrize(
    "family, formulas",
    [
        ("skew_normal", ["y ~ x"]),
        ("tweedie", ["amount ~ x"]),
        ("hurdle_lognormal", ["amount ~ x", "hu ~ (1 | g)"]),
        ("zero_one_beta", ["cover ~ x"]),
        ("beta_binomial", ["cbind(count, some) ~ x"]),
        ("truncated_nbinom1", ["some ~ x"]),
        ("poisson", ["count ~ x", "zi ~ x"]),
        ("multinomial", ["f ~ x"]),
        ("gaussian", ["y ~ x + (1 | row)", "sigma = 0"]),
        (("gaussian", "poisson"), ["mu1 = gappy ~ (1 | p | g)", "mu2 = count ~ (1 | p | g)"]),
        (
            "biv_gaussian",
            ["mu1 = y ~ (1 | p | g)", "mu2 = gappy ~ (1 | p | g)", "corpair(g, from = 'mu1', to = 'mu2') ~ w"],
        ),
    ],
)
def test_other_families_have_the_density_of_the_laplace_path(family, formulas):
    check_densities_agree(model(*formulas, family=family))


@pytest.mark.parametrize("family, terms", LATENT)
def test_latent_factors_have_the_density_of_the_laplace_path(family, terms):
    check_densities_agree(community(family, terms))


def test_the_density_with_given_priors_is_that_of_scipy():
    priors = {"b_mu": dist.Normal(1, 2), "sigma": dist.Gamma(2, 3), "sd": dist.Exponential(2)}
    data, z = frame(), np.linspace(-1, 1, 12)[:, None]
    made = model("y ~ x + (1 | g)", priors=priors)
    sites = {"b_mu": np.array([0.2, 0.4]), "b_sigma": np.log([1.3]), "sd_g": np.array([0.7]), "z_g": z}
    effect = 0.7 * z[[made.description.blocks[0].levels.index(g) for g in data.g], 0]
    want = stats.norm(0.2 + 0.4 * data.x + effect, 1.3).logpdf(data.y).sum() + stats.norm.logpdf(z).sum()
    want += stats.norm(1, 2).logpdf([0.2, 0.4]).sum() + stats.expon(scale=0.5).logpdf(0.7)
    want += stats.gamma(2, scale=1 / 3).logpdf(1.3) + np.log(1.3)
    got = jax.jit(lambda sites: log_density(made.numpyro, (), {}, sites)[0], compiler_options=QUICK)
    assert got(sites) == pytest.approx(want)
    other = stats.norm(0.2 + 0.4 * data.x + effect, 1.3)
    assert got(sites | {"y": data.y2.to_numpy()}) == pytest.approx(
        want + (other.logpdf(data.y2) - other.logpdf(data.y)).sum()
    )


def test_predictive_draws_from_the_prior_and_given_parameters():
    made = model("count ~ x + (1 | g)", family="poisson", priors={"sd": dist.Uniform(0.1, 0.3)})
    run = jax.jit(lambda key: Predictive(made.numpyro, num_samples=500)(key, observed=False), compiler_options=QUICK)
    draws = jax.device_get(run(jax.random.key(0)))
    assert stats.kstest(draws["sd_g"][:, 0], stats.uniform(0.1, 0.2).cdf).pvalue > 0.001
    assert draws["y"].shape == (500, 96) and draws["r_g"].shape == (500, 12, 1)

    given = {"b_mu": np.tile([1.0, 0.0], (200, 1)), "z_g": np.zeros((200, 12, 1))}
    run = jax.jit(lambda key: Predictive(made.numpyro, given)(key, observed=False), compiler_options=QUICK)
    y = np.asarray(run(jax.random.key(1))["y"])
    assert (y.mean(), y.mean(axis=1).var()) == pytest.approx((np.e, np.e / 96), rel=0.25)


def test_svi_finds_the_map_fit():
    made = model("y ~ x")
    guide = autoguide.AutoNormal(made.numpyro)
    svi = SVI(made.numpyro, guide, numpyro.optim.Adam(0.01), Trace_ELBO())
    run = jax.jit(lambda key: guide.median(svi.run(key, 1500, progress_bar=False).params), compiler_options=QUICK)
    np.testing.assert_allclose(run(jax.random.key(0))["b_mu"], made.fit("map").coef(), atol=0.1)


def test_single_precision_warns_and_names_the_remedy():
    with jax.enable_x64(False), pytest.warns(drm.FitWarning, match=r"numpyro\.enable_x64\(\)"):
        jax.eval_shape(numpyro.handlers.seed(model("y ~ x + (1 | g)").numpyro, 0))
