"""From formulas and data to a checked model description."""

from drm.specify.describe import describe
from drm.specify.formulas import Formulas, bf

__all__ = ["Formulas", "bf", "describe"]
