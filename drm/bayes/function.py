"""The model as an ordinary NumPyro function."""

import warnings
from collections.abc import Callable

import jax
import numpyro
from numpyro.distributions import Normal

from drm.arrays import Array
from drm.bayes.distributions import ParameterLaw, Range, ResponseLaw
from drm.bayes.names import constant_dpars
from drm.bayes.predictive import observed_cells
from drm.bayes.priors import Prior
from drm.bayes.variables import variables
from drm.description import Description
from drm.errors import FitWarning

SINGLE_PRECISION = (
    "JAX is computing in float32, which is too coarse for many models. Call numpyro.enable_x64() before running "
    "model.numpyro."
)


def model_function(description: Description, prior: Prior) -> Callable[..., None]:
    ranges = {name: Range(prior, name) for name in prior.parts}
    named = {variable.name: variable for variable in variables(description)}
    correlations = [variable for name, variable in named.items() if name.startswith("cor_")]
    constants = {dpar: scale for dpar, scale in constant_dpars(description).items() if dpar in named}

    def model(observed: bool = True) -> None:
        """Parameters on their natural scales, standard normals `z_*`, the effects `r_*`, and the responses `y`."""
        if not jax.config.jax_enable_x64:
            warnings.warn(SINGLE_PRECISION, FitWarning, stacklevel=1)
        values: dict[str, Array] = {}
        for name, allowed in ranges.items():
            natural = numpyro.sample(name, ParameterLaw(allowed, values))
            values[name] = allowed.scale.link(jax.numpy.asarray(natural))
        for dpar, scale in constants.items():
            numpyro.deterministic(dpar, scale.natural(values[f"b_{dpar}"][..., 0]))
        for variable in correlations:
            numpyro.deterministic(variable.name, variable.of(values))

        nodes = {}
        for field in description.fields:
            with numpyro.plate(f"node_{field.name}", field.source.nodes):
                z = numpyro.sample(f"z_{field.name}", Normal().expand([field.factor.rank]).to_event(1))
            nodes[field.name] = field.source.correlate(jax.numpy.asarray(z), field.shape_value(values))
        effects = description.effects(values, nodes)
        eta = description.predictors(values, {k: numpyro.deterministic(f"r_{k}", b) for k, b in effects.items()})

        for number, response in enumerate(description.responses, 1):
            suffix = f"_{number}" if len(description.responses) > 1 else ""
            with numpyro.plate(f"row{suffix}", len(response.rows)):
                law = ResponseLaw(response, eta, values, description.weights)
                numpyro.sample(f"y{suffix}", law, obs=observed_cells(response) if observed else None)

    return model
