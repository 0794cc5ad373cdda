"""NumPyro's No-U-Turn transition, compiled once for all the chains of all the models of one shape.

The prior is traced by JAX. The likelihood is called back, so that it runs on the compiled loops of the Laplace path
and costs no compilation; those release the GIL, and so chains run in threads on one device.
"""

import threading
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer import hmc_util

from drm.arrays import Array, Floats
from drm.bayes.diagnostics import MAX_DEPTH
from drm.bayes.host import double_precision, on_host
from drm.bayes.laws import QUICK
from drm.bayes.target import Metric, Target

STATISTICS = ("lp", "energy", "acceptance_rate", "n_steps", "tree_depth", "diverging", "step_size")

_chains: WeakValueDictionary[int, "Chain"] = WeakValueDictionary()  # by the number that compiled code knows them by


def _evaluate(number: Array, inputs: Floats) -> Floats:
    chain, result = _chains[int(number)], np.full(len(inputs) + 1, np.nan)
    if not chain.stop.is_set():  # NaN ends a trajectory at once
        chain.likelihood(inputs.copy(), result)
    return result


class _Traced:
    """A traced function that equals any other with the same operations and shapes, whatever its constants are."""

    def __init__(self, function: Callable[..., Any], example: Floats) -> None:
        closed = jax.make_jaxpr(function)(example)
        self.jaxpr, self.constants, self.size = closed.jaxpr, closed.consts, len(example)
        # Unlike a printed jaxpr, this text holds every number that stays in the code.
        evaluate = jax.jit(partial(jax.core.eval_jaxpr, self.jaxpr), keep_unused=True)
        self.text = evaluate.lower(self.constants, example).as_text()

    def __hash__(self) -> int:
        return hash(self.text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Traced) and self.text == other.text


def _transition(
    jaxpr: Any, constants: list[Array], metric: Metric, state: Array, momentum: Array, key: Array, controls: Array
) -> Array:
    """One draw. The state is (position, gradient, potential, the five numbers of dual averaging, statistics)."""
    size, (number, step, depth, target_accept) = len(momentum), controls

    def prepare(position: Array) -> list[Array]:
        return jax.core.eval_jaxpr(jaxpr, constants, metric(position))

    @jax.custom_vjp
    def log_likelihood(inputs: Array) -> Array:
        return with_gradient(inputs)[0]

    def with_gradient(inputs: Array) -> tuple[Array, Array]:
        result = on_host(_evaluate, jax.ShapeDtypeStruct((len(inputs) + 1,), inputs.dtype), number, inputs)
        return result[0], result[1:]

    log_likelihood.defvjp(with_gradient, lambda gradient, weight: (weight * gradient,))

    def potential(position: Array) -> Array:
        inputs, log_prior = prepare(position)
        return -log_likelihood(inputs) - log_prior

    kinetic = hmc_util.euclidean_kinetic_energy
    start = hmc_util.IntegratorState(state[:size], momentum, state[2 * size], state[size : 2 * size])
    leapfrog = hmc_util.velocity_verlet(potential, kinetic)[1]
    key = jax.random.wrap_key_data(key, impl="threefry2x32")
    tree = hmc_util.build_tree(leapfrog, kinetic, start, jnp.ones(size), step, key, max_tree_depth=(depth, MAX_DEPTH))
    accepted = tree.sum_accept_probs / tree.num_proposals
    averaging = hmc_util.dual_averaging()[1](target_accept - accepted, state[2 * size + 1 : 2 * size + 6])
    statistics = -tree.z_proposal_pe, tree.z_proposal_energy, accepted, tree.num_proposals, tree.depth, tree.diverging
    rest = jnp.array([tree.z_proposal_pe, *averaging, *statistics, step])
    return jnp.concatenate([tree.z_proposal, tree.z_proposal_grad, rest])


@lru_cache(maxsize=16)
def _compiled(traced: _Traced) -> Callable[..., Array]:
    options = QUICK if traced.size < 300 else None
    return jax.jit(partial(_transition, traced.jaxpr), compiler_options=options)


class Kernel(NamedTuple):
    transition: Callable[..., Array]
    constants: list[Array]

    @classmethod
    def of(cls, target: Target) -> "Kernel":
        def prepare(point: Array) -> tuple[Array, Array]:
            theta, z, log_prior = target.split(point)
            return jnp.concatenate([target.likelihood.inputs(theta), z]), log_prior

        with double_precision():
            traced = _Traced(prepare, target.metric.centre)
            return cls(_compiled(traced), jax.device_put(traced.constants))


class Segment(NamedTuple):
    positions: Floats
    gradients: Floats
    statistics: Floats


class Chain:
    """One chain, with a random stream of its own so that threads cannot change its draws."""

    def __init__(self, target: Target, kernel: Kernel, rng: np.random.Generator, stop: threading.Event) -> None:
        self.likelihood, self.kernel, self.rng, self.stop = target.likelihood.copy(), kernel, rng, stop
        self.size = len(target.metric.centre)
        self.state = np.zeros(2 * self.size + 6 + len(STATISTICS))
        self.number = id(self) % 2**52  # exact as a float
        _chains[self.number] = self

    @property
    def position(self) -> Floats:
        return self.state[: self.size]

    @property
    def _averaging(self) -> Floats:
        """The next log step size, its running average, the mean error, the count, and the point of shrinkage."""
        return self.state[2 * self.size + 1 : 2 * self.size + 6]

    @property
    def tuned_step(self) -> float:
        return float(np.exp(self._averaging[1]))

    def _move(self, step: float, depth: int, target_accept: float) -> None:
        momentum, key = self.rng.standard_normal(self.size), self.rng.integers(2**32, size=2, dtype=np.uint32)
        controls = np.array([self.number, step, depth, target_accept])
        self.state = np.array(
            self.kernel.transition(self.kernel.constants, self.metric, self.state, momentum, key, controls)
        )

    def place(self, metric: Metric, position: Floats, step: float) -> bool:
        """Start afresh from `position`, if the density is finite there.

        A step of length 0 from a huge potential is always accepted, and so finds the true potential and its gradient.
        """
        with double_precision():
            self.metric = jax.device_put(metric)
            self.state[:] = 0
            self.state[: self.size], self.state[2 * self.size] = position, 1e300
            self._move(0.0, 1, 0.0)
        self._averaging[:] = np.log(step) * np.array([1, 1, 0, 0, 1])
        return bool(self.state[2 * self.size] < 1e300)

    def run(self, count: int, step: float | None, target_accept: float, tick: Callable[[], object]) -> Segment:
        """`count` draws. Without a `step`, tune one as they go."""
        states = np.empty((count, len(self.state)))
        with double_precision():
            for at in range(count):
                if self.stop.is_set():
                    break
                # On a whitened posterior a fixed step could fall into time with the orbits, and so it is jittered.
                size = np.exp(self._averaging[0]) if step is None else step * self.rng.uniform(0.85, 1.15)
                self._move(size, MAX_DEPTH, target_accept)
                states[at] = self.state
                tick()
        return Segment(states[:, : self.size], states[:, self.size : 2 * self.size], states[:, -len(STATISTICS) :])
