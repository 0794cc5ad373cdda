"""One class for the result of every method. Most of its methods are functions of a fit, written in their own modules."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from drm.estimates import Draws, Estimates
from drm.formula import Name
from drm.results import components, intervals, prediction, quantities, tables
from drm.results.bootstrap import bootstrap
from drm.results.imputation import impute
from drm.results.quantities import Derived
from drm.results.ranef import ranef
from drm.results.report import Report, Section
from drm.results.residuals import residuals
from drm.results.simulation import simulate
from drm.results.summary import heading, summary


class Fit:
    """A fitted model. Estimates are maxima or posterior medians, and intervals follow the method.

    >>> import drm
    >>> fit = drm.fit("body_mass_g ~ sex + (1 | species)", drm.datasets.penguins())
    >>> fit.method, fit.nobs, fit.df, fit.converged
    ('ml', 333, 4, True)
    """

    def __init__(self, model: Any, estimates: Estimates, others: Sequence[Estimates] = ()) -> None:
        self.model, self.estimates, self._others = model, estimates, others
        self.method, self.converged = estimates.method, estimates.converged
        self.df, self.nobs = estimates.description.df, estimates.description.size

    def __repr__(self) -> str:
        return repr(Report([heading(self)]))

    def _repr_html_(self) -> str:
        return Report([heading(self)])._repr_html_()

    @property
    def loglik(self) -> float:
        """The marginal log-likelihood at the estimates; under REML, the restricted one."""
        return self.estimates.loglik

    @property
    def aic(self) -> float:
        """2 df - 2 loglik."""
        return 2 * (self.df - self.loglik)

    @property
    def bic(self) -> float:
        """log(nobs) df - 2 loglik."""
        return float(np.log(self.nobs) * self.df - 2 * self.loglik)

    @property
    def optima(self) -> list[Self]:
        """A fit for each distinct maximum that the starts found, best first."""
        return [self, *(type(self)(self.model, estimates) for estimates in self._others)]

    @property
    def dropped(self) -> pd.Index:
        """The labels of the rows (or cells) that missing values left out."""
        return self.estimates.description.table.left_out

    summary = summary
    coef = tables.coef
    vcov = tables.vcov
    coef_table = tables.coef_table
    sds = tables.sds
    corpairs = tables.corpairs
    ranef = ranef
    fitted = prediction.fitted
    sigma = prediction.sigma
    rho12 = prediction.rho12
    weights = prediction.weights
    residuals = residuals
    predict = prediction.predict
    predict_parameters = prediction.predict_parameters
    impute = impute
    simulate = simulate
    confint = intervals.confint
    profile = intervals.profile
    bootstrap = bootstrap
    r2 = components.r2
    repeatability = components.repeatability
    heritability = components.heritability
    phylo_signal = components.phylo_signal

    @cached_property
    def idata(self) -> Any:
        """The ArviZ result. Under the Laplace methods it holds draws from the normal approximation."""
        return self.to_idata()

    def to_idata(self, **options: Any) -> Any:
        """A new ArviZ result, with the options of `drm.results.idata.to_idata`."""
        from drm.results.idata import to_idata

        return to_idata(self, **options)

    def loo(self, *args: Any, **options: Any) -> Any:
        """ArviZ's leave-one-out estimate of predictive accuracy, with the options of `drm.results.loo.loo`."""
        from drm.results.loo import loo

        return loo(self, *args, **options)

    def pareto_k(self, *args: Any, **options: Any) -> float:
        """How well the normal approximation stands for the posterior: below 0.7 is good."""
        from drm.results.loo import pareto_k

        return pareto_k(self, *args, **options)

    # What a subclass may extend.

    @property
    def stratum(self) -> Name | None:
        """The column that says which of several stacked responses a row belongs to."""
        return Name(self.model.trait) if hasattr(self.model, "trait") else None

    def named_quantities(self) -> dict[str, Derived]:
        """Everything that `confint`, `profile` and `bootstrap` know by name."""
        return quantities.parameters(self.estimates.description) | components.shares(self)

    def posterior_variables(self, draws: Draws) -> dict[str, Any]:
        """More variables for `idata`."""
        return {}

    def extra_sections(self) -> list[Section]:
        """More sections for `summary`."""
        return []
