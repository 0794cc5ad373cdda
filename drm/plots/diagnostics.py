"""Panels of quantile residuals."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from scipy import special

from drm.arrays import Floats
from drm.formula import Factor
from drm.plots.axes import COLOURS, GUIDE, dots, given_or_new, plain
from drm.results import uncertainty
from drm.results.grids import predictors_of
from drm.results.residuals import drawn_quantile_residuals, moments
from drm.results.rows import Rows, response_names

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from drm.results.fit import Fit

QUARTILES = [0.25, 0.5, 0.75]
MOST_PREDICTORS = 4


def _normal_plot(ax: "Axes", r: Floats) -> None:
    """The k-th of n uniform numbers is Beta(k, n + 1 - k), which gives the pointwise 95% band."""
    n, k = len(r), np.arange(1, len(r) + 1)
    some = np.unique(np.concatenate([k[:200], k[:: max(1, n // 500)], k[-200:]]))
    band = (special.ndtri(special.betaincinv(some, n + 1 - some, p)) for p in (0.025, 0.975))
    expected = special.ndtri((k - 0.5) / n)
    ax.fill_between(expected[some - 1], *band, color="0.9", linewidth=0, zorder=0)
    ax.axline((0, 0), slope=1, **GUIDE)
    ax.scatter(expected, np.sort(r), color=COLOURS[0], zorder=2, **dots(n, alpha=0.7))
    ax.set_xlabel("Normal quantile")


def _against(ax: "Axes", x: Floats | Factor, r: Floats) -> None:
    """The residuals' quartiles should follow the three dashed lines."""
    if isinstance(x, Factor):
        group, centres, style = x.codes, np.arange(len(x.levels), dtype=float), {"linestyle": "none", "marker": "_"}
        if len(x.levels) <= 20:
            ax.set_xticks(centres, list(map(plain, x.levels)), rotation=90 * (len("".join(x.levels)) > 30))
        x = group + np.random.default_rng(0).uniform(-0.3, 0.3, len(r))
    else:
        edges = np.quantile(x, np.linspace(0, 1, int(np.clip(len(r) // 40, 2, 15)) + 1)[1:-1])
        group, style = np.unique(np.searchsorted(edges, x), return_inverse=True)[1], {}
        centres = np.array([np.median(x[group == each]) for each in range(group.max() + 1)])
    ax.scatter(x, r, color=COLOURS[0], **dots(len(r)))
    quartiles = [np.quantile(r[group == each], QUARTILES) for each in range(len(centres))]
    ax.plot(centres, quartiles, color=COLOURS[1], markersize=min(30, 120 / len(centres)), markeredgewidth=1.5, **style)  # type: ignore[arg-type]
    for level in special.ndtri(QUARTILES):
        ax.axhline(level, **GUIDE)


def plot_residuals(
    fit: "Fit", against: str | Sequence[str] | None = None, seed: int | None = 0, axes: "Sequence[Axes] | None" = None
) -> "list[Axes]":
    """Quantile residuals against normal quantiles, the fixed effects' prediction and each column in `against`.

    By default those are the first few predictors. Orange marks the residuals' quartiles, which should stay level.

    >>> import drm
    >>> fit = drm.fit("body_mass_g ~ sex + (1 | species)", drm.datasets.penguins())
    >>> [ax.get_xlabel() for ax in fit.plot_residuals()]
    ['Normal quantile', 'Rank of the prediction', 'sex']
    """
    against = (
        list(predictors_of(fit))[:MOST_PREDICTORS]
        if against is None
        else [against]
        if isinstance(against, str)
        else against
    )
    # Estimated effects are correlated with the residuals, so a prediction that held them would show a false trend.
    rows, residuals = Rows(fit, effects="population"), drawn_quantile_residuals(fit, np.random.default_rng(seed))
    mean = moments(rows, fit.estimates.values, uncertainty.central_predictors(fit.estimates, rows))[0]
    names, width = response_names(rows.responses[0], fit), 2 + len(against)
    axes = given_or_new(
        axes, len(names) * width, columns=width if len(names) > 1 else 3 - (width == 4), size=(3.6, 3.0)
    )
    for k, name in enumerate(names):
        normal, *others = axes[k * width : (k + 1) * width]
        _, which, counts = np.unique(mean[:, k], return_inverse=True, return_counts=True)
        rank = ((np.cumsum(counts) - counts / 2) / rows.size)[which]
        _normal_plot(normal, residuals[~np.isnan(residuals[:, k]), k])
        normal.set_ylabel(plain(f"Residual of {name}") if len(names) > 1 else "Quantile residual")
        for ax, title, x in zip(others, ["Rank of the prediction", *against], [rank, *map(rows.table.column, against)]):
            kept = np.flatnonzero(
                ~np.isnan(residuals[:, k]) & (x.codes >= 0 if isinstance(x, Factor) else ~np.isnan(x))
            )
            _against(ax, x.take(kept), residuals[kept, k])
            ax.set_xlabel(plain(title))
    return axes
