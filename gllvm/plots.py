"""Figures of a fit of stacked traits. Each takes a Matplotlib axis, or makes one, and returns it."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from drm import Tree, read_tree
from drm.arrays import Floats, Ints
from drm.effects.block import Block
from drm.formula import Factor, Name, Table, label
from drm.plots.axes import axis, plain, pyplot
from drm.results.tables import choice
from drm.sources.matching import locate
from drm.specify.arguments import value_of
from drm.specify.structures import first_rows
from gllvm.coefficients import Curves, describes_traits
from gllvm.ordination import Orientation

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from gllvm.results import Fit

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")  # Okabe and Ito's
MOST_NAMED = 12  # traits that can each have a legend entry, an arrow or a number
MOST_TICKS = 60


def _ticks(labels: pd.Index) -> dict[str, Any]:
    """Every label while they fit, and then every few."""
    at = np.arange(0, len(labels), -(-len(labels) // MOST_TICKS))
    return {"ticks": at, "labels": list(map(plain, labels[at])), "fontsize": 9 if len(at) <= 25 else 6.5}


def _slanted(labels: pd.Index) -> dict[str, Any]:
    slant = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"} if len(labels) <= 25 else {"rotation": 90}
    return _ticks(labels) | slant


def _colours(count: int) -> list[Any]:
    return list(COLOURS[:count] if count <= len(COLOURS) else pyplot().get_cmap("turbo")(np.linspace(0, 1, count)))


def _legend(ax: "Axes", handles: list[Any], labels: Any, title: str | None = None) -> None:
    place: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1.01, 1), "frameon": False, "fontsize": 9}
    ax.legend(handles, list(map(plain, labels)), title=title and plain(title), **place)


def plot_correlations(
    fit: "Fit", level: str | None = None, link_residual: str = "auto", cluster: bool = False, ax: "Axes | None" = None
) -> "Axes":
    """A heatmap of the traits' correlations at one level. `cluster` puts traits that covary side by side.

    >>> import gllvm
    >>> fit = gllvm.fit("traits(leaf_area:root_depth) ~ 1 + latent(1 | species)", gllvm.datasets.morphology().plants)
    >>> fit.plot_correlations().get_title()
    'Correlations at level unit'
    """
    sigma = fit.extract_sigma(level, "total", link_residual)
    sd = np.sqrt(np.where(np.diag(sigma) > 0, np.diag(sigma), np.nan))
    r, labels = sigma.to_numpy() / np.outer(sd, sd), sigma.index
    if cluster and len(labels) > 2:
        from scipy.cluster.hierarchy import leaves_list, linkage

        distance = 1 - np.nan_to_num(r[np.triu_indices(len(r), 1)]).clip(-1, 1)
        order = leaves_list(linkage(distance, "average", optimal_ordering=True))
        r, labels = r[np.ix_(order, order)], labels[order]
    ax = axis(ax, (5.4, 4.4) if len(labels) <= MOST_NAMED else (7.6, 6.6))
    image = ax.imshow(r, cmap="RdBu", vmin=-1, vmax=1)
    for (i, j), value in np.ndenumerate(r) if len(labels) <= MOST_NAMED else ():
        text = "NA" if np.isnan(value) else f"{value:z.2f}"
        ax.text(j, i, text, ha="center", va="center", fontsize=8, color="white" if abs(value) > 0.6 else "black")
    ax.set_xticks(**_slanted(labels))
    ax.set_yticks(**_ticks(labels))
    ax.spines[:].set_visible(False)
    ax.figure.colorbar(image, cax=ax.inset_axes((1.04, 0.1, 0.04, 0.8)), ticks=[-1, -0.5, 0, 0.5, 1])
    ax.set_title(plain(f"Correlations at level {fit.level(level).block.name}"))
    return ax


def plot_variances(
    fit: "Fit", link_residual: str = "auto", proportions: bool = False, ax: "Axes | None" = None
) -> "Axes":
    """A bar for each trait, split as in `extract_proportions`: dark for a level's shared part and light for its unique.

    >>> import gllvm
    >>> fit = gllvm.fit("traits(leaf_area:root_depth) ~ 1 + latent(1 | species)", gllvm.datasets.morphology().plants)
    >>> fit.plot_variances().get_ylabel()
    'Variance'
    """
    table = fit.extract_proportions(link_residual, "wide")
    total, bottom, bars = table.pop("total_variance"), np.zeros(len(table)), []
    levels = list(dict.fromkeys(name.partition("_")[2] for name in table if name != "link_residual"))
    colours = dict(zip(levels, _colours(len(levels))))
    ax = axis(ax, (6.4 if len(table) <= MOST_NAMED else 9.0, 4.0))
    for name, share in table.items():
        part, _, level = str(name).partition("_")
        height = np.nan_to_num(share * (1 if proportions else total))
        colour, alpha = colours.get(level, "#999999"), 0.4 if part == "unique" else 1.0
        bars.append(ax.bar(np.arange(len(table)), height, bottom=bottom, color=colour, alpha=alpha, linewidth=0))
        bottom = bottom + height
    ax.set_xticks(**_slanted(table.index))
    ax.set(ylabel="Share of variance" if proportions else "Variance", xlim=(-0.6, len(table) - 0.4))
    ax.set_ylim(0, bottom.max() * (1 if proportions else 1.04))
    _legend(ax, bars[::-1], [name.replace("_", " ", 1) for name in table.columns[::-1]])
    return ax


def plot_ordination(
    fit: "Fit",
    level: str | None = None,
    biplot: bool = False,
    rotation: str = "principal",
    factors: tuple[int, int] = (1, 2),
    by: str | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """The scores on two factors, coloured `by` a column. A `biplot` adds the loadings, and names the longest.

    With one factor, the scores are set against their rank.

    >>> import gllvm
    >>> plants = gllvm.datasets.morphology().plants
    >>> fit = gllvm.fit("traits(leaf_area:root_depth) ~ 1 + latent(1 | species, d = 2)", plants)
    >>> fit.plot_ordination(biplot=True, by="elevation").get_xlabel()
    'LV1'
    """
    found = Orientation.of(fit, level).level
    fixed = found.term.keyword.loadings is not None and rotation == "principal"
    ordination = fit.extract_ordination(found.block.name, rotation="none" if fixed else rotation)
    scores, rank = ordination.scores, ordination.scores.shape[1]
    if rank > 1 and (len(factors) != 2 or not set(factors) <= set(range(1, rank + 1))):
        raise ValueError(f"factors must be two numbers from 1 to {rank}, not {factors!r}.")
    shown = scores.columns[[k - 1 for k in factors] if rank > 1 else [0]]
    points = scores[shown].assign(**{"Rank": scores.iloc[:, 0].rank(method="first")} if rank == 1 else {})
    ax = axis(ax, (6.0, 5.0))
    _scatter(ax, points.to_numpy(), by, None if by is None else _by_level(fit, found.block, by))
    if biplot:
        _arrows(ax, ordination.loadings[shown], points.to_numpy())
    ax.axvline(0, color="#dddddd", linewidth=0.8, zorder=0)
    if rank > 1:
        ax.axhline(0, color="#dddddd", linewidth=0.8, zorder=0)
        ax.set_aspect("equal", adjustable="datalim")
    ax.set(xlabel=plain(points.columns[0]), ylabel=plain(points.columns[1]))
    return ax


def _by_level(fit: "Fit", block: Block, name: str) -> Floats | Factor:
    """A column's first value at each level."""
    first = first_rows(Factor(block.incidences[0].level, block.levels))
    return fit.model.cells.table.column(name).take(first)


