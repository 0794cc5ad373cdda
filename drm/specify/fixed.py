"""The fixed part of each dpar, with starting values and the units that later steps measure everything in."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from drm.arrays import Floats, Ints
from drm.description import Response
from drm.effects.regression import Coder, LeastSquares, Regression
from drm.errors import DataError
from drm.formula import Coding, Design, Table, Terms
from drm.formula.factors import rows_by_code

OTHER_UNIT = 0.6  # random effects are usually smaller in a scale or shape than in a location


@dataclass(frozen=True)
class WithoutIntercept:
    """The columns of a coding after its intercept, whose place the cutpoints of an ordinal family take."""

    coding: Coding

    @property
    def names(self) -> tuple[str, ...]:
        return self.coding.names[1:]

    def design(self, table: Table) -> Design:
        whole = self.coding.design(table)
        return Design(
            np.maximum(whole.index[:, 1:] - 1, -1), whole.value[:, 1:].copy(), whole.columns - 1, whole.offset
        )

    @classmethod
    def learn(cls, dpar: str, terms: Terms, table: Table) -> "WithoutIntercept":
        coding = Coding.learn(replace(terms, intercept=True), table)
        LeastSquares(dpar, coding, coding.design(table)).solve(0.0)  # nothing may be aliased with the cutpoints
        return cls(coding)


def fit_fixed_parts(
    codings: Mapping[str, Coder],
    responses: Sequence[Response],
    table: Table,
    weights: Floats,
    random: Collection[str],
    strata: Ints | None = None,
) -> tuple[dict[str, Regression], dict[str, Floats]]:
    """A regression for each coded dpar, started by least squares, and every dpar's unit in each row.

    The unit of a location in the response's units is the SD of its residuals, within each of the `strata` (traits).
    `random` names the dpars with random effects, which will take some of that variation from the scale.
    """
    size = len(table)
    strata = np.zeros(size, int) if strata is None else strata
    targets: dict[str, Floats] = {}
    units: dict[str, Floats] = {}
    for response in responses:
        family = response.family
        for dpar in family.dpars:
            if dpar not in targets:
                targets[dpar], units[dpar] = np.full(size, np.nan), np.ones(size)
            units[dpar][response.rows] = 1.0 if dpar in family.locations else OTHER_UNIT
        for own in rows_by_code(strata[response.rows]):
            start = family.start({column: values[own] for column, values in response.y.items()})
            if family.cutpoints and (response.cutpoints is None or response.cutpoints.support != "ordered"):
                start["mu"] = start["mu"] - start["cutpoints"][0]
            for dpar in family.dpars:
                targets[dpar][response.rows[own]] = start[dpar]

    regressions = {}
    locations = {dpar for response in responses for dpar in response.family.locations}
    for dpar in sorted(codings, key=lambda dpar: dpar not in locations):
        coding, target = codings[dpar], targets[dpar]
        squares = LeastSquares(dpar, coding, coding.design(table), ~np.isnan(target) & (weights > 0))
        coefficients = squares.solve(target)
        for response in responses:
            if dpar in response.family.in_response_units:
                rows = response.rows
                unit = units[dpar][rows] = _spread(
                    response, dpar, target[rows], squares.fitted(coefficients)[rows], strata[rows]
                )
                for scale in (scale for scale, location in response.family.scale_of.items() if location == dpar):
                    targets[scale][rows] = np.log(unit * (0.8 if dpar in random else 1.0))
        regressions[dpar] = squares.regression(f"b_{dpar}", coefficients, units[dpar])
    return {dpar: regressions[dpar] for dpar in codings}, units


def _spread(response: Response, dpar: str, target: Floats, fitted: Floats, strata: Ints) -> Floats:
    """The root mean square of the residuals, or of the known errors if they are larger, in each row's stratum."""
    known = response.y.get(f"known{dpar.removeprefix('mu')}", 0.0)
    present = ~np.isnan(target)
    counts = np.maximum(np.bincount(strata, present), 1)
    residual, error, size = (
        np.sqrt(np.bincount(strata, np.where(present, squares, 0)) / counts)
        for squares in ((target - fitted) ** 2, known, target**2)
    )
    spread = np.maximum(residual, error)
    varies = spread > 1e-13 * size
    if not (varies.any() and np.isfinite(spread).all()):
        problem = "is constant, or its predictors fit it exactly" if np.isfinite(spread).all() else "overflows"
        raise DataError(f"The response '{response.name}' {problem}, so no variation is left to estimate.")
    return np.where(varies, spread, np.median(spread[varies]))[strata]
