"""The covariance of a model with many groups, in memory that is linear in their number."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from jaxvcm.core.design_matrix import DesignMatrix
from jaxvcm.core.predictors import PredictorMatrix, assemble_covariance
from jaxvcm.linalg.products import split_predictors, to_sparse
from jaxvcm.runtime.memory import FLOAT64_BYTES, check_memory

MAX_DENSE_SIZE = 2000
MAX_CHUNK_VALUES = 2**22


@dataclass(frozen=True, eq=False)
class GroupedCovariance:
    """V = root root' + group_root group_root'. Each has a row for each coefficient; the latter couples no two groups.

    It supports `@` on either side.
    """

    root: np.ndarray
    group_root: sparse.csr_array

    __array_ufunc__ = None  # makes NumPy defer to `__rmatmul__`

    @property
    def size(self) -> int:
        """The number of coefficients. With `__len__`, SciPy would take this for a sequence and not defer `@`."""
        return len(self.root)

    def __matmul__(self, other: np.ndarray) -> np.ndarray:
        return self.root @ (self.root.T @ other) + self.group_root @ (self.group_root.T @ other)

    def __rmatmul__(self, other: np.ndarray | sparse.csr_array) -> np.ndarray:
        byte_count = 2 * FLOAT64_BYTES * np.prod(other.shape, dtype=float)
        check_memory(byte_count, f"A covariance with {self.size:,} coefficients", "Ask for fewer quantities.")
        return (other @ self.root) @ self.root.T + (other @ self.group_root) @ self.group_root.T

    def diagonal(self) -> np.ndarray:
        return np.vecdot(self.root, self.root) + self.group_root.power(2).sum(axis=1)

    def compute_variance(self, matrix: sparse.csr_array) -> np.ndarray:
        """Return the diagonal of M V M'."""
        variance = (matrix @ self.group_root).power(2).sum(axis=1)
        chunk_size = max(1, MAX_CHUNK_VALUES // self.root.shape[1])
        for start in range(0, matrix.shape[0], chunk_size):
            product = matrix[start : start + chunk_size] @ self.root
            variance[start : start + chunk_size] += np.vecdot(product, product)
        return variance

    def compute_row_variance(self, rows: DesignMatrix) -> np.ndarray:
        if not isinstance(rows, PredictorMatrix):
            return self.compute_variance(to_sparse(rows, self.size))
        matrices = split_predictors(rows, self.size)
        return assemble_covariance(
            lambda pair: self.compute_variance(matrices[pair[0]] + matrices[pair[1]]), len(matrices)
        )

    def draw(self, rng: np.random.Generator, draw_count: int) -> np.ndarray:
        """Return normal deviations, of shape `(coefficients, draw_count)`."""
        byte_count = 3 * FLOAT64_BYTES * self.size * draw_count
        check_memory(byte_count, f"{draw_count:,} draws of {self.size:,} coefficients", "Use fewer groups.")
        group_root = self.group_root[:, np.unique(self.group_root.indices)]
        deviations = self.root @ rng.standard_normal((self.root.shape[1], draw_count))
        deviations += group_root @ rng.standard_normal((group_root.shape[1], draw_count))
        return deviations


type Covariance = np.ndarray | GroupedCovariance


def build_covariance(root: np.ndarray, blocks: np.ndarray) -> Covariance:
    """Return root root', plus each group's covariance from its root in `blocks`, of shape `(K, K, G)`.

    The groups' effects are the last rows of `root`. The result is dense unless that would be large.
    """
    size = len(root)
    term_count, _, group_count = blocks.shape
    row, column, group = np.indices(blocks.shape).reshape(3, -1)
    index = (size - (term_count - row) * group_count + group, column * group_count + group)
    group_root = sparse.csr_array((blocks.ravel(), index), shape=(size, term_count * group_count))
    if not term_count:
        return root @ root.T
    if size > MAX_DENSE_SIZE:
        return GroupedCovariance(np.ascontiguousarray(root), group_root)
    return root @ root.T + (group_root @ group_root.T).toarray()


def add_outer_product(covariance: Covariance, root: np.ndarray) -> Covariance:
    """Return `covariance` + root root'."""
    if isinstance(covariance, GroupedCovariance):
        return replace(covariance, root=np.hstack([covariance.root, root]))
    return covariance + root @ root.T if root.size else covariance


def transform_covariance(covariance: Covariance, matrix: sparse.csr_array) -> Covariance:
    """Return M V M', in the format of V."""
    if isinstance(covariance, GroupedCovariance):
        return GroupedCovariance(matrix @ covariance.root, sparse.csr_array(matrix @ covariance.group_root))
    return matrix @ (matrix @ covariance).T


def to_dense_covariance(covariance: Covariance) -> np.ndarray:
    if isinstance(covariance, GroupedCovariance):
        return sparse.eye_array(covariance.size, format="csr") @ covariance
    return covariance
