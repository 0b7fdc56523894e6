"""Removal of the bins whose estimates would reveal their rows, for a file that is saved without data.

A bin with fewer rows than coefficients interpolates them: its null space gives their predictors, and its coefficients
their outcomes.
"""

from dataclasses import replace

import numpy as np
from scipy import sparse

from jaxvcm.design.encoding import encode_rows, encode_unprojected_rows
from jaxvcm.linalg.grouped_covariance import transform_covariance
from jaxvcm.linalg.products import to_sparse
from jaxvcm.posterior.containers import PosteriorDraws
from jaxvcm.records import ModelRecord

MIN_NULL_COMPONENT = 1e-8


def remove_lone_rows[RecordType: ModelRecord](record: RecordType) -> RecordType:
    """Return `record` with the coefficients of such bins set to zero, and marked as not estimable."""
    null_space = record.structure.null_space
    if record.design is None or not null_space.dimension:
        return record
    from scipy.sparse.csgraph import connected_components

    spec = record.structure.spec
    size = record.structure.coefficient_count
    support = sparse.csr_array(abs(null_space.directions) > MIN_NULL_COMPONENT, dtype=float)
    if spec.absorption is not None:  # the intercept is in every row, and would connect all the sets
        support = sparse.csr_array(support * (np.arange(size) > 0)[:, None])
    is_unidentified = support.sum(axis=1) > 0
    # A set of coefficients is those that null directions or shared rows connect.
    encode = encode_rows if spec.absorption is None else encode_unprojected_rows
    rows = sparse.csr_array(to_sparse(encode(spec, record.design.data), size) != 0, dtype=float)
    rows = sparse.csr_array(rows * is_unidentified)
    set_count, set_index = connected_components(support @ support.T + rows.T @ rows, directed=False)
    membership = sparse.csr_array((np.ones(size), (np.arange(size), set_index)), shape=(size, set_count))
    row_counts = ((rows @ membership) > 0).sum(axis=0)
    is_hidden = is_unidentified & ((row_counts > 0) & (row_counts <= np.bincount(set_index)))[set_index]
    if not is_hidden.any():
        return record
    kept_directions = null_space.directions[:, support.T @ is_hidden == 0]
    kept_directions = sparse.csc_array(kept_directions * ~is_hidden[:, None])
    directions = sparse.hstack([kept_directions, sparse.eye_array(size, format="csc")[:, is_hidden]], format="csc")
    directions.eliminate_zeros()
    posterior = record.posterior
    if isinstance(posterior, PosteriorDraws):
        posterior = replace(posterior, coefficients=posterior.coefficients * ~is_hidden)
    else:
        covariance = transform_covariance(posterior.covariance, sparse.diags_array(1.0 - is_hidden, format="csr"))
        scale_root = None if posterior.scale_root is None else posterior.scale_root * ~is_hidden[:, None]
        posterior = replace(posterior, mean=posterior.mean * ~is_hidden, covariance=covariance, scale_root=scale_root)
    structure = replace(record.structure, null_space=replace(null_space, directions=directions))
    return replace(record, structure=structure, posterior=posterior)
