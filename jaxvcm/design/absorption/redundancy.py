"""The columns and terms that absorbed effects make redundant."""

from dataclasses import replace

import numpy as np

from jaxvcm.core.arrays import get_block_slices
from jaxvcm.design.spec import Spec
from jaxvcm.errors import DataError, format_list

MEAN_PREFIX = "the mean of "
ABSORBED_TOLERANCE = 1e-10  # on the fraction of a sum of squares that the effects leave


def center_gram(gram: np.ndarray) -> np.ndarray:
    """Return X'WX with the intercept, which is the first column, projected out."""
    return gram - np.outer(gram[0], gram[0]) / gram[0, 0]


def remove_absorbed_terms(spec: Spec, raw_gram: np.ndarray, projected_gram: np.ndarray) -> Spec:
    """Return `spec` without them, or `spec` itself if there are none. The matrices are X'WX."""
    assert spec.absorption is not None
    within_gram = center_gram(projected_gram)
    column_count = len(spec.columns)
    # Columns that are collinear without the effects are kept, so that they are reported as an error.
    removed_indices = _find_dependent_columns(within_gram, raw_gram, column_count)
    removed_indices -= _find_dependent_columns(center_gram(raw_gram), raw_gram, column_count)
    removed_terms = [
        term
        for term, span in zip(spec.terms, get_block_slices(spec.block_sizes)[1:])
        if np.all(np.diagonal(within_gram)[span] <= ABSORBED_TOLERANCE * np.diagonal(raw_gram)[span])
    ]
    if not removed_indices and not removed_terms:
        return spec
    kept_indices = [index for index in range(column_count) if index not in removed_indices]
    removed_names = {term.name for term in removed_terms}
    new_indices: dict[int | None, int] = {old_index: index for index, old_index in enumerate(kept_indices)}
    terms = tuple(
        replace(
            term,
            mean_column=new_indices.get(term.mean_column),
            parent_term=None if term.parent_term in removed_names else term.parent_term,
        )
        for term in spec.terms
        if term.name not in removed_names
    )
    mean_names = {term.mean_column: MEAN_PREFIX + term.name for term in spec.terms if term not in removed_terms}
    written_names = [mean_names.get(index, spec.columns[index].name) for index in sorted(removed_indices)]
    written_names += [term.name for term in removed_terms if not term.parent_term and term.name not in written_names]
    if len(kept_indices) == 1 and not terms:
        raise DataError(
            f"The fixed effects absorb every term ({format_list(written_names)}), which leaves nothing to estimate. "
            "Add a term that varies within their levels, or pool the levels with (1 | g)."
        )
    automatic_names = [term.name for term in removed_terms if term.parent_term]
    absorption = replace(
        spec.absorption,
        removed_terms=(*spec.absorption.removed_terms, *written_names),
        removed_automatic_terms=(*spec.absorption.removed_automatic_terms, *automatic_names),
    )
    columns = tuple(spec.columns[index] for index in kept_indices)
    return replace(spec, columns=columns, terms=terms, absorption=absorption)


def _find_dependent_columns(gram: np.ndarray, raw_gram: np.ndarray, column_count: int) -> set[int]:
    """Return the indices of the columns, other than the intercept, that are combinations of earlier ones."""
    factor = np.zeros((column_count, column_count))
    dependent_indices = set()
    for index in range(1, column_count):
        column = gram[index:column_count, index] - factor[index:, :index] @ factor[index, :index]
        if column[0] <= ABSORBED_TOLERANCE * raw_gram[index, index]:
            dependent_indices.add(index)
        else:
            factor[index:, index] = column / np.sqrt(column[0])
    return dependent_indices
