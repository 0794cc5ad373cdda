"""Predictions of any distributional parameter, of the mean, and of new observations."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy import special

from drm.arrays import Floats
from drm.description import Response
from drm.effects.parameters import Values
from drm.estimates import Summary
from drm.families import Family, Link
from drm.families.links import IDENTITY, LOG, LOGIT
from drm.quantities import LINK_SUPPORTS, level_models
from drm.results import uncertainty
from drm.results.rows import AVAILABLE, Effects, Predictors, Rows, is_residual_variance, read_rows, response_names
from drm.results.simulation import sample, with_constants
from drm.results.tables import checked_prob, choice, regression_label, titled
from drm.results.uncertainty import Target
from drm.specify.residual import FLOOR

if TYPE_CHECKING:
    from drm.results.fit import Fit


def predict(
    fit: "Fit",
    newdata: Any = None,
    dpar: str = "mu",
    *,
    scale: str = "response",
    effects: Effects = "conditional",
    new_groups: str = "error",
    interval: str | None = None,
    prob: float = 0.95,
    coords: Any = None,
    trials: Any = None,
    known: Any = None,
    seed: int | None = 0,
) -> pd.Series | pd.DataFrame:
    """A distributional parameter, the response's "mean", or a left side such as "sd(site)", for each row.

    `scale` is "response" or "link". `effects` says what becomes of the random effects:

    - "conditional": those of each row's groups. A tree, pedigree, matrix or series places levels without data, and
      `coords` places new sites. Any other unseen group is an error, unless `new_groups` is "expected" (its effects
      are 0, and its intervals wider) or "sample" (one draw for each group, which `seed` repeats).
    - "population": all are 0. A list of groupings keeps the effects of those alone.
    - "average": the mean over their distribution, which differs from "population" under a link.
    - "new": groups that are not in the data, so the intervals include the variation among groups.

    `interval` is "confidence", or "prediction" for a new observation with so many `trials` or a `known` sampling
    variance (each a number, or a column of `newdata`).

    >>> import drm
    >>> fit = drm.fit("body_mass_g ~ sex + (1 | species)", drm.datasets.penguins())
    >>> fit.predict({"sex": ["male"], "species": ["Gentoo"]}).round().tolist()
    [5416.0]
    >>> list(fit.predict({"sex": ["male"]}, effects="new", interval="prediction"))
    ['estimate', 'std_error', 'lower', 'upper']
    """
    choice("scale", scale, ("response", "link"))
    dpar, rng, prob = known_dpar(fit, dpar), np.random.default_rng(seed), checked_prob(prob)
    if interval is not None and choice("interval", interval, ("confidence", "prediction")) == "prediction":
        if scale == "link" or dpar not in ("mu", "mean"):
            raise ValueError("A prediction interval is for the response itself. Leave out `dpar` and `scale`.")
        rows = Rows(fit, newdata, "new" if effects == "average" else effects, None, new_groups, coords, rng)
        return titled(_observations(fit, with_constants(rows, trials, known), prob, rng), "prediction", prob)
    if trials is not None or known is not None:
        raise ValueError("`trials` and `known` describe a new observation. Add interval='prediction'.")
    if dpar in level_models(fit.estimates.description):
        index, columns, found = _level_model(fit, newdata, dpar, scale, prob)
    else:
        rows = Rows(fit, newdata, effects, needed_dpars(fit, dpar), new_groups, coords, rng)
        index, (target, columns) = rows.index, target_of(fit, rows, dpar, scale)
        if interval is None:
            return shaped(uncertainty.estimate(fit.estimates, rows, target), index, columns, dpar)
        found = uncertainty.summarise(fit.estimates, rows, target, prob)
    if interval is None:
        return shaped(found.estimate, index, columns, dpar)
    return titled(long_table(found, index, columns), fit.estimates.interval_method, prob)


def known_dpar(fit: "Fit", dpar: str) -> str:
    """Where there are several locations and no `mu`, that stands for the mean."""
    description = fit.estimates.description
    dpars = ["sigma" if each == "variance" else each for each in description.dpars]
    return (
        "mean"
        if dpar == "mu" and "mu" not in dpars
        else regression_label(dpar, [*dpars, "mean", *level_models(description)])
    )


def needed_dpars(fit: "Fit", dpar: str) -> list[str]:
    """The predictors that a dpar or the mean is made from, so that new data need no other columns."""
    description = fit.estimates.description
    if dpar != "mean":
        return [dpar, "variance"] if dpar == "sigma" else [dpar]
    return [each for each in description.dpars if any(each in _moves_mean(r.family) for r in description.responses)]


def _generic(family: Family) -> tuple[dict[str, Floats], dict[str, Floats]]:
    """Predictors at which no two dpars are equal, so that nothing in the mean cancels; and a row's constants."""
    eta = {dpar: np.full(1, 0.3 + 0.17 * k) for k, dpar in enumerate(family.dpars)}
    return eta | {"cutpoints": np.arange(family.cutpoints, dtype=float)}, dict.fromkeys(family.columns, np.full(1, 2.0))


