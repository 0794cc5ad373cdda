"""What ArviZ gets from a fit: its layout, leave-one-out, the Pareto k, and the comparison of fits."""

import arviz as az
import matplotlib
import numpy as np
import pytest
from bayes.cases import LATENT, community, frame, model, tips
from numpyro import distributions as dist
from scipy import integrate, special, stats

import drm
from drm.bayes.pointwise import log_likelihood
from drm.results.compare import compare_fits

matplotlib.use("Agg")
pytestmark = pytest.mark.filterwarnings("ignore::drm.FitWarning")
EVERYTHING = ["prior", "prior_predictive", "posterior_predictive"]


@pytest.fixture(scope="module")
def fits():
    made = model("y ~ x + (1 | g)", data=frame().set_axis([f"bird {i}" for i in range(96)]))
    return {"nuts": made.fit("nuts", seed=1, draws=300), **{m: made.fit(m) for m in ("ml", "reml", "map")}}


@pytest.mark.parametrize("method", ["ml", "reml", "map", "nuts"])
def test_every_method_gives_one_layout(fits, method, tmp_path):
    fit, data = fits[method], frame()
    idata = fit.to_idata(groups=EVERYTHING)
    assert set(idata.posterior.data_vars) == set(idata.prior.data_vars) == {"b_mu", "b_sigma", "sigma", "sd_g", "r_g"}
    assert ("sample_stats" in idata) == (method == "nuts")
    slope, row = idata.posterior.b_mu.sel(b_mu_term="x"), fit.coef_table().iloc[1]
    assert (float(slope.median()), float(slope.std())) == pytest.approx((row.estimate, row.std_error), rel=0.1)
    np.testing.assert_array_equal(idata.observed_data.y, data.y)
    np.testing.assert_array_equal(idata.constant_data.g.sel(row=["bird 7"]), data.g[7:8])

    one = idata.posterior.isel(chain=1, draw=5)
    mu = one.b_mu[0].item() + one.b_mu[1].item() * data.x + one.r_g.sel(g_level=data.g.tolist()).values[:, 0]
    np.testing.assert_allclose(idata.log_likelihood.y[1, 5], stats.norm(mu, one.sigma).logpdf(data.y))
    assert np.corrcoef(idata.posterior_predictive.y.mean(["chain", "draw"]), data.y)[0, 1] > 0.4
    idata.to_netcdf(tmp_path / "fit.nc")


def test_arviz_takes_the_result_as_it_is(fits):
    idata, names = fits["nuts"].to_idata(groups=EVERYTHING), ["sigma"]
    assert "r_g[t1, Intercept]" in az.summary(idata).index
    figures = [plot(idata, var_names=names) for plot in (az.plot_trace, az.plot_rank, az.plot_prior_posterior)]
    figures += [az.plot_energy(idata), az.plot_ppc_dist(idata, num_samples=5)]
    assert all(figure.viz["figure"].item().axes for figure in figures)
    matplotlib.pyplot.close("all")
    assert az.loo(idata).elpd == pytest.approx(fits["nuts"].loo().elpd, abs=0.05)
    assert az.compare({"none": model("y ~ 1").fit("map").idata, "both": idata}).index[0] == "both"


@pytest.mark.parametrize(
    "make",
    [
        lambda: model("mu1 = y ~ (1 | p | g)", "mu2 = gappy ~ (1 | p | g)"),
        lambda: model("score ~ x + ar1(1 | h, time = t)", family="cumulative_logit"),
        lambda: model("cbind(count, some) ~ x + (1 | g/f)", family="binomial", weights="weight"),
        lambda: model("f ~ x", family="multinomial"),
        lambda: model("y ~ x + (1 | g) + meta_V(V = V)", "sd(g) ~ w"),
        *(lambda case=case: community(*case) for case in LATENT),
    ],
)
def test_every_kind_of_model_has_every_group(make):
    idata = make().fit("map", starts=1).to_idata(draws=20, groups=EVERYTHING)
    ((name, observed),) = idata.observed_data.data_vars.items()
    assert idata.posterior_predictive[name].shape == (4, 5, *observed.shape)
    assert idata.prior_predictive[name].shape == (1, 20, *observed.shape)
    assert idata.log_likelihood[name].shape == (4, 5, len(observed)) and np.isfinite(idata.log_likelihood[name]).all()


