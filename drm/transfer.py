"""Carry parameter values between descriptions: of one model in other parameters, or of a like model or data."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from drm.arrays import Floats
from drm.description import Description
from drm.effects.block import Block
from drm.effects.covariances import Common, Correlated
from drm.effects.parameters import Parameter, Values
from drm.errors import listing, suggestion


def read_values(description: Description, given: Mapping[str, Any]) -> dict[str, Floats]:
    """Link-scale values from natural ones, given by name: a number, an array, or a mapping from labels."""
    parameters = description.coordinates.parameters
    values = {name: parameter.origin for name, parameter in parameters.items()}
    for name, each in given.items():
        if name not in parameters:
            raise ValueError(f"The model has no parameter '{name}' to start. {suggestion(name, parameters)}")
        parameter = parameters[name]
        natural = np.array(parameter.natural(parameter.origin))
        if isinstance(each, Mapping | pd.Series):
            for label, value in each.items():
                if label not in parameter.labels:
                    raise ValueError(f"'{name}' has no element '{label}'. {suggestion(label, parameter.labels)}")
                natural[parameter.labels.index(str(label))] = value
        elif np.size(each) in (1, parameter.size):
            natural[:] = np.ravel(each)
        else:
            raise ValueError(f"'{name}' takes one start for each of {listing(parameter.labels)}, not {np.size(each)}.")
        with np.errstate(all="ignore"):
            values[name] = parameter.link(natural)
        if not np.isfinite(values[name]).all():
            raise ValueError(f"The start of '{name}' must be finite and inside its range ({parameter.support}).")
    return values


def transfer(values: Values, source: Description, target: Description, margin: float = 0.0) -> dict[str, Floats]:
    """The values of `target` that say what `values` say of `source`, matched by name and label.

    What `source` lacks stays at its start. A `margin` keeps the result that far inside any boundary.
    """
    found = {}
    for name, parameter in target.coordinates.parameters.items():
        found[name] = parameter.origin.copy()
        if old := source.coordinates.parameters.get(name):
            place = pd.Index(old.labels).get_indexer(pd.Index(parameter.labels))
            found[name][place >= 0] = _relink(values[name], old, parameter, margin)[place[place >= 0]]
    blocks = {block.name: block for block in source.blocks}
    for block in target.blocks:
        old_block = blocks.get(block.name)
        if old_block and old_block.labels == block.labels:
            for part, (new, earlier) in enumerate(zip(block.covariances, old_block.covariances)):
                if type(new) is type(earlier) and isinstance(new, Correlated | Common):
                    root = np.asarray(old_block.root(values, part))[0]
                    set_covariance(block, part, root @ root.T, found, margin)
    return found


def set_covariance(block: Block, part: int, matrix: Floats, values: dict[str, Floats], margin: float = 0.0) -> None:
    """Write into `values` the parameters that give one of a block's covariances this matrix."""
    if block.basis is not None:
        matrix = np.linalg.solve(block.basis, np.linalg.solve(block.basis, matrix).T)
    covariance, parameters = block.covariances[part], {p.name: p for p in block.factors[part].parameters}
    assert isinstance(covariance, Correlated | Common)
    for name, label, link in covariance.links(block.setting, matrix, margin):
        values[name][parameters[name].labels.index(label)] = link


def _relink(link: Floats, old: Parameter, new: Parameter, margin: float) -> Floats:
    if new.kind == "rho":
        return new.link(np.clip(old.natural(link), max(margin, 1e-15), 1 - max(margin, 1e-15)))
    return link + np.log(old.unit / new.unit) / new.power if new.support == "positive" else link
