"""The checked model, and the one entrance to every method of fitting."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from functools import cached_property
from numbers import Integral
from typing import Any, ClassVar

from drm.bayes.priors import Prior
from drm.description import Description
from drm.errors import DataError, FitWarning, listing, suggestion, warn
from drm.estimates import Estimates
from drm.formula import Table
from drm.laplace.fitting import fit_laplace
from drm.results.fit import Fit
from drm.results.report import Report, Section
from drm.sources import Tree, read_trees
from drm.specify import Formulas, bf, describe
from drm.specify.arguments import caller_objects

LAPLACE_OPTIONS = ("starts", "start", "seed", "progress", "quadrature", "n_jobs")
NUTS_OPTIONS = ("draws", "tune", "chains", "seed", "target_accept", "progress")
OPTIONS = {"ml": LAPLACE_OPTIONS, "reml": LAPLACE_OPTIONS, "map": LAPLACE_OPTIONS, "nuts": NUTS_OPTIONS}
LEAST = {
    "starts": 1,
    "draws": 1,
    "tune": 0,
    "chains": 1,
    "seed": 0,
    "quadrature": 1,
}  # the options that are whole numbers

EXAMPLE_PRIORS = "{'b_mu': numpyro.distributions.Normal(0, 1)}"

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
    "prior": f"priors={EXAMPLE_PRIORS}",
    "init": "start=",
    "n_init": "starts=",
    "nagq": "quadrature=",
    "verbose": "progress=",
    "progressbar": "progress=",
    "data2": "env={'tree': tree}",
    "offset": "offset(x) in the formula",
    "dispformula": "a formula 'sigma ~ ...' in drm.bf()",
    "ziformula": "a formula 'zi ~ ...' in drm.bf()",
    "sigma": "a formula 'sigma ~ ...' in drm.bf()",
    "link": "family=\"binomial(link = 'probit')\"",
    "random": "the random effects in the formula, as in y ~ x + (1 | g)",
    "correlation": "a term such as ar1(1 | id, time = year) or phylo(1 | species, tree = tree) in the formula",
    "subset": "the rows themselves as the data, as in data.query('age > 1')",
    "contrasts": "relevel(f, ref = 'a') in the formula to choose a reference level",
    "num_lv": "latent(1 | site, d = 2) in the formula of gllvm.fit",
    "row_eff": "(1 | site) or shared(factor(site)) in the formula of gllvm.fit",
    **dict.fromkeys(("tree", "phy", "phylo_tree"), "tree = tree inside a phylo term, with env={'tree': tree}"),
    **dict.fromkeys(("v", "vi"), "meta_V(V = vi) in the formula"),
    "na_action": "nothing: rows with missing values are left out, and fit.dropped lists them",
    "se": "nothing: standard errors are computed when they are first used",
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
        for name, given, example in (("env", env, "{'tree': tree}"), ("priors", priors, EXAMPLE_PRIORS)):
            if not isinstance(given, Mapping | None):
                raise TypeError(f"{name} must be a dict, such as {example}, not a {type(given).__name__}.")
        self.formulas, self.family, self.weights, self.priors = bf(formula), family, weights, dict(priors or {})
        self.env = caller_objects(self.formulas.names, env)
        self._trees = _lists_of_trees(self.env)
        self.data = Table(data, self.env | {name: trees[0] for name, trees in self._trees.items()})
        self.description = self._describe()
        if self.priors:
            self.penalty = Prior(self.description, self.priors)  # so that a wrong name is refused at once

    def _describe(self) -> Description:
        return describe(self.formulas, self.data, self.family, self.weights)

    def __repr__(self) -> str:
        return repr(self._report())

    def _repr_html_(self) -> str:
        return self._report()._repr_html_()

    def _report(self) -> Report:
        from drm.bayes.equations import equations, prior_table

        lines = equations(self.description)
        if self._trees:
            lines.append(f"Pooled over {len(self.descriptions)} trees.")
        return Report(
            [
                Section(f"Model of {self.description.size:,} rows", None, self.formulas.texts),
                Section("Equations", None, [*lines, *self.description.notes]),
                Section("Priors", *prior_table(self.description, self.penalty)),
            ]
        )

    @cached_property
    def descriptions(self) -> tuple[Description, ...]:
        """One for each tree, where a formula names a list of them. The first is `description`."""
        others = []
        for trees in list(zip(*self._trees.values()))[1:]:
            other = copy(self)
            other.data = copy(self.data)
            other.data.env = self.env | dict(zip(self._trees, trees))
            with warnings.catch_warnings(action="ignore", category=FitWarning):  # the first tree's model gave them
                others.append(other._describe())
        return self.description, *others

    def _needs_one_tree(self, what: str) -> None:
        for name, trees in self._trees.items():
            raise DataError(
                f"'{name}' holds {len(trees)} trees, and {what} takes one. Choose one, as in env={{'{name}': "
                f"{name}[0]}}, or pool over them all with method='nuts'."
            )

    @cached_property
    def numpyro(self) -> Callable[..., None]:
        """The model as a NumPyro function. It conditions on the data, unless it is called with `observed=False`.

        >>> import drm, jax, numpyro
        >>> model = drm.Model("body_mass_g ~ sex + (1 | species)", drm.datasets.penguins())
        >>> with jax.enable_x64(True):
        ...     sites = numpyro.handlers.trace(numpyro.handlers.seed(model.numpyro, 0)).get_trace()
        >>> [name for name, site in sites.items() if site["type"] == "sample"]
        ['b_mu', 'b_sigma', 'sd_species', 'z_species', 'y']
        """
        from drm.bayes.function import model_function

        self._needs_one_tree("model.numpyro")
        return model_function(self.description, self.penalty)

    def prior_predictive(self, draws: int = 1000, seed: int | None = None) -> Any:
        """An ArviZ result with draws from the priors, and the responses that they imply.

        >>> import drm
        >>> model = drm.Model("body_mass_g ~ sex + (1 | species)", drm.datasets.penguins())
        >>> model.prior_predictive(50, seed=1).prior_predictive["body_mass_g"].shape
        (1, 50, 333)
        """
        from drm.results.idata import prior_idata

        _check_options("nuts", {"draws": draws, "seed": seed})
        return prior_idata(self, draws, seed)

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

        The first three take `starts` (how many), `start` (values by name, or an earlier fit), `seed`, `progress`,
        `quadrature` and `n_jobs` (workers for the starts). NUTS takes `draws` and `tune` (both for each chain),
        `chains`, `seed`, `target_accept` and `progress`.

        >>> import drm
        >>> model = drm.Model("body_mass_g ~ sex + (1 | species)", drm.datasets.penguins())
        >>> model.fit("map", start=model.fit("ml")).converged
        True
        """
        method = _checked_method(self.default_method if method is None else method)
        _check_options(method, options)
        best, *others = self._sample(options) if method == "nuts" else self._maximise(method, options)
        for problem in best.problems:
            warn(problem)
        return self.fit_class(self, best, others)

    def _sample(self, options: dict[str, Any]) -> Sequence[Estimates]:
        from drm.bayes.sampling import fit_nuts

        priors = [self.penalty, *(Prior(description, self.priors) for description in self.descriptions[1:])]
        return [fit_nuts(self.descriptions, priors, **options)]

    def _maximise(self, method: str, options: dict[str, Any]) -> Sequence[Estimates]:
        self._needs_one_tree(f"method='{method}'")
        if isinstance(options.get("start"), Fit):
            options["start"] = options["start"].estimates
        if method == "map" and options.get("start") is None and self.penalty.start:
            options["start"] = self.penalty.start
        return fit_laplace(self.description, method, self.penalty if method == "map" else None, **options)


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


def _lists_of_trees(env: Mapping[str, Any]) -> dict[str, list[Tree]]:
    """The objects that hold several trees. Two such lists are paired off in order."""

    def is_tree(item: object) -> bool:
        newick = isinstance(item, str) and item.rstrip().endswith(";")
        return newick or isinstance(item, Tree) or hasattr(item, "seed_node") or hasattr(item, "get_terminals")

    lists = {name: value for name, value in env.items() if isinstance(value, list | tuple) or hasattr(value, "_trees")}
    found = {name: read_trees(value) for name, value in lists.items() if len(value) > 1 and all(map(is_tree, value))}
    if len({len(trees) for trees in found.values()}) > 1:
        raise DataError(f"The lists of trees {listing(found)} are paired off in order, so they must be of one length.")
    return found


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
        if name in LEAST and not (
            whole and value >= LEAST[name] or value is None and name in ("starts", "seed", "quadrature")
        ):
            raise ValueError(f"{name} must be a whole number of at least {LEAST[name]}, not {value!r}.")
        if name == "target_accept" and value is not None and not (isinstance(value, float) and 0 < value < 1):
            raise ValueError(f"target_accept must lie between 0 and 1, such as 0.95, not {value!r}.")
