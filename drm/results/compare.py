"""Several fits of one model side by side, with the places where they disagree."""

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy import special

from drm.arrays import Array
from drm.effects.block import Block
from drm.effects.parameters import Values
from drm.estimates import Summary
from drm.plots.axes import plain, pyplot
from drm.results.fit import Fit
from drm.results.report import Report, Section, number
from drm.results.tables import checked_prob

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SHIFT = 0.5  # a difference between estimates that counts, in standard errors of the reference
STRETCH = 1.5  # a ratio between the widths of intervals that counts
MOST_PAIRED = 12  # traits for which each covariance that latent factors imply is compared
MOST_PLOTTED = 24


class Comparison:
    """`table` has a row for each parameter and fit. `disagrees` is how it departs from the fit named `reference`."""

    def __init__(self, table: pd.DataFrame, reference: str, prob: float) -> None:
        self.table, self.reference, self.prob = table, reference, prob

    @property
    def disagreements(self) -> list[str]:
        """The parameters on which some fit departs from the reference."""
        return list(dict.fromkeys(self.table.parameter[self.table.disagrees != ""]))

    def _report(self) -> Report:
        rows: dict[str, dict[str, str]] = {}
        for parameter, fit, estimate, _, lower, upper, disagrees in self.table.itertuples(index=False):
            text = f"{number(estimate)} ({number(lower)}, {number(upper)}){' *' if disagrees else ''}"
            rows.setdefault(parameter, {})[fit] = text
        shown = pd.DataFrame.from_dict(rows, orient="index").fillna("")
        remark = (
            f"* departs from {self.reference}: the estimate by over {SHIFT:g} standard errors, or the width of the "
            f"interval by a factor over {STRETCH:g}."
        )
        title = f"Estimates with {100 * self.prob:g}% intervals"
        return Report([Section(title, shown, [remark if self.disagreements else "The fits agree."])])

    def __repr__(self) -> str:
        return repr(self._report())

    def _repr_html_(self) -> str:
        return self._report()._repr_html_()

    def plot(self, parameters: list[str] | None = None) -> "Figure":
        """A row for each parameter, on its own scale, shaded where the fits disagree.

        By default it shows all of them or, if they are many, those that disagree first.
        """
        every, fits = list(dict.fromkeys(self.table.parameter)), list(dict.fromkeys(self.table.fit))
        if unknown := set(parameters or ()) - set(every):
            raise ValueError(f"There is no parameter '{min(unknown)}'. They are listed in .table.")
        first = list(dict.fromkeys([*self.disagreements, *every]))[:MOST_PLOTTED]
        shown = parameters or [name for name in every if name in first]
        size = 7, 0.5 + len(shown) * (0.35 + 0.13 * len(fits))
        figure, axes = pyplot().subplots(len(shown), figsize=size, layout="constrained", squeeze=False)
        handles = {}
        for ax, name in zip(axes[:, 0], shown):
            for row in self.table[self.table.parameter == name].itertuples():
                at = fits.index(row.fit)
                ax.hlines(-at, row.lower, row.upper, color=f"C{at}")
                (handles[plain(row.fit)],) = ax.plot(row.estimate, -at, "o", color=f"C{at}", markersize=4)
            ax.set(
                yticks=[], ylim=(0.3 - len(fits), 0.7), facecolor="#fdeee0" if name in self.disagreements else "none"
            )
            ax.set_ylabel(plain(name), rotation=0, ha="right", va="center")
            ax.tick_params(labelsize="small")
            ax.spines[["top", "right", "left"]].set_visible(False)
        title = f"{100 * self.prob:g}% intervals, shaded where the fits disagree"
        figure.legend(handles.values(), handles, loc="outside upper right", ncols=len(fits), frameon=False, title=title)
        return figure


def compare_fits(prob: float = 0.95, **fits: Fit) -> Comparison:
    """Estimates and intervals of every parameter under each fit. Fits are judged against NUTS, or else the first.

    >>> import drm
    >>> model = drm.Model("body_mass_g ~ sex + (1 | species)", drm.datasets.penguins())
    >>> compare_fits(ml=model.fit("ml"), reml=model.fit("reml")).table.shape
    (8, 7)
    """
    if isinstance(prob, Fit) or len(fits) < 2 or not all(isinstance(fit, Fit) for fit in fits.values()):
        raise TypeError("Give two or more fits, each by a name, as in compare_fits(ml=first, nuts=second).")
    prob = checked_prob(prob)
    reference = next((name for name, fit in fits.items() if fit.method == "nuts"), next(iter(fits)))
    rows = [(label, name, *numbers) for name, fit in fits.items() for label, numbers in _summaries(fit, prob)]
    table = pd.DataFrame(rows, columns=["parameter", "fit", *Summary._fields])
    table = table.iloc[np.argsort(pd.factorize(table.parameter)[0], kind="stable")].reset_index(drop=True)

    against = table[table.fit == reference].set_index("parameter").reindex(table.parameter).reset_index()
    width = against.upper - against.lower
    moved = (table.estimate - against.estimate).abs() > SHIFT * width / (2 * special.ndtri((1 + prob) / 2))
    ratio = (table.upper - table.lower) / width
    stretched = (width > 0) & ~ratio.between(1 / STRETCH, STRETCH)
    table["disagrees"] = np.array(["", "estimate", "interval", "estimate and interval"])[moved + 2 * stretched]
    return Comparison(table, reference, prob)


def _summaries(fit: Fit, prob: float) -> Iterator[tuple[str, tuple[float, ...]]]:
    estimates, description = fit.estimates, fit.estimates.description
    for name, (function, labels, support, basic, *_) in fit.named_quantities().items():
        if basic:
            direct = name.startswith("b_") and name in description.coordinates.parameters
            summary = estimates.coefficients([name], prob) if direct else estimates.summarise(function, prob, support)
            yield from zip((f"{name}[{label}]" if label else name for label in labels), zip(*summary))
    for block in description.blocks:
        if block.low_rank and len(block.members) <= MOST_PAIRED:
            i, j = np.triu_indices(len(block.members), 1)
            summary = estimates.summarise(partial(_covariances, block, i, j), prob)
            yield from zip(
                (f"Sigma_{block.name}[{block.labels[a]}, {block.labels[b]}]" for a, b in zip(i, j)), zip(*summary)
            )


def _covariances(block: Block, i: Any, j: Any, values: Values) -> Array:
    return block.covariance(values)[..., 0, i, j]