def _moves_mean(family: Family) -> list[str]:
    if not family.builtin:
        return list(family.dpars)
    eta, y = _generic(family)
    return [d for d in family.dpars if (family.mean(eta, y) != family.mean(eta | {d: eta[d] + 0.4}, y)).any()]


def _mean_link(family: Family) -> Link:
    """The scale on which the mean's interval is symmetric: that of `mu` if it is the mean, else one for its range."""
    if top := family.cutpoints:
        return Link("score", lambda x: special.logit((x - 1) / top), lambda x: 1 + top * special.expit(x))
    (eta, y), location = _generic(family), family.locations[0]
    if family.mean(eta, y) == family.links[location].inverse(eta[location]):
        return family.links[location]
    if family.binary or not family.support.contains(np.array(2.0)):
        return LOGIT
    return IDENTITY if family.support.contains(np.array(-2.0)) else LOG


def _mean_columns(fit: "Fit", response: Response) -> dict[str, Link]:
    """One for most families, one for each of two responses, or one for the probability of each category."""
    family: Any = response.family
    if family.responses == 2:
        return dict(zip(response_names(response, fit), map(_mean_link, family.margins)))
    return (
        dict.fromkeys(family.levels, LOGIT) if family.categorical and not family.cutpoints else {"": _mean_link(family)}
    )


def target_of(fit: "Fit", rows: Rows, dpar: str, scale: str) -> tuple[Target, list[str]]:
    """What to predict, and the names of its columns. Rows whose family lacks the dpar get NaN."""
    if dpar == "mean" and scale == "link":
        raise ValueError("The mean has no link scale of its own. Ask for dpar='mu', or for scale='response'.")
    description, links = rows.description, dict[Response, dict[str, Link]]()
    for response in rows.responses:
        if dpar == "mean":
            links[response] = _mean_columns(fit, response)
        elif dpar in response.family.dpars or (dpar == "sigma" and is_residual_variance(response)):
            links[response] = {"": response.family.links.get(dpar, LOG)}
    columns = list(dict.fromkeys(column for own in links.values() for column in own)) or [""]

    @np.errstate(over="ignore")  # a mean beyond float64 is infinite
    def on_link(values: Values, eta: Predictors) -> Floats:
        shape = next(iter(eta.values())).shape
        whole = np.full((*shape, len(columns)), np.nan)
        for response in links:
            if dpar == "mean":  # it does not depend on the dpars that were left out
                filled = dict.fromkeys(response.family.dpars, np.zeros(shape[-1])) | dict(eta)
                own = response.family.mean(response.predictors(filled, values), response.y)
            elif _is_fixed_at_zero(description.constants, description.units, dpar):
                own = np.full((*shape[:-1], len(response.rows)), -np.inf)
            else:
                own = (
                    eta[dpar][..., response.rows]
                    if dpar in response.family.dpars
                    else np.log(eta["variance"][..., response.rows]) / 2
                )
            own = own.reshape(*shape[:-1], len(response.rows), -1)
            for at, column in enumerate(links[response]):
                whole[..., response.rows, columns.index(column)] = own[..., at]
        return whole

    def mapped(direction: str, x: Floats) -> Floats:
        result = np.full(x.shape, np.nan)
        for response, own in links.items():
            for column, link in own.items():
                with np.errstate(all="ignore"):
                    cells = ..., response.rows, columns.index(column)
                    result[cells] = getattr(link, direction)(x[cells])
        return result

    forward, inverse = partial(mapped, "forward"), partial(mapped, "inverse")
    if scale == "link" or (dpar != "mean" and not rows.averaged):
        return Target(on_link, np.asarray if scale == "link" else inverse), columns

    def natural(values: Values, eta: Predictors) -> Floats:
        return on_link(values, eta) if dpar == "mean" else inverse(on_link(values, eta))

    def function(values: Values, eta: Predictors) -> Floats:
        return forward(rows.average(partial(natural, values), values, eta) if rows.averaged else natural(values, eta))

    return Target(function, inverse), columns


