"""A Matérn field of smoothness 1 on a mesh (Lindgren, Rue and Lindström 2011).

With the mass C, the stiffness G, kappa = sqrt(8) / range and H = kappa^2 C + G,

    Q = H C^-1 H / (4 pi kappa^2) = (kappa^2 C + 2 G + G C^-1 G / kappa^2) / (4 pi)

where 4 pi kappa^2 makes the variance 1, up to the errors of the mesh and its border.
"""

from collections.abc import Sequence, Sized
from types import ModuleType
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from drm.arrays import Array, Floats
from drm.lazy import jax, jnp
from drm.sources.base import Extension, Precision, Shape, Source, lower_triangle
from drm.sources.locations import look_up
from drm.sources.triangulation import Mesh


class Matern(Source):
    keyed_by = "place"

    def __init__(self, levels: Sequence[str], mesh: Mesh, fixed: float | None) -> None:
        from drm.sparse import Pattern

        self.labels, self._mesh = pd.Index(levels), mesh
        self.projection = mesh.project(look_up(levels, mesh.locations))
        self.shape = None if fixed else Shape("range", "positive", unit=mesh.scale)
        self._start = 8 * (mesh.scale / (fixed or mesh.scale)) ** 2

        self._mass, self._stiffness = c, g = mesh.elements()
        self.pattern, _ = lower_triangle(abs(g) @ abs(g))
        terms = sparse.diags_array(c, format="csr"), 2 * g, g @ sparse.diags_array(1 / c) @ g
        self._terms = np.array([term[self.pattern] for term in terms]) / (4 * np.pi)
        (rows, columns), self._g = lower_triangle(g)
        self._c, self._h = c[rows] * (rows == columns), Pattern(self.nodes, rows, columns)

    def _kappa2(self, a: Array, xp: ModuleType = np) -> Array:
        return self._start * xp.exp(-2 * a) if self.shape else self._start

    def _factor(self, kappa2: float) -> Any:
        return self._h.factor(kappa2 * self._c + self._g)

    def _solve(self, kappa2: float, x: Floats) -> Floats:
        factor = self._factor(kappa2)
        return np.full_like(x, np.nan) if factor is None else factor.solve(x)

    def precision(self, a: float) -> Precision:
        k2 = self._kappa2(a)
        factor = self._factor(k2)
        logdet = 2 * (-np.inf if factor is None else factor.logdet) - np.log(4 * np.pi * k2 * self._mass).sum()
        return Precision([k2, 1, 1 / k2] @ self._terms, logdet)

    def slopes(self, a: float) -> tuple[Precision, Precision]:
        """kappa^2 goes as exp(-2a), so H' = -2 kappa^2 C and H'' = -2 H'."""
        k2 = self._kappa2(a)
        factor, change = self._factor(k2), -2 * k2 * self._c
        trace, square = factor.inverse() @ change, factor.curvature(change[:, None])[0, 0]
        return (
            Precision([-2 * k2, 0, 2 / k2] @ self._terms, 2 * trace + 2 * self.nodes),
            Precision([4 * k2, 0, 4 / k2] @ self._terms, -4 * trace - 2 * square),
        )

    def correlate(self, z: Array, a: Array) -> Array:
        """u = H^-1 (4 pi kappa^2 C)^(1/2) z. JAX has no sparse Cholesky factor, so it calls back for the solve."""
        k2, dtype, g = jnp.asarray(self._kappa2(a, jnp), z.dtype), z.dtype, self._stiffness.tocoo()
        mass, stiffness = jnp.asarray(self._mass[:, None], dtype), jnp.asarray(g.data[:, None], dtype)

        # Numbers cross as bytes: the callback may run in a thread where JAX would round them to single precision.
        def on_host(k2: Array, x: Array) -> Array:
            k2, x = (np.asarray(raw).view(dtype)[..., 0].astype(float) for raw in (k2, x))
            return np.ascontiguousarray(self._solve(float(k2), x), dtype)[..., None].view(np.uint8)

        def solve(_: object, x: Array) -> Array:
            raw = [jax.lax.bitcast_convert_type(value, jnp.uint8) for value in (k2, x)]
            result = jax.ShapeDtypeStruct(raw[1].shape, jnp.uint8)
            return jax.lax.bitcast_convert_type(
                jax.pure_callback(on_host, result, *raw, vmap_method="sequential"), dtype
            )

        def times_h(u: Array) -> Array:
            return (k2 * mass * u).at[g.row].add(stiffness * u[g.col])

        return jax.lax.custom_linear_solve(times_h, jnp.sqrt(4 * np.pi * k2 * mass) * z, solve, symmetric=True)

    def variance(self, a: float) -> Floats:
        return np.ones(len(self.labels))

    def variance_at(self, new: Sized, a: float) -> Floats:
        return np.ones(len(new))

    def draw(self, rng: np.random.Generator, a: float, r: int) -> Floats:
        k2 = self._kappa2(a)
        return self._solve(k2, np.sqrt(4 * np.pi * k2 * self._mass)[:, None] * rng.standard_normal((self.nodes, r)))

    def extend(self, new: Sequence[str] | pd.DataFrame, a: float) -> Extension:
        xy = look_up(new, self._mesh.locations)
        return Extension(self._mesh.project(xy), sparse.csr_array((len(xy), len(xy))))
