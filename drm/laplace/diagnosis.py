"""What is wrong with a maximum, in plain words."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from drm.arrays import Bools, Floats
from drm.description import Description, Response
from drm.effects.block import Block
from drm.effects.parameters import Values
from drm.errors import listing
from drm.laplace.approximation import Approximation

RUNAWAY = 4.0  # an effect's SD, in SDs of the link's own noise, beyond which nearly every choice is certain
FEW_TRIALS = 5  # with more, each row says enough of its predictor for Laplace's method to hold
UNBOUNDED = 100.0  # the error of a working parameter that has gone where the likelihood no longer changes


class Runaways:
    """Watches the effects on binary and ordinal rows, where Laplace's approximation can reward huge variances."""

    def __init__(self, description: Description) -> None:
        self.description = description

    @cached_property
    def _limits(self) -> list[tuple[Block, Floats]]:
        """For each member that has such rows, the SD at which it counts as a runaway."""
        noise: dict[str, Floats] = {}
        for response in filter(_is_choices, self.description.responses):
            for dpar in response.family.locations:
                probit = response.family.links[dpar].name == "probit" or "probit" in response.family.name
                noise.setdefault(dpar, np.full(self.description.size, np.inf))[response.rows] = 1 if probit else 1.8
        found = []
        for block in self.description.blocks:
            limit = np.full(len(block.members), np.inf)
            for incidence in block.incidences:
                if incidence.dpar in noise:
                    met = incidence.member >= 0
                    np.minimum.at(limit, incidence.member[met], noise[incidence.dpar][np.nonzero(met)[0]])
            if np.isfinite(limit).any():
                found.append((block, RUNAWAY * limit * block.setting.scale))
        return found

    def members(self, values: Values, times: float = 1.0) -> list[str]:
        """Those that are past `times` their limit."""
        found = []
        for block, limit in self._limits:
            variances = sum((factor.matrix(values) ** 2).sum(axis=-1).mean(axis=0) for factor in block.factors)
            found += [
                f"{block.labels[at]} | {block.grouping}" for at in np.flatnonzero(variances > (times * limit) ** 2)
            ]
        return found

    @property
    def possible(self) -> bool:
        return bool(self._limits)


def _is_choices(response: Response) -> bool:
    family = response.family
    return family.categorical or (family.binary and np.median(response.y.get("trials", 1)) < FEW_TRIALS)


def runaway_problem(members: list[str]) -> str:
    return (
        f"The variance of {listing(members)} ran away: it is so large that these responses would be all but certain. "
        "With binary or ordinal data the likelihood, and more so Laplace's approximation to it, can rise without a "
        "proper maximum. Do not use these estimates; fit with method='map' or 'nuts', or try quadrature=15."
    )


def problems(fit: Approximation) -> list[str]:
    if not fit.converged:
        furthest = _names(fit, np.abs(fit.theta) >= 0.8 * np.abs(fit.theta).max(initial=0))
        return [
            f"The fit did not converge, so its estimates are not a maximum. It moved furthest in {listing(furthest)}; "
            "the likelihood may have no bound there, as when a scale belongs to a single row. Simplify that part of "
            "the model, or use method='map', whose priors keep it finite."
        ]
    return [*_separation(fit), *_singularity(fit)]


def _separation(fit: Approximation) -> Iterator[str]:
    """Coefficients of a probability or a count that are on their way to infinity."""
    covariance, undetermined = fit.spread
    if covariance.diagonal().max(initial=0) < UNBOUNDED**2 and not undetermined.size:
        return
    for dpar, regression in fit.description.regressions.items():
        if (parameter := regression.parameter).size and _can_separate(fit.description, dpar):
            place = fit.coordinates.slices[parameter.name]
            error = np.sqrt(fit.covariance([parameter.name]).diagonal()) / np.abs(parameter.basis).max(axis=1)
            if np.abs(fit.theta[place]).max() > 4 and (lost := ~(error < UNBOUNDED)).any():
                terms = [label for label, gone in zip(parameter.labels, lost) if gone]
                terms = terms[1:] if len(terms) > 1 and terms[0] == "Intercept" else terms
                yield (
                    f"Separation in {dpar}: {listing(terms)} can predict some responses perfectly, as when a level has "
                    "only zeros. The maximum is at infinity, so these estimates and errors mean nothing. Merge levels, "
                    "drop the term, or use method='map', whose priors keep it finite."
                )


def _can_separate(description: Description, dpar: str) -> bool:
    families = [response.family for response in description.responses if dpar in response.family.dpars]
    return any(
        f.links[dpar].name in ("logit", "probit", "cloglog") or dpar in f.locations and not f.in_response_units
        for f in families
    )


def _singularity(fit: Approximation) -> Iterator[str]:
    """Directions without curvature, except those that only rearrange a covariance factor."""
    directions = fit.spread.undetermined
    if not directions.size:
        return
    moved = np.abs(directions).max(axis=1) > 0.05
    up, down = (fit.coordinates.values(fit.theta + sign * 1e-4 * directions.T) for sign in (1, -1))
    for block in fit.description.blocks:
        if names := [p.name for p in block.parameters if p.kind in ("root", "loadings") and p.size]:
            change = (block.covariance(up) - block.covariance(down)) / np.outer(*[block.setting.scale] * 2)
            if np.abs(change).max() < 2e-4 * 1e-2:
                for name in names:
                    moved[fit.coordinates.slices[name]] = False
    moved &= np.abs(fit.theta) < 4  # further out, a parameter is at a limit of its family, or separated
    if moved.any():
        yield (
            f"The data cannot determine {listing(_names(fit, moved))}: the likelihood is flat along them, so their "
            "errors are missing. Two terms may describe the same variation, or a variance that they depend on is 0. "
            "The other estimates hold; remove a term to mend it."
        )


def _names(fit: Approximation, which: Bools) -> list[str]:
    parameters = fit.coordinates.parameters.values()
    stems = {p.name: p.name.replace("root_", "covariance of ", 1) if p.kind == "root" else p.name for p in parameters}
    names = [f"{stems[p.name]}[{label}]" for p in parameters for label in p.labels]
    return [name for name, chosen in zip(names, which) if chosen]
