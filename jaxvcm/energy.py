"""The canonical distribution, and the sigmoid as its two-state case.

Levels lie along the last axis of `energies`; `beta`, the inverse temperature, broadcasts against the
other axes. Boltzmann's constant is 1. Every function works under `jit`, `vmap` and `grad`.
"""

from collections.abc import Callable, Sequence
from functools import reduce

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

MAX_UNROLLED_LEVELS = 12

type Levels = ArrayLike | Sequence[float]


def _to_float_array(value: Levels) -> Array:
    array = jnp.asarray(value)
    return array.astype(jnp.result_type(array, 1.0))


def _compute_exponents(energies: Levels, beta: ArrayLike) -> Array:
    return -_to_float_array(beta)[..., None] * _to_float_array(energies)


def log_partition(energies: Levels, beta: ArrayLike = 1.0) -> Array:
    """log Z, where Z is the sum over levels of exp(-beta E)."""
    exponents = _compute_exponents(energies, beta)
    if exponents.shape[-1] == 2:  # one exponential instead of two; `where` keeps every derivative exact at a tie
        first, second = jnp.unstack(exponents, axis=-1)
        larger, smaller = jnp.where(first > second, first, second), jnp.where(first > second, second, first)
        return larger + jnp.log1p(jnp.exp(smaller - larger))
    # XLA fuses elementwise sums, but not a reduction over few levels.
    if 2 < exponents.shape[-1] <= MAX_UNROLLED_LEVELS:
        levels = jnp.unstack(exponents, axis=-1)
        largest = jax.lax.stop_gradient(reduce(jnp.maximum, levels))
        shift = jnp.where(jnp.isfinite(largest), largest, 0)
        return shift + jnp.log(sum(jnp.exp(level - shift) for level in levels))
    return jax.nn.logsumexp(exponents, axis=-1)


def boltzmann(energies: Levels, beta: ArrayLike = 1.0) -> Array:
    """The probability of each level, exp(-beta E) / Z."""
    return jax.nn.softmax(_compute_exponents(energies, beta), axis=-1)


def _differentiate_in_beta(function: Callable[[Levels, Array], Array], energies: Levels, beta: ArrayLike) -> Array:
    point = _to_float_array(beta)
    return jax.jvp(lambda value: function(energies, value), (point,), (jnp.ones_like(point),))[1]


def _center_energies(energies: Levels, beta: ArrayLike) -> Array:
    """Energies measured from the most probable level, which avoids cancellation."""
    levels = _to_float_array(energies)
    most_probable = jnp.where(_to_float_array(beta) >= 0, jnp.min(levels, axis=-1), jnp.max(levels, axis=-1))
    return levels - jax.lax.stop_gradient(most_probable)[..., None]


def free_energy(energies: Levels, beta: ArrayLike = 1.0) -> Array:
    """F = -log Z / beta. It diverges at beta = 0."""
    return -log_partition(energies, beta) / beta


def mean_energy(energies: Levels, beta: ArrayLike = 1.0) -> Array:
    """U = -d log Z / d beta."""
    return -_differentiate_in_beta(log_partition, energies, beta)


def entropy(energies: Levels, beta: ArrayLike = 1.0) -> Array:
    """S = log Z + beta U."""
    levels = _center_energies(energies, beta)
    return log_partition(levels, beta) + beta * mean_energy(levels, beta)


def heat_capacity(energies: Levels, beta: ArrayLike = 1.0) -> Array:
    """C = beta^2 d^2 log Z / d beta^2."""
    return -jnp.square(_to_float_array(beta)) * _differentiate_in_beta(
        mean_energy, _center_energies(energies, beta), beta
    )


def two_levels(e: ArrayLike) -> Array:
    """The energies (-e, +e) of two fixed levels."""
    return jnp.stack([-_to_float_array(e), _to_float_array(e)], axis=-1)


def spin_in_field(x: ArrayLike, c: ArrayLike = 0.0) -> Array:
    """The energies (x + c) d of a spin, for d = -1 (the event) and d = +1."""
    return two_levels(_to_float_array(x) + c)


def sigmoid(z: ArrayLike) -> Array:
    """The probability of the lower of two levels that lie `z` apart, at beta = 1."""
    return boltzmann(two_levels(_to_float_array(z) / 2))[..., 0]


def log_sigmoid(z: ArrayLike) -> Array:
    """log sigmoid(z): with the event's energy at zero, its log-probability is -log Z."""
    gap = _to_float_array(z)
    return -log_partition(jnp.stack([jnp.zeros_like(gap), gap], axis=-1))


def to_logistic(beta: ArrayLike, c: ArrayLike) -> tuple[Array, Array]:
    """(a, b) such that the spin's probability of d = -1 is sigmoid(a x + b)."""
    a = 2 * _to_float_array(beta)
    return a, a * c


def from_logistic(a: ArrayLike, b: ArrayLike) -> tuple[Array, Array]:
    """(beta, c) of the spin that matches sigmoid(a x + b). The decision boundary is x = -c."""
    return _to_float_array(a) / 2, _to_float_array(b) / a
