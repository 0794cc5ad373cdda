"""A fixed linear predictor, X beta + offset: for a dpar over the rows, or for an SD or correlation over the levels."""

from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
from scipy.linalg import lapack

from drm.arrays import Array, Bools, Floats
from drm.effects.parameters import Parameter, Values
from drm.effects.scaling import centre, column_sizes, cross_products
from drm.errors import DataError, listing
from drm.formula import Design, Table

MAX_COEFFICIENTS = 16_000  # with more, the Hessian alone would pass its limit of memory


class Coder(Protocol):
    """What builds the same columns for any rows, as `drm.formula.Coding` does."""

    @property
    def names(self) -> tuple[str, ...]: ...

    def design(self, table: Table) -> Design: ...


def combine(design: Design, coefficients: Array) -> Array:
    """X b, for coefficients with any leading axes, in NumPy or JAX."""
    if design.columns <= 4 * design.index.shape[1]:
        return coefficients @ design.dense().T
    return (coefficients[..., design.index] * design.value).sum(-1)


@dataclass(frozen=True, eq=False)
class Regression:
    label: str  # a dpar, or the left side of its formula, such as "sd(site)"
    coding: Coder
    design: Design
    parameter: Parameter
    working: Design  # the same predictor in terms of the working coefficients

    def predictor(self, values: Values) -> Array:
        return combine(self.design, values[self.parameter.name]) + self.design.offset

    def on(self, table: Table) -> "Regression":
        """The same regression for other rows."""
        design = self.coding.design(table)
        return replace(self, design=design, working=design)


class LeastSquares:
    """A design of full rank, ready to give starting values."""

    def __init__(self, label: str, coding: Coder, design: Design, informative: Bools | None = None) -> None:
        """`informative` marks the rows that say something about this predictor, if only some do."""
        if design.columns > MAX_COEFFICIENTS:
            raise DataError(
                f"The formula for {label} has {design.columns:,} coefficients, over the limit of "
                f"{MAX_COEFFICIENTS:,}. A factor with that many levels belongs in a random effect, such as (1 | g)."
            )
        self.label, self.coding, self.design = label, coding, design
        self.centred, self.basis = centre(design)
        self.rows = slice(None) if informative is None or informative.all() else np.flatnonzero(informative)
        self.used = self.centred if isinstance(self.rows, slice) else self.centred.take(self.rows)

    def solve(self, target: Floats | float) -> Floats:
        """The coefficients of the centred columns that come nearest to `target`."""
        response = (target - self.design.offset)[self.rows]
        gram, moment = cross_products(self.used, response)
        if not len(gram):
            return moment
        # A column is aliased when next to nothing is left of it, after centring or after the columns before it.
        whole = np.bincount(self.design.index.ravel() + 1, self.design.value.ravel() ** 2, len(gram) + 1)[1:]
        root, failed = lapack.dpotrf(gram, lower=True)
        left = root.diagonal()[: failed - 1 if failed else None] ** 2
        lost = np.flatnonzero(left <= np.maximum(1e-11 * gram.diagonal(), 1e-24 * whole)[: len(left)])
        if len(lost) or failed:
            raise self._aliased(int(lost[0]) if len(lost) else failed - 1, gram, whole)
        return lapack.dpotrs(root, moment, lower=True)[0]

    def fitted(self, coefficients: Floats) -> Floats:
        return combine(self.centred, coefficients) + self.design.offset

    def regression(self, name: str, coefficients: Floats, unit: Floats) -> Regression:
        """The regression that starts at `coefficients`, where a step of 1 moves each row by about its `unit`."""
        scale = 1 / column_sizes(self.centred, unit)
        parameter = Parameter(
            name, "b", self.coding.names, "real", self.basis @ coefficients, self.basis * scale, scale
        )
        value = self.centred.value * np.append(scale, 0.0)[self.centred.index]
        working = replace(self.centred, value=value, offset=self.fitted(coefficients))
        return Regression(self.label, self.coding, self.design, parameter, working)

    def _aliased(self, column: int, gram: Floats, whole: Floats) -> DataError:
        names, rows = self.coding.names, len(self.used.index)
        if len(names) > rows:
            return DataError(
                f"The formula for {self.label} has {len(names)} coefficients but only {rows} rows to estimate them "
                "from. Remove terms, or make a factor a random effect."
            )
        null = np.zeros(len(gram))
        null[column] = 1
        null[:column] = -np.linalg.lstsq(gram[:column, :column], gram[:column, column])[0]
        share = np.abs(self.basis @ null) * np.sqrt(whole)
        involved = np.flatnonzero(share > 1e-6 * share.max())
        last = involved[-1] if len(involved) else column
        others = listing(names[j] for j in involved[:-1])
        reason = f"is aliased: it is a linear combination of {others}" if others else "is zero in every row used"
        return DataError(
            f"In the formula for {self.label}, the column '{names[last]}' {reason}, so its coefficient cannot be "
            "estimated. Remove that term, or one that it repeats."
        )
