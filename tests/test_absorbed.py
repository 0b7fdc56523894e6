"""Absorbed fixed effects, against regressions on dummy columns."""

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from helpers import build_segment_columns, compute_rmse
from scipy.signal import lfilter

import jaxvcm as vcm
from jaxvcm import core
from jaxvcm.design.formula.terms import find_used_columns
from jaxvcm.linalg import factors

EDGES = np.linspace(0, 1, 3)
BINNED = "vc(x, along=z, bins=2, range=(0, 1))"
BIN_NAMES = ["x.level[1]", "x.level[2]", "x.slope[1]", "x.slope[2]"]
TEXTBOOK = {"dispersion": "none", "correlation": "none"}
pytestmark = pytest.mark.filterwarnings("ignore:::statsmodels")


def simulate_panel(firm_count=40, year_count=8, seed=0, rho=0.0, kept_fraction=0.85):
    """The firms' effects are correlated with x. `size` and `industry` are constant within firms."""
    rng = np.random.default_rng(seed)
    firm, year = np.divmod(np.arange(firm_count * year_count), year_count)
    effect = rng.normal(size=firm_count)[firm]
    noise, x = lfilter([1], [1, -rho], rng.normal(size=(2, firm_count, year_count))).reshape(2, -1)
    data = pd.DataFrame({"firm": firm, "year": year, "industry": firm % 5, "x": x + effect})
    data = data.assign(z=rng.uniform(size=len(firm)), size=rng.uniform(size=firm_count)[firm])
    predictor = np.sin(3 * data.z) * data.x + effect + np.cos(year)
    data = data.assign(y=predictor + noise, count=rng.poisson(np.exp(1 + predictor / 3)))
    return data.assign(w=rng.integers(1, 4, len(firm)))[rng.uniform(size=len(firm)) < kept_fraction]


DATA = simulate_panel()


def build_dummy_design(data):
    """Return full-rank columns, of which the first four are those of `BIN_NAMES`."""
    main_effect = build_segment_columns(data.z, np.ones(len(data)), EDGES)
    dummies = [pd.get_dummies(data[name], drop_first=True) for name in ("firm", "year")]
    return np.column_stack([build_segment_columns(data.z, data.x, EDGES), main_effect, *dummies]).astype(float)


def assert_equal_bins(estimate, expected, rtol=1e-6):
    summary = estimate.summary().loc[BIN_NAMES]
    np.testing.assert_allclose(summary.estimate, np.asarray(expected.params)[:4], rtol=1e-6)
    np.testing.assert_allclose(summary.se, np.asarray(expected.bse)[:4], rtol=rtol)


@pytest.mark.parametrize("absorbed", ["firm + year", "industry + year + firm", "year + firm^industry"])
def test_gaussian_estimate_equals_least_squares_on_dummies(absorbed):
    estimate = vcm.Model(f"y ~ {BINNED} | {absorbed}", DATA).optimize(cov="model")
    expected = sm.OLS(DATA.y, build_dummy_design(DATA)).fit()
    assert_equal_bins(estimate, expected)
    np.testing.assert_allclose(estimate.summary().p_value[BIN_NAMES], expected.pvalues.iloc[:4], rtol=1e-4)
    assert estimate.log_likelihood == pytest.approx(expected.llf)
    assert estimate.aic == pytest.approx(expected.aic + 2)
    assert "Intercept" not in estimate.summary().index
    np.testing.assert_allclose(estimate.residuals(), expected.resid, atol=1e-8)
    prediction = estimate.predict(DATA)
    np.testing.assert_allclose(prediction.estimate, expected.fittedvalues, atol=1e-8)
    np.testing.assert_allclose(prediction.sd, expected.get_prediction().se_mean, rtol=0.03)


def test_poisson_estimate_equals_the_glm_on_dummies():
    model = vcm.Model(f"count ~ {BINNED} | firm + year", DATA, family="poisson", offset="size", weights="w", **TEXTBOOK)
    estimate = model.optimize()
    family = sm.families.Poisson()
    expected = sm.GLM(DATA["count"], build_dummy_design(DATA), family, offset=DATA["size"], freq_weights=DATA.w)
    expected = expected.fit(tol=1e-13)
    assert_equal_bins(estimate, expected, rtol=1e-5)
    assert estimate.log_likelihood == pytest.approx(expected.llf)
    np.testing.assert_allclose(estimate.predict(DATA).estimate, expected.fittedvalues, rtol=1e-6)
    draws = model.fit(method="laplace", chains=1).summary().loc[BIN_NAMES]
    np.testing.assert_allclose((draws["mean"] - expected.params.values[:4]) / draws.sd, 0, atol=0.15)
    np.testing.assert_allclose(draws.sd, expected.bse.values[:4], rtol=0.1)


