"""A fit of stacked traits."""

import numpy as np
import pandas as pd

import drm


class Fit(drm.Fit):
    def _block(self, level):
        return next(b for b in self.estimates.description.blocks if b.name == level)

    def extract_sigma(self, level="unit", part="total", link_residual="none"):
        labels = self.model.terms[level].labels
        return pd.DataFrame(self.estimates.estimate(lambda v: self._block(level).covariance(v)[..., 0, :, :]), labels, labels)

    def extract_communality(self, level="unit", link_residual="none"):
        shared = (self._block(level).root(self.estimates.values)[0] ** 2).sum(-1)
        return pd.Series(shared / np.diag(self.extract_sigma(level)), self.model.terms[level].labels)

    @property
    def rho(self):
        block = next(b for b in self.estimates.description.blocks if self.model.terms[b.name].keyword.source)
        return block.rho if block.mixture is None else float(block.mixture.natural(self.estimates.values[block.mixture.name])[0])
