"""Grids of predictors, and the marginal means and contrasts that average over them."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy import special

from drm.arrays import Floats
from drm.description import Description
from drm.errors import DataError
from drm.formula import Coding, Factor, names
from drm.laplace.approximation import Approximation
from drm.results import uncertainty
from drm.results.bootstrap import at_a_maximum
from drm.results.prediction import known_dpar
from drm.results.rows import AVAILABLE, Rows, read_rows
from drm.results.satterthwaite import dpars_with_df, method_name, student
from drm.results.simulation import checked_count
from drm.results.tables import checked_prob, choice, titled
from drm.results.uncertainty import Target

if TYPE_CHECKING:
    from drm.results.fit import Fit

MOST_ROWS = 1_000_000


def _codings(description: Description, dpar: str | None) -> list[Coding]:
    coders: list[Any] = [r.coding for label, r in description.all_regressions.items() if dpar in (None, label)]
    for block in description.blocks:
        own = [each.coding for each in block.incidences if each.coding and dpar in (None, each.dpar)]
        coders += own + ([block.low_rank.scores.coding] if own and block.low_rank and block.low_rank.scores else [])
    return [getattr(coder, "coding", coder) for coder in coders]


def predictors_of(fit: "Fit", dpar: str | None = None) -> dict[str, bool]:
    """The columns of the user's data that the formulas read, apart from groupings, and whether each is categorical."""
    description, found = fit.estimates.description, dict[str, bool]()
    for coding in _codings(description, dpar):
        coded = {name for expr in coding.levels if str(expr).startswith(_FACTORS) for name in names(expr)}
        for name in (name for name in coding.reads if name in fit.model.data):
            found[name] = found.get(name) or name in coded or isinstance(description.table.column(name), Factor)
    return found


_FACTORS = ("factor(", "as.factor(", "ordered(", "C(", "relevel(", "interaction(")


def _levels(fit: "Fit", name: str) -> list[Any]:
    column = fit.estimates.description.table.column(name)
    return list(column.take(slice(None)).levels) if isinstance(column, Factor) else np.unique(column).tolist()


def _listed(given: str | Iterable[str] | None) -> list[str]:
    return [given] if isinstance(given, str) else list(given or ())


def _crossed(fit: "Fit", axes: Mapping[str, Any]) -> pd.DataFrame:
    for name in axes:
        fit.estimates.description.table.column(name)
    values = [list(each) if np.ndim(each) else [each] for each in axes.values()]
    if not 0 < (size := np.prod(list(map(len, values)), dtype=float)) <= MOST_ROWS:
        raise DataError(f"The grid would have {size:,.0f} rows. Give each predictor a few values with at={{...}}.")
    grid = (
        pd.MultiIndex.from_product(values, names=list(axes)).to_frame(index=False) if axes else pd.DataFrame(index=[0])
    )
    grid.attrs["effects"] = AVAILABLE
    return grid


def prediction_grid(
    fit: "Fit", focal: str | Sequence[str] | None = None, at: Mapping[str, Any] | None = None, points: int = 50
) -> pd.DataFrame:
    """New data in which the `focal` predictors run over their levels, or over so many `points` of their range.

    `at` gives the values of any predictor. The others stay at their mean or their first level. Groupings are left out
    unless they are named, and predictions on the grid take those at the population level.

    >>> import drm
    >>> fit = drm.fit("body_mass_g ~ sex + flipper_length_mm", drm.datasets.penguins())
    >>> fit.prediction_grid("sex").round().values.tolist()
    [['female', 201.0], ['male', 201.0]]
    """
    predictors, table, axes = predictors_of(fit), fit.estimates.description.table, dict[str, Any]()
    for name in _listed(focal):
        levels = _levels(fit, name)
        grouping = name not in predictors and any(name in map(str, b.group) for b in fit.estimates.description.blocks)
        whole = predictors.get(name) or grouping or isinstance(levels[0], str) or len(levels) <= 2
        axes[name] = levels if whole else np.linspace(levels[0], levels[-1], checked_count("points", points, 2))
    axes |= at or {}
    for name, categorical in predictors.items():
        if name not in axes and name != str(fit.stratum):
            axes[name] = _levels(fit, name)[0] if categorical else np.mean(table.column(name))  # type: ignore[arg-type]
    return _crossed(fit, axes)


