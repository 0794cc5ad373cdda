"""A fit as an ArviZ result, laid out alike under every method."""

import re
from collections.abc import Collection, Iterator
from importlib.metadata import version
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from drm.arrays import Floats
from drm.bayes import predictive
from drm.bayes.pointwise import log_likelihood
from drm.bayes.pooling import under_tree
from drm.bayes.rotation import alignment, turn_nodes, turn_values
from drm.bayes.variables import Variable, covariance_variable, factor_variables, members_axis, variables
from drm.description import Description
from drm.errors import suggestion
from drm.estimates import Draws
from drm.formula import Factor

GROUPS = ("effects", "covariances", "log_likelihood", "prior", "prior_predictive", "posterior_predictive")
LARGE = 10_000_000  # numbers, past which one of the first three is built only on request
CHAINS = 4  # that independent draws are dealt into, as ArviZ's diagnostics and rank plots need several


class Source(NamedTuple):
    """The draws that a result is made from, with the chains end to end."""

    draws: Draws
    chains: int
    descriptions: tuple[Description, ...]  # in each chain these take turns


def to_idata(fit: Any, *, draws: int = 1000, groups: Collection[str] = (), seed: int | None = 0) -> xr.DataTree:
    """The posterior, the data, and whichever of these `groups` are asked for.

    "prior", "prior_predictive" and "posterior_predictive" are built on request. So are "effects" (`r_*`),
    "covariances" (`Sigma_*`) and "log_likelihood" when they are large. `draws` is the number taken from the prior, and
    from a Laplace approximation; a NUTS fit gives all of its own.

    >>> import drm
    >>> fit = drm.fit("body_mass_g ~ sex + (1 | species)", drm.datasets.penguins())
    >>> to_idata(fit, groups=["posterior_predictive"]).posterior_predictive["body_mass_g"].shape
    (4, 250, 333)
    """
    description, rng = fit.estimates.description, np.random.default_rng(seed)
    count = fit.estimates.count if fit.method == "nuts" else _checked_count(draws)
    wanted = _checked_groups(groups) | _small_groups(description, count)
    joint = bool(wanted & {"effects", "log_likelihood", "posterior_predictive"})
    source = source_of(fit, draws, rng, joint)
    posterior = _parameters(description, source.draws, wanted)
    posterior |= fit.posterior_variables(source.draws)
    datasets = {"posterior": dataset(posterior, source.chains), **_data(description)}
    if fit.method == "nuts":
        statistics = {name: xr.DataArray(each.ravel()) for name, each in fit.estimates.statistics.items()}
        datasets["sample_stats"] = dataset(statistics, source.chains)
    if "log_likelihood" in wanted:
        values, integrated = pointwise(source)
        datasets["log_likelihood"] = dataset(by_row(description, values), source.chains)
        datasets["log_likelihood"].attrs["own_effects"] = "integrated out" if integrated else "none"
    if "posterior_predictive" in wanted:
        cells = predictive.responses(description, source.draws.values, source.draws.effects, rng)
        datasets["posterior_predictive"] = dataset(_responses(description, cells), source.chains)
    if wanted & {"prior", "prior_predictive"}:
        datasets |= _prior(fit.model, _checked_count(draws), rng, wanted)
    return _tree(datasets, method=fit.method, formulas="; ".join(fit.model.formulas.texts))


def prior_idata(model: Any, draws: int, seed: int | None) -> xr.DataTree:
    wanted = {"prior_predictive"} | _small_groups(model.description, draws)
    return _tree(_prior(model, draws, np.random.default_rng(seed), wanted) | _data(model.description))


def source_of(fit: Any, draws: int, rng: np.random.Generator, effects: bool = True) -> Source:
    estimates = fit.estimates
    if fit.method == "nuts":
        sample = estimates.sample if effects else Draws(estimates.parameters, {}, {})
        return Source(sample, estimates.chains, fit.model.descriptions)
    description, drawn = estimates.description, estimates.draws(_checked_count(draws), rng, effects)
    turns = alignment(description, drawn.values, estimates.values)
    values, scores = turn_values(description, drawn.values, turns), turn_nodes(description, drawn.scores, turns)
    return Source(Draws(values, scores, drawn.effects), CHAINS, (description,))


def pointwise(source: Source, unit: np.ndarray | None = None) -> tuple[Floats, bool]:
    """`log_likelihood`, with each draw under its own tree."""
    draws, _, trees = source
    results = [log_likelihood(each, under_tree(draws, trees, at), unit) for at, each in enumerate(trees)]
    values = np.stack([values for values, _ in results], axis=1)
    return values.reshape(-1, values.shape[-1]), results[0][1]


