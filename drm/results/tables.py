"""Tables of coefficients, random-effect SDs and correlations."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from drm.arrays import Array
from drm.description import Description
from drm.effects.block import Block
from drm.effects.covariances import Correlated
from drm.effects.parameters import Values
from drm.estimates import Estimates


def coef_table(estimates: Estimates, prob: float) -> pd.DataFrame:
    regressions = [r for r in estimates.description.all_regressions.values() if r.parameter.size]
    summary = estimates.coefficients([regression.parameter.name for regression in regressions], prob)
    labels = {
        "dpar": [regression.label for regression in regressions for _ in regression.parameter.labels],
        "term": [term for regression in regressions for term in regression.parameter.labels],
    }
    return pd.DataFrame(labels | summary._asdict())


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
    variances = sum((block.root(values, part)[..., 0, :, :] ** 2).sum(-1) for part in range(len(block.factors)))
    return variances[..., constant_sds(block)] ** 0.5


def correlations_of(block: Block, values: Values) -> Array:
    """Shaped (..., constant pairs)."""
    (j, i), covariance = np.array(constant_pairs(block)).T, block.covariance(values)[..., 0, :, :]
    return covariance[..., i, j] / (covariance[..., i, i] * covariance[..., j, j]) ** 0.5


def sds(estimates: Estimates, prob: float) -> pd.DataFrame:
    rows = []
    for block in estimated_blocks(estimates.description):
        if members := constant_sds(block):
            summary = estimates.summarise(lambda values, block=block: sds_of(block, values), prob, "positive")
            rows += [(block.level, block.grouping, *block.members[m][:2], *s) for m, s in zip(members, zip(*summary))]
    return pd.DataFrame(rows, columns=["level", "group", "dpar", "term", "estimate", "std_error", "lower", "upper"])


def corpairs(estimates: Estimates, prob: float) -> pd.DataFrame:
    rows = []
    for block in estimated_blocks(estimates.description):
        if pairs := constant_pairs(block):
            summary = estimates.summarise(
                lambda values, block=block: correlations_of(block, values), prob, "correlation"
            )
            for (j, i), numbers in zip(pairs, zip(*summary)):
                rows.append((block.level, block.grouping, *block.members[j][:2], *block.members[i][:2], *numbers))
    ends = ["from_dpar", "from_term", "to_dpar", "to_term"]
    return pd.DataFrame(rows, columns=["level", "group", *ends, "estimate", "std_error", "lower", "upper"])