def _scatter(ax: "Axes", points: Floats, name: str | None, column: Floats | Factor | None) -> None:
    style: dict[str, Any] = {"s": 22 if len(points) < 500 else 6, "alpha": 0.75, "linewidths": 0}
    if isinstance(column, Factor):
        colours = _colours(len(column.levels))
        dots = [ax.scatter(*points[column.codes == k].T, color=colour, **style) for k, colour in enumerate(colours)]
        ax.scatter(*points[column.codes < 0].T, color="#bbbbbb", **style)
        if len(dots) <= MOST_NAMED:
            _legend(ax, dots, column.levels, name)
    elif column is None:
        ax.scatter(*points.T, color="#777777", **style)
    else:
        ax.figure.colorbar(
            ax.scatter(points[:, 0], points[:, 1], c=column, plotnonfinite=True, **style), shrink=0.8, label=plain(name)
        )


def _arrows(ax: "Axes", loadings: pd.DataFrame, points: Floats) -> None:
    """The longest arrow reaches about as far as the scores do. A name that would cover another moves, or goes."""
    length, single = np.linalg.norm(loadings, axis=1), loadings.shape[1] == 1
    reach = np.quantile(np.linalg.norm(points[:, : loadings.shape[1]], axis=1), 0.98) or 1.0
    ends = loadings.to_numpy() * reach / (length.max() or 1.0)
    heights = len(points) * (np.argsort(np.argsort(-ends[:, 0])) + 0.5) / len(ends)
    ends = np.column_stack([ends, heights]) if single else ends
    ax.update_datalim(ends * [1.55, 1 if single else 1.1])
    ax.autoscale_view()
    spacing, named = np.array([0.6 * reach, len(points) / 30 if single else 0.09 * reach]), np.empty((0, 2))
    for at in np.argsort(-length):
        x, y = place = ends[at].copy()
        while (covered := (np.abs((named - place) / spacing) < 1).all(axis=1) & (named[:, 0] * x > 0)).any():
            place[1] += np.copysign(spacing[1] / 4, y - named[covered, 1].mean() if place[1] == y else place[1] - y)
        shown = len(ends) <= MOST_NAMED or (len(named) < MOST_NAMED and place[1] == y)
        style = {"arrowstyle": "->", "color": "#a02c2c", "alpha": 1 if shown else 0.25, "shrinkA": 0, "shrinkB": 0}
        ax.annotate("", (x, y), (0, y * single), arrowprops=style)
        if shown:
            side = "left" if x >= 0 else "right"
            ax.text(x, place[1], f" {plain(loadings.index[at])} ", color="#a02c2c", fontsize=8, ha=side, va="center")
            named = np.vstack([named, place])


