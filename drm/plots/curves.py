"""A fitted parameter against a predictor, and profile likelihoods."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy import special

from drm.formula import Factor
from drm.plots.axes import COLOURS, GUIDE, axis, colours, dots, given_or_new, plain
from drm.results.grids import predictors_of
from drm.results.prediction import known_dpar
from drm.results.rows import Rows
from drm.results.simulation import observed
from drm.results.tables import checked_prob

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from drm.results.fit import Fit

MOST_NAMED = 12


def _text(values: Any) -> list[str]:
    return [f"{value:.3g}" if isinstance(value, float) else str(value) for value in values]


def plot_parameter(
    fit: "Fit",
    x: str,
    dpar: str = "mu",
    by: str | None = None,
    at: Mapping[str, Any] | None = None,
    *,
    data: bool = True,
    prob: float = 0.95,
    ax: "Axes | None" = None,
    **options: Any,
) -> "Axes":
    """A dpar, the "mean" or a left side such as "sd(site)" against `x`, with its interval; a curve for each of `by`.

    Other predictors are as in `prediction_grid`, and the options are those of `predict`. With `data`, the responses are
    shown where they are on the same scale as the curve.

    >>> import drm
    >>> fit = drm.fit(drm.bf("body_mass_g ~ flipper_length_mm", "sigma ~ sex"), drm.datasets.penguins())
    >>> fit.plot_parameter("sex", "sigma").get_ylabel()
    'sigma'
    """
    ax, dpar, at, table = axis(ax), known_dpar(fit, dpar), dict(at or {}), fit.estimates.description.table
    predictors = predictors_of(fit)
    if by is not None and by not in at and predictors.get(by) is False and len(np.unique(table.column(by))) > 2:  # type: ignore[arg-type]
        at[by] = np.quantile(table.column(by), [0.1, 0.5, 0.9])  # type: ignore[arg-type]
    grid = fit.prediction_grid([x, *filter(None, [by])], at, points=80)
    found = fit.predict_parameters(grid, dpar, prob=prob, **options).dropna(subset="estimate")
    keys = [key for key in dict.fromkeys([by or x, *at, str(fit.stratum), "response"]) if key != x and key in found]
    keys = [key for key in keys if found[key].nunique() > 1]
    curves = [(", ".join(_text(key)), part) for key, part in found.groupby(keys, sort=False)] if keys else [("", found)]
    levels = list(dict.fromkeys(_text(found[x])))
    discrete = bool(predictors.get(x)) or len(levels) <= 2 or not pd.api.types.is_numeric_dtype(found[x])
    palette, handles = colours(len(curves)), []
    for k, ((_, part), colour) in enumerate(zip(curves, palette)):
        if discrete:
            where = pd.Index(levels).get_indexer(pd.Index(_text(part[x]))) + 0.5 * ((k + 0.5) / len(curves) - 0.5)
            ax.vlines(where, part["lower"], part["upper"], color=colour, linewidth=2)
            handles += ax.plot(where, part["estimate"], "o", color=colour, markeredgecolor="white", markersize=8)
        else:
            ax.fill_between(part[x], part["lower"], part["upper"], color=colour, alpha=0.2, linewidth=0)
            handles += ax.plot(part[x], part["estimate"], color=colour)
    if discrete:
        ax.set_xticks(range(len(levels)), list(map(plain, levels)), rotation=90 * (len(levels) > 8))
        ax.set_xlim(-0.6, len(levels) - 0.4)
    linked = options.get("scale") == "link"
    shown = (
        data
        and not linked
        and _show_data(fit, ax, x, dpar, levels if discrete else None, keys, dict(zip((c[0] for c in curves), palette)))
    )
    if 1 < len(curves) <= MOST_NAMED:
        ax.legend(handles, [plain(name) for name, _ in curves], title=plain(", ".join(keys)), frameon=False)
    name = fit.estimates.description.responses[0].name if shown else f"{dpar} (link scale)" if linked else dpar
    held = [
        key for key in predictors_of(fit, None if dpar == "mean" else dpar) if key in grid and key not in (x, *keys)
    ]
    if 0 < len(held) <= 4:
        note = ", ".join(f"{key} = {_text(grid[key].tolist()[:1])[0]}" for key in held)
        ax.set_title(plain(f"at {note}"), loc="right", fontsize=8, color="0.4")
    ax.set(xlabel=plain(x), ylabel=plain(name))
    return ax


def _show_data(
    fit: "Fit", ax: "Axes", x: str, dpar: str, levels: list[str] | None, keys: list[str], palette: Mapping[str, Any]
) -> bool:
    response, *others = fit.estimates.description.responses
    family = response.family
    if others or family.responses > 1 or family.categorical or dpar not in ("mu", "mean"):
        return False
    if dpar == "mu" and not np.allclose(fit.predict(dpar="mu"), fit.fitted(), rtol=1e-3):
        return False
    rows = Rows(fit, effects="population")
    with np.errstate(invalid="ignore"):
        y = observed(rows)[:, 0] / response.y.get("trials", 1.0)

    def text(name: str) -> list[str]:
        column = rows.table.column(name)
        return [column.levels[code] for code in column.codes] if isinstance(column, Factor) else _text(column.tolist())

    where: Any = rows.table.column(x)
    if levels is not None:
        place = pd.Index(levels).get_indexer(pd.Index(text(x)))
        where = np.where(place < 0, np.nan, place + np.random.default_rng(0).uniform(-0.3, 0.3, len(y)))
    shades = [palette.get(", ".join(key), "0.5") for key in zip(*map(text, keys))] or "0.45"
    ax.scatter(where, y, c=shades, zorder=0, **dots(3 * len(y)))
    return True


def plot_profile(
    fit: "Fit", parameters: Any, prob: float = 0.95, support: str = "real", axes: "Sequence[Axes] | None" = None
) -> "list[Axes]":
    """The profile deviance of each of the `parameters`, given as in `confint`, with its interval shaded.

    >>> import drm
    >>> fit = drm.fit("body_mass_g ~ sex + (1 | species)", drm.datasets.penguins())
    >>> len(fit.plot_profile(["sigma", "sd_species"]))
    2
    """
    curves = fit.profile(parameters, 1 - (1 - checked_prob(prob)) / 5, points=40, support=support)
    limits, critical = fit.confint(parameters, "profile", prob, support=support), special.chdtri(1, 1 - prob)
    axes = given_or_new(axes, len(limits))
    for ax, (name, curve) in zip(axes, curves.groupby("parameter", sort=False)):
        ends = limits.loc[name, ["lower", "upper"]].clip(curve["value"].min(), curve["value"].max())
        ax.axvspan(*ends, color=COLOURS[0], alpha=0.12, linewidth=0)
        ax.plot(curve["value"], curve["deviance"], color=COLOURS[0])
        ax.axhline(critical, **GUIDE)
        ax.set(xlabel=plain(name), ylabel="Rise in deviance", ylim=(0, 1.8 * critical))
    return axes
