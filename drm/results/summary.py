"""The summary of a fit."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from drm.errors import listing
from drm.estimates import Summary
from drm.families import Family
from drm.quantities import constant_pairs, estimated_blocks, level_models, parameters
from drm.results.report import Report, Section, number

if TYPE_CHECKING:
    from drm.results.fit import Fit

METHODS = {
    "ml": "maximum likelihood (ML)",
    "reml": "restricted maximum likelihood (REML)",
    "map": "the posterior mode (MAP)",
    "nuts": "sampling the posterior (NUTS)",
}
FEW_LEVELS = 30  # below this, Wald intervals cover less than 93% of the time
MOST_PAIRS = 300


def summary(fit: "Fit", prob: float = 0.95) -> Report:
    """The model, its estimates, and anything that needs attention. It prints in a terminal and renders in a notebook.

    >>> import drm
    >>> summary = drm.fit("body_mass_g ~ sex + (1 | species)", drm.datasets.penguins()).summary()
    >>> summary["Coefficients"].shape
    (3, 6)
    """
    table, description = fit.coef_table(prob), fit.estimates.description
    method = fit.estimates.interval_method
    intervals = f"{100 * prob:g}% {'Wald' if method == 'wald' else method} intervals"
    sections = [heading(fit), Section(f"Coefficients (link scale, {intervals})", table)]
    sections += [Section("Other parameters", _others(fit, prob)), Section("Fitted ranges", _ranges(fit))]
    sections += [Section("Random-effect SDs", _tidy(fit.sds(prob)))]
    if (pairs := sum(len(constant_pairs(block)) for block in description.blocks)) <= MOST_PAIRS:
        sections += [Section("Correlations", _tidy(fit.corpairs(prob=prob)))]
    else:
        sections += [Section("Correlations", remarks=[f"corpairs() lists all {pairs:,}."])]
    sections += [*fit.extra_sections(), Section("Notes", remarks=list(_notes(fit)))]
    return Report([s for s in sections if s.remarks or (s.table is not None and len(s.table))])


def heading(fit: "Fit") -> Section:
    description = fit.estimates.description
    families = dict.fromkeys(_family(response.family) for response in description.responses)
    groups = {f"{block.grouping} ({len(block.levels):,})": None for block in estimated_blocks(description)}
    size = f"{fit.nobs:,} observations" + (f"; groups: {', '.join(groups)}" if groups else "")
    criteria = f"log-likelihood {fit.loglik:.3f}, df {fit.df}, AIC {fit.aic:.2f}, BIC {fit.bic:.2f}"
    points = getattr(fit.estimates, "options", {}).get("quadrature", 1)
    title = f"Fitted by {METHODS[fit.method]}" + f", with adaptive quadrature of {points} points" * (points > 1)
    title += "" if fit.converged else ": NOT CONVERGED"
    return Section(title, remarks=[*fit.model.formulas.texts, f"Family: {'; '.join(families)}", size, criteria])


def _family(family: Family) -> str:
    name, links = family.name, family.links
    if name == "gaussian_by_variance":
        return "gaussian (mu: identity)"
    return f"{name} ({', '.join(f'{dpar}: {link.name}' for dpar, link in links.items())})"


def _tidy(table: pd.DataFrame) -> pd.DataFrame:
    return table if table["modelled"].any() else table.drop(columns="modelled")


def _others(fit: "Fit", prob: float) -> pd.DataFrame:
    """Constant dpars, cutpoints and the shapes of sources, on their own scales."""
    description = fit.estimates.description
    shown = {f"{kind}_{block.name}" for block in description.blocks for kind in ("sd", "cor")} | {"rho12"}
    shown |= {regression.parameter.name for regression in description.all_regressions.values()}
    rows = [
        (f"{name}[{label}]" if label else name, *numbers)
        for name, each in parameters(description).items()
        if name not in shown
        for label, numbers in zip(each.labels, zip(*fit.estimates.summarise(each.function, prob, each.support)))
    ]
    return pd.DataFrame(rows, columns=["parameter", *Summary._fields])


@np.errstate(over="ignore")
def _ranges(fit: "Fit") -> pd.DataFrame:
    """What each formula with predictors or random effects gives over the data, on the response scale."""
    estimates, description = fit.estimates, fit.estimates.description
    effects = {block.name: estimates.effects[block.name] for block in estimated_blocks(description)}
    eta, found = description.predictors(estimates.values, effects), {}
    for dpar in description.regressions:
        having = [response for response in description.responses if dpar in response.family.dpars]
        found[dpar] = np.concatenate([r.family.links[dpar].inverse(eta[dpar][r.rows]) for r in having])
    for label, (_, model, link) in level_models(description).items():
        found[label] = link.inverse(model.predictor(estimates.values))
    rows = [(label, x.min(), x.mean(), x.max()) for label, x in found.items() if x.min() < x.max()]
    return pd.DataFrame(rows, columns=["dpar", "minimum", "mean", "maximum"])


def dropped_note(fit: "Fit") -> list[str]:
    dropped = fit.dropped
    return [f"Missing values left out {len(dropped):,} of the rows: {listing(dropped)}."] if len(dropped) else []


def _notes(fit: "Fit") -> Iterator[str]:
    description = fit.estimates.description
    yield from (*fit.estimates.problems, *dropped_note(fit), *description.notes)
    if len(optima := fit.optima) > 1:
        gaps = ", ".join(number(fit.loglik - other.loglik) for other in optima[1:6])
        yield f"The starts found {len(optima)} maxima. The others, in `optima`, are lower by {gaps}."
    if fit.method == "nuts":
        posterior: Any = fit.estimates
        worst = posterior.diagnostics
        yield (
            f"{posterior.count:,} draws in {posterior.chains} chains; greatest R-hat {worst['r_hat']:.3f}, least "
            f"effective size {min(worst['ess_bulk'], worst['ess_tail']):.0f}, {worst['divergences']} divergent."
        )
        yield from posterior.notes
    if fit.method in ("map", "nuts"):
        yield "The log-likelihood is the marginal one at the estimates. It is not a maximum."
    few = [block for block in estimated_blocks(description) if len(block.levels) < FEW_LEVELS]
    if few and fit.method in ("ml", "reml"):
        yield (
            f"With {len(few[0].levels)} levels of {few[0].grouping}, Wald intervals are too narrow. "
            "Report those of confint()."
        )
