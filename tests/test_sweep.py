import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from helpers import (
    DATA_DIRECTORY,
    build_model,
    build_segment_columns,
    compute_rmse,
    record_compilations,
    simulate_data,
)

import jaxvcm as vcm

SUMMARY_COLUMNS = ["deviance", "elpd", "elpd_diff", "se_diff", "p_eff", "ess_min", "r_hat_max", "divergences"]
GLOBAL_STATE_SCRIPT = """
import os

import jax

initial_config = dict(jax.config.values)
initial_variables = set(os.environ)

import jaxvcm as vcm
from jaxvcm import core, energy

vcm.Model("y ~ x1", vcm.datasets.quadratic()).problem()
assert {name: jax.config.values[name] for name in initial_config} == initial_config
assert [name for name in set(os.environ) - initial_variables if "JAX" in name or "XLA" in name] == []
assert jax.numpy.ones(1).dtype == "float32"
"""


def test_reference_sweep_agrees_with_stan(reference_sweep):
    actual = reference_sweep.summary()
    expected = pd.read_csv(DATA_DIRECTORY / "quadratic_stan_waic.csv", index_col="bins")
    np.testing.assert_allclose(actual.deviance.loc[:20], expected.deviance.loc[:20], atol=3, rtol=0)
    assert actual.deviance[100] == pytest.approx(expected.deviance[100], abs=8)
    assert actual.r_hat_max.max() < 1.01
    assert actual.divergences.sum() == 0
    assert list(actual) == SUMMARY_COLUMNS


def test_best_applies_the_paired_one_standard_error_rule(reference_sweep):
    table = reference_sweep.summary()
    max_elpd_fit = reference_sweep.best("max")
    differences = reference_sweep[6].waic().pointwise - max_elpd_fit.waic().pointwise
    assert table.se_diff[6] == pytest.approx(np.sqrt(1000 * differences.var()))
    assert max_elpd_fit.bins == table.elpd.idxmax()
    assert reference_sweep.best().bins == table.index[table.elpd + table.se_diff >= table.elpd.max()].min()


def test_gaussian_posterior_equals_the_closed_form(reference, reference_sweep):
    segment_columns = build_segment_columns(reference.x1, reference.x2, np.linspace(0, 5, 8))
    columns = np.column_stack([np.ones(1000), reference.x1, segment_columns])
    least_squares = sm.OLS(reference.y.to_numpy(), columns).fit()
    expected_variance = least_squares.ssr / (least_squares.df_resid - 3)  # E[sigma^2] under flat priors
    expected_sd = np.sqrt(expected_variance * np.diag(least_squares.normalized_cov_params))
    summary = reference_sweep[7].summary()
    assert summary.loc["sigma", "mean"] == pytest.approx(np.sqrt(expected_variance), rel=2e-3)
    actual = summary.drop("sigma")
    monte_carlo_error = expected_sd / np.sqrt(actual.ess_bulk)
    np.testing.assert_array_less(np.abs(actual["mean"] - least_squares.params), 4 * monte_carlo_error)
    np.testing.assert_allclose(actual.sd, expected_sd, rtol=4 / np.sqrt(2 * 5000))


@pytest.mark.parametrize("family", ["gaussian", "bernoulli"])
def test_vmapped_batch_agrees_with_single_fits(family):
    formula = "y ~ z + vc(x, along=z, bins={})"
    sweep = build_model(formula.format(1), family).sweep([2, 4], batch_size=8)
    assert list(sweep) == [2, 4]
    for bin_count in sweep:
        actual = sweep[bin_count].summary()
        expected = build_model(formula.format(bin_count), family).fit(seed=1).summary()
        monte_carlo_error = expected.sd * np.sqrt(1 / actual.ess_bulk + 1 / expected.ess_bulk)
        np.testing.assert_array_less(np.abs(actual["mean"] - expected["mean"]), 4 * monte_carlo_error)
        np.testing.assert_allclose(actual.sd, expected.sd, rtol=0.1)


@pytest.mark.parametrize(("family", "method"), [("gaussian", "nuts"), ("poisson", "laplace")])
def test_sweep_without_cached_design_matrices_equals_statsmodels(family, method):
    """Above 50,000 rows, a sweep rebuilds each design matrix on demand."""
    data = simulate_data(family, row_count=60_000, effect=lambda z: 0.5 - 0.3 * np.abs(z - 1.5))
    sweep = build_model("y ~ z + vc(x, along=z, range=(0, 3))", family, data).sweep([2, 4], method=method)
    glm_family = sm.families.Gaussian() if family == "gaussian" else sm.families.Poisson()
    assert list(sweep) == [2, 4]
    for bin_count in sweep:
        segment_columns = build_segment_columns(data.z, data.x, np.linspace(0, 3, bin_count + 1))
        columns = np.column_stack([np.ones(len(data)), data.z, segment_columns])
        expected = sm.GLM(data.y.to_numpy(), columns, glm_family).fit()
        summary = sweep[bin_count].summary()
        actual = summary.drop("sigma", errors="ignore")
        np.testing.assert_allclose((actual["mean"] - expected.params) / expected.bse, 0, atol=0.1)
        np.testing.assert_allclose(actual.sd, expected.bse, rtol=0.06)
        # WAIC is asymptotically equal to AIC for a correctly specified model.
        assert sweep.summary().deviance[bin_count] == pytest.approx(-2 * expected.llf + 2 * len(summary), abs=1)
        predicted = sweep[bin_count].predict(kind="link").estimate
        np.testing.assert_allclose(predicted, columns @ expected.params, atol=0.01)


