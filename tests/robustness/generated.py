"""Random models over the families, dpars, sources and methods of both packages, each with data drawn from it."""

from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import numpy as np
import pandas as pd
from dense_normal import root
from stacked import sources

import drm
import gllvm
from drm.families import resolve
from drm.families.catalogue import CONSTRUCTORS

ONE_RESPONSE = [name for name in CONSTRUCTORS if not name.startswith("biv_")]
ONE_RESPONSE += ["zero_inflated_poisson", "zero_inflated_nbinom2", "hurdle_nbinom2", "binomial(link = 'cloglog')"]
TWO_RESPONSES = ["biv_gaussian", "biv_lognormal", "biv_student", ("poisson", "gamma")]
STACKED = [name for name in ONE_RESPONSE if name != "multinomial"]
FUNCTIONS = {"phylo_": "phylo", "animal_": "animal", "kernel_": "relmat", "spatial_": "spatial"}
ESTIMATED = {"phylo_": ["", ", rho = NULL", ", model = 'OU'"], "spatial_": ["", ", range = NULL"]}
INTERCEPTS = {"mu": 0.8, "sigma": -0.7, "nu": 0.8, "rho": 0.4, "zi": -1.0, "hu": -1.0, "zoi": -1.5, "coi": 0.0}
CUTPOINTS = np.array([-0.3, 0.8, 1.9])


@dataclass(frozen=True)
class Case:
    """The data have the predictors `x` and `z` (constant within `g`), the factor `f` and the groups `g`, `h`."""

    package: ModuleType
    formulas: list[str]
    data: pd.DataFrame
    family: Any
    method: str
    responses: list[str]
    env: dict[str, Any] = field(default_factory=dict)

    def fit(self, data: Any = None, **options: Any) -> drm.Fit:
        options = {"family": self.family, "method": self.method, "env": self.env} | options
        return self.package.fit(drm.bf(*self.formulas), self.data if data is None else data, **options)

    def __str__(self) -> str:
        return f"{self.package.__name__} {self.method} {self.family} {len(self.data)} rows: {'; '.join(self.formulas)}"


class World:
    """The predictors, and linear predictors that grow as terms join a formula."""

    def __init__(self, rng, groups, each):
        self.rng, self.labels, rows = rng, [f"g{k:02}" for k in range(groups)], groups * each
        self.env, self.sources = sources(self.labels, int(rng.integers(1000)))
        self.group = np.repeat(np.arange(groups), each)
        self.data = pd.DataFrame({"g": np.array(self.labels)[self.group], "row": np.arange(rows)}).assign(
            h=rng.integers(8, size=rows),
            year=np.tile(np.arange(each), groups),
            x=rng.normal(size=rows),
            z=rng.normal(size=groups)[self.group],
            f=rng.permutation(np.resize(list("pqr"), rows)),
        )

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def fixed(self, size, choices=("x", "x + z", "x + f", "f * x", "poly(x, 2)", "ns(x, df = 3) + z", "scale(x)")):
        terms = self.pick(choices)
        columns = {"x": self.data["x"], "z": self.data["z"], "f": self.data["f"] == "q"}
        return terms, sum(size * self.rng.normal() * column for name, column in columns.items() if name in terms)

    def among(self, prefix="", count=1):
        """Effects of `g` with variance near 1, as rows by `count`."""
        kernel, normal = self.sources[prefix][1], self.rng.normal(size=(len(self.labels), count))
        if kernel is not None:
            normal = root(kernel.loc[self.labels, self.labels] / np.diag(kernel).mean()) @ normal
        return normal[self.group]

    def bar(self, prefix, effects, options=""):
        return f"{FUNCTIONS[prefix]}({effects} | g{self.sources[prefix][0]}{options})" if prefix else f"({effects} | g)"

    def respond(self, name, family, eta):
        """Draw the response into the data. Returns its left side and its columns."""
        family = resolve(family)
        family = family.with_categories(tuple("abcd")) if family.categorical else family
        rows, single = len(self.data), family.name == "binomial" and self.rng.random() < 0.6
        constants = {"trials": np.ones(rows) if single else self.rng.integers(4, 12, rows), "known": 0.0}
        eta = {dpar: np.asarray(eta(dpar) + np.zeros(rows)) for dpar in family.dpars}
        eta |= {"cutpoints": CUTPOINTS} if family.cutpoints else {}
        values = family.sample(self.rng, eta, constants | {"known1": 0.0, "known2": 0.0})
        names = [name] if family.responses == 1 else [f"{name}1", f"{name}2"]
        self.data[names] = values.reshape(rows, -1)
        if "trials" in family.columns and not single:
            self.data[f"{name}_not"] = constants["trials"] - values
            return f"cbind({name}, {name}_not)", names
        return name, names


def intercept(dpar):
    return INTERCEPTS[dpar.rstrip("12").partition("_")[0]]


