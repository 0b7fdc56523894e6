"""Deletion of each unit (a row or a cluster) from a Gaussian linear model, in closed form.

Let a unit's rows have the scores s, the information W, and the posterior covariance C of their linear predictors.
Under the fit without the unit their scores are d = (I - W C)^-1 s, and their predictors are lower by C d.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxvcm.core.arrays import Array
from jaxvcm.core.design_matrix import take_rows

RIDGE = 1e-7  # in a direction of leverage 1, both the score and I - W C are zero
CHUNK_ROWS = 2**12

type Batch = np.ndarray  # the row index of units of equal size, of shape (units, rows)
# From a batch to L and R, of shape (predictors, units, rows, rank), with C = L R'.
type CovarianceFactors = Callable[[Batch], tuple[np.ndarray, np.ndarray]]


class Deletion(NamedTuple):
    """`scores` is d and `shifts` is C d. `log_determinant`, of I - W C, is stored at each unit's first row."""

    scores: np.ndarray
    shifts: np.ndarray
    log_determinant: np.ndarray


def delete_units(
    scores: np.ndarray, information: np.ndarray, get_factors: CovarianceFactors, batches: list[Batch], leverage: Array
) -> Deletion:
    """`scores` has shape `(vectors, predictors, rows)`, and `information` `(predictors, predictors, rows)`.

    `leverage`, of shape `(rows,)`, is added to the diagonal of W C. For a row that is not in `batches`, C is zero.
    """
    held_out, shifts = scores / (1 + RIDGE - leverage), np.zeros_like(scores)
    log_determinant = np.zeros(scores.shape[-1])
    for index in batches:
        left, right = get_factors(index)
        predictor_count = len(left)
        diagonal = (1 + RIDGE - take_rows(leverage, index) * np.ones(index.shape))[..., None]
        weighted = _flatten(np.einsum("pqum,qumr->pumr", information[:, :, index] / diagonal[..., 0], left))
        vectors = _flatten(np.moveaxis(scores[:, :, index], 0, -1) / diagonal)
        left, right = _flatten(left), _flatten(right)
        _, size, rank = left.shape
        if size == 1:
            system = 1 - np.vecdot(weighted, right)[..., None]
            solution = vectors / system
        elif size <= rank:
            system = np.eye(size) - weighted @ right.mT
            solution = np.linalg.solve(system, vectors)
        else:  # the Woodbury identity
            system = np.eye(rank) - right.mT @ weighted
            solution = vectors + weighted @ np.linalg.solve(system, right.mT @ vectors)
        shift = np.vecdot(left, right)[..., None] * solution if size == 1 else left @ (right.mT @ solution)
        log_determinant[index[:, 0]] = np.log(np.abs(system[:, 0, 0])) if size == 1 else np.linalg.slogdet(system)[1]
        for target, values in (held_out, solution), (shifts, shift):
            target[:, :, index] = values.reshape(len(index), predictor_count, -1, len(scores)).transpose(3, 1, 0, 2)
    return Deletion(held_out, shifts, log_determinant)


def _flatten(values: np.ndarray) -> np.ndarray:
    """Reshape `(predictors, units, rows, k)` to `(units, predictors * rows, k)`."""
    return values.swapaxes(0, 1).reshape(values.shape[1], -1, values.shape[-1])


def batch_units(unit_ids: np.ndarray) -> list[Batch]:
    """`unit_ids` numbers each row's unit from 0."""
    order = np.argsort(unit_ids, kind="stable")
    sizes = np.bincount(unit_ids)
    starts = np.cumsum(sizes) - sizes
    indices = [order[starts[sizes == size, None] + np.arange(size)] for size in np.unique(sizes[sizes > 0])]
    return [
        batch for index in indices for batch in np.array_split(index, min(len(index), 1 + index.size // CHUNK_ROWS))
    ]
