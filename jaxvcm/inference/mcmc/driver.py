"""Running many chains of many models: in batches, on threads or devices, with a progress bar."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxvcm.core.arrays import Values
from jaxvcm.inference.config import SamplingConfig
from jaxvcm.inference.likelihood import pad_nested_outcomes
from jaxvcm.inference.mcmc.correction import init_correction
from jaxvcm.inference.mcmc.kernel import ChainState, Kernel, TuningConfig
from jaxvcm.inference.mcmc.program import MAX_CHUNK_ITERATIONS, run_chunk
from jaxvcm.inference.targets import SurrogateTarget, Target
from jaxvcm.inference.targets.base import Draw
from jaxvcm.runtime.backend import Backend
from jaxvcm.runtime.batching import get_batch_size, split_batches, stack_trees
from jaxvcm.runtime.precision import cast_floats
from jaxvcm.runtime.progress import open_progress_bar
from jaxvcm.runtime.threads import parallel_map, raise_if_cancelled

SECONDS_PER_CHUNK = 0.3  # the latency of Ctrl-C and of the progress bar
FIRST_CHUNK_ITERATIONS = 16
MULTI_PROCESS_CHUNK_ITERATIONS = 64  # processes must agree on it; the draws do not depend on it
TARGET_MEMORY_COPIES = 6  # the target, its gradient and temporaries
TRACE_BYTES_PER_VALUE = 16

type Batch = Sequence[tuple[Target, ChainState]]  # each target has a stack of chains


class ChainRequest(NamedTuple):
    """`rng_stream_id` gives a model its own random numbers, whatever else is in the batch.

    With `chains`, the final states of an earlier run, those chains continue with no further warmup.
    """

    target: Target
    tuning: TuningConfig
    rng_stream_id: int
    chains: ChainState | None = None


class ChainRun(NamedTuple):
    """`draws` and `sample_stats` have the leading axes `(chains, draws)`, and the final states `chains` the first."""

    draws: Draw
    sample_stats: Values
    chains: ChainState


def run_chains(kernel: Kernel, requests: Sequence[ChainRequest], config: SamplingConfig) -> list[ChainRun]:
    """The targets must have one type and shape, and either all or none of the requests continue a run."""
    backend = config.backend
    device_count = len(backend.devices)
    targets = cast_floats(pad_nested_outcomes([request.target for request in requests]), backend.dtype)
    chain_count, targets_per_device = _select_batch_shape(targets, config)
    chain_groups = [
        (target, _slice_leaves(chains, np.s_[start : start + chain_count]))
        for target, chains in zip(targets, _initialize_chains(kernel, targets[0], requests, config))
        for start in range(0, config.chains, chain_count)
    ]
    batches = split_batches(chain_groups, targets_per_device * device_count, device_count)
    iterations = range(0 if requests[0].chains is None else kernel.warmup, kernel.warmup + config.draws)
    batch_size = len(batches[0]) * chain_count
    with open_progress_bar(len(batches) * batch_size * len(iterations), "Sampling", "draw", config.progress) as bar:

        def run_batch(batch: Batch) -> ChainRun:
            with backend.activate():
                return _run_batch(kernel, batch, iterations, backend, lambda count: bar.update(count * batch_size))

        if backend.is_cpu and device_count == 1:
            with backend.activate():  # compile once, before the threads start
                run_chunk(kernel, backend, *backend.put_batch(stack_trees(batches[0])), np.int32(0), np.int32(0))
            runs = parallel_map(run_batch, batches)
        else:
            runs = list(map(run_batch, batches))
    run = jax.tree.map(lambda *parts: np.concatenate([chains for part in parts for chains in part]), *runs)
    starts = range(0, len(requests) * config.chains, config.chains)
    return [_slice_leaves(run, np.s_[start : start + config.chains]) for start in starts]


def _select_batch_shape(targets: Sequence[Target], config: SamplingConfig) -> tuple[int, int]:
    """Return the number of chains that share one copy of a target, and the number of targets on each device.

    Under vmap every chain waits for the deepest tree, a cost that only an accelerator's parallelism repays.
    """
    target_bytes = TARGET_MEMORY_COPIES * sum(leaf.nbytes for leaf in jax.tree.leaves(targets[0]))
    trace_bytes = TRACE_BYTES_PER_VALUE * MAX_CHUNK_ITERATIONS * (targets[0].dimension + targets[0].noise_size)
    batch_size = config.batch_size or get_batch_size(config.backend, target_bytes + trace_bytes)
    limit = min(batch_size, -(-len(targets) * config.chains // len(config.backend.devices)))
    chain_count = max(count for count in range(1, min(limit, config.chains) + 1) if config.chains % count == 0)
    return chain_count, batch_size // chain_count


def _initialize_chains(
    kernel: Kernel, target: Target, requests: Sequence[ChainRequest], config: SamplingConfig
) -> list[ChainState]:
    """Return each request's stacked chains. `target` gives the shapes."""
    dtype = config.backend.dtype

    def build_chain(request: ChainRequest, chain_index: int) -> ChainState:
        rng = np.random.default_rng([config.seed, request.rng_stream_id, chain_index + 1])
        chain = ChainState(
            iteration=0,
            position=rng.uniform(-1, 1, target.dimension),
            key_data=rng.integers(2**32, size=2, dtype=np.uint32),
            tuning=request.tuning,
            kernel_state=None,
        )
        return cast_floats(chain, dtype)

    first = build_chain(requests[0], 0)
    with config.backend.activate():
        kernel_state = kernel.init(target, first, dtype)
        correction_state = init_correction(target, first.position) if isinstance(target, SurrogateTarget) else None

    def start_chain(request: ChainRequest, chain_index: int) -> ChainState:
        return build_chain(request, chain_index)._replace(kernel_state=kernel_state, correction_state=correction_state)

    return [
        stack_trees([start_chain(request, index) for index in range(config.chains)])
        if request.chains is None
        else request.chains._replace(tuning=cast_floats(stack_trees([request.tuning] * config.chains), dtype))
        for request in requests
    ]


def _slice_leaves[Tree](tree: Tree, index: slice | tuple[slice, ...]) -> Tree:
    return jax.tree.map(lambda leaf: leaf[index].copy(), tree)


def _run_batch(
    kernel: Kernel, batch: Batch, iterations: range, backend: Backend, report_progress: Callable[[int], object]
) -> ChainRun:
    targets, chains = backend.put_batch(stack_trees(batch))
    iteration = iterations.start
    chunk_size = FIRST_CHUNK_ITERATIONS
    traces = []
    while iteration < iterations.stop:
        raise_if_cancelled()
        chunk_size = min(chunk_size, iterations.stop - iteration)
        start_time = time.perf_counter()
        chains, trace = run_chunk(
            kernel, backend, targets, chains, np.int32(iteration), np.int32(iteration + chunk_size)
        )
        first_kept = min(max(kernel.warmup - iteration, 0), chunk_size)
        traces.append(_slice_leaves(backend.fetch_batch(trace), np.s_[:, :, first_kept:chunk_size]))
        report_progress(chunk_size)
        iteration += chunk_size
        iterations_per_second = chunk_size / (time.perf_counter() - start_time)
        chunk_size = int(np.clip(iterations_per_second * SECONDS_PER_CHUNK, 1, MAX_CHUNK_ITERATIONS))
        if backend.is_multi_process:
            chunk_size = MULTI_PROCESS_CHUNK_ITERATIONS
    draws, sample_stats = jax.tree.map(lambda *parts: np.concatenate(parts, axis=2), *traces)
    return ChainRun(draws, sample_stats, backend.fetch_batch(chains))
