"""The one place where data enter: a table of clean columns, whatever frame and dtypes they came in."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd

from drm.arrays import Bools, Floats, Ints
from drm.errors import DataError, FormulaError, listing, suggestion
from drm.formula.columns import Column, clean, missing, snapshot
from drm.formula.evaluation import State, compute
from drm.formula.expressions import Expr, Name, names
from drm.formula.factors import Factor, as_factor, check_labels, check_misread, crossed, misread, repair
from drm.formula.functions import CONSTANTS, Value, is_column
from drm.labels import label

_UNDECLARED = "drm.undeclared"  # in a frame's attrs: the Categoricals that were plain text


class Table:
    """A private copy of the data. Each column is cleaned on first use, so a fault in an unused one does no harm."""

    env: Mapping[str, Any]

    def __init__(self, data: Any, env: Mapping[str, Any] | None = None) -> None:
        if isinstance(data, Table):
            vars(self).update(vars(data), env=data.env if env is None else env)
            return
        frame = snapshot(data)
        places: dict[str, list[Any]] = {}
        for key in frame.columns.tolist():
            places.setdefault(label(key), []).append(key)
        self.env = {} if env is None else env
        self._length = len(frame)
        self._names = dict.fromkeys(places)
        self._cleaned: dict[str, Column] = {}
        self._read: Callable[[str], Column] = partial(_read, frame, places)
        self._labelled: pd.DataFrame | _CrossedIndex = frame
        self._rows: Ints | None = None  # places in the index, once rows have been taken

    def __len__(self) -> int:
        return self._length

    def __contains__(self, name: object) -> bool:
        return name in self._names or label(name) in self._names

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(self._names)

    @property
    def index(self) -> pd.Index:
        """The label of each row in the caller's frame."""
        return self._labelled.index if self._rows is None else self._labelled.index[self._rows]

    @property
    def places(self) -> Ints:
        """The position of each row among the caller's."""
        return np.arange(len(self)) if self._rows is None else self._rows

    @property
    def left_out(self) -> pd.Index:
        """The labels of the caller's rows that were not taken."""
        return self.index[:0] if self._rows is None else self._labelled.index.delete(self._rows)

    @property
    def read(self) -> list[str]:
        """The columns that have been used so far, in order."""
        return [name for name in self._names if name in self._cleaned]

    def column(self, name: str) -> Column:
        """Read-only numbers with NaN for missing, or a factor."""
        if name not in self._names:
            if name not in self:
                raise self._unknown(name)
            name = label(name)
        if name not in self._cleaned:
            self._cleaned[name] = _frozen(self._read(name))
        return self._cleaned[name]

    def constant(self, name: str) -> Value:
        """A scalar or a vector (as a tuple) from `env`, or one of R's constants."""
        value = self.env.get(name, CONSTANTS.get(name))
        if isinstance(value, np.generic | np.ndarray | pd.Series | pd.Index) and value.ndim <= 1:
            value = value.tolist()
        if isinstance(value, list | tuple | range):
            value = tuple(item.item() if isinstance(item, np.generic) else item for item in value)
        if all(isinstance(item, int | float | str) for item in (value if isinstance(value, tuple) else (value,))):
            return value
        raise self._unknown(name)

    def used(self, exprs: Iterable[Expr]) -> tuple[str, ...]:
        """The columns that these expressions read. Any other name in them must be a constant."""
        mentioned = dict.fromkeys(name for expr in exprs for name in names(expr))
        for name in mentioned:
            if name not in self:
                self.constant(name)
        return tuple(dict.fromkeys(label(name) for name in mentioned if name in self))

    def complete(self, names: Iterable[str]) -> Bools:
        """Which rows have a value in all of these columns."""
        keep = np.ones(len(self), dtype=bool)
        for name in names:
            keep &= ~missing(self.column(name))
        return keep

    def take(self, rows: Ints | Bools) -> "Table":
        """These rows, which may repeat. No column is copied until it is used."""
        rows = np.flatnonzero(rows) if np.asarray(rows).dtype == bool else np.array(rows, dtype=np.intp)
        taken = copy(self)
        taken._length, taken._cleaned, taken._read = len(rows), {}, partial(_take, self, rows)
        taken._rows = rows if self._rows is None else self._rows[rows]
        return taken

    def crossed_with(self, name: str, levels: Sequence[str]) -> "Table":
        """Each row once for each of the levels, which end its label."""
        crossed = self.take(np.repeat(np.arange(len(self)), len(levels)))
        crossed._labelled, crossed._rows = _CrossedIndex(self, name, levels), None
        return crossed

    def with_columns(self, /, **columns: Any) -> "Table":
        """The table with these arrays or factors added, or put in place of its own."""
        added = {}
        for name, values in columns.items():
            if len(values) != len(self):
                raise DataError(f"'{name}' has {len(values):,} values, but the data have {len(self):,} rows.")
            own = replace(values, codes=np.array(values.codes, np.intp)) if isinstance(values, Factor) else None
            added[label(name)] = _frozen(clean(pd.Series(values, copy=False), name) if own is None else own)
        table = copy(self)
        table._names, table._cleaned, table._read = self._names | dict.fromkeys(added), added, self.column
        return table

    def frame(self, names: Iterable[str]) -> pd.DataFrame:
        """The cleaned columns, from which `Table` builds the same table again."""
        columns = {name: self.column(name) for name in names}
        frame = pd.DataFrame(
            {
                name: pd.Categorical.from_codes(c.codes, list(c.levels), c.ordered) if isinstance(c, Factor) else c
                for name, c in columns.items()
            },
            index=self.index,
        )
        if undeclared := [name for name, c in columns.items() if isinstance(c, Factor) and not c.declared]:
            frame.attrs[_UNDECLARED] = undeclared
        return frame

    def evaluate(self, expr: Expr, state: State | None = None) -> Column:
        """A value for each row, missing only where a column that it reads is; or the constants of a `c()` or `a:b`.

        Functions that depend on all the rows, such as `scale()`, need a `state` in which to keep what they learn.
        """
        value = self._compute(expr, state)
        if isinstance(value, tuple):
            return np.array(value)
        return value if is_column(value) else self.numeric(expr, "a column", state)

    def numeric(self, expr: Expr, role: str, state: State | None = None) -> Floats:
        """One number for each row. `role` says what they are for, as in "the response"."""
        value = self._compute(expr, state)
        numbers = self.as_numbers(value, expr, role)
        if isinstance(value, tuple) or numbers.ndim > 1:
            raise FormulaError(f"'{expr}' cannot be {role}, as it is not one column. Put its values in the data.")
        if not is_column(value):
            if not np.isfinite(numbers):
                raise FormulaError(f"'{expr}' is {numbers}, so it cannot be {role}. Give a finite number.")
            return np.full(len(self), numbers)
        if isinstance(value, Factor):
            self.check_finite(numbers, expr)
        return numbers

    def variable(self, expr: Expr, state: State | None = None) -> Column:
        """As `evaluate`, for a predictor or a group, which must come from the data."""
        value = self._compute(expr, state)
        if is_column(value):
            return value
        if isinstance(expr, Name):
            raise self._unknown(expr.name)
        raise FormulaError(f"'{expr}' is a constant, so it cannot be a term. Use a column of the data.")

    def grouping(self, exprs: Iterable[Expr]) -> Factor:
        """The groups that one or more variables of any dtype define together."""
        factors = []
        for expr in exprs:
            values = self.variable(expr)
            factors.append(as_factor(values))
            if isinstance(values, Factor):
                check_labels(values, expr)
        return crossed(factors)

    def check_categories(self, factor: Factor, expr: Expr) -> None:
        """Make sure that a predictor which will be coded by level was meant as categories."""
        if misread(factor):
            check_misread(factor, expr, self.describe(factor.text(), factor))
        check_labels(factor, expr)

    def as_numbers(self, value: Value, expr: Expr, role: str) -> Floats:
        """The value of `expr` as numbers: TRUE and FALSE count as 1 and 0, and text must spell a number."""
        if not isinstance(value, Factor):
            numbers = np.asarray(value)
            if numbers.dtype.kind not in "fiub":
                raise FormulaError(f"{expr} must be a number to be {role}. Write a column's name without quotes.")
            return numbers.astype(np.float64, copy=False)
        numbers = value.numbers()
        if np.isnan(numbers).any() and (text := value.text()).any():
            advice = repair([value.levels[code] for code in np.unique(value.codes[text])])
            if role == "the response" and not misread(value):
                advice = "Categories need the family 'binomial' (two), 'cumulative_logit' (ordered) or 'multinomial'."
            raise DataError(f"'{expr}' must be numbers to be {role}, but has {self.describe(text, value)}. {advice}")
        return numbers

    def check_finite(self, column: Column, expr: Expr) -> None:
        """Refuse infinite values, and missing ones that the expression made itself, as log(-1) does."""
        bad = missing(column) if isinstance(column, Factor) else ~np.isfinite(column)
        if not bad.any():
            return
        read = [name for name in names(expr) if name in self]
        bad = (bad if bad.ndim == 1 else bad.any(axis=1)) & (self.complete(read) | ~missing(column))
        if bad.any():
            sources = "".join(f"; '{name}' has {self.describe(bad, self.column(name))}" for name in read[:3])
            advice = "Correct those values or make them missing" + ("" if isinstance(expr, Name) else ", or change it")
            raise DataError(f"'{expr}' is infinite or undefined in {bad.sum():,} of the rows{sources}. {advice}.")

    def describe(self, where: Bools, column: Column | None = None) -> str:
        """Name the first of the marked rows by the caller's index, with their values in `column` if that is given."""
        rows = np.flatnonzero(where)
        places = [f"row {place}" for place in self.index[rows[:3]]]
        if isinstance(column, Factor):
            places = [f"'{column.levels[c] if c >= 0 else ''}' in {p}" for c, p in zip(column.codes[rows], places)]
        elif column is not None:
            places = [f"{value:g} in {place}" for value, place in zip(column[rows], places)]
        return ", ".join(places) + (f" and {len(rows) - 3:,} more" if len(rows) > 3 else "")

    def _compute(self, expr: Expr, state: State | None) -> Value:
        with np.errstate(all="ignore"):  # only the result must be finite: ifelse(x > 0, log(x), 0) is fine
            value = compute(expr, self, state)
        if is_column(value):
            self.check_finite(value, expr)
        return value

    def _unknown(self, name: str) -> FormulaError:
        problem = f"'{name}' is not a column of the data."
        if len(self._names) == 1 and (separators := [s for s in ";\t,| " if s in self.columns[0]]):
            return FormulaError(
                f"{problem} Their only column is {self.columns[0][:60]!r}, so the file was probably split at the "
                f"wrong separator. Read it with sep={separators[0]!r}."
            )
        if 2 * sum(column.startswith("Unnamed: ") for column in self._names) >= max(len(self._names), 1):
            return FormulaError(
                f"{problem} Their columns are {listing(self._names, most=3)}, so the file probably has a title above "
                "its header. Read it with skiprows=."
            )
        if name.startswith("contr."):
            return FormulaError(f"{name} cannot be used: factors take treatment contrasts. See relevel() and factor().")
        if name in self._labelled.index.names:
            return FormulaError(f"{problem} It is their index: make it a column with data.reset_index().")
        outside = " A variable outside the data can only be an option, such as a degree." if name in self.env else ""
        return FormulaError(f"{problem}{outside} {suggestion(name, self._names)}")


