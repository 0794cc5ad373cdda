"""Two responses from any two families, tied only by the random effects that they share."""

from dataclasses import dataclass

import numpy as np

from drm.arrays import Array
from drm.errors import FormulaError
from drm.families.base import Columns, Family
from drm.families.bivariate.margins import Bivariate, own, side_by_side
from drm.families.links import Link
from drm.families.partial import log_density_where, prepare_where
from drm.lazy import jnp


@dataclass(frozen=True)
class Pair(Bivariate):
    """f(y1, y2) = f1(y1) f2(y2), given the linear predictors.

    >>> import drm
    >>> drm.families.Pair(drm.families.poisson(), drm.families.gamma()).dpars
    ('mu1', 'mu2', 'sigma2')
    """

    first: Family
    second: Family

    def __post_init__(self) -> None:
        for margin in self.margins:
            if margin.responses != 1 or margin.categorical:
                raise FormulaError(
                    f"The {margin.name} family cannot be one of a pair, which takes two families for one numeric"
                    " response each. For more responses, or for categories, use gllvm with a family for each trait."
                )

    @property
    def margins(self) -> tuple[Family, Family]:
        return self.first, self.second

    @property
    def name(self) -> str:
        return f"{self.first.name} and {self.second.name}"

    @property
    def links(self) -> dict[str, Link]:
        links = {f"{dpar}{k}": link for k, margin in self._numbered() for dpar, link in margin.links.items()}
        return {dpar: links[dpar] for dpar in self.locations} | links

    def prepare(self, y: Columns) -> dict[str, Array]:
        return self._merged(lambda margin, cells: prepare_where(~np.isnan(cells["y"]), margin, cells), y)

    def log_density(self, y: Columns, eta: Columns) -> Array:
        return sum(log_density_where(~jnp.isnan(y[f"y{k}"]), m, own(y, k), own(eta, k)) for k, m in self._numbered())

    def sample(self, rng: np.random.Generator, eta: Columns, y: Columns) -> Array:
        eta = self.broadcast(eta)
        return side_by_side(margin.sample(rng, own(eta, k), own(y, k)) for k, margin in self._numbered())