def test_clustered_errors_count_only_the_effects_that_cross_clusters():
    model = vcm.Model(f"y ~ {BINNED} | firm + year", DATA, weights="w", weight_type="sampling", cluster="firm")
    columns = build_dummy_design(DATA)
    expected = sm.WLS(DATA.y, columns, DATA.w).fit(cov_type="cluster", cov_kwds={"groups": DATA.firm})
    # statsmodels counts the firms' dummies in its correction (n - 1) / (n - k), and fixest does not.
    residual_count = len(DATA) - columns.shape[1]
    ratio = np.sqrt(residual_count / (residual_count + DATA.firm.nunique() - 1))
    np.testing.assert_allclose(model.optimize(cov="CR1").summary().se[BIN_NAMES], ratio * expected.bse.iloc[:4])


@pytest.mark.parametrize(("cov", "cov_type"), [("HC1", "HC1"), ("robust", "HC3")])
def test_robust_errors_allow_for_the_effects(cov, cov_type):
    data = simulate_panel(kept_fraction=1)
    estimate = vcm.Model(f"y ~ {BINNED} | firm + year", data, **TEXTBOOK).optimize(cov=cov)
    assert_equal_bins(estimate, sm.OLS(data.y, build_dummy_design(data)).fit(cov_type=cov_type))


def test_two_way_clusters_equal_the_formula_on_demeaned_columns():
    estimate = vcm.Model("y ~ x | firm + year", DATA, cluster=["firm", "year"], **TEXTBOOK).optimize(cov="CR1")
    x = smf.ols("x ~ C(firm) + C(year)", DATA).fit().resid
    scores = x * smf.ols("y ~ x + C(firm) + C(year)", DATA).fit().resid
    meat = sum((scores.groupby(DATA[name]).sum() ** 2).sum() for name in ("firm", "year")) - scores @ scores
    correction = 8 / 7 * (len(DATA) - 1) / (len(DATA) - 2)
    assert estimate.summary().se["x"] == pytest.approx(np.sqrt(correction * meat) / (x @ x))


@pytest.mark.parametrize("max_factorized_levels", [0, 1000])
def test_factor_solver_finds_the_projection_and_rank_of_disconnected_factors(max_factorized_levels, monkeypatch):
    monkeypatch.setattr(factors, "MAX_FACTORIZED_LEVELS", max_factorized_levels)
    rng = np.random.default_rng(0)
    worker = np.arange(300) % 100
    level_indices = [worker, worker % 2 * 20 + rng.integers(20, size=300), rng.integers(4, size=300)]
    weights = rng.uniform(1, 3, 300)
    values = rng.normal(size=(300, 3))
    solver = factors.FactorSolver(level_indices, [100, 40, 4], weights)
    dummies = np.hstack([pd.get_dummies(level_index) for level_index in level_indices]).astype(float)
    root = np.sqrt(weights)[:, None]
    expected = dummies @ np.linalg.lstsq(root * dummies, root * values)[0]
    np.testing.assert_allclose(dummies @ solver.solve(solver.indicators.T @ values), expected, atol=1e-8)
    assert solver.rank == np.linalg.matrix_rank(dummies) == 141


def test_singletons_and_groups_of_zeros_are_dropped_and_counted():
    # Removing the singleton of firm 101 leaves the one of year 50.
    extra = pd.DataFrame({"firm": [101, 0, 102, 102, 102], "year": [50, 50, 0, 1, 2], "count": [2, 3, 0, 0, 0]})
    data = pd.concat([DATA, extra.assign(x=[0.1, 0.2, 0.3, 0.4, 0.5])], ignore_index=True)
    model = vcm.Model("count ~ x | firm + year", data, family="poisson", **TEXTBOOK)
    estimate = model.optimize()
    for text in str(model), str(estimate):
        assert "Dropped rows: 2 singletons, 3 in groups of zeros" in text
    expected = smf.poisson("count ~ x + C(firm) + C(year)", DATA).fit(disp=False)
    assert estimate.summary().estimate["x"] == pytest.approx(expected.params["x"])
    with pytest.warns(vcm.ModelWarning, match="predicted as NaN"):
        assert estimate.predict(data).estimate.isna().tolist() == [False] * len(DATA) + [True] * 5


