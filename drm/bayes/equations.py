"""A model in words and symbols: its equations, and its priors."""

from collections.abc import Iterator
from itertools import groupby

import numpy as np
import pandas as pd

from drm.arrays import Floats
from drm.bayes.defaults import LKJ, ParameterPrior, lkj
from drm.bayes.laws import Scale
from drm.bayes.names import constant_dpars, public_name
from drm.bayes.priors import Prior
from drm.description import Description
from drm.effects.block import Block
from drm.effects.covariances import Correlated, LowRank
from drm.effects.regression import Regression

MOST_TERMS = 6
LINKS = {"identity": "{}", "logm2": "log({} - 2)", "logitm1": "logit({} - 1)", "inverse": "1 / {}"}
PRIOR_NOTES = (
    "MAP and NUTS use these. Replace any of them by name, as in priors={'b_mu[x]': Normal(0, 1)}.",
    "* marks a prior that holds where the numeric predictors are at their means.",
)


def equations(description: Description) -> list[str]:
    lines = []
    for response in description.responses:
        dpars = [*response.family.dpars, *["cutpoints"] * bool(response.family.cutpoints)]
        known = ", known variance" * any(y.any() for name, y in response.y.items() if name.startswith("known"))
        lines.append(f"{response.name} ~ {response.family.name}({', '.join(dpars)}{known})")
    lines += dict.fromkeys(line for dpar in description.dpars for line in _predictor(description, dpar))
    for block in description.blocks:
        lines.append(_effects(block))
        for model in block.regressions:
            lines.append(
                f"{'atanh' if model.label.startswith('corpair') else 'log'}({model.label}) = {_sum(_fixed(model))}"
            )
    if (description.weights != 1).any():
        lines.append("Each row's log density is multiplied by its weight.")
    return lines


def _predictor(description: Description, dpar: str) -> Iterator[str]:
    terms = _fixed(description.regressions[dpar]) if dpar in description.regressions else []
    random = [
        _times(f"r_{block.name}[{label}]", member.term)
        for block in description.blocks
        for member, label in zip(block.members, block.labels)
        if member.dpar == dpar
    ]
    if dpar == "variance":
        terms = [f"the unique variances of r_{b.name}" for b in description.blocks if any(f.absorbed for f in b.fields)]
    for link in (r.family.links[dpar] for r in description.responses if dpar in r.family.dpars):
        if dpar in description.constants:
            yield f"{dpar} = {link.inverse(np.float64(description.constants[dpar])):.4g}"
        else:
            right = " + ".join(_sum(each) for each in (terms, random) if each) or "0"
            yield f"{LINKS.get(link.name, link.name + '({})').format(dpar)} = {right}"


def number(value: float) -> str:
    return f"{float(f'{value + 0.0:.4g}'):g}"


def _fixed(regression: Regression) -> list[str]:
    terms = [_times(f"{regression.parameter.name}[{term}]", term) for term in regression.parameter.labels]
    return terms + ["offset"] * bool(regression.design.offset.any())


def _times(coefficient: str, term: str) -> str:
    return coefficient if term in ("Intercept", "sampling error") else f"{coefficient} * {term}"


def _sum(terms: list[str]) -> str:
    return " + ".join(terms if len(terms) <= MOST_TERMS else [*terms[:2], f"({len(terms) - 3:,} more)", terms[-1]])


def _effects(block: Block) -> str:
    name = block.name
    if block.level == "known":
        return f"r_{name} ~ Normal(0, the rest of V)"
    parts = []
    for covariance in block.covariances:
        if isinstance(covariance, LowRank):
            parts += [f"loadings_{name} loadings_{name}'"] * covariance.residual_scores
        elif isinstance(covariance, Correlated) and any(len(members) > 1 for members in covariance.sets):
            parts.append(f"diag(sd_{name}) cor_{name} diag(sd_{name})")
        else:
            parts.append(f"sd_{name}^2" if len(block.members) == 1 else f"diag(sd_{name})^2")
    mean = f"loadings_{name} lv_{name}' x" if block.trend else "0"
    settings = [parameter.name for parameter in block.parameters if parameter.kind in ("rho", "shape")]
    relation = f"related through {block.source.origin}" if block.source.origin != "the source" else "independent"
    return (
        f"r_{name} ~ Normal({mean}, {' + '.join(parts) or 0}), at {len(block.levels):,} levels of {block.grouping}, "
        f"{relation}{' with ' + ' and '.join(settings) if settings else ''}"
    )


