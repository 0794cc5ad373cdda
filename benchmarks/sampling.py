"""Time NUTS to a least bulk ESS of 1,000, beside brms with CmdStan and Bambi with nutpie.

    python benchmarks/sampling.py --brms "Rscript" --bambi "python"

Each fit is a fresh process with four chains and the tool's own defaults, timed from the call to its draws, so
compilation counts and loading packages does not. The ESS is the least over the coefficients and the SDs. The number of
draws starts at 1,000 and is rescaled until the ESS lies between 1,000 and 1,500, and that run is the one reported.

The formula is new to every tool, but the family is not: Bambi starts from a disk cache that another formula of each
family has filled. "bambi again" repeats its run with the formula's own code cached, which leaves compilation out.
"""

import argparse
import json
import math
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

WANTED = 1000
MODELS = {
    "location-scale": {
        "drm": [["y ~ x + (1 | id)", "sigma ~ z + (1 | id)"], "gaussian"],
        "brms": ["bf(y ~ x + (1 | id), sigma ~ z + (1 | id))", "gaussian()"],
        "bambi": [["y ~ x + (1 | id)", "sigma ~ z + (1 | id)"], "gaussian"],
    },
    "random slopes": {
        "drm": [["slope ~ x + (1 + x || id)"], "gaussian"],
        "brms": ["slope ~ x + (1 + x || id)", "gaussian()"],
        "bambi": [["slope ~ x + (1 + x | id)"], "gaussian"],
    },
    "counts": {
        "drm": [["count ~ x + z + (1 | id)"], "nbinom2"],
        "brms": ["count ~ x + z + (1 | id)", "negbinomial()"],
        "bambi": [["count ~ x + z + (1 | id)"], "negativebinomial"],
    },
    "crossed binary": {
        "drm": [["present ~ x + (1 | id) + (1 | site)"], "binomial"],
        "brms": ["present ~ x + (1 | id) + (1 | site)", "bernoulli()"],
        "bambi": [["present ~ x + (1 | id) + (1 | site)"], "bernoulli"],
    },
    "phylogenetic": {
        "drm": [["trait ~ x + phylo(1 | species, tree = tree)"], "gaussian"],
        "brms": ["trait ~ x + (1 | gr(species, cov = A))", "gaussian()"],
    },
}
PRIMERS = {
    family: {"bambi": [[f"{response} ~ z + (1 | site)"], family]}
    for response, family in [("y", "gaussian"), ("count", "negativebinomial"), ("present", "bernoulli")]
}

BRMS = """
suppressMessages({library(brms); library(posterior)})
given <- commandArgs(TRUE); folder <- given[1]; draws <- as.integer(given[4])
data <- read.csv(file.path(folder, "data.csv"))
A <- ape::vcv(ape::read.tree(file.path(folder, "tree.nwk")), corr = TRUE)
took <- system.time(fit <- brm(eval(parse(text = given[2])), data, family = eval(parse(text = given[3])),
  data2 = list(A = A), chains = 4, cores = parallel::detectCores(), warmup = 1000, iter = 1000 + draws, seed = 1,
  backend = "cmdstanr", refresh = 0, silent = 2))
kept <- subset_draws(as_draws(fit), variable = "^(b_|sd_|sigma$|shape$)", regex = TRUE)
cat(sprintf('\\n{"seconds": %f, "processor": %f, "ess": %f}\\n', took[["elapsed"]], sum(took[-3]),
  min(summarise_draws(kept, "ess_bulk")$ess_bulk)))
"""


def simulate(folder):
    """900 rows: 60 individuals crossed with 25 sites, and 300 species."""
    import numpy as np
    import pandas as pd

    import drm
    from drm.sources import phylo

    rng, rows = np.random.default_rng(1), 900
    tree = drm.random_tree(300, seed=1)
    source = phylo(list(tree.tips), tree)
    evolved = (source.projection @ source.draw(rng, 0.0, 1))[:300, 0]
    group, site, species = np.arange(rows) // 15, rng.integers(25, size=rows), np.arange(rows) % 300
    (x, z, noise), (a, b), c = rng.normal(size=(3, rows)), rng.normal(size=(2, 60))[:, group], rng.normal(size=25)[site]
    columns = {
        "id": [f"i{g}" for g in group],
        "site": [f"s{s}" for s in site],
        "species": np.array(tree.tips)[species],
        "x": x,
        "z": z,
        "y": 1 + 0.5 * x + 0.8 * a + np.exp(-0.3 + 0.3 * z + 0.3 * b) * noise,
        "slope": 1 + (0.5 + 0.4 * b) * x + 0.8 * a + 0.7 * noise,
        "count": rng.poisson(np.exp(1 + 0.4 * x - 0.2 * z + 0.6 * a) * rng.gamma(3, 1 / 3, rows)),
        "present": 1 * (rng.logistic(size=rows) < 0.8 * x + a + 0.7 * c),
        "trait": 1 + 0.5 * x + evolved[species] + 0.5 * noise,
    }
    pd.DataFrame(columns).to_csv(folder / "data.csv", index=False)
    (folder / "tree.nwk").write_text(tree.newick())


