"""What all outcomes share: the design matrix, the prior for a standardized outcome, and the compiled programs' inputs.

Default priors are equivariant under a change of the outcome's location and scale, so one prior serves every outcome.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from jaxvcm.core.arrays import Array
from jaxvcm.design.build import Design, build_design
from jaxvcm.design.specification import RoleSources, compute_outcome_center_and_scale
from jaxvcm.error_models.model import RowErrors
from jaxvcm.error_models.request import ErrorRequest
from jaxvcm.fitting.covariance_options import resolve_covariance
from jaxvcm.inference.flat_priors import build_flat_prior, drop_constraints
from jaxvcm.inference.laplace.initialization import get_initial_state
from jaxvcm.inference.laplace.quadratic import Quadratic
from jaxvcm.inference.laplace.reml import build_marginal_transform, build_rough_start
from jaxvcm.linalg.gram import compute_gram
from jaxvcm.linalg.products import to_sparse

MAX_COEFFICIENTS = 400  # with more, the factorizations dominate, and a batch saves nothing
MAX_PAIR_PRODUCTS = 2e7
BIN_FRACTIONS = (0.3, 0.6)


class OutcomeRows(NamedTuple):
    """Standardized outcomes, of shape `(outcomes, rows)`. Each other field has that shape or `(outcomes, 1)`.

    A location family's rows are whitened by `row_scale`. Its `y` has had the offset subtracted.
    """

    y: np.ndarray
    offset: np.ndarray
    weights: np.ndarray
    trials: np.ndarray
    row_scale: np.ndarray


def can_share_design(design: Design, request: ErrorRequest) -> bool:
    """Return whether the batched solver covers the model. Outcomes of any other model are fitted one at a time."""
    spec, family = design.spec, design.family
    has_smooth_likelihood = family.is_builtin and family.is_smooth and not family.has_classes and family.loss is None
    has_only_curves = all(term.basis.is_numeric and not term.is_surface for term in spec.terms)
    has_independent_rows = not (spec.weights or spec.absorption or request.options.cluster or request.components)
    has_intercept = any(not column.product and mask for column, mask in zip(spec.columns, design.unpenalized_mask))
    is_regular = has_intercept and not design.structure.null_space.dimension and not design.structure.priors
    is_small = spec.coefficient_count <= MAX_COEFFICIENTS and design.unpenalized_mask.sum() < len(design.data)
    return bool(has_smooth_likelihood and has_only_curves and has_independent_rows and is_regular and is_small)


class SharedDesign:
    """`coefficient_map`, of shape `(coefficients, innovations)`, is T. `transform` is that of the scales and sigma."""

    def __init__(self, design: Design, request: ErrorRequest):
        spec = replace(design.spec, outcome_center=0.0, outcome_scale=1.0)
        self.design = design = build_design(spec, design.data, design.family, {})
        self.family = design.family
        self.plan = resolve_covariance(design, request, "auto")
        self.problem = replace(design.build_problem(), prior=drop_constraints(design.prior))
        self.initial_values = get_initial_state(self.problem, design.gram).hyperparameters
        self.prior = build_flat_prior(self.problem, design.unpenalized_mask, self.initial_values)
        self.row_count = len(design.data)
        self.intercept_index = next(index for index, column in enumerate(spec.columns) if not column.product)
        self.coefficient_map = self.prior.coefficients(np.eye(len(self.prior.loc))).T
        self.innovation_gram = design.gram.pull_back(self.prior).dense
        quadratic = Quadratic(design.gram, None, None, self.row_count, sigma=1.0 if self.family.is_quadratic else None)
        self.transform = build_marginal_transform(quadratic, self.prior, self.initial_values, {})
        self.rough_start, self.curve_masks = build_rough_start(self.prior, self.transform)
        self.matrix = to_sparse(self.problem.rows, spec.coefficient_count)
        self._pair_products = self._build_pair_products()

    def compute_predictors(self, innovations: np.ndarray) -> np.ndarray:
        """Return X T u, of shape `(outcomes, rows)`."""
        return np.ascontiguousarray((self.matrix @ (self.coefficient_map @ innovations.T)).T)

    def compute_grams(self, weights: np.ndarray) -> np.ndarray:
        """Return X'WX for each outcome's `weights`, which have shape `(outcomes, rows)` or `(outcomes, 1)`."""
        if weights.shape[1] == 1:
            return weights[:, :, None] * self.design.gram.dense
        if self._pair_products is None:
            return np.array([compute_gram(self.problem.rows, each, self.prior.sizes, 0).dense for each in weights])
        half = (weights @ self._pair_products).reshape(len(weights), *self.design.gram.dense.shape)
        return half + half.mT

    def pull_back(self, grams: np.ndarray) -> np.ndarray:
        return self.coefficient_map.T @ grams @ self.coefficient_map

    def replace_outcome(self, y: np.ndarray) -> Design:
        """Return the design of `y`, for selecting an error model. Its `prior` is still the standardized one."""
        design, spec = self.design, self.design.spec
        data = replace(design.data, values=design.data.values | {spec.outcome: y})
        sources = RoleSources(offset=spec.offset, trials=spec.trials)
        center, scale = compute_outcome_center_and_scale(self.family, data, spec.outcome, sources)
        spec = replace(spec, outcome_center=center, outcome_scale=scale)
        return replace(design, data=data, structure=replace(design.structure, spec=spec))

    def compute_units(self, y: np.ndarray) -> np.ndarray:
        """Return each outcome's `outcome_center` and `outcome_scale`, in shape `(2, outcomes, 1)`."""
        specs = [self.replace_outcome(each).spec for each in y]
        return np.array([[[spec.outcome_center] for spec in specs], [[spec.outcome_scale] for spec in specs]])

    def standardize_rows(self, y: np.ndarray, units: np.ndarray, errors: list[RowErrors] | None = None) -> OutcomeRows:
        """Return the rows of the outcomes `y`, weighted by the dispersion in `errors` if given."""

        def stack(arrays: list[Array]) -> np.ndarray:
            return np.array(np.broadcast_arrays(*map(np.atleast_1d, arrays)), float)

        center, scale = units
        offset = self.problem.rows.offset + center
        ones = np.ones((len(y), 1))
        if self.family.is_location_family:
            row_scale = ones if errors is None else stack([each.variance_ratio for each in errors]) ** -0.5
            return OutcomeRows((y - offset) * (row_scale / scale), 0 * ones, ones, ones, row_scale)
        if errors is None:
            return OutcomeRows(y, offset, ones, ones * self.problem.trials, ones)
        problems = [each.weight_problem(self.problem) for each in errors]
        weights = stack([problem.weights * each.likelihood_power for problem, each in zip(problems, errors)])
        return OutcomeRows(y, offset, weights, stack([problem.trials for problem in problems]), ones)

    def find_curve_entries(self) -> np.ndarray:
        """Return the entries of the covariance's upper triangle that any curve's variance needs, as `(2, entries)`."""
        spec = self.design.spec
        pattern = np.zeros((spec.coefficient_count, spec.coefficient_count))
        for term in spec.terms:
            edges = np.unique(np.hstack([each.basis.edges for each in spec.terms if each.modifier == term.modifier]))
            z = np.ravel(edges[:-1] + np.outer(BIN_FRACTIONS, np.diff(edges)))
            matrix = abs(self.design.structure.build_curve_map(term, np.append(z, edges)))
            pattern += (matrix.T @ matrix).toarray()
        return np.array(np.nonzero(np.triu(pattern)))

    def _build_pair_products(self) -> sparse.csr_array | None:
        """Return the matrix that maps row weights to half of X'WX, flattened, or None if it would be too large."""
        index, values = (each.reshape(self.row_count, -1) for each in (self.matrix.indices, self.matrix.data))
        left, right = np.triu_indices(index.shape[1])
        if self.row_count * len(left) > MAX_PAIR_PRODUCTS:
            return None
        size = self.matrix.shape[1]
        products = values[:, left] * values[:, right] * np.where(left == right, 0.5, 1)
        parts = (products.ravel(), (index[:, left] * size + index[:, right]).ravel())
        return sparse.csr_array((*parts, np.arange(self.row_count + 1) * len(left)), shape=(self.row_count, size**2))