def plot_curves(
    fit: "Fit",
    x: str,
    by: str | None = None,
    dpar: str | None = None,
    scale: str = "response",
    ax: "Axes | None" = None,
) -> "Axes":
    """Each trait's own curve along the predictor `x`, with the others at their mean or commonest level.

    `by` names a column that groups the traits: it colours them, and adds each group's fixed curve as a dashed line.
    `scale` is "response" or "link".

    >>> import gllvm
    >>> plants = gllvm.datasets.morphology().plants
    >>> fit = gllvm.fit("traits(leaf_area:root_depth) ~ 1 + elevation + indep(1 | species)", plants)
    >>> len(fit.plot_curves("elevation").lines)
    6
    """
    curves, cells = Curves.of(fit, dpar), fit.model.cells
    predictors = [name for name in curves.columns if name not in curves.of_traits]
    focal = cells.table.column(choice("x", x, predictors))
    grid = np.arange(len(focal.levels)) if isinstance(focal, Factor) else np.linspace(focal.min(), focal.max(), 100)
    table = curves.cells(np.zeros(len(grid), int))
    held = {name: _typical(cells.table.column(name), len(table)) for name in predictors}
    along = np.tile(grid, len(curves.traits))
    table = table.with_columns(
        **held | {x: Factor(along.astype(int), focal.levels) if isinstance(focal, Factor) else along}
    )
    links = [cells.families[t].links[curves.dpar] for t in curves.traits]
    linked = choice("scale", scale, ("response", "link")) == "link"
    own, fixed = curves.along(table), curves.along(table, deviations=False)

    def natural(eta: Floats, t: int) -> Floats:
        return eta if linked else links[t].inverse(eta)

    few = len(links) <= MOST_NAMED
    groups = Factor(np.arange(len(links)), tuple(curves.labels)) if by is None else _groups(fit, curves, by)
    colours = _colours(len(groups.levels)) if few or by else [COLOURS[0]] * len(links)
    style: dict[str, Any] = {"linewidth": 1.6} if few and not by else {"linewidth": 0.7, "alpha": 0.4}
    ax = axis(ax, (6.4, 4.0))
    lines = [ax.plot(grid, natural(eta, t), color=colours[groups.codes[t]], **style)[0] for t, eta in enumerate(own)]
    if by:
        members = [np.flatnonzero(groups.codes == k) for k in range(len(colours))]
        means = [natural(fixed[each].mean(axis=0), each[0]) for each in members]
        lines = [ax.plot(grid, mean, "--", color=c, linewidth=2.4)[0] for mean, c in zip(means, colours)]
    if len(lines) <= MOST_NAMED:
        _legend(ax, lines, groups.levels, by)
    if isinstance(focal, Factor):
        ax.set_xticks(**_ticks(pd.Index(focal.levels)))
    ax.set(xlabel=plain(x), ylabel=plain(f"{curves.dpar} ({scale} scale)"))
    return ax


def _typical(column: Floats | Factor, size: int) -> Floats | Factor:
    if isinstance(column, Factor):
        return Factor(np.full(size, np.bincount(column.codes).argmax()), column.levels)
    return np.full(size, column.mean())


def _groups(fit: "Fit", curves: Curves, name: str) -> Factor:
    """The group of each trait, from the data or from `column_data`."""
    model = fit.model
    if model.column_data is not None and name in model.column_data:
        table = Table(model.column_data)
        rows = locate(curves.labels, table.frame([model.trait])[model.trait].map(label), "column_data")
        return table.grouping([Name(name)]).take(rows)
    if not describes_traits(fit, name):
        raise ValueError(f"by='{name}' must have one value for each trait, as a column of column_data has.")
    return model.cells.table.grouping([Name(name)]).take(np.array([model.cells.rows[t][0] for t in curves.traits]))


