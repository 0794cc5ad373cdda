"""Breeding values: half the sum of the parents' values, plus Mendelian sampling (Henderson 1976)."""

import re
import warnings
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from drm.arrays import Array, Floats, Ints
from drm.errors import DataError, FitWarning, listing
from drm.sources.base import Source
from drm.sources.graph import Graph
from drm.sources.known import from_covariance, from_precision
from drm.sources.matching import as_labels, data_first, locate, the_one_given
from drm.sources.recursive import Recursive

ROLES = ("id|animal|individual|indiv|ind|progeny|offspring", "sire|father|dad", "dam|mother|mum|mom")
UNKNOWN = {"", "0", "NA"}


class Pedigree(Recursive):
    """Each known parent p takes (1 + F_p) / 4 from the noise variance of 1, and the diagonal of A is 1 + F."""

    origin = "the pedigree"

    def __init__(self, levels: Sequence[str], table: pd.DataFrame) -> None:
        names, parents = _read(table)
        _require_acyclic(names, parents)
        rank, parents, inbreeding = _sort_and_inbreed(parents)
        self._noise = 0.5 - inbreeding[parents].sum(axis=1) / 4
        self._variance = 1 + inbreeding[:-1]
        if len(fixed := np.flatnonzero(self._noise[rank] < 1e-10)):
            raise DataError(
                f"The parents of {listing(names[i] for i in fixed)} are so inbred that the relationship matrix is "
                "singular. Give the matrix itself, as `A = ...`."
            )
        labels, places = data_first(levels, names, locate(levels, names, self.origin))
        super().__init__(labels, rank[places], parents)

    def steps(self, a: Array, xp: ModuleType = np) -> tuple[Array, Array]:
        return np.full(len(self.graph.child), 0.5), self._noise

    def variance(self, a: float) -> Floats:
        return self.projection @ self._variance


def _columns(table: pd.DataFrame) -> list[list[str]]:
    """The labels in the id, sire and dam columns."""
    if not isinstance(table, pd.DataFrame):
        raise DataError(f"The pedigree must be a DataFrame of id, dam and sire, not a {type(table).__name__}.")

    def named(role: str) -> list[int]:
        return [k for k, name in enumerate(table) if re.fullmatch(f"({role})[ ._]?(id)?", str(name).strip().lower())]

    if not named(ROLES[0]) and (table.index.name is not None or not pd.api.types.is_integer_dtype(table.index)):
        table = table.reset_index(allow_duplicates=True)
    own, sire, dam = map(named, ROLES)
    places = [*(own or [0]), *(sire + dam or [1, 2])]
    if max(map(len, (own, sire, dam))) > 1 or len(set(places)) != 3 or max(places) >= table.shape[1]:
        raise DataError(
            f"Cannot tell the animal and its parents among the pedigree's columns {listing(table, most=8)}. "
            "Name them 'id', 'dam' and 'sire'."
        )
    return [as_labels(table.iloc[:, k]) for k in places]


def _read(table: pd.DataFrame) -> tuple[list[str], Ints]:
    """All animals, with those that appear only as parents, and the places of their two parents (-1 if unknown)."""
    ids, sires, dams = _columns(table)
    unknown = UNKNOWN - set(ids) | {""}
    family: dict[str, tuple[str, str]] = {}
    for row, (name, sire, dam) in enumerate(zip(ids, sires, dams)):
        pair = ("" if sire in unknown else sire, "" if dam in unknown else dam)
        if not name and any(pair):
            raise DataError(f"Row {table.index[row]} of the pedigree has parents but no id. Fill it in or drop it.")
        if name and family.setdefault(name, pair) != pair:
            raise DataError(
                f"'{name}' is in the pedigree twice, with the parents {listing(family[name])} and {listing(pair)}. "
                "Keep one of the rows."
            )
    founders = dict.fromkeys(parent for pair in family.values() for parent in pair if parent and parent not in family)
    if codes := sorted({sire for sire, dam in family.values() if sire == dam and sire in founders}):
        warnings.warn(
            f"The pedigree has {listing(codes)} as both parents of an animal, and in no row of its own, so this is "
            "read as selfing. If it stands for an unknown parent, leave those cells empty.",
            FitWarning,
            stacklevel=2,
        )
    names = [*family, *founders]
    place = {name: i for i, name in enumerate(names)} | {"": -1}
    parents = [place[parent] for pair in family.values() for parent in pair] + [-1, -1] * len(founders)
    return names, np.array(parents, dtype=np.intp).reshape(-1, 2)


def _require_acyclic(names: list[str], parents: Ints) -> None:
    child, parent = Graph.of(parents)
    links = sparse.csr_array((np.ones(len(child)), (child, parent)), shape=(len(names), len(names)))
    _, component = connected_components(links, connection="strong")
    if len(looped := child[component[child] == component[parent]]):
        members = [names[i] for i in np.flatnonzero(component == component[looped[0]])]
        raise DataError(
            f"The pedigree has a cycle through {listing(members)}: an animal is its own ancestor. "
            "Correct the parents in those rows."
        )


def _sort_and_inbreed(parents: Ints) -> tuple[Ints, Ints, Floats]:
    """Each animal's place once parents come first; then, in that order, the parents and F, with -1 appended."""
    from drm.sources import kernels

    n = len(parents)
    stack, order = np.empty((2, n + 1), dtype=np.intp)
    kernels.parents_first(parents, np.full(n + 1, -1), stack, order)
    rank = np.append(np.argsort(order[:n]), -1)
    parents = rank[parents[order[:n]]]

    # The work grows with the number of sires, so the rarer sex plays that part.
    roles = np.ascontiguousarray(parents[:, np.argsort([len(np.unique(column)) for column in parents.T])])
    offspring = np.flatnonzero((roles >= 0).all(axis=1))
    offspring = offspring[np.argsort(roles[offspring, 0])]
    starts = np.searchsorted(roles[offspring, 0], np.arange(n + 1))
    inbreeding = np.append(np.zeros(n), -1)
    kernels.inbreed(roles, offspring, starts, np.full(n + 1, -1), stack, order, inbreeding)
    return rank[:-1], parents, inbreeding


def animal(levels: Sequence[str], pedigree: Any = None, A: Any = None, Ainv: Any = None) -> Source:
    """Additive genetic effects, from a pedigree, the relationship matrix `A` or its inverse."""
    match the_one_given("animal", pedigree=pedigree, A=A, Ainv=Ainv):
        case "A":
            return from_covariance(levels, A, "A")
        case "Ainv":
            return from_precision(levels, Ainv, "Ainv")
    return Pedigree(levels, pedigree)
