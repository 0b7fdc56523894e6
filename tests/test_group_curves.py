"""A pooled curve for each group, and joint tests of the fixed curves of a factor's levels."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from helpers import assert_nominal_test_size, compute_rmse, simulate_data

import jaxvcm as vcm
from jaxvcm.linalg.products import to_dense

GROUP_COUNT = 40
POINTS = np.linspace(0.05, 0.95, 7)
TEXTBOOK = {"dispersion": "none", "correlation": "none"}
FORMULA = "y ~ vc(x, along=z, groups=g, bins=6, smooth='rw2', intercept=False)"
LOADING_SDS = np.array([0.5, 0.8, 0.4, 0.2, 0.1])
LOADINGS = np.random.default_rng(1).normal(size=(5, GROUP_COUNT)) * LOADING_SDS[:, None]


def compute_true_curve(group, z):
    shape = sum(LOADINGS[order, group] * np.cos(order * np.pi * z) for order in (2, 3, 4))
    return np.sin(3 * z) + LOADINGS[0, group] + LOADINGS[1, group] * (z - 0.5) + shape


def simulate_groups(row_count=12):
    rng = np.random.default_rng(0)
    g = np.repeat(np.arange(GROUP_COUNT), row_count)
    data = pd.DataFrame({"g": g, "x": rng.normal(size=len(g)), "z": rng.uniform(size=len(g))})
    return data.assign(y=compute_true_curve(g, data.z) * data.x + 0.4 * rng.normal(size=len(g)))


DATA = simulate_groups()


def build_true_functions(z):
    return np.column_stack([np.ones(len(z)), z - 0.5, *(np.cos(order * np.pi * z) for order in (2, 3, 4))])


def compute_oracle_posterior(group):
    """Return the mean and covariance of a group's loadings, given the true population curve and variances."""
    x, z, y = DATA.loc[DATA.g == group, ["x", "z", "y"]].to_numpy().T
    columns = x[:, None] * build_true_functions(z) / 0.4
    covariance = np.linalg.inv(columns.T @ columns + np.diag(LOADING_SDS**-2))
    return covariance @ columns.T @ (y - np.sin(3 * z) * x) / 0.4, covariance


@pytest.fixture(scope="module")
def estimate():
    return vcm.Model(FORMULA, DATA, **TEXTBOOK).optimize()


def test_curves_of_groups_are_recovered_with_calibrated_bands(estimate):
    curves = pd.concat([estimate.curve(f"x[g={group}]", at=POINTS) for group in range(GROUP_COUNT)])
    truth = compute_true_curve(np.repeat(np.arange(GROUP_COUNT), len(POINTS)), curves.z)
    population = estimate.curve("x", at=POINTS)
    means, covariances = map(np.array, zip(*map(compute_oracle_posterior, range(GROUP_COUNT))))
    functions = build_true_functions(POINTS)
    oracle = np.ravel(np.sin(3 * POINTS) + means @ functions.T)
    assert compute_rmse(curves.estimate, truth) / compute_rmse(oracle, truth) == pytest.approx(1.05, abs=0.1)
    assert np.mean((curves.lower < truth) & (truth < curves.upper)) == pytest.approx(0.95, abs=0.035)
    # Generalized least squares for the mean of the loadings, under the true variances.
    precision = np.diag(LOADING_SDS**-2)
    covariance = np.linalg.inv(np.sum(precision - precision @ covariances @ precision, axis=0))
    np.testing.assert_allclose(population.sd, np.sqrt(np.vecdot(functions @ covariance, functions)), rtol=0.2)
    assert estimate.test("x|g").p_value < 1e-20


def test_predictions_follow_the_curve_of_the_group(estimate, tmp_path):
    estimate.save(tmp_path / "estimate.nc", include_data=False)
    loaded = vcm.load(tmp_path / "estimate.nc")
    rows = pd.DataFrame({"z": POINTS, "g": 7})
    slope = loaded.predict(rows.assign(x=1.0)).estimate - loaded.predict(rows.assign(x=0.0)).estimate
    np.testing.assert_allclose(slope, estimate.curve("x[g=7]", at=POINTS).estimate)
    with pytest.warns(vcm.ModelWarning, match="not fitted"):
        new_group = loaded.predict(rows.assign(x=1.0, g=-1))
    spread = compute_true_curve(np.arange(GROUP_COUNT)[:, None], POINTS).std(axis=0)
    assert new_group.sd.mean() == pytest.approx(spread.mean(), rel=0.15)


