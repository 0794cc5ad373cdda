"""The fitted model again, for the fitted rows or for new ones, with the random effects that the user chose."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from drm.arrays import Array, Floats, Ints
from drm.description import Description, Response
from drm.effects.block import Block, Nodes
from drm.effects.parameters import Values
from drm.errors import DataError, listing, suggestion
from drm.families import gaussian_by_variance
from drm.formula import Table
from drm.results.reach import Reach, has_grouping
from drm.results.tables import choice
from drm.specify.formulas import response_formulas

if TYPE_CHECKING:
    from drm.results.fit import Fit

type Predictors = Mapping[str, Array]  # by dpar, on the link scale, shaped (..., rows)
type Effects = str | Sequence[str]

MODES = {"conditional": "known", "population": "zero", "average": "new", "new": "new"}
AVAILABLE = "available"  # conditional on the groupings that the rows have, and at the population level for the others
POINTS = {1: 48, 2: 20, 3: 9, 4: 6}  # of a Gauss-Hermite rule in each of so many dimensions


class Rows:
    """Rows with their designs, families and blocks. With `dpars`, only those predictors are built.

    `effects` is "conditional", "population", "average", "new", or the groupings to condition on.
    `new_groups` is "error", "expected" or "sample". Correlated sampling errors count as a block only if `errors`.
    """

    def __init__(
        self,
        fit: "Fit",
        newdata: Any = None,
        effects: Effects = "conditional",
        dpars: Collection[str] | None = None,
        new_groups: str = "error",
        coords: Any = None,
        rng: np.random.Generator | None = None,
        errors: str | None = None,
    ) -> None:
        description = self.description = fit.estimates.description
        self.is_fitted, self.averaged = newdata is None, effects == "average"
        self.table = description.table if newdata is None else read_rows(fit, newdata)
        self.size, self.dpars = len(self.table), [d for d in description.dpars if dpars is None or d in dpars]
        self.responses = _fitted_responses(description, errors) if newdata is None else _new_responses(fit, self.table)
        regressions = {dpar: r for dpar, r in description.regressions.items() if dpar in self.dpars}
        self.regressions = regressions if newdata is None else {d: r.on(self.table) for d, r in regressions.items()}

        if effects == "conditional" and isinstance(newdata, pd.DataFrame) and newdata.attrs.get("effects") == AVAILABLE:
            effects = AVAILABLE
        choice("new_groups", new_groups, ("error", "expected", "sample"))
        met = [*self.dpars, "mu"] if "variance" in self.dpars else self.dpars
        self.reaches = [
            Reach(block, mode, met, None if newdata is None else self.table, coords)
            for block, mode in _modes(description, effects, self.table, errors if newdata is None else None)
            if any(incidence.dpar in met for incidence in block.incidences)
        ]
        for reach in self.reaches:
            self._check_levels(reach, new_groups)
            if new_groups == "sample" and not self.averaged:
                reach.sample(fit.estimates.values, rng or np.random.default_rng())

    def _check_levels(self, reach: Reach, new_groups: str) -> None:
        grouping = reach.block.grouping
        if reach.labels is None and reach.latent and reach.mode == "known":
            raise DataError(
                f"The new data lack the grouping '{grouping}'. Add it, or choose effects='population' for a typical "
                "group, 'average' for the mean over groups, or 'new' for a group not yet seen."
            )
        if reach.labels is None and reach.latent and new_groups == "sample":
            raise DataError(f"To draw an effect for each new group, the new data need the grouping '{grouping}'.")
        if reach.mode == "known" and new_groups == "error" and (unseen := reach.unrelated):
            hint = suggestion(unseen[0], reach.block.levels)
            raise DataError(
                f"'{grouping}' has levels that the model was not fitted to: {listing(unseen)}. "
                f"{hint if hint.startswith('Did') else ''} If they are new groups, choose new_groups='expected' to "
                "leave their effects at 0 and widen the intervals, or 'sample' to draw an effect for each."
            )

    @cached_property
    def index(self) -> pd.Index:
        return self.table.index

    def effects(self, values: Values, nodes: Nodes) -> list[Floats]:
        """The expected effects of each reach."""
        return [reach.effects(values, nodes) for reach in self.reaches]

    def predictors(self, values: Values, effects: Sequence[Floats]) -> dict[str, Floats]:
        """Each dpar on its link scale, all of one shape (..., rows)."""
        eta = {dpar: np.full(self.size, self.description.constants.get(dpar, 0.0)) for dpar in self.dpars}
        for dpar, regression in self.regressions.items():
            eta[dpar] = regression.predictor(values) if regression.parameter.size else regression.design.offset
        for reach, own in zip(self.reaches, effects):
            for incidence in reach.incidences:
                if incidence.dpar in eta:
                    eta[incidence.dpar] = eta[incidence.dpar] + incidence.predictor(own)
            if "variance" in eta:
                absorbed = [field for field in reach.fields if field.absorbed]
                eta["variance"] = eta["variance"] + reach.covariance(values, "mu", "mu", absorbed)
        leading = np.shape(next(iter(values.values()), 0))[:-1]
        return {dpar: np.broadcast_to(x, np.broadcast_shapes((*leading, 1), x.shape)) for dpar, x in eta.items()}

    def by_response(self, eta: Predictors, values: Values) -> list[tuple[Response, dict[str, Array]]]:
        """Each response with what its family's methods take."""
        return [(response, response.predictors(eta, values)) for response in self.responses]

    def covariance(self, values: Values, first: str, second: str) -> Array:
        """That of two predictors in each row, over new draws of the random effects."""
        return sum(reach.covariance(values, first, second, reach.latent) for reach in self.reaches)

    def average(self, function: Callable[[Predictors], Floats], values: Values, eta: Predictors) -> Floats:
        """E function(eta + b) over the random effects b, by Gauss-Hermite quadrature in the dpars that have any."""
        random = [d for d in eta if any(each.dpar == d for r in self.reaches if r.latent for each in r.incidences)]
        if not random:
            return function(eta)
        covariance = np.empty((*eta[random[0]].shape, len(random), len(random)))
        for (i, first), (j, second) in product(enumerate(random), repeat=2):
            covariance[..., i, j] = self.covariance(values, first, second) if i <= j else covariance[..., j, i]
        variances, axes = np.linalg.eigh(covariance) if len(random) > 1 else (covariance[..., 0], np.ones((1, 1)))
        root, total = axes * np.sqrt(variances.clip(0))[..., None, :], np.zeros(())
        for z, weight in _normal_rule(len(random)):
            shift = root @ z
            total = total + weight * function({**eta, **{d: eta[d] + shift[..., k] for k, d in enumerate(random)}})
        return total


