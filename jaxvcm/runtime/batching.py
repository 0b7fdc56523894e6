"""Running one program on many models of one shape: stacked under `vmap` on an accelerator, and by threads on a CPU."""

from collections.abc import Callable, Sequence

import jax
import numpy as np

from jaxvcm.runtime.backend import Backend
from jaxvcm.runtime.threads import parallel_map

DEVICE_MEMORY_FRACTION = 0.5


def map_leading_axis[Output](function: Callable[..., Output], *trees: object) -> Output:
    """Inside `jit`, apply `vmap`, except to an axis of length 1, where it would run both sides of each branch."""
    if len(jax.tree.leaves(trees)[0]) > 1:
        return jax.vmap(function)(*trees)
    return jax.tree.map(lambda leaf: leaf[None], function(*jax.tree.map(lambda leaf: leaf[0], trees)))


def stack_trees[Tree](trees: Sequence[Tree]) -> Tree:
    """Stack NumPy leaves along a new leading axis. A single tree is not copied."""
    return jax.tree.map(lambda *leaves: np.stack(leaves) if len(leaves) > 1 else np.asarray(leaves[0])[None], *trees)


def get_batch_size(backend: Backend, item_bytes: int) -> int:
    """Return how many items, each of which needs `item_bytes` of device memory, run under one `vmap`."""
    return 1 if backend.is_cpu else max(1, int(DEVICE_MEMORY_FRACTION * backend.memory_bytes // item_bytes))


def split_batches[Item](items: Sequence[Item], max_size: int, size_multiple: int = 1) -> list[list[Item]]:
    """Return batches of one size, a multiple of `size_multiple`. The last item is repeated to fill the last batch."""
    batch_count = -(-len(items) // max_size)
    size = -(-len(items) // (batch_count * size_multiple)) * size_multiple
    padded = [*items, *(items[-1] for _ in range(-len(items) % size))]
    return [padded[start : start + size] for start in range(0, len(padded), size)]


def map_batches[Item, Output](
    function: Callable[[list[Item]], list[Output]], items: Sequence[Item], backend: Backend, item_bytes: int
) -> list[Output]:
    """Apply `function`, which returns an output for each item of a batch, to all `items`."""
    if not items:
        return []
    batches = split_batches(items, get_batch_size(backend, item_bytes))
    outputs = parallel_map(function, batches) if backend.is_cpu else map(function, batches)
    return [output for batch_outputs in outputs for output in batch_outputs][: len(items)]
