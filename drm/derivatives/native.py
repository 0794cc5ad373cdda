"""Machine code for a program, with a row in each lane of a vector. Numba compiles and keeps it."""

from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from drm.arrays import Floats
from drm.derivatives.elementary import Elementary
from drm.derivatives.program import COMPARISONS, LIBRARY, Program
from drm.kernels import kernel
from drm.lanes import LANES, any_lane, gathered, scattered

_NUMBER, _INDEX = ir.DoubleType(), ir.IntType(64)
_VECTOR = ir.VectorType(_NUMBER, LANES)
_RELATIONS = dict(zip(COMPARISONS, ("<", "<=", ">", ">=", "==", "!=")))


def compiled(name: str, lasting: bool, trace: Callable[[], tuple[Program, Sequence[int]]]) -> Callable[..., None]:
    """A function from chunks (chunks, inputs, LANES) to a table (chunks, outputs, LANES).

    `trace` runs only if Numba's cache has nothing under this name.
    """

    @intrinsic
    def evaluate(typing: Any, chunk: Any, rows: Any) -> Any:
        def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
            pointers = (context.make_array(t)(context, builder, a).data for t, a in zip(signature.args, arguments))
            _Writer(builder, *pointers).write(*trace())
            return context.get_dummy_value()

        return types.void(chunk, rows), generate

    # Numba's cache tells functions apart by their names and closures, and a closure would differ in each process.
    function = FunctionType(_over_chunks.__code__, {"__name__": __name__, "_evaluate": evaluate})
    function.__qualname__ = name
    return kernel(function, cache=lasting)


_evaluate: Any


def _over_chunks(chunks: Floats, table: Floats) -> None:
    for at in range(len(chunks)):
        _evaluate(chunks[at], table[at])  # noqa: F821


class _Writer:
    def __init__(self, builder: ir.IRBuilder, chunk: ir.Value, rows: ir.Value) -> None:
        self.builder, self.chunk, self.rows = builder, chunk, rows
        self.values: dict[int, ir.Value] = {}

    def write(self, program: Program, outputs: Sequence[int]) -> None:
        self.steps, waiting = program.steps, list[int]()
        for number in program.needed(outputs):
            step = self.steps[number]
            if step.operation == "loop":
                self._loop(step.arguments, waiting)
                self.values[number], waiting = None, []
            elif step.operation == "carried" or any(a not in self.values for a in step.arguments):
                waiting.append(number)  # it belongs inside the next loop
            else:
                self._step(number)
        for column, number in enumerate(outputs):
            self.builder.store(self.values[number], self._place(self.rows, column), align=8)

    def _place(self, chunk: ir.Value, column: int) -> ir.Value:
        return self.builder.gep(self.builder.bitcast(chunk, _VECTOR.as_pointer()), [_INDEX(column)])

    def _step(self, number: int) -> None:
        operation, arguments, detail = self.steps[number]
        self.values[number] = self._value(operation, [self.values[a] for a in arguments], detail)

    def _value(self, operation: str, x: list[ir.Value], detail: float) -> ir.Value:
        builder = self.builder
        match operation:
            case "constant":
                return _VECTOR([detail] * LANES)
            case "input":
                return builder.load(self._place(self.chunk, int(detail)), align=8)
            case "last":
                return self.values[int(detail)]
            case "add" | "sub" | "mul" | "div" | "neg":
                return getattr(builder, f"f{operation}")(*x)
            case "select":
                return builder.select(self._true(x[0]), x[2], x[1])
            case "max" | "min":  # a NaN on either side is passed on
                first = builder.fcmp_ordered(">" if operation == "max" else "<", *x)
                return builder.select(builder.or_(first, builder.fcmp_unordered("!=", x[0], x[0])), *x)
        if operation in COMPARISONS:
            compare = builder.fcmp_unordered if operation == "ne" else builder.fcmp_ordered
            return builder.select(compare(_RELATIONS[operation], *x), _VECTOR([1.0] * LANES), _VECTOR([0.0] * LANES))
        if operation in Elementary.FUNCTIONS:
            return getattr(Elementary(builder), operation)(*x)
        if operation in LIBRARY:
            return gathered(builder, [self._call(operation, each) for each in zip(*(scattered(builder, a) for a in x))])
        return self._call(f"llvm.{'fabs' if operation == 'abs' else operation}.v{LANES}f64", x)

    def _call(self, name: str, x: Sequence[ir.Value]) -> ir.Value:
        kind = ir.FunctionType(x[0].type, [a.type for a in x])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, kind, name), x)

    def _true(self, x: ir.Value) -> ir.Value:
        return self.builder.fcmp_unordered("!=", x, _VECTOR([0.0] * LANES))

    def _loop(self, arguments: Sequence[int], inside: list[int]) -> None:
        """Go round while any lane's condition holds; the other lanes keep their values."""
        builder, (condition, *rest) = self.builder, arguments
        carried, following = rest[: len(rest) // 2], rest[len(rest) // 2 :]
        before, body, after = builder.block, builder.append_basic_block(), builder.append_basic_block()
        builder.branch(body)
        builder.position_at_end(body)
        for number in carried:
            self.values[number] = builder.phi(_VECTOR)
            self.values[number].add_incoming(self.values[self.steps[number].arguments[0]], before)
        for number in inside:
            if number not in self.values:
                self._step(number)
        going = self._true(self.values[condition])
        for number, new in zip(carried, following):
            self.values[number].add_incoming(builder.select(going, self.values[new], self.values[number]), body)
        builder.cbranch(any_lane(builder, going), body, after)
        builder.position_at_end(after)
