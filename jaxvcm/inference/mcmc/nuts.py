"""The No-U-Turn Sampler (Hoffman and Gelman 2014): an adapter from NumPyro's kernel to `Kernel`.

Every use of NumPyro's internals is here. tests/test_library_internals.py fails when they change.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer.hmc import HMCState, hmc
from numpyro.infer.hmc_util import HMCAdaptState
from numpyro.infer.util import ParamInfo

from jaxvcm.core.arrays import Array, Values
from jaxvcm.inference.mcmc.kernel import ChainState, wrap_key
from jaxvcm.inference.targets import Target
from jaxvcm.options import FloatType
from jaxvcm.runtime.precision import cast_floats

# Evaluating the potential at the initial position would compile it twice. Instead a chain starts at this potential,
# with a negligible step size, so that its first transition accepts the initial position with its true value.
UNEVALUATED_POTENTIAL = 1e30
FIRST_STEP_SIZE = 1e-10
INITIAL_STEP_SIZE = 0.3
INITIAL_STEP_SIZE_WITH_MASS_ADAPTATION = 0.1
WARMUP_DEPTH_REDUCTION = 3
RESONANT_STEP_SIZES = ((0.32, 0.47), (0.67, 1.1))
MIN_RESONANT_DIMENSION = 9


class NUTSState(NamedTuple):
    potential: Array
    gradient: Array
    adaptation: HMCAdaptState | None  # ignored in the first iteration


@dataclass(frozen=True, kw_only=True)
class NUTSKernel:
    """With `adapts_mass` a diagonal mass matrix is adapted. Targets with learned scales need `clips_gradient`."""

    warmup: int
    adapts_mass: bool
    clips_gradient: bool = False
    max_tree_depth: int
    prng_implementation: str

    def init(self, target: Target, chain: ChainState, dtype: FloatType) -> NUTSState:
        state = cast_floats(NUTSState(UNEVALUATED_POTENTIAL, np.zeros(target.dimension), None), dtype)
        shapes = _build_adaptation_state.eval_shape(self, target, chain._replace(kernel_state=state))
        return state._replace(adaptation=jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes))

    def step(self, target: Target, chain: ChainState) -> tuple[ChainState, Values]:
        assert isinstance(chain.kernel_state, NUTSState)
        state, transition = self.build_hmc(target, chain)
        initial_adaptation = state.adapt_state._replace(step_size=FIRST_STEP_SIZE)
        select = partial(jnp.where, chain.iteration == 0)
        adaptation = jax.tree.map(select, initial_adaptation, chain.kernel_state.adaptation)
        if target.dimension >= MIN_RESONANT_DIMENSION and not self.clips_gradient:
            step_size = adaptation.step_size
            step_size = jnp.where(chain.iteration >= self.warmup, avoid_resonant_step_size(step_size), step_size)
            adaptation = adaptation._replace(step_size=step_size)
        state = transition(state._replace(i=chain.iteration, adapt_state=adaptation), (target,))
        chain = chain._replace(
            iteration=state.i,
            position=state.z,
            key_data=jax.random.key_data(state.rng_key),
            kernel_state=NUTSState(state.potential_energy, state.z_grad, state.adapt_state),
        )
        return chain, {
            "diverging": state.diverging,
            "energy": state.energy,
            "n_steps": state.num_steps,
            "acceptance_rate": state.accept_prob,
            "step_size": state.adapt_state.step_size,
        }

    def get_potential(self, chain: ChainState) -> Array:
        assert isinstance(chain.kernel_state, NUTSState)
        return chain.kernel_state.potential

    def revert(self, chain: ChainState, previous: ChainState) -> ChainState:
        assert isinstance(chain.kernel_state, NUTSState) and isinstance(previous.kernel_state, NUTSState)
        kernel_state = previous.kernel_state._replace(adaptation=chain.kernel_state.adaptation)
        return chain._replace(position=previous.position, kernel_state=kernel_state)

    def get_empty_stats(self) -> Values:
        stats = {name: jnp.zeros(()) for name in ("energy", "acceptance_rate", "step_size")}
        return stats | {"diverging": jnp.zeros((), bool), "n_steps": jnp.zeros((), int)}

    def has_started(self, sample_stats: dict[str, np.ndarray]) -> bool:
        """A chain that starts at NaN returns finite, constant draws, but keeps its unevaluated potential."""
        return bool((sample_stats["energy"] < UNEVALUATED_POTENTIAL / 2).all())

    def build_hmc(self, target: Target, chain: ChainState) -> tuple[HMCState, Callable[..., HMCState]]:
        """Return NumPyro's state at the chain's position, with initial adaptation, and its transition function."""
        assert isinstance(chain.kernel_state, NUTSState)

        def build_potential(target: Target) -> Callable[[Array], Array]:
            if self.clips_gradient:
                return partial(_clip_potential_gradient, target, chain.tuning.gradient_cap)
            return target.compute_potential

        initialize, transition = hmc(potential_fn_gen=build_potential)
        key = wrap_key(chain.key_data, self.prng_implementation)
        state = initialize(
            ParamInfo(chain.position, chain.kernel_state.potential, chain.kernel_state.gradient),
            self.warmup,
            step_size=INITIAL_STEP_SIZE_WITH_MASS_ADAPTATION if self.adapts_mass else INITIAL_STEP_SIZE,
            adapt_mass_matrix=self.adapts_mass,
            target_accept_prob=chain.tuning.target_accept,
            max_tree_depth=(max(self.max_tree_depth - WARMUP_DEPTH_REDUCTION, 1), self.max_tree_depth),
            model_args=(target,),
            rng_key=key,
        )
        # Adaptation needs no key, and every use of one is slow to compile.
        return state._replace(rng_key=key, adapt_state=state.adapt_state._replace(rng_key=None)), transition


@partial(jax.jit, static_argnums=0)
def _build_adaptation_state(kernel: NUTSKernel, target: Target, chain: ChainState) -> HMCAdaptState:
    """Only its shapes are used, so it is traced, with a cache, and never compiled."""
    return kernel.build_hmc(target, chain)[0].adapt_state


@jax.custom_vjp
def _clip_gradient(position: Array, cap: Array) -> Array:
    return position


_clip_gradient.defvjp(lambda position, cap: (position, cap), lambda cap, gradient: (gradient.clip(-cap, cap), None))


def _clip_potential_gradient(target: Target, cap: Array, position: Array) -> Array:
    """Return the potential energy, with its gradient in the hyperparameters clipped to `[-cap, cap]`.

    The gradient grows exponentially as a log scale decreases, which causes divergences. Clipping keeps the stationary
    distribution: leapfrog stays reversible and volume-preserving, and NUTS uses the unclipped energy.
    """
    size = len(target.transform)
    return target.compute_potential(jnp.concatenate([_clip_gradient(position[:size], cap), position[size:]]))


def avoid_resonant_step_size(step_size: Array) -> Array:
    """Lower a step size at which the U-turn criterion fails on a standard normal.

    A trajectory just short of half a period doubles to nearly a whole one, where the criterion sees no U-turn.
    """
    for lower, upper in RESONANT_STEP_SIZES:
        step_size = jnp.where((step_size > lower) & (step_size < upper), lower, step_size)
    return step_size
