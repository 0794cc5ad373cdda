"""Coordinates, meshes and series."""

import mpmath
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist
from scipy.special import k1

from drm.errors import DataError, FormulaError
from drm.sources import ar1, mesh, spatial

SITES = [str(k) for k in range(1, 41)]
XY = pd.DataFrame(np.random.default_rng(1).random((40, 2)), range(1, 41), ["east", "north"])


@pytest.mark.parametrize(
    "table",
    [XY.reset_index(), XY.assign(site=SITES).reset_index(drop=True), pd.concat([XY, XY[::-1]]), 1e6 * XY + 1e7],
    ids=["numeric label column", "text label column", "a row per observation", "other units"],
)
def test_forms_of_coordinates(table):
    for build in (lambda xy: spatial(SITES, xy), lambda xy: spatial(SITES, mesh=mesh(xy, nodes=100))):
        first, second = (
            source.projection @ source.matrix(0) @ source.projection.T for source in map(build, [XY, table])
        )
        assert_allclose(first.toarray(), second.toarray(), atol=1e-9)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (XY.reset_index(drop=True), "'40' is in the data but not in the coordinates"),
        (XY.assign(depth=1.0), "Keep two"),
        (XY.drop(3).reindex(XY.index), "coordinates of '3' are missing"),
        (pd.concat([XY, XY[:1] + 1]), "'1' in more than one place"),
        (0 * XY, "two different locations"),
        (XY.to_numpy(), "by label"),
    ],
)
def test_faulty_coordinates(table, message):
    with pytest.raises(DataError, match=message):
        spatial(SITES, table)


@pytest.mark.parametrize("value", [0, -1, np.nan, "far", True])
def test_a_range_is_a_distance(value):
    with pytest.raises(FormulaError, match="positive distance"):
        spatial(SITES, XY, range=value)


def test_slopes_with_twin_sites():
    """Twins put 1e6 into Q, so differences need more than double precision."""
    xy = XY.to_numpy()[[0, 1, 2, 1, 3]]
    source = spatial(SITES[:5], pd.DataFrame(xy, SITES[:5]), range=None)
    apart = mpmath.matrix(cdist(xy, xy) / source.shape.unit)
    with mpmath.workdps(60):
        h = mpmath.mpf("1e-15")
        kernels = [(apart * mpmath.exp(-a)).apply(lambda x: mpmath.exp(-x)) + 1e-6 * mpmath.eye(5) for a in (-h, 0, h)]
        low, middle, high = (
            np.append(np.array((K**-1).tolist())[source.pattern], -mpmath.log(mpmath.det(K))) for K in kernels
        )
        exact = (high - low) / (2 * h), (high - 2 * middle + low) / h**2
    for slope, expected in zip(source.slopes(0), exact):
        assert (abs(np.append(*slope) - expected.astype(float)) < 1e-9 * (1 + abs(middle.astype(float)))).all()


def test_the_mesh_approximates_the_matern_covariance():
    source = spatial(SITES, mesh=mesh(XY, max_edge=0.03), range=0.5)
    P = source.projection.toarray()
    K = P @ np.linalg.solve(source.matrix(0).toarray(), P.T)
    x = np.maximum(np.sqrt(8) / 0.5 * cdist(XY, XY), 1e-12)
    assert_allclose(K, x * k1(x), atol=0.04)


@pytest.mark.parametrize("xy", [XY, XY.assign(north=0), XY.assign(north=XY["east"]), XY[:2]])
def test_meshes_have_the_size_asked_for_and_a_margin(xy):
    grid = mesh(xy, nodes=600, margin=0.7)
    assert 480 < len(grid.vertices) < 720
    for step in ([0.7, 0], [-0.7, 0], [0, 0.7], [0, -0.7]):
        points = xy.to_numpy() + step
        assert_allclose(grid.project(points) @ grid.vertices, points, atol=1e-12)


def test_what_a_mesh_refuses():
    with pytest.raises(DataError, match="outside the mesh"):
        spatial(SITES, mesh=mesh(XY)).extend(XY + 50, 0)
    with pytest.raises(DataError, match="larger `max_edge`"):
        mesh(XY, max_edge=1e-5)
    with pytest.raises(DataError, match="drm.mesh"):
        spatial(SITES, mesh=XY)


def test_the_unit_of_time_changes_only_how_phi_reads():
    times = np.array([0.1, 0.25, 0.7, 3.0])
    years, days = (ar1(["a"] * 4, times * unit) for unit in (1, 365.25))
    assert_allclose(years.precision(0.7).values, days.precision(0.7).values)
    assert_allclose(years.shape.value(0.7), days.shape.value(0.7) ** 365.25)


def test_phi_is_signed_where_the_gaps_can_tell():
    for times, support in [([1, 2, 4], "correlation"), ([0, 3, 33], "correlation"), ([0, 2, 6], "proportion")]:
        source = ar1(["a"] * 3, times)
        assert source.shape.support == support and list(source.labels) == [f"a:{time}" for time in times]
        assert abs(source.slopes(0)[0].values).max() > 0.1


def test_a_series_keeps_its_digits_as_phi_nears_one():
    assert_allclose(ar1(["a", "a"], [1, 2]).precision(20).logdet, 2 * np.log(np.cosh(20)), rtol=1e-14)


def test_times_that_differ_by_rounding_share_a_node():
    assert ar1(["a"] * 3, [0.3, 0.1 + 0.2, 1]).nodes == 2


def test_what_a_series_refuses():
    with pytest.raises(DataError, match="two times"):
        ar1(["a", "b"], [1, 2])
    with pytest.raises(DataError, match="finite numbers"):
        ar1(["a", "a"], [1, np.nan])
    with pytest.raises(DataError, match="whole steps"):
        ar1(["a", "a"], [1, 2]).extend([("a", 2.5)], -1)
