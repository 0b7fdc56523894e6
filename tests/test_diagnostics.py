"""Convergence diagnostics and information criteria, against ArviZ and direct computation."""

import arviz as az
import numpy as np
import pytest
from helpers import FAST_SAMPLING_OPTIONS, build_model, build_scipy_distribution, simulate_data
from scipy import signal, special

from jaxvcm.posterior.diagnostics import compute_ess_and_rhat, compute_tail_ess
from jaxvcm.posterior.psis import compute_loo

CHAIN_SHAPE = (4, 500)
TAIL_PROBABILITIES = (0.05, 0.95)
CHAIN_SAMPLERS = {
    "heavy_tails": lambda rng: rng.standard_cauchy(CHAIN_SHAPE),
    "ties": lambda rng: rng.poisson(3, CHAIN_SHAPE).astype(float),
    "repeated_draws": lambda rng: np.repeat(rng.normal(size=(4, 100)), 5, axis=1),
    "autocorrelated": lambda rng: signal.lfilter([1], [1, -0.9], rng.normal(size=CHAIN_SHAPE)),
    "antithetic": lambda rng: signal.lfilter([1], [1, 0.5], rng.normal(size=CHAIN_SHAPE)),
    "unequal_means": lambda rng: rng.normal([[0], [0], [0], [1]], 1, CHAIN_SHAPE),
    "unequal_scales": lambda rng: rng.normal(0, [[1], [1], [1], [4]], CHAIN_SHAPE),
    "one_constant_chain": lambda rng: rng.normal(0.5, [[1], [1], [1], [0]], CHAIN_SHAPE),
    "odd_length": lambda rng: rng.normal(size=(3, 301)),
}
LOG_LIKELIHOOD_SAMPLERS = {
    "light_tails": lambda rng, shape: rng.normal(-1, 0.5, shape),
    "heavy_tails": lambda rng, shape: -rng.exponential(0.9, shape),
    "infinite_mean_ratios": lambda rng, shape: -rng.exponential(1.5, shape),
    "ties": lambda rng, shape: np.repeat(rng.normal(-1, 0.5, shape), 4, axis=1)[:, : shape[1]],
}


def compute_arviz_loo(log_likelihood, relative_efficiency):
    """Return ArviZ's pointwise PSIS-LOO for a (rows, draws) matrix."""
    groups = {
        "posterior": {"unused": np.zeros((1, log_likelihood.shape[1]))},
        "log_likelihood": {"y": log_likelihood.T[None]},
    }
    return az.loo(az.from_dict(groups), pointwise=True, reff=relative_efficiency)


def compute_relative_efficiency(fit):
    return fit.summary().ess_bulk.mean() / fit.to_arviz().posterior["Intercept"].size


def compute_log_likelihood_matrix(fit, family, data):
    """Return the (rows, draws) log-likelihood of a fit of `y ~ x + z`, by SciPy."""
    draws = {name: values.to_numpy().ravel() for name, values in fit.to_arviz().posterior.data_vars.items()}
    eta = draws["Intercept"] + np.outer(data.x, draws["x"]) + np.outer(data.z, draws["z"])
    distribution = build_scipy_distribution(family, eta, None, draws)
    y = data.y.to_numpy()[:, None]
    return distribution.logpdf(y) if family == "gaussian" else distribution.logpmf(y)


def test_fit_diagnostics_and_loo_equal_arviz(reference_sweep):
    fit = reference_sweep[3]
    inference_data = fit.to_arviz(log_likelihood=True)
    assert inference_data.posterior["x2.level"].dims == ("chain", "draw", "x2_bin")
    assert not inference_data.sample_stats["diverging"].any()
    for name in "sigma", "x1":
        actual = fit.summary().loc[name]
        draws = inference_data.posterior[name].to_numpy()
        assert actual.ess_bulk == pytest.approx(az.ess(draws), rel=1e-3)
        assert actual.ess_tail == pytest.approx(az.ess(draws, method="tail", prob=TAIL_PROBABILITIES), rel=1e-2)
        assert actual.r_hat == pytest.approx(az.rhat(draws), abs=1e-4)
    actual = fit.loo()
    expected = az.loo(inference_data, pointwise=True, reff=compute_relative_efficiency(fit))
    assert actual.elpd == pytest.approx(expected.elpd, abs=1e-2)
    assert actual.se == pytest.approx(expected.se, rel=1e-3)
    np.testing.assert_allclose(actual.pareto_k, expected.pareto_k, atol=0.05)


