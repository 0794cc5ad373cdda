"""The names that `priors=` takes, and the elements of the parameters that each stands for."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from drm.arrays import Ints
from drm.bayes.defaults import ParameterPrior, lkj, partial_pairs
from drm.bayes.laws import Given, Scale
from drm.description import Description
from drm.effects.block import Block
from drm.errors import FormulaError, suggestion

LINK_SCALES = {
    "identity": Scale(),
    "log": Scale("positive"),
    "logit": Scale("proportion"),
    "atanh": Scale("correlation"),
    "logm2": Scale("positive", shift=2.0),
    "logitm1": Scale("proportion", shift=1.0),
}
CLASS, WHOLE, DPAR, ELEMENT = range(4)  # of two names for one element, the later kind holds


class Target(NamedTuple):
    rank: int
    parameter: str
    places: Ints
    scale: Scale


def public_name(name: str) -> str:
    """Users set priors on correlations, which partial correlations only carry."""
    return f"cor_{name.removeprefix('partial_')}" if name.startswith("partial_") else name


def constant_dpars(description: Description) -> dict[str, Scale]:
    """The dpars, other than locations, whose coefficients are each the link of one value, as under `sigma ~ 1`."""
    found = {}
    for dpar, regression in description.regressions.items():
        families = [response.family for response in description.responses if dpar in response.family.dpars]
        links, design = {family.links[dpar].name for family in families}, regression.design
        plain = design.index.shape[1] == 1 and (design.value == (design.index >= 0)).all() and not design.offset.any()
        if plain and len(links) == 1 and links <= set(LINK_SCALES) and dpar not in families[0].locations:
            found[dpar] = LINK_SCALES[links.pop()]
    return found


def _targets(description: Description) -> Iterator[tuple[str, Target]]:
    locations = {f"b_{dpar}" for response in description.responses for dpar in response.family.locations}
    for name, parameter in description.coordinates.parameters.items():
        public, scale, every = public_name(name), Scale.of(parameter), np.arange(parameter.size)
        yield public, Target(WHOLE, name, every, scale)
        if parameter.support != "ordered":
            yield from (
                (f"{public}[{s}]", Target(ELEMENT, name, every[[j]], scale)) for j, s in enumerate(parameter.labels)
            )
        intercept = np.array(parameter.labels) == "Intercept"
        if parameter.kind != "b":
            yield public.partition("_")[0], Target(CLASS, name, every, scale)
        elif not intercept.all():
            yield "b", Target(CLASS, name, every[~intercept], scale)
        if name in locations and intercept.any():
            yield "Intercept", Target(CLASS, name, every[intercept], scale)
    for dpar, scale in constant_dpars(description).items():
        parameter = description.regressions[dpar].parameter
        yield dpar, Target(DPAR, parameter.name, np.arange(parameter.size), scale)


def apply_priors(
    description: Description, defaults: dict[str, ParameterPrior], priors: Mapping[str, Any]
) -> dict[str, ParameterPrior]:
    """The defaults, with the user's distributions in place of those that they name."""
    known: dict[str, list[Target]] = {}
    for name, target in _targets(description):
        known.setdefault(name.replace(" ", ""), []).append(target)
    chosen: dict[str, list[tuple[Target, str, Any]]] = {}
    for name, distribution in priors.items():
        if (key := str(name).replace(" ", "")) not in known:
            raise _unknown(str(name), description)
        _check_distribution(name, distribution)
        for target in known[key]:
            chosen.setdefault(target.parameter, []).append((target, name, distribution))
    blocks = {parameter.name: block for block in description.blocks for parameter in block.parameters}
    return defaults | {name: _replaced(defaults[name], own, blocks.get(name)) for name, own in chosen.items()}


def _unknown(name: str, description: Description) -> FormulaError:
    if f"b_{name}" in description.coordinates.parameters:
        advice = f"{name} has coefficients, so give those a prior on the link scale: 'b_{name}' or 'b_{name}[term]'."
    else:
        targets = sorted(_targets(description), key=lambda pair: pair[1].rank)
        element = [key for key, _ in targets if key.endswith(f"[{name}]")]
        advice = suggestion(element[0] if element else name, (key for key, _ in targets))
    return FormulaError(f"The model has no parameter '{name}' to put a prior on. {advice}")


def _check_distribution(name: str, distribution: Any) -> None:
    from numpyro.distributions import Distribution

    if not isinstance(distribution, Distribution) or distribution.support.is_discrete:
        raise FormulaError(
            f"The prior for '{name}' must be a continuous NumPyro distribution, such as "
            f"numpyro.distributions.Normal(0, 1), but is of type {type(distribution).__name__}."
        )


def _replaced(prior: ParameterPrior, chosen: list[tuple[Target, str, Any]], block: Block | None) -> ParameterPrior:
    from numpyro.distributions import LKJ, LKJCholesky

    parameter, taken, given, default = prior.parameter, np.zeros(prior.parameter.size, bool), [], prior.default
    for target, name, distribution in sorted(chosen, key=lambda choice: -choice[0].rank):
        places = target.places[~taken[target.places]]
        if not len(places):
            continue
        if block and parameter.kind == "partial":
            if isinstance(distribution, LKJ | LKJCholesky):
                law = lkj(block, float(distribution.concentration))
                default, taken[places] = default.replaced(places, law.take(places)), True
                continue
            if any(partial_pairs(block)[j][1] for j in places):
                raise FormulaError(
                    f"The prior '{name}' covers correlations among three or more effects, which cannot vary freely. "
                    f"Use LKJ(dimension, concentration). Only a pair with the first effect, such as "
                    f"'{public_name(parameter.name)}[{parameter.labels[0]}]', can have a distribution of its own."
                )
        shape, ordered = distribution.shape(), parameter.support == "ordered"
        if shape not in ((), (len(places),)) and (shape != (1,) or distribution.event_shape):
            raise FormulaError(
                f"The prior for '{name}' has the shape {shape}, but is for {len(places)} values of "
                f"{public_name(parameter.name)}. Give one distribution for all of them, or one of that length."
            )
        law_given = Given(name, distribution, target.scale, places)
        if (law_given.ends[0] >= law_given.ends[1]).any():
            low, high = target.scale.ends
            raise FormulaError(f"The prior for '{name}' allows no value from {low:g} to {high:g}, which is its range.")
        if ordered and (law_given.is_narrow or shape):
            raise FormulaError("The cutpoints share one prior over all real numbers, such as Normal(0, 5).")
        given.append(law_given)
        taken[places] = True
    forms, own = prior.forms, np.concatenate([np.empty(0, int), *(law.places for law in given)])
    if forms is not None:  # the user's prior is for the coefficient as it is printed, not for its centred version
        forms = forms.copy()
        forms[own] = np.eye(parameter.size)[own]
    return replace(prior, default=default, forms=forms, tied=None, given=tuple(given))
