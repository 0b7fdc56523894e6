"""Draws of predictions, group effects, outcomes in their original units, and the quantiles of many rows."""

import io

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from helpers import TEXTBOOK_ERRORS, build_model, ignore_noise_warnings, simulate_data
from scipy import sparse, stats
from scipy.signal import lfilter
from scipy.special import expit

import jaxvcm as vcm
from jaxvcm.cli.main import main
from jaxvcm.core.links import LINKS
from jaxvcm.posterior.linear_marginal import LinearMarginal

pytestmark = ignore_noise_warnings  # the plain models omit the simulated curve


def simulate_positive_outcome(row_count=400):
    data = simulate_data(row_count=row_count)
    return data.assign(y=np.exp(data.y))


@pytest.fixture(scope="module")
def group_estimate():
    data = simulate_data()
    data["y"] += np.random.default_rng(1).normal(0, 1, 25)[data.c]
    return build_model("y ~ x + (1 | c)", data=data, **TEXTBOOK_ERRORS).optimize()


@pytest.mark.parametrize("prob", [0.95, 0.5, 0.9999])
@pytest.mark.parametrize(("width", "density"), [(2, 1), (12, 1), (100, 0.05)])
def test_linear_marginal_equals_the_summary_of_all_draws(prob, width, density):
    rng = np.random.default_rng(0)
    coefficients = 100 + rng.standard_t(2, (width + 2, 1000)) * np.geomspace(1e-3, 10, width + 2)[:, None]
    coefficients[-2:] = [coefficients[0], np.zeros(1000)]  # a singular covariance
    matrix = rng.uniform(size=(2500, width + 2)) * (rng.uniform(size=(2500, width + 2)) < density)
    matrix[0] = 0
    draws = matrix @ coefficients + 3
    expected = [draws.mean(axis=1), draws.std(axis=1, ddof=1), *np.quantile(draws, [0.5 - prob / 2, 0.5 + prob / 2], 1)]
    actual = LinearMarginal(sparse.csr_array(matrix), coefficients, 3.0).summarize(prob)
    np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("kind", ["mean", "observation"])
def test_a_row_predicts_the_same_among_many(reference_sweep, kind):
    data = vcm.datasets.quadratic(n=5000, seed=3)
    fit = reference_sweep[5]
    pd.testing.assert_frame_equal(fit.predict(data, kind)[::50], fit.predict(data[::50], kind), rtol=1e-10)


@pytest.mark.parametrize("link", ["log", "logit"])
def test_linear_marginal_applies_a_link_to_every_draw(link):
    rng = np.random.default_rng(0)
    coefficients, matrix, offset = rng.normal(size=(5, 1000)), rng.uniform(size=(1500, 5)), rng.normal(size=1500)
    draws = {"log": np.exp, "logit": expit}[link](matrix @ coefficients + offset[:, None])
    expected = [draws.mean(axis=1), draws.std(axis=1, ddof=1), *np.quantile(draws, [0.05, 0.95], 1)]
    actual = LinearMarginal(sparse.csr_array(matrix), coefficients, offset).summarize(0.9, LINKS[link])
    np.testing.assert_allclose(actual, expected, rtol=1e-9)


def test_repeated_rows_predict_as_they_do_alone():
    estimate = build_model("y ~ x + z", "negative_binomial", simulate_data("negative_binomial")).optimize()
    rows = pd.DataFrame({"x": np.tile([0, 1, 1], 8), "z": np.tile([1, 1, 2, 2], 6)}, index=np.arange(24)[::-1])
    expected = pd.concat([estimate.predict(rows[index : index + 1], "observation") for index in range(6)])
    pd.testing.assert_frame_equal(estimate.predict(rows, "observation")[:6], expected)


def test_binary_observation_has_the_bernoulli_summary():
    estimate = build_model("y ~ x", "bernoulli", simulate_data("bernoulli")).optimize()
    rows = {"x": np.linspace(-60, 60, 31)}
    distribution = stats.bernoulli(estimate.predict(rows).estimate)
    expected = [distribution.mean(), distribution.std(), distribution.ppf(0.025), distribution.ppf(0.975)]
    assert np.ptp(expected[2]) == np.ptp(expected[3]) == 1
    np.testing.assert_allclose(estimate.predict(rows, "observation").T, expected)


def test_draws_are_joint_and_agree_with_the_summary(reference_sweep):
    fit = reference_sweep[5]
    rows = {"x1": [1.5, 1.5, 4.2], "x2": [1, 2, 3]}
    draws = fit.predict_draws(rows)
    assert draws.shape == (6000, 3)
    np.testing.assert_allclose(draws[:, 1] - draws[:, 0], fit.curve_draws("x2", [1.5])[:, 0])
    np.testing.assert_allclose(np.quantile(draws, [0.025, 0.975], axis=0).T, fit.predict(rows)[["lower", "upper"]])
    noise = fit.predict_draws(rows, "observation") - draws
    np.testing.assert_allclose(np.cov(noise.T), fit.summary()["mean"]["sigma"] ** 2 * np.eye(3), atol=0.0007)


