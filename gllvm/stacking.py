"""From long or wide data to cells: one row for each trait of each of the data's rows."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeGuard

import numpy as np
import pandas as pd

from drm.errors import DataError, FormulaError, listing, suggestion
from drm.formula import Call, Expr, Factor, Literal, Name, Operation, Table, Terms, expand, label, names
from drm.formula.columns import Column, snapshot
from drm.specify.arguments import value_of, word_of

_SELECTORS = {"starts_with": str.startswith, "ends_with": str.endswith, "contains": str.__contains__}


@dataclass(frozen=True, eq=False)
class Stacking:
    """How the data's rows become cells."""

    trait: Name
    traits: tuple[str, ...]
    responses: tuple[Expr, ...]  # what to read for each trait
    wide: bool
    column_data: dict[str, Column] = field(default_factory=dict)  # a value for each trait
    offsets: tuple[Call, ...] = ()  # offset(w1, ..., wT)

    @classmethod
    def learn(cls, left: Expr, rights: Sequence[Expr], data: Table, trait: str, column_data: Any = None) -> "Stacking":
        if not len(data):
            raise DataError("No rows are left to fit: the data are empty.")
        if isinstance(left, Call) and left.name == "traits":
            if trait in data:
                raise DataError(
                    f"traits() makes a column called '{trait}', and the data already have one. Rename it, or call the "
                    "new one something else, as in trait='species'. Long data need no traits(): write 'value ~ ...'."
                )
            responses = _selected(left, data)
            stacking = cls(Name(trait), tuple(responses), tuple(responses.values()), True)
        else:
            if trait not in data:
                raise DataError(
                    f"Long data need a column that names the trait of each row, and there is no '{trait}'. Pass its "
                    f"name as trait=..., or for wide data write 'traits(a, b, c) ~ ...'. "
                    + suggestion(trait, data.columns)
                )
            data.used([left])
            traits = data.grouping([Name(trait)]).take(slice(None)).levels
            stacking = cls(Name(trait), traits, (left,) * len(traits), False)
        if len(stacking.traits) < 2:
            raise DataError(
                f"A multivariate model needs two or more traits, and there is only {listing(stacking.traits) or 'NA'}."
                " For one response use drm.fit."
            )
        wanted = {name for right in rights for name in names(right)}
        joined = {} if column_data is None else _by_trait(column_data, stacking, wanted, data)
        offsets = [call for right in rights for call in _additive(right) if _is_offset_for_each(call)]
        for call in offsets:
            if not stacking.wide or len(call.args) != len(stacking.traits):
                raise FormulaError(
                    f"'{call}' has {len(call.args)} offsets. Give one, or in a traits() formula one for each of the "
                    f"{len(stacking.traits)} traits."
                )
        return replace(stacking, column_data=joined, offsets=tuple(offsets))

    def cells(self, data: Table) -> Table:
        """The cells of training or new data. Rows that name no trait stand for every trait, which varies fastest."""
        count, given = len(self.traits), self.trait.name in data
        if given:
            table, found = data, data.grouping([self.trait])
            codes = found.recoded(self.traits).codes
            if (unseen := (codes < 0) & (found.codes >= 0)).any():
                advice = suggestion(found.levels[found.codes[unseen][0]], self.traits)
                raise DataError(f"The model has no such trait: {data.describe(unseen, found)}. {advice}")
        else:
            table, codes = data.crossed_with(self.trait.name, self.traits), np.tile(np.arange(count), len(data))
        added: dict[str, Column] = {self.trait.name: Factor(codes, self.traits)}
        for name, values in self.column_data.items():
            if isinstance(values, Factor):
                added[name] = replace(values, codes=np.append(values.codes, -1)[codes])
            else:
                added[name] = np.append(values, np.nan)[codes]
        for call in self.offsets:
            if str(call) not in data:
                offsets = np.column_stack([data.numeric(each, "an offset") for each in call.args])
                added[str(call)] = offsets[np.arange(len(data)), codes] if given else offsets.ravel()
        return table.with_columns(**added)

    def terms(self, right: Expr, specials: Collection[str], response: bool) -> Terms:
        """The terms over the cells. Only the response's own formula has a wide form."""
        own, made, shared = {self.trait.name, *self.column_data}, list[Expr](), list[Expr]()

        def lengthen(expr: Expr) -> Expr:
            match expr:
                case Operation("+" | "(" as op, operands):
                    return Operation(op, tuple(map(lengthen, operands)))
                case Operation("-", (*kept, removed)):
                    return Operation(
                        "-", (*map(lengthen, kept), removed if removed == Literal(1) else lengthen(removed))
                    )
                case Call("offset") if expr in self.offsets:
                    return Call("offset", (Name(str(expr)),))
                case Call("shared", (inner,), ()):
                    shared.extend(_additive(inner))
                    return Operation("(", (inner,))
                case _ if not (self.wide and response):
                    return expr
                case Literal(1) if not expr.logical:
                    made.append(expr)
                    return self.trait
                case Literal() | Operation("|" | "||") | Call("offset" | "shared"):
                    return expr
                case Call(name) if name in specials:
                    return expr
                case _ if own.intersection(names(expr)):
                    return expr
            expand(expr, specials)  # any fault is reported in the user's own words
            made.append(expr)
            return Operation(":", (self.trait, Operation("(", (expr,))))

        terms = expand(lengthen(right), specials)
        return replace(terms, intercept=False) if made and Literal(1) not in shared else terms


