"""Special functions, with their first four derivatives in closed form.

Automatic differentiation of a stable formula is often unstable, and its graph doubles with each order. Here each
function is a generator of its value and derivatives, which is evaluated once, and only as far as it is needed.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import wraps
from itertools import islice

import numpy as np
from scipy import special

from drm.arrays import Array
from drm.lazy import custom_jvp, jax, jnp

LOG_2 = math.log(2)
LOG_2PI = math.log(2 * math.pi)
MAX_ORDER = 4


def require_order(order: int) -> None:
    if order > MAX_ORDER:
        raise NotImplementedError(f"Log densities have {MAX_ORDER} derivatives, and derivative {order} was asked for.")


def differentiable(derivatives: Callable[[Array], Iterator[Array]]) -> Callable[[Array], Array]:
    """The function f, in forward and reverse mode, from a generator of f(x), f'(x), f''(x), ..."""

    def rule(order: int, primals: tuple[Array], tangents: tuple[Array]) -> tuple[list[Array], list[Array]]:
        values = jet(order + 1, *primals)
        return values[:-1], [value * tangents[0] for value in values[1:]]

    @custom_jvp(rule, static=(0,))
    def jet(order: int, x: Array) -> list[Array]:
        require_order(order)
        return list(islice(derivatives(x), order + 1))

    return wraps(derivatives)(lambda x: jet(0, jnp.asarray(x, dtype=float))[0])


def polynomial(x: Array, coefficients: Sequence[float]) -> Array:
    """c0 + c1 x + c2 x^2 + ..., by Horner's rule."""
    total = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


@differentiable
def softplus(x: Array) -> Iterator[Array]:
    """log(1 + e^x)."""
    tail = jnp.exp(-jnp.abs(x))
    yield jnp.maximum(x, 0) + jnp.log1p(tail)
    larger = 1 / (1 + tail)
    p = jnp.where(x > 0, larger, tail * larger)
    yield p
    pq = tail * larger * larger
    yield pq
    yield pq * (1 - 2 * p)
    yield pq * (1 - 6 * pq)


def log_softplus(x: Array) -> Array:
    """log log(1 + e^x)."""
    far = x < -20
    return jnp.where(far, x - jnp.exp(jnp.where(far, x, 0)) / 2, jnp.log(softplus(jnp.where(far, 0, x))))


@differentiable
def exp_remainder(x: Array) -> Iterator[Array]:
    """e^x - 1 - x, in which the deviances of the Poisson, the gamma and their relatives do not cancel."""
    slope = jnp.expm1(x)
    series = x * x * polynomial(x, [1 / math.factorial(k) for k in range(2, 10)])
    yield jnp.where(jnp.abs(x) < 0.05, series, slope - x)
    yield slope
    yield from [jnp.exp(x)] * 3


@differentiable
def divergence(x: Array) -> Iterator[Array]:
    """1 + (x - 1) e^x. At x = log(p / q), q times this is p log(p / q) - p + q: a term of Kullback and Leibler's."""
    ratio = jnp.exp(x)
    yield jnp.where(jnp.abs(x) < 1, x * jnp.expm1(x) - exp_remainder(x), 1 + (x - 1) * ratio)
    yield from ((x + k) * ratio for k in range(MAX_ORDER))


@custom_jvp(lambda primals, tangents: (log_probability(*primals), *tangents))
def log_probability(x: Array) -> Array:
    """x itself, for a difference of logs that is truly at most 0 but can round to just above it.

    Only the sign of a rounding error changes: the derivatives are untouched, and a real excess still shows.
    """
    return jnp.where(x < 1e-12, -jnp.abs(x), x)


@differentiable
def log_inv_cloglog(x: Array) -> Iterator[Array]:
    """log(1 - exp(-e^x)): the log probability that a Poisson count with log mean x is not zero."""
    rate = jnp.exp(x)
    none, some, rare = jnp.exp(-rate), -jnp.expm1(-rate), x < -20
    yield jnp.where(rare, x - rate / 2, jnp.where(x < 0, jnp.log(some), jnp.log1p(-none)))
    rate = jnp.where(none > 0, rate, 0)  # every derivative has underflowed there, and 0 * inf is not 0
    g = jnp.where(rare, 1 - rate / 2, rate * none / some)
    yield g
    h = jnp.where(rare, -rate / 2, 1 - rate - g)  # g' / g
    yield g * h
    h1 = -rate - g * h
    yield g * (h * h + h1)
    h2 = -rate - g * (h * h + h1)
    yield g * (h * h * h + 3 * h * h1 + h2)


