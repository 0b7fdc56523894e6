"""Helpers that let one function run in NumPy on the host and in JAX on a device."""

import dataclasses
from collections.abc import Sequence
from types import ModuleType
from typing import Any, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np

type Array = Any  # a scalar, a NumPy array or a JAX array; their annotations have no usable common type
type Values = dict[str, Array]  # by NumPyro site name


def get_namespace(*trees: object) -> ModuleType:
    """Return `jax.numpy` if any leaf is a JAX array, else NumPy, which compiles nothing and keeps float64."""
    return jnp if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(trees)) else np


def static(**options: Any) -> Any:
    """Declare a pytree field that is part of the compiled program's cache key."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def pytree[T](cls: type[T]) -> type[T]:
    """Make `cls` a frozen dataclass that is registered as a JAX pytree."""
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False)(cls))


def get_block_slices(sizes: Sequence[int]) -> list[slice]:
    """Return the slices of consecutive blocks of these `sizes` in one vector."""
    stops = np.cumsum(sizes, dtype=int).tolist()
    return [slice(stop - size, stop) for size, stop in zip(sizes, stops)]


def pad_array(array: np.ndarray, shape: tuple[int, ...], fill_value: float = 0) -> np.ndarray:
    """Append `fill_value` along each axis until `array` has `shape`."""
    if np.shape(array) == shape:
        return array
    widths = [(0, padded_size - size) for padded_size, size in zip(shape, array.shape)]
    return np.pad(array, widths, constant_values=fill_value)