def test_draws_of_an_estimate_have_its_covariance():
    data = simulate_data("negative_binomial")
    estimate = build_model("y ~ x + z + t", "negative_binomial", data).optimize(cov="model")
    reference = smf.negativebinomial("y ~ x + z + t", data).fit(disp=False, method="newton")
    columns = reference.model.exog[:3]
    expected = columns @ reference.cov_params().to_numpy()[:4, :4] @ columns.T
    np.testing.assert_allclose(np.cov(np.log(estimate.predict_draws(data[:3])).T), expected, atol=0.06 * expected.max())
    counts = estimate.predict_draws(data[:3], "observation")
    np.testing.assert_array_equal(counts, np.round(counts))
    mean = reference.predict(data[:3])
    np.testing.assert_allclose(counts.var(axis=0), mean + reference.params["alpha"] * mean**2, rtol=0.15)


def test_draws_follow_a_forecast():
    rng = np.random.default_rng(0)
    data = {"day": np.arange(300), "x": rng.normal(size=300), "y": lfilter([1], [1, -0.8], rng.normal(size=300))}
    estimate = vcm.Model("y ~ x", data, correlation="ar1(day)").optimize()
    future = {"day": [300, 340], "x": [0, 0]}
    draws = estimate.predict_draws(future, "observation")
    np.testing.assert_allclose(draws.mean(axis=0), estimate.predict(future).estimate, atol=0.08)
    np.testing.assert_allclose(draws.std(axis=0), [1, 1 / 0.6], rtol=0.15)


def test_each_new_group_has_its_own_effect(group_estimate):
    with pytest.warns(vcm.ModelWarning, match="not fitted"):
        draws = group_estimate.predict_draws({"x": [0, 0, 0], "c": [100, 100, 101]})
    np.testing.assert_array_equal(draws[:, 0], draws[:, 1])
    scale = group_estimate.summary().estimate.filter(like="scale").item()
    assert np.std(draws[:, 0] - draws[:, 2]) == pytest.approx(np.sqrt(2) * scale, rel=0.05)
    with pytest.raises(vcm.DataError, match="groups='exclude'"):
        group_estimate.estimate_effect("x", data={"x": [0], "c": [100]})


def test_excluding_groups_leaves_the_ordinary_columns(group_estimate):
    intercept, slope = group_estimate.summary().estimate[["Intercept", "x"]]
    covariance = group_estimate.get_covariance().loc[["Intercept", "x"], ["Intercept", "x"]].to_numpy()
    assert group_estimate.inputs(groups="exclude") == {"x": "number"}
    for rows in {"x": [0, 2]}, {"x": [0, 2], "c": [3, 100]}:
        prediction = group_estimate.predict(rows, groups="exclude")
        np.testing.assert_allclose(prediction.estimate, [intercept, intercept + 2 * slope])
        np.testing.assert_allclose(prediction.sd**2, [covariance[0, 0], [1, 2] @ covariance @ [1, 2]])
    np.testing.assert_allclose(group_estimate.predict(groups="exclude").estimate, intercept + slope * simulate_data().x)


def test_excluding_groups_keeps_a_factor_that_is_also_a_column():
    data = simulate_data()
    data["y"] += data.x * np.random.default_rng(1).normal(0, 1, 25)[data.c]
    estimate = build_model("y ~ x + C(c) + (0 + x | c)", data=data, **TEXTBOOK_ERRORS).optimize()
    coefficients = estimate.summary().estimate
    actual = estimate.predict({"x": [2], "c": [3]}, groups="exclude").estimate
    np.testing.assert_allclose(actual, coefficients["Intercept"] + coefficients["C(c)[T.3]"] + 2 * coefficients["x"])
    np.testing.assert_allclose(estimate.estimate_effect("x", groups="exclude").estimate, coefficients["x"])


