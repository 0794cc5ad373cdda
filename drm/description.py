"""The one description of a model, which both front ends write and every method of fitting reads."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from drm.arrays import Array, Floats, Ints
from drm.effects.block import Block, Field, Nodes
from drm.effects.parameters import Coordinates, Parameter, Values, namespace
from drm.effects.regression import Regression
from drm.families import Family, gaussian_by_variance
from drm.formula import Table


@dataclass(frozen=True, eq=False)
class Response:
    """Rows that share a family, with their responses."""

    name: str
    family: Family
    rows: Ints
    y: Mapping[str, Floats]  # the family's columns, for these rows
    cutpoints: Parameter | None = None  # with support "positive" they are the gaps above a first cutpoint of 0

    def thresholds(self, values: Values) -> Array:
        """All the cutpoints, shaped (..., cutpoints)."""
        if self.cutpoints is None:
            return np.zeros(1)
        natural = self.cutpoints.natural(values[self.cutpoints.name])
        if self.cutpoints.support == "ordered":
            return natural
        xp = namespace(natural)
        return xp.concatenate([0 * natural[..., :1], xp.cumsum(natural, axis=-1)], axis=-1)

    def around(self, y: Array) -> dict[str, Array]:
        """The number of the cutpoint below and above each category, or -1 at an open end."""
        code = y.astype(int)
        return {"lower": code - 1, "upper": (code + 1) % (self.family.cutpoints + 1) - 1}

    def predictors(self, eta: Mapping[str, Array], values: Values, y: Array = None) -> dict[str, Array]:
        """What the family's methods take for these rows. `y` gives ordinal responses other than the observed."""
        own = {dpar: eta[dpar][..., self.rows] for dpar in self.family.dpars}
        if self.family.cutpoints:
            thresholds = self.thresholds(values)
            own["cutpoints"] = thresholds[..., None, :]
            for side, number in self.around(self.y["y"] if y is None else y).items():
                own[side] = thresholds[..., number] * (number >= 0)
        return own


@dataclass(frozen=True, eq=False)
class Description:
    """A latent Gaussian model: row i has the density of its family at eta_i = X_i beta + sum of block effects."""

    table: Table  # the rows used
    responses: tuple[Response, ...]
    regressions: Mapping[str, Regression]  # by dpar
    blocks: tuple[Block, ...]
    weights: Floats
    units: Mapping[str, Floats]  # by dpar, the size of each row's variation on the link scale
    constants: Mapping[str, float] = field(default_factory=dict)  # dpars that are not estimated, on the link scale
    notes: tuple[str, ...] = ()  # what the user should know about how the model was read

    @property
    def size(self) -> int:
        return len(self.weights)

    @cached_property
    def dpars(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(dpar for response in self.responses for dpar in response.family.dpars))

    @cached_property
    def fields(self) -> tuple[Field, ...]:
        """The fields that have nodes to integrate over."""
        return tuple(field for block in self.blocks for field in block.fields if not field.absorbed)

    @cached_property
    def all_regressions(self) -> dict[str, Regression]:
        """By label: those of the dpars, then the models for SDs and correlations."""
        return {**self.regressions, **{model.label: model for block in self.blocks for model in block.regressions}}

    @cached_property
    def coordinates(self) -> Coordinates:
        parameters = [regression.parameter for regression in self.regressions.values()]
        parameters += [response.cutpoints for response in self.responses if response.cutpoints]
        parameters += [parameter for block in self.blocks for parameter in block.parameters]
        return Coordinates(parameter for parameter in parameters if parameter.size)

    @property
    def df(self) -> int:
        """The number of estimated parameters, less the rotations that the likelihood cannot see."""
        return self.coordinates.size - sum(len(b.low_rank.symmetries()) for b in self.blocks if b.low_rank)

    @cached_property
    def is_gaussian(self) -> bool:
        """Whether the effects can be integrated out exactly."""
        random = {incidence.dpar for block in self.blocks for incidence in block.incidences}
        return all(random & set(r.family.dpars) <= set(r.family.gaussian_in) for r in self.responses)

    def for_likelihood(self) -> "Description":
        """The same model, in parameters that reach the boundaries where maxima often lie."""
        return replace(self, blocks=tuple(replace(block, linear=True) for block in self.blocks))

    def effects(self, values: Values, nodes: Nodes) -> dict[str, Array]:
        """Each block's effects at the levels in the data, shaped (..., levels, members)."""
        return {block.name: block.effects(values, block.scores(nodes)) for block in self.blocks}

    def predictors(self, values: Values, effects: Mapping[str, Array]) -> dict[str, Array]:
        """Each dpar on its link scale, shaped (..., rows), with the effects of the blocks given."""
        eta: dict[str, Array] = {dpar: np.full(self.size, self.constants.get(dpar, 0.0)) for dpar in self.dpars}
        for dpar, regression in self.regressions.items():
            eta[dpar] = regression.predictor(values) if regression.parameter.size else regression.design.offset
        for block in self.blocks:
            for incidence in block.incidences if block.name in effects else ():
                eta[incidence.dpar] = eta[incidence.dpar] + incidence.predictor(effects[block.name])
        if any(isinstance(response.family, gaussian_by_variance) for response in self.responses):
            eta["variance"] = eta["variance"] + sum(block.residual_variance(values) for block in self.blocks)
        return eta
