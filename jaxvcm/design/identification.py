"""Identifiability: the null space of X'WX, the centering constraints, and collinearity.

Rank is found by pivoted Cholesky factorization, P'AP = R'R, of X'WX scaled to a unit diagonal. With
R = [R11 R12], the columns of P [-R11^-1 R12; I] span the null space.
"""

import numpy as np
from scipy import sparse
from scipy.linalg import lapack, solve_triangular

from jaxvcm.core.arrays import Array, get_block_slices
from jaxvcm.core.design_matrix import DesignMatrix
from jaxvcm.core.priors import ModelPrior
from jaxvcm.design.absorption.redundancy import ABSORBED_TOLERANCE, center_gram
from jaxvcm.design.spec import Spec, Term
from jaxvcm.design.structure import ModelStructure, NullSpace
from jaxvcm.design.trends import count_removed_unpenalized_trends
from jaxvcm.errors import DataError, format_list
from jaxvcm.linalg.gram import Gram
from jaxvcm.linalg.products import compute_transposed_product, to_sparse

RANK_TOLERANCE = 1e-11  # On a Gram matrix with a unit diagonal.
MIN_NULL_VECTOR_COMPONENT = 1e-4  # A column with a larger component is named in a collinearity error.
BIN_PROBE_FRACTIONS = (0.21, 0.5, 0.83)  # Asymmetric positions within a bin, at which estimability is tested.


def find_null_space(spec: Spec, gram: Gram, mean_weight: float) -> NullSpace:
    """Return the null space within each set of unpenalized terms that share a basis. A penalty identifies the rest."""
    units = np.concatenate([np.ones(len(spec.columns)), *(term.compute_units() for term in spec.terms)])
    indices_by_basis: dict[object, list[int]] = {}
    for term, block in zip(spec.terms, get_block_slices(spec.block_sizes)[1:]):
        if not term.basis.is_penalized:
            indices_by_basis.setdefault(term.basis_key, []).extend(range(block.start, block.stop))
    parts = [sparse.csc_array((len(units), 0))]
    matrix = gram.dense if spec.absorption is None else _pin_absorbed_levels(spec, gram.dense)
    for index in indices_by_basis.values():
        submatrix = matrix[np.ix_(index, index)] * np.outer(units[index], units[index])
        scaled, norms = _scale_to_unit_diagonal(submatrix, mean_weight)
        null_vectors = _find_dependent_columns(scaled)[1] / norms[:, None]
        directions = np.zeros((len(units), null_vectors.shape[1]))
        directions[index] = null_vectors / np.linalg.norm(null_vectors, axis=0)
        parts.append(sparse.csc_array(directions))
    null_space = NullSpace(sparse.hstack(parts, format="csc"), units)
    return null_space if spec.absorption is None else shift_null_space(null_space, gram)


def shift_null_space(null_space: NullSpace, gram: Gram) -> NullSpace:
    """Make the intercept cancel each direction's mean over the projected rows, which is all that they keep of it."""
    directions = null_space.directions.toarray()
    directions[0] -= (gram.dense[0] * null_space.units) @ directions / gram.dense[0, 0]
    return NullSpace(sparse.csc_array(directions), null_space.units)


def _pin_absorbed_levels(spec: Spec, gram: np.ndarray) -> np.ndarray:
    """Return the Gram matrix within levels, with one coefficient fixed in each curve whose level is absorbed.

    Such a curve is centered, so a constant is not among its null directions.
    """
    within_gram = center_gram(gram)
    for term, block in zip(spec.terms, get_block_slices(spec.block_sizes)[1:]):
        constant = term.basis.compute_constant_direction()
        diagonal = np.diagonal(within_gram)[block] * constant
        if constant @ within_gram[block, block] @ constant <= ABSORBED_TOLERANCE * diagonal.sum():
            index = block.start + np.argmax(diagonal)
            within_gram[index, index] *= 2
    return within_gram


def compute_centering_constraints(
    spec: Spec, design_matrix: DesignMatrix, weights: Array, gram: Gram, null_space: NullSpace
) -> list[np.ndarray | None]:
    """Return, for each term, the vector c of its constraint c'b = 0, or None for a group term.

    c'b is the mean of the curve over the estimable rows, weighted by the squared covariate. If a varying intercept
    has the same basis, it is the unweighted mean.
    """
    blocks = get_block_slices(spec.block_sizes)[1:]
    constraints: list[np.ndarray | None] = []
    for term_index, term in enumerate(spec.terms):
        if not term.basis.is_numeric:
            constraints.append(None)
            continue
        peer_indices = [index for index, other in enumerate(spec.terms) if other.basis_key == term.basis_key]
        reference_index = next((index for index in peer_indices if not spec.terms[index].covariate), term_index)
        block = blocks[reference_index]
        constant = term.basis.compute_constant_direction()
        if term.basis.is_penalized or not null_space.dimension:
            constraint = gram.dense[block, block] @ constant
        else:
            size = spec.coefficient_count
            masks = [
                null_space.is_estimable(to_sparse(_select_term(design_matrix, index), size)) for index in peer_indices
            ]
            if spec.absorption is not None:  # they can absorb a main effect's trend, as age with person and year
                masks = [mask for mask, index in zip(masks, peer_indices) if mask.any() or spec.terms[index].covariate]
            estimable_mask = np.logical_and.reduce(masks)
            coefficients = np.zeros(size)
            coefficients[block] = constant
            covariate = _select_term(design_matrix, reference_index).matvec(coefficients)
            constraint = compute_transposed_product(design_matrix, weights * estimable_mask * covariate, size)[block]
        total = constraint @ constant
        if not total > 0:
            raise DataError(
                f"No bin of {term.name} has the rows to estimate it: each is nearly empty, or has a constant or "
                "collinear covariate. Use fewer bins, or leave bins out to learn a smooth curve."
            )
        constraints.append(constraint / total)
    return constraints