@pytest.mark.parametrize(("outcome", "shift"), [("log(y)", 0), ("log10(y)", 0), ("log1p(y)", 1), ("log2(y + 2)", 2)])
def test_original_units_are_duans_smearing_estimate(outcome, shift):
    data = simulate_positive_outcome()
    estimate = build_model(f"{outcome} ~ x + z", data=data, **TEXTBOOK_ERRORS).optimize()
    reference = smf.ols(f"np.log(y + {shift}) ~ x + z", data).fit()
    means = np.exp(reference.fittedvalues) * np.exp(reference.resid).mean()
    np.testing.assert_allclose(estimate.predict(data, scale="original").estimate, means - shift, rtol=1e-6)
    effect = estimate.estimate_effect("x", scale="original")
    np.testing.assert_allclose(effect.estimate, reference.params.x * means.mean(), rtol=1e-6)
    bounds = reference.get_prediction().conf_int(obs=True)
    observation = estimate.predict(kind="observation", scale="original")
    np.testing.assert_allclose(observation[["lower", "upper"]] + shift, np.exp(bounds), rtol=0.005)
    expected_sd = np.exp(reference.fittedvalues) * np.exp(reference.resid).std(ddof=0)
    np.testing.assert_allclose(observation.sd, expected_sd, rtol=0.04)


@pytest.mark.parametrize("outcome", ["log(y)", "log10(y)"])
def test_ratios_of_a_logged_outcome(outcome):
    data = simulate_positive_outcome()
    estimate = build_model(f"{outcome} ~ vc(x, along=z, bins=1, range=(0, 3))", data=data, **TEXTBOOK_ERRORS).optimize()
    expected = np.exp(smf.ols("np.log(y) ~ x * z", data).fit().t_test("x + 2 * x:z").conf_int())
    for actual in estimate.curve("x", [2], scale="ratio"), estimate.estimate_effect("x", {"z": 2}, scale="ratio"):
        np.testing.assert_allclose(actual[["lower", "upper"]], expected, rtol=1e-6)
    assert " ".join(estimate.plot("x", scale="ratio").get_ylabel().split()) == "Ratio of y for x"


def test_retransformation_follows_the_dispersion_and_skewed_noise():
    rng = np.random.default_rng(0)
    treated = rng.binomial(1, 0.5, 20_000)
    sd = 0.5 + 0.5 * treated
    data = {"d": treated, "y": np.exp(1 + sd * (1 - rng.exponential(size=20_000)))}
    estimate = vcm.Model("log(y) ~ d", data).optimize()
    expected = np.exp(1 + np.array([0.5, 1])) / [1.5, 2]  # normal theory would give 3.08 and 4.48
    np.testing.assert_allclose(estimate.predict({"d": [0, 1]}, scale="original").estimate, expected, rtol=0.02)
    np.testing.assert_allclose(estimate.estimate_effect("d", scale="original").estimate, np.diff(expected), atol=0.06)
    draws = estimate.predict_draws({"d": [0, 1]}, scale="original")
    effect = estimate.estimate_effect("d", scale="ratio")
    np.testing.assert_allclose(effect.estimate, expected[1] / expected[0], rtol=0.02)
    np.testing.assert_allclose(effect.sd, np.std(draws[:, 1] / draws[:, 0]), rtol=0.05)


def test_retransformation_without_rows_assumes_normal_noise(tmp_path):
    data = simulate_positive_outcome()
    estimate = build_model("log(y) ~ x + z", data=data, **TEXTBOOK_ERRORS).optimize()
    estimate.save(tmp_path / "result.nc", include_data=False)
    with pytest.warns(vcm.ModelWarning, match="assumes normal noise"):
        actual = vcm.load(tmp_path / "result.nc").predict(data, scale="original").estimate
    reference = smf.ols("np.log(y) ~ x + z", data).fit()
    np.testing.assert_allclose(actual, np.exp(reference.fittedvalues + reference.scale / 2), rtol=0.002)


def test_invalid_scales_are_refused(group_estimate):
    with pytest.raises(vcm.DataError, match="undoes the logarithm"):
        group_estimate.predict(scale="original")
    with pytest.raises(vcm.DataError, match="groups='none' is not known"):
        group_estimate.predict(groups="none")
    estimate = build_model("log1p(y) ~ x + z", data=simulate_positive_outcome(), **TEXTBOOK_ERRORS).optimize()
    with pytest.raises(vcm.DataError, match="use kind='mean'"):
        estimate.predict(kind="link", scale="original")
    with pytest.raises(vcm.DataError, match="not a ratio of y"):
        estimate.estimate_effect("x", scale="ratio")


def test_command_excludes_groups(group_estimate, tmp_path, capsys):
    group_estimate.save(tmp_path / "result.nc")
    (tmp_path / "new.csv").write_text("x\n0.5\n2\n")
    assert main(["predict", str(tmp_path / "result.nc"), str(tmp_path / "new.csv"), "--groups", "exclude"]) == 0
    expected = group_estimate.predict({"x": [0.5, 2]}, groups="exclude").estimate
    np.testing.assert_allclose(pd.read_csv(io.StringIO(capsys.readouterr().out)).estimate, expected)
