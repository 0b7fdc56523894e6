"""The Metropolis-Hastings correction of a chain that runs on a surrogate (Liu 2001, section 9.4).

The kernel is reversible under the surrogate, so accepting a move with probability min(1, w' / w), where w is the ratio
of the posterior density to the surrogate's, leaves the posterior invariant. That costs one evaluation of the
posterior for each transition, instead of one gradient for each leapfrog step.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap

from jaxvcm.core.arrays import Array, Values
from jaxvcm.inference.mcmc.kernel import ChainState, Kernel, draw_noise
from jaxvcm.inference.targets.base import Draw, SurrogateTarget
from jaxvcm.runtime.xla import call_as_single_kernel

MIN_ACCEPTANCE_RATE = 0.4
STUCK_DRAW_COUNT = 120
MIN_MOVES_IF_NOT_STUCK = 4.0  # the expected number, in any `STUCK_DRAW_COUNT` consecutive draws
CORRECTED_WARMUP = 40  # iterations; the earlier ones follow the surrogate alone
ACCEPTANCE_STAT = "surrogate_acceptance_rate"
EVENT_STATS = ("diverging", "n_steps")


class Proposal(NamedTuple):
    conditional: object
    draw: Draw
    log_ratio: Array


class CorrectionState(NamedTuple):
    """`rejection_rate` is the mean over the corrected part of warmup."""

    accepted: Proposal
    rejection_rate: Array


def init_correction(target: SurrogateTarget, position: np.ndarray) -> CorrectionState:
    """Return a state whose density is zero, so that the first proposal is accepted."""
    shapes = _build_proposal.eval_shape(target, position)
    proposal = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
    return CorrectionState(proposal._replace(log_ratio=np.array(-np.inf, position.dtype)), np.zeros((), position.dtype))


@jax.jit
def _build_proposal(target: SurrogateTarget, position: Array) -> Proposal:
    """Only its shapes are used, so it is traced, with a cache, and never compiled."""
    conditional = target.condition(position, jnp.zeros(()))
    return Proposal(conditional, *target.propose(conditional, jnp.zeros(target.noise_size)))


def take_corrected_step(
    kernel: Kernel, target: SurrogateTarget, chain: ChainState, iteration: Array, is_single_cpu_chain: bool
) -> tuple[ChainState, Values]:
    """Propose a draw: after a transition, or at the same position if `iteration` is between two transitions."""
    state = chain.correction_state
    assert isinstance(state, CorrectionState)
    is_warmup = iteration < kernel.warmup
    has_transition = True
    if target.max_rejection_rates:
        draws_per_transition = 1 + sum(state.rejection_rate < rate for rate in target.max_rejection_rates)
        has_transition = is_warmup | ((iteration - kernel.warmup) % draws_per_transition == 0)
    is_fused = is_single_cpu_chain and target.has_small_potential
    step = partial(call_as_single_kernel, kernel.step) if is_fused else kernel.step
    run_if = partial(_run_if, is_batched=not is_single_cpu_chain)
    moved, stats = run_if(has_transition, lambda: step(target, chain), (chain, kernel.get_empty_stats()))

    def correct() -> tuple[ChainState, Array]:
        condition = partial(target.condition, moved.position, kernel.get_potential(moved))
        conditional = run_if(has_transition, condition, state.accepted.conditional)
        noise = draw_noise(kernel, moved, iteration, target.noise_size + 2)
        proposal = Proposal(conditional, *target.propose(conditional, noise[2:]))
        log_probability = jnp.minimum(proposal.log_ratio - state.accepted.log_ratio, 0)
        is_accepted = -jnp.sum(noise[:2] ** 2) / 2 < log_probability  # the left side is the log of a uniform variable
        probability = jnp.where(jnp.isnan(log_probability), 0, jnp.exp(log_probability))
        rejection_rate = state.rejection_rate + is_warmup * (1 - probability) / CORRECTED_WARMUP
        outcomes = (moved, proposal), (kernel.revert(moved, chain), state.accepted)
        next_chain, accepted = lax.cond(is_accepted, lambda: outcomes[0], lambda: outcomes[1])
        return next_chain._replace(correction_state=CorrectionState(accepted, rejection_rate)), probability

    chain, probability = lax.cond(iteration >= kernel.warmup - CORRECTED_WARMUP, correct, lambda: (moved, jnp.ones(())))
    return chain, stats | {ACCEPTANCE_STAT: probability}


def _run_if[Output](predicate: Array, function: Callable[[], Output], default: Output, is_batched: bool) -> Output:
    """Skip `function` if no chain of the batch needs it. Under `vmap`, a plain `lax.cond` never would."""
    if predicate is True:
        return function()
    output = lax.cond(_reduce_any(predicate), function, lambda: default)
    return jax.tree.map(partial(jnp.where, predicate), output, default) if is_batched else output


@custom_vmap
def _reduce_any(predicate: Array) -> Array:
    return predicate


_reduce_any.def_vmap(lambda size, is_batched, predicate: (_reduce_any(predicate.any()), False))


def fill_idle_stats(sample_stats: Values) -> Values:
    """Give each draw that had no transition the statistics of the last one, except for those that count events."""
    has_transition = sample_stats["n_steps"] > 0
    source_index = np.maximum.accumulate(has_transition * np.arange(has_transition.shape[1]), axis=1)
    own_names = (ACCEPTANCE_STAT, *EVENT_STATS)
    return {
        name: values if name in own_names else np.take_along_axis(values, source_index, axis=1)
        for name, values in sample_stats.items()
    }


def is_correction_efficient(sample_stats: Values) -> bool:
    """Return whether a chain with these statistics, of shape `(chains, draws)`, moves often enough to be trusted."""
    if ACCEPTANCE_STAT not in sample_stats:
        return True
    rates = sample_stats[ACCEPTANCE_STAT]
    totals = np.cumsum(rates, axis=1)
    is_stuck = np.any(totals[:, STUCK_DRAW_COUNT:] - totals[:, :-STUCK_DRAW_COUNT] < MIN_MOVES_IF_NOT_STUCK)
    return bool(rates[sample_stats["n_steps"] > 0].mean() >= MIN_ACCEPTANCE_RATE and not is_stuck)