def _is_fixed_at_zero(constants: Mapping[str, float], units: Mapping[str, Floats], dpar: str) -> bool:
    """`sigma = 0` is computed with a tiny floor, which is not for users to see."""
    location = dpar.replace("sigma", "mu")
    fixed = dpar.startswith("sigma") and dpar in constants and location in units
    return fixed and constants[dpar] <= np.log(1.01 * FLOOR * units[location].max())


def _level_model(fit: "Fit", newdata: Any, label: str, scale: str, prob: float) -> tuple[pd.Index, list[str], Summary]:
    """A modelled SD or correlation, at each of the block's levels or each row of new data."""
    block, model, link = level_models(fit.estimates.description)[label]
    index = pd.Index(block.levels, name=block.grouping)
    if newdata is not None:
        table = read_rows(fit, newdata)
        model, index = model.on(table), table.index
    back: Callable[[Floats], Floats] = link.inverse if scale == "response" else np.asarray
    support = LINK_SUPPORTS[link.name] if scale == "response" else "real"
    found = fit.estimates.summarise(lambda values: back(model.predictor(values)), prob, support)
    return index, [""], Summary(*(x[:, None] for x in found))


def _observations(fit: "Fit", rows: Rows, prob: float, rng: np.random.Generator) -> pd.DataFrame:
    """Quantiles of simulated responses, with the uncertainty of the parameters and the effects."""
    if any(r.family.categorical and not r.family.cutpoints for r in rows.responses):
        raise ValueError("Unordered categories have no interval. predict(dpar='mean') gives the probability of each.")
    batches = uncertainty.predictor_draws(fit.estimates, rows, uncertainty.draw_count(rows), rng)
    draws = np.concatenate([sample(rows, values, eta, rng) for values, eta in batches])
    target, columns = target_of(fit, rows, "mean", "response")
    centre = uncertainty.estimate(fit.estimates, rows, target)
    for response in rows.responses:
        draws[:, response.rows] += bool(response.family.cutpoints)  # scores count from 1
        for at, key in enumerate(["trials"] if len(columns) == 1 else ["trials1", "trials2"]):
            centre[response.rows, at] *= response.y.get(key, 1.0)
    lower, upper = np.quantile(draws, [(1 - prob) / 2, (1 + prob) / 2], axis=0, method="inverted_cdf")
    return long_table(Summary(centre, draws.std(axis=0), lower, upper), rows.index, columns)


def shaped(x: Floats, index: pd.Index, columns: Sequence[str], name: str) -> pd.Series | pd.DataFrame:
    """A Series for one column, and else a DataFrame."""
    if len(columns) == 1:
        return pd.Series(x[:, 0], index, name=name)
    return pd.DataFrame(x, index, [column or name for column in columns])


def long_table(found: Summary, index: pd.Index, columns: Sequence[str]) -> pd.DataFrame:
    """With several columns the index gains a last level, "response", that names them."""
    table = pd.DataFrame({name: x.ravel() for name, x in found._asdict().items()}, index.repeat(len(columns)))
    if len(columns) == 1:
        return table
    return table.set_index(pd.Index(np.tile(columns, len(index)), name="response"), append=True)


