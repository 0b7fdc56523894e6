import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from helpers import (
    FAMILY_NAMES,
    build_model,
    build_scipy_distribution,
    build_segment_columns,
    compute_sine_effect,
    ignore_noise_warnings,
    simulate_data,
)
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC, NUTS
from scipy import special, stats

import jaxvcm as vcm

LIKELIHOODS = {
    "gaussian": lambda eta, trials, sigma: dist.Normal(eta, sigma),
    "bernoulli": lambda eta, trials: dist.Bernoulli(logits=eta),
    "binomial": lambda eta, trials: dist.Binomial(trials, logits=eta),
    "poisson": lambda eta, trials: dist.Poisson(jnp.exp(eta)),
    "negative_binomial": lambda eta, trials, alpha: dist.NegativeBinomial2(jnp.exp(eta), 1 / alpha),
    "student_t": lambda eta, trials, sigma, nu: dist.StudentT(nu, eta, sigma),
}
PARAMETER_NAMES = {"gaussian": ["sigma"], "negative_binomial": ["alpha"], "student_t": ["sigma", "nu"]}
TRUE_PARAMETERS = {"sigma": 0.5, "alpha": 0.5, "nu": 4}  # those of simulate_data
MIN_ROWS_FOR_MOMENT_PREDICTION = 20_000


def sample_with_numpyro(model, *arguments):
    """Return 8,000 draws from NumPyro's own NUTS driver."""
    kernel = NUTS(model, dense_mass=True, target_accept_prob=0.9)
    mcmc = MCMC(kernel, num_warmup=700, num_samples=8000, progress_bar=False)

    @jax.jit  # avoids a separate compilation for each operation of the initialization
    def run_mcmc(rng_key):
        mcmc.run(rng_key, *arguments)
        return mcmc.get_samples()

    return jax.device_get(run_mcmc(jax.random.key(0)))


def assert_same_marginal(summary_row, expected_draws):
    expected_sd = float(expected_draws.std())
    expected_ess = effective_sample_size(np.asarray(expected_draws)[None])
    monte_carlo_error = expected_sd * np.sqrt(1 / summary_row.ess_bulk + 1 / expected_ess)
    assert summary_row["mean"] == pytest.approx(expected_draws.mean(), abs=4 * monte_carlo_error)
    assert summary_row.sd == pytest.approx(expected_sd, rel=0.12)


def compute_true_predictor(data):
    return (0.2 + 0.2 * data.z + compute_sine_effect(data.z) * data.x).to_numpy()


def compute_fisher_weights(family, data):
    """Return each row's expected information about its linear predictor, at the true parameters."""
    eta = compute_true_predictor(data)
    variance = build_scipy_distribution(family, eta, data.t, TRUE_PARAMETERS).var()
    match family:
        case "gaussian":
            return 1 / variance
        case "negative_binomial":
            return np.exp(2 * eta) / variance
        case "student_t":
            nu = TRUE_PARAMETERS["nu"]
            return np.full(len(data), (nu + 1) / (nu + 3) / TRUE_PARAMETERS["sigma"] ** 2)
    return variance  # canonical link


def compute_asymptotic_curve_sd(family, data, bin_count, z):
    """Return the standard error at `z` of a segment curve, from the inverse Fisher information."""
    edges = np.linspace(data.z.min(), data.z.max(), bin_count + 1)
    columns = np.column_stack([np.ones(len(data)), data.z, build_segment_columns(data.z, data.x, edges)])
    covariance = np.linalg.inv(columns.T * compute_fisher_weights(family, data) @ columns)[2:, 2:]
    basis = build_segment_columns(z, np.ones(len(z)), edges)
    return np.sqrt(np.diag(basis @ covariance @ basis.T))


