"""Sample reference cases by NUTS with the default settings, and check that each has converged.

    python studies/sampling_reference.py FOLDER [CASE ...]

FOLDER holds `check.py`, `cases/` and `data/`. A case passes when every parameter and every random effect has an R-hat
under 1.01 and a bulk ESS over 400, and under 0.5% of the draws diverged. Latent factors are judged by their covariance.
"""

import argparse
import runpy
import sys
import time
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
from arviz_stats.base import array_stats

import drm
import gllvm

CASES = """
    seed-sd-population mu-sigma-labelled sleepstudy-sigma penicillin-crossed pastes-nested
    biv-mu-block biv-corpair meta-three-level meta-block-matrix
    phylo-one-row-per-tip phylo-mu-sigma meta-phylo relmat-precision
    binomial-cbpp ordinal-wine-judge poisson-grouseticks zi-poisson-random phylo-poisson
    gllvm-latent-loadings-only gllvm-missing-cells gllvm-spider-poisson gllvm-phylo-latent-poisson
""".split()  # noqa: SIM905


def itself(model, *_, **__):
    return model


def model_of(check, case):
    """The folder's own reader builds the model, and is stopped short of fitting it."""
    with mock.patch.object(drm.Model, "fit", itself), mock.patch.object(gllvm.Model, "fit", itself):
        return check["make_fitter"](case)(check["read_data"](case))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--seed", type=int, default=1)
    args, passed = parser.parse_args(), 0
    check = runpy.run_path(str(args.folder / "check.py"))
    cases = {case["name"]: case for case in check["load_cases"]([args.folder], [])}
    warnings.simplefilter("ignore", drm.FitWarning)
    print(f"     {'case':28}{'tier':16}{'R-hat':>7}{'ESS':>7}{'divergent':>11}{'steps':>7}{'processor':>11}")
    for name in args.cases:
        model, started = model_of(check, cases[name]), time.process_time()
        posterior = model.fit("nuts", seed=args.seed, progress=False).estimates
        seconds, statistics = time.process_time() - started, posterior.statistics
        effects = np.hstack([each.reshape(posterior.count, -1) for each in posterior.sample.effects.values()])
        effects = effects.T.reshape(-1, *statistics["lp"].shape)
        r_hat = max(posterior.diagnostics["r_hat"], np.nanmax(array_stats.rhat(effects)))
        ess = min(posterior.diagnostics["ess_bulk"], np.nanmin(array_stats.ess(effects)))
        share = statistics["diverging"].mean()
        passed += (good := bool(r_hat < 1.01 and ess > 400 and share < 0.005))
        print(
            f"{'ok  ' if good else 'FAIL'} {name:28}{cases[name]['tier']:16}{r_hat:7.3f}{ess:7.0f}{share:11.2%}"
            f"{statistics['n_steps'].mean():7.1f}{seconds:11.1f}",
            flush=True,
        )
    print(f"{passed} of {len(args.cases)} cases converged")
    return int(passed < len(args.cases))


if __name__ == "__main__":
    sys.exit(main())
