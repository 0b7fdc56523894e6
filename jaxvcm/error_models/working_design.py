"""A design under an error model, as an ordinary problem that every solver and sampler accepts.

A location family's rows are whitened. A count's likelihood is divided by its variance multiplier (quasi-likelihood).
With correlation, another family is replaced by the Gaussian model of its working response, as in generalized
estimating equations (Liang and Zeger 1986).
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from jaxvcm.core.arrays import Array
from jaxvcm.core.families import FAMILIES, ResponseFamily
from jaxvcm.core.noise import combine_rows
from jaxvcm.core.priors import ModelPrior
from jaxvcm.core.problem import Problem
from jaxvcm.design.build import Design
from jaxvcm.design.data.observations import RowIndex
from jaxvcm.error_models.components import Component, build_latent_effects
from jaxvcm.error_models.model import RowErrors
from jaxvcm.inference.laplace.derivatives import compute_weighted_gram
from jaxvcm.linalg.gram import Gram

GAUSSIAN = FAMILIES["gaussian"]


@dataclass(frozen=True, eq=False)
class WorkingDesign:
    design: Design
    errors: RowErrors

    @property
    def family(self) -> ResponseFamily:
        return self.design.family if self.errors.linearization is None else GAUSSIAN

    @property
    def row_count(self) -> int:
        return len(self.design.data)

    @property
    def is_whitened(self) -> bool:
        return self.family.is_location_family and self.errors.noise is not None

    @cached_property
    def prior(self) -> ModelPrior:
        prior = self.design.prior
        if needs_dense_gram(self.design, self.errors.components):
            prior = replace(prior, block_diagonal_term_count=0)
        if self.errors.linearization is not None:
            unit = max(
                float(np.std(self.errors.linearization.response / self.errors.linearization.variance**0.5)), 1e-300
            )
            prior = replace(prior, parameters=GAUSSIAN.build_default_priors(unit))
        return prior

    @cached_property
    def gram(self) -> Gram:
        """X'WX for the row weights alone. Only the Gaussian family needs it exactly."""
        if self.family.is_quadratic and self.is_whitened:
            return compute_weighted_gram(self.build_problem(), 1.0)
        return self.design.gram.scale(self.errors.likelihood_power)

    @property
    def log_jacobian(self) -> Array:
        """What whitening adds to each row's log-likelihood."""
        return np.log(self.errors.noise_filter[0]) if self.is_whitened else 0.0

    def build_problem(self, row_index: RowIndex | None = None) -> Problem:
        """Return the problem on all rows, or, without any latent effects, on those at `row_index`."""
        errors = self.errors
        index = slice(None) if row_index is None else row_index
        problem = self._build_unwhitened_problem(row_index)
        if not self.family.is_location_family:
            problem = errors.weight_problem(problem, index)
        if errors.likelihood_power != 1:
            power = errors.likelihood_power
            problem = replace(problem, weights=problem.weights * power, absorbed_count=problem.absorbed_count * power)
        if not self.is_whitened:
            return problem
        if np.ndim(errors.precision):
            problem = replace(problem, weights=1.0)
        assert errors.noise is not None
        own_weight, previous_weight = errors.noise_filter
        if previous_weight is None:
            problem = combine_problems(problem, own_weight[index])
        else:
            previous = self._build_unwhitened_problem(errors.noise.previous_index[index])
            problem = combine_problems(problem, own_weight[index], previous, previous_weight[index])
        if row_index is not None:
            return problem
        return replace(problem, latent=build_latent_effects(errors.noise, errors.components, problem.weights))

    def _build_unwhitened_problem(self, row_index: RowIndex | None) -> Problem:
        problem = replace(self.design.build_problem(row_index), prior=self.prior)
        if self.errors.linearization is None:
            return problem
        response = self.errors.linearization.response[slice(None) if row_index is None else row_index]
        return replace(problem, y=response, trials=1.0, family=GAUSSIAN)


def combine_problems(
    problem: Problem, weight: np.ndarray, other: Problem | None = None, other_weight: Array = None
) -> Problem:
    """Return the problem whose rows are `weight` times those of `problem`, plus `other_weight` times `other`'s."""
    if other is None:
        return replace(problem, y=weight * problem.y, rows=combine_rows(problem.rows, weight))
    rows = combine_rows(problem.rows, weight, other.rows, other_weight)
    return replace(problem, y=weight * problem.y + other_weight * other.y, rows=rows)


def needs_dense_gram(design: Design, components: Sequence[Component]) -> bool:
    """Return whether the correlation couples the groups of the design's block-diagonal terms."""
    if not design.spec.block_diagonal_term_count:
        return False
    groups = design.data.values[design.spec.terms[-1].modifier]
    return any(
        component.is_latent or not np.array_equal(groups, groups[component.find_previous_rows()])
        for component in components
    )
