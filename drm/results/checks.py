"""Tests of dispersion and zeros, and a diagnosis of the whole fit in plain words."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from drm.arrays import Floats, Ints
from drm.errors import listing
from drm.families import Family, Hurdle
from drm.formula import Factor
from drm.laplace.approximation import Approximation
from drm.quantities import at_zero, constant_pairs, correlations_of, estimated_blocks
from drm.results import uncertainty
from drm.results.grids import predictors_of
from drm.results.report import Report, Section
from drm.results.residuals import drawn_quantile_residuals, moments
from drm.results.rows import Rows, response_names
from drm.results.simulation import checked_count, observed, sample
from drm.results.summary import dropped_note

if TYPE_CHECKING:
    from drm.results.fit import Fit

ALPHA = 0.01  # for each kind of fault; one is reported only if it is also large enough to matter
FEWEST_LEVELS = 5
BINS = 5


class Margin(NamedTuple):
    """One response, or the stacked traits that share a family."""

    name: str
    family: Family
    rows: Ints
    column: int
    trials: Floats


def _margins(fit: "Fit") -> list[Margin]:
    found, responses = [], fit.estimates.description.responses
    for response in responses:
        families = getattr(response.family, "margins", [response.family])
        for k, (name, family) in enumerate(zip(response_names(response, fit), families)):
            trials = response.y.get("trials" if len(families) == 1 else f"trials{k + 1}", np.ones(1))
            found.append(
                Margin(f"{name} ({family.name})" if len(responses) > 1 else name, family, response.rows, k, trials)
            )
    return found


def _is_count(margin: Margin) -> bool:
    family = margin.family
    return family.discrete and not family.categorical and (not family.binary or margin.trials.max() > 1)


def _has_zeros(margin: Margin) -> bool:
    free = bool(margin.family.support.contains(np.zeros(()))) and not isinstance(margin.family, Hurdle)
    return free and (_is_count(margin) or "tweedie" in margin.family.name)


def _simulated_tests(fit: "Fit", margins: list[Margin], n: int, seed: int | None) -> dict[str, pd.DataFrame]:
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
    margins = [m for m in _margins(fit) if _is_count(m) or not m.family.discrete]
    if not margins:
        raise ValueError("A single choice or category has no dispersion of its own to test. Try check().")
    return _simulated_tests(fit, margins, n, seed)["dispersion"]


def zeros_test(fit: "Fit", n: int = 1000, seed: int | None = 0) -> pd.DataFrame:
    """The number of zeros, against that in `n` simulated sets of responses, with a two-sided p-value.

    >>> import drm
    >>> counts = {"y": [0, 0, 1, 0, 14, 2, 0, 9, 0, 1, 21, 0]}
    >>> drm.fit("y ~ 1", counts, family="poisson").zeros_test()["observed"].item()
    6.0
    """
    if not (margins := list(filter(_has_zeros, _margins(fit)))):
        raise ValueError("Zeros can be tested under a family for counts, or 'tweedie', that has no hurdle of its own.")
    return _simulated_tests(fit, margins, n, seed)["zeros"]


type Finding = tuple[str, str]  # a topic, and what is wrong with what to try


def _boundaries(fit: "Fit") -> Iterator[Finding]:
    estimates = fit.estimates
    for block in estimated_blocks(estimates.description):
        if len(block.levels) < FEWEST_LEVELS and fit.method in ("ml", "reml"):
            yield (
                "few groups",
                (
                    f"{block.grouping} has only {len(block.levels)} levels, which say little about a variance. Make it a "
                    "fixed effect, or fit with method='nuts'."
                ),
            )
        if fit.method not in ("ml", "reml"):
            continue
        zero = at_zero(block, estimates.values)
        if zero:
            yield (
                "boundary",
                (
                    f"The SD of {listing(block.labels[m] for m in zero)} among {block.grouping} is estimated as 0. The "
                    "other estimates hold; confint() says how large it may be, and method='map' keeps it above 0."
                ),
            )
        if 0 < len(pairs := constant_pairs(block)) <= 10_000:
            with np.errstate(all="ignore"):
                perfect = np.abs(correlations_of(block, estimates.values)) > 0.9999
            found = [(j, i) for (j, i), hit in zip(pairs, perfect) if hit and not {i, j} & set(zero)]
            if found:
                yield (
                    "boundary",
                    (
                        f"The correlation of {listing(f'{block.labels[j]} with {block.labels[i]}' for j, i in found)} "
                        f"among {block.grouping} is 1 or -1, which usually means that the data cannot estimate it. Write "
                        "|| in place of |, or fit with method='map'."
                    ),
                )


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
            if (lost := far & ~(error < 30)).any():
                terms = listing(label for label, gone in zip(parameter.labels, lost) if gone)
                yield (
                    "limit",
                    (
                        f"{dpar} ({terms}) is at the end of its range, so its error on the link scale means nothing. The "
                        "data show no need for it: a family without it fits as well, and confint() gives its other limit."
                    ),
                )


def _counts(fit: "Fit", seed: int | None) -> Iterator[Finding]:
    if not (margins := [m for m in _margins(fit) if _is_count(m) or _has_zeros(m)]):
        return
    tests = _simulated_tests(fit, margins, 400, seed)
    for margin in margins:
        spread, zeros = tests["dispersion"].loc[margin.name], tests["zeros"].loc[margin.name]
        if _is_count(margin) and spread.p_value < ALPHA and not 1 / 1.3 < spread.ratio < 1.3:
            wider = "'beta_binomial'" if margin.family.binary else "'nbinom2'"
            remedy = "a formula for sigma" if "sigma" in margin.family.dpars else f"family={wider}"
            advice = f"Intervals are too narrow: try {remedy}, or look for a missing predictor or grouping."
            yield (
                "dispersion",
                f"{margin.name} has {spread.ratio:.2g} times the variance that the model expects. "
                + (
                    advice if spread.ratio > 1 else "Intervals are too wide; a count with an upper limit is 'binomial'."
                ),
            )
        if _has_zeros(margin) and zeros.p_value < ALPHA and not 1 / 1.1 < zeros.ratio < 1.1:
            yield (
                "zeros",
                (
                    f"{margin.name} has {zeros.observed:.0f} zeros where the model expects {zeros.expected:.0f}. "
                    + (
                        "Allow for any overdispersion first; then add 'zi ~ 1'."
                        if zeros.observed > zeros.expected
                        else "Try a hurdle, with 'hu ~ 1'."
                    )
                ),
            )


def _share_between(x: Floats, group: Ints, linear: bool = False) -> tuple[float, float]:
    """The share of the variance that lies between groups, or along their order, and the p-value of its F test."""
    counts = np.bincount(group)
    between = np.sum(np.bincount(group, x - x.mean())[counts > 0] ** 2 / counts[counts > 0])
    df, share = np.count_nonzero(counts) - 1, between / (len(x) * x.var())
    if linear and df:
        df, share = 1, np.corrcoef(x, group)[0, 1] ** 2
    left = len(x) - df - 1
    return (share, special.fdtrc(df, left, share / (1 - share) * left / df)) if df and left > 10 else (0.0, 1.0)


def _binned(column: Floats | Factor) -> Ints:
    if isinstance(column, Factor):
        return column.codes
    return np.searchsorted(np.unique(np.quantile(column, np.arange(1, BINS) / BINS)), column)


def _residuals(fit: "Fit", seed: int | None) -> Iterator[Finding]:
    description, residuals = fit.estimates.description, drawn_quantile_residuals(fit, np.random.default_rng(seed))
    against = [*predictors_of(fit), *filter(None, [fit.stratum and fit.stratum.name])]
    bins = {name: _binned(description.table.column(name)) for name in against}
    for margin in _margins(fit):
        rows = margin.rows[~np.isnan(residuals[margin.rows, margin.column]) & (description.weights[margin.rows] > 0)]
        r, name, size = residuals[rows, margin.column], margin.name, len(rows)
        if size < 20:
            continue
        z = (r - r.mean()) / r.std()
        inner = z.clip(*np.quantile(z, [0.01, 0.99]))  # so that one wild value is not taken for skew
        skew, tails = np.mean((inner - inner.mean()) ** 3) / inner.std() ** 3, np.mean(z**4) - 3
        if abs(skew) > max(0.4, 3.3 * np.sqrt(6 / size)):
            advice = (
                " Try 'skew_normal', or for positive values 'lognormal' or 'gamma'."
                if "gaussian" in margin.family.name
                else " Try another family."
            )
            yield (
                "shape",
                f"The residuals of {name} are skewed to the {'right' if skew > 0 else 'left'} ({skew:.2g}).{advice}",
            )
        elif tails > max(1.0, 4.5 * np.sqrt(24 / size)):
            advice = (
                "'student', or a formula for sigma" if "gaussian" in margin.family.name else "a family with more spread"
            )
            yield "shape", f"The residuals of {name} have heavy tails (excess kurtosis {tails:.2g}). Try {advice}."
        if (far := np.abs(r) > -special.ndtri(ALPHA / 4 / size)).any():
            where = listing(description.table.index[rows[far][np.argsort(-np.abs(r[far]))]])
            yield "outliers", f"{name} is far from what the model expects in the rows {where}. Check those values."
        for predictor, group in bins.items():
            ordered = not isinstance(description.table.column(predictor), Factor)
            share, p = _share_between(r, group[rows])
            spread, q = _share_between(np.abs(r), group[rows], linear=ordered)
            if p < ALPHA / len(bins) and share > 0.01:
                yield (
                    "trend",
                    (
                        f"The residuals of {name} rise and fall with {predictor}. Add it to the mean, or let its effect "
                        f"bend, as in poly({predictor}, 2) or ns({predictor}, df = 3)."
                    ),
                )
            elif q < ALPHA / len(bins) and spread > 0.01:
                scale = f"sigma{margin.column + 1}" if residuals.shape[1] == 2 else "sigma"
                advice = (
                    f"Add it to the formula for {scale}."
                    if {"sigma", "variance"} & set(margin.family.dpars)
                    else "Try a family that has a sigma."
                )
                yield "spread", f"The spread of the residuals of {name} changes with {predictor}. {advice}"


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
        advice = "See whether your conclusions hold in each of `optima`."
        findings.append(("maxima", f"{len(close) + 1} maxima lie within 2 of the best log-likelihood. {advice}"))
    findings += [*_boundaries(fit), *_limits(fit)]
    if fit.converged or fit.method == "nuts":
        findings += [*_counts(fit, seed), *_residuals(fit, seed)]
    return Check(findings, [*dropped_note(fit), *fit.estimates.description.notes])
