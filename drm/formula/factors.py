"""Categorical variables: their levels, the order of those, and the signs that text was not meant as categories."""

import json
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from drm.arrays import Bools, Floats, Ints
from drm.errors import DataError, listing, warn
from drm.formula.expressions import Expr
from drm.labels import label

_TRUTH = {"FALSE": 0.0, "TRUE": 1.0}
_NUMBER = re.compile(r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?")
_NUMBERLIKE = re.compile(r"[<>~$€£]? ?[+−-]?[.,]?\d[\d.,' ]*(?:[eE][+-]?\d+)? ?%?")
_MONTHS = "january february march april may june july august september october november december"
_MONTH = rf"(?:sept|{'|'.join(f'{name[:3]}|{name}' for name in _MONTHS.split())})\.?"
_DATE = re.compile(
    r"\d{4}([-/.])\d\d?\1\d\d?(?:\b|T)|\d\d?([-/.])\d\d?\2\d{4}\b|\d\d?/\d\d?/\d\d$|\d\d?:\d\d(?::\d\d| ?[ap]m$)"
    rf"|-?\d+ days?\b.*:|\d\d?[-. ]+{_MONTH}(?:[-, ]+\d\d|$)|{_MONTH} \d\d?,? \d{{4}}",
    re.IGNORECASE,
)
_MISSING = {"na", "n/a", "n.a.", "nan", "null", "#n/a", "<na>", "#div/0!", "#value!", "?", "."}
_FEW_LEVELS = 12  # up to here, numbers kept as text may well be meant as categories

# English collation: punctuation in this order, then digits, then letters; accents and case only break ties.
_PUNCTUATION = " _-,;:!?.'\"()[]{}@*/\\&#%`^+<=>|~$"
_ALPHABET = str.maketrans(
    {char: chr(rank) for rank, char in enumerate(_PUNCTUATION)}
    | {"ø": "o", "æ": "ae", "œ": "oe", "ł": "l", "đ": "d", "ð": "d"}
    | dict.fromkeys(map(chr, range(0x300, 0x370)), "")
)


@dataclass(frozen=True, eq=False)
class Factor:
    """Row i has `levels[codes[i]]`, or is missing if its code is -1. `declared` levels were meant as categories."""

    codes: Ints
    levels: tuple[str, ...]
    ordered: bool = False
    declared: bool = True

    def __len__(self) -> int:
        return len(self.codes)

    @property
    def logical(self) -> bool:
        """Whether the levels are FALSE and TRUE, which count as 0 and 1 in arithmetic."""
        return all(level in _TRUTH for level in self.levels)

    def take(self, rows: Ints | slice) -> "Factor":
        """These rows, without the levels that they leave unused."""
        codes = self.codes[rows]
        used = np.bincount(codes + 1, minlength=len(self.levels) + 1)[1:] > 0
        if used.all():
            return Factor(codes, self.levels, self.ordered, self.declared)
        return replace(self, codes=codes).recoded([self.levels[i] for i in np.flatnonzero(used)])

    def recoded(self, levels: Sequence[str]) -> "Factor":
        """The same rows coded by other levels. A row whose level is not among them becomes missing."""
        if self.levels == levels:
            return self
        return Factor(_recode(self.codes, self.levels, levels), tuple(levels), self.ordered, self.declared)

    def numbers(self) -> Floats:
        """The number that each row's label spells, or NaN."""
        truth = _TRUTH if self.logical else {}
        values = [float(level) if _NUMBER.fullmatch(level) else truth.get(level, np.nan) for level in self.levels]
        return np.array([*values, np.nan])[self.codes]

    def text(self) -> Bools:
        """Which rows have a label that spells no number."""
        return np.isnan(self.numbers()) & (self.codes >= 0)


def rows_by_code(codes: Ints) -> list[Ints]:
    """The rows of each code that occurs, from the lowest code up."""
    counts = np.bincount(codes)
    order = np.argsort(codes.astype(np.min_scalar_type(len(counts))), kind="stable")  # short codes sort by radix
    return np.split(order, np.cumsum(counts[counts > 0])[:-1])


def _recode(codes: Ints, labels: Sequence[str], levels: Sequence[str]) -> Ints:
    place = {level: i for i, level in enumerate(levels)}
    return np.array([*(place.get(text, -1) for text in labels), -1], dtype=np.intp)[codes]


def _collation(text: str) -> tuple[str, str, str]:
    folded = unicodedata.normalize("NFD", text).casefold()
    return folded.translate(_ALPHABET), folded, text.swapcase()


def labelled(codes: Ints, labels: Sequence[str], *, declared: bool, ordered: bool = False) -> Factor:
    """The factor whose row i reads `labels[codes[i]]`. Equal labels merge, and a blank one is missing."""
    levels = [text for text in dict.fromkeys(labels) if text]
    if not declared:
        numeric = all(map(_NUMBER.fullmatch, levels))
        levels.sort(key=(lambda text: (float(text), text)) if numeric else _collation)
    return Factor(_recode(codes, labels, levels), tuple(levels), ordered, declared)


def as_factor(values: Floats | Factor) -> Factor:
    """Any column as declared categories, numbers in numeric order."""
    if isinstance(values, Factor):
        return Factor(values.codes, values.levels, values.ordered).take(slice(None))
    distinct, codes = np.unique(values, return_inverse=True)
    if np.all((distinct == np.trunc(distinct)) & (np.abs(distinct) < 2**53)):  # the usual case, at NumPy's speed
        return Factor(codes, tuple(map(str, distinct.astype(np.int64).tolist())))
    return labelled(codes, ["" if np.isnan(value) else label(value) for value in distinct], declared=True)


def logical(truth: Floats) -> Factor:
    """FALSE for 0, TRUE for any other number, and missing for NaN."""
    return Factor(np.where(np.isnan(truth), -1, truth != 0), tuple(_TRUTH), declared=False)


def crossed(factors: Sequence[Factor]) -> Factor:
    """The combinations that occur, labelled `a:b`, with the first factor varying slowest."""
    if len(factors) == 1:
        return factors[0]
    rows = np.flatnonzero(np.all([factor.codes >= 0 for factor in factors], axis=0))
    cell = np.zeros(len(rows), dtype=np.int64)
    for factor in factors:  # renumbering at each step keeps the codes from overflowing
        cell = cell * len(factor.levels) + factor.codes[rows]
        _, first, cell = np.unique(cell, return_index=True, return_inverse=True)
    codes = np.full(len(factors[0]), -1)
    codes[rows] = cell
    parts = [[_quoted(factor.levels[code]) for code in factor.codes[rows[first]].tolist()] for factor in factors]
    return Factor(codes, tuple(map(":".join, zip(*parts))))


def _quoted(level: str) -> str:
    """Quotes keep ("a:b", "c") apart from ("a", "b:c"), whichever other levels the data have."""
    return json.dumps(level, ensure_ascii=False) if ":" in level or '"' in level else level


def repair(texts: Sequence[str]) -> str:
    """How to turn these texts, found among numbers, into numbers."""
    if any(map(_DATE.match, texts)):
        return "Turn dates and times into numbers first, as with pd.to_datetime(column).dt.dayofyear."
    if odd := next((char for text in texts if _NUMBERLIKE.match(text) for char in text if _is_look_alike(char)), None):
        return f"'{odd}' is the typographic {unicodedata.name(odd).lower()}. Replace it with the plain character."
    if any("," in text and _NUMBERLIKE.fullmatch(text) for text in texts):
        return "For decimal commas, read the file with decimal=','; for commas between thousands, with thousands=','."
    if markers := [text for text in texts if text.casefold() in _MISSING]:
        return f"If such text marks a missing value, read the file with na_values={markers[:3]}."
    return "Correct these values, or make them missing."


def _is_look_alike(char: str) -> bool:
    return char == "\N{MINUS SIGN}" or (char.isdecimal() and not char.isascii())


def check_labels(factor: Factor, expr: Expr) -> None:
    """Point out levels that look like slips of typing."""
    folded = [" ".join(level.casefold().split()) for level in factor.levels]
    distinct = set(folded)
    if len(distinct) < len(folded):
        spellings: dict[str, list[str]] = {}
        for key, level in zip(folded, factor.levels):
            spellings.setdefault(key, []).append(level)
        alike = [level for group in spellings.values() if len(group) > 1 for level in group]
        message = f"'{expr}' has levels that differ only by case or spaces: {listing(alike, most=6)}."
        warn(f"{message} They are kept apart; if they are the same, spell them alike.")
    if not _MISSING.isdisjoint(distinct):
        markers = [level for key, level in zip(folded, factor.levels) if key in _MISSING]
        warn(f"'{expr}' has {listing(markers)} as a level like any other. {repair(markers)}")


def misread(factor: Factor) -> bool:
    """Whether undeclared text is mostly numbers or dates."""
    if factor.declared:
        return False
    suspects = sum(bool(_NUMBERLIKE.fullmatch(level) or _DATE.match(level)) for level in factor.levels)
    return suspects > _FEW_LEVELS or 2 * suspects >= max(len(factor.levels), 1)


def check_misread(factor: Factor, expr: Expr, rows: str) -> None:
    """Refuse numbers or dates that would become a factor by accident. A few tidy ones get a warning instead."""
    texts = [level for level in factor.levels if not _NUMBER.fullmatch(level)]
    categories = f"For {len(factor.levels):,} categories write factor({expr})"
    if not texts:
        message = f"'{expr}' holds numbers stored as text. {categories}; for a slope, as.numeric({expr})."
    else:
        problem = "holds dates or times:" if all(map(_DATE.match, texts)) else "looks like numbers, but has"
        message = f"'{expr}' {problem} {rows}. {repair(texts)} {categories}."
    untidy = any(text.casefold() in _MISSING or "," in text or _DATE.match(text) for text in texts)
    if untidy or len(factor.levels) > _FEW_LEVELS:
        raise DataError(message)
    warn(f"{message} It was read as categories.")