@pytest.mark.parametrize("family", FAMILY_NAMES)
def test_nuts_agrees_with_numpyro_reference(family, float64):
    data = simulate_data(family, row_count=100)
    bin_index = (data.z > 1.5).to_numpy(int)
    x, z, y, trials, offset = (data[name].to_numpy() for name in "xzyto")
    coefficient_priors = {name: dist.Normal(0, 1) for name in ("Intercept", "z", "x.level")}
    all_priors = {"sigma": dist.HalfNormal(1), "nu": dist.Gamma(4, 0.5), "alpha": dist.Exponential(1)}
    parameter_priors = {name: all_priors[name] for name in PARAMETER_NAMES.get(family, [])}

    def reference_model():
        coefficients = numpyro.sample("coefficients", dist.Normal(0, 1).expand([4]))
        parameters = {name: numpyro.sample(name, prior) for name, prior in parameter_priors.items()}
        eta = coefficients[0] + coefficients[1] * z + coefficients[2:][bin_index] * x + offset
        numpyro.sample("y", LIKELIHOODS[family](eta, trials, **parameters), obs=y)

    formula = "y ~ z + vc(x, along=z, edges=[0, 1.5, 3], basis='step')"
    model = build_model(formula, family, data, priors=coefficient_priors | parameter_priors, offset="o")
    summary = model.fit().summary()
    expected = sample_with_numpyro(reference_model)
    assert len(summary) == 4 + len(parameter_priors)
    for index, name in enumerate(["Intercept", "z", "x.level[1]", "x.level[2]"]):
        assert_same_marginal(summary.loc[name], expected["coefficients"][:, index])
    for name in parameter_priors:
        assert_same_marginal(summary.loc[name], expected[name])


def test_nuts_samples_a_skewed_posterior_and_replaces_laplace(float64, monkeypatch):
    model = vcm.Model("bought ~ temperature", vcm.datasets.ice_cream(), family="bernoulli")
    summary = model.fit().summary()
    expected = sample_with_numpyro(vcm.core.numpyro_model, model.problem())
    for name in summary.index:
        assert_same_marginal(summary.loc[name], expected[f"coefficient:{name}"])
    corrected = model.fit(method="laplace")
    assert (corrected.method, corrected.converged) == ("nuts", True)
    monkeypatch.setattr("jaxvcm.inference.sampling.MAX_CORRECTED_ROWS", 0)
    with pytest.warns(vcm.ConvergenceWarning, match="Laplace approximation is poor"):
        assert not model.fit(method="laplace").converged


@pytest.fixture(scope="module", params=FAMILY_NAMES)
def laplace_case(request):
    """The family's name, its data, and the best fit of a Laplace sweep."""
    family = request.param
    data = simulate_data(family, row_count=2000)
    sweep = build_model("y ~ z + vc(x, along=z)", family, data).sweep([1, 3], method="laplace", chains=1)
    return family, data, sweep[sweep.best().bins]


def test_laplace_sweep_recovers_the_curve_with_its_asymptotic_sd(laplace_case):
    family, data, fit = laplace_case
    assert fit.bins == 3
    z = np.linspace(0.2, 2.8, 9)
    curve = fit.curve("x", z)
    expected_sd = compute_asymptotic_curve_sd(family, data, 3, z)
    max_approximation_error = 0.05  # of three segments to the sine curve
    errors = np.abs(curve.estimate - compute_sine_effect(z))
    np.testing.assert_array_less(errors, 4 * expected_sd + max_approximation_error)
    np.testing.assert_allclose(curve.sd, expected_sd, rtol=0.12)


