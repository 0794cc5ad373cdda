"""Estimates and errors for a function of each row's predictors, random effects included.

At a maximum the delta method is exact algebra. With A = d q / d u, and u following theta as its mode does,

    var q = (d q / d theta) cov(theta) (d q / d theta)' + A H^-1 A' + what the nodes leave open at new levels.

A posterior gives draws instead.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from scipy import sparse, special

from drm.arrays import Array, Floats
from drm.effects.factor import padded
from drm.effects.parameters import Values
from drm.estimates import Draws, Estimates, Summary
from drm.laplace.approximation import Approximation
from drm.results.rows import Predictors, Rows
from drm.sparse import BorderedFactor, Factor

STEP = 1e-6  # in the working parameters, and in units of a predictor
BATCH = 1_000_000  # numbers in an array that has an axis for draws or directions
DRAWS, FEWEST_DRAWS, STORED = 4000, 250, 2e7  # a large model takes fewer draws, so as to store about this many numbers


class Target(NamedTuple):
    """`function` gives (..., rows, columns) on a scale where errors are near normal, and `back` the reported one."""

    function: Callable[[Values, Predictors], Floats]
    back: Callable[[Floats], Floats] = np.asarray


def _width(rows: Rows) -> int:
    description = rows.description
    nodes = sum(field.source.nodes * field.factor.rank for field in description.fields)
    return max(rows.size, nodes, *(len(reach.level) * len(reach.block.members) for reach in rows.reaches))


def draw_count(rows: Rows, most: int = DRAWS) -> int:
    return int(min(most, max(STORED // max(_width(rows), rows.description.size), FEWEST_DRAWS)))


def predictor_draws(
    estimates: Estimates, rows: Rows, count: int, rng: np.random.Generator, at_estimates: bool = False
) -> Iterator[tuple[Values, dict[str, Floats]]]:
    """Batches of joint draws of the parameters and the predictors. `at_estimates` fixes a maximum's parameters."""
    for values, effects in effect_draws(estimates, rows, count, rng, at_estimates):
        yield values, rows.predictors(values, effects)


def _given_parameters(fit: Approximation, count: int, rng: np.random.Generator) -> Draws:
    u = fit.point.u + fit.point.factor.correlate(rng.standard_normal((len(fit.point.u), count))).T
    values, nodes = fit.coordinates.values(fit.join(np.tile(fit.point.theta, (count, 1)), u)), fit.split(u)
    effects = fit.description.effects(values, nodes)
    return Draws(values, nodes, {name: np.broadcast_to(b, (count, *b.shape[-2:])) for name, b in effects.items()})


