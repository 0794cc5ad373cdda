"""What the library raises, and the phrases that its messages share."""

import difflib
import os
import warnings
from collections.abc import Iterable
from pathlib import Path


class FormulaError(ValueError):
    """A formula cannot be read, or states a model that is not defined or not identified.

    >>> import drm
    >>> try:
    ...     drm.Model("body_mass_g ~ (1 | species", drm.datasets.penguins())
    ... except ValueError as error:
    ...     print(type(error).__name__)
    FormulaError
    """


class DataError(ValueError):
    """The data, or a tree, matrix or pedigree, cannot serve the model.

    >>> import drm
    >>> try:
    ...     drm.Model("count ~ 1", {"count": [2, 0, -1]}, family="poisson")
    ... except ValueError as error:
    ...     print(type(error).__name__)
    DataError
    """


class FitWarning(UserWarning):
    """A fit was returned, but something about it or its data needs the user's attention.

    >>> import drm, warnings
    >>> with warnings.catch_warnings(action="error", category=drm.FitWarning):  # stop at a doubtful fit
    ...     drm.fit("body_mass_g ~ sex", drm.datasets.penguins()).converged
    True
    """


def warn(message: str, category: type[Warning] = FitWarning) -> None:
    """Warn at the user's own line, through either package."""
    packages = tuple(f"{Path(__file__).parents[1] / name}{os.sep}" for name in ("drm", "gllvm"))
    warnings.warn(message, category, skip_file_prefixes=packages)


def listing(items: Iterable[object], most: int = 5) -> str:
    """Quote the first few items, and count the rest."""
    texts = [f"'{item}'" for item in items]
    return ", ".join(texts[:most]) + (f" and {len(texts) - most} more" if len(texts) > most else "")


def suggestion(name: object, choices: Iterable[object], most: int = 12) -> str:
    """A sentence that gives the valid name nearest to `name`, or else the valid names."""
    folded = {str(choice).strip().casefold(): choice for choice in choices}
    nearest = difflib.get_close_matches(str(name).strip().casefold(), folded, n=1)
    if nearest:
        return f"Did you mean '{folded[nearest[0]]}'?"
    return f"Choose from {listing(folded.values(), most)}." if folded else ""