def test_prediction_intervals_have_nominal_coverage(laplace_case):
    family, _, fit = laplace_case
    new_data = simulate_data(family, row_count=1000, seed=1).query("0.01 < z < 2.99")
    actual = fit.predict(new_data, kind="observation", prob=0.8)
    tolerance = 3 * np.sqrt(0.8 * 0.2 * (1 / len(new_data) + 1 / 2000))
    # The open and closed intervals bracket the nominal coverage; they differ only for discrete outcomes.
    assert new_data.y.between(actual.lower, actual.upper).mean() > 0.8 - tolerance
    assert new_data.y.between(actual.lower, actual.upper, inclusive="neither").mean() < 0.8 + tolerance
    distribution = build_scipy_distribution(family, compute_true_predictor(new_data), new_data.t, TRUE_PARAMETERS)
    expected_width = np.mean(distribution.ppf(0.9) - distribution.ppf(0.1))
    assert np.mean(actual.upper - actual.lower) == pytest.approx(expected_width, rel=0.1)
    np.testing.assert_allclose(fit.predict(new_data[3:4], kind="observation", prob=0.8), actual[3:4], rtol=1e-10)


def test_quantile_residuals_are_standard_normal(laplace_case):
    _, _, fit = laplace_case
    residuals = fit.residuals("quantile")
    assert residuals.mean() == pytest.approx(0, abs=0.08)
    assert residuals.std() == pytest.approx(1, abs=0.06)


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
@ignore_noise_warnings
def test_integer_weights_equal_duplicated_rows(family):
    data = simulate_data(family, row_count=150)
    formula = "y ~ scale(o) + vc(x, along=z, bins=3, edges='quantile')"
    actual = build_model(formula, family, data, weights="w", dispersion="none").fit(method="laplace")
    expected = build_model(formula, family, data.loc[data.index.repeat(data.w)], dispersion="none").fit(
        method="laplace"
    )
    differences = actual.summary()["mean"] - expected.summary()["mean"]
    np.testing.assert_allclose(differences / expected.summary().sd, 0, atol=0.1)
    np.testing.assert_allclose(actual.summary().sd, expected.summary().sd, rtol=0.07)
    assert actual.waic().elpd == pytest.approx(expected.waic().elpd, abs=0.5)
    assert actual.waic().se == pytest.approx(expected.waic().se, rel=0.01)


@pytest.mark.parametrize("family", ["gaussian", "bernoulli", "poisson"])
def test_prediction_from_moments_equals_gaussian_integrals(family):
    data = simulate_data(family, row_count=MIN_ROWS_FOR_MOMENT_PREDICTION, effect=lambda z: 0.02)
    fit = build_model("y ~ x + z", family, data).fit(method="laplace")
    # At x = 50 the predictor's sd is large enough that E[inverse link] differs from the plug-in value.
    new_data = pd.DataFrame({"x": [0.0, 1.0, 50.0], "z": [0.5, 2.0, 1.0]})
    posterior = fit.to_arviz().posterior
    coefficient_draws = np.stack([posterior[name].to_numpy().ravel() for name in ("Intercept", "x", "z")])
    eta_draws = np.column_stack([np.ones(3), new_data]) @ coefficient_draws
    eta = stats.norm(eta_draws.mean(axis=1), eta_draws.std(axis=1, ddof=1))
    expected = np.column_stack([eta.mean(), eta.std(), *eta.interval(0.95)])
    np.testing.assert_allclose(fit.predict(new_data, kind="link"), expected, rtol=1e-8)

    inverse_link = {"gaussian": np.positive, "bernoulli": special.expit, "poisson": np.exp}[family]
    nodes, weights = np.polynomial.hermite_e.hermegauss(60)
    values = inverse_link(eta.mean() + eta.std() * nodes[:, None])
    mean = np.average(values, axis=0, weights=weights)
    sd = np.sqrt(np.average((values - mean) ** 2, axis=0, weights=weights))
    expected = np.column_stack([mean, sd, *inverse_link(eta.interval(0.95))])
    np.testing.assert_allclose(fit.predict(new_data), expected, rtol=1e-3)

    if family == "gaussian":
        expected_sd = np.sqrt(eta.var() + np.mean(posterior["sigma"].to_numpy() ** 2))
        np.testing.assert_allclose(fit.predict(new_data, kind="observation").sd, expected_sd, rtol=1e-8)
