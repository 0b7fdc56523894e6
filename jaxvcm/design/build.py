"""A model on its training rows."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import numpyro.distributions as dist

from jaxvcm.core.design_matrix import DesignMatrix
from jaxvcm.core.families import ResponseFamily
from jaxvcm.core.families.classes import ClassFamily
from jaxvcm.core.predictors import PredictorMatrix
from jaxvcm.core.priors import ModelPrior
from jaxvcm.core.problem import Problem
from jaxvcm.design.absorption.projection import (
    WorkingResponse,
    fit_count_response,
    get_linear_response,
    project_training_rows,
)
from jaxvcm.design.absorption.redundancy import remove_absorbed_terms
from jaxvcm.design.class_predictors import expand_null_directions, expand_prior
from jaxvcm.design.data.observations import Observations, RowIndex
from jaxvcm.design.encoding import encode_rows, encode_unprojected_rows
from jaxvcm.design.identification import (
    compute_centering_constraints,
    find_null_space,
    find_unpenalized_innovations,
    shift_null_space,
)
from jaxvcm.design.priors import build_model_prior
from jaxvcm.design.spec import Spec, Term
from jaxvcm.design.structure import ModelStructure, NullSpace
from jaxvcm.design.trends import remove_redundant_trends
from jaxvcm.errors import DataError
from jaxvcm.linalg.gram import Gram, compute_gram


@dataclass(frozen=True, eq=False, kw_only=True)
class Design:
    """`gram` is X'WX. `unpenalized_mask` marks a full-rank set of the innovations that have no learned scale.

    With absorbed effects, X is projected, and `response` is what they were fitted to.
    """

    structure: ModelStructure
    data: Observations
    gram: Gram
    prior: ModelPrior
    unpenalized_mask: np.ndarray
    cached_design_matrix: DesignMatrix | None
    response: WorkingResponse | None = None

    @property
    def spec(self) -> Spec:
        return self.structure.spec

    @property
    def family(self) -> ResponseFamily:
        return self.structure.family

    def build_design_matrix(self, row_index: RowIndex | None = None) -> DesignMatrix:
        """Return the design matrix of all training rows, or of those at `row_index`."""
        if self.cached_design_matrix is None:
            return encode_rows(self.spec, self.data if row_index is None else self.data.take(row_index))
        return self.cached_design_matrix if row_index is None else self.cached_design_matrix.take(row_index)

    def build_problem(self, row_index: RowIndex | None = None) -> Problem:
        """Return the problem on all training rows, or on those at `row_index`."""
        data = self.data if row_index is None else self.data.take(row_index)
        return Problem(
            y=data.values[self.spec.outcome].astype(float, copy=False),
            weights=data.weights,
            trials=data.get_values(self.spec.trials, 1.0),
            rows=self.build_design_matrix(row_index),
            prior=self.prior,
            family=self.family,
            absorbed_count=self.spec.absorbed_count if row_index is None else 0,
        )

    def encode_other_terms(self, spec: Spec) -> DesignMatrix:
        """Return the training rows' design matrix under a `spec` that has other terms."""
        rows = encode_unprojected_rows(spec, self.data)
        return rows if self.response is None else project_training_rows(spec, self.data, rows, self.response).rows

    def count_rows_per_bin(self, term: Term) -> np.ndarray:
        bin_index = term.basis.find_bin_index(self.data.get_modifier_values(term.modifier))
        return np.bincount(bin_index, minlength=term.basis.bin_count)


def build_design(
    spec: Spec,
    data: Observations,
    family: ResponseFamily,
    priors: Mapping[str, dist.Distribution],
    *,
    cache_design_matrix: bool = True,
) -> Design:
    """Return the design, or raise a `DataError` if `data` cannot identify the model. Nothing is compiled.

    With `cache_design_matrix=False` the rows are encoded again on each use, which bounds the memory of a sweep.
    """
    family = family.bind_outcome(len(spec.factors[spec.outcome].levels), np.broadcast_to(data.weights, len(data)))
    design_matrix = raw_rows = encode_unprojected_rows(spec, data)
    response = None
    if spec.absorption is not None:
        response = get_linear_response(spec, data)
        design_matrix, effects, absorbed_gram = project_training_rows(spec, data, raw_rows, response)
        spec = spec.replace_effects(effects)
    gram = raw_gram = compute_gram(design_matrix, data.weights, spec.block_sizes, spec.block_diagonal_term_count)
    if spec.absorption is not None:
        raw_gram = replace(gram, dense=gram.dense + absorbed_gram)
        if (reduced_spec := remove_absorbed_terms(spec, raw_gram.dense, gram.dense)) is not spec:
            del design_matrix, raw_rows
            return build_design(reduced_spec, data, family, priors, cache_design_matrix=cache_design_matrix)
        _check_residual_count(spec, data)
    mean_weight = data.total_weight / len(data)
    null_space = find_null_space(spec, gram, mean_weight)
    constraints = compute_centering_constraints(spec, raw_rows, data.weights, raw_gram, null_space)
    prior = remove_redundant_trends(spec, build_model_prior(spec, family, constraints, priors), raw_gram)
    unpenalized_mask = find_unpenalized_innovations(spec, prior, gram, raw_gram, null_space, mean_weight)
    if spec.absorption is not None and not family.is_quadratic:
        del design_matrix
        response = fit_count_response(spec, data, raw_rows, prior, unpenalized_mask)
        design_matrix, effects, _ = project_training_rows(spec, data, raw_rows, response)
        spec = spec.replace_effects(effects)
        gram = compute_gram(design_matrix, data.weights, spec.block_sizes, 0)
        null_space = shift_null_space(null_space, gram)
        prior = replace(prior, dense_sizes=tuple(prior.sizes))
    if isinstance(family, ClassFamily):
        layout = spec.layout
        unpenalized_mask = layout.expand_values(unpenalized_mask, prior.innovation_sizes, True)
        prior = expand_prior(prior, spec, family, data, priors)
        units = layout.expand_values(null_space.units, spec.block_sizes, 1.0)
        null_space = NullSpace(expand_null_directions(spec, null_space.directions), units)
        design_matrix = PredictorMatrix.expand(design_matrix, layout, spec.block_sizes)
        weights = np.broadcast_to(np.eye(sum(layout))[:, :, None] * data.weights, (sum(layout), sum(layout), len(data)))
        gram = compute_gram(design_matrix, weights, prior.sizes, spec.block_diagonal_term_count)
    return Design(
        structure=ModelStructure(spec, family, priors, null_space, row_count=len(data)),
        data=data,
        gram=gram,
        prior=prior,
        unpenalized_mask=unpenalized_mask,
        cached_design_matrix=design_matrix if cache_design_matrix else None,
        response=response,
    )


def _check_residual_count(spec: Spec, data: Observations) -> None:
    if data.total_weight <= spec.absorbed_count + len(spec.columns):
        raise DataError(
            f"{spec.absorbed_count:,} absorbed effects and {len(spec.columns)} columns fit {data.total_weight:g} rows "
            "exactly. Absorb fewer factors."
        )
