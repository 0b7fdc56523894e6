"""The memory and CPU limits of this process, including those of cgroups and Windows job objects."""

import math
import os
import sys
from functools import cache
from typing import NamedTuple

import proclimits


class ContainerLimits(NamedTuple):
    memory_bytes: int
    cpu_quota: float  # in cores


def get_host_memory() -> int:
    """Return the minimum of physical memory, the container's limit and the address-space limit, in bytes."""
    limits = [_query_container_limits().memory_bytes]
    if sys.platform != "win32":
        import resource

        limits.append(resource.getrlimit(resource.RLIMIT_AS)[0])
    return min(limit for limit in limits if limit > 0)


def get_cpu_count() -> int:
    """Return the number of cores that the affinity mask and the CPU quota allow."""
    return math.ceil(min(os.process_cpu_count() or 1, _query_container_limits().cpu_quota))


@cache
def _query_container_limits() -> ContainerLimits:
    budget = proclimits.get_memory_budget()
    memory_bytes = min(budget.limit if budget else sys.maxsize, proclimits.get_machine_memory_bytes() or sys.maxsize)
    return ContainerLimits(memory_bytes, proclimits.get_cpu_limit() or math.inf)
