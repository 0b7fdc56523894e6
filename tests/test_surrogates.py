"""NUTS on a surrogate gives the posterior of NUTS on the exact density, or falls back to it."""

from dataclasses import replace

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import TEXTBOOK_ERRORS, assert_same_posterior, build_model, simulate_data
from scipy.special import expit

import jaxvcm as vcm
from jaxvcm.error_models.model import RowErrors
from jaxvcm.error_models.working_design import WorkingDesign
from jaxvcm.fitting.config import build_sampling_config
from jaxvcm.inference import batched_newton, sampling, surrogate_checks
from jaxvcm.inference.mcmc.correction import ACCEPTANCE_STAT, is_correction_efficient
from jaxvcm.inference.modes import find_modes
from jaxvcm.inference.preparation import Plan, prepare_tasks
from jaxvcm.inference.tasks import SamplingTask
from jaxvcm.linalg.elimination import invert_factor_by_elimination

SEGMENTS = "y ~ z + vc(x, along=z, bins=4)"


def fit_exactly(model, monkeypatch, **options):
    with monkeypatch.context() as patch:
        patch.setattr(sampling, "select_plan", lambda *arguments, **keywords: Plan())
        fit = model.fit(seed=1, **options)
    assert fit.surrogate_checks == ()
    return fit


def find_mode(model):
    config = build_sampling_config(devices=jax.devices("cpu")[:1])
    task = SamplingTask(WorkingDesign(model.design, RowErrors()), model.design.structure.estimable_matrix, 0)
    return *find_modes([task], config), config.backend


def prepare_targets(model, plans):
    mode, backend = find_mode(model)
    return [prepare_tasks([mode], plan, [model.design.prior], backend)[0].prepared_target.target for plan in plans]


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("family", ["negative_binomial", "student_t"])
def test_subsample_has_the_first_two_derivatives_of_all_rows(family):
    model = build_model(SEGMENTS, family, simulate_data(family, 3000), weights="w", offset="o")
    exact, subsampled = prepare_targets(model, [Plan(), Plan(subsample_size=256)])
    assert subsampled.row_count == 256

    @jax.jit
    def differentiate(target):
        names = list(target.prior.parameters)

        def compute_log_likelihood(point):
            parameters = {name: target.transform.origin[name] + point[index] for index, name in enumerate(names)}
            return target.likelihood.log_prob(point[len(names) :], parameters)

        origin = np.zeros(len(names) + model.design.spec.coefficient_count)
        return jax.jacfwd(lambda point: (jax.jacfwd(compute_log_likelihood)(point),) * 2, has_aux=True)(origin)

    for actual, expected in zip(differentiate(subsampled), differentiate(exact)):
        np.testing.assert_allclose(actual, expected, rtol=1e-8, atol=1e-6)


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize(("joins_terms", "names"), [(False, ["x"]), (True, ["x", "s(z)"])])
def test_separable_surrogate_is_exact_in_the_scales_of_one_factor(joins_terms, names):
    model = build_model("y ~ vc(x, along=z, bins=8, basis='cubic') + g")
    exact, separable = prepare_targets(model, [Plan(), Plan(is_separable=True, joins_terms=joins_terms)])
    separable = replace(separable, transform=replace(exact.transform, scale_matrix=np.eye(exact.dimension)))
    exact = replace(exact, transform=separable.transform)
    positions = np.zeros((3, exact.dimension))
    for name in [f"{name}.{site}" for name in names for site in ("scale", "local")]:
        span = exact.transform.get_site_slices()[name]
        positions[1:, span] = np.random.default_rng(0).normal(size=(2, span.stop - span.start))
    evaluate = jax.jit(lambda target: jax.lax.map(target.compute_potential, positions))
    actual, expected = (np.diff(evaluate(target)) for target in (separable, exact))
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_subsampled_draws_agree_with_exact_ones(monkeypatch):
    model = build_model(SEGMENTS, "student_t", simulate_data("student_t", 12_000))
    fit = model.fit()
    (check,) = fit.surrogate_checks
    assert check.passed
    assert check.row_count <= 1024
    assert 0 < check.log_ratio_sd < 0.075
    assert_same_posterior(fit.summary(), fit_exactly(model, monkeypatch, chains=2).summary())


@pytest.mark.filterwarnings("ignore::jaxvcm.errors.ModelWarning")
def test_corrected_draws_agree_with_exact_ones_for_rare_events_and_a_nearly_empty_bin(monkeypatch, tmp_path):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"z": np.append(rng.uniform(0, 3, 7994), rng.uniform(3, 4, 6)), "x": rng.normal(size=8000)})
    data["y"] = rng.binomial(1, expit(-5.3 + 0.3 * data.x))
    model = vcm.Model(SEGMENTS, data, family="bernoulli")
    fit = model.fit()
    (check,) = fit.surrogate_checks
    assert check.passed
    assert 0.6 < check.acceptance_rate < 1
    assert_same_posterior(fit.summary(), fit_exactly(model, monkeypatch).summary())
    fit.save(tmp_path / "fit.nc")
    assert vcm.load(tmp_path / "fit.nc").surrogate_checks == (check,)


@pytest.mark.filterwarnings("ignore::jaxvcm.errors.ModelWarning")
def test_subsample_keeps_an_outlier_of_a_nearly_empty_bin():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"z": np.append(rng.uniform(0, 3, 4997), [3.4, 3.7, 4]), "x": rng.normal(size=5000)})
    data["y"] = data.x + rng.standard_t(4, 5000)
    data.loc[4997:, ["x", "y"]] = [[1, 1], [-1, -1], [1.5, 400]]
    model = vcm.Model("y ~ vc(x, along=z, bins=4)", data, family="student_t", **TEXTBOOK_ERRORS)
    ranking = find_mode(model)[0].ranking
    assert list(ranking.get_weights(256)[ranking.row_index[:256] >= 4997]) == [1, 1, 1]


