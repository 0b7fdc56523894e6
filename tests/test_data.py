import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import TEXTBOOK_ERRORS, build_model, ignore_noise_warnings, simulate_data
from hypothesis import given
from hypothesis import strategies as st

import jaxvcm as vcm
from jaxvcm.design.term_bases import build_term_basis

DATA = simulate_data()
FORMULA = "y ~ g + w + vc(x, along=z, bins=3)"
TABLE_CONVERTERS = {
    "duplicate_index": lambda data: data.set_axis(["same"] * len(data)),
    "multi_index": lambda data: data.set_index(["t", "c"]),
    "nullable_dtypes": lambda data: data.convert_dtypes(),
    "pyarrow_dtypes": lambda data: data.convert_dtypes(dtype_backend="pyarrow"),
    "category_and_object": lambda data: data.astype({"g": pd.CategoricalDtype(["a", "unused", "b", "c"]), "x": object}),
    "polars": pl.from_pandas,
    "polars_lazy": lambda data: pl.from_pandas(data).with_columns(pl.col("g").cast(pl.Categorical)).lazy(),
    "dict_of_arrays": lambda data: {name: column.to_numpy() for name, column in data.items()},
    "dict_of_lists": lambda data: data.to_dict("list"),
}


@pytest.fixture(scope="module")
def baseline_fit():
    return vcm.Model(FORMULA, DATA).fit()


def find_bin_index(z, edges):
    basis = build_term_basis("step", "none", tuple(edges), len(edges) - 1)
    return basis.find_bin_index(z)


@pytest.mark.parametrize("table_type", TABLE_CONVERTERS)
def test_every_table_type_gives_the_same_fit(baseline_fit, table_type):
    convert_table = TABLE_CONVERTERS[table_type]
    fit = vcm.Model(FORMULA, convert_table(DATA)).fit()
    pd.testing.assert_frame_equal(fit.summary(), baseline_fit.summary())
    np.testing.assert_array_equal(fit.predict(convert_table(DATA)), baseline_fit.predict())


@pytest.mark.parametrize(
    ("name", "formula_text"),
    [
        ("unit price", "`unit price`"),
        ("a.b", "a.b"),
        ("class", "class"),
        ("気温", "気温"),
        ("ｘ２", "ｘ２"),
        ("a/b~c", "`a/b~c`"),
        ("C", "C"),
        ("draw", "draw"),
    ],
)
def test_column_name_does_not_affect_the_fit(baseline_fit, name, formula_text):
    data = DATA.rename(columns={"x": name}).assign(x2=0.0)
    fit = vcm.Model(f"y ~ g + w + vc({formula_text}, along=z, bins=3)", data).fit()
    pd.testing.assert_frame_equal(fit.curve(name), baseline_fit.curve("x"))


@ignore_noise_warnings
def test_column_named_like_a_parameter_is_quoted():
    summary = vcm.Model("y ~ sigma", DATA.rename(columns={"x": "sigma"}), **TEXTBOOK_ERRORS).fit().summary()
    assert list(summary.index) == ["Intercept", "`sigma`", "sigma"]


def test_mutating_the_input_does_not_affect_results():
    columns = {name: DATA[name].to_numpy(copy=True) for name in "xy"}
    fit = vcm.Model("y ~ x", columns).fit()
    expected = fit.residuals()
    columns["y"][:] = 0
    pd.testing.assert_series_equal(fit.residuals(), expected)


@pytest.mark.parametrize("timezone", [None, "Asia/Tokyo"])
def test_datetime_modifier_keeps_its_type(baseline_fit, timezone):
    start = pd.Timestamp("2024-03-01", tz=timezone)
    data = DATA.assign(z=start + pd.to_timedelta(100 * DATA.z, unit="D"))
    fit = vcm.Model(FORMULA, data).fit()
    curve = fit.curve("x", ["2024-06-09"])
    assert curve.z[0] == start + pd.Timedelta(days=100)
    assert curve.estimate[0] == pytest.approx(baseline_fit.curve("x", [1.0]).estimate[0], abs=0.01)
    assert fit.plot("x").lines[-1].get_xdata().dtype.kind == "M"
    with pytest.raises(vcm.DataError, match="held dates"):
        fit.predict(DATA)


@pytest.mark.parametrize("time", ["2024-03-10 02:30", "2024-11-03 01:30"])
def test_time_at_a_daylight_saving_transition_needs_an_offset(time):
    start = pd.Timestamp("2024-03-01", tz="America/New_York")
    estimate = vcm.Model(FORMULA, DATA.assign(z=start + pd.to_timedelta(100 * DATA.z, unit="D"))).optimize()
    with pytest.raises(vcm.DataError, match="daylight saving time in America/New_York"):
        estimate.curve("x", [time])
    assert estimate.curve("x", [f"{time}-05:00"]).z[0] == pd.Timestamp(f"{time}-05:00")