def effect_draws(
    estimates: Estimates, rows: Rows, count: int, rng: np.random.Generator, at_estimates: bool = False
) -> Iterator[tuple[Values, list[Floats]]]:
    """Batches of joint draws of the parameters and the effects of each reach."""
    if at_estimates and isinstance(estimates, Approximation):
        draws = _given_parameters(estimates, count, rng)
    else:
        draws = estimates.draws(count, rng, any(reach.mode == "known" and reach.latent for reach in rows.reaches))
    size = max(1, BATCH // _width(rows))
    for start in range(0, count, size):
        values, nodes, fitted = ({name: x[start : start + size] for name, x in part.items()} for part in draws)
        effects = []
        for reach in rows.reaches:
            given = reach.mode == "known" and reach.latent
            if given and (reach.known >= 0).all() and (rows.is_fitted or not reach.trend):
                expected = fitted[reach.block.name][:, reach.known[reach.level]]
            elif given and isinstance(estimates, Approximation):
                # The data pin down b = L u, and not L or u apart, so b is linearised as a whole.
                centre = estimates.values, estimates.nodes
                near = ({k: x + STEP * (end[k] - x) for k, x in at.items()} for at, end in zip(centre, (values, nodes)))
                expected = (base := reach.effects(*centre)) + (reach.effects(*near) - base) / STEP
            else:
                expected = reach.effects(values, nodes)
            effects.append(expected if rows.averaged else expected + reach.noise(values, rng, min(size, count - start)))
        yield values, effects


def posterior_count(estimates: Estimates, rows: Rows) -> int:
    return draw_count(rows, getattr(estimates, "count", DRAWS))


def summarise_draws(draws: Floats, prob: float) -> Summary:
    lower, middle, upper = np.quantile(draws, [(1 - prob) / 2, 0.5, (1 + prob) / 2], axis=0)
    return Summary(middle, draws.std(axis=0, ddof=1), lower, upper)


def _posterior(estimates: Estimates, rows: Rows, target: Target, combine: Floats | None) -> Floats:
    batches = predictor_draws(estimates, rows, posterior_count(estimates, rows), np.random.default_rng(0))
    return np.concatenate([target.back(_combined(combine, target.function(*batch))) for batch in batches])


def _combined(combine: Floats | None, x: Floats) -> Floats:
    return x if combine is None else combine @ x


def central_predictors(estimates: Estimates, rows: Rows) -> dict[str, Floats]:
    """The predictors at the maximum, or their posterior medians."""
    if isinstance(estimates, Approximation):
        return rows.predictors(estimates.values, rows.effects(estimates.values, estimates.nodes))
    found = estimate(estimates, rows, Target(lambda values, eta: np.stack(list(eta.values()), axis=-1)))
    return dict(zip(rows.dpars, found.T))


def estimate(estimates: Estimates, rows: Rows, target: Target) -> Floats:
    """The value at the maximum, or the posterior median: (rows, columns)."""
    if isinstance(estimates, Approximation):
        return target.back(target.function(estimates.values, central_predictors(estimates, rows)))
    return np.median(_posterior(estimates, rows, target, None), axis=0)


@np.errstate(all="ignore")
def summarise(estimates: Estimates, rows: Rows, target: Target, prob: float, combine: Floats | None = None) -> Summary:
    """With errors and intervals. `combine` first mixes the rows linearly."""
    if not isinstance(estimates, Approximation):
        return summarise_draws(_posterior(estimates, rows, target, combine), prob)
    eta = central_predictors(estimates, rows)
    centre = target.function(estimates.values, eta)
    variance = _through_parameters(estimates, rows, target, centre, combine)
    variance += _through_effects(estimates, rows, target, eta, centre, combine)
    return symmetric(_combined(combine, centre), np.sqrt(variance.clip(0)), target.back, prob)


@np.errstate(all="ignore")
def symmetric(
    centre: Floats, error: Floats, back: Callable[[Floats], Floats], prob: float, df: Array = np.inf
) -> Summary:
    """A normal or Student interval, carried `back` to the reported scale."""
    half = error * special.stdtrit(df, (1 + prob) / 2)
    ends, step = [back(centre + sign * half) for sign in (-1, 1)], 1e-4 * np.minimum(error, 1 + np.abs(centre))
    slope = np.abs(back(centre + step) - back(centre - step)) / (2 * np.where(step > 0, step, 1))
    return Summary(back(centre), slope * error, np.minimum(*ends), np.maximum(*ends))


def _through_parameters(
    fit: Approximation, rows: Rows, target: Target, centre: Floats, combine: Floats | None
) -> Floats:
    """Sum squared slopes along the principal axes. What moves along an undetermined one has no error."""
    covariance, undetermined = fit.outer_spread
    variances, axes = np.linalg.eigh(covariance)
    assert fit.point.sensitivity is not None
    sums, size = [], max(1, BATCH // max(_width(rows), centre.size))
    for weights, directions in ((variances.clip(0), axes.T), (np.ones(undetermined.shape[1]), undetermined.T)):
        total = np.zeros(_combined(combine, centre).shape)
        for start in range(0, len(weights), size):
            outer = STEP * directions[start : start + size]
            inner = outer @ fit.point.sensitivity.T
            values = fit.coordinates.values(fit.theta + fit.join(outer, inner))
            moved = target.function(
                values, rows.predictors(values, rows.effects(values, fit.split(fit.point.u + inner)))
            )
            total += np.tensordot(weights[start : start + size], (_combined(combine, moved - centre) / STEP) ** 2, 1)
        sums.append(total)
    return np.where(sums[1] > 1e-4 * sums[0], np.nan, sums[0])


def _through_effects(
    fit: Approximation, rows: Rows, target: Target, eta: Predictors, centre: Floats, combine: Floats | None
) -> Floats:
    layout, values = fit.marginal.layout, fit.values
    flat = {d: r for d, r in rows.regressions.items() if r.parameter.name in layout.flat.slices}
    slopes = {}
    for dpar in {*flat, *(each.dpar for reach in rows.reaches for each in reach.incidences)} & set(eta):
        step = 100 * STEP * float(np.median(rows.description.units[dpar]))
        up, down = (target.function(values, {**eta, dpar: eta[dpar] + sign * step}) for sign in (1, -1))
        slopes[dpar] = np.nan_to_num((up - down) / (2 * step))

    def placed(matrix: sparse.csr_array, first: int) -> sparse.csr_array:
        return sparse.csr_array((matrix.data, matrix.indices + first, matrix.indptr), shape=(rows.size, layout.size))

    variance = np.zeros(_combined(combine, centre).shape)
    for column in range(centre.shape[1]):
        chain = {dpar: sparse.diags_array(slope[:, column], format="csr") for dpar, slope in slopes.items()}
        whole = sparse.csr_array((rows.size, layout.size))
        for dpar, regression in flat.items():
            design = regression.design.sparse() @ sparse.csr_array(regression.parameter.basis)
            whole += placed(chain[dpar] @ design, layout.flat.slices[regression.parameter.name].start)
        for reach in () if rows.averaged else rows.reaches:
            incidences = [each for each in reach.incidences if each.dpar in chain]
            for field in reach.latent if incidences else ():
                scores = sum(chain[each.dpar] @ reach.score_slopes(field, values, each) for each in incidences)
                if reach.mode == "known":
                    whole += placed(scores @ reach.node_slopes(field, values), layout.nodes[field.name][0, 0])
                if field in reach.open_fields:
                    assert combine is None  # new levels may be correlated
                    variance[:, column] += scores**2 @ np.repeat(reach.open_variance(field, values), field.factor.rank)
        variance[:, column] += quadratic_forms(
            fit.point.factor, whole if combine is None else sparse.csr_array(combine) @ whole
        )
    return variance


def quadratic_forms(factor: Factor | BorderedFactor, matrix: sparse.csr_array) -> Floats:
    """The diagonal of A H^-1 A'. The selected inverse serves any row whose nodes H already joins, as a fitted row's."""
    pattern, count = factor.pattern, matrix.shape[0]
    forms, widths = np.zeros(count), np.diff(matrix.indptr)
    left = widths > 0
    if left.any():
        keys = pattern.rows * pattern.size + pattern.columns
        order = np.argsort(keys)
        keys, inverse = keys[order], factor.inverse()[order]
        narrow = np.flatnonzero(left & (widths**2 < pattern.storage))
        for rows in np.array_split(narrow, 1 + len(narrow) * widths[narrow].max(initial=0) ** 2 // BATCH):
            part = matrix[rows]
            at = padded(np.repeat(np.arange(len(rows)), widths[rows]), len(rows))
            node, weight = np.append(part.indices, 0).astype(np.int64)[at], np.append(part.data, 0.0)[at]
            i, j = node[:, :, None], node[:, None, :]
            wanted, products = (
                np.maximum(i, j) * pattern.size + np.minimum(i, j),
                weight[:, :, None] * weight[:, None, :],
            )
            place = np.searchsorted(keys, wanted).clip(max=len(keys) - 1)
            forms[rows] = (products * inverse[place]).sum(axis=(1, 2))
            left[rows] = ((keys[place] != wanted) & (products != 0)).any(axis=(1, 2))
    for rows in np.array_split(np.flatnonzero(left), 1 + np.count_nonzero(left) * pattern.size // BATCH):
        if len(rows):
            dense = matrix[rows].toarray().T
            forms[rows] = (dense * factor.solve(dense)).sum(axis=0)
    return forms
