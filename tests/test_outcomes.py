"""`fit_outcomes` against each outcome's own `optimize()`, and its inputs, files, figures and command."""

import pickle
import warnings

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import io, optimize, sparse, stats

import jaxvcm as vcm
from jaxvcm.cli.main import main
from jaxvcm.inference.laplace import reml
from jaxvcm.outcomes.lbfgs import minimize_batch

ROW_COUNT = 400
FORMULA = '~ vc(x, along=t, bins=6, smooth="rw2")'
POINTS = [30.0, 200.0, 370.0]
P_COLUMNS = ["p_zero", "p_constant", "p_linear"]
RNG = np.random.default_rng(0)
DATA = pd.DataFrame({"t": np.arange(ROW_COUNT), "x": RNG.normal(size=ROW_COUNT), "size": RNG.normal(0, 0.3, ROW_COUNT)})
WAVE = np.sin(DATA["t"].to_numpy() / 60)


def simulate_gaussian_outcomes():
    rng = np.random.default_rng(1)
    noise = rng.normal(size=(7, ROW_COUNT))
    signal = WAVE * DATA["x"]
    return pd.DataFrame(
        {
            "null": noise[0],
            "wave": signal + noise[1],
            "rescaled": 1e6 + 1e3 * (signal / 4 + noise[2]),
            "heteroscedastic": signal + noise[3] * np.exp(DATA["t"] / 200),
            "autocorrelated": signal + np.convolve(noise[4], 0.6 ** np.arange(30))[:ROW_COUNT],
            "gaps": (signal + noise[5]).mask((DATA["t"] < 50) | (DATA["t"] % 7 == 0)),
            "constant": 2.0,
            "empty": np.nan,
            "infinite": np.append(np.inf, noise[6, 1:]),
        }
    )


OUTCOMES = simulate_gaussian_outcomes()
FITTED_NAMES = list(OUTCOMES.columns[:6])


@pytest.fixture(scope="module")
def fits():
    with pytest.warns(vcm.ModelWarning, match="1 of 9 outcomes could not be fitted.*'infinite'"):
        return vcm.fit_outcomes(FORMULA, DATA, OUTCOMES)


def assert_equals_own_estimate(fits, name, y, **options):
    """Return the estimate of `y`, after comparing it with the outcome `name` to 1% of a standard error."""
    with warnings.catch_warnings(action="ignore"):
        estimate = vcm.Model(f"y {fits.formula}", DATA.assign(y=y), missing="drop", **options).optimize()
    for term, expected_row in estimate.terms().iterrows():
        expected = estimate.curve(term)
        actual = fits.curve(term, at=expected["t"], outcomes=[name])
        for column in "estimate", "sd", "lower", "upper":
            assert np.max(np.abs(actual[column] - expected[column]).to_numpy() / expected["sd"]) < 0.01
        row = fits.summary(term).loc[name]
        assert row["edf"] == pytest.approx(expected_row["edf"], abs=0.01)
        log_p_values = (np.log(each[P_COLUMNS].to_numpy(float) + 1e-300) for each in (row, expected_row))
        np.testing.assert_allclose(*log_p_values, rtol=0.01, atol=0.001)
    return estimate


@pytest.mark.parametrize("name", FITTED_NAMES)
def test_gaussian_outcome_equals_its_own_estimate(fits, name):
    estimate = assert_equals_own_estimate(fits, name, OUTCOMES[name])
    errors = fits.summary().loc[name, "errors"]
    assert errors in estimate.error_model
    assert ("s(t)" in errors, "ar1" in errors) == (name == "heteroscedastic", name == "autocorrelated")


def test_only_gaps_and_correlation_leave_the_batch(fits):
    assert sorted(fits.names[list(fits.record.estimates)]) == ["autocorrelated", "gaps"]


