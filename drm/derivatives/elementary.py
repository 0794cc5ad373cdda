"""exp, log and their kin for a whole vector at once, to two units in the last place.

They are most of a density's cost, and LLVM would call the C library once for each lane.
"""

import math
from collections.abc import Sequence

from llvmlite import ir

from drm.lanes import LANES

_FLOATS, _BITS = ir.VectorType(ir.DoubleType(), LANES), ir.VectorType(ir.IntType(64), LANES)
_LN2_HIGH, _LN2_LOW = 0.6931471803691238, 1.9082149292705877e-10  # a whole multiple of the first is exact
_ROUNDER = 1.5 * 2**52  # adding this leaves the nearest integer in the low bits
_ROOT_HALF_BITS = 0x3FE6A09E667F3BCD

type _Number = ir.Value | float


class Elementary:
    """Each method writes the instructions for one function. They may be fused but not reordered."""

    FUNCTIONS = ("exp", "expm1", "log", "log1p")

    def __init__(self, builder: ir.IRBuilder) -> None:
        self.builder = builder

    def exp(self, x: ir.Value) -> ir.Value:
        rest, first, second = self._reduced(x)
        return self._do("mul", self._fused(rest, first, first), second)

    def expm1(self, x: ir.Value) -> ir.Value:
        rest, first, second = self._reduced(x)
        power = self._do("mul", first, second)
        return self._where(x, ">", 700.0, self.exp(x), self._fused(rest, power, self._do("sub", power, 1.0)))

    def log(self, x: ir.Value) -> ir.Value:
        """x = 2^k m with m near 1, and log m = 2 atanh(s) for s = (m - 1) / (m + 1)."""
        build, do = self.builder, self._do
        bits = build.bitcast(self._where(x, "<", 1e-300, do("mul", x, 2.0**64), x), _BITS)
        power = build.ashr(build.sub(bits, _whole(_ROOT_HALF_BITS)), _whole(52))
        f = do("sub", build.bitcast(build.sub(bits, build.shl(power, _whole(52))), _FLOATS), 1.0)
        k = build.sitofp(build.trunc(power, ir.VectorType(ir.IntType(32), LANES)), _FLOATS)
        k, s = do("sub", k, self._where(x, "<", 1e-300, 64.0, 0.0)), do("div", f, do("add", f, 2.0))
        square = do("mul", s, s)
        series = do("mul", square, self._polynomial(square, [2 / n for n in range(3, 23, 2)]))
        near = self._fused(s, do("sub", series, f), f)  # as 2 s = f - s f
        result = self._fused(k, _LN2_HIGH, self._fused(k, _LN2_LOW, near))
        result = self._where(x, ">", 0.0, result, self._where(x, "==", 0.0, -math.inf, math.nan))
        return self._where(x, "==", math.inf, x, result)

    def log1p(self, x: ir.Value) -> ir.Value:
        """The log of the rounded 1 + x, and a first-order term for what the rounding lost."""
        whole = self._do("add", x, 1.0)
        lost = self._do("div", self._do("sub", x, self._do("sub", whole, 1.0)), whole)
        return self._do("add", self.log(whole), self._where(lost, "==", lost, lost, 0.0))

    def _reduced(self, x: ir.Value) -> tuple[ir.Value, ir.Value, ir.Value]:
        """e^r - 1 for x = k log 2 + r, and 2^k in two factors, of which neither overflows."""
        build = self.builder
        x = self._where(x, ">", 710.0, 710.0, self._where(x, "<", -750.0, -750.0, x))
        rounded = self._fused(x, 1 / math.log(2), _ROUNDER)
        k = self._do("sub", rounded, _ROUNDER)
        r = self._fused(k, -_LN2_LOW, self._fused(k, -_LN2_HIGH, x))
        series = self._polynomial(r, [1 / math.factorial(n) for n in range(2, 14)])
        power = build.sub(build.bitcast(rounded, _BITS), build.bitcast(_number(_ROUNDER - 2046), _BITS))
        half = build.lshr(power, _whole(1))
        first, second = (build.bitcast(build.shl(e, _whole(52)), _FLOATS) for e in (half, build.sub(power, half)))
        return self._fused(self._do("mul", r, r), series, r), first, second

    def _polynomial(self, x: ir.Value, coefficients: Sequence[float]) -> ir.Value:
        total = _number(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            total = self._fused(total, x, coefficient)
        return total

    def _fused(self, a: _Number, b: _Number, c: _Number) -> ir.Value:
        return self._do("add", self._do("mul", a, b), c)

    def _do(self, operation: str, a: _Number, b: _Number) -> ir.Value:
        return getattr(self.builder, f"f{operation}")(_number(a), _number(b), flags=("contract",))

    def _where(self, a: _Number, relation: str, b: _Number, yes: _Number, no: _Number) -> ir.Value:
        holds = self.builder.fcmp_ordered(relation, _number(a), _number(b), flags=("contract",))
        return self.builder.select(holds, _number(yes), _number(no))


def _number(x: _Number) -> ir.Value:
    return _FLOATS([x] * LANES) if isinstance(x, float) else x


def _whole(n: int) -> ir.Value:
    return _BITS([n] * LANES)
