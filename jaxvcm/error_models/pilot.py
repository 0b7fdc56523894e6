"""The mean model on whose residuals an error model is selected and estimated."""

from dataclasses import dataclass, replace

import numpy as np

from jaxvcm.core.arrays import Array, Values
from jaxvcm.core.bases import Basis
from jaxvcm.core.design_matrix import DesignMatrix
from jaxvcm.core.priors import ModelPrior
from jaxvcm.core.problem import Problem
from jaxvcm.core.scale_models import get_scale_site
from jaxvcm.design.binning import select_basis
from jaxvcm.design.build import Design
from jaxvcm.design.priors import build_model_prior
from jaxvcm.design.spec import Spec, Term, TermOptions
from jaxvcm.design.term_bases import TermBasis, build_term_basis

ROWS_PER_BIN = 20
MIN_BINS = 20
LOCATION_PRIOR_WIDENING = 10  # makes the fixed effects' priors negligible, as REML has them


@dataclass(frozen=True, eq=False, kw_only=True)
class Pilot:
    """`problem` has default priors with one scale for each term. Precision weights are in `precision` alone."""

    design: Design
    problem: Problem
    precision: Array


def build_pilot(design: Design, precision: Array, is_flexible: bool, scales: Values) -> Pilot:
    """Return the design's own model or, if `is_flexible`, one in which each numeric modifier has smooth curves.

    A curve that the model is too coarse for leaves residuals that look correlated and heteroscedastic. `scales`
    are estimates of the design's scales and correlations.
    """
    spec = design.spec
    terms = [*_build_missing_intercepts(design), *spec.terms] if is_flexible else list(spec.terms)
    max_bin_count = max(MIN_BINS, len(design.data) // ROWS_PER_BIN)
    for index, term in enumerate(terms):
        if is_flexible and term.basis.is_numeric and not term.basis.is_penalized:
            term = replace(term, basis=_build_default_basis(design, term.modifier))
        terms[index] = replace(term, basis=simplify_basis(term.basis, max_bin_count))
    spec = replace(spec, terms=tuple(terms))
    prior = build_model_prior(spec, design.family, [None for _ in terms], {})
    if design.family.is_location_family:
        blocks = [
            replace(block, scale=np.where(block.learned, 1, LOCATION_PRIOR_WIDENING) * block.scale)
            for block in prior.blocks
        ]
        prior = replace(prior, blocks=tuple(blocks))
    has_same_rows = [(term.covariate, term.basis_key) for term in terms] == [
        (term.covariate, term.basis_key) for term in design.spec.terms
    ]
    rows = design.build_design_matrix() if has_same_rows else design.encode_other_terms(spec)
    problem = Problem(
        y=design.data.values[spec.outcome].astype(float, copy=False),
        weights=1.0 if np.ndim(precision) else design.data.weights,
        trials=design.data.get_values(spec.trials, 1.0),
        rows=_decorrelate_groups(rows, prior, scales),
        prior=replace(prior, correlated_blocks=()),
        family=design.family,
        absorbed_count=design.spec.absorbed_count,
    )
    return Pilot(design=design, problem=problem, precision=precision)


def _decorrelate_groups(rows: DesignMatrix, prior: ModelPrior, scales: Values) -> DesignMatrix:
    """Return equivalent rows in which the correlated effects of groups are replaced by independent combinations."""
    bases = list(rows.bases)
    for correlated in prior.correlated_blocks:
        span = slice(correlated.block_index - 1, correlated.block_index - 1 + len(correlated.labels))
        sd = np.array([scales[get_scale_site(block.name)] for block in prior.blocks[1:][span]])
        root = sd[:, None] * correlated.compute_root(scales)
        weights = np.tensordot(root / np.diagonal(root), [basis.weight for basis in bases[span]], (0, 0))
        bases[span] = [Basis(basis.index, weight) for basis, weight in zip(bases[span], weights)]
    return replace(rows, bases=tuple(bases))


def is_flexible(spec: Spec) -> bool:
    """Return whether the model already has a smooth curve for each term and each main effect."""
    terms = [term for term in spec.terms if term.basis.is_numeric]
    intercept_modifiers = {term.modifier for term in terms if not term.covariate}
    return all(term.basis.is_penalized and term.modifier in intercept_modifiers for term in terms)


def simplify_basis(basis: TermBasis, max_bin_count: int) -> TermBasis:
    """Replace the adaptive prior by `"rw2"`, on at most `max_bin_count` bins."""
    if basis.smooth != "adaptive":
        return basis
    if len(basis.margins) > 1:
        first, second = (simplify_basis(margin, max_bin_count) for margin in basis.margins)
        return replace(basis, first=first, second=second)  # type: ignore[type-var]
    if positions := basis.get_positions():  # a warped basis needs all its bins around gaps
        return build_term_basis(basis.kind, "rw2", basis.edges, positions=positions, gap_bins=basis.get_gap_bins())
    index = np.unique(np.linspace(0, basis.bin_count, min(basis.bin_count, max_bin_count) + 1).round().astype(int))
    return build_term_basis(basis.kind, "rw2", np.array(basis.edges)[index].tolist())


def _build_default_basis(design: Design, modifier: str) -> TermBasis:
    curve_count = sum(term.basis.is_numeric for term in design.spec.terms)
    return select_basis(modifier, TermOptions(), design.spec.factors[modifier], modifier, design.data, curve_count)[0]


def _build_missing_intercepts(design: Design) -> list[Term]:
    terms = design.spec.terms
    modifiers = {term.modifier: None for term in terms if term.basis.is_numeric}
    return [
        Term(
            name=f"s({modifier})",
            covariate=(),
            modifier=modifier,
            options=TermOptions(),
            basis=_build_default_basis(design, modifier),
        )
        for modifier in modifiers
        if not any(term.modifier == modifier and not term.covariate for term in terms)
    ]
