"""Time fits with their standard errors, and print the tables of docs/speed.md.

    python benchmarks/speed.py [peers] [targets] [script] [methods] [--rscript Rscript] [--only TEXT]

peers    beside glmmTMB, lme4, metafor and phylolm, on the same data; the log-likelihoods must agree
targets  the largest models, and each at a tenth and a hundredth of its size
script   a whole script, with and without compiled code on disk
methods  what follows a fit

Every job has a process of its own, whose peak memory is reported. Both sides first fit a small case untimed, and a
quick fit gets the median of five. It exits with 1 if a log-likelihood is below a peer's or a target is missed.
"""

import argparse
import multiprocessing
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import pandas as pd
from workloads import WORKLOADS

import drm

PEERS = {
    "random intercept": (300, 100_000),
    "random slope": (300, 100_000),
    "crossed groups": (600, 50_000),
    "binary": (300, 50_000),
    "negative binomial": (300, 30_000),
    "location-scale": (400, 30_000),
    "three-level meta-analysis": (100, 2000),
    "phylogenetic effect": (200, 20_000),
    "Gaussian factors": (10, 40),
    "Poisson factors": (15, 60),
}
TARGETS = {  # size, seconds, gigabytes
    "correlated mu and sigma": (1_000_000, 30, 2),
    "phylogenetic effect": (100_000, 15, 2),
    "four phylogenetic effects": (10_000, 20, 2),
    "Gaussian factors": (500, 10, 4),
    "Poisson factors, 2,000 sites": (500, 120, 4),
    "field on a mesh": (100_000, 60, 4),
}
SCRIPT = "import drm; print(drm.fit('body_mass_g ~ sex + (1 | species)', drm.datasets.penguins()).summary())"
R_JOB = """
suppressMessages(library({package}))
d <- read.csv("data.csv"); if (file.exists("tree.nwk")) tree <- ape::read.tree("tree.nwk")
run <- function() {{
  start <- Sys.time(); fit <<- suppressWarnings({call}); vcov(fit)
  difftime(Sys.time(), start, units = "secs")
}}
seconds <- run(); if (seconds < 2) seconds <- median(replicate(5, run()))
status <- grep("VmHWM", if (file.exists("/proc/self/status")) readLines("/proc/self/status"), value = TRUE)
cat(seconds, format(unlist(logLik(fit))[1], digits = 14), as.numeric(c(gsub("[^0-9]", "", status), NaN)[1]) / 2^20)
"""


def seconds_of(call: Callable[[], Any]) -> tuple[float, Any]:
    times: list[float] = []
    while len(times) < 5 and sum(times) < 2:
        start, result = time.perf_counter(), call()
        times.append(time.perf_counter() - start)
    return statistics.median(times), result


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def time_fit(name: str, size: int) -> dict[str, float]:
    unit, make = WORKLOADS[name]
    make(8 if unit.startswith("species") else 1000).model().fit()
    workload = make(size)

    def fit() -> tuple[float, bool]:
        result = workload.model().fit()
        result.coef_table()
        return result.loglik, result.converged

    seconds, (loglik, converged) = seconds_of(fit)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2 ** (30 if sys.platform == "darwin" else 20)
    return {"seconds": seconds, "GB": peak, "loglik": loglik, "converged": converged}


def peers(options: argparse.Namespace) -> Iterator[dict]:
    for name, size in ((name, size) for name, sizes in PEERS.items() if options.only in name for size in sizes):
        workload, ours = WORKLOADS[name][1](size), apart(time_fit, name, size)
        with tempfile.TemporaryDirectory() as folder:
            workload.data.to_csv(Path(folder, "data.csv"), index=False)
            if tree := workload.options.get("env", {}).get("tree"):
                Path(folder, "tree.nwk").write_text(tree.newick())
            found = []
            for package, call in workload.peers.items():
                Path(folder, "job.R").write_text(R_JOB.format(package=package, call=call))
                output = subprocess.check_output([options.rscript, "job.R"], cwd=folder, text=True)
                found.append((*map(float, output.split()[-3:]), package))
        seconds, _, peak, package = min(found)
        gap = ours["loglik"] - max(loglik for _, loglik, _, _ in found)
        yield {"model": name, "size": size, "seconds": ours["seconds"], "GB": ours["GB"], "fastest peer": package} | {
            "its seconds": seconds,
            "its GB": peak,
            "ratio": seconds / ours["seconds"],
            "loglik gap": round(gap, 4),
            "passed": gap > -0.01,
        }


