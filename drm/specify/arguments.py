"""The arguments of a term such as `phylo(1 | sp, tree = t)`, and the objects that they name."""

import inspect
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from drm.errors import FormulaError, suggestion
from drm.formula import Call, Expr, Literal, Name


def caller_objects(names: Iterable[str], env: Mapping[str, Any] | None) -> dict[str, Any]:
    """The named objects from `env`, or else from the variables of the first caller outside this library."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("drm", "gllvm"):
        frame = frame.f_back
    scopes = [env or {}, *((frame.f_locals, frame.f_globals) if frame else ())]
    found = {name: scope[name] for name in names for scope in reversed(scopes) if name in scope}
    return {name: value for name, value in found.items() if not callable(value) and not inspect.ismodule(value)}


def arguments(call: Call, positional: tuple[str, ...], keywords: Collection[str] = ()) -> dict[str, Expr]:
    """Match a call's arguments to names, as R would. The first is required."""
    if len(call.args) > len(positional):
        raise FormulaError(f"'{call}' has too many unnamed arguments. Name them, choosing from {', '.join(keywords)}.")
    matched = dict(zip(positional, call.args))
    for key, value in call.kwargs:
        if key not in positional and key not in keywords:
            raise FormulaError(f"{call.name}() has no argument '{key}'. {suggestion(key, [*keywords, *positional])}")
        if key in matched:
            raise FormulaError(f"'{call}' gives the argument '{key}' twice.")
        matched[key] = value
    if positional[0] not in matched:
        raise FormulaError(f"'{call}' needs its first argument, the {positional[0]}.")
    return matched


def value_of(expr: Expr, env: Mapping[str, Any]) -> Any:
    """A literal, or the object that a name stands for."""
    if isinstance(expr, Literal):
        return expr.value
    if not isinstance(expr, Name):
        raise FormulaError(
            f"A formula cannot compute '{expr}'. Make it first, pass it in env={{...}} and use its name."
        )
    if expr.name not in env:
        raise FormulaError(
            f"There is no object called '{expr.name}'. Pass it as env={{'{expr.name}': ...}}, or put text in quotes."
        )
    return env[expr.name]


def word_of(expr: Expr, env: Mapping[str, Any]) -> str:
    """Text, whether it is quoted, held in a variable or written bare."""
    if isinstance(expr, Name) and not isinstance(env.get(expr.name), str):
        return expr.name
    return str(value_of(expr, env))
