"""Multivariate latent-variable models for traits and communities, with a tree on the rows or on the columns."""

from drm import DataError, FitWarning, FormulaError, bf, families, load, mesh, read_tree
from gllvm import datasets
from gllvm.model import Model, fit
from gllvm.results import Fit

__all__ = [
    "DataError",
    "Fit",
    "FitWarning",
    "FormulaError",
    "Model",
    "bf",
    "datasets",
    "families",
    "fit",
    "load",
    "mesh",
    "read_tree",
]
