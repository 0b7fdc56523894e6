"""NUTS with retries: a model that diverges is run again with shorter steps, and one that mixes badly with thinning.

A surrogate's chains make few transitions, so they are extended, at twice the length each time, until they have mixed.
"""

from collections.abc import Sequence

import jax
import numpy as np

from jaxvcm.inference.config import SamplingConfig
from jaxvcm.inference.mcmc.correction import ACCEPTANCE_STAT, EVENT_STATS, fill_idle_stats, is_correction_efficient
from jaxvcm.inference.mcmc.driver import ChainRequest, ChainRun, run_chains
from jaxvcm.inference.mcmc.kernel import Kernel, TuningConfig
from jaxvcm.inference.mcmc.nuts import NUTSKernel
from jaxvcm.inference.status import Status
from jaxvcm.inference.targets import SurrogateTarget
from jaxvcm.inference.tasks import PreparedTask, SamplingResult
from jaxvcm.runtime.threads import parallel_map

DEFAULT_WARMUP = 150
DEFAULT_WARMUP_WITH_LEARNED_SCALES = 300
RETRY_TARGET_ACCEPT = (0.97, 0.995)
RETRY_THINNING = 3
MIN_DRAWS_FOR_MIXING_RETRY = 500  # per chain; a shorter run was requested for its speed
EXTENSION_THINNING_FACTORS = (1, 2)
MIN_RELATIVE_ESS = 0.2  # of the coefficients, below which a surrogate's chains are extended
MIN_GRADIENT_CAP = 8.0  # a whitened gradient is typically near 1


def sample_with_nuts(tasks: Sequence[PreparedTask], config: SamplingConfig) -> list[SamplingResult | Status]:
    """Return each task's best attempt. The tasks must share one shape."""
    kernel = _build_kernel(tasks[0], config)
    results: list[SamplingResult | Status] = [Status.NOT_FINITE for _ in tasks]
    tunings = dict.fromkeys(range(len(tasks)), _build_tuning(config.target_accept, thinning=1))
    for retry_accept in (*RETRY_TARGET_ACCEPT, 0):  # the last attempt has no retry
        attempts = _run_attempt(kernel, [tasks[index] for index in tunings], list(tunings.values()), config)
        retries = {}
        for (index, tuning), attempt in zip(tunings.items(), attempts):
            if _get_rank(attempt) >= _get_rank(results[index]):
                results[index] = attempt
            status = get_status(attempt, config)
            thinning = RETRY_THINNING if status is Status.UNMIXED else tuning.thinning
            # With fixed priors and no divergence, slow mixing is due to heavy tails or several modes.
            is_stable = isinstance(attempt, SamplingResult) and not attempt.convergence.divergence_count
            if status is Status.UNMIXED and is_stable and not kernel.clips_gradient:
                if thinning > tuning.thinning:
                    retries[index] = tuning._replace(thinning=thinning)
            elif status not in (Status.CONVERGED, Status.REJECTED):
                retries[index] = _build_tuning(max(retry_accept, config.target_accept), thinning)
        if not (tunings := retries):
            break
    return results


def _run_attempt(
    kernel: Kernel, tasks: Sequence[PreparedTask], tunings: Sequence[TuningConfig], config: SamplingConfig
) -> list[SamplingResult | Status]:
    requests = [
        ChainRequest(task.prepared_target.target, tuning, task.task.rng_stream_id)
        for task, tuning in zip(tasks, tunings)
    ]
    runs = run_chains(kernel, requests, config)

    def decode_run(index: int) -> SamplingResult | Status:
        return _decode_run(kernel, tasks[index], runs[index], config)

    results = parallel_map(decode_run, range(len(tasks)))
    for factor in EXTENSION_THINNING_FACTORS:
        indices = [index for index, result in enumerate(results) if _needs_extension(result)]
        if not indices:
            break
        extensions = [
            requests[index]._replace(
                tuning=tunings[index]._replace(thinning=factor * tunings[index].thinning), chains=runs[index].chains
            )
            for index in indices
        ]
        for index, extension in zip(indices, run_chains(kernel, extensions, config)):
            runs[index] = _join_runs(runs[index], extension)
        for index, result in zip(indices, parallel_map(decode_run, indices)):
            results[index] = result
    return results


