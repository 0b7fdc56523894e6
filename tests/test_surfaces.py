"""Surfaces: bases against SciPy and statsmodels, the prior's limits, tests, maps, saving and the command line."""

import pickle

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from helpers import assert_nominal_test_size, compute_rmse
from matplotlib import pyplot
from scipy.interpolate import BSpline

import jaxvcm as vcm
from jaxvcm.cli.main import main
from jaxvcm.inference.laplace.initialization import find_posterior_mode
from jaxvcm.inference.targets.partition import MAX_SPLIT_SET_SIZE, partition_innovations
from jaxvcm.linalg.gram import compute_gram
from jaxvcm.linalg.products import to_dense

FORMULA = "y ~ vc(x, along=(u, v))"
PLANE_FORMULA = "y ~ vc(x, along=(u, v), bins=2, range=((0, 1), (0, 1)))"
TEXTBOOK_ERRORS = {"dispersion": "none", "correlation": "none"}
POINTS = pd.DataFrame({"u": [0.1, 0.4, 0.8, 0.7], "v": [0.2, 0.9, 0.3, 0.6]})


def compute_effect(u, v):
    return np.sin(3 * u) * np.cos(3 * v)


def simulate_surface_data(effect=compute_effect, row_count=800, seed=0):
    rng = np.random.default_rng(seed)
    u, v = rng.uniform(size=(2, row_count))
    x = rng.normal(1, 1, row_count)
    return pd.DataFrame({"y": u * v + effect(u, v) * x + rng.normal(0, 0.3, row_count), "x": x, "u": u, "v": v})


def build_plane_columns(data):
    """Return 1, u and v within each of 2 x 2 cells."""
    cells = np.eye(4)[2 * (data.u > 0.5) + (data.v > 0.5)]
    return np.hstack([cells, cells * data[["u"]].to_numpy(), cells * data[["v"]].to_numpy()])


def fit_least_squares(data, effect_columns):
    return sm.OLS(data.y, np.hstack([effect_columns * data[["x"]].to_numpy(), build_plane_columns(data)])).fit()


@pytest.fixture(scope="module")
def data():
    return simulate_surface_data()


@pytest.fixture(scope="module")
def estimate(data):
    return vcm.Model(FORMULA, data).optimize()


@pytest.fixture(scope="module")
def planes(data):
    return vcm.Model(PLANE_FORMULA, data, **TEXTBOOK_ERRORS).optimize()


def test_planes_equal_least_squares(data, planes):
    expected = fit_least_squares(data, build_plane_columns(data))
    contrasts = expected.t_test(np.pad(build_plane_columns(POINTS), ((0, 0), (0, 12))))
    curve = planes.curve("x", at=POINTS)
    np.testing.assert_allclose(curve.estimate, contrasts.effect, rtol=1e-6)
    np.testing.assert_allclose(curve.sd, contrasts.sd, rtol=1e-4)
    assert planes.summary().estimate["x.slope_v[2,1]"] == pytest.approx(expected.params.iloc[10], rel=1e-6)
    slope = planes.curve("x", at={"u": 0.8, "v": 0.3}, derivative=(1, 0))
    assert slope.estimate.item() == pytest.approx(expected.params.iloc[6], rel=1e-5)


@pytest.mark.parametrize(
    ("options", "build_null_columns"),
    [
        ({"null": "constant"}, lambda u, v: [u**0]),
        ({"null": "linear"}, lambda u, v: [u**0, u, v]),
        ({"along": "u"}, lambda u, v: [u**0, v, v > 0.5, v * (v > 0.5)]),
        ({"along": "v"}, lambda u, v: [u**0, u, u > 0.5, u * (u > 0.5)]),
    ],
)
def test_tests_of_planes_equal_f_tests(options, build_null_columns):
    data = simulate_surface_data(lambda u, v: 0.1 * u * v)
    full = fit_least_squares(data, build_plane_columns(data))
    reduced = fit_least_squares(data, np.column_stack(build_null_columns(data.u, data.v)))
    _, expected_p_value, expected_df = full.compare_f_test(reduced)
    result = vcm.Model(PLANE_FORMULA, data, **TEXTBOOK_ERRORS).optimize().test("x", **options)
    assert result.df == pytest.approx(expected_df)
    assert result.p_value == pytest.approx(expected_p_value, rel=1e-3)


