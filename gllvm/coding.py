"""Designs that differ by trait, built from integer codes so that they never grow with the number of traits."""

from dataclasses import dataclass

import numpy as np

from drm.arrays import Bools, Floats, Ints
from drm.errors import DataError
from drm.formula import Coding, Design, Name, Table, Terms


def trait_codes(table: Table, trait: Name, traits: tuple[str, ...]) -> Ints:
    codes = table.grouping([trait]).recoded(traits).codes
    if (codes < 0).any():
        raise DataError(f"'{trait}' is missing in {table.describe(codes < 0)}. Fill in or drop those rows.")
    return codes


@dataclass(frozen=True, eq=False)
class ByTrait:
    """Copies of a coding's columns, side by side: the cells of trait t use copy `copy[t]`, or none if that is -1."""

    trait: Name
    traits: tuple[str, ...]
    copy: Ints
    coding: Coding
    names: tuple[str, ...]
    offset: Floats | None = None  # for each trait

    @classmethod
    def among(cls, trait: Name, traits: tuple[str, ...], has: Bools, terms: Terms, table: Table) -> "ByTrait | Coding":
        """One formula for the traits that have its dpar."""
        if has.all():
            return Coding.learn(terms, table)
        coding = Coding.learn(terms, table.take(has[trait_codes(table, trait, traits)]))
        return cls(trait, traits, has - 1, coding, coding.names)

    @property
    def reads(self) -> tuple[str, ...]:
        return (self.trait.name, *self.coding.reads)

    def design(self, table: Table) -> Design:
        codes = trait_codes(table, self.trait, self.traits)
        copy = self.copy.astype(np.int32)[codes]
        rows = slice(None) if (self.copy >= 0).all() else np.flatnonzero(copy >= 0)
        own = self.coding.design(table if isinstance(rows, slice) else table.take(rows))
        shape = len(table), own.index.shape[1]
        index, value = np.full(shape, -1, np.int32), np.zeros(shape)
        offset = np.zeros(len(table)) if self.offset is None else self.offset[codes]
        index[rows] = np.where(own.index < 0, -1, own.index + copy[rows, None] * own.columns)
        value[rows] = own.value
        offset[rows] += own.offset
        return Design(index, value, len(self.names), offset)
