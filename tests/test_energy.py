from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

from jaxvcm import energy


def test_thermodynamic_quantities_equal_direct_sums(float64):
    levels = np.array([[-1.0, 0.3, 2.0], [0.0, 0.0, 5.0]])
    beta = np.array([0.7, -0.4])
    log_weights = -beta[:, None] * levels
    probabilities = special.softmax(log_weights, axis=1)
    mean = (probabilities * levels).sum(axis=1)
    variance = (probabilities * levels**2).sum(axis=1) - mean**2
    np.testing.assert_allclose(energy.boltzmann(levels, beta), probabilities)
    np.testing.assert_allclose(energy.free_energy(levels, beta), -special.logsumexp(log_weights, axis=1) / beta)
    np.testing.assert_allclose(energy.mean_energy(levels, beta), mean)
    np.testing.assert_allclose(energy.entropy(levels, beta), special.entr(probabilities).sum(axis=1))
    np.testing.assert_allclose(energy.heat_capacity(levels, beta), beta**2 * variance)


def test_two_level_system_has_schottky_heat_capacity(float64):
    beta = np.linspace(0, 4, 9)
    levels = energy.two_levels(1.5)
    np.testing.assert_allclose(energy.mean_energy(levels, beta), -1.5 * np.tanh(1.5 * beta), atol=1e-14)
    actual = jax.jit(jax.vmap(partial(energy.heat_capacity, levels)))(beta)
    np.testing.assert_allclose(actual, (1.5 * beta / np.cosh(1.5 * beta)) ** 2, atol=1e-12)


def test_spin_in_field_equals_logistic_function(float64):
    x = np.linspace(20, 40, 7)
    actual = energy.boltzmann(energy.spin_in_field(x, -30.0), 0.25)[:, 0]
    np.testing.assert_allclose(actual, special.expit(0.5 * x - 15))
    assert energy.to_logistic(0.25, -30.0) == (0.5, -15.0)
    assert energy.from_logistic(0.5, -15.0) == (0.25, -30.0)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_values_and_gradients_at_zero_and_extreme_arguments(dtype):
    with jax.enable_x64(dtype is np.float64):
        z = jnp.array([-1e4, -30, 0, 30, 1e4])
        np.testing.assert_allclose(energy.sigmoid(z), special.expit(np.asarray(z, float)), rtol=1e-5)
        np.testing.assert_allclose(jax.vmap(jax.grad(energy.sigmoid))(z), [0, 0, 0.25, 0, 0], atol=1e-7)
        np.testing.assert_allclose(jax.vmap(jax.grad(energy.log_sigmoid))(z), [1, 1, 0.5, 0, 0], atol=1e-7)
        assert jax.hessian(energy.log_sigmoid)(0.0) == -0.25
        assert energy.sigmoid(z).dtype == dtype
        for function in energy.log_partition, energy.mean_energy, energy.entropy, energy.heat_capacity:
            value, gradient = jax.jit(jax.vmap(jax.value_and_grad(partial(function, energy.two_levels(1.0)))))(z)
            assert np.isfinite(value).all()
            assert np.isfinite(gradient).all()
        np.testing.assert_allclose(energy.entropy([1e4, 1e4], 1e4), np.log(2), rtol=1e-6)
