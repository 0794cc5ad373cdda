"""Where to start climbing: a factor analysis of the residuals, and variations on it."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np
from scipy import linalg

from drm.arrays import Floats
from drm.description import Description
from drm.effects.block import Block
from drm.effects.covariances import START, Correlated
from drm.effects.regression import Regression
from drm.effects.scaling import cross_products
from drm.laplace.marginal import Marginal
from drm.transfer import set_covariance

REACH = 2.0  # the SD, in units of its predictor, of the normal that keeps a row's own best shift finite
ROUNDS = 4  # of Newton's method for that shift
COSTLY = 3e6  # nanoseconds for a step, past which a closer start repays its cost
ANALYSED = 3  # a covariance of this many members is worth starting from the residuals
STALLED = 0.1  # a slant this small changes the density by next to nothing


class Starts:
    """Values of theta to climb from."""

    def __init__(self, marginal: Marginal) -> None:
        self.outer, blocks = marginal.layout.outer, marginal.description.blocks
        analysed = [block for block in blocks if block.low_rank or len(block.incidences) == 1 and _is_wide(block)]
        costly = marginal.gradient_cost > COSTLY
        residuals = working_residuals(marginal) if analysed or costly else {}
        self.moments = [(b, _by_moments(b, residuals)) for b in blocks if costly and b not in analysed and _is_plain(b)]
        self.analyses = [Analysis(block, residuals) for block in analysed]
        self.latent = [analysis for analysis in self.analyses if analysis.block.low_rank]

    @property
    def ambiguity(self) -> float:
        """From 0 to 1, how nearly the residuals offer latent factors a second choice of what to follow."""
        return 1.0 if len(self.latent) > 1 else max([0.0, *(analysis.ambiguity for analysis in self.latent)])

    def best(self) -> Floats:
        return self.outer.theta(self._values(None, 0))

    def varied(self, rng: np.random.Generator, number: int) -> Floats:
        values = self._values(rng, number)
        theta = self.outer.theta(values)
        for name, parameter in self.outer.parameters.items():
            place, normal = self.outer.slices[name], rng.standard_normal((2, parameter.size))
            if parameter.kind == "root":  # a variance may be far smaller or larger than its start
                size = parameter.inverse_basis @ values[name]
                theta[place] += size * np.expm1(0.8 * normal[0] - 0.2) + 0.1 * normal[1]
            elif not (self.latent and parameter.kind in ("b", "loadings", "lv")):
                theta[place] += _SPREADS.get(parameter.kind, 1.0) * normal[0]
        return theta

    def _values(self, rng: np.random.Generator | None, number: int) -> dict[str, Floats]:
        values = self.outer.values(np.zeros(self.outer.size))
        for block, covariance in self.moments:
            set_covariance(block, 0, covariance, values)
        for analysis in self.analyses:
            rivals = sum(other.block.group == analysis.block.group for other in self.analyses)
            analysis.write(values, 1 / rivals, rng, number)
        return values


_SPREADS = {"b": 0.5, "cutpoints": 0.2, "rho": 0.5}


def slants(description: Description) -> list[Regression]:
    """The regressions of shapes that have a sign, such as the skew-normal's, whose likelihood is stationary at 0."""
    families = [response.family for response in description.responses]
    signed = {d for f in families for d in f.dpars if f.links[d].name == "identity" and d not in f.locations}
    return [r for dpar, r in description.regressions.items() if dpar in signed and r.parameter.size]


def across_zero(marginal: Marginal, theta: Floats) -> Floats | None:
    """A slant that starts on the wrong side climbs to 0, where it stalls. This restarts those rows on the other."""
    outer, moved = marginal.layout.outer, None
    for slant in (slant for slant in slants(marginal.description) if slant.parameter.name in outer.slices):
        start, reached = slant.working.offset, slant.predictor(outer.values(theta))
        if (stalled := (np.abs(reached) < STALLED) & (np.abs(start) > STALLED)).any():
            moved = theta.copy() if moved is None else moved
            gram, moment = cross_products(slant.working, np.where(stalled, -start - reached, 0.0))
            moved[outer.slices[slant.parameter.name]] += np.linalg.solve(gram, moment)
    return moved


