"""A saved or pickled fit is the same fit, in another process and in every later release."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import sparse

import drm
import gllvm

SAVED = Path(__file__).parent / "saved"
RNG = np.random.default_rng(0)
TREE = drm.random_tree(15, 1)
G = np.repeat(np.arange(15), 4)
DATA = pd.DataFrame({"sp": np.array(TREE.tips)[G], "year": 2000 + RNG.normal(size=60), "t": np.tile([1, 1, 4, 4], 15)})
for column in "abcd":
    DATA[column] = np.sin(G) + (DATA["year"] - 2000) * np.cos(2 * G) + RNG.normal(size=15)[G] + RNG.normal(size=60)
DATA = DATA.assign(
    n=RNG.poisson(np.exp(DATA["a"] / 2)), m=RNG.poisson(np.exp(DATA["b"] / 2)), v=RNG.uniform(0.1, 0.4, 60)
)
DATA = DATA.assign(f=pd.Categorical(RNG.choice(["z", "é/1"], 60), ["é/1", "z"]), secret="not used")
DATA.loc[3, "a"] = np.nan
DATA.index = pd.MultiIndex.from_arrays([pd.date_range("2020-01-01", periods=60), list("xy") * 30], names=["day", None])
XY = pd.DataFrame(RNG.uniform(size=(15, 2)), TREE.tips)
K = TREE.covariance()


def tiers(folder):
    from numpyro.distributions import Normal

    (path := folder / "tree.nwk").write_text(TREE.newick())
    V = sparse.kron(sparse.eye_array(30), [[0.3, 0.1], [0.1, 0.2]])
    env = {"tree": path, "V": V, "m_": drm.mesh(XY, nodes=60), "K": K, "names": ["a", "b", "c", "d"], "degree": 2}
    fits = {
        "gaussian": drm.fit(
            drm.bf("a ~ poly(year, degree) + (1 + year | sp)", "sigma ~ f"),
            DATA,
            env=env,
            method="reml",
            weights=1 + G % 2,
        ),
        "bivariate": drm.fit(
            drm.bf("mvbind(a, b) ~ f + (1 | p | sp)", "rho12 ~ f"), DATA, method="map", priors={"b_mu1": Normal(0, 3)}
        ),
        "meta": drm.fit("b ~ f + meta_V(V = V)", DATA, env=env),
        "structured": drm.fit("b ~ phylo(1 | sp, tree = tree, rho = NULL) + ar1(1 | sp, time = t)", DATA, env=env),
        "mesh": drm.fit("c ~ spatial(1 | sp, mesh = m_, range = 0.5) + relmat(0 + t | sp, K = K)", DATA, env=env),
        "families": drm.fit("n ~ f + (1 | sp)", DATA, family=drm.families.poisson, quadrature=7),
        "gllvm-gaussian": gllvm.fit(
            "traits(all_of(names)) ~ 1 + phylo_latent(1 | sp, tree = tree, d = 1, unique = TRUE)", DATA, env=env
        ),
        "gllvm-families": gllvm.fit(
            "traits(n, m, b) ~ 1 + latent(1 | sp, d = 1, unique = FALSE)",
            DATA,
            family={"n": "poisson", "m": "nbinom2", "b": "gaussian"},
        ),
        "nuts": drm.fit("b ~ f + (1 | sp)", DATA, method="nuts", draws=200, tune=200, chains=2, seed=1),
    }
    for name, fit in fits.items():
        fit.save(folder / f"{name}.nc", xr.DataTree())
    path.unlink()
    return fits


OTHER_PROCESS = """
import pathlib, pickle, sys, drm, pandas as pd
folder = pathlib.Path(sys.argv[1])
new, found = pd.read_pickle(folder / "new"), {}
for path in folder.glob("*.nc"):
    fit = drm.load(path)
    again = fit.loglik if fit.method == "nuts" else fit.refit().loglik
    found[path.stem] = fit.predict(new, "mean", interval="confidence"), fit.simulate(2, seed=1), again
