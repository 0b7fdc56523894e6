"""Resolution of varying terms against the training rows: each gets its basis, and its covariate's center and scale."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from jaxvcm.design.binning import select_basis
from jaxvcm.design.data.observations import Observations
from jaxvcm.design.group_curves import build_group_curve_basis
from jaxvcm.design.limits import check_design_size
from jaxvcm.design.spec import Factor, Product, Spec, Term, TermOptions
from jaxvcm.design.term_bases import GroupBasis, TermBasis
from jaxvcm.design.term_expansion import UnresolvedTerm
from jaxvcm.errors import DataError, FormulaError

MIN_BLOCK_DIAGONAL_GROUPS = 32  # With fewer groups, dense linear algebra is faster.
MAX_BLOCK_DIAGONAL_TERMS = 32  # Coefficients of one group.


def build_terms(
    unresolved: Sequence[UnresolvedTerm], factors: dict[str, Factor], data: Observations, copy_count: int = 1
) -> list[Term]:
    """The `copy_count` copies of each term, one for each class, share the budget of bins."""
    numeric_term_count = copy_count * sum(not factors[term.modifier].is_categorical for term in unresolved)
    intercept_modifiers = {term.modifier for term in unresolved if not term.covariate}
    terms: list[Term] = []
    for term in unresolved:
        factor = factors[term.modifier]
        if term.parent_term and not factor.is_categorical:
            terms.append(_build_automatic_intercept(term.name, term.modifier, terms))
            continue
        if factor.is_categorical:
            basis = _build_group_basis(term, factor, data)
            if term.along is not None:
                curve = next(other.basis for other in terms if other.modifier == term.along)
                basis = build_group_curve_basis(curve, factor, data.values[term.modifier], data.values[term.along])
            merged_edge_count = 0
        else:
            basis, merged_edge_count = select_basis(
                term.name, term.options, factor, term.modifier, data, numeric_term_count
            )
        # With a varying intercept the covariate is centered, so that the model is invariant to its origin.
        is_centered = term.may_center and term.modifier in intercept_modifiers
        center, covariate_rms = _compute_center_and_rms(term.covariate, data, is_centered)
        resolved = Term(
            name=term.name,
            covariate=term.covariate,
            modifier=term.modifier,
            options=term.options,
            basis=basis,
            mean_column=term.mean_column,
            parent_term=term.parent_term,
            merged_edge_count=merged_edge_count,
            center=center,
            covariate_rms=covariate_rms,
            along=term.along,
            correlation_set=term.correlation_set,
        )
        terms.append(resolved)
    return terms


def resolve_terms(spec: Spec, data: Observations, bin_count: int, swept_names: Collection[str]) -> Spec:
    """Return `spec` with `bin_count` bins for the terms in `swept_names` and for their automatic intercepts."""
    numeric_term_count = sum(term.basis.is_numeric for term in spec.terms)
    terms: list[Term] = []
    for term in spec.terms:
        is_swept = term.name in swept_names
        has_swept_peer = any(other.modifier == term.modifier and other.name in swept_names for other in terms)
        if term.basis.is_numeric and term.parent_term and (has_swept_peer or not is_swept):
            term = _build_automatic_intercept(term.name, term.modifier, terms)
        elif term.basis.is_numeric and is_swept:
            options = term.options.replace_bin_count(bin_count)
            factor = spec.factors[term.modifier]
            basis, merged_edge_count = select_basis(term.name, options, factor, term.modifier, data, numeric_term_count)
            term = replace(term, basis=basis, merged_edge_count=merged_edge_count)
        terms.append(term)
    spec = replace(spec, terms=tuple(terms)).replace_effects(None)
    check_design_size(spec, len(data))
    return spec


def reselect_bases(spec: Spec, data: Observations, swept_bin_count: int | None) -> Spec:
    """Return `spec` with the bin edges that its terms' options select on the other rows `data`."""
    numeric_term_count = spec.layout.copy_count * sum(term.basis.is_numeric for term in spec.terms)
    terms: list[Term] = []
    for term in spec.terms:
        if term.basis.is_numeric and term.parent_term:
            term = _build_automatic_intercept(term.name, term.modifier, terms)
        elif term.basis.is_numeric:
            is_swept = term.margins[0].basis.bin_count + term.merged_edge_count == swept_bin_count
            options = term.options.replace_bin_count(swept_bin_count) if swept_bin_count and is_swept else term.options
            factor = spec.factors[term.modifier]
            term = replace(
                term, basis=select_basis(term.name, options, factor, term.modifier, data, numeric_term_count)[0]
            )
        terms.append(term)
    return replace(spec, terms=tuple(terms)).replace_effects(None)


def find_block_diagonal_terms(terms: Sequence[Term]) -> list[Term]:
    """Return the terms of the largest grouping factor, if block-diagonal linear algebra is faster for them."""
    group_terms = [term for term in terms if not term.basis.is_numeric]
    largest = max(group_terms, key=lambda term: term.coefficient_count, default=None)
    if largest is None or largest.coefficient_count < MIN_BLOCK_DIAGONAL_GROUPS:
        return []
    selected = [term for term in group_terms if term.modifier == largest.modifier]
    return selected if sum(term.basis.nonzero_count for term in selected) <= MAX_BLOCK_DIAGONAL_TERMS else []


def _build_automatic_intercept(name: str, modifier: str, preceding_terms: Sequence[Term]) -> Term:
    """Return an intercept with the largest basis along `modifier`. A penalized basis takes precedence."""
    peers = [term for term in preceding_terms if term.modifier == modifier]
    parent = max(peers, key=lambda term: (term.basis.is_penalized, term.coefficient_count))
    return Term(
        name=name,
        covariate=(),
        modifier=modifier,
        options=parent.options,
        basis=parent.basis,
        parent_term=parent.name,
        merged_edge_count=parent.merged_edge_count,
    )


def _build_group_basis(term: UnresolvedTerm, factor: Factor, data: Observations) -> TermBasis:
    if term.options != TermOptions():
        raise FormulaError(f"{factor.name!r} is categorical, so {term.name} takes no bins or basis.")
    if not 1 < len(factor.levels) < max(len(data), data.total_weight):
        raise DataError(
            f"The modifier {factor.name!r} is constant, or has a level for every row, so its groups cannot "
            "be compared. Use another column, or convert it to numbers."
        )
    return GroupBasis(len(factor.levels))


def _compute_center_and_rms(covariate: Product, data: Observations, is_centered: bool) -> tuple[float, float]:
    if not covariate:
        return 0.0, 1.0
    summary = data.summarize_product(covariate)
    center = summary.mean if is_centered else 0.0
    return center, float(np.hypot(summary.sd, summary.mean - center))
