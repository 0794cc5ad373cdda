"""Each trait's own regression on the predictors of the rows, whichever terms of the model make it up."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from scipy import linalg

from drm.arrays import Floats, Ints
from drm.effects.block import Block, Incidence
from drm.effects.regression import Coder
from drm.formula import Coding, Factor, Table, Terms
from drm.results import uncertainty
from drm.results.rows import Rows
from drm.results.tables import choice
from gllvm.coding import ByTrait
from gllvm.intervals import Intervals

if TYPE_CHECKING:
    from gllvm.results import Fit


@dataclass(frozen=True, eq=False)
class Curves:
    """One dpar's linear predictor for each trait, without the effects of sites, individuals and other rows."""

    fit: "Fit"
    dpar: str

    @classmethod
    def of(cls, fit: "Fit", dpar: str | None) -> "Curves":
        dpars = fit.estimates.description.regressions
        return cls(fit, next(iter(dpars)) if dpar is None else choice("dpar", dpar, dpars))

    @cached_property
    def traits(self) -> Ints:
        """Those that have the dpar, and estimate it."""
        fixed = ~np.isnan(self.fit.model.residual.sd) & (self.dpar == "sigma")
        return np.flatnonzero(self.fit.model.cells.having(self.dpar) & ~fixed)

    @cached_property
    def labels(self) -> pd.Index:
        return pd.Index(self.fit.model.traits, name="trait")[self.traits]

    @cached_property
    def random(self) -> list[tuple[Block, Incidence]]:
        """The coefficients that vary over the traits."""
        blocks = [block for block in self.fit.estimates.description.blocks if block.group == (self.fit.stratum,)]
        return [(block, each) for block in blocks for each in block.incidences if each.dpar == self.dpar]

    @cached_property
    def ordinations(self) -> list[tuple[Block, Incidence]]:
        """The factors that have predictors, and through them give each trait slopes."""
        blocks = [block for block in self.fit.estimates.description.blocks if block.trend]
        return [(block, each) for block in blocks for each in block.incidences if each.dpar == self.dpar]

    @cached_property
    def written(self) -> list[Terms]:
        coders = [self.fit.estimates.description.regressions[self.dpar].coding]
        found = [_terms(coder) for coder in (*coders, *(each.coding for _, each in self.random))]
        for block, each in self.ordinations:
            own, lv = _terms(each.coding), self.fit.model.terms[block.name].keyword.lv
            found.append(Terms(False, fixed=tuple(a + b for a in own.with_intercept for b in lv.fixed)))
        return found

    @cached_property
    def columns(self) -> tuple[str, ...]:
        """All that the predictor reads."""
        cells = self.fit.model.cells
        return cells.table.used([cells.trait, *(variable for terms in self.written for variable in terms.variables)])

    @cached_property
    def of_traits(self) -> list[str]:
        """The columns that describe the traits rather than the rows."""
        return [name for name in self.columns if describes_traits(self.fit, name)]

    def cells(self, rows: Ints) -> Table:
        """Every trait at each of these rows of the fitted cells, with the rows varying fastest."""
        cells = self.fit.model.cells
        first = np.repeat([cells.rows[t][0] for t in self.traits], len(rows))
        own = {name: cells.table.column(name).take(first) for name in self.of_traits}
        return cells.table.take(np.tile(rows, len(self.traits))).with_columns(**own)

    def rows(self, table: Table, deviations: bool = True) -> Rows:
        """The model on these cells, with or without each trait's random `deviations`."""
        return Rows(self.fit, table, [block.name for block, _ in self.random if deviations], [self.dpar])

    def along(self, table: Table, deviations: bool = True) -> Floats:
        """The fitted predictor on cells that `cells` made, shaped (traits, rows)."""
        eta = uncertainty.central_predictors(self.fit.estimates, self.rows(table, deviations))
        return eta[self.dpar].reshape(len(self.traits), -1)

    @cached_property
    def coding(self) -> Coding:
        """The model as one trait sees it: every term, without the variables that describe traits."""
        table, own = self.fit.model.cells.table, set(self.of_traits)
        terms = [term for each in self.written for term in each.with_intercept]
        rest = [tuple(v for v in term if not set(table.used([v])) <= own) for term in terms]
        return Coding.learn(Terms(() in rest, fixed=tuple(filter(None, rest))), table)


def _terms(coder: Coder | None) -> Terms:
    inner = coder.coding if isinstance(coder, ByTrait) else coder
    assert isinstance(inner, Coding)
    return inner.terms


def describes_traits(fit: "Fit", name: str) -> bool:
    """Whether a column of the cells has one value for each trait."""
    cells = fit.model.cells
    column = cells.table.column(name)
    values = column.codes if isinstance(column, Factor) else column
    return bool(np.array_equal(values, values[[rows[0] for rows in cells.rows]][cells.code]))


def extract_coefficients(fit: "Fit", dpar: str | None = None, prob: float = 0.95) -> pd.DataFrame:
    """Each trait's own intercept and slopes, with errors and intervals.

    They add up its fixed coefficients, those of its group in `column_data`, its random deviations from a `*_coef`
    term, and what `lv =` passes on through its loadings. The errors allow for all of these together.

    >>> import gllvm
    >>> sites, species, tree = gllvm.datasets.community()
    >>> formula = "traits(starts_with('plant')) ~ 0 + pathway + latitude:pathway + column_coef(1 + latitude | trait)"
    >>> fit = gllvm.fit(formula, sites, column_data=species)
    >>> fit.extract_coefficients().loc[:1, ["trait", "term"]].values.tolist()
    [['plant_001', 'Intercept'], ['plant_001', 'latitude']]
    """
    curves, intervals = Curves.of(fit, dpar), Intervals.read(fit, True, None, prob, {})
    coding = curves.coding
    if not coding.names:
        raise ValueError(f"The formula for {curves.dpar} has no coefficients.")
    design = coding.design(fit.model.cells.table).dense()
    design /= np.linalg.norm(design, axis=0)
    # A random slope on x adds nothing to the columns of poly(x, 2), and is expressed in them.
    kept = np.flatnonzero(np.abs(np.linalg.qr(design, mode="r").diagonal()) > 1e-9)
    # A trait's predictor is linear in these columns, so its values at a few rows that span them give its coefficients.
    table = curves.cells(linalg.qr(design[:, kept].T, mode="r", pivoting=True)[1][: len(kept)])
    rows, spanning = curves.rows(table), coding.design(table).dense()[:, kept]
    solver = linalg.block_diag(*np.linalg.inv(spanning.reshape(-1, len(kept), len(kept))))
    offset = rows.regressions[curves.dpar].design.offset
    target = uncertainty.Target(lambda values, eta: (eta[curves.dpar] - offset)[..., None])
    summary = uncertainty.summarise(fit.estimates, rows, target, prob, solver)
    return intervals.matrix(curves.labels, pd.Index(coding.names, name="term")[kept], summary)