def test_sparse_counts_equal_their_own_estimates_under_the_adaptive_prior():
    rng = np.random.default_rng(2)
    mean = np.exp(WAVE + DATA["size"].to_numpy())
    counts = {
        "plain": rng.poisson(3 * mean),
        "rare": rng.poisson(0.05 * mean),
        "overdispersed": rng.poisson(rng.gamma(4, mean**2)),
        "uniformly overdispersed": 3 * rng.poisson(5 * mean),
        "zero": np.zeros(ROW_COUNT),
        "fractional": mean,
    }
    matrix = sparse.csr_matrix(np.column_stack(list(counts.values())))
    options = {"family": "poisson", "offset": "size"}
    with pytest.warns(vcm.ModelWarning, match="must be a count"):
        fits = vcm.fit_outcomes("~ s(t, bins=8, smooth='adaptive')", DATA, matrix, names=list(counts), **options)
    summary = fits.summary()
    assert summary["status"].tolist() == ["ok"] * 4 + ["constant", "failed"]
    assert not fits.record.estimates
    assert "HC3" in summary.loc["overdispersed", "errors"]
    assert "dispersion='1'" in summary.loc["uniformly overdispersed", "errors"]
    for name in list(counts)[:4]:
        assert_equals_own_estimate(fits, name, counts[name], **options)


def test_negative_binomial_outcomes_equal_their_own_estimates():
    rng = np.random.default_rng(3)
    mean = np.exp(WAVE * DATA["x"].to_numpy() / 3)
    counts = pd.DataFrame({"overdispersed": rng.poisson(rng.gamma(2, mean / 2)), "boundary": rng.binomial(9, mean / 9)})
    counts["separated"] = 3 * (DATA["x"] == DATA["x"].max())
    with pytest.warns(vcm.ModelWarning, match="'separated'"):
        fits = vcm.fit_outcomes(FORMULA, DATA, counts, family="negative_binomial")
    assert fits.summary()["status"].tolist() == ["ok", "ok", "failed"]
    assert not fits.record.estimates
    for name in "overdispersed", "boundary":
        assert_equals_own_estimate(fits, name, counts[name], family="negative_binomial")


@pytest.mark.parametrize("family", ["poisson", "negative_binomial"])
def test_counts_that_switch_on_are_a_discovery(family):
    counts = np.random.default_rng(6).poisson(3 * (DATA["t"] > 280))
    formula = "~ s(t, bins=8, smooth='adaptive')"
    fits = vcm.fit_outcomes(formula, DATA, counts, family=family, correlation="none")
    assert fits.summary().loc[0, "p_constant"] < 1e-20
    assert not fits.record.estimates
    with warnings.catch_warnings(action="ignore"):
        assert fits[0].test().p_value < 1e-20


def test_one_large_count_is_not_a_discovery():
    counts = 5000 * (DATA["t"] == 150).to_numpy()
    fits = vcm.fit_outcomes("~ s(t, bins=8, smooth='adaptive')", DATA, counts, family="negative_binomial")
    assert fits.summary().loc[0, "p_constant"] > 0.05
    assert fits[0].test().p_value > 0.05


def test_quasi_poisson_test_holds_its_size_under_a_misspecified_dispersion():
    rng = np.random.default_rng(7)
    shape = np.where(DATA["x"].abs() > 1, 0.7, 50)[:, None]
    counts = rng.poisson(rng.gamma(shape, 4 / shape, (ROW_COUNT, 60)))
    fits = vcm.fit_outcomes(FORMULA, DATA, counts, family="poisson", dispersion="1", correlation="none")
    assert (fits.summary("x")["p_constant"] < 0.05).mean() < 0.12


def test_statistic_is_deflated_for_estimated_weights():
    data = DATA.assign(y=OUTCOMES["heteroscedastic"] + 10 * WAVE)
    estimate = vcm.Model("y ~ s(t, bins=6, smooth='rw2')", data, dispersion="s(t)", correlation="none").optimize()
    errors = estimate.record.errors
    data["precision"] = 1 / errors.rows.variance_ratio
    options = {"weights": "precision", "weight_type": "precision", "dispersion": "none", "correlation": "none"}
    known = vcm.Model("y ~ s(t, bins=6, smooth='rw2')", data, **options).optimize()
    expected_ratio = 1 + 4 * (errors.dispersion.edf - 1) / ROW_COUNT
    assert known.test().statistic / estimate.test().statistic == pytest.approx(expected_ratio, abs=0.002)


