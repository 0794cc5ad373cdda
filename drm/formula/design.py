"""Model matrices with R's columns, kept as a few entries per row so that they never grow with the number of levels."""

from collections import Counter
from dataclasses import dataclass
from itertools import islice, product
from math import prod
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from drm.arrays import Bools, Floats, Ints
from drm.errors import DataError, FormulaError, listing, suggestion
from drm.formula.columns import Column
from drm.formula.evaluation import State
from drm.formula.expressions import Expr
from drm.formula.factors import Factor, as_factor
from drm.formula.table import Table
from drm.formula.terms import Term, Terms

if TYPE_CHECKING:
    from scipy.sparse import csr_array

MAX_COLUMNS = 1_000_000
MAX_ENTRIES = 1_000_000_000  # 8 GB of values
_ABSENT = -2 * MAX_COLUMNS  # the place of a reference level, which stays negative whatever is added to it


@dataclass(frozen=True, eq=False)
class Design:
    """Row i has `value[i, j]` in column `index[i, j]`. Where it has no entry, the index is -1 and the value 0."""

    index: NDArray[np.int32]
    value: Floats
    columns: int
    offset: Floats

    def __len__(self) -> int:
        return len(self.index)

    def take(self, rows: Ints) -> "Design":
        return Design(self.index[rows], self.value[rows], self.columns, self.offset[rows])

    def dense(self) -> Floats:
        _check_size(len(self), self.columns)
        matrix = np.zeros((len(self), self.columns))
        present = self.index >= 0
        matrix[present.nonzero()[0], self.index[present]] = self.value[present]
        return matrix

    def sparse(self) -> "csr_array":
        from scipy.sparse import csr_array

        present = self.index >= 0
        starts = np.concatenate([[0], np.cumsum(present.sum(axis=1))])
        return csr_array((self.value[present], self.index[present], starts), shape=(len(self), self.columns))


@dataclass(frozen=True, eq=False)
class Coding:
    """How terms become columns, as learnt from the training rows: levels, contrasts and bases."""

    terms: Terms
    names: tuple[str, ...]
    term_of: tuple[str, ...]  # the label of each column's term
    indicator: Bools  # whether each column is free of numeric variables
    reads: tuple[str, ...]  # the columns of the data that a design needs
    levels: dict[Expr, tuple[str, ...]]  # of each categorical variable
    contrasts: tuple[frozenset[Expr], ...]  # for each fixed term, the factors that leave out their first level
    state: State

    @classmethod
    def learn(cls, terms: Terms, table: Table) -> "Coding":
        """Code the intercept, fixed terms and offsets as R's `model.matrix` does with treatment contrasts."""
        if not len(table):
            raise DataError("No rows are left to fit. Check that the data are not empty, or all missing in a column.")
        reads = table.used(terms.variables)
        _check_complete(table, reads)
        state: State = {}
        values = {v: table.variable(v, state) for v in dict.fromkeys(v for term in terms.fixed for v in term)}
        for offset in terms.offsets:
            table.numeric(offset, "an offset", state)
        factors = {v: value.take(slice(None)) for v, value in values.items() if isinstance(value, Factor)}
        for variable, factor in factors.items():
            table.check_categories(factor, variable)
        contrasts = _contrasts(terms, set(factors))

        names = ["Intercept"] if terms.intercept else []
        term_of, indicator = names.copy(), [True] * len(names)
        for term, contrasted in zip(terms.fixed, contrasts):
            parts = [_labels(v, factors.get(v, values[v]), v in contrasted) for v in term]
            title, count = ":".join(map(str, term)), prod(map(len, parts))
            _check_cells(title, {v: factors[v] for v in term if v in factors})
            if len(names) + count > MAX_COLUMNS:
                raise FormulaError(f"With '{title}' the design has over {MAX_COLUMNS:,} columns. Use fewer terms.")
            names += [":".join(cell[::-1]) for cell in product(*parts[::-1])]  # the first variable varies fastest
            term_of += [title] * count
            indicator += [all(v in factors for v in term)] * count
        if len(set(names)) < len(names):
            repeated = Counter(names).most_common(1)[0][0]
            raise DataError(f"Two coefficients would both be called '{repeated}'. Rename that column or level.")
        levels = {variable: factor.levels for variable, factor in factors.items()}
        return cls(terms, tuple(names), tuple(term_of), np.array(indicator, bool), reads, levels, contrasts, state)

    def design(self, table: Table) -> Design:
        """The design of the training rows or of new ones."""
        _check_complete(table, self.reads)
        variables = dict.fromkeys(v for term in self.terms.fixed for v in term)
        values = {variable: self._values(variable, table) for variable in variables}
        terms = [((), frozenset[Expr]())] * self.terms.intercept + list(zip(self.terms.fixed, self.contrasts))
        rows, width = len(table), sum(prod(values[v].shape[1] for v in term) for term, _ in terms)
        _check_size(rows, width)
        index, value = np.empty((rows, width), np.int32), np.empty((rows, width))
        slot = start = 0
        for term, contrasted in terms:
            place, entry, count = self._entries(term, contrasted, values)
            slots = slice(slot, slot + entry.shape[1])
            index[:, slots], value[:, slots] = place + start, entry
            slot, start = slots.stop, start + count
        absent = index < 0
        index[absent], value[absent] = -1, 0.0
        if not np.isfinite(value).all():
            where = table.describe(~np.isfinite(value).all(axis=1))
            raise DataError(f"A product of predictors overflows in {where}. Rescale them.")
        offset = sum((table.numeric(o, "an offset", self.state) for o in self.terms.offsets), np.zeros(rows))
        return Design(index, value, len(self.names), offset)

    def _values(self, variable: Expr, table: Table) -> NDArray[np.generic]:
        """A matrix of numbers, or one column of codes into the training levels."""
        values = table.variable(variable, self.state)
        if variable not in self.levels:
            numbers = table.as_numbers(values, variable, "the predictor that was fitted")
            return numbers[:, None] if numbers.ndim == 1 else numbers
        levels = self.levels[variable]
        if not isinstance(values, Factor):
            values = as_factor(values)
        codes = values.recoded(levels).codes
        if (unseen := codes < 0).any():
            advice = suggestion(values.levels[values.codes[unseen][0]], levels)
            where = table.describe(unseen, values)
            raise DataError(f"'{variable}' has levels that the model was not fitted to: {where}. {advice}")
        return codes.astype(np.int64, copy=False)[:, None]

    @np.errstate(over="ignore", invalid="ignore")  # `design` names the rows that overflow
    def _entries(
        self, term: Term, contrasted: frozenset[Expr], values: dict[Expr, NDArray]
    ) -> tuple[Ints, Floats, int]:
        """A term's column within its own block, and its value there, for each row; and the width of that block."""
        place: Ints = np.zeros((1, 1), np.int64)
        entry, stride = np.ones((1, 1)), 1
        for variable in term:
            x = values[variable]
            if variable in self.levels:
                first = int(variable in contrasted)
                steps = (np.arange(len(self.levels[variable])) - first) * stride
                steps[:first] = _ABSENT
                place, stride = place + steps[x], stride * (len(steps) - first)
            elif x.shape[1] == 1:
                entry = entry * x
            else:
                place = np.hstack([place + k * stride for k in range(x.shape[1])])
                entry = np.hstack([entry * x[:, [k]] for k in range(x.shape[1])])
                stride *= x.shape[1]
        return place, entry, stride


