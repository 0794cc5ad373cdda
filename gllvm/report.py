"""What a fit of stacked traits adds to its summary, to the quantities that `confint` knows, and to `idata`."""

from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy import linalg

from drm.arrays import Floats
from drm.effects.parameters import Values
from drm.errors import listing
from drm.estimates import Draws
from drm.quantities import Derived
from drm.results.report import Section
from gllvm import extractors, partition
from gllvm.intervals import flat
from gllvm.ordination import Orientation

if TYPE_CHECKING:
    from gllvm.results import Fit

MOST_PAIRED = 150  # with more traits than this, the pairs are too many to name
MOST_NUMBERS = 30_000_000  # in the draws of a Sigma that nobody asked for
NEGLIGIBLE = 1e-4  # as a share of a trait's SD
WHY_MAP = (
    "MAP is the default here, with a weak prior on the loadings: under ML the loadings of presences and categories "
    "often run away. print(fit.model) shows the priors, and method='ml' does without them."
)


def sections(fit: "Fit") -> list[Section]:
    found, defined = [], _has_link_residuals(fit)
    for name, level in fit.levels.items():
        if level.block.low_rank:
            found.append(_loadings_section(fit, name, defined))
        if level.block.trend:
            found.append(Section(f"Effects of the predictors of level '{name}'", fit.extract_lv_effects(name)))
    if sum(len(level.intercepts) > 0 for level in fit.levels.values()) > 1 and defined:
        table = fit.extract_proportions("full", "wide")
        shares = table.columns[:-1]
        table[shares] = table[shares].round(3)
        found.append(Section("Shares of each trait's variance", table.loc[:, (table > 0).any()]))
    found.append(Section("Warning", remarks=degeneracy(fit)))
    if fit.method == fit.model.default_method == "map":
        found.append(Section("Method", remarks=[WHY_MAP]))
    return found


def degeneracy(fit: "Fit") -> list[str]:
    """Say when a combination of traits has next to no variance, so that only the stabiliser bounds the likelihood."""
    cells, residual = fit.model.cells, fit.model.residual
    if not residual.note:
        return []
    normal = np.flatnonzero(cells.normal)
    known = np.bincount(cells.code, cells.y.get("known", np.zeros(len(cells.code)))) / np.bincount(cells.code)
    covariance = np.diag(known[normal])
    for level in (level for level in fit.levels.values() if level.term.one_cell_each(cells.normal)):
        own = level.intercepts[cells.normal[level.term.traits[level.intercepts]]]
        covariance += level.total(fit.estimates.values)[np.ix_(own, own)] * level.source_variance(fit.estimates.values)
    variances, directions = linalg.eigh(
        covariance / np.outer(*[residual.sd[normal]] * 2), subset_by_value=(-np.inf, 10)
    )
    if not len(variances):
        return []
    share = (directions**2).sum(axis=1)
    involved = listing(cells.traits[t] for t in normal[share > 0.05 * share.max()])
    return [
        f"The predictors and the other traits fit {involved} almost exactly, so the log-likelihood and the errors "
        "depend on the fixed sigma, and mean little. Leave out any trait that repeats others or a predictor; with few "
        "rows, use fewer terms."
    ]


def _loadings_section(fit: "Fit", name: str, with_communality: bool) -> Section:
    """What is 0 but for the optimiser's last step is shown as 0."""
    level, loadings = fit.levels[name], fit.extract_loadings(name)
    least = NEGLIGIBLE * level.block.setting.scale
    table = loadings.where(loadings.abs().gt(least, axis=0), 0.0)
    empty = table.columns[(table == 0).all()].tolist()
    if level.has_unique:
        unique = fit.extract_sigma(name, "unique")
        table["unique variance"] = unique.where(unique > least**2, 0.0)
    if level.has_shared and with_communality:
        table["communality"] = fit.extract_communality(name)
    remarks = [f"No trait loads on {listing(empty)}, so fewer factors fit as well."] if empty else []
    return Section(f"Loadings at level '{name}' ({level.block.grouping})", table, remarks)


def _has_link_residuals(fit: "Fit") -> bool:
    """A user's own family, or an unusual link, may have none."""
    try:
        fit.link_residual("auto")
    except NotImplementedError:
        return False
    return True


def quantities(fit: "Fit") -> dict[str, Derived]:
    """Each is what its extractor gives by default."""
    found = {}
    for name, level in fit.levels.items():
        labels = level.term.labels
        if level.term.keyword.mode != "coef" and level.has_shared:
            share = partial(extractors.communality, fit, level, "auto")
            found[f"communality_{name}"] = Derived(share, labels, "proportion")
        if level.has_shared and 1 < len(labels) <= MOST_PAIRED:
            names = [f"{labels[i]}, {labels[j]}" for i, j in zip(*extractors.pairs(level))]
            pairs = partial(extractors.correlations, fit, level, "auto")
            found[f"correlation_{name}"] = Derived(pairs, names, "correlation")
        if level.block.low_rank:
            oriented = Orientation(fit.estimates, level, "none")
            names = [f"{label}, {factor}" for label in labels for factor in oriented.factors]
            found[f"loadings_{name}"] = Derived(partial(_loadings, oriented), names)
    located = {name: level.term.keyword.source for name, level in fit.levels.items() if len(level.intercepts)}
    if {"phylo", "animal"} & set(located.values()):
        found["H2"] = Derived(partial(_signal, fit), list(partition.locations(fit)), "proportion")
    if {"unit", "unit_obs"} <= set(located):
        found["repeatability"] = Derived(partial(_repeatability, fit), list(partition.locations(fit)), "proportion")
    return found


def _loadings(oriented: Orientation, values: Values) -> Floats:
    return flat(oriented.loadings(values))


def _signal(fit: "Fit", values: Values) -> Floats:
    return partition.shares(partition.signal_components(fit, "none"), values)[..., 0]


def _repeatability(fit: "Fit", values: Values) -> Floats:
    return partition.repeatability(fit, "auto")(values)


def posterior_variables(fit: "Fit", draws: Draws) -> dict[str, Any]:
    """Sigma without link residuals, and each draw of the loadings turned towards those of `extract_loadings`."""
    from xarray import DataArray

    found, count = {}, max(map(len, draws.values.values()), default=0)

    def add(name: str, values: Floats, *axes: tuple[str, pd.Index]) -> None:
        coordinates = {axis: list(labels) for axis, labels in axes}
        found[name] = DataArray(values, coordinates, ["draw", *coordinates])

    for name, level in fit.levels.items():
        rows, columns = (f"{name}_term", level.labels), (f"{name}_other_term", level.labels)
        if count * len(level.labels) ** 2 <= MOST_NUMBERS and (level.has_shared or level.has_unique):
            add(f"Sigma_{name}", level.total(draws.values), rows, columns)
        if level.block.low_rank:
            oriented = Orientation(fit.estimates, level, "none")
            turn, factors = oriented.aligned(draws.values), (f"{name}_factor", oriented.factors)
            add(f"loadings_{name}", level.loadings(draws.values) @ turn, rows, factors)
            if scores := level.block.low_rank.scores:
                alpha = oriented.alpha(draws.values) @ np.linalg.pinv(turn).mT
                add(f"lv_{name}", alpha, (f"lv_{name}_predictor", pd.Index(scores.coding.names)), factors)
    return found
