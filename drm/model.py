"""The checked model, and the one entrance to every method of fitting."""

import warnings
from collections.abc import Mapping
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import Any, ClassVar

from drm.bayes.priors import Prior
from drm.description import Description
from drm.errors import FitWarning, suggestion
from drm.formula import Table
from drm.laplace.fitting import fit_laplace
from drm.results.fit import Fit
from drm.specify import Formulas, bf, describe
from drm.specify.arguments import caller_objects

LAPLACE_OPTIONS = ("starts", "start", "seed", "progress", "quadrature")
NUTS_OPTIONS = ("draws", "tune", "chains", "seed", "target_accept", "progress")
OPTIONS = {"ml": LAPLACE_OPTIONS, "reml": LAPLACE_OPTIONS, "map": LAPLACE_OPTIONS, "nuts": NUTS_OPTIONS}
LEAST = {"starts": 1, "draws": 1, "tune": 0, "chains": 1, "seed": 0}  # the options that are whole numbers

# What users of R and PyMC may write, and what to write here.
SPELLINGS = {
    "reml": "method='reml' or method='ml'",
    "iter": "draws= for the draws that each chain keeps, and tune= for its warm-up",
    "num_samples": "draws=",
    "warmup": "tune=",
    "num_warmup": "tune=",
    "num_chains": "chains=",
    "cores": "chains= alone: chains run in parallel by themselves",
    "adapt_delta": "target_accept=",
    "control": "the options themselves, such as starts= or target_accept=",
    "random_seed": "seed=",
    "prior": "priors={'b_mu': numpyro.distributions.Normal(0, 1)}",
    "init": "start=",
    "n_init": "starts=",
    "nagq": "quadrature=",
    "verbose": "progress=",
    "progressbar": "progress=",
    "data2": "env={'tree': tree}",
    "offset": "offset(x) in the formula",
    "dispformula": "a formula 'sigma ~ ...' in drm.bf()",
    "ziformula": "a formula 'zi ~ ...' in drm.bf()",
}


class Model:
    """Formulas, data and a family, checked and ready to fit. Printing it shows its equations and priors.

    >>> import drm
    >>> model = drm.Model("body_mass_g ~ sex + (1 | species)", drm.datasets.penguins())
    >>> model.fit("reml").nobs
    333
    """

    fit_class: ClassVar[type[Fit]] = Fit

    def __init__(
        self,
        formula: str | Formulas,
        data: Any,
        *,
        family: Any = "gaussian",
        weights: Any = None,
        priors: Mapping[str, Any] | None = None,
        env: Mapping[str, Any] | None = None,
    ) -> None:
        self.formulas, self.family, self.weights, self.priors = bf(formula), family, weights, dict(priors or {})
        self.env = caller_objects(self.formulas.names, env)
        self.data = Table(data, self.env)
        self.description = self._describe()
        if self.priors:
            self.penalty = Prior(self.description, self.priors)  # so that a wrong name is refused at once

    def _describe(self) -> Description:
        return describe(self.formulas, self.data, self.family, self.weights)

    @property
    def default_method(self) -> str:
        """The method that `fit` uses when it is given none."""
        return "ml"

    @property
    def arguments(self) -> dict[str, Any]:
        """The keyword arguments that, with `formulas` and the data, build this model again."""
        return {"family": self.family, "weights": self.weights, "priors": self.priors, "env": self.env}

    def stack(self, newdata: Any) -> Any:
        """New data as the rows that the description's codings read."""
        return newdata

    @cached_property
    def penalty(self) -> Prior:
        """The prior of all the parameters, whose log MAP adds to the marginal likelihood."""
        return Prior(self.description, self.priors)

    def fit(self, method: str | None = None, **options: Any) -> Fit:
        """Fit by "ml", "reml", "map" or "nuts".

        The first three take `starts` (how many), `start` (values by name, or an earlier fit), `seed`, `progress` and
        `quadrature`. NUTS takes `draws` and `tune` (both for each chain), `chains`, `seed`, `target_accept` and
        `progress`.
        """
        method = _checked_method(self.default_method if method is None else method)
        _check_options(method, options)
        if isinstance(options.get("start"), Fit):
            options["start"] = options["start"].estimates
        if method == "map" and options.get("start") is None and self.penalty.start:
            options["start"] = self.penalty.start
        best, *others = fit_laplace(self.description, method, self.penalty if method == "map" else None, **options)
        for problem in best.problems:
            _warn(problem)
        return self.fit_class(self, best, others)


def fit(
    formula: str | Formulas,
    data: Any,
    *,
    method: str | None = None,
    family: Any = "gaussian",
    weights: Any = None,
    priors: Mapping[str, Any] | None = None,
    env: Mapping[str, Any] | None = None,
    **options: Any,
) -> Fit:
    """Build a `Model` and fit it, in one call. `Model.fit` lists the methods and their options.

    >>> import drm
    >>> formula = drm.bf("body_mass_g ~ sex + (1 | species)", "sigma ~ sex")
    >>> drm.fit(formula, drm.datasets.penguins()).converged
    True
    """
    check_names(options)
    return Model(formula, data, family=family, weights=weights, priors=priors, env=env).fit(method, **options)


def check_names(options: Mapping[str, Any], others: tuple[str, ...] = ()) -> None:
    """Refuse an option that no method takes. Call it before building a model that a misspelt `family` would spoil."""
    known = dict.fromkeys((*LAPLACE_OPTIONS, *NUTS_OPTIONS))
    for name in options.keys() - known:
        if advice := SPELLINGS.get(name.lower()):
            raise TypeError(f"There is no argument '{name}'. Write {advice}.")
        choices = (*known, "method", "family", "weights", "priors", "env", *others)
        raise TypeError(f"There is no argument '{name}'. {suggestion(name, choices)}")


def _checked_method(method: object) -> str:
    if str(method).lower() not in OPTIONS:
        sampled = str(method).lower() in ("mcmc", "hmc", "bayes", "sampling")
        raise ValueError(f"There is no method {method!r}. {suggestion('nuts' if sampled else method, OPTIONS)}")
    return str(method).lower()


def _check_options(method: str, options: Mapping[str, Any]) -> None:
    if misplaced := options.keys() & {"family", "weights", "priors", "env"}:
        raise TypeError(f"'{min(misplaced)}' is part of the model. Give it to Model(...), not to its fit().")
    check_names(options)
    for name, value in options.items():
        if name not in OPTIONS[method]:
            owners = " or ".join(f"'{other}'" for other, names in OPTIONS.items() if name in names)
            raise TypeError(f"'{name}' is an option of method={owners}, but the method here is '{method}'.")
        whole = isinstance(value, Integral) and not isinstance(value, bool)
        if name in LEAST and not (whole and value >= LEAST[name] or value is None and name in ("starts", "seed")):
            raise ValueError(f"{name} must be a whole number of at least {LEAST[name]}, not {value!r}.")
        if name == "target_accept" and not (isinstance(value, float) and 0 < value < 1):
            raise ValueError(f"target_accept must lie between 0 and 1, such as 0.95, not {value!r}.")


def _warn(message: str) -> None:
    """Warn at the user's own line, through either package."""
    root = Path(__file__).parents[1]
    warnings.warn(
        message, FitWarning, skip_file_prefixes=(str(root / "drm" / "_")[:-1], str(root / "gllvm" / "_")[:-1])
    )
