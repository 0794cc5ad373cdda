"""Each kind of formula is fitted, and its likelihood is worked out again from the reported estimates, densely."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pytest
from dense_normal import assert_maximum, profiled, related, root
from scipy import linalg, stats
from stacked import sources

import drm
from drm.specify.level_models import _warn_of_old_spelling

LABELS = [f"g{k:02}" for k in range(16)]
ENV, SOURCES = sources(LABELS)
TREE, PEDIGREE, KERNEL, SPACE = (SOURCES[name][1] for name in ("phylo_", "animal_", "kernel_", "spatial_"))


def simulate(repeats=12):
    rng = np.random.default_rng(4)
    group, size = np.repeat(np.arange(16), repeats), 16 * repeats
    x, w, z = rng.normal(size=size), rng.normal(size=size), rng.normal(size=16)[group]
    b = (root(related(TREE, LABELS, 0.7)) @ rng.normal(size=(16, 9)))[group].T
    h, first, rho = rng.integers(6, size=size), rng.normal(size=size), np.tanh(0.3 + 0.5 * b[8])
    second = rho * first + np.sqrt(1 - rho**2) * rng.normal(size=size)
    return pd.DataFrame({"g": np.array(LABELS)[group], "h": h, "x": x, "w": w, "z": z}).assign(
        f=rng.choice(["p", "q"], size),
        v=rng.uniform(0.1, 0.4, size),
        y=b[0] + (1 + 0.6 * b[1]) * x + 0.4 * b[7] * w + 0.3 * h + np.exp(0.4 * b[2] + 0.3 * b[3] * x - 0.5) * first,
        y2=0.5 * b[0] + b[4] + 0.5 * b[1] * x + np.exp(0.4 * b[5] + 0.3 * b[6] * x - 0.5) * second,
    )


DATA = simulate()
COLUMNS = {"Intercept": np.ones(len(DATA)), **DATA[["x", "w", "z"]], "f[q]": DATA["f"] == "q", "f[p]": DATA["f"] == "p"}


class Set(NamedTuple):
    """Effects that are correlated, written "dpar" for an intercept or "dpar:term"; `models` holds left sides."""

    members: str
    group: str = "g"
    kernel: Any = None
    models: tuple[str, ...] = ()


def linear(fit, dpar, rows=slice(None)):
    return sum(value * np.asarray(COLUMNS[term], float)[rows] for term, value in fit.coef(dpar).items())


def row_density(eta, known=0.0):
    if "mu" in eta:
        return stats.norm.logpdf(DATA["y"], eta["mu"], np.sqrt(np.exp(2 * eta["sigma"]) + known))
    first, second = ((DATA[y].to_numpy() - eta[f"mu{k}"]) / np.exp(eta[f"sigma{k}"]) for k, y in [(1, "y"), (2, "y2")])
    rho = np.tanh(eta["rho12"])
    quadratic = (first**2 - 2 * rho * first * second + second**2) / (1 - rho**2)
    return -(quadratic + np.log(1 - rho**2)) / 2 - eta["sigma1"] - eta["sigma2"] - np.log(2 * np.pi)


@np.errstate(all="ignore")  # a long step may overflow, and is then halved
def laplace(density, fixed, designs, step=1e-4):
    """For eta = fixed + designs @ u with u standard normal; a row's derivatives are differenced."""
    unit, u = step * np.eye(len(fixed))[:, :, None], np.zeros(designs.shape[-1])

    def at(eta):
        return density(dict(zip(fixed, eta)))

    def joint(u):
        return at(np.array(list(fixed.values())) + designs @ u).sum() - u @ u / 2

    for _ in range(100):
        eta = np.array(list(fixed.values())) + designs @ u
        slopes = np.array([at(eta + a) - at(eta - a) for a in unit]) / (2 * step)
        bends = [[at(eta + a + b) - at(eta + a - b) - at(eta - a + b) + at(eta - a - b) for b in unit] for a in unit]
        weighted = np.einsum("abi,bim->aim", np.array(bends) / (4 * step**2), designs)
        curvature = np.eye(len(u)) - np.tensordot(designs, weighted, ([0, 1], [0, 1]))
        values, vectors = np.linalg.eigh(curvature)
        move = vectors @ (vectors.T @ (np.tensordot(slopes, designs) - u) / np.maximum(values, 0.1))
        if np.abs(move).max(initial=0) < 1e-8:
            return joint(u) - np.log(values).sum() / 2
        u = u + next(move / 2**k for k in range(30) if joint(u + move / 2**k) > joint(u) - 1e-10)
    raise AssertionError("no mode")