@pytest.mark.parametrize(
    "formula", ["y ~ o + vc(x, along=z, bins=3)", "y ~ o + vc(x, along=z, bins=12, basis='cubic')"]
)
def test_predictions_are_equivariant_under_affine_transforms(formula):
    transformed_data = DATA.assign(
        z=1.7e9 + 86400 * DATA.z,
        x=1e-7 * (DATA.x + 273),
        o=1e9 + 1e5 * DATA.o,
        y=1e6 + 1e-3 * DATA.y,
    )
    actual = vcm.Model(formula, transformed_data).optimize(method="map").predict()
    expected = vcm.Model(formula, DATA).optimize(method="map").predict()
    np.testing.assert_allclose((actual.estimate - 1e6) * 1e3, expected.estimate, atol=1e-4)
    np.testing.assert_allclose(actual.sd * 1e3, expected.sd, rtol=1e-3)


def test_missing_drop_uses_only_model_columns_and_precedes_binning():
    is_missing = DATA.z > 2.9
    data = DATA.assign(o=np.nan, y=DATA.y.mask(is_missing))
    with pytest.warns(vcm.ModelWarning, match=f"Dropped {is_missing.sum()} of 400"):
        actual = vcm.Model(FORMULA, data, missing="drop").optimize(cluster="c")
    expected = vcm.Model(FORMULA, DATA[~is_missing]).optimize(cluster="c")
    pd.testing.assert_frame_equal(actual.predict(), expected.predict())


def test_values_within_rounding_error_of_an_edge_belong_to_the_lower_bin():
    rounded_edges = np.linspace(0, 1, 6)
    assert rounded_edges[3] == 0.6000000000000001
    z = np.array([0, 0.2, 0.6, np.float32(0.6), 0.600001, 1])
    expected = [0, 0, 2, 2, 3, 4]
    assert find_bin_index(z, rounded_edges).tolist() == expected
    assert find_bin_index(z, [0, 0.2, 0.3, 0.6, 0.8, 1]).tolist() == expected


@given(st.integers(1, 60), st.floats(-1e4, 1e4), st.floats(1e-2, 1e4), st.integers(0, 99))
def test_binning_equals_pandas_cut(bin_count, lower_limit, width, seed):
    edges = np.linspace(lower_limit, lower_limit + width, bin_count + 1)
    fractions = np.random.default_rng(seed).uniform(0.001, 0.999, bin_count)
    z = np.concatenate([edges, edges[:-1] + np.diff(edges) * fractions])
    np.testing.assert_array_equal(find_bin_index(z, edges), pd.cut(z, edges, labels=False, include_lowest=True))


def test_quantile_edges_keep_ties_with_rounding_error_in_one_bin():
    rng = np.random.default_rng(0)
    exact_values = rng.integers(0, 13, 400) / 12
    rounded_values = np.where(rng.random(400) < 0.5, exact_values, exact_values.astype(np.float32))
    expected = pd.qcut(exact_values, 20, duplicates="drop").value_counts().tolist()
    formula = "y ~ z + vc(x, along=z, bins=20, edges='quantile', basis='step')"
    for z in exact_values, rounded_values:
        with pytest.warns(vcm.ModelWarning, match="merged"):
            design = build_model(formula, data=DATA.assign(z=z)).design
        assert design.count_rows_per_bin(design.structure.find_term("x")).tolist() == expected


def test_more_bins_than_distinct_values_identifies_only_observed_values():
    with pytest.warns(vcm.ModelWarning, match="not identified"):
        estimate = build_model("y ~ vc(x, along=w, bins=7)").optimize()
    slopes = [np.polyfit(rows.x, rows.y, 1)[0] for _, rows in DATA.groupby("w")]
    np.testing.assert_allclose(estimate.curve("x", [1, 2, 3, 1.1]).estimate, [*slopes, np.nan])


@pytest.mark.parametrize("kind", ["mean", "link", "observation"])
def test_prediction_of_a_row_is_independent_of_other_rows(kind):
    fit = build_model("y ~ g + scale(o) + vc(x, along=z, bins=3, edges='quantile')").fit()
    pd.testing.assert_frame_equal(fit.predict(DATA[200:201], kind), fit.predict(DATA, kind)[200:201], rtol=1e-12)


@pytest.mark.parametrize(
    ("replacements", "message"),
    [
        ({"z": 3.5}, "3.5, outside.*extrapolate"),
        ({"g": "d"}, "no level 'd'"),
        ({"g": 1}, "another type"),
        ({"x": "high"}, "held numbers.*'high'"),
        ({"x": np.nan}, "Missing"),
    ],
)
def test_predict_validates_new_data(baseline_fit, replacements, message):
    with pytest.raises(vcm.DataError, match=message):
        baseline_fit.predict(DATA[:2].assign(**replacements))


@pytest.mark.parametrize("basis", ["segments", "cubic"])
def test_constant_and_linear_extrapolation(basis):
    estimate = build_model(f"y ~ vc(x, along=z, bins=3, basis='{basis}', smooth='none')").optimize()
    upper_limit = DATA.z.max()
    new_data = pd.DataFrame({"x": 1.0, "z": [upper_limit - 1e-6, upper_limit, upper_limit + 2]})
    constant = estimate.predict(new_data, extrapolate="constant").estimate
    assert constant[2] == constant[1]
    linear = estimate.predict(new_data, extrapolate="linear").estimate
    boundary_slope = (linear[1] - linear[0]) / 1e-6
    assert linear[2] == pytest.approx(linear[1] + 2 * boundary_slope, rel=1e-4)
    assert estimate.predict(new_data[:0]).shape == (0, 4)
