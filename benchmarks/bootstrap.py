"""Time 1,000 parametric bootstrap refits of 200-row mixed models, beside lme4's bootMer.

    python benchmarks/bootstrap.py [--rscript Rscript] [--refits 1000]

Both sides run on one core, on the same data, and are timed in processor seconds from a fitted model to the table of
replicates. The bootstrap errors of the slope are printed too, as a check that the two do the same work.
"""

import argparse
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import drm

MODELS = [
    ("y ~ x + (1 | g)", "gaussian"),
    ("y ~ x + (1 + x | g)", "gaussian"),
    ("count ~ x + (1 | g)", "poisson"),
]
LME4 = """
arguments <- commandArgs(TRUE)
suppressMessages(library(lme4))
data <- read.csv(arguments[1])
formula <- as.formula(arguments[2])
fit <- if (arguments[3] == "gaussian") lmer(formula, data, REML = FALSE) else glmer(formula, data, family = poisson)
estimates <- function(fit) c(fixef(fit), getME(fit, "theta"), sigma(fit))
spent <- system.time(found <- suppressMessages(bootMer(fit, estimates, nsim = as.integer(arguments[4]), seed = 1)))
cat(spent[["user.self"]] + spent[["sys.self"]], sd(found$t[, 2]))
"""


def simulated() -> pd.DataFrame:
    rng = np.random.default_rng(1)
    g, x = np.repeat(np.arange(20), 10), rng.standard_normal(200)
    b = rng.standard_normal((20, 2))[g] * [0.8, 0.4]
    y = 1 + b[:, 0] + (0.5 + b[:, 1]) * x + rng.standard_normal(200)
    return pd.DataFrame({"g": g, "x": x, "y": y, "count": rng.poisson(np.exp(1 + b[:, 0] + 0.5 * x))})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rscript", default="Rscript", help="an Rscript that has lme4")
    parser.add_argument("--refits", type=int, default=1000)
    options, data = parser.parse_args(), simulated()
    with tempfile.TemporaryDirectory() as folder:
        data.to_csv(table := Path(folder) / "data.csv", index=False)
        (script := Path(folder) / "bootstrap.R").write_text(LME4)
        for formula, family in MODELS:
            fit = drm.fit(formula, data, family=family)
            start = time.process_time()
            draws = fit.bootstrap(options.refits).draws()
            ours = time.process_time() - start
            command = [options.rscript, script, table, formula, family, str(options.refits)]
            theirs, error = map(float, subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.split())
            print(
                f"{formula} ({family}): {ours:.2f} s, bootMer {theirs:.2f} s, {theirs / ours:.1f} times as fast; "
                f"errors {draws['b_mu[x]'].std():.4f} and {error:.4f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
