"""From what a user wrote to a family."""

import inspect
import re
from collections.abc import Callable, Collection

from drm.errors import FormulaError, suggestion
from drm.families.base import Family
from drm.families.bivariate.gaussian import BivGaussian
from drm.families.bivariate.margins import Bivariate
from drm.families.bivariate.pair import Pair
from drm.families.catalogue import CONSTRUCTORS
from drm.families.categories.ordinal import Ordinal
from drm.families.continuous.gaussian import Gaussian
from drm.families.zeros import Hurdle, Truncated, ZeroInflated

_CALL = re.compile(r"""\s*([\w.]+)\s*(?:\(\s*(?:(?:link\s*=\s*)?(["']?)(\w+)\2\s*)?\))?\s*""")
_PREFIXES: dict[str, Callable[[Family], Family]] = {
    "truncated_": Truncated,
    "zero_inflated_": ZeroInflated,
    "hurdle_": Hurdle,
    "delta_": Hurdle,
}
_NAMED = CONSTRUCTORS | {"cumulative": Ordinal, "ordinal": Ordinal}
# Other packages' names for the same distributions.
_SYNONYMS = {
    "normal": "gaussian",
    "bernoulli": "binomial",
    "categorical": "multinomial",
    "beta_family": "beta",
    "betabinomial": "beta_binomial",
    "negbinomial": "nbinom2",
    "negative_binomial": "nbinom2",
    "negative.binomial": "nbinom2",
    "ordinal_logit": "cumulative_logit",
    "ordinal_probit": "cumulative_probit",
    "skewnormal": "skew_normal",
    "student_t": "student",
    "t_family": "student",
    "zero_one_inflated_beta": "zero_one_beta",
}
_INSTEAD = {
    "quasipoisson": "Use 'nbinom1', whose variance is also proportional to the mean.",
    "quasibinomial": "Use 'beta_binomial' for successes out of trials, or 'beta' for proportions.",
    "zigamma": "Use 'hurdle_gamma'.",
    "ordbeta": "For proportions that reach 0 or 1 use 'zero_one_beta'.",
}


def resolve(family: object, dpars: Collection[str] = ()) -> Family:
    """The family that a name, an object, a constructor or a pair of these stands for.

    `dpars` are the names that have formulas: `zi` or `hu` among them (`zi1`, `hu2`, ... in a pair) add that dpar.
    """
    if isinstance(family, Pair):
        return Pair(*_margins(family.margins, dpars))
    if isinstance(family, list | tuple) and len(family) == 2:
        margins = _margins(family, dpars)
        return BivGaussian() if margins == [Gaussian(), Gaussian()] else Pair(*margins)
    if isinstance(family, str):
        family = _parse(family)
    elif callable(family):
        family = family()
    if not isinstance(family, Family):
        raise FormulaError(
            f"{family!r} is not a family. Give a name such as 'nbinom2', an object from drm.families, or a pair of"
            " these for two responses."
        )
    for wrapper in (ZeroInflated, Hurdle):
        if wrapper.gate in dpars and wrapper.gate not in family.dpars:
            family = wrapper(family)
    if isinstance(family, Bivariate) and {"zi1", "zi2", "hu1", "hu2"} & set(dpars):
        raise FormulaError(f"The {family.name} family cannot take 'zi' or 'hu'. Give a pair of families instead.")
    return family


def _margins(families: Collection[object], dpars: Collection[str]) -> list[Family]:
    return [resolve(f, [dpar[:-1] for dpar in dpars if dpar.endswith(k)]) for f, k in zip(families, "12")]


def _parse(text: str) -> Family:
    if not (call := _CALL.fullmatch(text)):
        raise FormulaError(
            f"Cannot read the family {text!r}. Write it like 'poisson' or \"binomial(link = 'probit')\"."
        )
    name, _, link = call.groups()
    if name == "Gamma" and not link:
        raise FormulaError(
            "R's Gamma has the inverse link by default, and our 'gamma' has the log link."
            " Write 'gamma', or \"Gamma(link = 'inverse')\"."
        )
    return _named(name.lower(), link, name)


def _named(name: str, link: str | None, written: str) -> Family:
    if constructor := _NAMED.get(_SYNONYMS.get(name, name)):
        if link and "link" in inspect.signature(constructor).parameters:
            return constructor(link=link)
        family = constructor()
        if link and link != _location_link(family):
            raise FormulaError(f"The {family.name} family has no choice of link. Write '{family.name}' alone.")
        return family
    for prefix, wrapper in _PREFIXES.items():
        if name.startswith(prefix):
            return wrapper(_named(name.removeprefix(prefix), link, written))
    raise FormulaError(f"There is no family '{written}'. {_INSTEAD.get(name) or suggestion(written, CONSTRUCTORS)}")


def _location_link(family: Family) -> str:
    """The link that R would name for a family that has no choice of one."""
    return getattr(family, "link", "logit") if family.categorical else family.links[family.locations[0]].name
