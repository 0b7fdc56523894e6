"""The covariance of textbook coefficients under a fitted error model: a sandwich with J = X'W Cov(y) W X."""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from jaxvcm.design.build import Design
from jaxvcm.error_models.components import build_inverse_root
from jaxvcm.error_models.model import ErrorModel
from jaxvcm.inference.sandwich import Bread, Meat, ScoreSample
from jaxvcm.linalg.products import to_sparse

MAX_CHUNK_VALUES = 2**23


def compute_error_model_meat(design: Design, errors: ErrorModel, sample: ScoreSample, bread: Bread) -> Meat:
    """`sample` holds the scores of the textbook model. The error model must have correlation."""
    noise = errors.rows.noise
    assert noise is not None
    size = design.spec.coefficient_count
    row_scale = design.data.weights * sample.derivatives.working_weights * errors.sigma * noise.sd
    scaled_rows = sparse.csc_array(to_sparse(design.build_design_matrix(), size) * row_scale[:, None])
    own_loadings = sparse.diags_array(np.ones(len(row_scale)) / np.sqrt(sample.row_counts))
    parts = [(own_loadings, build_inverse_root(noise))]
    parts += [(each.build_loadings(), each.build_inverse_root()) for each in errors.rows.components if each.is_latent]
    matrix = np.zeros((size, size))
    for loadings, inverse_root in parts:
        sums = sparse.csc_array(loadings.T @ scaled_rows)
        factor = splu(sparse.csc_array(inverse_root), diag_pivot_thresh=0)
        chunk_size = max(1, MAX_CHUNK_VALUES // sums.shape[0])
        for start in range(0, size, chunk_size):
            columns = slice(start, start + chunk_size)
            matrix[:, columns] += sums.T @ factor.solve(factor.solve(sums[:, columns].toarray(), trans="T"))
    parameter_part = bread.parameter_root.T @ sample.derivatives.parameter_information @ bread.parameter_root
    degrees_of_freedom = max(sample.row_count - bread.edf, 1.0) if design.family.is_quadratic else np.inf
    return Meat(bread.root.T @ matrix @ bread.root + parameter_part, degrees_of_freedom=degrees_of_freedom)
