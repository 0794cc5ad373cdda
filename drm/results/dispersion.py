"""Tests of dispersion and of zeros, by simulation from the fit."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd

from drm.arrays import Floats, Ints
from drm.families import Family, Hurdle
from drm.results import uncertainty
from drm.results.residuals import moments
from drm.results.rows import Rows, response_names
from drm.results.simulation import checked_count, observed, sample

if TYPE_CHECKING:
    from drm.results.fit import Fit


class Margin(NamedTuple):
    """One response, or the stacked traits that share a family."""

    name: str
    family: Family
    rows: Ints
    column: int
    trials: Floats


def margins_of(fit: "Fit") -> list[Margin]:
    found, responses = [], fit.estimates.description.responses
    for response in responses:
        families = getattr(response.family, "margins", [response.family])
        for k, (name, family) in enumerate(zip(response_names(response, fit), families)):
            trials = response.y.get("trials" if len(families) == 1 else f"trials{k + 1}", np.ones(1))
            found.append(
                Margin(f"{name} ({family.name})" if len(responses) > 1 else name, family, response.rows, k, trials)
            )
    return found


def is_count(margin: Margin) -> bool:
    family = margin.family
    return family.discrete and not family.categorical and bool(not family.binary or margin.trials.max() > 1)


def has_zeros(margin: Margin) -> bool:
    free = bool(margin.family.support.contains(np.zeros(()))) and not isinstance(margin.family, Hurdle)
    return free and (is_count(margin) or "tweedie" in margin.family.name)


def simulated_tests(fit: "Fit", margins: list[Margin], n: int, seed: int | None) -> dict[str, pd.DataFrame]:
    """Each draw of the effects gives the statistic of the data, and that of a simulated response."""
    rows, rng = Rows(fit, errors="known"), np.random.default_rng(seed)
    y, found = observed(rows), dict[tuple[str, str], list[Floats]]()
    count = uncertainty.draw_count(rows, checked_count("n", n, 20))
    for values, eta in uncertainty.predictor_draws(fit.estimates, rows, count, rng, at_estimates=True):
        mean, variance = moments(rows, values, eta)
        both = np.stack(np.broadcast_arrays(y, sample(rows, values, eta, rng) + 0 * y))
        with np.errstate(all="ignore"):
            terms = {"dispersion": (both - mean) ** 2 / variance, "zeros": both == 0}
        for kind, term in terms.items():
            for margin in margins:
                own = term[..., margin.rows, margin.column] * rows.description.weights[margin.rows]
                found.setdefault((kind, margin.name), []).append(np.nansum(own, axis=-1))
    tables: dict[str, dict] = {"dispersion": {}, "zeros": {}}
    for (kind, name), parts in found.items():
        seen, simulated = np.concatenate(parts, axis=1)
        p = 2 * (1 + min(np.sum(simulated >= seen), np.sum(simulated <= seen))) / (1 + len(seen))
        centres = (np.median(x) if kind == "dispersion" else x.mean() for x in (seen, simulated))
        tables[kind][name] = (
            (actual := next(centres)),
            (expected := next(centres)),
            actual / (expected or np.nan),
            min(p, 1.0),
        )
    columns = ["observed", "expected", "ratio", "p_value"]
    return {k: pd.DataFrame.from_dict(t, "index", columns=columns).rename_axis("response") for k, t in tables.items()}


def dispersion_test(fit: "Fit", n: int = 1000, seed: int | None = 0) -> pd.DataFrame:
    """The sum of squared Pearson residuals, against that of `n` simulated sets of responses. Above 1 is overdispersed.

    The simulations are given the random effects, so the two-sided test is conservative.

    >>> import drm
    >>> counts = {"y": [0, 0, 1, 0, 14, 2, 0, 9, 0, 1, 21, 0]}
    >>> bool(drm.fit("y ~ 1", counts, family="poisson").dispersion_test()["ratio"].item() > 5)
    True
    """
    margins = [m for m in margins_of(fit) if is_count(m) or not m.family.discrete]
    if not margins:
        raise ValueError("A single choice or category has no dispersion of its own to test. Try check().")
    return simulated_tests(fit, margins, n, seed)["dispersion"]


def zeros_test(fit: "Fit", n: int = 1000, seed: int | None = 0) -> pd.DataFrame:
    """The number of zeros, against that in `n` simulated sets of responses, with a two-sided p-value.

    >>> import drm
    >>> counts = {"y": [0, 0, 1, 0, 14, 2, 0, 9, 0, 1, 21, 0]}
    >>> drm.fit("y ~ 1", counts, family="poisson").zeros_test()["observed"].item()
    6.0
    """
    if not (margins := list(filter(has_zeros, margins_of(fit)))):
        raise ValueError("Zeros can be tested under a family for counts, or 'tweedie', that has no hurdle of its own.")
    return simulated_tests(fit, margins, n, seed)["zeros"]
