"""Past each limit in docs/limits.md comes a refusal with the size and the cause, before time or memory runs out."""

import json
import os
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import drm
import gllvm

resource = pytest.importorskip("resource")
MEMORY, SECONDS = 3 * 2**30, 60  # for all the cases together


def table(rows, **levels):
    rng = np.random.default_rng(0)
    groups = {name: rng.permutation(np.arange(rows) % count) for name, count in levels.items()}
    return pd.DataFrame({"y": rng.normal(size=rows), "x": rng.normal(size=rows), **groups})


def community(traits, sites):
    values = np.random.default_rng(0).normal(size=(sites, traits))
    return pd.DataFrame(values).add_prefix("s").assign(site=range(sites))


def band(size):
    return sparse.diags_array([0.3, 1.0, 0.3], offsets=[-1, 0, 1], shape=(size, size))


def sites(count):
    return pd.DataFrame(np.random.default_rng(0).uniform(size=(count, 2)), pd.Index(range(count), name="g"))


def two_trees(tips):
    tree = drm.random_tree(tips, seed=1)
    data = table(2 * tips, a=tips, b=tips).replace({name: dict(enumerate(tree.tips)) for name in "ab"})
    return drm.fit("y ~ phylo_interaction(1 | a:b, tree1 = tree, tree2 = tree)", data)


def powers(count):
    return " + ".join(f"I(x^{k / 100})" for k in range(count))


BEYOND = {
    "characters": (lambda: drm.bf("y ~ " + "x + " * 60_000 + "x"), "200,000"),
    "brackets": (lambda: drm.bf("y ~ " + "(" * 50_000 + "x" + ")" * 50_000), "64"),
    "operators": (lambda: drm.bf("y ~ " + "-" * 100_000 + "x"), "64"),
    "terms": (lambda: drm.fit(f"y ~ ({powers(60)})^60", table(9)), "10,000"),
    "degree": (lambda: drm.fit("y ~ poly(x, 1e9)", table(99)), "25"),
    "knots": (lambda: drm.fit("y ~ ns(x, df = 1e9)", table(99)), "1,?000"),
    "columns": (lambda: drm.fit("y ~ ns(x, 900):ns(y, 900):poly(x, 2)", table(2000)), "1,000,000"),
    "coefficients": (lambda: drm.fit("y ~ factor(a)", table(40_000, a=17_000)), "17,000 coefficients"),
    "entries": (lambda: drm.fit(f"y ~ ({powers(100)})^2", table(250_000).abs()), "250,000 rows by 5,051.* GB"),
    "correlated effects": (lambda: drm.fit("y ~ (0 + factor(a) | g)", table(9000, a=900, g=1000)), "900 .*effects"),
    "independent effects": (lambda: drm.fit("y ~ (0 + factor(a) || g)", table(50_000, a=25_000, g=25_000)), "25,000"),
    "cutpoints": (lambda: drm.fit("a ~ x", table(50_000, a=50_000), family="cumulative_logit"), "50,000 categories"),
    "categories": (lambda: drm.fit("a ~ x", table(5000, a=500), family="multinomial"), "500 categories"),
    "with effects": (lambda: drm.fit("a ~ (1 | g)", table(500, a=25, g=9), family="multinomial"), "25 categories.* 15"),
    "crossed groups": (lambda: drm.fit("y ~ (1|a) + (1|b)", table(700_000, a=50_000, b=50_000)), "100,000 random.* GB"),
    "sites": (
        lambda: drm.fit("y ~ spatial(1 | g, coords = xy)", table(60_000, g=30_000), env={"xy": sites(30_000)}),
        "30,000.* GB.*mesh",
    ),
    "a connected K": (
        lambda: drm.fit("y ~ relmat(1 | g, K = K)", table(60_000, g=30_000), env={"K": (band(30_000), range(30_000))}),
        "30,000.* GB",
    ),
    "a connected V": (lambda: drm.fit("y ~ meta_V(V = V)", table(30_000), env={"V": band(30_000)}), "30,000.* GB"),
    "mesh nodes": (lambda: drm.mesh(sites(50), nodes=10**9), "nodes"),
    "mesh edges": (lambda: drm.mesh(sites(50), max_edge=1e-6), "nodes"),
    "pairs of trees": (lambda: two_trees(3000), "nodes"),
    "dep": (lambda: gllvm.fit("traits(s0:s999) ~ 1 + dep(1 | site)", community(1000, 30)), "120"),
    "loadings": (lambda: gllvm.fit("traits(s0:s1999) ~ 1 + latent(1 | site, d = 20)", community(2000, 30)), "loadings"),
}


def refusal(attempt):
    try:
        attempt()
    except (drm.FormulaError, drm.DataError) as error:
        return str(error)
    return "no refusal"


SLOW = ["crossed groups"]  # their fill is known only once they have been ordered


@pytest.mark.parametrize("names", [[n for n in BEYOND if n not in SLOW], pytest.param(SLOW, marks=pytest.mark.study)])
def test_refusals_come_within_the_caps(names):
    one_thread = os.environ | {"OMP_NUM_THREADS": "1"}  # each thread of the BLAS reserves memory
    done = subprocess.run([sys.executable, __file__, *names], capture_output=True, text=True, env=one_thread)
    messages = dict(map(json.loads, done.stdout.splitlines()))
    assert list(messages) == names, done.stderr
    assert not {
        name: text for name, text in messages.items() if len(text) > 600 or not re.search(BEYOND[name][1], text)
    }


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    resource.setrlimit(resource.RLIMIT_CPU, (SECONDS, SECONDS))
    for name in sys.argv[1:]:
        print(json.dumps([name, refusal(BEYOND[name][0])]), flush=True)
