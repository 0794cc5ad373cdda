"""The loops that NumPy cannot vectorise. Imported on first use, because Numba is slow to load."""

import numpy as np
from numba import njit

from drm.arrays import Floats, Ints


@njit(cache=True, nogil=True)
def accumulate(target: Ints, source: Ints, weights: Floats, x: Floats) -> None:
    """Add weight * x[source] to x[target], one edge after another."""
    for e in range(len(target)):
        for j in range(x.shape[1]):
            x[target[e], j] += weights[e] * x[source[e], j]


@njit(cache=True, nogil=True)
def list_ancestors(animal: int, parents: Ints, seen: Ints, mark: int, stack: Ints, found: Ints, count: int) -> int:
    """Append `animal` and its unmarked ancestors to `found[:count]`, parents first, and return the new count.

    An unknown parent is -1, so it reads the spare last place of `seen`.
    """
    seen[-1] = mark
    stack[0] = animal
    top = -1 if seen[animal] == mark else 0
    while top >= 0:
        i = stack[top]
        seen[i] = mark
        parent = parents[i, 0] if seen[parents[i, 0]] != mark else parents[i, 1]
        if seen[parent] != mark:
            top += 1
            stack[top] = parent
        else:
            found[count] = i
            count += 1
            top -= 1
    return count


@njit(cache=True, nogil=True)
def parents_first(parents: Ints, seen: Ints, stack: Ints, found: Ints) -> None:
    """Fill `found` with all animals, each after its parents."""
    count = 0
    for animal in range(len(parents)):
        count = list_ancestors(animal, parents, seen, 0, stack, found, count)


@njit(cache=True, nogil=True)
def inbreed(parents: Ints, offspring: Ints, starts: Ints, seen: Ints, stack: Ints, found: Ints, f: Floats) -> None:
    """Fill `f` with inbreeding coefficients, each half the relationship of the animal's parents.

    One column of A = T D T' serves all mates of a sire, and needs only their ancestors and his (Colleau 2002;
    Sargolzaei, Iwaisaki and Colleau 2005). Parents precede offspring, sire s has `offspring[starts[s]:starts[s + 1]]`,
    and `f[-1]` is -1, which makes the formula for D hold for unknown parents too.
    """
    x = np.zeros(len(f))
    for sire in range(len(parents)):
        if starts[sire] == starts[sire + 1]:
            continue
        count = own = list_ancestors(sire, parents, seen, sire, stack, found, 0)
        for k in range(starts[sire], starts[sire + 1]):
            count = list_ancestors(parents[offspring[k], 1], parents, seen, sire, stack, found, count)
        x[sire] = 1.0
        for k in range(own - 1, -1, -1):
            i = found[k]
            x[parents[i, 0]] += x[i] / 2
            x[parents[i, 1]] += x[i] / 2
            x[i] *= 0.5 - (f[parents[i, 0]] + f[parents[i, 1]]) / 4
        x[-1] = 0.0
        for k in range(count):
            i = found[k]
            x[i] += (x[parents[i, 0]] + x[parents[i, 1]]) / 2
        for k in range(starts[sire], starts[sire + 1]):
            f[offspring[k]] = x[parents[offspring[k], 1]] / 2
        for k in range(count):
            x[found[k]] = 0.0
