"""Variance components on the link scale, and their shares: R squared, repeatability, heritability and signal.

A component is the variance that a term gives a row, averaged over the rows, which covers random slopes and modelled
SDs (Johnson 2014). The residual is the family's own variance on the link scale (Nakagawa and others 2017).
"""

from collections.abc import Callable
from functools import cached_property, partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd

from drm.arrays import Array, Floats, Ints
from drm.description import Response
from drm.effects.block import Block
from drm.effects.parameters import Values
from drm.families import Family, Hurdle
from drm.families.bivariate.margins import own
from drm.formula.factors import rows_by_code
from drm.quantities import Derived, estimated_blocks
from drm.results.rows import Predictors, Rows, is_residual_variance, response_names, strata
from drm.results.uncertainty import BATCH

if TYPE_CHECKING:
    from drm.results.fit import Fit


class Part(NamedTuple):
    """The rows of one response or trait, and the location that describes them."""

    label: str
    response: Response
    within: Ints  # among the response's rows
    location: str


class Variances(NamedTuple):
    """Each is shaped (..., parts)."""

    fixed: Floats
    blocks: dict[str, Floats]
    related: dict[str, Floats]  # the share of each block that follows its source, if `rho` leaves any that does not
    residual: Floats

    @property
    def unexplained(self) -> Floats:
        return sum(self.blocks.values()) + self.residual