def designs_of(fit, each, dpars):
    """What a set adds to each predictor in each row, for each of its standard scores."""
    members = [(dpar, term or "Intercept") for dpar, _, term in (text.partition(":") for text in each.members.split())]
    groups = DATA[each.group.split(":")].astype(str).agg(":".join, axis=1)
    wanted = f"group == '{each.group}' and level {'==' if each.kernel is None else '!='} 'group'"
    sds = fit.sds().query(wanted).set_index(["dpar", "term"])["estimate"]
    correlation = np.tile(np.eye(len(members)), (len(DATA), 1, 1))
    for row in fit.corpairs().query(wanted).itertuples():
        if set(ends := ((row.from_dpar, row.from_term), (row.to_dpar, row.to_term))) <= set(members):
            i, j = map(members.index, ends)
            correlation[:, i, j] = correlation[:, j, i] = row.estimate
    sd, models = np.tile(sds[members].to_numpy(), (len(DATA), 1)), list(each.models)
    if models and models[0].startswith("corpair"):
        r = np.tanh(linear(fit, models[0]))
        c, d = np.sqrt((1 + r) / 2), np.sqrt((1 - r) / 2)
        factor = np.array([[c, d], [c, -d]]).transpose(2, 0, 1)
    else:
        factor = root(correlation[0]) * np.ones((len(DATA), 1, 1))
        for at, model in enumerate(models):
            sd[:, at] = np.exp(linear(fit, model)) if model else sd[:, at]
    levels = sorted(set(groups))
    scores = root(related(each.kernel, levels))[pd.Index(levels).get_indexer(groups)]
    designs = np.zeros((len(dpars), len(DATA), len(members) * len(levels)))
    for at, (dpar, term) in enumerate(members):
        own = factor[:, at] * (sd[:, at] * np.asarray(COLUMNS[term], float))[:, None]
        designs[dpars.index(dpar)] += (own[:, :, None] * scores[:, None, :]).reshape(len(DATA), -1)
    return designs


def both(right, *others):
    return [f"mu1 = y ~ {right}", f"mu2 = y2 ~ {right}", *others]


