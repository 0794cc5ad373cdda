"""Covariance factors as plain data.

Every entry of every factor L is a constant times a product of atoms, and an atom is a smooth function of one
link-scale value. So one table serves NumPy, JAX and the exact derivatives of the Laplace path, and a new shape of
covariance compiles nothing.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from drm.arrays import Array, Bools, Floats, Ints
from drm.effects.parameters import Parameter, Values, namespace
from drm.effects.regression import Regression


class Smooth(NamedTuple):
    value: Callable[[Array, Any], Array]  # of x and an array namespace
    slopes: Callable[[Floats, Floats], tuple[Array, Array]]  # the first two derivatives, from x and the value


def _root_logistic(rate: float) -> Smooth:
    """h = sqrt(expit(rate x)), for which h' = rate h (1 - h^2) / 2."""
    return Smooth(
        lambda x, xp: xp.exp(-xp.logaddexp(0, -rate * x) / 2),
        lambda x, h: (rate * h * (1 - h * h) / 2, rate**2 * h * (1 - h * h) * (1 - 3 * h * h) / 4),
    )


FUNCTIONS = {
    "identity": Smooth(lambda x, xp: x, lambda x, h: (1.0, 0.0)),
    "exp": Smooth(lambda x, xp: xp.exp(x), lambda x, h: (h, h)),
    "tanh": Smooth(lambda x, xp: xp.tanh(x), lambda x, h: (1 - h * h, -2 * h * (1 - h * h))),
    "sech": Smooth(lambda x, xp: 1 / xp.cosh(x), lambda x, h: (-h * np.tanh(x), h * (1 - 2 * h * h))),
    "sin": Smooth(lambda x, xp: xp.sin(x), lambda x, h: (np.cos(x), -h)),
    "cos": Smooth(lambda x, xp: xp.cos(x), lambda x, h: (-np.sin(x), -h)),
    "sqrt(expit)": _root_logistic(1),
    "sqrt(1 - expit)": _root_logistic(-1),
    "sqrt((1 + tanh) / 2)": _root_logistic(2),
    "sqrt((1 - tanh) / 2)": _root_logistic(-2),
}


class Atoms(NamedTuple):
    """A function of each element of a parameter, or of a regression, which is one atom that differs by level."""

    function: str
    of: Parameter | Regression

    @property
    def count(self) -> int:  # type: ignore[override]
        return self.of.size if isinstance(self.of, Parameter) else 1

    def values(self, values: Values) -> Array:
        """Shaped (..., levels or 1, count)."""
        of = self.of
        x = values[of.name][..., None, :] if isinstance(of, Parameter) else of.predictor(values)[..., None]
        return FUNCTIONS[self.function].value(x, namespace(x))


def padded(groups: Ints, size: int) -> Ints:
    """For each of `size` groups, a row of the positions at which it occurs in `groups`, padded with -1."""
    order, counts = np.argsort(groups, kind="stable"), np.bincount(groups, minlength=size)
    table = np.full((size, counts.max(initial=0)), -1)
    table[groups[order], np.arange(len(groups)) - (np.cumsum(counts) - counts)[groups[order]]] = order
    return table


@dataclass(frozen=True, eq=False)
class CovarianceFactor:
    """A sparse members by rank matrix: L[member[e], column[e]] += constant[e] * prod(atoms[product[e]]).

    The atoms are numbered through `atoms` in turn, and -1 in `product` stands for the number 1.
    """

    members: int
    rank: int
    atoms: tuple[Atoms, ...]
    member: Ints
    column: Ints
    constant: Floats
    product: Ints

    @classmethod
    def of(
        cls, members: int, atoms: Sequence[Atoms], entries: Sequence[tuple[int, int, float, Sequence[int]]]
    ) -> "CovarianceFactor":
        """From a list of (member, column, constant, atom numbers)."""
        member, column, constant, products = zip(*entries)
        width = max(1, *map(len, products))
        product = np.array([[*numbers, *[-1] * (width - len(numbers))] for numbers in products])
        table = np.array(member), np.array(column), np.array(constant, float), product
        return cls(members, max(column) + 1, tuple(atoms), *table)

    @property
    def parameters(self) -> list[Parameter]:
        return [atoms.of if isinstance(atoms.of, Parameter) else atoms.of.parameter for atoms in self.atoms]

    @property
    def by_level(self) -> bool:
        return any(isinstance(atoms.of, Regression) for atoms in self.atoms)

    @cached_property
    def by_member(self) -> Ints:
        return padded(self.member, self.members)

    def times(self, atoms: Atoms, which: Ints | int = 0) -> "CovarianceFactor":
        """Each entry multiplied by one of `atoms`."""
        number = np.broadcast_to(sum(a.count for a in self.atoms) + which, len(self.member))
        return replace(self, atoms=(*self.atoms, atoms), product=np.column_stack([self.product, number]))

    def squared(self) -> "CovarianceFactor":
        return replace(self, constant=self.constant**2, product=np.hstack([self.product, self.product]))

    def select(self, entries: Bools) -> "CovarianceFactor":
        """These entries alone, with their columns renumbered."""
        kept, column = np.unique(self.column[entries], return_inverse=True)
        table = self.member[entries], column, self.constant[entries], self.product[entries]
        return CovarianceFactor(self.members, len(kept), self.atoms, *table)

    def entries(self, values: Values) -> Array:
        """Shaped (..., levels or 1, entries + 1), with a last 0 for the index -1 to pick."""
        parts = [atoms.values(values) for atoms in self.atoms]
        xp, shape = namespace(*parts), np.broadcast_shapes((1,), *(part.shape[:-1] for part in parts))
        parts = [xp.broadcast_to(part, (*shape, part.shape[-1])) for part in parts]
        table = xp.concatenate([*parts, xp.ones((*shape, 1))], axis=-1)
        return xp.concatenate([self.constant * table[..., self.product].prod(-1), xp.zeros((*shape, 1))], axis=-1)

    def matrix(self, values: Values) -> Array:
        """L, shaped (..., levels or 1, members, rank)."""
        dense = self.entries(values)[..., self._cells].sum(-1)
        return dense.reshape(*dense.shape[:-1], self.members, self.rank)

    def apply(self, values: Values, u: Array) -> Array:
        """L u for each level: from (..., levels, rank) to (..., levels, members)."""
        if self.by_level or 4 * self.by_member.shape[1] < self.rank:
            return (self.entries(values)[..., self.by_member] * u[..., self.column[self.by_member]]).sum(-1)
        return u @ self.matrix(values)[..., 0, :, :].swapaxes(-1, -2)

    @cached_property
    def _cells(self) -> Ints:
        return padded(self.member * self.rank + self.column, self.members * self.rank)
