"""Leverage where each row has an information matrix, of shape `(predictors, predictors)`."""

import numpy as np
from scipy import sparse

from jaxvcm.core.design_matrix import DesignMatrix
from jaxvcm.core.predictors import PredictorMatrix, factorize_rows
from jaxvcm.linalg.products import combine_predictors, split_predictors, to_matrix


def build_independent_rows(
    rows: DesignMatrix, information: np.ndarray, coefficient_count: int
) -> tuple[np.ndarray | sparse.csr_array, np.ndarray]:
    """Return Z and r, with X'WX = Z' diag(r^2) Z. Z repeats the rows once for each predictor."""
    if not isinstance(rows, PredictorMatrix):
        return to_matrix(rows, coefficient_count), np.sqrt(information)
    matrices = split_predictors(rows, coefficient_count)
    matrix = sparse.vstack([combine_predictors(matrices, root) for root in factorize_rows(information)], format="csr")
    return matrix, np.ones(matrix.shape[0])


def compute_held_out_scores(
    score: np.ndarray, information: np.ndarray, covariance: np.ndarray, max_leverage: float
) -> np.ndarray:
    """Return (I - W V)^-1 score: each row's score, to first order, under the fit without that row.

    W is the row's `information`, and V the `covariance` of its predictors. Leverages are capped at `max_leverage`.
    """
    root = np.moveaxis(factorize_rows(information), 2, 0)  # W = root' root
    weighted = root @ np.moveaxis(covariance, 2, 0)
    leverages, axes = np.linalg.eigh(weighted @ root.mT)
    components = axes.mT @ (weighted @ score.T[:, :, None]) / (1 - np.minimum(leverages, max_leverage))[:, :, None]
    return score + (root.mT @ (axes @ components))[:, :, 0].T
