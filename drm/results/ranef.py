"""The random effects themselves: at the levels in the data, and at ancestors, tips and relatives without any."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy import special

from drm.arrays import Floats
from drm.description import Description
from drm.effects.block import Block, Incidence
from drm.effects.parameters import Values
from drm.errors import suggestion
from drm.estimates import Estimates, Summary
from drm.formula import Design
from drm.laplace.approximation import Approximation
from drm.quantities import estimated_blocks
from drm.results import uncertainty
from drm.results.reach import Reach
from drm.results.rows import Predictors, Rows, is_residual_variance
from drm.results.tables import checked_prob, titled
from drm.results.uncertainty import Target

if TYPE_CHECKING:
    from drm.results.fit import Fit


class EffectRows(Rows):
    """A row for each member at each level, whose one predictor is that effect.

    `fixed`, a design over those rows, adds the coefficients of the members' dpar to them.
    """

    def __init__(
        self, description: Description, block: Block, unobserved: bool = False, fixed: Design | None = None
    ) -> None:
        reach, dpar, members = Reach(block, "known", ()), block.members[0].dpar, np.arange(len(block.members))
        if unobserved:
            reach.labels = reach.keys = block.source.labels.tolist()
            reach.level = np.arange(len(reach.keys))
            reach.known = np.where(reach.level < len(block.levels), reach.level, -1)
        self.size = len(reach.level) * len(members)
        index = np.tile(members, len(reach.level)).astype(np.int32)[:, None]
        design = Design(index, np.ones(index.shape), len(members), np.zeros(self.size))
        reach.incidences = [Incidence(dpar, members, design, reach.level.repeat(len(members)))]
        self.description, self.reaches, self.dpars = description, [reach], [dpar]
        self.regressions = {} if fixed is None else {dpar: replace(description.regressions[dpar], design=fixed)}
        self.is_fitted, self.averaged = True, False

    def predictors(self, values: Values, effects: list[Floats]) -> dict[str, Floats]:  # type: ignore[override]
        fixed = sum(regression.predictor(values) for regression in self.regressions.values())
        return {self.dpars[0]: fixed + effects[0].reshape(*effects[0].shape[:-2], -1)}

    @property
    def target(self) -> Target:
        return Target(lambda values, eta: eta[self.dpars[0]][..., None])


def effect_summary(
    estimates: Estimates, block: Block, prob: float, unobserved: bool = False, fixed: Design | None = None
) -> Summary:
    """A block's effects, levels by members, with errors that include the uncertainty of every parameter."""
    rows = EffectRows(estimates.description, block, unobserved, fixed)
    found = uncertainty.summarise(estimates, rows, rows.target, prob)
    return Summary(*(x.reshape(-1, len(block.members)) for x in found))


def _absorbed(rows: Rows, block: Block, values: Values, eta: Predictors) -> tuple[Floats, Floats]:
    """The mean and variance of the effects that were integrated into their rows' variance, given the rest.

    With a prior variance d and the row's total variance v, they are d z r / v and d - (d z)^2 / v for a residual r.
    """
    weighted, precision = np.zeros((2, *eta["mu"].shape))
    for response in filter(is_residual_variance, rows.responses):
        own = precision[..., response.rows] = 1 / (eta["variance"][..., response.rows] + response.y["known"])
        weighted[..., response.rows] = own * (response.y["y"] - eta["mu"][..., response.rows])
    fields = [field for field in block.fields if field.absorbed]
    prior = sum(f.factor.squared().apply(values, f.spread[:, None] ** 2 * np.ones(f.factor.rank)) for f in fields)
    score, information = np.zeros((2, *eta["mu"].shape[:-1], len(block.levels), len(block.members) + 1))
    for incidence in (each for each in block.working_incidences if each.dpar == "mu"):
        cells: Any = ..., incidence.level[:, None], incidence.member
        z = incidence.design.value
        np.add.at(score, cells, z * weighted[..., None])
        np.add.at(information, cells, z * z * precision[..., None])
    return prior * score[..., :-1], (prior - prior**2 * information[..., :-1]).clip(0)