def test_levels_that_no_rows_connect_are_not_predicted():
    data = DATA.assign(year=DATA.year + 10 * (DATA.firm % 2))
    estimate = vcm.Model("y ~ x | firm + year", data).optimize(cov="model")
    years = pd.get_dummies(data.year).drop(columns=[0, 10])
    expected = sm.OLS(data.y, np.column_stack([data.x, pd.get_dummies(data.firm), years]).astype(float)).fit()
    assert estimate.summary().se["x"] == pytest.approx(expected.bse.iloc[0])
    with pytest.warns(vcm.ModelWarning, match="1 rows combine absorbed levels"):
        prediction = estimate.predict({"x": [0, 0], "firm": [0, 0], "year": [1, 11]})
    assert prediction.estimate.isna().tolist() == [False, True]


def test_absorbed_terms_are_left_out_and_named():
    model = vcm.Model("y ~ vc(x, along=size, bins=1) | firm", DATA)
    assert "Left out as absorbed: s(size)" in str(model)
    expected = smf.ols("y ~ x + x:size + C(firm)", DATA).fit()
    summary = model.optimize(cov="model").summary()
    np.testing.assert_allclose(
        summary.loc["x.slope[1]", ["estimate", "se"]], [expected.params["x:size"], expected.bse["x:size"]]
    )
    with pytest.warns(vcm.ModelWarning, match=r"absorb size, I\(x \+ year\)"):
        model = vcm.Model("y ~ x + size + I(x + year) | firm + year", DATA)
    assert model.optimize(cov="model").summary().index.tolist() == ["x", "sigma"]


def test_curve_whose_mean_is_absorbed_has_the_contrasts_of_an_event_study():
    data = DATA.assign(treated=DATA.firm % 2 * 1.0)
    with pytest.warns(vcm.ModelWarning, match="absorb the mean of treated"):
        model = vcm.Model("y ~ vc(treated, along=year, basis='step', bins=8) | firm + year", data)
    contrast = model.optimize(cov="model").contrast("treated", 0, 5)
    periods = " + ".join(f"I(treated * (year == {year}))" for year in range(1, 8))
    expected = smf.ols(f"y ~ {periods} + C(firm) + C(year)", data).fit()
    name = "I(treated * (year == 5))"
    np.testing.assert_allclose(contrast[["estimate", "sd"]], [expected.params[name], expected.bse[name]])


def test_main_effect_with_an_absorbed_trend_leaves_the_coefficient_identified():
    data = DATA.assign(age=DATA.year + 10 * DATA["size"])
    estimate = vcm.Model("y ~ vc(x, along=age, bins=2, range=(0, 18)) | firm + year", data).optimize(cov="model")
    columns = [build_segment_columns(data.age, x, 18 * EDGES) for x in (data.x, np.ones(len(data)))]
    dummies = [pd.get_dummies(data.firm), pd.get_dummies(data.year, drop_first=True)]
    columns = np.column_stack([columns[0], columns[1][:, 1::2], *dummies]).astype(float)
    assert_equal_bins(estimate, sm.OLS(data.y, columns).fit())


def test_automatic_errors_cluster_only_under_serial_correlation():
    def find_clusters(rho, seed):
        return vcm.Model(f"y ~ {BINNED} | firm + year", simulate_panel(rho=rho, seed=seed)).optimize().record.errors

    assert sum(bool(find_clusters(0.0, seed).options.cluster) for seed in range(20)) <= 1  # the rate is 1.5%
    errors = find_clusters(0.7, 0)
    assert (errors.options.cluster, errors.covariance_kind) == (("firm",), "CR2")
    assert "cluster chosen from the data" in errors.describe()


def test_posterior_and_sweep_agree_with_dummies(tmp_path):
    model = vcm.Model(f"y ~ {BINNED} | firm + year", DATA, **TEXTBOOK)
    sweep = model.sweep([1, 2, 12], chains=2)
    assert sweep.best().bins == 2
    expected = sm.OLS(DATA.y, build_dummy_design(DATA)).fit()
    summary = sweep[2].summary()
    np.testing.assert_allclose(
        (summary["mean"][BIN_NAMES] - expected.params.values[:4]) / summary.sd[BIN_NAMES], 0, atol=0.1
    )
    np.testing.assert_allclose(summary.sd[BIN_NAMES], expected.bse.values[:4], rtol=0.06)
    assert summary["mean"]["sigma"] == pytest.approx(np.sqrt(expected.scale), rel=0.01)
    assert sweep[2].waic().p_eff == pytest.approx(expected.df_model + 2, rel=0.03)
    for include_data in True, False:
        sweep.save(tmp_path / "sweep.nc", include_data)
        pd.testing.assert_frame_equal(vcm.load(tmp_path / "sweep.nc").predict(DATA), sweep.predict(DATA))


def test_smooth_curve_is_recovered_under_clusters():
    data = simulate_panel(150)
    estimate = vcm.Model("y ~ vc(x, along=z, smooth='rw2') | firm + year", data, cluster="firm").optimize()
    curve = estimate.curve("x")
    assert compute_rmse(curve.estimate, np.sin(3 * curve.z)) < 0.07
    assert estimate.summary().estimate["sigma"] == pytest.approx(1, abs=0.06)