PHYLO, LABELLED = "phylo(1 | g, tree = tree)", "phylo(1 | p | g, tree = tree)"
SD_PHYLO = 'sd(g, level = "phylogenetic")'
PAIR = 'corpair(g, level = "{}", from = "mu1", to = "{}")'
CASES = {
    "scale formula": (["y ~ x + f", "sigma ~ x + z"], 6, []),
    "slope alone": (["y ~ x + (0 + x | g)"], 4, [Set("mu:x")]),
    "three correlated": (["y ~ x + (1 + x + w | g)"], 9, [Set("mu mu:x mu:w")]),
    "uncorrelated": (["y ~ x + (1 + x || g)"], 5, [Set("mu"), Set("mu:x")]),
    "factor slope": (["y ~ x + (1 + f | g)"], 6, [Set("mu mu:f[q]")]),
    "factor levels": (["y ~ x + (0 + f | g)"], 6, [Set("mu:f[p] mu:f[q]")]),
    "crossed": (["y ~ x + (1 | g) + (1 | h)"], 5, [Set("mu"), Set("mu", "h")]),
    "nested": (["y ~ x + (1 | g / h)"], 5, [Set("mu"), Set("mu", "g:h")]),
    "unlabelled across dpars": (["y ~ x + (1 | g)", "sigma ~ (1 | g)"], 5, [Set("mu"), Set("sigma")]),
    "labelled slopes in sigma": (["y ~ x + (1 | g)", "sigma ~ (1 + x | p | g)"], 7, [Set("mu"), Set("sigma sigma:x")]),
    "labelled slopes across formulas": (
        ["y ~ x + (1 + x | p | g)", "sigma ~ (1 + x | p | g)"],
        13,
        [Set("mu mu:x sigma sigma:x")],
    ),
    "two labels": (
        ["y ~ x + (1 | p | g) + (0 + x | q | g)", "sigma ~ (1 | p | g) + (0 + x | q | g)"],
        9,
        [Set("mu sigma"), Set("mu:x sigma:x")],
    ),
    "sd model": (["y ~ x + (1 | g) + (1 | h)", "sd(g) ~ z"], 6, [Set("mu", models=("sd(g)",)), Set("mu", "h")]),
    "sd model of a slope": (
        ["y ~ x + (1 + x | g)", 'sd(g, coef = "x") ~ z'],
        7,
        [Set("mu mu:x", models=("", 'sd(g, coef = "x")'))],
    ),
    "sd models in a labelled block": (
        ["y ~ x + (1 | p | g)", "sigma ~ (1 | p | g)", "sd(g) ~ z", 'sd(g, dpar = "sigma") ~ z'],
        8,
        [Set("mu sigma", models=("sd(g)", 'sd(g, dpar = "sigma")'))],
    ),
    "rho12 formula": (["mvbind(y, y2) ~ x", "rho12 ~ x"], 8, []),
    "sd1 and sd2": (
        both("x + (1 | p | g)", "sd1(g) ~ z", "sd2(g) ~ z"),
        12,
        [Set("mu1 mu2", models=("sd1(g)", "sd2(g)"))],
    ),
    "corpair": (
        both("x + (1 | p | g)", PAIR.format("group", "mu2") + " ~ z"),
        11,
        [Set("mu1 mu2", models=(PAIR.format("group", "mu2"),))],
    ),
    "slopes in two scales": (
        both("x + (1 | g)", "sigma1 ~ (1 + x | p | g)", "sigma2 ~ (1 + x | p | g)"),
        19,
        [Set("mu1"), Set("mu2"), Set("sigma1 sigma1:x sigma2 sigma2:x")],
    ),
    "a block over all dpars": (
        both("x + (1 | p | g)", *(f"{dpar} ~ (1 | p | g)" for dpar in ("sigma1", "sigma2", "rho12"))),
        22,
        [Set("mu1 mu2 sigma1 sigma2 rho12")],
    ),
    "tree beside a group": ([f"y ~ x + {PHYLO} + (1 | g)"], 5, [Set("mu", kernel=TREE), Set("mu")]),
    "independent tree slopes": (
        ["y ~ x + phylo(1 + x + w | g, tree = tree)"],
        6,
        [Set(member, kernel=TREE) for member in ("mu", "mu:x", "mu:w")],
    ),
    "correlated tree slopes": (
        ["y ~ x + phylo(1 + x + w | p | g, tree = tree)"],
        9,
        [Set("mu mu:x mu:w", kernel=TREE)],
    ),
    "tree in the scale alone": (["y ~ x", f"sigma ~ {PHYLO}"], 4, [Set("sigma", kernel=TREE)]),
    "tree in mean and scale": ([f"y ~ x + {PHYLO}", f"sigma ~ {PHYLO}"], 6, [Set("mu sigma", kernel=TREE)]),
    "tree in one of two scales": (both(f"x + {PHYLO}", f"sigma2 ~ {PHYLO}"), 13, [Set("mu1 mu2 sigma2", kernel=TREE)]),
    "tree in rho12": (both("x + (1 | g)", f"rho12 ~ {PHYLO}"), 10, [Set("mu1"), Set("mu2"), Set("rho12", kernel=TREE)]),
    "tree sd model": ([f"y ~ x + {PHYLO}", f"{SD_PHYLO} ~ z"], 5, [Set("mu", kernel=TREE, models=(SD_PHYLO,))]),
    "tree corpair": (
        both(f"x + {LABELLED}", PAIR.format("phylogenetic", "mu2") + " ~ z"),
        11,
        [Set("mu1 mu2", kernel=TREE, models=(PAIR.format("phylogenetic", "mu2"),))],
    ),
    "pedigree in mean and scale": (
        ["y ~ x + animal(1 | g, pedigree = ped)", "sigma ~ animal(1 | g, pedigree = ped)"],
        6,
        [Set("mu sigma", kernel=PEDIGREE)],
    ),
    "matrix with an sd model": (
        ["y ~ x + relmat(1 | g, K = K)", "sd(g) ~ z"],
        5,
        [Set("mu", kernel=KERNEL, models=("sd(g)",))],
    ),
    "correlated spatial slopes": (["y ~ x + spatial(1 + x | p | g, coords = xy)"], 6, [Set("mu mu:x", kernel=SPACE)]),
    "known variances and a tree": ([f"y ~ x + meta_V(V = v) + {PHYLO}", "sigma ~ x"], 5, [Set("mu", kernel=TREE)]),
}


@pytest.mark.parametrize("name", CASES)
def test_likelihood_at_the_estimates(name):
    formulas, df, sets = CASES[name]
    fit = drm.fit(drm.bf(*formulas), DATA, env=ENV, starts=1)
    assert fit.converged and fit.df == df
    dpars = list(fit.estimates.description.dpars)
    designs = np.concatenate(
        [np.empty((len(dpars), len(DATA), 0)), *(designs_of(fit, s, dpars) for s in sets)], axis=-1
    )
    known = DATA["v"].to_numpy() * ("meta_V" in formulas[0])
    expected = laplace(lambda eta: row_density(eta, known), {dpar: linear(fit, dpar) for dpar in dpars}, designs)
    assert fit.loglik == pytest.approx(expected, abs=1e-4)


