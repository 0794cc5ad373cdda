"""Tables of coefficients, random-effect SDs and correlations, with the intervals of the fit's own method."""

from collections.abc import Iterable, Mapping
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from drm.effects.block import Block
from drm.effects.covariances import Correlated
from drm.effects.regression import Regression
from drm.errors import suggestion
from drm.estimates import Estimates, Summary
from drm.quantities import at_zero, constant_pairs, constant_sds, correlations_of, estimated_blocks, sds_of

if TYPE_CHECKING:
    from drm.results.fit import Fit


def checked_prob(prob: float) -> float:
    if not isinstance(prob, Real) or not 0 < float(prob) < 1:
        raise ValueError(f"prob must lie between 0 and 1, such as 0.95, not {prob!r}.")
    return float(prob)


def choice(argument: str, value: Any, choices: Iterable[str]) -> str:
    """`value`, if it is one of the choices."""
    choices = list(choices)
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{argument}={value!r} is not available. {suggestion(value, choices)}".strip())
    return value


def titled(table: pd.DataFrame, method: str, prob: float) -> pd.DataFrame:
    """Name the method and level of a table's intervals, in the corner where it prints them and in its `attrs`."""
    table.columns.name, table.attrs = f"{method} {100 * prob:g}%", {"method": method, "prob": prob}
    return table


def _regressions(fit: "Fit") -> Mapping[str, Regression]:
    return {label: r for label, r in fit.estimates.description.all_regressions.items() if r.parameter.size}


def regression_label(written: str, labels: Iterable[str]) -> str:
    """The dpar or left side meant, whatever its spaces and quotes."""
    bare = {label.replace(" ", ""): label for label in labels}
    return bare.get(str(written).replace(" ", "").replace("'", '"')) or choice("dpar", written, bare.values())


def coef(fit: "Fit", dpar: str = "mu") -> pd.Series:
    """The coefficients of one formula, on its link scale. `dpar` may be a left side such as "sd(site)".

    >>> import drm
    >>> fit = drm.fit("body_mass_g ~ sex", drm.datasets.penguins())
    >>> fit.coef().round().to_dict()
    {'Intercept': 3862.0, 'sex[male]': 683.0}
    """
    regressions = fit.estimates.description.all_regressions
    label = regression_label(dpar, regressions)
    parameter = regressions[label].parameter
    estimate = fit.estimates.estimate(lambda values: values[parameter.name]) if parameter.size else np.empty(0)
    return pd.Series(estimate, pd.Index(parameter.labels, name="term"), name=label, copy=True)


def vcov(fit: "Fit") -> pd.DataFrame:
    """The covariance of the coefficients of all the formulas, labelled "dpar:term".

    >>> import drm
    >>> list(drm.fit("body_mass_g ~ sex", drm.datasets.penguins()).vcov())
    ['mu:Intercept', 'mu:sex[male]', 'sigma:Intercept']
    """
    regressions = _regressions(fit)
    labels = [f"{label}:{term}" for label, r in regressions.items() for term in r.parameter.labels]
    return pd.DataFrame(fit.estimates.covariance([r.parameter.name for r in regressions.values()]), labels, labels)


def coef_table(fit: "Fit", prob: float = 0.95) -> pd.DataFrame:
    """The coefficients of all the formulas, on their link scales, with Wald or posterior intervals.

    >>> import drm
    >>> list(drm.fit("body_mass_g ~ sex", drm.datasets.penguins()).coef_table())
    ['dpar', 'term', 'estimate', 'std_error', 'lower', 'upper']
    """
    regressions = _regressions(fit).values()
    summary = fit.estimates.coefficients([r.parameter.name for r in regressions], checked_prob(prob))
    labels = {
        "dpar": [regression.label for regression in regressions for _ in regression.parameter.labels],
        "term": [term for regression in regressions for term in regression.parameter.labels],
    }
    return titled(pd.DataFrame(labels | summary._asdict()), fit.estimates.interval_method, prob)


