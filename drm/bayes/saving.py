"""Priors as plain data, for a saved fit."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np

ALIASES = {"base_distribution": "base_dist"}  # arguments that a distribution keeps under another name


def constructor_arguments(distribution: Any) -> dict[str, Any] | None:
    """What makes a NumPyro distribution again, or None if it does not keep all of that as numbers and distributions."""
    kind = type(distribution)
    parameters = list(inspect.signature(kind.__init__).parameters.values())[1:]
    names = [p.name for p in parameters if p.name != "validate_args" and p.kind != p.VAR_KEYWORD]
    arguments = {name: getattr(distribution, ALIASES.get(name, name), None) for name in names}
    if "covariance_matrix" in arguments:  # any one of its three forms will do
        arguments = {name: arguments[name] for name in names if name not in ("covariance_matrix", "precision_matrix")}
    return arguments if all(map(_is_plain, arguments.values())) else None


def _is_plain(value: object) -> bool:
    return isinstance(value, str) or hasattr(value, "log_prob") or np.asarray(value).dtype.kind in "fiu"


def _classes() -> dict[str, type]:
    from numpyro import distributions

    found = {**vars(distributions), **vars(distributions.distribution)}
    return {k: v for k, v in found.items() if isinstance(v, type) and issubclass(v, distributions.Distribution)}


def priors_to_json(priors: Mapping[str, Any]) -> dict[str, Any]:
    """Each prior as the name of a NumPyro distribution and its arguments.

    >>> from numpyro.distributions import Normal
    >>> priors_to_json({"b": Normal(0, 2.5)})
    {'b': {'distribution': 'Normal', 'arguments': {'loc': 0, 'scale': 2.5}}}
    """

    def written(name: str, value: Any) -> Any:
        if not hasattr(value, "log_prob"):
            return value if isinstance(value, str) else np.asarray(value).tolist()
        kind, arguments = type(value), constructor_arguments(value)
        if arguments is None or _classes().get(kind.__name__) is not kind:
            raise TypeError(
                f"The prior for '{name}' is a {kind.__name__}, which cannot be saved as plain numbers. Use one of "
                "NumPyro's own distributions, or save fit.idata alone with fit.idata.to_netcdf(path)."
            )
        return {"distribution": kind.__name__, "arguments": {k: written(name, v) for k, v in arguments.items()}}

    return {name: written(name, distribution) for name, distribution in priors.items()}


def priors_from_json(data: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `priors_to_json`. It builds NumPyro's distributions and nothing else."""
    from drm.bayes.host import double_precision

    def read(key: str, value: Any) -> Any:
        if not isinstance(value, Mapping):
            return (tuple(value) if key.endswith("shape") else np.array(value)) if isinstance(value, list) else value
        if (kind := _classes().get(value.get("distribution", ""))) is None:
            raise ValueError(f"A saved prior names {value.get('distribution')!r}, which is not a NumPyro distribution.")
        return kind(**{k: read(k, v) for k, v in value["arguments"].items()})

    with double_precision():
        return {name: read(name, value) for name, value in data.items()}
