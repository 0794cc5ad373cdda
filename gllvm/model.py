"""The checked multivariate model, and the call that builds and fits it."""

from collections.abc import Mapping
from typing import Any, cast

import drm.model
from drm.description import Description
from drm.errors import warn
from drm.formula import Table
from drm.specify import Formulas
from gllvm.describe import compile_model
from gllvm.report import degeneracy
from gllvm.results import Fit
from gllvm.stacking import keyed_by_trait


class Model(drm.model.Model):
    """Stacked traits, long or wide, checked and ready to fit.

    `trait` is the column that names the trait of each row of long data. `unit`, `unit_obs` and `cluster` name the
    groupings, which only decides what the levels are called. `column_data` has a row of predictors for each trait.
    `family` is one family, or a mapping from trait to family.

    >>> import drm, gllvm
    >>> birds = drm.datasets.penguins().reset_index(names="bird")
    >>> model = gllvm.Model("traits(bill_length_mm, bill_depth_mm) ~ 1 + species + dep(1 | bird)", birds)
    >>> model.traits
    ('bill_length_mm', 'bill_depth_mm')
    """

    fit_class = Fit

    def __init__(
        self,
        formula: str | Formulas,
        data: Any,
        *,
        family: Any = "gaussian",
        trait: str = "trait",
        unit: str | None = None,
        unit_obs: str | None = None,
        cluster: str | None = None,
        column_data: Any = None,
        weights: Any = None,
        priors: Mapping[str, Any] | None = None,
        env: Mapping[str, Any] | None = None,
    ) -> None:
        self.trait, self.roles = trait, {"unit": unit, "unit_obs": unit_obs, "cluster": cluster}
        self.column_data = None if column_data is None else keyed_by_trait(column_data, trait)
        super().__init__(formula, data, family=family, weights=weights, priors=priors, env=env)

    def _describe(self) -> Description:
        description, self.stacking, self.cells, self.terms, self.residual = compile_model(
            self.formulas, self.data, self.family, self.weights, self.trait, self.roles, self.column_data
        )
        return description

    @property
    def traits(self) -> tuple[str, ...]:
        """The response columns, in the order of every table.

        >>> import gllvm
        >>> plants, tree = gllvm.datasets.morphology()
        >>> model = gllvm.Model("traits(leaf_area:root_depth) ~ 1 + latent(1 | species)", plants)
        >>> model.traits[0], len(model.traits)
        ('leaf_area', 6)
        """
        return self.stacking.traits

    @property
    def default_method(self) -> str:
        """MAP where presences or categories load on latent factors, as their loadings often run away under ML."""
        latent = (term for term in self.terms.values() if term.keyword.mode == "latent")
        return "map" if any(self.cells.single_choice[term.traits].any() for term in latent) else "ml"

    @property
    def arguments(self) -> dict[str, Any]:
        return super().arguments | self.roles | {"trait": self.trait, "column_data": self.column_data}

    def stack(self, newdata: Any) -> Table:
        """The cells of new data. A row that names no trait stands for all of them."""
        return self.stacking.cells(Table(newdata, self.env))

    def fit(self, method: str | None = None, **options: Any) -> Fit:
        """Fit by "ml", "reml", "map" or "nuts", with the options of `drm.Model.fit`.

        >>> import gllvm
        >>> plants, tree = gllvm.datasets.morphology()
        >>> model = gllvm.Model("traits(leaf_area:root_depth) ~ 1 + latent(1 | species)", plants)
        >>> model.fit("reml").converged
        True
        """
        fitted = cast(Fit, super().fit(method, **options))
        for doubt in degeneracy(fitted):
            warn(doubt)
        return fitted


def fit(
    formula: str | Formulas,
    data: Any,
    *,
    method: str | None = None,
    family: Any = "gaussian",
    trait: str = "trait",
    unit: str | None = None,
    unit_obs: str | None = None,
    cluster: str | None = None,
    column_data: Any = None,
    weights: Any = None,
    priors: Mapping[str, Any] | None = None,
    env: Mapping[str, Any] | None = None,
    **options: Any,
) -> Fit:
    """Build a `Model` and fit it, in one call.

    >>> import drm, gllvm
    >>> birds = drm.datasets.penguins().reset_index(names="bird")
    >>> gllvm.fit("traits(bill_length_mm, bill_depth_mm) ~ 1 + species + dep(1 | bird)", birds).converged
    True
    """
    drm.model.check_names(options, ("trait", "unit", "unit_obs", "cluster", "column_data"))
    columns: dict[str, Any] = {"trait": trait, "unit": unit, "unit_obs": unit_obs, "cluster": cluster}
    model = Model(
        formula, data, family=family, column_data=column_data, weights=weights, priors=priors, env=env, **columns
    )
    return model.fit(method, **options)
