"""Timing a function in this process, or a command in a subprocess."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence

KIB_PER_GIB = 2**20  # Linux reports ru_maxrss in KiB


def measure_command(arguments: Sequence[object]) -> dict:
    """Return the wall-clock `seconds` and `peak_gib` of a command, and the JSON on its last line of output."""
    command = [str(argument) for argument in arguments]
    start_time = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
    lines = process.stdout.read().splitlines()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"This command failed; run it directly to see its error: {' '.join(command)}")
    measurements = {"seconds": time.perf_counter() - start_time, "peak_gib": usage.ru_maxrss / KIB_PER_GIB}
    if lines and lines[-1].startswith("{"):
        measurements |= json.loads(lines[-1])
    return measurements


def measure_module(module: str, *arguments: object) -> dict:
    return measure_command([sys.executable, "-m", module, *arguments])


def time_call(function: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def time_warm_call(function: Callable[[], object], repeat_count: int = 3) -> float:
    """Return the minimum seconds of `repeat_count` calls that follow an untimed one."""
    function()
    return min(time_call(function) for _ in range(repeat_count))
