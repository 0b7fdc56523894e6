"""A thread pool with cancellation. NumPy, LAPACK and XLA release the interpreter lock."""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache

import scipy.linalg  # noqa: F401  # loads the BLAS that JAX uses, so that the controller finds it
from threadpoolctl import ThreadpoolController

from jaxvcm.runtime.limits import get_cpu_count

CHUNK_ROWS = 2**15  # small enough for a chunk's temporaries to stay in cache
MIN_CHUNK_ROWS = 1024
_worker_state = threading.local()


@cache
def _get_controller() -> ThreadpoolController:
    return ThreadpoolController()


class _BlasLimit:
    """A reference-counted limit: it is process-wide, so only the last thread to leave may restore it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._reference_count = 0
        self._stack = ExitStack()

    def acquire(self) -> None:
        with self._lock:
            if self._reference_count == 0:
                self._stack.enter_context(_get_controller().limit(limits=1, user_api="blas"))
            self._reference_count += 1

    def release(self) -> None:
        with self._lock:
            self._reference_count -= 1
            if self._reference_count == 0:
                self._stack.close()


_blas_limit = _BlasLimit()


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread. The matrices are small or already split over threads, so more would contend."""
    _blas_limit.acquire()
    try:
        yield
    finally:
        _blas_limit.release()


def _is_worker() -> bool:
    return hasattr(_worker_state, "cancel_event")


def raise_if_cancelled() -> None:
    """Long tasks call this periodically, so that Ctrl-C in the main thread stops them."""
    if _is_worker() and _worker_state.cancel_event.is_set():
        raise CancelledError


def parallel_map[Item, Output](function: Callable[[Item], Output], items: Iterable[Item]) -> list[Output]:
    """Run `map` on all cores. JAX's settings are thread-local, so `function` must set its own precision."""
    items = list(items)

    def run_task(item: Item) -> Output:
        raise_if_cancelled()
        return function(item)

    if len(items) < 2 or _is_worker():
        return [run_task(item) for item in items]
    cancel_event = threading.Event()
    initializer_arguments = (_worker_state, "cancel_event", cancel_event)
    pool = ThreadPoolExecutor(get_cpu_count(), initializer=setattr, initargs=initializer_arguments)
    with limit_blas_threads():
        try:
            return list(pool.map(run_task, items))
        finally:
            cancel_event.set()
            pool.shutdown(wait=False, cancel_futures=True)


def select_chunk_size(row_count: int) -> int:
    """Return a power of two to pad chunks to, so that few shapes are compiled."""
    return min(CHUNK_ROWS, max(MIN_CHUNK_ROWS, 2 ** (row_count - 1).bit_length()))


def map_row_chunks[Output](
    function: Callable[[slice], Output], row_count: int, chunk_size: int = CHUNK_ROWS
) -> list[Output]:
    chunks = (slice(start, min(start + chunk_size, row_count)) for start in range(0, row_count, chunk_size))
    return parallel_map(function, chunks)
