"""The series in the Tweedie density, and its partial derivatives.

A Tweedie variable is a sum of j gamma variables of shape alpha, with j Poisson. Where the mean equals y, let m be the
mean of j. In terms of the remainders R of the exponential and delta of Stirling's formula, the density there is

    sqrt(alpha) / (2 pi y) * sum over j >= 1 of exp(g_j),
    g_j = -(1 + alpha) j R(log(m / j)) - delta(j) - delta(j alpha).

The terms form a bell near j = m with variance m / (1 + alpha) (Dunn and Smyth 2005). A narrow bell, or one close to
0, is summed term by term. For any other the sum equals the integral, which a few Gauss-Hermite nodes give.

The fourth derivative of a term-by-term sum has an absolute rounding error up to 5e-14 (m (1 + alpha))^2. That shows
only for powers close to 1: it is 4e-8 at a power of 1.05, and 6e-7 at 1.02.
"""

import math
from collections.abc import Iterator
from functools import partial
from itertools import islice

import numpy as np

from drm.arrays import Array
from drm.families.special import divergence, require_order, stirling_derivatives
from drm.lazy import custom_jvp, jax, jnp

# The partial derivatives of one function, by their orders in log m and in log alpha.
type Partials = dict[tuple[int, int], Array]

_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(20)
_RULE = _NODES, np.log(_WEIGHTS) + _NODES**2 / 2


def log_series(log_m: Array, log_alpha: Array) -> Array:
    """The log of the sum over j of exp(g_j)."""
    return _jet(0, *jnp.broadcast_arrays(jnp.asarray(log_m, float), jnp.asarray(log_alpha, float)))[0, 0]


def _jet_rule(order: int, primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Partials, Partials]:
    f, keys = _jet(order + 1, *primals), _orders(order)
    return {key: f[key] for key in keys}, {
        (a, b): f[a + 1, b] * tangents[0] + f[a, b + 1] * tangents[1] for a, b in keys
    }


@custom_jvp(_jet_rule, static=(0,))
def _jet(order: int, log_m: Array, log_alpha: Array) -> Partials:
    """All partial derivatives up to an order. Nothing differentiates the loop, so its length may follow the data."""
    require_order(order)
    m, precision = jnp.exp(log_m), 1 + jnp.exp(log_alpha)
    sd = jnp.sqrt(m / precision)
    wide = (sd > 1.6) & (m * precision > 36)
    term = partial(_term, order, log_m, log_alpha, wide)

    # Terms are taken relative to the largest, so that neither the sum nor its derivatives cancel.
    below = jnp.maximum(jnp.floor(m), 1)
    misfit = [divergence(jnp.log(j) - log_m) for j in (below, below + 1)]
    peak = term(jnp.where(wide, 0.0, below + (misfit[1] < misfit[0])), 0.0)

    first = jnp.maximum(jnp.floor(m - 10 * sd), 1)
    count = jnp.where(wide, len(_NODES), jnp.ceil(20 * sd + 14 / precision + 3) - jnp.maximum(10 * sd - m, 0))

    def add(state: tuple[Array, Partials]) -> tuple[Array, Partials]:
        i, total = state
        node, log_weight = (jnp.where(i == np.arange(len(_NODES)), column, 0.0).sum() for column in _RULE)
        g = term(jnp.where(wide, node, first + i), log_weight)
        terms = _exp({key: g[key] - peak[key] for key in g})
        return i + 1, {key: total[key] + jnp.where(i < count, terms[key], 0) for key in total}

    zeros = dict.fromkeys(peak, jnp.zeros_like(m))
    _, total = jax.lax.while_loop(lambda state: jnp.any(state[0] < count), add, (0, zeros))
    return {key: peak[key] + value for key, value in _log(total).items()}


def _term(order: int, log_m: Array, log_alpha: Array, wide: Array, at: Array, log_weight: Array) -> Partials:
    """g_j for j = `at`; or for a wide bell, the log of the weighted integrand at the standard normal node `at`."""
    m, alpha = jnp.exp(log_m), jnp.exp(log_alpha)
    # The bell is closest to normal in (j / m)^(2/3). Under differentiation, a node keeps its ratio to m.
    spread = (m * (1 + alpha)) ** -0.5
    log_ratio = jnp.where(wide, 1.5 * jnp.log1p(at * spread / 1.5), jnp.log1p((at - m) / m))
    log_j = jnp.where(wide, log_m + log_ratio, jnp.log(at))
    log_step = jnp.where(wide, log_weight + log_m + jnp.log(spread) + log_ratio / 3, 0)

    misfit = m * divergence(log_ratio)
    misfits = [misfit, jnp.where(wide, misfit, m - at), *[jnp.where(wide, misfit, m)] * (order - 1)]
    counts = list(islice(stirling_derivatives(log_j), order + 1))
    shapes = list(islice(stirling_derivatives(log_j + log_alpha), order + 1))
    g = {}
    for a, b in _orders(order):
        gammas = shapes[a + b] + (0 if b else counts[a])
        g[a, b] = -(alpha if b else 1 + alpha) * misfits[a] - (jnp.where(wide, gammas, 0) if a else gammas)
    g[0, 0] += log_step
    if order:
        g[1, 0] += wide
    return g


def _orders(order: int) -> list[tuple[int, int]]:
    return [(a, b) for a in range(order + 1) for b in range(order + 1 - a)]


def _leibniz(f: Partials, g: Partials, a: int, b: int) -> Iterator[Array]:
    """The terms of derivative (a, b) of f = exp(g), from f' = f g', other than f times that derivative of g."""
    rest_a, rest_b = (a - 1, b) if a else (a, b - 1)
    for i, k in np.ndindex(rest_a + 1, rest_b + 1):
        if i or k:
            yield math.comb(rest_a, i) * math.comb(rest_b, k) * f[i, k] * g[a - i, b - k]


def _exp(g: Partials) -> Partials:
    f = {(0, 0): jnp.exp(g[0, 0])}
    for key in sorted(g)[1:]:
        f[key] = sum(_leibniz(f, g, *key), f[0, 0] * g[key])
    return f


def _log(f: Partials) -> Partials:
    g = {(0, 0): jnp.log(f[0, 0])}
    for key in sorted(f)[1:]:
        g[key] = (f[key] - sum(_leibniz(f, g, *key))) / f[0, 0]
    return g
