"""Bias and coverage of latent variances in presence-absence communities. It prints the table in docs/fitting.md.

    python studies/binary_factors.py [--communities 100] [--priors 1 1.5 2] [--ml] [--link logit] [--jobs 1]

A community has 60 to 200 sites, 6 to 30 species and 1 or 2 factors. Its loadings are normal, with an SD between 0.6
and 1.4 on the logit scale, and its species' prevalences vary about a value between 0.15 and 0.5. Species seen at fewer
than three sites, or missed at fewer, are drawn again. It exits with 1 unless no default fit has a loading above 10 and
the median ratio of fitted to true latent variance is within 30% of 1.
"""

import argparse
import sys
import warnings
from functools import partial

import numpy as np
import pandas as pd
from numpyro.distributions import Normal
from scipy import special

import drm
import gllvm
from drm.parallel import run


def community(rng: np.random.Generator, link: str) -> tuple[pd.DataFrame, np.ndarray]:
    sites, species, factors = rng.integers(60, 201), rng.integers(6, 31), rng.integers(1, 3)
    scores, size, prevalence = rng.normal(size=(sites, factors)), rng.uniform(0.6, 1.4), rng.uniform(0.15, 0.5)
    inverse, unit = (special.expit, 1.0) if link == "logit" else (special.ndtr, 1 / 1.7)
    columns, loadings = [], []
    while len(columns) < species:
        loading = unit * rng.normal(0, size, factors)
        seen = rng.random(sites) < inverse(unit * rng.normal(special.logit(prevalence), 0.7) + scores @ loading)
        if 3 <= seen.sum() <= sites - 3:
            columns.append(seen.astype(int))
            loadings.append(loading)
    return pd.DataFrame({f"s{k}": column for k, column in enumerate(columns)}), np.array(loadings)


def assess(fits: dict[str, dict], link: str, number: int) -> pd.DataFrame:
    warnings.simplefilter("ignore", drm.FitWarning)
    presences, loadings = community(np.random.default_rng(number), link)
    formula = f"traits(all_of(names)) ~ 1 + latent(1 | site, d = {loadings.shape[1]})"
    data, truth, rows = presences.assign(site=presences.index), loadings @ loadings.T, {}
    for name, options in fits.items():
        fit = gllvm.fit(formula, data, family=drm.families.binomial(link), env={"names": list(presences)}, **options)
        table = fit.extract_sigma(link_residual="none", method="wald")
        i, j = (presences.columns.get_indexer(table[side]) for side in ("trait_i", "trait_j"))
        covered = ((table["lower"] <= truth[i, j]) & (truth[i, j] <= table["upper"])).to_numpy()
        variances = table["estimate"].to_numpy()[i == j]
        rows[name] = {
            "ratio": variances.sum() / truth.trace(),
            "loading": np.sqrt(variances.max()),
            "converged": fit.converged,
            "variances": covered[i == j].mean(),
            "covariances": covered[i != j].mean(),
        }
    return pd.DataFrame(rows).T.astype(float)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--communities", type=int, default=100)
    parser.add_argument("--priors", type=float, nargs="*", default=[], help="other SDs for the loadings' prior")
    parser.add_argument("--ml", action="store_true", help="add plain maximum likelihood")
    parser.add_argument("--link", choices=["logit", "probit"], default="logit")
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_args()
    fits = {"default": {}} | {f"SD {sd:g}": {"priors": {"loadings": Normal(0, sd)}} for sd in options.priors}
    fits |= {"ML": {"method": "ml"}} if options.ml else {}
    outcomes = run(partial(assess, fits, options.link), range(options.communities), options.jobs)
    outcomes.report("communities")
    by_fit = pd.concat(outcomes.results.values()).groupby(level=0, sort=False)
    table = pd.DataFrame(
        {f"ratio, {share:.0%} point": by_fit["ratio"].quantile(share) for share in (0.1, 0.5, 0.9)}
        | {"largest loading": by_fit["loading"].max(), "converged": by_fit["converged"].mean()}
        | {f"{kind} covered": by_fit[kind].mean() for kind in ("variances", "covariances")}
    )
    print(table.round(2).to_string())
    default = table.loc["default"]
    return int(bool(outcomes.failures) or default["largest loading"] > 10 or abs(default["ratio, 50% point"] - 1) > 0.3)


if __name__ == "__main__":
    sys.exit(main())
