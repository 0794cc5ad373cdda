"""The variables that users read, by the names that they have under every method and in the NumPyro function."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from typing import NamedTuple

from drm.arrays import Array
from drm.description import Description
from drm.effects.block import Block
from drm.effects.parameters import Values
from drm.estimates import Quantity
from drm.quantities import parameters, read

AXES = {"cor": "pair", "cutpoints": "between"}  # any other vector runs over terms


class Variable(NamedTuple):
    name: str
    of: Quantity
    axes: dict[str, Sequence[str]]  # the labels along each
    support: str = "real"

    @property
    def labels(self) -> list[str]:
        """A name for each element, such as `b_mu[x]`."""
        return [f"{self.name}[{', '.join(key)}]" if key else self.name for key in product(*self.axes.values())]


def variables(description: Description) -> Iterator[Variable]:
    """Coefficients, SDs, correlations and the like: all that does not change when latent factors are rotated."""
    for name, (function, labels, support, *_) in parameters(description).items():
        if list(labels) == [""]:
            yield Variable(name, partial(_only, function), {}, support)
        else:
            yield Variable(name, function, {f"{name}_{AXES.get(name.partition('_')[0], 'term')}": labels}, support)


def factor_variables(block: Block) -> Iterator[Variable]:
    """The loadings of a block with latent factors, and the coefficients of their scores."""
    if block.low_rank:
        factors = {f"{block.name}_factor": [f"LV{k + 1}" for k in range(block.low_rank.rank)]}
        yield Variable(
            f"loadings_{block.name}", partial(loadings, block), {members_axis(block): block.labels, **factors}
        )
    if block.trend:
        own = block.trend.coefficients
        yield Variable(own.name, partial(read, own.name), {f"{own.name}_term": own.labels})


def covariance_variable(block: Block) -> Variable:
    axes: dict[str, Sequence[str]] = {members_axis(block): block.labels, f"{block.name}_other_term": block.labels}
    return Variable(f"Sigma_{block.name}", lambda values: block.covariance(values)[..., 0, :, :], axes)


def members_axis(block: Block) -> str:
    return f"{block.name}_term"


def loadings(block: Block, values: Values) -> Array:
    """Shaped (..., members, factors)."""
    return block.root(values)[..., 0, :, :]


def _only(function: Quantity, values: Values) -> Array:
    return function(values)[..., 0]
