"""A traced JAX function of one row, unrolled into scalar steps.

Differentiating along every direction repeats much work and multiplies mostly by 0 and 1. Unrolling does each distinct
step once and drops the idle ones. Truth values and integers are numbers like any other.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from drm.arrays import Ints

LIBRARY = ("exp", "expm1", "log", "log1p", "pow", "erf", "erfc", "tanh", "sinh", "cosh", "sin", "cos", "atan", "lgamma")
ARITHMETIC = ("add", "sub", "mul", "div", "neg", "abs", "sqrt", "floor", "ceil", "max", "min")
COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_FOLDED = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "neg": np.negative, "eq": np.equal}
_ALIASES = {"add_any": "add", "and": "min", "or": "max", "sum": "add", "prod": "mul"}


class Unsupported(Exception):
    """The function uses an operation that has no scalar form here."""


class Step(NamedTuple):
    """Beside the operations above there are "input", "constant", "select" and the three steps of a loop.

    A "carried" step is a variable of a loop, and starts at its argument. A "loop" has the arguments (condition,
    *carried, *their next values), and "last" reads one of its variables afterwards.
    """

    operation: str
    arguments: tuple[int, ...] = ()  # numbers of earlier steps
    detail: float = 0.0


class Program:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._numbers: dict[Step, int] = {}
        self._looping = False
        self.zero, self.one = self.constant(0.0), self.constant(1.0)

    def add(self, step: Step) -> int:
        if step not in self._numbers:
            self._numbers[step] = len(self.steps)
            self.steps.append(step)
        return self._numbers[step]

    def constant(self, value: float) -> int:
        return self.add(Step("constant", detail=float(value)))

    def apply(self, operation: str, *arguments: int) -> int:
        """The step with this result, which may be an earlier one."""
        if operation in ("add", "mul"):
            arguments = tuple(sorted(arguments))  # 0 and 1 are the first two steps
        match operation, arguments:
            case ("mul" | "div", (0, _)):
                return self.zero
            case ("add", (0, x)) | ("sub", (x, 0)) | ("mul", (1, x)) | ("div", (x, 1)):
                return x
            case ("select", (which, no, yes)) if no == yes or self.steps[which].operation == "constant":
                return yes if self.steps[which].detail else no
        if operation in _FOLDED and all(self.steps[a].operation == "constant" for a in arguments):
            with np.errstate(all="ignore"):
                return self.constant(_FOLDED[operation](*(self.steps[a].detail for a in arguments)))
        return self.add(Step(operation, arguments))

    def unroll(self, traced: Any, inputs: Sequence[Ints]) -> list[Ints]:
        """Run a jaxpr on arrays of step numbers."""
        jaxpr, constants = getattr(traced, "jaxpr", traced), getattr(traced, "consts", ())
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*map(self._constants, constants), *inputs]))

        def read(atom: Any) -> Ints:
            return self._constants(atom.val) if hasattr(atom, "val") else known[atom]

        for equation in jaxpr.eqns:
            results = self._equation(equation.primitive.name, list(map(read, equation.invars)), equation)
            known.update(zip(equation.outvars, results if isinstance(results, list) else [results]))
        return list(map(read, jaxpr.outvars))

    def _constants(self, values: Any) -> Ints:
        return _each(self.constant, np.asarray(values, float))

    def _equation(self, name: str, x: list[Ints], equation: Any) -> Ints | list[Ints]:
        options, result = equation.params, equation.outvars[0].aval
        match name:
            case "jit" | "closed_call" | "custom_jvp_call":
                return self.unroll(options.get("jaxpr") or options["call_jaxpr"], x)
            case "while" if not self._looping:
                return self._loop(x, **options)
            case "stop_gradient" | "copy" | "optimization_barrier":
                return x
            case "convert_element_type" if result.dtype.kind in ("f", equation.invars[0].aval.dtype.kind):
                return x
            case "convert_element_type" if result.dtype.kind == "b":
                return _each(lambda a: self.apply("ne", a, self.zero), *x)
            case "broadcast_in_dim":
                new = [axis for axis in range(result.ndim) if axis not in options["broadcast_dimensions"]]
                return np.broadcast_to(np.expand_dims(x[0], tuple(new)), result.shape)
            case "squeeze" | "reshape" if not options.get("dimensions") or name == "squeeze":
                return np.reshape(x[0], result.shape)
            case "reduce_sum" | "reduce_prod" | "reduce_max" | "reduce_min" | "reduce_or" | "reduce_and":
                along = np.moveaxis(x[0], options["axes"], range(len(options["axes"]))).reshape(-1, *result.shape)
                return reduce(partial(_each, self._scalar(name.removeprefix("reduce_"), options)), along)
        if result.dtype.kind in "iu" and name == "div":
            raise Unsupported("integer division")
        return np.broadcast_to(_each(self._scalar(name, options), *x), result.shape)

    def _scalar(self, name: str, options: dict[str, Any]) -> Callable[..., int]:
        name, do, zero, one = _ALIASES.get(name, name), self.apply, self.zero, self.one
        if name in (*LIBRARY, *ARITHMETIC, *COMPARISONS):
            return partial(do, name)
        composed: dict[str, Callable[..., int]] = {
            "select_n": lambda which, *cases: do("select", which, *cases) if len(cases) == 2 else _refuse(name),
            "integer_pow": lambda a: self._power(a, options["y"]),
            "square": lambda a: do("mul", a, a),
            "rsqrt": lambda a: do("div", one, do("sqrt", a)),
            "logistic": lambda a: do("div", one, do("add", one, do("exp", do("neg", a)))),
            "sign": lambda a: do("sub", do("gt", a, zero), do("lt", a, zero)),
            "not": lambda a: do("eq", a, zero),
            "is_finite": lambda a: do("lt", do("abs", a), self.constant(np.inf)),
        }
        return composed.get(name) or _refuse(name)

    def _power(self, base: int, exponent: int) -> int:
        product = reduce(partial(self.apply, "mul"), [base] * abs(exponent), self.one)
        return product if exponent >= 0 else self.apply("div", self.one, product)

    def _loop(
        self, x: list[Ints], cond_nconsts: int, body_nconsts: int, cond_jaxpr: Any, body_jaxpr: Any
    ) -> list[Ints]:
        first = cond_nconsts + body_nconsts
        carried = [_each(lambda a: self.add(Step("carried", (int(a),), len(self.steps))), start) for start in x[first:]]
        self._looping = True
        (condition,) = self.unroll(cond_jaxpr, [*x[:cond_nconsts], *carried])
        following = self.unroll(body_jaxpr, [*x[cond_nconsts:first], *carried])
        self._looping = False
        if condition.size != 1:
            raise Unsupported("a loop for each direction")
        parts = np.concatenate([np.ravel(part) for part in (condition, *carried, *following)])
        loop = self.add(Step("loop", tuple(parts.tolist())))
        return [_each(lambda a: self.add(Step("last", (loop,), a)), variable) for variable in carried]

    def needed(self, outputs: Sequence[int]) -> list[int]:
        """The steps that these results depend on, in order."""
        wanted = set(outputs)
        for number in range(len(self.steps) - 1, -1, -1):
            if number in wanted:
                wanted.update(self.steps[number].arguments)
        return sorted(wanted)


def _each(function: Callable[..., int], *arrays: Any) -> Ints:
    whole = np.broadcast_arrays(*arrays) if len(arrays) > 1 else [np.asarray(arrays[0])]
    return np.array(list(map(function, *(array.ravel().tolist() for array in whole))), int).reshape(whole[0].shape)


def _refuse(name: str) -> Any:
    raise Unsupported(name)
