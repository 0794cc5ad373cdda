"""The baseline-category logit model for unordered categories."""

from dataclasses import replace
from functools import reduce

import numpy as np
from scipy import special

from drm.arrays import Array
from drm.families.base import Columns, Family
from drm.families.categories.base import Categorical
from drm.families.links import IDENTITY, LATENT_VARIANCE, Link
from drm.lazy import jax, jnp


class Multinomial(Categorical):
    """P(y = k) = exp(mu_k) / sum_j exp(mu_j), where mu_k is the log odds of category k against the first.

    >>> import drm
    >>> drm.families.multinomial().with_categories(("ant", "bee", "fly")).dpars
    ('mu_bee', 'mu_fly')
    """

    @property
    def links(self) -> dict[str, Link]:
        return {f"mu_{level}": IDENTITY for level in self.levels[1:]}

    @property
    def locations(self) -> tuple[str, ...]:
        return self.dpars

    @property
    def kernel(self) -> Family:
        return replace(self, levels=tuple(str(k) for k in range(len(self.levels))))

    def log_density(self, y: Columns, eta: Columns) -> Array:
        scores = [0.0, *(eta[dpar] for dpar in self.dpars)]
        top = jax.lax.stop_gradient(reduce(jnp.maximum, scores))
        chosen = sum(jnp.where(y["y"] == k, score, 0.0) for k, score in enumerate(scores))
        return chosen - top - jnp.log(sum(jnp.exp(score - top) for score in scores))

    def start(self, y: Columns) -> dict[str, Array]:
        shares = np.where(np.isnan(y["y"])[:, None], np.nan, y["y"][:, None] == self.codes) + self.frequencies(y)
        return dict(zip(self.dpars, np.log(shares[:, 1:] / shares[:, :1]).T))

    def probabilities(self, eta: Columns) -> Array:
        return special.softmax(np.stack(np.broadcast_arrays(0.0, *self.parameters(eta)), axis=-1), axis=-1)

    def mean(self, eta: Columns, y: Columns) -> Array:
        """The probability of each category, along a last axis."""
        return self.probabilities(eta)

    def link_residual(self, eta: Columns, y: Columns) -> float:
        """The variance of each contrast; two contrasts have half of it as their covariance."""
        return LATENT_VARIANCE["logit"]