@pytest.mark.parametrize("case", CHAIN_SAMPLERS)
def test_ess_and_rhat_equal_arviz(case):
    draws = CHAIN_SAMPLERS[case](np.random.default_rng(0))
    (ess,), (rhat,) = compute_ess_and_rhat(draws[None])
    (tail_ess,) = compute_tail_ess(draws[None])
    assert ess == pytest.approx(az.ess(draws), rel=1e-3)
    assert rhat == pytest.approx(az.rhat(draws), abs=1e-4)
    assert tail_ess == pytest.approx(az.ess(draws, method="tail", prob=TAIL_PROBABILITIES), rel=1e-2)


def test_constant_parameter_has_full_ess_and_unit_rhat():
    draws = np.full(CHAIN_SHAPE, 2.5)
    (ess,), (rhat,) = compute_ess_and_rhat(draws[None])
    assert ess == pytest.approx(az.ess(draws))
    assert rhat == pytest.approx(1)  # ArviZ returns NaN


def test_chains_constant_at_different_values_are_not_converged():
    draws = np.broadcast_to(np.arange(4.0)[:, None], CHAIN_SHAPE)
    (ess,), (rhat,) = compute_ess_and_rhat(draws[None])
    assert ess == pytest.approx(az.ess(draws), rel=1e-2)
    assert rhat > 100  # the within-chain variance is zero


@pytest.mark.filterwarnings("ignore:Estimated shape parameter")
@pytest.mark.parametrize("relative_efficiency", [1.0, 0.25])
@pytest.mark.parametrize("case", LOG_LIKELIHOOD_SAMPLERS)
def test_psis_loo_equals_arviz(case, relative_efficiency):
    # With 2,500 draws the tail length 3 sqrt(draws / efficiency) is an integer; ArviZ would round it down, not up.
    log_likelihood = LOG_LIKELIHOOD_SAMPLERS[case](np.random.default_rng(0), (20, 2500))
    elpd, pareto_k = compute_loo(log_likelihood, relative_efficiency)
    expected = compute_arviz_loo(log_likelihood, relative_efficiency)
    np.testing.assert_allclose(elpd, expected.elpd_i, atol=1e-6)
    np.testing.assert_allclose(pareto_k, expected.pareto_k, atol=1e-6)


def test_psis_loo_of_a_constant_log_likelihood_is_exact():
    elpd, pareto_k = compute_loo(np.full((2, 2000), -1.5), 1.0)
    np.testing.assert_allclose(elpd, -1.5)
    np.testing.assert_array_equal(pareto_k, 0)


def test_weighted_loo_equals_arviz_on_duplicated_rows():
    data = simulate_data("poisson", row_count=100, effect=lambda z: 0.3)
    fit = build_model("y ~ x + z", "poisson", data, weights="w").fit(method="laplace")
    log_likelihood = compute_log_likelihood_matrix(fit, "poisson", data.loc[data.index.repeat(data.w)])
    expected = compute_arviz_loo(log_likelihood, compute_relative_efficiency(fit))
    actual = fit.loo()
    assert actual.elpd == pytest.approx(expected.elpd, abs=1e-2)
    assert actual.se == pytest.approx(expected.se, rel=5e-3)
    assert actual.p_eff == pytest.approx(expected.p, abs=1e-2)
    np.testing.assert_allclose(np.repeat(actual.pointwise, data.w), expected.elpd_i, atol=1e-3)


@pytest.mark.parametrize("family", ["gaussian", "bernoulli", "negative_binomial"])
def test_criteria_from_moments_equal_criteria_from_draws(family):
    """Above 10,000 rows, most pointwise terms come from the posterior mean and covariance."""
    data = simulate_data(family, row_count=10_500, effect=lambda z: 0.3)
    fit = build_model("y ~ x + z", family, data).fit(method="laplace", **FAST_SAMPLING_OPTIONS)
    log_likelihood = compute_log_likelihood_matrix(fit, family, data)
    log_draw_count = np.log(log_likelihood.shape[1])
    expected_waic = special.logsumexp(log_likelihood, axis=1) - log_draw_count - log_likelihood.var(axis=1, ddof=1)
    expected_loo = log_draw_count - special.logsumexp(-log_likelihood, axis=1)  # unsmoothed importance sampling
    for actual, expected in (fit.waic(), expected_waic), (fit.loo(), expected_loo):
        assert actual.elpd == pytest.approx(expected.sum(), abs=0.25)
        np.testing.assert_allclose(actual.pointwise, expected, atol=5e-3)