def test_unpenalized_tensor_product_equals_least_squares(data):
    data = data.assign(y=data.y - compute_effect(data.u, data.v) * data.x)
    formula = "y ~ s(u, v, bins=(3, 2), basis='cubic', smooth='none', range=((0, 1), (0, 1)))"
    first, second = (
        BSpline.design_matrix(data[name], np.arange(-3, count + 4) / count, 3).toarray()
        for name, count in (("u", 3), ("v", 2))
    )
    expected = sm.OLS(data.y, (first[:, :, None] * second[:, None]).reshape(len(data), -1)).fit()
    actual = vcm.Model(formula, data, **TEXTBOOK_ERRORS).optimize().predict()
    np.testing.assert_allclose(actual.estimate, expected.fittedvalues, atol=1e-6)


@pytest.mark.parametrize("is_weighted", [False, True])
def test_cross_products_by_cell_equal_the_dense_ones(data, is_weighted):
    design = vcm.Model(f"{FORMULA} + s(x, u) + I(x**3)", data).design
    rows, sizes = design.build_design_matrix(), design.spec.block_sizes
    weights = data.v.to_numpy() if is_weighted else 2.0
    matrix = to_dense(rows, sum(sizes))
    np.testing.assert_allclose(compute_gram(rows, weights, sizes, 0).dense, (matrix.T * weights) @ matrix, atol=1e-9)


def test_recovers_a_smooth_surface(data, estimate):
    curve = estimate.curve("x", at=data)
    truth = compute_effect(data.u, data.v)
    assert curve.columns.tolist() == ["u", "v", "estimate", "sd", "lower", "upper"]
    assert compute_rmse(curve.estimate, truth) == pytest.approx(0.035, abs=0.02)
    assert np.mean((curve.lower < truth) & (truth < curve.upper)) > 0.9
    assert (estimate.terms().filter(like="p_").loc["x"] < 1e-10).all()
    assert estimate.check().ok


def test_results_agree_with_each_other(estimate):
    curve = estimate.curve("x", at=POINTS)
    difference = estimate.predict(POINTS.assign(x=1)).estimate - estimate.predict(POINTS.assign(x=0)).estimate
    np.testing.assert_allclose(difference, curve.estimate, atol=1e-9)
    np.testing.assert_allclose(estimate.estimate_effect("x", at=POINTS).estimate, curve.estimate, atol=1e-6)
    pd.testing.assert_frame_equal(estimate.curve("x", at=POINTS.to_numpy()), curve)
    contrast = estimate.contrast("x", (0.1, 0.2), {"v": 0.9, "u": 0.4})
    assert contrast["estimate"] == pytest.approx(curve.estimate[1] - curve.estimate[0])
    assert (estimate.curve("x", at=POINTS, band="simultaneous").upper > curve.upper).all()
    assert len(estimate.curve("s(u,v)")) == 40 * 40


def test_shrinks_toward_a_curve_in_one_modifier():
    data = simulate_surface_data(lambda u, v: np.sin(6 * u))
    estimate = vcm.Model(FORMULA, data).optimize()
    scales = estimate.summary().estimate
    assert scales["x.length_scale[v]"] > 5 * scales["x.length_scale[u]"]
    assert estimate.terms().edf["x"] == pytest.approx(8, abs=3)
    assert estimate.test("x", along="u").p_value < 1e-10
    assert estimate.test("x", along="v").p_value > 0.05


@pytest.mark.parametrize(("effect", "max_edf"), [(lambda u, v: u - v, 7), (lambda u, v: 1, 4)])
def test_shrinks_toward_a_plane_and_a_constant(effect, max_edf):
    assert vcm.Model(FORMULA, simulate_surface_data(effect)).optimize().terms().edf["x"] < max_edf


def test_the_scale_is_the_prior_root_mean_square(data):
    block = vcm.Model(FORMULA, data).design.prior.blocks[1]
    values = {"x.scale": 0.7, "x.length_scale[u]": 0.05, "x.length_scale[v]": 2.0, "x.local": np.array([1.0])}
    sd = block.compute_moments(values).sd
    covariance = np.cov(block.transform * sd, rowvar=False, bias=True)
    assert np.sqrt(np.trace(covariance)) == pytest.approx(0.7, rel=1e-6)


def test_directional_test_has_its_nominal_size_with_empty_cells():
    p_values = []
    for seed in range(200):
        data = simulate_surface_data(lambda u, v: np.abs(v - 0.5), 300, seed).query("u > 0.5 or v > 0.5")
        with pytest.warns(vcm.ModelWarning, match=r"not identified in cell 1,1 \(u 0 to 0.5, v 0 to 0.5\), empty"):
            model = vcm.Model(PLANE_FORMULA, data.assign(y=data.y - data.u * data.v), **TEXTBOOK_ERRORS)
        result = model.optimize().test("x", along="u")
        assert result.df == pytest.approx(9 - 4)
        p_values.append(result.p_value)
    assert_nominal_test_size(p_values)


