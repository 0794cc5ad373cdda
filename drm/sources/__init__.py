"""How the levels of a grouping are related: not at all, or by a tree, pedigree, known matrix, space or time."""

from drm.sources.base import Extension, Precision, Shape, Source
from drm.sources.identity import Independent, independent
from drm.sources.known import relmat, sampling_covariance
from drm.sources.phylogeny import phylo
from drm.sources.tree import Tree, random_tree
from drm.sources.treefiles import read_tree, read_trees

__all__ = [
    "Extension",
    "Independent",
    "Precision",
    "Shape",
    "Source",
    "Tree",
    "independent",
    "phylo",
    "random_tree",
    "read_tree",
    "read_trees",
    "relmat",
    "sampling_covariance",
]
