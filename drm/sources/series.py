"""A stationary AR(1) series of variance 1 within each id: values a gap g apart have the correlation phi^g."""

from collections import defaultdict
from collections.abc import Sequence, Sized
from types import ModuleType

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import expit

from drm.arrays import Array, Floats
from drm.errors import DataError
from drm.labels import label
from drm.sources.base import Extension, Shape, Source
from drm.sources.matrices import assemble
from drm.sources.recursive import Recursive

SAME = 1e-9  # times closer than this share of the longest gap differ by rounding only


class Series(Recursive):
    """Nodes run through each id in time. After a gap g, w = phi^g and d = 1 - w^2."""

    shape: Shape
    keyed_by = "time"

    def __init__(self, ids: Sequence[str], times: Floats) -> None:
        code, self._ids = pd.factorize(pd.Index(ids))
        order = np.lexsort((times, code))
        gaps, continues = np.diff(times[order], prepend=0), np.diff(code[order], prepend=-1) == 0
        longest = gaps[continues].max(initial=0)
        if not longest:
            raise DataError("ar1() needs an id seen at two times or more. With one time each, write `(1 | id)`.")
        self._same = SAME * longest
        distinct = ~continues | (gaps > self._same)
        self._times, self._code = times[order][distinct], code[order][distinct]
        self._gaps = gaps[continues & distinct]

        # At a = 0 a typical gap halves the correlation, whatever the unit of time; in steps of 1, phi is 0 instead.
        typical, whole = float(np.median(self._gaps)), self._gaps.round().astype(np.int64)
        if _is_whole(self._gaps) and (whole % 2).any():
            self._gaps = whole
            self.shape = Shape("phi", "correlation", centre=0 if typical < 1.5 else np.arctanh(0.5 ** (1 / typical)))
        else:  # a negative phi is undefined for fractional gaps, and equals its opposite when all gaps are even
            self.shape = Shape("phi", "proportion", power=1 / typical)

        labels = pd.Index([f"{name}:{label(time)}" for name, time in zip(ids, times.tolist())])
        node = (np.cumsum(distinct) - 1)[np.argsort(order)]
        super().__init__(labels, node, np.where(continues[distinct], np.arange(len(self._times)) - 1, -1))

    def _log_phi(self, a: Array, xp: ModuleType = np) -> Array:
        """log|phi|, accurate where |phi| is near 1."""
        if self.shape.support == "proportion":
            return -self.shape.power * xp.logaddexp(0, -a)
        return -2 * xp.arctanh(xp.exp(-2 * abs(self.shape.centre + a)))

    def _correlation(self, gaps: Array, a: Array, xp: ModuleType = np) -> Array:
        signed = self.shape.support == "correlation"
        return self.shape.value(a, xp) ** gaps if signed else xp.exp(gaps * self._log_phi(a, xp))

    def steps(self, a: Array, xp: ModuleType = np) -> tuple[Array, Array]:
        w = self._correlation(self._gaps, a, xp)
        # 1 - w^2 loses its digits as |phi| nears 1, and log|phi| has no slope at 0.
        strong = (self.shape.support == "proportion") | (abs(self.shape.centre + a) > 1)
        log_phi = self._log_phi(xp.where(strong, a, 1.0), xp)
        d = xp.where(strong, -xp.expm1(2 * self._gaps * log_phi), 1 - w * w)
        edge = np.full(self.nodes, len(w))
        edge[self.graph.child] = np.arange(len(w))
        return w, xp.append(d, 1.0)[edge]

    def jets(self, a: float) -> tuple[Floats, Floats]:
        (w, d), g = self.steps(a), self._gaps
        if self.shape.support == "proportion":
            rate = g * self.shape.power * expit(-a)  # of log w
            first, second = w * rate, w * rate * (rate - expit(a))
        else:
            phi, slope = self.shape.value(a), np.cosh(self.shape.centre + a) ** -2
            first = g * phi ** (g - 1) * slope
            second = g * (g - 1.0) * phi ** np.maximum(g - 2, 0) * slope**2 - 2 * phi * first
        noise = np.outer([1, 0, 0], d)
        noise[1:, self.graph.child] = -2 * w * first, -2 * (first**2 + w * second)
        return np.array([w, first, second]), noise

    def variance(self, a: float) -> Floats:
        return np.ones(len(self.labels))

    def variance_at(self, new: Sized, a: float) -> Floats:
        return np.ones(len(new))

    def extend(self, new: Sequence[tuple[str, float]], a: float) -> Extension:
        """A new time depends only on the nodes just before and after it, and on new times between the same two."""
        ids, times = [name for name, _ in new], _as_times([time for _, time in new])
        code = self._ids.get_indexer(pd.Index(ids))
        starts, ends = np.searchsorted(self._code, code), np.searchsorted(self._code, code, side="right")
        stretches = defaultdict(list)
        for k, (start, end) in enumerate(zip(starts, ends)):
            after = start + np.searchsorted(self._times[start:end], times[k] - self._same)
            stretches[ids[k], max(after - 1, start), min(after + 1, end)].append(k)

        weights, pieces = sparse.lil_array((len(ids), self.nodes)), []
        for (name, start, end), members in stretches.items():
            rows, known = np.array(members), end - start
            at = np.concatenate([self._times[start:end], times[rows]])
            gaps = abs(at[:, None] - at)
            if self.shape.value(a) < 0 and not _is_whole(gaps):
                raise DataError(f"phi is negative, so the series of '{name}' exists only at whole steps of time.")
            r = self._correlation(gaps.round() if self.shape.value(a) < 0 else gaps, a)
            regression = np.linalg.solve(r[:known, :known], r[:known, known:]).T
            weights[np.ix_(rows, np.arange(start, end))] = regression
            pieces.append((rows, rows, r[known:, known:] - regression @ r[:known, known:]))
        return Extension(weights.tocsr(), assemble(pieces, np.zeros(len(ids))))


def _is_whole(gaps: Floats) -> bool:
    return bool(np.allclose(gaps, gaps.round(), rtol=1e-9, atol=0))


def _as_times(values: Sequence[float]) -> Floats:
    times = np.asarray(values)
    if times.dtype.kind not in "iuf" or not np.isfinite(times).all():
        raise DataError("The times of ar1() must be finite numbers. Convert dates to days or years.")
    return times.astype(float)


def ar1(ids: Sequence[str], times: Sequence[float]) -> Source:
    """A series within each id, with one level for each pair of an id and a time."""
    return Series(ids, _as_times(times))