def test_large_groups_wait_to_be_asked_for(fits, monkeypatch):
    monkeypatch.setattr("drm.results.idata.LARGE", 100)
    small, whole = fits["map"].to_idata(), fits["map"].to_idata(groups=["effects", "log_likelihood"])
    assert "r_g" not in small.posterior and "log_likelihood" not in small
    assert "r_g" in whole.posterior and "log_likelihood" in whole
    with pytest.raises(ValueError, match="Did you mean 'posterior_predictive'"):
        fits["map"].to_idata(groups=["posterior_predict"])


def normal(y, mean, covariance):
    return stats.multivariate_normal(mean, covariance).logpdf(y)


@pytest.mark.parametrize("residual", [[], ["sigma = 0"]])
def test_each_tip_is_conditional_on_the_other_tips(residual):
    data, tree, K = tips()
    fit = drm.fit(drm.bf("y ~ x + phylo(1 | species, tree = tree)", *residual), data, env={"tree": tree}, method="map")
    idata = fit.to_idata(draws=4)
    one = idata.posterior.isel(chain=2, draw=0)
    mean = (one.b_mu[0].item() + one.b_mu[1].item() * data.x).to_numpy()
    V = one.sd_species.item() ** 2 * K + (0 if residual else one.sigma.item() ** 2) * np.eye(30)
    rests = (np.delete(np.arange(30), i) for i in range(30))
    want = [normal(data.y, mean, V) - normal(data.y[rest], mean[rest], V[np.ix_(rest, rest)]) for rest in rests]
    np.testing.assert_allclose(idata.log_likelihood.y[2, 0], want, atol=1e-3 if residual else 1e-8)


@pytest.mark.parametrize("count", [4, pytest.param(40, marks=pytest.mark.study)])
def test_loo_on_a_tree_equals_exact_refits(count):
    """Each refit gives one tip the weight 0, and predicts it from its effect's draws. The hardest tips go first."""
    data, tree, _ = tips(40, seed=2)
    priors = {"b_mu": dist.Normal(0, 3), "sigma": dist.LogNormal(-1, 0.4), "sd": dist.LogNormal(0, 0.5)}
    arguments = {"env": {"tree": tree}, "priors": priors, "method": "nuts", "seed": 1, "tune": 100, "chains": 1}
    formula, exact, errors = "y ~ x + phylo(1 | species, tree = tree)", [], []
    loo = drm.fit(formula, data, draws=1500, **arguments).loo()
    for i in (chosen := np.argsort(-loo.pareto_k.values)[:count]):
        refit = drm.fit(formula, data, weights=1.0 * (data.index != i), draws=700, **arguments)
        values, _, effects = refit.estimates.sample
        level = refit.model.description.blocks[0].levels.index(data.species[i])
        mu = values["b_mu"] @ [1, data.x[i]] + effects["species"][:, level, 0]
        density = stats.norm(mu, np.exp(values["b_sigma"][:, 0])).pdf(data.y[i])
        exact.append(np.log(density.mean()))
        errors.append(az.mcse(density[None], chain_axis=0, draw_axis=1) / density.mean())
    assert loo.pareto_k.max() < 0.7
    assert (np.abs(loo.elpd_i.values[chosen] - exact) < 4 * np.array(errors) + 0.05).all()


def test_the_effect_of_a_counted_tip_is_integrated_given_the_other_nodes():
    data, tree, _ = tips(12)
    made = drm.Model("count ~ x + phylo(1 | species, tree = tree)", data, family="poisson", env={"tree": tree})
    description, rng = made.description, np.random.default_rng(0)
    draws = made.fit("map").estimates.draws(2, rng)
    draws = draws._replace(effects=description.effects(draws.values, draws.scores))
    (block,), got = description.blocks, log_likelihood(description, draws)[0][1]
    u, b, sd = draws.scores["species"][1, :, 0], draws.values["b_mu"][1], np.exp(draws.values["sd_species"][1, 0])
    Q = block.source.matrix(0).toarray()
    for i, row in data.iterrows():
        j = block.source.projection[[block.levels.index(row.species)]].indices[0]
        given = stats.norm(u[j] - Q[j] @ u / Q[j, j], Q[j, j] ** -0.5)
        grid = np.linspace(*given.interval(1 - 1e-12), 2001)
        density = stats.poisson.pmf(row["count"], np.exp(b @ [1, row.x] + sd * grid)) * given.pdf(grid)
        assert got[i] == pytest.approx(np.log(integrate.simpson(density, x=grid)), abs=1e-5)