class _CrossedIndex:
    """The labels of crossed rows, made when they are first read, as a fit does not need them."""

    def __init__(self, table: Table, name: str, levels: Sequence[str]) -> None:
        self.table, self.name, self.levels = table, name, levels

    @cached_property
    def index(self) -> pd.MultiIndex:
        rows, count = self.table.index, len(self.levels)
        own = rows if isinstance(rows, pd.MultiIndex) else pd.MultiIndex.from_arrays([rows])
        codes = [*(np.repeat(codes, count) for codes in own.codes), np.tile(np.arange(count), len(rows))]
        return pd.MultiIndex([*own.levels, list(self.levels)], codes, names=[*own.names, self.name])


def _read(frame: pd.DataFrame, places: dict[str, list[Any]], name: str) -> Column:
    if len(places[name]) > 1:
        raise DataError(f"The data have more than one column called '{name}' ({listing(places[name])}). Rename one.")
    column = clean(frame[places[name][0]], name)
    if isinstance(column, Factor) and name in frame.attrs.get(_UNDECLARED, ()):
        return replace(column, declared=False)
    return column


def _take(table: Table, rows: Ints, name: str) -> Column:
    return table.column(name).take(rows)


def _frozen(column: Column) -> Column:
    """Columns are shared between tables and designs, so nobody may write to one."""
    (column.codes if isinstance(column, Factor) else column).flags.writeable = False
    return column