def _with_absorbed(fit: "Fit", block: Block, prob: float | None) -> list[Floats]:
    """The estimates, or with `prob` their summary, whose errors come from draws."""
    estimates, rows, rng = fit.estimates, Rows(fit, errors="known"), np.random.default_rng(0)
    at, reach = next((at, reach) for at, reach in enumerate(rows.reaches) if reach.block is block)
    exact = isinstance(estimates, Approximation)
    if exact:
        eta = uncertainty.central_predictors(estimates, rows)
        centre = estimates.effects[block.name] + reach.as_written(_absorbed(rows, block, estimates.values, eta)[0])
        if prob is None:
            return [centre]
    draws = []
    for values, effects in uncertainty.effect_draws(estimates, rows, uncertainty.posterior_count(estimates, rows), rng):
        mean, variance = _absorbed(rows, block, values, rows.predictors(values, effects))
        draws.append(effects[at] + reach.as_written(rng.normal(mean, np.sqrt(variance))))
    found = uncertainty.summarise_draws(np.concatenate(draws), prob or 0.5)
    if exact:
        half = special.ndtri((1 + (prob or 0)) / 2) * found.std_error
        found = Summary(centre, found.std_error, centre - half, centre + half)
    return list(found if prob else found[:1])


def _block_table(fit: "Fit", block: Block, unobserved: bool, prob: float | None) -> pd.DataFrame:
    estimates, count = fit.estimates, len(block.levels)
    # Where the SD or the mean of an effect has predictors, it is undefined at a level without data.
    unobserved = unobserved and len(block.source.labels) > count and not (block.regressions or block.trend)
    unobserved = unobserved and len(fit.model.descriptions) == 1  # several trees do not share their ancestors
    absorbed = any(field.absorbed for field in block.fields)
    if absorbed and not unobserved:
        found = []
    elif prob is not None:
        found = list(effect_summary(estimates, block, prob, unobserved))
    elif unobserved:
        rows = EffectRows(estimates.description, block, True)
        found = [uncertainty.estimate(estimates, rows, rows.target).reshape(-1, len(block.members))]
    else:
        found = [estimates.effects[block.name]]
    if absorbed:
        own = _with_absorbed(fit, block, prob)
        found = [np.vstack([x, rest[count:]]) for x, rest in zip(own, found)] if found else own
    labels, (dpars, terms, _) = block.source.labels[: len(found[0])], zip(*block.members)
    columns = {"level": block.level, "group": block.grouping}
    columns |= {"dpar": list(dpars) * len(labels), "term": list(terms) * len(labels)}  # type: ignore[dict-item]
    columns |= {name: x.ravel() for name, x in zip(Summary._fields, found)}  # type: ignore[misc]
    table = pd.DataFrame(columns, pd.Index(labels.repeat(len(terms)), name="label"))
    return table.assign(observed=np.arange(len(table)) < count * len(terms))


def find_blocks(description: Description, group: str | None) -> list[Block]:
    """The blocks with this name, grouping or level; all of them for None."""
    blocks = list(estimated_blocks(description))
    if not blocks:
        raise ValueError("This model has no random effects.")
    if found := [block for block in blocks if group in (None, block.name, block.grouping, block.level)]:
        return found
    raise ValueError(f"No random effect is called {group!r}. {suggestion(group, (b.grouping for b in blocks))}")


def ranef(
    fit: "Fit", group: str | None = None, conf_int: bool = False, prob: float = 0.95, unobserved: bool = True
) -> pd.DataFrame:
    """The random effects, on their link scales: a row for each term at each level, indexed by the level's label.

    `group` picks a grouping, or a level such as "phylogenetic". Ancestors, and tips or animals without data, follow
    the levels in the data with `observed` False, unless `unobserved` is False.

    >>> import drm
    >>> fit = drm.fit("body_mass_g ~ sex + (1 | species)", drm.datasets.penguins())
    >>> fit.ranef()["estimate"].round().to_dict()
    {'Adelie': -468.0, 'Chinstrap': -440.0, 'Gentoo': 908.0}
    """
    wanted = checked_prob(prob) if conf_int else None
    table = pd.concat([_block_table(fit, b, unobserved, wanted) for b in find_blocks(fit.estimates.description, group)])
    return titled(table, fit.estimates.interval_method, prob) if conf_int else table
