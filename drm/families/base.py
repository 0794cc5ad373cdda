"""What every response family offers."""

import re
import uuid
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from drm.arrays import Array
from drm.errors import FormulaError, suggestion
from drm.families.links import MEAN_LINKS, Link
from drm.families.support import REAL, Support, require
from drm.lazy import jnp

type Columns = Mapping[str, Array]


@dataclass(frozen=True)
class Family(ABC):
    """The distribution of one row's response, given its linear predictors.

    A subclass must write `links` and `log_density`; it may set any of the properties as a plain class attribute.
    Throughout, `eta` maps predictors to arrays on the link scale, and `y` maps `columns` to float arrays. Only
    `log_density` is JAX. The other methods are NumPy and broadcast over leading axes, and those that describe the
    distribution read only the per-row constants in `y`. With two responses their values have a last axis of two.

    >>> from drm.families.links import LOG
    >>> class Exponential(Family):
    ...     links = {"mu": LOG}
    ...
    ...     def log_density(self, y, eta):
    ...         return -eta["mu"] - y["y"] * jnp.exp(-eta["mu"])
    >>> Exponential().dpars
    ('mu',)
    """

    _definition: ClassVar[str] = ""

    def __init_subclass__(cls) -> None:
        # The repr keys compiled code. A user's class may be redefined under the same name with another density,
        # so each definition has its own mark; and `@dataclass` leaves alone a repr that a class already has.
        cls._definition = "" if cls.__module__.startswith("drm.families.") else f"#{uuid.uuid4().hex[:12]}"
        for method in ("__repr__", "__eq__", "__hash__"):
            setattr(cls, method, vars(cls).get(method) or getattr(Family, method))

    def __repr__(self) -> str:
        settings = ", ".join(f"{key}={value!r}" for key, value in vars(self).items())
        return f"{type(self).__name__}{self._definition}({settings})"

    def __eq__(self, other: object) -> bool:
        return type(self) is type(other) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((type(self), *vars(self).values()))

    @property
    @abstractmethod
    def links(self) -> dict[str, Link]:
        """The link of each distributional parameter (dpar), in order."""

    @abstractmethod
    def log_density(self, y: Columns, eta: Columns) -> Array:
        """The log density with all its constants, elementwise in JAX. `y` is what `prepare` returned."""

    @property
    def name(self) -> str:
        return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", type(self).__name__).lower()

    @property
    def builtin(self) -> bool:
        """Whether the density is wholly this library's, so that its compiled code may outlive the process."""
        return not self._definition and all(part.builtin for part in vars(self).values() if isinstance(part, Family))

    @property
    def dpars(self) -> tuple[str, ...]:
        return tuple(self.links)

    @property
    def predictors(self) -> tuple[str, ...]:
        """The keys of `eta` in `log_density`."""
        return self.dpars

    @property
    def responses(self) -> int:
        return 1

    @property
    def locations(self) -> tuple[str, ...]:
        """The dpars that the response formulas describe."""
        return self.dpars[: self.responses]

    @property
    def columns(self) -> tuple[str, ...]:
        """The keys of `y`: the responses, then any constants of a row."""
        return ("y",) if self.responses == 1 else ("y1", "y2")

    @property
    def support(self) -> Support:
        return REAL

    @property
    def in_response_units(self) -> tuple[str, ...]:
        """The dpars with an identity link and the scale of the response, or of its log."""
        return ()

    @property
    def scale_of(self) -> dict[str, str]:
        """For each dpar with a log link that is in the units of a location, that location."""
        return {}

    @property
    def gaussian_in(self) -> tuple[str, ...]:
        """The locations in which the log density is exactly quadratic."""
        return ()

    @property
    def discrete(self) -> bool:
        """Whether the response takes whole values only."""
        return False

    @property
    def binary(self) -> bool:
        """Whether the response is made of choices, which a predictor can separate perfectly."""
        return False

    @property
    def categorical(self) -> bool:
        """Whether the response is the code of a category, from 0; such a family needs `with_categories`."""
        return False

    @property
    def cutpoints(self) -> int:
        return 0

    @property
    def kernel(self) -> "Family":
        """The family to compile: the same density and order of predictors, without labels."""
        return self

    def with_categories(self, levels: tuple[str, ...]) -> "Family":
        raise FormulaError(f"The {self.name} family has no categories. Use 'cumulative_logit' or 'multinomial'.")

    def prepare(self, y: Columns) -> dict[str, Array]:
        """The columns, and whatever `log_density` would otherwise compute from them again and again."""
        return dict(y)

    def log_zero_rate(self, y: Columns, eta: Columns) -> Array:
        """log(-log P(Y = 0)) in JAX, from which truncation finds P(Y > 0) accurately at both ends."""
        return jnp.log(-self.log_density(self.prepare({**y, "y": np.zeros(())}), eta))

    def broadcast(self, eta: Columns) -> dict[str, Array]:
        """The linear predictors of the dpars, in order and of one shape."""
        return dict(zip(self.dpars, np.broadcast_arrays(*(eta[dpar] for dpar in self.dpars))))

    def parameters(self, eta: Columns) -> list[Array]:
        """The dpars on their own scales, in order and of one shape."""
        return [link.inverse(values) for link, values in zip(self.links.values(), self.broadcast(eta).values())]

    def check(self, y: Columns, column: Any, index: pd.Index) -> None:
        """Raise a DataError for a response outside the support. With two responses, `column` is a pair."""
        for key, label in zip(self.columns, [column] if self.responses == 1 else column):
            require(self.support, y[key], self.name, label, index)

    def start(self, y: Columns) -> dict[str, Array]:
        """Rough values on the link scale: one for each row for the locations, and a constant for the other dpars."""
        start: dict[str, Array] = dict.fromkeys(self.dpars, 0.0)
        for dpar, key in zip(self.locations, self.columns):
            with np.errstate(all="ignore"):  # halfway to the mean is inside the support, where a link is finite
                working = self.links[dpar].forward((y[key] + np.nanmean(y[key])) / 2)
            start[dpar] = np.where(np.isfinite(working) | np.isnan(y[key]), working, 0.0)
        return start

    def mean(self, eta: Columns, y: Columns) -> Array:
        """The fitted value: the mean of the response, or of its proportion of the trials."""
        raise self._lacks("mean(self, eta, y)", "fitted values")

    def expected(self, eta: Columns, y: Columns) -> Array:
        """The mean on the scale of `y`."""
        return self.mean(eta, y)

    def variance(self, eta: Columns, y: Columns) -> Array:
        """The variance on the scale of `y`."""
        raise self._lacks("variance(self, eta, y)", "Pearson residuals")

    def cdf(self, value: Array, eta: Columns, y: Columns) -> Array:
        """P(Y <= value)."""
        raise self._lacks("cdf(self, value, eta, y)", "quantile residuals")

    def cdf_below(self, value: Array, eta: Columns, y: Columns) -> Array:
        """P(Y < value)."""
        return self.cdf(np.ceil(value) - 1 if self.discrete else value, eta, y)

    def survival(self, value: Array, eta: Columns, y: Columns) -> Array:
        """P(Y > value)."""
        return 1 - self.cdf(value, eta, y)

    def sample(self, rng: np.random.Generator, eta: Columns, y: Columns) -> Array:
        """A new response for each element of `eta`, as floats."""
        raise self._lacks("sample(self, rng, eta, y)", "simulations")

    def link_residual(self, eta: Columns, y: Columns) -> float:
        """The variance that the distribution itself adds on the link scale, for the rows of one trait."""
        raise self._lacks("link_residual(self, eta, y)", "variances on the link scale")

    def _lacks(self, method: str, purpose: str) -> NotImplementedError:
        return NotImplementedError(f"The {self.name} family has no method `{method}`, which {purpose} need.")


