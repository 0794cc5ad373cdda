"""The covariance of the traits at one level, Sigma = Lambda Lambda' + Psi, as functions of a fit's values."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from drm.arrays import Floats, Ints
from drm.effects.block import Block
from drm.effects.parameters import Values
from gllvm.terms import Term


@dataclass(frozen=True, eq=False)
class Level:
    """A term with its block, in the parameters of one method. Every function keeps the values' leading axes."""

    term: Term
    block: Block

    @cached_property
    def labels(self) -> pd.Index:
        return pd.Index(self.term.labels, name="term" if self.term.keyword.mode == "coef" else "trait")

    @cached_property
    def has_shared(self) -> bool:
        """All of a dep() counts as shared, as it is latent() with a factor for each trait."""
        keyword = self.term.keyword
        return keyword.mode in ("dep", "coef") or (keyword.mode == "latent" and keyword.innovation)

    @cached_property
    def has_unique(self) -> bool:
        return bool(self.term.unique.any())

    @cached_property
    def intercepts(self) -> Ints:
        """The effects that shift a trait's location, to which its link residual adds."""
        own = [at for at, effect in enumerate(self.term.effects) if effect.coefficient == "Intercept"]
        return np.array(own if self.term.has_intercepts else [], int)

    def loadings(self, values: Values) -> Floats:
        """Lambda as it was fitted, shaped (..., effects, factors)."""
        return self.block.root(values)[..., 0, :, :]

    def shared(self, values: Values) -> Floats:
        size = len(self.term.effects)
        return self._product(values) if self.has_shared else np.zeros((size, size))

    def total(self, values: Values) -> Floats:
        if self.term.keyword.mode == "indep":  # a trait's own slopes may be correlated
            return self._product(values)
        return self.shared(values) + self.unique(values)[..., None] * np.eye(len(self.term.effects))

    def shared_variances(self, values: Values) -> Floats:
        return (self.loadings(values) ** 2).sum(-1) if self.has_shared else np.zeros(len(self.term.effects))

    def unique(self, values: Values) -> Floats:
        """The diagonal of Psi, found without a matrix as large as traits squared."""
        if not self.has_unique:
            return np.zeros(len(self.term.effects))
        if self.term.keyword.mode == "indep" and len(self.term.coding.names) > 1:
            return (self.loadings(values) ** 2).sum(-1)
        factor = self.block.factors[-1]
        return (factor.entries(values)[..., 0, :][..., factor.by_member] ** 2).sum(-1)

    def variances(self, values: Values) -> Floats:
        return self.shared_variances(values) + self.unique(values)

    def rho(self, values: Values) -> Floats:
        """The share of Sigma that follows the source, shaped (..., 1)."""
        mixture = self.block.mixture
        return mixture.natural(values[mixture.name]) if mixture else np.array([self.block.rho], float)

    def source_variance(self, values: Values) -> float:
        """What turns Sigma into a variance: the mean of diag(K), or 1 for a tree or pedigree, which set the scale."""
        if self.term.keyword.source not in ("kernel", "spatial"):
            return 1.0
        shape = self.block.shape if self.block.rho != 0 else None
        a = float(values[shape.name][0] - shape.origin[0]) if shape else 0.0
        return float(self.block.source.variance(a)[: len(self.block.levels)].mean())

    def _product(self, values: Values) -> Floats:
        root = self.loadings(values)
        return root @ root.swapaxes(-1, -2)
