"""Gaussian residuals that random effects replace, or cannot be told from."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from drm.arrays import Bools
from drm.description import Description, Response
from drm.effects.block import Block
from drm.effects.covariances import Correlated
from drm.errors import FormulaError
from drm.families import Family, gaussian, gaussian_by_variance
from drm.sources import Independent

FLOOR = 1e-5  # a residual SD of 0 is computed as this share of the response's, which keeps the algebra well posed


def link_constants(constants: Mapping[str, float], family: Family) -> dict[str, float]:
    """Fixed dpars on their link scales. The log of a residual SD of 0 is -inf."""
    with np.errstate(all="ignore"):
        linked = {dpar: float(family.links[dpar].forward(np.float64(value))) for dpar, value in constants.items()}
    for dpar, value in linked.items():
        if not np.isfinite(value) and not (constants[dpar] == 0 and family.scale_of.get(dpar) in family.gaussian_in):
            raise FormulaError(f"{dpar} = {constants[dpar]:g} is outside the range of the {family.name} family.")
    return linked


def private_members(block: Block, rows: Bools, dpar: str = "mu") -> Bools:
    """The members that act on `dpar` in these rows alone, and in at most one row at each level."""
    private = np.array([member.dpar == dpar for member in block.members])
    for incidence in block.incidences:
        present = incidence.member >= 0
        cells = (incidence.level[:, None] * len(private) + incidence.member)[present]
        private[np.flatnonzero(np.bincount(cells) > 1) % len(private)] = False
        private[incidence.member[present & ~rows[:, None]]] = False
    return private


def absorb(description: Description, response: Response) -> Description:
    """Integrate the effects that have one row of a Gaussian response to themselves into that row's variance.

    The response must have no estimated `sigma`; whatever else its variance holds goes in its `known` column.
    """
    rows = np.zeros(description.size, bool)
    rows[response.rows] = True
    blocks = tuple(replace(block, absorbable=private_members(block, rows)) for block in description.blocks)
    if not any(field.absorbed for block in blocks for field in block.fields):
        return description
    responses = tuple(replace(r, family=gaussian_by_variance()) if r is response else r for r in description.responses)
    return replace(description, blocks=blocks, responses=responses)


def remove_residual(description: Description) -> Description:
    """Carry out `sigma = 0`: rows without a known variance must each have effects that can reach them exactly."""
    (response,) = description.responses
    family, y, constants = response.family, dict(response.y), dict(description.constants)
    for scale, location in family.scale_of.items():
        if constants.get(scale) != -np.inf:
            continue
        suffix = location.removeprefix("mu")
        bare = ~np.isnan(y[f"y{suffix}"]) & (y.get(f"known{suffix}", 0) == 0)
        if bare.any() and not any(_has_row_each(block, bare, location) for block in description.blocks):
            raise FormulaError(
                f"With {scale} = 0 something else must let each row differ from its mean: known variances above 0 in "
                f"meta_V(), or a random effect with one row for each level. Here there is none, so estimate {scale}."
            )
        floor = FLOOR * description.units[location]
        if f"known{suffix}" in y:
            y[f"known{suffix}"] = y[f"known{suffix}"] + bare * floor**2
        else:
            constants[scale] = float(np.log(floor[0]))
    response = replace(response, y=y)
    description = replace(description, responses=(response,), constants=constants)
    unweighted = (
        description.weights == 1
    ).all()  # a weight raises the conditional density to a power, not the marginal
    return absorb(description, response) if family == gaussian() and unweighted else description


def _has_row_each(block: Block, rows: Bools, dpar: str) -> bool:
    own = [incidence for incidence in block.incidences if incidence.dpar == dpar]
    return bool(own) and int(np.bincount(own[0].level[rows]).max()) <= sum(len(incidence.members) for incidence in own)


def check_residual_is_identified(description: Description) -> None:
    """An independent intercept for each row is one more residual, unless a formula sets the two apart."""
    (response,) = description.responses
    family = response.family
    for scale, location in family.scale_of.items():
        regression = description.regressions.get(scale)
        if location not in family.gaussian_in or regression is None or regression.coding.names != ("Intercept",):
            continue
        for block in description.blocks:
            own = [at for at, m in enumerate(block.members) if (m.dpar, m.term) == (location, "Intercept")]
            (covariance,) = block.covariances
            if not own or len(block.levels) < description.size or (description.weights != 1).any():
                continue
            if not isinstance(covariance, Correlated) or own[0] in covariance.sd_models:
                continue
            if block.rho is None:
                raise FormulaError(
                    f"With one row for each {block.grouping}, an estimated rho (Pagel's lambda) cannot be told from "
                    f"the residual {scale}. Add '{scale} = 0' to the bf() to estimate rho, or leave rho out."
                )
            if isinstance(block.source, Independent) or block.rho == 0:
                raise FormulaError(
                    f"Every {block.grouping} has one row, so its random intercept cannot be told from the residual "
                    f"{scale}. Leave that intercept out, or add '{scale} = 0' to the bf()."
                )
