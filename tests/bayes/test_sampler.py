"""NUTS: the density that it follows, the posterior that it finds, and how it behaves."""

import _thread
import threading

import arviz as az
import jax
import numpy as np
import pytest
from bayes.cases import ENV, LATENT, SOURCES, community, frame, model, tips
from numpyro import distributions as dist
from numpyro.infer import MCMC, NUTS
from scipy import stats

import drm
from drm.bayes import diagnostics, nuts
from drm.bayes.centring import Centred
from drm.bayes.posterior import Posterior
from drm.bayes.rotation import alignment, turn_values
from drm.laplace.marginal import Marginal

pytestmark = pytest.mark.filterwarnings("ignore::drm.FitWarning")

CENTRED = [
    *(lambda term=term: model(f"count ~ x + {term}", family="poisson") for term in SOURCES),
    *(lambda case=case: community(*case) for case in LATENT),
    lambda: model("y ~ x + (1 + x | p | g)", "sigma ~ (1 | p | g) + (1 | h)", "sd(g) ~ w", weights="weight"),
    lambda: model("score ~ x + (1 | g) + (1 | h)", data=frame(93), family="cumulative_logit"),
    lambda: model("mu1 = y ~ (1 | p | g)", "mu2 = gappy ~ (1 | p | g)", "sigma1 ~ (1 | g)", family="biv_student"),
]


@pytest.mark.parametrize("make", CENTRED)
def test_centring_is_a_change_of_variables_with_an_exact_gradient(make):
    marginal, rng = Marginal(make().description), np.random.default_rng(0)
    centred = Centred(marginal, marginal.at(np.zeros(marginal.size))).copy()

    def evaluate(inputs):
        result = np.empty(len(inputs) + 1)
        centred(inputs, result)
        return result

    def excess(theta, z):
        """Over the joint density of the Laplace path, times the Jacobian of u in z."""
        u = centred.nodes(theta, z, rng)
        jacobian = np.array([centred.nodes(theta, z + step, rng) - u for step in np.eye(len(z))])
        precision, constant = marginal.prior(theta)
        joint = marginal.joint(marginal.layout.multipliers.at(theta), precision, u).value + constant
        return evaluate(np.append(centred.inputs(theta), z))[0] - joint - np.linalg.slogdet(jacobian)[1]

    points = [(rng.normal(0, 0.2, marginal.size), rng.normal(size=centred.size)) for _ in range(2)]
    assert excess(*points[0]) == pytest.approx(excess(*points[1]), abs=1e-6)
    inputs = np.append(centred.inputs(points[0][0]), points[0][1])
    direction = 1e-6 * rng.normal(size=len(inputs))
    change = (evaluate(inputs + direction)[0] - evaluate(inputs - direction)[0]) / 2
    assert evaluate(inputs)[1:] @ direction == pytest.approx(change, rel=1e-5)


def test_centring_that_ignores_how_fields_overlap_is_still_exact(monkeypatch):
    monkeypatch.setattr("drm.bayes.centring.CROSSING", 0)
    test_centring_is_a_change_of_variables_with_an_exact_gradient(CENTRED[-2])


def test_centring_makes_gaussian_effects_standard_normal_at_any_sd():
    marginal = Marginal(model("y ~ x + (1 | h) + phylo(1 + x | g, tree = tree)", "sigma = 1").description)
    centred, rng = Centred(marginal, marginal.at(np.zeros(marginal.size))).copy(), np.random.default_rng(0)
    z = rng.normal(size=centred.size)
    inputs = np.append(centred.inputs(rng.normal(0, 2, marginal.size)), z)
    centred(inputs, result := np.empty(len(inputs) + 1))
    np.testing.assert_allclose(result[-len(z) :], -z, atol=1e-7)


def check_same_posterior(fit, names, draws):
    """Means and mean squared deviations, each within 4 Monte Carlo errors of plain NUTS on `model.numpyro`."""
    with jax.enable_x64(True):
        mcmc = MCMC(
            NUTS(fit.model.numpyro, target_accept_prob=0.9), num_warmup=400, num_samples=draws, progress_bar=False
        )
        run = jax.jit(lambda key: (mcmc.run(key), mcmc.get_samples(group_by_chain=True))[1])
        plain = jax.device_get(run(jax.random.key(0)))
    for name in names:
        if name.startswith("Sigma"):
            matrix = plain[name.replace("Sigma", "loadings")].reshape(1, draws, 6, -1)
            plain[name] = np.arcsinh(matrix @ matrix.mT)
            ours = np.arcsinh(fit.idata.posterior[name].values)
        else:
            ours = fit.idata.posterior[name].values
        pair = [each.reshape(*each.shape[:2], -1) for each in (ours, plain[name])]
        for both in (pair, [(each - pair[0].mean(axis=(0, 1))) ** 2 for each in pair]):
            error = np.hypot(*(az.mcse(each, chain_axis=0, draw_axis=1) for each in both))
            assert np.abs((both[0].mean(axis=(0, 1)) - both[1].mean(axis=(0, 1))) / error).max() < 4, name