@dataclass(frozen=True)
class LinkedFamily(Family):
    """A family with a choice of link for `mu`; the first of `link_choices` is the default."""

    link: str = ""
    link_choices: ClassVar[tuple[str, ...]]

    def __post_init__(self) -> None:
        link = self.link or self.link_choices[0]
        if link not in self.link_choices:
            raise FormulaError(f"The {self.name} family has no link {link!r}. {suggestion(link, self.link_choices)}")
        object.__setattr__(self, "link", link)

    @property
    def mu_link(self) -> Link:
        return MEAN_LINKS[self.link]

    def mean(self, eta: Columns, y: Columns) -> Array:
        return self.parameters(eta)[0]

    def _averages(self, eta: Columns) -> list[float]:
        """The average of each dpar, for a formula of `link_residual` that holds under the default link alone."""
        if self.link != self.link_choices[0]:
            raise NotImplementedError(
                f"The {self.name} family has a link-residual variance under the {self.link_choices[0]} link, but"
                f" none under the {self.link} link. Ask for link_residual='none'."
            )
        return [float(np.mean(values)) for values in self.parameters(eta)]


def log_spread(values: Array) -> float:
    """The log SD of the observed values, as a start; 0 if they do not vary."""
    return float(np.log(np.nanstd(values) or 1.0))
