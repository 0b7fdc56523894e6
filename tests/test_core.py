from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pytest
from helpers import (
    FAMILY_NAMES,
    TEXTBOOK_ERRORS,
    build_model,
    build_scipy_distribution,
    compute_rmse,
    compute_sine_effect,
    simulate_data,
)
from jax.flatten_util import ravel_pytree
from numpyro.infer import SVI, Predictive, Trace_ELBO, autoguide
from scipy.interpolate import BSpline

import jaxvcm as vcm
from jaxvcm import core

pytestmark = pytest.mark.usefixtures("float64")
EDGES = np.array([0.0, 0.7, 1.0, 2.2, 3.0])
BIN_COUNT = len(EDGES) - 1


def compute_central_difference(function, step=1e-5):
    return float(function(step) - function(-step)) / (2 * step)


@pytest.mark.parametrize(("kind", "degree"), [("linear", 1), ("cubic", 3)])
def test_continuous_bases_equal_scipy_b_splines(kind, degree):
    knots = np.r_[-0.7 * np.arange(degree, 0, -1), EDGES, 3 + 0.8 * np.arange(1, degree + 1)]
    coefficients = np.random.default_rng(0).normal(size=core.basis_size(BIN_COUNT, kind))
    z = np.linspace(0, 3, 31)
    actual = core.evaluate(core.basis(z, EDGES, kind), coefficients)
    np.testing.assert_allclose(actual, BSpline(knots, coefficients, degree)(z))


def test_cyclic_basis_is_periodic_to_the_second_derivative():
    def evaluate_curve(z):
        return core.evaluate(core.basis(z, EDGES, "cyclic"), np.array([1.0, -2, 0.5, 3]))

    for function in evaluate_curve, jax.grad(evaluate_curve), jax.grad(jax.grad(evaluate_curve)):
        start_value, end_value = jax.jit(jax.vmap(function))(np.array([0.0, 3.0]))
        np.testing.assert_allclose(start_value, end_value)


def test_segments_are_right_closed():
    actual = core.evaluate(core.basis([0.0, 0.7, 0.8], EDGES, "segments"), np.array([1.0, 2, 5, 1, 0, 0, 0, 0]))
    np.testing.assert_allclose(actual, [1 - 0.7, 1 + 0.7, 5 - 0.05])


@pytest.mark.parametrize("kind", ["segments", "step", "linear", "cubic", "cyclic"])
def test_basis_is_nan_outside_the_edges(kind):
    @jax.jit
    def evaluate_curve(z):
        return core.evaluate(core.basis(z, EDGES, kind), np.ones(core.basis_size(BIN_COUNT, kind)))

    actual = evaluate_curve(jnp.array([-0.01, 0, 3, 3.01, np.nan]))
    assert np.isnan(actual).tolist() == [True, False, False, True, True]


@pytest.mark.parametrize("kind", ["linear", "cubic", "cyclic"])
def test_bases_are_differentiable_in_modifier_and_edges(kind):
    z = np.array([0.2, 0.9, 2.6])
    coefficients = np.arange(core.basis_size(BIN_COUNT, kind)) ** 2.0

    @jax.jit
    def sum_curve(step):
        return core.evaluate(core.basis(z + 0.5 * step, EDGES + step * np.arange(-2, 3), kind), coefficients).sum()

    assert jax.grad(sum_curve)(0.0) == pytest.approx(compute_central_difference(sum_curve), rel=1e-5)


def test_gradient_descent_on_a_knot_recovers_the_change_point():
    z = np.linspace(0, 3, 200)
    y = 2 * np.maximum(z - 1.9, 0) + np.random.default_rng(0).normal(0, 0.02, 200)
    optimizer = optax.adam(0.03)

    def compute_loss(parameters):
        edges = jnp.array([0, parameters[0], 3])
        return jnp.mean((core.evaluate(core.basis(z, edges, "linear"), parameters[1:]) - y) ** 2)

    def take_step(carry, _):
        parameters, state = carry
        updates, state = optimizer.update(jax.grad(compute_loss)(parameters), state)
        return (parameters + updates, state), None

    initial = jnp.array([1.0, 0, 0, 0])
    (fitted, _), _ = jax.lax.scan(take_step, (initial, optimizer.init(initial)), length=1000)
    assert fitted[0] == pytest.approx(1.9, abs=0.02)


@pytest.mark.parametrize("smooth", ["rw1", "rw2"])
def test_random_walk_covariance_is_independent_of_bin_count(smooth):
    def compute_covariance(bin_count):
        edges = np.linspace(0, 1, bin_count + 1)
        prior = core.smoothing_prior(edges, "linear", smooth)
        basis = core.basis([0.2, 0.5, 0.9], edges, "linear")
        columns = jax.vmap(lambda column: core.evaluate(basis, column))(prior.transform.T[prior.learned])
        return columns.T @ columns

    np.testing.assert_allclose(compute_covariance(100), compute_covariance(300), atol=0.1)


def test_smoothing_prior_works_in_a_custom_numpyro_model():
    data = simulate_data()
    edges = np.linspace(0, 3, 11)
    arguments = data[["z", "x", "y"]].to_numpy().T

    def custom_model(z, x, y):
        coefficients = core.sample_coefficients(core.smoothing_prior(edges, "cubic", "rw2"))
        beta = numpyro.deterministic("beta", core.evaluate(core.basis(z, edges, "cubic"), coefficients))
        numpyro.sample("y", dist.Normal(0.2 + 0.2 * z + beta * x, 0.5), obs=y)

    guide = autoguide.AutoDelta(custom_model, init_loc_fn=numpyro.infer.init_to_median)

    @jax.jit
    def fit_curve(rng_key):
        svi = SVI(custom_model, guide, optax.adam(0.01), Trace_ELBO())
        result = svi.run(rng_key, 1500, *arguments, progress_bar=False)
        predictive = Predictive(custom_model, guide=guide, params=result.params, num_samples=1)
        return predictive(rng_key, *arguments)["beta"][0]

    assert compute_rmse(fit_curve(jax.random.key(0)), compute_sine_effect(data.z)) < 0.1


