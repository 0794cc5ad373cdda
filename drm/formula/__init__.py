"""From formula text and a data frame to designs: text -> expressions -> terms -> columns."""

from drm.formula.design import Coding, Design
from drm.formula.expressions import Call, Expr, Literal, Name, Operation, names
from drm.formula.factors import Factor
from drm.formula.syntax import parse
from drm.formula.table import Table
from drm.formula.terms import Bar, Terms, bars_of, expand
from drm.labels import label

__all__ = [
    "Bar",
    "Call",
    "Coding",
    "Design",
    "Expr",
    "Factor",
    "Literal",
    "Name",
    "Operation",
    "Table",
    "Terms",
    "bars_of",
    "expand",
    "label",
    "names",
    "parse",
]
