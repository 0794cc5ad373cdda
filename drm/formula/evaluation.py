"""Computing an expression over the rows of a table."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from drm.errors import DataError, FormulaError, suggestion
from drm.formula import functions
from drm.formula.expressions import Call, Expr, Literal, Name, Operation, children
from drm.formula.factors import Factor, logical
from drm.formula.functions import ARITHMETIC, CONDITIONS, FUNCTIONS, LEARNERS, Value, is_column

if TYPE_CHECKING:
    from drm.formula.table import Table

type State = dict[Expr, Any]  # what the training rows fixed: constants from `env`, and learnt transforms


def compute(expr: Expr, table: "Table", state: State | None) -> Value:
    """The column or constant that `expr` gives. What `state` lacks is learnt from this table and added to it."""
    if isinstance(expr, Literal):
        return expr.value
    if isinstance(expr, Name):
        if state is not None and expr in state:
            return state[expr]
        if expr.name in table:
            return table.column(expr.name)
        value = table.constant(expr.name)
        return value if state is None else state.setdefault(expr, value)
    if isinstance(expr, Call):
        functions.check_function(expr)
        _check_arguments(expr)
    elif expr.op not in FUNCTIONS:
        raise FormulaError(f"'{expr.op}' cannot be computed in '{expr}'. Between conditions write '|' or '&'.")

    name = expr.name if isinstance(expr, Call) else expr.op
    parts = children(expr)
    values = [compute(part, table, state) for part in parts]
    if name in ("==", "!=") and _by_label(values):
        same = _call(functions.same_label, expr, values)
        return logical(same if name == "==" else 1 - same)
    if name in LEARNERS:
        return _transform(name, expr, values, table, state)
    if name not in ARITHMETIC and name not in CONDITIONS:
        return _call(FUNCTIONS[name], expr, values)

    role = f"part of {expr}"
    numbers = [table.as_numbers(value, part, role) for part, value in zip(parts, values)]
    if isinstance(expr, Call) and name.startswith("as."):
        functions.warn_of_codes(expr, values[0])
    if not any(map(is_column, values)):
        result = np.asarray(_call(FUNCTIONS[name], expr, numbers), bool if name in CONDITIONS else float).tolist()
        return tuple(result) if isinstance(result, list) else result
    if any(isinstance(value, tuple) for value in values) or any(number.ndim > 1 for number in numbers):
        raise FormulaError(
            f"'{expr}' must combine single columns of the data and single numbers, not vectors or bases."
        )
    result = _call(FUNCTIONS[name], expr, numbers)
    return logical(result) if name in CONDITIONS else result


def _by_label(values: list[Value]) -> bool:
    """Whether to compare labels. Against a number, numbers stored as text still compare as numbers."""
    factors = [value for value in values if isinstance(value, Factor) and not value.logical]
    return len(factors) == 2 or any(isinstance(v, str) for v in values) or any(f.text().any() for f in factors)


def _transform(name: str, expr: Call | Operation, values: list[Value], table: "Table", state: State | None) -> Value:
    if state is None:
        raise FormulaError(f"{expr} depends on all the rows, so it can only be a predictor. Make it a column instead.")
    x, *options = values
    if not is_column(x) or (isinstance(x, np.ndarray) and x.ndim > 1) or any(map(is_column, options)):
        raise FormulaError(f"{expr} takes one column of the data, and then options that are constants.")
    seen = x
    if name != "relevel":
        x = table.as_numbers(x, children(expr)[0], f"part of {expr}")
        table.check_finite(x, children(expr)[0])
        seen = x[~np.isnan(x)]
    if expr not in state:
        if not len(seen):
            raise DataError(f"{expr} has no values to learn from. Check for missing values.")
        state[expr] = _call(LEARNERS[name], expr, [seen, *options])
    return state[expr](x)


def _call(function: Callable[..., Any], expr: Call | Operation, values: list[Value]) -> Value:
    keys = [key.replace(".", "_") for key, _ in expr.kwargs] if isinstance(expr, Call) else []
    split = len(values) - len(keys)
    try:
        return function(*values[:split], **dict(zip(keys, values[split:])))
    except (FormulaError, DataError) as error:
        raise type(error)(f"In {expr}, {error}{'' if str(error).endswith('?') else '.'}") from None
    except (TypeError, ValueError, OverflowError) as error:
        raise FormulaError(f"Cannot compute {expr}: an argument has the wrong kind or length.") from error


@cache
def _signature(name: str) -> inspect.Signature:
    return inspect.signature(FUNCTIONS[name])


def _check_arguments(call: Call) -> None:
    signature = _signature(call.name)
    known = [p.name.replace("_", ".") for p in signature.parameters.values() if p.kind != p.VAR_POSITIONAL]
    for key, _ in call.kwargs:
        if key.replace("_", ".") not in known:
            raise FormulaError(f"{call.name}() has no argument '{key}', in '{call}'. {suggestion(key, known)}")
    try:
        signature.bind(*call.args, **{key.replace(".", "_"): value for key, value in call.kwargs})
    except TypeError as error:
        raise FormulaError(f"Cannot read {call}: {error}. It takes {call.name}({', '.join(known)}).") from None
    if call.name in LEARNERS and not call.args and call.kwargs[0][0] != "x":
        raise FormulaError(f"Cannot read {call}. Give the column first, and then the options.")