def _needs_extension(result: SamplingResult | Status) -> bool:
    if isinstance(result, Status):
        return False
    stats, convergence = result.posterior.sample_stats, result.convergence
    if ACCEPTANCE_STAT not in stats or not is_correction_efficient(stats) or convergence.divergence_count:
        return False
    coefficient_ess = convergence.ess[: len(convergence.ess) - len(result.posterior.hyperparameters)]
    is_inefficient = coefficient_ess.min(initial=np.inf) < MIN_RELATIVE_ESS * convergence.draw_count
    return is_inefficient or not convergence.is_converged


def _join_runs(first: ChainRun, second: ChainRun) -> ChainRun:
    """Return every second draw of two consecutive runs. A kept draw counts the events of the dropped one."""
    draws, stats = jax.tree.map(lambda *parts: np.concatenate(parts, axis=1), first[:2], second[:2])
    kept_draws, kept_stats = jax.tree.map(lambda leaf: leaf[:, ::2], (draws, fill_idle_stats(stats)))
    event_counts = {name: stats[name][:, ::2] + stats[name][:, 1::2] for name in EVENT_STATS}
    return ChainRun(kept_draws, kept_stats | event_counts, second.chains)


def _build_kernel(task: PreparedTask, config: SamplingConfig) -> NUTSKernel:
    learns_scales = bool(task.task.source.prior.get_hyperpriors())
    is_whitened = not learns_scales or isinstance(task.prepared_target.target, SurrogateTarget)
    default_warmup = DEFAULT_WARMUP if is_whitened else DEFAULT_WARMUP_WITH_LEARNED_SCALES
    return NUTSKernel(
        warmup=default_warmup if config.warmup is None else config.warmup,
        adapts_mass=not is_whitened,
        clips_gradient=learns_scales,
        max_tree_depth=config.max_tree_depth,
        prng_implementation=config.backend.prng_implementation,
    )


def _build_tuning(target_accept: float, thinning: int) -> TuningConfig:
    """Shorter steps do not reduce the energy error of clipping, so a higher acceptance rate needs a higher cap."""
    return TuningConfig(target_accept, max(MIN_GRADIENT_CAP, target_accept / (1 - target_accept)), thinning)


def _decode_run(kernel: Kernel, task: PreparedTask, run: ChainRun, config: SamplingConfig) -> SamplingResult | Status:
    (hyperparameters, deviations), sample_stats, _ = run
    if not kernel.has_started(sample_stats):
        return Status.NOT_FINITE
    if isinstance(task.prepared_target.target, SurrogateTarget):
        sample_stats = fill_idle_stats(sample_stats)
    rng = np.random.default_rng([config.seed, task.task.rng_stream_id])
    coefficients = task.prepared_target.compute_coefficients(hyperparameters, deviations, rng)
    return task.build_result(coefficients, hyperparameters, sample_stats)


def get_status(result: SamplingResult | Status, config: SamplingConfig) -> Status:
    if isinstance(result, Status):
        return result
    if not is_correction_efficient(result.posterior.sample_stats):
        return Status.REJECTED
    is_final = not result.convergence.divergence_count  # the extensions have not helped
    if config.draws >= MIN_DRAWS_FOR_MIXING_RETRY and not result.convergence.is_mixed:
        return Status.REJECTED if ACCEPTANCE_STAT in result.posterior.sample_stats and is_final else Status.UNMIXED
    return Status.DIVERGED if result.convergence.divergence_count else Status.CONVERGED


def _get_rank(result: SamplingResult | Status) -> tuple[int, ...]:
    """Order attempts: any draws before none, then converged, then mixed, then by fewer divergences."""
    if isinstance(result, Status):
        return ()
    convergence = result.convergence
    return convergence.is_converged, convergence.is_mixed, -convergence.divergence_count
