"""A triangular mesh around a set of locations, with its linear finite elements."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from drm.arrays import Floats, Ints
from drm.errors import DataError
from drm.sources.locations import look_up, read_locations

MOST_NODES = 1_000_000


@dataclass(frozen=True, eq=False, repr=False)
class Mesh:
    """Made by `mesh`. It works in standard coordinates, (xy - centre) / scale, so that units never matter.

    >>> import drm, pandas as pd
    >>> xy = pd.DataFrame({"east": [0, 4, 0, 3], "north": [0, 0, 5, 4]}, index=["a", "b", "c", "d"])
    >>> isinstance(drm.mesh(xy, nodes=60), drm.Mesh)
    True
    """

    locations: pd.DataFrame
    centre: Floats
    scale: float  # the root mean square distance of the locations from their centre
    delaunay: Any

    def __repr__(self) -> str:
        return f"Mesh of {len(self.vertices)} nodes around {len(self.locations)} locations"

    @property
    def vertices(self) -> Floats:
        """The coordinates of the nodes, in the units of the locations.

        >>> import drm, pandas as pd
        >>> xy = pd.DataFrame({"east": [0, 4, 0, 3], "north": [0, 0, 5, 4]}, index=["a", "b", "c", "d"])
        >>> drm.mesh(xy, nodes=60).vertices.shape[1]
        2
        """
        return self.centre + self.scale * self.delaunay.points

    @property
    def triangles(self) -> Ints:
        """The three nodes of each triangle, without the flat ones that rounding leaves along straight borders.

        >>> import drm, pandas as pd
        >>> xy = pd.DataFrame({"east": [0, 4, 0, 3], "north": [0, 0, 5, 4]}, index=["a", "b", "c", "d"])
        >>> drm.mesh(xy, nodes=60).triangles.shape[1]
        3
        """
        area = _areas(self.delaunay.points[self.delaunay.simplices])
        return self.delaunay.simplices[area > 1e-6 * np.median(area)]

    def elements(self) -> tuple[Floats, sparse.csr_array]:
        """The lumped mass C, a third of the area around each node, and the stiffness G, in standard coordinates.

        A triangle adds e_i . e_j / (4 area) to G_ij, where e_i is the side opposite its corner i.
        """
        triangles = self.triangles
        corners = self.delaunay.points[triangles]
        area, sides = _areas(corners), np.roll(corners, 1, axis=1) - np.roll(corners, -1, axis=1)
        local = sides @ sides.transpose(0, 2, 1) / (4 * area[:, None, None])
        places = np.repeat(triangles, 3, axis=1).ravel(), np.tile(triangles, 3).ravel()
        return np.bincount(triangles.ravel(), np.repeat(area / 3, 3)), sparse.csr_array((local.ravel(), places))

    def project(self, xy: Floats) -> sparse.csr_array:
        """Linear interpolation from the nodes to the points `xy`."""
        points = (xy - self.centre) / self.scale
        inside = self.delaunay.find_simplex(points)
        if (inside < 0).any():
            x, y = xy[inside.argmin()]
            raise DataError(f"The location ({x:g}, {y:g}) is outside the mesh. Build the mesh with it, and fit again.")
        affine = self.delaunay.transform[inside]
        two = np.einsum("nij,nj->ni", affine[:, :2], points - affine[:, 2])
        weights = np.column_stack([two, 1 - two.sum(axis=1)])
        places = np.repeat(np.arange(len(xy)), 3), self.delaunay.simplices[inside].ravel()
        return sparse.csr_array((weights.ravel(), places), shape=(len(xy), self.delaunay.npoints))


def _areas(corners: Floats) -> Floats:
    return abs(np.linalg.det(corners[:, 1:] - corners[:, :1])) / 2


def _lattice(outline: Floats, edge: float, margin: float) -> Floats:
    """Nested triangular lattices: the finest covers the convex outline, and the spacing doubles with distance."""
    from scipy.spatial import ConvexHull

    def around(reach: float, spacing: int) -> Ints:
        circle = np.exp(2j * np.pi * np.arange(12) / 12)
        rim = (outline[:, None] + reach * np.column_stack([circle.real, circle.imag])).reshape(-1, 2)
        hull = ConvexHull(rim @ np.linalg.inv(basis) / spacing)
        if hull.volume > MOST_NODES:
            raise DataError(f"The mesh would have over {MOST_NODES:,} nodes. Give a larger `max_edge`, or `nodes`.")
        axes = (np.arange(np.floor(low), high + 1) for low, high in zip(hull.min_bound, hull.max_bound))
        cells = np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, 2)
        for face in hull.equations:
            cells = cells[cells @ face[:2] + face[2] <= 1e-9]
        return spacing * cells.astype(int)

    basis = edge * np.array([[1, 0], [0.5, np.sqrt(0.75)]])
    rings, spacing = [around(1.5 * edge, 1)], 1
    while (1.5 * spacing - 1) * edge < margin:
        spacing *= 2
        rings.append(around(2.5 * spacing * edge, spacing))
    return np.unique(np.concatenate(rings), axis=0) @ basis


def mesh(xy: Any, *, nodes: int | None = None, max_edge: float | None = None, margin: float | None = None) -> Mesh:
    """A mesh for `spatial(1 | site, mesh = ...)` around the labelled coordinates `xy`.

    Give about how many `nodes` it should have (by default twice the locations, from 500 to 2,000), or `max_edge`, the
    side of the triangles among the locations. Ever larger triangles reach at least `margin` beyond them (by default
    half the width of the region), because the field's variance is inflated near the border.

    >>> import drm, pandas as pd
    >>> xy = pd.DataFrame({"east": [0, 4, 0, 3], "north": [0, 0, 5, 4]}, index=["a", "b", "c", "d"])
    >>> len(drm.mesh(xy, max_edge=0.5).vertices) > len(drm.mesh(xy, max_edge=1).vertices)
    True
    """
    from scipy.spatial import ConvexHull, Delaunay

    if nodes is not None and max_edge is not None:
        raise ValueError("Give mesh() `nodes` or `max_edge`, not both.")
    for name, value, least in [("nodes", nodes, 49), ("max_edge", max_edge, 0), ("margin", margin, 0)]:
        if value is not None and not least < value < np.inf:
            raise ValueError(f"The `{name}` of a mesh must be a number above {least}, not {value}.")
    locations = read_locations(xy)
    points = np.unique(look_up(locations.index, locations), axis=0)
    if len(points) < 2:
        raise DataError("A mesh needs at least two different locations.")
    centre, scale = points.mean(axis=0), float(np.sqrt(points.var(axis=0).sum()))
    points = (points - centre) / scale
    outline = points[ConvexHull(points, qhull_options="QJ").vertices] if len(points) > 3 else points  # QJ: transects
    reach = np.linalg.norm(outline, axis=1).max() if margin is None else margin / scale

    if max_edge is not None:
        return Mesh(locations, centre, scale, Delaunay(_lattice(outline, max_edge / scale, reach)))
    wanted = nodes or int(np.clip(2 * len(points), 500, 2000))
    edge, tried = 3 / np.sqrt(wanted), []
    for _ in range(6):
        tried.append(_lattice(outline, edge, reach))
        edge *= (len(tried[-1]) / wanted) ** 0.7  # the count goes as edge^-2 in a region, and edge^-1 on a line
    return Mesh(locations, centre, scale, Delaunay(min(tried, key=lambda lattice: abs(len(lattice) - wanted))))
