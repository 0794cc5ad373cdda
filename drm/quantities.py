"""What users read, as functions of the values: coefficients, SDs, correlations, and the shapes of sources."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from drm.arrays import Array
from drm.description import Description, Response
from drm.effects.block import Block
from drm.effects.covariances import Correlated, LowRank
from drm.effects.parameters import Parameter, Values
from drm.effects.regression import Regression
from drm.estimates import Quantity
from drm.families.links import ATANH, LOG, Link

LINK_SUPPORTS = {"log": "positive", "logm2": "positive", "atanh": "correlation"}
LINK_SUPPORTS |= dict.fromkeys(("logit", "probit", "cloglog"), "proportion")


class Derived(NamedTuple):
    """A labelled function of the link-scale values, from (..., size) each to (..., labels)."""

    function: Quantity
    labels: Sequence[str]
    support: str = "real"  # or "positive", "correlation" or "proportion"
    basic: bool = False  # whether `confint()` gives it without being asked
    coefficients: str | None = None  # the name of the coefficients of which it is a linear function, if it is one
    scales: Mapping[str, Sequence[str]] | None = None  # by label, the SDs without which a correlation is undefined


def estimated_blocks(description: Description) -> Iterator[Block]:
    """All the blocks but that of a known sampling covariance."""
    return (block for block in description.blocks if block.level != "known")


def constant_sds(block: Block) -> list[int]:
    """The members whose SD has no formula."""
    modelled = {m for c in block.covariances if isinstance(c, Correlated) for m in c.sd_models}
    return [member for member in range(len(block.members)) if member not in modelled]


def constant_pairs(block: Block) -> list[tuple[int, int]]:
    """The pairs of members with a correlation that is estimated and the same at every level."""
    covariance = block.covariances[0]
    if not isinstance(covariance, Correlated):
        return []
    varying = {second for _, second in covariance.pair_models}
    pairs = [(s[0], j, i) for s in covariance.sets for at, j in enumerate(s) for i in s[at + 1 :]]
    return [(j, i) for first, j, i in pairs if i not in varying and (j == first or j not in varying)]


def sds_of(block: Block, values: Values) -> Array:
    """Shaped (..., constant SDs)."""
    variances = np.zeros(len(block.members))
    for part, (covariance, factor) in enumerate(zip(block.covariances, block.factors)):
        if isinstance(covariance, Correlated) and any(len(members) > 1 for members in covariance.sets):
            variances = variances + (block.root(values, part)[..., 0, :, :] ** 2).sum(-1)
        elif not isinstance(covariance, LowRank) or covariance.residual_scores:  # no matrix as large as traits squared
            variances = variances + (factor.entries(values)[..., 0, :][..., factor.by_member] ** 2).sum(-1)
    return variances[..., constant_sds(block)] ** 0.5


def correlations_of(block: Block, values: Values) -> Array:
    """Shaped (..., constant pairs)."""
    (j, i), covariance = np.array(constant_pairs(block)).T, block.covariance(values)[..., 0, :, :]
    return covariance[..., i, j] / (covariance[..., i, i] * covariance[..., j, j]) ** 0.5


def at_zero(block: Block, values: Values) -> list[int]:
    """The members whose constant SD is 0, as nearly as a search can tell."""
    members = constant_sds(block)
    return [m for m, sd in zip(members, sds_of(block, values)) if sd < 3e-4 * block.setting.scale[m]] if members else []


def level_models(description: Description) -> dict[str, tuple[Block, Regression, Link]]:
    """The formulas for SDs and correlations, by their left sides."""
    return {
        model.label: (block, model, ATANH if model.label.startswith("corpair") else LOG)
        for block in description.blocks
        for model in block.regressions
    }


def link_of(description: Description, dpar: str) -> Link:
    """The link of a dpar in the first family that has it."""
    return next(r.family.links[dpar] for r in description.responses if dpar in r.family.dpars)


def is_constant(description: Description, dpar: str) -> bool:
    """Whether an estimated dpar has one value for all the rows."""
    regression = description.regressions[dpar]
    random = any(incidence.dpar == dpar for block in description.blocks for incidence in block.incidences)
    links = {r.family.links[dpar] for r in description.responses if dpar in r.family.dpars}
    return (
        regression.coding.names == ("Intercept",) and len(links) == 1 and not (random or regression.design.offset.any())
    )


def read(name: str, values: Values) -> Array:
    return values[name]


def _inverse_link(link: Link, name: str, values: Values) -> Array:
    return link.inverse(values[name])


def _natural(parameter: Parameter, values: Values) -> Array:
    return parameter.natural(values[parameter.name])


def _thresholds(response: Response, values: Values) -> Array:
    """Without a first cutpoint that is fixed at 0."""
    assert response.cutpoints is not None
    return response.thresholds(values)[..., -response.cutpoints.size :]


def parameters(description: Description) -> dict[str, Derived]:
    """Every parameter of a model, under the name that it has in `idata`."""
    found = {}
    locations = {dpar for response in description.responses for dpar in response.family.locations}
    for label, regression in description.all_regressions.items():
        name, size = regression.parameter.name, regression.parameter.size
        natural = label in description.regressions and label not in locations and is_constant(description, label)
        if size:
            found[name] = Derived(partial(read, name), regression.parameter.labels, "real", not natural, name)
        if natural:
            link = link_of(description, label)
            found[label] = Derived(partial(_inverse_link, link, name), [""], LINK_SUPPORTS.get(link.name, "real"), True)
    for response in description.responses:
        if cutpoints := response.cutpoints:
            name = cutpoints.name.replace("cutpoint_gaps", "cutpoints")
            found[name] = Derived(partial(_thresholds, response), cutpoints.labels, basic=True)
    for block in estimated_blocks(description):
        labels = block.labels
        if members := constant_sds(block):
            found[f"sd_{block.name}"] = Derived(partial(sds_of, block), [labels[m] for m in members], "positive", True)
        if pairs := constant_pairs(block):
            names = [f"{labels[j]}, {labels[i]}" for j, i in pairs]
            sds = {m: f"sd_{block.name}[{labels[m]}]" for m in members}
            scales = {name: [sds[m] for m in pair if m in sds] for name, pair in zip(names, pairs)}
            function = partial(correlations_of, block)
            found[f"cor_{block.name}"] = Derived(function, names, "correlation", True, scales=scales)
        for each in filter(None, [block.mixture, block.shape if block.rho != 0 else None]):
            support = "proportion" if each.support == "angle" else each.support
            found[each.name] = Derived(partial(_natural, each), [""], support, True)
    return found
