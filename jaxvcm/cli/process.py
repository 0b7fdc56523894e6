"""Process-wide settings, which the command may change and the library may not."""

import gc
import io
import os
import sys
from importlib import import_module

from jaxvcm.cli.cache import enable_compilation_cache

MAX_CPU_DEVICE_COUNT = 64


def configure_process(device_count: int | None) -> None:
    """Set the environment, import the library, and enable JAX's persistent compilation cache."""
    os.environ.setdefault("MPLBACKEND", "agg")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    gc.disable()  # imports allocate many objects and no garbage
    import jax

    import_module("jaxvcm.cli.commands")
    gc.freeze()
    gc.enable()
    if device_count is not None and device_count > 1:
        jax.config.update("jax_num_cpu_devices", min(device_count, MAX_CPU_DEVICE_COUNT))
    enable_compilation_cache()
