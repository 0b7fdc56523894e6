"""Special functions that keep their precision where the direct formula cancels."""

import math

import jax
import jax.numpy as jnp
from jax.scipy.special import gammaln

from jaxvcm.core.arrays import Array

MIN_STIRLING_ARGUMENT = 50.0  # from here the truncation error of the series is below 1e-15
RECURRENCE_STEPS = 8  # of Gamma(x + 1) = x Gamma(x); the truncation error is then below 3e-10


def compute_log_gamma_ratio(x: Array, increment: Array) -> Array:
    """Return log(Gamma(x + increment) / (Gamma(x) x^increment)), which tends to 0 as x grows."""
    large = jnp.where(x < MIN_STIRLING_ARGUMENT, MIN_STIRLING_ARGUMENT, x)
    series = (large + increment - 0.5) * jnp.log1p(increment / large) - increment
    series += _compute_stirling_remainder(large + increment) - _compute_stirling_remainder(large)
    return jnp.where(x < MIN_STIRLING_ARGUMENT, gammaln(x + increment) - gammaln(x) - increment * jnp.log(x), series)


@jax.custom_jvp
def compute_stirling_error(x: Array) -> Array:
    """Return log Gamma(x) - (x - 1/2) log x + x - log(2 pi) / 2. Its derivatives cost less than those of `gammaln`."""
    shifted = x + RECURRENCE_STEPS
    product = math.prod((x + step) / shifted for step in range(1, RECURRENCE_STEPS))
    recurrence = (x + 0.5) * jnp.log1p(RECURRENCE_STEPS / x) - RECURRENCE_STEPS - jnp.log(product)
    return _compute_stirling_remainder(shifted) + recurrence


@compute_stirling_error.defjvp
def _differentiate_stirling_error(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """The closed form keeps the programs of higher derivatives small."""
    (x,) = primals
    inverse = 1 / (x + RECURRENCE_STEPS)
    series = -inverse * (1 / 2 + inverse * (1 / 12 - inverse**2 * (1 / 120 - inverse**2 / 252)))
    recurrence = jnp.log1p(RECURRENCE_STEPS / x) - 0.5 / x - sum(1 / (x + step) for step in range(1, RECURRENCE_STEPS))
    return compute_stirling_error(x), (series + recurrence) * tangents[0]


def compute_trigamma(x: Array) -> Array:
    """Return the second derivative of log Gamma(x), to six digits."""
    inverse = 1 / (x + RECURRENCE_STEPS)
    series = inverse * (1 + inverse * (1 / 2 + inverse * (1 / 6 - inverse**2 / 30)))
    return series + sum((x + step) ** -2 for step in range(RECURRENCE_STEPS))


def _compute_stirling_remainder(x: Array) -> Array:
    inverse = 1 / x
    return inverse * (1 / 12 - inverse**2 * (1 / 360 - inverse**2 / 1260))
