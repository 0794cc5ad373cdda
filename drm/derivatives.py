"""Derivatives of one row's log density, compiled once for each density and size of chunk."""

import contextlib
import hashlib
import os
import pickle
import platform
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import combinations_with_replacement, product
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import platformdirs
from jax.experimental import serialize_executable
from llvmlite import binding

from drm.arrays import Array, Floats, Ints

type Density = Callable[[Sequence[Array], Mapping[str, Array]], Array]  # of the predictors and the row's data

_compiled: dict[str, Any] = {}
_compiling = threading.Lock()


def chunk_size(rows: int) -> int:
    return 256 if rows <= 768 else 1024 if rows <= 8192 else 8192


@cache
def positions(predictors: int, order: int) -> Ints:
    """Where each derivative of this order lies in a row of results; `positions(K, 2)[a, b]` is d2 l / d a d b."""
    listed = [key for k in range(order + 1) for key in combinations_with_replacement(range(predictors), k)]
    at = {key: i for i, key in enumerate(listed)}
    every = [at[tuple(sorted(key))] for key in product(range(predictors), repeat=order)]
    return np.array(every).reshape((predictors,) * order)


class Derivatives:
    """A density's weighted value and distinct partial derivatives, for rows whose data stay fixed.

    `key` identifies the density, and `lasting` says that it still will in another process.
    """

    def __init__(
        self, density: Density, key: str, lasting: bool, predictors: int, data: Mapping[str, Array], weights: Floats
    ) -> None:
        self.density, self.lasting, self.predictors, self.names = density, lasting, predictors, tuple(data)
        self.rows, chunk = len(weights), chunk_size(len(weights))
        self.key = f"{key} {self.names} {chunk}"
        columns = np.zeros((predictors + len(data) + 1, -(-self.rows // chunk) * chunk))
        for at, column in enumerate((*data.values(), weights), predictors):
            columns[at, : self.rows] = column
            columns[at, self.rows :] = columns[at, 0]
        # Chunks by columns by rows. The first columns are the predictors, for the caller to write in place.
        self.chunks = np.ascontiguousarray(columns.reshape(len(columns), -1, chunk).swapaxes(0, 1))

    def at(self, eta: Floats, order: int) -> Floats:
        """The derivatives at `eta`, which is predictors by rows."""
        whole = np.zeros((self.predictors, len(self.chunks) * self.chunks.shape[2]))
        whole[:, : self.rows] = eta
        self.chunks[:, : self.predictors] = whole.reshape(self.predictors, len(self.chunks), -1).swapaxes(0, 1)
        return self(order)

    def __call__(self, order: int) -> Floats:
        """Rows by derivatives up to `order`, at the predictors now in `chunks`."""
        with jax.enable_x64(True):
            function = _compiled.get(f"{self.key} {order}") or self._compile(order)
            return np.concatenate([np.asarray(result) for result in list(map(function, self.chunks))])[: self.rows]

    def _compile(self, order: int) -> Any:
        key, cpu = f"{self.key} {order}", jax.devices("cpu")[0]
        with _compiling, jax.default_device(cpu):
            path = _cache_folder() / hashlib.sha256(key.encode()).hexdigest()[:32] if self.lasting else None
            if key not in _compiled and path:
                with contextlib.suppress(Exception):  # a missing or damaged file only costs a compilation
                    stored = pickle.loads(path.read_bytes())
                    _compiled[key] = serialize_executable.deserialize_and_load(*stored, "cpu", [cpu])
            if key not in _compiled:
                with jax.numpy_rank_promotion("allow"), jax.debug_nans(False), jax.disable_jit(False):
                    _compiled[key] = jax.jit(lambda chunk: self._table(chunk, order)).lower(self.chunks[0]).compile()
                if path:
                    _store(path, pickle.dumps(serialize_executable.serialize(_compiled[key])))
            return _compiled[key]

    def _table(self, chunk: Array, order: int) -> Array:
        """All derivatives of one order come from one nest of JVPs, batched over their directions."""
        eta, data = list(chunk[: self.predictors]), dict(zip(self.names, chunk[self.predictors :]))
        results = []
        for k in range(order + 1):
            keys = np.array(list(combinations_with_replacement(range(self.predictors), k)))
            shape = len(keys), chunk.shape[1]
            function: Callable[[list[Array]], Array] = lambda eta: self.density(eta, data)  # noqa: E731
            for along in keys.T:
                direction = [jnp.broadcast_to(1.0 * (along[:, None] == a), shape) for a in range(self.predictors)]
                function = _directional(function, direction)
            results.append(function([jnp.broadcast_to(x, shape) for x in eta]))
        return jnp.where(chunk[-1] > 0, chunk[-1] * jnp.concatenate(results), 0.0).T


def _directional(function: Callable[[list[Array]], Array], direction: list[Array]) -> Callable[[list[Array]], Array]:
    return lambda eta: jax.jvp(function, (eta,), (direction,))[1]


@cache
def _cache_folder() -> Path:
    """Machine code holds for one source text, one JAX and one kind of processor."""
    here = Path(__file__)
    digest = hashlib.sha256(
        f"{jax.__version__} {platform.machine()} {binding.get_host_cpu_features().flatten()}".encode()
    )
    for source in (here, *sorted(here.parent.glob("families/**/*.py"))):
        digest.update(source.read_bytes())
    return Path(os.environ.get("DRM_CACHE_DIR") or platformdirs.user_cache_path("drm-gllvm")) / digest.hexdigest()[:16]


def _store(path: Path, content: bytes) -> None:
    with contextlib.suppress(OSError):  # without a writable cache, each process compiles for itself
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}")
        partial.write_bytes(content)
        partial.replace(path)
