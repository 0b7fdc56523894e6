"""Draws from the Laplace approximation, with importance-sampling diagnostics.

A target is whitened at its mode, so the approximation q is a standard normal position x, and the log importance
ratio is |x|^2 / 2 - U(x).
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import cast

import jax
import numpy as np
from scipy.special import ndtri

from jaxvcm.core.arrays import Array, Values
from jaxvcm.core.priors import ModelPrior
from jaxvcm.core.scale_models import FixedScale
from jaxvcm.inference.config import SamplingConfig
from jaxvcm.inference.likelihood import pad_nested_outcomes
from jaxvcm.inference.status import Status
from jaxvcm.inference.targets.base import Draw, ExactTarget, Target
from jaxvcm.inference.tasks import PreparedTask, SamplingResult
from jaxvcm.posterior.containers import ImportanceDiagnostics
from jaxvcm.posterior.psis import smooth_ratios
from jaxvcm.runtime.batching import map_batches, map_leading_axis, stack_trees
from jaxvcm.runtime.memory import FLOAT64_BYTES
from jaxvcm.runtime.threads import map_row_chunks
from jaxvcm.runtime.xla import jit_with_options

DRAWS_PER_CHUNK = 100
MEMORY_COPIES = 6
MAX_ROW_EVALUATIONS = 10**8  # draws times rows, for the diagnostics
MAX_LOG_SCALE_SD = 1.0  # a larger one comes from the flat tail toward zero, and would inflate the upper tail
SHIFT_STANDARD_ERRORS = 3  # the Monte Carlo error that is subtracted from a shift


def fix_scales(prior: ModelPrior, hyperparameters: Values) -> tuple[ModelPrior, Values]:
    """Return `prior` with its learned scales fixed at `hyperparameters`, and those scales."""
    gaussian_prior = prior.drop_non_gaussian_priors()
    sd = gaussian_prior.compute_moments(hyperparameters).sd
    blocks = [replace(block, scale=sd[span], scale_model=FixedScale()) for block, span in prior.get_innovation_blocks()]
    scales = {name: hyperparameters[name] for name in gaussian_prior.get_hyperpriors()}
    return replace(prior, blocks=tuple(blocks)), scales


@jit_with_options
def _evaluate_positions(targets: ExactTarget, positions: Array, noise: Array) -> tuple[Draw, Array]:
    """Return the draws and the potentials, with axes `(models, draws)`."""

    def evaluate(target: ExactTarget, position: Array, noise: Array) -> tuple[Draw, Array]:
        return target.decode(position, noise), target.compute_potential(position)

    return _map_draws(evaluate, targets, positions, noise)


@jit_with_options
def _decode_positions(targets: ExactTarget, positions: Array, noise: Array) -> Draw:
    return _map_draws(lambda target, *inputs: target.decode(*inputs), targets, positions, noise)


def _map_draws[Output](function: Callable[..., Output], targets: ExactTarget, *inputs: Array) -> Output:
    """The models run in parallel and the draws in sequence, so the rows' temporaries do not grow with the draws."""

    def map_model(target: ExactTarget, *inputs: Array) -> Output:
        return jax.lax.map(lambda draw_inputs: function(target, *draw_inputs), inputs)

    return map_leading_axis(map_model, targets, *inputs)


def sample_with_laplace(tasks: Sequence[PreparedTask], config: SamplingConfig) -> list[SamplingResult | Status]:
    """The tasks must share one shape."""
    targets = pad_nested_outcomes([task.prepared_target.target for task in tasks])
    target_bytes = sum(np.asarray(leaf).nbytes for leaf in jax.tree.leaves(targets[0]))
    draw_bytes = FLOAT64_BYTES * config.chains * config.draws * (targets[0].dimension + targets[0].noise_size)
    sample_batch = partial(_sample_batch, config)
    return map_batches(
        sample_batch, list(zip(tasks, targets)), config.backend, MEMORY_COPIES * (target_bytes + draw_bytes)
    )


