"""The search for the highest of several maxima."""

import itertools
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from drm import parallel
from drm.arrays import Floats, Ints
from drm.laplace import diagnosis
from drm.laplace.approximation import Approximation
from drm.laplace.marginal import Marginal, Point
from drm.laplace.newton import Climb, maximise
from drm.laplace.starts import Starts, across_zero
from drm.laplace.sufficient import FromReduced, Reduced
from drm.threads import serial_blas

SAME = 2e-3  # maxima whose values are this near are one
ROUGH = 1e-3  # the Newton decrement that is enough to tell which maximum a climb has found
BUDGET = 2e9  # rough nanoseconds of steps, past which a default search ends once it has met its best maximum twice
EDGE = 10.0  # tanh of this is within 1e-8 of 1
DOUBTED = 8  # climbs for a model without factors, once its first maximum suggests that there are others


class Summit(NamedTuple):
    point: Point
    converged: bool
    runaways: list[str]

    @property
    def is_proper(self) -> bool:
        return self.converged and not self.runaways


class Scouted(NamedTuple):
    """Where a rough climb ended."""

    theta: Floats
    u: Floats
    value: float
    lost: bool
    cost: float


class Search:
    """The distinct ends of several climbs, best first. A proper maximum outranks any other end, however high."""

    def __init__(self, marginal: Marginal, seed: int) -> None:
        self.marginal, self.seed, self.watch = marginal, seed, diagnosis.Runaways(marginal.description)
        self.summits: list[Summit] = []
        self.ends: list[float] = []  # the value at the end of each climb
        self.cost = 0.0

    @cached_property
    def starts(self) -> Starts:
        return Starts(self.marginal)

    def run(self, given: Floats | None, count: int | None, trusted: bool, n_jobs: int, progress: bool) -> None:
        """Climb from `count` starts, or as many as the model needs. A `trusted` start is an earlier fit's maximum."""
        self.finish(self.starts.best() if given is None else given)
        if count is None:
            tries = itertools.takewhile(lambda _: not self._is_enough(trusted), itertools.count(int(given is None)))
            for number in _shown(tries) if progress else tries:
                self._take(self._scout(number, self._suspects()))
        elif count > 1:
            scout = partial(_scout_apart, self, self._suspects())
            numbers = range(1, count) if given is None else range(count - 1)
            outcomes = parallel.run(scout, numbers, n_jobs, progress, "Starts")
            outcomes.report("starts")
            for found in outcomes.results.values():
                self._take(found)

    def finish(self, theta: Floats, u: Floats | None = None) -> None:
        """Climb all the way, and keep the summit if it is new."""
        if (point := self.marginal.at(theta, u, accuracy=1e-4 if u is None else 1e-12)) is None:
            self.ends.append(-np.inf)
            return
        climb = self._climb(point)
        beyond = across_zero(self.marginal, climb.point.theta)
        if beyond is not None and (point := self.marginal.at(beyond, climb.point.u)):
            climb = max(climb, self._climb(point), key=lambda each: (each.converged, each.point.value))
        self.ends.append(climb.point.value)
        if not self._is_known(climb.point.value):
            converged = climb.converged and not diagnosis.has_improper_integral(self.marginal, climb.point)
            self.summits.append(Summit(climb.point, converged, self._runaways(climb.point)))
            self.summits.sort(key=lambda summit: (not summit.is_proper, -summit.point.value))

    def _climb(self, point: Point) -> Climb:
        """A precision grows as 1 / (1 - phi), and so does its rounding error, which a climb would go on to chase.
        So an autocorrelation that has gone past its edge is put back there, and held."""
        climb, outer = maximise(self.marginal, point, give_up=self._hopeless(3.0)), self.marginal.layout.outer
        self.cost += climb.cost * self.marginal.gradient_cost
        theta = climb.point.theta.copy()
        shapes = [(outer.slices[name].start, p) for name, p in outer.parameters.items() if p.kind == "shape"]
        held = np.array([at for at, p in shapes if p.support == "correlation" and abs(theta[at]) > EDGE], int)
        theta[held] = theta[held].clip(-EDGE, EDGE)
        if len(held) and (back := self.marginal.at(theta, climb.point.u)):
            return maximise(self.marginal, back, give_up=self._hopeless(3.0), held=held)
        return climb

    def _scout(self, number: int, suspects: Ints) -> Scouted | None:
        """A rough climb from the start of this number, which alone decides its random numbers."""
        marginal, lost, cost = self.marginal, self._hopeless(1.2), 0.0
        theta = self.starts.varied(np.random.default_rng([self.seed, number]), number) if number else self.starts.best()
        if (point := marginal.at(theta, accuracy=1e-4)) is None:
            return None
        if number % 3 == 1 and len(suspects):
            point, _, cost = maximise(marginal, point, 0.3, lost, held=suspects)
            point.hessian = None
        climb = maximise(marginal, point, ROUGH, lost)
        return Scouted(climb.point.theta, climb.point.u, climb.point.value, not climb.converged, cost + climb.cost)

    def _take(self, found: Scouted | None) -> None:
        self.cost += found.cost * self.marginal.gradient_cost if found else 0.0
        if found is None or self._is_known(found.value) or (found.lost and self.summits):
            self.ends.append(found.value if found else -np.inf)
        else:
            self.finish(found.theta, found.u)

    def _suspects(self) -> Ints:
        """A factor can settle on a few traits, whose own noise then vanishes. These are the scales that have shrunk
        most: some climbs hold them back at first, so as to find what else the factors might follow."""
        outer = self.marginal.layout.outer
        names = [name for name, p in outer.parameters.items() if name == "b_sigma" or p.kind in ("root", "sd")]
        if not (names and self.summits and self.starts.latent):
            return np.empty(0, int)
        scales = np.concatenate([np.arange(outer.size)[outer.slices[name]] for name in names])
        return scales[np.argsort(self.summits[0].point.theta[scales])[: len(scales) // 4]]

    def _runaways(self, point: Point, times: float = 1.0) -> list[str]:
        return self.watch.members(self.marginal.layout.outer.values(point.theta), times) if self.watch.possible else []

    def _hopeless(self, times: float) -> Callable[[Point], bool]:
        collapse = diagnosis.Collapse(self.marginal)
        return lambda point: collapse(point) or bool(self._runaways(point, times))

    def _is_known(self, value: float) -> bool:
        return any(summit.is_proper and abs(summit.point.value - value) < SAME for summit in self.summits)

    def _is_enough(self, trusted: bool) -> bool:
        latent = any(block.low_rank for block in self.marginal.description.blocks)
        if not (self.summits and self.summits[0].is_proper):
            return len(self.ends) >= (10 if latent else 4) or self.cost > 15 * BUDGET
        if trusted:
            return True
        if not latent:
            return self.cost > BUDGET / 5 or len(self.ends) >= DOUBTED or not self._is_doubtful
        best, ambiguity = self.summits[0].point, self.starts.ambiguity
        confirmed = sum(abs(end - best.value) < SAME for end in self.ends) > 1
        if self.cost > BUDGET * (1 if confirmed or ambiguity < 0.2 else 15):
            return True
        if ambiguity < 0.4 and len(self.summits) == 1:
            return len(self.ends) >= (2 if ambiguity < 0.2 else 3)
        at_limit = best.theta[self._suspects()].min(initial=0) < -5
        return len(self.ends) >= (24 if at_limit else 10)

    @cached_property
    def _is_doubtful(self) -> bool:
        best = self.summits[0].point
        return max(self.ends) > best.value + SAME or diagnosis.suggests_other_maxima(self.marginal, best)

    def approximations(self, method: str) -> list[Approximation]:
        fits: list[Approximation] = []
        kind: Any = FromReduced if isinstance(self.marginal, Reduced) else Approximation
        for summit in [summit for summit in self.summits if summit.is_proper] or self.summits[:1]:
            fits.append(kind(self.marginal, summit.point, method, summit.is_proper))
        best, runaways = fits[0], self.summits[0].runaways
        best.problems = (diagnosis.runaway_problem(runaways),) if runaways else tuple(diagnosis.problems(best))
        return fits


@serial_blas()
@np.errstate(all="ignore")
def _scout_apart(search: Search, suspects: Ints, number: int) -> Scouted | None:
    """A marginal holds work arrays, so a worker takes its own."""
    own = Search(search.marginal.with_responses(search.marginal.description.responses), search.seed)
    own.starts = search.starts
    return own._scout(number, suspects)


def _shown(numbers: Iterable[int]) -> Iterable[int]:
    from tqdm.auto import tqdm

    return tqdm(numbers, "Starts")
