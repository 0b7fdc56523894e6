"""Simulated data, model construction and measurements that the test modules share."""

from contextlib import contextmanager
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import expit

import jaxvcm as vcm

DATA_DIRECTORY = Path(__file__).parent / "data"
FAMILY_NAMES = ("gaussian", "bernoulli", "binomial", "poisson", "negative_binomial", "student_t")
MAX_Z_SCORE = 4.5
TEXTBOOK_ERRORS = {"dispersion": "none", "correlation": "none"}
# For a test of the textbook model on data whose noise is not.
ignore_noise_warnings = pytest.mark.filterwarnings("ignore:(Unequal variance|Autocorrelation|Overdispersion)")
FAST_SAMPLING_OPTIONS = {"chains": 2, "draws": 400}


def compute_sine_effect(z):
    """Return the default true coefficient of x in `simulate_data`."""
    return 0.5 * np.sin(2 * z)


def simulate_data(family="gaussian", row_count=400, seed=0, effect=compute_sine_effect):
    """Return columns y, x, z on (0, 3), a factor g, weights w, an offset o, trials t and clusters c.

    The linear predictor of y is 0.2 + 0.2 z + effect(z) x.
    """
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(
        {
            "x": rng.normal(0.3, 1, row_count),
            "z": rng.uniform(0, 3, row_count),
            "g": rng.choice(list("abc"), row_count),
            "w": rng.integers(1, 4, row_count),
            "o": rng.normal(0, 0.2, row_count),
            "t": rng.integers(1, 9, row_count),
            "c": rng.integers(25, size=row_count),
        }
    )
    eta = (0.2 + 0.2 * data.z + effect(data.z) * data.x).to_numpy()
    samplers = {
        "gaussian": lambda: rng.normal(eta, 0.5),
        "bernoulli": lambda: rng.binomial(1, expit(eta)),
        "binomial": lambda: rng.binomial(data.t, expit(eta)),
        "poisson": lambda: rng.poisson(np.exp(eta)),
        "negative_binomial": lambda: rng.poisson(np.exp(eta) * rng.gamma(2, 0.5, row_count)),
        "student_t": lambda: eta + 0.5 * rng.standard_t(4, row_count),
    }
    return data.assign(y=samplers[family]())


def build_model(formula, family="gaussian", data=None, **options):
    """Return a `Model` of `data`, by default `simulate_data(family)`."""
    if data is None:
        data = simulate_data(family)
    trials = "t" if family == "binomial" else None
    return vcm.Model(formula, data, family=family, trials=trials, **options)


def build_segment_columns(z, x, edges):
    """Return the (rows, 2 * bins) level and slope columns of a segment basis, computed without the library."""
    bin_index = pd.cut(z, edges, labels=False, include_lowest=True)
    midpoints = (edges[:-1] + edges[1:]) / 2
    indicators = np.asarray(bin_index)[:, None] == np.arange(len(midpoints))
    level_columns = indicators * np.asarray(x)[:, None]
    slope_columns = level_columns * (np.asarray(z)[:, None] - midpoints)
    return np.hstack([level_columns, slope_columns])


def compute_rmse(actual, expected):
    """Return the root mean squared error, which includes bias. It is NaN if any value is."""
    return float(np.sqrt(np.mean(np.square(np.asarray(actual) - np.asarray(expected)))))


@contextmanager
def record_compilations():
    """Yield a list that receives the name of each function that XLA compiles within the block."""
    function_names = []

    def record_event(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            function_names.append(details["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        yield function_names
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)


def build_scipy_distribution(family, eta, trials, parameters):
    """Return SciPy's frozen distribution of the outcome of a built-in family."""
    match family:
        case "gaussian":
            return stats.norm(eta, parameters["sigma"])
        case "bernoulli":
            return stats.bernoulli(expit(eta))
        case "binomial":
            return stats.binom(trials, expit(eta))
        case "poisson":
            return stats.poisson(np.exp(eta))
        case "negative_binomial":
            return stats.nbinom(1 / parameters["alpha"], 1 / (1 + parameters["alpha"] * np.exp(eta)))
        case "student_t":
            return stats.t(parameters["nu"], eta, parameters["sigma"])
    raise ValueError(f"Unknown family {family!r}.")


def assert_nominal_test_size(p_values):
    """Assert that p-values simulated under the null reject at each nominal rate, within 3 binomial standard errors.

    The reference distributions approximate the lower tail of the p-values, so their mean has a wider bound.
    """
    for alpha in 0.01, 0.05, 0.1, 0.2:
        standard_error = np.sqrt(alpha * (1 - alpha) / len(p_values))
        np.testing.assert_allclose(np.mean(np.less(p_values, alpha)), alpha, atol=3 * standard_error)
    np.testing.assert_allclose(np.mean(p_values), 0.5, atol=0.07)


def assert_same_posterior(actual, expected):
    """Compare means and sds within Monte Carlo error. The ESS of a squared deviation is about the tail ESS."""
    mean_error = expected.sd * np.sqrt(1 / actual.ess_bulk + 1 / expected.ess_bulk)
    np.testing.assert_array_less(np.abs(actual["mean"] - expected["mean"]), MAX_Z_SCORE * mean_error + 1e-9)
    log_sd_error = np.sqrt((1 / actual.ess_tail + 1 / expected.ess_tail) / 2)
    np.testing.assert_array_less(np.abs(np.log(actual.sd / expected.sd)), np.minimum(MAX_Z_SCORE * log_sd_error, 0.18))
