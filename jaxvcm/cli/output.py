"""Writing output: CSV files, and destinations in which only generated files are ever replaced."""

import os
import re
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

import pandas as pd

from jaxvcm.cli.manifest import Manifest, create_staging_directory
from jaxvcm.errors import DataError

REPORT_MANIFEST_FILENAME = ".jaxvcm-files.json"
PREDICTION_MANIFEST_FILENAME = ".jaxvcm-predictions.json"
GENERATED_FILENAME_PATTERN = re.compile(
    r"(summary|terms|residuals|sweep|logistic|curve_.*)\.csv"
    r"|(criterion|curves|predictions|residuals|predictive|logistic|grid_.*|curve_.*|heatmap_.*)\.png"
    r"|report\.html|result\.nc|check\.txt",
    re.IGNORECASE,  # as on the file systems of Windows and macOS
)
SPREADSHEET_FORMULA_PATTERN = re.compile(r"\s*[=+\-@]|[\t\r]")


def write_csv(table: pd.DataFrame, target: Path | TextIO, *, include_index: bool = True) -> None:
    table = table.reset_index() if include_index else table.copy(deep=False)
    for name in table.select_dtypes(exclude=["number", "datetime", "datetimetz", "timedelta", "bool"]):
        table[name] = table[name].map(_escape_formula)
    text = table.rename(columns=_escape_formula).to_csv(index=False, lineterminator="\n")
    if isinstance(target, Path):
        # Excel decodes a file as UTF-8 only after a byte-order mark, which ASCII does not need.
        target.write_text(text, encoding="utf-8" if text.isascii() else "utf-8-sig")
    else:
        target.write(text)


def check_output_options(options: Namespace) -> None:
    if options.out:
        check_output_directory(options.out, options.data)
    elif options.exclude_data:
        raise DataError("--exclude-data applies to the saved result.nc. Add --out.")


def check_output_directory(output_directory: Path, input_path: Path | None = None) -> None:
    """Raise a `DataError` if the directory is unwritable, or a run could overwrite `input_path` or a user's file."""
    _check_writable(output_directory)
    manifest = Manifest(output_directory / REPORT_MANIFEST_FILENAME)
    for path in _find_report_files(output_directory):
        _check_not_input(path, [input_path] if input_path else [])
        manifest.check_replaceable(path)


@contextmanager
def stage_output(output_directory: Path) -> Iterator[Path]:
    """Yield a staging directory, whose files replace those of the previous run only if the block succeeds."""
    output_directory.mkdir(parents=True, exist_ok=True)
    with create_staging_directory(output_directory) as staging_directory:
        yield staging_directory
        filenames = {path.name for path in staging_directory.iterdir()}
        stale_paths = [path for path in _find_report_files(output_directory) if path.name not in filenames]
        Manifest(output_directory / REPORT_MANIFEST_FILENAME).publish_files(staging_directory, stale_paths)


def resolve_prediction_path(path: Path, input_paths: Sequence[Path]) -> Path:
    """Return the file that `predict --out path` writes, after the same checks as `check_output_directory`."""
    if path.is_dir() or not path.suffix:
        path = path / "predictions.csv"
    if path.is_symlink():
        path = path.resolve()
    _check_writable(path.parent)
    _check_not_input(path, input_paths)
    Manifest(path.with_name(PREDICTION_MANIFEST_FILENAME)).check_replaceable(path)
    return path


def write_predictions(table: pd.DataFrame, path: Path) -> None:
    """Write `table` atomically, so that a failure leaves an earlier file at `path` unchanged."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with create_staging_directory(path.parent) as staging_directory:
        write_csv(table, staging_directory / path.name, include_index=False)
        Manifest(path.with_name(PREDICTION_MANIFEST_FILENAME)).publish_files(staging_directory)


def _check_writable(directory: Path) -> None:
    """Create a temporary entry in `directory` or its nearest existing ancestor: permission bits can mislead."""
    existing_path = next((path for path in (directory, *directory.parents) if os.path.lexists(path)), directory)
    if not existing_path.is_dir():
        raise DataError(f"--out needs a directory, but {existing_path} is a file. Name a directory.")
    try:
        with create_staging_directory(existing_path) as staging_directory:
            for name in directory.relative_to(existing_path).parts:  # a name may be too long or not allowed
                (staging_directory / name).mkdir(exist_ok=True)
    except OSError as error:
        raise DataError(f"--out cannot write to {directory}: {error.strerror}. Name another directory.") from None


def _check_not_input(path: Path, input_paths: Sequence[Path]) -> None:
    if path.exists() and any(input_path.exists() and path.samefile(input_path) for input_path in input_paths):
        raise DataError(f"--out could overwrite the input {path}. Move it, or change --out.")


def _find_report_files(directory: Path) -> list[Path]:
    """Return the entries of `directory` whose names a report can have."""
    paths = directory.iterdir() if directory.exists() else []
    return [path for path in paths if GENERATED_FILENAME_PATTERN.fullmatch(path.name)]


def _escape_formula(cell: object) -> object:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    return f"'{cell}" if isinstance(cell, str) and SPREADSHEET_FORMULA_PATTERN.match(cell) else cell
