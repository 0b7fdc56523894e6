"""The record of the files that a command wrote in a directory, which tells them from the user's own files."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from jaxvcm.errors import DataError

STAGING_PREFIX = ".partial-"

type Digests = dict[str, list[str] | None]  # by filename; None matches any content


class Manifest:
    """The JSON file at `path`, which maps filenames in its directory to the SHA-256 digests of their content."""

    def __init__(self, path: Path):
        self._path = path
        self._directory = path.parent
        self._digests = _read_digests(path)

    def check_replaceable(self, path: Path) -> None:
        """Raise a `DataError` if `path` exists, unless an earlier run wrote it and it is unchanged."""
        if not os.path.lexists(path):
            return
        if path.name not in self._digests or not path.is_file():
            raise DataError(f"--out could overwrite {path}, which is your own file. Move it, or change --out.")
        digests = self._digests[path.name]
        if digests is not None and _compute_digest(path) not in digests:
            raise DataError(f"--out could overwrite {path}, which you have changed. Move it, or change --out.")

    def publish_files(self, staging_directory: Path, stale_paths: Sequence[Path] = ()) -> None:
        """Move the files of `staging_directory` into the manifest's directory, and delete `stale_paths`."""
        new_digests = {path.name: [_compute_digest(path)] for path in staging_directory.iterdir()}
        for path in *stale_paths, *(self._directory / filename for filename in new_digests):
            self.check_replaceable(path)
        # Both versions of each file are listed during the moves, so that an interrupted run can be repeated.
        for filename, digests in new_digests.items():
            previous_digests = self._digests.get(filename, [])
            self._digests[filename] = None if previous_digests is None else previous_digests + digests
        self._write_digests(staging_directory)
        for path in stale_paths:
            path.unlink(missing_ok=True)
        for filename in new_digests:
            _replace_file(staging_directory / filename, self._directory / filename)
        self._digests = {name: value for name, value in self._digests.items() if (self._directory / name).exists()}
        self._digests.update(new_digests)
        self._write_digests(staging_directory)

    def _write_digests(self, staging_directory: Path) -> None:
        staged_path = staging_directory / self._path.name
        staged_path.write_text(json.dumps(self._digests))
        _replace_file(staged_path, self._path)


@contextmanager
def create_staging_directory(parent: Path) -> Iterator[Path]:
    """Yield a temporary directory in `parent`, from which a rename into `parent` is atomic."""
    with tempfile.TemporaryDirectory(dir=parent, prefix=STAGING_PREFIX) as directory:
        yield Path(directory)


def _replace_file(source: Path, target: Path) -> None:
    """Flush `source` to the disk and rename it. An existing `target` keeps its permissions."""
    with source.open("rb+") as file:
        os.fsync(file.fileno())
    if target.exists():
        shutil.copymode(target, source)
    source.replace(target)


def _compute_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _read_digests(path: Path) -> Digests:
    if not path.exists():
        return {}
    try:
        content = json.loads(path.read_bytes())
    except ValueError:
        content = None
    if isinstance(content, list) and all(isinstance(name, str) for name in content):
        return dict.fromkeys(content)  # version 0.1 listed only the filenames
    if isinstance(content, dict) and all(isinstance(digests, list | None) for digests in content.values()):
        return content
    raise DataError(f"{path}, the list of an earlier run's files, is damaged. Delete it and them, or change --out.")
