"""Confidence intervals by Wald's, Satterthwaite's, the profile's or the bootstrap's method."""

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy import special

from drm.arrays import Floats
from drm.laplace.approximation import Approximation
from drm.laplace.fitting import fit_laplace
from drm.quantities import Derived
from drm.results.bootstrap import Bootstrap, at_a_maximum, bootstrap
from drm.results.profile import Profile
from drm.results.satterthwaite import dpars_with_df, method_name, student
from drm.results.selection import element, full_name, select
from drm.results.simulation import checked_count
from drm.results.tables import checked_prob, choice

if TYPE_CHECKING:
    from drm.results.fit import Fit

METHODS = ("wald", "satterthwaite", "profile", "bootstrap")
HESSIANS = 25  # what the two limits of a profile usually take
BUDGET, MOST_PROFILES = 1.5e10, 40  # past so many rough nanoseconds or profiles, the default is Wald's interval


class Intervals:
    """Each method gives the columns `lower`, `upper` and `method` for one quantity, and perhaps `df`.

    With `best`, the errors and profiles of an ML fit are those of REML.
    """

    def __init__(self, fit: "Fit", prob: float, best: bool = False) -> None:
        self.fit, self.estimates, self.prob, self.best = fit, fit.estimates, prob, best
        regressions = self.estimates.description.regressions
        self.with_df = {regressions[dpar].parameter.name for dpar in dpars_with_df(self.estimates)}
        self.lower_limits: dict[str, float] = {}  # of the profiles so far

    @property
    def basis(self) -> Approximation:
        return at_a_maximum(self.fit.restricted if self.best else self.estimates, "A profile")

    @cached_property
    def _by_ml(self) -> Approximation:
        if self.estimates.method == "ml":
            return at_a_maximum(self.estimates, "A profile")
        return fit_laplace(self.fit.model.description, "ml", start=self.estimates)[0]

    def defaults(self, chosen: list[tuple[str, Derived]]) -> list[str]:
        if not isinstance(self.estimates, Approximation) or self.estimates.method == "map":
            return ["wald"] * len(chosen)
        count = sum(len(derived.labels) for _, derived in chosen if derived.coefficients not in self.with_df)
        cost = count * HESSIANS * self.estimates.marginal.gradient_cost * self.estimates.marginal.hessian_cost
        others = "profile" if cost < BUDGET and count <= MOST_PROFILES else "wald"
        return ["satterthwaite" if derived.coefficients in self.with_df else others for _, derived in chosen]

    def wald(self, derived: Derived) -> dict[str, Any]:
        found = self.estimates.summarise(derived.function, self.prob, derived.support)
        return {"lower": found.lower, "upper": found.upper, "method": self.estimates.interval_method}

    def satterthwaite(self, derived: Derived) -> dict[str, Any]:
        if (name := derived.coefficients) is None or name not in self.with_df:
            return self.wald(derived)
        error, df = student(self.basis, name, derived.function({name: np.eye(len(self.estimates.values[name]))}).T)
        centre, half = self.estimates.estimate(derived.function), error * special.stdtrit(df, (1 + self.prob) / 2)
        method = method_name("satterthwaite", self.basis, self.estimates)
        return {"lower": centre - half, "upper": centre + half, "method": method, "df": df}

    def profiler(self, derived: Derived, at: int) -> Profile:
        """REML has integrated the coefficients away, so whatever depends on them is profiled under ML."""
        found = Profile(self.basis, element(derived, at), derived.support)
        return found if found.is_defined else Profile(self._by_ml, element(derived, at), derived.support)

    def _limits(self, derived: Derived, at: int) -> tuple[float, float, str]:
        # Where an SD may be 0, any correlation with it is possible: the likelihood tends to one value whatever that is.
        sds = derived.scales[derived.labels[at]] if derived.scales else ()
        if any(self._lower_limit(sd) == 0 for sd in sds):
            return -1.0, 1.0, method_name("profile", self.basis, self.estimates)
        found = self.profiler(derived, at)
        return *found.interval(self.prob), method_name("profile", found.fit, self.estimates)

    def _lower_limit(self, sd: str) -> float:
        if sd not in self.lower_limits:
            self.lower_limits[sd] = self.profiler(select(self.fit, sd)[0][1], 0).limit(-1, self.prob)
        return self.lower_limits[sd]

    def profile(self, derived: Derived) -> dict[str, Any]:
        rows = [self._limits(derived, at) for at in range(len(derived.labels))]
        return dict(zip(("lower", "upper", "method"), zip(*rows)))


