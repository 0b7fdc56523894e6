"""Reading many outcomes: the columns of a wide table, converted as one block, or a matrix file."""

import fnmatch
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse

from jaxvcm.cli.cells import normalize_cells
from jaxvcm.cli.headers import find_column_index, normalize_header
from jaxvcm.cli.key_columns import find_key_columns
from jaxvcm.cli.numbers import ANY_NUMBER_PATTERN, parse_numbers
from jaxvcm.errors import DataError, format_list, warn

MAX_SAMPLED_CELLS = 5000
MAX_LABEL_NUMBER_FRACTION = 0.5
MATRIX_SUFFIXES = (".npy", ".npz", ".mtx", ".mtx.gz")


def select_outcome_columns(
    header: Sequence[str], predictor_indices: set[int], patterns: Sequence[str], path: Path
) -> list[int]:
    """Return the indices of the named columns other than predictors that match `patterns`, or of all without any."""
    names = {
        index: normalize_header(name)
        for index, name in enumerate(header)
        if index not in predictor_indices and name.strip()
    }
    selected = set() if patterns else set(names)
    for pattern in patterns:
        normalized = normalize_header(pattern)
        matches = [index for index, name in names.items() if fnmatch.fnmatchcase(name, normalized)]
        selected.update(matches if matches and pattern not in header else [find_column_index(pattern, header, path)])
    if overlap := selected & predictor_indices:
        raise DataError(f"{header[min(overlap)]!r} cannot be both outcome and predictor.")
    return sorted(selected)


class OutcomeBlock:
    """The outcomes' columns. Text is stacked into one Series, since converting each column takes milliseconds."""

    def __init__(self, table: pd.DataFrame):
        self._table = table
        self._is_numeric = np.array([dtype.kind in "biuf" for dtype in table.dtypes], bool)
        columns = [column for _, column in table.iloc[:, ~self._is_numeric].items()]
        self._cells = pd.concat([*columns, pd.Series([], dtype=str)], ignore_index=True)

    def sample_cells(self) -> pd.Series:
        """Return evenly spaced cells that have a point or a comma, by row, as evidence of the decimal mark."""
        cells = self._cells
        cells = cells[cells.map(type) == str].astype(str) if cells.dtype == object else cells  # noqa: E721
        cells = cells[cells.str.contains("[.,]")]
        cells = normalize_cells(cells.iloc[:: 1 + len(cells) // MAX_SAMPLED_CELLS])
        cells = cells[cells.str.fullmatch(ANY_NUMBER_PATTERN)]
        return cells.set_axis(self._table.index[cells.index % len(self._table)])

    def convert(self, decimal_mark: str, skips_labels: bool) -> pd.DataFrame:
        """Return floats. With `skips_labels`, omit ids, dates and text columns; otherwise text is an error."""
        table = self._table
        shape = (np.count_nonzero(~self._is_numeric), len(table))
        numbers = parse_numbers(self._cells, decimal_mark)
        is_invalid = np.zeros(len(numbers), bool)
        is_invalid[normalize_cells(self._cells[numbers.isna()]).index] = True
        values = np.empty(table.shape[::-1])
        values[~self._is_numeric] = numbers.to_numpy().reshape(shape)
        values[self._is_numeric] = table.iloc[:, self._is_numeric].to_numpy(float, na_value=np.nan).T
        is_kept = np.ones(len(values), bool)
        for index, mask in zip(np.flatnonzero(~self._is_numeric), is_invalid.reshape(shape)):
            if not mask.any():
                continue
            cells = normalize_cells(table.iloc[:, index])
            if not skips_labels or cells.str.fullmatch(ANY_NUMBER_PATTERN).mean() > MAX_LABEL_NUMBER_FRACTION:
                raise DataError(
                    f"The outcome {table.columns[index]!r} has {table.iat[mask.argmax(), index]!r} at row "
                    f"{table.index[mask.argmax()]}, which is not a number with the decimal mark {decimal_mark!r}. "
                    "Correct it, check --decimal, or select other columns with --outcomes."
                )
            is_kept[index] = False
        if not is_kept.all():
            warn(f"These columns hold text, so are not outcomes: {format_list(map(repr, table.columns[~is_kept]))}.")
        if skips_labels and (is_key := is_kept & find_key_columns(list(table.columns.str.strip()), values)).any():
            names = format_list(map(repr, table.columns[is_key]))
            warn(f"These columns hold ids or dates, so are not outcomes: {names}. To fit them, give --outcomes.")
            is_kept &= ~is_key
        return pd.DataFrame(values[is_kept].T, table.index, table.columns[is_kept].str.strip(), copy=False)


def read_matrix(path: Path, row_count: int) -> np.ndarray | sparse.sparray:
    """Return the matrix in shape `(rows, outcomes)`. It is transposed if only its second axis has `row_count`."""
    from scipy.io import mmread

    name = path.name.lower()
    if not name.endswith(MATRIX_SUFFIXES):
        raise DataError(f"--matrix reads {', '.join(MATRIX_SUFFIXES)} files; got {path}.")
    path.open("rb").close()  # reports a missing file as such
    try:
        if name.endswith(".npy"):
            matrix = np.load(path, mmap_mode="r")
        else:
            matrix = sparse.csc_array(sparse.load_npz(path) if name.endswith(".npz") else mmread(path, spmatrix=False))
            matrix.check_format()
    except MemoryError:
        raise
    except Exception:  # from zipfile, gzip, NumPy or the Matrix Market parser
        raise DataError(
            f"{path} is not a valid matrix. Write it with numpy.save, scipy.sparse.save_npz or scipy.io.mmwrite."
        ) from None
    return matrix.T if matrix.ndim == 2 and matrix.shape[0] != row_count == matrix.shape[1] else matrix
