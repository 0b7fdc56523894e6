"""Intervals and tests that allow for a sweep's choice of the number of bins."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxvcm as vcm

GRID = np.linspace(0.05, 0.95, 19)


def sweep_sine(seed, row_count, bin_counts):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({"z": rng.uniform(size=row_count), "x": rng.normal(size=row_count)})
    data["y"] = 0.5 * np.sin(2 * np.pi * data.z) * data.x + rng.normal(size=row_count)
    return vcm.Model("y ~ vc(x, along=z, range=(0, 1))", data).sweep(bin_counts, method="laplace", chains=1)


@pytest.fixture(scope="module")
def sweep():
    return sweep_sine(0, 400, range(1, 7))


def test_best_keeps_its_lines_and_takes_the_uncertainty_of_the_stack(sweep):
    best = sweep.best()
    conditional = sweep[best.bins]
    rows = pd.DataFrame({"z": GRID, "x": 1.0})
    for compute in (lambda result: result.curve("x", GRID), lambda result: result.predict(rows)):
        actual = compute(best)
        stacked = compute(sweep)
        pd.testing.assert_frame_equal(stacked, compute(sweep.average()))
        assert_allclose(actual.estimate, compute(conditional).estimate)
        assert_allclose(actual.upper, np.maximum(stacked.upper, actual.estimate))
        assert_allclose(actual.sd**2, stacked.sd**2 + (stacked.estimate - actual.estimate) ** 2)
        assert not np.allclose(actual.upper, compute(conditional).upper)


def test_summary_of_best_has_the_uncertainty_of_the_stack_about_each_line(sweep):
    best = sweep.best()
    actual, conditional = best.summary(), sweep[best.bins].summary()
    assert_allclose(actual["mean"], conditional["mean"])
    z = (np.arange(8) + 0.5) / 8 / best.bins
    slopes, levels = np.polyfit(z - z.mean(), sweep.average().curve_draws("x", z).T, 1)
    for name, draws in ("x.level[1]", levels), ("x.slope[1]", slopes):
        row = actual.loc[name]
        assert_allclose([row.lower, row.upper], np.quantile(draws, [0.025, 0.975]))
        assert row.sd != pytest.approx(conditional.sd[name], rel=0.01)


def test_best_combines_the_tests_of_the_candidates(sweep):
    best = sweep.best()
    p_values = np.array([sweep[bins].test("x").p_value for bins in range(best.bins, 7)])
    expected = 0.5 - np.arctan(np.sum(np.tan((0.5 - p_values) * np.pi)) / 6) / np.pi
    assert best.test("x").p_value == pytest.approx(expected, rel=1e-4)


def test_best_survives_saving(sweep, tmp_path):
    sweep.best().save(tmp_path / "best.nc")
    loaded = vcm.load(tmp_path / "best.nc")
    pd.testing.assert_frame_equal(loaded.curve("x"), sweep.best().curve("x"))
    pd.testing.assert_frame_equal(loaded.terms(), sweep.best().terms())


@pytest.mark.filterwarnings("ignore::jaxvcm.errors.ModelWarning")  # some bins are nearly empty
def test_fit_with_an_unreliable_criterion_is_listed_and_never_used():
    sweep = sweep_sine(1, 80, [1, 2, 17])
    assert len(sweep[17].loo().unreliable_rows) > 20
    assert list(sweep.problems) == [17]
    assert "WAIC is unreliable" in sweep.problems[17]
    assert sweep.average().weights[17] == 0
    assert sweep.best("max").bins < 17
