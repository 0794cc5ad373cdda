"""Predictions against dense normal algebra and quadrature, and the fitted model found again in any of its rows."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

import drm
import gllvm


def table(seed=0, groups=12, each=8):
    rng = np.random.default_rng(seed)
    g = np.repeat(np.arange(groups), each)
    n, b = len(g), rng.normal(size=(groups, 3))
    data = pd.DataFrame({"g": g, "h": rng.choice(list("pqrst"), n), "x": rng.normal(size=n), "z": b[g, 2]})
    data["f"], data["e"] = pd.Categorical(rng.choice(list("cab"), n), list("cab")), rng.uniform(1, 3, n)
    eta = 0.4 * data["x"] + 0.8 * b[g, 0] + 0.4 * b[g, 1] * data["x"]
    data["y"] = eta + rng.normal(size=n) * np.exp(0.4 * b[g, 0] - 0.5)
    data["w"] = data["y"] / 2 + rng.normal(size=n) + b[g, 1]
    data["n"], data["k"] = rng.poisson(data["e"] * np.exp(eta)), rng.binomial(6, special.expit(eta))
    data["o"], data["p"] = np.digitize(data["y"], [-0.5, 0.5]), np.exp(data["y"])
    return data.set_axis([f"r{k}" for k in range(n)])


DATA = table()
MODELS = {
    "bases": (["y ~ poly(x, 2) + scale(z) + ns(e, df = 2) + f + (1 + x | g) + (1 | g:h)", "sigma ~ f"], "gaussian"),
    "scales": (["y ~ x + (1 | p | g)", "sigma ~ (1 | p | g)", "sd(g) ~ z"], "gaussian"),
    "offset": (["n ~ x + offset(log(e)) + (1 | g)", "zi ~ 1"], "poisson"),
    "ordinal": (["o ~ x + (1 | g)"], "cumulative_logit"),
    "categories": (["f ~ x"], "multinomial"),
    "two": (["mvbind(y, w) ~ x + (1 | p | g)", "rho12 ~ x"], "gaussian"),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("method", ["ml", "reml", "map"])
@pytest.mark.filterwarnings("ignore::drm.FitWarning")
def test_any_of_the_fitted_rows_predict_what_they_were_fitted(name, method):
    formulas, family = MODELS[name]
    fit = drm.fit(drm.bf(*formulas), DATA, family=family, method=method)
    whole = fit.predict(dpar="mean", interval="confidence")
    assert_allclose(whole["estimate"], np.ravel(fit.fitted()))
    for rows in (DATA.sample(9, random_state=1), DATA.iloc[[17]]):
        part = fit.predict(rows.astype({"g": str, "f": object}), "mean", interval="confidence")
        assert_allclose(part, whole.loc[part.index], rtol=1e-5)
    assert fit.simulate(2, seed=1).index.equals(fit.residuals("quantile").index)


def kriged(K, noise, y, seen):
    """The mean and variance of intercept + effect everywhere, with a flat prior on the intercept."""
    inverse, one = np.linalg.inv(K[np.ix_(seen, seen)] + noise * np.eye(len(y))), np.ones(len(y))
    weights, information = K[:, seen] @ inverse, one @ inverse @ one
    beta, left = one @ inverse @ y / information, 1 - weights @ one
    return beta + weights @ (y - beta), K.diagonal() - (weights * K[:, seen]).sum(1) + left**2 / information


TREE = drm.read_tree(drm.random_tree(30, 3).newick().replace("t30:", "t30:1"))  # one tip stands far above the rest
C = TREE.covariance().to_numpy()
XY = pd.DataFrame(np.random.default_rng(1).uniform(size=(30, 2)), TREE.tips, ["east", "north"])
APART = np.hypot(*(XY.to_numpy()[:, None] - XY.to_numpy()).T)
LAG = np.abs(np.subtract.outer(np.arange(30), np.arange(30)))
SOURCES = {
    "phylo(1 | id, tree = tree)": lambda: C,
    "phylo(1 | id, tree = tree, rho = NULL)": lambda rho: rho * C + (1 - rho) * np.diag(C.diagonal()),
    "phylo(1 | id, vcv = K, rho = 0.7)": lambda: 0.7 * C + 0.3 * np.diag(C.diagonal()),
    "relmat(1 | id, K = K)": lambda: C,
    "spatial(1 | id, coords = xy, range = NULL)": lambda r: np.exp(-APART / r) + 1e-6 * np.eye(30),
    "ar1(1 | one, time = year)": lambda phi: phi**LAG,
}


@pytest.mark.parametrize("term", SOURCES)
def test_levels_without_data_are_kriged_with_all_their_uncertainty(term):
    rng, truth = (
        np.random.default_rng(4),
        SOURCES[term](*[0.2 if "spatial" in term else 0.6] * SOURCES[term].__code__.co_argcount),
    )
    everyone = pd.DataFrame({"id": TREE.tips, "one": "a", "year": np.arange(30)})
    seen = np.repeat(np.setdiff1d(np.arange(30), [3, 11, 12, 29]), 3)
    y = rng.multivariate_normal(np.zeros(30), truth / truth.diagonal().mean())[seen] + 0.4 * rng.normal(size=len(seen))
    env = {"tree": TREE, "K": TREE.covariance(), "xy": XY.iloc[np.unique(seen)]}
    fit = drm.fit(f"y ~ {term}", everyone.iloc[seen].assign(y=y), env=env, method="reml")

    # The dense prediction, and its slopes in the variance parameters, whose covariance the fit supplies.
    known = fit.named_quantities()
    names = [name for name, each in known.items() if each.basic and name != "b_mu"]

    def dense(values):
        sigma, sd, *shape = (known[name].function(values).item() for name in names)
        return np.array(
            [*kriged(sd**2 * SOURCES[term](*shape), sigma**2, y, seen), sd**2 * SOURCES[term](*shape).diagonal()]
        )

    values = fit.estimates.values
    (mean, variance, prior), free = dense(values), [name for name in values if name != "b_mu"]
    slopes = np.array([(dense(values | {name: values[name] + 1e-6})[0] - mean) / 1e-6 for name in free])
    variance += (slopes * (fit.estimates.covariance(free) @ slopes)).sum(0)
    options = {"coords": XY.iloc[::-1], "interval": "confidence"}
    found = fit.predict(everyone, **options)
    assert_allclose(found["estimate"], mean, atol=1e-6)
    assert_allclose(found["std_error"] ** 2, variance, rtol=1e-3)
    fresh = fit.predict(everyone, effects="new", **options)
    assert_allclose(fresh["std_error"] ** 2, prior + fit.vcov().iloc[0, 0], rtol=1e-4)

    drawn = fit.predict(everyone, **options | {"interval": "prediction"})
    assert_allclose(drawn["std_error"] ** 2, variance + fit.sigma().iloc[0] ** 2, rtol=0.2)
    simulated = fit.simulate(4000, everyone, seed=1, coords=XY).to_numpy()
    sigma, sd, *shape = (known[name].function(values).item() for name in names)
    expected = sd**2 * SOURCES[term](*shape) + sigma**2 * np.eye(30)
    assert np.abs((np.cov(simulated) - expected) / np.sqrt(np.outer(*[expected.diagonal()] * 2))).max() < 0.08


def test_ranef_gives_ancestors_and_tips_without_data():
    tree = drm.read_tree("(((a:1,b:1)ab:1,c:2)abc:1,(d:2,e:2)de:1);")
    shared = (
        pd.DataFrame(
            [[3, 2, 1, 0, 0], [2, 3, 1, 0, 0], [1, 1, 3, 0, 0], [0, 0, 0, 3, 1], [0, 0, 0, 1, 3], [2, 2, 1, 0, 0]],
            [*"abcde", "ab"],
            list("abcde"),
        )
        / 3
    )
    data = pd.DataFrame({"sp": list("aabbccdd"), "y": [2.1, 2.5, 1.4, 1.9, 0.2, 0.9, -1.5, -1.1]})
    fit = drm.fit("y ~ phylo(1 | sp, tree = tree)", data, env={"tree": tree})
    K = fit.sds()["estimate"].item() ** 2 * shared[data["sp"]]
    V = K.loc[data["sp"]].to_numpy() + np.diag(fit.sigma() ** 2)
    effects = fit.ranef(conf_int=True)
    assert_allclose(effects.loc[K.index, "estimate"], K @ np.linalg.solve(V, data["y"] - fit.coef().item()), atol=1e-6)
    assert effects.index[effects["observed"]].tolist() == list("abcd") == fit.ranef(unobserved=False).index.tolist()
    assert effects.loc["e", "std_error"] > effects.loc["d", "std_error"]


def test_effects_that_stand_in_for_the_residual_are_those_of_the_usual_formula():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"id": range(30), "v": rng.uniform(0.05, 0.3, 30), "y": rng.normal(size=30)})
    fit = drm.fit(drm.bf("y ~ meta_V(V = v) + (1 | id)", sigma=0), data)
    tau2, effects = fit.sds()["estimate"].item() ** 2, fit.ranef(conf_int=True)
    share = tau2 / (tau2 + data["v"])
    assert_allclose(effects["estimate"], share * (data["y"] - fit.coef().item()), atol=1e-6)
    assert_allclose(effects["std_error"] ** 2, share * data["v"] + share**2 * fit.vcov().iloc[0, 0], rtol=0.3)
    assert (fit.sigma() == 0).all()


def test_an_unseen_group_is_handled_as_the_user_chooses():
    fit = drm.fit("y ~ x + f + (1 | g)", DATA)
    new = pd.DataFrame({"x": 0.0, "f": "c", "g": ["u", "v", "u", "3"]})
    with pytest.raises(drm.DataError, match="not fitted to: 'u', 'v'.*new_groups='expected'"):
        fit.predict(new)
    with pytest.raises(drm.DataError, match="lack the grouping 'g'"):
        fit.predict(new.drop(columns="g"))
    with pytest.raises(drm.DataError, match="'f' has levels that the model was not fitted to"):
        fit.predict(new.assign(f="d"), effects="population")
    intercept, own = fit.coef()["Intercept"], fit.ranef().loc["3", "estimate"]
    assert_allclose(fit.predict(new, new_groups="expected"), intercept + np.array([0, 0, 0, own]))
    drawn = fit.predict(new, new_groups="sample", seed=1)
    assert drawn[0] == drawn[2] != drawn[1] and drawn[3] == pytest.approx(intercept + own)
    assert_allclose(fit.predict(new[::-1], new_groups="sample", seed=1)[::-1], drawn)
    many = fit.predict({"x": 0.0, "f": "c", "g": np.arange(100, 4100)}, new_groups="sample")
    assert many.std() == pytest.approx(fit.sds()["estimate"].item(), rel=0.05)


def test_a_list_of_groupings_keeps_those_effects_alone():
    fit = drm.fit("w ~ x + (1 | g) + (1 | h)", DATA.assign(w=DATA["w"] + (DATA["h"] == "p")))
    effects = fit.ranef("h")["estimate"][DATA["h"]].to_numpy()
    assert_allclose(fit.predict(DATA[["x", "h"]], effects=["h"]), fit.predict(effects="population") + effects)


def test_averages_over_the_effects_match_quadrature_and_closed_forms():
    x = np.array([-1.0, 2.0])
    fit = drm.fit("cbind(k, 6 - k) ~ x + (1 + x | g)", DATA, family="binomial")
    (sd0, sd1), r = fit.sds()["estimate"], fit.corpairs()["estimate"].item()
    laws = map(stats.norm, fit.coef() @ np.array([x**0, x]), np.sqrt(sd0**2 + 2 * r * sd0 * sd1 * x + (sd1 * x) ** 2))
    expected = [integrate.quad(lambda t, law=law: special.expit(t) * law.pdf(t), -20, 20)[0] for law in laws]
    assert_allclose(fit.predict({"x": x}, effects="average"), expected, rtol=1e-6)

    fit = drm.fit(drm.bf("p ~ x + (1 | g)", "sd(g) ~ z"), DATA, family="lognormal")

    def exact(values):
        sd = np.exp(values["b_sd(g)"] @ np.array([x**0, x]))
        return np.exp(values["b_mu"] @ np.array([x**0, x]) + (sd**2 + np.exp(2 * values["b_sigma"])) / 2)

    found = fit.predict({"x": x, "z": x}, "mean", effects="average", interval="confidence")
    assert_allclose(found.T, fit.estimates.summarise(exact, 0.95, "positive"), rtol=1e-4)


def test_an_average_takes_account_of_correlation_between_dpars():
    fit = drm.fit(
        drm.bf("p ~ (1 | q | g)", "hu ~ (1 | q | g)"), DATA.assign(p=DATA["p"] * (DATA["k"] > 1)), family="hurdle_gamma"
    )
    (sd, gate), r = fit.sds()["estimate"], fit.corpairs()["estimate"].item()
    tilted = stats.norm(fit.coef("hu").item() + r * sd * gate, gate)  # E exp(b) f(c) = exp(v / 2) E f(c + cov(b, c))
    expected = np.exp(fit.coef().item() + sd**2 / 2) * tilted.expect(lambda t: special.expit(-t))
    assert fit.predict(DATA.head(1), "mean", effects="average").item() == pytest.approx(expected, rel=1e-4)


def test_prediction_intervals_are_near_the_exact_ones():
    fit, new = drm.fit("y ~ x", DATA, method="reml"), {"x": [0.0, 3.0]}
    mean = fit.predict(new, interval="confidence")
    half = stats.t.ppf(0.95, len(DATA) - 2) * np.hypot(mean["std_error"], fit.sigma().iloc[0])
    found = fit.predict(new, interval="prediction", prob=0.9)
    assert_allclose(found[["lower", "upper"]].T, [mean["estimate"] - half, mean["estimate"] + half], atol=0.12)

    counts = drm.fit("cbind(k, 6 - k) ~ 1", DATA, family="binomial")
    with pytest.raises(drm.DataError, match="numbers of trials"):
        counts.predict(DATA.head(1), interval="prediction")
    found = counts.predict(DATA.head(1), interval="prediction", trials=4).iloc[0]
    assert (found.estimate, found.lower, found.upper) == (pytest.approx(4 * DATA["k"].mean() / 6, abs=1e-4), 0, 4)


def test_prediction_intervals_do_not_depend_on_the_origin_of_a_scales_predictor():
    limits = []
    for origin in (0, 2000):
        fit = drm.fit(drm.bf("y ~ 1", "sigma ~ x"), DATA.assign(x=DATA["x"] + origin))
        limits.append(fit.predict({"x": [origin + 1.0]}, interval="prediction"))
    assert_allclose(*limits, atol=0.15)


@pytest.mark.filterwarnings("ignore::drm.FitWarning")
def test_a_dpar_at_its_limit_does_not_widen_prediction_intervals():
    data = {"y": np.random.default_rng(0).binomial(8, 0.5, 100)}
    plain, inflated = (drm.fit(drm.bf("y ~ 1", *more), data, family="poisson") for more in ([], ["zi ~ 1"]))
    errors = [fit.predict({"y": [0]}, interval="prediction")["std_error"] for fit in (plain, inflated)]
    assert_allclose(*errors, rtol=0.05)


def test_simulation_keeps_trials_offsets_scales_and_sampling_covariances():
    counts = drm.fit("n ~ offset(log(e))", DATA, family="poisson")
    assert_allclose(counts.simulate(3000, seed=0).mean(axis=1), counts.fitted(), rtol=0.07)
    trials = DATA["k"] + DATA["n"]
    binomial = drm.fit("cbind(k, n) ~ 1", DATA, family="binomial")
    assert_allclose(binomial.simulate(3000, seed=0).mean(axis=1), trials * binomial.fitted(), rtol=0.07)

    data, V = DATA.head(24), np.kron(np.eye(12), [[0.3, 0.2], [0.2, 0.4]])
    meta = drm.fit(drm.bf("w ~ meta_V(V = V)", "sigma ~ x"), data, env={"V": V})
    total = V + np.diag(meta.sigma() ** 2)
    assert_allclose(np.cov(meta.simulate(40_000, seed=0)), total, atol=0.04, rtol=0.04)
    assert_allclose(meta.residuals("pearson"), (data["w"] - meta.coef().item()) / np.sqrt(total.diagonal()))
    assert meta.simulate(seed=3).equals(meta.simulate(seed=3))


def test_a_missing_response_is_imputed_from_its_partner():
    data = table(1, 40)
    data.loc["r0", "w"], data.loc["r1", ["y", "w"]] = np.nan, np.nan
    fit = drm.fit("mvbind(y, w) ~ 1", data)
    (m1, m2), (s1, s2), r = fit.fitted().iloc[0], fit.sigma().iloc[0], fit.rho12().iloc[0]
    found = fit.impute()
    assert found.index.tolist() == [("r0", "w"), ("r1", "y"), ("r1", "w")]
    assert_allclose(found["estimate"], [m2 + r * s2 / s1 * (data.loc["r0", "y"] - m1), m1, m2], atol=0.08)
    assert_allclose(found["std_error"], [s2 * np.sqrt(1 - r * r), s1, s2], rtol=0.04)


@pytest.mark.parametrize("term", ["dep(1 | unit)", "latent(1 | unit, d = 1, unique = TRUE)"])
def test_a_missing_trait_is_predicted_from_the_units_others(term):
    rng = np.random.default_rng(0)
    wide = pd.DataFrame(
        np.outer(rng.normal(size=80), [1, 0.8, -1, 0.6]) + 0.5 * rng.normal(size=(80, 4)), columns=list("abcd")
    )
    wide.loc[0, "a"] = np.nan
    fit = gllvm.fit(f"traits(a, b, c, d) ~ 1 + {term}", wide.assign(unit=wide.index))
    S, mean = fit.extract_sigma(link_residual="none").to_numpy(), fit.coef().to_numpy()
    slopes = np.linalg.solve(S[1:, 1:], S[0, 1:])
    expected = mean[0] + slopes @ (wide.iloc[0, 1:] - mean[1:])
    assert fit.predict({"unit": [0]})[0, "a"] == pytest.approx(expected, abs=1e-4)
    found = fit.impute().loc[0, "a"]
    assert_allclose(found[["estimate", "std_error"]], [expected, np.sqrt(S[0, 0] - slopes @ S[0, 1:])], atol=0.05)


@pytest.mark.filterwarnings("ignore::drm.FitWarning")
def test_stacked_traits_keep_their_own_families():
    families = {"y": "gaussian", "n": "poisson", "o": "cumulative_logit"}
    fit = gllvm.fit("traits(y, n, o) ~ 1 + x + indep(1 | g)", DATA, family=families, method="ml")
    link, mean = (
        fit.predict(DATA.iloc[[5, 2]], *args, **how).unstack()
        for args, how in [((), {"scale": "link"}), (("mean",), {})]
    )
    assert_allclose(mean[["y", "n"]], np.column_stack([link["y"], np.exp(link["n"])]))
    assert_allclose(mean.stack(), fit.fitted()[mean.stack().index])
    assert fit.sigma().unstack().notna().all().to_dict() == {"y": True, "n": False, "o": False}
    assert set(fit.simulate(20, seed=0).xs("o", level="trait").stack()) == {"0", "1", "2"}
    assert fit.r2().index.tolist() == fit.marginal_means()["trait"].tolist() == list(families)


def test_a_constrained_ordination_follows_the_new_predictors():
    fit = gllvm.fit("traits(y, w, e) ~ 1 + latent(1 | g, d = 1, lv = ~ z, unique = FALSE)", DATA)
    low, high = (fit.predict({"g": [0], "z": [z]}) for z in (0.0, 1.0))
    typical = fit.predict({"z": [0.0, 1.0]}, effects="population").unstack()[["y", "w", "e"]]
    assert_allclose(high - low, typical.diff().iloc[1])
    assert_allclose(typical.iloc[0], fit.coef())
    assert_allclose(fit.predict(DATA.iloc[[9]]), fit.fitted().loc["r9"])


def test_grids_and_parameter_tables():
    fit = drm.fit(drm.bf("y ~ x + f + factor(o) + (1 | g)", "sigma ~ x", "sd(g) ~ z"), DATA.assign(o=DATA["e"] // 0.8))
    grid = fit.prediction_grid(["x", "o"], at={"z": [-1, 1]}, points=5)
    assert grid.nunique().to_dict() == {"x": 5, "o": 3, "z": 2, "f": 1} and set(grid["f"]) == {"c"}
    found = fit.predict_parameters(grid, prob=0.9)
    assert found[["dpar", "method", "prob"]].drop_duplicates().values.tolist() == [
        [d, "wald", 0.9] for d in ("mu", "sigma", "sd(g)")
    ]
    assert_allclose(found.query("dpar == 'mu'")["estimate"], fit.predict(grid, effects="population"))
    sd, X = found.query("dpar == 'sd(g)'"), np.column_stack([np.ones(30), grid["z"]])
    error = np.sqrt(np.einsum("ij,jk,ik->i", X, fit.vcov().iloc[-2:, -2:], X))
    assert_allclose(
        sd["upper"], np.exp(X @ fit.coef("sd(g)") + stats.norm.ppf(0.95) * error), rtol=1e-5, equal_nan=False
    )
    assert_allclose(fit.predict_parameters(dpar="sd(g)")["z"], DATA.groupby("g")["z"].first())


def test_marginal_means_and_contrasts_are_those_of_the_cell_means():
    fit = drm.fit("y ~ f * h", DATA, method="reml")
    cells = DATA.groupby(["f", "h"])["y"]
    means, df = cells.mean().unstack().mean(axis=1), len(DATA) - 15
    variance = ((DATA["y"] - cells.transform("mean")) ** 2).sum() / df * (1 / cells.size()).unstack().sum(axis=1) / 25
    found = fit.marginal_means("f")
    assert_allclose(found[["estimate", "std_error", "df"]].T, [means, np.sqrt(variance), [df] * 3], rtol=1e-4)

    found = fit.contrasts("f", reference="a")
    assert found["contrast"].tolist() == ["c - a", "b - a"]
    t = (means - means["a"]).drop("a") / np.sqrt(variance + variance["a"]).drop("a")
    assert_allclose(found["p_value"], 2 * stats.t.sf(t.abs(), df), rtol=1e-3)
    assert found["p_holm"].min() == pytest.approx(min(1, 2 * found["p_value"].min()))

    counts = drm.fit("n ~ f + x", DATA, family="poisson")
    ratio = counts.contrasts("x", by="f", at={"x": [0, 2]}, ratio=True)
    assert_allclose(
        ratio[["estimate", "lower"]].T, np.exp(2 * counts.coef_table().iloc[[3] * 3][["estimate", "lower"]]).T
    )


def test_a_mesh_a_pedigree_and_a_pair_of_trees_place_new_levels():
    rng, everyone = np.random.default_rng(1), pd.DataFrame({"id": TREE.tips})
    data = everyone.iloc[np.repeat(range(25), 2)].assign(y=np.repeat(3 * XY["east"][:25].to_numpy(), 2))
    data["y"] += 0.2 * rng.normal(size=50)
    fit = drm.fit("y ~ spatial(1 | id, mesh = m, range = 1)", data, env={"m": drm.mesh(XY, nodes=80)})
    moved = fit.predict({"id": ["twin"]}, coords=XY.iloc[[2]].set_axis(["twin"]), interval="confidence")
    assert_allclose(moved, fit.predict(everyone.iloc[[2]], interval="confidence"), rtol=1e-6)
    assert_allclose(fit.predict(everyone[25:]), 3 * XY["east"][25:], atol=0.6)

    pedigree = pd.DataFrame({"id": ["calf"], "sire": ["t1"], "dam": ["t2"]}).merge(everyone, how="outer")
    fit = drm.fit("y ~ animal(1 | id, pedigree = p)", data, env={"p": pedigree})
    sire, dam, calf = fit.predict({"id": ["t1", "t2", "calf"]})
    assert calf == pytest.approx((sire + dam) / 2)

    trees = {"s": drm.random_tree(5, 1), "t": drm.random_tree(4, 2)}
    pairs = pd.MultiIndex.from_product([tree.tips for tree in trees.values()], names=["a", "b"]).to_frame(index=False)
    K, seen = np.kron(*(tree.covariance() for tree in trees.values())), np.repeat(range(3, 17), 2)
    y = rng.multivariate_normal(np.zeros(20), K)[seen] + 0.3 * rng.normal(size=28)
    fit = drm.fit("y ~ phylo_interaction(1 | a:b, tree1 = s, tree2 = t)", pairs.iloc[seen].assign(y=y), env=trees)
    expected = kriged(fit.sds()["estimate"].item() ** 2 * K, fit.sigma().iloc[0] ** 2, y, seen)[0]
    assert_allclose(fit.predict(pairs), expected, atol=1e-4)
