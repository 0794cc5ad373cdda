"""The algebra of model terms (Wilkinson and Rogers 1973), as R's `terms()` applies it, and lme4's bars."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache, reduce
from operator import or_

from drm.errors import FormulaError
from drm.formula.expressions import Call, Expr, Literal, Name, Operation
from drm.formula.functions import check_function
from drm.labels import label

MAX_TERMS = 10_000
_MAX_PRODUCTS = 2_000_000  # pairs of terms multiplied on the way, most of which may be repeats
_BARS = ("|", "||")

type Term = tuple[Expr, ...]
type _Sum = list[frozenset[int]]  # each term is a set of variables, numbered as they first appear


@dataclass(frozen=True)
class Terms:
    """The right side of a formula. However it is built, `fixed` has no repeats and main effects come first."""

    intercept: bool = True
    explicit_intercept: bool = False
    fixed: tuple[Term, ...] = ()
    offsets: tuple[Expr, ...] = ()
    bars: tuple["Bar", ...] = ()
    specials: tuple[Call, ...] = ()

    def __post_init__(self) -> None:
        distinct: dict[frozenset[Expr], Term] = {}
        for term in self.fixed:
            distinct.setdefault(frozenset(term), tuple(dict.fromkeys(term)))
        object.__setattr__(self, "fixed", tuple(sorted(distinct.values(), key=len)))

    @property
    def with_intercept(self) -> tuple[Term, ...]:
        """The fixed terms, after the intercept as the empty term if there is one."""
        return (*[()] * self.intercept, *self.fixed)

    @property
    def variables(self) -> tuple[Expr, ...]:
        """Each expression in the fixed terms and the offsets, once."""
        return tuple(dict.fromkeys(variable for term in (*self.fixed, self.offsets) for variable in term))


@dataclass(frozen=True)
class Bar:
    """`(terms | label | group)`, where the group is an interaction of one or more variables."""

    terms: Terms
    group: Term
    label: str | None = None
    correlated: bool = True


def expand(rhs: Expr, special: Collection[str] = ()) -> Terms:
    """Multiply out the right side of a formula, setting aside offsets, bars and calls to `special` functions."""
    return _expand(rhs, frozenset(special))


@lru_cache(maxsize=512)
def _expand(rhs: Expr, special: frozenset[str]) -> Terms:
    return _Expansion(special).terms(rhs)


@lru_cache(maxsize=512)
def bars_of(expr: Expr) -> tuple[Bar, ...]:
    """Read `lhs | g`, `lhs || g` or `lhs | label | g`. A nested group `a/b` gives a bar for `a` and one for `a:b`."""
    match expr:
        case Operation("(", (inner,)):
            return bars_of(inner)
        case Operation("|", (Operation("|", (left, Name(tag) | Literal(str(tag) | int(tag)))), right)):
            block: str | None = label(tag)
        case Operation("|" | "||", (left, right)):
            block = None
        case _:
            raise FormulaError(f"'{expr}' names no group. Write the effects, a bar and the group, as in 1 + x | id.")
    if isinstance(left, Operation) and left.op in _BARS:
        raise FormulaError(f"Cannot read the bars of '{expr}'. Write (x | g), (x || g) or, with a label, (x | p | g).")
    terms, groups = expand(left), expand(right)
    if terms.bars or terms.offsets:
        raise FormulaError(f"'{expr}' has an offset or another bar among its effects. Make that a term of its own.")
    if not (terms.intercept or terms.fixed):
        raise FormulaError(f"'{expr}' has no effects. For a random intercept write (1 | {right}).")
    if not groups.fixed or groups != Terms(fixed=groups.fixed):
        raise FormulaError(f"The group of '{expr}' must be a column, an interaction a:b or a nesting a/b.")
    return tuple(Bar(terms, group, block, expr.op == "|") for group in groups.fixed)


class _Expansion:
    """One walk over a right side. Where R would ignore part of the text in silence, this refuses it."""

    def __init__(self, special: frozenset[str]) -> None:
        self.special = special
        self.intercept, self.explicit, self.products = True, False, 0
        self.variables: dict[Expr, int] = {}
        self.offsets: dict[Expr, None] = {}
        self.bars: list[Bar] = []
        self.specials: list[Call] = []

    def terms(self, rhs: Expr) -> Terms:
        found, variables = self.walk(rhs), list(self.variables)
        fixed = tuple(tuple(variables[i] for i in sorted(term)) for term in found)
        return Terms(self.intercept, self.explicit, fixed, tuple(self.offsets), tuple(self.bars), tuple(self.specials))

    def walk(self, expr: Expr, within: Expr | None = None, adding: bool = True) -> _Sum:
        """The terms of `expr`, which may lie `within` a product or a removal."""
        match expr:
            case Literal(0 | 1 as value) if not expr.logical:
                self.intercept = self.explicit = bool(value) == adding
                return []
            case Literal():
                advice = "a column's name without quotes" if isinstance(expr.value, str) else "arithmetic inside I()"
                raise FormulaError(f"{expr} cannot be a term{f' in {within}' if within else ''}. Write {advice}.")
            case Name("."):
                raise FormulaError("'.' does not stand for the other columns here. Name each predictor.")
            case Call(name) if name == "offset" or name in self.special:
                return self.set_aside(expr, within)
            case Operation("(", (Operation("|" | "||"),)):
                return self.set_aside(expr, within)
            case Name() | Call():
                return self.variable(expr)
            case Operation("(", (Operation("==" | "!=" | "<" | "<=" | ">" | ">=" | "&" | "!") as condition,)):
                return self.variable(condition)
            case Operation("(" | "+", operands):
                return _distinct([term for operand in operands for term in self.walk(operand, within, adding)], expr)
            case Operation("-", (*first, second)):
                kept = self.walk(first[0], within, adding) if first else []
                removed = set(self.walk(second, expr, not adding))
                if removed and removed.isdisjoint(kept):
                    raise FormulaError(
                        f"'- {second}' removes nothing, as no such term comes before it. "
                        "Leave it out or, to subtract numbers, write them inside I()."
                    )
                return [term for term in kept if term not in removed]
            case Operation("^", (base, exponent)):
                return self.power(self.walk(base, expr, adding), exponent, expr)
            case Operation(":" | "*" | "/" | "%in%" as op, (left, right)):
                return self.product(op, self.walk(left, expr, adding), self.walk(right, expr, adding), expr)
            case Operation("|" | "||"):
                raise FormulaError(f"The bar in '{expr}' needs brackets round its own term, as in y ~ x + (1 | g).")
            case Operation("~" | "="):
                raise FormulaError(f"'{expr}' is a formula, not a term. Pass each formula as a string of its own.")
        raise FormulaError(f"'{expr}' is not a model term. Put the part to be computed inside I(), as in I(x > 0).")

    def variable(self, expr: Expr) -> _Sum:
        if isinstance(expr, Call):
            check_function(expr, self.special)
        return [frozenset([self.variables.setdefault(expr, len(self.variables))])]

    def set_aside(self, expr: Expr, within: Expr | None) -> _Sum:
        if within is not None:
            raise FormulaError(f"{expr} cannot be part of '{within}'. Add it as a term of its own, with '+'.")
        if not isinstance(expr, Call):
            self.bars += bars_of(expr)
        elif expr.name in self.special:
            self.specials.append(expr)
        elif expr.args and not expr.kwargs:
            self.offsets[expr.args[0] if len(expr.args) == 1 else expr] = None
        else:
            raise FormulaError(f"Cannot read {expr}. Write an offset as in offset(log(effort)).")
        return []

    def product(self, op: str, left: _Sum, right: _Sum, expr: Expr) -> _Sum:
        if not (left and right):
            raise FormulaError(f"One side of '{expr}' has no variable. Write arithmetic inside I(), as I({expr}).")
        outer = [reduce(or_, left)] if op == "/" else left
        inner = [reduce(or_, right)] if op == "%in%" else right
        self.products += len(outer) * len(inner)
        if self.products > _MAX_PRODUCTS:
            raise _too_many(expr)
        margins = {"*": left + right, "/": left}.get(op, [])
        return _distinct(margins + [a | b for a in outer for b in inner], expr)

    def power(self, base: _Sum, exponent: Expr, expr: Expr) -> _Sum:
        if len(base) < 2:
            raise FormulaError(f"Among terms '^' crosses a sum, as in (a + b + c)^2. For a power write I({expr}).")
        if not (isinstance(exponent, Literal) and type(exponent.value) is int and exponent.value >= 1):
            raise FormulaError(f"The order of '{expr}' must be a whole number from 1 up. For a power write I({expr}).")
        crossed = base
        for _ in range(min(exponent.value, len(base)) - 1):
            crossed = self.product(":", base, crossed, expr)
        return crossed


def _distinct(terms: _Sum, expr: Expr) -> _Sum:
    terms = list(dict.fromkeys(terms))
    if len(terms) > MAX_TERMS:
        raise _too_many(expr)
    return terms


def _too_many(expr: Expr) -> FormulaError:
    return FormulaError(
        f"'{str(expr)[:80]}' multiplies out to too many terms: the limit is {MAX_TERMS:,}. "
        "Lower the order, or name the interactions that you need."
    )
