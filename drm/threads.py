"""How many threads the BLAS gets during a fit.

NumPy and SciPy each bring a pool whose idle threads spin. On the small products that fill a fit they can cost ten
times the work, so a fit runs them on one thread, and gives the caller's threads back to large products alone.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from threadpoolctl import LibController, OpenBLASController, ThreadpoolController

LARGE = 1e10  # floating-point operations. Below this, threads that wait on a busy core lose more than they can gain

_lock = threading.Lock()
_users = {"serial": 0, "large": 0}
_allowed: list[int] = []  # the caller's own settings


@cache
def _libraries() -> list[LibController]:
    return ThreadpoolController().select(user_api="blas").lib_controllers


def _count(kind: str, change: int) -> None:
    """The setting belongs to the process, so fits in several threads share it and the last to leave restores it."""
    with _lock:
        if not any(_users.values()):
            _allowed[:] = [library.num_threads for library in _libraries()]
        _users[kind] += change
        for library, allowed in zip(_libraries(), _allowed):
            library.set_num_threads(1 if _users["serial"] and not _users["large"] else allowed)
        OpenBLASController.clear_controlling_thread()  # or the settings of every other thread would be ignored


@contextmanager
def serial_blas() -> Iterator[None]:
    _count("serial", 1)
    try:
        yield
    finally:
        _count("serial", -1)


@contextmanager
def blas_for(operations: float) -> Iterator[None]:
    if operations > LARGE:
        _count("large", 1)
    try:
        yield
    finally:
        if operations > LARGE:
            _count("large", -1)
