"""Each trait's variance, split between the levels: proportions, phylogenetic signal and repeatability."""

from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from drm.arrays import Floats
from drm.effects.block import Block
from drm.effects.parameters import Values
from drm.errors import listing, warn
from drm.estimates import Quantity
from drm.quantities import constant_sds, estimated_blocks, sds_of
from drm.results.tables import choice, titled
from gllvm.covariance import Level
from gllvm.intervals import Intervals, Method, flat

if TYPE_CHECKING:
    from gllvm.results import Fit

type Components = dict[str, Quantity]  # variances, each over the traits' locations


def located(fit: "Fit") -> list[Level]:
    """The levels that shift the traits' locations."""
    if not (levels := [level for level in fit.levels.values() if len(level.intercepts)]):
        raise ValueError("The model has no variance to split. Add an indep(), dep() or latent() term on the rows.")
    return levels


def locations(fit: "Fit") -> pd.Index:
    """The traits, with an entry for each contrast of a multinomial one."""
    level = located(fit)[0]
    return level.labels[level.intercepts]


def _variance(level: Level, part: Quantity, scale: float, related: bool | None, values: Values) -> Floats:
    """K_rho = rho K + (1 - rho) diag(K), so rho of a term's variance follows its source and the rest does not."""
    share = 1.0 if related is None else level.rho(values) if related else 1 - level.rho(values)
    return part(values)[..., level.intercepts] * scale * share


def _parts(fit: "Fit", level: Level, related: bool | None = None) -> Components:
    parts = {"shared": level.shared_variances} if level.has_shared else {}
    parts |= {"unique": level.unique} if level.has_unique else {}
    scale = level.source_variance(fit.estimates.values)
    return {name: partial(_variance, level, part, scale, related) for name, part in parts.items()}


def _link_residual(fit: "Fit", link_residual: str) -> Components:
    level, variances = located(fit)[0], fit.link_residual(link_residual)
    traits = level.term.traits[level.intercepts]
    return {"link_residual": lambda values: variances(values)[..., traits]} if variances.variance.any() else {}


def _ordinary(fit: "Fit", block: Block) -> Components:
    """The intercept of a bar, which adds the same variance to every trait that it reaches."""
    level, members = located(fit)[0], [block.members[at][:2] for at in constant_sds(block)]
    dpars = [level.term.effects[at].dpar for at in level.intercepts]
    reach = np.array([[member == (dpar, "Intercept") for dpar in dpars] for member in members], float)
    if not reach.any() or block.group == (fit.stratum,):
        return {}
    return {f"group_{block.name}": lambda values: sds_of(block, values) ** 2 @ reach}


def components(fit: "Fit", link_residual: str) -> Components:
    found: Components = {}
    for level in located(fit):
        for related in (None,) if level.block.rho == 1 else (True, False):
            ending = level.block.name + "_unrelated" * (related is False)
            found |= {f"{part}_{ending}": each for part, each in _parts(fit, level, related).items()}
    if link_residual == "full":
        for block in estimated_blocks(fit.estimates.description):
            found |= {} if block.name in fit.levels else _ordinary(fit, block)
    return found | _link_residual(fit, link_residual)


def _sum(parts: Iterable[Quantity], size: int) -> Quantity:
    kept = list(parts)
    return lambda values: sum((part(values) for part in kept), np.zeros(size))


def _stacked(parts: Components, values: Values) -> Floats:
    """Shaped (..., traits, components)."""
    return np.stack(np.broadcast_arrays(*(part(values) for part in parts.values())), axis=-1)


def shares(parts: Components, values: Values) -> Floats:
    variances = _stacked(parts, values)
    return variances / variances.sum(-1, keepdims=True)


def extract_proportions(
    fit: "Fit",
    link_residual: str = "auto",
    format: str = "long",
    *,
    conf_int: bool = False,
    method: Method = None,
    prob: float = 0.95,
    **options: Any,
) -> pd.DataFrame:
    """Each trait's `variance` and `proportion` in the shared and unique part of every level, and the link residual.

    `link_residual="full"` counts the Gaussian sigma^2 and the intercepts of ordinary bars too. `format="wide"` gives a
    row of proportions for each trait.

    >>> import gllvm
    >>> plants = gllvm.datasets.morphology().plants
    >>> fit = gllvm.fit("traits(leaf_area:root_depth) ~ 1 + latent(1 | species, d = 1)", plants)
    >>> list(fit.extract_proportions(format="wide"))
    ['shared_unit', 'unique_unit', 'total_variance']
    """
    intervals, parts = Intervals.read(fit, conf_int, method, prob, options), components(fit, link_residual)
    traits = locations(fit)
    if choice("format", format, ("long", "wide")) == "wide":
        if intervals.method:
            raise ValueError("Intervals come with format='long', which has a row for each proportion.")
        return _wide(intervals, traits, parts, "total_variance")
    variance = fit.estimates.estimate(lambda values: flat(_stacked(parts, values)))
    summary = intervals.of(lambda values: flat(shares(parts, values)), "proportion")
    labels = {"trait": traits.repeat(len(parts)), "component": np.tile(list(parts), len(traits))}
    table = pd.DataFrame({**labels, "variance": variance, "proportion": summary.estimate})
    if intervals.method is None:
        return table
    return titled(table.assign(lower=summary.lower, upper=summary.upper), intervals.method, prob)