def _contrasts(terms: Terms, factors: set[Expr]) -> tuple[frozenset[Expr], ...]:
    """R's rule of marginality: a factor loses its first level if the term without it lies within an earlier term.

    Without an intercept, the first factor of the model keeps all its levels.
    """
    contrasts, earlier, spanned = [], {frozenset[Expr]()}, terms.intercept
    for term in terms.fixed:
        margins = {v: frozenset(term) - {v} for v in term if v in factors}
        if margins and not spanned:
            del margins[next(iter(margins))]
            spanned = True
        contrasts.append(frozenset(v for v, m in margins.items() if m in earlier or any(map(m.issubset, earlier))))
        earlier.add(frozenset(term))
    return tuple(contrasts)


def _labels(variable: Expr, values: Column, contrasted: bool) -> list[str]:
    name = str(variable)
    if not isinstance(values, Factor):
        width = 1 if values.ndim == 1 else values.shape[1]
        return [name] if width == 1 else [f"{name}[{k + 1}]" for k in range(width)]
    if contrasted and len(values.levels) == 1:
        raise DataError(
            f"'{name}' has only the level '{values.levels[0]}' in the rows that are fitted, "
            "so there is nothing to compare it with. Leave it out of the formula."
        )
    return [f"{name}[{level}]" for level in values.levels[contrasted:]]


def _check_cells(title: str, factors: dict[Expr, Factor]) -> None:
    if len(factors) < 2:
        return
    shape = [len(factor.levels) for factor in factors.values()]
    codes = [factor.codes for factor in factors.values()]
    if prod(shape) <= len(codes[0]) and np.bincount(np.ravel_multi_index(codes, shape), minlength=prod(shape)).all():
        return
    seen = set(zip(*(column.tolist() for column in codes)))
    empty = islice((cell for cell in product(*map(range, shape)) if cell not in seen), 5)
    cells = [":".join(f"{v}[{f.levels[k]}]" for (v, f), k in zip(factors.items(), cell)) for cell in empty]
    raise DataError(
        f"'{title}' cannot be estimated, as no row falls in {prod(shape) - len(seen):,} of its {prod(shape):,} cells: "
        f"{listing(cells)}. Leave the interaction out, merge levels, or make one column of the combinations that occur."
    )


def _check_complete(table: Table, columns: tuple[str, ...]) -> None:
    for name in columns:
        if not (present := table.complete([name])).all():
            raise DataError(f"'{name}' is missing in {table.describe(~present)}. Fill in or drop those rows.")


def _check_size(rows: int, width: int) -> None:
    if rows * width > MAX_ENTRIES:
        raise DataError(
            f"A design of {rows:,} rows by {width:,} columns needs {rows * width * 8e-9:,.0f} GB, and the limit is "
            f"{MAX_ENTRIES * 8e-9:.0f} GB. Use fewer terms, or make a factor with many levels a random effect."
        )
