"""What every method of fitting hands to the results: estimates of any function of the parameters, and draws."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from drm.arrays import Array, Floats
from drm.description import Description
from drm.effects.parameters import Values

type Quantity = Callable[[Values], Array]  # a function of link-scale values that keeps their leading axes


class Summary(NamedTuple):
    estimate: Floats
    std_error: Floats
    lower: Floats
    upper: Floats


class Draws(NamedTuple):
    """Joint draws, along the first axis."""

    values: dict[str, Floats]
    scores: dict[str, Floats]  # the nodes of each field
    effects: dict[str, Floats]  # of each block, at the levels in the data


class Estimates(ABC):
    """Parameters differ between methods, so read them through this object's own `description`."""

    description: Description
    method: str
    interval_method: str
    values: Values  # a central point: the maximum, or a point that stands for the posterior
    loglik: float
    converged: bool
    problems: tuple[str, ...]  # in plain words, each with the next step

    @abstractmethod
    def estimate(self, quantity: Quantity) -> Floats:
        """Its value at the maximum, or its posterior median."""

    @abstractmethod
    def summarise(self, quantity: Quantity, prob: float, support: str = "real") -> Summary:
        """The estimate with its error and interval. `support` is "real", "positive", "correlation" or "proportion"."""

    @abstractmethod
    def coefficients(self, names: Sequence[str], prob: float) -> Summary:
        """`summarise` for the named parameters themselves, end to end on the link scale."""

    @abstractmethod
    def covariance(self, names: Sequence[str]) -> Floats:
        """The covariance of the named parameters, end to end on the link scale."""

    @property
    @abstractmethod
    def effects(self) -> dict[str, Floats]:
        """Each block's conditional modes or posterior medians: levels in the data by members."""

    @abstractmethod
    def draws(self, count: int, rng: np.random.Generator, effects: bool = True) -> Draws:
        """Draws from the posterior or its approximation; without `effects`, of the parameters alone."""
