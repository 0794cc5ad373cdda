"""Complete Gaussian matrices, reduced to as many units as they have columns.

Let independent units have the same cells with the same covariance. The likelihood then reads the data only through
the cross products of the units' responses and covariates. So m made-up units whose cross products are m / n of those
of the n real ones have exactly m / n of their log-likelihood, at any parameters.
"""

from dataclasses import replace
from functools import cached_property

import numpy as np
from scipy import linalg

from drm.arrays import Floats, Ints
from drm.description import Description
from drm.effects.block import Block
from drm.families import gaussian, gaussian_by_variance
from drm.formula import Design
from drm.laplace.approximation import Approximation
from drm.laplace.marginal import EXACT, Marginal, Penalty, Point
from drm.sources import Independent, independent
from drm.threads import blas_for

WORTHWHILE = 1000  # rows saved


def reduce(description: Description, penalty: Penalty | None) -> "Reduced | None":
    """The marginal of the made-up units, if the model has that form and is large enough to gain."""
    if (grid := _grid(description)) is None:
        return None
    (response,), location, (units, cells) = description.responses, description.regressions["mu"], grid.shape
    design = location.working
    y, value = (response.y["y"] - design.offset)[grid], design.value[grid].reshape(units, -1)
    probe = np.cos(np.arange(units)) @ value  # most covariates are the same for every cell of a unit
    _, distinct, which = np.unique(probe, return_index=True, return_inverse=True)
    columns = 1 + len(distinct) + cells
    if (units - columns) * cells < max(WORTHWHILE, grid.size / 3) or not np.array_equal(
        value[:, distinct[which]], value
    ):
        return None
    whole = np.column_stack([np.ones(units), value[:, distinct], y])
    with blas_for(2 * whole.size * columns):
        root = linalg.qr(whole, mode="r", overwrite_a=True, check_finite=False)[0][:columns] * np.sqrt(columns / units)
    mirror = root[:, 0] - 1  # a reflection that makes the first column ones again keeps the means as they were
    root -= np.outer(mirror, 2 * mirror @ root / (mirror @ mirror))

    rows = grid[:columns].ravel()
    regressions = {dpar: replace(r, working=r.working.take(rows)) for dpar, r in description.regressions.items()}
    made_up = Design(design.index[rows], root[:, 1 + which].reshape(len(rows), -1), design.columns, np.zeros(len(rows)))
    regressions["mu"] = replace(location, working=made_up)
    data = {name: column[rows] for name, column in response.y.items()} | {"y": root[:, -cells:].ravel()}
    scales = {dpar: unit[rows] for dpar, unit in description.units.items()}
    small = replace(
        description,
        responses=(replace(response, rows=np.arange(len(rows)), y=data),),
        regressions=regressions,
        blocks=tuple(_first_levels(block, rows, columns, scales) for block in description.blocks),
        weights=np.ones(len(rows)),
        units=scales,
    )
    return Reduced(small, description, penalty)


def _grid(description: Description) -> Ints | None:
    """The rows, as units by cells, if nothing but the response and its covariates differs between units."""
    blocks, (response, *others) = description.blocks, description.responses
    if others or description.size < WORTHWHILE or not (blocks and description.is_gaussian):
        return None
    incidences = [incidence for block in blocks for incidence in block.incidences]
    level, units = incidences[0].level, len(blocks[0].levels)
    plain = all(isinstance(b.source, Independent) and not b.regressions and not b.trend for b in blocks)
    linear = type(response.family) in (gaussian, gaussian_by_variance)
    if not (plain and linear and "mu" in description.regressions and (description.weights == 1).all()):
        return None
    if np.ptp(np.bincount(level)) or any(not np.array_equal(each.level, level) for each in incidences[1:]):
        return None
    members = incidences[0].design.index[:, 0]
    grid = np.argsort(level * np.int64(members.max() + 2) + members, kind="stable").reshape(units, -1)
    designs = [each.design for each in incidences] + [
        r.working for d, r in description.regressions.items() if d != "mu"
    ]
    fixed = [table for design in designs for table in (design.index, design.value, design.offset)]
    fixed += [description.regressions["mu"].working.index, *(y for name, y in response.y.items() if name != "y")]
    return grid if all((table[grid] == table[grid[0]]).all() for table in fixed) else None


def _first_levels(block: Block, rows: Ints, count: int, units: dict[str, Floats]) -> Block:
    incidences = tuple(
        replace(each, design=each.design.take(rows), level=each.level[rows]) for each in block.incidences
    )
    levels = block.levels[:count]
    return replace(block, levels=levels, incidences=incidences, source=independent(levels), units=units)


class Reduced(Marginal):
    """The value and the derivatives are those of the real units; the nodes are those of the made-up ones."""

    def __init__(self, description: Description, real: Description, penalty: Penalty | None) -> None:
        super().__init__(description, (), penalty)
        self.real, self.weight = real, real.size / description.size


class FromReduced(Approximation):
    """A maximum that was found on made-up units. The real ones are laid out when something asks for their effects."""

    def __init__(self, reduced: Reduced, top: Point, method: str, converged: bool) -> None:
        super().__init__(reduced, top, method, converged)
        self.description, self._penalty = reduced.real, reduced.penalty

    @cached_property
    def marginal(self) -> Marginal:  # type: ignore[override]
        return Marginal(self.description, (), self._penalty)

    @cached_property
    def mode(self) -> Point:  # type: ignore[override]
        point = self.marginal.at(self.top.theta, accuracy=EXACT)
        assert point is not None
        return replace(point, gradient=self.top.gradient, hessian=self.top.hessian)