def test_outcomes_with_different_numbers_of_bins_share_a_compiled_program(monkeypatch):
    shapes = set()
    program = reml._compute_loss_and_gradient

    def record_shapes(*arguments):
        shapes.add(tuple(map(np.shape, jax.tree.leaves(arguments))))
        return program(*arguments)

    monkeypatch.setattr(reml, "_compute_loss_and_gradient", record_shapes)
    y = np.where(
        np.arange(24)[:, None] < [22, 18, 12], (WAVE[::17] + OUTCOMES["null"][:24] / 4).to_numpy()[:, None], np.nan
    )
    fits = vcm.fit_outcomes("~ s(t)", DATA[:24], y)
    assert len({each.structure.coefficient_count for each in fits.record.estimates.values()}) == 3
    assert len(shapes) == 1
    with warnings.catch_warnings(action="ignore"):
        expected = fits[2].curve()
    actual = fits.curve(at=expected["t"], outcomes=[2])
    np.testing.assert_allclose(
        actual[["estimate", "sd"]], expected[["estimate", "sd"]], atol=expected["sd"].min() / 100
    )


def test_weighted_model_is_fitted_one_outcome_at_a_time():
    data = DATA.assign(y=OUTCOMES["wave"], count=1 + DATA["t"] % 3)
    fits = vcm.fit_outcomes("~ vc(x, along=t, bins=3)", data, "y", weights="count", correlation="none")
    expected = vcm.Model("y ~ vc(x, along=t, bins=3)", data, weights="count", correlation="none").optimize()
    pd.testing.assert_frame_equal(fits.curve(at=POINTS).drop(columns="outcome"), expected.curve(at=POINTS))


def test_group_effects_keep_their_labels_when_an_outcome_lacks_a_group():
    data = DATA.assign(g=np.resize(list("abcd"), ROW_COUNT))
    y = OUTCOMES["null"] + data["g"].map({"a": 3, "b": -3, "c": 0, "d": 3})
    fits = vcm.fit_outcomes("~ (1 | g)", data, {"partial": y.mask(data["g"] == "a")}, dispersion="none")
    np.testing.assert_allclose(fits.curve()["estimate"], [np.nan, -3, 0, 3], atol=0.3)


def test_lockstep_minimizer_follows_scipy_to_the_same_local_minimum():
    def compute_loss(x):
        return np.sum(x**2 / 20 + np.cos(2 * x), axis=-1), x / 10 - 2 * np.sin(2 * x)

    starts = np.random.default_rng(4).normal(0, 6, (200, 3))
    actual = minimize_batch(lambda _, x: compute_loss(x), starts, np.full(len(starts), 1e-5))
    options = reml.LBFGS_OPTIONS | {"gtol": 1e-5}
    expected = [optimize.minimize(compute_loss, x, jac=True, method="L-BFGS-B", options=options).x for x in starts]
    assert len(np.unique(np.round(expected), axis=0)) > 50
    np.testing.assert_allclose([each.position for each in actual], expected, atol=1e-4)


def test_false_discovery_rate_holds_across_two_devices(capsys):
    rng = np.random.default_rng(5)
    is_varying = np.arange(600) < 200
    y = 0.5 * np.outer(WAVE * DATA["x"], is_varying) + rng.normal(size=(ROW_COUNT, len(is_varying)))
    summary = vcm.fit_outcomes(FORMULA, DATA, y, devices=2, progress=True).summary()
    assert "/600" in capsys.readouterr().err
    np.testing.assert_allclose(summary["q_constant"], stats.false_discovery_control(summary["p_constant"]))
    is_found = (summary["q_constant"] < 0.2).to_numpy()
    assert is_found[is_varying].all()
    # The expected proportion is 0.2 * 400 / 600, with a Monte Carlo sd of 0.023.
    assert np.mean(~is_varying[is_found]) == pytest.approx(0.133, abs=0.06)
    alone = vcm.fit_outcomes(FORMULA, DATA, y[:, -1:]).summary()
    np.testing.assert_allclose(alone[P_COLUMNS], summary[P_COLUMNS].tail(1), rtol=1e-6)


