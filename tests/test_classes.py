"""The ordinal and categorical families. Most tests share the shapes of `DATA`, and so their compiled programs."""

import io
import pickle

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import stats
from scipy.special import expit, softmax
from sklearn.linear_model import LogisticRegression
from statsmodels.miscmodels.ordinal_model import OrderedModel

import jaxvcm as vcm
from jaxvcm.cli.main import main
from jaxvcm.inference.hyperparameters import build_transform
from jaxvcm.inference.laplace.derivatives import compute_derivatives, compute_weighted_gram
from jaxvcm.inference.row_batches import ExpansionPoint, RowBatch
from jaxvcm.linalg.products import to_dense
from jaxvcm.runtime.backend import select_backend
from jaxvcm.sklearn import VCMClassifier

ROW_COUNT = 600
GROUP_COUNT = 40
OUTCOMES = {"ordinal": "grade", "categorical": "brand"}
FAMILIES = list(OUTCOMES)
CURVE = "vc(x, along=z, bins=5, basis='cubic', intercept=False)"


def simulate_classes(row_count=ROW_COUNT):
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=(2, row_count))
    z = rng.uniform(0, 5, row_count)
    eta = np.sin(z) * x + 0.6 * w
    utilities = np.array([0 * z, eta, -0.5 * x - 0.3]) + rng.gumbel(size=(3, row_count))
    grade = 1 + np.digitize(eta + rng.logistic(size=row_count), [-1, 0, 1.5])
    brand = np.array(["a", "b", "c"])[utilities.argmax(axis=0)]
    return pd.DataFrame(
        {"x": x, "w": w, "z": z, "g": np.arange(row_count) % GROUP_COUNT, "grade": grade, "brand": brand}
    )


DATA = simulate_classes()


def build_model(family, terms="x + w", data=DATA, outcome=None, **options):
    return vcm.Model(f"{outcome or OUTCOMES[family]} ~ {terms}", data, family=family, **options)


def fit_reference(family, data=DATA, outcome=None, columns=("x", "w"), **options):
    y, x = data[outcome or OUTCOMES[family]], data[list(columns)]
    model = OrderedModel(y, x, distr="logit") if family == "ordinal" else sm.MNLogit(y, sm.add_constant(x))
    return model.fit(method="newton", disp=False, **options)


def transform_reference(reference, covariance=None):
    """Return estimates and standard errors in the order of `summary()`. statsmodels has the cutpoints' log gaps."""
    estimates = np.asarray(reference.params).T.ravel()
    jacobian = np.eye(len(estimates))
    if isinstance(reference.model, OrderedModel):
        start = reference.model.k_vars
        jacobian[start:, start:] = np.tril(np.append(1, np.exp(estimates[start + 1 :])))
        estimates = np.append(estimates[:start], reference.model.transform_threshold_params(estimates)[1:-1])
    covariance = np.asarray(reference.cov_params()) if covariance is None else covariance
    return estimates, np.sqrt(np.diagonal(jacobian @ covariance @ jacobian.T))


def assert_equal_to_reference(estimate, reference):
    expected_estimates, expected_errors = transform_reference(reference)
    np.testing.assert_allclose(estimate.summary().estimate, expected_estimates, rtol=1e-6)
    np.testing.assert_allclose(estimate.summary().se, expected_errors, rtol=1e-5)
    assert estimate.log_likelihood == pytest.approx(reference.llf, rel=1e-9)
    assert estimate.aic == pytest.approx(reference.aic, rel=1e-9)


@pytest.mark.parametrize("family", FAMILIES)
def test_estimates_and_predictions_equal_statsmodels(family):
    estimate, reference = build_model(family).optimize(), fit_reference(family)
    assert_equal_to_reference(estimate, reference)
    prediction = estimate.predict()
    np.testing.assert_allclose(prediction["estimate"], reference.predict(), rtol=1e-6)
    assert list(prediction["estimate"]) == sorted(DATA[OUTCOMES[family]].unique())
    draws = estimate.predict_draws(DATA[:5])
    np.testing.assert_allclose(draws.sum(axis=2), 1)
    for summary, level in ("lower", 0.025), ("upper", 0.975):
        np.testing.assert_allclose(prediction[summary][:5], np.quantile(draws, level, axis=0), rtol=0.04)
    observed = pd.get_dummies(DATA[OUTCOMES[family]]).to_numpy()
    np.testing.assert_allclose(estimate.residuals("response"), observed - reference.predict(), atol=1e-6)
    assert stats.kstest(estimate.residuals(), "norm").pvalue > 0.01