def confint(
    fit: "Fit",
    parameters: Any = None,
    method: "str | Bootstrap | None" = None,
    prob: float = 0.95,
    *,
    support: str = "real",
    **options: Any,
) -> pd.DataFrame:
    """Intervals for coefficients, SDs, correlations and derived quantities, on their natural scales.

    `parameters` is a name from `named_quantities()`, such as "b_mu", "sd_site[Intercept]" or "heritability"; a function
    of those names, whose values lie in `support` ("real", "positive", "correlation" or "proportion"); or a list or
    mapping of these. By default it is every parameter of the model.

    `method` is "wald", "satterthwaite", "profile", or "bootstrap" with the options of `bootstrap`. Under ML and REML
    the default is Satterthwaite's for the mean's coefficients and the profile for the rest, both from the restricted
    likelihood; or Wald's where profiles would be slow. Under MAP it is Wald's, and under NUTS the posterior's.

    >>> import drm
    >>> fit = drm.fit("body_mass_g ~ sex + (1 | species)", drm.datasets.penguins())
    >>> fit.confint("sd_species")[["lower", "upper"]].round(-1).values.tolist()
    [[370.0, 3300.0]]
    >>> fit.confint({"ratio": lambda p: p["sd_species"] / p["sigma"]})["method"].to_dict()
    {'ratio': 'profile (REML)'}
    """
    chosen, intervals = select(fit, parameters, support), Intervals(fit, checked_prob(prob), best=method is None)
    if isinstance(method, str) and method.lower() != fit.estimates.interval_method:
        method = choice("method", method.lower(), METHODS)
        at_a_maximum(fit.estimates, f"method='{method}'")
    elif isinstance(method, str):
        method = "wald"
    if method == "bootstrap":
        method, options = bootstrap(fit, **options), {}
    if options:
        raise TypeError(f"confint() has no argument '{min(options)}'. The level is prob=, and n= is for the bootstrap.")
    tables, limits = [], dict[str, Any]()
    for (name, derived), default in zip(chosen, intervals.defaults(chosen)):
        if isinstance(method, Bootstrap):
            found = method.summarise(derived, prob)
            limits = {"lower": found.lower, "upper": found.upper, "method": "bootstrap"}
        else:
            limits = getattr(intervals, method or default)(derived)
        if (method or default) == "profile" and not isinstance(parameters, Mapping):
            intervals.lower_limits |= {full_name(name, label): x for label, x in zip(derived.labels, limits["lower"])}
        with np.errstate(all="ignore"):
            estimate: Floats = fit.estimates.estimate(derived.function)
        labels = [full_name(name, label) for label in derived.labels]
        tables.append(pd.DataFrame({"estimate": estimate, "prob": prob, **limits}, labels))
    # In a narrow terminal pandas hides the middle columns, so the least wanted go there.
    table = pd.concat(tables).filter(["method", "estimate", "df", "prob", "lower", "upper"])
    if isinstance(method, Bootstrap):
        table.attrs = {"replicates": len(method.numbers), "failures": len(method.failures)}
    return table


def profile(fit: "Fit", parameter: Any, prob: float = 0.99, points: int = 30, support: str = "real") -> pd.DataFrame:
    """The profile likelihood across the `prob` interval of each parameter, given as in `confint`.

    `deviance` is twice the fall in log-likelihood, and `zeta` its signed root, which is straight where Wald is right.

    >>> import drm
    >>> fit = drm.fit("body_mass_g ~ sex + (1 | species)", drm.datasets.penguins())
    >>> list(fit.profile("sd_species"))
    ['parameter', 'value', 'deviance', 'zeta']
    """
    intervals, rows = Intervals(fit, checked_prob(prob)), []
    for name, derived in select(fit, parameter, support):
        for at, label in enumerate(derived.labels):
            own = intervals.profiler(derived, at)
            for station in own.curve(prob, checked_count("points", points, 2)):
                zeta = np.sign(station.x - own.top.x) * station.zeta
                rows.append((full_name(name, label), station.x, zeta**2, zeta))
    return pd.DataFrame(rows, columns=["parameter", "value", "deviance", "zeta"])
