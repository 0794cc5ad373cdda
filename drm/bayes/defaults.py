"""Default priors: weakly informative, suited to the link, and scaled to the data so that units never matter."""

from dataclasses import dataclass, replace

import numpy as np

from drm.arrays import Bools, Floats, Ints
from drm.bayes.laws import Default, Given
from drm.description import Description, Response
from drm.effects.block import Block
from drm.effects.covariances import Correlated
from drm.effects.parameters import Parameter
from drm.effects.regression import Regression
from drm.effects.scaling import centre, column_sizes
from drm.families import Family
from drm.families.links import LATENT_VARIANCE
from drm.formula import Design

COEFFICIENT_SD = 2.5  # of a location's coefficients, in spreads of the response for each SD of the predictor
OTHER_SD = 1.0  # of the coefficients of scales, shapes and correlations
SD_SCALE = 1.5  # of the half-t on an SD, in units of its predictor
LOADING_SD = 1.5  # the least biased for presences in studies/binary_factors.py, where 2 lets loadings near a runaway
LKJ = 1.0

# The intercepts of dpars other than locations and scales, by link.
INTERCEPTS = {
    "logit": Default.of(0.0, 1.0, 1.0, 1.0),  # a uniform probability
    "atanh": Default.correlation(1.0),
    "logitm1": Default.of(0.0, 1.0, 2.0, 2.0),  # a Tweedie power, kept off 1 and 2
    "logm2": Default.of(np.log(8), 1.25),  # degrees of freedom, from 2.7 to 95
}


@dataclass(frozen=True, eq=False)
class ParameterPrior:
    """The prior of one parameter is that of x = forms @ link, where `forms` has determinant 1.

    For a regression, x holds the coefficients of the centred columns. Otherwise `forms` is None, and x is the link.
    """

    parameter: Parameter
    default: Default
    forms: Floats | None = None
    tied: tuple[str, Floats] | None = None  # x[0] gains these multiples of an earlier parameter
    given: tuple[Given, ...] = ()  # these replace the default at their places


def default_priors(description: Description) -> dict[str, ParameterPrior]:
    starts = [(response, response.family.start(response.y)) for response in description.responses]
    priors = [
        prior
        for dpar, regression in description.regressions.items()
        if regression.parameter.size
        for prior in _coefficients(dpar, regression, description, starts)
    ]
    priors += [prior for block in description.blocks for prior in _block(block, description)]
    found = {prior.parameter.name: prior for prior in priors}
    return {
        name: found.get(name) or _plain(parameter) for name, parameter in description.coordinates.parameters.items()
    }


def _plain(parameter: Parameter) -> ParameterPrior:
    if parameter.kind == "rho":
        return ParameterPrior(parameter, INTERCEPTS["logit"])
    law = Default.of(parameter.origin, parameter.scale)  # a source's shape, or the logs of gaps between cutpoints
    if parameter.support == "ordered":
        law = law.replaced(slice(1), Default.of(parameter.origin[0], COEFFICIENT_SD))
    return ParameterPrior(parameter, law)


def _coefficients(
    dpar: str, regression: Regression, description: Description, starts: list[tuple[Response, dict]]
) -> list[ParameterPrior]:
    own = [(response, start) for response, start in starts if dpar in response.family.dpars]
    target, width = np.full(description.size, np.nan), np.ones(description.size)
    for response, start in own:
        family = response.family
        target[response.rows] = start[dpar] - regression.design.offset[response.rows]
        if family.cutpoints:
            target[response.rows] -= start["cutpoints"][0]
        width[response.rows] = _link_width(family, dpar)
    used = ~np.isnan(target) & (description.weights > 0)
    first = own[0][0]
    if first.cutpoints and first.cutpoints.support == "ordered":
        return _beside_cutpoints(regression, first.cutpoints, COEFFICIENT_SD * width)

    columns, stratum = _intercepts(regression.design, used)
    counts = np.maximum(np.bincount(stratum[used], minlength=max(len(columns), 1)), 1)

    def average(values: Floats) -> Floats:
        return np.bincount(stratum[used], values[used], len(counts)) / counts

    if dpar in first.family.locations:
        # The spread is that of the response itself: residuals would understate the effect of a strong predictor.
        mean = average(target) * bool(len(columns))
        gaps, farthest = np.where(used, np.abs(target - mean[stratum]), 0), np.zeros(len(counts))
        np.maximum.at(farthest, stratum, gaps)
        spread = np.maximum(np.maximum(np.sqrt(average(gaps**2)), farthest / 3)[stratum], description.units[dpar])
        for response, _ in own:
            if response.family.binary or response.family.categorical:
                spread[response.rows] = width[response.rows]
        prior = _regression(regression, COEFFICIENT_SD * spread)
        intercepts = Default.of(mean[: len(columns)], prior.default.scale[columns])
    else:
        link = first.family.links[dpar].name
        prior = _regression(regression, np.full(description.size, COEFFICIENT_SD if link == "logit" else OTHER_SD))
        if link == "log" and dpar.startswith("sigma"):
            unit = np.exp(target)
            for response, _ in own:
                if location := response.family.scale_of.get(dpar):
                    log_unit = np.log(description.units[location]) - regression.design.offset
                    unit[response.rows] = np.exp(log_unit[response.rows])
                elif response.family.discrete:
                    unit[response.rows] = 1 / SD_SCALE
            intercepts = Default.half_t(SD_SCALE * np.exp(average(np.log(unit)))[: len(columns)])
        else:
            centres = average(target) * (link != "identity")  # a slant is as likely to the left as to the right
            intercepts = INTERCEPTS.get(link) or Default.of(centres[: len(columns)], COEFFICIENT_SD)
    return [replace(prior, default=prior.default.replaced(columns, intercepts))]


