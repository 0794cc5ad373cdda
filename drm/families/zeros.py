"""Zero truncation, zero inflation and hurdles, each over any family that it makes sense for."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from drm.arrays import Array
from drm.errors import FormulaError
from drm.families.base import Columns, Family
from drm.families.links import LATENT_VARIANCE, LOGIT, Link, probabilities
from drm.families.partial import log_density_where, log_odds, prepare_where, start_where
from drm.families.proportions.binomial import Successes, require_repeated_trials
from drm.families.special import log_inv_cloglog, log_probability, softplus
from drm.families.support import NON_NEGATIVE, POSITIVE_COUNTS, Support
from drm.lazy import jnp


def _allows(family: Family, value: float) -> bool:
    return bool(family.support.contains(np.array(value)))


def _is_count(family: Family) -> bool:
    return family.discrete and not family.binary and _allows(family, 0)


@dataclass(frozen=True)
class Modified(Family):
    """A family that differs from its `base` in the probability of zero."""

    base: Family

    def _refusal(self, what: str, advice: str) -> FormulaError:
        return FormulaError(f"The {self.base.name} family cannot take {what}. {advice}")

    @property
    def _plain(self) -> bool:
        return self.base.responses == 1 and not self.base.categorical and not {"zi", "hu"} & set(self.base.dpars)

    @property
    def links(self) -> dict[str, Link]:
        return self.base.links

    @property
    def columns(self) -> tuple[str, ...]:
        return self.base.columns

    @property
    def support(self) -> Support:
        return self.base.support

    @property
    def discrete(self) -> bool:
        return self.base.discrete

    @property
    def binary(self) -> bool:
        return self.base.binary

    @property
    def in_response_units(self) -> tuple[str, ...]:
        return self.base.in_response_units

    @property
    def scale_of(self) -> dict[str, str]:
        return self.base.scale_of

    def prepare(self, y: Columns) -> dict[str, Array]:
        return self.base.prepare(y)

    def start(self, y: Columns) -> dict[str, Array]:
        return self.base.start(y)

    def link_residual(self, eta: Columns, y: Columns) -> float:
        return self.base.link_residual(eta, y)


@dataclass(frozen=True)
class Truncated(Modified):
    """f(y) / (1 - f(0)) for y >= 1. The dpars describe the untruncated f.

    >>> import drm
    >>> drm.families.Truncated(drm.families.nbinom2()).dpars
    ('mu', 'sigma')
    """

    support = POSITIVE_COUNTS

    def __post_init__(self) -> None:
        if not (self._plain and _is_count(self.base)):
            raise self._refusal("truncation at zero", "That is for counts: 'poisson', 'nbinom1' or 'nbinom2'.")

    @property
    def name(self) -> str:
        return f"truncated_{self.base.name}"

    def log_density(self, y: Columns, eta: Columns) -> Array:
        return log_probability(self.base.log_density(y, eta) - log_inv_cloglog(self.base.log_zero_rate(y, eta)))

    def mean(self, eta: Columns, y: Columns) -> Array:
        return self.base.mean(eta, y) / self.base.survival(0.0, eta, y)

    def variance(self, eta: Columns, y: Columns) -> Array:
        mean, zero = self.mean(eta, y), self.base.cdf(0.0, eta, y)
        return self.base.variance(eta, y) / self.base.survival(0.0, eta, y) - zero * mean**2

    def cdf(self, value: Array, eta: Columns, y: Columns) -> Array:
        # Subtract in whichever tail of the base family is the smaller at zero.
        zero, positive, value = self.base.cdf(0.0, eta, y), self.base.survival(0.0, eta, y), np.maximum(value, 0)
        between = np.where(
            zero < 0.5, self.base.cdf(value, eta, y) - zero, positive - self.base.survival(value, eta, y)
        )
        return between / positive

    def sample(self, rng: np.random.Generator, eta: Columns, y: Columns) -> Array:
        draws = np.array(self.base.sample(rng, eta, y), dtype=float)
        zero = draws == 0
        # Redrawing would never end where zeros are nearly certain, so invert the upper tail by bisection.
        eta, y = ({name: np.broadcast_to(v, zero.shape)[zero] for name, v in part.items()} for part in (eta, y))
        tail = (1 - rng.random(zero.sum())) * self.base.survival(0.0, eta, y)
        low, high = np.zeros_like(tail), np.ones_like(tail)
        while (short := self.base.survival(high, eta, y) > tail).any():
            low, high = np.where(short, high, low), np.where(short, 2 * high, high)
        while np.any((low < (middle := np.floor((low + high) / 2))) & (middle < high)):
            short = (middle == low) | (self.base.survival(middle, eta, y) > tail)
            low, high = np.where(short, middle, low), np.where(short, high, middle)
        draws[zero] = high
        return draws


class ZeroMixture(Modified):
    """Zero with the probability named by `gate`, and otherwise a draw from the base family."""

    gate: ClassVar[str]

    @property
    def links(self) -> dict[str, Link]:
        return self.base.links | {self.gate: LOGIT}

    def _chances(self, eta: Columns) -> tuple[Array, Array]:
        return probabilities("logit", eta[self.gate])

    def mean(self, eta: Columns, y: Columns) -> Array:
        return self._chances(eta)[1] * self.base.mean(eta, y)

    def expected(self, eta: Columns, y: Columns) -> Array:
        return self._chances(eta)[1] * self.base.expected(eta, y)

    def variance(self, eta: Columns, y: Columns) -> Array:
        zero, rest = self._chances(eta)
        return rest * (self.base.variance(eta, y) + zero * self.base.expected(eta, y) ** 2)

    def cdf(self, value: Array, eta: Columns, y: Columns) -> Array:
        zero, rest = self._chances(eta)
        return np.minimum(zero * (value >= 0) + rest * self.base.cdf(value, eta, y), 1)

    def cdf_below(self, value: Array, eta: Columns, y: Columns) -> Array:
        zero, rest = self._chances(eta)
        return np.minimum(zero * (value > 0) + rest * self.base.cdf_below(value, eta, y), 1)

    def sample(self, rng: np.random.Generator, eta: Columns, y: Columns) -> Array:
        draws = self.base.sample(rng, self.broadcast(eta), y)
        return np.where(rng.random(np.shape(draws)) < self._chances(eta)[0], 0.0, draws)


@dataclass(frozen=True)
class ZeroInflated(ZeroMixture):
    """zi + (1 - zi) f(0) at zero, and (1 - zi) f(y) above.

    >>> import drm
    >>> drm.families.ZeroInflated(drm.families.poisson()).dpars
    ('mu', 'zi')
    """

    gate = "zi"

    def __post_init__(self) -> None:
        if self._plain and not _allows(self.base, 0):
            raise self._refusal("'zi'", "It has no zeros of its own to inflate: write the formula for 'hu'.")
        if not (self._plain and (self.base.discrete or self.base.support is NON_NEGATIVE)):
            raise self._refusal("'zi'", "Zero inflation is for counts, binomials and 'tweedie', and excludes 'hu'.")

    @property
    def name(self) -> str:
        return f"zero_inflated_{self.base.name}"

    def log_density(self, y: Columns, eta: Columns) -> Array:
        log_f = self.base.log_density(y, eta)
        at_zero = log_probability(softplus(log_f - eta["zi"]) - softplus(-eta["zi"]))
        return jnp.where(y["y"] == 0, at_zero, log_f - softplus(eta["zi"]))

    def check(self, y: Columns, column: Any, index: pd.Index) -> None:
        self.base.check(y, column, index)
        if isinstance(self.base, Successes):
            require_repeated_trials(y, column, "zi")

    def start(self, y: Columns) -> dict[str, Array]:
        half = (y["y"] == 0) / 2  # of the zeros are taken to be extra
        return self.base.start(y) | {"zi": log_odds(half, half + (y["y"] > 0))}


@dataclass(frozen=True)
class Hurdle(ZeroMixture):
    """hu at zero, and (1 - hu) f(y) above. A base family of counts is first truncated at zero.

    >>> import drm
    >>> drm.families.Hurdle(drm.families.beta()).dpars
    ('mu', 'sigma', 'hu')
    """

    gate = "hu"

    def __post_init__(self) -> None:
        if self._plain and _is_count(self.base):
            object.__setattr__(self, "base", Truncated(self.base))
        if not self._plain or _allows(self.base, 0):
            raise self._refusal("'hu'", "A hurdle is for counts, 'lognormal', 'gamma' and 'beta', and excludes 'zi'.")

    @property
    def name(self) -> str:
        return f"hurdle_{self.base.name.removeprefix('truncated_')}"

    @property
    def support(self) -> Support:
        positive = self.base.support
        return Support(f"0 or {positive.description}", lambda y: (y == 0) | positive.contains(y))

    @property
    def gaussian_in(self) -> tuple[str, ...]:
        return self.base.gaussian_in

    def prepare(self, y: Columns) -> dict[str, Array]:
        return prepare_where(y["y"] > 0, self.base, y)

    def log_density(self, y: Columns, eta: Columns) -> Array:
        positive = y["y"] != 0
        return log_density_where(positive, self.base, y, eta) - softplus(jnp.where(positive, eta["hu"], -eta["hu"]))

    def start(self, y: Columns) -> dict[str, Array]:
        return start_where(y["y"] > 0, self.base, y) | {"hu": log_odds(y["y"] == 0, y["y"] > 0)}

    def link_residual(self, eta: Columns, y: Columns) -> float:
        # A normal residual is no part of a plain family's link residual, but it is part of a hurdle's.
        normal = sum(np.mean(np.exp(2 * eta[sd])) for sd, mu in self.scale_of.items() if mu in self.gaussian_in)
        return float(LATENT_VARIANCE["logit"] + self.base.link_residual(eta, y) + normal)
