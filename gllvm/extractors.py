"""Covariances, correlations and communalities of one level."""

from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy import special

from drm.arrays import Floats, Ints
from drm.effects.parameters import Values
from drm.estimates import Summary
from drm.results.tables import choice
from gllvm.covariance import Level
from gllvm.intervals import Intervals, Method

if TYPE_CHECKING:
    from gllvm.results import Fit


def total_variances(fit: "Fit", level: Level, link_residual: str, values: Values) -> Floats:
    return level.variances(values) + _residuals(fit, level, link_residual, values)


def _residuals(fit: "Fit", level: Level, link_residual: str, values: Values) -> Floats:
    """The link residual of each of a level's effects, which is 0 for slopes."""
    if not len(level.intercepts):
        return np.zeros(len(level.term.effects))
    located = np.isin(np.arange(len(level.term.effects)), level.intercepts)
    return fit.link_residual(link_residual)(values)[..., level.term.traits] * located


def total(fit: "Fit", level: Level, link_residual: str, values: Values) -> Floats:
    """Sigma with the link residual. Two contrasts of one multinomial trait share half of theirs."""
    owner = -1 - np.arange(len(level.term.effects))
    owner[level.intercepts] = level.term.traits[level.intercepts]
    pattern = ((owner[:, None] == owner) + np.eye(len(owner))) / 2
    return level.total(values) + _residuals(fit, level, link_residual, values)[..., None] * pattern


def communality(fit: "Fit", level: Level, link_residual: str, values: Values) -> Floats:
    return level.shared_variances(values) / total_variances(fit, level, link_residual, values)


def correlations(fit: "Fit", level: Level, link_residual: str, values: Values) -> Floats:
    """Of the pairs above the diagonal, row by row."""
    sigma, (i, j) = total(fit, level, link_residual, values), pairs(level)
    sd = np.diagonal(sigma, axis1=-2, axis2=-1) ** 0.5
    return np.clip(sigma[..., i, j] / (sd[..., i] * sd[..., j]), -1, 1)


def pairs(level: Level) -> tuple[Ints, Ints]:
    i, j = np.triu_indices(len(level.term.effects), 1)
    return i, j


def extract_sigma(
    fit: "Fit",
    level: str | None = None,
    part: str = "total",
    link_residual: str = "auto",
    *,
    conf_int: bool = False,
    method: Method = None,
    prob: float = 0.95,
    **options: Any,
) -> Any:
    """The covariance of the traits at one level: "total", "shared" (Lambda Lambda') or "unique" (Psi, a Series).

    `link_residual` adds each family's own variance to the diagonal of the total: "auto" as gllvmTMB does, "full" with
    the sigma^2 of Gaussian traits too, or "none". With `conf_int` or a `method` there is a row for each entry.

    >>> import gllvm
    >>> plants = gllvm.datasets.morphology().plants
    >>> fit = gllvm.fit("traits(leaf_area:root_depth) ~ 1 + latent(1 | species, d = 1)", plants)
    >>> fit.extract_sigma("unit").shape, fit.extract_sigma("unit", "unique").shape
    ((6, 6), (6,))
    """
    found, part = fit.level(level), choice("part", part, ("total", "shared", "unique"))
    intervals, labels = Intervals.read(fit, conf_int, method, prob, options), found.labels
    fit.link_residual(link_residual if part == "total" else "none")
    if part == "unique":
        return intervals.series("unique", labels, intervals.of(found.unique, "variance"))
    matrix = found.shared if part == "shared" else partial(total, fit, found, link_residual)
    if intervals.method is None:
        return pd.DataFrame(fit.estimates.estimate(matrix), labels, labels)
    diagonal = found.shared_variances if part == "shared" else partial(total_variances, fit, found, link_residual)
    own, (i, j) = np.arange(len(labels)), pairs(found)
    parts = [intervals.of(diagonal, "variance")]
    parts += [intervals.of(lambda values: matrix(values)[..., i, j])] if len(i) else []
    names = {f"{labels.name}_{end}": labels[np.append(own, at)] for end, at in zip("ij", (i, j))}
    return intervals.table(names, Summary(*np.hstack(parts)))


def extract_communality(
    fit: "Fit",
    level: str | None = None,
    link_residual: str = "auto",
    *,
    conf_int: bool = False,
    method: Method = None,
    prob: float = 0.95,
    **options: Any,
) -> Any:
    """The share of each trait's variance at one level that its factors carry: a Series, or a table with intervals.

    >>> import gllvm
    >>> plants = gllvm.datasets.morphology().plants
    >>> fit = gllvm.fit("traits(leaf_area:root_depth) ~ 1 + latent(1 | species, d = 1)", plants)
    >>> list(fit.extract_communality(conf_int=True))
    ['trait', 'estimate', 'std_error', 'lower', 'upper']
    """
    found, intervals = fit.level(level), Intervals.read(fit, conf_int, method, prob, options)
    summary = intervals.of(partial(communality, fit, found, link_residual), "proportion")
    return intervals.series("communality", found.labels, summary)


def extract_correlations(
    fit: "Fit",
    tier: str | list[str] = "all",
    link_residual: str = "auto",
    *,
    conf_int: bool = False,
    method: Method = None,
    prob: float = 0.95,
    **options: Any,
) -> pd.DataFrame:
    """A row for each pair of traits at each level in `tier`, from the total Sigma.

    Beside the usual methods there is "fisher-z", which treats the levels of the grouping as a plain sample.

    >>> import gllvm
    >>> plants = gllvm.datasets.morphology().plants
    >>> fit = gllvm.fit("traits(leaf_area:root_depth) ~ 1 + latent(1 | species, d = 1)", plants)
    >>> fit.extract_correlations(conf_int=True).loc[0, ["tier", "trait_i", "trait_j", "method"]].tolist()
    ['unit', 'leaf_area', 'specific_leaf_area', 'wald']
    """
    intervals, tables = Intervals.read(fit, conf_int, method, prob, options, "fisher-z"), []
    every = [name for name, level in fit.levels.items() if level.term.keyword.mode != "coef"]
    names = every if tier == "all" else [tier] if isinstance(tier, str) else tier
    for level in [fit.level(name) for name in names] or [fit.level()]:
        quantity, (i, j) = partial(correlations, fit, level, link_residual), pairs(level)
        if intervals.method == "fisher-z":
            estimate, count = Intervals(fit, None, prob).of(quantity).estimate, len(level.block.levels)
            half = special.ndtri((1 + prob) / 2) / np.sqrt(count - 3) if count > 3 else np.nan
            with np.errstate(divide="ignore"):
                lower, upper = (np.tanh(np.arctanh(estimate) + sign * half) for sign in (-1, 1))
        else:
            estimate, _, lower, upper = intervals.of(quantity, "correlation")
        status = np.select([np.isnan(lower + upper), lower == upper], ["undetermined", "fixed"], "ok")
        table = {"tier": level.block.name, "trait_i": level.labels[i], "trait_j": level.labels[j]}
        table |= {"correlation": estimate, "lower": lower, "upper": upper, "method": intervals.method or "none"}
        tables.append(pd.DataFrame(table | {"interval_status": status if intervals.method else "none"}))
    return pd.concat(tables, ignore_index=True)
