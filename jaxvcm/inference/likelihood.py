"""The log-likelihood sum_i weights_i log p(y_i | eta_i), up to a constant, as samplers evaluate it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from numpyro.distributions import biject_to

from jaxvcm.core.arrays import Array, Values, pad_array, pytree
from jaxvcm.core.design_matrix import RowWindow, take_rows
from jaxvcm.core.problem import RowData
from jaxvcm.inference.hyperparameters import HyperparameterTransform
from jaxvcm.runtime.backend import Backend

WINDOW_ROWS = 4096  # a window's temporaries fit in a CPU's cache
MAX_ROWS_WITHOUT_WINDOWS = 8 * WINDOW_ROWS

type Point = tuple[Array, Values]  # the coefficients and the family's parameters


@pytree
class ControlVariate:
    """A quadratic in x: the coefficients, followed by the family's parameters at their position in `transform`."""

    gradient: Array
    information: Array
    transform: HyperparameterTransform

    def evaluate(self, coefficients: Array, parameters: Values) -> Array:
        shifts = []
        for name, prior in sorted(self.transform.priors.items()):
            unconstrain = biject_to(prior.support).inv
            shifts.append(unconstrain(parameters[name]) - unconstrain(self.transform.origin[name]))
        x = jnp.concatenate([coefficients, jnp.array(shifts, coefficients.dtype)])
        return x @ (self.gradient - self.information @ x / 2)


@pytree
class Likelihood:
    """The normalizer is summed over `distinct_outcomes`, whose total weights are `outcome_weights`.

    `baseline`, of shape `(rows,)` or `()`, is subtracted before summing, which keeps a float32 sum accurate. If `data`
    is a subsample, `control_variate` is added, so that the sum has the first two derivatives of that over all rows.
    """

    data: RowData
    distinct_outcomes: Array
    outcome_weights: Array
    baseline: Array = 0.0
    control_variate: ControlVariate | None = None

    def subtract_baseline(self, parameters: Values) -> Self:
        """Use each row's value at zero coefficients as the baseline."""
        data = self.data
        baseline = data.family.log_kernel(data.y, data.rows.offset, data.trials, parameters)
        return replace(self, baseline=np.asarray(baseline))

    def log_prob(self, coefficients: Array, hyperparameters: Values) -> Array:
        parameters = {name: hyperparameters[name] for name in self.data.family.parameter_specs}
        total = self.sum_kernel((coefficients, parameters)) + self.sum_normalizer(parameters)
        if self.control_variate is not None:
            total += self.control_variate.evaluate(coefficients, parameters)
        return total

    def sum_kernel(self, point: Point) -> Array:
        return sum_rows(point, self.data, self.baseline)

    def sum_normalizer(self, parameters: Values) -> Array:
        if not parameters:
            return 0.0
        return jnp.sum(self.outcome_weights * self.data.family.log_normalizer(self.distinct_outcomes, 1.0, parameters))


@pytree
class WindowedLikelihood(Likelihood):
    """Computes the value and the gradient in one loop over windows of rows. The data are not differentiable."""

    def sum_kernel(self, point: Point) -> Array:
        return _sum_with_fused_gradient(point, self.data, self.baseline)


def build_likelihood(data: RowData, backend: Backend) -> Likelihood:
    uses_windows = backend.is_cpu and len(data.y) > MAX_ROWS_WITHOUT_WINDOWS
    return (WindowedLikelihood if uses_windows else Likelihood)(data, *count_outcomes(data))


def count_outcomes(data: RowData) -> tuple[np.ndarray, np.ndarray]:
    """Return the outcomes that the normalizer must be summed over, and the total weight of each."""
    if not (data.family.is_discrete and data.family.parameter_specs):
        return np.zeros(1), np.full(1, data.total_weight)
    distinct_outcomes, codes = np.unique(data.y, return_inverse=True)
    return distinct_outcomes, np.bincount(codes, np.broadcast_to(data.weights, codes.shape))


def pad_outcomes(likelihoods: Sequence[Likelihood]) -> list[Likelihood]:
    """Return equivalent likelihoods with one number of distinct outcomes, which is a power of two."""
    shape = (2 ** (max(len(likelihood.distinct_outcomes) for likelihood in likelihoods) - 1).bit_length(),)
    return [
        replace(
            likelihood,
            distinct_outcomes=pad_array(likelihood.distinct_outcomes, shape, likelihood.distinct_outcomes[0]),
            outcome_weights=pad_array(likelihood.outcome_weights, shape),
        )
        for likelihood in likelihoods
    ]


def sum_rows(point: Point, data: RowData, baseline: Array) -> Array:
    coefficients, parameters = point
    kernel = data.family.log_kernel(data.y, data.rows.compute_predictor(coefficients), data.trials, parameters)
    return jnp.sum(data.weights * (kernel - baseline))


def _sum_windows(point: Point, data: RowData, baseline: Array) -> tuple[Array, Point]:
    """Return the value and the gradient of `sum_rows`."""
    row_count = len(data.y)

    def add_window(index: Array, totals: tuple[Array, Point]) -> tuple[Array, Point]:
        window = RowWindow(jnp.minimum(index * WINDOW_ROWS, row_count - WINDOW_ROWS), WINDOW_ROWS)
        is_new = window.start + jnp.arange(WINDOW_ROWS) >= index * WINDOW_ROWS  # the last window overlaps
        window_data = data.take(window)
        window_data = replace(window_data, weights=window_data.weights * is_new)
        terms = jax.value_and_grad(sum_rows)(point, window_data, take_rows(baseline, window))
        return jax.tree.map(jnp.add, totals, terms)

    zeros = jax.tree.map(jnp.zeros_like, (point[0][0], point))
    return jax.lax.fori_loop(0, -(-row_count // WINDOW_ROWS), add_window, zeros)


@jax.custom_jvp
def _sum_with_fused_gradient(point: Point, data: RowData, baseline: Array) -> Array:
    return _sum_windows(point, data, baseline)[0]


@_sum_with_fused_gradient.defjvp
def _compute_fused_jvp(
    primals: tuple[Point, RowData, Array], tangents: tuple[Point, RowData, Array]
) -> tuple[Array, Array]:
    value, gradient = _sum_windows(*primals)
    return value, ravel_pytree(gradient)[0] @ ravel_pytree(tangents[0])[0]


def pad_nested_outcomes[Tree](trees: Sequence[Tree]) -> list[Tree]:
    """Apply `pad_outcomes` to the corresponding likelihoods within `trees`, which have one structure."""
    flattened = [jax.tree.flatten(tree, is_leaf=lambda leaf: isinstance(leaf, Likelihood)) for tree in trees]
    columns = zip(*(leaves for leaves, _ in flattened))
    padded = [pad_outcomes(column) if isinstance(column[0], Likelihood) else column for column in columns]
    return [jax.tree.unflatten(structure, leaves) for (_, structure), leaves in zip(flattened, zip(*padded))]