def test_results_do_not_depend_on_units_or_on_dates(data, estimate):
    def convert(frame):
        return frame.assign(u=pd.Timestamp("2020-01-01") + pd.to_timedelta(frame.u * 1000, "D"), v=5e6 + 1e4 * frame.v)

    actual = vcm.Model(FORMULA, convert(data), **TEXTBOOK_ERRORS).optimize().curve("x", at=convert(POINTS))
    assert actual.u.dt.year.tolist() == [2020, 2021, 2022, 2021]
    np.testing.assert_allclose(actual.estimate, estimate.curve("x", at=POINTS).estimate, atol=1e-3)


def test_follows_a_long_tail_and_a_stray_code(data):
    skewed = data.assign(u=np.exp(8 * data.u), v=np.where(data.index == 0, 999, data.v))
    curve = vcm.Model(FORMULA, skewed, **TEXTBOOK_ERRORS).optimize().curve("x", at=skewed[1:])
    assert compute_rmse(curve.estimate, compute_effect(data.u, data.v)[1:]) == pytest.approx(0.04, abs=0.025)


def test_describes_cells_that_follow_the_rows(data):
    description = " ".join(str(vcm.Model(FORMULA, data.assign(u=np.exp(8 * data.u)))).split())
    assert "cells spaced to follow the rows, each with 0 to" in description


def test_a_cyclic_direction_wraps(data):
    formula = "y ~ s(u, v, basis=('cyclic', 'linear'), smooth='none', bins=4, range=((0, 1), None))"
    estimate = vcm.Model(formula, data).optimize()
    prediction = estimate.predict({"u": [0, 1, 0.25, 1.25], "v": [0.5] * 4}, extrapolate="constant").estimate
    np.testing.assert_allclose(prediction[::2], prediction[1::2])


def test_check_reports_correlated_neighbors(data):
    noise = 0.4 * np.sin(40 * data.u) * np.sin(40 * data.v)
    report = vcm.Model(FORMULA, data.assign(y=data.y + 2 * noise)).optimize().check()
    assert "spatial correlation" in [finding.kind for finding in report]


@pytest.mark.parametrize(("site_sd", "expected_correlation"), [(0.5, "shared(C(u:v))"), (0.0, "none")])
def test_selects_a_site_effect_that_the_surface_would_interpolate(site_sd, expected_correlation):
    rng = np.random.default_rng(0)
    site_index = np.arange(540) % 36
    u, v = np.divmod(site_index, 6)
    x = rng.normal(size=36)[site_index] + rng.normal(0, 0.5, 540)
    y = np.sin(u / 2) * v / 4 + x + rng.normal(0, site_sd, 36)[site_index] + rng.normal(0, 0.5, 540)
    estimate = vcm.Model(FORMULA, {"y": y, "x": x, "u": u, "v": v}).optimize()
    assert f"correlation={expected_correlation!r}" in str(estimate.error_model)
    assert estimate.test("x").p_value > 0.05


def test_check_reports_a_saturated_surface():
    data = simulate_surface_data(lambda u, v: 5 * np.exp(-((u - v) ** 2) / 0.02), row_count=3000)
    report = vcm.Model(FORMULA, data).optimize().check()
    assert "x" in [finding.message.split()[0] for finding in report if finding.kind == "coarse surface"]


def test_the_surrogate_partitions_the_modes(data):
    design = vcm.Model(FORMULA, data).design
    with jax.enable_x64(True):
        conditional = find_posterior_mode(design.build_problem(), design.gram).conditional
    whole, split = (partition_innovations(design.prior, conditional, may_split) for may_split in (False, True))
    assert list(map(len, whole)) == design.prior.innovation_sizes[1:]
    assert max(map(len, split)) <= MAX_SPLIT_SET_SIZE
    np.testing.assert_array_equal(np.sort(np.concatenate(split)), np.concatenate(whole))


def test_draws_agree_with_the_point_estimate(data):
    model = vcm.Model("y ~ vc(x, along=(u, v), bins=4, smooth='adaptive')", data, **TEXTBOOK_ERRORS)
    actual = model.fit(chains=2, draws=600).curve("x", at=POINTS)
    expected = model.optimize().curve("x", at=POINTS)
    assert (np.abs(actual.estimate - expected.estimate) < 0.25 * expected.sd).all()
    np.testing.assert_allclose(actual.sd, expected.sd, rtol=0.15)


