"""The beta distribution with point masses at 0 and 1."""

import numpy as np

from drm.arrays import Array
from drm.families.base import Columns, LinkedFamily
from drm.families.links import LOGIT, Link
from drm.families.partial import log_density_where, log_odds, prepare_where, start_where
from drm.families.proportions.beta import Beta
from drm.families.special import softplus
from drm.families.support import CLOSED_UNIT, OPEN_UNIT
from drm.lazy import jnp


class ZeroOneBeta(LinkedFamily):
    """f(0) = zoi (1 - coi), f(1) = zoi coi, and between them f(y) = (1 - zoi) Beta(y; mu, sigma).

    >>> import drm
    >>> drm.families.zero_one_beta().dpars
    ('mu', 'sigma', 'zoi', 'coi')
    """

    link_choices = Beta.link_choices
    support = CLOSED_UNIT

    @property
    def interior(self) -> Beta:
        return Beta(self.link)

    @property
    def links(self) -> dict[str, Link]:
        return self.interior.links | {"zoi": LOGIT, "coi": LOGIT}

    def prepare(self, y: Columns) -> dict[str, Array]:
        return prepare_where(OPEN_UNIT.contains(y["y"]), self.interior, y)

    def log_density(self, y: Columns, eta: Columns) -> Array:
        inside = (y["y"] != 0) & (y["y"] != 1)
        end = -softplus(jnp.where(y["y"] == 1, -eta["coi"], eta["coi"]))
        within = jnp.where(inside, log_density_where(inside, self.interior, y, eta), end)
        return within - softplus(jnp.where(inside, eta["zoi"], -eta["zoi"]))

    def start(self, y: Columns) -> dict[str, Array]:
        inside, zero, one = OPEN_UNIT.contains(y["y"]), y["y"] == 0, y["y"] == 1
        return start_where(inside, self.interior, y) | {"zoi": log_odds(zero | one, inside), "coi": log_odds(one, zero)}

    def mean(self, eta: Columns, y: Columns) -> Array:
        mu, _, zoi, coi = self.parameters(eta)
        return (1 - zoi) * mu + zoi * coi

    def variance(self, eta: Columns, y: Columns) -> Array:
        mu, _, zoi, coi = self.parameters(eta)
        return (1 - zoi) * (self.interior.variance(eta, y) + zoi * (mu - coi) ** 2) + zoi * coi * (1 - coi)

    def cdf(self, value: Array, eta: Columns, y: Columns) -> Array:
        return self._cdf(value, eta, y, value >= 0, value >= 1)

    def cdf_below(self, value: Array, eta: Columns, y: Columns) -> Array:
        return self._cdf(value, eta, y, value > 0, value > 1)

    def _cdf(self, value: Array, eta: Columns, y: Columns, with_zero: Array, with_one: Array) -> Array:
        _, _, zoi, coi = self.parameters(eta)
        return (1 - zoi) * self.interior.cdf(value, eta, y) + zoi * ((1 - coi) * with_zero + coi * with_one)

    def sample(self, rng: np.random.Generator, eta: Columns, y: Columns) -> Array:
        _, _, zoi, coi = self.parameters(eta)
        at_end, at_one = rng.random((2, *zoi.shape)) < np.stack([zoi, coi])
        return np.where(at_end, at_one, self.interior.sample(rng, self.broadcast(eta), y))

    def link_residual(self, eta: Columns, y: Columns) -> float:
        return self.interior.link_residual(eta, y)
