"""A table of each row's weighted log density and its distinct partial derivatives."""

import hashlib
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from itertools import combinations_with_replacement, product
from math import comb
from pathlib import Path

import numpy as np

from drm.arrays import Array, Floats, Ints
from drm.derivatives.native import compiled
from drm.derivatives.program import Program, Step, Unsupported
from drm.lanes import LANES
from drm.lazy import jax, jnp

type Density = Callable[[Sequence[Array], Mapping[str, Array]], Array]  # of the predictors and the row's data

BATCH = 64  # chunks in one call of XLA, which takes the densities that have no scalar form

_functions: dict[str, Callable[[Floats, Floats], None]] = {}
_compiling = threading.Lock()


def _listed(predictors: int, order: int) -> list[tuple[int, ...]]:
    return [key for k in range(order + 1) for key in combinations_with_replacement(range(predictors), k)]


@cache
def positions(predictors: int, order: int) -> Ints:
    """Where each derivative of this order lies in a row of results; `positions(K, 2)[a, b]` is d2 l / d a d b."""
    at = {key: i for i, key in enumerate(_listed(predictors, order))}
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
        self.rows, self.key = len(weights), f"{key} {predictors} {self.names}"
        # Chunks by columns by lanes. The first columns are the predictors, for the caller to write in place.
        self.chunks = np.zeros((-(-self.rows // LANES), predictors + len(data) + 1, LANES))
        self._write(predictors, [*data.values(), weights])

    def _write(self, first: int, columns: Sequence[Array]) -> None:
        whole = np.empty(len(self.chunks) * LANES)
        for at, column in enumerate(columns, first):
            whole[: self.rows] = column
            whole[self.rows :] = whole[:1]
            self.chunks[:, at] = whole.reshape(-1, LANES)

    def at(self, eta: Floats, order: int) -> Floats:
        """Rows by derivatives up to `order`, at `eta`, which is predictors by rows."""
        self._write(0, list(eta))
        table = self(order)
        return table.swapaxes(1, 2).reshape(-1, table.shape[1])[: self.rows]

    def __call__(self, order: int) -> Floats:
        """Chunks by derivatives by lanes, at the predictors now in `chunks`."""
        table = np.empty((len(self.chunks), comb(self.predictors + order, order), LANES))
        (_functions.get(f"{self.key} {order}") or self._compile(order, table))(self.chunks, table)
        return table

    def _compile(self, order: int, table: Floats) -> Callable[[Floats, Floats], None]:
        key, row = f"{self.key} {order}", partial(_nest, self.density, self.predictors, self.names, order)
        with _compiling:
            if key not in _functions:
                name = "density_" + hashlib.sha256(_source_text() + key.encode()).hexdigest()[:24]
                function = compiled(name, self.lasting, partial(_unrolled, row, self.chunks.shape[1], self.predictors))
                try:
                    function(self.chunks[:0], table[:0])
                except Unsupported:
                    function = partial(_by_xla, jax.jit(jax.vmap(row)), self.predictors)
                _functions[key] = function
            return _functions[key]


def _nest(density: Density, predictors: int, names: Sequence[str], order: int, row: Sequence[Array]) -> list[Array]:
    """For each k up to `order`, the k-th derivative along the first k directions of every derivative of top order."""
    eta, data, weight = list(row[:predictors]), dict(zip(names, row[predictors:])), row[-1]

    def along(directions: list[list[Array]]) -> list[Array]:
        def raised(lower: Callable[..., list[Array]], direction: list[Array], eta: list[Array]) -> list[Array]:
            values, slopes = jax.jvp(lower, (eta,), (direction,))
            return [*values, slopes[-1]]

        function: Callable[..., list[Array]] = lambda eta: [density(eta, data)]  # noqa: E731
        for direction in directions:
            function = partial(raised, function, direction)
        return [jnp.where(weight > 0, weight * value, 0.0) for value in function(eta)]

    top = np.array(list(combinations_with_replacement(range(predictors), order)))
    return jax.vmap(along, axis_size=len(top))([[1.0 * (axis == a) for a in range(predictors)] for axis in top.T])


def _distinct(nest: Sequence[Array], predictors: int) -> Array:
    """The derivatives of a nest in the order of the table, along a last axis."""
    order = len(nest) - 1
    top = list(combinations_with_replacement(range(predictors), order))
    longer = ((key, key + (predictors - 1,) * (order - len(key))) for key in _listed(predictors, order))
    return np.stack([nest[len(key)][..., top.index(whole)] for key, whole in longer], axis=-1)


def _unrolled(row: Callable[..., list[Array]], columns: int, predictors: int) -> tuple[Program, list[int]]:
    with jax.enable_x64(True), jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        traced = jax.make_jaxpr(row)([np.zeros(())] * columns)
    program = Program()
    nest = program.unroll(traced, [np.array(program.add(Step("input", detail=at))) for at in range(columns)])
    return program, _distinct(nest, predictors).tolist()


def _by_xla(nest: Callable[..., list[Array]], predictors: int, chunks: Floats, table: Floats) -> None:
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]), jax.debug_nans(False):
        for start in range(0, len(chunks), BATCH):
            chunk = table[start : start + BATCH]
            batch = chunks.take(range(start, start + BATCH), axis=0, mode="clip")
            results = nest(list(batch.swapaxes(0, 1).reshape(-1, BATCH * LANES)))
            rows = _distinct([np.asarray(result) for result in results], predictors)
            chunk[:] = rows.reshape(BATCH, LANES, -1).swapaxes(1, 2)[: len(chunk)]


@cache
def _source_text() -> bytes:
    """What the machine code of a lasting density is made from."""
    package = Path(__file__).parent.parent
    sources = (path for folder in ("derivatives", "families") for path in (package / folder).rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(sources))).digest()