def test_unfitted_outcomes_have_a_status_and_no_numbers(fits):
    summary = fits.summary()
    assert summary["status"].tolist() == ["ok"] * 5 + ["gaps", "constant", "constant", "failed"]
    assert summary["q_constant"].notna().tolist() == [True] * 6 + [False] * 3
    assert "100 rows" in summary.loc["gaps", "message"]
    curves = fits.curve("x", at=POINTS).pivot(index="outcome", columns="t", values="estimate")
    assert curves.loc["gaps"].notna().tolist() == [False, True, True]
    assert curves.loc[["constant", "empty", "infinite"]].isna().all(axis=None)
    with pytest.raises(vcm.DataError, match=r"not fitted\. Every value is 2"):
        fits["constant"]
    with pytest.raises(vcm.DataError, match="Did you mean 'wave'"):
        fits["wav"]
    assert "9 outcomes (5 ok, 2 constant, 1 gaps, 1 failed)" in repr(fits)


def test_every_form_of_outcomes_gives_the_same_result(fits):
    table = OUTCOMES[["null", "wave"]]
    labeled_data = DATA.set_axis(DATA.index + 1000)
    arguments = [
        (DATA.join(table), ["null", "wave"]),
        (DATA, table.astype("Float64")),
        (DATA, table.astype(pd.SparseDtype(float, 0))),
        (DATA, sparse.coo_array(table.to_numpy())),
        (labeled_data, table),
        (labeled_data, table.set_axis(labeled_data.index)[::-1]),
    ]
    for data, outcomes in arguments:
        np.testing.assert_allclose(
            vcm.fit_outcomes(FORMULA, data, outcomes).summary()["edf"], fits.summary()["edf"][:2]
        )


@pytest.mark.parametrize(
    ("formula", "outcomes", "options", "message"),
    [
        (f"y {FORMULA}", OUTCOMES, {}, "only a right-hand side"),
        ("~ x", OUTCOMES, {}, "needs a varying term"),
        (FORMULA, OUTCOMES.to_numpy().T, {}, "Transpose it"),
        (FORMULA, OUTCOMES[::-1], {}, "pairing of their rows is ambiguous"),
        (FORMULA, OUTCOMES.assign(label="a"), {}, "these are not: 'label'"),
        (FORMULA, OUTCOMES[["null", "null"]], {}, "same name: 'null'"),
        (FORMULA, ["x"], {}, "both outcome and predictor"),
        (FORMULA, OUTCOMES[["constant", "empty"]], {}, "Every outcome is constant"),
        (FORMULA, OUTCOMES[["null"]], {"family": "poisson"}, "must be a count"),
        (FORMULA, OUTCOMES, {"weight": "x"}, "Did you mean 'weights'"),
    ],
)
def test_invalid_arguments_are_refused(formula, outcomes, options, message):
    with pytest.raises((vcm.DataError, vcm.FormulaError), match=message):
        vcm.fit_outcomes(formula, DATA, outcomes, **options)


def test_estimate_is_refused_after_the_matrix_has_changed():
    matrix = OUTCOMES[["wave"]].to_numpy(copy=True)
    fits = vcm.fit_outcomes(FORMULA, DATA, matrix)
    matrix[0] += 1
    with pytest.raises(vcm.DataError, match="have changed since the fit"):
        fits[0]


def test_saved_and_pickled_results_are_identical(fits, tmp_path):
    fits.save(tmp_path / "full.nc")
    fits.save(tmp_path / "small.nc", include_data=False)
    full, small = vcm.load(tmp_path / "full.nc"), vcm.load(tmp_path / "small.nc")
    for loaded in full, small, pickle.loads(pickle.dumps(fits)):
        pd.testing.assert_frame_equal(loaded.summary(), fits.summary())
        pd.testing.assert_frame_equal(loaded.curve("s(t)", POINTS), fits.curve("s(t)", POINTS))
    expected = fits.curve(at=POINTS, outcomes=["wave"])["estimate"]
    np.testing.assert_allclose(full["wave"].curve(at=POINTS)["estimate"], expected, atol=1e-4)
    with pytest.raises(vcm.DataError, match="include_data=False"):
        small["wave"]


