"""Many independent jobs, in this process, in worker processes or on a cluster, with failures kept as data."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from numbers import Integral
from typing import Any, NamedTuple

from drm.errors import warn
from drm.threads import serial_blas

BATCHES_PER_WORKER = 4  # a batch carries the function, and so the model, to its worker once


class Outcomes(NamedTuple):
    """What each item gave, by its position, in order."""

    results: dict[int, Any]
    failures: dict[int, str]

    def report(self, what: str) -> None:
        """Warn that some of the jobs, which `what` names in the plural, failed; raise if they all did."""
        if not self.failures:
            return
        count, first = len(self.failures), next(iter(self.failures.values()))
        if not self.results:
            raise RuntimeError(f"All {count:,} {what} failed. The first said: {first}")
        message = f"{count:,} of {count + len(self.results):,} {what} failed, and are left out. The first said: {first}"
        warn(message)


def run(
    function: Callable[[Any], Any], items: Iterable[Any], n_jobs: int = 1, progress: bool = False, label: str = ""
) -> Outcomes:
    """Apply `function` to each item. One that raises is counted as a failure, and the others go on.

    With `n_jobs` other than 1 (-1 for every core) joblib does the work, on whichever backend is active. So that the
    results do not depend on the workers, give each item its own seed and keep no state between items.

    >>> run(lambda x: 1 / x, [2, 0, 4])
    Outcomes(results={0: 0.5, 2: 0.25}, failures={1: 'ZeroDivisionError: division by zero'})
    """
    if not isinstance(n_jobs, Integral) or isinstance(n_jobs, bool) or n_jobs == 0:
        raise ValueError(f"n_jobs must be a number of workers, or -1 for every core, not {n_jobs!r}.")
    items = list(items)
    stream = (_attempt(function, item) for item in items) if n_jobs == 1 else _in_workers(function, items, n_jobs)
    if progress:
        from tqdm.auto import tqdm

        stream = tqdm(stream, desc=label, total=len(items))
    outcomes = Outcomes({}, {})
    for at, (succeeded, value) in enumerate(stream):
        (outcomes.results if succeeded else outcomes.failures)[at] = value
    return outcomes


def _attempt(function: Callable[[Any], Any], item: Any) -> tuple[bool, Any]:
    try:
        with serial_blas():
            return True, function(item)
    except Exception as error:
        return False, f"{type(error).__name__}: {error}"


def _batch(function: Callable[[Any], Any], items: Sequence[Any]) -> list[tuple[bool, Any]]:
    return [_attempt(function, item) for item in items]


def _in_workers(function: Callable[[Any], Any], items: Sequence[Any], n_jobs: int) -> Iterator[tuple[bool, Any]]:
    import joblib

    size = max(1, len(items) // (BATCHES_PER_WORKER * joblib.effective_n_jobs(n_jobs)))
    jobs = (joblib.delayed(_batch)(function, items[start : start + size]) for start in range(0, len(items), size))
    # Shared read-only arrays would make Numba compile every kernel again.
    for batch in joblib.Parallel(n_jobs, return_as="generator", batch_size=1, max_nbytes=None)(jobs):
        yield from batch
