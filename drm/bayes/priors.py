"""The joint prior of a model, as MAP and NUTS each read it.

Its independent elements x are linear in the working parameters, x = shift + matrix @ theta. Samplers move *free*
values, which are x on the scale of theta, except that a prior with bounds of its own is mapped onto the whole line.
"""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from drm.arrays import Array, Floats
from drm.bayes.defaults import ParameterPrior, default_priors
from drm.bayes.laws import QUICK, Default
from drm.bayes.names import apply_priors
from drm.description import Description
from drm.effects.block import Block
from drm.effects.parameters import Values, namespace
from drm.lazy import jax


def _times(matrix: Floats, x: Array) -> Array:
    """matrix @ x along the last axis, without the zeros of a diagonal."""
    return x * matrix.diagonal() if np.count_nonzero(matrix) == np.count_nonzero(matrix.diagonal()) else x @ matrix.T


def _put(x: Array, places: Array, new: Array) -> Array:
    """A copy of x with new values at these places of its last axis, in NumPy or JAX."""
    source = np.arange(x.shape[-1])
    source[places] = x.shape[-1] + np.arange(len(places))
    return namespace(x, new).concatenate([x, new], axis=-1)[..., source]


class Elements:
    """Independent elements: their density, and the map to them from free values."""

    def __init__(self, parts: list[ParameterPrior], centre: Floats, unit: Floats) -> None:
        self.centre, self.unit = centre, unit
        firsts = np.cumsum([0, *(part.parameter.size for part in parts)])
        self.given = [(first + law.places, law) for first, part in zip(firsts, parts) for law in part.given]
        self.narrow = [(places, law) for places, law in self.given if law.is_narrow]
        self.plain = np.ones(len(centre), bool)
        for places, _ in self.given:
            self.plain[places] = False
        self.default = Default.joined([part.default for part in parts]).take(self.plain)

    def log_density(self, x: Array) -> Array:
        rest = self.default.log_density(x[..., self.plain] if self.given else x)
        return sum((law.log_density(x[..., places]) for places, law in self.given), rest)

    def free_kernel(self, x: Array) -> Array:
        """The log density of the free values that give x, without the constants that depend on the data's units."""
        total = self.default.kernel(x[..., self.plain] if self.given else x)
        total = sum((law.log_density(x[..., places]) for places, law in self.given), total)
        return sum((law.log_jacobian(x[..., places]) for places, law in self.narrow), total)

    def from_free(self, free: Array) -> Array:
        x = self.centre + self.unit * free
        for places, law in self.narrow:
            x = _put(x, places, law.from_free(free[..., places]))
        return x

    def to_free(self, x: Array) -> Array:
        free = (x - self.centre) / self.unit
        for places, law in self.narrow:
            free = _put(free, places, law.to_free(x[..., places]))
        return free

    def log_jacobian(self, x: Array) -> Array:
        """log|dx / d free|."""
        narrow = (law.log_jacobian(x[..., places]) - np.log(self.unit[places]).sum() for places, law in self.narrow)
        return sum(narrow, np.log(self.unit).sum())

    def fill(self, plain: Array, key: Array) -> Array:
        """Draws of all the elements, given those that have the default prior."""
        x = _put(np.zeros((*plain.shape[:-1], len(self.plain))), np.flatnonzero(self.plain), plain)
        for at, (places, law) in enumerate(self.given):
            x = _put(x, places, law.sample(jax.random.fold_in(key, at), plain.shape[:-1]))
        return x


