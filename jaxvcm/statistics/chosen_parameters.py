"""The uncertainty of the coefficients of a fit whose number of bins was chosen from the data.

Each draw of the stack's curve is projected, by least squares, on the chosen basis. A bin's level and slope are then
those of the line that best follows the curve in that bin.
"""

import numpy as np
from scipy import sparse

from jaxvcm.design.structure import ModelStructure
from jaxvcm.posterior.marginals import adopt_uncertainty, pool_marginals
from jaxvcm.records import AverageRecord, FitRecord

POINTS_PER_BIN = 8


def allow_for_choice(record: FitRecord, stack: AverageRecord, table: np.ndarray, prob: float) -> np.ndarray:
    """Return `table`, of shape `(4, reported coefficients)`, with the uncertainty of `stack`."""
    matrices = [_build_projection(record.structure, component.structure) for component in stack.components]
    marginals = [component.posterior.project(matrix) for component, matrix in zip(stack.components, matrices)]
    stacked_table = pool_marginals(marginals).summarize(prob)
    # A curve of the intercept can differ from its coefficients by the centering of other terms.
    offset = table[0] - _build_projection(record.structure, record.structure) @ record.posterior.mean
    stacked_table[[0, 2, 3]] += offset
    masks = [each.structure.null_space.is_estimable(matrix) for each, matrix in zip(stack.components, matrices)]
    return adopt_uncertainty(table, np.where(np.logical_and.reduce(masks), stacked_table, np.nan))


def _build_projection(chosen: ModelStructure, other: ModelStructure) -> sparse.csr_array:
    """Return the map from the coefficient vector of `other` to the reported coefficients of `chosen`."""
    matrices = {name: entry.matrix for name, entry in other.reported_maps.items()}
    for term in chosen.spec.terms:
        if not term.basis.is_numeric:
            continue
        point_count = POINTS_PER_BIN // len(term.margins)  # in each direction
        z = np.concatenate(term.basis.build_bin_points((np.arange(point_count) + 0.5) / point_count))
        basis_matrix = np.zeros((len(z), term.coefficient_count))
        for index, weight in zip(*term.basis.evaluate(z)):
            np.add.at(basis_matrix, (np.arange(len(z)), index), weight)
        norms = np.linalg.norm(basis_matrix, axis=0)
        inverse = np.linalg.pinv(basis_matrix / norms) / norms[:, None]
        for prefix, view in other.split_classes().items():
            projection = inverse @ view.build_curve_map(other.find_term(term.name), z)
            for subset in term.basis.get_reported_subsets(chosen.spec.factors[term.modifier]):
                matrices[f"{prefix}{term.name}.{subset.suffix}"] = sparse.csr_array(projection[subset.rows])
    return sparse.vstack([matrices[name] for name in chosen.reported_maps], format="csr")
