"""From what a user wrote to a family."""

from collections.abc import Collection

from drm.errors import FormulaError, suggestion
from drm.families.base import Family
from drm.families.bivariate.gaussian import BivGaussian
from drm.families.continuous.gaussian import Gaussian

_NAMES = {"gaussian": Gaussian, "biv_gaussian": BivGaussian}


def resolve(family: object, dpars: Collection[str] = ()) -> Family:
    """The family that a name, an object, a constructor or a pair of these stands for."""
    if isinstance(family, list | tuple) and [resolve(part) for part in family] == [Gaussian()] * 2:
        return BivGaussian()
    if isinstance(family, str) and family in _NAMES:
        return _NAMES[family]()
    if isinstance(made := family() if callable(family) else family, Family):
        return made
    raise FormulaError(f"There is no family {family!r}. {suggestion(family, _NAMES)}")
