"""The sets of innovations that the separable surrogate treats as independent of each other."""

import numpy as np

from jaxvcm.core.priors import ModelPrior
from jaxvcm.inference.laplace.quadratic import ConditionalGaussian

MAX_SPLIT_SET_SIZE = 32
MAX_SPLIT_COUPLING = 20.0  # about 75% of proposals are then accepted


def partition_innovations(prior: ModelPrior, conditional: ConditionalGaussian, may_split: bool) -> list[np.ndarray]:
    """Return the indices of each term that has learned scales. `conditional` is the posterior at their mode.

    With `may_split`, surfaces are split further if their modes are weakly correlated, which saves most of their cubic
    cost. Sets are padded to one size, so either all surfaces are split or none is.
    """
    terms = [(block, np.r_[span]) for block, span in prior.get_innovation_blocks() if block.get_hyperpriors()]
    if may_split:
        splits = [
            _split_modes(index, conditional) if block.scale_model.is_spectral else ([index], 0.0)
            for block, index in terms
        ]
        if sum(coupling for _, coupling in splits) <= MAX_SPLIT_COUPLING:
            return [index for indices, _ in splits for index in indices]
    return [index for _, index in terms]


def _split_modes(index: np.ndarray, conditional: ConditionalGaussian) -> tuple[list[np.ndarray], float]:
    """Return sets in order of effective degrees of freedom, and the sum of F_ij^2 between them.

    F is the whitened hat matrix, and 2 F * F is the information about the innovations' log sds.
    """
    whitened = conditional.whiten((index[:, None] == np.arange(len(conditional.sd))) / conditional.sd)
    hat_matrix = np.eye(len(index)) - whitened @ whitened.T
    order = np.argsort(-np.diagonal(hat_matrix), kind="stable")
    sets = np.array_split(order, -(-len(order) // MAX_SPLIT_SET_SIZE))
    coupling = np.sum(hat_matrix**2) - sum(np.sum(hat_matrix[np.ix_(each, each)] ** 2) for each in sets)
    return [index[each] for each in sets], float(coupling)
