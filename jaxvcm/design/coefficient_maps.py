"""Sparse linear maps from the coefficient vector to the values that are reported, in the units of the data."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from jaxvcm.core.arrays import get_block_slices
from jaxvcm.core.bases import Basis
from jaxvcm.core.design_matrix import DesignMatrix
from jaxvcm.design.data.frames import Label
from jaxvcm.design.group_curves import SingleGroupTerm
from jaxvcm.design.spec import Spec, Term
from jaxvcm.design.term_bases.base import BasisColumns
from jaxvcm.linalg.products import to_sparse


class NamedLinearMap(NamedTuple):
    """A printed coefficient, or a vector of them with `labels`. `matrix` has a row for each."""

    matrix: sparse.csr_array
    labels: list[Label] | None = None


def build_column_map(spec: Spec) -> sparse.csr_array:
    """Return the map to the coefficients of the ordinary columns, with centering and scaling undone."""
    matrix = np.diag([1 / column.scale for column in spec.columns])
    for column_index, column in enumerate(spec.columns):
        if not column.product:
            matrix[column_index] -= [other.center / other.scale for other in spec.columns]
    return sparse.csr_array(matrix) @ _build_block_selector(spec, 0)


def build_term_map(spec: Spec, term: Term) -> sparse.csr_array:
    """Return the map to the coefficients of the term's basis, mean included. An intercept is for covariates of 0."""
    matrix = _build_block_selector(spec, spec.get_block_index(term))
    if term.mean_column is not None:
        constant = sparse.csr_array(term.basis.compute_constant_direction()[:, None])
        matrix = matrix + constant @ build_column_map(spec)[[term.mean_column]]
    for other in spec.terms:
        if not term.covariate and other.covariate and other.basis_key == term.basis_key:
            matrix = matrix - other.center * _build_block_selector(spec, spec.get_block_index(other))
    return sparse.csr_array(matrix)


def build_curve_map(spec: Spec, term: Term, z: np.ndarray) -> sparse.csr_array:
    if isinstance(term, SingleGroupTerm):
        deviation_map = build_deviation_map(spec, term.deviations, np.full(len(z), term.level_index), z)
        return sparse.csr_array(build_curve_map(spec, term.population, z) + deviation_map)
    matrix = _build_basis_matrix(term, z) @ build_term_map(spec, term)
    for other in spec.terms:
        # The centering of a term with another basis cannot be expressed in the intercept's coefficients.
        if not term.covariate and other.modifier == term.modifier and other.basis_key != term.basis_key:
            selector = _build_block_selector(spec, spec.get_block_index(other))
            matrix = matrix - other.center * _build_basis_matrix(other, z) @ selector
    return sparse.csr_array(matrix)


def build_deviation_map(spec: Spec, term: Term, groups: np.ndarray, z: np.ndarray) -> sparse.csr_array:
    """Return the map to the deviation of each of `groups` from the population curve, at the matching `z`."""
    matrix = _to_matrix(term, term.basis.evaluate_rows(groups, z, "constant"))
    return sparse.csr_array(matrix @ build_term_map(spec, term))


def build_reported_maps(spec: Spec) -> dict[str, NamedLinearMap]:
    """Return every printed coefficient. The mean of a term with a numeric modifier is not printed separately."""
    column_map = build_column_map(spec)
    absorbed_columns = {term.mean_column for term in spec.terms if term.basis.is_numeric}
    if spec.absorption is not None:
        absorbed_columns.add(0)  # the intercept is only the mean of the absorbed effects
    maps = {
        column.name: NamedLinearMap(column_map[[column_index]])
        for column_index, column in enumerate(spec.columns)
        if column_index not in absorbed_columns
    }
    for term in spec.terms:
        term_map = build_term_map(spec, term)
        for subset in term.basis.get_reported_subsets(spec.factors[term.modifier]):
            maps[f"{term.name}.{subset.suffix}"] = NamedLinearMap(term_map[subset.rows], subset.labels)
    return maps


def _build_block_selector(spec: Spec, block_index: int) -> sparse.csr_array:
    block = get_block_slices(spec.block_sizes)[block_index]
    return sparse.eye_array(block.stop - block.start, spec.coefficient_count, k=block.start, format="csr")


def _build_basis_matrix(term: Term, z: np.ndarray) -> sparse.csr_array:
    return _to_matrix(term, term.basis.evaluate(z, "constant"))


def _to_matrix(term: Term, columns: BasisColumns) -> sparse.csr_array:
    basis = Basis(*map(np.column_stack, columns))
    return to_sparse(DesignMatrix(np.zeros((0, len(basis.index))), (basis,), 0.0), term.coefficient_count)
