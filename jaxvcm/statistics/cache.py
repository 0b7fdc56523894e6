"""Memoization of functions of records."""

from collections.abc import Callable, Hashable
from functools import wraps
from typing import cast
from weakref import WeakKeyDictionary


def cache_per_record[Function: Callable[..., object]](function: Function) -> Function:
    """Memoize `function(record, *arguments)` for the lifetime of the immutable `record`.

    The cache is stored outside the record, so it is neither pickled nor copied with it. A return value must not
    refer to the record, which would never be garbage-collected then.
    """
    caches: WeakKeyDictionary[object, dict[Hashable, object]] = WeakKeyDictionary()

    @wraps(function)
    def call_cached(record: object, *arguments: Hashable) -> object:
        cache = caches.setdefault(record, {})
        if arguments not in cache:
            cache[arguments] = function(record, *arguments)
        return cache[arguments]

    return cast(Function, call_cached)
