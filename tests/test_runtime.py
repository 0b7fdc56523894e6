"""Resource limits, process-wide settings and the command's compilation cache."""

import os
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import proclimits
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import jaxvcm as vcm
from jaxvcm.cli.cache import evict_entries
from jaxvcm.runtime import limits
from jaxvcm.runtime.memory import GIB, check_memory
from jaxvcm.runtime.threads import limit_blas_threads, parallel_map

TIMEOUT_SECONDS = 120


@pytest.fixture
def container(monkeypatch):
    """A container with 1 GiB and half of a core."""
    monkeypatch.setattr(proclimits, "get_memory_budget", lambda: SimpleNamespace(limit=GIB))
    monkeypatch.setattr(proclimits, "get_cpu_limit", lambda: 0.5)
    limits._query_container_limits.cache_clear()
    yield
    limits._query_container_limits.cache_clear()


@pytest.mark.usefixtures("container")
def test_container_limits_apply():
    with pytest.raises(vcm.DataError, match=r"the limit is 0\.5 GiB"):
        check_memory(0.6 * GIB, "The draws", "Request fewer.")
    assert limits.get_cpu_count() == 1
    assert len(set(parallel_map(lambda _: threading.get_ident(), range(100)))) == 1


def test_overlapping_limits_restore_blas_threads():
    def get_thread_counts():
        return {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}

    with threadpool_limits(2, user_api="blas"):
        expected = get_thread_counts()
        first, second = limit_blas_threads(), limit_blas_threads()
        first.__enter__()
        second.__enter__()
        first.__exit__(None, None, None)  # two threads need not finish in reverse order
        assert get_thread_counts() <= {1}
        second.__exit__(None, None, None)
        assert get_thread_counts() == expected


def test_predictions_do_not_depend_on_the_default_prng():
    rng = np.random.default_rng(0)
    estimate = vcm.Model("y ~ x", {"x": rng.normal(size=50), "y": rng.poisson(5, 50)}, family="poisson").optimize()
    with jax.default_prng_impl("rbg"):
        actual = estimate.predict(kind="observation")
    np.testing.assert_array_equal(actual, estimate.predict(kind="observation"))


def test_eviction_keeps_the_most_recently_used_entries(tmp_path):
    for access_time in 3, 1, 2:
        path = tmp_path / f"jit_f-{access_time}-cache"
        path.write_bytes(bytes(100))
        os.utime(path, (access_time, access_time))
    evict_entries(tmp_path, 250)
    assert sorted(os.listdir(tmp_path)) == ["jit_f-2-cache", "jit_f-3-cache"]


TRUNCATE_AND_RECOMPILE_SCRIPT = """
from pathlib import Path
import jax
from jaxvcm.cli.cache import enable_compilation_cache
from jaxvcm.cli.messages import print_warnings

enable_compilation_cache()
increment = jax.jit(lambda x: x + 1)
for size in 20, 0, None:
    jax.clear_caches()
    with print_warnings():
        increment(1)
    (entry,) = Path(jax.config.jax_compilation_cache_dir).iterdir()
    assert entry.stat().st_size > 20
    entry.write_bytes(entry.read_bytes()[:size])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="XDG_CACHE_HOME selects the cache directory")
def test_truncated_cache_entry_is_replaced(tmp_path):
    process = subprocess.run(
        [sys.executable, "-c", TRUNCATE_AND_RECOMPILE_SCRIPT],
        cwd=Path(vcm.__file__).parents[1],
        env=os.environ | {"XDG_CACHE_HOME": str(tmp_path)},
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
    )
    assert process.returncode == 0, process.stderr
    assert "warning" not in process.stderr
