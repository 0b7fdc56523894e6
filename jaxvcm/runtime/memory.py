"""Memory checks, so that a request that cannot fit is refused before it starts, and aligned allocation."""

import math

import numpy as np

from jaxvcm.errors import DataError
from jaxvcm.runtime.limits import get_host_memory

GIB = 2**30
FLOAT64_BYTES = 8
ALIGNMENT_BYTES = 64


def check_memory(byte_count: float, subject: str, remedy: str) -> None:
    """Raise a `DataError` if `byte_count` is more than half of the memory."""
    limit = get_host_memory() / 2
    if byte_count > limit:
        raise DataError(
            f"{subject} would need {byte_count / GIB:,.1f} GiB; the limit is {limit / GIB:,.1f} GiB, half of the "
            f"memory. {remedy}"
        )


def allocate_aligned(shape: tuple[int, ...]) -> np.ndarray:
    """Return an uninitialized float64 array that JAX on a CPU can use without copying it."""
    size = math.prod(shape)
    buffer = np.empty(size + ALIGNMENT_BYTES // FLOAT64_BYTES)
    start = -buffer.ctypes.data % ALIGNMENT_BYTES // FLOAT64_BYTES
    return buffer[start : start + size].reshape(shape)
