"""Cross-validation. A fold is held out by giving its rows the weight 0, so trees, levels and bases stay as they are."""

from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy import special

from drm import parallel
from drm.arrays import Bools, Floats, Ints
from drm.description import Response
from drm.effects.regression import LeastSquares
from drm.errors import DataError
from drm.families import Family
from drm.families.continuous.gaussian import Normal
from drm.formula import Name
from drm.results import uncertainty
from drm.results.refitting import quietly, same_options
from drm.results.report import Report, Section
from drm.results.rows import Predictors, Rows, response_names
from drm.results.simulation import checked_count, observed

if TYPE_CHECKING:
    from drm.results.fit import Fit

DRAWS = 2000
CHUNK = 16_384  # one shape, so that a density compiles once


@cache
def _compiled(family: Family) -> Callable[..., Any]:
    import jax

    return jax.jit(family.log_density)


def _log_density(family: Family, y: Mapping[str, Floats], eta: Predictors) -> Floats:
    import jax

    shape = eta[family.locations[0]].shape
    size = int(np.prod(shape))
    parts = family.prepare(y), {name: eta[name] for name in family.predictors}
    chunks = [
        {k: np.resize(np.broadcast_to(x, shape), (-(-size // CHUNK), CHUNK)) for k, x in p.items()} for p in parts
    ]
    with jax.enable_x64(True):
        found = [
            np.asarray(_compiled(family)(*({k: x[at] for k, x in part.items()} for part in chunks)))
            for at in range(-(-size // CHUNK))
        ]
    return np.concatenate(found)[:size].reshape(shape)


def _score(response: Response, eta: Predictors) -> tuple[Floats, Floats]:
    """Each row's predictive mean and log density, from draws along the first axis."""
    family, y = response.family, response.y
    mean = family.expected(eta, y)
    if isinstance(family, Normal) and family.gaussian_in:  # exactly, since draws fail as the residual vanishes
        variance = family.variance(eta, y) + mean.var(axis=0)
        densities = -((y["y"] - mean.mean(axis=0)) ** 2 / variance + np.log(2 * np.pi * variance)) / 2
    else:
        densities = _log_density(family, y, eta)
    unordered = family.categorical and not family.cutpoints
    mean = mean.mean(axis=0).reshape(len(response.rows), -1) * (np.nan if unordered else 1)
    return mean, special.logsumexp(densities, axis=0) - np.log(len(densities))


def _without(fit: "Fit", held: Bools, seed: int) -> "Fit":
    model, description = copy(fit.model), fit.model.description
    weights = description.weights * ~held
    for dpar, regression in description.regressions.items() if fit.method in ("ml", "reml") else ():
        try:
            LeastSquares(dpar, regression.coding, regression.design, weights > 0).solve(0.0)
        except DataError as error:
            raise DataError(f"The other folds cannot estimate what this one needs. {error}") from None
    model.descriptions = tuple(replace(each, weights=weights) for each in fit.model.descriptions)
    model.description = model.descriptions[0]
    start = {} if fit.method == "nuts" else {"start": fit}
    return quietly(model.fit, fit.method, seed=seed, **start, **same_options(fit))


def _fold(fit: "Fit", fold: Ints, job: tuple[int, int]) -> tuple[Floats, Floats]:
    number, seed = job
    held, rng = fold == number, np.random.default_rng(seed)
    trained = _without(fit, held, seed)
    rows = Rows(trained, errors="known")
    batches = uncertainty.predictor_draws(trained.estimates, rows, uncertainty.draw_count(rows, DRAWS), rng)
    kept = {r: held[r.rows] for r in rows.responses if held[r.rows].any()}
    parts = [replace(r, rows=r.rows[own], y={k: y[own] for k, y in r.y.items()}) for r, own in kept.items()]
    drawn = [[part.predictors(eta, values) for part in parts] for values, eta in batches]
    mean, density = np.empty((rows.size, rows.responses[0].family.responses)), np.empty(rows.size)
    for part, own in zip(parts, zip(*drawn)):
        eta = {name: np.concatenate([batch[name] for batch in own]) for name in own[0]}
        mean[part.rows], density[part.rows] = _score(part, eta)
    return mean[held], density[held]


class CrossValidation:
    """`table` has each row's `fold`, its prediction from the other folds and its `log_density` under that prediction.

    `elpd` is their weighted sum, with the error `elpd_error`; higher is better. `failures` says why any fold is absent.
    """

    def __init__(self, fit: "Fit", fold: Ints, unit: Ints, outcomes: parallel.Outcomes) -> None:
        rows = Rows(fit, effects="population")
        y, weights, self.failures = observed(rows), rows.description.weights, outcomes.failures
        mean, density = np.full(y.shape, np.nan), np.full(rows.size, np.nan)
        for number, found in outcomes.results.items():
            mean[fold == number], density[fold == number] = found
        ends = [""] if y.shape[1] == 1 else [f"_{name}" for name in response_names(rows.responses[0], fit)]
        columns = {
            f"{kind}{end}": x[:, k] for k, end in enumerate(ends) for kind, x in (("observed", y), ("predicted", mean))
        }
        self.table = pd.DataFrame({"fold": fold, **columns, "log_density": density}, rows.index)
        sums = pd.Series(weights * density).groupby(unit).sum(min_count=1).dropna()
        self.elpd, self.elpd_error = float(sums.sum()), float(sums.std() * np.sqrt(len(sums)))
        squares = np.ma.masked_invalid((y - mean) ** 2)
        self.rmse = np.sqrt(np.ma.filled(np.ma.average(squares, 0, weights), np.nan)).squeeze()[()]

    def _report(self) -> Report:
        lines = [
            f"elpd {self.elpd:.2f} (error {self.elpd_error:.2f})",
            f"root mean squared error {np.round(self.rmse, 4)}",
        ]
        lines += [f"Fold {at} failed, and its rows are not counted. {why}" for at, why in self.failures.items()]
        return Report([Section(f"Cross-validation in {self.table['fold'].max() + 1} folds", remarks=lines)])

    def __repr__(self) -> str:
        return repr(self._report())

    def _repr_html_(self) -> str:
        return self._report()._repr_html_()


def cross_validate(
    fit: "Fit", folds: int = 10, by: str | None = None, seed: int | None = 0, n_jobs: int = 1, progress: bool = False
) -> CrossValidation:
    """Predict each of `folds` random sets of rows from a fit to the others. `by` holds out whole groups together.

    With as many folds as rows or groups, or more, each is left out in turn. One `seed` gives all models the same folds.

    >>> import drm
    >>> fit = drm.fit("body_mass_g ~ sex + (1 | species)", drm.datasets.penguins())
    >>> fit.cross_validate(5).elpd > fit.cross_validate(by="species").elpd
    True
    """
    table, rng = fit.estimates.description.table, np.random.default_rng(seed)
    unit = np.arange(len(table)) if by is None else table.grouping([Name(by)]).take(slice(None)).codes
    if unit.min() < 0 or unit.max() < 1:
        raise DataError(f"'{by}' must have two or more groups, and no missing value, in the rows that were fitted.")
    count = min(checked_count("folds", folds, 2), unit.max() + 1)
    fold = (rng.permutation(unit.max() + 1) % count)[unit]
    jobs = enumerate(rng.integers(2**31, size=count).tolist())
    outcomes = parallel.run(partial(_fold, fit, fold), jobs, n_jobs, progress, "Folds")
    outcomes.report("folds")
    return CrossValidation(fit, fold, unit, outcomes)
