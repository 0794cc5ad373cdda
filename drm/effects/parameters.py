"""Parameters, on the three scales that they are met on.

natural  what the user reads: an SD, a correlation, a coefficient
link     unconstrained: a log SD, a Fisher z, a coefficient. Every formula of the model takes these, as `Values`
working  `link = origin + basis @ working`, free of the data's units and 0 at the start. Optimisers move these
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from drm.arrays import Array, Floats

type Values = Mapping[str, Array]  # link-scale values by parameter name, with any leading axes for draws


def namespace(*arrays: Array) -> Any:
    """jax.numpy if any of the arrays is JAX's, and else NumPy, which compiles nothing."""
    foreign = [array for array in arrays if not isinstance(array, np.ndarray | np.generic | float | int)]
    return foreign[0].__array_namespace__() if foreign else np


def _ordered(x: Array, xp: Any) -> Array:
    return xp.cumsum(xp.concatenate([x[..., :1], xp.exp(x[..., 1:])], axis=-1), axis=-1)


def _gaps(x: Array, xp: Any) -> Array:
    return xp.concatenate([x[..., :1], xp.log(xp.diff(x, axis=-1))], axis=-1)


type _Map = Callable[[Array, Any], Array]

# From the link scale to the natural one, and back.
SUPPORTS: dict[str, tuple[_Map, _Map]] = {
    "real": (lambda x, xp: x, lambda x, xp: x),
    "positive": (lambda x, xp: xp.exp(x), lambda x, xp: xp.log(x)),
    "correlation": (lambda x, xp: xp.tanh(x), lambda x, xp: xp.arctanh(x)),
    "proportion": (lambda x, xp: xp.exp(-xp.logaddexp(0, -x)), lambda x, xp: xp.log(x) - xp.log1p(-x)),
    "angle": (lambda x, xp: xp.sin(x) ** 2, lambda x, xp: xp.arcsin(xp.sqrt(x))),
    "ordered": (_ordered, _gaps),
}


@dataclass(frozen=True, eq=False)
class Parameter:
    """A named vector of unknowns, such as `b_mu` or `sd_site`."""

    name: str
    kind: str  # "b", "sd", "partial", "root", "loadings", "lv", "rho", "shape" or "cutpoints"
    labels: tuple[str, ...]
    support: str
    origin: Floats
    basis: Floats
    scale: Floats | float = 1.0  # a large but plausible natural value, or change in one
    unit: float = 1.0  # natural = unit * support(link) ** power
    power: float = 1.0

    @property
    def size(self) -> int:
        return len(self.labels)

    def natural(self, link: Array) -> Array:
        bare = SUPPORTS[self.support][0](link, namespace(link))
        return self.unit * (bare if self.power == 1 else bare**self.power)

    @cached_property
    def inverse_basis(self) -> Floats:
        diagonal = self.basis.diagonal()
        return np.diag(1 / diagonal) if np.count_nonzero(self.basis) == self.size else np.linalg.inv(self.basis)

    def link(self, natural: Array) -> Array:
        bare = natural / self.unit
        return SUPPORTS[self.support][1](bare if self.power == 1 else bare ** (1 / self.power), namespace(natural))


class Coordinates:
    """Several parameters laid end to end, as one working vector theta."""

    def __init__(self, parameters: Iterable[Parameter]) -> None:
        self.parameters = {parameter.name: parameter for parameter in parameters}
        self.slices: dict[str, slice] = {}
        self.size = 0
        for name, parameter in self.parameters.items():
            self.slices[name] = slice(self.size, self.size + parameter.size)
            self.size += parameter.size

    def values(self, theta: Array) -> dict[str, Array]:
        return {name: p.origin + theta[..., self.slices[name]] @ p.basis.T for name, p in self.parameters.items()}

    def theta(self, values: Values) -> Floats:
        """The inverse of `values`. A parameter that is left out stays at its start."""
        return self.direction({name: values[name] - p.origin for name, p in self.parameters.items() if name in values})

    def direction(self, changes: Values) -> Floats:
        """The change in theta that makes these changes on the link scale."""
        theta = np.zeros((*next((np.shape(change)[:-1] for change in changes.values()), ()), self.size))
        for name, change in changes.items():
            theta[..., self.slices[name]] = change @ self.parameters[name].inverse_basis.T
        return theta
