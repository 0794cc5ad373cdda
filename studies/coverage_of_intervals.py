"""How often each kind of 95% interval covers the truth. It prints the table in docs/intervals.md.

    python studies/coverage_of_intervals.py [--replicates 1000] [--methods wald profile bootstrap] [--jobs 1]

Each group has 8 rows, a random intercept (SD 0.8) and slope (SD 0.5), correlated 0.4. The fixed effects are an
intercept, the slope of a predictor that varies within groups, and that of a treatment given to half the groups.
Every fit is by ML, the default.
It exits with 1 unless the default intervals cover 92% to 98% at 50 groups, and at least 90% at 10.
"""

import argparse
import sys
import warnings
from functools import partial

import numpy as np
import pandas as pd

import drm
from drm.parallel import run

ROWS = 8
FORMULA = "y ~ x + treated + (1 + x | group)"
PARAMETERS = ["b_mu", "sd_group", "cor_group"]
REFITS = 199  # for a bootstrap interval
TRUTH = {
    "b_mu[Intercept]": 1.5,
    "b_mu[x]": 0.3,
    "b_mu[treated]": 0.5,
    "sd_group[Intercept]": 0.8,
    "sd_group[x]": 0.5,
    "cor_group[Intercept, x]": 0.4,
}


def simulated(family: str, groups: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
    intercept, slope, effect, sd0, sd1, r = TRUTH.values()
    group = np.repeat(np.arange(groups), ROWS)
    b = rng.multivariate_normal([0, 0], [[sd0**2, r * sd0 * sd1], [r * sd0 * sd1, sd1**2]], groups)[group]
    x, treated = rng.standard_normal(len(group)), group % 2
    eta = intercept + b[:, 0] + (slope + b[:, 1]) * x + effect * treated
    y = rng.normal(eta, 0.7) if family == "gaussian" else rng.poisson(np.exp(eta))
    return {"y": y, "x": x, "treated": treated, "group": group}


def covered(family: str, groups: int, methods: list[str], number: int) -> pd.DataFrame:
    """For each parameter and method, whether the interval holds the truth. A missing limit counts as a miss."""
    warnings.simplefilter("ignore", drm.FitWarning)
    fit = drm.fit(FORMULA, simulated(family, groups, np.random.default_rng([groups, number])), family=family)
    hits, truth = {}, pd.Series(TRUTH)
    for method in ["default", *methods]:
        options = {"n": REFITS, "seed": number} if method == "bootstrap" else {}
        table = fit.confint(PARAMETERS, None if method == "default" else method, **options)
        hits[method] = (table["lower"] <= truth) & (truth <= table["upper"])
    return pd.DataFrame(hits, dtype=float)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--replicates", type=int, default=1000)
    parser.add_argument("--methods", nargs="*", default=["wald", "profile"], help="to set beside the default")
    parser.add_argument("--groups", type=int, nargs="+", default=[10, 50])
    parser.add_argument("--families", nargs="+", choices=["gaussian", "poisson"], default=["gaussian", "poisson"])
    parser.add_argument("--jobs", type=int, default=1)
    options, passed = parser.parse_args(), True
    for groups in options.groups:
        for family in options.families:
            outcomes = run(partial(covered, family, groups, options.methods), range(options.replicates), options.jobs)
            coverage = 100 * sum(outcomes.results.values()) / options.replicates
            print(f"\n{family}, {groups} groups; {len(outcomes.failures)} replicates failed")
            print(coverage.round(1).to_string(), flush=True)
            passed &= coverage["default"].between(*((92, 98) if groups >= 50 else (90, 100))).all()
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
