"""The keyword grid: a prefix says how levels are related, and a suffix how traits covary."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

from drm.errors import FormulaError
from drm.formula import Bar, Call, Expr, Name, Operation, Terms, bars_of, expand
from drm.specify.arguments import arguments, value_of, word_of
from drm.specify.structures import KINDS, Structure

# For each prefix: drm's kind of structure, and what the level is called.
SOURCES = {
    "phylo": ("phylo", "phy"),
    "animal": ("animal", "phy"),
    "kernel": ("relmat", "kernel"),
    "spatial": ("spatial", "spatial"),
    "ar1": ("ar1", "ar1"),
}
OPTIONS = {
    "indep": ("common",),
    "unique": ("common",),
    "scalar": (),
    "dep": (),
    "latent": ("d", "unique", "common", "lv", "innovation", "loadings"),
    "coef": (),
    "slope": (),
}
KEYWORDS = {f"{source}_{mode}": (source, mode) for source in SOURCES for mode in OPTIONS}
KEYWORDS |= {"column_coef" if mode == "coef" else mode: ("", mode) for mode in OPTIONS}
del KEYWORDS["ar1_coef"], KEYWORDS["ar1_slope"]


@dataclass(frozen=True, eq=False)
class Keyword:
    """One term with Cov(effect of level i on member s, of level j on member t) = K[i, j] Sigma[s, t]."""

    call: Call
    dpar: str
    source: str  # the prefix, or "" for independent levels
    mode: str  # "indep", "dep", "latent" or "coef"
    bar: Bar  # its terms are the coefficients that each trait has
    structure: Structure | None = None
    rho: float | None = 1.0
    name: str | None = None
    common: bool = False  # the diagonal is one variance
    diagonal: bool = False  # Sigma has a diagonal of its own
    automatic: bool = False  # the diagonal came with `latent()`, which leaves it out where it has no meaning
    rank: int = 0
    lv: Terms | None = None
    innovation: bool = True
    loadings: Any = None

    @property
    def group(self) -> tuple[Expr, ...]:
        return self.structure.group(self.bar.group) if self.structure else self.bar.group

    @property
    def grouping(self) -> str:
        return ":".join(map(str, self.bar.group))

    @property
    def variables(self) -> tuple[Expr, ...]:
        return (*self.bar.terms.variables, *self.group, *(self.lv.variables if self.lv else ()))

    @property
    def coefficients(self) -> set[frozenset[Expr]]:
        """The intercept is the empty term."""
        return set(map(frozenset, self.bar.terms.with_intercept))

    @property
    def asks_for_diagonal(self) -> bool:
        """Whether the diagonal was written, and is more than a default."""
        return not self.automatic or "unique" in dict(self.call.kwargs)


def read_keywords(dpar: str, terms: Terms, trait: Name, env: Mapping[str, Any]) -> list[Keyword]:
    found = [keyword for call in terms.specials if call.name in KEYWORDS for keyword in _read(call, dpar, trait, env)]
    return _merged(found)


def _read(call: Call, dpar: str, trait: Name, env: Mapping[str, Any]) -> list[Keyword]:
    source, mode = KEYWORDS[call.name]
    kind = SOURCES[source][0] if source else None
    relating = KINDS[kind].options if kind else ()
    positional = ("bar", *(("d",) if mode == "latent" and not kind else relating[:1]))
    given = arguments(call, positional, (*OPTIONS[mode], *relating, *(("rho",) if kind else ()), "name"))
    fields: dict[str, Any] = {"name": word_of(given["name"], env) if "name" in given else None}
    if kind:
        if given.keys().isdisjoint(relating):
            raise FormulaError(f"'{call}' must say how its levels are related. Add `{relating[0]} = ...` to it.")
        estimated = mode == "coef" and source in ("phylo", "kernel")
        fields["rho"] = Structure.of(kind, given).rho(env, None if estimated else 1.0)
        fields["structure"] = Structure.of(kind, {key: value for key, value in given.items() if key != "rho"})

    def flag(key: str, default: bool) -> bool:
        value = value_of(given[key], env) if key in given else default
        if value not in (True, False) if isinstance(value, Real) else True:
            raise FormulaError(f"In '{call}', `{key}` must be TRUE or FALSE, not {value!r}.")
        return bool(value)

    if mode in ("coef", "slope"):
        return [Keyword(call, dpar, source, "coef", _over_traits(call, given["bar"], trait, mode), **fields)]
    fields |= {"common": flag("common", mode == "scalar"), "diagonal": mode != "dep"}
    if mode == "latent":
        fields |= _factors(call, given, env) | {"innovation": flag("innovation", True)}
        fields |= {"diagonal": flag("unique", not kind or fields["common"]), "automatic": not kind}
        if not (fields["innovation"] or fields["lv"]):
            raise FormulaError(f"With innovation = FALSE the scores of '{call}' need predictors. Add `lv = ~ x`.")
    written = given["bar"]
    has_bar = isinstance(written, Operation) and written.op in ("|", "||", "(")
    bars = bars_of(written if has_bar else Operation("|", (trait, written)))
    mode = mode if mode in ("dep", "latent") else "indep"
    return [Keyword(call, dpar, source, mode, _for_each_trait(call, bar, trait), **fields) for bar in bars]


def _factors(call: Call, given: Mapping[str, Expr], env: Mapping[str, Any]) -> dict[str, Any]:
    loadings = value_of(given["loadings"], env) if "loadings" in given else None
    rank = value_of(given["d"], env) if "d" in given else None
    if rank is not None and (isinstance(rank, bool) or not isinstance(rank, Real) or rank < 1 or rank % 1 != 0):
        raise FormulaError(f"In '{call}', d is the number of factors: a whole number from 1 up, not {rank!r}.")
    lv = None
    match given.get("lv"):
        case Operation("~", (right,)):
            lv = expand(right)
            if lv.bars or lv.offsets or not lv.fixed:
                raise FormulaError(f"In '{call}', `lv` must list predictors and nothing else, as in lv = ~ x + z.")
        case None:
            pass
        case other:
            raise FormulaError(f"In '{call}', `lv` must be a formula with no left side: write lv = ~ {other}.")
    # A rank of 0 is left for the pattern's columns to settle.
    return {"rank": int(float(rank or loadings is None)), "lv": lv, "loadings": loadings}


def _for_each_trait(call: Call, bar: Bar, trait: Name) -> Bar:
    """`0 + trait + trait:x | g` and `1 + x | g` both give each trait the coefficients `1 + x`."""
    if trait in bar.group:
        raise FormulaError(
            f"'{call}' is grouped by the traits themselves. Put the sites, individuals or species after the bar; for "
            f"coefficients that vary over the traits write column_coef(1 | {trait}) or phylo_coef(1 | {trait}, ...)."
        )
    if bar.label:
        raise FormulaError(f"'{call}' takes no label between two bars. Write its effects, one bar and its group.")
    if len({trait in term for term in bar.terms.fixed}) > 1:
        raise FormulaError(
            f"Every effect in '{call}' is one for each trait, so write all of them with '{trait}' or none, as in "
            f"1 + x | g. A slope that the traits share is an ordinary bar, (0 + x | g)."
        )
    rest = [tuple(variable for variable in term if variable != trait) for term in bar.terms.fixed]
    return replace(bar, terms=Terms(bar.terms.intercept or () in rest, fixed=tuple(filter(None, rest))))


def _over_traits(call: Call, written: Expr, trait: Name, mode: str) -> Bar:
    bar, *others = bars_of(written)
    if others or bar.group != (trait,) or trait in bar.terms.variables:
        source = KEYWORDS[call.name][0]
        raise FormulaError(
            f"'{call}' gives coefficients to the response columns, so '{trait}' must stand after its bar and not "
            f"before: {call.name}(1 + x | {trait}). For effects of rows, use {source and source + '_'}dep(1 + x | g)."
        )
    if mode == "slope" and not bar.terms.fixed:
        raise FormulaError(f"'{call}' has no slope. Name a predictor, or write column_coef(1 | {trait}).")
    return replace(bar, terms=replace(bar.terms, intercept=False)) if mode == "slope" else bar


def _merged(keywords: Sequence[Keyword]) -> list[Keyword]:
    """`latent() + indep()` on one grouping and source is one term. Any other pair there is not identified."""
    kept: list[Keyword] = []
    for new in keywords:
        alike = (at for at, old in enumerate(kept) if _same_levels(old, new) and old.coefficients & new.coefficients)
        if (at := next(alike, None)) is None:
            kept.append(new)
            continue
        diagonal, latent = sorted([kept[at], new], key=lambda keyword: keyword.mode)
        pair = (diagonal.mode, latent.mode) == ("indep", "latent") and diagonal.coefficients == latent.coefficients
        if not pair or (latent.diagonal and latent.asks_for_diagonal):
            raise FormulaError(
                f"'{kept[at].call}' and '{new.call}' describe the same covariance on {new.grouping}, so they cannot "
                "be told apart. Keep one: dep() holds every covariance, and latent(unique = TRUE) holds indep()."
            )
        name = latent.name or diagonal.name
        kept[at] = replace(latent, diagonal=True, automatic=False, common=diagonal.common, name=name)
    return kept


def _same_levels(a: Keyword, b: Keyword) -> bool:
    return set(a.group) == set(b.group) and (a.structure, a.rho) == (b.structure, b.rho)