def _checked_count(draws: object) -> int:
    if not isinstance(draws, int | np.integer) or isinstance(draws, bool) or draws < 1:
        raise ValueError(f"draws must be a whole number of at least 1, not {draws!r}.")
    return -(-int(draws) // CHAINS) * CHAINS


def _checked_groups(groups: Collection[str]) -> set[str]:
    wanted = {groups} if isinstance(groups, str) else set(groups)
    for name in wanted - {*GROUPS, "posterior", "sample_stats", "observed_data", "constant_data"}:
        raise ValueError(f"There is no group {name!r}. {suggestion(name, GROUPS)}")
    return wanted


def _small_groups(description: Description, count: int) -> set[str]:
    nodes = sum(field.source.nodes * field.factor.rank for field in description.fields)
    effects = max(nodes, sum(len(block.levels) * len(block.members) for block in description.blocks))
    sizes = {
        "effects": effects,
        "covariances": sum(len(block.members) ** 2 for block in description.blocks if block.low_rank),
        "log_likelihood": max(effects, description.size),
    }
    return {name for name, size in sizes.items() if size * count <= LARGE}


def _prior(model: Any, count: int, rng: np.random.Generator, wanted: set[str]) -> dict[str, xr.Dataset]:
    description = model.description
    with np.errstate(over="ignore"):
        draws = predictive.prior_draws(description, model.penalty, count, rng)
        datasets = {"prior": dataset(_parameters(description, draws, wanted), 1)}
        if "prior_predictive" in wanted:
            cells = predictive.responses(description, draws.values, draws.effects, rng)
            datasets["prior_predictive"] = dataset(_responses(description, cells), 1)
    return datasets


def _parameters(description: Description, draws: Draws, wanted: set[str]) -> dict[str, xr.DataArray]:
    chosen: list[Variable] = [*variables(description)]
    for block in (block for block in description.blocks if block.level != "known"):
        chosen += factor_variables(block)
        if block.low_rank and "covariances" in wanted:
            chosen.append(covariance_variable(block))
        if "effects" in wanted:
            axes = {f"{block.name}_level": block.levels, members_axis(block): block.labels}
            chosen.append(Variable(f"r_{block.name}", lambda _, name=block.name: draws.effects[name], {**axes}))  # type: ignore[misc]
    return {
        variable.name: xr.DataArray(
            variable.of(draws.values), {k: list(v) for k, v in variable.axes.items()}, ["sample", *variable.axes]
        )
        for variable in chosen
    }


def dataset(arrays: dict[str, xr.DataArray], chains: int) -> xr.Dataset:
    """Split the first axis of each array into chains and draws."""
    split, coords = {}, dict[Any, Any]()
    for name, array in arrays.items():
        coords |= {key: coord.variable for key, coord in array.coords.items() if array.dims[0] not in coord.dims}
        split[name] = ("chain", "draw", *array.dims[1:]), array.values.reshape(chains, -1, *array.shape[1:])
        coords |= {"chain": np.arange(chains), "draw": np.arange(len(array) // chains)}
    whole = xr.Dataset(split, coords)
    return whole.rename({name: _plain(name) for name in whole.variables if "/" in str(name)})


def _tree(datasets: dict[str, xr.Dataset], **attrs: str) -> xr.DataTree:
    for each in datasets.values():
        each.attrs |= {"inference_library": "drm", "inference_library_version": version("drm-gllvm")}
    tree = xr.DataTree.from_dict(dict(datasets))
    tree.attrs |= attrs
    return tree


def _plain(name: object) -> str:
    """xarray keeps the slash for its groups, and ArviZ has dimensions of these names."""
    text = str(name).replace("/", "_")
    return f"{text}_" if text in ("chain", "draw", "sample", "row", "response") else text


def response_name(description: Description) -> str:
    """One name serves the data, their predictions and their log-likelihoods, so that ArviZ pairs them."""
    if len(description.responses) > 1:
        return "value"
    name = description.responses[0].name
    return _plain(counted[1] if (counted := re.match(r"cbind\((.+?),", name)) else name.replace(", ", "_"))


def row_labels(index: pd.Index) -> np.ndarray:
    """The data's index, in a form that netCDF can hold; positions, if it does not tell the rows apart."""
    if not index.is_unique:
        return np.arange(len(index))
    if index.dtype.kind in "iuf":
        return index.to_numpy()
    return np.array([", ".join(map(str, key)) if isinstance(key, tuple) else str(key) for key in index])


def by_row(description: Description, values: Floats) -> dict[str, xr.DataArray]:
    coords: dict[str, Any] = {"row": row_labels(description.table.index)}
    if values.ndim == 3:
        names = description.responses[0].name.split(", ")
        coords["response"] = names if len(set(names)) == 2 == len(names) else ["y1", "y2"]
    return {response_name(description): xr.DataArray(values, coords, ["sample", *coords])}


def _responses(description: Description, cells: Floats) -> dict[str, xr.DataArray]:
    """Counts and categories are integers, by which ArviZ knows to draw them as such."""
    whole = all(response.family.discrete for response in description.responses) and (np.abs(cells) < 2**62).all()
    return by_row(description, cells.astype(int) if whole else cells)


def _data(description: Description) -> dict[str, xr.Dataset]:
    cells = np.empty((1, description.size, *predictive.observed_cells(description.responses[0]).shape[1:]))
    for response in description.responses:
        cells[0, response.rows] = predictive.observed_cells(response)
    ((name, observed),) = _responses(description, cells).items()
    constant = {_plain(key): ("row", column) for key, column in _columns(description) if _plain(key) != name}
    return {
        "observed_data": xr.Dataset({name: observed.isel(sample=0)}),
        "constant_data": xr.Dataset(constant, {"row": observed.row}),
    }


def _columns(description: Description) -> Iterator[tuple[str, np.ndarray]]:
    table = description.table
    for name in table.read:
        column = table.column(name)
        yield name, np.array([*column.levels, ""])[column.codes] if isinstance(column, Factor) else np.array(column)
    if (description.weights != 1).any():
        yield "(weights)", description.weights
