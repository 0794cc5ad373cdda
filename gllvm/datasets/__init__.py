"""Two simulated data sets for examples: one with a tree on its rows, and one with a tree on its columns."""

from pathlib import Path
from typing import NamedTuple

import pandas as pd

from drm import Tree, read_tree

_HERE = Path(__file__).parent


class Morphology(NamedTuple):
    plants: pd.DataFrame
    tree: Tree


class Community(NamedTuple):
    sites: pd.DataFrame
    species: pd.DataFrame
    tree: Tree


def morphology() -> Morphology:
    """Six traits and the elevation of 80 plant species, and their tree.

    >>> morphology().plants.shape
    (80, 8)
    """
    return Morphology(pd.read_csv(_HERE / "morphology.csv"), read_tree(_HERE / "morphology.nwk"))


def community() -> Community:
    """A continuous measure of 50 species at 150 sites of known latitude, each species' pathway, and their tree.

    >>> sites, species, tree = community()
    >>> sites.shape, list(species)
    ((150, 52), ['trait', 'pathway'])
    """
    sites, species = (pd.read_csv(_HERE / name) for name in ("community.csv", "community_species.csv"))
    return Community(sites, species, read_tree(_HERE / "community.nwk"))
