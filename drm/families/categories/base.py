"""What ordered and unordered categories share."""

from abc import abstractmethod
from dataclasses import dataclass, field, replace

import numpy as np

from drm.arrays import Array
from drm.errors import DataError, listing
from drm.families.base import Columns, Family
from drm.families.support import COUNTS, Support


@dataclass(frozen=True)
class Categorical(Family):
    """A family whose `y` is the position of a category among `levels`, from 0."""

    levels: tuple[str, ...] = field(default=(), kw_only=True)
    categorical = discrete = binary = True

    @abstractmethod
    def probabilities(self, eta: Columns) -> Array:
        """The probability of each category, along a last axis."""

    def with_categories(self, levels: tuple[str, ...]) -> Family:
        labels = tuple(map(str, levels))
        if len(labels) < 2 or len(set(labels)) < len(labels):
            raise DataError(f"The {self.name} family needs two or more distinct categories, not {listing(labels)}.")
        return replace(self, levels=labels)

    @property
    def codes(self) -> Array:
        if not self.levels:
            raise ValueError(f"The {self.name} family does not know its categories: call `with_categories` first.")
        return np.arange(len(self.levels))

    @property
    def support(self) -> Support:
        last = self.codes[-1]
        return Support(f"category codes from 0 to {last}", lambda y: COUNTS.contains(y) & (y <= last))

    def frequencies(self, y: Columns) -> Array:
        """The share of the rows in each category, kept away from 0."""
        counts = np.sum(y["y"][:, None] == self.codes, axis=0) + 0.5
        return counts / counts.sum()

    def expected(self, eta: Columns, y: Columns) -> Array:
        return self.probabilities(eta) @ self.codes

    def variance(self, eta: Columns, y: Columns) -> Array:
        deviations = self.codes - self.expected(eta, y)[..., None]
        return np.sum(self.probabilities(eta) * deviations**2, axis=-1)

    def cdf(self, value: Array, eta: Columns, y: Columns) -> Array:
        reached = np.heaviside(np.asarray(value)[..., None] - self.codes, 1)
        return np.minimum(np.sum(self.probabilities(eta) * reached, axis=-1), 1)

    def sample(self, rng: np.random.Generator, eta: Columns, y: Columns) -> Array:
        cumulative = np.cumsum(self.probabilities(eta), axis=-1)[..., :-1]
        return np.sum(np.heaviside(rng.random((*cumulative.shape[:-1], 1)) - cumulative, 1), axis=-1)
