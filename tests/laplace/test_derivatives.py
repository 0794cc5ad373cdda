"""The compiled table of derivatives equals JAX's own, for every family."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from families.table import ROWS
from families.test_densities import QUICK, cases, computed_derivatives
from scipy import special

from drm.derivatives import Derivatives, positions
from drm.derivatives.elementary import Elementary
from drm.derivatives.native import compiled
from drm.derivatives.program import Program, Step
from drm.laplace.marginal import _log_density


def along(table, direction, order):
    tensor = table[:, positions(len(direction), order)]
    for _ in range(order):
        tensor = tensor @ direction
    return tensor


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.label)
def test_table_equals_jax(row, monkeypatch):
    monkeypatch.setattr("drm.derivatives.table._by_xla", None)  # every family of ours has a scalar form
    family, (values, etas, constants) = row.family.kernel, zip(*cases(row))
    y = row.family.prepare(row.columns(values, {name: [c[name] for c in constants] for name in row.constants}))
    eta, direction = np.array(etas, float).T, np.linspace(1.07, -0.31, len(row.eta))
    weights = np.linspace(0.5, 2, len(values))
    table = Derivatives(partial(_log_density, family), repr(family), True, len(eta), y, weights).at(eta, 4)
    with jax.enable_x64(True):
        compute = jax.jit(computed_derivatives, static_argnums=0, compiler_options=QUICK)
        expected = compute(row.family, y, list(eta), [np.full(len(values), d) for d in direction])
    for order in range(5):
        size = along(np.abs(table), np.abs(direction), order)
        assert (
            np.abs(along(table, direction, order) - weights * np.asarray(expected[order])) < 1e-9 * (1 + size)
        ).all()


def test_a_density_without_a_scalar_form_goes_to_xla():
    def density(eta, data):
        return data["y"] * jax.lax.lgamma(eta[0]) + jnp.sin(eta[1])

    x, y = np.linspace(1, 3, 700), np.linspace(2, 5, 700)
    table = Derivatives(density, "lgamma", False, 2, {"y": y}, np.ones(700)).at(np.array([x, x]), 2)
    np.testing.assert_allclose(table[:, positions(2, 2)[0, 0]], y * special.polygamma(1, x), rtol=1e-9)
    np.testing.assert_allclose(table[:, positions(2, 1)[1]], np.cos(x), rtol=1e-12)


def test_a_row_of_weight_zero_adds_nothing_even_where_its_density_is_not_finite():
    rows = Derivatives(lambda eta, data: jnp.log(eta[0]), "log", False, 1, {}, np.array([0.0, 2.0]))
    np.testing.assert_allclose(rows.at(np.array([[-1.0, 4.0]]), 2), [[0, 0, 0], [2 * np.log(4), 0.5, -0.125]])


@pytest.mark.parametrize("name", Elementary.FUNCTIONS)
@np.errstate(all="ignore")
def test_vector_functions_equal_the_c_library(name):
    rng = np.random.default_rng(0)
    sizes = np.concatenate(
        [10 ** rng.uniform(-320, 308, 20_000), rng.uniform(0, 3, 20_000), rng.uniform(0, 760, 20_000)]
    )
    x = np.concatenate([sizes, -sizes, [0, 1, -1, 709.7, -745.1, np.inf, -np.inf, np.nan]])
    program = Program()
    output = program.add(Step(name, (program.add(Step("input")),)))
    found = np.empty((len(x) // 8, 1, 8))
    compiled(name, False, lambda: (program, [output]))(x.reshape(found.shape), found)
    np.testing.assert_allclose(found.ravel(), getattr(np, name)(x), rtol=4.5e-16, atol=5e-324)
