"""lambda(theta): every number that multiplies a covariate in a linear predictor, with its derivatives."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from drm.arrays import Floats, Ints
from drm.effects.factor import FUNCTIONS, Atoms, padded
from drm.effects.parameters import Coordinates, Parameter


def stack_padded(tables: Sequence[np.ndarray], fill: float) -> np.ndarray:
    """Stack tables of different widths, filling on the right."""
    whole = np.full((sum(map(len, tables)), max(table.shape[1] for table in tables)), fill)
    at = 0
    for table in tables:
        whole[at : at + len(table), : table.shape[1]] = table
        at += len(table)
    return whole


class Multipliers:
    """lambda_j = constant_j * prod(atoms[product_j]), where each atom is h(origin + sum(weight * theta[index])).

    It begins with theta itself, then the number 1.
    """

    def __init__(self, coordinates: Coordinates) -> None:
        self.coordinates, self.one = coordinates, coordinates.size
        self._forms: list[tuple[Floats, Ints, Floats]] = []
        self._products: list[tuple[Floats, Ints]] = []
        self.functions: list[tuple[str, slice]] = []
        self.atoms = self.size = 0
        every = np.arange(coordinates.size)[:, None]
        self._add_atoms("identity", np.zeros(len(every)), every, np.ones(every.shape))
        self._add_products(np.ones(len(every) + 1), np.vstack([every, [[-1]]]))

    def add(self, atoms: Sequence[Atoms], product: Ints, constant: Floats) -> Ints:
        """Add products of atoms, and return their numbers: levels by products, or one row if no level differs."""
        numbers = [self._register(group) for group in atoms]
        levels = max([1, *map(len, numbers)])
        table = np.hstack([np.broadcast_to(n, (levels, n.shape[1])) for n in (*numbers, np.array([[-1]]))])
        first = self._add_products(np.tile(constant, levels), table[:, product].reshape(-1, product.shape[1]))
        return np.arange(first, self.size).reshape(levels, -1)

    def _register(self, atoms: Atoms) -> Ints:
        of = atoms.of
        if isinstance(of, Parameter):
            row, column = np.nonzero(of.basis)
            at = padded(row, of.size)
            origin, index, weight = of.origin, np.append(column, -1)[at], np.append(of.basis[row, column], 0.0)[at]
            name, shape = of.name, (1, -1)
        else:
            origin, index, weight = of.working.offset, of.working.index, of.working.value
            name, shape = of.parameter.name, (-1, 1)
        start = self.coordinates.slices[name].start if index.size else 0
        return self._add_atoms(atoms.function, origin, np.where(index < 0, -1, index + start), weight).reshape(shape)

    def _add_atoms(self, function: str, origin: Floats, index: Ints, weight: Floats) -> Ints:
        first, self.atoms = self.atoms, self.atoms + len(origin)
        self._forms.append((origin, index, weight))
        if function != "identity":
            self.functions.append((function, slice(first, self.atoms)))
        return np.arange(first, self.atoms)

    def _add_products(self, constant: Floats, product: Ints) -> int:
        first, self.size = self.size, self.size + len(constant)
        self._products.append((constant, product))
        return first

    def finish(self) -> None:
        """Join what was added. A last atom is the number 1, for -1 to pick."""
        origins, indices, weights = zip(*self._forms, (np.ones(1), np.full((1, 1), -1), np.zeros((1, 1))))
        constants, products = zip(*self._products)
        self.origin, self.constant = np.concatenate(origins), np.concatenate(constants)
        self.index, self.weight = stack_padded(indices, -1), stack_padded(weights, 0.0)
        self.product = stack_padded(products, -1)
        # The distinct thetas in each lambda, padded with 0, and where each mention of one adds to the Jacobian.
        mentions = self.index[self.product].reshape(self.size, -1)
        order, every = np.argsort(-mentions, axis=1), np.arange(self.size)[:, None]
        falling = mentions[every, order]
        fresh = falling >= 0
        fresh[:, 1:] &= falling[:, 1:] != falling[:, :-1]
        self.width, column = fresh.sum(axis=1), np.maximum(np.cumsum(fresh, axis=1) - 1, 0)
        self.touched = np.zeros((self.size, max(self.width.max(), 1)), np.int32)
        self.touched[np.nonzero(fresh)[0], column[fresh]] = falling[fresh]
        self.places = np.empty_like(mentions)
        self.places[every, order] = every * self.touched.shape[1] + column

    def at(self, theta: Floats) -> "MultipliersAt":
        x = self.origin + (np.append(theta, 0.0)[self.index] * self.weight).sum(1)
        h = x.copy()
        for function, which in self.functions:
            h[which] = FUNCTIONS[function].value(x[which], np)
        return MultipliersAt(self, x, h, self.constant * h[self.product].prod(1))


@dataclass(frozen=True)
class MultipliersAt:
    table: Multipliers
    x: Floats
    h: Floats
    values: Floats

    @cached_property
    def _slopes(self) -> Floats:
        slopes = np.zeros((2, len(self.x)))
        slopes[0] = 1
        for function, which in self.table.functions:
            slopes[:, which] = FUNCTIONS[function].slopes(self.x[which], self.h[which])
        return slopes

    def _partial(self, *places: int) -> Floats:
        """The derivative of each lambda in the arguments of the atoms at these places of its product."""
        product = self.table.product
        terms = self.h[product]
        for place in places:
            terms[:, place] = self._slopes[places.count(place) - 1, product[:, place]]
        return self.table.constant * terms.prod(1)

    @cached_property
    def jacobian(self) -> Floats:
        """d lambda / d theta, laid out as `table.touched`."""
        table = self.table
        partials = np.stack([self._partial(place) for place in range(table.product.shape[1])], axis=1)
        each = partials[:, :, None] * table.weight[table.product]
        return np.bincount(table.places.ravel(), each.ravel(), table.touched.size).reshape(table.touched.shape)

    def gradient(self, outer: Floats) -> Floats:
        """df / d theta from df / d lambda."""
        size = self.table.coordinates.size
        return np.bincount(self.table.touched.ravel(), (self.jacobian * outer[:, None]).ravel(), size)[:size]

    def add_curvature(self, outer: Floats, hessian: Floats) -> None:
        """Add the sum of df / d lambda_j times the Hessian of lambda_j."""
        table, width = self.table, self.table.product.shape[1]
        for first in range(width if table.functions or width > 1 else 0):
            for second in range(first + 1):
                size = outer * self._partial(first, second) * (0.5 if first == second else 1.0)
                a, b = table.product[size != 0, first], table.product[size != 0, second]
                terms = size[size != 0, None, None] * table.weight[a][:, :, None] * table.weight[b][:, None, :]
                i, j = table.index[a][:, :, None], table.index[b][:, None, :]
                np.add.at(hessian, (i, j), terms)
                np.add.at(hessian, (j, i), terms)
