"""The parametric bootstrap: simulate from the fit, random effects included, and fit again."""

from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from drm import parallel
from drm.arrays import Floats
from drm.description import Response
from drm.estimates import Estimates, Summary
from drm.laplace.approximation import Approximation
from drm.laplace.marginal import Point
from drm.laplace.newton import maximise
from drm.quantities import Derived
from drm.results.rows import Rows
from drm.results.selection import full_name, select
from drm.results.simulation import checked_count, observed, replicate, response_keys

if TYPE_CHECKING:
    from drm.results.fit import Fit

TOLERANCE = 1e-5  # a Newton decrement: within 0.003 standard errors of the maximum


def at_a_maximum(estimates: Estimates, what: str) -> Approximation:
    if not isinstance(estimates, Approximation):
        raise ValueError(f"{what} is for a fit by ML, REML or MAP. Under NUTS, the posterior draws take its place.")
    return estimates


class Refitter:
    """Fits a model to responses other than its own, without laying it out again."""

    def __init__(self, fit: "Fit") -> None:
        self.fit = fit

    def __reduce__(self) -> tuple[type, tuple["Fit"]]:
        return type(self), (self.fit,)

    @cached_property
    def estimates(self) -> Approximation:
        return at_a_maximum(self.fit.estimates, "The bootstrap")

    @cached_property
    def rows(self) -> Rows:
        return Rows(self.fit, effects="new", errors="new")

    @cached_property
    def _gaps(self) -> Floats:
        return 0 * observed(self.rows)

    @cached_property
    def start(self) -> Floats:
        """The estimates, but a parameter that has run to a limit starts inside, where there is a slope to follow."""
        covariance, undetermined = self.estimates.outer_spread
        loose = (covariance.diagonal() > 9) | (np.abs(undetermined).max(axis=1, initial=0) > 0.05)
        return np.where(loose, self.estimates.point.theta.clip(-1, 1), self.estimates.point.theta)

    def simulate(self, seed: np.random.SeedSequence) -> Floats:
        """Responses, which are missing where the observed ones are."""
        return replicate(self.rows, self.estimates, np.random.default_rng(seed)) + self._gaps

    def responses(self, y: Floats) -> list[Response]:
        responses = self.estimates.description.responses
        return [replace(r, y={**r.y, **dict(zip(response_keys(r), y[r.rows].T))}) for r in responses]

    def climb(self, y: Floats) -> Point:
        marginal = self.estimates.marginal.with_responses(self.responses(y))
        if (point := marginal.at(self.start, accuracy=1e-4)) is None:
            raise FloatingPointError("the likelihood is not finite at the start")
        climb = maximise(marginal, point, TOLERANCE)
        if not climb.converged:
            raise FloatingPointError("the fit did not converge")
        return climb.point

    def __call__(self, seed: np.random.SeedSequence) -> Floats:
        """The working parameters of one replicate."""
        point = self.climb(self.simulate(seed))
        return self.estimates.join(point.theta, point.u)


class Bootstrap:
    """The replicates of a parametric bootstrap. `failures` holds, by number, why any of them failed."""

    def __init__(self, fit: "Fit", outcomes: parallel.Outcomes) -> None:
        self.fit, self.failures, self.numbers = fit, outcomes.failures, list(outcomes.results)
        self.values = fit.estimates.description.coordinates.values(np.array(list(outcomes.results.values())))

    def __repr__(self) -> str:
        return f"Parametric bootstrap of {len(self.numbers):,} replicates; {len(self.failures):,} more failed"

    @np.errstate(all="ignore")
    def _draws(self, derived: Derived) -> Floats:
        size = max(1, 20_000 // self.fit.estimates.description.coordinates.size)
        parts = ({k: x[at : at + size] for k, x in self.values.items()} for at in range(0, len(self.numbers), size))
        return np.concatenate([derived.function(part) for part in parts])

    def draws(self, parameters: Any = None) -> pd.DataFrame:
        """A row for each replicate and a column for each of the `parameters`, which are given as in `confint`."""
        chosen = select(self.fit, parameters)
        columns = [full_name(name, label) for name, derived in chosen for label in derived.labels]
        return pd.DataFrame(np.hstack([self._draws(derived) for _, derived in chosen]), self.numbers, columns)

    def summarise(self, derived: Derived, prob: float) -> Summary:
        draws = self._draws(derived)
        lower, upper = np.nanquantile(draws, [(1 - prob) / 2, (1 + prob) / 2], axis=0, method="weibull")
        return Summary(self.fit.estimates.estimate(derived.function), np.nanstd(draws, axis=0, ddof=1), lower, upper)

    def confint(self, parameters: Any = None, prob: float = 0.95) -> pd.DataFrame:
        """Percentile intervals from these replicates."""
        return self.fit.confint(parameters, self, prob)


def bootstrap(fit: "Fit", n: int = 1000, seed: int | None = 0, n_jobs: int = 1, progress: bool = False) -> Bootstrap:
    """Fit the model again to `n` sets of responses simulated from it, on `n_jobs` workers.

    >>> import drm
    >>> fit = drm.fit("body_mass_g ~ sex + (1 | species)", drm.datasets.penguins())
    >>> fit.bootstrap(20).draws("b_mu").shape
    (20, 2)
    """
    at_a_maximum(fit.estimates, "The bootstrap")
    seeds = np.random.SeedSequence(seed).spawn(checked_count("n", n, 2))
    outcomes = parallel.run(Refitter(fit), seeds, n_jobs, progress, "Bootstrap")
    outcomes.report("bootstrap replicates")
    return Bootstrap(fit, outcomes)