@pytest.fixture(scope="module")
def gaussian():
    priors = {"b_mu[x]": dist.Uniform(0.3, 2), "sd": dist.HalfNormal(1)}
    return model("y ~ x + phylo(1 + x | p | g, tree = tree)", priors=priors).fit("nuts", seed=1, draws=500)


@pytest.fixture(scope="module")
def latent():
    return community("poisson", "latent(0 + trait | g, d = 2, unique = FALSE)").fit("nuts", seed=1, draws=500)


def test_integrating_effects_out_keeps_the_posterior(gaussian):
    assert "integrated out" in gaussian.estimates.notes[0] and gaussian.converged
    assert gaussian.idata.posterior.b_mu.sel(b_mu_term="x").min() > 0.3
    check_same_posterior(gaussian, ["b_mu", "sigma", "sd_g", "cor_g", "r_g"], 3000)


def test_centring_and_anchoring_the_rotation_keep_the_posterior(latent):
    check_same_posterior(latent, ["b_mu", "Sigma_unit", "r_unit"], 3000)


@pytest.mark.study
@pytest.mark.parametrize(
    "family, formulas, names",
    [
        ("gaussian", ["y ~ x + (1 | p | g)", "sigma ~ x + (1 | p | g)"], ["b_sigma", "sd_g", "cor_g"]),
        ("nbinom2", ["count ~ x + phylo(1 | g, tree = tree, model = 'OU')"], ["b_sigma", "sd_g", "alpha_g"]),
        ("cumulative_logit", ["score ~ x + (1 | g) + (1 | h)"], ["cutpoints", "sd_g", "sd_h"]),
    ],
)
def test_more_models_keep_the_posterior(family, formulas, names):
    check_same_posterior(model(*formulas, family=family).fit("nuts", seed=1), ["b_mu", "r_g", *names], 8000)


def test_aligned_draws_keep_their_effects_and_face_one_way(latent):
    description, (values, nodes, effects) = latent.estimates.description, latent.estimates.sample
    np.testing.assert_allclose(description.effects(values, nodes)["unit"], effects["unit"], atol=1e-10)
    spun = turn_values(description, values, {"unit": stats.ortho_group.rvs(2, size=2000, random_state=0)})
    again = turn_values(description, spun, alignment(description, spun, latent.estimates.values))
    assert np.abs(spun["loadings_unit"].mean(axis=0)).max() < 0.1
    assert np.corrcoef(again["loadings_unit"].ravel(), values["loadings_unit"].ravel())[0, 1] > 0.99


def test_tables_are_medians_and_quantiles_of_the_draws(gaussian):
    posterior, table = gaussian.idata.posterior, gaussian.coef_table(prob=0.8).query("dpar == 'mu'")
    want = posterior.b_mu.quantile([0.5, 0.1, 0.9], ["chain", "draw"]).T
    np.testing.assert_allclose(table[["estimate", "lower", "upper"]], want)
    np.testing.assert_allclose(gaussian.sds().estimate, posterior.sd_g.median(["chain", "draw"]))
    checks = az.summary(gaussian.idata, var_names=["b_", "sd_", "cor_"], filter_vars="like", round_to="none")
    assert gaussian.estimates.diagnostics["ess_bulk"] == pytest.approx(checks.ess_bulk.min())
    assert gaussian.model.fit("ml").loglik - 5 < gaussian.loglik < gaussian.model.fit("ml").loglik


def test_the_state_is_plain_arrays_that_restore_the_posterior(gaussian):
    state = gaussian.estimates.state()
    assert all(array.dtype.kind in "fibU" for array in state.values())
    restored = drm.Fit(gaussian.model, Posterior.from_state(gaussian.model, state))
    assert restored.idata.posterior.equals(gaussian.idata.posterior)
    assert restored.estimates.diagnostics == gaussian.estimates.diagnostics
    with pytest.raises(ValueError, match="not of this model"):
        Posterior.from_state(model("y ~ x"), state)


def short(made, **options):
    return made.fit("nuts", **{"draws": 30, "tune": 30, "chains": 2, "seed": 1, **options})


def test_a_seed_repeats_a_run_and_units_do_not_matter():
    data, formula = frame(), "y ~ x + (1 | g)"
    first, again, other = (short(model(formula), seed=seed).estimates.sample for seed in (1, 1, 2))
    np.testing.assert_array_equal(first.effects["g"], again.effects["g"])
    assert not np.allclose(first.values["b_mu"], other.values["b_mu"])
    runs = (
        short(model(formula, data=each), tune=0, draws=8)
        for each in (data, data.assign(y=data.y * 1e6 + 1e7, x=data.x / 1e3))
    )
    plain, scaled = (run.estimates.parameters["b_mu"][:, 1] for run in runs)
    np.testing.assert_allclose(scaled, plain * 1e9, rtol=1e-4)
    assert not jax.config.jax_enable_x64


