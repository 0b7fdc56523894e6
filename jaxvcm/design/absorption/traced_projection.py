"""The projection of `project_training_rows` for traced columns, by preconditioned conjugate gradients."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.sparse.linalg import cg

from jaxvcm.core.arrays import Array, pytree
from jaxvcm.core.bases import Basis
from jaxvcm.design.data.observations import Observations
from jaxvcm.design.spec import Spec
from jaxvcm.linalg.factors import MAX_ITERATIONS

TOLERANCE_EXPONENT = 0.75  # the relative residual has converged at this power of the machine epsilon


@pytree
class TracedProjection:
    """`level_index` has shape `(factors, rows)`, and indexes `level_weights`. `weights` and `y` are the rows'."""

    level_index: Array
    level_weights: Array
    weights: Array
    y: Array

    def project(self, column: Array) -> Array:
        """Return `column` minus its least-squares effects, which have a weighted mean of zero."""
        weighted = self.weights * (column - jnp.average(column, weights=self.weights))
        # This declares the map linear and symmetric, so its derivatives call it and do not differentiate its loop.
        return column - jax.lax.custom_linear_solve(lambda each: each, weighted, self._fit_effects, symmetric=True)

    def _fit_effects(self, _: object, weighted: Array) -> Array:
        """Return D (D'WD)^- D' `weighted`. The tolerance is relative to `weighted`, since its sums may cancel."""
        scale = self.level_weights**-0.5

        def expand_effects(effects: Array) -> Array:
            return jnp.sum((scale * effects)[self.level_index], axis=0)

        def sum_levels(values: Array) -> Array:
            return scale * jnp.zeros_like(scale).at[self.level_index].add(values)

        def multiply(effects: Array) -> Array:
            return sum_levels(self.weights * expand_effects(effects))

        effects = sum_levels(weighted)
        if len(self.level_index) > 1:
            norm = jnp.sqrt(jnp.sum(weighted**2 / self.weights))
            tolerance = norm * jnp.finfo(weighted.dtype).eps ** TOLERANCE_EXPONENT
            effects, _ = cg(multiply, effects, tol=0, atol=tolerance, maxiter=MAX_ITERATIONS)
        return expand_effects(effects)

    def project_basis(self, basis: Basis, dense_index: Array) -> Basis:
        """Return the dense basis of the coefficients `dense_index`."""
        columns = jax.lax.map(
            lambda index: self.project(jnp.sum(basis.weight * (basis.index == index), axis=1)), dense_index
        )
        return Basis(dense_index, columns.T)

    def project_offset(self, offset: Array) -> Array:
        """Return `offset` plus the effects that are fitted to the outcome less that offset."""
        return self.y - self.project(self.y - offset)


def build_traced_projection(spec: Spec, data: Observations) -> TracedProjection | None:
    effects = spec.absorbed_effects
    if effects is None:
        return None
    starts = np.cumsum([0, *(len(spec.factors[source].levels) for source in effects.sources)])
    level_index = np.stack([data.values[source] + start for source, start in zip(effects.sources, starts)])
    weights = data.weights * np.ones(len(data))
    return TracedProjection(level_index, effects.level_weights, weights, data.values[spec.outcome])
