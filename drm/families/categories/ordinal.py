"""Cumulative-link models for ordered categories."""

from dataclasses import dataclass, replace

import numpy as np

from drm.arrays import Array
from drm.families.base import Columns, Family, LinkedFamily
from drm.families.categories.base import Categorical
from drm.families.links import IDENTITY, LATENT_VARIANCE, log_probabilities
from drm.families.special import log_inv_cloglog
from drm.lazy import jnp


@dataclass(frozen=True)
class Ordinal(Categorical, LinkedFamily):
    """P(y <= k) = F(c_k - mu), where F is the inverse `link` and the cutpoints c_k increase.

    `log_density` takes the cutpoints on either side of each row's category as the predictors `lower` and `upper`, and
    ignores an open end. The other methods take them all, along the last axis of `eta["cutpoints"]`.
    """

    link_choices = ("logit", "probit")
    links = {"mu": IDENTITY}
    predictors = ("mu", "lower", "upper")

    @property
    def name(self) -> str:
        return f"cumulative_{self.link}"

    @property
    def cutpoints(self) -> int:
        return len(self.levels[1:])

    @property
    def kernel(self) -> Family:
        return replace(self, levels=())

    def prepare(self, y: Columns) -> dict[str, Array]:
        return {**y, "highest": np.asarray(y["y"] == self.codes[-1], dtype=float)}

    def log_density(self, y: Columns, eta: Columns) -> Array:
        lowest, highest = y["y"] == 0, y["highest"] == 1
        lower, upper = eta["lower"] - eta["mu"], eta["upper"] - eta["mu"]
        # F is symmetric, so reflect the interval into the lower tail, where F(b) - F(a) does not cancel.
        reflect = highest | (~lowest & (lower + upper > 0))
        log_a = log_probabilities(self.link, jnp.where(reflect, -upper, lower))[0]
        log_b = log_probabilities(self.link, jnp.where(reflect, -lower, upper))[0]
        gap = jnp.where(lowest | highest, 1.0, log_b - log_a)
        return log_b + jnp.where(lowest | highest, 0.0, log_inv_cloglog(jnp.log(gap)))

    def start(self, y: Columns) -> dict[str, Array]:
        shares = self.frequencies(y)
        cumulative = np.cumsum(shares)
        scores = self.mu_link.forward(cumulative - shares / 2)
        working = np.interp(y["y"], self.codes, scores - scores @ shares)
        return {"mu": working, "cutpoints": self.mu_link.forward(cumulative[:-1])}

    def probabilities(self, eta: Columns) -> Array:
        edges = eta["cutpoints"] - np.asarray(eta["mu"])[..., None]
        from_below = np.diff(self.mu_link.inverse(edges), prepend=0, append=1)
        from_above = -np.diff(self.mu_link.inverse(-edges), prepend=1, append=0)
        return np.where(np.cumsum(from_below, axis=-1) - from_below < 0.5, from_below, from_above)

    def mean(self, eta: Columns, y: Columns) -> Array:
        """The mean score, with the categories numbered from 1."""
        return self.expected(eta, y) + 1

    def link_residual(self, eta: Columns, y: Columns) -> float:
        return LATENT_VARIANCE[self.link]