Y, X = DATA["y"].to_numpy(), np.column_stack([np.ones(len(DATA)), DATA["x"]])


def test_a_modelled_correlation_in_a_block_of_three():
    left = 'corpair(g, from = "mu:x", to = "mu:w")'
    fit = drm.fit(drm.bf("y ~ x + (1 + x + w | g)", f"{left} ~ z"), DATA)
    partial = fit.estimates.values["partial_g"]
    design = DATA[["x", "w"]].assign(one=1.0).to_numpy()

    def loglik(sds, delta, partial, sigma):
        (a, (b, c)), zero = (np.tanh(delta[0] + delta[1] * DATA["z"].to_numpy()), np.tanh(partial)), 0 * Y
        last = np.sqrt(1 - b**2) * np.array([c, np.sqrt(1 - c**2)])
        factor = [[1 + zero, zero, zero], [a, np.sqrt(1 - a**2), zero], [b + zero, last[0] + zero, last[1] + zero]]
        moved = np.einsum("im,mki->ik", design * sds, factor)
        return profiled(Y, X, related(None, DATA["g"]) * (moved @ moved.T) + sigma**2 * np.eye(len(Y)))

    sds = fit.sds().set_index("term")["estimate"][["x", "w", "Intercept"]]
    assert_maximum(fit, loglik, sds, fit.coef(left), partial, np.exp(fit.coef("sigma").item()))


def test_a_modelled_correlation_in_the_four_effect_tree_block():
    scales, left = [f"sigma{k} ~ {LABELLED}" for k in (1, 2)], PAIR.format("phylogenetic", "sigma2")
    constant = drm.fit(drm.bf(*both(f"x + {LABELLED}", *scales)), DATA, env=ENV)
    same = drm.fit(drm.bf(*both(f"x + {LABELLED}", *scales, f"{left} ~ 1")), DATA, env=ENV)
    assert (same.df, same.loglik) == (constant.df, pytest.approx(constant.loglik, abs=1e-3))
    pair = constant.corpairs().query("from_dpar == 'mu1' and to_dpar == 'sigma2'")["estimate"].item()
    assert np.tanh(same.coef(left).item()) == pytest.approx(pair, abs=5e-3)
    varying = drm.fit(drm.bf(*both(f"x + {LABELLED}", *scales, f"{left} ~ z")), DATA, env=ENV)
    assert varying.df == same.df + 1 and varying.loglik > same.loglik


@pytest.mark.parametrize("method", ["ml", "reml"])
@pytest.mark.parametrize("residual", [True, False])
@pytest.mark.parametrize("full", [True, False])
def test_meta_analysis(full, residual, method):
    sampling = np.sqrt(np.outer(DATA["v"], DATA["v"])) * (
        0.5 * related(None, DATA["g"]) * full + (1 - 0.5 * full) * np.eye(len(Y))
    )
    formulas = [f"y ~ x + (1 | h) + meta_V(V = {'V' if full else 'v'})", *["sigma = 0"] * (not residual)]
    fit = drm.fit(drm.bf(*formulas), DATA, env={"V": sampling}, method=method)

    def loglik(sd, sigma):
        covariance = sampling + sd**2 * related(None, DATA["h"]) + residual * sigma**2 * np.eye(len(Y))
        return profiled(Y, X, covariance, method == "reml")

    assert fit.df == 3 + residual
    assert_maximum(fit, loglik, fit.sds()["estimate"].item(), np.exp(fit.coef("sigma").item()) if residual else 0.0)


def test_two_responses_with_a_known_matrix_and_a_missing_one():
    data = DATA[:40].assign(y2=lambda frame: frame["y2"].mask(frame.index == 3))
    sampling = linalg.block_diag(*(v * np.array([[1, 0.4], [0.4, 2]]) for v in data["v"]))
    fit = drm.fit(drm.bf("mu1 = y ~ meta_V(V = V)", "mu2 = y2 ~ 1"), data, env={"V": sampling})
    y = data[["y", "y2"]].to_numpy().ravel()
    seen = ~np.isnan(y)

    def loglik(logs, z):
        between = np.exp(np.add.outer(logs, logs)) * np.array([[1, np.tanh(z)], [np.tanh(z), 1]])
        covariance = sampling + np.kron(np.eye(40), between)
        return profiled(y[seen], np.tile(np.eye(2), (40, 1))[seen], covariance[np.ix_(seen, seen)])

    assert_maximum(fit, loglik, [fit.coef(f"sigma{k}").item() for k in (1, 2)], fit.coef("rho12").item())