def distributional(rng, family=None, method=None):
    world = World(rng, int(rng.integers(12, 31)), int(rng.integers(6, 13)))
    pick, data = world.pick, world.data
    family = family or pick(ONE_RESPONSE + TWO_RESPONSES + ["gaussian"] * 5 + ["biv_gaussian"])
    resolved, eta, others = resolve(family), {}, []
    prefix, label = pick(["", "", "", "", *FUNCTIONS]), pick(["", " | p"])
    locations = resolved.locations if resolved.responses == 2 else ("mu",)
    kind = pick(["none", "intercept", "intercept", "slope", "apart", "crossed", "nested", "modelled", "series"])
    kind = "intercept" if resolved.responses == 2 and kind in ("apart", "modelled", "series") else kind
    kind = "none" if family == "multinomial" and kind in ("slope", "modelled") else kind
    options = pick(ESTIMATED.get(prefix, [""])) if kind == "intercept" else ""
    rights = {}
    for dpar in locations:
        terms, eta[dpar] = world.fixed(0.35)
        first, second = world.among(prefix, 2).T * rng.uniform(0.3, 0.8)
        random, effect = {
            "none": ("", 0),
            "intercept": (world.bar(prefix, f"1{label}", options), first),
            "slope": (world.bar(prefix, "1 + x | p" if prefix else "1 + x"), first + 0.6 * second * data["x"]),
            "apart": ("(1 + x || g)", first + 0.6 * second * data["x"]),
            "crossed": (world.bar(prefix, f"1{label}") + " + (1 | h)", first + 0.4 * rng.normal(size=8)[data["h"]]),
            "nested": ("(1 | g / f)", first + 0.4 * np.choose(pd.factorize(data["f"])[0], world.among(count=3).T)),
            "modelled": (world.bar(prefix, f"1{label}"), first * np.exp(0.3 * data["z"])),
            "series": ("ar1(1 | g, time = year)", first + 0.5 * second * np.cos(data["year"] / 2)),
        }[kind]
        rights[dpar], eta[dpar] = " + ".join(filter(None, [terms, random])), eta[dpar] + effect
    if kind == "modelled":
        others.append("sd(g) ~ z")
    for dpar in () if resolved.categorical else (dpar for dpar in resolved.dpars if dpar not in locations):
        if rng.random() < (0.5 if dpar.startswith("sigma") else 0.2):
            terms, eta[dpar] = world.fixed(0.2, ("x", "z", "f"))
            if dpar.startswith("sigma") and kind in ("none", "intercept", "modelled") and rng.random() < 0.5:
                terms += " + " + world.bar(prefix, f"1{label}", options)
                eta[dpar] = eta[dpar] + 0.3 * world.among(prefix)[:, 0]
            others.append(f"{dpar} ~ {terms}")
    if family == "gaussian" and rng.random() < 0.2:
        data["v"], rights["mu"] = rng.uniform(0.02, 0.2, len(data)), rights["mu"] + " + meta_V(V = v)"
        eta["mu"] = eta["mu"] + np.sqrt(data["v"]) * rng.normal(size=len(data))
    left, names = world.respond("y", family, lambda dpar: intercept(dpar) + eta.get(dpar.partition("_")[0], 0))
    lefts = [left] if len(names) == 1 else [f"mu{k} = y{k}" for k in (1, 2)]
    formulas = [f"{left} ~ {right}" for left, right in zip(lefts, rights.values())]
    return Case(drm, formulas + others, data, family, method or pick(["ml", "ml", "reml", "map"]), names, world.env)


def stacked(rng, family=None, method=None):
    repeated = rng.random() < 0.4
    world = World(rng, int(rng.integers(20, 36) if repeated else rng.integers(50, 81)), 4 if repeated else 1)
    pick, traits = world.pick, [f"t{k}" for k in range(rng.integers(4, 8))]
    family = family or pick(STACKED + ["gaussian"] * 10 + ["poisson", "binomial", "nbinom2", "mixed"] * 2)
    families = {t: pick(["gaussian", "poisson", "gamma", "binomial"]) if family == "mixed" else family for t in traits}
    prefix, rank = pick(["", "", "", *FUNCTIONS]), int(rng.integers(1, 2 + (len(traits) > 5)))
    plain, source = family in ("gaussian", "lognormal", "poisson"), world.sources[prefix][0]
    kind = pick(["latent", "latent", "predicted"] + ["indep", "dep"] * (plain or repeated) + ["unique"] * plain)
    loadings = rng.choice([-1, 1], (rank, len(traits))) * rng.uniform(0.3, 0.8, (rank, len(traits)))
    shared, own = world.among(prefix, rank) @ loadings, 0.4 * world.among(prefix, len(traits))
    term, eta = {
        "latent": (f"latent(1 | g{source}, d = {rank}, unique = FALSE)", shared),
        "unique": (f"latent(1 | g{source}, d = {rank}, unique = TRUE)", shared + own),
        "predicted": (
            f"latent(1 | g{source}, d = {rank}, unique = FALSE, lv = ~ z)",
            shared + 0.5 * np.outer(world.data["z"], loadings[0]),
        ),
        "indep": (f"indep(1 | g{source})", own),
        "dep": (f"dep(1 | g{source})", shared + own),
    }[kind]
    terms = [pick(["1", "1 + x", "1 + shared(x)", "1 + shared(x) + column_coef(0 + x | trait)"]), prefix + term]
    if "x" in terms[0]:
        eta = eta + np.outer(world.data["x"], 0.2 + (terms[0] != "1 + shared(x)") * 0.3 * rng.normal(size=len(traits)))
    if repeated and plain and rng.random() < 0.4:
        terms.append("latent(1 | row, d = 1)")
        eta = eta + 0.6 * np.outer(rng.normal(size=len(eta)), rng.permutation(loadings[0]))
    elif rng.random() < 0.2:
        terms.append("(1 | h)")
        eta = eta + 0.4 * rng.normal(size=8)[world.data["h"], None]
    lefts = []
    for trait, own in zip(traits, eta.T):
        left, _ = world.respond(trait, families[trait], lambda dpar, own=own: intercept(dpar) + own * (dpar == "mu"))
        lefts.append(left if left == trait else f"{trait} = {left}")
    formulas = [f"traits({', '.join(lefts)}) ~ {' + '.join(terms)}"]
    family = families if family == "mixed" else family
    return Case(gllvm, formulas, world.data, family, method or pick(["ml", "ml", "reml", "map"]), traits, world.env)


def generate(seed):
    """Seven in ten are for `drm`."""
    return (distributional if seed % 10 < 7 else stacked)(np.random.default_rng(seed))
