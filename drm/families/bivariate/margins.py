"""Two responses, each of which has a one-response family as its marginal distribution."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from drm.arrays import Array
from drm.families.base import Columns, Family


def own(values: Columns, k: int) -> dict[str, Array]:
    """What belongs to response k, under the names that its margin uses, and whatever the two share."""
    shared = {name: value for name, value in values.items() if name[-1] not in "12"}
    return shared | {name[:-1]: value for name, value in values.items() if name.endswith(str(k))}


def side_by_side(values: Iterable[Array]) -> Array:
    return np.stack(np.broadcast_arrays(*values), axis=-1)


class Bivariate(Family):
    """Everything that the margins decide. A margin's names end in 1 or 2: `mu1`, `y2`, `trials1`."""

    responses = 2

    @property
    @abstractmethod
    def margins(self) -> tuple[Family, Family]: ...

    def _numbered(self) -> Iterator[tuple[int, Family]]:
        return enumerate(self.margins, start=1)

    def _names(self, of: Callable[[Family], Iterable[str]]) -> tuple[str, ...]:
        return tuple(f"{name}{k}" for k, margin in self._numbered() for name in of(margin))

    def _merged(self, of: Callable[[Family, Columns], Columns], y: Columns) -> dict[str, Array]:
        return {f"{name}{k}": value for k, margin in self._numbered() for name, value in of(margin, own(y, k)).items()}

    @property
    def locations(self) -> tuple[str, ...]:
        return self._names(lambda margin: margin.locations)

    @property
    def columns(self) -> tuple[str, ...]:
        return ("y1", "y2", *self._names(lambda margin: margin.columns[1:]))

    @property
    def in_response_units(self) -> tuple[str, ...]:
        return self._names(lambda margin: margin.in_response_units)

    @property
    def gaussian_in(self) -> tuple[str, ...]:
        return self._names(lambda margin: margin.gaussian_in)

    @property
    def scale_of(self) -> dict[str, str]:
        return dict(zip(self._names(lambda m: m.scale_of), self._names(lambda m: m.scale_of.values())))

    @property
    def discrete(self) -> bool:
        return all(margin.discrete for margin in self.margins)

    @property
    def binary(self) -> bool:
        return any(margin.binary for margin in self.margins)

    def prepare(self, y: Columns) -> dict[str, Array]:
        return self._merged(lambda margin, cells: margin.prepare(cells), y)

    def check(self, y: Columns, column: Any, index: pd.Index) -> None:
        for k, margin in self._numbered():
            margin.check(own(y, k), column[k - 1], index)

    def start(self, y: Columns) -> dict[str, Array]:
        start = self._merged(lambda margin, cells: margin.start(cells), y)
        return {dpar: start.get(dpar, start.get(f"{dpar}1", 0.0)) for dpar in self.dpars}

    def mean(self, eta: Columns, y: Columns) -> Array:
        return side_by_side(m.mean(own(eta, k), own(y, k)) for k, m in self._numbered())

    def expected(self, eta: Columns, y: Columns) -> Array:
        return side_by_side(m.expected(own(eta, k), own(y, k)) for k, m in self._numbered())

    def variance(self, eta: Columns, y: Columns) -> Array:
        return side_by_side(m.variance(own(eta, k), own(y, k)) for k, m in self._numbered())

    def cdf(self, value: Array, eta: Columns, y: Columns) -> Array:
        return side_by_side(m.cdf(value[..., k - 1], own(eta, k), own(y, k)) for k, m in self._numbered())

    def cdf_below(self, value: Array, eta: Columns, y: Columns) -> Array:
        return side_by_side(m.cdf_below(value[..., k - 1], own(eta, k), own(y, k)) for k, m in self._numbered())