def test_plot_draws_each_group_about_the_population(estimate):
    lines = [line for line in estimate.plot("x|g").get_lines() if len(line.get_xdata()) > 2]
    assert len(lines) == GROUP_COUNT + 1
    np.testing.assert_allclose(lines[3].get_ydata(), estimate.curve("x[g=3]", at=lines[3].get_xdata()).estimate)
    np.testing.assert_allclose(lines[-1].get_ydata(), estimate.curve("x", at=lines[-1].get_xdata()).estimate)


def test_unknown_or_tested_group_is_refused(estimate):
    with pytest.raises(vcm.DataError, match="has no group '99'"):
        estimate.curve("x[g=99]")
    with pytest.raises(vcm.DataError, match=r"test\('x\|g'\)"):
        estimate.test("x[g=3]")


@pytest.mark.parametrize(
    ("terms", "expected"),
    [
        ("vc(x, along=z, groups=g)", ["x", "s(z)", "x|g", "s(z)|g"]),
        ("vc(x, along=z, groups=g) + (1 | g)", ["x", "s(z)", "s(C(g))", "x|g"]),
        ("z + vc(x, along=z, groups=g, basis='cyclic', range=(0, 1))", ["x", "x|g", "s(z)|g"]),
        ("s(z, groups=g)", ["s(z)", "s(z)|g"]),
    ],
)
def test_groups_get_a_main_effect_and_a_block_diagonal_gram(terms, expected):
    design = vcm.Model(f"y ~ {terms}", DATA).design
    assert [term.name for term in design.spec.terms] == expected
    assert design.spec.block_diagonal_term_count
    matrix = to_dense(design.build_design_matrix(), design.spec.coefficient_count)
    np.testing.assert_allclose(design.gram.matvec(np.eye(matrix.shape[1])), matrix.T @ matrix, atol=1e-9)


@pytest.mark.parametrize(("null", "reduced"), [("zero", "z"), ("constant", "z + x:g")])
def test_joint_test_of_a_factor_equals_the_f_test(null, reduced):
    data = simulate_data(effect=lambda z: 0.08 * z)
    estimate = vcm.Model("y ~ z + vc(x:g, along=z, bins=1)", data, **TEXTBOOK).optimize()
    full = smf.ols("y ~ z + x:g + x:g:z", data).fit()
    statistic, p_value, df = full.compare_f_test(smf.ols(f"y ~ {reduced}", data).fit())
    result = estimate.test("x:g", null=null)
    assert (result.term, result.df) == ("x:g", pytest.approx(df))
    assert result.statistic == pytest.approx(df * statistic, rel=1e-3)
    assert result.p_value == pytest.approx(p_value, rel=1e-2)


@pytest.mark.filterwarnings("ignore:(Curved main effect|Unequal variance|Autocorrelation)")
def test_joint_test_of_linearity_has_its_nominal_size():
    p_values = [
        vcm.Model("y ~ z + vc(x:g, along=z, bins=2)", simulate_data(seed=seed, effect=lambda z: z), **TEXTBOOK)
        .optimize()
        .test("x:g", null="linear")
        .p_value
        for seed in range(60)
    ]
    assert_nominal_test_size(np.array(p_values))


def test_scales_near_zero_leave_the_intervals_near_normal():
    rng = np.random.default_rng(3)
    data = DATA.assign(y=DATA.x + rng.normal(size=len(DATA)))
    estimate = vcm.Model(FORMULA, data, **TEXTBOOK).optimize()
    for table in estimate.curve("x"), estimate.predict():
        multiplier = (table.upper - table.estimate) / table.sd
        assert 1.95 < multiplier.min() <= multiplier.max() < 3.3


def test_groups_that_differ_only_in_level_are_detected_under_the_name_of_a_factor():
    rng = np.random.default_rng(0)
    group = np.repeat(np.arange(40), 30)
    is_treated = rng.uniform(size=len(group)) < 0.5
    y = 0.35 * rng.normal(size=40)[group] * (is_treated - 0.5) + rng.normal(size=len(group))
    data = {"g": group, "arm": np.where(is_treated, "b", "a"), "z": rng.uniform(size=len(group)), "y": y}
    model = vcm.Model("y ~ vc(arm, along=z, groups=g, bins=1)", data, dispersion="none", correlation="none")
    result = model.optimize().test("arm|g")
    assert result.df < 160  # equal weights on the 320 coefficients would give over 300
    assert result.p_value < 0.05