@cache
def _normal_rule(dimensions: int) -> list[tuple[Floats, float]]:
    z, w = np.polynomial.hermite_e.hermegauss(POINTS.get(dimensions, 4 if dimensions < 7 else 3))
    cells = (list(cell) for cell in product(range(len(z)), repeat=dimensions))
    return [(z[cell], float(np.prod(w[cell] / w.sum()))) for cell in cells]


def read_rows(fit: "Fit", newdata: Any) -> Table:
    table = newdata if isinstance(newdata, Table) else fit.model.stack(newdata)
    table = table if isinstance(table, Table) else Table(table, fit.model.env)
    if not len(table):
        raise DataError("The new data have no rows.")
    return table


def used_data(model: Any) -> pd.DataFrame:
    """The columns from which the model can be built again: those that it read, and those that its arguments name."""
    named = {
        part.strip() for text in model.arguments.values() if isinstance(text, str) for part in (text, *text.split(":"))
    }
    used = named.union(model.data.read)
    return model.data.frame(name for name in model.data.columns if name in used)


def _modes(description: Description, effects: Effects, table: Table, errors: str | None) -> list[tuple[Block, str]]:
    blocks = [block for block in description.blocks if block.level != "known"]
    if effects == AVAILABLE:
        modes = ["known" if has_grouping(block, table) else "zero" for block in blocks]
    elif isinstance(effects, str):
        if any(effects in (block.name, block.grouping) for block in blocks) and effects not in MODES:
            return _modes(description, [effects], table, errors)
        modes = [MODES[choice("effects", effects, MODES)]] * len(blocks)
    else:
        for name in effects:
            choice("effects", name, dict.fromkeys(n for block in blocks for n in (block.grouping, block.name)))
        modes = ["known" if {block.name, block.grouping} & set(effects) else "zero" for block in blocks]
    sampling = [(block, errors) for block in description.blocks if block.level == "known" and errors]
    return [*zip(blocks, modes), *sampling]


def _fitted_responses(description: Description, errors: str | None) -> tuple[Response, ...]:
    """Without the block of correlated sampling errors, their variances go back among the known ones."""
    responses = description.responses
    for block in (block for block in description.blocks if block.level == "known" and not errors):
        added = {f"known{i.dpar.removeprefix('mu')}": block.source.variance(0.0)[i.level] for i in block.incidences}
        responses = tuple(
            replace(r, y={key: y + added[key][r.rows] if key in added else y for key, y in r.y.items()})
            for r in responses
        )
    return responses


def strata(fit: "Fit") -> tuple[Ints, tuple[str, ...]]:
    """The stacked response of each fitted row, and their names."""
    description = fit.estimates.description
    if fit.stratum is None:
        return np.zeros(description.size, int), (description.responses[0].name,)
    found = description.table.grouping([fit.stratum]).take(slice(None))
    return found.codes, found.levels


def _new_responses(fit: "Fit", table: Table) -> tuple[Response, ...]:
    """Rows take the family of their trait. They have one trial and no sampling variance until they are given others."""
    responses, (fitted, levels) = fit.estimates.description.responses, strata(fit)
    code = np.zeros(len(table), int) if fit.stratum is None else table.grouping([fit.stratum]).recoded(levels).codes
    if (code < 0).any():
        raise DataError(f"'{fit.stratum}' is missing in {table.describe(code < 0)}. Fill in or drop those rows.")
    found = []
    for response in responses:
        if len(rows := np.flatnonzero(np.isin(code, fitted[response.rows]))):
            y = {key: np.full(len(rows), float(key.startswith("trials"))) for key in response.y}
            found.append(replace(response, rows=rows, y=y))
    return tuple(found)


def response_names(response: Response, fit: "Fit") -> list[str]:
    """The left sides of a family's response formulas."""
    if response.family.responses == 1:
        return [response.name]
    return [str(statement.left) for statement in response_formulas(fit.model.formulas, response.family)[0]]


def is_residual_variance(response: Response) -> bool:
    """Whether its residual is made of random effects that have one row each."""
    return isinstance(response.family, gaussian_by_variance)
