"""Every use of XLA's internals. tests/test_library_internals.py fails when one of them stops working."""

import threading
from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any

import jax
from jax.experimental.xla_metadata import set_xla_metadata

MAX_CACHED_PROGRAMS = 12  # of each function
# By JAX version. They cut compilation on a CPU by about a quarter. XLA rejects an unknown option, so a version that
# has not been tested gets none.
CPU_COMPILER_OPTIONS: dict[tuple[int, ...], dict[str, str]] = {
    (0, 12): {"xla_cpu_opt_preset": "CPU_OPT_PRESET_FAST_COMPILE"},
}


def get_compiler_options() -> dict[str, str] | None:
    """Return the options for this process. They are inert in a program for another platform."""
    return CPU_COMPILER_OPTIONS.get(jax.__version_info__[:2])


def jit_with_options[**Arguments, Output](
    function: Callable[Arguments, Output], **jit_arguments: Any
) -> Callable[Arguments, Output]:
    """`jax.jit` with compiler options. Only the outermost `jit` may have them, so `core` does not use this.

    JAX keeps every executable for as long as its function lives, so each set of shapes gets a function of its own, in
    a least-recently-used cache.
    """
    lock = threading.Lock()

    @lru_cache(MAX_CACHED_PROGRAMS)
    def get_program(shapes: tuple[object, ...]) -> Callable[..., Output]:
        @wraps(function)
        def call_function(*arguments: Any, **keywords: Any) -> Output:
            return function(*arguments, **keywords)

        return jax.jit(call_function, compiler_options=get_compiler_options(), **jit_arguments)

    @wraps(function)
    def call_program(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Output:
        shapes = tuple(getattr(leaf, "shape", ()) for leaf in jax.tree.leaves((arguments, keywords)))
        with lock:
            program = get_program(shapes)
        return program(*arguments, **keywords)

    return call_program


def call_as_single_kernel[Output](function: Callable[..., Output], *arguments: object) -> Output:
    """Inside `jit`, have XLA emit `function` as one CPU kernel, which avoids dispatching each tiny operation."""
    leaves, structure = jax.tree.flatten(jax.jit(function)(*arguments))
    leaves[0] = set_xla_metadata(leaves[0], xla_cpu_small_call="true", inlineable="false")  # tags the producing call
    return jax.tree.unflatten(structure, leaves)
