"""The error message that names the terms which separate the outcome."""

import numpy as np

from jaxvcm.core.arrays import get_block_slices
from jaxvcm.design.build import Design
from jaxvcm.errors import format_list

MIN_RELATIVE_COMPONENT = 1e-3  # of the divergent direction, for a coefficient to be named
MIN_RELATIVE_PREDICTOR_CHANGE = 1e-2  # for a row's bin to be named
MAX_LISTED_BINS = 3


def describe_separation(design: Design, direction: np.ndarray) -> str:
    """`direction`, of shape `(coefficients,)`, is one in which the likelihood rises without bound."""
    magnitude = np.abs(direction / design.structure.null_space.units)
    magnitude = magnitude[design.spec.layout.build_index(design.spec.block_sizes)].max(axis=0)
    is_divergent = magnitude > MIN_RELATIVE_COMPONENT * magnitude.max()
    names = _find_separating_terms(design, direction, is_divergent) or _find_separating_columns(design, is_divergent)
    allows_firth = design.family.has_fixed_dispersion and design.spec.absorption is None
    remedies = "method='firth' or method='map'" if allows_firth else "method='map'"
    outcome_name = design.spec.factors[design.spec.outcome].name
    return (
        f"Separation: {format_list(names)} predicts {outcome_name!r} perfectly in some rows, so the "
        f"maximum-likelihood estimate is infinite. Use {remedies}, fewer bins, or remove the term."
    )


def _find_separating_terms(design: Design, direction: np.ndarray, is_divergent: np.ndarray) -> list[str]:
    spec = design.spec
    change = np.abs(np.atleast_2d(design.build_design_matrix().matvec(direction))).max(axis=0)
    is_separated_row = change > MIN_RELATIVE_PREDICTOR_CHANGE * change.max()
    names: list[str] = []
    for term, span in zip(spec.terms, get_block_slices(spec.block_sizes)[1:]):
        if term.basis.is_penalized or not is_divergent[span].any() or (term.parent_term and names):
            continue
        factor = spec.factors[term.modifier]
        bin_indices = np.unique(
            term.basis.find_bin_index(design.data.get_modifier_values(term.modifier, is_separated_row))
        )
        bins = format_list((term.basis.format_bin(factor, index) for index in bin_indices), MAX_LISTED_BINS)
        names.append(f"{term.name} along {factor.name} in {bins}")
    return names


def _find_separating_columns(design: Design, is_divergent: np.ndarray) -> list[str]:
    columns = [column for column, diverges in zip(design.spec.columns, is_divergent) if diverges and column.product]
    sufficient = [column for column in columns if _is_separating(design, design.data.compute_product(column.product))]
    return [repr(column.name) for column in sufficient or columns] or ["the intercept"]


def _is_separating(design: Design, x: np.ndarray) -> bool:
    y = design.data.values[design.spec.outcome]
    if design.family.has_classes:
        return any(_are_disjoint(x[y == index], x[y != index]) for index in range(y.max() + 1))
    others = x[y < design.data.get_values(design.spec.trials, 1.0)] if design.family.link.is_probability else x
    return _are_disjoint(x[y > 0], others)


def _are_disjoint(events: np.ndarray, others: np.ndarray) -> bool:
    return bool(len(events) and len(others) and (events.min() >= others.max() or events.max() <= others.min()))
