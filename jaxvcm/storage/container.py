"""The netCDF container: a versioned JSON header with a SHA-256 checksum, and groups of checksummed arrays."""

import hashlib
import json
import os
import secrets
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import xarray as xr

from jaxvcm.errors import DataError

FORMAT_VERSION = 2
FIRST_VERSION_WITH_CHECKSUM = 2
VERSION_ATTRIBUTE = "jaxvcm_format_version"
HEADER_ATTRIBUTE = "jaxvcm"
CHECKSUM_ATTRIBUTE = "jaxvcm_sha256"
GROUP_PREFIX = "jaxvcm_"
DATA_GROUP = f"{GROUP_PREFIX}data"
CALL_GROUP = f"{GROUP_PREFIX}call"
ERRORS_GROUP = f"{GROUP_PREFIX}errors"

type Json = dict[str, Any]
type Arrays = dict[str, np.ndarray]


@dataclass(frozen=True, eq=False)
class Container:
    """The content of a file, apart from the groups that are only for ArviZ."""

    header: Json
    groups: dict[str, Arrays]
    version: int = FORMAT_VERSION


def get_model_group(model_index: int) -> str:
    return f"{GROUP_PREFIX}model_{model_index}"


def compute_checksum(header_text: str) -> str:
    return hashlib.sha256(header_text.encode()).hexdigest()


def write_container(container: Container, arviz_groups: Mapping[str, xr.Dataset], path: str | os.PathLike[str]) -> None:
    header_text = json.dumps(container.header)
    attributes = {
        VERSION_ATTRIBUTE: container.version,
        HEADER_ATTRIBUTE: header_text,
        CHECKSUM_ATTRIBUTE: compute_checksum(header_text),
    }
    datasets = {name: _build_dataset(arrays) for name, arrays in container.groups.items()}
    tree = xr.DataTree.from_dict({"/": xr.Dataset(attrs=attributes), **arviz_groups, **datasets})
    _write_atomically(tree, Path(path).resolve())


def read_container(path: str | os.PathLike[str], file: BinaryIO) -> Container:
    """Read `file`, opened from `path`. A damaged file raises `ValueError` or one of HDF5's errors."""
    with xr.open_datatree(file, engine="h5netcdf", phony_dims="sort", decode_times=False) as tree:
        if VERSION_ATTRIBUTE not in tree.attrs:
            raise DataError(f"{path} is a netCDF file, but not one that jaxvcm saved. Open it with ArviZ or xarray.")
        version = int(tree.attrs[VERSION_ATTRIBUTE])
        if version > FORMAT_VERSION:
            raise DataError(
                f"{path} has format version {version}, newer than the {FORMAT_VERSION} that this jaxvcm reads. "
                "Upgrade jaxvcm."
            )
        header_text = tree.attrs[HEADER_ATTRIBUTE]
        if version >= FIRST_VERSION_WITH_CHECKSUM and compute_checksum(header_text) != tree.attrs[CHECKSUM_ATTRIBUTE]:
            raise DataError(f"{path} is damaged: its header does not match its SHA-256 checksum. Save it again.")
        groups = {
            group_name: {str(name): variable.to_numpy() for name, variable in node.data_vars.items()}
            for group_name, node in tree.children.items()
            if group_name.startswith(GROUP_PREFIX)
        }
    return Container(json.loads(header_text), groups, version)


def _build_dataset(arrays: Arrays) -> xr.Dataset:
    """Give each array its own dimensions, and a Fletcher-32 checksum unless it is empty."""
    variables = {}
    for name, values in arrays.items():
        array = np.asarray(values)
        dimensions = [f"{name}_axis_{axis}" for axis in range(array.ndim)]
        variables[name] = xr.Variable(dimensions, array, encoding={"fletcher32": array.size > 0})
    return xr.Dataset(variables)


def _write_atomically(tree: xr.DataTree, path: Path) -> None:
    """Write a temporary file and rename it, so that a failure leaves an existing file at `path` unchanged."""
    if not path.parent.is_dir() or path.is_dir():
        raise DataError(
            f"Cannot save to {path}: it is a directory, or its directory does not exist. Name a file in one that does."
        )
    temporary_path = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
    try:
        with temporary_path.open("xb+") as file:
            if path.exists():
                shutil.copymode(path, temporary_path)
            # Serialize in memory: on a full disk HDF5 can crash the process, whereas Python raises OSError.
            file.write(tree.to_netcdf(engine="h5netcdf"))
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary_path, path)
    finally:
        temporary_path.unlink(missing_ok=True)
