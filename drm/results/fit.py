"""One class for the result of every method."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from drm.estimates import Draws, Estimates
from drm.results import tables
from drm.results.report import Section


class Fit:
    """A fitted model. Estimates are maxima or posterior medians, and intervals follow the method."""

    def __init__(self, model: Any, estimates: Estimates, others: Sequence[Estimates] = ()) -> None:
        self.model, self.estimates, self._others = model, estimates, others
        self.method, self.loglik, self.converged = estimates.method, estimates.loglik, estimates.converged
        self.df, self.nobs = estimates.description.df, estimates.description.size
        self.aic, self.bic = 2 * (self.df - self.loglik), float(np.log(self.nobs) * self.df - 2 * self.loglik)

    @property
    def optima(self) -> list[Self]:
        """A fit for each distinct maximum that the starts found, best first."""
        return [self, *(type(self)(self.model, estimates) for estimates in self._others)]

    def coef_table(self, prob: float = 0.95) -> pd.DataFrame:
        return tables.coef_table(self.estimates, prob)

    def sds(self, prob: float = 0.95) -> pd.DataFrame:
        return tables.sds(self.estimates, prob)

    def corpairs(self, level: str | None = None, prob: float = 0.95) -> pd.DataFrame:
        return tables.corpairs(self.estimates, prob)

    @cached_property
    def idata(self) -> Any:
        from drm.results.idata import to_idata

        return to_idata(self)

    def posterior_variables(self, draws: Draws) -> dict[str, Any]:
        return {}

    def extra_sections(self) -> list[Section]:
        return []
