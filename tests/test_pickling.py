"""Copies made by pickle, copy.deepcopy and joblib give the same numbers as their originals."""

import copy
import pickle

import joblib
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from helpers import FAMILY_NAMES, build_model, simulate_data

import jaxvcm as vcm

FORMULA = "y ~ g + vc(x, along=z, bins=3)"
NEW_DATA = simulate_data(seed=1).query("0.1 < z < 2.9")[:20]
RESULT_BUILDERS = {
    "fit": lambda model: model.fit(),
    "laplace_fit": lambda model: model.fit(method="laplace"),
    "estimate": lambda model: model.optimize(),
    "clustered_estimate": lambda model: model.optimize(cluster="c"),
    "sweep": lambda model: model.sweep([2, 3]),
    "average": lambda model: model.sweep([2, 3]).average(),
}


def copy_with_pickle(value):
    return pickle.loads(pickle.dumps(value))


parametrize_copy_function = pytest.mark.parametrize("copy_function", [copy_with_pickle, copy.deepcopy])


def build_logistic_distribution(eta, scale):
    return dist.Logistic(eta, scale)


def compute_tables(value):
    """Return the tables that a model or result computes, by name."""
    match value:
        case vcm.Model():
            return compute_tables(value.optimize())
        case vcm.Sweep():
            return compute_tables(value.best()) | {"sweep": value.summary(), "weights": value.average().weights}
    tables = {"curve": value.curve("x"), "prediction": value.predict(NEW_DATA, kind="observation")}
    if isinstance(value, vcm.Average):
        return tables | {"weights": value.weights}
    return tables | {
        "summary": value.summary(),
        "terms": value.terms(),
        "residuals": value.residuals("quantile"),
        "waic": value.waic().pointwise,
    }


def assert_same_tables(actual, expected):
    assert list(actual) == list(expected)
    for name in expected:
        pd.testing.assert_frame_equal(pd.DataFrame(actual[name]), pd.DataFrame(expected[name]), check_exact=True)


@parametrize_copy_function
@pytest.mark.parametrize("family", FAMILY_NAMES)
def test_copied_model_has_an_equal_family(family, copy_function):
    model = build_model(FORMULA, family)
    actual = copy_function(model).design.family
    assert actual == model.design.family
    assert hash(actual) == hash(model.design.family)


@parametrize_copy_function
@pytest.mark.parametrize("family", ["gaussian", "binomial"])
def test_copied_model_gives_identical_estimates(family, copy_function):
    model = build_model(FORMULA, family)
    copied_model = copy_function(model)
    assert str(copied_model) == str(model)
    assert_same_tables(compute_tables(copied_model), compute_tables(model))


@parametrize_copy_function
def test_copied_model_gives_identical_draws(copy_function):
    model = build_model(FORMULA)
    np.testing.assert_array_equal(copy_function(model).fit().curve_draws("x"), model.fit().curve_draws("x"))


@parametrize_copy_function
def test_copied_model_keeps_smooths_groups_and_priors(copy_function):
    priors = {"Intercept": dist.StudentT(3, 1, 0.5), "x.scale": dist.HalfNormal(0.1)}
    model = build_model("y ~ s(g) + vc(x, along=z)", priors=priors)
    expected = compute_tables(model.optimize(method="map"))
    assert_same_tables(compute_tables(copy_function(model).optimize(method="map")), expected)


@parametrize_copy_function
def test_copied_model_keeps_a_custom_family(copy_function):
    family = vcm.core.Family("logistic", build_logistic_distribution, {"scale": dist.HalfNormal(2)})
    model = vcm.Model(FORMULA, simulate_data(), family=family)
    assert_same_tables(compute_tables(copy_function(model)), compute_tables(model))


@parametrize_copy_function
@pytest.mark.parametrize("result_kind", RESULT_BUILDERS)
def test_copied_result_gives_identical_tables(result_kind, copy_function):
    result = RESULT_BUILDERS[result_kind](build_model(FORMULA))
    copy_before_caching = copy_function(result)
    expected = compute_tables(result)
    copy_after_caching = copy_function(result)
    for copied_result in copy_before_caching, copy_after_caching:
        assert type(copied_result) is type(result)
        assert repr(copied_result) == repr(result)
        assert_same_tables(compute_tables(copied_result), expected)


def test_joblib_workers_give_identical_tables():
    def compute_in_worker(values):
        return [(value, compute_tables(value)) for value in values]

    model = build_model(FORMULA)
    values = [model, *(build_result(model) for build_result in RESULT_BUILDERS.values())]
    # n_jobs=2 selects worker processes. A single task imports JAX and compiles each program only once.
    (outputs,) = joblib.Parallel(n_jobs=2)([joblib.delayed(compute_in_worker)(values)])
    for value, (returned_value, worker_tables) in zip(values, outputs, strict=True):
        expected = compute_tables(value)
        assert_same_tables(worker_tables, expected)
        assert_same_tables(compute_tables(returned_value), expected)
