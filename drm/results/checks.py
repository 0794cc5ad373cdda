"""A diagnosis of a fit in plain words. Each finding says what is wrong and what to try."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
from scipy import special

from drm.arrays import Floats, Ints
from drm.errors import listing
from drm.formula import Factor
from drm.laplace.approximation import Approximation
from drm.quantities import at_zero, constant_pairs, correlations_of, estimated_blocks
from drm.results.dispersion import Margin, has_zeros, is_count, margins_of, simulated_tests
from drm.results.grids import predictors_of
from drm.results.report import Report, Section
from drm.results.residuals import drawn_quantile_residuals
from drm.results.summary import dropped_note

if TYPE_CHECKING:
    from drm.results.fit import Fit

ALPHA = 0.01  # for each kind of fault; one is reported only if it is also large enough to matter
FEWEST_LEVELS = 5
BINS = 5

type Finding = tuple[str, str]  # a topic and its text

MAXIMA = "{} maxima lie within 2 of the best log-likelihood. See whether your conclusions hold in each of `optima`."
FEW = "{} has only {} levels, which say little about a variance. Make it a fixed effect, or fit with method='nuts'."
ZERO_SD = (
    "The SD of {} among {} is estimated as 0. The other estimates hold; confint() says how large it may be, and "
    "method='map' keeps it above 0."
)
RHO = (
    "{} is estimated as {:.0f}, the end of its range, where its error means nothing. Report the interval of confint()."
)
PERFECT = (
    "The correlation of {} among {} is 1 or -1, which usually means that the data cannot estimate it. Write || in "
    "place of |, or fit with method='map'."
)
LIMIT = (
    "{} ({}) is at the end of its range, so its error on the link scale means nothing. The data show no need for it: "
    "a family without it fits as well, and confint() gives its other limit."
)
DISPERSION = "{} has {:.2g} times the variance that the model expects. {}"
OVER = "Intervals are too narrow: try {}, or look for a missing predictor or grouping."
UNDER = "Intervals are too wide; a count with an upper limit is 'binomial'."
ZEROS = "{} has {:.0f} zeros where the model expects {:.0f}. {}"
MORE_ZEROS, FEWER_ZEROS = "Allow for any overdispersion first; then add 'zi ~ 1'.", "Try a hurdle, with 'hu ~ 1'."
SKEW = "The residuals of {} are skewed to the {} ({:.2g}). Try {}."
TAILS = "The residuals of {} have heavy tails (excess kurtosis {:.2g}). Try {}."
OUTLIERS = "{} is far from what the model expects in the rows {}. Check those values."
TREND = "The residuals of {0} rise and fall with {1}. Add it to the mean"
BEND = ", or let its effect bend, as in poly({1}, 2) or ns({1}, df = 3)."
SPREAD = "The spread of the residuals of {} changes with {}. {}."


@np.errstate(all="ignore")
def _boundaries(fit: "Fit") -> list[Finding]:
    values, found = fit.estimates.values, []
    for block in estimated_blocks(fit.estimates.description) if fit.method in ("ml", "reml") else ():
        if len(block.levels) < FEWEST_LEVELS:
            found.append(("few groups", FEW.format(block.grouping, len(block.levels))))
        if zero := at_zero(block, values):
            found.append(("boundary", ZERO_SD.format(listing(block.labels[m] for m in zero), block.grouping)))
        if block.mixture and abs((rho := block.mixture.natural(values[block.mixture.name]).item()) - 0.5) > 0.4999:
            found.append(("boundary", RHO.format(block.mixture.name, rho)))
        pairs = constant_pairs(block)
        perfect = [pair for pair, r in zip(pairs, correlations_of(block, values)) if abs(r) > 0.9999] if pairs else []
        if names := [f"{block.labels[j]} with {block.labels[i]}" for j, i in perfect if not {i, j} & set(zero)]:
            found.append(("boundary", PERFECT.format(listing(names), block.grouping)))
    return found


def _limits(fit: "Fit") -> Iterator[Finding]:
    """Dpars that have run to where their family becomes a simpler one."""
    estimates = fit.estimates
    if not isinstance(estimates, Approximation) or not fit.converged:
        return
    locations = {dpar for response in estimates.description.responses for dpar in response.family.locations}
    for dpar, regression in estimates.description.regressions.items():
        if dpar not in locations and (parameter := regression.parameter).size:
            error = np.sqrt(estimates.covariance([parameter.name]).diagonal()) / np.abs(parameter.basis).max(axis=1)
            far = np.abs(estimates.theta[estimates.coordinates.slices[parameter.name]]) > 4
            if len(lost := np.flatnonzero(far & ~(error < 30))):
                yield "limit", LIMIT.format(dpar, listing(parameter.labels[at] for at in lost))


def _counts(fit: "Fit", seed: int | None) -> Iterator[Finding]:
    if not (margins := [margin for margin in margins_of(fit) if is_count(margin) or has_zeros(margin)]):
        return
    tests = simulated_tests(fit, margins, 400, seed)
    for margin in margins:
        spread, zeros = tests["dispersion"].loc[margin.name], tests["zeros"].loc[margin.name]
        if is_count(margin) and spread.p_value < ALPHA and not 1 / 1.3 < spread.ratio < 1.3:
            wider = "family='beta_binomial'" if margin.family.binary else "family='nbinom2'"
            over = OVER.format("a formula for sigma" if "sigma" in margin.family.dpars else wider)
            yield "dispersion", DISPERSION.format(margin.name, spread.ratio, over if spread.ratio > 1 else UNDER)
        if has_zeros(margin) and zeros.p_value < ALPHA and not 1 / 1.1 < zeros.ratio < 1.1:
            advice = MORE_ZEROS if zeros.observed > zeros.expected else FEWER_ZEROS
            yield "zeros", ZEROS.format(margin.name, zeros.observed, zeros.expected, advice)


def _shape(margin: Margin, r: Floats) -> Iterator[Finding]:
    z, normal = (r - r.mean()) / r.std(), "gaussian" in margin.family.name
    inner = z.clip(*np.quantile(z, [0.01, 0.99]))  # so that one wild value is not taken for skew
    skew, tails = np.mean((inner - inner.mean()) ** 3) / inner.std() ** 3, np.mean(z**4) - 3
    if abs(skew) > max(0.4, 3.3 * np.sqrt(6 / len(r))):
        advice = "'skew_normal', or for positive values 'lognormal' or 'gamma'" if normal else "another family"
        yield "shape", SKEW.format(margin.name, "right" if skew > 0 else "left", skew, advice)
    elif tails > max(1.0, 4.5 * np.sqrt(24 / len(r))):
        advice = "'student', or a formula for sigma" if normal else "a family with more spread"
        yield "shape", TAILS.format(margin.name, tails, advice)


def _differs(x: Floats, column: Floats | Factor, alpha: float, linear: bool = False) -> bool:
    """Whether 1% of the variance of `x` lies between a column's levels or bins, or along the bins, by an F test."""
    if isinstance(column, Factor):
        group, linear = column.codes, False
    else:
        group = np.searchsorted(np.unique(np.quantile(column, np.arange(1, BINS) / BINS)), column)
    counts = np.bincount(group)
    df, between = int(np.count_nonzero(counts)) - 1, np.bincount(group, x - x.mean()) ** 2 / counts.clip(1)
    df, share = (1, np.corrcoef(x, group)[0, 1] ** 2) if linear and df else (df, between.sum() / (len(x) * x.var()))
    left = len(x) - df - 1
    return bool(df and left > 10 and share > 0.01 and special.fdtrc(df, left, share / (1 - share) * left / df) < alpha)


