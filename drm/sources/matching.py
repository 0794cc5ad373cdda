"""Finding the levels of the data among the labels of a tree, table or matrix: by label, never by position."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from drm.arrays import Ints
from drm.errors import DataError, FormulaError, listing, suggestion
from drm.labels import label


def locate(levels: Iterable[str], labels: Iterable[str], origin: str) -> Ints:
    """The place of each level among `labels`. An underscore matches a space where only one label fits."""
    levels, labels = as_list(levels), as_list(labels)
    place = dict(zip(labels, range(len(labels))))
    found = list(map(place.get, levels))
    if None in found:
        spaced = [name.replace("_", " ") for name in labels]
        count = Counter(spaced)
        loose = {name: i for i, name in enumerate(spaced) if count[name] == 1}
        found = [place.get(level, loose.get(level.replace("_", " "))) for level in levels]
        if missing := [level for level, i in zip(levels, found) if i is None]:
            hint = suggestion(missing[0], labels, most=3)
            raise DataError(
                f"{listing(missing)} {'is' if len(missing) == 1 else 'are'} in the data but not in {origin}. "
                f"Correct the spelling, extend {origin}, or drop those rows. For '{missing[0]}': {hint}"
            )
        spelling: dict[int | None, str] = {}
        for level, i in zip(levels, found):
            if spelling.setdefault(i, level) != level:
                raise DataError(f"'{spelling[i]}' and '{level}' are one label in {origin}. Use one spelling.")
    return np.array(found, dtype=np.intp)


def data_first(levels: Iterable[str], labels: Sequence[str], found: Ints) -> tuple[pd.Index, Ints]:
    """Put the levels, spelt as in the data, before the other labels. Also gives the old place of each."""
    others = np.flatnonzero(np.bincount(found, minlength=len(labels)) == 0)
    return pd.Index(as_list(levels) + [labels[i] for i in others.tolist()]), np.concatenate([found, others])


def as_list(labels: Iterable[str]) -> list[str]:
    return labels.tolist() if isinstance(labels, pd.Index | pd.Series | np.ndarray) else list(labels)


def as_labels(values: Iterable[object]) -> list[str]:
    """Each value as a label; a missing one becomes the empty label."""
    codes, distinct = pd.factorize(pd.Series(values, dtype=object))
    return np.array([*map(label, distinct.tolist()), ""], dtype=object)[codes].tolist()


def require_unique(labels: Sequence[str], origin: str) -> None:
    if len(set(labels)) < len(labels):
        repeated = [name for name, count in Counter(labels).items() if count > 1]
        raise DataError(f"Labels are repeated in {origin}: {listing(repeated)}. Remove or rename the repeats.")


def is_numbered(index: pd.Index) -> bool:
    """Whether this is only the 0, 1, 2, ... that pandas gives to a table without labels."""
    return index.name is None and index.equals(pd.RangeIndex(len(index)))


def the_one_given(term: str, **arguments: object) -> str:
    """The name of the one argument that is not None."""
    given = [name for name, value in arguments.items() if value is not None]
    if len(given) != 1:
        choices = " or ".join(f"`{name} = ...`" for name in arguments)
        raise FormulaError(f"{term}() needs exactly one of {choices}, but has {' and '.join(given) or 'none'}.")
    return given[0]