def test_inaccurate_subsample_is_caught_and_replaced(monkeypatch):
    model = build_model("y ~ z + vc(x, along=z, bins=12)", "bernoulli", simulate_data("bernoulli", 1100))
    monkeypatch.setattr(sampling, "SUBSAMPLE_ERROR_SDS", (np.inf, 0.0))
    fit = model.fit()
    (check,) = fit.surrogate_checks
    assert (check.passed, check.row_count) == (False, 256)
    assert check.log_ratio_sd > 0.075
    assert_same_posterior(fit.summary(), fit_exactly(model, monkeypatch).summary())


def test_subsample_grows_after_a_failed_check_whatever_error_was_predicted(monkeypatch):
    model = build_model(SEGMENTS, "student_t", simulate_data("student_t", 12_000))
    monkeypatch.setattr(sampling, "SUBSAMPLE_ERROR_SDS", (np.inf, np.inf, 0.0))
    sds = iter([[1.0], [0.0]])
    monkeypatch.setattr(surrogate_checks, "_compute_log_ratio_sds", lambda *arguments: next(sds))
    checks = model.fit(method="laplace").surrogate_checks
    assert [(check.row_count, check.passed) for check in checks] == [(256, False), (2048, True)]


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_corrected_scales_agree_with_exact_ones(family, monkeypatch):
    data = simulate_data(family).assign(u=lambda rows: rows.x + 0.3 * rows.o / rows.o.std())  # nearly collinear terms
    terms = " + ".join(f"vc({name}, along=z, bins=6, basis='cubic', smooth='rw2')" for name in "xu")
    model = build_model(f"y ~ z + {terms}", family, data, **TEXTBOOK_ERRORS)
    fits = model.fit(draws=2000), fit_exactly(model, monkeypatch, draws=2000)
    (check,) = fits[0].surrogate_checks
    assert check.passed
    assert 0.6 < check.acceptance_rate < 0.99
    assert_same_posterior(*(fit.summary().filter(regex=r"^(?!.*\.scale)", axis=0) for fit in fits))
    actual, expected = (np.log(fit.record.posterior.hyperparameters["x.scale"]) for fit in fits)
    np.testing.assert_allclose(np.quantile(actual, [0.25, 0.75]), np.quantile(expected, [0.25, 0.75]), atol=0.2)


def test_chain_that_stops_moving_is_not_trusted():
    stats = {"n_steps": np.ones((4, 1000)), ACCEPTANCE_STAT: np.full((4, 1000), 0.7)}
    assert is_correction_efficient(stats)
    stats[ACCEPTANCE_STAT][2, 300:450] = 0.005
    assert not is_correction_efficient(stats)


def test_small_groups_fall_back_to_the_exact_target(monkeypatch):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"g": np.repeat(np.arange(60), 4), "x": rng.normal(size=240)})
    data["y"] = rng.binomial(1, expit(0.5 * data.x + rng.normal(0, 2.5, 60)[data.g]))
    model = vcm.Model("y ~ x + (1 | g)", data, family="bernoulli")
    fit = model.fit()
    assert [check.passed for check in fit.surrogate_checks] == [False]
    assert fit.converged
    assert_same_posterior(*(each.summary()[:2] for each in (fit, fit_exactly(model, monkeypatch))))


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("size", [1, 5, 6, 59])
def test_elimination_equals_the_cholesky_factorization_at_extreme_scales(size):
    rng = np.random.default_rng(size)
    root = rng.normal(size=(size, size // 2))
    matrix = root @ root.T + np.diag(10 ** rng.uniform(-3, 20, size))
    inverse, log_determinant = jax.jit(invert_factor_by_elimination)(matrix)
    factor = np.linalg.cholesky(matrix)
    np.testing.assert_allclose(inverse @ matrix @ inverse.T, np.eye(size), atol=1e-9)
    np.testing.assert_array_equal(np.triu(inverse, 1), 0)
    assert log_determinant == pytest.approx(2 * np.log(np.diagonal(factor)).sum(), abs=1e-9)


@pytest.mark.usefixtures("float64")
def test_batched_mode_equals_that_of_the_host_solver(monkeypatch):
    model = build_model(
        SEGMENTS, "negative_binomial", simulate_data("negative_binomial", 3000), weights="w", offset="o"
    )
    config = build_sampling_config(devices=jax.devices("cpu")[:1])
    task = SamplingTask(WorkingDesign(model.design, RowErrors()), model.design.structure.estimable_matrix, 0)
    monkeypatch.setattr("jaxvcm.inference.modes.NUTS_MODE_TOLERANCE_SD", 1e-4)
    actual = find_modes([task], config)[0].state
    monkeypatch.setattr(batched_newton, "is_supported", lambda problem: False)
    expected = find_modes([task], config)[0].state
    np.testing.assert_allclose(actual.newton_iterate, expected.newton_iterate, atol=1e-5)
    np.testing.assert_allclose(actual.quadratic.gram.dense, expected.quadratic.gram.dense, rtol=1e-3, atol=1e-3)
    assert actual.hyperparameters["alpha"] == pytest.approx(expected.hyperparameters["alpha"], rel=1e-4)
