"""Simulation of outcomes from a family, y ~ p(y | eta, trials, parameters), with a fixed seed."""

from functools import partial

import jax
import numpy as np

from jaxvcm.core.arrays import Array, Values
from jaxvcm.core.families import ResponseFamily
from jaxvcm.core.families.classes import ClassFamily
from jaxvcm.runtime.precision import use_host_precision
from jaxvcm.runtime.xla import jit_with_options


def simulate_outcomes(
    family: ResponseFamily,
    eta: np.ndarray,
    trials: Array,
    parameters: Values,
    share_noise: bool = False,
    variance_ratio: np.ndarray | None = None,
) -> np.ndarray:
    """Return one outcome for each entry of `eta`, of shape `(rows, draws)`.

    `trials` broadcasts to `(rows,)` and each parameter to `(draws,)`. `variance_ratio`, of shape `(rows,)`, multiplies
    the family's variance. With `share_noise`, all rows use one random key, so a row's outcomes do not depend on its
    index.
    """
    if isinstance(family, ClassFamily):  # `eta` also has a leading axis of predictors
        return family.sample_classes(np.random.default_rng(0), eta)
    trials = np.broadcast_to(trials, len(eta))
    if variance_ratio is not None:
        family, parameters = family.scale_variance(eta, trials[:, None], parameters, variance_ratio[:, None])
    row_parameters = {name: np.broadcast_to(values, eta.shape) for name, values in parameters.items()}
    if (outcomes := _simulate_on_host(family, eta, trials, row_parameters, share_noise)) is not None:
        return outcomes
    with use_host_precision():
        return np.asarray(_simulate_rows(family, eta, trials, parameters, share_noise), dtype=float)


def _simulate_on_host(
    family: ResponseFamily, eta: np.ndarray, trials: np.ndarray, parameters: Values, share_noise: bool
) -> np.ndarray | None:
    outcomes = np.empty(eta.shape)
    for index in range(len(eta)):
        rng = np.random.default_rng(0 if share_noise else index)
        row = family.sample_on_host(
            rng, eta[index], trials[index], {name: each[index] for name, each in parameters.items()}
        )
        if row is None:
            return None
        outcomes[index] = row
    return outcomes


@partial(jit_with_options, static_argnums=(0, 4))
def _simulate_rows(family: ResponseFamily, eta: Array, trials: Array, parameters: Values, share_noise: bool) -> Array:
    def simulate_row(row_eta: Array, row_trials: Array, row_parameters: Values, rng_key: Array) -> Array:
        return family.build_distribution(row_eta, row_trials, row_parameters).sample(rng_key)

    parameter_axes = {name: 0 if np.ndim(values) == 2 else None for name, values in parameters.items()}
    rng_key = jax.random.key(0, impl="threefry2x32")  # the only implementation with a Poisson sampler
    keys = rng_key if share_noise else jax.random.split(rng_key, len(eta))
    return jax.vmap(simulate_row, (0, 0, parameter_axes, None if share_noise else 0))(eta, trials, parameters, keys)