def _intercepts(design: Design, used: Bools) -> tuple[Ints, Ints]:
    """The intercept, or the indicators that stand for it as in `0 + trait`, and which of them each row has."""
    full = np.flatnonzero((design.value[used] == 1).all(axis=0))
    stratum = np.zeros(len(design), int)
    if not len(full):
        return full, stratum
    columns, stratum[used] = np.unique(design.index[used, full[0]], return_inverse=True)
    return columns, stratum


def _regression(regression: Regression, spread: Floats) -> ParameterPrior:
    """Each centred column moves each row's predictor by about its `spread`."""
    parameter = regression.parameter
    sds = parameter.scale / column_sizes(regression.working, spread)
    return ParameterPrior(parameter, Default.of(0.0, sds), _centring(parameter))


def _centring(parameter: Parameter) -> Floats:
    return np.reshape(parameter.scale, (-1, 1)) * parameter.inverse_basis


def _beside_cutpoints(regression: Regression, cutpoints: Parameter, spread: Floats) -> list[ParameterPrior]:
    """Minus the first cutpoint is the intercept, so it is centred along with the columns."""
    design, ones = regression.design, np.ones(len(spread))
    index = np.column_stack([0 * ones, np.where(design.index < 0, -1, design.index + 1)]).astype(np.int32)
    centred, basis = centre(Design(index, np.column_stack([ones, design.value]), design.columns + 1, design.offset))
    forms, sds = np.linalg.inv(basis), 1 / column_sizes(centred, spread)
    first = Default.of(cutpoints.origin[0] + design.offset.mean(), sds[0])
    tied = regression.parameter.name, -forms[0, 1:]
    return [
        ParameterPrior(regression.parameter, Default.of(0.0, sds[1:]), forms[1:, 1:]),
        ParameterPrior(cutpoints, _plain(cutpoints).default.replaced(slice(1), first), tied=tied),
    ]


def _block(block: Block, description: Description) -> list[ParameterPrior]:
    priors, scales = [], dict(zip(block.labels, SD_SCALE * _member_scales(block)))
    for parameter in (parameter for parameter in block.parameters if parameter.size):
        if parameter.kind == "sd":
            own = zip(parameter.labels, SD_SCALE * np.broadcast_to(parameter.scale, parameter.size))
            priors.append(ParameterPrior(parameter, Default.half_t(np.array([scales.get(*pair) for pair in own]))))
        elif parameter.kind == "partial":
            priors.append(ParameterPrior(parameter, lkj(block, LKJ)))
        elif parameter.kind == "loadings":
            assert block.low_rank is not None
            member = np.nonzero(block.low_rank.free(len(block.members)))[0]
            sds = LOADING_SD * _member_widths(block, description)
            priors.append(ParameterPrior(parameter, Default.of(0.0, sds[member] * parameter.scale)))
        elif parameter.kind == "lv":
            priors.append(ParameterPrior(parameter, Default.of(0.0, parameter.scale), _centring(parameter)))
    for covariance in (c for c in block.covariances if isinstance(c, Correlated)):
        models = [(model, Default.half_t(scales[block.labels[m]])) for m, model in covariance.sd_models.items()]
        for model, intercept in (*models, *((model, INTERCEPTS["atanh"]) for model in covariance.pair_models.values())):
            if model.parameter.size:
                prior = _regression(model, np.full(len(model.design), OTHER_SD))
                columns, _ = _intercepts(model.design, np.ones(len(model.design), bool))
                priors.append(replace(prior, default=prior.default.replaced(columns, intercept)))
    return priors


def _member_scales(block: Block) -> Floats:
    """The SD at which each member moves its predictor by a unit. Far from x = 0, as with calendar years, a slope is
    sized by the variation of x, and an intercept that is correlated with it must be free to make up for it."""
    scales = block.setting.scale.copy()
    sets = [set(members) for c in block.covariances if isinstance(c, Correlated) for members in c.sets]
    for incidence in block.incidences:
        if incidence.design.index.shape[1] > 1 and any(members >= set(incidence.members) for members in sets):
            centred, basis = centre(incidence.design)
            sizes = column_sizes(centred, block.units[incidence.dpar]) * block.source_sd
            scales[incidence.members] = np.linalg.norm(basis / sizes, axis=1)
    return scales


def _link_width(family: Family, dpar: str) -> float:
    """For choices, what one logit amounts to under the family's link; otherwise 1."""
    if not (family.binary or family.categorical):
        return 1.0
    link = getattr(family, "link", family.links[dpar].name)
    return float(np.sqrt(LATENT_VARIANCE.get(link, np.pi**2 / 3) / LATENT_VARIANCE["logit"]))


def _member_widths(block: Block, description: Description) -> Floats:
    widths = np.ones(len(block.members) + 1)
    for response in description.responses:
        for incidence in (each for each in block.incidences if each.dpar in response.family.dpars):
            widths[incidence.member[response.rows]] = _link_width(response.family, incidence.dpar)
    return widths[:-1]


def partial_pairs(block: Block) -> list[tuple[tuple[int, ...], int]]:
    """For each free partial correlation in turn, its set and the number of members that it is conditional on."""
    return [
        (members, at)
        for covariance in block.covariances
        if isinstance(covariance, Correlated)
        for members in covariance.sets
        for at, j in enumerate(members)
        for i in members[at + 1 :]
        if (j, i) not in covariance.pair_models
    ]


def lkj(block: Block, concentration: float) -> Default:
    """Under LKJ the partial correlations are independent Betas (Lewandowski, Kurowicka and Joe 2009)."""
    return Default.correlation(np.array([concentration + (len(s) - 2 - at) / 2 for s, at in partial_pairs(block)]))
