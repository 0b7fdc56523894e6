"""Working weights for the pinball loss: a mean of the curvature that the rows' scales imply, and of a kernel estimate.

The kernel estimate (Powell 1991) needs no model of the scales, but it is noisy, and it depends on the fit, which can
make the choice of smoothness diverge. Its share increases with the rows per coefficient.
"""

import numpy as np

from jaxvcm.core.pinball import PinballLoss
from jaxvcm.core.problem import Problem

KERNEL_SHRINKAGE = 60.0  # the variance of a kernel estimate, over that of an error of 10% in the scale
ASSUMED_TERM_EDF = 5
MIN_CURVATURE_RATIO = 0.5  # of the kernel's mean to the expected one; a lower one means that the fit is far off


def get_loss(problem: Problem) -> PinballLoss:
    assert problem.family.loss is not None
    return problem.family.loss


def estimate_predictor_variance(problem: Problem, row_count: float) -> float:
    """Return the approximate variance of a typical row's predictor, in squared scales."""
    edf = sum(np.sum(~block.learned) + ASSUMED_TERM_EDF * block.learned.any() for block in problem.prior.blocks)
    return float(edf / (row_count * get_loss(problem).information))


def mix_curvatures(problem: Problem, kernel_information: np.ndarray, row_count: float) -> np.ndarray:
    """Return each row's information, given its kernel estimate, of shape `(rows,)`."""
    expected = get_loss(problem).information * problem.trials**2
    ratio = np.sum(problem.weights * kernel_information / expected) / problem.total_weight
    share = 1 / (1 + KERNEL_SHRINKAGE * estimate_predictor_variance(problem, row_count))
    return share * kernel_information + (1 - share) * min(1.0, ratio / MIN_CURVATURE_RATIO) * expected
