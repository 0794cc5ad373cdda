"""Numbers that come eight at a time, for Numba kernels.

The loops within one row are too short for a compiler to vectorise. So a kernel is written as if for one row, and
each of its numbers holds that number for eight rows, in one vector register.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import extending
from numba.core import cgutils, types
from numba.core.imputils import impl_ret_borrowed, lower_builtin, lower_cast
from numba.core.typeconv import Conversion
from numba.core.typing import templates
from numba.extending import models, register_model
from numba.np.arrayobj import populate_array

LANES = 8
intrinsic: Any = extending.intrinsic  # its own annotations count the typing context among the arguments

type Lanes = Any  # inside a kernel: a number for each lane, or an array of such


class _Lanes(types.Type):
    def __init__(self, number: types.Number) -> None:
        self.number = number
        super().__init__(f"lanes({number})")

    def can_convert_from(self, context: Any, other: types.Type) -> Conversion | None:
        return Conversion.safe if isinstance(other, types.Number) and self == _FLOATS else None

    def unify(self, context: Any, other: types.Type) -> "_Lanes | None":
        return self if self.can_convert_from(context, other) else None


_FLOATS = _Lanes(types.float64)


@register_model(_Lanes)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _Lanes) -> None:
        super().__init__(manager, kind, ir.VectorType(manager.lookup(kind.number).get_value_type(), LANES))


def gathered(builder: ir.IRBuilder, numbers: list[ir.Value]) -> ir.Value:
    vector = ir.VectorType(numbers[0].type, LANES)(ir.Undefined)
    for lane, number in enumerate(numbers):
        vector = builder.insert_element(vector, number, cgutils.int32_t(lane))
    return vector


def scattered(builder: ir.IRBuilder, vector: ir.Value) -> list[ir.Value]:
    return [builder.extract_element(vector, cgutils.int32_t(lane)) for lane in range(LANES)]


@lower_cast(types.Number, _Lanes)
def _broadcast(context: Any, builder: ir.IRBuilder, old: types.Number, new: _Lanes, value: ir.Value) -> ir.Value:
    return gathered(builder, [context.cast(builder, value, old, new.number)] * LANES)


def _define(function: Any, instruction: str) -> None:
    @templates.infer_global(function)
    class _(templates.AbstractTemplate):
        def generic(self, arguments: tuple[types.Type, ...], keywords: Any) -> Any:
            return _FLOATS(_FLOATS, _FLOATS) if _FLOATS in arguments else None

    @lower_builtin(function, _Lanes, _Lanes)
    def _lower(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        return getattr(builder, instruction)(*arguments, flags=("contract",))


for _name in ("add", "sub", "mul"):
    _define(getattr(operator, _name), f"f{_name}")
    _define(getattr(operator, f"i{_name}"), f"f{_name}")


def _array(context: Any, builder: ir.IRBuilder, kind: types.Array, shape: list[ir.Value], data: Any, owner: Any) -> Any:
    array = context.make_array(kind)(context, builder)
    strides = [cgutils.intp_t(context.get_abi_sizeof(context.get_data_type(kind.dtype)))]
    for size in shape[:0:-1]:
        strides.insert(0, builder.mul(strides[0], size))
    populate_array(array, builder.bitcast(data, array.data.type), shape, strides, strides[-1], owner)
    return array._getvalue()


@intrinsic
def lanes(typing: Any, array: Any) -> Any:
    """A view of a C-ordered array, whose last axis becomes the lanes."""
    kind = types.Array(_Lanes(array.dtype), array.ndim - 1, "C", readonly=False, aligned=False)

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
        whole = context.make_array(array)(context, builder, arguments[0])
        shape = cgutils.unpack_tuple(builder, whole.shape)[:-1]
        return impl_ret_borrowed(context, builder, kind, _array(context, builder, kind, shape, whole.data, None))

    return (kind(array), generate) if array.layout == "C" else None


@intrinsic
def zeros(typing: Any, shape: types.BaseTuple) -> Any:
    """A work array of lanes."""
    kind = types.Array(_FLOATS, len(shape), "C")

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
        sizes, size = cgutils.unpack_tuple(builder, arguments[0]), cgutils.intp_t(8 * LANES)
        for length in sizes:
            size = builder.mul(size, length)
        owner = context.nrt.meminfo_alloc_aligned(builder, size, 8 * LANES)
        data = context.nrt.meminfo_data(builder, owner)
        cgutils.memset(builder, data, size, 0)
        return _array(context, builder, kind, sizes, data, owner)

    return kind(types.UniTuple(types.intp, len(shape))), generate


def _places(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> list[ir.Value]:
    """For each lane, the address of array[index], where each part of the index is lanes or a plain integer."""
    (kind, index), axes = signature.args[:2], []
    for part, value in zip(index, cgutils.unpack_tuple(builder, arguments[1])):
        each = scattered(builder, value) if isinstance(part, _Lanes) else [value] * LANES
        axes.append([context.cast(builder, at, getattr(part, "number", part), types.intp) for at in each])
    array = context.make_array(kind)(context, builder, arguments[0])
    return [cgutils.get_item_pointer(context, builder, kind, array, list(at)) for at in zip(*axes)]


@intrinsic
def take(typing: Any, array: Any, index: types.BaseTuple) -> Any:
    """array[index] for each lane."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
        return gathered(builder, [builder.load(place) for place in _places(context, builder, signature, arguments)])

    return _Lanes(array.dtype)(array, index), generate


@intrinsic
def add_at(typing: Any, array: types.Array, index: types.BaseTuple, value: _Lanes) -> Any:
    """array[index] += value for each lane in turn. Many terms vanish for a whole model, and are skipped."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
        with builder.if_then(any_lane(builder, builder.fcmp_unordered("!=", arguments[2], arguments[2].type(None)))):
            for place, term in zip(_places(context, builder, signature, arguments), scattered(builder, arguments[2])):
                builder.store(builder.fadd(builder.load(place), term), place)
        return context.get_dummy_value()

    return types.void(array, index, _FLOATS), generate


@intrinsic
def equal(typing: Any, first: _Lanes, second: _Lanes) -> Any:
    """1 in the lanes where two integers are equal, and 0 in the others."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
        floats = context.get_value_type(_FLOATS)
        return builder.select(builder.icmp_signed("==", *arguments), floats([1.0] * LANES), floats(None))

    return _FLOATS(first, second), generate


def any_lane(builder: ir.IRBuilder, truths: ir.Value) -> ir.Value:
    bits = ir.IntType(LANES)
    return builder.icmp_unsigned("!=", builder.bitcast(truths, bits), bits(0))
