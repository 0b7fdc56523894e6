"""What sampling needs to know about each model's posterior mode, found for a batch of models at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from jaxvcm.core.arrays import Values
from jaxvcm.core.priors import ModelPrior
from jaxvcm.core.problem import Problem
from jaxvcm.inference import batched_newton
from jaxvcm.inference.approximate import fix_scales
from jaxvcm.inference.config import SamplingConfig
from jaxvcm.inference.hyperparameters import build_transform
from jaxvcm.inference.laplace.derivatives import SUMMED_FIELDS, Derivatives
from jaxvcm.inference.laplace.initialization import (
    MAX_ROWS_WITHOUT_SUBSAMPLE,
    draw_subsample,
    find_posterior_mode,
    get_initial_state,
)
from jaxvcm.inference.laplace.scale_uncertainty import ScaleUncertainty, compute_scale_uncertainty
from jaxvcm.inference.laplace.state import LaplaceState
from jaxvcm.inference.padding import pad_coefficients, pad_innovations, pad_rows
from jaxvcm.inference.row_batches import ExpansionPoint, RowBatch
from jaxvcm.inference.subsampling import RowRanking, rank_rows
from jaxvcm.inference.targets import select_target_type
from jaxvcm.inference.tasks import SamplingTask
from jaxvcm.runtime.backend import Backend
from jaxvcm.runtime.batching import map_batches
from jaxvcm.runtime.precision import use_host_precision
from jaxvcm.runtime.threads import parallel_map, select_chunk_size

NUTS_MODE_TOLERANCE_SD = 0.2
LAPLACE_MODE_TOLERANCE_SD = 0.01
MIN_RANKED_ROWS = 1025
MIN_RANKED_ROWS_WITH_LEARNED_SCALES = 8193  # their surrogate reads the rows once for each draw
MAX_BATCHED_COEFFICIENTS = 1000  # an expansion is a dense matrix
RANKING_STREAM = 2**16
BYTES_PER_ROW = 2000  # on the host and the device, with temporaries


@dataclass(frozen=True, eq=False, kw_only=True)
class Mode:
    """It holds no rows, so that those of all models of a sweep need not fit in memory together."""

    task: SamplingTask
    empty_problem: Problem
    state: LaplaceState
    row_count: int
    fixed_scales: Values
    scale_uncertainty: ScaleUncertainty | None
    ranking: RowRanking | None = None

    def load_rows(self, row_index: slice | np.ndarray | None = None) -> Problem:
        return replace(self.task.source.build_problem(row_index), prior=self.empty_problem.prior)

    def load_subsample(self, size: int) -> Problem:
        assert self.ranking is not None
        problem = self.load_rows(self.ranking.row_index[:size])
        return replace(problem, weights=problem.weights * self.ranking.get_weights(size))

    def get_expansion_point(self, group_priors: Sequence[ModelPrior]) -> ExpansionPoint:
        prior = pad_coefficients(self.empty_problem.prior, group_priors)[0]
        transform = build_transform(prior.parameters, self.state.hyperparameters)
        return ExpansionPoint(
            prior.coefficients(self.state.quadratic.expansion_point), transform, np.zeros(len(transform))
        )


def find_modes(tasks: Sequence[SamplingTask], config: SamplingConfig) -> list[Mode | None]:
    """Return each mode, in the shape that the tasks share, or None where the density is not finite."""
    group_priors = [task.source.prior for task in tasks]
    find_batch = partial(_find_batch_modes, group_priors, config)
    if tasks[0].source.family.is_quadratic:  # its modes need only cross-products
        return [mode for (mode,) in parallel_map(find_batch, [[task] for task in tasks])]
    return map_batches(find_batch, tasks, config.backend, BYTES_PER_ROW * tasks[0].source.row_count)


def _find_batch_modes(
    group_priors: Sequence[ModelPrior], config: SamplingConfig, tasks: list[SamplingTask]
) -> list[Mode | None]:
    problems = parallel_map(partial(_build_padded_problem, group_priors), tasks)
    first = problems[0]
    backend = config.backend.to_float64()
    tolerance_sd = LAPLACE_MODE_TOLERANCE_SD if config.method == "laplace" else NUTS_MODE_TOLERANCE_SD
    is_narrow = max(sum(prior.sizes) for prior in group_priors) <= MAX_BATCHED_COEFFICIENTS
    rows = None
    if is_narrow and batched_newton.is_supported(first):
        rows = build_row_batch(problems, group_priors, select_chunk_size(len(first.y)), backend)
        states = _find_states_on_device(problems, rows, group_priors, tolerance_sd, backend)
    else:
        states = parallel_map(lambda pair: _find_state_on_host(*pair, config, tolerance_sd), zip(tasks, problems))
    modes = parallel_map(lambda items: _build_mode(*items, config), zip(tasks, problems, states))
    found = [mode for mode in modes if mode is not None]
    if not (found and is_narrow and _can_subsample(found[0])):
        return modes
    rows = rows or build_row_batch(problems, group_priors, select_chunk_size(len(first.y)), backend)
    rankings = _rank_rows(rows, [mode or found[0] for mode in modes], group_priors, config.seed)
    return [mode and replace(mode, ranking=ranking) for mode, ranking in zip(modes, rankings)]


def build_row_batch(
    problems: Sequence[Problem], group_priors: Sequence[ModelPrior], chunk_size: int, backend: Backend
) -> RowBatch:
    return RowBatch([pad_rows(problem.data, problem.prior, group_priors) for problem in problems], chunk_size, backend)


def _build_padded_problem(group_priors: Sequence[ModelPrior], task: SamplingTask) -> Problem:
    problem = task.source.build_problem()
    if not select_target_type(problem.family, problem.prior).needs_padded_innovations:
        return problem
    return replace(problem, prior=pad_innovations(problem.prior, group_priors))


def _find_states_on_device(
    problems: Sequence[Problem],
    rows: RowBatch,
    group_priors: Sequence[ModelPrior],
    tolerance_sd: float,
    backend: Backend,
) -> list[LaplaceState | None]:
    priors = [pad_coefficients(problem.prior, group_priors)[0] for problem in problems]
    starts = [get_initial_state(problem, None) for problem in problems]
    total_weight = problems[0].total_weight
    if len(problems[0].y) > MAX_ROWS_WITHOUT_SUBSAMPLE:  # saves most passes over all rows
        subsamples = list(map(draw_subsample, problems))
        subsample_rows = build_row_batch(subsamples, group_priors, select_chunk_size(len(problems[0].y)), backend)
        states = batched_newton.find_modes(subsample_rows, priors, starts, total_weight, NUTS_MODE_TOLERANCE_SD)
        starts = [start if state is None else state.parameters for start, state in zip(starts, states)]
    return batched_newton.find_modes(rows, priors, starts, total_weight, tolerance_sd)


def _find_state_on_host(
    task: SamplingTask, problem: Problem, config: SamplingConfig, tolerance_sd: float
) -> LaplaceState | None:
    try:
        with use_host_precision():
            use_sigma_prior = config.method == "laplace"
            return find_posterior_mode(
                problem, task.source.gram, use_sigma_prior=use_sigma_prior, tolerance_sd=tolerance_sd
            )
    except np.linalg.LinAlgError:
        return None


def _build_mode(
    task: SamplingTask, problem: Problem, state: LaplaceState | None, config: SamplingConfig
) -> Mode | None:
    if state is None:
        return None
    fixed_scales: Values = {}
    scale_uncertainty = None
    prior = problem.prior
    if config.method == "laplace":
        try:
            with use_host_precision():
                scale_uncertainty = compute_scale_uncertainty(prior, state)
                prior, fixed_scales = fix_scales(prior, state.hyperparameters)
        except np.linalg.LinAlgError:
            return None
    row_fields = set(Derivatives._fields) - set(SUMMED_FIELDS)
    return Mode(
        task=task,
        empty_problem=replace(problem.take(np.arange(0)), prior=prior, latent=None),
        state=replace(state, derivatives=state.derivatives._replace(**dict.fromkeys(row_fields, np.zeros(0)))),
        row_count=len(problem.y),
        fixed_scales=fixed_scales,
        scale_uncertainty=scale_uncertainty,
    )


def _can_subsample(mode: Mode) -> bool:
    family = mode.empty_problem.family
    min_rows = MIN_RANKED_ROWS_WITH_LEARNED_SCALES if mode.empty_problem.prior.get_hyperpriors() else MIN_RANKED_ROWS
    return mode.row_count >= min_rows and family.is_smooth and not family.is_quadratic


def _rank_rows(
    rows: RowBatch, modes: Sequence[Mode], group_priors: Sequence[ModelPrior], seed: int
) -> list[RowRanking]:
    def compute_covariance(mode: Mode) -> np.ndarray:
        prior = pad_coefficients(mode.empty_problem.prior, group_priors)[0]
        return prior.transform_covariance(mode.state.conditional.solve(np.eye(len(prior.loc))))

    points = [mode.get_expansion_point(group_priors) for mode in modes]
    sizes = rows.compute_remainder_sizes(points, list(map(compute_covariance, modes)))
    rngs = [np.random.default_rng([seed, mode.task.rng_stream_id, RANKING_STREAM]) for mode in modes]
    return parallel_map(lambda items: rank_rows(*items), zip(sizes, rows.expand(points), rngs))
