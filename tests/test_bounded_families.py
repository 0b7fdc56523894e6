"""The gamma and beta families, against SciPy, statsmodels and simulations with known coefficients."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from helpers import MAX_Z_SCORE, TEXTBOOK_ERRORS, compute_rmse, compute_sine_effect, simulate_data
from scipy import optimize, special, stats
from statsmodels.othermod.betareg import BetaModel

import jaxvcm as vcm
from jaxvcm import core
from jaxvcm.core.families import FAMILIES
from jaxvcm.core.special import compute_trigamma

BOUNDED_FAMILIES = ("gamma", "beta")
PHI = {"gamma": 0.3, "beta": 12.0}
DISPERSION_SLOPES = {"gamma": 0.8, "beta": -0.8}


def build_distribution(family, eta, phi):
    if family == "gamma":
        return stats.gamma(1 / phi, scale=phi * np.exp(eta))
    return stats.beta(phi * special.expit(eta), phi * special.expit(-eta))


def simulate_bounded(family, slope=0.0, seed=0, effect=lambda z: 0.5, row_count=400):
    """`slope` is that of log phi in z."""
    data = simulate_data(row_count=row_count, seed=seed)
    eta = (0.2 * data.z - 1 + effect(data.z) * data.x).to_numpy()
    distribution = build_distribution(family, eta, PHI[family] * np.exp(slope * (data.z.to_numpy() - 1.5)))
    return data.assign(y=distribution.rvs(random_state=np.random.default_rng([seed, 1])), eta=eta)


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("family", BOUNDED_FAMILIES)
def test_log_density_equals_scipy(family):
    eta = np.linspace(-3, 3, 7)[:, None]
    phi = np.geomspace(1e-3, 3, 5) ** FAMILIES[family].dispersion_power * {"gamma": 1, "beta": 10}[family]
    distribution = build_distribution(family, eta, phi)
    y = distribution.ppf(0.3)
    np.testing.assert_allclose(FAMILIES[family].log_prob(y, eta, 1.0, {"phi": phi}), distribution.logpdf(y), atol=1e-8)
    reference = FAMILIES[family].build_distribution(eta, 1.0, {"phi": phi})
    np.testing.assert_allclose(reference.log_prob(y), distribution.logpdf(y), atol=1e-6)
    np.testing.assert_allclose(compute_trigamma(phi), special.polygamma(1, phi), rtol=1e-6)


def test_gamma_equals_statsmodels():
    data = simulate_bounded("gamma")
    estimate = vcm.Model("y ~ x + z", data, family="gamma", offset="o").optimize()
    link = sm.families.links.Log()
    expected = smf.glm("y ~ x + z", data, offset=data.o, family=sm.families.Gamma(link)).fit(tol=1e-12)
    # statsmodels evaluates `llf` at Pearson's dispersion, so maximize its log-likelihood over the dispersion.
    best = optimize.minimize_scalar(lambda phi: -expected.model.loglike(expected.params, phi), bounds=(0.1, 1))
    summary = estimate.summary()
    np.testing.assert_allclose(summary.estimate[expected.params.index], expected.params, rtol=1e-6)
    assert summary.estimate["phi"] == pytest.approx(best.x, rel=1e-4)
    assert estimate.log_likelihood == pytest.approx(-best.fun, rel=1e-7)


def test_beta_equals_statsmodels():
    data = simulate_bounded("beta")
    estimate = vcm.Model("y ~ x + z", data, family="beta").optimize()
    expected = BetaModel.from_formula("y ~ x + z", data).fit(disp=False, gtol=1e-8)
    summary = estimate.summary()
    np.testing.assert_allclose(summary.estimate[:3], expected.params[:3], rtol=1e-5)
    np.testing.assert_allclose(summary.se[:3], expected.bse[:3], rtol=1e-5)
    assert summary.estimate["phi"] == pytest.approx(np.exp(expected.params.iloc[3]), rel=1e-5)
    assert estimate.log_likelihood == pytest.approx(expected.llf, rel=1e-7)


def test_beta_with_a_dispersion_formula_agrees_with_statsmodels():
    data = simulate_bounded("beta", DISPERSION_SLOPES["beta"])
    estimate = vcm.Model("y ~ x + z", data, family="beta", dispersion="z").optimize()
    expected = BetaModel.from_formula("y ~ x + z", data, exog_precision_formula="~ z").fit(disp=False)
    actual = estimate.summary().estimate[["Intercept", "x", "z", "phi:Intercept", "phi:z"]].to_numpy()
    assert (np.abs(actual - expected.params) / expected.bse < [0.2, 0.2, 0.2, 1, 1]).all()
    assert estimate.log_likelihood == pytest.approx(expected.llf, abs=0.5)


@pytest.mark.parametrize("family", BOUNDED_FAMILIES)
def test_automatic_dispersion_gives_calibrated_predictions_and_survives_saving(family, tmp_path):
    data, new_data = (simulate_bounded(family, DISPERSION_SLOPES[family], seed) for seed in (0, 1))
    estimate = vcm.Model("y ~ x + z", data, family=family).optimize()
    assert "dispersion='s(z)'" in estimate.error_model
    curve = estimate.curve("phi:s(z)", at=[0.5, 2.5])
    assert np.diff(curve.estimate).item() == pytest.approx(2 * DISPERSION_SLOPES[family], abs=0.5)
    assert stats.kstest(estimate.residuals("quantile"), "norm").pvalue > 0.05
    predictions = estimate.predict(new_data, kind="observation", prob=0.8)
    coverage = new_data.y.between(predictions.lower, predictions.upper).groupby(new_data.z > 1.5).mean()
    np.testing.assert_allclose(coverage, 0.8, atol=0.09)
    estimate.save(tmp_path / "estimate.nc")
    for copy in vcm.load(tmp_path / "estimate.nc"), pickle.loads(pickle.dumps(estimate)):
        pd.testing.assert_frame_equal(copy.predict(new_data, kind="observation", prob=0.8), predictions)
    textbook = vcm.Model("y ~ x + z", data, family=family, **TEXTBOOK_ERRORS)
    with pytest.warns(vcm.ModelWarning, match=r"Unequal variance.*dispersion='s\(z\)'"):
        textbook.optimize()


def test_gamma_errors_hold_for_a_lognormal_outcome():
    data = simulate_bounded("gamma")
    data["y"] = np.exp(data.eta + np.random.default_rng(3).normal(size=len(data)))
    estimate = vcm.Model("y ~ x + z", data, family="gamma").optimize()
    model = smf.glm("y ~ x + z", data, family=sm.families.Gamma(sm.families.links.Log()))
    assert "HC3" in estimate.error_model
    np.testing.assert_allclose(estimate.summary().se[:3], model.fit(cov_type="HC0").bse, rtol=0.06)


def test_precision_weights_multiply_the_gamma_shape():
    data = simulate_bounded("gamma")
    data["y"] = build_distribution("gamma", data.eta, 1 / data.t).rvs(random_state=0)
    model = vcm.Model("y ~ x + z", data, family="gamma", weights="t", weight_type="precision", **TEXTBOOK_ERRORS)
    estimate = model.optimize()
    phi = estimate.summary().estimate["phi"] * data.t.mean()
    expected = build_distribution("gamma", estimate.predict(kind="link").estimate, phi / data.t).logpdf(data.y)
    assert phi == pytest.approx(1, abs=0.2)
    assert estimate.log_likelihood == pytest.approx(expected.sum())
    problem = model.problem()
    assert float(core.log_likelihood(problem, problem.start).sum()) == pytest.approx(expected.sum(), abs=0.1)


@pytest.mark.parametrize("family", BOUNDED_FAMILIES)
def test_draws_recover_a_curve_from_a_subsample(family):
    data = simulate_bounded(family, effect=compute_sine_effect, row_count=6000)
    fit = vcm.Model("y ~ z + vc(x, along=z, bins=6)", data, family=family).fit(chains=1, draws=600)
    assert fit.surrogate_checks[-1].passed
    assert fit.surrogate_checks[-1].row_count < len(data)
    curve = fit.curve("x")
    assert compute_rmse(curve.estimate, compute_sine_effect(curve.z)) < 0.05
    phi = fit.summary().loc["phi"]
    assert abs(phi["mean"] - PHI[family]) < MAX_Z_SCORE * phi.sd < 0.1 * PHI[family]
    mean = build_distribution(family, data.eta, PHI[family]).mean()
    slope = compute_sine_effect(data.z) * mean * (1 if family == "gamma" else 1 - mean)
    effect = fit.estimate_effect("x").iloc[0]
    assert abs(effect.estimate - slope.mean()) < MAX_Z_SCORE * effect.sd < 0.03


@pytest.mark.parametrize(
    ("family", "value", "message"),
    [
        ("gamma", 0.0, "y' is 0 at row 7.*zeros with family='bernoulli'"),
        ("gamma", -1.0, "y' is -1 at row 7.*positive"),
        ("beta", 1.0, r"y' is 1 at row 7.*strictly between.*\(y \* \(n - 1\) \+ 0.5\) / n"),
        ("beta", 45.0, r"y' is 45 at row 7.*I\(y / 100\)"),
    ],
)
def test_outcome_outside_the_support_is_refused_with_a_remedy(family, value, message):
    data = simulate_bounded(family)
    data.loc[7, "y"] = value
    with pytest.raises(vcm.DataError, match=message):
        vcm.Model("y ~ x", data, family=family)


def test_percentages_can_be_rescaled_in_the_formula():
    data = simulate_bounded("beta")
    expected = vcm.Model("y ~ x + z", data, family="beta").optimize()
    actual = vcm.Model("I(y / 100) ~ x + z", data.assign(y=100 * data.y), family="beta").optimize()
    np.testing.assert_allclose(actual.summary().estimate, expected.summary().estimate, rtol=1e-6)
