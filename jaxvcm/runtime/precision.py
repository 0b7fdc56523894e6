"""Thread-local floating-point precision. No global JAX setting is changed."""

from collections.abc import Iterator
from contextlib import contextmanager

import jax
import numpy as np

from jaxvcm.options import FloatType


@contextmanager
def use_precision(dtype: FloatType) -> Iterator[None]:
    """Compute in `dtype`, without the reduced-precision matrix products of accelerators."""
    with jax.enable_x64(dtype == "float64"), jax.default_matmul_precision("highest"):
        yield


@contextmanager
def use_host_precision() -> Iterator[None]:
    """Compute in float64 on the CPU, for the small programs that alternate with NumPy code."""
    with use_precision("float64"), jax.default_device(get_host_device()):
        yield


def get_host_device() -> jax.Device | None:
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:  # JAX_PLATFORMS excludes the CPU
        return None


def cast_floats[Tree](tree: Tree, dtype: FloatType) -> Tree:
    """Return NumPy leaves, with floats in `dtype`. None is weakly typed, so equal shapes share a compiled program."""

    def cast_leaf(leaf: object) -> np.ndarray:
        array = np.asarray(leaf)
        return array.astype(dtype, copy=False) if array.dtype.kind == "f" else array

    return jax.tree.map(cast_leaf, tree)
