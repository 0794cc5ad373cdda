"""Fit generated models to data drawn from them, and count what goes wrong. docs/limits.md gives the counts.

    python studies/generated_models.py [--count 2000] [--first 0] [--further 20] [--records records.csv]

Each model is fitted with the default starts and summarised, then fitted again from further starts. A model counts as
identified unless the library refuses it. The exit status is 1 unless there is no crash and no hang, at least 95% of
the identified models converge, and further starts find a proper maximum 0.01 higher in under 1%.
"""

import argparse
import signal
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import drm

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from robustness.generated import generate  # noqa: E402

HIGHER = 0.01
PATIENCE = 120  # processor seconds for one model, compilation included, after which it counts as a hang


class Hang(BaseException):
    """Not an Exception, which a failed start may swallow."""


def give_up(*_):
    raise Hang


def height(fit):
    """What the method maximises, which for MAP includes the prior."""
    return fit.estimates.top.value


def examine(seed, further):
    case, began = generate(seed), time.process_time()
    record = {"seed": seed, "package": case.package.__name__, "method": case.method, "model": str(case)}
    signal.setitimer(signal.ITIMER_PROF, PATIENCE)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("error")  # a warning from NumPy is a crash too
            warnings.simplefilter("always", drm.FitWarning)
            fit = case.fit()
            record |= {"seconds": time.process_time() - began, "converged": fit.converged, "outcome": "fitted"}
            table, _ = fit.coef_table(), str(fit.summary())
            record["message"] = " ".join(str(each.message) for each in caught)
            if not caught and not np.isfinite([fit.loglik, *table["estimate"], *table["std_error"]]).all():
                record["outcome"] = "silent NaN"
            if further:
                again = case.fit(starts=1 + further, seed=1)
                record["gain"] = height(again) - height(fit) if again.converged else 0.0
            if any("failed, and are left out" in str(each.message) for each in caught):
                raise RuntimeError(caught[-1].message)
    except (drm.FormulaError, drm.DataError) as error:
        record |= {"outcome": "refused", "message": str(error)}
    except Hang:
        record["outcome"] = "hang"
    except Exception as error:
        record |= {"outcome": "crash", "message": repr(error)}
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    return record | {"total_seconds": time.process_time() - began}


def tally(records):
    outcome = records["outcome"]
    counts = {
        "models": outcome.notna(),
        **{name: outcome == name for name in ("refused", "crash", "hang", "silent NaN")},
    }
    counts |= {"converged": records["converged"].eq(True), "higher maximum": records["gain"] > HIGHER}
    table = pd.DataFrame(counts).groupby([records["package"], records["method"]]).sum()
    table.loc[("all", ""), :] = table.sum()
    return table.astype(int)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--count", type=int, default=2000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--further", type=int, default=20, help="starts")
    parser.add_argument("--records", help="a CSV file to hold a row for each model")
    options = parser.parse_args()
    signal.signal(signal.SIGPROF, give_up)
    rows = []
    for seed in range(options.first, options.first + options.count):
        rows.append(row := examine(seed, options.further))
        if not row.get("converged") or row["outcome"] != "fitted" or row.get("gain", 0) > HIGHER:
            print(seed, row["outcome"], f"{row.get('gain', 0):+.3f}", row["model"], row.get("message"), flush=True)
    records = pd.DataFrame(rows).reindex(columns=list(dict.fromkeys([*rows[0], "converged", "gain", "message"])))
    if options.records:
        records.to_csv(options.records, index=False)
    print((table := tally(records)).to_string())
    total = table.iloc[-1]
    identified = total["models"] - total["refused"]
    sound = not total[["crash", "hang", "silent NaN"]].any()
    return not (sound and total["converged"] >= 0.95 * identified and total["higher maximum"] < 0.01 * identified)


if __name__ == "__main__":
    sys.exit(int(main()))
