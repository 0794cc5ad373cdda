"""Every function and operator that a formula can compute. Nothing outside these tables is ever called.

A value is either a column (an array or a `Factor`) or a constant (a Python scalar, or a tuple for R's `c()`).
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np

from drm.arrays import Floats
from drm.errors import DataError, FormulaError, listing, suggestion, warn
from drm.formula import bases
from drm.formula.expressions import Call
from drm.formula.factors import Factor, as_factor, labelled, logical
from drm.labels import label

type Value = Any

CONSTANTS = {"pi": np.pi, "T": True, "F": False, "Inf": np.inf}
_MAX_RANGE = 2000


def is_column(value: Value) -> bool:
    return isinstance(value, np.ndarray | Factor)


def _labels(values: Value, name: str) -> list[str]:
    if is_column(values) or values is None:
        raise FormulaError(f'{name} must be written out, as in c("a", "b")')
    return [label(value) for value in (values if isinstance(values, tuple) else (values,))]


def _categories(x: Value) -> Factor:
    if not is_column(x) or (isinstance(x, np.ndarray) and x.ndim > 1):
        raise FormulaError("it applies to one column of the data")
    return as_factor(x)


def _log(x: Floats, base: Any = None) -> Floats:
    return np.log(x) if base is None else np.log(x) / np.log(base)


def _round(x: Floats, digits: Any = 0) -> Floats:
    return np.round(x, int(digits))


def _pnorm(q: Floats) -> Floats:
    from scipy.special import ndtr

    return ndtr(q)


def _qnorm(p: Floats) -> Floats:
    from scipy.special import ndtri

    return ndtri(p)


def _unary(function: Callable[[Floats], Floats]) -> Callable[[Floats], Floats]:
    return lambda x: function(x)  # a ufunc would write into a second argument


def _test(function: Callable[..., Any]) -> Callable[[Floats, Floats], Floats]:
    return lambda a, b: np.where(np.isnan(a) | np.isnan(b), np.nan, function(a, b))


_SAME_NAME = (
    "sqrt exp expm1 log1p log2 log10 abs sign floor trunc sin cos tan sinh cosh tanh asin acos atan asinh atanh"
)

# Numbers to numbers, row by row.
ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{name: _unary(getattr(np, name)) for name in _SAME_NAME.split()},
    "ceiling": _unary(np.ceil),
    "log": _log,
    "round": _round,
    "plogis": lambda q: np.exp(-np.logaddexp(0, -q)),
    "qlogis": lambda p: np.log(p) - np.log1p(-p),
    "pnorm": _pnorm,
    "qnorm": _qnorm,
    "pmin": lambda x, *others: reduce(np.minimum, others, x),
    "pmax": lambda x, *others: reduce(np.maximum, others, x),
    "as.numeric": lambda x: x,
    "as.double": lambda x: x,
    "as.integer": _unary(np.trunc),
    "+": lambda *terms: reduce(np.add, terms),
    "-": lambda a, b=None: -a if b is None else a - b,
    "*": np.multiply,
    "/": np.divide,
    "^": np.power,
    "%%": np.mod,
    "%/%": np.floor_divide,
}

# Numbers to 0, 1 or NaN, which become FALSE, TRUE or missing.
CONDITIONS: dict[str, Callable[..., Any]] = {
    "==": _test(np.equal),
    "!=": _test(np.not_equal),
    "<": _test(np.less),
    "<=": _test(np.less_equal),
    ">": _test(np.greater),
    ">=": _test(np.greater_equal),
    "&": _test(np.logical_and),
    "|": _test(np.logical_or),
    "!": lambda x: _test(np.equal)(x, np.zeros(())),
}


def _factor(x: Value, levels: Value = None, labels: Value = None, *, ordered: Value = None) -> Factor:
    factor = _categories(x)
    if levels is not None:
        factor = factor.recoded(list(dict.fromkeys(_labels(levels, "'levels'"))))
    if labels is not None:
        if levels is None or len(_labels(labels, "'labels'")) != len(factor.levels):
            raise FormulaError("'labels' needs 'levels' of the same length, so that new data are labelled alike")
        factor = labelled(factor.codes, _labels(labels, "'labels'"), declared=True)
    return replace(factor, ordered=factor.ordered if ordered is None else bases.flag(ordered, "ordered"))


def _cut(x: Value, breaks: Value, labels: Value = None, include_lowest: Value = False, right: Value = True) -> Factor:
    edges = bases.ascending(breaks, "breaks")
    if not isinstance(x, np.ndarray) or x.ndim > 1 or len(edges) < 2 or not np.all(np.diff(edges) > 0):
        raise FormulaError("it takes a numeric column and distinct break points, as in cut(x, c(0, 5, 10))")
    codes = np.searchsorted(edges, x, "left" if bases.flag(right, "right") else "right") - 1
    codes[codes == len(edges) - 1] = -1
    for digits in range(3, 18):
        if len(set(ends := [f"{edge:.{digits}g}".replace("inf", "Inf") for edge in edges])) == len(edges):
            break
    levels = [f"({a},{b}]" if right else f"[{a},{b})" for a, b in zip(ends, ends[1:])]
    if bases.flag(include_lowest, "include.lowest"):
        end = 0 if right else -1
        codes[x == edges[end]] = end % len(levels)
        levels[end] = f"[{levels[end][1:-1]}]"
    return _factor(Factor(codes, tuple(levels)), tuple(levels), labels)


def _among(x: Value, table: Value) -> Factor:
    factor, chosen = _categories(x), set(_labels(table, "the right side of %in%"))
    return logical(np.array([*(level in chosen for level in factor.levels), np.nan])[factor.codes])


def same_label(a: Value, b: Value) -> Floats:
    """`a == b` for text: 1, 0 or NaN in each row."""
    if not is_column(a):
        a, b = b, a
    if isinstance(b, tuple):
        raise FormulaError("to compare with several values write %in%")
    if not is_column(b):
        return _among(a, b).numbers()
    a, b = _categories(a), _categories(b)
    return np.where((a.codes < 0) | (b.codes < 0), np.nan, a.codes == b.recoded(a.levels).codes)


def _ifelse(test: Value, yes: Value, no: Value) -> Value:
    if not (isinstance(test, Factor) and test.logical) or any(isinstance(v, tuple) or v is None for v in (yes, no)):
        raise FormulaError("it takes a condition on the data and two values, as in ifelse(x > 0, x, 0)")
    truth = test.numbers()
    if not any(isinstance(v, str | bool) or (isinstance(v, Factor) and not v.logical) for v in (yes, no)):
        yes, no = (v.numbers() if isinstance(v, Factor) else v for v in (yes, no))
        if np.ndim(yes) > 1 or np.ndim(no) > 1:
            raise FormulaError("its values must be single columns")
        return np.select([truth == 1, truth == 0], [yes, no], np.nan)
    yes, no = (_categories(v) if is_column(v) else Factor(np.zeros(len(test), int), (label(v),)) for v in (yes, no))
    codes = np.select([truth == 1, (truth == 0) & (no.codes >= 0)], [yes.codes, no.codes + len(yes.levels)], -1)
    return labelled(codes, yes.levels + no.levels, declared=False)


def _concatenate(*values: Value) -> tuple[Any, ...]:
    if any(map(is_column, values)):
        raise FormulaError("c() joins constants, not columns. Join terms with '+'")
    return tuple(item for value in values for item in (value if isinstance(value, tuple) else (value,)))


def _range(start: Value, stop: Value) -> tuple[float, ...]:
    if not (isinstance(start, int | float) and isinstance(stop, int | float) and abs(stop - start) < _MAX_RANGE):
        raise FormulaError("inside a function ':' makes a short range of numbers, as in 1:3. For a product write '*'")
    return tuple(start + (i if stop >= start else -i) for i in range(int(abs(stop - start) + 1e-10) + 1))


def _as_character(x: Value) -> Factor:
    factor = _categories(x)
    return labelled(factor.codes, factor.levels, declared=False)


# Functions that see their arguments as they are, text included.
GENERAL: dict[str, Callable[..., Any]] = {
    "(": lambda x: x,
    "I": lambda x: x,
    "c": _concatenate,
    ":": _range,
    "%in%": _among,
    "factor": _factor,
    "as.factor": _categories,
    "C": _categories,
    "ordered": lambda x, levels=None, labels=None: _factor(x, levels, labels, ordered=True),
    "as.character": _as_character,
    "cut": _cut,
    "ifelse": _ifelse,
}


@dataclass(frozen=True)
class _Summary:
    value: float

    def __call__(self, x: Floats) -> float:
        return self.value


def _summary(statistic: Callable[[Floats], Any]) -> Callable[..., _Summary]:
    return lambda x, *, na_rm=True: _Summary(float(statistic(x)))


@dataclass(frozen=True)
class _Reference:
    level: str

    def __call__(self, x: Value) -> Factor:
        factor = _categories(x)
        return factor.recoded([self.level, *(level for level in factor.levels if level != self.level)])


def _relevel(x: Value, ref: Value) -> _Reference:
    levels = _categories(x).levels
    if not isinstance(ref, str):  # R reads a number as a position, which nobody would guess for levels 1, 2, 10
        raise FormulaError(f"'ref' must be a level in quotes: one of {listing(levels)}")
    if label(ref) not in levels:
        raise DataError(f"'{ref}' is not a level. {suggestion(ref, levels)}".rstrip("."))
    return _Reference(label(ref))


# Functions of the training rows. Each returns the transform that it learnt, which new rows then go through.
LEARNERS: dict[str, Callable[..., Any]] = {
    "scale": bases.scale,
    "poly": bases.poly,
    "bs": bases.bs,
    "ns": bases.ns,
    "relevel": _relevel,
    "mean": _summary(np.mean),
    "median": _summary(np.median),
    "min": _summary(np.min),
    "max": _summary(np.max),
    "sd": _summary(lambda x: np.std(x, ddof=1) if len(x) > 1 else np.nan),
}

FUNCTIONS = ARITHMETIC | CONDITIONS | GENERAL | LEARNERS

_INSTEAD = {
    "s": "For a smooth curve write a spline, such as ns(x, df = 4).",
    "interaction": "Write an interaction as a:b.",
    "is.na": "Rows with a missing value are dropped; to keep them, fill the column first.",
    "offset": "An offset is a term of its own, with one argument: y ~ x + offset(log(effort)).",
    "center": "Write scale(x, scale = FALSE).",
    "logit": "Write qlogis(p).",
    "ln": "Write log(x).",
    "gr": "For related levels write phylo(1 | g, tree = tree) or relmat(1 | g, K = K).",
    "trials": "Write the response as cbind(successes, trials - successes).",
    "se": "For known standard errors, add meta_V(V = se^2) to the right side.",
    "weights": "Pass weights='column' to fit().",
    "Error": "Write a random effect, such as (1 | g).",
    "cs": "For equal correlations write (1 | g) + (1 | g:f); for free ones, (0 + f | g).",
    "mo": "There are no monotonic effects: use factor(x), or x itself for a linear trend.",
    **dict.fromkeys(("Surv", "cens"), "No family takes censored responses."),
    "us": "An ordinary bar is unstructured: write (1 + x | g).",
    "diag": "For uncorrelated effects write (1 + x || g).",
    "rr": "For reduced rank, write latent(0 + trait | g, d = 2) in gllvm.fit.",
    **dict.fromkeys(
        ("traits", "latent", "dep", "indep", "column_coef", "phylo_latent", "phylo_dep", "phylo_indep", "phylo_coef"),
        "It belongs to gllvm.fit, where it stands alone as a term, or as the response if it is traits().",
    ),
}


def check_function(call: Call, also: Collection[str] = ()) -> None:
    """Refuse a call to anything but the functions above, and name the nearest of those or of `also`."""
    if call.name not in FUNCTIONS:
        known = [*sorted(also), "offset", *(name for name in reversed(FUNCTIONS) if name[0].isalpha())]
        advice = _INSTEAD.get(call.name) or f"{suggestion(call.name, known)} Compute others as columns of the data."
        raise FormulaError(f"{call.name}() in '{call}' is not a function that formulas can use here. {advice}")


def warn_of_codes(call: Call, x: Value) -> None:
    """R's as.numeric() gives a factor's codes, ours its labels: say so where the two differ."""
    if isinstance(x, Factor) and x.declared and not x.logical and not np.array_equal(x.numbers(), x.codes + 1):
        message = f"{call} uses the numbers that the categories spell, where R would use their ranks 1, 2, ..."
        warn(f"{message} To confirm that, write as.character() inside it.")
