import copy
import json
import os
import runpy
import subprocess
import sys

import arviz as az
import h5py
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from dateutil import tz
from helpers import (
    DATA_DIRECTORY,
    FAST_SAMPLING_OPTIONS,
    TEXTBOOK_ERRORS,
    build_model,
    ignore_noise_warnings,
    simulate_data,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from numpyro.distributions import constraints, transforms
from scipy import stats

import jaxvcm as vcm
from jaxvcm.design.formula.tokens import quote_name
from jaxvcm.storage.container import FORMAT_VERSION, compute_checksum
from jaxvcm.storage.priors import DISTRIBUTION_ARGUMENTS, decode_priors, encode_priors

VERSION_1_DIRECTORY = DATA_DIRECTORY / "v1"
RESULT_NAMES = ["fit", "sweep", "average", "estimate", "laplace"]
START_DATE = pd.Timestamp("2024-01-01", tz="Europe/Paris")
ROWS = simulate_data().assign(day=lambda data: START_DATE + pd.to_timedelta(data.z, unit="D"))
ROW_LABELS = pd.Index([f"patient-{row_index}" for row_index in range(len(ROWS))], name="label")

FIXTURE_SCRIPT = runpy.run_path(str(VERSION_1_DIRECTORY / "generate_fixtures.py"))
compute_tables = FIXTURE_SCRIPT["compute_tables"]


class CustomLaplace(dist.Laplace):
    """A distribution outside the allow-list."""


class CustomHalfNormal(dist.HalfNormal):
    """A positive distribution outside the allow-list."""


@pytest.fixture(scope="module")
def results():
    model = build_model(
        "y ~ g + scale(o) + vc(x, along=day, bins=3)",
        data=ROWS.set_index([ROW_LABELS, "c", "day"], drop=False),
        weights="w",
    )
    sweep = model.sweep([2, 3])
    grouped_model = build_model("y ~ vc(x, along=g) + s(z, bins=5, smooth='rw2')", "poisson")
    return {
        "fit": sweep[3],
        "sweep": sweep,
        "average": sweep.average(),
        "estimate": model.optimize(cluster="c", cov="CR1"),
        "laplace": grouped_model.fit(method="laplace"),
    }


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved.nc"


def save_and_load(result, path, **options):
    result.save(path, **options)
    return vcm.load(path)


def assert_identical(actual, expected):
    pd.testing.assert_frame_equal(actual, expected, check_exact=True)


def read_arrays(path):
    """Return every dataset of the file by its path."""
    names = []
    with h5py.File(path) as file:
        file.visit(names.append)
        return {name: file[name][()] for name in names if isinstance(file[name], h5py.Dataset)}


def replace_in_header(attributes, old, new):
    attributes["jaxvcm"] = attributes["jaxvcm"].replace(old, new)
    attributes["jaxvcm_sha256"] = compute_checksum(attributes["jaxvcm"])


@pytest.mark.parametrize("name", RESULT_NAMES)
def test_loaded_result_is_identical_and_saves_again(results, name, path):
    expected = results[name]
    actual = save_and_load(save_and_load(expected, path), path)
    assert type(actual) is type(expected)
    assert repr(actual) == repr(expected)
    assert "y" in az.from_netcdf(str(path)).observed_data
    if name == "sweep":
        expected = expected.best()
        actual = actual.best()
    assert_identical(actual.predict(), expected.predict())
    assert_identical(actual.predict(ROWS, "observation"), expected.predict(ROWS, "observation"))
    if name != "average":
        pd.testing.assert_frame_equal(actual.terms(), expected.terms())


def test_copied_result_saves(results, path):
    assert repr(save_and_load(copy.deepcopy(results["sweep"]), path)) == repr(results["sweep"])


def assert_same_display_without_rows(actual, expected):
    """Between the compared blocks are the curves at quantiles of the rows, and the tests, which need the rows."""
    actual_blocks, expected_blocks = (repr(result).split("\n\n") for result in (actual, expected))
    assert (actual_blocks[0], actual_blocks[-1]) == (expected_blocks[0], expected_blocks[-1])
    assert actual_blocks[1].splitlines()[0] == expected_blocks[1].splitlines()[0]


def test_sweep_keeps_failures_and_duplicate_edges(path):
    data = ROWS.assign(z=ROWS.z.round())
    with pytest.warns(vcm.ModelWarning):
        model = build_model("y ~ vc(x, along=z, bins=2, basis='step', edges='quantile')", data=data)
        expected = model.sweep([2, 20, 21], method="laplace", **FAST_SAMPLING_OPTIONS)
    assert "same edges" in repr(expected)
    for include_data in True, False:
        actual = save_and_load(expected, path, include_data=include_data)
        assert_same_display_without_rows(actual, expected)
        assert (repr(actual) == repr(expected)) == include_data
        assert actual[21].bins == 20


def test_another_process_predicts_identically(results, tmp_path):
    results["fit"].save(tmp_path / "fit.nc")
    ROWS[:5].to_parquet(tmp_path / "new")
    code = "import jaxvcm, pandas; jaxvcm.load('fit.nc').predict(pandas.read_parquet('new')).to_parquet('out')"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert_identical(pd.read_parquet(tmp_path / "out"), results["fit"].predict(ROWS[:5]))


@pytest.mark.parametrize("zone", [tz.gettz("Europe/Paris"), tz.tzoffset(None, 3600)])
def test_unnamed_time_zones_keep_their_instants(zone, path):
    data = ROWS.assign(day=ROWS.day.dt.tz_convert(zone)).set_index("day", drop=False)
    loaded = save_and_load(build_model("y ~ vc(x, along=day, bins=3)", data=data).fit(), path)
    assert (loaded.predict().index == data.index).all()
    assert abs(loaded.curve("x").day[0] - data.day.min()) < pd.Timedelta("1ms")


NAMES = st.text(st.characters(exclude_categories=["Cs", "Cc"]), min_size=1, max_size=5)


@settings(max_examples=12)
@given(
    st.lists(NAMES.filter(lambda name: name not in "yz"), min_size=2, max_size=2, unique=True),
    st.lists(NAMES.map("L".__add__), min_size=3, max_size=3, unique=True),
)
def test_any_names_and_labels_round_trip(tmp_path_factory, names, labels):
    data = pd.DataFrame({names[0]: ROWS.x, names[1]: ROWS.g.map(dict(zip("abc", labels))), "y": ROWS.y, "z": ROWS.z})
    fit = vcm.Model(f"y ~ {quote_name(names[1])} + vc({quote_name(names[0])}, along=z, bins=3)", data).fit(chains=1)
    loaded = save_and_load(fit, tmp_path_factory.mktemp("saved") / "fit.nc")
    assert_identical(loaded.predict(data[:9]), fit.predict(data[:9]))


# Format version 1


def assert_matches_csv(actual, file_name):
    expected = pd.read_csv(VERSION_1_DIRECTORY / file_name)
    assert list(actual.columns) == list(expected.columns)
    for column, values in expected.items():
        if pd.api.types.is_numeric_dtype(values):
            # P-values as small as 1e-30 amplify rounding error in their statistic.
            tolerance = 1e-6 if column.startswith("p_") else 1e-8
            np.testing.assert_allclose(actual[column], values, rtol=tolerance, err_msg=f"{file_name}: {column}")
        else:
            assert list(actual[column].astype(str)) == list(values)


@pytest.mark.parametrize("name", ["nuts", "laplace", "clustered", "robust", "sweep", "average"])
def test_version_1_files_give_their_tables_before_and_after_saving(name, path):
    migrated = vcm.load(VERSION_1_DIRECTORY / f"{name}.nc")
    expected_names = {file.name for file in VERSION_1_DIRECTORY.glob(f"{name}_*.csv")}
    for result in migrated, save_and_load(migrated, path):
        tables = {f"{name}_{table_name}.csv": table for table_name, table in compute_tables(result).items()}
        assert set(tables) == expected_names
        if name in ("clustered", "robust"):  # their criteria were computed from draws of the sandwich, and are now QIC
            del tables[f"{name}_criteria.csv"]
        for file_name, table in tables.items():
            assert_matches_csv(table, file_name)


def test_version_1_file_with_priors_is_tested_under_the_default_priors(path):
    with pytest.warns(vcm.ModelWarning, match="version 1.*default priors"):
        fit = vcm.load(VERSION_1_DIRECTORY / "priors.nc")
    tables = compute_tables(fit)
    for table_name in "summary", "curves", "predictions", "criteria":
        assert_matches_csv(tables[table_name], f"priors_{table_name}.csv")
    # Under the wide default priors, the statistic is that of least squares, rescaled to the fit's sigma.
    data = FIXTURE_SCRIPT["simulate_rows"](FIXTURE_SCRIPT["ROW_COUNT"], seed=0)
    reference = vcm.Model(fit.formula, data).optimize()
    sigma_ratio = reference.summary().estimate["sigma"] / np.median(fit.to_arviz().posterior["sigma"])
    assert fit.test("x").statistic == pytest.approx(reference.test("x").statistic * sigma_ratio**2, rel=0.01)
    assert fit.terms().edf["x"] == pytest.approx(6, abs=0.05)
    assert_identical(save_and_load(fit, path).terms(), fit.terms())


@pytest.mark.parametrize(("kind", "p_value"), [("sweep", 0.00429203997), ("estimate", 1.69184356e-05)])
def test_first_released_files_open(kind, p_value):
    result = vcm.load(DATA_DIRECTORY / f"{kind}_v1.nc")
    if kind == "sweep":
        result = result[2]
    expected = pd.read_csv(DATA_DIRECTORY / "predictions_v1.csv")
    np.testing.assert_allclose(result.predict(expected)[["estimate", "sd"]], expected[[kind, f"{kind}_sd"]], rtol=1e-9)
    np.testing.assert_allclose(result.terms().p_constant["x"], p_value, rtol=1e-6)


# Priors


@pytest.mark.parametrize(
    "priors",
    [
        {"x.level": dist.Normal(3, 0.2)},
        {"Intercept": dist.Normal(1, 0.05), "o": dist.Normal(-1, 0.1), "sigma": dist.LogNormal(0, 1)},
        {"x.level": dist.StudentT(4, 1, 0.2), "o": dist.TruncatedNormal(0, 1, low=-2)},
        {"x.level": CustomLaplace(1, 0.2), "sigma": CustomHalfNormal(1)},
    ],
    ids=["normal_levels", "normal_columns", "non_normal", "outside_allow_list"],
)
@pytest.mark.filterwarnings("ignore::jaxvcm.ModelWarning", "ignore::jaxvcm.ConvergenceWarning")
def test_p_values_under_user_priors_survive_saving(priors, path):
    model = build_model("y ~ o + vc(x, along=z, bins=3)", priors=priors)
    for expected in model.fit(method="laplace", **FAST_SAMPLING_OPTIONS), model.optimize(method="map"):
        actual = save_and_load(save_and_load(expected, path), path)
        pd.testing.assert_frame_equal(actual.terms(), expected.terms(), rtol=1e-10, atol=0)
        pd.testing.assert_frame_equal(actual.summary(), expected.summary(), rtol=1e-10, atol=0)
        assert repr(actual.check()) == repr(expected.check())


def build_example_priors():
    """Return at least one distribution of each class in the allow-list."""
    priors = [
        dist.TruncatedNormal(0.3, 2, low=0.1),
        dist.TruncatedCauchy(0.3, 2, high=4),
        dist.TruncatedDistribution(dist.StudentT(3, 0.3, 2), low=0.1, high=4),
        dist.TruncatedGamma(2, 3, low=0.1),
        dist.TruncatedGamma(2, 3, high=4),
        dist.TruncatedGamma(2, 3, low=0.1, high=4),
        dist.FoldedDistribution(dist.StudentT(3, 0.3, 2)),
        dist.TransformedDistribution(dist.Gamma(2, 3), transforms.PowerTransform(-0.5)),
        dist.TransformedDistribution(dist.Normal(), [transforms.AffineTransform(1, 2), transforms.ExpTransform()]),
        dist.TransformedDistribution(dist.HalfNormal(), transforms.AffineTransform(0.2, 2, constraints.positive)),
        dist.TransformedDistribution(dist.Normal(), transforms.ComposeTransform([transforms.SoftplusTransform()])),
        dist.TransformedDistribution(dist.Normal(), transforms.SigmoidTransform()),
    ]
    for class_name, argument_names in DISTRIBUTION_ARGUMENTS.items():
        if not argument_names[0].startswith("base_dist"):
            priors.append(getattr(dist, class_name)(*(0.3, 1.7, 2.1)[: len(argument_names)]))
    return priors


def test_every_allowed_distribution_keeps_its_density():
    priors = build_example_priors()
    assert {type(prior).__name__ for prior in priors} == set(DISTRIBUTION_ARGUMENTS)
    for expected in priors:
        actual = decode_priors(json.loads(json.dumps(encode_priors({"x": expected}))))["x"]
        assert type(actual) is type(expected)
        assert float(actual.log_prob(0.6)) == pytest.approx(float(expected.log_prob(0.6)), rel=1e-6)
        assert getattr(actual.support, "lower_bound", None) == getattr(expected.support, "lower_bound", None)


def test_prior_class_outside_the_allow_list_is_refused_on_loading(path):
    build_model("y ~ x", priors={"x": dist.Normal(0, 1)}).optimize(method="map").save(path)
    with h5py.File(path, "r+") as file:
        replace_in_header(file.attrs, '"Normal"', '"VonMises"')
    with pytest.raises(vcm.DataError, match="damaged"):
        vcm.load(path)


# include_data=False


@pytest.mark.parametrize("name", RESULT_NAMES)
def test_file_without_data_predicts_identically(results, name, path):
    expected = results[name]
    actual = save_and_load(save_and_load(expected, path, include_data=False), path)
    assert_same_display_without_rows(actual, expected)
    if name == "sweep":
        assert_identical(actual.summary(), expected.summary())
        assert actual.best("max").bins == expected.best("max").bins
        assert_identical(actual.average().predict(ROWS), expected.average().predict(ROWS))
        actual.plot()
        actual.plot_curves("x")
        expected = expected.best()
        actual = actual.best()
    assert_identical(actual.predict(ROWS, "observation"), expected.predict(ROWS, "observation"))
    assert_identical(actual.curve("x", band="simultaneous"), expected.curve("x", band="simultaneous"))
    actual.plot()
    operations = [actual.predict, actual.plot_predictions]
    if name != "average":
        assert_identical(actual.summary(), expected.summary())
        operations += [actual.terms, actual.residuals, actual.check, actual.waic, actual.plot_predictive]
    for operation in operations:
        with pytest.raises(vcm.DataError, match="include_data"):
            operation()


@pytest.mark.parametrize("name", RESULT_NAMES)
@pytest.mark.parametrize("include_data", [True, False])
def test_rows_and_labels_are_in_the_file_only_with_include_data(results, name, include_data, path):
    results[name].save(path, include_data=include_data)
    content = path.read_bytes()
    for value in ROWS.x[:20]:
        assert (np.float64(value).tobytes() in content) == include_data
        assert repr(value).encode() not in content
    if name != "laplace":
        assert (np.float64(ROWS.y[0]).tobytes() in content) == include_data
        assert (b"patient-" in content) == include_data
    assert (b"observed_data" in content) == include_data
    assert any(len(ROWS) in np.shape(array) for array in read_arrays(path).values()) == include_data


def test_file_without_data_keeps_unidentified_bins(path):
    with pytest.warns(vcm.ModelWarning):
        expected = build_model("y ~ vc(x, along=z, bins=6)", data=ROWS[~ROWS.z.between(0.9, 1.6)]).optimize()
    actual = save_and_load(expected, path, include_data=False)
    assert actual.curve("x").estimate.isna().any()
    assert_identical(actual.curve("x"), expected.curve("x"))
    assert_identical(actual.summary(), expected.summary())


def test_unused_columns_are_not_saved(path):
    build_model("y ~ x", data=ROWS.assign(secret="do-not-share")).fit().save(path)
    assert b"do-not-share" not in path.read_bytes()


# Failures


def test_failed_save_leaves_the_earlier_file(results, path, monkeypatch):
    def raise_disk_full(file_descriptor):
        raise OSError("No space left on device")

    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        results["fit"].save(path)
    assert path.read_bytes() == b"old"
    assert list(path.parent.iterdir()) == [path]


def test_saving_needs_an_existing_directory(results, tmp_path):
    for path in tmp_path, tmp_path / "missing" / "saved.nc":
        with pytest.raises(vcm.DataError, match="directory"):
            results["estimate"].save(path)


def test_invalid_files_raise_clear_errors(results, path):
    results["estimate"].save(path)
    original = path.read_bytes()
    for content in original[: len(original) // 2], b"", b"a,b\n1,2\n":
        path.write_bytes(content)
        with pytest.raises(vcm.DataError, match="truncated, damaged or of another kind"):
            vcm.load(path)
    edits = {
        "Upgrade jaxvcm": lambda attributes: attributes.modify("jaxvcm_format_version", FORMAT_VERSION + 1),
        "not one that jaxvcm saved": lambda attributes: attributes.pop("jaxvcm_format_version"),
        "damaged": lambda attributes: attributes.pop("jaxvcm_sha256"),
        "not allowed": lambda attributes: replace_in_header(attributes, "scale(o)", "print(o)"),
    }
    for message, edit in edits.items():
        path.write_bytes(original)
        with h5py.File(path, "r+") as file:
            edit(file.attrs)
        with pytest.raises(ValueError, match=message):
            vcm.load(path)


def test_one_flipped_bit_is_refused(results, path):
    results["estimate"].save(path)
    original = path.read_bytes()
    key = b'"outcome_scale": '
    header_offset = original.index(key) + len(key)
    array_offset = original.index(read_arrays(path)["jaxvcm_model_0/mean"].tobytes())
    for offset, message in (header_offset, "checksum"), (array_offset, "damaged"):
        content = bytearray(original)
        content[offset] ^= 1
        path.write_bytes(content)
        with pytest.raises(vcm.DataError, match=message):
            vcm.load(path)


# ArviZ groups


def test_column_named_like_a_dimension_keeps_its_draws():
    fit = build_model("y ~ x_bin + vc(x, along=z, bins=3)", data=ROWS.assign(x_bin=ROWS.o)).fit(**FAST_SAMPLING_OPTIONS)
    posterior = fit.to_arviz().posterior
    assert float(posterior["x_bin"].mean()) == pytest.approx(fit.summary()["mean"]["x_bin"])
    assert posterior["x.level"].shape == (2, 400, 3)


@ignore_noise_warnings
def test_log_likelihood_is_not_weighted():
    fit = build_model("y ~ x", weights="w", **TEXTBOOK_ERRORS).fit(**FAST_SAMPLING_OPTIONS)
    tree = fit.to_arviz(log_likelihood=True)
    draw = tree.posterior.isel(chain=1, draw=7)
    expected = stats.norm.logpdf(ROWS.y, float(draw["Intercept"]) + float(draw["x"]) * ROWS.x, float(draw["sigma"]))
    np.testing.assert_allclose(tree.log_likelihood["y"][1, 7], expected, rtol=1e-9)
    np.testing.assert_allclose(az.loo(tree, pointwise=True).elpd_i, fit.loo().pointwise, atol=0.01)


@pytest.mark.parametrize("method", ["map", "laplace"])
def test_file_without_data_hides_the_only_row_of_a_bin(method, tmp_path):
    data = simulate_data().query("z < 2")
    lone_row = pd.DataFrame({"x": [1.2345], "z": [2.7182], "y": [1.03]})
    with pytest.warns(vcm.ModelWarning, match="not identified"):
        model = vcm.Model("y ~ vc(x, along=z, edges=[0, 1, 2, 3])", pd.concat([data, lone_row]))
    result = model.optimize(method=method) if method == "map" else model.fit(method=method)
    result.save(tmp_path / "shared.nc", include_data=False)
    loaded = vcm.load(tmp_path / "shared.nc")
    assert result.predict(lone_row).estimate[0] == pytest.approx(1.03, abs=0.05)
    with pytest.warns(vcm.ModelWarning, match="NaN"):
        assert loaded.predict(lone_row).estimate.isna().all()
    assert set(loaded.record.structure.null_space.directions.data) == {1}
    assert np.count_nonzero(loaded.record.posterior.mean == 0) == 4  # a level and a slope for each of two terms
    pd.testing.assert_frame_equal(loaded.predict(data), result.predict(data))


def test_loaded_fit_gives_arviz_its_groups_on_request(results, path):
    tree = save_and_load(results["fit"], path).to_arviz(log_likelihood=True, posterior_predictive=True)
    assert az.loo(tree, pointwise=True).elpd_i.to_numpy() == pytest.approx(results["fit"].loo().pointwise, abs=0.05)
    simulated = tree.posterior_predictive["y"].to_numpy().reshape(-1, len(ROWS))
    expected = results["fit"].predict(kind="observation")
    np.testing.assert_allclose(
        (simulated.mean(axis=0) - expected.estimate) / expected.sd, 0, atol=5 / len(simulated) ** 0.5
    )