def predict_parameters(
    fit: "Fit",
    newdata: Any = None,
    dpar: str | Sequence[str] | None = None,
    conf_int: bool = True,
    *,
    prob: float = 0.95,
    effects: Effects | None = None,
    **options: Any,
) -> pd.DataFrame:
    """One long table of several distributional parameters (by default all), beside the columns of `newdata`.

    A grouping that `newdata` lacks is taken at the population level. The other options are those of `predict`.

    >>> import drm
    >>> fit = drm.fit(drm.bf("body_mass_g ~ sex", "sigma ~ sex"), drm.datasets.penguins())
    >>> fit.predict_parameters(fit.prediction_grid("sex"), "sigma")[["sex", "estimate"]].round().values.tolist()
    [['female', 664.0], ['male', 785.0]]
    """
    description, tables = fit.estimates.description, []
    every = [*description.regressions, *level_models(description)]
    for each in every if dpar is None else [dpar] if isinstance(dpar, str) else dpar:
        interval = "confidence" if conf_int else None
        found = predict(fit, newdata, each, effects=effects or AVAILABLE, interval=interval, prob=prob, **options)
        if not conf_int:
            found = found.stack().rename_axis([*found.index.names, "response"]) if found.ndim == 2 else found
            found = found.to_frame("estimate")
        table = found.rename_axis(columns=None).assign(**found.attrs)
        table.attrs = {}
        table.insert(0, "dpar", known_dpar(fit, each))
        tables.append(_beside(fit, newdata, table))
    return pd.concat(tables, ignore_index=True)


def _beside(fit: "Fit", newdata: Any, table: pd.DataFrame) -> pd.DataFrame:
    """The row's label, then the table, then the predictors."""
    dpar, models = table["dpar"].iloc[0], level_models(fit.estimates.description)
    if newdata is None and dpar in models:
        block, model, _ = models[dpar]
        first = np.unique(block.incidences[0].level, return_index=True)[1]
        rows, labels = fit.estimates.description.table.take(first), pd.Index(block.levels)
    else:
        rows = fit.estimates.description.table if newdata is None else read_rows(fit, newdata)
        labels = rows.index.to_flat_index()
    repeats = len(table) // len(rows)
    mentioned = {*fit.model.formulas.names, str(fit.stratum)} - {*table.columns, "row", "response"}
    given = rows.frame(name for name in rows.columns if name in mentioned).take(np.arange(len(rows)).repeat(repeats))
    front = {"row": labels.repeat(repeats)} | ({"response": table.index.get_level_values(-1)} if repeats > 1 else {})
    return pd.concat([part.reset_index(drop=True) for part in (pd.DataFrame(front), table, given)], axis=1)


def fitted(fit: "Fit") -> pd.Series | pd.DataFrame:
    """The mean of each row's response, given the random effects; for a binomial, the probability.

    >>> import drm
    >>> drm.fit("body_mass_g ~ sex", drm.datasets.penguins()).fitted().round().head(2).to_dict()
    {0: 4546.0, 1: 3862.0}
    """
    found = predict(fit, dpar="mean")
    return found.rename("fitted") if found.ndim == 1 else found


def sigma(fit: "Fit") -> pd.Series | pd.DataFrame:
    """Each row's `sigma`, or its `sigma1` and `sigma2`.

    >>> import drm
    >>> drm.fit("body_mass_g ~ sex", drm.datasets.penguins()).sigma().round().unique().tolist()
    [728.0]
    """
    scales = [dpar for dpar in fit.estimates.description.dpars if dpar in ("sigma1", "sigma2")]
    return pd.concat([predict(fit, dpar=dpar) for dpar in scales], axis=1) if scales else predict(fit, dpar="sigma")


def rho12(fit: "Fit") -> pd.Series:
    """Each row's residual correlation between two responses.

    >>> import drm
    >>> fit = drm.fit("mvbind(bill_length_mm, bill_depth_mm) ~ species", drm.datasets.penguins())
    >>> fit.rho12().round(2).unique().tolist()
    [0.53]
    """
    return predict(fit, dpar="rho12")


def weights(fit: "Fit") -> pd.Series:
    """The number that multiplies each row's log density.

    >>> import drm
    >>> drm.fit("body_mass_g ~ sex", drm.datasets.penguins()).weights().unique().tolist()
    [1.0]
    """
    description = fit.estimates.description
    return pd.Series(description.weights, description.table.index, name="weights", copy=True)
