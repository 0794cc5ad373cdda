"""Estimates with their intervals, one to a line: coefficients, random effects, and the studies of a meta-analysis."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy import special

from drm.arrays import Floats
from drm.plots.axes import COLOURS, GUIDE, axis, dots, given_or_new, plain
from drm.results.rows import Rows, read_rows, response_names
from drm.results.simulation import observed
from drm.results.tables import checked_prob, choice, regression_label

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from drm.results.fit import Fit

MOST_NAMED = 60
MOST_PANELS = 12


def _height(lines: int) -> float:
    return float(np.clip(1.0 + 0.2 * lines, 2.0, 13.0)) if lines <= MOST_NAMED else 6.0


def _forest(ax: "Axes", table: pd.DataFrame, labels: Sequence[Any], colour: Any = COLOURS[0], size: Any = 22) -> None:
    """The first row goes at the top. Past `MOST_NAMED` rows there is no room for labels."""
    y, few = np.arange(len(table)), len(table) <= MOST_NAMED
    ax.hlines(y, table["lower"], table["upper"], color=colour, linewidth=1.3 if few else 0.5, alpha=1 if few else 0.4)
    ax.scatter(table["estimate"], y, s=size if few else 3, color=colour, zorder=3, linewidths=0)
    ax.axvline(0, **GUIDE)
    ax.set_yticks(y if few else [], list(map(plain, labels)) if few else [], fontsize=9)
    ax.tick_params(axis="y", length=0)
    ax.set_ylim(len(table) - 0.4, -0.6)


def plot_coefficients(
    fit: "Fit",
    dpar: str | None = None,
    intercept: bool = False,
    prob: float = 0.95,
    axes: "Sequence[Axes] | None" = None,
) -> "list[Axes]":
    """The coefficients of `coef_table`, in a panel for each formula. Intercepts are left out, if there is more.

    >>> import drm
    >>> fit = drm.fit(drm.bf("body_mass_g ~ sex + species", "sigma ~ sex"), drm.datasets.penguins())
    >>> [ax.get_title("left") for ax in fit.plot_coefficients()]
    ['mu', 'sigma']
    """
    table = fit.coef_table(prob)
    if dpar is not None:
        table = table[table["dpar"] == regression_label(dpar, table["dpar"].unique())]
    if not intercept and (slopes := table["term"] != "Intercept").any():
        table = table[slopes]
    parts = list(table.groupby("dpar", sort=False))
    axes = given_or_new(axes, len(parts), size=(4.4, _height(max(len(part) for _, part in parts))))
    for ax, (name, part) in zip(axes, parts):
        _forest(ax, part, part["term"].tolist())
        ax.set_title(plain(name), loc="left")
        ax.set_xlabel(f"Coefficient, with {100 * prob:g}% interval")
    return axes


def plot_ranef(
    fit: "Fit",
    group: str | None = None,
    terms: str | Sequence[str] | None = None,
    prob: float = 0.95,
    axes: "Sequence[Axes] | None" = None,
) -> "list[Axes]":
    """The random effects in order of size, in a panel for each term. A grouping's first term sets the order of all.

    >>> import drm
    >>> fit = drm.fit("body_mass_g ~ sex + (1 | species)", drm.datasets.penguins())
    >>> [tick.get_text() for tick in fit.plot_ranef()[0].get_yticklabels()]
    ['Gentoo', 'Chinstrap', 'Adelie']
    """
    table = fit.ranef(group, conf_int=True, prob=prob, unobserved=False)
    if terms is not None:
        wanted = [
            choice("terms", term, table["term"].unique()) for term in ([terms] if isinstance(terms, str) else terms)
        ]
        table = table[table["term"].isin(wanted)]
    parts = list(table.groupby(["level", "group", "dpar", "term"], sort=False))
    if len(parts) > MOST_PANELS:
        raise ValueError(f"There are {len(parts)} random terms. Choose up to {MOST_PANELS} with `group` or `terms`.")
    axes, orders = given_or_new(axes, len(parts), size=(3.8, _height(max(len(part) for _, part in parts)))), {}  # type: ignore[var-annotated]
    for ax, ((level, grouping, dpar, term), part) in zip(axes, parts):
        part = part.loc[orders.setdefault((level, grouping), part["estimate"].sort_values(ascending=False).index)]
        _forest(ax, part, part.index.tolist())
        ax.set_title(plain(f"{term} | {grouping}" + f" ({level})" * (level != "group")), loc="left")
        ax.set_xlabel(plain(f"Effect on {dpar}"))
    return axes


def _studies(fit: "Fit", response: str | None) -> tuple[Rows, int, Floats, Floats]:
    """The rows, which response it is, and its effect sizes and their sampling errors."""
    rows = Rows(fit, effects="population")
    names = response_names(own := rows.responses[0], fit)
    k = 0 if response is None else names.index(choice("response", response, names))
    known = own.y.get("known" if len(names) == 1 else f"known{k + 1}", np.zeros(1))
    if fit.stratum is not None or not any("meta_V(" in text for text in fit.model.formulas.texts):
        raise ValueError("This plot is for a meta-analysis: a drm fit with meta_V() in its formula.")
    return rows, k, observed(rows)[:, k], np.sqrt(known)


def plot_forest(
    fit: "Fit", labels: str | None = None, response: str | None = None, prob: float = 0.95, ax: "Axes | None" = None
) -> "Axes":
    """Each effect size with its sampling interval, named by the column `labels`, and the pooled mean below.

    The diamond is the mean's interval from `confint`, and the line through it predicts the true effect in a new study.
    With moderators there is no one mean, so each study's fitted value is marked instead.

    >>> import drm
    >>> trials = {"y": [0.1, 0.5, -0.2, 0.8, 0.3], "v": [0.02, 0.05, 0.04, 0.09, 0.01]}
    >>> drm.fit("y ~ 1 + meta_V(V = v)", trials).plot_forest().get_yticklabels()[-1].get_text()
    'Pooled mean'
    """
    rows, k, y, error = _studies(fit, response)
    dpar, seen = rows.responses[0].family.locations[k], np.flatnonzero(~np.isnan(y))
    y, error, half = y[seen], error[seen], special.ndtri((1 + checked_prob(prob)) / 2) * error[seen]
    names = (rows.index if labels is None else rows.table.frame([labels])[labels]).take(seen).tolist()
    names = [f"{name:g}" if isinstance(name, float) else name for name in names]
    ax, table = (
        axis(ax, (7.0, _height(len(y) + 2))),
        pd.DataFrame({"estimate": y, "lower": y - half, "upper": y + half}),
    )
    precision = 1 / np.maximum(error, error.mean() / 10)
    _forest(ax, table, names, "0.2", 10 + 60 * precision / precision.max())
    ticks = list(ax.get_yticks())
    if rows.regressions[dpar].coding.names == ("Intercept",):
        (mean, lower, upper), at = (
            fit.confint(f"b_{dpar}", prob=prob).iloc[0][["estimate", "lower", "upper"]],
            len(y) * 1.02 + 0.5,
        )
        tall = max(0.35, len(y) / 80)
        ax.fill([lower, mean, upper, mean], [at, at - tall, at, at + tall], color=COLOURS[1], zorder=3)
        if new := _new_study(fit, k, prob):
            ax.hlines(at, min(new[0], lower), max(new[1], upper), color=COLOURS[1], linewidth=1.2)
        table.loc[len(table)] = mean, lower, upper
        ax.set_yticks([*ticks, at], [*map(plain, names[: len(ticks)]), "Pooled mean"], fontsize=9)
        ax.set_ylim(at + 2.5 * tall, -0.8)
    else:
        fitted = fit.predict(dpar=dpar, effects="population").to_numpy()[seen]
        ax.scatter(
            fitted, np.arange(len(y)), marker="D", s=16 if ticks else 3, color=COLOURS[1], zorder=4, label="Fitted"
        )
        ax.legend(frameon=False, loc="lower right", bbox_to_anchor=(1, 1))
    shown = table.tail(len(ax.get_yticks())) if len(ax.get_yticks()) else table[:0]
    digits = max(0, 1 - int(np.floor(np.log10(np.median(half) or np.ptp(y)))))
    right = ax.secondary_yaxis("right")
    right.set_ticks(
        ax.get_yticks(),
        ["{1:z.{0}f} [{2:z.{0}f}, {3:z.{0}f}]".format(digits, *row) for row in shown.to_numpy()],
        fontsize=8,
    )
    right.tick_params(length=0)
    right.spines["right"].set_visible(False)
    ax.set_xlabel(plain(response_names(rows.responses[0], fit)[k]))
    return ax


def _new_study(fit: "Fit", k: int, prob: float) -> list[float]:
    """The prediction interval for a true effect, unless predictors make it differ between studies."""
    grid = fit.prediction_grid()
    if len(grid.columns):
        return []
    found = fit.predict(read_rows(fit, grid), effects="new", interval="prediction", prob=prob)
    return found.iloc[k][["lower", "upper"]].tolist()


def plot_funnel(fit: "Fit", response: str | None = None, prob: float = 0.95, ax: "Axes | None" = None) -> "Axes":
    """Effect sizes against their standard errors; with moderators, their residuals. Asymmetry suggests missing studies.

    The shaded funnel holds `prob` of the studies under sampling error alone, and the dashed one adds the heterogeneity.

    >>> import drm
    >>> trials = {"y": [0.1, 0.5, -0.2, 0.8, 0.3], "v": [0.02, 0.05, 0.04, 0.09, 0.01]}
    >>> drm.fit("y ~ 1 + meta_V(V = v)", trials).plot_funnel().get_ylabel()
    'Standard error'
    """
    rows, k, y, error = _studies(fit, response)
    ax, dpar, name = axis(ax), rows.responses[0].family.locations[k], response_names(rows.responses[0], fit)[k]
    fitted, values = fit.predict(dpar=dpar, effects="population").to_numpy(), fit.estimates.values
    centre, x = (fitted[0], y) if np.ptp(fitted) == 0 else (0.0, y - fitted)
    spread = Rows(fit, effects="average")
    heterogeneity = sum(np.mean(reach.covariance(values, dpar, dpar, reach.fields)) for reach in spread.reaches)
    if (scale := dpar.replace("mu", "sigma")) in rows.regressions:
        heterogeneity += np.mean(fit.predict(dpar=scale) ** 2)
    z, errors = special.ndtri((1 + checked_prob(prob)) / 2), np.linspace(0, 1.08 * error[~np.isnan(y)].max(), 60)
    ax.fill_betweenx(errors, centre - z * errors, centre + z * errors, color="0.92", zorder=0)
    for side in (-1, 1):
        ax.plot(centre + side * z * np.sqrt(errors**2 + heterogeneity), errors, **GUIDE)
    ax.axvline(centre, color="0.4", linewidth=0.8)
    ax.scatter(
        x, error, color=COLOURS[0], zorder=3, **(dots(len(y), s=28, alpha=0.8) if len(y) < 200 else dots(len(y)))
    )
    ax.set(ylim=(errors[-1], 0), ylabel="Standard error", xlabel=plain(name if x is y else f"Residual of {name}"))
    return ax
