"""A fit in one netCDF file, which ArviZ opens too; and a fit as a pickle, for worker processes.

Beside ArviZ's groups the file has the group "drm": a JSON record, and the numeric arrays that it refers to. It holds
what the user gave (formulas, data, trees, priors) and the estimates by label on their natural scales, but no working
coordinates. Loading builds the model again and checks its log-likelihood. Every later release must read every
format: `tests/results/saved` keeps a file of each.
"""

import json
import os
from collections.abc import Iterator, Mapping
from copy import copy
from functools import cached_property
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import numpy as np

from drm.arrays import Floats
from drm.description import Description
from drm.effects.covariances import Correlated
from drm.effects.parameters import Values
from drm.errors import DataError, FormulaError
from drm.estimates import Estimates
from drm.formula import Call, Expr, Name
from drm.formula.expressions import children
from drm.laplace.approximation import Approximation
from drm.laplace.fitting import marginal_for
from drm.results.plain import Reader, Writer
from drm.results.rows import used_data
from drm.sources import read_tree

if TYPE_CHECKING:
    from drm.results.fit import Fit

FORMAT = 1
PACKAGES = ("drm", "gllvm")
TOLERANCE = 1e-3  # in the log-likelihood

type Natural = dict[str, dict[str, float]]  # by parameter and label


def _rebase(description: Description, natural: Natural, to_written: bool) -> Natural:
    """A `root` is a Cholesky factor of a covariance: inside of centred columns, and in a file of those as written."""
    natural = {name: dict(entries) for name, entries in natural.items()}
    for block in (block for block in description.blocks if block.basis is not None):
        (covariance,), entries, labels = block.covariances, natural[f"root_{block.name}"], block.labels
        assert isinstance(covariance, Correlated) and block.basis is not None
        for members in filter(covariance.is_constant, covariance.sets):
            lower, basis = np.tril_indices(len(members)), block.basis[np.ix_(members, members)]
            keys, old = [f"{labels[members[i]]}, {labels[members[j]]}" for i, j in zip(*lower)], np.zeros(basis.shape)
            old[lower] = [entries[key] for key in keys]
            new = np.linalg.qr((basis @ old if to_written else np.linalg.solve(basis, old)).T, mode="r").T
            new *= np.where(np.signbit(new.diagonal()) == np.signbit(old.diagonal()), 1, -1)
            entries.update(zip(keys, new[lower].tolist()))
    return natural


def _natural(description: Description, values: Values) -> Natural:
    parameters = description.coordinates.parameters.items()
    return _rebase(description, {k: dict(zip(p.labels, p.natural(values[k]).tolist())) for k, p in parameters}, True)


@np.errstate(divide="ignore")
def _link(description: Description, natural: Natural) -> dict[str, Floats]:
    natural, values = _rebase(description, natural, False), {}
    for name, parameter in description.coordinates.parameters.items():
        link = parameter.link(np.array([natural[name][label] for label in parameter.labels]))
        values[name] = np.nan_to_num(link, posinf=40.0, neginf=-40.0)  # a limit that rounding reached
    return values


def _state(estimates: Estimates, by_label: bool) -> dict[str, Any]:
    if not isinstance(estimates, Approximation):
        return {"method": estimates.method, "draws": estimates.state()}  # type: ignore[attr-defined]
    values = {"natural": _natural(estimates.description, estimates.values)} if by_label else {"link": estimates.values}
    known = {name: getattr(estimates, name) for name in ("method", "options", "converged", "problems", "nodes")}
    return known | values


def _estimates(model: Any, state: Mapping[str, Any]) -> Estimates:
    if (method := state["method"]) == "nuts":
        from drm.bayes.posterior import Posterior

        return Posterior.from_state(model, state["draws"])
    marginal = marginal_for(model.description, method, model.penalty if method == "map" else None, **state["options"])
    layout, values = marginal.layout, state.get("link") or _link(marginal.description, state.get("natural", {}))
    u = np.zeros(layout.size)
    u[: layout.flat.size] = layout.flat.theta(values)
    for name, numbers in layout.nodes.items():  # only where the search for the mode begins
        if np.shape(nodes := state["nodes"].get(name)) == numbers.shape:
            u[numbers] = nodes
    if (point := marginal.at(layout.outer.theta(values), u)) is None:
        raise DataError("its likelihood is not finite at the saved estimates")
    return Approximation(marginal, point, method, state["converged"], state["problems"])


def reduce(fit: "Fit") -> tuple:
    """Compiled code cannot be pickled, so the receiving process finds the mode again."""
    model = copy(fit.model)
    for name in [name for name in vars(model) if isinstance(getattr(type(model), name, None), cached_property)]:
        delattr(model, name)
    return _rebuild, (model, [_state(each.estimates, False) for each in fit.optima])


def _rebuild(model: Any, states: list[Mapping[str, Any]]) -> "Fit":
    best, *others = (_estimates(model, state) for state in states)
    return model.fit_class(model, best, others)


def _options(expr: Expr) -> Iterator[tuple[str, str]]:
    """Each name that is given to a keyword or to all_of(), with that keyword."""
    if isinstance(expr, Call):
        given = [*expr.kwargs, *(("names", each) for each in expr.args if expr.name == "all_of")]
        yield from ((value.name, key) for key, value in given if isinstance(value, Name))
    for child in children(expr):
        yield from _options(child)


