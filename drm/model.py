"""The checked model, and the one entrance to every method of fitting."""

from collections.abc import Mapping
from typing import Any, ClassVar

from drm.description import Description
from drm.formula import Table
from drm.laplace.fitting import fit_laplace
from drm.results.fit import Fit
from drm.specify import Formulas, bf, describe
from drm.specify.arguments import caller_objects


class Model:
    """Formulas, data and a family, checked and ready to fit."""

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
        self.data = Table(data, caller_objects(self.formulas.names, env))
        self.description = self._describe()

    def _describe(self) -> Description:
        return describe(self.formulas, self.data, self.family, self.weights)

    def fit(self, method: str | None = None, **options: Any) -> Fit:
        best, *others = fit_laplace(self.description, method or "ml", **options)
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
    return Model(formula, data, family=family, weights=weights, priors=priors, env=env).fit(method, **options)
