"""Keeps the cutpoints of an ordinal outcome in order, in draws from a normal approximation.

The gap between the two cutpoints of a class with m rows is about sqrt(m) standard errors, so normal draws of a small
class's cutpoints cross, which gives its rows a likelihood of zero.
"""

import numpy as np

from jaxvcm.core.families.classes import ClassFamily
from jaxvcm.posterior.containers import GaussianPosterior
from jaxvcm.records import ModelRecord


def order_cutpoints(record: ModelRecord, draws: np.ndarray) -> np.ndarray:
    """Return `draws`, of shape `(..., coefficients)`, with each gap below its estimate drawn on the log scale.

    The map is the identity to first order, and keeps the mean cutpoint. Only an ordinal point estimate needs it.
    """
    spec, family = record.structure.spec, record.structure.family
    if not (spec.layout.constant_count and isinstance(record.posterior, GaussianPosterior)):
        return draws
    assert isinstance(family, ClassFamily)
    span = spec.layout.get_constant_slice(len(spec.columns))
    gap_matrix = -np.diff(family.log_odds_matrix[:, 1:], axis=0)
    estimated_gaps = gap_matrix @ record.posterior.mean[span]
    ratios = draws[..., span] @ gap_matrix.T / estimated_gaps
    gaps = estimated_gaps * np.where(ratios < 1, np.exp(np.minimum(ratios, 1) - 1), ratios)
    ordered = draws.copy()
    ordered[..., span] = gaps @ np.linalg.inv(gap_matrix).T
    return ordered
