"""The variance that each trait's own distribution adds on the link scale (Nakagawa, Johnson and Schielzeth 2017)."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np
from scipy import sparse

from drm.arrays import Floats
from drm.effects.parameters import Values
from drm.estimates import Estimates
from gllvm.cells import Cells

CHOICES = ("auto", "none", "full")
STEP = 1e-4


class LinkResidual:
    """A variance for each trait, as a function of the values.

    "auto" is the family's variance at the fitted values, which is 0 for normal traits; "full" gives those their
    sigma^2. Away from the estimates its log is linear in each dpar's mean over the trait's cells, which carries the
    uncertainty of the dispersions into intervals at the cost of one product.
    """

    def __init__(self, estimates: Estimates, cells: Cells, fixed_sd: Floats, choice: str) -> None:
        self.estimates, self.cells = estimates, cells
        self.variance = np.nan_to_num(fixed_sd**2) * (choice == "full")
        self.counted = np.where(cells.normal, np.isnan(fixed_sd) & (choice == "full"), choice != "none")
        for t in np.flatnonzero(self.counted).tolist():
            self.variance[t] = self._of_trait(t, {})

    def __call__(self, values: Values) -> Floats:
        if values is self.estimates.values:
            return self.variance
        changes = ((values[name] - self.estimates.values[name]) @ slopes for name, slopes in self._slopes.items())
        return self.variance * np.exp(sum(changes))

    @cached_property
    def _eta(self) -> dict[str, Floats]:
        return self.estimates.description.predictors(self.estimates.values, self.estimates.effects)

    @np.errstate(over="ignore")  # as in the mean of a row that a hurdle leaves out
    def _of_trait(self, t: int, shift: Mapping[str, float]) -> float:
        family, rows = self.cells.families[t], self.cells.rows[t]
        eta = {dpar: self._eta[dpar][rows] + shift.get(dpar, 0.0) for dpar in family.dpars}
        if self.cells.normal[t]:
            return float(np.exp(2 * eta["sigma"]).mean())
        return family.link_residual(eta, {column: self.cells.y[column][rows] for column in family.columns})

    @cached_property
    def _slopes(self) -> dict[str, Floats]:
        """Of each trait's log variance in the coefficients of each dpar."""
        code, found = self.cells.code, {}
        for dpar, regression in self.estimates.description.regressions.items():
            slope = np.zeros(len(self.variance))
            for t in np.flatnonzero(self.counted & self.cells.having(dpar) & (self.variance > 0)).tolist():
                slope[t] = np.log(self._of_trait(t, {dpar: STEP}) / self._of_trait(t, {dpar: -STEP})) / (2 * STEP)
            if slope.any() and regression.parameter.size:
                mean = sparse.csr_array(((slope / np.bincount(code))[code], (np.arange(len(code)), code)))
                found[regression.parameter.name] = (regression.design.sparse().T @ mean).toarray()
        return found
