"""Distributional regression: a formula for every parameter of the response, fitted by Laplace or NUTS."""

from importlib import import_module
from typing import Any

from drm import datasets, families
from drm.errors import DataError, FitWarning, FormulaError
from drm.model import Model, fit
from drm.results.fit import Fit
from drm.results.ranking import aic_table, lrt
from drm.results.saving import load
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
    "aic_table",
    "bf",
    "compare_fits",
    "datasets",
    "families",
    "fit",
    "load",
    "lrt",
    "mesh",
    "random_tree",
    "read_tree",
    "read_trees",
]


def __getattr__(name: str) -> Any:
    if name == "compare_fits":
        return import_module("drm.results.compare").compare_fits
    raise AttributeError(f"module 'drm' has no attribute '{name}'")
