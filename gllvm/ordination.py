"""Loadings and scores, in an orientation that the user chooses: the likelihood cannot tell one from another."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from drm.arrays import Floats, Ints
from drm.effects.parameters import Values
from drm.estimates import Estimates
from drm.results.tables import choice
from gllvm import rotation
from gllvm.covariance import Level
from gllvm.intervals import Intervals, Method, flat

if TYPE_CHECKING:
    from gllvm.results import Fit


@dataclass(frozen=True, eq=False)
class Ordination:
    """`scores @ loadings.T` is the factors' part of the linear predictor. Only promax correlates the factors."""

    scores: pd.DataFrame
    loadings: pd.DataFrame
    correlations: pd.DataFrame

    def __getitem__(self, name: str) -> pd.DataFrame:
        return getattr(self, choice("name", name, vars(self)))


@dataclass(frozen=True, eq=False)
class Orientation:
    """The factors of one level after a rotation M: loadings Lambda M and scores Z M^-T, with the same product."""

    estimates: Estimates
    level: Level
    rotation: str

    @classmethod
    def of(cls, fit: "Fit", level: str | None, name: str = "none") -> "Orientation":
        latent = [each for each in fit.levels if fit.levels[each].block.low_rank]
        found = fit.level(latent[0] if level is None and len(latent) == 1 else level)
        if found.block.low_rank is None:
            others = f"Choose from {latent}." if latent else "Write latent(..., d = 2) for an ordination."
            raise ValueError(f"The level '{found.block.name}' has no latent factors. {others}")
        oriented = cls(fit.estimates, found, choice("rotation", name, rotation.ROTATIONS))
        if name != "none" and found.term.keyword.loadings is not None and not found.block.low_rank.symmetries():
            raise ValueError(f"The `loadings` pattern fixes the factors, and a {name} rotation would undo it.")
        return oriented

    @cached_property
    def factors(self) -> pd.Index:
        return self.level.term.pattern.columns.rename("factor")

    @cached_property
    def _sets(self) -> list[tuple[Ints, Ints]]:
        return self.level.term.low_rank.turning_sets(len(self.level.labels))

    def _turn(self, values: Values, solve: Callable[[Floats, Ints, Ints], Floats]) -> Floats:
        loadings = self.level.loadings(values)
        turn = np.tile(np.eye(loadings.shape[-1]), (*loadings.shape[:-2], 1, 1))
        for rows, columns in self._sets:
            scale = self._scale(values, columns)
            turn[..., columns[:, None], columns] = scale @ solve(
                loadings[..., rows[:, None], columns] @ scale, rows, columns
            )
        return turn

    def _scale(self, values: Values, columns: Ints) -> Floats:
        """Scores that are only X alpha have no scale of their own, so they are given unit covariance."""
        if self.level.term.keyword.innovation:
            return np.eye(len(columns))
        scores = self.mean_scores(values)[..., columns]
        scores = scores - scores.mean(axis=-2, keepdims=True)
        return np.linalg.qr(scores, mode="r").mT / np.sqrt(scores.shape[-2] - 1)

    @cached_property
    def estimate(self) -> Floats:
        values = self.estimates.values
        return self.level.loadings(values) @ self._turn(values, lambda own, *_: rotation.orient(own, self.rotation))

    def turn(self, values: Values) -> Floats:
        """M for the estimate itself, or for values about it."""
        return self._turn(
            values,
            lambda own, rows, columns: rotation.follow(own, self.estimate[rows[:, None], columns], self.rotation),
        )

    def aligned(self, values: Values) -> Floats:
        """M that only brings each draw as near as it can come to the estimate."""
        return self._turn(
            values, lambda own, rows, columns: rotation.procrustes(own, self.estimate[rows[:, None], columns])
        )

    def loadings(self, values: Values) -> Floats:
        turned = self.level.loadings(values) @ self.turn(values)
        if self.rotation == "none":  # rounding must not make the zeros look estimated
            for rows, columns in self._sets:
                above, right = np.triu_indices(len(rows), 1, len(columns))
                turned[..., rows[above], columns[right]] = 0
        return turned

    def mean_scores(self, values: Values) -> Floats:
        block = self.level.block
        return block.trend.scores(values) if block.trend else np.zeros((len(block.levels), len(self.factors)))

    def scores(self, component: str, values: Values, nodes: Mapping[str, Floats]) -> Floats:
        """Shaped (..., levels, factors). With a rho, the related and the unrelated share add up to the scores."""
        block, total = self.level.block, self.mean_scores(values) * (component != "innovation")
        for field in block.fields if component != "mean" else ():
            if field.name in (block.name, f"{block.name}_own"):
                weight = field.factor.atoms[-1].values(values) if block.mixture else 1.0
                total = total + weight * field.scores(nodes[field.name], len(block.levels))
        return total @ np.linalg.pinv(self.turn(values)).mT

    def correlations(self, values: Values) -> Floats:
        """(M'M)^-1, of the factors themselves; or of the scores, where those are only X alpha."""
        if self.level.term.keyword.innovation:
            turn = self.turn(values)
            return np.linalg.pinv(turn.mT @ turn)
        scores = self.scores("mean", values, {})
        scores = scores - scores.mean(axis=-2, keepdims=True)
        return scores.mT @ scores / (scores.shape[-2] - 1)

    def alpha(self, values: Values) -> Floats:
        """The coefficients of `lv` as they were fitted, shaped (..., predictors, factors)."""
        assert self.level.block.trend is not None
        alpha = values[self.level.block.trend.coefficients.name]
        return alpha.reshape(*alpha.shape[:-1], -1, len(self.factors))


