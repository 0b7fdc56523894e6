"""The command's persistent compilation cache: private to the user, bounded in size, and self-repairing."""

import glob
import os
import re
import stat
from contextlib import suppress
from pathlib import Path

MAX_CACHE_BYTES = 2**29
ENTRY_PATTERN = "*-cache"  # JAX names an entry <program>-<hash>-cache
READ_ERROR_PATTERN = re.compile(r"Error reading persistent compilation cache entry for '(.*?)': ")


def enable_compilation_cache() -> None:
    """Use the user's cache directory, unless JAX is already configured with another."""
    import jax

    if jax.config.values["jax_compilation_cache_dir"] is None and (directory := _create_cache_directory()):
        evict_entries(directory, MAX_CACHE_BYTES)
        jax.config.update("jax_compilation_cache_dir", str(directory))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.0)


def evict_entries(directory: Path, max_bytes: int) -> None:
    """Delete the least recently used entries beyond `max_bytes`.

    This runs once for each process, whereas JAX's own limit scans the directory under a lock for every new entry.
    """
    with suppress(OSError):  # another process may be evicting the same entries
        statuses = {path: path.stat() for path in directory.glob(ENTRY_PATTERN)}
        total_bytes = 0
        for path in sorted(statuses, key=lambda path: statuses[path].st_atime, reverse=True):
            total_bytes += statuses[path].st_size
            if total_bytes > max_bytes:
                path.unlink()


def discard_unreadable_entries(warning_text: str) -> bool:
    """If `warning_text` reports an unreadable entry of this cache, delete that program's entries and return True.

    JAX then compiles the program and stores it, but it never overwrites an entry.
    """
    match = READ_ERROR_PATTERN.match(warning_text)
    if match is None:
        return False
    import jax

    directory = _get_cache_directory()
    if jax.config.values["jax_compilation_cache_dir"] != str(directory):
        return False
    for path in directory.glob(f"{glob.escape(match[1])}-{ENTRY_PATTERN}"):
        with suppress(OSError):
            path.unlink()
    return True


def _get_cache_directory() -> Path:
    from platformdirs import user_cache_path

    return user_cache_path("jaxvcm") / "compiled"


def _create_cache_directory() -> Path | None:
    """Return the cache's directory, or None unless only the current user has access to it.

    The cache holds executable code, so write access to it allows code execution.
    """
    directory = _get_cache_directory()
    try:
        directory.mkdir(mode=stat.S_IRWXU, parents=True, exist_ok=True)
        status = directory.stat()
    except OSError:
        return None
    if not hasattr(os, "getuid"):  # Windows
        return directory
    is_private = status.st_uid == os.getuid() and not status.st_mode & (stat.S_IRWXG | stat.S_IRWXO)
    return directory if is_private else None
