"""A parameter's prior and a response's family, as NumPyro distributions."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution, biject_to, constraints, transforms

from drm.arrays import Array, Floats
from drm.bayes.host import on_host
from drm.bayes.laws import Scale
from drm.bayes.predictive import observed_cells
from drm.bayes.priors import Prior
from drm.description import Response
from drm.effects.parameters import Values


class Range(constraints.Constraint):
    """The natural values that a parameter's prior allows. Samplers reach them from values that are free of units."""

    event_dim = 1

    def __init__(self, prior: Prior, name: str) -> None:
        self.prior, self.name = prior, name
        self.elements, self.scale = prior.elements_of(name), Scale.of(prior.parts[name].parameter)
        self.start = prior.coordinates.values(np.zeros(prior.coordinates.size))

    def __call__(self, natural: Array) -> Array:
        return ~jnp.isnan(FromFree(self).inv(jnp.asarray(natural))).any(-1)

    def feasible_like(self, prototype: Array) -> Array:
        return FromFree(self)(jnp.zeros_like(prototype))

    def tree_flatten(self) -> Any:
        return (), ((), vars(self))


class FromFree(transforms.Transform):
    domain = constraints.real_vector  # type: ignore[assignment]

    def __init__(self, codomain: Range) -> None:
        self.range = codomain

    @property
    def codomain(self) -> Range:  # type: ignore[override]
        return self.range

    def __call__(self, free: Array) -> Array:
        own = self.range
        return own.scale.natural(own.prior.link(own.name, own.elements.from_free(free), own.start))

    def _inverse(self, natural: Array) -> Array:
        own = self.range
        return own.elements.to_free(own.prior.forms(own.name, own.scale.link(natural), own.start))

    def log_abs_det_jacobian(self, free: Array, natural: Array, intermediates: object = None) -> Array:
        own = self.range
        x = own.elements.from_free(free)
        return own.elements.log_jacobian(x) + own.scale.log_jacobian(own.prior.link(own.name, x, own.start))

    def tree_flatten(self) -> Any:
        return (), ((), vars(self))


biject_to.register(Range, FromFree)


class ParameterLaw(Distribution):
    """The prior of one parameter on the scale that the user reads. It may depend on `earlier` link-scale values."""

    pytree_data_fields = ("earlier",)
    pytree_aux_fields = ("range",)
    arg_constraints: dict[str, Any] = {}

    def __init__(self, range: Range, earlier: Values) -> None:
        self.range, self.earlier = range, dict(earlier)
        super().__init__(event_shape=(len(range.elements.centre),), validate_args=False)

    @property
    def support(self) -> Range:  # type: ignore[override]
        return self.range

    def log_prob(self, value: Array, intermediates: object = None) -> Array:
        own, link = self.range, self.range.scale.link(jnp.asarray(value))
        return own.elements.log_density(own.prior.forms(own.name, link, self.earlier)) - own.scale.log_jacobian(link)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        own, keys = self.range, jax.random.split(key)
        x = own.elements.fill(own.elements.default.sample(keys[0], sample_shape), keys[1])
        return own.scale.natural(own.prior.link(own.name, x, self.earlier))


class _Cells(constraints.Constraint):
    """The responses were checked when the model was built, and one of a pair may be missing."""

    def __init__(self, event_dim: int, discrete: bool) -> None:
        self._event_dim, self._is_discrete = event_dim, discrete

    def __call__(self, value: Array) -> Array:
        return jnp.ones(jnp.shape(value)[: jnp.ndim(value) - self.event_dim], bool)

    def tree_flatten(self) -> Any:
        return (), ((), vars(self))


class ResponseLaw(Distribution):
    """The rows of one response, given all the linear predictors. Each row's log density carries its weight."""

    pytree_data_fields = ("eta", "values", "weights")
    pytree_aux_fields = ("response",)
    arg_constraints: dict[str, Any] = {}

    def __init__(self, response: Response, eta: Values, values: Values, weights: Floats) -> None:
        self.response, self.eta, self.values, self.weights = response, dict(eta), dict(values), weights[response.rows]
        super().__init__((len(response.rows),), (2,) * (response.family.responses - 1), validate_args=False)

    @property
    def support(self) -> constraints.Constraint:  # type: ignore[override]
        return _Cells(len(self.event_shape), self.response.family.discrete)

    def log_prob(self, value: Array, intermediates: object = None) -> Array:
        response, family = self.response, self.response.family
        if isinstance(value, jax.core.Tracer):
            names = list(self._prepared(observed_cells(response)))
            result = jax.ShapeDtypeStruct((len(names), *value.shape[: value.ndim - self.event_dim]), _real())
            stacked = on_host(lambda y: np.broadcast_arrays(*self._prepared(y).values()), result, value)
            y = dict(zip(names, stacked))
        else:
            y = self._prepared(np.asarray(value))
        values = jax.tree.map(jnp.asarray, self.values)
        eta = response.predictors(self.eta, values, y["y"] if family.cutpoints else None)
        density = family.log_density(y, {name: jnp.asarray(eta[name]) for name in family.predictors})
        return jnp.where(self.weights > 0, self.weights * density, 0.0)

    def _prepared(self, cells: Floats) -> dict[str, Floats]:
        family, cells = self.response.family, np.asarray(cells, float)
        columns = np.moveaxis(cells, -1, 0) if self.event_shape else [cells]
        return family.prepare({**self.response.y, **dict(zip(family.columns, columns))})

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        response, eta = self.response, self.response.predictors(self.eta, self.values)

        def draw(seed: Array, *arrays: Floats) -> Floats:
            own = {name: np.broadcast_to(a.astype(float), (*sample_shape, *a.shape)) for name, a in zip(eta, arrays)}
            return response.family.sample(np.random.default_rng(seed), own, response.y)

        result = jax.ShapeDtypeStruct(self.shape(sample_shape), _real())
        return on_host(draw, result, jax.random.bits(key, (4,), "uint32"), *map(jnp.asarray, eta.values()))


def _real() -> Any:
    return jnp.result_type(float)