def _wide(intervals: Intervals, traits: pd.Index, parts: Components, total: str) -> pd.DataFrame:
    summary = intervals.of(lambda values: flat(shares(parts, values)), "proportion")
    table = intervals.matrix(traits, pd.Index(list(parts), name="component"), summary)
    if intervals.method is None:
        table[total] = intervals.of(_sum(parts.values(), len(traits))).estimate
    return table


def signal_components(fit: "Fit", link_residual: str) -> Components:
    related = [level for level in located(fit) if level.term.keyword.source in ("phylo", "animal")]
    if not related:
        raise ValueError(
            "The model has no phylo_ or animal_ term on the rows, so it has no phylogenetic signal to report. For a "
            "tree on the response columns, as in phylo_coef(), read fit.rho."
        )
    ordinary = [
        level
        for level in located(fit)
        if not level.term.keyword.source and set(level.block.group) == set(related[0].block.group)
    ]
    unrelated = [_parts(fit, level) for level in ordinary] + [_parts(fit, level, False) for level in related]
    size = len(locations(fit))
    found = {"H2": _sum((part for level in related for part in _parts(fit, level, True).values()), size)}
    for name, part in (("C2_non", "shared"), ("Psi", "unique")):
        found[name] = _sum((parts[part] for parts in unrelated if part in parts), size)
    return found | _link_residual(fit, link_residual)


def extract_phylo_signal(
    fit: "Fit",
    link_residual: str = "none",
    *,
    conf_int: bool = False,
    method: Method = None,
    prob: float = 0.95,
    **options: Any,
) -> pd.DataFrame:
    """Each trait's variance among species, `V_eta`, and its shares: phylogenetic (`H2`), shared and unique otherwise.

    With a pedigree `H2` is the heritability. Where a term has a `rho`, only that share of it counts as phylogenetic.

    >>> import gllvm
    >>> plants, tree = gllvm.datasets.morphology()
    >>> formula = "traits(leaf_area:root_depth) ~ 1 + phylo_latent(species, tree = tree) + indep(1 | species)"
    >>> list(gllvm.fit(formula, plants, env={"tree": tree}).extract_phylo_signal())
    ['H2', 'C2_non', 'Psi', 'V_eta']
    """
    intervals = Intervals.read(fit, conf_int, method, prob, options)
    return _wide(intervals, locations(fit), signal_components(fit, link_residual), "V_eta")


def repeatability(fit: "Fit", link_residual: str) -> Quantity:
    """B / (B + W), with B the variance among units and W that within them."""
    levels, size = {level.block.name: level for level in located(fit)}, len(locations(fit))
    within = [*_parts(fit, levels["unit_obs"]).values()] if "unit_obs" in levels else []
    within += _link_residual(fit, link_residual).values()
    if "unit" not in levels or not within:
        raise ValueError(
            "Repeatability needs variances among units and within them, as in indep(1 | id) + indep(1 | id:visit), "
            f"and the levels here are {listing(levels)}. To count sigma^2 as within units, pass link_residual='full'."
        )
    parts = {"among": _sum(_parts(fit, levels["unit"]).values(), size), "within": _sum(within, size)}
    return lambda values: shares(parts, values)[..., 0]


def extract_repeatability(
    fit: "Fit", link_residual: str = "auto", *, method: Method = None, prob: float = 0.95, **options: Any
) -> pd.DataFrame:
    """Each trait's share of variance that lies among units rather than within them, `R`, with its interval.

    >>> import drm, gllvm
    >>> birds = drm.datasets.penguins().reset_index(names="bird")
    >>> formula = "traits(bill_length_mm, bill_depth_mm) ~ 1 + indep(1 | species) + indep(1 | bird)"
    >>> list(gllvm.fit(formula, birds).extract_repeatability())
    ['R', 'lower', 'upper', 'method']
    """
    intervals = Intervals.read(fit, True, method, prob, options)
    summary = intervals.of(repeatability(fit, link_residual), "proportion")
    if link_residual == "auto" and (fit.model.cells.normal & np.isnan(fit.model.residual.sd)).any():
        message = "As in gllvmTMB, the estimated sigma^2 is left out, so R is too high. Pass link_residual='full'."
        warn(message)
    table = {"R": summary.estimate, "lower": summary.lower, "upper": summary.upper, "method": intervals.method}
    return titled(pd.DataFrame(table, locations(fit)), str(intervals.method), prob)
