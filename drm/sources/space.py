"""Levels related by the distances between them."""

from collections.abc import Sequence, Sized
from numbers import Real
from types import ModuleType
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.linalg import cho_solve, cholesky

from drm.arrays import Array, Floats
from drm.errors import DataError, FormulaError
from drm.lazy import jnp
from drm.sources.base import Extension, Precision, Shape, Source, selection
from drm.sources.locations import look_up, read_locations
from drm.sources.matching import the_one_given
from drm.sources.matern import Matern
from drm.sources.matrices import check_dense
from drm.sources.triangulation import Mesh

NUGGET = 1e-6


def distances(a: Floats, b: Floats) -> Floats:
    return np.hypot(a[:, :1] - b[:, 0], a[:, 1:] - b[:, 1])


class Exponential(Source):
    """K = exp(-distance / range) + 1e-6 I, which is dense."""

    keyed_by = "place"

    def __init__(self, levels: Sequence[str], coords: Any, range: Any) -> None:
        check_dense(len(levels), "sites of spatial()", "Write mesh = m in place of coords, with m = drm.mesh(xy).")
        self.labels, self._locations = pd.Index(levels), read_locations(coords)
        self._xy, n = look_up(levels, self._locations), len(levels)
        self.projection, self.pattern = selection(np.arange(n), n), np.tril_indices(n)
        apart = distances(self._xy, self._xy)
        if not apart.any():
            raise DataError("spatial() needs at least two different locations, but all sites are in one place.")
        self._unit = float(np.median(apart[apart > 0]) if range in (None, ...) else range)
        self._apart = apart / self._unit
        self.shape = Shape("range", "positive", unit=self._unit) if range is None else None
        self._fixed: Precision | None = None

    def _decay(self, a: Array, xp: ModuleType = np) -> Array:
        return xp.exp(-a) if self.shape else 1.0

    def _kernel(self, a: Array, xp: ModuleType = np) -> Array:
        return xp.exp(-self._decay(a, xp) * self._apart) + NUGGET * xp.eye(self.nodes)

    def _root(self, a: float) -> Floats:
        return cholesky(self._kernel(a), lower=True)

    def _inverse(self, a: float) -> tuple[Floats, float]:
        root = self._root(a)
        return cho_solve((root, True), np.eye(self.nodes)), -2 * np.log(root.diagonal()).sum()

    def precision(self, a: float) -> Precision:
        if self._fixed is not None:
            return self._fixed
        q, logdet = self._inverse(a)
        precision = Precision(q[self.pattern], logdet)
        self._fixed = None if self.shape else precision
        return precision

    def slopes(self, a: float) -> tuple[Precision, Precision]:
        """Q' = -Q K' Q and Q'' = (2 Q K' Q K' - Q K'') Q, with K' = x e^-x, K'' = (x - 1) K' and x = d / range."""
        (q, _), x = self._inverse(a), self._decay(a) * self._apart
        change = x * np.exp(-x)
        first, second = q @ change, q @ ((x - 1) * change)
        square = first @ first
        return (
            Precision(-(first @ q)[self.pattern], -first.trace()),
            Precision(((2 * square - second) @ q)[self.pattern], square.trace() - second.trace()),
        )

    def correlate(self, z: Array, a: Array) -> Array:
        return (jnp.linalg.cholesky(self._kernel(a, jnp)) if self.shape else jnp.asarray(self._root(0))) @ z

    def variance(self, a: float) -> Floats:
        return np.full(self.nodes, 1 + NUGGET)

    def variance_at(self, new: Sized, a: float) -> Floats:
        return np.full(len(new), 1 + NUGGET)

    def draw(self, rng: np.random.Generator, a: float, r: int) -> Floats:
        return self._root(a) @ rng.standard_normal((self.nodes, r))

    def extend(self, new: Sequence[str] | pd.DataFrame, a: float) -> Extension:
        """Kriging."""
        xy, rate = look_up(new, self._locations), self._decay(a) / self._unit
        cross, own = (np.exp(-rate * distances(points, xy)) for points in (self._xy, xy))
        weights = cho_solve((self._root(a), True), cross).T
        return Extension(sparse.csr_array(weights), own + NUGGET * np.eye(len(xy)) - weights @ cross)


def spatial(levels: Sequence[str], coords: Any = None, mesh: Any = None, range: Any = ...) -> Source:
    """An exponential kernel on `coords`, or a Matérn field on `mesh`.

    A number fixes the `range`, and None estimates it. If it is left out, `coords` fixes it at the median distance
    between the levels, and `mesh` estimates it.
    """
    is_distance = isinstance(range, Real) and range is not True and 0 < float(range) < np.inf
    if not (is_distance or range is None or range is ...):
        raise FormulaError(f"The range of spatial() is {range!r}. Write a positive distance, or NULL to estimate it.")
    if the_one_given("spatial", coords=coords, mesh=mesh) == "coords":
        return Exponential(levels, coords, range)
    if not isinstance(mesh, Mesh):
        raise DataError(f"The mesh of spatial() must come from `drm.mesh(xy)`, but is a {type(mesh).__name__}.")
    return Matern(levels, mesh, None if range is ... else range)
