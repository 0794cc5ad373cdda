"""Estimates of a quantity, with intervals when they are asked for."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

import drm
from drm.arrays import Floats
from drm.estimates import Draws, Quantity, Summary
from drm.quantities import Derived
from drm.results.bootstrap import Bootstrap
from drm.results.tables import checked_prob, choice, titled
from drm.results.uncertainty import summarise_draws

type Method = str | Bootstrap | None  # replicates that were made earlier serve any number of extractors

DRAWS, FEWEST_DRAWS = 4000, 250  # a large model takes the fewest
BATCH = 20_000_000  # the numbers that a batch of drawn effects may hold


@dataclass(frozen=True)
class Intervals:
    """What an extractor was asked for. Without a `method` there are estimates alone."""

    fit: drm.Fit
    method: str | None
    prob: float
    replicates: Bootstrap | None = None

    @classmethod
    def read(
        cls, fit: drm.Fit, conf_int: bool, method: Method, prob: float, options: Mapping, *others: str
    ) -> "Intervals":
        """Naming a `method` asks for intervals too. `others` are an extractor's own methods."""
        own, replicates = fit.estimates.interval_method, method if isinstance(method, Bootstrap) else None
        if isinstance(method, Bootstrap):
            method = "bootstrap"
        elif method in (None, "none"):
            method = own if conf_int else None
        else:
            choice("method", method, (own, *("profile", "bootstrap") * (own == "wald"), *others))
        if options and (method != "bootstrap" or replicates):
            raise TypeError(f"There is no argument '{min(options)}'. Only method='bootstrap' takes more, such as n=.")
        prob = checked_prob(prob)
        return cls(fit, method, prob, replicates or (fit.bootstrap(**options) if method == "bootstrap" else None))

    @np.errstate(invalid="ignore", divide="ignore")  # a share of no variance is missing
    def of(self, quantity: Quantity, support: str = "real") -> Summary:
        """`quantity` gives (..., numbers). `support` may also be "variance"."""
        estimates = self.fit.estimates
        if self.method is None:
            estimate = estimates.estimate(quantity)
            return Summary(estimate, *np.full((3, len(estimate)), np.nan))
        if support == "variance" and self.method in ("wald", "profile"):
            # A variance is flat at 0, where the delta method would call it certain; its SD is not.
            sd = self.of(lambda values: quantity(values) ** 0.5, "positive")
            return Summary(sd.estimate**2, 2 * sd.estimate * sd.std_error, sd.lower**2, sd.upper**2)
        support, count = support.replace("variance", "positive"), np.shape(quantity(estimates.values))[-1]
        derived = Derived(quantity, [str(at) for at in range(count)], support)
        if self.replicates:
            return self.replicates.summarise(derived, self.prob)
        summary = estimates.summarise(quantity, self.prob, support)
        if self.method == "profile":
            found = self.fit.confint(derived, method="profile", prob=self.prob)
            return summary._replace(lower=found["lower"].to_numpy(), upper=found["upper"].to_numpy())
        return summary

    def of_draws(self, function: Callable[[Draws], Floats], at_mode: Callable[[], Floats]) -> Summary:
        """For a function of the random effects too: over the posterior, or over draws from its approximation."""
        estimates = self.fit.estimates
        if estimates.interval_method == "posterior":
            return summarise_draws(function(estimates.sample), self.prob)  # type: ignore[attr-defined]
        estimate = at_mode()
        error = np.full(estimate.shape, np.nan)
        if self.method is not None:
            batch, rng = int(np.clip(BATCH // estimates.description.size, 1, DRAWS)), np.random.default_rng(0)
            batches = (estimates.draws(batch, rng) for _ in range(min(DRAWS // batch, FEWEST_DRAWS // batch + 1)))
            squares = [((function(draws) - estimate) ** 2).mean(axis=0) for draws in batches]
            error = np.sqrt(np.mean(squares, axis=0))
        half = special.ndtri((1 + self.prob) / 2) * error
        return Summary(estimate, error, estimate - half, estimate + half)

    def table(self, labels: Mapping[str, Sequence[Any]], summary: Summary) -> pd.DataFrame:
        """A row for each number."""
        assert self.method is not None
        numbers = {name: np.ravel(values) for name, values in summary._asdict().items()}
        return titled(pd.DataFrame({**labels, **numbers}), self.method, self.prob)

    def series(self, name: str, labels: pd.Index, summary: Summary) -> Any:
        """The estimates as a Series; or, with intervals, a row for each."""
        if self.method is None:
            return pd.Series(summary.estimate, labels, name=name)
        return self.table({str(labels.name): labels}, summary)

    def matrix(self, rows: pd.Index, columns: pd.Index, summary: Summary) -> pd.DataFrame:
        """The estimates as a matrix; or, with intervals, a row for each of its entries."""
        if self.method is None:
            return pd.DataFrame(summary.estimate.reshape(len(rows), len(columns)), rows, columns)
        labels = {str(rows.name): rows.repeat(len(columns)), str(columns.name): np.tile(columns, len(rows))}
        return self.table(labels, summary)


def flat(matrix: Floats) -> Floats:
    """The last two axes as one."""
    return matrix.reshape(*matrix.shape[:-2], -1)
