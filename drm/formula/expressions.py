"""The nodes of a parsed formula. They are plain values, and print as R deparses them."""

import re
from dataclasses import dataclass, field

import numpy as np

type Expr = Name | Literal | Call | Operation

KEYWORDS = {"TRUE": True, "True": True, "FALSE": False, "False": False, "NULL": None, "None": None}
IDENTIFIER = re.compile(r"(?:[^\W\d]|\.(?!\d))[\w.]*")
_UNSPACED = {"^", ":", "/", "%%", "%/%"}


@dataclass(frozen=True)
class Name:
    """A column of the data, or an object of `env`."""

    name: str

    def __str__(self) -> str:
        return self.name if IDENTIFIER.fullmatch(self.name) and self.name not in KEYWORDS else f"`{self.name}`"


@dataclass(frozen=True)
class Literal:
    """A number, a string, TRUE, FALSE or NULL."""

    value: float | str | bool | None
    logical: bool = field(init=False, repr=False)  # Python's True equals 1; a formula's TRUE must not

    def __post_init__(self) -> None:
        object.__setattr__(self, "logical", isinstance(self.value, bool))

    def __str__(self) -> str:
        if self.value is None:
            return "NULL"
        if self.logical:
            return str(self.value).upper()
        if isinstance(self.value, str):
            return '"' + self.value.replace("\\", "\\\\").replace('"', '\\"') + '"'
        number = float(self.value)
        return min(np.format_float_positional(number, trim="-"), np.format_float_scientific(number, trim="-"), key=len)


@dataclass(frozen=True)
class Call:
    """`name(args, key = value)`."""

    name: str
    args: tuple[Expr, ...] = ()
    kwargs: tuple[tuple[str, Expr], ...] = ()

    def __str__(self) -> str:
        arguments = [*map(str, self.args), *(f"{Name(key)} = {value}" for key, value in self.kwargs)]
        return f"{Name(self.name)}({', '.join(arguments)})"


@dataclass(frozen=True)
class Operation:
    """An operator as R writes it, or "(" for brackets. A chain `a + b + c` is one node, so long sums stay shallow."""

    op: str
    operands: tuple[Expr, ...]

    def __str__(self) -> str:
        if self.op == "(":
            return f"({self.operands[0]})"
        if len(self.operands) == 1:
            return f"{self.op}{self.operands[0]}"
        return (self.op if self.op in _UNSPACED else f" {self.op} ").join(map(str, self.operands))


def children(expr: Expr) -> tuple[Expr, ...]:
    """The expressions directly inside this one."""
    if isinstance(expr, Call):
        return expr.args + tuple(value for _, value in expr.kwargs)
    return expr.operands if isinstance(expr, Operation) else ()


def names(expr: Expr) -> tuple[str, ...]:
    """The variables that an expression mentions, once each and in order, as R's `all.vars`."""
    if isinstance(expr, Name):
        return (expr.name,)
    return tuple(dict.fromkeys(name for child in children(expr) for name in names(child)))
