"""Many fits: the same results on any workers, failures counted, and cross-validation against separate fits."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import drm
from drm import parallel
from drm.results.bootstrap import Refitter

RNG = np.random.default_rng(0)
G = np.repeat(np.arange(12), 5)
DATA = pd.DataFrame({"g": G, "x": RNG.normal(size=60)})
DATA["y"] = DATA["x"] + RNG.normal(size=12)[G] + RNG.normal(size=60)


def many(n_jobs):
    fit = drm.fit("y ~ x + (1 | g)", DATA)
    return [
        fit.bootstrap(24, seed=1, n_jobs=n_jobs).draws(),
        fit.cross_validate(3, by="g", n_jobs=n_jobs).table,
        fit.refit_over(data=[DATA[:40], DATA[10:50], DATA[20:]], n_jobs=n_jobs).estimates,
    ]


def test_results_do_not_depend_on_the_workers():
    for alone, shared in zip(many(1), many(2)):
        assert_allclose(shared, alone, rtol=1e-7, atol=1e-9)


def test_the_same_calls_run_on_a_dask_cluster():
    import joblib
    from distributed import Client, LocalCluster

    cluster = LocalCluster(n_workers=1, threads_per_worker=2, host="127.0.0.1", dashboard_address=None)
    with cluster, Client(cluster) as client, joblib.parallel_config(backend="dask"):
        found = many(-1)
        assert sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values()) > 10
    for alone, shared in zip(many(1), found):
        assert_allclose(shared, alone, rtol=1e-7, atol=1e-9)


def test_a_failed_replicate_is_reported_and_loses_no_other(monkeypatch, capsys):
    fit, simulate = drm.fit("y ~ x + (1 | g)", DATA), Refitter.simulate
    whole = fit.bootstrap(8).draws()
    monkeypatch.setattr(
        Refitter, "simulate", lambda self, s: simulate(self, s) * (np.nan if s.spawn_key == (3,) else 1)
    )
    with pytest.warns(drm.FitWarning, match="1 of 8 bootstrap replicates failed"):
        found = fit.bootstrap(8, progress=True)
    assert list(found.failures) == [3] and found.confint().attrs == {"replicates": 7, "failures": 1}
    assert_array_equal(found.draws(), whole.drop(3))
    assert "8/8" in capsys.readouterr().err
    with pytest.raises(RuntimeError, match="All 2 jobs failed.*ZeroDivisionError"):
        parallel.run(lambda x: 1 / x, [0, 0]).report("jobs")


@pytest.mark.parametrize("by", [None, "g"])
@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_cross_validation_is_a_fit_to_the_other_folds(by, family):
    data = DATA.assign(y=np.exp(DATA["y"] / 2).round()) if family == "poisson" else DATA
    found = drm.fit("y ~ x + (1 | g)", data, family=family).cross_validate(4, by=by)
    held = found.table["fold"] == 0
    assert by is None or not set(data["g"][held]) & set(data["g"][~held])
    fit, y = drm.fit("y ~ x + (1 | g)", data[~held], family=family), data["y"][held].to_numpy()
    link = fit.predict(data[held], scale="link", new_groups="expected", interval="confidence")
    eta = link["estimate"].to_numpy() + np.outer(stats.norm.ppf((np.arange(500) + 0.5) / 500), link["std_error"])
    density = stats.poisson.pmf(y, np.exp(eta)) if family == "poisson" else stats.norm.pdf(y, eta, fit.sigma().iloc[0])
    assert_allclose(found.table["log_density"][held], np.log(density.mean(axis=0)), atol=0.06, rtol=0.05)
    assert found.elpd == pytest.approx(found.table["log_density"].sum())


def test_a_fold_that_holds_a_whole_level_fails_alone():
    fit = drm.fit("y ~ f", DATA.assign(f=np.where(G == 0, "a", np.where(G % 2, "b", "c"))))
    with pytest.warns(drm.FitWarning, match="1 of 12 folds failed.*other folds cannot estimate"):
        found = fit.cross_validate(12, by="g")
    assert_array_equal(found.table["log_density"].isna(), G == 0)


def test_fits_over_trees_are_pooled_by_rubins_rules():
    trees = [drm.random_tree(12, seed) for seed in range(4)]
    data, formula = DATA.assign(sp=np.array(trees[0].tips)[G]), "y ~ x + phylo(1 | sp, tree = tree)"
    fits = [drm.fit(formula, data, env={"tree": tree}) for tree in trees]
    with pytest.warns(drm.FitWarning, match="1 of 5 fits failed.*not in the tree"):
        pooled = fits[0].refit_over(tree=[*trees, drm.random_tree(5, 0)])
    estimate, error = np.array([fit.coef_table().iloc[0][["estimate", "std_error"]] for fit in fits], float).T
    between = 1.25 * estimate.var(ddof=1)
    total = np.mean(error**2) + between
    upper = estimate.mean() + np.sqrt(total) * stats.t.ppf(0.975, 3 * (total / between) ** 2)
    found = pooled.table().loc["b_mu[Intercept]"]
    assert_allclose(found[["estimate", "std_error", "upper"]], [estimate.mean(), np.sqrt(total), upper], rtol=1e-5)
    assert "1 more failed" in repr(pooled)
    with pytest.raises(TypeError, match="Did you mean 'tree'"):
        fits[0].refit_over(trees=trees)
