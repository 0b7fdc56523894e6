"""The scikit-learn estimators, in scikit-learn's own checks and tools."""

import pickle

import numpy as np
import pytest
from helpers import TEXTBOOK_ERRORS, simulate_data
from scipy.special import expit
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_checks

import jaxvcm as vcm
from jaxvcm.sklearn import VCMClassifier, VCMRegressor

DATA = simulate_data()
FEATURES = DATA[["x", "z"]]
# The classifier compiles a program for each shape, so it skips the checks of the base class that both share.
CLASSIFIER_CHECK_KEYWORDS = ("classifiers", "multiclass", "proba", "tags", "init", "constructible", "unfitted")


def get_check_name(check):
    return check.func.__name__


def generate_checks():
    for estimator in VCMRegressor(), VCMClassifier():
        for instance, check in estimator_checks.estimator_checks_generator(estimator):
            name = get_check_name(check)
            is_selected = isinstance(instance, VCMRegressor) or any(word in name for word in CLASSIFIER_CHECK_KEYWORDS)
            if "weight_equivalence" in name:  # its data have 30 columns and 15 rows
                instance = type(instance)("~ x0 + x1")
            if is_selected and "array_api" not in name:
                yield pytest.param(instance, check, id=f"{type(instance).__name__}-{name}")


@pytest.mark.filterwarnings("ignore::jaxvcm.ModelWarning")
@pytest.mark.parametrize(("estimator", "check"), list(generate_checks()))
def test_estimator_checks(estimator, check):
    check(estimator)


def test_column_names_are_checked():
    estimator_checks.check_dataframe_column_names_consistency("VCMRegressor", VCMRegressor())


def test_plain_models_equal_scikit_learn():
    expected = LinearRegression().fit(FEATURES, DATA.y, DATA.w).predict(FEATURES)
    np.testing.assert_allclose(VCMRegressor().fit(FEATURES, DATA.y, DATA.w).predict(FEATURES), expected)
    features = DATA[["x", "z", "t"]]
    labels = np.where(simulate_data("bernoulli").y, "yes", "no")
    classifier = VCMClassifier(method="mle").fit(features, labels)
    reference = LogisticRegression(alpha=0, tol=1e-10).fit(features, labels)
    np.testing.assert_allclose(classifier.predict_proba(features), reference.predict_proba(features), atol=1e-5)
    np.testing.assert_array_equal(classifier.predict(features), reference.predict(features))


def test_grid_search_in_a_pipeline_finds_the_varying_coefficient():
    pipeline = make_pipeline(StandardScaler().set_output(transform="pandas"), VCMRegressor(**TEXTBOOK_ERRORS))
    formulas = ["~ x + z", "~ vc(x, along=z)"]
    search = GridSearchCV(pipeline, {"vcmregressor__formula": formulas}, cv=2, error_score="raise")
    search.fit(FEATURES, DATA.y)
    assert search.best_params_ == {"vcmregressor__formula": formulas[1]}
    assert search.best_score_ == pytest.approx(1 - 0.25 / DATA.y.var(), abs=0.06)
    restored = pickle.loads(pickle.dumps(search))
    np.testing.assert_array_equal(restored.predict(FEATURES), search.predict(FEATURES))


def test_parallel_cross_validation_scores_rows_beyond_the_fitted_range():
    data = DATA.sort_values("z")
    regressor = VCMRegressor("~ vc(x, along=z, bins=1)", **TEXTBOOK_ERRORS)
    folds = KFold(2)
    scores = cross_validate(regressor, data[["x", "z"]], data.y, cv=folds, n_jobs=2, error_score="raise")["test_score"]
    for score, (train_index, test_index) in zip(scores, folds.split(data)):
        train, test = data.iloc[train_index], data.iloc[test_index]
        test = test.assign(z=test.z.clip(train.z.min(), train.z.max()))
        reference = LinearRegression().fit(train[["x", "z"]].assign(xz=train.x * train.z), train.y)
        assert score == pytest.approx(reference.score(test[["x", "z"]].assign(xz=test.x * test.z), test.y))


def test_held_out_groups_are_predicted_from_the_population():
    train_index, test_index = next(GroupKFold(2).split(DATA, groups=DATA.c))
    train, test = DATA.iloc[train_index], DATA.iloc[test_index]
    regressor = VCMRegressor("~ x + (1 | c)", **TEXTBOOK_ERRORS).fit(train[["x", "c"]], train.y)
    intercept, slope = regressor.result_.summary().estimate[["Intercept", "x"]]
    np.testing.assert_allclose(regressor.predict(test[["x", "c"]]), intercept + slope * test.x)


def test_a_sampled_classifier_recovers_the_probabilities():
    data = simulate_data("bernoulli")
    classifier = VCMClassifier("~ vc(x, along=z, bins=3, range=(0, 3))", method="laplace", fit_options={"chains": 2})
    probability = classifier.fit(data[["x", "z"]], data.y).predict_proba(data[["x", "z"]])[:, 1]
    assert isinstance(classifier.result_, vcm.Fit)
    expected = expit(0.2 + 0.2 * data.z + 0.5 * np.sin(2 * data.z) * data.x)
    assert np.mean(np.abs(probability - expected)) == pytest.approx(0.06, abs=0.03)


def test_invalid_parameters_are_refused():
    with pytest.raises(vcm.FormulaError, match="only a right-hand side"):
        VCMRegressor("y ~ x").fit(FEATURES, DATA.y)
    with pytest.raises(vcm.DataError, match="Did you mean 'nuts'"):
        VCMRegressor(method="nut").fit(FEATURES, DATA.y)
    with pytest.raises(vcm.DataError, match="Use VCMClassifier"):
        VCMRegressor(family="binomial").fit(FEATURES, DATA.y)