def test_other_data_for_the_same_formula_compile_nothing():
    short(model("y ~ x + (1 | g)"))
    events = []
    jax.monitoring.register_event_duration_secs_listener(listener := lambda name, *_, **__: events.append(name))
    short(model("y2 ~ w + (1 | h)", data=frame(200, 1)), chains=3, draws=11)
    jax.monitoring.unregister_event_duration_listener(listener)
    assert not [name for name in events if "backend_compile" in name]


def test_chains_run_side_by_side_and_an_interrupt_stops_them(monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 2)
    run, together, moves = nuts.Chain.run, threading.Barrier(2, _thread.interrupt_main), []

    def interrupted(chain, count, step, accept, tick):
        together.wait(60)
        return run(chain, count, step, accept, lambda: moves.append(1))

    monkeypatch.setattr(nuts.Chain, "run", interrupted)
    threads = threading.active_count()
    with pytest.raises(KeyboardInterrupt):
        short(model("y ~ x + (1 | g)"), tune=200_000)
    assert len(moves) < 5_000 and threading.active_count() <= threads + 1  # tqdm keeps one


def test_progress_and_a_short_run_are_reported(capsys):
    with pytest.warns(drm.FitWarning) as caught:
        fit = short(model("y ~ x + (1 | g)"), progress=True)
    assert "NUTS: 100%" in capsys.readouterr().err and not fit.converged
    assert any("worth only" in str(w.message) and "draws=" in str(w.message) for w in caught)


@pytest.mark.parametrize("options", [{"chains": 1}, {"draws": 1}, {"draws": 3, "tune": 0}, {"tune": 1}])
def test_the_least_runs_give_a_fit_that_has_not_converged(options):
    fit = short(model("y ~ x + (1 | g)"), **options)
    assert not fit.converged and fit.estimates.problems and np.isfinite(fit.coef()).all()


def test_problems_name_the_parameter_and_the_next_step():
    rng = np.random.default_rng(0)
    draws = {"b_mu[x]": rng.normal(size=4000) + np.repeat([0, 0, 0, 1], 1000), "sd_g[x]": rng.normal(size=4000)}
    zeros = np.zeros((4, 1000), int)
    statistics = {"diverging": draws["sd_g[x]"].reshape(4, -1) < -2.5, "acceptance_rate": zeros, "tree_depth": zeros}
    diverged, r_hat, ess = diagnostics.problems(diagnostics.convergence(draws, zeros), statistics, draws)
    assert "mostly where sd_g[x] is low" in diverged and "target_accept=0.95" in diverged
    assert "disagree about b_mu[x]" in r_hat and "b_mu[x] are worth only" in ess


def test_trees_that_disagree_are_not_chains_that_disagree():
    tree = np.tile([0, 1], (4, 500))
    draws = np.random.default_rng(0).normal(5 * tree, 1 + 9 * tree)
    assert diagnostics.convergence({"a": draws.ravel()}, tree).r_hat["a"] < 1.01
    assert diagnostics.convergence({"a": (draws + [[0], [0], [0], [3]]).ravel()}, tree).r_hat["a"] > 1.05


def test_a_list_of_trees_pools_their_posteriors():
    (data, tree, _), other = tips(), drm.random_tree(30, seed=9)
    formula, options = "y ~ x + phylo(1 | species, tree = tree)", {"method": "nuts", "seed": 1, "chains": 2}
    pooled = drm.fit(formula, data, env={"tree": [tree, other]}, draws=600, **options)
    for at, each in enumerate([tree, other]):
        alone = drm.fit(formula, data, env={"tree": each}, draws=300, **options)
        for group, name in [("posterior", "sigma"), ("posterior", "r_species"), ("log_likelihood", "y")]:
            got = pooled.idata[group][name].isel(draw=pooled.idata.sample_stats.tree[0].values == at)
            want = alone.idata[group][name]
            assert (abs((got - want.values).mean(["chain", "draw"])) < 0.5 * want.std(["chain", "draw"])).all()
    values, nodes, effects = pooled.estimates.sample
    np.testing.assert_allclose(pooled.estimates.description.effects(values, nodes)["species"], effects["species"])
    with pytest.raises(drm.DataError, match="holds 2 trees.*method='nuts'"):
        pooled.model.fit("ml")
    with pytest.raises(drm.DataError, match="not in the tree"):
        drm.fit(formula, data, env={"tree": [tree, ENV["tree"]]}, **options)
