"""Checks of draws from a surrogate: the exact density at some of them, and the acceptance rate of a correction."""

from collections.abc import Sequence
from functools import partial

import jax
import numpy as np

from jaxvcm.core.arrays import Array, Values
from jaxvcm.inference.config import SamplingConfig
from jaxvcm.inference.likelihood import Likelihood, pad_outcomes
from jaxvcm.inference.mcmc.correction import ACCEPTANCE_STAT
from jaxvcm.inference.mcmc.retry import get_status
from jaxvcm.inference.status import Status
from jaxvcm.inference.tasks import PreparedTask, SamplingResult, Subsample
from jaxvcm.posterior.containers import PosteriorDraws
from jaxvcm.posterior.surrogates import SurrogateCheck
from jaxvcm.runtime.backend import Backend
from jaxvcm.runtime.batching import map_batches, map_leading_axis, stack_trees
from jaxvcm.runtime.threads import CHUNK_ROWS, map_row_chunks
from jaxvcm.runtime.xla import jit_with_options

MAX_LOG_RATIO_SD = 0.075
FAILED_STATUSES = (Status.UNMIXED, Status.REJECTED)
CHECKED_DRAW_COUNT = 16
BYTES_PER_ROW = 4000  # with temporaries and concurrent chunks

type Points = tuple[np.ndarray, Values]  # padded deviations of shape (draws, coefficients), and hyperparameters


def check_surrogates(
    tasks: Sequence[PreparedTask], attempts: Sequence[SamplingResult | Status], config: SamplingConfig
) -> list[SurrogateCheck]:
    subsampled = {
        index: (task.subsample, _select_points(task, attempt.posterior))
        for index, (task, attempt) in enumerate(zip(tasks, attempts))
        if task.subsample is not None and isinstance(attempt, SamplingResult)
    }
    compute_batch = partial(_compute_log_ratio_sds, max((task.row_count for task in tasks), default=0), config.backend)
    log_ratio_sds = map_batches(compute_batch, list(subsampled.values()), config.backend, BYTES_PER_ROW * CHUNK_ROWS)
    sd_by_index = dict(zip(subsampled, log_ratio_sds))
    checks = []
    for index, (task, attempt) in enumerate(zip(tasks, attempts)):
        row_count = task.row_count if task.subsample is None else len(task.subsample.likelihood.data.y)
        if isinstance(attempt, Status):
            checks.append(SurrogateCheck(row_count, np.nan, np.nan, passed=False))
            continue
        stats = attempt.posterior.sample_stats
        log_ratio_sd = sd_by_index.get(index, 0.0)
        has_mixed = ACCEPTANCE_STAT not in stats or get_status(attempt, config) not in FAILED_STATUSES
        passed = bool(log_ratio_sd <= MAX_LOG_RATIO_SD) and has_mixed
        checks.append(
            SurrogateCheck(row_count, log_ratio_sd, float(np.mean(stats.get(ACCEPTANCE_STAT, np.nan))), passed)
        )
    return checks


def _select_points(task: PreparedTask, posterior: PosteriorDraws) -> Points:
    assert task.subsample is not None
    draws = posterior.thin_draws(CHECKED_DRAW_COUNT)
    deviations = np.zeros((CHECKED_DRAW_COUNT, task.subsample.coefficient_count))
    deviations[:, task.prepared_target.unpadded_index] = draws.flat_coefficients - task.prepared_target.center
    return deviations, {name: draws.flat_hyperparameters[name] for name in task.task.source.prior.parameters}


def _compute_log_ratio_sds(row_count: int, backend: Backend, batch: list[tuple[Subsample, Points]]) -> list[float]:
    """Each chunk of rows makes one transfer, for all models of the batch."""
    points = backend.put(stack_trees([points for _, points in batch]))

    def evaluate(likelihoods: list[Likelihood]) -> np.ndarray:
        with backend.activate():
            return np.asarray(_evaluate_likelihoods(backend.put(stack_trees(pad_outcomes(likelihoods))), points), float)

    def evaluate_chunk(chunk: slice) -> np.ndarray:
        return evaluate([subsample.load_rows(slice(chunk.start, chunk.start + chunk_size)) for subsample, _ in batch])

    chunk_size = min(CHUNK_ROWS, row_count)
    exact = sum(map_row_chunks(evaluate_chunk, row_count, chunk_size))
    return np.std(exact - evaluate([subsample.likelihood for subsample, _ in batch]), axis=1, ddof=1).tolist()


@jit_with_options
def _evaluate_likelihoods(likelihoods: Likelihood, points: Points) -> Array:
    """Return shape `(models, draws)`."""

    def evaluate(likelihood: Likelihood, points: Points) -> Array:
        return jax.lax.map(lambda point: likelihood.log_prob(*point), points)

    return map_leading_axis(evaluate, likelihoods, points)