def targets(options: argparse.Namespace) -> Iterator[dict]:
    for name, (size, seconds, memory) in TARGETS.items():
        for share in (100, 10, 1) if options.only in name else ():
            found = apart(time_fit, name, size // share)
            passed = found["converged"] and found["seconds"] < seconds and found["GB"] < memory
            row = {"model": name, "size": f"{size // share:,} {WORKLOADS[name][0]}"}
            yield row | {"seconds": found["seconds"], "GB": found["GB"], "passed": passed}


def script(options: argparse.Namespace) -> Iterator[dict]:
    with tempfile.TemporaryDirectory() as cache:
        for run, limit in (("first after installation", 15), ("later", 2.5)):
            start, environment = time.perf_counter(), os.environ | {"NUMBA_CACHE_DIR": cache}
            subprocess.run([sys.executable, "-c", SCRIPT], env=environment, check=True, capture_output=True)
            seconds = time.perf_counter() - start
            yield {"run": run, "seconds": seconds, "passed": seconds < limit}


def time_methods(name: str, size: int) -> dict[str, float]:
    unit, make = WORKLOADS[name]
    for workload in (make(8 if unit.startswith("species") else 1000), make(size)):  # the first round compiles
        fit, times = workload.model().fit(), {}
        with tempfile.TemporaryDirectory() as folder:
            for label, call in methods_of(fit, workload, Path(folder, "fit.nc")).items():
                start = time.perf_counter()
                call()
                times[label] = time.perf_counter() - start
    return times


def methods_of(fit: drm.Fit, workload: Any, path: Path) -> dict[str, Callable[[], Any]]:
    calls = {
        "build": workload.model,
        "fit": lambda: fit.model.fit().coef_table(),
        "summary": lambda: str(fit.summary()),
        "predict": lambda: fit.predict(workload.data),
        "ranef": fit.ranef,
        "simulate": fit.simulate,
        "idata": lambda: fit.idata,
        "one profile": lambda: fit.confint(fit.confint("b_mu", method="wald").index[0], method="profile"),
        "10 bootstraps": lambda: fit.bootstrap(n=10, seed=1),
        "save": lambda: fit.save(path),
        "load": lambda: drm.load(path),
    }
    if tree := workload.options.get("env", {}).get("tree"):
        text = tree.newick()
        calls["read a tree"] = lambda: drm.read_tree(text)
    if hasattr(fit, "extract_sigma"):
        calls["extractors"] = lambda: (fit.extract_correlations(), fit.extract_communality(), fit.extract_ordination())
    return calls


def methods(options: argparse.Namespace) -> Iterator[dict]:
    cases = [
        ("random slope", 300),
        ("random slope", 100_000),
        ("phylogenetic effect", 20_000),
        ("Poisson factors", 100),
    ]
    for name, size in cases:
        if options.only in name:
            yield {"model": f"{name}, {size:,}"} | apart(time_methods, name, size)


def main() -> int:
    parts = {part.__name__: part for part in (peers, targets, script, methods)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", choices=list(parts))
    parser.add_argument("--rscript", default="Rscript")
    parser.add_argument("--only", default="", help="part of a model's name")
    options, passed = parser.parse_args(), True
    for name in options.parts or parts:
        table = pd.DataFrame(parts[name](options))
        print(f"\n{name}\n{table.to_string(index=False, float_format='{:.3g}'.format)}", flush=True)
        passed &= "passed" not in table or table["passed"].all()
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