def find_unpenalized_innovations(
    spec: Spec, prior: ModelPrior, gram: Gram, raw_gram: Gram, null_space: NullSpace, mean_weight: float
) -> np.ndarray:
    """Return the mask of a full-rank set of unpenalized innovations, or raise a `DataError` for collinear terms.

    `raw_gram` is `gram` before any absorbed effects are projected out.
    """
    unpenalized_mask = np.concatenate([~block.penalized_mask for block in prior.blocks])
    index = np.flatnonzero(unpenalized_mask)
    submatrix = gram.pull_back(prior).dense[np.ix_(index, index)] / spec.outcome_scale**2
    scaled, _ = _scale_to_unit_diagonal(submatrix, mean_weight)
    column_count = len(spec.columns)
    column_gram = scaled[:column_count, :column_count]
    cross_gram = scaled[:column_count, column_count:]

    dependent_index, null_vectors = _find_dependent_columns(column_gram)
    if len(dependent_index):
        raise DataError(
            f"The columns {_format_collinear_columns(spec, null_vectors)} are collinear: one is a combination of the "
            "others, in these rows. Remove one of them; for powers of a column, subtract its mean first."
        )

    whitened = solve_triangular(np.linalg.cholesky(column_gram), cross_gram, lower=True)
    schur_complement = scaled[column_count:, column_count:] - whitened.T @ whitened
    dependent_index, null_vectors = _find_dependent_columns(schur_complement)
    # The centering constraint removes one dimension from each unpenalized term.
    expected_nullity = null_space.dimension + sum(not term.basis.is_penalized for term in spec.terms)
    if len(dependent_index) > expected_nullity + count_removed_unpenalized_trends(spec, raw_gram):
        column_names = _format_collinear_columns(spec, np.linalg.solve(column_gram, cross_gram @ null_vectors))
        term_names = format_list(term.name for term in spec.terms if term.basis.has_unpenalized_trend)
        absorbed_note = "" if spec.absorption is None else ", given the absorbed effects"
        raise DataError(
            f"The varying terms ({term_names}) are collinear with {column_names or 'each other'} in these rows"
            f"{absorbed_note}. Use fewer bins, or remove what is repeated."
        )
    unpenalized_mask[index[column_count + dependent_index]] = False
    return unpenalized_mask


def find_unidentified_bins(structure: ModelStructure, term: Term) -> list[int]:
    """Return the indices of the bins in which part of the term's curve is not estimable."""
    if term.basis.is_penalized or not structure.null_space.dimension:
        return []
    probes = term.basis.build_bin_points(np.array(BIN_PROBE_FRACTIONS))
    estimable_mask = structure.null_space.is_estimable(structure.build_curve_map(term, np.concatenate(probes)))
    return np.flatnonzero(~estimable_mask.reshape(len(probes), -1).all(axis=1)).tolist()


def _find_dependent_columns(gram: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the linearly dependent columns, and null vectors of shape (len(gram), nullity)."""
    size = len(gram)
    if size == 0 or np.diagonal(gram).max() <= RANK_TOLERANCE:
        return np.arange(size), np.eye(size)
    factor, pivots, rank, _ = lapack.dpstrf(gram, tol=RANK_TOLERANCE)
    permutation = pivots - 1
    combinations = solve_triangular(factor[:rank, :rank], factor[:rank, rank:])
    null_vectors = np.empty((size, size - rank))
    null_vectors[permutation] = np.vstack([-combinations, np.eye(size - rank)])
    return permutation[rank:], null_vectors


def _scale_to_unit_diagonal(gram: np.ndarray, min_diagonal: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the scaled matrix and the norms. `min_diagonal` avoids amplifying an empty column's rounding error."""
    norms = np.sqrt(np.maximum(np.diagonal(gram), min_diagonal))
    return gram / norms / norms[:, None], norms


def _select_term(design_matrix: DesignMatrix, term_index: int) -> DesignMatrix:
    return DesignMatrix(design_matrix.columns[:0], (design_matrix.bases[term_index],), 0.0)


def _format_collinear_columns(spec: Spec, null_vectors: np.ndarray) -> str:
    components = np.abs(null_vectors).max(axis=1)
    return format_list(
        repr(column.name)
        for column, component in zip(spec.columns, components)
        if component > MIN_NULL_VECTOR_COMPONENT
    )