class Components:
    def __init__(self, fit: "Fit") -> None:
        self.fit, self.description = fit, fit.estimates.description
        self.blocks = list(estimated_blocks(self.description))

    @cached_property
    def rows(self) -> Rows:
        return Rows(self.fit, effects="average")

    @cached_property
    def parts(self) -> list[Part]:
        (code, names), found = strata(self.fit), []
        for response in self.description.responses:
            locations = response.family.locations
            for within in rows_by_code(code[response.rows]):
                name = "" if self.fit.stratum is None else names[code[response.rows[within[0]]]]
                labels = [name] if len(locations) == 1 else [f"{name} {each}".strip() for each in locations]
                labels = response_names(response, self.fit) if response.family.responses == 2 else labels
                found += [Part(label, response, within, location) for label, location in zip(labels, locations)]
        return sorted(found, key=lambda part: code[part.response.rows[part.within[0]]])

    @cached_property
    def known(self) -> dict[str, Floats]:
        """For each location of a meta-analysis, the sampling variance of each row; NaN where it has no response."""
        if not any("meta_V(" in text for text in self.fit.model.formulas.texts):
            return {}
        y = self.rows.responses[0].y
        return {f"mu{k}": y[f"known{k}"] + 0 * y[f"y{k}"] for k in ("", "1", "2") if f"known{k}" in y}

    @cached_property
    def sampling_variance(self) -> Floats:
        """The typical one of Higgins and Thompson (2002): (n - p) / tr(W - W X (X' W X)^-1 X' W), with W = 1 / v."""
        found = []
        for location, variance in self.known.items():
            x, w = self.description.regressions[location].working.dense(), np.nan_to_num(1 / variance)
            trace = w.sum() - np.trace(np.linalg.solve(x.T * w @ x, x.T * w**2 @ x))
            found.append((np.count_nonzero(w) - x.shape[1]) / trace)
        return np.array(found)

    def _reduce(self, by_dpar: Callable[[str], Array], reduce: Callable[..., Array], leading: tuple) -> Floats:
        whole = {dpar: by_dpar(dpar) for dpar in dict.fromkeys(part.location for part in self.parts)}
        whole = {dpar: np.broadcast_to(x, (*leading, self.rows.size)) for dpar, x in whole.items()}
        return np.stack([reduce(whole[p.location][..., p.response.rows[p.within]], axis=-1) for p in self.parts], -1)

    def variances(self, values: Values) -> Variances:
        rows, leading = self.rows, np.shape(next(iter(values.values())))[:-1]
        eta = rows.predictors(values, rows.effects(values, {}))
        blocks, related = dict[str, Floats](), dict[str, Floats]()
        for reach in rows.reaches:
            following = [field for field in reach.fields if field.source is reach.block.source]
            for found, fields in ((blocks, reach.fields), (related, following)):
                variance = self._reduce(lambda d, r=reach, f=fields: r.covariance(values, d, d, f), np.mean, leading)  # type: ignore[misc]
                found[reach.block.name] = variance
        offsets = {dpar: regression.design.offset for dpar, regression in rows.regressions.items()}
        fixed = self._reduce(lambda dpar: eta[dpar] - offsets.get(dpar, 0.0), partial(np.var, ddof=1), leading)
        spread = {dpar: np.broadcast_to(rows.covariance(values, dpar, dpar), eta[dpar].shape) for dpar in eta}
        return Variances(
            fixed, blocks, related, np.stack([self._residual(part, eta, spread) for part in self.parts], -1)
        )

    def _residual(self, part: Part, eta: Predictors, spread: Predictors) -> Floats:
        family, rows = part.response.family, part.response.rows[part.within]
        y = {key: column[part.within] for key, column in part.response.y.items()}
        # Over the random effects E mu = exp(eta + v / 2) under a log link, and E sigma^2 = exp(eta + v)^2.
        shift = {d: (1.0 if d in family.scale_of else 0.5) * (link.name == "log") for d, link in family.links.items()}
        eta = {dpar: eta[dpar][..., rows] + share * spread[dpar][..., rows] for dpar, share in shift.items()}
        leading = eta[part.location].shape[:-1]
        if is_residual_variance(part.response):
            return np.zeros(leading)
        if family.responses == 2:
            k = int(part.location[-1])
            family, eta, y = family.margins[k - 1], own(eta, k), own(y, k)  # type: ignore[attr-defined]
        if family.gaussian_in and not isinstance(family, Hurdle):
            return np.exp(2 * eta["sigma"]).mean(axis=-1)
        found = [_link_residual(family, {dpar: x[at] for dpar, x in eta.items()}, y) for at in np.ndindex(leading)]
        return np.reshape(found, leading)

    def share(self, of: Callable[[Variances], Floats], values: Values) -> Floats:
        """`of` the components, in batches that keep draws by rows small."""
        values = {name: values[name] for name in self.description.coordinates.parameters}
        shape, size = np.shape(next(iter(values.values()))), max(1, BATCH // self.description.size)
        if len(shape) != 2 or shape[0] <= size:
            return of(self.variances(values))
        batches = ({name: x[at : at + size] for name, x in values.items()} for at in range(0, shape[0], size))
        return np.concatenate([of(self.variances(batch)) for batch in batches])


def _link_residual(family: Family, eta: Predictors, y: Predictors) -> float:
    if family.name == "gaussian":  # under the log link, by the lognormal approximation
        return float(np.log1p(np.exp(2 * eta["sigma"]).mean() / np.exp(eta["mu"]).mean() ** 2))
    return family.link_residual(eta, y)


def _marginal(v: Variances) -> Floats:
    return v.fixed / (v.fixed + v.unexplained)


def _conditional(v: Variances) -> Floats:
    return 1 - v.residual / (v.fixed + v.unexplained)


def _share(blocks: list[Block], related: bool, v: Variances) -> Floats:
    return sum((v.related if related else v.blocks)[block.name] for block in blocks) / v.unexplained


def shares(fit: "Fit") -> dict[str, Derived]:
    """R squared; and, given the fixed effects, the share of each grouping, of a pedigree, of a tree, and I squared."""
    components = Components(fit)
    found: dict[str, Callable[[Variances], Floats]] = {"r2_marginal": _marginal, "r2_conditional": _conditional}
    locations = {part.location for part in components.parts}
    blocks = [block for block in components.blocks if any(member.dpar in locations for member in block.members)]
    if fit.stratum is None:  # stacked traits have their own
        for grouping in dict.fromkeys(block.grouping for block in blocks):
            found[f"repeatability_{grouping}"] = partial(_share, [b for b in blocks if b.grouping == grouping], False)
        for name, level in (("heritability", "animal"), ("phylo_signal", "phylogenetic")):
            if chosen := [block for block in blocks if block.level == level]:
                found[name] = partial(_share, chosen, True)
        if components.known and all(variance.all() for variance in components.known.values()):
            found["I2"] = lambda v: v.unexplained / (v.unexplained + components.sampling_variance)
    labels = [part.label for part in components.parts]
    return {name: Derived(partial(components.share, of), labels, "proportion") for name, of in found.items()}


def r2(fit: "Fit") -> pd.DataFrame:
    """The share of variance on the link scale that the fixed effects explain, and that they and the random ones do.

    There is a row for each response. `confint(["r2_marginal", "r2_conditional"])` gives intervals.

    >>> import drm
    >>> drm.fit("body_mass_g ~ sex + (1 | species)", drm.datasets.penguins()).r2().round(2).values.tolist()
    [[0.18, 0.84]]
    """
    known = shares(fit)
    found = {kind: fit.estimates.estimate(known[f"r2_{kind}"].function) for kind in ("marginal", "conditional")}
    labels = [label or fit.estimates.description.responses[0].name for label in known["r2_marginal"].labels]
    return pd.DataFrame(found, pd.Index(labels, name="response"))


def _intervals(fit: "Fit", names: list[str], needs: str, options: dict) -> pd.DataFrame:
    known = fit.named_quantities()
    if not (found := [name for name in known if name in names]):
        instead = "" if fit.stratum is None else " For stacked traits, use the extract_ methods."
        raise ValueError(f"This needs {needs} in the formula of the response.{instead}")
    return fit.confint(found, **options)


def repeatability(fit: "Fit", **options: object) -> pd.DataFrame:
    """Each grouping's share of the variance that the fixed effects leave, with the options of `confint`.

    >>> import drm
    >>> fit = drm.fit("body_mass_g ~ sex + (1 | species)", drm.datasets.penguins())
    >>> fit.repeatability()[["estimate", "lower", "upper"]].round(2).values.tolist()
    [[0.81, 0.58, 0.99]]
    """
    names = [f"repeatability_{block.grouping}" for block in fit.estimates.description.blocks]
    return _intervals(fit, names, "a random effect", options)


def heritability(fit: "Fit", **options: object) -> pd.DataFrame:
    """The share of `animal()` in the variance that the fixed effects leave, with the options of `confint`.

    >>> import drm, pandas as pd
    >>> pedigree = pd.DataFrame({"id": [1, 2, 3, 4, 5, 6], "sire": ["a", "b"] * 3, "dam": ["c", "d"] * 3})
    >>> data = {"id": [1, 2, 3, 4, 5, 6], "y": [1.0, 2.9, 2.1, 2.4, 1.2, 3.3]}
    >>> drm.fit("y ~ animal(1 | id, pedigree = p)", data, env={"p": pedigree}).heritability().index.tolist()
    ['heritability']
    """
    return _intervals(fit, ["heritability"], "an animal() term", options)


def phylo_signal(fit: "Fit", **options: object) -> pd.DataFrame:
    """The share of the tree in the variance that the fixed effects leave, with the options of `confint`.

    With one Gaussian row for each tip of an ultrametric tree, this is Pagel's lambda.

    >>> import drm
    >>> tree = drm.random_tree(20, seed=1)
    >>> data = {"species": tree.tips, "y": [k // 4 + k % 3 for k in range(20)]}
    >>> drm.fit("y ~ phylo(1 | species, tree = tree)", data, env={"tree": tree}).phylo_signal().index.tolist()
    ['phylo_signal']
    """
    return _intervals(fit, ["phylo_signal"], "a phylo() term", options)