def _additive(expr: Expr) -> list[Expr]:
    if isinstance(expr, Operation) and expr.op in ("+", "-", "("):
        return [part for operand in expr.operands for part in _additive(operand)]
    return [expr]


def says_intercept(right: Expr) -> bool:
    """Whether a `0` or a `1` is written."""
    parts = [p for e in _additive(right) for p in (e.args if isinstance(e, Call) and e.name == "shared" else (e,))]
    return any(isinstance(inner, Literal) for part in parts for inner in _additive(part))


def _is_offset_for_each(expr: Expr) -> TypeGuard[Call]:
    return isinstance(expr, Call) and expr.name == "offset" and len(expr.args) > 1


def _selected(call: Call, data: Table) -> dict[str, Expr]:
    """The responses that `traits(...)` lists, by the names of their traits."""
    chosen = [(e.name if isinstance(e, Name) else str(e), e) for a in call.args for e in _pick(a, data)]
    found: dict[str, Expr] = {}
    for name, response in (*chosen, *call.kwargs):
        if label(name) in found:
            raise FormulaError(f"traits() lists '{name}' twice. Name each response once.")
        if isinstance(response, Name):
            data.column(response.name)
        found[label(name)] = response
    return found


def _pick(expr: Expr, data: Table) -> list[Expr]:
    match expr:
        case Call("all_of", (Name(name),), ()):
            value = value_of(Name(name), data.env)
            if isinstance(value, set | frozenset) or not np.iterable(value):
                raise FormulaError(f"'{name}' must be a list of the columns' names, not a {type(value).__name__}.")
            return [Name(label(column)) for column in ([value] if isinstance(value, str) else value)]
        case Call("all_of" | "c", arguments, ()):
            return [column for argument in arguments for column in _pick(argument, data)]
        case Call(name, (text,), ()) if name in _SELECTORS:
            found = [column for column in data.columns if _SELECTORS[name](column, word_of(text, data.env))]
            if not found:
                raise FormulaError(f"{expr} matches no column of the data, which has {listing(data.columns)}.")
            return [Name(column) for column in found]
        case Operation(":", (Name(first), Name(last))):
            data.column(first), data.column(last)
            start, stop = sorted(data.columns.index(label(name)) for name in (first, last))
            return [Name(column) for column in data.columns[start : stop + 1]]
        case Literal(str(name)):
            return [Name(name)]
        case Name(name) if name not in data and name in data.env:
            return _pick(Call("all_of", (expr,)), data)
    return [expr]


def keyed_by_trait(column_data: Any, trait: str) -> pd.DataFrame:
    """A private copy of `column_data`, with the traits in the column `trait`. They may come as its index."""
    frame = snapshot(column_data).rename(columns=label)
    if trait in frame or "trait" in frame:
        return frame if trait in frame else frame.rename(columns={"trait": trait})
    if isinstance(frame.index, pd.RangeIndex | pd.MultiIndex):
        raise DataError(
            f"column_data needs a column '{trait}' that names the response column of each row. If another column "
            "does so, make it the index, as in column_data=table.set_index('species')."
        )
    return frame.reset_index(names=trait)


def _by_trait(column_data: Any, stacking: Stacking, wanted: Collection[str], data: Table) -> dict[str, Column]:
    """The columns of `column_data` that the formulas use, in the order of the traits."""
    table, key = Table(column_data), stacking.trait.name
    found = table.grouping([Name(key)])
    codes = found.recoded(stacking.traits).codes
    counts = np.bincount(codes + 1, minlength=len(stacking.traits) + 1)[1:]
    if absent := [name for name, count in zip(stacking.traits, counts) if count == 0]:
        spare = [level for level in found.levels if level not in stacking.traits]
        raise DataError(
            f"column_data has no row for {listing(absent)}. Add one for each, or leave those traits out. "
            f"{suggestion(absent[0], spare)}"
        )
    if repeated := [name for name, count in zip(stacking.traits, counts) if count > 1]:
        raise DataError(f"column_data has more than one row for {listing(repeated)}. Keep one for each trait.")
    table = table.take(np.argsort(codes)[np.count_nonzero(codes < 0) :])
    used = [name for name in table.columns if name in wanted and name != key]
    for name in used:
        if name in data:
            raise DataError(f"'{name}' is a column of both the data and column_data. Rename or drop one of them.")
        if gaps := [each for each, present in zip(stacking.traits, table.complete([name])) if not present]:
            raise DataError(f"In column_data, '{name}' is missing for {listing(gaps)}. Fill it in, or drop the trait.")
    return {name: table.column(name) for name in used}
