"""Derivatives of one row's log density: JAX differentiates it, and it is compiled once for all models and sizes."""

from drm.derivatives.table import Derivatives, positions

__all__ = ["Derivatives", "positions"]
