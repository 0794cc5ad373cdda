"""Run the chains: a short warm-up that they share, and then their draws."""

import os
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from tqdm.auto import tqdm

from drm.arrays import Floats
from drm.bayes.nuts import STATISTICS, Chain, Kernel, Segment
from drm.bayes.posterior import Posterior, Run
from drm.bayes.priors import Prior
from drm.bayes.target import Target
from drm.description import Description
from drm.errors import DataError
from drm.threads import serial_blas

TARGET_ACCEPT = 0.8
WINDOWS = (0.1, 0.3, 0.65, 1.0)  # where they end, as shares of the warm-up. The last tunes the step size alone
SEGMENT = 100  # draws between looks at the divergences
TOLERATED = 0.001  # the share of divergent draws past which sampling starts again with a shorter step
RETRIES = 3


class Settings(NamedTuple):
    draws: int
    tune: int
    chains: int
    target_accept: float | None


@serial_blas()
def fit_nuts(
    descriptions: Sequence[Description],
    priors: Sequence[Prior],
    *,
    draws: int = 1000,
    tune: int = 200,
    chains: int = 4,
    seed: int | None = None,
    target_accept: float | None = None,
    progress: bool | None = None,
) -> Posterior:
    """Sample the model for each tree, with an equal share of the draws. By default a terminal shows progress."""
    if not descriptions[0].coordinates.size:
        raise DataError("The model has no parameters to sample. Give one of its formulas a term to estimate.")
    settings = Settings(-(-draws // len(descriptions)), tune, chains, target_accept)
    entropy = int(np.random.default_rng().integers(2**62)) if seed is None else seed
    streams = np.random.default_rng(entropy).spawn(len(descriptions))
    total, hidden = len(descriptions) * chains * (tune + settings.draws), None if progress is None else not progress
    with tqdm(desc="NUTS", total=total, unit="draw", disable=hidden) as bar:
        runs = [
            Sampler(Target(description, prior), settings, rng, bar).run()
            for description, prior, rng in zip(descriptions, priors, streams)
        ]
    return Posterior.of(runs, entropy)


class Sampler:
    def __init__(self, target: Target, settings: Settings, rng: np.random.Generator, bar: Any) -> None:
        self.target, self.settings, self.rng, self.bar = target, settings, rng, bar
        self.stop, kernel = threading.Event(), Kernel.of(target)
        self.chains = [Chain(target, kernel, stream, self.stop) for stream in rng.spawn(settings.chains)]
        self.metric, self.accept = target.metric, settings.target_accept or TARGET_ACCEPT
        self.step = float(len(target.metric.centre) ** -0.25)

    def run(self) -> Run:
        workers = min(len(self.chains), os.cpu_count() or 1)
        with ThreadPoolExecutor(workers) as self.pool:
            try:
                self._start()
                self._warm_up()
                points, statistics = self._sample()
            finally:  # an interrupt must not wait for the chains
                self.stop.set()
        return Run(self.target, points, dict(zip(STATISTICS, np.moveaxis(statistics, -1, 0))), self.rng)

    def _advance(self, count: int, step: float | None) -> Segment:
        """Each array is shaped (chains, count, ...)."""
        segments = self.pool.map(lambda chain: chain.run(count, step, self.accept, self.bar.update), self.chains)
        return Segment(*map(np.array, zip(*segments)))

    def _start(self) -> None:
        """Scatter the chains about the maxima, a little more widely than the normal approximation does."""
        for at, chain in enumerate(self.chains):
            centre = self.metric.position(self.target.starts[at % len(self.target.starts)])
            offset = chain.rng.standard_normal(chain.size)
            offset[: len(self.metric.root)] *= 1.25
            if not any(chain.place(self.metric, centre + share * offset, self.step) for share in (1, 0.5, 0.1, 0)):
                raise DataError("The posterior density is not finite at its own maximum, so NUTS cannot start.")

    def _warm_up(self) -> None:
        """Each window corrects the metric from the draws of all the chains, however little the Laplace fit helped."""
        ends = np.round(np.array(WINDOWS) * self.settings.tune).astype(int)
        for end, count in zip(ends, np.diff(ends, prepend=0)):
            if not count:
                continue
            positions, gradients, _ = self._advance(count, None)
            self.step = float(np.exp(np.mean([np.log(chain.tuned_step) for chain in self.chains])))
            old, kept = self.metric, slice(count // 5, None)
            if end < ends[-1] and count >= 10:
                self.metric = old.refitted(np.concatenate(positions[:, kept]), np.concatenate(gradients[:, kept]))
            for chain in self.chains:
                chain.place(self.metric, self.metric.position(old(chain.position)), self.step)

    def _sample(self) -> tuple[Floats, Floats]:
        """Unless the user chose `target_accept`, divergences start the draws again with shorter steps."""
        draws, retries = self.settings.draws, RETRIES if self.settings.target_accept is None else 0
        points = np.empty((len(self.chains), draws, self.chains[0].size))
        statistics, done = np.empty((*points.shape[:2], len(STATISTICS))), 0
        while done < draws:
            new = slice(done, done := min(done + SEGMENT, draws))
            positions, _, statistics[:, new] = self._advance(new.stop - new.start, self.step)
            points[:, new] = self.metric(positions)
            divergent = statistics[:, :done, STATISTICS.index("diverging")].sum()
            if retries and divergent > max(TOLERATED * len(self.chains) * draws, 1):
                self.bar.total += len(self.chains) * done
                self.step, retries, done = self.step * 0.6, retries - 1, 0
        return points, statistics