class Margins:
    """The mean of a linear predictor in each cell of `by`, over all the levels of the other factors alike."""

    def __init__(self, fit: "Fit", by: list[str], dpar: str, at: Mapping[str, Any] | None) -> None:
        self.fit, description = fit, fit.estimates.description
        self.dpar = choice(
            "dpar", known_dpar(fit, dpar) if dpar in description.dpars else dpar, description.regressions
        )
        predictors, axes = predictors_of(fit, self.dpar), dict(at or {})
        for name in dict.fromkeys([*by, *predictors]):
            if name not in axes and name != str(fit.stratum):
                levels = _levels(fit, name)
                categorical = predictors.get(name) or (name in by and (isinstance(levels[0], str) or len(levels) <= 2))
                if name in by and not categorical:
                    raise DataError(f"'{name}' is a number, so give its values, as in at={{'{name}': [0, 1]}}.")
                axes[name] = levels if categorical else np.mean(description.table.column(name))  # type: ignore[arg-type]
        grid = _crossed(fit, axes)
        self.rows = Rows(fit, read_rows(fit, grid), AVAILABLE, [self.dpar])
        if unseen := [reach.block.grouping for reach in self.rows.reaches if reach.open_fields]:
            raise DataError(f"Marginal means are for levels of '{unseen[0]}' that are in the data. Use predict().")
        self.by = list(dict.fromkeys([*by, *filter(None, [fit.stratum and fit.stratum.name])]))
        frame = grid.iloc[np.arange(self.rows.size) * len(grid) // self.rows.size].reset_index(drop=True)
        if fit.stratum is not None:
            frame[fit.stratum.name] = self.rows.table.frame([fit.stratum.name])[fit.stratum.name].to_numpy()
        code = frame.groupby(self.by, sort=False).ngroup().to_numpy() if self.by else np.zeros(len(frame), int)
        first = np.unique(code, return_index=True)[1]
        self.cells = frame[self.by].iloc[first].reset_index(drop=True)
        self.weights = (code == np.arange(len(first))[:, None]) / np.bincount(code)[:, None]
        links = np.full(self.rows.size, None)
        for response in self.rows.responses:
            links[response.rows] = response.family.links.get(self.dpar)
        having = np.array([link is not None for link in links[first]])
        self.cells, self.weights, self.links = self.cells[having], self.weights[having], links[first][having]

    def table(self, weights: Floats, inverses: Sequence[Any], prob: float) -> pd.DataFrame:
        """Each row of `weights` mixes the grid's predictors, and has its own way back from the link scale."""
        estimates, regression, prob = self.fit.estimates, self.rows.regressions[self.dpar], checked_prob(prob)

        def back(x: Floats) -> Floats:
            return np.stack([inverse(x[..., at, :]) for at, inverse in enumerate(inverses)], axis=-2)

        if self.dpar in dpars_with_df(estimates) and not any(r.latent or r.trend for r in self.rows.reaches):
            basis = at_a_maximum(self.fit.restricted, "Satterthwaite's method")
            error, df = student(basis, regression.parameter.name, weights @ regression.design.sparse())
            centre = weights @ regression.predictor(estimates.values)
            found = uncertainty.symmetric(centre[:, None], error[:, None], back, prob, df[:, None])
            method, more = method_name("satterthwaite", basis, estimates), {"df": df}
        else:
            target = Target(lambda values, eta: eta[self.dpar][..., None], back)
            found = uncertainty.summarise(estimates, self.rows, target, prob, weights)
            method, more = estimates.interval_method, {}
        return titled(pd.DataFrame({name: x[:, 0] for name, x in found._asdict().items()} | more), method, prob)


def _labelled(labels: pd.DataFrame, table: pd.DataFrame) -> pd.DataFrame:
    return titled(pd.concat([labels.reset_index(drop=True), table], axis=1), **table.attrs)


def marginal_means(
    fit: "Fit",
    by: str | Sequence[str] | None = None,
    dpar: str = "mu",
    at: Mapping[str, Any] | None = None,
    scale: str = "response",
    prob: float = 0.95,
) -> pd.DataFrame:
    """A dpar at each level of `by`, for a typical group, as R's emmeans gives it.

    Numeric predictors are at their means, or the values in `at`. The levels of the other factors count equally, and are
    averaged on the link scale.

    >>> import drm
    >>> fit = drm.fit("body_mass_g ~ sex + species", drm.datasets.penguins())
    >>> fit.marginal_means("sex")["estimate"].round().tolist()
    [3841.0, 4508.0]
    """
    margins, linked = Margins(fit, _listed(by), dpar, at), choice("scale", scale, ("response", "link")) == "link"
    inverses = [np.asarray if linked else link.inverse for link in margins.links]
    return _labelled(margins.cells, margins.table(margins.weights, inverses, prob))


def contrasts(
    fit: "Fit",
    between: str,
    by: str | Sequence[str] | None = None,
    dpar: str = "mu",
    at: Mapping[str, Any] | None = None,
    reference: Any = None,
    ratio: bool = False,
    prob: float = 0.95,
) -> pd.DataFrame:
    """Differences of marginal means on the link scale: between all pairs of levels, or each against a `reference`.

    They are taken within each level of `by`. Under a log or logit link, `ratio` gives ratios or odds ratios.
    `p_holm` allows for all the rows of the table; the intervals and `p_value` are for each alone.

    >>> import drm
    >>> fit = drm.fit("body_mass_g ~ sex + species", drm.datasets.penguins())
    >>> fit.contrasts("sex")[["contrast", "estimate"]].round().values.tolist()
    [['male - female', 668.0]]
    """
    margins = Margins(fit, [between, *_listed(by)], dpar, at)
    cells, within = margins.cells.reset_index(drop=True), [name for name in margins.by if name != between]
    levels = [f"{level:g}" if isinstance(level, float) else str(level) for level in cells[between]]
    groups = [part.index for _, part in cells.groupby(within, sort=False)] if within else [cells.index]
    pairs = [(j, i) for group in groups for i, j in combinations(group, 2)]
    if reference is not None:
        base = choice(
            "reference", f"{reference:g}" if isinstance(reference, float) else str(reference), dict.fromkeys(levels)
        )
        pairs = [(j, i) if levels[i] == base else (i, j) for j, i in pairs if base in (levels[i], levels[j])]
    if not pairs:
        raise DataError(f"'{between}' has one value, so there is nothing to compare.")
    if any(margins.links[i] != margins.links[j] for i, j in pairs):
        raise ValueError(f"The levels of '{between}' have different links, so their differences have no meaning.")
    if ratio and any(link.name not in ("log", "logit") for link in margins.links):
        raise ValueError("A difference is the log of a ratio only under a log or logit link. Leave out `ratio`.")
    first, second = np.array(pairs).T
    weights = margins.weights[first] - margins.weights[second]
    table = linear = margins.table(weights, [np.asarray] * len(pairs), prob)
    if ratio:
        table = margins.table(weights, [np.exp] * len(pairs), prob)
    if isinstance(fit.estimates, Approximation):
        p = 2 * special.stdtr(linear.get("df", np.inf), -(linear["estimate"] / linear["std_error"]).abs()).to_numpy()
        order, holm = np.argsort(p), np.empty(len(p))
        holm[order] = np.maximum.accumulate(p[order] * np.arange(len(p), 0, -1)).clip(max=1)
        table = table.assign(p_value=p, p_holm=holm)
    labels = (
        cells[within]
        .iloc[first]
        .assign(contrast=[f"{levels[j]} {'/' if ratio else '-'} {levels[i]}" for j, i in pairs])
    )
    return _labelled(labels, table)
