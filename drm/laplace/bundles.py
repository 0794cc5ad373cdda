"""The order in which the row loops meet the rows."""

from typing import NamedTuple

import numpy as np

from drm.arrays import Bools, Ints
from drm.lanes import LANES

LONGEST = 64  # rows in a segment


class Bundles(NamedTuple):
    """Segments of rows that share their nodes and multipliers, set side by side with others of like length."""

    row: Ints  # steps by lanes. A segment that is shorter than its bundle repeats a row
    real: Bools  # the places that are not such repeats
    steps: Ints  # the first step of each bundle, and the end of the last
    first: Ints  # bundles by lanes: a row of each segment
    run: Ints  # bundles by lanes: the run of segments with the same nodes that each belongs to
    leaders: Ints  # a row of each run


def bundle(node: Ints, multiplier: Ints) -> Bundles:
    """From the tables slots by rows and entries by rows."""
    size = node.shape[1]
    # Equal rows become neighbours, and rows with the same greatest node lie near. A collision only costs time.
    key = node.max(axis=0, initial=0).astype(np.int64) << 40 | _fingerprint(node) << 20 | _fingerprint(multiplier)
    order = np.argsort(key, kind="stable")
    new_run, new_segment = _changes(node, order), _changes(multiplier, order)
    new_segment |= new_run
    place = np.arange(size)
    new_segment |= (place - np.maximum.accumulate(place * new_segment)) % min(LONGEST, size // 64 + 1) == 0

    start = np.flatnonzero(new_segment)
    length = np.append(start[1:], size) - start
    by_length = np.argsort(-length.astype(np.int8), kind="stable")
    spare = np.zeros(-len(start) % LANES, int)
    starts, lengths = (np.append(each[by_length], spare).reshape(-1, LANES) for each in (start, length))
    steps = np.append(0, np.cumsum(lengths[:, 0]))
    owner = np.repeat(np.arange(len(starts)), lengths[:, 0])
    depth = (np.arange(steps[-1]) - steps[owner])[:, None]
    real = depth < lengths[owner]
    run = (np.cumsum(new_run, dtype=np.int32) - 1)[starts]
    return Bundles(order[starts[owner] + depth * real], real, steps, order[starts], run, order[new_run])


def _fingerprint(table: Ints) -> Ints:
    """Twenty bits for each column. Where one row of the table decides the others, they rise with it."""
    factors = np.arange(len(table), dtype=np.int32) ** 2 * 7 + 1
    return (table * factors[:, None]).sum(axis=0, dtype=np.int64) & (2**20 - 1)


def _changes(table: Ints, order: Ints) -> Bools:
    ordered = table.take(order, axis=1)
    return np.append(True, (ordered[:, 1:] != ordered[:, :-1]).any(axis=0))