def test_lambda_with_one_row_for_each_tip_and_no_residual():
    tips = DATA.groupby("g", as_index=False)[["y", "x"]].mean()
    fit = drm.fit(drm.bf("y ~ phylo(1 | g, tree = tree, rho = NULL)", "sigma = 0"), tips, env=ENV)

    def loglik(sd, angle):
        return profiled(tips["y"].to_numpy(), np.ones((16, 1)), sd**2 * related(TREE, LABELS, np.sin(angle) ** 2))

    rho = fit.confint("rho_g", method="wald")["estimate"].item()
    assert_maximum(fit, loglik, fit.sds()["estimate"].item(), np.arcsin(np.sqrt(rho)))


def test_a_series_with_gaps():
    data = DATA.assign(year=np.tile([1, 2, 3, 5, 8, 9], 32))
    data["y"] += np.sin(data["year"] / 2 + data["z"] * 3)
    fit, lags = (
        drm.fit("y ~ x + ar1(1 | g, time = year)", data),
        np.abs(np.subtract.outer(*[data["year"].to_numpy()] * 2)),
    )

    def loglik(sd, phi, sigma):
        series = sd**2 * related(None, data["g"]) * np.tanh(phi) ** lags
        return profiled(data["y"].to_numpy(), X, series + sigma**2 * np.eye(len(Y)))

    phi = fit.confint(fit.estimates.description.blocks[0].shape.name, method="wald")["estimate"].item()
    assert_maximum(fit, loglik, fit.sds()["estimate"].item(), np.arctanh(phi), np.exp(fit.coef("sigma").item()))


def test_an_interaction_of_two_trees():
    other = sources(list("012345"), seed=3)[0]["tree"]
    fit = drm.fit("y ~ x + phylo_interaction(1 | g:h, tree1 = tree, tree2 = other)", DATA, env=ENV | {"other": other})
    between = related(TREE, DATA["g"]) * related(other.covariance(), DATA["h"].astype(str))
    estimates = fit.sds()["estimate"].item(), np.exp(fit.coef("sigma").item())
    assert_maximum(fit, lambda sd, sigma: profiled(Y, X, sd**2 * between + sigma**2 * np.eye(len(Y))), *estimates)


def test_an_offset_moves_its_own_dpar_alone():
    fit = drm.fit(drm.bf("y ~ x + offset(w)", "sigma ~ offset(log(v) / 2)"), DATA)
    scale = np.exp(fit.coef("sigma").item())
    assert_maximum(fit, lambda scale: profiled(Y - DATA["w"].to_numpy(), X, np.diag(scale**2 * DATA["v"])), scale)


def test_weights_repeat_rows():
    weights, formula = 1 + DATA["h"] % 3, drm.bf("y ~ x + (1 | g)", "sigma ~ (1 | g)")
    weighted, repeated = drm.fit(formula, DATA, weights=weights), drm.fit(formula, DATA.loc[DATA.index.repeat(weights)])
    assert (weighted.nobs, weighted.loglik) == (len(DATA), pytest.approx(repeated.loglik))


def test_one_mask_serves_every_formula():
    data = DATA.assign(u=1.0).astype({"h": float})
    for row, column in enumerate(["y", "x", "w", "h", "z", "v", "u"]):
        data.loc[10 * row, column] = np.nan
    formula = drm.bf("y ~ x + (1 | g) + meta_V(V = v)", "sigma ~ w + (1 | h)", "sd(g) ~ z")
    fit = drm.fit(formula, data.assign(unused=np.nan), weights="u")
    assert list(fit.dropped) == list(range(0, 70, 10))
    assert fit.loglik == pytest.approx(drm.fit(formula, data.dropna()).loglik)


def test_the_old_spelling_of_a_tree_sd_model_warns_once():
    _warn_of_old_spelling.cache_clear()
    with pytest.warns(FutureWarning, match=r'sd\(g, level = "phylogenetic"\)') as caught:
        old = [drm.fit(drm.bf(f"y ~ x + {PHYLO}", "sd_phylo(g) ~ z"), DATA, env=ENV) for _ in range(2)]
    assert [warning.filename for warning in caught] == [__file__]
    assert old[1].loglik == drm.fit(drm.bf(f"y ~ x + {PHYLO}", f"{SD_PHYLO} ~ z"), DATA, env=ENV).loglik