def test_a_sweep_finds_the_true_cells(tmp_path):
    data = simulate_surface_data(lambda u, v: 1.0 * ((u > 0.5) == (v > 0.5)))
    sweep = vcm.Model(PLANE_FORMULA, data, **TEXTBOOK_ERRORS).sweep([1, 2, 3], draws=300)
    best = sweep.best()
    assert best.bins == 2
    np.testing.assert_allclose(sweep.curve("x", at=POINTS).estimate, [1, 0, 0, 1], atol=0.1)
    assert best.summary()["mean"]["x.level[1,1]"] == pytest.approx(1, abs=0.1)
    assert [panel.get_title() for panel in sweep.plot_curves("x")] == ["L = 1", "L = 2 (best)", "L = 3"]
    best.save(tmp_path / "best.nc")
    assert vcm.load(tmp_path / "best.nc").test("x", along="v") == best.test("x", along="v")


@pytest.mark.parametrize("include_data", [True, False])
def test_saving_and_pickling(estimate, planes, tmp_path, include_data):
    for result in estimate, planes:
        result.save(tmp_path / "result.nc", include_data=include_data)
        for copy in vcm.load(tmp_path / "result.nc"), pickle.loads(pickle.dumps(result)):
            assert copy.record.structure.spec == result.record.structure.spec
            assert "Surfaces along (u, v)" in str(copy)
            pd.testing.assert_frame_equal(copy.curve("x", at=POINTS), result.curve("x", at=POINTS))


def test_the_map_shows_the_estimate_and_masks_empty_areas(data):
    rows = data.query("u > 0.5 or v > 0.5")
    estimate = vcm.Model(FORMULA, rows).optimize()
    axes = estimate.plot("x", truth=compute_effect)
    for panel, column in zip(axes, ["estimate", "sd"], strict=True):
        mesh = panel.collections[0]
        corners = mesh.get_coordinates()
        u, v = np.moveaxis(corners[1:, 1:] + corners[:-1, :-1], -1, 0) / 2
        is_masked = mesh.get_array().mask
        assert is_masked[(u < 0.4) & (v < 0.4)].all()
        assert is_masked[(u > 0.5) | (v > 0.5)].mean() < 0.03
        expected = estimate.curve("x", at={"u": u[~is_masked], "v": v[~is_masked]})[column]
        np.testing.assert_allclose(mesh.get_array().compressed(), expected, atol=1e-6)
        assert (panel.get_xlabel(), panel.get_ylabel()) == ("u", "v")
        assert sorted(panel.lines[-1].get_xdata()) == sorted(rows.u)
    single_panel = pyplot.subplots()[1]
    assert estimate.plot("x", ax=single_panel) is single_panel


def test_the_report_has_maps_and_tables(data, tmp_path):
    data.to_csv(tmp_path / "data.csv", index=False)
    assert main(["fit", str(tmp_path / "data.csv"), FORMULA, "--method", "mle", "--out", str(tmp_path / "out")]) == 0
    table = pd.read_csv(tmp_path / "out" / "curve_x.csv")
    assert compute_rmse(table.estimate, compute_effect(table.u, table.v)) < 0.08
    assert "a map of its estimate" in (tmp_path / "out" / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("terms", "pattern"),
    [
        ("s(u, v, x)", "one modifier, or two"),
        ("s(u, u)", "names u twice"),
        ("s(u, C(floor(3 * v)))", "two numeric modifiers"),
        ("s(u, I(2 * u))", "lie on one line"),
        ("s(u, v, range=(0, 1))", "one entry for each modifier"),
        ("s(u, v, bins=(2, None))", "both directions"),
        ("s(u, v, groups=x)", "cannot have groups="),
        ("s(u, v) + vc(x, along=(v, u))", "in one order"),
    ],
)
def test_invalid_surfaces_are_refused(data, terms, pattern):
    with pytest.raises((vcm.FormulaError, vcm.DataError), match=pattern):
        vcm.Model(f"y ~ {terms}", data)


@pytest.mark.parametrize(
    ("method", "options", "pattern"),
    [
        ("curve", {"at": [0.5, 0.6]}, "give both modifiers"),
        ("curve", {"at": {"u": [0.5]}}, "at lacks 'v'"),
        ("curve", {"at": {"u": [0.1, 0.2], "v": [0.1, 0.2, 0.3]}}, "Lists are paired"),
        ("curve", {"at": {"u": 0.5, "v": 2}}, "'v' has the value 2, outside"),
        ("curve", {"derivative": 1}, r"must be \(1, 0\)"),
        ("test", {"along": "x"}, "does not vary along 'x'"),
        ("test", {"along": "u", "null": "zero"}, "applies to null='constant'"),
    ],
)
def test_invalid_arguments_are_refused(planes, method, options, pattern):
    with pytest.raises(vcm.DataError, match=pattern):
        getattr(planes, method)("x", **options)