@pytest.mark.filterwarnings("ignore:Non-proportional odds")
@pytest.mark.parametrize("family", FAMILIES)
def test_estimates_equal_statsmodels_on_an_election_survey(family):
    data = sm.datasets.anes96.load_pandas().data[:ROW_COUNT]
    data = data.assign(PID=np.digitize(data.PID, [2, 3, 5] if family == "ordinal" else [2, 5]))
    columns = ["selfLR", "age"]
    estimate = build_model(family, " + ".join(columns), data, "PID").optimize()
    assert_equal_to_reference(estimate, fit_reference(family, data, "PID", columns))


@pytest.mark.parametrize("family", FAMILIES)
def test_sandwiches_equal_sums_of_the_reference_scores(family):
    reference = fit_reference(family)
    scores = reference.model.score_obs(np.asarray(reference.params).T.ravel())
    bread = np.asarray(reference.cov_params())
    cluster_scores = pd.DataFrame(scores).groupby(DATA.g).sum().to_numpy()
    correction = GROUP_COUNT / (GROUP_COUNT - 1) * (ROW_COUNT - 1) / (ROW_COUNT - len(bread))
    model = build_model(family)
    for exact, adjusted, meat in (
        ({"cov": "HC0"}, {"cov": "robust"}, scores.T @ scores),
        ({"cov": "CR1", "cluster": "g"}, {"cluster": "g"}, correction * cluster_scores.T @ cluster_scores),
    ):
        expected = transform_reference(reference, bread @ meat @ bread)[1]
        np.testing.assert_allclose(model.optimize(**exact).summary().se, expected, rtol=1e-4)
        np.testing.assert_allclose(model.optimize(**adjusted).summary().se, expected, rtol=0.02)


def test_categorical_effects_equal_statsmodels():
    expected = fit_reference("categorical").get_margeff()
    effect = build_model("categorical").optimize().estimate_effect("w")
    assert effect["class"].tolist() == ["a", "b", "c"]
    np.testing.assert_allclose(effect.estimate, expected.margeff[1], rtol=1e-5)
    np.testing.assert_allclose(effect.sd, expected.margeff_se[1], rtol=1e-4)


def test_results_do_not_depend_on_the_first_class():
    first, second = (
        build_model("categorical", CURVE, outcome=outcome).optimize()
        for outcome in ("brand", "C(brand, levels=['c', 'a', 'b'])")
    )
    np.testing.assert_allclose(second.predict()[first.predict().columns], first.predict(), atol=1e-6)
    np.testing.assert_allclose(second.terms().filter(like="p_"), first.terms().filter(like="p_"), rtol=1e-3)
    curves = first.curve("x", at=[1.5, 4.5])
    assert curves["class"].tolist() == ["b", "b", "c", "c"]
    assert (np.abs(curves.estimate - [*np.sin([1.5, 4.5]), -0.5, -0.5]) < 3 * curves.sd).all()
    np.testing.assert_allclose(second.curve("brand[a]:x", at=[1.5, 4.5]).estimate, -curves.estimate[2:], atol=1e-6)
    assert first.test("x").p_value < 1e-6
    assert "b vs. a" in first.plot()[0].get_ylabel().replace("\n", " ")


@pytest.mark.parametrize("family", FAMILIES)
def test_two_classes_give_the_bernoulli_posterior_density(family, float64):
    data = DATA.assign(y=1 * (DATA.brand == "b"))
    actual, expected = (build_model(name, CURVE, data, "y").design.build_problem() for name in (family, "bernoulli"))
    rng = np.random.default_rng(0)
    params = {name: rng.uniform(0.1, 1, site.shape()) for name, site in expected.prior.get_sites().items()}
    log_density = jax.jit(vcm.core.log_density)
    np.testing.assert_allclose(log_density(actual, params), log_density(expected, params), rtol=1e-10)


