"""A fit of stacked traits. Its extractors and plots are functions of a fit, written in their own modules."""

from functools import cached_property
from typing import Any

import pandas as pd

import drm
from drm.estimates import Draws
from drm.quantities import Derived
from drm.results.report import Section
from drm.results.tables import choice
from gllvm import coefficients, extractors, ordination, partition, plots, report
from gllvm.covariance import Level
from gllvm.link_residual import CHOICES, LinkResidual

OTHER_NAMES = {"phylo": "phy", "phylogenetic": "phy", "animal": "phy", "B": "unit", "W": "unit_obs", "spde": "spatial"}


class Fit(drm.Fit):
    """All that a `drm.Fit` offers, and the covariances of the traits at each level.

    >>> import gllvm
    >>> plants, tree = gllvm.datasets.morphology()
    >>> formula = "traits(leaf_area:root_depth) ~ 1 + phylo_latent(species, tree = tree) + latent(1 | species)"
    >>> list(gllvm.fit(formula, plants, env={"tree": tree}).levels)
    ['phy', 'unit']
    """

    @cached_property
    def levels(self) -> dict[str, Level]:
        """The covariance terms, by the names that the extractors take as `level`.

        >>> import gllvm
        >>> plants, tree = gllvm.datasets.morphology()
        >>> fit = gllvm.fit("traits(leaf_area:root_depth) ~ 1 + latent(1 | species)", plants)
        >>> list(fit.levels)
        ['unit']
        """
        blocks = {block.name: block for block in self.estimates.description.blocks}
        return {name: Level(term, blocks[name]) for name, term in self.model.terms.items()}

    def level(self, name: str | None = None) -> Level:
        """One of `levels`, by its name or its grouping. Left unsaid, it is "unit", or else the first."""
        if not self.levels:
            raise ValueError("The model has no covariance of traits. Add a term such as latent(1 | site, d = 2).")
        if name is None:
            return self.levels.get("unit") or next(iter(self.levels.values()))
        ordinary = {each.block.grouping: own for own, each in self.levels.items() if not each.term.keyword.source}
        meant = (ordinary | OTHER_NAMES).get(name) if isinstance(name, str) and name not in self.levels else None
        return self.levels[meant if meant in self.levels else choice("level", name, self.levels)]

    def link_residual(self, which: str = "auto") -> LinkResidual:
        """The variance that each trait's family adds on the link scale, as a function of the values."""
        if choice("link_residual", which, CHOICES) not in self._link_residuals:
            model = self.model
            self._link_residuals[which] = LinkResidual(self.estimates, model.cells, model.residual.sd, which)
        return self._link_residuals[which]

    @cached_property
    def _link_residuals(self) -> dict[str, LinkResidual]:
        return {}

    @property
    def rho(self) -> Any:
        """How much of a structured term follows its source: Pagel's lambda on a tree. `confint` gives its interval.

        It is a Series by level if several terms estimate it, or if none does and several fix it.

        >>> import gllvm
        >>> plants, tree = gllvm.datasets.morphology()
        >>> formula = "traits(leaf_area:root_depth) ~ 1 + phylo_latent(species, tree = tree, rho = NULL)"
        >>> round(gllvm.fit(formula, plants, env={"tree": tree}).rho, 1)
        0.9
        """
        structured = {name: level for name, level in self.levels.items() if level.term.keyword.source}
        if not structured:
            raise AttributeError("The model has no rho: no term has a tree, pedigree, kernel or other source.")
        chosen = {name: level for name, level in structured.items() if level.block.mixture} or structured
        found = {name: level.block.rho for name, level in chosen.items()}
        found |= {name: self.estimates.estimate(chosen[name].rho).item() for name in found if found[name] is None}
        return next(iter(found.values())) if len(found) == 1 else pd.Series(found, name="rho")

    extract_sigma = extractors.extract_sigma
    extract_communality = extractors.extract_communality
    extract_correlations = extractors.extract_correlations
    extract_proportions = partition.extract_proportions
    extract_phylo_signal = partition.extract_phylo_signal
    extract_repeatability = partition.extract_repeatability
    extract_ordination = ordination.extract_ordination
    extract_loadings = ordination.extract_loadings
    extract_lv_effects = ordination.extract_lv_effects
    extract_coefficients = coefficients.extract_coefficients

    plot_correlations = plots.plot_correlations
    plot_variances = plots.plot_variances
    plot_ordination = plots.plot_ordination
    plot_curves = plots.plot_curves
    plot_tree_coefficients = plots.plot_tree_coefficients

    def extra_sections(self) -> list[Section]:
        return report.sections(self)

    def named_quantities(self) -> dict[str, Derived]:
        return super().named_quantities() | report.quantities(self)

    def posterior_variables(self, draws: Draws) -> dict[str, Any]:
        return report.posterior_variables(self, draws)
