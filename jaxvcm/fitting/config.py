"""Validation of the options of `fit` and `sweep`."""

from jax.typing import DTypeLike

from jaxvcm.errors import DataError, check_choice, check_count, check_probability
from jaxvcm.inference.config import SamplingConfig
from jaxvcm.options import SamplingMethod
from jaxvcm.runtime.backend import Devices, select_backend

MIN_DRAWS = 8  # split R-hat needs four in each half
MAX_TREE_DEPTH = 20


def build_sampling_config(
    *,
    method: SamplingMethod = "nuts",
    draws: int = 1000,
    warmup: int | None = None,
    chains: int = 4,
    seed: int = 0,
    target_accept: float = 0.8,
    max_tree_depth: int = 9,
    dtype: DTypeLike | None = None,
    devices: Devices = None,
    progress: bool | None = None,
    batch_size: int | None = None,
) -> SamplingConfig:
    check_choice("method", method, SamplingMethod)
    check_probability(target_accept, "target_accept")
    if check_count("max_tree_depth", max_tree_depth) > MAX_TREE_DEPTH:
        raise DataError(f"max_tree_depth must be at most {MAX_TREE_DEPTH}; got {max_tree_depth}.")
    return SamplingConfig(
        method=method,
        draws=check_count("draws", draws, MIN_DRAWS),
        warmup=None if warmup is None else check_count("warmup", warmup),
        chains=check_count("chains", chains),
        seed=check_count("seed", seed, 0),
        backend=select_backend(devices, dtype),
        target_accept=float(target_accept),
        max_tree_depth=int(max_tree_depth),
        progress=progress,
        batch_size=None if batch_size is None else check_count("batch_size", batch_size),
    )