def _is_plain(block: Block) -> bool:
    return all(isinstance(c, Correlated) for c in block.covariances) and not block.regressions


def _by_moments(block: Block, residuals: Mapping[str, Floats]) -> Floats:
    """Each member's variance from a one-way analysis of the residuals, where its levels have rows to spare."""
    scale, levels = block.setting.scale, len(block.levels)
    sds = START * scale
    for incidence in block.working_incidences:
        residual = residuals[incidence.dpar] - residuals[incidence.dpar].mean()
        if incidence.dpar.startswith("mu") and len(residual) > 3 * levels:
            for member, x in zip(incidence.members, incidence.design.dense().T):
                moment, weight = (np.bincount(incidence.level, x * other, levels) for other in (residual, x))
                between, met = (moment[weight > 0] ** 2 / weight[weight > 0]).sum(), np.count_nonzero(weight)
                within = (residual[x != 0] @ residual[x != 0] - between) / max(np.count_nonzero(x) - met, 1)
                sd = np.sqrt(max(between - met * within, 0) / (weight.sum() + 1e-300)) / block.source_sd
                sds[member] = max(sd, 0.05 * scale[member])
    root = np.diag(sds) if block.basis is None else block.basis * sds
    return root @ root.T


def _is_wide(block: Block) -> bool:
    """Whether each row meets one of many members, as with a member for each trait."""
    return _is_plain(block) and len(block.members) >= ANALYSED and block.incidences[0].design.index.shape[1] == 1


@np.errstate(all="ignore")
def working_residuals(marginal: Marginal) -> dict[str, Floats]:
    """For each dpar with random effects, the shift r of a row's predictor that maximises l(eta + r) - r^2 / 2 s^2."""
    description, layout = marginal.description, marginal.layout
    tables = marginal.tables(layout.multipliers.at(np.zeros(marginal.size)), np.zeros(layout.size), 2)
    wanted = {incidence.dpar for block in description.blocks for incidence in block.incidences}
    residuals = {dpar: np.zeros(description.size) for dpar in wanted}
    for part, density, table in zip(layout.parts, marginal.densities, tables):
        family, places, real = part.responses[0].family, part.places, part.bundles.real
        for k, dpar in enumerate(family.predictors):
            if dpar not in wanted:
                continue
            reach, shift = REACH * description.units[dpar][places], np.zeros(places.shape)
            for done in range(1 if dpar in family.gaussian_in else ROUNDS):
                at = density(2) if done else table
                slope, bend = at[:, 1 + k] - shift / reach**2, (-at[:, part.rows.second[k, k]]).clip(0) + reach**-2
                step = np.nan_to_num(slope / bend)
                step = step if dpar in family.gaussian_in else step.clip(-0.75 * reach, 0.75 * reach)
                density.chunks[:, k] += step
                shift += step
            density.chunks[:, k] -= shift
            residuals[dpar][places[real]] = shift[real]
    return residuals