def _sample_batch(config: SamplingConfig, batch: list[tuple[PreparedTask, Target]]) -> list[SamplingResult | Status]:
    backend = config.backend
    target = batch[0][1]
    rngs = [np.random.default_rng([config.seed, task.task.rng_stream_id]) for task, _ in batch]
    draw_count = config.chains * config.draws
    padded_count = -(-draw_count // DRAWS_PER_CHUNK) * DRAWS_PER_CHUNK
    positions, noise = (
        np.stack([rng.standard_normal((padded_count, size)) for rng in rngs]).astype(backend.dtype)
        for size in (target.dimension, target.noise_size)
    )
    targets = cast(ExactTarget, backend.put(stack_trees([target for _, target in batch])))
    max_evaluated_count = MAX_ROW_EVALUATIONS // max(target.row_count, 1)

    def evaluate_chunk(chunk: slice) -> tuple[Draw, np.ndarray]:
        inputs = targets, positions[:, chunk], noise[:, chunk]
        with backend.activate():
            if chunk.start and chunk.stop > max_evaluated_count:
                return jax.device_get(_decode_positions(*inputs)), np.zeros((len(batch), 0))
            return jax.device_get(_evaluate_positions(*inputs))

    chunks = map_row_chunks(evaluate_chunk, padded_count, DRAWS_PER_CHUNK)
    draws, potentials = jax.tree.map(lambda *parts: np.concatenate(parts, axis=1), *chunks)
    draws = jax.tree.map(
        lambda leaf: leaf[:, :draw_count].reshape(len(batch), config.chains, config.draws, *leaf.shape[2:]), draws
    )
    return [
        _build_result(
            task,
            jax.tree.map(itemgetter(index), draws),
            _compute_importance_diagnostics(positions[index, : potentials.shape[1]], potentials[index].astype(float)),
            rngs[index],
        )
        for index, (task, _) in enumerate(batch)
    ]


def _build_result(
    task: PreparedTask, draws: Draw, importance: ImportanceDiagnostics | None, rng: np.random.Generator
) -> SamplingResult | Status:
    hyperparameters, deviations = draws
    if importance is None or not np.isfinite(deviations).all():
        return Status.NOT_FINITE
    coefficients = task.prepared_target.compute_coefficients(hyperparameters, deviations, rng)
    if (uncertainty := task.scale_uncertainty) is not None:
        factor = uncertainty.draw_factor
        shape = coefficients.shape[:2]
        draw_count = shape[0] * shape[1]
        factor_noise = rng.standard_normal((*shape, factor.shape[1]))
        mixtures = {mixture.name: mixture for mixture in uncertainty.mixtures}
        for name, error in uncertainty.log_scale_errors.items():
            probabilities = ((rng.permutation(draw_count) + 0.5) / draw_count).reshape(shape)  # their median is 0.5
            if name in mixtures:
                log_ratios = mixtures[name].compute_quantiles(probabilities)
                coefficients = mixtures[name].transform_draws(coefficients, log_ratios)
            else:
                log_ratios = min(error, MAX_LOG_SCALE_SD) * ndtri(probabilities)
            hyperparameters[name] = task.fixed_hyperparameters[name] * np.exp(log_ratios)
        coefficients = coefficients + factor_noise @ factor.T
    return task.build_result(coefficients, hyperparameters, {}, importance)


def _compute_importance_diagnostics(positions: np.ndarray, potentials: np.ndarray) -> ImportanceDiagnostics | None:
    log_ratios = np.sum(positions**2, axis=1) / 2 - potentials
    log_ratios = np.where(np.isnan(log_ratios), -np.inf, log_ratios)
    if not np.isfinite(log_ratios.max()):
        return None
    weights = np.exp(log_ratios - log_ratios.max())
    ess = weights.sum() ** 2 / np.sum(weights**2)
    max_shift = np.abs(np.average(positions, axis=0, weights=weights)).max()
    return ImportanceDiagnostics(
        pareto_k=float(smooth_ratios(log_ratios[None]).pareto_k[0]),
        relative_ess=float(ess / len(positions)),
        max_mean_shift=float(max_shift - SHIFT_STANDARD_ERRORS / np.sqrt(ess)),
    )
