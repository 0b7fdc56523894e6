"""The prior precision P = S^-1 R^-1 S^-1 of the innovations, with sds S and the correlations R of groups' effects."""

from dataclasses import replace

import numpy as np

from jaxvcm.core.arrays import Array, get_namespace, pytree
from jaxvcm.core.group_correlations import GroupMatrix
from jaxvcm.linalg.cholesky import Cholesky, factorize
from jaxvcm.linalg.gram import Gram


def invert_correlations(correlations: tuple[GroupMatrix, ...], is_free: Array = None) -> tuple[GroupMatrix, ...]:
    """Return R^-1. Outside the mask `is_free`, a block is left out, so that the others have their marginal prior."""
    inverses = []
    for correlation in correlations:
        matrix = correlation.matrix
        xp = get_namespace(matrix, is_free)
        if is_free is not None:
            is_kept = correlation.get_block_values(is_free)
            matrix = xp.where(is_kept & is_kept[:, None], matrix, xp.eye(len(matrix)))
        inverses.append(replace(correlation, matrix=xp.linalg.inv(matrix)))
    return tuple(inverses)


@pytree
class PriorPrecision:
    """`diagonal` is S^-2, of shape `(innovations,)`."""

    diagonal: Array
    inverse_correlations: tuple[GroupMatrix, ...] = ()

    def multiply(self, vector: Array) -> Array:
        """Multiply along the last axis."""
        if not self.inverse_correlations:
            return self.diagonal * vector
        root = get_namespace(self.diagonal).sqrt(self.diagonal)
        vector = root * vector
        for inverse in self.inverse_correlations:
            vector = inverse.multiply(vector)
        return root * vector

    def whiten(self, vector: np.ndarray) -> np.ndarray:
        """Multiply by R^-1/2 S^-1 along the last axis, with the symmetric root."""
        vector = np.sqrt(self.diagonal) * vector
        for inverse in self.inverse_correlations:
            eigenvalues, eigenvectors = np.linalg.eigh(inverse.matrix)
            vector = replace(inverse, matrix=(eigenvectors * np.sqrt(eigenvalues)) @ eigenvectors.T).multiply(vector)
        return vector

    def factorize_sum(self, gram: Gram) -> Cholesky:
        """Return the factor of `gram` + P."""
        for inverse in self.inverse_correlations:
            root = get_namespace(self.diagonal).sqrt(inverse.get_block_values(self.diagonal))
            coupling = (inverse.matrix - np.eye(len(root), dtype=root.dtype)) * root * root[:, None]
            gram = gram.add_within_groups(replace(inverse, matrix=coupling))
        return factorize(gram, self.diagonal)
