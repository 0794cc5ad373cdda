"""A family applied to some rows only: the observed cells of a pair, or the values beyond a point mass."""

import numpy as np

from drm.arrays import Array
from drm.families.base import Columns, Family
from drm.lazy import jnp


def prepare_where(used: Array, family: Family, y: Columns) -> dict[str, Array]:
    """The family's own columns, which are 0 in the other rows, beside `y` as it was."""
    prepared = family.prepare({**y, "y": np.where(used, y["y"], np.nan)})
    return {name: np.where(used, values, 0.0) for name, values in prepared.items()} | dict(y)


def log_density_where(used: Array, family: Family, y: Columns, eta: Columns) -> Array:
    """The log density, and 0 in the other rows. Masking `eta` as well keeps their NaNs out of reverse mode."""
    masked = {name: jnp.where(used, eta[name], 0.0) for name in family.predictors}
    return jnp.where(used, family.log_density(y, masked), 0.0)


def start_where(used: Array, family: Family, y: Columns) -> dict[str, Array]:
    """The family's start, with the average working value in the other observed rows."""
    elsewhere = np.where(np.isnan(y["y"]), np.nan, 0.0)
    if not used.any():
        return {dpar: elsewhere if dpar in family.locations else 0.0 for dpar in family.dpars}
    start = family.start({**y, "y": np.where(used, y["y"], np.nan)})
    return start | {mu: np.where(used, start[mu], np.mean(start[mu][used]) + elsewhere) for mu in family.locations}


def log_odds(yes: Array, no: Array) -> float:
    """The empirical logit of two sets of rows, which is finite when either is empty."""
    return float(np.log((np.sum(yes) + 0.5) / (np.sum(no) + 0.5)))
