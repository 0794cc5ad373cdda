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
from drm.laplace.marginal import Marginal, Point
from drm.laplace.starts import slants

RUNAWAY = 4.0  # an effect's SD, in SDs of the link's own noise, beyond which nearly every choice is certain
FEW_TRIALS = 5  # with more, each row says enough of its predictor for Laplace's method to hold
STEEP = 40.0  # a range of log SDs or Fisher z over the levels, far past where an ordinary boundary stops a climb
UNBOUNDED = 100.0  # the error of a working parameter that has gone where the likelihood no longer changes
SATURATED = 2.0  # a working coefficient that has moved less has taken no probability to 0 or 1, under any link
FAR = 4.0  # a working parameter that has moved this far is near a limit of its family, or separated
VANISHED = 25.0  # a working log scale this far below its start is under a millionth of it
OUTLYING = 1e3  # the ratio of a predictor's largest value to its next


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
    return family.categorical or (family.binary and float(np.median(response.y.get("trials", 1))) < FEW_TRIALS)


def runaway_problem(members: list[str]) -> str:
    return (
        f"The variance of {listing(members)} ran away: it is so large that these responses would be all but certain. "
        "With binary or ordinal data the likelihood, and more so Laplace's approximation to it, can rise without a "
        "proper maximum. Do not use these estimates; fit with method='map' or 'nuts', or try quadrature=15."
    )


class Collapse:
    """Watches one climb for a scale that has all but vanished while the likelihood still rises: it has no bound, and
    only rounding would stop the climb."""

    def __init__(self, marginal: Marginal) -> None:
        self.scales = [place for name, place in marginal.layout.outer.slices.items() if name.startswith("b_sigma")]
        self.value = np.inf

    def __call__(self, point: Point) -> bool:
        rise, self.value = point.value - self.value, point.value
        return rise > 0.1 and any(point.theta[place].min() < -VANISHED for place in self.scales)


def _locations(description: Description) -> set[str]:
    return {dpar for response in description.responses for dpar in response.family.locations}


def has_improper_integral(marginal: Marginal, point: Point) -> bool:
    """REML integrates the coefficients of a dispersion with random effects over a flat prior. Where it reaches the
    limit of its family that integral diverges, and Laplace's value for it can be any height."""
    flat, locations = marginal.layout.flat, {f"b_{dpar}" for dpar in _locations(marginal.description)}
    places = [at for name, own in flat.slices.items() if name not in locations for at in range(own.start, own.stop)]
    if not places:
        return False
    variances = point.factor.solve(1.0 * (np.arange(len(point.u))[:, None] == places))[places].diagonal()
    return not variances.max() < UNBOUNDED**2


def suggests_other_maxima(marginal: Marginal, point: Point) -> bool:
    """Cheap signs, in a model without factors, that a maximum may not be the highest. A plain variance of 0 is none."""
    description, outer, theta = marginal.description, marginal.layout.outer, point.theta
    locations, far = _locations(description), np.abs(theta) > FAR
    weak = np.zeros_like(far) if point.hessian is None else point.hessian.diagonal() > -1
    for dpar, regression in description.regressions.items():
        place = outer.slices.get(regression.parameter.name)
        has_slope = dpar.startswith(("sigma", "nu")) and place and regression.design.index.shape[1] > 1
        if has_slope and (weak & far)[place].any():
            return True  # near the limit of its family, a dispersion's slope may as well have the other sign
    if any(p.kind == "shape" and (weak & ~far)[outer.slices[name]].any() for name, p in outer.parameters.items()):
        return True  # the data say little of a range or an autocorrelation
    for block in description.blocks:
        count = len(block.members)
        rivals_residual = count > 2 and count * len(block.levels) >= description.size and block.absorbable is None
        if rivals_residual or block.regressions or any(member.dpar not in locations for member in block.members):
            roots = np.concatenate([factor.matrix(outer.values(theta))[0] for factor in block.factors], axis=1)
            if np.linalg.svd(roots / block.setting.scale[:, None], compute_uv=False).min() < 0.02:
                return True  # a singular covariance can lose its rank in several ways
    return False


def problems(fit: Approximation) -> list[str]:
    lost = _lost_coefficients(fit)
    found = [_why_lost(fit, dpar, terms) for dpar, terms in lost.items()] + list(_infinite_slants(fit))
    if fit.converged:
        found += _steep_level_models(fit)
        return found + list(_singularity(fit, [f"b_{dpar}" for dpar in lost], at_limits=not found))
    if has_improper_integral(fit.marginal, fit.mode):
        return [
            "The fit did not converge: a dispersion or shape with random effects is at the limit of its family, where "
            "REML is not defined. Take its random effects out, or use method='ml' or 'map'."
        ]
    furthest = _names(fit, np.abs(fit.theta) >= 0.8 * np.abs(fit.theta).max(initial=0))
    remedy = "give it a tighter prior" if fit.method == "map" else "use method='map', whose priors keep it finite"
    return [
        f"The fit did not converge, so its estimates are not a maximum. It moved furthest in {listing(furthest)}; "
        "the likelihood may have no bound there, as when the model can fit some rows exactly. Simplify that part of "
        f"the model, or {remedy}.",
        *found,
    ]


