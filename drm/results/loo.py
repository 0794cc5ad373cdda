"""Importance sampling: leaving out rows or groups, and checking the normal approximation."""

from typing import Any

import numpy as np
import xarray as xr

from drm.formula import Name
from drm.results.idata import by_row, dataset, pointwise, response_name, source_of


def loo(fit: Any, group: str | None = None, *, draws: int = 1000, seed: int | None = 0, **options: Any) -> Any:
    """ArviZ's estimate of how well the model predicts each row from the others, or each level of the column `group`.

    Effects that belong to the row or group alone are integrated out. A Laplace fit uses `draws` draws from its
    approximation. Other options go to `arviz.loo`, and `arviz.compare` takes a dictionary of the results.

    >>> import drm
    >>> fit = drm.fit("body_mass_g ~ sex + species", drm.datasets.penguins(), method="map")
    >>> print(loo(fit).n_data_points, loo(fit, "year").n_data_points)
    333 3
    """
    import arviz as az
    from arviz_stats.base import array_stats

    description = fit.estimates.description
    grouping = None if group is None else _grouping(description.table, group)
    source = source_of(fit, draws, np.random.default_rng(seed))
    values, _ = pointwise(source, None if grouping is None else grouping.codes)
    if grouping is None:
        arrays = by_row(description, values)
    else:
        arrays = {
            response_name(description): xr.DataArray(values, {"group": list(grouping.levels)}, ["sample", "group"])
        }
    total = values.sum(axis=1)
    if "reff" not in options:
        options["reff"] = min(1.0, float(array_stats.ess(total.reshape(source.chains, -1), method="mean")) / len(total))
    groups = {"posterior": {"total": xr.DataArray(total)}, "log_likelihood": arrays}
    tree = xr.DataTree.from_dict({name: dataset(each, source.chains) for name, each in groups.items()})
    return az.loo(tree, **{"pointwise": True, **options})


def _grouping(table: Any, column: str) -> Any:
    if not isinstance(column, str):
        raise TypeError(f"group must be the name of a column, such as 'site', not {column!r}.")
    grouping = table.grouping((Name(column),)).take(slice(None))
    if (grouping.codes < 0).any() or len(grouping.levels) < 2:
        raise ValueError(f"To leave out its groups, '{column}' needs two or more levels and a value in every row used.")
    return grouping


def pareto_k(fit: Any, draws: int = 2000, seed: int | None = 0) -> float:
    """The Pareto k of importance sampling from a MAP fit's normal approximation to the exact posterior.

    Below 0.5 the approximation is close, from there to 0.7 it is doubtful, and above that it is not to be trusted.

    >>> import drm
    >>> pareto_k(drm.fit("body_mass_g ~ sex", drm.datasets.penguins(), method="map")) < 0.5
    True
    """
    from arviz_stats.base import array_stats

    from drm.bayes.importance import log_ratios
    from drm.bayes.target import Target

    if fit.method != "map":
        raise ValueError(
            f"pareto_k compares a MAP fit's approximation with the exact posterior, but this fit is by '{fit.method}'. "
            "Fit with method='map'. For the Pareto k of each row under leave-one-out, see fit.loo().pareto_k."
        )
    if not isinstance(draws, int | np.integer) or draws < 100:
        raise ValueError(f"draws must be a whole number of at least 100, not {draws!r}.")
    target = Target(fit.estimates.description, fit.model.penalty, [fit.estimates])
    ratios = log_ratios(target, draws, np.random.default_rng(seed))
    ratios = np.nan_to_num(ratios - np.nanmax(ratios), nan=-700).clip(-700)
    return float(array_stats.psislw(-ratios)[1])  # it takes log-likelihoods, which are minus the log ratios
