"""Sparse symmetric positive-definite matrices: factor, solve, invert selectively, differentiate."""

from drm.sparse.cholesky import Factor, Pattern

__all__ = ["Factor", "Pattern"]
