"""The device policy. It is selected once for a fit; no other module asks which platform is in use."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import cast

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from jaxvcm.errors import DataError, check_choice
from jaxvcm.options import FloatType
from jaxvcm.runtime.limits import get_host_memory
from jaxvcm.runtime.precision import cast_floats, get_host_device, use_precision

BATCH_AXIS = "batch"
MIN_ACCELERATOR_ROWS = 10**6  # summed over the models of a job

type Devices = Sequence[jax.Device] | int | None


@dataclass(frozen=True)
class Backend:
    """`is_automatic` if the user has chosen no device, either by `devices=` or by JAX's `jax_default_device`."""

    devices: tuple[jax.Device, ...]
    dtype: FloatType
    is_automatic: bool = field(default=False, compare=False)

    @property
    def is_cpu(self) -> bool:
        return self.devices[0].platform == "cpu"

    @property
    def local_device(self) -> jax.Device:
        """The first of `devices` that this process can address."""
        local_devices = [device for device in self.devices if device.process_index == jax.process_index()]
        return (local_devices or jax.local_devices())[0]

    @property
    def mesh(self) -> Mesh | None:
        """The mesh that shards a batch of chains, or None for one device."""
        return Mesh(np.array(self.devices), (BATCH_AXIS,)) if len(self.devices) > 1 else None

    @property
    def prng_implementation(self) -> str:
        """Philox is the faster on a CPU, but it fails under `shard_map`."""
        return "philox4x32" if self.is_cpu and len(self.devices) == 1 else "threefry2x32"

    @property
    def memory_bytes(self) -> int:
        return (self.local_device.memory_stats() or {}).get("bytes_limit") or get_host_memory()

    def select_for_job(self, row_count: int) -> Backend:
        """Return the CPU for a small job, whose time on an accelerator would go to compilation and kernel launches."""
        host_device = get_host_device()
        if not self.is_automatic or row_count >= MIN_ACCELERATOR_ROWS or host_device is None:
            return self
        return Backend((host_device,), self.dtype)

    def to_float64(self) -> Backend:
        """Return the local device in float64, or the CPU if that device has no float64."""
        device = self.local_device
        return Backend((jax.local_devices(backend="cpu")[0] if device.platform == "tpu" else device,), "float64")

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Make `dtype` and the local device this thread's defaults."""
        with use_precision(self.dtype), jax.default_device(self.local_device):
            yield

    def put[Tree](self, tree: Tree) -> Tree:
        """Cast `tree` to `dtype` and copy it to the local device."""
        with self.activate():
            return jax.device_put(cast_floats(tree, self.dtype), self.local_device)

    def put_batch[Tree](self, tree: Tree) -> Tree:
        """Shard the leading axis of `tree` over `devices`."""
        mesh = self.mesh
        return jax.device_put(tree, self.devices[0] if mesh is None else NamedSharding(mesh, PartitionSpec(BATCH_AXIS)))

    def fetch_batch[Tree](self, tree: Tree) -> Tree:
        """Copy a sharded `tree` to the host of every process."""
        if self.is_multi_process:
            from jax.experimental.multihost_utils import process_allgather

            return process_allgather(tree, tiled=True)
        return jax.tree.map(np.asarray, tree)

    @property
    def is_multi_process(self) -> bool:
        return len({device.process_index for device in self.devices}) > 1


def select_backend(devices: Devices = None, dtype: DTypeLike | None = None) -> Backend:
    """Validate the two options. The defaults are JAX's default device, and float64 except on a TPU."""
    selected_devices = _select_devices(devices)
    if dtype is None:
        dtype = "float32" if selected_devices[0].platform == "tpu" else "float64"
    dtype_name = dtype if isinstance(dtype, str) else np.dtype(dtype).name
    check_choice("dtype", dtype_name, FloatType)
    is_automatic = devices is None and jax.config.values["jax_default_device"] is None
    return Backend(tuple(selected_devices), cast(FloatType, dtype_name), is_automatic)


def select_float64_backend() -> Backend:
    """Return the default backend, or the CPU if the default device has no float64."""
    return select_backend().to_float64()


def _select_devices(devices: Devices) -> Sequence[jax.Device]:
    if devices is None:
        default = jax.config.values["jax_default_device"]
        return [default] if isinstance(default, jax.Device) else jax.local_devices(backend=default)[:1]
    if isinstance(devices, Sequence) and devices and all(isinstance(device, jax.Device) for device in devices):
        return devices
    if isinstance(devices, int) and 1 <= devices <= jax.device_count():
        return jax.devices()[:devices]
    raise DataError(
        f"devices must be a list from jax.devices() or a count up to {jax.device_count()}; got {devices!r}."
    )