@pytest.mark.parametrize("slopes", ["1", "1 + x", "1 + x + f"])
def test_a_group_is_left_out_with_its_effects(slopes):
    made, data = model(f"y ~ x + ({slopes} | g)"), frame()
    description, (block,) = made.description, made.description.blocks
    draws = made.fit("map").estimates.draws(2, np.random.default_rng(0))
    draws = draws._replace(effects=description.effects(draws.values, draws.scores))
    level, Z = block.incidences[0].level, block.incidences[0].design.dense()
    got, values = log_likelihood(description, draws, level)[0][0], {k: v[0] for k, v in draws.values.items()}
    V = Z @ block.covariance(values)[0] @ Z.T + np.exp(2 * values["b_sigma"]) * np.eye(96)
    mean = values["b_mu"][0] + values["b_mu"][1] * data.x
    want = [normal(data.y[own], mean[own], V[np.ix_(own, own)]) for own in level == np.arange(12)[:, None]]
    np.testing.assert_allclose(got, want, rtol=1e-8)


def test_leaving_out_groups_is_harder_than_leaving_out_rows(fits):
    by_group = fits["nuts"].loo("g")
    assert by_group.elpd < fits["nuts"].loo().elpd and by_group.pareto_k.sel(group="t3") < 1
    with pytest.raises(drm.FormulaError, match="'gg'"):
        fits["nuts"].loo("gg")


def test_pareto_k_tells_a_good_approximation_from_a_poor_one(fits):
    assert (
        model("count ~ x + (1 | g)", data=frame(900), family="poisson", priors={"sd": dist.LogNormal(-0.5, 0.1)})
        .fit("map")
        .pareto_k(500)
        < 0.5
    )
    separated = frame(30).assign(b=lambda data: 1 * (data.x > 0))
    assert (
        model("b ~ x", data=separated, family="binomial", priors={"b": dist.Cauchy(0, 2)}).fit("map").pareto_k() > 0.5
    )
    with pytest.raises(ValueError, match="method='map'"):
        fits["ml"].pareto_k()


def test_the_importance_ratios_correct_the_approximation():
    from drm.bayes.importance import log_ratios
    from drm.bayes.target import Target

    made = model("count ~ 0 + (1 | h)", data=frame(21), family="poisson", priors={"sd": dist.Exponential(1)})
    target, data = Target(made.description, made.penalty), frame(21)
    weights = special.softmax(log_ratios(target, 2000, np.random.default_rng(0)))
    log_sd = target.mode.values["sd_h"] + target.laplace_root[0] * np.random.default_rng(0).standard_normal(2000)
    grid, (z, w) = np.linspace(0.001, 5, 500), special.roots_hermitenorm(80)
    by_group = (
        stats.poisson.pmf(y.to_numpy()[:, None, None], np.exp(np.outer(grid, z))) for _, y in data.groupby("h")["count"]
    )
    exact = np.exp(-grid) * np.prod([each.prod(axis=0) @ w for each in by_group], axis=0)
    assert weights @ np.exp(log_sd) == pytest.approx(grid @ exact / exact.sum(), rel=0.03)


def test_compare_fits_tabulates_and_marks_disagreement(fits):
    strong = model("y ~ x + (1 | g)", priors={"b_mu[x]": dist.Normal(3, 0.05)}).fit("map")
    comparison = compare_fits(ml=fits["ml"], nuts=fits["nuts"], strong=strong)
    table = comparison.table.set_index(["parameter", "fit"])
    assert comparison.reference == "nuts" and len(table) == 12
    assert table.estimate["b_mu[x]", "ml"] == fits["ml"].coef()["x"]
    assert table.disagrees["b_mu[x]"].to_dict() == {"ml": "", "nuts": "", "strong": "estimate and interval"}
    assert "*" in repr(comparison) and len(comparison.plot().axes) == 4
    with pytest.raises(TypeError, match="each by a name"):
        compare_fits(ml=fits["ml"])
