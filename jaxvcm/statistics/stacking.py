"""Stacking of predictive distributions (Yao et al. 2018).

    maximize  sum_i r_i log(sum_k w_k p_ik)  over the simplex of w,

where p_ik is the predictive density of held-out row i under model k, and r_i is the normalized row weight.
"""

import math
from collections.abc import Sequence

import numpy as np

MAX_STACKING_ROWS = 100_000
MIN_STACKING_WEIGHT = 0.005  # smaller weights are set to zero
WEIGHT_BOUNDS = (1e-12, 1.0)
SOLVER_OPTIONS = {"ftol": 1e-15, "gtol": 1e-9}
TINY = np.finfo(float).tiny


def compute_stacking_weights(pointwise_elpds: Sequence[np.ndarray], row_weights: np.ndarray | float) -> np.ndarray:
    """Return weights of shape `(models,)`, given each model's log predictive densities of shape `(rows,)`."""
    from scipy.optimize import minimize

    model_count = len(pointwise_elpds)
    row_count = len(pointwise_elpds[0])
    rows = slice(None, None, math.ceil(row_count / MAX_STACKING_ROWS))
    log_densities = np.column_stack([elpd[rows] for elpd in pointwise_elpds])
    densities = np.exp(log_densities - log_densities.max(axis=1, keepdims=True))
    row_fractions = np.broadcast_to(row_weights, row_count)[rows]
    row_fractions = row_fractions / row_fractions.sum()

    def compute_loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        # This is the Lagrangian, whose multiplier is 1 at the optimum, so bounds are the only constraints.
        mixture = densities @ weights + TINY
        loss = weights.sum() - row_fractions @ np.log(mixture)
        gradient = 1 - (row_fractions / mixture) @ densities
        return loss, gradient

    initial_weights = np.full(model_count, 1 / model_count)
    bounds = [WEIGHT_BOUNDS] * model_count
    weights = minimize(compute_loss_and_gradient, initial_weights, jac=True, bounds=bounds, options=SOLVER_OPTIONS).x
    weights = np.where(weights >= min(MIN_STACKING_WEIGHT, weights.max()), weights, 0)
    return weights / weights.sum()
