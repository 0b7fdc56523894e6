"""The one compiled sampling program: a batch of targets, each shared by several chains, advanced by any kernel."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from jaxvcm.core.arrays import Array, Values
from jaxvcm.inference.mcmc.correction import ACCEPTANCE_STAT, CorrectionState, take_corrected_step
from jaxvcm.inference.mcmc.kernel import ChainState, Kernel, draw_noise
from jaxvcm.inference.targets.base import Draw, ExactTarget, SurrogateTarget, Target
from jaxvcm.runtime.backend import BATCH_AXIS, Backend
from jaxvcm.runtime.batching import map_leading_axis
from jaxvcm.runtime.xla import call_as_single_kernel, jit_with_options

MAX_CHUNK_ITERATIONS = 512

type Trace = tuple[Draw, Values]  # draws and sample statistics


def _run_chain(
    kernel: Kernel, is_single_cpu_chain: bool, target: Target, start: Array, stop: Array, chain: ChainState
) -> tuple[ChainState, Trace]:
    def take_step(iteration: Array, _: Array, carry: tuple[ChainState, Values]) -> tuple[ChainState, Values]:
        chain, previous_stats = carry
        if isinstance(target, SurrogateTarget):
            chain, stats = take_corrected_step(kernel, target, chain, iteration, is_single_cpu_chain)
        else:
            chain, stats = kernel.step(target, chain)
        return chain, stats | {"diverging": stats["diverging"] | previous_stats["diverging"]}

    def decode(chain: ChainState, iteration: Array) -> Draw:
        if isinstance(chain.correction_state, CorrectionState):
            return chain.correction_state.accepted.draw
        assert isinstance(target, ExactTarget)
        return target.decode(chain.position, draw_noise(kernel, chain, iteration, target.noise_size))

    def take_thinned_step(iteration: Array, carry: tuple[ChainState, Trace]) -> tuple[ChainState, Trace]:
        chain, trace = carry
        step_count = jnp.where(iteration < kernel.warmup, 1, chain.tuning.thinning * target.thinning)
        chain, stats = lax.fori_loop(0, step_count, partial(take_step, iteration), (chain, empty_stats))
        store = partial(lax.dynamic_update_index_in_dim, index=iteration - start, axis=0)
        return chain, jax.tree.map(store, trace, (decode(chain, iteration), stats))

    empty_stats = kernel.get_empty_stats()
    if isinstance(target, SurrogateTarget):
        empty_stats[ACCEPTANCE_STAT] = jnp.zeros(())
    shapes = (jax.eval_shape(decode, chain, start), empty_stats)
    empty_trace = jax.tree.map(lambda leaf: jnp.zeros((MAX_CHUNK_ITERATIONS, *leaf.shape), leaf.dtype), shapes)
    return lax.fori_loop(start, stop, take_thinned_step, (chain, empty_trace))


@partial(jit_with_options, static_argnums=(0, 1))
def run_chunk(
    kernel: Kernel, backend: Backend, targets: Target, chains: ChainState, start: Array, stop: Array
) -> tuple[ChainState, Trace]:
    """Run the iterations from `start` to `stop`.

    `targets` has the leading axis `targets`, and `chains` the axes `(targets, chains)`, so a target's rows are held
    once. The trace has axes `(targets, chains, MAX_CHUNK_ITERATIONS)`.
    """
    is_single_cpu_chain = backend.is_cpu and chains.iteration.size == 1

    def run_batch(targets: Target, chains: ChainState, start: Array, stop: Array) -> tuple[ChainState, Trace]:
        def run_target(target: Target, chains: ChainState) -> tuple[ChainState, Trace]:
            return map_leading_axis(partial(_run_chain, kernel, is_single_cpu_chain, target, start, stop), chains)

        return map_leading_axis(run_target, targets, chains)

    if backend.mesh is not None:
        sharded = PartitionSpec(BATCH_AXIS)
        in_specs = (sharded, sharded, PartitionSpec(), PartitionSpec())
        run_shards = jax.shard_map(run_batch, mesh=backend.mesh, in_specs=in_specs, out_specs=sharded, check_vma=False)
        return run_shards(targets, chains, start, stop)
    if is_single_cpu_chain and targets.is_small:
        return call_as_single_kernel(run_batch, targets, chains, start, stop)
    return run_batch(targets, chains, start, stop)