def prior_table(description: Description, prior: Prior) -> tuple[pd.DataFrame, tuple[str, ...]]:
    """A row for each run of elements that have the same prior, and the notes that go under them."""
    blocks = {parameter.name: block for block in description.blocks for parameter in block.parameters}
    scales = {f"b_{dpar}": scale for dpar, scale in constant_dpars(description).items()}
    rows = []
    for name, part in prior.parts.items():
        texts = _texts(part, blocks.get(name), scales.get(name))
        for (text, origin), run in groupby(zip(texts, part.parameter.labels), key=lambda pair: pair[0]):
            labels = [label for _, label in run]
            which = labels[0] if len(labels) == 1 else f"{labels[0]} ... {labels[-1]}"
            whole = len(labels) == part.parameter.size > 1
            rows.append((public_name(name) + ("" if whole else f"[{which}]"), text, origin))
    starred = any(text.endswith("*") for _, text, _ in rows)
    return pd.DataFrame(rows, columns=["parameter", "prior", "source"]), PRIOR_NOTES[: 1 + starred]


def _texts(part: ParameterPrior, block: Block | None, dpar: Scale | None) -> list[tuple[str, str]]:
    law, parameter = part.default, part.parameter
    if block and parameter.kind == "partial":
        texts = [(f"LKJ({c:.3g})", "default" if c == LKJ else "yours") for c in law.a - lkj(block, 0.0).a]
    else:
        centred = np.zeros(parameter.size, bool) if part.forms is None else np.count_nonzero(part.forms, axis=1) > 1
        centred[0] |= part.tied is not None
        rows = zip(law.loc, law.scale, law.a, law.b)
        texts = [(_default(part, at, *row) + " *" * int(centred[at]), "default") for at, row in enumerate(rows)]
    for given in part.given:
        cut = given.ends[0][0] == 0 and not hasattr(given.distribution.support, "lower_bound")
        of = f" for {given.name}" if given.scale == dpar and dpar != Scale() else ""
        for at in given.places:
            texts[at] = describe_distribution(given.distribution) + " above 0" * bool(cut) + of, "yours"
    return texts


def _default(part: ParameterPrior, at: int, loc: float, scale: float, a: float, b: float) -> str:
    parameter = part.parameter
    coefficient = parameter.kind == "b"
    if a == 0:
        if parameter.support == "positive" or (parameter.support == "ordered" and at):
            mean = np.log(parameter.unit) + parameter.power * loc
            gap = " for the gap from the one before" * (parameter.kind == "cutpoints")
            return f"LogNormal({mean:.3g}, {parameter.power * scale:.3g}){gap}"
        link = {"correlation": " for its atanh", "proportion": " for its logit"}.get(parameter.support, "")
        return f"Normal({number(loc)}, {number(scale)}){link}"
    if a != b:
        return f"HalfStudentT(3, {number(np.exp(loc) / np.sqrt(3))})" + " for its exp" * coefficient
    if scale == 1:
        return ("Uniform(0, 1)" if a == 1 else f"Beta({a:g}, {b:g})") + " for its inverse logit" * coefficient
    return "Uniform(-1, 1) for its tanh"


def describe_distribution(distribution: object) -> str:
    from drm.bayes.saving import constructor_arguments

    def shown(value: object) -> str:
        if hasattr(value, "log_prob"):
            return describe_distribution(value)
        array: Floats = np.asarray(value, float)
        return f"{array.item():.4g}" if array.size == 1 else np.array2string(array.ravel(), precision=3, threshold=4)

    arguments = constructor_arguments(distribution)
    numbers = (value for value in (arguments or {}).values() if not isinstance(value, str))
    return f"{type(distribution).__name__}({'...' if arguments is None else ', '.join(map(shown, numbers))})"
