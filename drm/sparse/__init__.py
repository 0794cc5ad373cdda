"""Sparse symmetric positive-definite matrices: factor, solve, invert selectively, differentiate."""

from drm.sparse.bordered import Bordered, BorderedFactor, analyse
from drm.sparse.cholesky import Factor, Pattern

__all__ = ["Bordered", "BorderedFactor", "Factor", "Pattern", "analyse"]