@pytest.mark.parametrize("family", FAMILY_NAMES)
def test_log_likelihood_equals_scipy(family):
    data = simulate_data(family)
    problem = build_model("y ~ z + x", family, data, **TEXTBOOK_ERRORS).problem()
    eta = np.asarray(core.predictor(problem, problem.start))
    distribution = build_scipy_distribution(family, eta, data.t, problem.start)
    expected = distribution.logpdf(data.y) if family in ("gaussian", "student_t") else distribution.logpmf(data.y)
    np.testing.assert_allclose(core.log_likelihood(problem, problem.start), expected, rtol=1e-9)


@pytest.mark.parametrize("family", FAMILY_NAMES)
def test_gradients_equal_finite_differences(family):
    problem = build_model("y ~ z + vc(x, along=z, bins=2)", family).problem()
    rng = np.random.default_rng(1)
    position, unravel = ravel_pytree(problem.start)
    position_direction = rng.normal(size=len(position)) / 10
    outcome_direction = rng.normal(size=400)
    weight_direction = rng.normal(size=400)

    @jax.jit
    def compute_log_density(step):
        return core.log_density(problem, unravel(1.1 * position + step * position_direction))

    @jax.jit
    def compute_slope_at_mode(steps):
        blocks = tuple(replace(block, scale=block.scale * (0.1 + steps[2])) for block in problem.prior.blocks)
        perturbed = replace(
            problem,
            y=problem.y + steps[0] * outcome_direction,
            weights=problem.weights + steps[1] * weight_direction,
            prior=replace(problem.prior, blocks=blocks),
        )
        return core.coefficients(perturbed, core.mode(perturbed))["x.slope"][0]

    expected = compute_central_difference(compute_log_density)
    assert jax.grad(compute_log_density)(0.0) == pytest.approx(expected, rel=1e-5)
    expected = [
        compute_central_difference(lambda step, axis=axis: compute_slope_at_mode(step * axis)) for axis in np.eye(3)
    ]
    np.testing.assert_allclose(jax.jit(jax.grad(compute_slope_at_mode))(np.zeros(3)), expected, rtol=1e-5)


def test_vmapped_bootstrap_equals_weighted_refits():
    data = simulate_data("bernoulli")
    problem = build_model("y ~ x + z", "bernoulli", data).problem()
    bootstrap_weights = np.random.default_rng(0).poisson(1, (3, 400))

    def compute_slope(weights):
        return core.coefficients(problem, core.mode(replace(problem, weights=weights)))["x"]

    def refit_slope(weights):
        model = build_model("y ~ x + z", "bernoulli", data.assign(w=weights), weights="w")
        return model.optimize(method="map").summary().estimate["x"]

    actual = jax.vmap(compute_slope)(bootstrap_weights.astype(float))
    np.testing.assert_allclose(actual, [refit_slope(weights) for weights in bootstrap_weights], atol=2e-4)


def test_mode_fixes_learned_scales_and_predictive_samples_outcomes():
    problem = build_model("y ~ vc(x, along=z, bins=8, smooth='rw2')").problem()
    mode = core.mode(problem)
    assert mode["x.scale"] == problem.start["x.scale"]
    gradient = jax.jit(jax.grad(core.log_density, 1))(problem, mode)
    assert np.abs(gradient["x.z"]).max() < 1e-6
    draws = {name: jnp.repeat(value[None], 200, 0) for name, value in mode.items()}
    y = Predictive(core.numpyro_model, draws)(jax.random.key(0), replace(problem, y=None))["y"]
    assert compute_rmse(y, core.predictor(problem, mode)) == pytest.approx(float(mode["sigma"]), rel=0.02)


@pytest.mark.parametrize("basis", ["segments", "step"])
def test_products_with_a_large_centered_transform_equal_dense_ones(basis):
    data = vcm.datasets.quadratic(n=8000)
    block = vcm.Model(f"y ~ x1 + vc(x2, along=x1, bins=400, basis='{basis}')", data).design.prior.blocks[1]
    values = np.random.default_rng(0).normal(size=(400, len(block.transform)))
    np.testing.assert_allclose(block.pull_back(values), values @ block.transform, atol=1e-9)
    np.testing.assert_allclose(block.coefficients(values), values @ block.transform.T, atol=1e-9)


def test_evaluate_takes_leading_batch_axes():
    z = np.linspace(0, 3, 31)
    coefficients = np.random.default_rng(0).normal(size=(2, 3, len(EDGES)))
    actual = jax.jit(lambda: core.evaluate(core.basis(z, EDGES, "linear"), coefficients))()
    np.testing.assert_allclose(actual, [[np.interp(z, EDGES, draw) for draw in chain] for chain in coefficients])


def test_mode_at_the_initial_hyperparameters_equals_the_map_estimate():
    model = build_model("y ~ vc(x, along=z, bins=8, smooth='rw2')")
    problem = model.problem()
    actual = core.coefficients(problem, core.mode(problem, problem.start))["x.spline"]
    expected = model.optimize(method="map").summary().filter(like="x.spline", axis=0)
    np.testing.assert_array_less(np.abs(actual - expected.estimate.to_numpy()), 0.003 * expected.se)