def plot_tree_coefficients(
    fit: "Fit",
    term: str | None = None,
    tree: Any = None,
    by: str | None = None,
    prob: float = 0.95,
    ax: "Axes | None" = None,
) -> "Axes":
    """Each trait's own coefficient of `term`, with its interval, beside the tree of the traits.

    The term is by default the last, and the tree that of `phylo_coef()`. Intervals that exclude 0 have filled points.

    >>> import gllvm
    >>> sites, species, tree = gllvm.datasets.community()
    >>> formula = "traits(starts_with('plant')) ~ shared(1 + latitude) + phylo_coef(1 + latitude | trait, tree = tree)"
    >>> gllvm.fit(formula, sites, env={"tree": tree}).plot_tree_coefficients().get_xlabel()
    'latitude (95% intervals)'
    """
    table, curves = fit.extract_coefficients(prob=prob), Curves.of(fit, None)
    term = table["term"].iloc[-1] if term is None else choice("term", term, dict.fromkeys(table["term"]))
    table, tree = table[table["term"] == term], _column_tree(fit) if tree is None else read_tree(tree)
    tips = tree.tip_nodes[locate(curves.labels, tree.tips, "the tree")]
    y = np.argsort(np.argsort(tips))
    groups = _groups(fit, curves, by) if by else Factor(np.zeros(len(y), int), ("",))
    ax, dots = axis(ax, (6.6, min(1.4 + 0.13 * max(len(y), 14), 11))), []
    size, excludes = 26 if len(y) <= MOST_TICKS else 6, (table["lower"] * table["upper"] > 0).to_numpy()
    for k, colour in enumerate(_colours(len(groups.levels))):
        own = groups.codes == k
        ax.hlines(y[own], table["lower"][own], table["upper"][own], colors=[colour], linewidth=1.1)
        faces = [colour if filled else "white" for filled in excludes[own]]
        ax.scatter(table["estimate"][own], y[own], size, facecolors=faces, edgecolors=[colour], zorder=3)
        dots.append(ax.scatter([], [], size, color=colour))
    ax.axvline(0, color="#bbbbbb", linewidth=0.8, zorder=0)
    # The tree takes the left third of the same axis, so that the whole figure is one axis.
    low, high = ax.get_xlim()
    ax.locator_params(axis="x", nbins=6)
    ticks, width = [tick for tick in ax.get_xticks() if low <= tick <= high], (high - low) / 2
    _draw_tree(ax, tree, tips, y, low - width, width)
    ax.set(xticks=ticks, xlim=(low - 1.03 * width, high), ylim=(len(y) - 0.3, -0.7))
    ax.set_xlabel(plain(f"{term} ({100 * prob:g}% intervals)"), x=2 / 3)
    ax.set_yticks(**_ticks(curves.labels[np.argsort(y)]))
    ax.tick_params(axis="y", left=False, labelleft=False, labelright=True)
    ax.spines[["left", "top", "right"]].set_visible(False)
    ax.spines["bottom"].set_bounds(low, high)
    if by:
        ax.legend(dots, list(map(plain, groups.levels)), title=plain(by), loc="lower left", frameon=False, fontsize=9)
    return ax


def _column_tree(fit: "Fit") -> Tree:
    for keyword in (term.keyword for term in fit.model.terms.values()):
        if keyword.mode == "coef" and keyword.structure and (tree := dict(keyword.structure.options).get("tree")):
            return read_tree(value_of(tree, fit.model.data.env))
    raise ValueError("The model has no tree on its response columns. Pass one whose tips are the traits, as tree=.")


def _draw_tree(ax: "Axes", tree: Tree, tips: Ints, y: Ints, left: float, width: float) -> None:
    """The branches that lead to `tips`, each ancestor midway between its first and last child."""
    x = left + width * tree.graph.descend(tree.length) / tree.height
    top, bottom = np.full((2, len(x)), np.nan)
    top[tips] = bottom[tips] = y
    for node in range(len(x) - 1, 0, -1):
        parent, middle = tree.parent[node], (top[node] + bottom[node]) / 2
        top[parent], bottom[parent] = np.fmin(top[parent], middle), np.fmax(bottom[parent], middle)
    drawn = np.flatnonzero(~np.isnan(top))
    style: dict[str, Any] = {"colors": "#444444", "linewidth": 0.8}
    ax.hlines(((top + bottom) / 2)[drawn[1:]], x[tree.parent[drawn[1:]]], x[drawn[1:]], **style)
    ax.vlines(x[drawn], top[drawn], bottom[drawn], **style)
