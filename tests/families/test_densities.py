"""Each log density and its first four derivatives, against mpmath at ordinary and extreme values."""

import jax
import mpmath as mp
import numpy as np
import pytest
from families.table import ROWS

STEP = mp.mpf(2) ** -100
# Central differences of orders 0 to 4, on the points -2..2.
STENCILS = ((0, 0, 1, 0, 0), (0, -0.5, 0, 0.5, 0), (0, 1, -2, 1, 0), (-0.5, 1, 0, -1, 0.5), (1, -4, 6, -4, 1))
QUICK = {"xla_backend_optimization_level": 0}


def cases(row):
    """Ordinary predictors, all at 0, and each in turn at -40 and 40, for every response; then the row's own edges."""
    free = [k for k, name in enumerate(row.family.predictors) if name not in row.fixed]
    etas = [row.eta, tuple(0 if k in free else value for k, value in enumerate(row.eta))]
    etas += [(*row.eta[:k], extreme, *row.eta[k + 1 :]) for k in free for extreme in (-40, 40)]
    return [(y, eta, row.constants) for y in row.values for eta in etas] + [(*e, row.constants)[:3] for e in row.edges]


def exact_derivatives(row, y, eta, constants, direction):
    y = [mp.mpf(v) for v in y] if np.ndim(y) else mp.mpf(y)
    points = [tuple(mp.mpf(e) + k * STEP * d for e, d in zip(eta, direction)) for k in range(-2, 3)]
    values = [row.exact(y, *point, *map(mp.mpf, constants.values())) for point in points]
    return [float(mp.fdot(stencil, values) / STEP**order) for order, stencil in enumerate(STENCILS)]


def computed_derivatives(family, y, eta, direction):
    """Orders 0 to 4 along a direction in forward mode, then order 1 again in reverse mode."""

    def density(eta):
        return family.kernel.log_density(y, dict(zip(family.kernel.predictors, eta)))

    def raised(f):
        def higher(eta):
            values, slopes = jax.jvp(f, (eta,), (direction,))
            return [*values, slopes[-1]]

        return higher

    forward = raised(raised(raised(raised(lambda eta: [density(eta)]))))
    return [*forward(eta), sum(g * d for g, d in zip(jax.grad(lambda eta: density(eta).sum())(eta), direction))]


def compare(row, grid):
    """Our derivatives at each (y, eta, constants, direction), and their errors: absolute below 1, relative above."""
    values, etas, constants, along = zip(*grid)
    y = row.columns(values, {name: [c[name] for c in constants] for name in row.constants})
    with jax.enable_x64(True):
        compute = jax.jit(computed_derivatives, static_argnums=0, compiler_options=QUICK)
        found = compute(row.family, row.family.prepare(y), list(np.array(etas, float).T), list(np.array(along).T))
    with mp.workdps(300 if min(map(min, etas)) < -100 else 200):
        exact = np.array([exact_derivatives(row, *point) for point in grid])[:, [0, 1, 2, 3, 4, 1]]
    found = np.array(found).T
    return found, np.abs(found - exact) / np.maximum(np.abs(exact), 1)


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.label)
def test_derivatives_match_high_precision(row):
    size = len(row.eta)
    directions = [*np.eye(size), *[np.linspace(1.07, -0.31, size)] * (size > 1)]  # the last mixes all predictors
    grid = [(*case, direction) for case in cases(row) for direction in directions]
    found, errors = compare(row, grid)
    wrong = [(point, error) for point, error in zip(grid, errors) if not error.max() < 1e-9]
    assert not wrong, "\n".join(map(str, wrong))
    if row.family.discrete:
        assert (found[:, 0] <= 0).all()


def test_tweedie_series_on_both_sides_of_its_change_of_method():
    row, grid, rounding = next(row for row in ROWS if row.family.name == "tweedie"), [], []
    for alpha in np.exp([-7, -3, -1, 0, 1, 2, 3, 4]):
        for m in max(36 / (1 + alpha), 1.6**2 * (1 + alpha)) * np.array([0.003, 0.1, 0.6, 0.999, 1.001, 3]):
            grid.append((1, (0, -np.log(m * alpha / (1 + alpha)) / 2, -np.log(alpha)), {}, np.array([0, 1.0, 0.3])))
            rounding.append(5e-14 * (m * (1 + alpha)) ** 2)
    errors = compare(row, grid)[1]
    assert errors[:, :3].max() < 1e-9
    assert (errors.max(axis=1) < 1e-9 + np.array(rounding)).all()  # the bound that the series documents
