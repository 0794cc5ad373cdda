"""One row for each family: its distribution in SciPy, and its textbook log density in mpmath."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from types import SimpleNamespace

import mpmath as mp
import numpy as np
from scipy import special, stats

from drm import families
from drm.families import Family, resolve


@dataclass
class Row:
    """`exact` and `scipy` take the linear predictors in order, then the constants; `exact` takes y before them."""

    family: Family
    exact: Callable
    scipy: Callable
    eta: tuple  # ordinary linear predictors
    values: tuple  # responses
    outside: float = np.inf
    constants: dict = field(default_factory=dict)
    fixed: tuple = ()  # predictors that do not go to the extremes
    edges: tuple = ()  # further cases: (y, eta) or (y, eta, constants)

    @property
    def label(self):
        link = getattr(self.family, "link", "")
        return "-".join(filter(None, [self.family.name.replace(" ", "_"), link]))

    def columns(self, values, constants=None):
        values = np.asarray(values, dtype=float)
        responses = {"y": values} if self.family.responses == 1 else {"y1": values[..., 0], "y2": values[..., 1]}
        shape = next(iter(responses.values())).shape
        return responses | {
            k: np.broadcast_to(v, shape).astype(float) for k, v in (constants or self.constants).items()
        }

    def predictors(self, values=None, shape=()):
        """`eta` for the NumPy methods; with `values`, for the density at those responses."""
        eta = {name: np.full(shape, float(value)) for name, value in zip(self.family.predictors, self.eta)}
        if self.family.cutpoints:
            cutpoints = np.array(self.eta[1:])
            if values is None:
                return {"mu": eta["mu"], "cutpoints": cutpoints}
            padded, codes = np.pad(cutpoints, 1), np.asarray(values, dtype=int)
            return eta | {"lower": padded[codes], "upper": padded[codes + 1]}
        return eta


# Textbook formulas, which need no care for cancellation at 200 digits.

exp, log, lgamma = mp.exp, mp.log, cache(mp.loggamma)


def expit(x):
    return 1 / (1 + exp(-x))


PROBABILITIES = {
    "logit": lambda x: (expit(x), expit(-x)),
    "probit": cache(lambda x: (mp.ncdf(x), mp.ncdf(-x))),
    "cloglog": lambda x: (-mp.expm1(-exp(x)), exp(-exp(x))),
}


def lbeta(a, b):
    return lgamma(a) + lgamma(b) - lgamma(a + b)


def lchoose(n, k):
    return lgamma(n + 1) - lgamma(k + 1) - lgamma(n - k + 1)


def normal(y, mu, variance):
    return -((y - mu) ** 2 / variance + log(2 * mp.pi * variance)) / 2


def gaussian(y, mu, s, known=0):
    return normal(y, mu, exp(2 * s) + known)


def student(y, mu, s, n):
    nu = 2 + exp(n)
    return -lbeta(nu / 2, mp.mpf(0.5)) - log(nu) / 2 - s - (nu + 1) / 2 * log(1 + ((y - mu) / exp(s)) ** 2 / nu)


def skew_normal(y, mu, s, nu):
    d = nu / mp.sqrt(1 + nu**2)
    w = exp(s) / mp.sqrt(1 - 2 * d**2 / mp.pi)
    x = (y - mu) / w + d * mp.sqrt(2 / mp.pi)
    return log(2 / w * mp.npdf(x) * mp.ncdf(nu * x))


def lognormal(y, mu, s):
    return gaussian(log(y), mu, s) - log(y)


def gamma(y, m, s):
    shape = exp(-2 * s)
    return shape * log(shape * y / exp(m)) - shape * y / exp(m) - log(y) - lgamma(shape)


def tweedie(y, m, s, n):
    p, phi, mu = 1 + expit(n), exp(2 * s), exp(m)
    rate, alpha, scale = mu ** (2 - p) / (phi * (2 - p)), (2 - p) / (p - 1), phi * (p - 1) * mu ** (p - 1)
    if y == 0:
        return -rate
    peak = y ** (2 - p) / (phi * (2 - p))
    sd = mp.sqrt(peak / (1 + alpha))
    if sd > 20:  # every (sd / 1.6)th term gives the sum to 20 digits
        step, indices = sd / 1.6, [peak + k * sd / 1.6 for k in range(-19, 20)]
    else:
        step, indices = 1, range(max(int(peak - 13 * sd) - 1, 1), int(peak + 13 * sd + 30 / (1 + alpha)) + 4)
    z = log(rate) + alpha * log(y / scale)
    terms = [j * z - lgamma(j + 1) - lgamma(j * alpha) for j in indices]
    top = max(terms)
    return top + log(step * mp.fsum(exp(term - top) for term in terms)) - rate - y / scale - log(y)


def beta(y, m, s, link="logit"):
    a, b = (p * exp(-2 * s) for p in PROBABILITIES[link](m))
    return (a - 1) * log(y) + (b - 1) * log(1 - y) - lbeta(a, b)


def zero_one_beta(y, m, s, zoi, coi):
    return log(expit(zoi) * expit(coi if y else -coi)) if y in (0, 1) else log(expit(-zoi)) + beta(y, m, s)


def binomial(y, m, trials, link="logit"):
    p, q = PROBABILITIES[link](m)
    return lchoose(trials, y) + y * log(p) + (trials - y) * log(q)


def beta_binomial(y, m, s, trials):
    a, b = expit(m) * exp(-2 * s), expit(-m) * exp(-2 * s)
    return lchoose(trials, y) + lbeta(y + a, trials - y + b) - lbeta(a, b)


def poisson(y, m):
    return y * m - exp(m) - lgamma(y + 1)


def nbinom2(y, m, s):
    mu, r = exp(m), exp(-2 * s)
    return lgamma(y + r) - lgamma(r) - lgamma(y + 1) + r * log(r / (r + mu)) + y * log(mu / (r + mu))


def nbinom1(y, m, s):
    return nbinom2(y, m, s - m / 2)


def truncated(f):
    return lambda y, *eta: f(y, *eta) - log(-mp.expm1(f(0, *eta)))


def inflated(f, constants=0):
    def density(y, *rest):
        eta = list(rest)
        zi = eta.pop(-1 - constants)
        return log(expit(zi) + expit(-zi) * exp(f(y, *eta))) if y == 0 else log(expit(-zi)) + f(y, *eta)

    return density


def hurdle(f):
    return lambda y, *eta: log(expit(eta[-1])) if y == 0 else log(expit(-eta[-1])) + f(y, *eta[:-1])


def ordinal(link):
    def density(y, mu, lower, upper):
        p_lower, q_lower = (0, 1) if y == 0 else PROBABILITIES[link](lower - mu)
        p_upper, q_upper = (1, 0) if y == 2 else PROBABILITIES[link](upper - mu)
        return log(p_upper - p_lower if p_lower < 0.5 else q_lower - q_upper)

    return density


def multinomial(y, *eta):
    return (0, *eta)[int(y)] - log(1 + sum(map(exp, eta)))


def elliptical(y, mu1, mu2, s1, s2, r, known1=0, known2=0):
    a, b, c = exp(2 * s1) + known1, exp(2 * s2) + known2, mp.tanh(r) * exp(s1 + s2)
    e1, e2, det = y[0] - mu1, y[1] - mu2, a * b - c**2
    return (b * e1**2 - 2 * c * e1 * e2 + a * e2**2) / det, -log(2 * mp.pi) - log(det) / 2


def biv_gaussian(y, mu1, mu2, s1, s2, r, known1=0, known2=0):
    if mp.isnan(y[0] + y[1]):
        return gaussian(y[1], mu2, s2, known2) if mp.isnan(y[0]) else gaussian(y[0], mu1, s1, known1)
    distance, constant = elliptical(y, mu1, mu2, s1, s2, r, known1, known2)
    return constant - distance / 2


def biv_lognormal(y, *eta):
    return biv_gaussian([log(v) for v in y], *eta) - sum(log(v) for v in y if not mp.isnan(v))


def biv_student(y, mu1, mu2, s1, s2, r, n):
    if mp.isnan(y[0] + y[1]):
        return student(y[1], mu2, s2, n) if mp.isnan(y[0]) else student(y[0], mu1, s1, n)
    distance, constant = elliptical(y, mu1, mu2, s1, s2, r)
    return constant - (4 + exp(n)) / 2 * log(1 + distance / (2 + exp(n)))


def binomial_and_gamma(y, m1, m2, s2, trials):
    return (0 if mp.isnan(y[0]) else binomial(y[0], m1, trials)) + (0 if mp.isnan(y[1]) else gamma(y[1], m2, s2))


# The same distributions from SciPy's, as objects with `density` and `cdf`.

E, P = np.exp, special.expit


def frozen(distribution):
    return SimpleNamespace(density=getattr(distribution, "pmf", None) or distribution.pdf, cdf=distribution.cdf)


def with_masses(masses, rest):
    weight = 1 - sum(masses.values())
    return SimpleNamespace(
        density=lambda y: np.select([y == at for at in masses], list(masses.values()), weight * rest.density(y)),
        cdf=lambda y: weight * rest.cdf(y) + sum(mass * (y >= at) for at, mass in masses.items()),
    )


def positive_part(f):
    return SimpleNamespace(
        density=lambda y: (y > 0) * f.density(y) / (1 - f.cdf(0)),
        cdf=lambda y: (y > 0) * (f.cdf(y) - f.cdf(0)) / (1 - f.cdf(0)),
    )


def with_extra_zeros(zi, f):
    return SimpleNamespace(
        density=lambda y: P(zi) * (y == 0) + P(-zi) * f.density(y), cdf=lambda y: P(zi) * (y >= 0) + P(-zi) * f.cdf(y)
    )


def scipy_skew_normal(mu, s, nu):
    scale = E(s) / stats.skewnorm.std(nu)
    return frozen(stats.skewnorm(nu, mu - scale * stats.skewnorm.mean(nu), scale))


def scipy_tweedie(m, s, n):
    p, j = 1 + P(n), np.arange(1, 80)
    count = stats.poisson(E(m) ** (2 - p) / (E(2 * s) * (2 - p)))
    amount = stats.gamma(j * (2 - p) / (p - 1), scale=E(2 * s) * (p - 1) * E(m) ** (p - 1))
    weights = count.pmf(j) / count.sf(0)
    positive = SimpleNamespace(
        density=lambda y: amount.pdf(y[..., None]) @ weights, cdf=lambda y: amount.cdf(y[..., None]) @ weights
    )
    return with_masses({0: count.pmf(0)}, positive)


def scipy_beta(mu, s):
    return frozen(stats.beta(mu * E(-2 * s), (1 - mu) * E(-2 * s)))


def scipy_gamma(m, s):
    return frozen(stats.gamma(E(-2 * s), scale=E(m + 2 * s)))


def scipy_lognormal(mu, s):
    return frozen(stats.lognorm(E(s), scale=E(mu)))


def scipy_poisson(m):
    return frozen(stats.poisson(E(m)))


def scipy_nbinom1(m, s):
    return frozen(stats.nbinom(E(m - 2 * s), 1 / (1 + E(2 * s))))


def scipy_nbinom2(m, s):
    return frozen(stats.nbinom(E(-2 * s), 1 / (1 + E(m + 2 * s))))


def scipy_categories(probabilities):
    return frozen(stats.rv_discrete(values=(range(len(probabilities)), probabilities)))


def scipy_ordinal(cdf):
    return lambda mu, *cuts: scipy_categories(np.diff(cdf(np.array(cuts) - mu), prepend=0, append=1))


def joint(density, first, second):
    return SimpleNamespace(
        density=density,
        cdf=lambda y: np.stack([first.cdf(y[..., 0]), second.cdf(y[..., 1])], -1),
        margins=(first, second),
    )


def scatter(s1, s2, r):
    return np.outer(E([s1, s2]), E([s1, s2])) * np.array([[1, np.tanh(r)], [np.tanh(r), 1]])


def scipy_biv_gaussian(mu1, mu2, s1, s2, r, *known):
    cov = scatter(s1, s2, r) + np.diag(known)
    margins = (frozen(stats.norm(mu, v**0.5)) for mu, v in zip((mu1, mu2), np.diag(cov)))
    return joint(stats.multivariate_normal([mu1, mu2], cov).pdf, *margins)


def scipy_biv_lognormal(mu1, mu2, s1, s2, r):
    logs = stats.multivariate_normal([mu1, mu2], scatter(s1, s2, r))
    return joint(lambda y: logs.pdf(np.log(y)) / y.prod(-1), scipy_lognormal(mu1, s1), scipy_lognormal(mu2, s2))


def scipy_biv_student(mu1, mu2, s1, s2, r, n):
    margins = (frozen(stats.t(2 + E(n), mu, E(s))) for mu, s in ((mu1, s1), (mu2, s2)))
    return joint(stats.multivariate_t([mu1, mu2], scatter(s1, s2, r), 2 + E(n)).pdf, *margins)


def scipy_binomial_and_gamma(m1, m2, s2, trials):
    first, second = frozen(stats.binom(trials, P(m1))), scipy_gamma(m2, s2)
    return joint(lambda y: first.density(y[..., 0]) * second.density(y[..., 1]), first, second)


NAN, LOG_1E7, LEVELS = np.nan, np.log(1e7), ("low", "mid", "high")
COUNTS, AMOUNTS, SHARES, SUCCESSES, TRIALS = (0, 1, 12), (0.001, 2.5), (1e-9, 0.3, 0.99), (0, 3, 9), {"trials": 9}
PAIRS, PAIR_ETA = ((0.4, 1.5), (NAN, 1.5), (0.4, NAN)), (0.4, -0.2, -0.5, -0.7, 0.8)
LARGE_COUNTS = tuple((1e7, (LOG_1E7 + 3e-4, s)) for s in (-40, -12, -8, -3, 0, 3))

# fmt: off
ROWS = [
    Row(resolve("gaussian"), gaussian, lambda mu, s, known: frozen(stats.norm(mu, (E(2 * s) + known) ** 0.5)),
        (0.4, -0.3), (0.4, -2), constants={"known": 0.3},
        edges=(*((y, (0.4, s), {"known": 0}) for y in (0.4, 1e7) for s in (-40, 0, 40)),
               (1, (0.4, -300)), (1, (0.4, -np.inf)))),
    Row(families.gaussian(link="log"), lambda y, m, s, known: gaussian(y, exp(m), s, known),
        lambda m, s, known: frozen(stats.norm(E(m), E(s))), (0.4, -0.3), (1, -2), constants={"known": 0}),
    Row(families.gaussian_by_variance(), lambda y, mu, v, known: normal(y, mu, v + known),
        lambda mu, v, known: frozen(stats.norm(mu, (v + known) ** 0.5)), (0.4, 0.6), (0.4, -2),
        constants={"known": 0.3}, fixed=("variance",), edges=((1, (0.4, 0)), (1, (0.4, 1e-17), {"known": 0}))),
    Row(resolve("student"), student, lambda mu, s, n: frozen(stats.t(2 + E(n), mu, E(s))), (0.4, -0.3, 2), (0.4, -2),
        edges=tuple((3, (0, 0, n)) for n in (2.63, 2.64, 18, 28))),
    # In the thin tail the leading term is quadratic in nu, so derivatives 3 and 4 in nu are exact only relative to the
    # log density itself. That tail is tested to 500 SDs, and the other to 1e17.
    Row(resolve("skew_normal"), skew_normal, scipy_skew_normal, (0.4, -0.3, 2), (0.4, -2), fixed=("sigma",),
        edges=(*((y, (0, 0, 3)) for y in (-3.7, -3.8, -500, 9)),
               *((y, (0, s, 2)) for y in (0, 3) for s in (-40, 40)))),
    Row(resolve("lognormal"), lognormal, scipy_lognormal, (0.4, -0.5), AMOUNTS, 0),
    Row(resolve("gamma"), gamma, scipy_gamma, (0.4, -0.3), AMOUNTS, 0, edges=((1, (0, -40)), (1.0001, (0, -9)))),
    Row(families.gamma(link="inverse"), lambda y, m, s: gamma(y, -log(m), s), lambda m, s: scipy_gamma(-np.log(m), s),
        (0.7, -0.3), AMOUNTS, -1, fixed=("mu",)),
    Row(resolve("tweedie"), tweedie, scipy_tweedie, (0.4, 0.1, -0.3), (0, 2.5), -1, fixed=("nu",),
        edges=((0, (0.4, 0.1, -40)), (0, (0.4, 0.1, 40)), (2.5, (0.4, 0.1, 40)), (2.5, (0.4, 0.1, -40)),
               (1e-9, (0, 0, 0)), (1e7, (LOG_1E7, 0, 0)), (1, (0, -0.7, 0)), (1, (0, -0.76, 0)), (1, (0, 0, 3.4)),
               (1, (0, 0, 3.6)), (90, (4.5, 0, -3)), (3.1, (1, 0, -6)), (0.2, (0, 1.5, 1)))),
    Row(resolve("hurdle_lognormal"), hurdle(lognormal), lambda m, s, hu: with_masses({0: P(hu)}, scipy_lognormal(m, s)),
        (0.4, -0.5, -1), (0, 2.5), -1),
    Row(resolve("hurdle_gamma"), hurdle(gamma), lambda m, s, hu: with_masses({0: P(hu)}, scipy_gamma(m, s)),
        (0.4, -0.3, -1), (0, 2.5), -1),
    Row(resolve("beta"), beta, lambda m, s: scipy_beta(P(m), s), (-0.4, -0.9), SHARES, 1,
        edges=((0.5001, (0, -9)), (0.3, (-40, -9)), (0.3, (40, -40)), (0.3, (-40, 40)))),
    Row(families.beta(link="probit"), lambda *x: beta(*x, "probit"), lambda m, s: scipy_beta(special.ndtr(m), s),
        (-0.4, -0.9), SHARES, 0),
    Row(resolve("zero_one_beta"), zero_one_beta,
        lambda m, s, zoi, coi: with_masses({0: P(zoi) * P(-coi), 1: P(zoi) * P(coi)}, scipy_beta(P(m), s)),
        (-0.4, -0.9, -1, 0.5), (0, 0.3, 1), 1.2),
    *(Row(families.binomial(link=link), lambda *x, link=link: binomial(*x, link),
          lambda m, trials, inverse=inverse: frozen(stats.binom(trials, inverse(m))), (-0.4,), SUCCESSES, 10, TRIALS,
          edges=((0, (0.3,), {"trials": 0}), (5e6, (0.001,), {"trials": 1e7}),
                 *((y, (m,), {"trials": 1}) for y in (0, 1) for m in (-20.1, -19.9, -5.1, -4.9, 0, 4, 9))))
      for link, inverse in {"logit": P, "probit": special.ndtr, "cloglog": stats.gumbel_l.cdf}.items()),
    Row(resolve("beta_binomial"), beta_binomial,
        lambda m, s, trials: frozen(stats.betabinom(trials, P(m) * E(-2 * s), P(-m) * E(-2 * s))),
        (-0.4, -0.6), SUCCESSES, 2.5, TRIALS,
        edges=((0, (0.3, 0.2), {"trials": 0}), (3, (0, -9)), (0, (-35, -1)), (9, (40, -40)), (3, (-40, 40)),
               *((5e6, (0.001, s), {"trials": 1e7}) for s in (-40, -8, -1)))),
    Row(resolve("binomial", ["zi"]), inflated(binomial, constants=1),
        lambda m, zi, trials: with_extra_zeros(zi, frozen(stats.binom(trials, P(m)))),
        (-0.4, -1), SUCCESSES, -1, TRIALS),
    Row(resolve("poisson"), poisson, scipy_poisson, (1.1,), COUNTS, 0.5, edges=((1e7, (LOG_1E7 + 3e-4,)), (1e7, (0,)))),
    Row(families.poisson(link="sqrt"), lambda y, m: poisson(y, 2 * log(m)), lambda m: scipy_poisson(2 * np.log(m)),
        (1.6,), COUNTS, -1, fixed=("mu",)),
    Row(resolve("nbinom1"), nbinom1, scipy_nbinom1, (1.1, -0.3), COUNTS, -1, edges=(*LARGE_COUNTS, (1, (-40, -40)))),
    Row(resolve("nbinom2"), nbinom2, scipy_nbinom2, (1.1, -0.3), COUNTS, 0.5,
        edges=(*LARGE_COUNTS, (12, (1.1, -9)), (12, (1.1, -150)), (1, (40, 40)), (1, (-40, 40)), (0, (-40, -40)))),
    *(row
      for name, exact, reference, eta in (("poisson", poisson, scipy_poisson, (0.6,)),
                                          ("nbinom1", nbinom1, scipy_nbinom1, (0.6, -0.3)),
                                          ("nbinom2", nbinom2, scipy_nbinom2, (0.6, -0.3)))
      for row in (
          Row(resolve(f"truncated_{name}"), truncated(exact), lambda *eta, f=reference: positive_part(f(*eta)),
              eta, (1, 12), 0),
          Row(resolve(name, ["zi"]), inflated(exact), lambda *eta, f=reference: with_extra_zeros(eta[-1], f(*eta[:-1])),
              (*eta, -1), (0, 12), -1),
          Row(resolve(name, ["hu"]), hurdle(truncated(exact)),
              lambda *eta, f=reference: with_masses({0: P(eta[-1])}, positive_part(f(*eta[:-1]))),
              (*eta, -1), (0, 12), 0.5))),
    *(Row(resolve(f"cumulative_{link}").with_categories(LEVELS), ordinal(link), scipy_ordinal(cdf), (0.4, -0.5, 1.2),
          (0, 1, 2), 3, fixed=("lower", "upper"), edges=((1, (0, -40, 40)), (1, (0, -1, 1)), (1, (0.4, 1, 1.01))))
      for link, cdf in {"logit": P, "probit": special.ndtr}.items()),
    Row(resolve("multinomial").with_categories(LEVELS), multinomial,
        lambda *eta: scipy_categories(special.softmax([0, *eta])), (0.4, -0.5), (0, 1, 2), 3),
    Row(resolve("biv_gaussian"), biv_gaussian, scipy_biv_gaussian, PAIR_ETA, PAIRS,
        constants={"known1": 0.3, "known2": 0.1},
        edges=(*(((1, 2), (0, 0, 0, 0, r), {"known1": 0, "known2": 0}) for r in (-40, 0, 40)),
               *(((1, 2), (0, 0, s, t, 0.8)) for s in (-300, -np.inf) for t in (0, -np.inf)))),
    Row(resolve("biv_lognormal"), biv_lognormal, scipy_biv_lognormal, PAIR_ETA, PAIRS, 0),
    Row(resolve("biv_student"), biv_student, scipy_biv_student, (*PAIR_ETA, 2), PAIRS),
    Row(resolve(("binomial", "gamma")), binomial_and_gamma, scipy_binomial_and_gamma, (-0.4, 0.4, -0.3),
        ((3, 1.5), (NAN, 1.5), (3, NAN)), -1, {"trials1": 9}),
]
# fmt: on
