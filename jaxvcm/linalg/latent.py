"""Gaussian latent effects, integrated out of a linear model by the Woodbury identity.

If residuals have covariance C = I + Z P^-1 Z', then C^-1 = I - Z M^-1 Z' and |C| = |M| / |P|, with M = Z'Z + P.
"""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from jaxvcm.core.arrays import Array
from jaxvcm.linalg.products import to_array


class LatentEffects:
    """`loadings` is Z, of shape `(rows, levels)`. `precision_root` is a triangular root of P. `weights` count rows."""

    def __init__(self, loadings: sparse.csr_array, precision_root: sparse.csr_array, weights: Array):
        self.loadings = loadings
        self.precision_root = precision_root
        self.weighted_transpose = sparse.csr_array(loadings.T * weights)
        posterior_precision = sparse.csc_array(self.weighted_transpose @ loadings + precision_root.T @ precision_root)
        options = {"SymmetricMode": True}
        self.factor = splu(posterior_precision, permc_spec="MMD_AT_PLUS_A", diag_pivot_thresh=0, options=options)

    @property
    def log_determinant(self) -> float:
        log_prior_determinant = 2 * np.log(self.precision_root.diagonal()).sum()
        return float(np.log(np.abs(self.factor.U.diagonal())).sum() - log_prior_determinant)

    def predict(self, values: np.ndarray | sparse.csr_array) -> np.ndarray:
        """Return M^-1 Z' values, the best linear predictor of the effects. The first axis of `values` is the rows."""
        return self.factor.solve(to_array(self.weighted_transpose @ values))

    def solve(self, values: np.ndarray) -> np.ndarray:
        """Return C^-1 values."""
        return values - self.loadings @ self.predict(values)

    def compute_gram_correction(self, design_matrix: np.ndarray | sparse.csr_array) -> np.ndarray:
        """Return X'X - X' C^-1 X."""
        cross = to_array(self.weighted_transpose @ design_matrix)
        correction = cross.T @ self.factor.solve(cross)
        return (correction + correction.T) / 2