@pytest.mark.parametrize("family", FAMILIES)
def test_host_and_device_information_equal_the_dense_product(family, float64):
    problem = build_model(family, "vc(x, along=z, bins=2) + (1 + w | g)").design.build_problem()
    size = sum(problem.prior.sizes)
    coefficients = problem.prior.coefficients(problem.prior.loc) + np.random.default_rng(0).normal(0, 0.1, size)
    weights = compute_derivatives(problem, problem.rows.compute_predictor(coefficients), {}).working_weights
    matrices = to_dense(problem.rows, size).reshape(len(weights), ROW_COUNT, size)
    expected = np.einsum("irp,ijr,jrq->pq", matrices, weights, matrices, optimize=True)
    assert problem.prior.block_diagonal_term_count == 2
    np.testing.assert_allclose(compute_weighted_gram(problem, weights).matvec(np.eye(size)), expected, atol=1e-9)
    batch = RowBatch([problem.data], ROW_COUNT, select_backend())
    (expansion,) = batch.expand([ExpansionPoint(coefficients, build_transform({}, {}), np.zeros(0))])
    np.testing.assert_allclose(expansion.information, expected, atol=1e-9)
    covariance = np.linalg.inv(expected + np.eye(size))
    row_covariance = np.einsum("irp,pq,jrq->ijr", matrices, covariance, matrices, optimize=True)
    np.testing.assert_allclose(problem.rows.compute_row_variance(covariance), row_covariance, atol=1e-9)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_subsampled_fit_agrees_with_maximum_likelihood(family):
    data = simulate_classes(12_000)
    reference = fit_reference(family, data)
    fit = build_model(family, data=data).fit(method="laplace", chains=2)
    assert [(check.passed, check.row_count) for check in fit.surrogate_checks] == [(True, 256)]
    expected_estimates, expected_errors = transform_reference(reference)
    np.testing.assert_allclose((fit.summary()["mean"] - expected_estimates) / expected_errors, 0, atol=0.1)
    np.testing.assert_allclose(fit.summary().sd, expected_errors, rtol=0.07)
    assert fit.waic().deviance == pytest.approx(reference.aic, abs=1.5)
    np.testing.assert_allclose(fit.predict(data[:9])["estimate"], reference.predict()[:9], atol=0.002)
    effect = fit.estimate_effect("w", values=(0, 1))
    columns = data[["x", "w"]] if family == "ordinal" else sm.add_constant(data[["x", "w"]])
    lower, upper = (np.mean(reference.predict(columns.assign(w=value)), axis=0) for value in (0, 1))
    np.testing.assert_allclose(effect.estimate, upper - lower, atol=0.001)


def test_a_class_of_one_row_has_a_gamma_posterior_for_its_width():
    data = DATA.assign(grade=np.where(DATA.index == 0, 2.5, np.minimum(DATA.grade, 3)))
    with pytest.warns(vcm.ModelWarning, match=r"fewer than 5 rows in the class 2.5 \(1\)"):
        model = build_model("ordinal", "1", data)
    fit = model.fit(chains=2)
    assert fit.converged
    probability = fit.predict_draws(data[:1])[:, 0, 2]  # a flat prior gives Beta(2, rows), nearly
    expected = stats.beta(2, ROW_COUNT).ppf([0.25, 0.5, 0.9])
    np.testing.assert_allclose(np.quantile(probability, [0.25, 0.5, 0.9]), expected, rtol=0.2)


@pytest.mark.filterwarnings("ignore::jaxvcm.ModelWarning")
@pytest.mark.parametrize("class_size", [1, 5])
def test_normal_draws_keep_the_cutpoints_of_a_small_class_in_order(class_size):
    is_small = (DATA.g == 0) & (DATA.index < class_size * GROUP_COUNT)
    data = DATA.assign(grade=np.where(is_small, 2.5, np.minimum(DATA.grade, 3)))
    estimate = build_model("ordinal", data=data).optimize()
    assert estimate.predict_draws(data[:1]).min() > 0
    assert estimate.waic().deviance == pytest.approx(estimate.aic, abs=2)
    assert estimate.loo().deviance == pytest.approx(estimate.aic, abs=3)
    clustered = build_model("ordinal", data=data, cluster="g").optimize()
    assert clustered.loo().p_eff < 10 * class_size  # one cluster holds the class, so its rows are held out together


def test_compare_accepts_any_order_of_the_same_classes():
    estimates = {
        "ordinal": build_model("ordinal").optimize(),
        "reversed": build_model("ordinal", outcome="C(grade, levels=[4, 3, 2, 1])").optimize(),
    }
    assert vcm.compare(estimates).elpd_diff.abs().max() < 0.2
    other = build_model("ordinal", data=DATA.assign(grade=np.roll(DATA.grade, 1))).optimize()
    with pytest.raises(vcm.DataError, match="different rows or outcomes"):
        vcm.compare({**estimates, "other": other})