def test_figures_show_the_curves_with_the_smallest_p_values(fits):
    expected_names = fits.summary()["p_constant"].nsmallest(2).index.tolist()
    axes = fits.plot(top=2)
    assert [panel.get_title().splitlines()[0] for panel in axes] == expected_names
    t, estimate = axes[0].lines[0].get_data()
    np.testing.assert_allclose(estimate, fits.curve(at=t, outcomes=expected_names[:1])["estimate"])
    panel = fits.plot_heatmap(standardize=False)
    names = [label.get_text() for label in panel.get_yticklabels()]
    assert sorted(names) == sorted(FITTED_NAMES)
    values = panel.collections[0].get_array()
    np.testing.assert_allclose(values.filled(np.nan).ravel(), fits.curve(at=t, outcomes=names)["estimate"])
    assert (np.diff(values.argmax(axis=1)) >= 0).all()


def test_command_reads_a_wide_table_or_a_matrix(fits, tmp_path, capsys):
    names = ["null", "wave", "gaps"]
    table = DATA[["t", "x"]].assign(label="cell").join(OUTCOMES[names])
    table.to_csv(tmp_path / "wide.csv", sep=";", decimal=",", na_rep="NA", index=False)
    assert main(["outcomes", str(tmp_path / "wide.csv"), FORMULA, "--out", str(tmp_path / "out")]) == 0
    assert "not outcomes: 'label'" in capsys.readouterr().err
    summary = pd.read_csv(tmp_path / "out" / "summary.csv", index_col="outcome", keep_default_na=False)
    np.testing.assert_allclose(summary[P_COLUMNS], fits.summary().loc[names, P_COLUMNS], rtol=1e-5)
    assert {path.name for path in (tmp_path / "out").glob("*_x.*")} == {"curve_x.csv", "curve_x.png", "heatmap_x.png"}
    assert vcm.load(tmp_path / "out" / "result.nc").names.tolist() == names

    io.mmwrite(tmp_path / "matrix.mtx", sparse.coo_array(OUTCOMES[names[:2]].to_numpy().T))
    (tmp_path / "names.tsv").write_text("first\tA\nsecond\tB\n")
    arguments = ["outcomes", str(tmp_path / "wide.csv"), FORMULA]
    assert main([*arguments, "--matrix", str(tmp_path / "matrix.mtx"), "--names", str(tmp_path / "names.tsv")]) == 0
    assert f"second     x {fits.summary().loc['wave', 'edf']:.4g}" in capsys.readouterr().out
    assert main([*arguments, "--outcomes", "l*"]) == 2
    assert "'label' has 'cell' at row 2" in capsys.readouterr().err


def test_command_omits_ids_and_dates_unless_they_are_selected(tmp_path, capsys):
    rng = np.random.default_rng(8)
    keys = {
        "serial": rng.permutation(ROW_COUNT) + 1000,
        "cell_id": rng.integers(10**6, size=ROW_COUNT),
        "sold": pd.date_range("2020-01-01", periods=ROW_COUNT).strftime("%Y%m%d"),
        "Year": 2020 + DATA["t"] // 366,
    }
    counts = {name: rng.poisson(50, ROW_COUNT) for name in ("ID", "IA", "IL", "IN", "KS", "KY", "ID1")}
    DATA[["t", "x"]].assign(**keys, **counts).to_csv(tmp_path / "wide.csv", index=False)
    arguments = ["outcomes", str(tmp_path / "wide.csv"), FORMULA]
    assert main(arguments) == 0
    output = capsys.readouterr()
    assert "not outcomes: 'serial', 'cell_id', 'sold', 'Year'." in output.err
    assert f"{len(counts)} outcomes (" in output.out
    assert main([*arguments, "--outcomes", "cell_id", "IA"]) == 0
    assert "2 outcomes (" in capsys.readouterr().out
