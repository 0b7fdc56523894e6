"""Point estimates against peer libraries. Times are of a warm call, and include building the Model."""

import tempfile
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd
from scipy.linalg import toeplitz
from scipy.special import expit

import jaxvcm as vcm
from benchmarks.curves import CURVES, simulate_data
from benchmarks.timing import measure_command, time_warm_call

COLUMN_AUTOCORRELATION = 0.8
SOLVER_AGREEMENT_TOLERANCE = 1e-6
BOOTSTRAP_AGREEMENT_TOLERANCE = 2e-3  # core.mode includes the weak default priors


class Comparison(NamedTuple):
    case: str
    jaxvcm_seconds: float
    peer: str
    peer_seconds: float


def compare_with_bam(family: str, row_count: int) -> Comparison:
    data = simulate_data(CURVES["sine"], family, row_count, sigma=0.5, seed=2)
    formula = "y ~ x1 + vc(x2, along=x1, bins=20, basis='cubic', smooth='rw2')"
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "data.csv")
        data.to_csv(path, index=False, float_format="%.7g")
        peer_seconds = measure_command(["Rscript", Path(__file__).with_name("bam.R"), path, family])["fit"]
    seconds = time_warm_call(lambda: vcm.Model(formula, data, family=family).optimize())
    return Comparison(f"rw2, {family}, {row_count:,} rows", seconds, peer="bam", peer_seconds=peer_seconds)


def simulate_logistic_data(row_count: int, column_count: int) -> tuple[pd.DataFrame, np.ndarray]:
    """Return a table with the outcome y, and its (row_count, column_count) covariates."""
    rng = np.random.default_rng(3)
    correlation = toeplitz(COLUMN_AUTOCORRELATION ** np.arange(column_count))
    x = rng.normal(size=(row_count, column_count)) @ np.linalg.cholesky(correlation).T
    y = rng.binomial(1, expit(x @ rng.normal(0, 0.3, column_count) - 0.5))
    return pd.DataFrame(x).add_prefix("x").assign(y=y), x


def compare_with_logistic_solvers() -> list[Comparison]:
    from glum import GeneralizedLinearRegressor
    from sklearn.linear_model import LogisticRegression

    data, x = simulate_logistic_data(10**6, 20)
    solvers = {
        "scikit-learn": LogisticRegression(C=np.inf, solver="newton-cholesky", tol=1e-8),
        "glum": GeneralizedLinearRegressor(family="binomial", alpha=0, gradient_tol=1e-8),
    }

    def fit_jaxvcm() -> vcm.Estimate:
        return vcm.Model("y ~ .", data, family="bernoulli").optimize()

    seconds = time_warm_call(fit_jaxvcm)
    slopes = fit_jaxvcm().summary().estimate[1:]
    comparisons = []
    for name, solver in solvers.items():
        peer_seconds = time_warm_call(partial(solver.fit, x, data.y.to_numpy()))
        np.testing.assert_allclose(slopes, solver.coef_.ravel(), atol=SOLVER_AGREEMENT_TOLERANCE)
        comparisons.append(Comparison("logistic, 1e6 x 20", seconds, peer=name, peer_seconds=peer_seconds))
    return comparisons


def compare_bootstrap() -> Comparison:
    import statsmodels.api as sm

    row_count = 1000
    data, x = simulate_logistic_data(row_count, 3)
    probabilities = np.full(row_count, 1 / row_count)
    bootstrap_weights = np.random.default_rng(0).multinomial(row_count, probabilities, 200).astype(float)
    problem = vcm.Model("y ~ .", data, family="bernoulli").problem()
    design_matrix = sm.add_constant(x)

    def refit_statsmodels() -> list[float]:
        return [
            sm.GLM(data.y.to_numpy(), design_matrix, sm.families.Binomial(), freq_weights=weights).fit().params[1]
            for weights in bootstrap_weights
        ]

    def estimate_slope(weights: jax.Array) -> jax.Array:
        return vcm.core.coefficients(problem, vcm.core.mode(replace(problem, weights=weights)))["x0"]

    with jax.enable_x64(True):
        refit_jaxvcm = jax.jit(jax.vmap(estimate_slope))
        actual = refit_jaxvcm(bootstrap_weights)
        np.testing.assert_allclose(actual, refit_statsmodels(), atol=BOOTSTRAP_AGREEMENT_TOLERANCE)
        seconds = time_warm_call(lambda: refit_jaxvcm(bootstrap_weights).block_until_ready())
    peer_seconds = time_warm_call(refit_statsmodels, repeat_count=2)
    return Comparison("bootstrap, 200 refits", seconds, peer="statsmodels", peer_seconds=peer_seconds)


def run_comparisons() -> pd.DataFrame:
    warnings.simplefilter("ignore")
    comparisons = [
        compare_with_bam(family, row_count)
        for family in ("gaussian", "bernoulli")
        for row_count in (10**3, 10**5, 10**6)
    ]
    table = pd.DataFrame([*comparisons, *compare_with_logistic_solvers(), compare_bootstrap()]).set_index("case")
    return table.assign(ratio=table.peer_seconds / table.jaxvcm_seconds)


if __name__ == "__main__":
    print(run_comparisons().round(3).to_string())
