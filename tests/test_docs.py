"""Runs the `python` blocks of each page in order, and checks what they print against the truth or the page's text."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest

import jaxvcm as vcm

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = {
    page.name: re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL) for page in PAGES
}
CURVE_POINTS = [1, 2.5, 4]
TRUE_CURVE = [0.45, 0, 0.45]  # (x1 - 2.5)^2 / 5


def check_curve(curve, tolerance):
    assert curve.x1.tolist() == CURVE_POINTS
    np.testing.assert_allclose(curve.estimate, TRUE_CURVE, atol=tolerance)
    assert (curve.lower < curve.estimate).all()
    assert (curve.estimate < curve.upper).all()
    assert (curve.upper - curve.lower < 3 * tolerance).all()


def check_readme(effect, test):
    assert effect.age.tolist() == [25, 60]
    np.testing.assert_allclose(effect.estimate, [0.18, 0], atol=0.005)
    assert (effect.lower > 0).tolist() == [True, False]
    assert str(test).startswith("Is college constant?")
    assert 1e-5 < test.p_value < 1e-3


def check_effects(slopes, ratio, means):
    data = vcm.datasets.quadratic(sigma=0.5)
    coefficient = vcm.datasets.quadratic_effect(np.array([[1], [2.5]]))
    mean = np.exp(1 + 2 * np.array([[1], [2.5]]) + coefficient * data.x2.to_numpy() + 0.5**2 / 2)
    assert (np.abs(slopes.estimate - np.mean(coefficient * mean, axis=1)) < 3 * slopes.sd).all()
    assert slopes.estimate[0] == pytest.approx(np.mean(0.45 * mean[0]), rel=0.2)
    assert ratio.estimate.item() == pytest.approx(np.exp(2 * 0.45), rel=0.1)
    assert means.estimate.item() == pytest.approx(np.exp(3 + 3 * 0.45 + 0.5**2 / 2), rel=0.1)


def check_sklearn(parameters, curve):
    assert parameters == {"formula": "~ vc(x2, along=x1)"}
    check_curve(curve, tolerance=0.05)


def check_formulas(model):
    assert "y ~ vc(x2, along=x1)" in str(model)
    assert "Rows: 1,000" in str(model)
    assert "s(x1)" in str(model)
    assert "adaptive" in str(model)


def check_model(fit):
    assert "NUTS, 4 x 1,000 draws" in str(fit)
    assert fit.summary()["mean"]["x1"] == pytest.approx(2, abs=0.03)
    assert fit.summary()["mean"]["sigma"] == pytest.approx(0.1, abs=0.01)


def check_fitting(table, waic, best_bin_count, weights, estimate, boundary):
    assert table.index.tolist() == list(range(1, 13))
    assert waic.elpd == pytest.approx(table.elpd[5])
    assert table.elpd[best_bin_count] > table.elpd[5]
    assert weights.sum() == pytest.approx(1)
    assert weights.loc[:4].sum() < 0.05
    assert "bought ~ temperature" in str(estimate)
    assert boundary["estimate"] == pytest.approx(30.3112, abs=1e-3)


def check_results(curve, contrast, test, terms, check_report, prediction, comparison):
    check_curve(curve, tolerance=0.2)
    assert abs(contrast["estimate"]) == pytest.approx(0.45, abs=0.15)
    assert str(test).startswith("Is x2 linear?")
    assert test.p_value < 1e-10
    assert terms.p_linear["x2"] == test.p_value
    assert check_report.ok
    assert prediction.estimate.item() == pytest.approx(1 + 2 * 1 + 0.45 * 3, abs=0.2)
    assert (prediction.upper - prediction.lower).item() == pytest.approx(2 * 1.96 * 0.5, rel=0.1)
    assert comparison.index.tolist() == ["varying", "linear"]


def check_extending(nuts_mean, nuts_sd, svi_mean, svi_sd, influential_row, direction, sweep):
    np.testing.assert_array_less(np.abs(nuts_mean - np.array(TRUE_CURVE)), 3 * nuts_sd)
    np.testing.assert_array_less(nuts_sd, 0.05)
    np.testing.assert_array_less(np.abs(svi_mean - nuts_mean), nuts_sd)
    np.testing.assert_allclose(svi_sd, nuts_sd, rtol=0.3)
    np.testing.assert_allclose(direction, [0.8, -0.6, 0], atol=0.03)
    data = vcm.datasets.quadratic(n=200, sigma=0.5)
    formula = "y ~ x1 + vc(x2, along=x1, bins=4)"
    slope = vcm.Model(formula, data).optimize(cov="robust").summary().loc["x1"]
    reduced_slope = vcm.Model(formula, data.drop(index=int(influential_row))).optimize().summary().loc["x1"]
    # Deleting one row changes an estimate by se / sqrt(rows), in root mean square.
    assert abs(reduced_slope.estimate - slope.estimate) > 3 * slope.se / np.sqrt(len(data))
    assert sweep.bins == [2, 4]
    assert sweep.problems == {}
    assert sweep.best("max").bins == 4


def check_storage(prediction, curve):
    assert prediction.estimate.item() == pytest.approx(1 + 2 * 1 + 0.45 * 3, abs=0.05)
    np.testing.assert_allclose(curve.estimate, [0.45, 0.05], atol=0.02)


def check_errors(description, forecast):
    assert description.startswith("dispersion='none', correlation='ar1(day)'")
    np.testing.assert_allclose(forecast.sd, [1, 1 / np.sqrt(1 - 0.7**2)], rtol=0.1)


def check_panels(curve):
    np.testing.assert_allclose(curve.estimate, [0.25, 0.75], atol=0.07)


def check_classes(curve, probabilities, effect):
    assert curve["class"].tolist() == ["car", "car", "train", "train"]
    assert (np.abs(curve.estimate - [-0.6, 0.6, -0.5, -0.5]) < 3 * curve.sd).all()
    odds = np.exp([0, 0.6, -0.5])
    np.testing.assert_allclose(probabilities.iloc[0], odds / odds.sum(), atol=0.06)
    assert effect.estimate.sum() == pytest.approx(0, abs=1e-9)
    assert effect.lower[1] > 0 > effect.upper[2]


def check_families(ratios, quantiles):
    np.testing.assert_allclose(ratios.estimate, np.exp([0.3, 0.6]), rtol=0.05)
    assert (np.abs(quantiles.estimate - 1.2816 * np.array([1, 3])) < 3 * quantiles.sd).all()
    assert (quantiles.sd < 0.2).all()


def check_surfaces(curve, test_along_u, test_along_v):
    np.testing.assert_allclose(curve.estimate, np.sin([1.5, 4.5]), atol=0.08)
    assert test_along_u.p_value < 1e-10
    assert test_along_v.p_value > 0.05


def check_influence(influence, found, curve):
    assert influence.index[0] in found.index
    assert str(found).startswith(f"Dropping these {len(found)} of 1,000 rows")
    assert curve.lower.item() == pytest.approx(found.lower)
    assert curve.lower.item() < 0 < curve.estimate.item()


def check_outcomes(discoveries, curve):
    assert discoveries.index.tolist() == [0, 1, 2, 3, 4]
    np.testing.assert_allclose(curve.estimate, np.sin([1.5, 4.5]), atol=0.25)


OUTPUT_CHECKS = {
    "families.md": check_families,
    "classes.md": check_classes,
    "effects.md": check_effects,
    "sklearn.md": check_sklearn,
    "errors.md": check_errors,
    "README.md": check_readme,
    "extending.md": check_extending,
    "fitting.md": check_fitting,
    "formulas.md": check_formulas,
    "influence.md": check_influence,
    "model.md": check_model,
    "outcomes.md": check_outcomes,
    "panels.md": check_panels,
    "results.md": check_results,
    "storage.md": check_storage,
    "surfaces.md": check_surfaces,
}


@pytest.mark.parametrize("page_name", [name for name, blocks in EXAMPLES.items() if blocks])
def test_examples_print_the_expected_values(page_name, tmp_path, monkeypatch):
    assert page_name in OUTPUT_CHECKS, "A page with examples needs an entry in OUTPUT_CHECKS."
    monkeypatch.chdir(tmp_path)
    printed_values = []

    def record_print(*values, **options):
        print(*values, **options)
        printed_values.extend(values)

    exec("\n".join(EXAMPLES[page_name]), {"print": record_print})
    OUTPUT_CHECKS[page_name](*printed_values)


def test_links_resolve():
    for page in PAGES:
        for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / link).exists(), f"{page.name}: {link}"


def test_the_api_reference_is_current():
    expected = runpy.run_path(str(ROOT / "docs/build_api.py"))["build_reference"]()
    assert (ROOT / "docs/api.md").read_text(encoding="utf-8") == expected, "Run python docs/build_api.py"
