"""Known heteroscedasticity and first-order autoregression in the residuals of a location family.

With e = (y - eta) / sd, the innovations (e_i - phi_i e_previous(i)) / sqrt(1 - phi_i^2) are independent: the
Prais-Winsten transformation. A model with this noise is an ordinary model of the transformed rows.
"""

import numpy as np

from jaxvcm.core.arrays import Array, get_namespace, pytree
from jaxvcm.core.bases import Basis
from jaxvcm.core.design_matrix import DesignMatrix


@pytree
class Noise:
    """Each array has shape `(rows,)`. `lag_correlation` is phi; it is 0 in the first row of a series."""

    sd: Array
    previous_index: Array = None
    lag_correlation: Array = None

    def get_filter(self) -> tuple[Array, Array]:
        """Return the weights of a row's own residual and of the previous one (None without autoregression)."""
        if self.previous_index is None:
            return 1 / self.sd, None
        innovation_sd = get_namespace(self).sqrt(1 - self.lag_correlation**2)
        return 1 / (self.sd * innovation_sd), -self.lag_correlation / (self.sd[self.previous_index] * innovation_sd)

    @property
    def log_jacobian(self) -> Array:
        """Each row's term of the log determinant of `whiten`."""
        return get_namespace(self).log(self.get_filter()[0])

    def whiten(self, values: Array) -> Array:
        """Return the innovations of `values`, whose last axis is the rows."""
        own_weight, previous_weight = self.get_filter()
        whitened = own_weight * values
        return whitened if previous_weight is None else whitened + previous_weight * values[..., self.previous_index]

    def unwhiten(self, innovations: Array) -> Array:
        """Invert `whiten`, by recursive doubling: each pass composes a row's recurrence with its predecessor's."""
        if self.previous_index is None:
            return self.sd * innovations
        index = self.previous_index
        correlation = self.lag_correlation
        values = get_namespace(self).sqrt(1 - correlation**2) * innovations
        for _ in range(len(index).bit_length()):
            values = values + correlation * values[..., index]
            correlation = correlation * correlation[index]
            index = index[index]
        return self.sd * values


def combine_rows(
    rows: DesignMatrix, weight: np.ndarray, other_rows: DesignMatrix | None = None, other_weight: Array = None
) -> DesignMatrix:
    """Return diag(weight) rows + diag(other_weight) other_rows, offsets included."""
    columns = rows.columns * weight
    offset = rows.offset * weight
    bases = [Basis(basis.index, basis.weight * weight[:, None]) for basis in rows.bases]
    if other_rows is not None:
        columns += other_rows.columns * other_weight
        offset += other_rows.offset * other_weight
        bases = [_add_basis(basis, other, other_weight) for basis, other in zip(bases, other_rows.bases)]
    return DesignMatrix(columns, tuple(bases), offset)


def _add_basis(basis: Basis, other: Basis, other_weight: np.ndarray) -> Basis:
    weight = other.weight * other_weight[:, None]
    if np.array_equal(basis.index, other.index):  # as for the groups that contain each series
        return Basis(basis.index, basis.weight + weight)
    return Basis(*(np.vstack([left.T, right.T]).T for left, right in zip(basis, (other.index, weight))))
