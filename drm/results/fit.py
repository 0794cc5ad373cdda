"""One class for the result of every method. Most of its methods are functions of a fit, in their own modules."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from drm import quantities
from drm.estimates import Draws, Estimates
from drm.formula import Name
from drm.laplace.quadrature import laplace_error
from drm.plots import curves, diagnostics, forests
from drm.quantities import Derived
from drm.results import checks, components, dispersion, grids, intervals, prediction, refitting, saving, tables
from drm.results.bootstrap import at_a_maximum, bootstrap
from drm.results.imputation import impute
from drm.results.ranef import ranef
from drm.results.report import Report, Section
from drm.results.residuals import residuals
from drm.results.satterthwaite import restricted
from drm.results.simulation import simulate
from drm.results.summary import heading, summary
from drm.results.validation import cross_validate


class Fit:
    """A fitted model. Estimates are maxima or posterior medians, and intervals follow the method.

    >>> import drm
    >>> fit = drm.fit("body_mass_g ~ sex + (1 | species)", drm.datasets.penguins())
    >>> fit.method, fit.nobs, fit.df, fit.converged
    ('ml', 333, 4, True)
    """

    def __init__(self, model: Any, estimates: Estimates, others: Sequence[Estimates] = ()) -> None:
        self.model, self.estimates, self._others = model, estimates, others
        self.method, self.df, self.nobs = estimates.method, estimates.description.df, estimates.description.size

    def __reduce__(self) -> tuple:
        return saving.reduce(self)

    def __repr__(self) -> str:
        return repr(Report([heading(self)]))

    def _repr_html_(self) -> str:
        return Report([heading(self)])._repr_html_()

    @property
    def converged(self) -> bool:
        """Whether the search ended at a proper maximum, or the chains mixed.

        >>> import drm
        >>> drm.fit("body_mass_g ~ sex + (1 | species)", drm.datasets.penguins()).converged
        True
        """
        return self.estimates.converged

    @property
    def loglik(self) -> float:
        """The marginal log-likelihood at the estimates; under REML, the restricted one.

        >>> import drm
        >>> fit = drm.fit("body_mass_g ~ sex + (1 | species)", drm.datasets.penguins())
        >>> round(fit.loglik, 1)
        -2398.4
        """
        return self.estimates.loglik

    @property
    def aic(self) -> float:
        """2 df - 2 loglik.

        >>> import drm
        >>> fit = drm.fit("body_mass_g ~ sex + (1 | species)", drm.datasets.penguins())
        >>> round(fit.aic, 1)
        4804.9
        """
        return 2 * (self.df - self.loglik)

    @property
    def aicc(self) -> float:
        """AIC with the correction for small samples.

        >>> import drm
        >>> fit = drm.fit("body_mass_g ~ sex + (1 | species)", drm.datasets.penguins())
        >>> round(fit.aicc - fit.aic, 2)
        0.12
        """
        spare = self.nobs - self.df - 1
        return self.aic + 2 * self.df * (self.df + 1) / spare if spare > 0 else np.inf

    @property
    def bic(self) -> float:
        """log(nobs) df - 2 loglik.

        >>> import drm
        >>> fit = drm.fit("body_mass_g ~ sex + (1 | species)", drm.datasets.penguins())
        >>> round(fit.bic, 1)
        4820.1
        """
        return float(np.log(self.nobs) * self.df - 2 * self.loglik)

    @property
    def optima(self) -> list[Self]:
        """A fit for each distinct maximum that the starts found, best first.

        >>> import drm
        >>> len(drm.fit("body_mass_g ~ sex + (1 | species)", drm.datasets.penguins(), starts=5).optima)
        1
        """
        return [self, *(type(self)(self.model, estimates) for estimates in self._others)]

    @property
    def dropped(self) -> pd.Index:
        """The labels of the rows (or cells) that missing values left out.

        >>> import drm
        >>> drm.fit("body_mass_g ~ species", drm.datasets.penguins()).dropped.tolist()
        [3, 271]
        """
        return self.estimates.description.table.left_out

    @cached_property
    def restricted(self) -> Estimates:
        """The estimates that default intervals come from: REML's for an ML fit that has variances, and else its own."""
        return restricted(self.estimates)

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
    prediction_grid = grids.prediction_grid
    marginal_means = grids.marginal_means
    contrasts = grids.contrasts
    check = checks.check
    dispersion_test = dispersion.dispersion_test
    zeros_test = dispersion.zeros_test
    refit = refitting.refit
    refit_over = refitting.refit_over
    cross_validate = cross_validate
    save = saving.save
    plot_parameter = curves.plot_parameter
    plot_profile = curves.plot_profile
    plot_coefficients = forests.plot_coefficients
    plot_ranef = forests.plot_ranef
    plot_forest = forests.plot_forest
    plot_funnel = forests.plot_funnel
    plot_residuals = diagnostics.plot_residuals

    def laplace_error(self, points: int = 15) -> float:
        """Laplace's log-likelihood less that of adaptive quadrature with so many points, at these estimates.

        >>> import drm
        >>> data = {"n": [0, 1, 4, 6, 0, 0, 2, 3], "site": list("aabbccdd")}
        >>> round(drm.fit("n ~ 1 + (1 | site)", data, family="poisson").laplace_error(), 2)
        -0.01
        """
        estimates = at_a_maximum(self.estimates, "laplace_error()")
        return float(laplace_error(estimates.marginal, estimates.point, points))

    @cached_property
    def idata(self) -> Any:
        """The ArviZ result. Under the Laplace methods it holds draws from the normal approximation.

        >>> import drm
        >>> fit = drm.fit("body_mass_g ~ sex + (1 | species)", drm.datasets.penguins())
        >>> fit.idata.posterior["b_mu"].shape
        (4, 250, 2)
        """
        return self.to_idata()

    def to_idata(self, **options: Any) -> Any:
        """A new ArviZ result, with the options of `drm.results.idata.to_idata`.

        >>> import drm
        >>> fit = drm.fit("body_mass_g ~ sex + (1 | species)", drm.datasets.penguins())
        >>> fit.to_idata(draws=200).posterior["b_mu"].shape
        (4, 50, 2)
        """
        from drm.results.idata import to_idata

        return to_idata(self, **options)

    def loo(self, *args: Any, **options: Any) -> Any:
        """ArviZ's leave-one-out estimate of predictive accuracy, with the options of `drm.results.loo.loo`.

        >>> import drm
        >>> int(drm.fit("body_mass_g ~ sex + species", drm.datasets.penguins(), method="map").loo().n_data_points)
        333
        """
        from drm.results.loo import loo

        return loo(self, *args, **options)

    def pareto_k(self, *args: Any, **options: Any) -> float:
        """How well the normal approximation stands for the posterior: below 0.7 is good.

        >>> import drm
        >>> drm.fit("body_mass_g ~ sex", drm.datasets.penguins(), method="map").pareto_k() < 0.5
        True
        """
        from drm.results.loo import pareto_k

        return pareto_k(self, *args, **options)

    # What a subclass may extend.

    @property
    def stratum(self) -> Name | None:
        """The column that says which of several stacked responses a row belongs to."""
        return Name(self.model.trait) if hasattr(self.model, "trait") else None

    def named_quantities(self) -> dict[str, Derived]:
        """Everything that `confint`, `profile` and `bootstrap` know by name.

        >>> import drm
        >>> fit = drm.fit("body_mass_g ~ sex + (1 | species)", drm.datasets.penguins())
        >>> list(fit.named_quantities())[:4]
        ['b_mu', 'b_sigma', 'sigma', 'sd_species']
        """
        return quantities.parameters(self.estimates.description) | components.shares(self)

    def posterior_variables(self, draws: Draws) -> dict[str, Any]:
        """More variables for `idata`."""
        return {}

    def extra_sections(self) -> list[Section]:
        """More sections for `summary`."""
        return []
