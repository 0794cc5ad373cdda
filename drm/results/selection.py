"""From what a user asks an interval for, to labelled functions of the values."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from drm.arrays import Array, Floats
from drm.effects.parameters import Values
from drm.errors import listing, suggestion
from drm.quantities import Derived
from drm.results.tables import choice

if TYPE_CHECKING:
    from drm.results.fit import Fit

SUPPORTS = ("real", "positive", "correlation", "proportion")


def full_name(name: str, label: str) -> str:
    return f"{name}[{label}]" if label else name


def _picked(function: Callable[[Values], Array], which: Any, values: Values) -> Array:
    return function(values)[..., which]


def element(derived: Derived, at: int) -> Callable[[Values], Array]:
    """One of its numbers, without the last axis."""
    return partial(_picked, derived.function, at)


def look_up(known: Mapping[str, Derived], wanted: str) -> tuple[str, Derived]:
    """A whole quantity such as "sd_site", or one of its elements such as "sd_site[Intercept]"."""
    if wanted in known:
        return wanted, known[wanted]
    for name, derived in known.items():
        if wanted.startswith(f"{name}[") and wanted.endswith("]"):
            labels, label = list(derived.labels), wanted[len(name) + 1 : -1]
            if label not in labels:
                raise ValueError(f"'{name}' has no element '{label}'. {suggestion(label, labels)}")
            function = partial(_picked, derived.function, [labels.index(label)])
            return name, derived._replace(function=function, labels=[label])
    raise ValueError(f"The fit has no parameter '{wanted}'. {suggestion(wanted, known)}")


class Numbers(Mapping[str, float]):
    """What a user's function reads: each named quantity, for one of several sets of values at a time."""

    def __init__(self, known: Mapping[str, Derived], values: Values) -> None:
        self.known, self._values = known, values
        self.at: tuple[int, ...] = ()
        self._found: dict[str, Floats] = {}

    def __getitem__(self, wanted: str) -> float:
        if wanted not in self._found:
            name, derived = look_up(self.known, wanted)
            if len(derived.labels) > 1:
                choices = listing(full_name(name, label) for label in derived.labels)
                raise ValueError(f"'{name}' has several elements. Pick one of {choices}.")
            self._found[wanted] = derived.function(self._values)[..., 0]
        return self._found[wanted][self.at]

    def __iter__(self) -> Iterator[str]:
        return (full_name(name, label) for name, derived in self.known.items() for label in derived.labels)

    def __len__(self) -> int:
        return sum(len(derived.labels) for derived in self.known.values())


def _users(function: Callable[[Mapping[str, float]], float], known: Mapping[str, Derived], values: Values) -> Floats:
    """A user's function, called for each set of values in turn, so that it need not take arrays."""
    numbers, shape = Numbers(known, values), np.shape(next(iter(values.values())))[:-1]
    found = np.empty((*shape, 1))
    for at in np.ndindex(shape):
        numbers.at = at
        if np.size(number := function(numbers)) != 1:
            raise ValueError(f"A function of the parameters must return one number, not {np.size(number)}.")
        found[at] = number
    return found


def select(fit: "Fit", parameters: Any, support: str = "real") -> list[tuple[str, Derived]]:
    """`parameters` is None for the model's own, a name, a function, a `Derived`, or a list or mapping of these."""
    known, support = fit.named_quantities(), choice("support", support, SUPPORTS)
    if parameters is None:
        return [(name, derived) for name, derived in known.items() if derived.basic]
    if isinstance(parameters, Mapping):
        given = list(parameters.items())
    else:
        several = not isinstance(parameters, str | Derived) and np.iterable(parameters)
        given = [(None, each) for each in (parameters if several else [parameters])]
    found = []
    for title, each in given:
        if isinstance(each, str):
            name, derived = look_up(known, each)
        elif isinstance(each, Derived):
            name, derived = "quantity", each
        elif callable(each):
            name = getattr(each, "__name__", "function").strip("<>")
            derived = Derived(partial(_users, each, known), [""], support)
        else:
            raise TypeError(f"A parameter is a name such as 'sd_site', or a function of them, not {each!r}.")
        found.append((name if title is None else str(title), derived))
    return found
