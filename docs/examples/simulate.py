"""Writes the made-up data of the manual's three analyses, beside this file."""

from pathlib import Path

import numpy as np
import pandas as pd

import drm

HERE = Path(__file__).parent


def brownian(rng: np.random.Generator, tree: drm.Tree) -> np.ndarray:
    return np.linalg.cholesky(tree.covariance()) @ rng.standard_normal(len(tree.tips))


def named_tree(tips: int, seed: int, file: str) -> drm.Tree:
    newick = drm.random_tree(tips, seed).newick().replace("t", "sp")
    (HERE / file).write_text(newick + "\n")
    return drm.read_tree(newick)


def lizards(rng: np.random.Generator) -> None:
    """Eight trials of each of 90 lizards, which differ in their mean and in their log SD."""
    urban, lizard, trial = np.arange(90) % 2, np.repeat(np.arange(90), 8), np.tile(np.arange(1, 9), 90)
    sds, correlation = np.array([0.5, 0.3]), np.array([[1, 0.5], [0.5, 1]])
    effects = rng.multivariate_normal([0, 0], correlation * np.outer(sds, sds), 90)[lizard]
    mu = 3 - 0.6 * urban[lizard] - 0.06 * trial + effects[:, 0]
    sigma = 0.6 * np.exp(-0.35 * urban[lizard] + effects[:, 1])
    latency = np.exp(rng.normal(mu, sigma)).round(1)
    latency[rng.choice(len(latency), 9, replace=False)] = np.nan
    habitat = np.array(["rural", "urban"])[urban[lizard]]
    columns = {"lizard": [f"L{k + 1:02}" for k in lizard], "habitat": habitat, "trial": trial, "latency": latency}
    pd.DataFrame(columns).to_csv(HERE / "lizards.csv", index=False)


def warming(rng: np.random.Generator) -> None:
    """Log response ratios from 70 studies of one or two of 50 species."""
    tree = named_tree(50, 3, "warming.nwk")
    study = np.repeat(np.arange(70), rng.integers(2, 7, 70))
    species = rng.integers(0, 50, (70, 2))[study, rng.integers(0, 2, len(study))]
    degrees, vi = rng.uniform(1, 6, len(study)).round(1), rng.gamma(3, 0.004, len(study)).round(4) + 0.001
    shared = rng.normal(0, 0.12, 70)[study] + (0.18 * brownian(rng, tree) + rng.normal(0, 0.08, 50))[species]
    yi = rng.normal(-0.05 * degrees + shared, np.sqrt(vi + (0.06 * np.exp(0.25 * degrees)) ** 2))
    columns = {"study": [f"S{k + 1:02}" for k in study], "species": np.array(tree.tips)[species], "degrees": degrees}
    pd.DataFrame(columns | {"yi": yi.round(3), "vi": vi.round(4)}).to_csv(HERE / "warming.csv", index=False)


def beetles(rng: np.random.Generator) -> None:
    """Counts of 24 species at 80 sites. A species' response to moisture depends on its wings and its ancestry."""
    tree = named_tree(24, 5, "beetles.nwk")
    winged, moisture, traps = rng.permutation(24) % 2, rng.normal(size=80).round(2), rng.integers(4, 11, 80)
    slopes = -0.2 + 0.7 * winged + 0.45 * brownian(rng, tree)
    eta = -0.6 + 0.7 * brownian(rng, tree) + np.outer(moisture, slopes)
    mu = traps[:, None] * np.exp(eta + rng.normal(size=(80, 2)) @ rng.normal(0, 0.5, (2, 24)))
    counts = pd.DataFrame(rng.negative_binomial(4, 4 / (4 + mu)), columns=tree.tips)
    sites = pd.DataFrame({"site": [f"P{k + 1:02}" for k in range(80)], "moisture": moisture, "traps": traps})
    sites.join(counts).to_csv(HERE / "beetles.csv", index=False)
    species = pd.DataFrame({"species": tree.tips, "wings": np.array(["flightless", "winged"])[winged]})
    species.to_csv(HERE / "beetle_traits.csv", index=False)


if __name__ == "__main__":
    for write in (lizards, warming, beetles):
        write(np.random.default_rng(1))
