"""Draws from the posterior, as the estimates of a fit."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from drm.arrays import Floats
from drm.bayes import diagnostics
from drm.bayes.pooling import carried, pooled, pooled_nodes
from drm.bayes.rotation import Turns, alignment, turn_nodes, turn_values
from drm.bayes.target import Target
from drm.description import Description
from drm.estimates import Draws, Estimates, Quantity, Summary
from drm.laplace.marginal import Marginal
from drm.threads import serial_blas

BATCH = 20_000_000  # numbers that one evaluation of a quantity may return
WHOLE = {"n_steps": int, "tree_depth": int, "diverging": bool}


class Run(NamedTuple):
    """The chains of one model, in the sampler's terms."""

    target: Target
    points: Floats  # chains by draws by (free values, z)
    statistics: dict[str, Floats]
    rng: np.random.Generator

    def thetas(self) -> Floats:
        return self.target.theta(self.target.elements(self.points[..., : len(self.target.moving)]))

    def values(self) -> dict[str, Floats]:
        return self.target.description.coordinates.values(self.thetas())

    def nodes(self) -> dict[str, Floats]:
        likelihood, size = self.target.likelihood.copy(), len(self.target.moving)
        layout = likelihood.marginal.layout
        u = np.empty((*self.points.shape[:2], layout.size))
        for at, theta in zip(np.ndindex(u.shape[:2]), np.concatenate(self.thetas()) if layout.size else ()):
            u[at] = likelihood.nodes(theta, self.points[at][size:], self.rng)
        return {name: u[..., numbers] for name, numbers in layout.nodes.items()}


