"""How the levels of a grouping are related: not at all, or by a tree, pedigree, known matrix, space or time."""

from drm.sources.base import Extension, Precision, Shape, Source
from drm.sources.identity import Independent, independent
from drm.sources.interaction import phylo_interaction
from drm.sources.known import relmat, sampling_covariance
from drm.sources.pedigree import animal
from drm.sources.phylogeny import phylo
from drm.sources.series import ar1
from drm.sources.space import spatial
from drm.sources.tree import Tree, random_tree
from drm.sources.treefiles import read_tree, read_trees
from drm.sources.triangulation import Mesh, mesh

__all__ = [
    "Extension",
    "Independent",
    "Mesh",
    "Precision",
    "Shape",
    "Source",
    "Tree",
    "animal",
    "ar1",
    "independent",
    "mesh",
    "phylo",
    "phylo_interaction",
    "random_tree",
    "read_tree",
    "read_trees",
    "relmat",
    "sampling_covariance",
    "spatial",
]