(folder / "found").write_bytes(pickle.dumps(found))
"""


@pytest.mark.filterwarnings("ignore::drm.FitWarning")
def test_a_fit_of_every_tier_predicts_simulates_and_refits_alike_in_a_new_process(tmp_path):
    fits, new = tiers(tmp_path), DATA.iloc[::7]
    new.to_pickle(tmp_path / "new")
    subprocess.run([sys.executable, "-c", OTHER_PROCESS, tmp_path], check=True)
    found = pickle.loads((tmp_path / "found").read_bytes())
    for name, fit in fits.items():
        predicted, simulated, loglik = found[name]
        expected = fit.predict(new, "mean", interval="confidence")
        assert_allclose(predicted, expected, rtol=1e-5, atol=1e-7, err_msg=name)
        assert simulated.index.equals(fit.simulate().index)
        assert_allclose(simulated, fit.simulate(2, seed=1), atol=1e-6, err_msg=name)
        assert loglik == pytest.approx(fit.loglik, abs=1e-6)
        copied = pickle.loads(pickle.dumps(fit))
        assert type(copied) is type(fit) and len(copied.optima) == len(fit.optima)
        assert_allclose(copied.predict(new, "mean", interval="confidence"), expected, rtol=1e-5, atol=1e-7)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path, fit = tmp_path_factory.mktemp("saved") / "fit.nc", drm.fit("b ~ f + (1 | sp)", DATA)
    fit.save(path)
    return fit, path


def test_arviz_opens_the_file_which_holds_no_unused_column(saved):
    import arviz as az

    fit, path = saved
    pd.testing.assert_frame_equal(az.summary(az.from_netcdf(path), kind="stats"), az.summary(fit.idata, kind="stats"))
    loaded = drm.load(path)
    assert loaded.idata.equals(fit.idata) and loaded.model.data.columns == ("sp", "b", "f")


def rewritten(path, to, change):
    tree = xr.load_datatree(path)
    own = tree["drm"].to_dataset()
    record = json.loads(own["record"].values.tobytes())
    change(record, own.attrs)
    own = own.drop_vars("record").assign(record=("length", np.frombuffer(json.dumps(record).encode(), np.uint8)))
    xr.DataTree.from_dict({"drm": own}).to_netcdf(to)
    return to


def test_files_that_are_not_a_whole_fit_are_refused(saved, tmp_path):
    (fit, path), other = saved, tmp_path / "other.nc"
    for size in (0, 100, path.stat().st_size // 2, path.stat().st_size - 10):
        other.write_bytes(path.read_bytes()[:size])
        with pytest.raises(drm.DataError, match="truncated, damaged or not netCDF"):
            drm.load(other)
    fit.idata.to_netcdf(other)
    with pytest.raises(drm.DataError, match="Fit.save did not write it"):
        drm.load(other)
    changes = {
        "has format 99.*Upgrade": lambda record, attrs: attrs.update(format=99),
        "log-likelihood was": lambda record, attrs: record.update(formulas=["I(2 * b) ~ f + (1 | sp)"]),
        "unknown package": lambda record, attrs: record.update(package="json"),
    }
    for message, change in changes.items():
        with pytest.raises(drm.DataError, match=message):
            drm.load(rewritten(path, other, change))


def test_a_failed_save_leaves_the_earlier_file(saved, tmp_path):
    (fit, path), own = saved, tmp_path / "fit.nc"
    own.write_bytes(path.read_bytes())
    with pytest.raises((TypeError, ValueError)):
        fit.save(own, xr.DataTree(xr.Dataset({"x": ("k", np.array([{}, 1], object))})))
    assert list(tmp_path.iterdir()) == [own] and own.read_bytes() == path.read_bytes()


@pytest.mark.parametrize("path", sorted(SAVED.glob("*.nc")), ids=lambda path: path.stem)
def test_files_of_every_format_still_load(path):
    """These files are never written again. Each came with its predictions at the time."""
    expected = json.loads(path.with_suffix(".json").read_text())
    fit = drm.load(path)
    assert_allclose(fit.predict(dpar="mean", interval="confidence").head(6), expected, rtol=1e-4, atol=1e-6)


def test_the_present_format_has_a_file():
    assert (SAVED / f"format{drm.results.saving.FORMAT}_drm.nc").exists()