def _average(estimates: Estimates, model: Regression, prob: float, support: str) -> tuple[float, ...]:
    """The mean of a modelled SD or correlation over the levels or rows."""
    inverse = np.exp if support == "positive" else np.tanh
    summary = estimates.summarise(lambda v: inverse(model.predictor(v)).mean(-1, keepdims=True), prob, support)
    return next(zip(*summary))


def _correlated(block: Block) -> list[Correlated]:
    return [covariance for covariance in block.covariances if isinstance(covariance, Correlated)]


def sds(fit: "Fit", prob: float = 0.95) -> pd.DataFrame:
    """The SD of each random effect. One that has a formula is `modelled`, and is averaged over its levels.

    >>> import drm
    >>> fit = drm.fit("body_mass_g ~ sex + (1 | species)", drm.datasets.penguins())
    >>> fit.sds()[["group", "term", "estimate"]].round().values.tolist()
    [['species', 'Intercept', 643.0]]
    """
    estimates, rows, prob = fit.estimates, list[tuple](), checked_prob(prob)
    for block in estimated_blocks(estimates.description):
        found: dict[Any, tuple] = {}
        if members := constant_sds(block):
            summary = estimates.summarise(partial(sds_of, block), prob, "positive")
            found = {m: (*numbers, False) for m, numbers in zip(members, zip(*summary))}
        for covariance in _correlated(block):
            found |= {m: (*_average(estimates, r, prob, "positive"), True) for m, r in covariance.sd_models.items()}
        rows += [(block.level, block.grouping, *block.members[m][:2], *found[m]) for m in sorted(found)]
    table = pd.DataFrame(rows, columns=["level", "group", "dpar", "term", *Summary._fields, "modelled"])
    return titled(table, estimates.interval_method, prob)


def corpairs(fit: "Fit", level: str | None = None, prob: float = 0.95) -> pd.DataFrame:
    """The correlations between random effects, and `rho12` at level "residual".

    One that has a formula is `modelled`, and is averaged over its levels or rows. Beside an SD of 0 it is undefined.

    >>> import drm
    >>> fit = drm.fit("mvbind(bill_length_mm, bill_depth_mm) ~ species", drm.datasets.penguins())
    >>> fit.corpairs()[["level", "estimate"]].round(2).values.tolist()
    [['residual', 0.53]]
    """
    estimates, rows, prob = fit.estimates, list[tuple](), checked_prob(prob)
    description = estimates.description
    blocks = list(estimated_blocks(description))
    if level is not None:
        choice("level", level, dict.fromkeys(["group", "residual", *(block.level for block in blocks)]))
    for block in (block for block in blocks if level in (None, block.level)):
        found: dict[Any, tuple] = {}
        if pairs := constant_pairs(block):
            summary = estimates.summarise(partial(correlations_of, block), prob, "correlation")
            zero, undefined = set(at_zero(block, estimates.values)), (np.nan, np.nan, -1.0, 1.0)
            found = {p: (*(undefined if zero & set(p) else numbers), False) for p, numbers in zip(pairs, zip(*summary))}
        for covariance in _correlated(block):
            models = covariance.pair_models.items()
            found |= {pair: (*_average(estimates, r, prob, "correlation"), True) for pair, r in models}
        for (j, i), numbers in found.items():
            rows.append((block.level, block.grouping, *block.members[j][:2], *block.members[i][:2], *numbers))
    if level in (None, "residual") and (residual := _regressions(fit).get("rho12")):
        modelled = residual.coding.names != ("Intercept",)
        numbers = _average(estimates, residual, prob, "correlation")
        rows.append(("residual", "", "mu1", "residual", "mu2", "residual", *numbers, modelled))
    ends = ["from_dpar", "from_term", "to_dpar", "to_term"]
    table = pd.DataFrame(rows, columns=["level", "group", *ends, *Summary._fields, "modelled"])
    return titled(table, estimates.interval_method, prob)