def _lost_coefficients(fit: Approximation) -> dict[str, list[str]]:
    """By dpar, the coefficients of a probability or a count that are on their way to infinity."""
    covariance, undetermined = fit.spread
    if fit.method == "map" or (covariance.diagonal().max(initial=0) < UNBOUNDED**2 and not undetermined.size):
        return {}
    found = {}
    for dpar, regression in fit.description.regressions.items():
        if (parameter := regression.parameter).size and _can_separate(fit.description, dpar):
            error = np.sqrt(fit.covariance([parameter.name]).diagonal()) / np.abs(parameter.basis).max(axis=1)
            moved = np.abs(fit.theta[fit.coordinates.slices[parameter.name]]).max()
            lost = ~(error < UNBOUNDED)
            if moved > SATURATED and lost.any() and (fit.converged or not lost.all()):
                terms = [label for label, gone in zip(parameter.labels, lost) if gone]
                found[dpar] = terms[1:] if len(terms) > 1 and terms[0] == "Intercept" else terms
    return found


def _why_lost(fit: Approximation, dpar: str, terms: list[str]) -> str:
    description, regression = fit.description, fit.description.regressions[dpar]
    for term in terms:
        column = np.where(regression.design.index == regression.coding.names.index(term), regression.design.value, 0)
        sizes = np.abs(column).sum(axis=1)
        if sizes.max() > OUTLYING * np.partition(sizes, -2)[-2:][0] > 0:
            row = description.table.describe(sizes == sizes.max(), column.sum(axis=1))
            return (
                f"'{term}' has {row}, so far beyond its other values that its error in {dpar} cannot be computed. "
                "Correct that value, make it missing if it is a code for that, or transform the predictor."
            )
    if (
        dpar not in _locations(description) and regression.design.index.shape[1] == 1
    ):  # one probability, or one for each level or trait
        is_high = fit.values[regression.parameter.name][np.isin(regression.coding.names, terms)] > 0
        limit = "1" if is_high.all() else "0 or 1" if is_high.any() else "0"
        advice = f" No {dpar} is needed there." if limit == "0" and not dpar.startswith("coi") else ""
        return (
            f"{dpar} is estimated as {limit}, the end of its range, so the estimates and errors of {listing(terms)} "
            f"in {dpar} mean nothing. The other estimates hold.{advice}"
        )
    return (
        f"Separation in {dpar}: {listing(terms)} can predict some responses perfectly, as when a level has "
        "only zeros. The maximum is at infinity, so these estimates and errors mean nothing. Merge levels, "
        "drop the term, or use method='map', whose priors keep it finite."
    )


def _infinite_slants(fit: Approximation) -> Iterator[str]:
    for regression in slants(fit.description):
        if np.abs(regression.predictor(fit.values)).max() > UNBOUNDED:
            yield (
                f"The slant {regression.label} has gone to infinity, as it often does in small samples. The density "
                "then has a sharp edge at the most extreme response, and no standard error can be trusted. Use "
                "method='map' or 'nuts', whose priors keep it finite."
            )


def _steep_level_models(fit: Approximation) -> Iterator[str]:
    for model in (model for block in fit.description.blocks for model in block.regressions):
        if np.ptp(model.predictor(fit.values)) > STEEP:
            yield (
                f"The coefficients of {model.label} have run off, leaving most levels at the end of their range and a "
                "few to carry all the variation. They mean nothing. Simplify that formula, or use method='map'."
            )


def _can_separate(description: Description, dpar: str) -> bool:
    families = [response.family for response in description.responses if dpar in response.family.dpars]
    return any(
        f.links[dpar].name in ("logit", "probit", "cloglog") or dpar in f.locations and not f.in_response_units
        for f in families
    )


def _singularity(fit: Approximation, explained: list[str], at_limits: bool) -> Iterator[str]:
    """Directions without curvature, except those of `explained` parameters or that only rearrange a covariance."""
    directions = fit.spread.undetermined
    if not directions.size:
        return
    moved = np.abs(directions).max(axis=1) > 0.05
    up, down = (fit.coordinates.values(fit.theta + sign * 1e-4 * directions.T) for sign in (1, -1))
    for block in fit.description.blocks:
        if names := [p.name for p in block.parameters if p.kind in ("root", "loadings") and p.size]:
            change = (block.covariance(up) - block.covariance(down)) / np.outer(*[block.setting.scale] * 2)
            if np.abs(change).max() < 2e-4 * 1e-2:
                explained = explained + names
    for name in explained:
        moved[fit.coordinates.slices[name]] = False
    far = moved & (np.abs(fit.theta) >= FAR)
    moved &= ~far
    if at_limits and (coefficients := [name for name in _names(fit, far) if name.startswith("b_")]):
        yield (
            f"The errors of {listing(coefficients)} are missing, as the maximum lies at a limit of the model, such "
            "as a dispersion or an SD of 0. The other estimates hold, and a simpler model would fit as well."
        )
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