class Analysis:
    """Each level's own estimate of its effects, in units of each member's scale, and their principal components."""

    def __init__(self, block: Block, residuals: Mapping[str, Floats]) -> None:
        self.block, levels, members = block, len(block.levels), len(block.members)
        moment, weight = np.zeros((2, levels * members))
        for incidence in block.incidences:
            for member, value in zip(incidence.member.T, incidence.design.value.T):
                cell = incidence.level * members + member.clip(0)
                moment += np.bincount(cell, value * residuals[incidence.dpar], len(moment))
                weight += np.bincount(cell, value * value, len(moment))
        moment, weight = moment.reshape(levels, members), weight.reshape(levels, members)
        present = np.maximum((weight > 0).sum(axis=0), 1)
        effects = moment / (weight + 0.1 * weight.sum(axis=0) / present + 1e-300)
        effects = np.where(weight > 0, effects - effects.sum(axis=0) / present, 0.0)
        self.scale = block.setting.scale
        self.effects = effects / (self.scale * block.source_sd)
        self.covariance = self.effects.T @ self.effects / np.sqrt(np.outer(present, present))

    def write(self, values: dict[str, Floats], share: float, rng: np.random.Generator | None, number: int) -> None:
        """Put its block's start into `values`, with this share of the variation; `rng` varies it."""
        block, rest = self.block, share * self.covariance
        if block.low_rank:
            loadings = np.sqrt(share) * (
                self._components[:, : block.low_rank.rank] if rng is None else self._varied(rng, number)
            )
            rest = np.diag(np.maximum(rest.diagonal() - (loadings**2).sum(axis=1), 0.2 * rest.diagonal()))
            self._write_loadings(values, loadings)
        elif block.absorbable is None:
            rest = 0.6 * rest + 0.1 * np.diag(rest.diagonal())  # the estimates carry the rows' noise too
        for part, covariance in enumerate(block.covariances):
            if isinstance(covariance, Correlated) and not covariance.sd_models:
                set_covariance(block, part, rest * np.outer(self.scale, self.scale), values, margin=0.1)

    @property
    def rank(self) -> int:
        return self.block.factors[0].rank

    @cached_property
    def _spectrum(self) -> tuple[Floats, Floats]:
        """The leading 2 rank + 1 eigenvalues and eigenvectors, padded with zeros."""
        members, wanted = len(self.scale), 2 * self.rank + 1
        values, vectors = linalg.eigh(self.covariance, subset_by_index=(max(members - wanted, 0), members - 1))
        return np.pad(values[::-1], (0, wanted - len(values))), np.pad(
            vectors[:, ::-1], ((0, 0), (0, wanted - len(values)))
        )

    @property
    def ambiguity(self) -> float:
        values = self._spectrum[0]
        return float(values[self.rank] / (values[self.rank - 1] + 1e-300))

    @cached_property
    def _components(self) -> Floats:
        """Principal components, less the noise that the later ones show."""
        values, vectors = self._spectrum
        noise = (self.covariance.trace() - values[: self.rank].sum()) / max(len(vectors) - self.rank, 1)
        return vectors * np.sqrt(np.maximum(values - noise, 0.25 * values + 1e-3))

    def _varied(self, rng: np.random.Generator, number: int) -> Floats:
        """Maxima differ in what their factors follow. In turn, offer them a mixture of the leading components,
        single members, and nothing in particular."""
        covariance, shape = self.covariance, (len(self.scale), self.rank)
        if number % 3 == 1:
            return self._components @ linalg.orth(rng.standard_normal((2 * self.rank + 1, self.rank)))
        if number % 3 == 2 and self.rank <= shape[0]:
            chosen = rng.choice(*shape, replace=False)
            values, vectors = np.linalg.eigh(covariance[np.ix_(chosen, chosen)])
            return 0.9 * covariance[:, chosen] @ vectors / np.sqrt(np.abs(values) + 1e-3)
        return rng.standard_normal(shape) * np.sqrt(covariance.diagonal() / (3 * self.rank))[:, None]

    def _write_loadings(self, values: dict[str, Floats], loadings: Floats) -> None:
        block, low_rank = self.block, self.block.low_rank
        assert low_rank is not None
        free, name = low_rank.free(len(self.scale)), block.factors[0].parameters[0].name
        if low_rank.pattern is not None:  # turn them towards the pattern, whose fixed loadings also set the signs
            fixed = np.nan_to_num(low_rank.pattern) / self.scale[:, None]
            for _ in range(20):
                loadings = loadings @ linalg.orthogonal_procrustes(loadings, np.where(free, loadings, fixed))[0]
            loadings = loadings * np.where((loadings * fixed).sum(axis=0) < 0, -1, 1)
        if block.trend:
            scores = np.linalg.lstsq(loadings, self.effects.T)[0].T
            design = block.trend.design.dense()
            centred = design - design.mean(axis=0)
            size = np.linalg.norm(centred, axis=0) + 1e-300
            values[block.trend.coefficients.name] = (np.linalg.lstsq(centred / size, scores)[0] / size[:, None]).ravel()
        if free.any():
            values[name] = (loadings * self.scale[:, None])[free]
