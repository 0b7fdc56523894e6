"""The two compiled programs. Each maps over outcomes the function that `optimize` calls for one."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxvcm.core.arrays import Array
from jaxvcm.core.families import ResponseFamily
from jaxvcm.inference.hyperparameters import HyperparameterTransform
from jaxvcm.inference.laplace.derivatives import Derivatives, differentiate_likelihood
from jaxvcm.inference.laplace.quadratic import Quadratic
from jaxvcm.inference.laplace.reml import differentiate_loss, drop_coefficient_maps
from jaxvcm.linalg.elimination import MAX_SMALL_SIZE, SmallGram
from jaxvcm.linalg.gram import Gram
from jaxvcm.outcomes.shared_design import SharedDesign
from jaxvcm.runtime.backend import Backend
from jaxvcm.runtime.threads import raise_if_cancelled
from jaxvcm.runtime.xla import call_as_single_kernel, jit_with_options

# On a CPU, a chunk of outcomes fits in cache, and little of it is padding once most outcomes have converged.
CPU_CHUNK_VALUES = 2**17
MAX_CPU_CHUNK_SIZE = 32


@partial(jit_with_options, static_argnums=(0, 1))
def _differentiate_losses(
    is_single_kernel: bool, structure: jax.tree_util.PyTreeDef, leaves: list[Array], count: Array, *batch: Array
) -> Array:
    """Return for each of the first `count` outcomes the loss, sigma, the gradient and the prior sds, concatenated.

    The shared arguments arrive flattened, since flattening NumPyro's distributions on each call is slow. For small
    matrices on a CPU, a loop in a single kernel is twice as fast as `vmap`, which calls LAPACK for each.
    """
    transform, prior, row_count = jax.tree.unflatten(structure, leaves)

    def differentiate(position: Array, matrix: Array, score: Array, innovations: Array, rss: Array) -> Array:
        gram = (SmallGram if is_single_kernel else Gram)(matrix, jnp.zeros((0, 0, len(matrix))), jnp.zeros((0, 0, 0)))
        quadratic = Quadratic(gram, score, innovations, row_count, rss, 1.0 if "sigma" in transform.priors else None)
        (loss, (values, moments)), gradient = differentiate_loss(position, transform, quadratic, prior)
        return jnp.hstack([loss, values.get("sigma", 1.0), gradient, moments.sd])

    def run_loop(count: Array, *batch: Array) -> Array:
        def store_output(index: Array, outputs: Array) -> Array:
            return outputs.at[index].set(differentiate(*(array[index] for array in batch)))

        outputs = jnp.zeros((len(batch[0]), 2 + len(transform) + sum(prior.innovation_sizes)))
        return jax.lax.fori_loop(0, count, store_output, outputs)

    return call_as_single_kernel(run_loop, count, *batch) if is_single_kernel else jax.vmap(differentiate)(*batch)


@partial(jit_with_options, static_argnums=0)
def _differentiate_likelihoods(family: ResponseFamily, *batch: Any) -> Derivatives:
    return jax.vmap(partial(differentiate_likelihood, family, includes_prior=True))(*batch)


class Programs:
    """The programs on one device. They run on chunks of one size, so each is compiled once."""

    def __init__(self, shared: SharedDesign, backend: Backend, batch_size: int):
        self._shared = shared
        self._backend = backend
        self._batch_size = batch_size
        constants = (shared.transform, drop_coefficient_maps(shared.prior), float(shared.row_count))
        leaves, structure = jax.tree.flatten(backend.put(constants))
        self._constants = (backend.is_cpu and len(shared.innovation_gram) <= MAX_SMALL_SIZE, structure, leaves)
        self._compile_lock = threading.Lock()
        self._compiled: set[Callable[..., Any]] = set()

    def differentiate_losses(self, index: np.ndarray, positions: np.ndarray, *quadratics: np.ndarray) -> np.ndarray:
        """Evaluate the outcomes at `index` in `quadratics`: Gram matrix, score, innovations and RSS."""

        def get_chunk(chunk: np.ndarray) -> tuple[Any, ...]:
            count = chunk[-1] - chunk[0] + 1
            return *self._constants, count, positions[chunk], *(array[index[chunk]] for array in quadratics)

        return self._map_chunks(_differentiate_losses, get_chunk, len(index), self._shared.innovation_gram.size)

    def differentiate_likelihoods(self, transform: HyperparameterTransform, *rows: np.ndarray) -> Derivatives:
        """`rows` are y, eta, trials and weights. They and the leaves of `transform` have a leading axis of outcomes."""
        leaves, structure = jax.tree.flatten((transform, *np.broadcast_arrays(*rows)))

        def get_chunk(chunk: np.ndarray) -> tuple[Any, ...]:
            return self._shared.family, *jax.tree.unflatten(structure, [leaf[chunk] for leaf in leaves])

        return self._map_chunks(_differentiate_likelihoods, get_chunk, len(rows[0]), len(rows) * self._shared.row_count)

    def _map_chunks(
        self, program: Callable[..., Any], get_chunk: Callable[[np.ndarray], tuple[Any, ...]], count: int, size: int
    ) -> Any:
        """Each of `count` outcomes has `size` values. The last outcome is repeated to fill the last chunk."""
        raise_if_cancelled()
        chunk_size = min(max(CPU_CHUNK_VALUES // size, 1), MAX_CPU_CHUNK_SIZE)
        chunk_size = chunk_size if self._backend.is_cpu else self._batch_size
        chunks = np.minimum(np.arange(count + -count % chunk_size), count - 1).reshape(-1, chunk_size)
        with self._backend.activate():
            if program not in self._compiled:
                with self._compile_lock:  # otherwise each thread would compile its own copy
                    program(*get_chunk(chunks[0]))
                    self._compiled.add(program)
            outputs = [program(*get_chunk(chunk)) for chunk in chunks]
        return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *outputs)
