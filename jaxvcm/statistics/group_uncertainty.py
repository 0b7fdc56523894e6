"""The uncertainty of a point estimate's pooled group effects, which an average over groups integrates out.

Their modes vary less than the effects do, so under a nonlinear link the mean at the modes is biased, however many
groups there are.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from jaxvcm.core.arrays import get_block_slices
from jaxvcm.core.design_matrix import DesignMatrix
from jaxvcm.core.links import Link
from jaxvcm.core.scale_models import get_scale_site
from jaxvcm.linalg.grouped_covariance import Covariance, GroupedCovariance
from jaxvcm.posterior.containers import GaussianPosterior
from jaxvcm.records import ModelRecord

NODE_COUNT = 25
MIN_RELATIVE_EIGENVALUE = 1e-10


class GroupUncertainty(NamedTuple):
    """`covariance` is that of all coefficients given those that are not pooled group effects."""

    covariance: Covariance

    def compute_sd(self, rows: DesignMatrix) -> np.ndarray:
        if isinstance(self.covariance, GroupedCovariance):
            return np.sqrt(self.covariance.compute_row_variance(rows))
        return np.sqrt(rows.compute_row_variance(self.covariance))


def find_group_uncertainty(record: ModelRecord) -> GroupUncertainty | None:
    """Return None for posterior draws, and for a model without pooled groups."""
    posterior, spec = record.posterior, record.structure.spec
    if not isinstance(posterior, GaussianPosterior):
        return None
    is_pooled = np.zeros(len(posterior.mean), bool)
    for term, span in zip(spec.terms, get_block_slices(spec.expanded_block_sizes)[1:]):
        is_pooled[span] = not term.basis.is_numeric and get_scale_site(term.name) in posterior.hyperparameters
    if not is_pooled.any():
        return None
    covariance = posterior.covariance
    if isinstance(covariance, GroupedCovariance):
        return GroupUncertainty(_condition_grouped_covariance(covariance, is_pooled))
    sd = np.sqrt(np.maximum(np.diagonal(covariance), 0))
    is_given = ~is_pooled & (sd > 0)
    scaled_columns = covariance[:, is_given] / sd[is_given]
    correlation = scaled_columns[is_given] / sd[is_given, None]
    inverse = np.linalg.pinv(correlation, rtol=MIN_RELATIVE_EIGENVALUE, hermitian=True)
    conditional = covariance - scaled_columns @ inverse @ scaled_columns.T
    conditional[~is_pooled] = conditional[:, ~is_pooled] = 0
    return GroupUncertainty(conditional)


def _condition_grouped_covariance(covariance: GroupedCovariance, is_pooled: np.ndarray) -> GroupedCovariance:
    """Project the directions that the other coefficients determine out of `root`, which is their only source."""
    root = covariance.root
    sd = np.sqrt(covariance.diagonal())
    is_given = ~is_pooled & (sd > 0) & (abs(covariance.group_root).sum(axis=1) == 0)
    given_root = root[is_given] / sd[is_given, None]
    root = root - root @ np.linalg.pinv(given_root, rtol=np.sqrt(MIN_RELATIVE_EIGENVALUE)) @ given_root
    mask = sparse.diags_array(is_pooled.astype(float))
    return GroupedCovariance(mask @ root, sparse.csr_array(mask @ covariance.group_root))


def compute_mean_and_slope(link: Link, eta: np.ndarray, sd: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Return the expectations of the inverse link and of its derivative under Normal(`eta`, `sd`)."""
    if sd is None:
        mean = link.inverse(eta)
        return mean, link.compute_inverse_derivative(mean)
    nodes, weights = np.polynomial.hermite_e.hermegauss(NODE_COUNT)
    weights = weights / weights.sum()
    means = link.inverse(eta[:, None] + sd[:, None] * nodes)
    return means @ weights, link.compute_inverse_derivative(means) @ weights