@differentiable
def log_ndtr(x: Array) -> Iterator[Array]:
    """log Phi(x), the log of the standard normal distribution function.

    In the lower tail Phi(x) / phi(x) is Laplace's continued fraction 1 / (-x + c1), with c_k = k / (-x + c_(k+1)).
    There the derivatives are those of log phi plus the cumulants of a variable whose moments are c1 c2 ... ck.
    """
    far, c = x < -5, [0.0 * x]
    for k in range(28, 0, -1):
        c.insert(0, k / (c[0] - x))
    c1, c2, c3, c4 = c[:4]
    log_phi = -(x * x + LOG_2PI) / 2
    tail = jax.lax.erfc(jnp.abs(x) / math.sqrt(2)) / 2
    yield jnp.where(x > 0, jnp.log1p(-tail), jnp.log(jnp.where(far, 1 / (c1 - x), tail)) + jnp.where(far, log_phi, 0))
    d1 = jnp.exp(log_phi) / jnp.where(x > 0, 1 - tail, tail)
    yield jnp.where(far, c1 - x, d1)
    d2 = -d1 * (x + d1)
    yield jnp.where(far, c1 * (c2 - c1) - 1, d2)
    d3 = -d2 * (x + 2 * d1) - d1
    yield jnp.where(far, c1 * (c2 * c3 - 3 * c1 * c2 + 2 * c1 * c1), d3)
    d4 = -d3 * (x + 2 * d1) - 2 * d2 * (1 + d2)
    yield jnp.where(far, c1 * (c2 * (c3 * c4 - 4 * c1 * c3 - 3 * c1 * c2 + 12 * c1 * c1) - 6 * c1**3), d4)


# B_2k / (2k (2k - 1)), the coefficient of x^(1 - 2k) in Stirling's series, which holds to 1e-16 from x = 8.
_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156, -3617 / 122400)
_SHIFT = 8
# Row n writes (x d/dx)^n in terms of x^j d^j/dx^j, for j = 1..n: Stirling numbers of the second kind.
_LOG_SCALE = ((1,), (1, 1), (1, 3, 1), (1, 7, 6, 1))


def stirling_derivatives(t: Array) -> Iterator[Array]:
    """log Gamma(x) - (x - 1/2) log x + x - log(2 pi) / 2 at x = e^t: the remainder of Stirling's formula.

    It vanishes as x grows, so a density written with it passes smoothly to its Poisson or normal limit. A small x
    is carried up to z = x + 8 by Gamma(x + 1) = x Gamma(x).
    """
    x = jnp.exp(t)
    small = x < _SHIFT
    z = jnp.where(small, x + _SHIFT, x)
    inverse, log_z = 1 / z, jnp.log(z)
    between = [x + k for k in range(1, _SHIFT)]

    def series(j: int) -> Array:
        rising = [c * math.perm(2 * k + j, j) for k, c in enumerate(_STIRLING)]
        return (-1) ** j * inverse * polynomial(inverse * inverse, rising)

    carried = (z - 0.5) * log_z - (x + 0.5) * t - _SHIFT - jnp.log(math.prod(between))
    yield series(0) + jnp.where(small, carried, 0)
    u, shares, scaled = x * inverse, [x / term for term in between], []
    for j, row in enumerate(_LOG_SCALE, start=1):
        poles = math.factorial(j - 1) * ((u**j + 1) / 2 + sum(share**j for share in shares))
        logs = t - log_z if j == 1 else math.factorial(j - 2) * (u ** (j - 1) - 1)
        term = series(j)
        scaled.append(jnp.where(small, u**j * term + (-1) ** j * (x * logs + poles), term))
        yield sum(weight * value for weight, value in zip(row, scaled))


stirling = differentiable(stirling_derivatives)


def log_factorial_remainder(k: Array) -> Array:
    """log k! - k log k + k in NumPy, without the cancellation of that formula."""
    large = np.where(k < _SHIFT, _SHIFT, k)
    series = (LOG_2PI + np.log(large)) / 2 + polynomial(large**-2.0, _STIRLING) / large
    return np.where(k < _SHIFT, special.gammaln(k + 1) - special.xlogy(k, k) + k, series)


def trigamma(x: Array) -> float:
    return float(special.polygamma(1, x))
