"""Calling NumPy from inside compiled JAX code."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from drm.arrays import Array


def on_host(function: Callable[..., Any], result: Any, *arrays: Array) -> Array:
    """`function(*arrays)`, an array with the shape and type of `result`. It must not itself use JAX.

    Unlike `jax.pure_callback` this lends the buffers as they are: it is ten times quicker, and float64 stays float64
    in whichever thread it runs.
    """

    def call(_: object, out: Any, *buffers: Any) -> None:
        np.asarray(out)[...] = function(*map(np.asarray, buffers))

    return buffer_callback(call, result, vmap_method="sequential")(*arrays)


@contextmanager
def double_precision() -> Iterator[None]:
    """Compute in float64 on the processor, whatever the caller's settings are. It holds for this thread alone."""
    with (
        jax.enable_x64(True),
        jax.default_device(jax.devices("cpu")[0]),
        jax.debug_nans(False),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        yield