def _objects(model: Any) -> dict[str, Any]:
    """The objects that the formulas use. A tree is saved itself, and not the path of its file."""
    sides = [side for s in model.formulas.statements for side in s[1:] if not isinstance(side, float | None)]
    roles = dict(pair for side in sides for pair in _options(side))
    env = {name: value for name, value in model.env.items() if name in roles or name not in model.data}
    for name in (name for name in env if roles.get(name, "").startswith("tree") and env[name] is not None):
        several = type(env[name]) in (list, tuple) or type(env[name]).__name__ == "TreeList"
        env[name] = [read_tree(tree) for tree in env[name]] if several else read_tree(env[name])
    return env


def save(fit: "Fit", path: str | os.PathLike, idata: Any = None) -> None:
    """Write the fit to one netCDF file, for `drm.load` or `arviz.from_netcdf`. A file at `path` is replaced whole.

    It holds the columns of the data that the model uses, and `fit.idata` unless another `idata` is given.

    >>> import drm, pathlib, tempfile
    >>> path = pathlib.Path(tempfile.mkdtemp()) / "mass.nc"
    >>> drm.fit("body_mass_g ~ sex", drm.datasets.penguins()).save(path)
    >>> drm.load(path).nobs
    333
    """
    import xarray as xr

    from drm.bayes.saving import priors_to_json

    model, writer, path = fit.model, Writer(), Path(path).expanduser().resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"There is no folder '{path.parent}' to save the fit in. Make it first.")
    arguments = {name: value for name, value in model.arguments.items() if name != "priors"} | {"env": _objects(model)}
    record = {
        "package": next(p for cls in type(model).__mro__ if (p := cls.__module__.partition(".")[0]) in PACKAGES),
        "formulas": model.formulas.texts,
        "data": writer.write(used_data(model)),
        "arguments": writer.write(arguments),
        "priors": priors_to_json(model.priors),
        "optima": writer.write([_state(each.estimates, True) for each in fit.optima]),
        "loglik": fit.loglik,
    }
    arrays = {f"array{k}": array for k, array in enumerate(writer.arrays)}
    arrays["record"] = np.frombuffer(json.dumps(record).encode(), np.uint8)
    own = xr.Dataset({name: (f"{name}_length", array) for name, array in arrays.items()})
    own.attrs = {"format": FORMAT, "written_by": f"drm-gllvm {version('drm-gllvm')}"}
    tree = (fit.idata if idata is None else idata).copy()
    tree["drm"] = own
    encoding = {"/drm": {name: {"zlib": True, "complevel": 1, "fletcher32": True} for name in arrays}}
    with TemporaryDirectory(dir=path.parent, prefix=".saving") as folder:
        tree.to_netcdf(draft := Path(folder) / "fit.nc", engine="h5netcdf", encoding=encoding)
        with draft.open("r+b") as file:
            os.fsync(file)
        draft.replace(path)


def load(path: str | os.PathLike, family: object = None) -> "Fit":
    """The fit that `Fit.save` wrote, of either package. A family of your own is not saved, so pass it as `family`.

    >>> import drm, pathlib, tempfile
    >>> path = pathlib.Path(tempfile.mkdtemp()) / "mass.nc"
    >>> drm.fit("body_mass_g ~ sex", drm.datasets.penguins()).save(path)
    >>> drm.load(path).predict({"sex": ["male"]}).round().tolist()
    [4546.0]
    """
    import xarray as xr

    with Path(path).expanduser().open("rb") as file:  # a local file, and never an address
        try:
            tree = xr.load_datatree(file, engine="h5netcdf")
        except (OSError, ValueError, KeyError, RuntimeError) as error:
            raise DataError(
                f"'{path}' cannot be read as a saved fit: it is truncated, damaged or not netCDF ({error}). "
                "Copy it again from where it was written, or fit and save again."
            ) from None
    if "drm" not in tree.children or not isinstance(number := tree["drm"].attrs.get("format"), int | np.integer):
        raise DataError(f"'{path}' is netCDF, but Fit.save did not write it. Try arviz.from_netcdf.")
    own = tree["drm"].to_dataset()
    if number > FORMAT:
        raise DataError(
            f"'{path}' has format {number}, from {own.attrs.get('written_by')}, and this version reads formats up to "
            f"{FORMAT}. Upgrade drm-gllvm to read it."
        )
    try:
        fit = _read(own, family)
    except FormulaError:
        raise
    except (ValueError, KeyError, TypeError, IndexError) as error:
        raise DataError(f"'{path}' does not hold a fit that can be restored: {error}. Fit and save again.") from error
    fit.idata = tree.drop_nodes("drm")
    return fit


def _read(own: Any, family: object) -> "Fit":
    record = json.loads(own["record"].values.tobytes())
    arrays = {int(name.removeprefix("array")): array.values for name, array in own.items() if name != "record"}
    reader, priors = Reader(arrays, family), record["priors"]
    if priors:
        from drm.bayes.saving import priors_from_json

        priors = priors_from_json(priors)
    if record["package"] not in PACKAGES:
        raise DataError(f"it names the unknown package {record['package']!r}")
    data, arguments = reader.read(record["data"]), reader.read(record["arguments"])
    model = import_module(record["package"]).Model(record["formulas"], data, priors=priors, **arguments)
    fit = _rebuild(model, reader.read(record["optima"]))
    if not np.isclose(fit.loglik, record["loglik"], rtol=1e-9, atol=TOLERANCE, equal_nan=True):
        raise DataError(f"its log-likelihood was {record['loglik']:.4f} when saved, and is {fit.loglik:.4f} now")
    return fit