def test_ordinal_takes_its_order_from_a_dtype_or_levels():
    names = ["poor", "fair", "good", "best"]
    text = np.array(names)[DATA.grade - 1]
    expected = build_model("ordinal").optimize().summary().estimate
    data = DATA.assign(text=text, ordered=pd.Categorical(text, [*names, "unused"], ordered=True))
    with pytest.warns(vcm.ModelWarning, match="No row of 'ordered' has the class 'unused'"):
        models = [build_model("ordinal", data=data, outcome=each) for each in ("ordered", f"C(text, levels={names})")]
    for model in models:
        summary = model.optimize().summary()
        np.testing.assert_allclose(summary.estimate, expected)
        assert summary.index[2] == "cutpoint[poor|fair]"
    for column in text, pd.Categorical(text, names):
        with pytest.raises(vcm.DataError, match=r"needs the order.*C\(text, levels=\["):
            build_model("ordinal", data=DATA.assign(text=column), outcome="text")


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("ordinal", {"outcome": "z"}, "allows 50 classes"),
        ("ordinal", {"terms": "0 + x"}, "include the intercept"),
        ("ordinal", {"terms": "x | g"}, "Absorbed fixed effects"),
        ("ordinal", {"correlation": "shared(g)"}, "no correlation model"),
        ("ordinal", {"priors": {"Intercept": dist.Normal(0, 1)}}, "has cutpoints"),
        ("categorical", {"dispersion": "x"}, "does not apply"),
        ("categorical", {"offset": "z"}, "offset is ambiguous"),
        ("categorical", {"priors": {"x": dist.Laplace(0, 1)}}, "must be Normal"),
    ],
)
def test_unsupported_options_are_refused(family, options, message):
    with pytest.raises(vcm.DataError, match=message):
        build_model(family, **options)


@pytest.mark.parametrize("family", FAMILIES)
def test_separation_is_named_and_the_posterior_mode_is_finite(family):
    data = DATA.assign(grade=np.digitize(DATA.x, [-1, 0, 1]), brand=np.where(DATA.x > 1, "z", DATA.w > DATA.z - 2))
    model = build_model(family, data=data)
    with pytest.raises(vcm.DataError, match="Separation: 'x' predicts"):
        model.optimize()
    assert model.optimize(method="map").converged


@pytest.mark.filterwarnings("ignore:Autocorrelation")
def test_check_finds_classes_that_neighbors_on_a_surface_share():
    data = DATA.assign(brand=DATA.brand.to_numpy()[DATA.index // 2], z=DATA.index // 2 % 20, w=DATA.index // 40)
    report = build_model("categorical", "s(z, w, bins=1)", data).optimize().check()
    assert "spatial correlation" in [finding.kind for finding in report]


def test_check_finds_non_proportional_odds():
    assert "non-proportional odds" not in [finding.kind for finding in build_model("ordinal").optimize().check()]
    latent = np.random.default_rng(1).logistic(size=ROW_COUNT) * np.exp(0.6 * DATA.w)
    with pytest.warns(vcm.ModelWarning, match="the effect of w differs between the cutpoints"):
        build_model("ordinal", data=DATA.assign(grade=np.digitize(latent, [-1, 0, 1.5]))).optimize()


@pytest.mark.parametrize("family", FAMILIES)
def test_saved_results_predict_the_same(family, tmp_path):
    estimate = build_model(family).optimize()
    copies = [pickle.loads(pickle.dumps(estimate))]
    for include_data in True, False:
        estimate.save(tmp_path / "result.nc", include_data)
        copies.append(vcm.load(tmp_path / "result.nc"))
    for copy in copies:
        pd.testing.assert_frame_equal(copy.predict(DATA[:3]), estimate.predict(DATA[:3]))


def test_the_command_line_reads_an_order_and_predicts_each_class(tmp_path, capsys):
    names = ["poor", "fair", "good", "best"]
    path, output_directory = str(tmp_path / "data.csv"), tmp_path / "out"
    DATA.assign(grade=np.array(names)[DATA.grade - 1]).to_csv(path, index=False)
    formula = f"C(grade, levels={names}) ~ x + w"
    assert main(["fit", path, formula, "--family", "ordinal", "--method", "mle", "--out", str(output_directory)]) == 0
    assert "poor &lt; fair" in (output_directory / "report.html").read_text()
    capsys.readouterr()
    assert main(["predict", str(output_directory / "result.nc"), path]) == 0
    table = pd.read_csv(io.StringIO(capsys.readouterr().out))
    x_slope, w_slope, cutpoint = transform_reference(fit_reference("ordinal"))[0][:3]
    np.testing.assert_allclose(
        table["estimate[poor]"], expit(cutpoint - x_slope * DATA.x - w_slope * DATA.w), rtol=1e-4
    )


def test_the_classifier_equals_multinomial_logistic_regression():
    features = DATA[["x", "w"]]
    classifier = VCMClassifier(method="mle").fit(features, DATA.brand)
    reference = LogisticRegression(alpha=0, tol=1e-10).fit(features, DATA.brand)
    expected = softmax(reference.decision_function(features), axis=1)
    np.testing.assert_allclose(classifier.predict_proba(features), expected, atol=1e-5)
    np.testing.assert_array_equal(classifier.predict(features), reference.predict(features))
