"""Build models from generated and mutated formulas, half for each package, and count the outcomes.

    python studies/fuzzed_formulas.py [--count 100000]

Any outcome but a model, a FormulaError or a DataError is a crash, which prints its seed and makes the exit status 1.
"""

import argparse
import runpy
import sys
import time
from collections import Counter
from pathlib import Path

TESTS = Path(__file__).parents[1] / "tests"
sys.path.insert(0, str(TESTS))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--count", type=int, default=100_000)
    count, crashes = parser.parse_args().count, 0
    for package, folder in (("drm", "specify"), ("gllvm", "gllvm")):
        build, outcomes, longest = runpy.run_path(str(TESTS / folder / "test_fuzz.py"))["build"], Counter(), 0.0
        for seed in range(count // 2):
            began = time.process_time()
            try:
                outcomes["refused" if build(seed) is None else "model"] += 1
            except Exception as error:
                outcomes["crash"] += 1
                print(package, seed, repr(error), flush=True)
            longest = max(longest, time.process_time() - began)
        print(f"{package}: {dict(outcomes)}; the slowest took {longest:.2f} s", flush=True)
        crashes += outcomes["crash"]
    return crashes > 0


if __name__ == "__main__":
    sys.exit(int(main()))