def _residuals(fit: "Fit", seed: int | None) -> Iterator[Finding]:
    description, residuals = fit.estimates.description, drawn_quantile_residuals(fit, np.random.default_rng(seed))
    against = dict.fromkeys([*predictors_of(fit), *([fit.stratum.name] if fit.stratum else [])])
    for margin in margins_of(fit):
        used = ~np.isnan(residuals[margin.rows, margin.column]) & (description.weights[margin.rows] > 0)
        rows: Ints = margin.rows[used]
        if len(r := residuals[rows, margin.column]) < 20:
            continue
        yield from _shape(margin, r)
        if (far := np.abs(r) > -special.ndtri(ALPHA / 4 / len(r))).any():
            worst = rows[far][np.argsort(-np.abs(r[far]))]
            yield "outliers", OUTLIERS.format(margin.name, listing(description.table.index[worst]))
        scale = f"sigma{margin.column + 1}" if residuals.shape[1] == 2 else "sigma"
        scaled = {"sigma", "variance"} & set(margin.family.dpars)
        advice = f"Add it to the formula for {scale}" if scaled else "Try a family that has a sigma"
        for name in against:
            column = description.table.column(name).take(rows)
            if _differs(r, column, ALPHA / len(against)):
                yield "trend", (TREND + (BEND if isinstance(column, np.ndarray) else ".")).format(margin.name, name)
            elif _differs(np.abs(r), column, ALPHA / len(against), linear=True):
                yield "spread", SPREAD.format(margin.name, name, advice)


class Check(Report):
    """`findings` lists each topic with what is wrong and what to try; `ok` says that there is none."""

    def __init__(self, findings: list[Finding], notes: list[str]) -> None:
        self.findings, self.ok = findings, not findings
        title = f"Found {len(findings)} {'thing' if len(findings) == 1 else 'things'} to look into"
        clean = "No problems found in convergence, boundaries, dispersion, zeros or residuals"
        sections = [
            Section(title if findings else clean, remarks=[f"{k.capitalize()}: {text}" for k, text in findings])
        ]
        super().__init__(sections + [Section("Notes", remarks=notes)] * bool(notes))


def check(fit: "Fit", seed: int | None = 0) -> Check:
    """What is wrong with the fit, and what to try: convergence, boundaries, dispersion, zeros and residual patterns.

    >>> import drm
    >>> fit = drm.fit("body_mass_g ~ sex + (1 | species)", drm.datasets.penguins())
    >>> [topic for topic, advice in fit.check().findings]
    ['few groups']
    """
    findings = [("fit", problem) for problem in fit.estimates.problems]
    if close := [other for other in fit.optima[1:] if fit.loglik - other.loglik < 2]:
        findings.append(("maxima", MAXIMA.format(len(close) + 1)))
    findings += [*_boundaries(fit), *_limits(fit)]
    if fit.converged or fit.method == "nuts":
        try:
            findings += [*_counts(fit, seed), *_residuals(fit, seed)]
        except NotImplementedError as error:  # a user's family
            findings.append(("unchecked", f"The residuals were not looked at. {error}"))
    return Check(findings, [*dropped_note(fit), *fit.estimates.description.notes])