def test_sweep_of_new_data_reuses_compiled_programs(reference_model):
    reference_model.sweep([*range(1, 21), 100], draws=1500)
    with record_compilations() as function_names:
        model = vcm.Model("y ~ x1 + vc(x2, along=x1)", vcm.datasets.quadratic(n=1234, seed=5))
        assert "rows per bin" in str(model)
        model.sweep([*range(1, 21), 100], draws=1500, seed=3)
    assert function_names == []


def test_import_and_fit_preserve_the_jax_configuration():
    subprocess.run([sys.executable, "-c", GLOBAL_STATE_SCRIPT], check=True)


def test_seed_determines_the_draws_of_a_fit_and_a_sweep():
    model = build_model("y ~ vc(x, along=z, bins=4)")
    expected = model.fit(seed=1).summary()
    pd.testing.assert_frame_equal(model.sweep([3, 4], seed=1)[4].summary(), expected, rtol=1e-5)
    assert not model.fit(seed=2).summary().equals(expected)


@pytest.mark.parametrize("method_name", ["fit", "optimize"])
def test_unidentified_bin_is_reported_and_nan(method_name):
    data = simulate_data().query("not 1 < z <= 2")
    with pytest.warns(vcm.ModelWarning, match=r"bin 2 \(1 to 2\), empty"):
        model = build_model("y ~ vc(x, along=z, bins=3, range=(0, 3))", data=data)
        result = getattr(model, method_name)()
    assert result.curve("x", [0.5, 1.5, 2.5]).estimate.isna().tolist() == [False, True, False]
    np.testing.assert_array_less(result.curve("s(z)", [0.5, 2.5]).sd, 0.2)
    is_nan = result.summary().iloc[:, 0].isna()
    assert set(is_nan.index[is_nan]) == {"x.level[2]", "x.slope[2]", "s(z).level[2]", "s(z).slope[2]"}
    assert np.isnan(result.contrast("x", 0.5, 1.5)).all()
    assert result.predict().notna().all(axis=None)
    line = next(line for line in result.plot("x").lines if line.get_label() == "estimate")
    in_empty_bin = (line.get_xdata() > 1.001) & (line.get_xdata() < 2)
    assert np.isnan(line.get_ydata()[in_empty_bin]).all()
    with pytest.warns(vcm.ModelWarning, match="NaN"):
        predicted = result.predict({"x": [1.0], "z": [1.5]})
    assert predicted.isna().all(axis=None)


def test_bin_counts_with_identical_edges_share_one_fit():
    data = simulate_data()
    data["z"] = np.select([data.z < 0.3, data.z < 1.5, data.z < 2.7], [0.0, 1, 2], 3)
    with pytest.warns(vcm.ModelWarning, match="merged"):
        sweep = build_model("y ~ vc(x, along=z, edges='quantile', basis='step', bins=2)", data=data).sweep([4, 5, 6])
    assert sweep[4] is sweep[6]
    assert "same edges" in repr(sweep)


def test_terms_option_restricts_the_sweep():
    model = build_model("y ~ vc(x, along=z, bins=2) + vc(o, along=t, bins=2)")
    assert model.sweep([3], terms=["x"])[3].terms().bins.to_dict() == {"x": 3, "o": 2, "s(z)": 3, "s(t)": 2}


def test_stacking_has_lower_rmse_than_the_selected_fit(reference_sweep):
    grid = np.linspace(0.05, 4.95, 100)
    true_effect = vcm.datasets.quadratic_effect(grid)
    stacked_rmse = compute_rmse(reference_sweep.average().curve("x2", grid).estimate, true_effect)
    selected_rmse = compute_rmse(reference_sweep.best().curve("x2", grid).estimate, true_effect)
    assert stacked_rmse < selected_rmse


def test_stacked_prediction_is_a_convex_combination(reference, reference_sweep):
    average = reference_sweep.average()
    assert average.weights.sum() == pytest.approx(1)
    assert (average.weights >= 0).all()
    expected = sum(
        weight * reference_sweep[bin_count].predict(reference[:5]).estimate
        for bin_count, weight in average.weights.items()
    )
    np.testing.assert_allclose(average.predict(reference[:5]).estimate, expected, atol=2e-3)


def test_progress_option_writes_to_stderr(capsys):
    build_model("y ~ x").fit(progress=True)
    assert "Sampling" in capsys.readouterr().err