class Posterior(Estimates):
    """Estimates are medians, errors are posterior SDs, and intervals have equal tails.

    `parameters` holds the link-scale draws, with the chains end to end. The draws of the effects can be far larger, and
    so `joint` makes them on first use.
    """

    method, interval_method = "nuts", "posterior"

    def __init__(
        self,
        description: Description,
        parameters: dict[str, Floats],
        joint: Callable[[], tuple[dict[str, Floats], dict[str, Floats]]],
        statistics: dict[str, np.ndarray],
        seed: int,
        notes: Sequence[str],
    ) -> None:
        self.description, self.parameters, self._joint = description, parameters, joint
        self.statistics, self.seed, self.notes = statistics, seed, tuple(notes)
        self.chains, self.count = len(statistics["lp"]), statistics["lp"].size
        self.values = {name: np.median(draws, axis=0) for name, draws in parameters.items()}

    @classmethod
    def of(cls, runs: Sequence[Run], seed: int) -> Self:
        """From one run for each tree."""
        description = runs[0].target.description
        each = [carried(run.values(), run.target.description, description) for run in runs]
        values = {name: pooled([own[name] for own in each]) for name in description.coordinates.parameters}
        turns = alignment(description, values, runs[0].target.mode.values)
        shape = len(runs[0].points), -1
        statistics: dict[str, np.ndarray] = {
            name: pooled([run.statistics[name] for run in runs]).reshape(shape).astype(WHOLE.get(name, float))
            for name in runs[0].statistics
        }
        notes = [runs[0].target.likelihood.note] * bool(description.fields)
        if len(runs) > 1:
            statistics["tree"] = np.arange(statistics["lp"].size).reshape(shape) % len(runs)
            notes.append(f"The draws are pooled in equal shares over {len(runs)} trees.")
        values = turn_values(description, values, turns)
        return cls(description, values, partial(_joint, runs, turns), statistics, seed, notes)

    def __getstate__(self) -> dict[str, Any]:
        """Without the sampler, which does not pickle."""
        return vars(self) | {"sample": self.sample, "_joint": None}

    @cached_property
    def sample(self) -> Draws:
        """All the draws, with the chains end to end."""
        return Draws(self.parameters, *self._joint())

    @cached_property
    def _watched(self) -> dict[str, Floats]:
        return diagnostics.watched(self.description, self.parameters)

    @cached_property
    def convergence(self) -> pd.DataFrame:
        """R-hat and the effective sample sizes of each parameter."""
        return diagnostics.convergence(self._watched, self.statistics.get("tree", 0 * self.statistics["n_steps"]))

    @property
    def diagnostics(self) -> dict[str, float]:
        """The worst of `convergence`, and the number of divergent draws."""
        table = self.convergence
        worst = {"r_hat": table.r_hat.max(), "ess_bulk": table.ess_bulk.min(), "ess_tail": table.ess_tail.min()}
        return {name: float(value) for name, value in worst.items()} | {
            "divergences": int(self.statistics["diverging"].sum())
        }

    @cached_property
    def converged(self) -> bool:  # type: ignore[override]
        return diagnostics.has_converged(self.convergence, self.statistics)

    @cached_property
    def problems(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(diagnostics.problems(self.convergence, self.statistics, self._watched))

    @cached_property
    def loglik(self) -> float:  # type: ignore[override]
        point = Marginal(self.description).at(self.description.coordinates.theta(self.values))
        return point.loglik if point else np.nan

    def of_each_draw(self, quantity: Quantity) -> Floats:
        shape = np.shape(quantity(self.values))
        result, step = np.empty((self.count, *shape)), max(1, BATCH // (100 * max(1, int(np.prod(shape)))))
        for start in range(0, self.count, step):
            result[start : start + step] = quantity({k: v[start : start + step] for k, v in self.parameters.items()})
        return result

    def estimate(self, quantity: Quantity) -> Floats:
        return np.median(self.of_each_draw(quantity), axis=0, overwrite_input=True)

    def summarise(self, quantity: Quantity, prob: float, support: str = "real") -> Summary:
        return _summary(self.of_each_draw(quantity), prob)

    def _columns(self, names: Sequence[str]) -> Floats:
        return np.hstack([np.empty((self.count, 0)), *(self.parameters[name] for name in names)])

    def coefficients(self, names: Sequence[str], prob: float) -> Summary:
        return _summary(self._columns(names), prob)

    def covariance(self, names: Sequence[str]) -> Floats:
        return np.atleast_2d(np.cov(self._columns(names), rowvar=False))

    @cached_property
    def effects(self) -> dict[str, Floats]:  # type: ignore[override]
        return {name: np.median(draws, axis=0) for name, draws in self.sample.effects.items()}

    def draws(self, count: int, rng: np.random.Generator, effects: bool = True) -> Draws:
        """A random choice of the draws, which repeats none until all have been taken."""
        chosen = np.resize(rng.permutation(self.count), count)
        whole = self.sample if effects else Draws(self.parameters, {}, {})
        return Draws(*({name: each[chosen] for name, each in part.items()} for part in whole))

    def state(self) -> dict[str, np.ndarray]:
        """Everything but the model, as plain arrays."""
        parts = {**self.sample._asdict(), "statistics": self.statistics}
        arrays = {f"{part}.{at}": array for part, own in parts.items() for at, array in enumerate(own.values())}
        names = {f"{part}.names": np.array(list(own), str) for part, own in parts.items()}
        return arrays | names | {"seed": np.array([str(self.seed)]), "notes": np.array(self.notes, str)}

    @classmethod
    def from_state(cls, model: Any, state: Mapping[str, np.ndarray]) -> Self:
        values, scores, effects, statistics = (
            {str(name): np.asarray(state[f"{part}.{at}"]) for at, name in enumerate(state[f"{part}.names"])}
            for part in (*Draws._fields, "statistics")
        )
        sizes = {name: parameter.size for name, parameter in model.description.coordinates.parameters.items()}
        if {name: draws.shape[1] for name, draws in values.items()} != sizes:
            raise ValueError("The saved draws are not of this model's parameters.")
        statistics = {name: each.astype(WHOLE.get(name, each.dtype)) for name, each in statistics.items()}
        notes, joint = map(str, state["notes"]), partial(tuple, (scores, effects))
        return cls(model.description, values, joint, statistics, int(state["seed"][0]), list(notes))  # type: ignore[arg-type]


def _summary(draws: Floats, prob: float) -> Summary:
    error = draws.std(axis=0, ddof=len(draws) > 1)
    median, lower, upper = np.quantile(draws, [0.5, (1 - prob) / 2, (1 + prob) / 2], axis=0, overwrite_input=True)
    return Summary(median, error, lower, upper)


@serial_blas()
def _joint(runs: Sequence[Run], turns: Turns) -> tuple[dict[str, Floats], dict[str, Floats]]:
    descriptions, nodes, effects = [run.target.description for run in runs], [], []
    for at, (run, description) in enumerate(zip(runs, descriptions)):
        drawn, shape = run.nodes(), run.points.shape[:2]
        blocks = description.effects(run.values(), drawn)
        effects.append({name: np.broadcast_to(b, (*shape, *b.shape[-2:])) for name, b in blocks.items()})
        own = {name: turn[at :: len(runs)].reshape(*shape, *turn.shape[1:]) for name, turn in turns.items()}
        nodes.append(turn_nodes(description, drawn, own))
    return pooled_nodes(descriptions, nodes), {name: pooled([own[name] for own in effects]) for name in effects[0]}
