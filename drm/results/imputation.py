"""Missing responses, predicted from the observed ones."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from drm.arrays import Floats
from drm.description import Response
from drm.estimates import Summary
from drm.formula import names
from drm.results import uncertainty
from drm.results.prediction import long_table
from drm.results.rows import Predictors, Rows, read_rows, response_names, used_data
from drm.results.simulation import observed, sample, with_constants
from drm.results.tables import checked_prob, titled

if TYPE_CHECKING:
    from drm.results.fit import Fit


def impute(fit: "Fit", prob: float = 0.95, trials: Any = None, seed: int | None = 0) -> pd.DataFrame:
    """The predictive mean and interval of each missing response whose predictors are known, by simulation.

    A missing trait borrows from its unit's other traits, and one of two responses from the other through `rho12`.
    Ordered categories are scored from 1, and `trials` is as in `predict`.

    >>> import drm
    >>> birds = drm.datasets.penguins().dropna()
    >>> birds.loc[0, "bill_depth_mm"] = None
    >>> drm.fit("mvbind(bill_length_mm, bill_depth_mm) ~ species", birds).impute().index.tolist()
    [(0, 'bill_depth_mm')]
    """
    description, rng, prob = fit.estimates.description, np.random.default_rng(seed), checked_prob(prob)
    if any(r.family.categorical and not r.family.cutpoints for r in description.responses):
        raise ValueError("Unordered categories have no mean. predict(data, dpar='mean') gives their probabilities.")
    whole = read_rows(fit, used_data(fit.model))
    rights = [s.right for s in fit.model.formulas.statements if not isinstance(s.right, float)]
    wanted = whole.complete(name for right in rights for name in names(right) if name in whole)
    wanted[description.table.places] = False

    tables, columns = [], response_names(description.responses[0], fit)
    if len(columns) == 2 and (gaps := np.isnan(observed(rows := Rows(fit)))).any():
        tables.append(_predictive(fit, with_constants(rows, trials, None), columns, prob, rng)[gaps.ravel()])
    if wanted.any():
        rows = with_constants(Rows(fit, whole.take(wanted), new_groups="expected"), trials, None)
        tables.append(_predictive(fit, rows, columns, prob, rng))
    table = pd.concat(tables) if tables else pd.DataFrame(columns=Summary._fields, dtype=float)
    return titled(table, "prediction", prob)


def _predictive(fit: "Fit", rows: Rows, columns: list[str], prob: float, rng: np.random.Generator) -> pd.DataFrame:
    tied, batches = rows.is_fitted and "rho12" in rows.dpars, []
    for values, eta in uncertainty.predictor_draws(fit.estimates, rows, uncertainty.draw_count(rows), rng):
        batches.append(_given_the_other(rows.responses[0], eta, rng) if tied else sample(rows, values, eta, rng))
    draws = np.concatenate(batches)
    for response in rows.responses:
        draws[:, response.rows] += bool(response.family.cutpoints)
    lower, upper = np.quantile(draws, [(1 - prob) / 2, (1 + prob) / 2], axis=0, method="inverted_cdf")
    return long_table(Summary(draws.mean(axis=0), draws.std(axis=0), lower, upper), rows.index, columns)


def _given_the_other(response: Response, eta: Predictors, rng: np.random.Generator) -> Floats:
    """In standard units z2 = r z1 + sqrt(1 - r^2) e. Under Student's t, e is t(nu + 1) sqrt((nu + z1^2) / (nu + 1))."""
    family, y = response.family, np.column_stack([response.y["y1"], response.y["y2"]])
    logged = not family.margins[0].support.contains(np.array(-1.0))  # type: ignore[attr-defined]
    mean, own = (np.stack([eta[f"{dpar}1"], eta[f"{dpar}2"]], axis=-1) for dpar in ("mu", "sigma"))
    known = np.column_stack([response.y.get(f"known{k}", np.zeros(len(y))) for k in "12"])
    sd = np.sqrt(np.exp(2 * own) + known)
    r = (np.tanh(eta["rho12"]) * (np.exp(own) / sd).prod(axis=-1))[..., None]
    other = (((np.log(y) if logged else y) - mean) / sd)[..., ::-1]
    if "nu" in eta:
        nu = family.links["nu"].inverse(eta["nu"])[..., None]
        noise = rng.standard_t(nu + 1, other.shape) * np.sqrt((nu + other**2) / (nu + 1))
    else:
        noise = rng.standard_normal(other.shape)
    drawn = mean + sd * (r * other + np.sqrt(1 - r * r) * noise)
    return np.exp(drawn) if logged else drawn
