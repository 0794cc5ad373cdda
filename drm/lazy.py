"""JAX, imported when first used. A fit whose densities are already compiled never needs it, and saves a second."""

from collections.abc import Callable
from functools import cache, wraps
from importlib import import_module
from typing import Any


class _Deferred:
    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # tools that inspect a module's globals must not start the import
            raise AttributeError(name)
        return getattr(import_module(self.__name__), name)


jax: Any = _Deferred("jax")
jnp: Any = _Deferred("jax.numpy")


def custom_jvp(rule: Callable[..., Any], static: tuple[int, ...] = ()) -> Callable[..., Callable[..., Any]]:
    """`jax.custom_jvp` with its `rule`, as a decorator that waits for the first call."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @cache
        def defined() -> Any:
            custom = jax.custom_jvp(function, nondiff_argnums=static)
            custom.defjvp(rule)
            return custom

        return wraps(function)(lambda *arguments: defined()(*arguments))

    return decorate
