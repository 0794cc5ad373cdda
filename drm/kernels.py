"""The one way that loops are compiled with Numba."""

from collections.abc import Callable
from typing import Any

import numba

# Reassociation lets sums vectorise. Infinities and NaN keep their meaning, as failed steps are detected by them.
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "fastmath": {"reassoc", "contract"}}


def kernel(function: Callable[..., Any], cache: bool = True) -> Callable[..., Any]:
    """Compile `function` on first use, and keep it on disk wherever Numba finds a writable folder."""
    try:
        return numba.njit(cache=cache, **_OPTIONS)(function)
    except RuntimeError:
        return numba.njit(**_OPTIONS)(function)


inlined = numba.njit(inline="always", **_OPTIONS)
