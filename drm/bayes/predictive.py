"""Draws from the prior, and responses simulated from any draws."""

from collections.abc import Mapping

import numpy as np

from drm.arrays import Floats
from drm.bayes.priors import Prior
from drm.description import Description, Response
from drm.effects.block import Field
from drm.effects.parameters import Values
from drm.estimates import Draws


def observed_cells(response: Response) -> Floats:
    """Shaped (rows,), or (rows, 2) for a pair."""
    columns = [response.y[name] for name in response.family.columns[: response.family.responses]]
    return columns[0] if len(columns) == 1 else np.stack(columns, axis=-1)


def fresh_nodes(field: Field, values: Values, count: int, rng: np.random.Generator) -> Floats:
    """A draw of the field from its source for each of `count` draws of the parameters."""
    if field.shape:
        return np.array([field.source.draw(rng, a, field.factor.rank) for a in field.shape_value(values)])
    return field.source.draw(rng, 0.0, count * field.factor.rank).reshape(-1, count, field.factor.rank).swapaxes(0, 1)


def prior_draws(description: Description, prior: Prior, count: int, rng: np.random.Generator) -> Draws:
    values = prior.draws(count, rng)
    nodes = {field.name: fresh_nodes(field, values, count, rng) for field in description.fields}
    return Draws(values, nodes, description.effects(values, nodes))


def responses(
    description: Description, values: Values, effects: Mapping[str, Floats], rng: np.random.Generator
) -> Floats:
    """New responses for each draw: (draws, rows), or (draws, rows, 2) for a pair.

    Known sampling errors belong to the response and not to the truth behind it, so they are drawn afresh.
    """
    count, effects = len(next(iter(values.values()))), dict(effects)
    for block in (block for block in description.blocks if block.level == "known"):
        nodes = {field.name: fresh_nodes(field, values, count, rng) for field in block.fields if not field.absorbed}
        effects[block.name] = block.effects(values, block.scores(nodes))
    shape = count, description.size
    eta = {dpar: np.broadcast_to(each, shape) for dpar, each in description.predictors(values, effects).items()}
    result = np.empty((*shape, *observed_cells(description.responses[0]).shape[1:]))
    with np.errstate(over="ignore"):
        for response in description.responses:
            result[:, response.rows] = response.family.sample(rng, response.predictors(eta, values), response.y)
    return result
