"""Distributional regression: a formula for every parameter of the response, fitted by Laplace or NUTS."""

from drm import families
from drm.errors import DataError, FitWarning, FormulaError
from drm.model import Model, fit
from drm.results.fit import Fit
from drm.sources import Mesh, Tree, mesh, random_tree, read_tree, read_trees
from drm.specify import bf

__all__ = [
    "DataError",
    "Fit",
    "FitWarning",
    "FormulaError",
    "Mesh",
    "Model",
    "Tree",
    "bf",
    "families",
    "fit",
    "mesh",
    "random_tree",
    "read_tree",
    "read_trees",
]
