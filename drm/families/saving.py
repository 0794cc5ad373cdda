"""Families as plain JSON data, for saved fits."""

from collections.abc import Iterator
from typing import Any

from drm.errors import FormulaError
from drm.families.base import Family


def describe(family: Family) -> dict[str, Any]:
    """A JSON form of the family. A user's own class is only named, with its settings as text."""
    if family._definition:
        return {"custom": type(family).__name__, "settings": repr(vars(family))}
    settings = {key: describe(v) if isinstance(v, Family) else v for key, v in vars(family).items()}
    return {"class": type(family).__name__} | {
        key: list(v) if isinstance(v, tuple) else v for key, v in settings.items()
    }


def restore(description: dict[str, Any], custom: object = None) -> Family:
    """The inverse of `describe`. `custom` supplies a user's own family: as an object, a class, or within a pair."""
    if "custom" in description:
        for family in _parts(custom):
            if describe(family) == description:
                return family
        raise FormulaError(
            f"This fit uses your own family {description['custom']}, with the settings {description['settings']},"
            " whose code is not saved with it. Pass that family when you load the fit."
        )
    classes = {cls.__name__: cls for cls in _builtin(Family)}
    settings: dict[str, Any] = {key: restore(v, custom) if isinstance(v, dict) else v for key, v in description.items()}
    if (name := settings.pop("class")) not in classes:
        raise FormulaError(f"This fit uses a family, {name}, that this version of drm does not have.")
    return classes[name](**{key: tuple(v) if isinstance(v, list) else v for key, v in settings.items()})


def _builtin(cls: type[Any]) -> Iterator[type[Family]]:
    for subclass in cls.__subclasses__():
        if not vars(subclass)["_definition"]:
            yield subclass
            yield from _builtin(subclass)


def _parts(given: object) -> Iterator[Family]:
    if isinstance(given, type) and issubclass(given, Family):
        given = given()
    if isinstance(given, Family):
        yield given
        given = vars(given)
    if isinstance(given, dict | list | tuple):
        for part in given.values() if isinstance(given, dict) else given:
            yield from _parts(part)
