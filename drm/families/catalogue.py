"""The families under the names that users write."""

from collections.abc import Callable

from drm.families.base import Family
from drm.families.bivariate.gaussian import BivGaussian
from drm.families.bivariate.lognormal import BivLognormal
from drm.families.bivariate.student import BivStudent
from drm.families.categories.multinomial import Multinomial
from drm.families.categories.ordinal import Ordinal
from drm.families.continuous.gamma import Gamma
from drm.families.continuous.gaussian import Gaussian, GaussianByVariance
from drm.families.continuous.lognormal import Lognormal
from drm.families.continuous.skew_normal import SkewNormal
from drm.families.continuous.student import Student
from drm.families.continuous.tweedie import Tweedie
from drm.families.counts.nbinom import Nbinom1, Nbinom2
from drm.families.counts.poisson import Poisson
from drm.families.proportions.beta import Beta
from drm.families.proportions.beta_binomial import BetaBinomial
from drm.families.proportions.binomial import Binomial
from drm.families.proportions.zero_one_beta import ZeroOneBeta
from drm.families.zeros import Hurdle, Truncated

gaussian, student, skew_normal = Gaussian, Student, SkewNormal
lognormal, gamma, tweedie = Lognormal, Gamma, Tweedie
beta, zero_one_beta, binomial, beta_binomial = Beta, ZeroOneBeta, Binomial, BetaBinomial
poisson, nbinom1, nbinom2 = Poisson, Nbinom1, Nbinom2
multinomial = Multinomial
biv_gaussian, biv_lognormal, biv_student = BivGaussian, BivLognormal, BivStudent
gaussian_by_variance = GaussianByVariance  # for the engine, and so not in CONSTRUCTORS


def hurdle_lognormal() -> Family:
    """Zero with probability hu, and otherwise lognormal.

    >>> import drm
    >>> drm.families.hurdle_lognormal().dpars
    ('mu', 'sigma', 'hu')
    """
    return Hurdle(Lognormal())


def hurdle_gamma(link: str = "log") -> Family:
    """Zero with probability hu, and otherwise gamma.

    >>> import drm
    >>> drm.families.hurdle_gamma().dpars
    ('mu', 'sigma', 'hu')
    """
    return Hurdle(Gamma(link))


def truncated_poisson(link: str = "log") -> Family:
    """A Poisson count, given that it is not zero.

    >>> import drm
    >>> drm.families.truncated_poisson().dpars
    ('mu',)
    """
    return Truncated(Poisson(link))


def truncated_nbinom1(link: str = "log") -> Family:
    """An `nbinom1` count, given that it is not zero.

    >>> import drm
    >>> drm.families.truncated_nbinom1().dpars
    ('mu', 'sigma')
    """
    return Truncated(Nbinom1(link))


def truncated_nbinom2(link: str = "log") -> Family:
    """An `nbinom2` count, given that it is not zero.

    >>> import drm
    >>> drm.families.truncated_nbinom2().dpars
    ('mu', 'sigma')
    """
    return Truncated(Nbinom2(link))


def cumulative_logit() -> Family:
    """Ordered categories, with P(y <= k) = expit(c_k - mu).

    >>> import drm
    >>> drm.families.cumulative_logit().with_categories(("low", "mid", "high")).cutpoints
    2
    """
    return Ordinal("logit")


def cumulative_probit() -> Family:
    """Ordered categories, with P(y <= k) = Phi(c_k - mu).

    >>> import drm
    >>> drm.families.cumulative_probit().with_categories(("low", "mid", "high")).cutpoints
    2
    """
    return Ordinal("probit")


_PUBLIC: list[Callable[..., Family]] = [
    *(gaussian, student, skew_normal, lognormal, gamma, tweedie, hurdle_lognormal, hurdle_gamma),
    *(beta, zero_one_beta, binomial, beta_binomial),
    *(poisson, nbinom1, nbinom2, truncated_poisson, truncated_nbinom1, truncated_nbinom2),
    *(cumulative_logit, cumulative_probit, multinomial, biv_gaussian, biv_lognormal, biv_student),
]
CONSTRUCTORS = {constructor().name: constructor for constructor in _PUBLIC}