def test_unequal_sampling_weights_temper_the_effects_with_the_rows():
    data = simulate_panel(300, 3, kept_fraction=1).assign(w=lambda data: np.where(data.firm % 5, 1.0, 100.0))
    model = vcm.Model("y ~ vc(x, along=z, smooth='rw2') | firm", data, weights="w", weight_type="sampling")
    expected_sigma = np.sqrt(1 + np.cos([0, 1, 2]).var(ddof=1))  # the years' effects are left in the noise
    assert model.optimize().summary().estimate["sigma"] == pytest.approx(expected_sigma, rel=0.15)


def test_mode_of_the_public_problem_has_the_residual_variance(float64):
    problem = vcm.Model("y ~ x | firm + year", DATA, **TEXTBOOK).problem()
    mode = jax.device_get(core.mode(problem))
    expected = smf.ols("y ~ x + C(firm) + C(year)", DATA).fit()
    assert core.coefficients(problem, mode)["x"] == pytest.approx(expected.params["x"], rel=1e-4)
    assert mode["sigma"] == pytest.approx(np.sqrt(expected.scale), rel=0.01)


def test_absorbed_columns_are_read_from_files_and_excluded_from_the_dot():
    assert find_used_columns("y ~ x | firm + industry^year").names == ["y", "x", "firm", "industry", "year"]
    assert list(vcm.Model("y ~ . | firm", DATA[["y", "x", "firm"]]).design.structure.reported_maps) == ["x"]


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("I(y > 0) ~ x | firm", {"family": "bernoulli"}, r"'gaussian' or 'poisson'.*\(1 \| firm\)"),
        ("y ~ x | firm", {"correlation": "ar1(year, groups=firm)"}, "absorbed effects.*cluster="),
        ("y ~ x", {"dispersion": "x | firm"}, "cannot have absorbed effects"),
        ("y ~ size | firm", {}, r"absorb every term \(size\)"),
        ("y ~ x | firm:year", {}, "fit every row exactly"),
        ("y ~ x + I(2 * x) | firm", {}, "collinear"),
    ],
)
def test_unsupported_models_are_refused(formula, options, message):
    with pytest.raises((vcm.DataError, vcm.FormulaError), match=message):
        vcm.Model(formula, DATA, **options)


def test_excluded_effects_are_the_average_ones_and_need_no_columns():
    estimate = vcm.Model("y ~ x | firm + year", DATA, **TEXTBOOK).optimize()
    expected = DATA.y.mean() + estimate.summary().estimate["x"] * (DATA.x - DATA.x.mean())
    assert estimate.inputs(groups="exclude") == {"x": "number"}
    for data in None, DATA[["x"]], DATA.assign(firm=-1):
        np.testing.assert_allclose(estimate.predict(data, groups="exclude").estimate, expected, atol=1e-6)


def test_counts_of_a_new_level_are_nan():
    estimate = vcm.Model("count ~ x | firm", DATA, family="poisson", **TEXTBOOK).optimize()
    rows = DATA.head(2).assign(firm=[-1, 0])
    with pytest.warns(vcm.ModelWarning, match="no fixed effect"):
        table = estimate.predict(rows, kind="observation")
    with pytest.warns(vcm.ModelWarning, match="no fixed effect"):
        draws = estimate.predict_draws(rows, kind="observation")
    assert (np.isnan(np.vstack([table.T, draws])) == [True, False]).all()


def test_effect_of_an_absorbed_factor_is_refused():
    estimate = vcm.Model("y ~ x | firm + year", DATA, **TEXTBOOK).optimize()
    with pytest.raises(vcm.DataError, match="absorbed, so the effect of 'year' has no standard error"):
        estimate.estimate_effect("year", values=(0, 1))


def test_effect_without_its_absorbed_main_effect_warns():
    estimate = vcm.Model("y ~ vc(x, along=size, bins=1) | firm", DATA, **TEXTBOOK).optimize()
    with pytest.warns(vcm.ModelWarning, match="'size' is constant within the levels"):
        estimate.estimate_effect("size")


@pytest.mark.filterwarnings("ignore:Unequal variance")
def test_remedy_for_autocorrelation_is_an_option_that_absorbed_effects_accept():
    data = simulate_panel(year_count=20, rho=0.8, kept_fraction=1)
    with pytest.warns(vcm.ModelWarning, match="Autocorrelation.*cluster="):
        vcm.Model("y ~ x | firm + year", data, **TEXTBOOK).optimize()
