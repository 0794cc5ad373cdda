"""Fit a description by ML, REML or MAP: climb from each start, and keep the distinct maxima."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np

from drm.arrays import Floats
from drm.description import Description
from drm.errors import DataError
from drm.estimates import Estimates
from drm.laplace import diagnosis
from drm.laplace.approximation import Approximation
from drm.laplace.marginal import Marginal, Penalty, Point
from drm.laplace.newton import maximise
from drm.laplace.quadrature import Quadrature
from drm.laplace.starts import starting_points
from drm.transfer import read_values, transfer

SAME = 2e-3  # maxima whose values are this near are one
ROUGH = 1e-4  # the Newton decrement that is enough to tell which maximum a climb has found
FEWEST, MOST = 3, 10  # default starts for latent factors: if all agree, and if they do not
BUDGET = 2e9  # rough nanoseconds of steps, past which a large model gets no further default start


def integrated_dpars(description: Description) -> list[str]:
    """What REML integrates out: the coefficients of the locations, and of any other dpar with random effects."""
    wanted = {dpar for response in description.responses for dpar in response.family.locations}
    wanted |= {incidence.dpar for block in description.blocks for incidence in block.incidences}
    return [dpar for dpar, r in description.regressions.items() if dpar in wanted and r.parameter.size]


def marginal_for(
    description: Description, method: str, penalty: Penalty | None = None, quadrature: int | None = None
) -> Marginal:
    """The objective of a method. A prior belongs to the parameters as they are; a likelihood may take better ones."""
    description, penalty = (description, penalty) if method == "map" else (description.for_likelihood(), None)
    if quadrature in (None, 1) or description.is_gaussian:
        return Marginal(description, integrated_dpars(description) if method == "reml" else (), penalty)
    if method == "reml":
        raise ValueError("REML ties all the groups together, so quadrature cannot take them in turn. Use method='ml'.")
    return Quadrature(description, quadrature, penalty)


def fit_laplace(
    description: Description,
    method: str,
    penalty: Penalty | None = None,
    *,
    starts: int | None = None,
    start: Estimates | Mapping[str, Any] | None = None,
    seed: int | None = None,
    progress: bool = False,
    quadrature: int | None = None,
) -> list[Approximation]:
    """An approximation at each distinct maximum, best first."""
    marginal = marginal_for(description, method, penalty, quadrature)
    laplace = marginal_for(description, method, penalty) if marginal.quadrature > 1 else marginal
    thetas = starting_points(laplace, np.random.default_rng(0 if seed is None else seed))
    if start is not None:
        thetas = chain([_given_start(start, description, laplace)], thetas)
    search = Search(laplace)
    several = any(block.low_rank for block in description.blocks) and not isinstance(start, Estimates)
    for theta in _shown(islice(thetas, starts or MOST), starts, progress):
        search.climb(theta)
        if starts is None and search.is_enough(several):
            break
    if not search.summits:
        raise DataError(
            "The likelihood is not finite at any starting values. Look for extreme responses, predictors or offsets, "
            "such as an offset that should be a log."
        )
    if marginal is not laplace:  # Laplace's maxima are near those of the quadrature, unless they ran away
        thetas = (summit.point.theta for summit in search.summits if not summit.runaways)
        search = Search(marginal)
        for theta in [*islice(thetas, FEWEST)] or [next(starting_points(laplace, np.random.default_rng(0)))]:
            search.climb(theta)
    return search.approximations(method)


def _given_start(start: Estimates | Mapping[str, Any], description: Description, marginal: Marginal) -> Floats:
    if isinstance(start, Estimates):
        values, description = start.values, start.description
    elif isinstance(start, Mapping):
        values = read_values(description, start)
    else:
        raise TypeError("start must be an earlier fit, or values by name, such as {'sd_site': 0.5}.")
    margin = 0.0 if marginal.penalty is None else 0.03
    return marginal.layout.outer.theta(transfer(values, description, marginal.description, margin))


def _shown(thetas: Iterator[Floats], total: int | None, progress: bool) -> Iterable[Floats]:
    if not progress:
        return thetas
    from tqdm.auto import tqdm

    return tqdm(thetas, "Starts", total)


class Summit(NamedTuple):
    point: Point
    converged: bool
    runaways: list[str]

    @property
    def is_proper(self) -> bool:
        return self.converged and not self.runaways


class Search:
    """The distinct ends of several climbs, best first. A proper maximum outranks any other end, however high."""

    def __init__(self, marginal: Marginal) -> None:
        self.marginal, self.watch = marginal, diagnosis.Runaways(marginal.description)
        self.summits: list[Summit] = []
        self.climbs, self.cost = 0, 0.0

    def _runaways(self, point: Point, times: float = 1.0) -> list[str]:
        return self.watch.members(self.marginal.layout.outer.values(point.theta), times) if self.watch.possible else []

    def _is_known(self, point: Point) -> bool:
        return any(summit.is_proper and abs(summit.point.value - point.value) < SAME for summit in self.summits)

    def climb(self, theta: Floats) -> None:
        marginal, first = self.marginal, not self.summits
        self.climbs += 1
        if (point := marginal.at(theta, accuracy=1e-4)) is None:
            return

        def is_lost(point: Point) -> bool:
            return bool(self._runaways(point, 3.0 if first else 1.2))

        climb = maximise(marginal, point, give_up=is_lost) if first else maximise(marginal, point, ROUGH, is_lost)
        self.cost += climb.cost * marginal.gradient_cost
        if self._is_known(climb.point):
            return
        if climb.converged and not first:
            climb = maximise(marginal, marginal.at(climb.point.theta, climb.point.u) or climb.point, give_up=is_lost)
        if not self._is_known(climb.point):
            self.summits.append(Summit(climb.point, climb.converged, self._runaways(climb.point)))
            self.summits.sort(key=lambda summit: (not summit.is_proper, -summit.point.value))

    def is_enough(self, several: bool) -> bool:
        """Whether the default search may end. `several` says that the model is apt to have several maxima."""
        if not (self.summits and self.summits[0].is_proper):
            return self.cost > 4 * BUDGET or (not several and self.climbs > FEWEST and bool(self.summits))
        return not several or self.cost > BUDGET or (len(self.summits) == 1 and self.climbs >= FEWEST)

    def approximations(self, method: str) -> list[Approximation]:
        fits = []
        for summit in [summit for summit in self.summits if summit.is_proper] or self.summits[:1]:
            fits.append(Approximation(self.marginal, summit.point, method, summit.is_proper))
        best, runaways = fits[0], self.summits[0].runaways
        best.problems = (diagnosis.runaway_problem(runaways),) if runaways else tuple(diagnosis.problems(best))
        return fits
