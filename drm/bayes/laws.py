"""Prior densities on the link scale, Jacobians included: the defaults, and a user's NumPyro distributions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import special

from drm.arrays import Array, Bools, Floats, Ints
from drm.effects.parameters import SUPPORTS, Parameter, namespace
from drm.lazy import jax, jnp

LOG_2PI = float(np.log(2 * np.pi))
QUICK = {"xla_backend_optimization_level": 0}  # for code so small that optimising it would cost more than it saves


class Scale(NamedTuple):
    """How the user reads a link-scale value x: as shift + unit * support(x) ** power."""

    support: str = "real"
    unit: float = 1.0
    power: float = 1.0
    shift: float = 0.0

    @classmethod
    def of(cls, parameter: Parameter) -> Self:
        return cls(parameter.support, parameter.unit, parameter.power)

    @property
    def ends(self) -> tuple[float, float]:
        if self.support in ("real", "ordered"):
            return -np.inf, np.inf
        return float(self.natural(np.float64(-np.inf))), float(self.natural(np.float64(np.inf)))

    def natural(self, x: Array) -> Array:
        bare = SUPPORTS[self.support][0](x, namespace(x))
        return self.shift + self.unit * (bare if self.power == 1 else bare**self.power)

    def link(self, natural: Array) -> Array:
        bare = (natural - self.shift) / self.unit
        return SUPPORTS[self.support][1](bare if self.power == 1 else bare ** (1 / self.power), namespace(natural))

    def log_jacobian(self, x: Array) -> Array:
        """log|d natural / dx|, over the last axis."""
        xp = namespace(x)
        terms = {
            "real": lambda: 0 * x,
            "ordered": lambda: x * (np.arange(x.shape[-1]) > 0),
            "positive": lambda: self.power * x,
            "correlation": lambda: 2 * (np.log(2) - xp.logaddexp(x, -x)),
            "proportion": lambda: -self.power * xp.logaddexp(0, -x) - xp.logaddexp(0, x),
        }
        return (terms[self.support]() + np.log(self.unit * self.power)).sum(-1)


@dataclass(frozen=True)
class Default:
    """For each element, t = (x - loc) / scale is standard normal where a = 0, and else the logit of a Beta(a, b).

    That one form is a half-t on exp(x), an LKJ on tanh(x) and a uniform on expit(x), so MAP compiles nothing.
    """

    loc: Floats
    scale: Floats
    a: Floats
    b: Floats

    @classmethod
    def of(cls, loc: Array, scale: Array, a: Array = 0.0, b: Array = 0.0) -> Self:
        """Normal(loc, scale), unless a and b are given."""
        return cls(*np.array(np.broadcast_arrays(np.atleast_1d(loc), scale, a, b), dtype=float))

    @classmethod
    def half_t(cls, scale: Array) -> Self:
        """exp(x) is |t| on 3 degrees of freedom, times `scale`: t^2 / (3 + t^2) is Beta(1/2, 3/2)."""
        return cls.of(np.log(np.sqrt(3) * scale), 0.5, 0.5, 1.5)

    @classmethod
    def correlation(cls, a: Array) -> Self:
        """(1 + tanh x) / 2 is Beta(a, a)."""
        return cls.of(0.0, 0.5, a, a)

    @classmethod
    def joined(cls, laws: Sequence["Default"]) -> Self:
        return cls(*np.concatenate([np.empty((4, 0)), *(law._table for law in laws)], axis=1))

    def replaced(self, places: Ints | slice, other: "Default") -> Self:
        table = self._table
        table[:, places] = other._table
        return type(self)(*table)

    def take(self, places: Ints | Bools) -> Self:
        return type(self)(*self._table[:, places])

    @property
    def _table(self) -> Floats:
        return np.array([self.loc, self.scale, self.a, self.b])

    @cached_property
    def _constant(self) -> float:
        beta = self.a > 0
        return -np.log(self.scale).sum() - special.betaln(self.a[beta], self.b[beta]).sum() - LOG_2PI / 2 * sum(~beta)

    def log_density(self, x: Array) -> Array:
        """Summed over the last axis, in NumPy or JAX."""
        return self.kernel(x) + self._constant

    def kernel(self, x: Array) -> Array:
        """`log_density` without its constant."""
        t = (x - self.loc) / self.scale
        terms = t * (self.a - (self.a == 0) / 2 * t)
        if self.a.any():
            terms = terms - (self.a + self.b) * namespace(x).logaddexp(0, t)
        return terms.sum(-1)

    def slopes(self, x: Floats) -> tuple[Floats, Floats]:
        """The first and second derivatives in each element."""
        t, normal = (x - self.loc) / self.scale, self.a == 0
        p = special.expit(t)
        first, second = self.a - (self.a + self.b) * p - normal * t, -(self.a + self.b) * p * (1 - p) - normal
        return first / self.scale, second / self.scale**2

    def sample(self, key: Array, shape: tuple[int, ...]) -> Array:
        keys, shape = jax.random.split(key, 3), (*shape, len(self.loc))
        t = jax.random.normal(keys[0], shape)
        if self.a.any():
            up, down = (jax.random.loggamma(k, c + (c == 0), shape) for k, c in zip(keys[1:], (self.a, self.b)))
            t = jnp.where(self.a == 0, t, up - down)
        return self.loc + self.scale * t

    def draw(self, rng: np.random.Generator, count: int) -> Floats:
        """`sample` in NumPy, which spares prior predictive checks a compilation."""
        shape = count, len(self.loc)
        up, down = (np.log(rng.gamma(c + (c == 0), size=shape)) for c in (self.a, self.b))
        return self.loc + self.scale * np.where(self.a == 0, rng.standard_normal(shape), up - down)


@dataclass(frozen=True, eq=False)
class Given:
    """A user's distribution for some elements of a parameter, cut off where the parameter's own range ends."""

    name: str
    distribution: Any
    scale: Scale
    places: Ints

    @cached_property
    def ends(self) -> tuple[Floats, Floats]:
        support = self.distribution.support
        support = getattr(support, "base_constraint", support)
        low, high = self.scale.ends
        return (
            np.maximum(np.full(len(self.places), getattr(support, "lower_bound", -np.inf), float), low),
            np.minimum(np.full(len(self.places), getattr(support, "upper_bound", np.inf), float), high),
        )

    @cached_property
    def is_narrow(self) -> bool:
        """Whether it rules out values that the parameter could take."""
        return bool((self.ends[0] > self.scale.ends[0]).any() or (self.ends[1] < self.scale.ends[1]).any())

    def holds(self, natural: Array) -> Array:
        return (natural > self.ends[0]) & (natural < self.ends[1])

    def log_density(self, x: Array) -> Array:
        """Summed over the last axis, in JAX."""
        density = self.distribution.log_prob(self.scale.natural(jnp.asarray(x)))
        return (density if self.distribution.event_shape else density.sum(-1)) + self.scale.log_jacobian(x)

    def from_free(self, free: Array) -> Array:
        """Any real numbers, mapped between the ends of a narrow prior. The result is on the link scale."""
        xp, (low, high) = namespace(free), self.ends
        if np.isfinite(low).all() and np.isfinite(high).all():
            return self.scale.link(low + (high - low) * xp.exp(-xp.logaddexp(0, -free)))
        return self.scale.link(low + xp.exp(free) if np.isfinite(low).all() else high - xp.exp(-free))

    def to_free(self, x: Array) -> Array:
        xp, natural, (low, high) = namespace(x), self.scale.natural(x), self.ends
        above = xp.log(natural - low) if np.isfinite(low).all() else 0.0
        return above - (xp.log(high - natural) if np.isfinite(high).all() else 0.0)

    def log_jacobian(self, x: Array) -> Array:
        """log|dx / d free|, which falls without limit at the ends and so keeps MAP off them."""
        xp, natural, (low, high) = namespace(x), self.scale.natural(x), self.ends
        total = sum(xp.log(sign * (natural - end)) for sign, end in ((1, low), (-1, high)) if np.isfinite(end).all())
        width = np.where(np.isfinite(high - low), high - low, 1.0)
        return (total - np.log(width)).sum(-1) - self.scale.log_jacobian(x)

    @cached_property
    def penalty(self) -> Callable[[Floats], tuple[Array, Array, Array]]:
        """The log density of the free values as a function of x, with its gradient and its Hessian or diagonal."""
        return _compiled_penalty(self.distribution, self.scale, len(self.places))

    def sample(self, key: Array, shape: tuple[int, ...]) -> Array:
        """By rejection, where the parameter's range cuts the distribution off."""
        joint = bool(self.distribution.event_shape)
        distribution = self.distribution if joint else self.distribution.expand([len(self.places)])

        def again(state: tuple[Array, Array]) -> tuple[Array, Array]:
            kept = self.holds(state[1]).all(-1, keepdims=True) if joint else self.holds(state[1])
            fresh = distribution.sample(jax.random.fold_in(key, state[0]), shape)
            return state[0] + 1, jnp.where(kept, state[1], fresh)

        empty = jnp.full((*shape, len(self.places)), jnp.nan, float)
        natural = jax.lax.while_loop(lambda s: ~self.holds(s[1]).all() & (s[0] < 10_000), again, (0, empty))[1]
        return self.scale.link(jnp.sort(natural) if self.scale.support == "ordered" else natural)


@lru_cache(maxsize=64)  # refits of a model share their priors
def _compiled_penalty(distribution: Any, scale: Scale, size: int) -> Callable[[Floats], tuple[Array, Array, Array]]:
    law = Given("", distribution, scale, np.arange(size))

    def value(x: Array) -> Array:
        return law.log_density(x) + (law.log_jacobian(x) if law.is_narrow else 0.0)

    def derivatives(x: Array) -> tuple[Array, Array, Array]:
        if distribution.event_shape or scale.support == "ordered":
            return value(x), jax.grad(value)(x), jax.hessian(value)(x)
        return value(x), *jax.jvp(jax.grad(value), (x,), (jnp.ones_like(x),))

    return jax.jit(derivatives, compiler_options=QUICK)
