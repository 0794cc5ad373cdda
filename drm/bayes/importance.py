"""How far the normal approximation at the MAP fit is from the exact posterior."""

import numpy as np
from scipy import special

from drm.arrays import Floats
from drm.bayes.host import double_precision
from drm.bayes.target import Target
from drm.threads import serial_blas

INNER = 16  # draws of the effects for each draw of the parameters


@serial_blas()
def log_ratios(target: Target, count: int, rng: np.random.Generator) -> Floats:
    """log(posterior / approximation), up to a constant, at draws of the parameters from the approximation.

    Unless the effects integrate exactly, the ratio is averaged over draws of them, which leaves it unbiased.
    """
    likelihood, normal = target.likelihood.copy(), rng.standard_normal((count, len(target.moving)))
    with double_precision(), np.errstate(all="ignore"):
        thetas, _, log_prior = target.split(target.starts[0][: normal.shape[1]] + normal @ target.laplace_root.T)
        ratios = np.asarray(log_prior) + (normal**2).sum(axis=1) / 2
        for at, theta in enumerate(np.asarray(thetas)):
            half = rng.standard_normal((INNER // 2, likelihood.size))
            z = np.vstack([half, -half]) if likelihood.size else half[:1]
            inputs = np.hstack([np.tile(likelihood.inputs(theta), (len(z), 1)), z])
            results = np.empty((len(z), inputs.shape[1] + 1))
            for each, result in zip(inputs, results):
                likelihood(each, result)
            ratios[at] += special.logsumexp(np.nan_to_num(results[:, 0], nan=-np.inf) + (z**2).sum(axis=1) / 2)
    return ratios