def extract_loadings(
    fit: "Fit",
    level: str | None = None,
    rotation: str = "none",
    *,
    conf_int: bool = False,
    method: Method = None,
    prob: float = 0.95,
    **options: Any,
) -> pd.DataFrame:
    """The loadings, traits by factors; with intervals, a row for each.

    `rotation` is "none" (zeros above the diagonal), "principal", "varimax" or "promax". Intervals include the
    uncertainty of the rotation itself.

    >>> import gllvm
    >>> plants = gllvm.datasets.morphology().plants
    >>> fit = gllvm.fit("traits(leaf_area:root_depth) ~ 1 + latent(1 | species, d = 2)", plants)
    >>> list(fit.extract_loadings(rotation="varimax"))
    ['LV1', 'LV2']
    """
    oriented, intervals = Orientation.of(fit, level, rotation), Intervals.read(fit, conf_int, method, prob, options)
    summary = intervals.of(lambda values: flat(oriented.loadings(values)))
    return intervals.matrix(oriented.level.labels, oriented.factors, summary)


def extract_ordination(
    fit: "Fit",
    level: str | None = None,
    component: str = "total",
    rotation: str = "none",
    *,
    conf_int: bool = False,
    prob: float = 0.95,
) -> Ordination:
    """The `scores` of each level of the grouping, and the `loadings` of each trait, as in `extract_loadings`.

    Scores are conditional modes or posterior medians, on the scale of a variance of 1. With `lv =`, `component` picks
    the "total", the "mean" that the predictors give, or the "innovation".

    >>> import gllvm
    >>> plants = gllvm.datasets.morphology().plants
    >>> fit = gllvm.fit("traits(leaf_area:root_depth) ~ 1 + latent(1 | species, d = 2)", plants)
    >>> ordination = fit.extract_ordination()
    >>> ordination.scores.shape, ordination.loadings.shape
    ((80, 2), (6, 2))
    """
    oriented, intervals = Orientation.of(fit, level, rotation), Intervals.read(fit, conf_int, None, prob, {})
    block, estimates, factors = oriented.level.block, fit.estimates, oriented.factors
    choice("component", component, ("total", "mean", "innovation"))
    scores = intervals.of_draws(
        lambda draws: oriented.scores(component, draws.values, draws.scores),
        lambda: oriented.scores(component, estimates.values, estimates.nodes),  # type: ignore[attr-defined]
    )
    return Ordination(
        intervals.matrix(pd.Index(block.levels, name=block.grouping), factors, scores),
        extract_loadings(fit, block.name, rotation, conf_int=conf_int, prob=prob),
        pd.DataFrame(estimates.estimate(oriented.correlations), factors, factors),
    )


def extract_lv_effects(
    fit: "Fit",
    level: str | None = None,
    on: str = "traits",
    rotation: str = "none",
    *,
    conf_int: bool = False,
    method: Method = None,
    prob: float = 0.95,
    **options: Any,
) -> pd.DataFrame:
    """The effects of the predictors in `lv =`: on the "traits" (Lambda alpha', whatever the rotation) or "factors".

    >>> import gllvm
    >>> formula = "traits(leaf_area:root_depth) ~ 1 + latent(1 | species, d = 1, lv = ~ elevation)"
    >>> gllvm.fit(formula, gllvm.datasets.morphology().plants).extract_lv_effects().shape
    (6, 1)
    """
    oriented, intervals = Orientation.of(fit, level, rotation), Intervals.read(fit, conf_int, method, prob, options)
    found, low_rank = oriented.level, oriented.level.block.low_rank
    if low_rank is None or low_rank.scores is None:
        raise ValueError(f"The factors at level '{found.block.name}' have no predictors. Add `lv = ~ x` to their term.")
    on_traits = choice("on", on, ("traits", "factors")) == "traits"

    def effects(values: Values) -> Floats:
        left = found.loadings(values) if on_traits else np.linalg.pinv(oriented.turn(values))
        return flat(left @ oriented.alpha(values).mT)

    terms = pd.Index(low_rank.scores.coding.names, name="term")
    return intervals.matrix(found.labels if on_traits else oriented.factors, terms, intervals.of(effects))
