"""Detection of kinks in a log density, in any units and under any link.

Second derivatives miss the information in a kink whose position in eta moves with y, as in the Laplace distribution.
At a few values of eta, the outcome is searched for a jump of the score, which is then confirmed in eta.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jaxvcm.core.arrays import Array

type LogDensity = Callable[[Array, Array], Array]

PROBE_ETAS = (-0.61, 0.43, 2.7)
OUTCOME_MAGNITUDES = np.geomspace(1e-20, 1e20, 401)
SUBINTERVAL_COUNT = 8
REFINEMENT_COUNT = 17  # narrows an interval of `OUTCOME_MAGNITUDES` to the resolution of float64
ETA_STEP = 1e-7
MIN_JUMP_RATIO = 100  # to the change of the score that the second derivative accounts for
MIN_RELATIVE_JUMP = 1e-3  # to the largest score of a probable outcome
MAX_LOG_DENSITY_DROP = 15.0  # from the maximum; beyond it, clipping and underflow resemble kinks


def has_kink(log_density: LogDensity) -> bool:
    """Return whether the derivative in eta of `log_density(eta, y)`, a function of two scalars, is discontinuous."""
    with jax.core.eval_context(), jax.enable_x64(True):
        return bool(jax.jit(jax.vmap(partial(_has_kink_at, log_density)))(np.array(PROBE_ETAS)).any())


def _has_kink_at(log_density: LogDensity, eta: Array) -> Array:
    compute_score = jax.grad(log_density)
    y = _locate_jumps(jnp.vectorize(partial(compute_score, eta)))
    etas = eta + ETA_STEP * jnp.array([[-1.0], [0.0], [1.0]])
    log_densities = jnp.vectorize(log_density)(etas, y)
    scores, curvatures = jnp.vectorize(jax.value_and_grad(compute_score))(etas, y)
    is_finite = jnp.isfinite(log_densities + scores).all(axis=0)
    is_probable = jnp.zeros_like(is_finite)
    for values in log_densities[1], log_densities[1] + jnp.log(jnp.abs(y)):  # the densities of y and of log |y|
        is_probable |= is_finite & (values >= jnp.max(values, where=is_finite, initial=-jnp.inf) - MAX_LOG_DENSITY_DROP)
    jumps = jnp.abs(scores[2] - scores[0])
    exceeds_curvature = jumps > MIN_JUMP_RATIO * 2 * ETA_STEP * jnp.abs(curvatures).max(axis=0)
    is_large = jumps > MIN_RELATIVE_JUMP * jnp.max(jnp.abs(scores[1]), where=is_probable, initial=0)
    return jnp.any(is_probable & exceeds_curvature & is_large)


def _locate_jumps(function: Callable[[Array], Array]) -> Array:
    """Return, for each interval of a logarithmic grid of both signs, the point at which `function` is least linear."""
    grid = np.concatenate([-OUTCOME_MAGNITUDES[::-1], OUTCOME_MAGNITUDES])

    def refine_intervals(_: Array, intervals: tuple[Array, Array]) -> tuple[Array, Array]:
        lower, width = intervals
        width = width / SUBINTERVAL_COUNT
        changes = jnp.diff(function(lower + width * np.arange(SUBINTERVAL_COUNT + 1)[:, None]), axis=0)
        changes = jnp.where(jnp.isfinite(changes), changes, 0)
        return lower + width * jnp.argmax(jnp.abs(changes - changes.mean(axis=0)), axis=0), width

    return jax.lax.fori_loop(0, REFINEMENT_COUNT, refine_intervals, (grid[:-1], np.diff(grid)))[0]