class Prior:
    """The priors of all the parameters. It is the `Penalty` that MAP adds to the marginal likelihood."""

    def __init__(self, description: Description, priors: Mapping[str, Any] | None = None) -> None:
        self.coordinates, self.parts = description.coordinates, default_priors(description)
        if priors:
            self.parts = apply_priors(description, self.parts, priors)
        start = self.coordinates.values(np.zeros(self.coordinates.size))
        self.shift = np.concatenate([np.empty(0), *(self.forms(name, start[name], start) for name in self.parts)])
        self.matrix = self._matrix()
        self._transpose, self._diagonal = self.matrix.T.tocsr(), self.matrix.nnz == self.coordinates.size
        self.elements = Elements(list(self.parts.values()), self.shift, np.sqrt((self.matrix**2).sum(axis=1)))

    def _matrix(self) -> sparse.csr_array:
        slices, cells = self.coordinates.slices, [np.empty((3, 0))]
        for name, part in self.parts.items():
            basis = part.parameter.basis
            if part.forms is None:
                pieces = [(name, basis)]
            else:  # where the forms undo the basis, drop what rounding leaves
                forms = sparse.csr_array(part.forms) if len(basis) > 100 else part.forms
                product = forms @ basis
                pieces = [(name, product * (np.abs(product) > 1e-11 * (abs(forms) @ np.abs(basis))))]
            if part.tied:
                pieces.append((part.tied[0], part.tied[1][None] @ self.parts[part.tied[0]].parameter.basis))
            for other, piece in pieces:
                i, j = np.nonzero(piece)
                cells.append(np.array([slices[name].start + i, slices[other].start + j, piece[i, j]]))
        i, j, entries = np.concatenate(cells, axis=1)
        return sparse.csr_array((entries, (i.astype(int), j.astype(int))), shape=(self.coordinates.size,) * 2)

    def forms(self, name: str, link: Array, earlier: Values) -> Array:
        """The elements x of one parameter."""
        part = self.parts[name]
        return (link if part.forms is None else _times(part.forms, link)) + self._tie(part, earlier)

    def link(self, name: str, x: Array, earlier: Values) -> Array:
        """The inverse of `forms`."""
        x = x - self._tie(self.parts[name], earlier)
        return _times(self._inverse_forms[name], x) if name in self._inverse_forms else x

    @cached_property
    def _inverse_forms(self) -> dict[str, Floats]:
        return {name: np.linalg.inv(part.forms) for name, part in self.parts.items() if part.forms is not None}

    def _tie(self, part: ParameterPrior, earlier: Values) -> Array:
        if part.tied is None:
            return 0.0
        return (earlier[part.tied[0]] @ part.tied[1])[..., None] * (np.arange(part.parameter.size) == 0)

    def values(self, x: Array) -> dict[str, Array]:
        """The parameters that have these elements, on the link scale."""
        values: dict[str, Array] = {}
        for name, place in self.coordinates.slices.items():
            values[name] = self.link(name, x[..., place], values)
        return values

    def elements_of(self, name: str) -> Elements:
        place = self.coordinates.slices[name]
        return Elements([self.parts[name]], self.elements.centre[place], self.elements.unit[place])

    def draws(self, count: int, rng: np.random.Generator) -> dict[str, Floats]:
        """Independent draws of the parameters, on the link scale."""
        x = self.elements.default.draw(rng, count)
        if self.elements.given:
            with jax.enable_x64(True):
                fill = jax.jit(lambda x, seed: self.elements.fill(x, jax.random.key(seed)), compiler_options=QUICK)
                x = np.asarray(fill(x, rng.integers(2**31)))
        return self.values(x)

    @cached_property
    def start(self) -> dict[str, Floats]:
        """Natural values for the parameters whose usual start lies where their prior is 0."""
        x = self.shift.copy()
        for places, law in self.elements.narrow:
            inside = law.from_free(np.log(self.elements.unit[places]) * (not np.isfinite(law.ends).all()))
            x[places] = np.where(law.holds(law.scale.natural(x[places])), x[places], inside)
        moved = [name for name, place in self.coordinates.slices.items() if (x != self.shift)[place].any()]
        return {name: self.parts[name].parameter.natural(self.values(x)[name]) for name in moved}

    def value(self, theta: Floats) -> float:
        """The log density of the elements, which is that of the link-scale values."""
        x = self.shift + self.matrix @ theta
        given = (float(value) for _, (value, _, _) in self._given(x))
        return sum(given, float(self.elements.default.log_density(x[self.elements.plain])))

    def slopes(self, theta: Floats) -> tuple[Floats, Floats]:
        x, plain = self.shift + self.matrix @ theta, self.elements.plain
        (first, second), hessian = np.zeros((2, len(x))), np.zeros((len(x), len(x)))
        first[plain], second[plain] = self.elements.default.slopes(x[plain])
        for places, (_, first[places], curvature) in self._given(x):
            if curvature.ndim == 1:
                second[places] = curvature
            else:
                hessian += self._transpose[:, places] @ (curvature @ self.matrix[places])
        if self._diagonal:
            hessian.flat[:: len(x) + 1] += second * self.matrix.data**2
        else:
            hessian += ((self._transpose * second) @ self.matrix).toarray()
        return self._transpose @ first, hessian

    def _given(self, x: Floats) -> list[tuple[Array, list[Floats]]]:
        if not self.elements.given:
            return []
        with jax.enable_x64(True):
            return [(at, [np.asarray(part) for part in law.penalty(x[at])]) for at, law in self.elements.given]

    def is_blind_to_rotation(self, block: Block) -> bool:
        """Whether each trait's loadings, and each predictor's score coefficients, are alike and normal about 0."""
        assert block.low_rank is not None
        if not block.low_rank.residual_scores:  # the likelihood is then also blind to scale, which no prior is
            return False
        turning = [self.parts[p.name] for p in block.parameters if p.kind in ("loadings", "lv") and p.size]
        return all(
            len(law.places) == part.parameter.size
            and type(law.distribution).__name__ == "Normal"
            and not law.distribution.shape()
            and law.distribution.loc == 0
            for part in turning
            for law in part.given
        )
