"""Which of several models the data favour: likelihood-ratio tests that know of boundaries, and tables of AIC."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy import sparse, special

from drm import parallel
from drm.arrays import Floats
from drm.description import Description, Response
from drm.effects.block import Block
from drm.errors import warn
from drm.families import Family
from drm.formula import Design
from drm.laplace.fitting import integrated_dpars
from drm.quantities import estimated_blocks
from drm.results.bootstrap import Refitter
from drm.results.rows import Rows
from drm.results.simulation import checked_count, observed
from drm.results.tables import choice
from drm.sources import Independent
from drm.sources.phylogeny import Brownian, OrnsteinUhlenbeck

if TYPE_CHECKING:
    from drm.results.fit import Fit

# A family, and those that have it as a limit (True) or as an ordinary special case (False).
WITHIN = {
    "poisson": {"nbinom1": True, "nbinom2": True},
    "binomial": {"beta_binomial": True},
    "gaussian": {"student": True, "skew_normal": False},
    "biv_gaussian": {"biv_student": True},
}


def _by_row(description: Description, of: Callable[[Response], object]) -> np.ndarray:
    found = np.empty(description.size, object)
    for response in description.responses:
        found[response.rows] = of(response)
    return found


def _cells(fit: "Fit") -> Floats:
    """Each row's responses, trials and weight, in an order that does not depend on the data's."""
    rows = Rows(fit, effects="population")
    trials = _by_row(rows.description, lambda r: sum(y for key, y in r.y.items() if key.startswith("trials")))
    cells = np.column_stack([observed(rows), trials.astype(float), rows.description.weights])
    labels = pd.util.hash_pandas_object(rows.index).to_numpy()
    return np.column_stack([labels % 2**50, cells])


def _require_comparable(fits: Mapping[str, "Fit"]) -> None:
    (first, reference), *others = fits.items()
    for name, fit in fits.items():
        if fit.method == "nuts":
            raise ValueError(f"'{name}' was sampled, so it has no maximum. Compare such fits by loo(), or refit('ml').")
        if not fit.converged:
            warn(f"'{name}' did not converge, so its log-likelihood is not a maximum.")
    own, description = _cells(reference), reference.estimates.description
    for name, fit in others:
        pair, cells, other = f"'{first}' and '{name}'", _cells(fit), fit.estimates.description
        if fit.method != reference.method or fit.estimates.options != reference.estimates.options:  # type: ignore[attr-defined]
            raise ValueError(f"{pair} were fitted by different methods. Give both one, as in fit.refit(method='ml').")
        if fit.nobs != reference.nobs or not np.array_equal(np.sort(cells[:, 0]), np.sort(own[:, 0])):
            raise ValueError(
                f"{pair} were fitted to different rows ({reference.nobs:,} and {fit.nobs:,}), so their likelihoods "
                "cannot be compared. Drop the rows that either lacks, and fit both again."
            )
        if not np.array_equal(own[np.lexsort(own.T)], cells[np.lexsort(cells.T)], equal_nan=True):
            raise ValueError(
                f"{pair} have different responses or weights, so their likelihoods cannot be compared. In place of "
                "log(y), give y itself the family 'lognormal'."
            )
        if len({_by_row(each, lambda r: r.family.discrete).sum() for each in (description, other)}) > 1:
            raise ValueError(f"One of {pair} gives probabilities and the other densities, which cannot be compared.")
        if fit.method == "reml" and not _same_columns(description, other):
            raise ValueError(
                f"{pair} are REML fits with different fixed effects, so their likelihoods are of different data. "
                "Compare them by ML, as in fit.refit(method='ml')."
            )


def _same_columns(first: Description, second: Description) -> bool:
    """Whether REML integrated over the same columns, whose scale is part of its likelihood."""
    found = []
    for description in (first, second):
        designs = {dpar: description.regressions[dpar].design for dpar in integrated_dpars(description)}
        sums = {d: [np.sort((x.sparse() ** k).sum(axis=0)) for k in (1, 2, 3)] for d, x in designs.items()}
        names = {d: sorted(sorted(n.split(":")) for n in description.regressions[d].parameter.labels) for d in designs}
        found.append((names, np.concatenate([np.empty(0), *(x for dpar in sorted(sums) for x in sums[dpar])])))
    return found[0][0] == found[1][0] and np.allclose(found[0][1], found[1][1], rtol=1e-9, atol=1e-6)


def aic_table(*fits: "Fit", by: str = "aic", **named: "Fit") -> pd.DataFrame:
    """Fits ranked `by` "aic", "aicc" or "bic", with the difference from the best and the weight that follows from it.

    >>> import drm
    >>> birds = drm.datasets.penguins().dropna()
    >>> drm.aic_table(null=drm.fit("body_mass_g ~ 1", birds), sex=drm.fit("body_mass_g ~ sex", birds)).index.tolist()
    ['sex', 'null']
    """
    titles = ["; ".join(fit.model.formulas.texts) for fit in fits]
    titles = [f"{at + 1}: {title}" for at, title in enumerate(titles)] if len(set(titles)) < len(titles) else titles
    if not (every := dict(zip(titles, fits)) | named):
        raise ValueError("Give the fits to compare, as in aic_table(small=first, large=second).")
    _require_comparable(every)
    if any(fit.method == "map" for fit in every.values()):
        warn("Under MAP the log-likelihood is not a maximum, so these criteria are rough.")
    table = pd.DataFrame(
        [(f.df, f.loglik, f.aic, f.aicc, f.bic) for f in every.values()], pd.Index(every, name="model")
    )
    table.columns = pd.Index(["df", "loglik", "aic", "aicc", "bic"])
    delta = table[choice("by", by, ("aic", "aicc", "bic"))] - table[by].min()
    return table.assign(delta=delta, weight=special.softmax(-delta / 2)).sort_values("delta", kind="stable")


def _spans(large: Sequence[Design], small: Sequence[Design], shift: Floats | float = 0.0) -> bool:
    """Whether a mixture of all the columns of `small`, plus `shift`, lies among the columns of `large`."""
    x = sparse.hstack([design.sparse() for design in large], "csr")
    x = x @ sparse.diags_array(1 / np.sqrt((x**2).sum(axis=0).clip(1e-300)))
    target: Any = shift + sum(d.sparse() @ (2 + np.cos(np.arange(d.columns) ** 2.0)) for d in small)
    left = target - x @ np.linalg.lstsq((x.T @ x).toarray(), x.T @ target)[0]
    return bool(left @ left <= 1e-10 * (target @ target) + 1e-20 * np.sum(np.square(shift)))


class Nesting:
    """How one model lies within another: what it holds at a boundary, and what leaves chi-squared no guide at all."""

    def __init__(self, small: Description, large: Description) -> None:
        self.small, self.large = small, large
        self.boundaries = 0
        self.irregular: list[str] = []
        self.faults = [*self._families(), *self._fixed(), *self._random()]

    def _families(self) -> Iterator[str]:
        pairs = zip(*(_by_row(each, lambda r: r.family) for each in (self.small, self.large)))
        for inner, outer in dict.fromkeys(pairs):
            for a, b in zip(*(getattr(f, "margins", ()) if "and" in f.name.split() else [f] for f in (inner, outer))):
                if (limits := _limits(a, b)) is None:
                    yield f"the {a.name} family is no special case of {b.name}"
                for dpar in limits or ():
                    regression = self.large.regressions.get(dpar)
                    self.boundaries += 1
                    if regression and regression.parameter.size > 1:
                        self.irregular.append(f"the formula for {dpar} has no meaning in the smaller model")

    def _fixed(self) -> Iterator[str]:
        for label, inner in self.small.all_regressions.items():
            outer = self.large.all_regressions.get(label)
            if outer is None or not outer.parameter.size:
                replaced = label == "sigma" and "variance" in self.large.dpars  # by a term's diagonal
                if inner.parameter.size and not replaced:
                    yield f"only the smaller has a formula for {label}"
                continue
            ordinal = label == "mu" and any(response.cutpoints for response in self.large.responses)
            columns = [outer.working, *[_ones(self.large.size)] * ordinal]
            if not _spans(columns, [inner.working], inner.design.offset - outer.design.offset):
                yield f"the smaller has a term or offset in {label} that the larger lacks"
        for dpar in self.small.constants.keys() & self.large.regressions.keys():
            location = self.small.units.get(dpar.replace("sigma", "mu"))
            at_zero = dpar.startswith("sigma") and self.small.constants[dpar] < np.log(1e-4 * np.max(location))  # type: ignore[arg-type]
            self.boundaries += bool(at_zero)

    def _random(self) -> Iterator[str]:
        left = list(estimated_blocks(self.small))
        for outer in sorted(estimated_blocks(self.large), key=lambda block: block.rho is None):
            alike = [b for b in left if set(b.group) == set(outer.group) and _source_within(b, outer)]
            inner = min(alike, key=lambda b: type(b.source) is not type(outer.source), default=None)
            left = [block for block in left if block is not inner]
            self.boundaries += max(0, len(outer.members) - (len(inner.members) if inner else 0))
            if outer.low_rank and outer.low_rank.rank != (inner.low_rank.rank if inner and inner.low_rank else 0):
                self.irregular.append("they differ in the number of latent factors")
            if inner is None:
                if outer.shape or outer.mixture or outer.regressions:
                    self.irregular.append(f"the parameters of {outer.grouping} have no meaning in the smaller model")
                continue
            self.boundaries += outer.rho is None and (inner.rho in (0, 1))
            self.boundaries += isinstance(inner.source, Brownian) and isinstance(outer.source, OrnsteinUhlenbeck)
            if _splits(inner, outer):
                yield f"only the smaller lets those effects of {inner.grouping} be correlated"
            for dpar in dict.fromkeys(member.dpar for member in inner.members):
                own, all_ = ([i.design for i in b.working_incidences if i.dpar == dpar] for b in (inner, outer))
                if not (all_ and _spans(all_, own)):
                    yield f"the smaller has an effect of {inner.grouping} on {dpar} that the larger lacks"
        yield from (f"only the smaller has that random effect of {block.grouping}" for block in left)


def _ones(size: int) -> Design:
    return Design(np.zeros((size, 1), np.int32), np.ones((size, 1)), 1, np.zeros(size))


def _splits(inner: Block, outer: Block) -> bool:
    """Whether members that are correlated in `inner` are independent in `outer`."""

    def sets(block: Block) -> dict[tuple[str, str], int]:
        covariance, members = block.covariances[0], range(len(block.members))
        together = [members] if block.low_rank else getattr(covariance, "sets", [[m] for m in members])
        return {block.members[m][:2]: at for at, own in enumerate(together) for m in own}

    small, large = sets(inner), sets(outer)
    pairs = {(at, large[member]) for member, at in small.items() if member in large}
    return len(pairs) > len({at for at, _ in pairs})


def _source_within(inner: Block, outer: Block) -> bool:
    if isinstance(inner.source, Independent) and outer.rho is None:
        return True
    kinds = type(inner.source), type(outer.source)
    return (kinds[0] is kinds[1] or kinds == (Brownian, OrnsteinUhlenbeck)) and outer.rho in (None, inner.rho)


def _limits(inner: Family, outer: Family) -> list[str] | None:
    """The dpars that `outer` must take to a limit to become `inner`; None if it never does."""
    names = [family.name.replace("_by_variance", "") for family in (inner, outer)]
    links = [[family.links[dpar] for dpar in family.locations] for family in (inner, outer)]
    if "zi" in outer.dpars and "zi" not in inner.dpars:
        limits = _limits(inner, outer.base)  # type: ignore[attr-defined]
        return None if limits is None else [*limits, "zi"]
    if hasattr(inner, "base") and type(inner) is type(outer):
        return _limits(inner.base, outer.base)  # type: ignore[attr-defined]
    if links[0] != links[1] or (names[0] != names[1] and names[1] not in WITHIN.get(names[0], {})):
        return None
    return [] if names[0] == names[1] or not WITHIN[names[0]][names[1]] else [outer.dpars[-1]]


def _simulated_statistic(small: Refitter, large: Refitter, seed: np.random.SeedSequence) -> float:
    y = small.simulate(seed)
    return 2 * (large.climb(y).loglik - small.climb(y).loglik)


def lrt(
    first: "Fit",
    second: "Fit",
    method: str = "chisq",
    n: int = 1000,
    seed: int | None = 0,
    n_jobs: int = 1,
    progress: bool = False,
) -> pd.Series:
    """The likelihood-ratio test of two nested fits, in either order.

    Where the smaller holds a variance at 0, or another parameter at a limit, the statistic is referred to an equal
    mixture of chi-squared on df - 1 and df. That is right for one such parameter, and conservative for more.
    method="bootstrap" simulates `n` statistics from the smaller fit instead, which suits few groups and latent factors.

    >>> import drm
    >>> birds = drm.datasets.penguins()
    >>> small, large = drm.fit("body_mass_g ~ species", birds), drm.fit("body_mass_g ~ species + (1 | year)", birds)
    >>> drm.lrt(small, large)["reference"]
    '50:50 mixture of chi-squared on 0 and 1 df'
    """
    choice("method", method, ("chisq", "bootstrap"))
    _require_comparable({"first": first, "second": second})
    if first.method == "map":
        raise ValueError("Under MAP the log-likelihood is not a maximum. Test after fit.refit(method='ml').")
    if not np.array_equal(_cells(first), _cells(second), equal_nan=True):
        raise ValueError("The two fits have their rows in different orders. Fit both to one table.")
    small, large = sorted((first, second), key=lambda fit: fit.df)
    nesting, df = Nesting(small.estimates.description, large.estimates.description), large.df - small.df
    if faults := nesting.faults or ["they have equally many parameters"] * (not df):
        raise ValueError(f"The models are not nested: {faults[0]}. Compare them with drm.aic_table().")
    statistic = 2 * (large.loglik - small.loglik)
    if statistic < -0.01:
        raise ValueError(
            f"The larger model's log-likelihood is {-statistic / 2:.3g} lower. Either the models are not nested, or "
            "it has missed its maximum: fit it again with start=the_smaller_fit or more `starts`."
        )
    statistic = statistic if statistic > 1e-6 else 0.0
    if method == "bootstrap":
        seeds = np.random.SeedSequence(seed).spawn(checked_count("n", n))
        job = partial(_simulated_statistic, Refitter(small), Refitter(large))
        (outcomes := parallel.run(job, seeds, n_jobs, progress, "Bootstrap")).report("bootstrap replicates")
        null = np.array(list(outcomes.results.values())).clip(0)
        p, reference = (1 + np.sum(null >= statistic)) / (1 + len(null)), f"{len(null):,} bootstrap replicates"
    elif nesting.irregular:
        raise ValueError(f"Chi-squared does not apply, as {nesting.irregular[0]}. Use method='bootstrap'.")
    elif nesting.boundaries:
        p = (special.chdtrc(df, statistic) + (special.chdtrc(df - 1, statistic) if df > 1 else not statistic)) / 2
        reference = f"50:50 mixture of chi-squared on {df - 1} and {df} df" + ", conservative" * (
            nesting.boundaries > 1
        )
    else:
        p, reference = special.chdtrc(df, statistic), f"chi-squared on {df} df"
    return pd.Series({"statistic": statistic, "df": df, "p_value": float(p), "reference": reference}, name="LRT")
