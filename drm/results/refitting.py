"""The same model fitted again: to other data, or to each of many trees or imputed data sets."""

import warnings
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy import special

from drm import parallel
from drm.effects.parameters import SUPPORTS
from drm.errors import FitWarning, suggestion
from drm.estimates import Summary
from drm.results.profile import BOUNDS
from drm.results.report import Report, Section
from drm.results.rows import used_data
from drm.results.selection import full_name, select
from drm.results.tables import checked_prob, titled

if TYPE_CHECKING:
    from drm.results.fit import Fit


def same_options(fit: "Fit") -> dict[str, Any]:
    """The options of `Model.fit` that are part of the method."""
    if fit.method == "nuts":
        chains, count = fit.estimates.chains, fit.estimates.count  # type: ignore[attr-defined]
        return {"chains": chains, "draws": count // chains // len(fit.model.descriptions)}
    return dict(fit.estimates.options)  # type: ignore[attr-defined]


def refit(fit: "Fit", data: Any = None, method: str | None = None, env: Any = None, **options: Any) -> "Fit":
    """Fit the same formulas again: to other `data`, by another `method`, or with some objects of `env` replaced.

    >>> import drm
    >>> birds = drm.datasets.penguins()
    >>> drm.fit("body_mass_g ~ sex", birds).refit(birds.head(100), "reml").nobs
    94
    """
    model, method = fit.model, method or fit.method
    for name in env or ():
        if name not in model.formulas.names:
            raise ValueError(f"The formulas name no object '{name}'. {suggestion(name, model.env)}")
    if data is not None or env:
        arguments = model.arguments | {"env": model.env | dict(env or {})}
        model = type(model)(model.formulas, used_data(model) if data is None else data, **arguments)
    return model.fit(method, **(same_options(fit) if method == fit.method else {}) | options)


def quietly(function: Any, *args: Any, **options: Any) -> "Fit":
    """One of many fits, which fails if it does not converge, and otherwise warns of nothing."""
    with warnings.catch_warnings(action="ignore", category=FitWarning):
        fit = function(*args, **options)
    # Chains that agree serve here even if they are too short for the tails of an interval.
    if not (fit.estimates.diagnostics["r_hat"] < 1.05 if fit.method == "nuts" else fit.converged):
        raise FloatingPointError(fit.estimates.problems[0] if fit.estimates.problems else "it did not converge")
    return fit


def _replicate(fit: "Fit", parameters: Any, job: tuple[dict[str, Any], int]) -> tuple[float, pd.DataFrame]:
    objects, seed = job
    again = quietly(refit, fit, objects.get("data"), env={k: v for k, v in objects.items() if k != "data"}, seed=seed)
    rows: dict[str, tuple] = {}
    for name, derived in select(again, parameters):
        found = again.estimates.summarise(derived.function, 0.95, derived.support)
        rows |= {full_name(name, label): (*x, derived.support) for label, *x in zip(derived.labels, *found[:2])}
    return again.loglik, pd.DataFrame.from_dict(rows, "index", columns=["estimate", "std_error", "support"])


class Pooled:
    """Many fits of one model. `estimates`, `errors` and `loglik` have a row for each that is not among `failures`."""

    def __init__(self, outcomes: parallel.Outcomes) -> None:
        self.failures, tables = outcomes.failures, {at: table for at, (_, table) in outcomes.results.items()}
        self.loglik = pd.Series({at: loglik for at, (loglik, _) in outcomes.results.items()}, name="loglik")
        whole = pd.concat(tables, axis=1)
        self.estimates, self.errors = (whole.xs(key, axis=1, level=1).T for key in ("estimate", "std_error"))
        self._supports = whole.xs("support", axis=1, level=1).iloc[:, 0]

    @np.errstate(all="ignore")
    def table(self, prob: float = 0.95) -> pd.DataFrame:
        """Rubin's rules. `between` is the share of each variance that comes from the differences among the fits."""
        rows, count = {}, len(self.loglik)
        for name, support in self._supports.items():
            x, error = self.estimates[name].to_numpy(), self.errors[name].to_numpy()
            low, high = BOUNDS[support]
            # The link scale is the better one, unless an estimate is at its end.
            inverse, link = SUPPORTS[support if (np.minimum(x - low, high - x) > error).all() else "real"]
            centre, slope = link(x, np).mean(), (link(x + 1e-4 * error, np) - link(x, np)) / 1e-4
            between = (1 + 1 / count) * link(x, np).var(ddof=1)
            total = np.mean(slope**2) + between
            half = np.sqrt(total) * special.stdtrit((count - 1) * (total / between) ** 2, (1 + checked_prob(prob)) / 2)
            estimate, lower, upper, near = inverse(centre + np.array([0, -half, half, 1e-4 * np.sqrt(total)]), np)
            rows[name] = estimate, (near - estimate) / 1e-4, max(lower, low), min(upper, high), between / total
        return titled(pd.DataFrame.from_dict(rows, "index", columns=[*Summary._fields, "between"]), "pooled", prob)

    def _report(self) -> Report:
        failed = [f"Fit {at} failed. {why}" for at, why in list(self.failures.items())[:5]]
        title = f"Pooled over {len(self.loglik):,} fits, with 95% intervals; {len(self.failures):,} more failed"
        return Report([Section(title, self.table(), failed)])

    def __repr__(self) -> str:
        return repr(self._report())

    def _repr_html_(self) -> str:
        return self._report()._repr_html_()


def refit_over(
    fit: "Fit", parameters: Any = None, *, seed: int | None = 0, n_jobs: int = 1, progress: bool = False, **lists: Any
) -> Pooled:
    """Fit again to each of many trees or data sets, and pool `parameters`, which are given as in `confint`.

    Name each list as the formulas name its object, as in `tree=trees`, or `data=` for imputed data sets.

    >>> import drm
    >>> trees = [drm.random_tree(20, seed) for seed in range(5)]
    >>> data = {"species": trees[0].tips, "y": [k // 4 + k % 3 for k in range(20)]}
    >>> fit = drm.fit("y ~ phylo(1 | species, tree = tree)", data, env={"tree": trees[0]})
    >>> fit.refit_over(tree=trees).estimates.shape
    (5, 3)
    """
    for name in lists.keys() - {"data", *fit.model.formulas.names}:
        raise TypeError(f"The formulas name no object '{name}'. {suggestion(name, ['data', *fit.model.env])}")
    if any(isinstance(each, str | pd.DataFrame) or not hasattr(each, "__len__") for each in lists.values()):
        raise TypeError("Give a list of trees or data sets. drm.read_trees(path) reads a file of several trees.")
    if len(sizes := {len(each) for each in lists.values()}) != 1 or min(sizes) < 2:
        raise ValueError("Give one or more lists of one length, two at least, as in refit_over(tree=trees).")
    select(fit, parameters)
    seeds = np.random.SeedSequence(seed).generate_state(min(sizes)).tolist()
    jobs = zip((dict(zip(lists, objects)) for objects in zip(*lists.values())), seeds)
    outcomes = parallel.run(partial(_replicate, fit, parameters), jobs, n_jobs, progress, "Fits")
    outcomes.report("fits")
    return Pooled(outcomes)
