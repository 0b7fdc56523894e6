"""The validated options of a sampling run."""

from dataclasses import dataclass

from jaxvcm.options import SamplingMethod
from jaxvcm.runtime.backend import Backend


@dataclass(frozen=True, kw_only=True)
class SamplingConfig:
    method: SamplingMethod
    draws: int
    warmup: int | None
    chains: int
    seed: int
    backend: Backend
    target_accept: float
    max_tree_depth: int
    progress: bool | None
    batch_size: int | None
