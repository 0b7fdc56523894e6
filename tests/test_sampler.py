"""Retries, failures, tuning options and calibration of the sampler."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import build_model, simulate_data
from scipy import stats

import jaxvcm as vcm
from benchmarks.sampler_ranks import compute_uniformity_p_values
from jaxvcm.fitting import sampling
from jaxvcm.inference.mcmc import retry
from jaxvcm.inference.status import Status
from jaxvcm.inference.tasks import SamplingResult
from jaxvcm.posterior.convergence import assess_convergence

SEGMENTS = "y ~ z + vc(x, along=z, bins=3)"


@pytest.fixture
def inject_faults(monkeypatch):
    """Return a function that installs `edit(attempt_index, traces)`, and returns a log of each attempt's tuning."""
    run_chains = retry.run_chains
    attempts = []

    def install(edit):
        def run_and_edit(kernel, requests, config):
            traces = run_chains(kernel, requests, config)
            edit(len(attempts), traces)
            attempts.append([request.tuning for request in requests])
            return traces

        monkeypatch.setattr(retry, "run_chains", run_and_edit)
        return attempts

    return install


def test_divergence_is_retried_with_shorter_steps(inject_faults):
    first_step_sizes = []

    def inject_divergence(attempt_index, traces):
        if attempt_index == 0:
            traces[0][1]["diverging"][0, 0] = True
            first_step_sizes.append(traces[0][1]["step_size"].mean())

    attempts = inject_faults(inject_divergence)
    fit = build_model(SEGMENTS).fit()
    assert [tunings[0].target_accept for tunings in attempts] == [0.8, 0.97]
    assert fit.divergences == 0
    assert fit.to_arviz().sample_stats.step_size.mean() < 0.8 * first_step_sizes[0]


def test_only_the_unmixed_model_is_retried_with_thinning(inject_faults):
    def inject_drift_and_divergence(attempt_index, traces):
        if attempt_index == 0:
            traces[0][0][0]["sigma"] += 0.02 * np.arange(4)[:, None]
            traces[1][1]["diverging"][0, 0] = True

    attempts = inject_faults(inject_drift_and_divergence)
    assert not build_model(SEGMENTS).sweep([3, 4, 5]).problems
    assert [tuning.thinning for tuning in attempts[1]] == [3, 1]


def test_failed_retry_keeps_the_usable_attempt(inject_faults):
    def inject_failures(attempt_index, traces):
        traces[0][1]["diverging"][0, 0] = True
        if attempt_index > 0:
            traces[0][1]["energy"][:] = np.nan

    attempts = inject_faults(inject_failures)
    with pytest.warns(vcm.ConvergenceWarning, match="1 transitions diverged"):
        assert build_model(SEGMENTS).fit().divergences == 1
    assert len(attempts) == 3


def test_high_target_accept_does_not_collapse_the_step_size():
    data = simulate_data(row_count=100_000, effect=lambda z: (z - 1.5) ** 2)
    sample_stats = build_model("y ~ z + vc(x, along=z)", data=data).fit(target_accept=0.97).to_arviz().sample_stats
    assert sample_stats.n_steps.mean("draw").max() < 64
    assert float(sample_stats.acceptance_rate.mean()) == pytest.approx(0.97, abs=0.02)


@pytest.mark.filterwarnings("ignore:NUTS has not converged")
def test_first_attempt_on_a_parabola_rarely_diverges(monkeypatch):
    """Of 4,000 draws, under one diverges on average with gradient clipping, and about 45 without."""
    monkeypatch.setattr(retry, "RETRY_TARGET_ACCEPT", ())
    data = simulate_data(row_count=2000, effect=lambda z: (z - 1.5) ** 2)
    assert build_model("y ~ z + vc(x, along=z)", data=data).fit().divergences <= 5


@pytest.mark.filterwarnings("ignore:NUTS has not converged")
def test_max_tree_depth_bounds_the_step_count():
    assert build_model(SEGMENTS).fit(max_tree_depth=1).to_arviz().sample_stats.n_steps.max() == 1


def test_failed_or_unconverged_fit_is_reported_and_never_best(monkeypatch):
    sample_posteriors = sampling.sample_posteriors

    def inject_failures(tasks, config):
        results = sample_posteriors(tasks, config)
        posterior = results[2].posterior
        drifting = posterior.hyperparameters["sigma"] + 0.02 * np.arange(4)[:, None]
        posterior = replace(posterior, hyperparameters={"sigma": drifting})
        unmixed = SamplingResult(posterior, assess_convergence(posterior, tasks[2].estimable_matrix))
        return [results[0], Status.NOT_FINITE, unmixed]

    monkeypatch.setattr(sampling, "sample_posteriors", inject_failures)
    with pytest.warns((vcm.ModelWarning, vcm.ConvergenceWarning)) as caught:
        sweep = build_model("y ~ vc(x, along=z)").sweep([1, 2, 3])
    assert {"bins=2", "bins=3"} <= {str(warning.message)[5:11] for warning in caught}
    assert sweep.summary().elpd.idxmax() == 3
    assert sweep.best("max").bins == 1
    assert list(sweep.problems) == [2, 3]
    assert sweep.average().weights.tolist() == [1, 0, 0]
    with pytest.raises(vcm.DataError, match="could not be fitted"):
        sweep[2]


def test_chain_that_starts_at_nan_fails(monkeypatch):
    run_chains = retry.run_chains

    def run_with_nan(kernel, requests, config):
        requests = [request._replace(target=replace(request.target, scaled_rss=np.nan)) for request in requests]
        return run_chains(kernel, requests, config)

    monkeypatch.setattr(retry, "run_chains", run_with_nan)
    with pytest.raises(vcm.DataError, match="not finite"):
        build_model("y ~ x").fit()


def test_nan_draw_is_not_converged():
    record = build_model(SEGMENTS).fit().record
    record.posterior.hyperparameters["sigma"][0, 7] = np.nan
    assert not assess_convergence(record.posterior, record.structure.estimable_matrix).is_converged


@pytest.mark.parametrize("family", ["gaussian", "bernoulli"])
def test_simulation_based_calibration(family):
    p_values = list(compute_uniformity_p_values(family, "segments", 100).values())
    assert min(p_values) > 0.005 / len(p_values)
    assert stats.combine_pvalues(p_values).pvalue < 0.9999  # ranks that are too uniform are not random
