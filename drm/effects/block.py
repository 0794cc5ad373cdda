"""A random block: effects b_g = L_g u_g for each level g of a grouping, where a source relates the u_g."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from drm.arrays import Array, Bools, Floats, Ints
from drm.effects.covariances import Correlated, Covariance, LowRank, Setting
from drm.effects.factor import Atoms, CovarianceFactor, padded
from drm.effects.parameters import Parameter, Values
from drm.effects.regression import Coder, Regression, combine
from drm.effects.scaling import centre, column_sizes
from drm.formula import Design, Expr
from drm.sources import Independent, Source, independent

type Nodes = Mapping[str, Array]  # by field name, shaped (..., nodes, rank)


class Member(NamedTuple):
    dpar: str
    term: str
    label: str | None = None  # the `p` of (1 | p | g)


@dataclass(frozen=True, eq=False)
class Incidence:
    """How rows meet a block in one dpar: row i gains sum_j design[i, j] * b[level[i], members[j]]."""

    dpar: str
    members: Ints
    design: Design
    level: Ints
    coding: Coder | None = None

    @cached_property
    def member(self) -> Ints:
        """The member in each slot of each row, or -1."""
        return np.append(self.members, -1)[self.design.index]

    def predictor(self, effects: Array) -> Array:
        """From effects shaped (..., levels, members) to (..., rows)."""
        return (effects[..., self.level[:, None], self.member] * self.design.value).sum(-1)


@dataclass(frozen=True, eq=False)
class Field:
    """One independent share of a block's effects: a factor, and the source of its standard scores."""

    name: str
    factor: CovarianceFactor
    source: Source
    spread: Floats  # multiplies the source at each of its labels
    shape: Parameter | None = None  # the source's own parameter
    absorbed: bool = False  # each score touches one Gaussian row, and is integrated into that row's variance

    @cached_property
    def weights(self) -> tuple[Ints, Floats]:
        """For each label, the nodes that it is a weighted sum of, padded with -1, and their weights."""
        if isinstance(self.source, Independent):
            return np.arange(len(self.spread))[:, None], self.spread[:, None]
        projection = self.source.projection
        at = padded(np.repeat(np.arange(len(self.spread)), np.diff(projection.indptr)), len(self.spread))
        return np.append(projection.indices, -1)[at], np.append(projection.data, 0.0)[at] * self.spread[:, None]

    def scores(self, nodes: Array, labels: int | None = None) -> Array:
        """The standard scores at the first `labels` labels, from (..., nodes, rank) to (..., labels, rank)."""
        node, weight = (table[:labels] for table in self.weights)
        return (nodes[..., node, :] * weight[:, :, None]).sum(-2)

    def shape_value(self, values: Values) -> Array:
        """The `a` that the source takes."""
        return values[self.shape.name][..., 0] - self.shape.origin[0] if self.shape else 0.0


class Trend(NamedTuple):
    """The part of a block's effects that its levels' predictors fix: L (X alpha)."""

    factor: CovarianceFactor
    design: Design
    coefficients: Parameter

    def scores(self, values: Values) -> Array:
        """X alpha, shaped (..., levels, rank)."""
        alpha = values[self.coefficients.name]
        by_factor = alpha.reshape(*alpha.shape[:-1], -1, self.factor.rank).swapaxes(-1, -2)
        return combine(self.design, by_factor).swapaxes(-1, -2)


