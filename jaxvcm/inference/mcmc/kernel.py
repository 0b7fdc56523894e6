"""The interface between a Markov transition kernel and the driver that runs it."""

from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jaxvcm.core.arrays import Array, Values
from jaxvcm.inference.targets import Target
from jaxvcm.options import FloatType

NOISE_STREAM = 2**30


class TuningConfig(NamedTuple):
    """The settings that are data, so that changing them compiles nothing."""

    target_accept: float
    gradient_cap: float
    thinning: int


class ChainState(NamedTuple):
    iteration: Array
    position: Array  # (dimension,)
    key_data: Array  # two 32-bit words
    tuning: TuningConfig
    kernel_state: object
    correction_state: object = None  # for a surrogate target


class Kernel(Protocol):
    """A hashable object, which is part of the compiled program's cache key."""

    @property
    def warmup(self) -> int: ...

    @property
    def prng_implementation(self) -> str: ...

    def init(self, target: Target, chain: ChainState, dtype: FloatType) -> object:
        """Return the initial `kernel_state`, in NumPy. It must not depend on the values in `target` or `chain`."""

    def step(self, target: Target, chain: ChainState) -> tuple[ChainState, Values]:
        """Make one reversible transition. Return the new state, and scalar statistics such as `diverging`."""

    def get_potential(self, chain: ChainState) -> Array:
        """Return the potential energy at the chain's position."""

    def revert(self, chain: ChainState, previous: ChainState) -> ChainState:
        """Return `chain` at the position of `previous`, with its own adaptation and random state."""

    def get_empty_stats(self) -> Values:
        """Return zeros of the types of the statistics."""

    def has_started(self, sample_stats: dict[str, np.ndarray]) -> bool:
        """Whether every chain found a finite density."""


def wrap_key(key_data: Array, implementation: str = "threefry2x32") -> Array:
    return jax.random.wrap_key_data(key_data, impl=implementation)


def draw_noise(kernel: Kernel, chain: ChainState, iteration: Array, size: int) -> Array:
    """Return `size` standard normal variables that are independent of the kernel's own."""
    if not size:
        return jnp.zeros(0)
    key = jax.random.fold_in(wrap_key(chain.key_data, kernel.prng_implementation), NOISE_STREAM + iteration)
    return jax.random.normal(key, (size,), chain.position.dtype)
