"""Whether the chains can be trusted, in plain words."""

from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd

from drm.arrays import Floats
from drm.bayes.variables import loadings, variables
from drm.description import Description
from drm.effects.parameters import Values

R_HAT = 1.01
LEAST_ESS = 400
DIVERGENT = 0.005  # a share of the draws that makes a fit count as not converged
MAX_DEPTH = 10
MOST_PAIRS = 200  # of the covariances that latent factors imply, evenly spread


def watched(description: Description, values: Values) -> dict[str, Floats]:
    """The draws of each parameter. Loadings have no fixed rotation, so they are judged by the covariance they imply."""
    found: dict[str, Floats] = {}
    for variable in variables(description):
        draws = variable.of(values)
        found.update(zip(variable.labels, draws.reshape(len(draws), -1).T))
    for block in (block for block in description.blocks if block.low_rank):
        matrix, pairs = loadings(block, values), np.transpose(np.triu_indices(len(block.members), 1))
        for i, j in pairs[:: len(pairs) // MOST_PAIRS + 1]:
            found[f"Sigma_{block.name}[{block.labels[i]}, {block.labels[j]}]"] = (matrix[:, i] * matrix[:, j]).sum(1)
    return found


def convergence(draws: Mapping[str, Floats], tree: np.ndarray) -> pd.DataFrame:
    """R-hat and effective sizes, from ranks within each tree: trees may differ, but chains may not.

    `tree` is shaped chains by draws.
    """
    from arviz_stats.base import array_stats
    from scipy.stats import rankdata

    varying = {name: each for name, each in draws.items() if np.ptp(each)} or draws  # fixed loadings make constants
    table = np.array(list(varying.values())).reshape(len(varying), *tree.shape)
    if tree.any():
        parts = [table[:, :, tree[0] == each] for each in range(tree.max() + 1)]
        ranks = (rankdata(part.reshape(len(part), -1), axis=1).reshape(part.shape) for part in parts)
        table = np.concatenate(list(ranks), axis=2)
    halves = table if len(tree) > 1 else table[:, :, : tree.size // 2 * 2].reshape(len(table), 2, -1)
    with np.errstate(all="ignore"):
        columns = {
            "r_hat": array_stats.rhat(halves),
            "ess_bulk": array_stats.ess(table),
            "ess_tail": array_stats.ess(table, method="tail", prob=(0.05, 0.95)),
        }
    return pd.DataFrame(columns, index=list(varying))


def has_converged(table: pd.DataFrame, statistics: Mapping[str, np.ndarray]) -> bool:
    mixed = (table.r_hat < R_HAT).all() and (table.ess_bulk >= LEAST_ESS).all()
    return bool(mixed and statistics["diverging"].mean() < DIVERGENT)


def problems(table: pd.DataFrame, statistics: Mapping[str, np.ndarray], draws: Mapping[str, Floats]) -> Iterator[str]:
    diverging, each = statistics["diverging"].ravel(), statistics["diverging"].shape[1]
    if diverging.any():
        wanted = 0.95 if statistics["acceptance_rate"].mean() < 0.95 else 0.999
        yield (
            f"{diverging.sum():,} of {len(diverging):,} draws diverged{_place(diverging, draws)}, so the sampler may "
            f"have missed part of the posterior. Sample again with target_accept={wanted}; if that does not help, "
            "use a more informative prior or a simpler model."
        )
    if table.isna().any(axis=None):
        yield "The chains are too short, or moved too little, to tell whether they mixed. Raise draws= and tune=."
        return
    if (high := table.r_hat >= R_HAT).any():
        yield (
            f"The chains disagree about {table.r_hat.idxmax()}{_others(high)}: R-hat is {table.r_hat.max():.3f}, and "
            f"should be under {R_HAT}. Raise tune= and draws=. If it stays high, the posterior may have several "
            "modes: look at az.plot_rank(fit.idata)."
        )
    sizes = table[["ess_bulk", "ess_tail"]].min(axis=1)
    if (low := sizes < LEAST_ESS).any():
        yield (
            f"The draws of {sizes.idxmin()}{_others(low)} are worth only {sizes.min():.0f} independent ones, and "
            f"intervals need {LEAST_ESS}. Sample again with draws={100 * int(np.ceil(each * 6 / sizes.min()))}."
        )
        if (deep := (statistics["tree_depth"] >= MAX_DEPTH).mean()) > 0.1:
            yield (
                f"{deep:.0%} of the trajectories were cut off at their greatest length, which happens when the data "
                "can hardly tell some parameters apart. Raise tune=, or simplify the model."
            )


def _others(flags: pd.Series) -> str:
    return f" (and {flags.sum() - 1} more)" if flags.sum() > 1 else ""


def _place(diverging: np.ndarray, draws: Mapping[str, Floats]) -> str:
    """The parameter whose divergent draws lie furthest out in its posterior."""
    shares = {name: float((each < np.median(each[diverging])).mean()) for name, each in draws.items() if np.ptp(each)}
    name = max(shares, key=lambda name: abs(shares[name] - 0.5), default=None)
    return "" if name is None else f", mostly where {name} is {'low' if shares[name] < 0.5 else 'high'}"