@dataclass(frozen=True, eq=False)
class Block:
    name: str  # ends the names of its parameters, as in `sd_site`
    level: str  # what kind of variation it is: "group", "phylogenetic", "unit", ...
    group: tuple[Expr, ...]  # the columns whose combinations are its levels
    levels: tuple[str, ...]  # those in the data; the source's labels begin with them
    members: tuple[Member, ...]
    incidences: tuple[Incidence, ...]
    covariances: tuple[Covariance, ...]  # summed
    source: Source
    units: Mapping[str, Floats]  # the size of each row's variation, by dpar
    rho: float | None = 1.0  # K becomes rho K + (1 - rho) diag(K); None estimates it
    absorbable: Bools | None = None  # members that have a Gaussian row to themselves at each level
    linear: bool = False  # take the parameters that suit maximum likelihood, in place of those that carry priors

    @property
    def grouping(self) -> str:
        return ":".join(map(str, self.group))

    @property
    def written_group(self) -> tuple[Expr, ...]:
        """The group as it stands after the bar: a series adds its time to that."""
        return self.group[:-1] if self.level == "ar1" else self.group

    @cached_property
    def labels(self) -> tuple[str, ...]:
        """A name for each member, which leaves out the dpar if all are in `mu`."""
        plain = all(member.dpar == "mu" for member in self.members)
        return tuple(member.term if plain else f"{member.dpar}:{member.term}" for member in self.members)

    @cached_property
    def _centred(self) -> tuple[tuple[Incidence, ...], Floats | None]:
        """A free covariance is the same model for any mixture of its columns, and centred ones condition it well."""
        first, *others = self.covariances
        if not self.linear or others or not isinstance(first, Correlated):
            return self.incidences, None
        free = [set(members) for members in first.sets if first.is_constant(members)]
        incidences, basis = list(self.incidences), None
        for at, incidence in enumerate(incidences):
            if incidence.design.index.shape[1] > 1 and any(members >= set(incidence.members) for members in free):
                basis = np.eye(len(self.members)) if basis is None else basis
                design, basis[np.ix_(incidence.members, incidence.members)] = centre(incidence.design)
                incidences[at] = replace(incidence, design=design)
        return tuple(incidences), basis

    @property
    def basis(self) -> Floats | None:
        """What takes the effects of `working_incidences` to those that the user wrote, if they differ."""
        return self._centred[1]

    @property
    def working_incidences(self) -> tuple[Incidence, ...]:
        """The incidences that go with the factors of `fields`."""
        return self._centred[0]

    @cached_property
    def setting(self) -> Setting:
        size = np.zeros(len(self.members))
        for incidence in self.working_incidences:
            size[incidence.members] = column_sizes(incidence.design, self.units[incidence.dpar])
        return Setting(self.name, self.labels, 1 / (np.where(size > 0, size, 1) * self.source_sd), self.linear)

    @cached_property
    def source_sd(self) -> float:
        """The typical SD of the source, which is 1 unless the user's matrix has another scale."""
        return float(np.sqrt(self.source.variance(0.0)[: len(self.levels)].mean())) or 1.0

    @cached_property
    def factors(self) -> tuple[CovarianceFactor, ...]:
        return tuple(covariance.factor(self.setting) for covariance in self.covariances)

    @cached_property
    def shape(self) -> Parameter | None:
        if (shape := self.source.shape) is None:
            return None
        name, labels = f"{shape.name}_{self.name}", (shape.name,)
        origin = np.full(1, shape.centre, float)
        return Parameter(name, "shape", labels, shape.support, origin, np.eye(1), shape.spread, shape.unit, shape.power)

    @cached_property
    def mixture(self) -> Parameter | None:
        """An estimated rho. As sin^2 of an angle it reaches 0 and 1 with a finite slope."""
        if self.rho is not None:
            return None
        support, origin = ("angle", np.pi / 4) if self.linear else ("proportion", 0.0)
        return Parameter(f"rho_{self.name}", "rho", ("rho",), support, np.array([origin]), np.eye(1))

    @property
    def low_rank(self) -> LowRank | None:
        """Its latent factors, which come first among the covariances."""
        return self.covariances[0] if isinstance(self.covariances[0], LowRank) else None

    @cached_property
    def trend(self) -> Trend | None:
        if self.low_rank is None or self.low_rank.scores is None:
            return None
        return Trend(self.factors[0], self.low_rank.scores.design, self.low_rank.score_coefficients(self.setting))

    def symmetries(self, values: Values) -> list[dict[str, Floats]]:
        """The changes in its loadings and score coefficients that leave the model as it is, to first order."""
        assert self.low_rank is not None
        (loadings,), moves = self.factors[0].parameters, []
        matrix = self.low_rank.filled(values[loadings.name], len(self.members))
        for turn in self.low_rank.symmetries():
            moves.append({loadings.name: (matrix @ turn)[self.low_rank.free(len(self.members))]})
            if self.trend:
                name = self.trend.coefficients.name
                moves[-1][name] = -(values[name].reshape(-1, len(turn)) @ turn.T).ravel()
        return moves

    @cached_property
    def fields(self) -> tuple[Field, ...]:
        related, own = (1.0, 1.0) if self.rho is None else (self.rho, 1 - self.rho)
        functions = ("sin", "cos") if self.linear else ("sqrt(expit)", "sqrt(1 - expit)")
        shares = [("", self.source, np.full(len(self.source.labels), np.sqrt(related)), self.shape, functions[0])]
        if own:
            spread = np.sqrt(own * self.source.variance(0.0)[: len(self.levels)])
            shares.append(("_own", independent(self.levels), spread, None, functions[1]))
        fields = []
        for at, (covariance, factor) in enumerate(zip(self.covariances, self.factors)):
            if isinstance(covariance, LowRank) and not covariance.residual_scores:
                continue
            for suffix, source, spread, shape, function in shares[0 if related else 1 :]:
                name = self.name + ("_unique" if at else "") + suffix
                share = factor.times(Atoms(function, self.mixture)) if self.mixture else factor
                fields += self._split(Field(name, share, source, spread, shape))
        return tuple(fields)

    def _split(self, field: Field) -> list[Field]:
        """Set apart the scores that touch one row alone."""
        if self.absorbable is None or not isinstance(field.source, Independent):
            return [field]
        factor = field.factor
        private = self.absorbable[factor.member] & (np.bincount(factor.column)[factor.column] == 1)
        parts = [(field.name, ~private, False), (f"{field.name}_residual", private, True)]
        return [
            replace(field, name=name, factor=factor.select(entries), absorbed=absorbed)
            for name, entries, absorbed in parts
            if entries.any()
        ]

    @property
    def parameters(self) -> list[Parameter]:
        found = [parameter for factor in self.factors for parameter in factor.parameters]
        found += filter(
            None, [self.trend and self.trend.coefficients, self.mixture, self.shape if self.rho != 0 else None]
        )
        return list({parameter.name: parameter for parameter in found}.values())

    @property
    def regressions(self) -> list[Regression]:
        """The models for its SDs and correlations."""
        sets = [covariance for covariance in self.covariances if isinstance(covariance, Correlated)]
        return [model for c in sets for model in (*c.sd_models.values(), *c.pair_models.values())]

    def root(self, values: Values, part: int = 0) -> Array:
        """The factor of one covariance for the members as the user wrote them: (..., levels or 1, members, rank)."""
        matrix, basis = self.factors[part].matrix(values), self.basis
        return matrix if basis is None else basis @ matrix

    def covariance(self, values: Values) -> Array:
        """The total covariance of the members: (..., levels or 1, members, members)."""
        roots = [self.root(values, part) for part in range(len(self.factors))]
        return sum(root @ root.swapaxes(-1, -2) for root in roots)

    def effects(self, values: Values, scores: Mapping[str, Array], trend: bool = True) -> Array:
        """The effects (..., levels, members) that the scores of any of its fields give."""
        parts = [field.factor.apply(values, scores[field.name]) for field in self.fields if field.name in scores]
        if trend and self.trend:
            parts.append(self.trend.factor.apply(values, self.trend.scores(values)))
        total = sum(parts) if parts else np.zeros((len(self.levels), len(self.members)))
        return total if self.basis is None else total @ self.basis.T

    def scores(self, nodes: Nodes) -> dict[str, Array]:
        """The scores at the levels in the data, for those fields whose nodes are given."""
        return {f.name: f.scores(nodes[f.name], len(self.levels)) for f in self.fields if f.name in nodes}

    def residual_variance(self, values: Values) -> Array:
        """What the absorbed fields add to the variance of each row."""
        total = 0.0
        for field in self.fields:
            if field.absorbed:
                squares = np.repeat(field.spread[:, None] ** 2, field.factor.rank, axis=1)
                variances = field.factor.squared().apply(values, squares)
                for incidence in self.working_incidences:
                    squared = replace(incidence.design, value=incidence.design.value**2)
                    total = total + replace(incidence, design=squared).predictor(variances)
        return total