def timed(call):
    wall, processor = time.perf_counter(), sum(os.times()[:4])
    return call(), {"seconds": time.perf_counter() - wall, "processor": sum(os.times()[:4]) - processor}


def fit_once(tool, folder, name, draws):
    """Run in the tool's own Python."""
    import arviz
    import pandas as pd

    data, (formulas, family) = pd.read_csv(folder / "data.csv"), (MODELS | PRIMERS)[name][tool]
    if tool == "drm":
        import drm.bayes.sampling

        env = {"tree": drm.read_tree(folder / "tree.nwk")} if "phylo" in formulas[0] else {}
        options = {"family": family, "env": env, "method": "nuts", "draws": draws, "seed": 1, "progress": False}
        fit, took = timed(lambda: drm.fit(drm.bf(*formulas), data, **options))
        posterior = fit.idata.posterior
        names = [variable for variable in posterior.data_vars if variable.startswith(("b_", "sd_"))]
    else:
        import bambi
        import nutpie  # noqa: F401

        options = {"inference_method": "nutpie", "chains": 4, "draws": draws, "random_seed": 1, "progressbar": False}
        idata, took = timed(lambda: bambi.Model(bambi.Formula(*formulas), data, family=family).fit(**options))
        posterior = idata.posterior
        names = [variable for variable in posterior.data_vars if posterior[variable].ndim == 2]
    return took | {"ess": min(float(arviz.ess(posterior, var_names=[v])[v].min()) for v in names)}


def run(tool, command, folder, name, draws, fresh=True):
    if tool == "brms":
        arguments = [folder / "fit.R", folder, *MODELS[name][tool], draws]
    else:
        arguments = [__file__, "--fit", tool, folder, name, draws]
    if tool == "bambi" and fresh:
        shutil.rmtree(folder / "cache")
        shutil.copytree(folder / "primed", folder / "cache")
    environment = os.environ | {"PYTENSOR_FLAGS": f"base_compiledir={folder / 'cache'}"}
    done = subprocess.run([*command, *map(str, arguments)], capture_output=True, text=True, env=environment)
    if done.returncode:
        sys.exit(f"{tool} failed on the {name} model:\n{done.stderr}")
    return json.loads(done.stdout.strip().splitlines()[-1]) | {"draws": draws}


def reach(tool, command, folder, name):
    """A run that is long enough, and not much longer."""
    result = run(tool, command, folder, name, 1000)
    while not WANTED <= result["ess"] <= 1.5 * WANTED:
        result = run(tool, command, folder, name, math.ceil(1.15 * result["draws"] * WANTED / result["ess"]))
    return result


def show(name, tool, result, ours):
    seconds, processor, ess, draws = result.values()
    ratios = f"{seconds / ours['seconds']:12.1f}{processor / ours['processor']:17.1f}"
    print(f"{name:16}{tool:12}{seconds:9.2f}{processor:11.2f}{draws:7}{ess:7.0f}{ratios}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", help="parts of the names of the models to run")
    parser.add_argument("--brms", help="the Rscript command that has brms, cmdstanr and ape")
    parser.add_argument("--bambi", help="the python command that has bambi and nutpie")
    parser.add_argument("--fit", nargs=4, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.fit:
        tool, folder, name, draws = args.fit
        print(f"\n{json.dumps(fit_once(tool, Path(folder), name, int(draws)))}")
        return
    peers = {tool: shlex.split(text) for tool, text in (("brms", args.brms), ("bambi", args.bambi)) if text}
    print(f"{'model':16}{'tool':12}{'seconds':>9}{'processor':>11}{'draws':>7}{'ESS':>7}  wall ratio  processor ratio")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        simulate(folder)
        (folder / "fit.R").write_text(BRMS)
        if args.bambi:
            for name in PRIMERS:
                run("bambi", peers["bambi"], folder, name, 20, fresh=False)
            shutil.copytree(folder / "cache", folder / "primed")
        for name in (name for name in MODELS if not args.models or any(word in name for word in args.models)):
            show(name, "drm", ours := reach("drm", [sys.executable], folder, name), ours)
            for tool in (tool for tool in peers if tool in MODELS[name]):
                show(name, tool, result := reach(tool, peers[tool], folder, name), ours)
                if tool == "bambi":
                    show(name, "bambi again", run(tool, peers[tool], folder, name, result["draws"], fresh=False), ours)


if __name__ == "__main__":
    main()
