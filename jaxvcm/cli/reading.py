"""Reading delimited text, xlsx and Parquet files into a data frame."""

import codecs
import csv
import io
import re
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jaxvcm.cli.cells import is_text, strip_cells
from jaxvcm.cli.dates import check_dates, parse_dates
from jaxvcm.cli.headers import MAX_HEADER_SEARCH_ROWS, find_column_index, find_header_row, normalize_header
from jaxvcm.cli.numbers import infer_decimal_mark, parse_numbers
from jaxvcm.cli.outcome_columns import OutcomeBlock, select_outcome_columns
from jaxvcm.cli.totals import find_total_row
from jaxvcm.cli.type_inference import convert_column
from jaxvcm.errors import DataError, format_list, format_suggestion, warn

SEPARATORS = (",", ";", "\t", "|")
MAX_UNUSED_COLUMN_COUNT = 16  # those that are also searched for a total
MAX_HEADER_SEARCH_CHARACTERS = 2**20
EXTRA_COLUMN_COUNT = 2  # parsed beyond the header, so that rows may end in separators
PANDAS_FIELD_COUNT_PATTERN = r"Expected \d+ fields in line (\d+)"


@dataclass(frozen=True)
class ReadOptions:
    columns: Sequence[str]  # the names that the model uses
    label_columns: Sequence[str] = ()  # those whose cells must stay text
    number_columns: Sequence[str] = ()  # those that a saved model read as numbers
    optional_columns: Sequence[str] = ()  # further names, read if the file has them
    include_all_columns: bool = False  # for a formula with "."
    outcome_patterns: Sequence[str] | None = None  # further columns of numbers; if empty, all that the file has
    encoding: str = "utf-8"
    decimal_mark: str | None = None
    date_format: str | None = None
    sheet: str | None = None
    allow_totals: bool = False


def build_read_options(
    arguments: Namespace, columns: Sequence[str], label_columns: Sequence[str], **selection: Any
) -> ReadOptions:
    """Combine the command line's flags for reading with the columns to read."""
    return ReadOptions(
        columns=columns,
        label_columns=label_columns,
        encoding=arguments.encoding,
        decimal_mark=arguments.decimal,
        date_format=arguments.date_format,
        sheet=arguments.sheet,
        allow_totals=arguments.allow_totals,
        **selection,
    )


def read_table(path: Path, options: ReadOptions) -> pd.DataFrame:
    """Return the selected columns under the model's names, indexed by their 1-based row number in the file."""
    separator = None
    match path.suffix.lower():
        case ".xls" | ".ods":
            raise DataError(f"{path} is in a format that is not read. Save it as .xlsx or .csv.")
        case ".xlsx" | ".xlsm":
            frame = _read_workbook(path, options)
        case ".parquet" | ".pq":
            frame = _read_parquet(path)
        case _:
            frame, separator = _read_delimited_text(path, options)
    names = _select_columns(list(frame.columns), path, options)
    if frame.empty or not names:
        raise DataError(f"{path} has a header but no rows. Check the file.")
    return _convert_columns(frame, names, separator, path, options)


def _convert_columns(
    frame: pd.DataFrame, names: dict[int, str], separator: str | None, path: Path, options: ReadOptions
) -> pd.DataFrame:
    """Return the columns at the keys of `names` in their inferred types. A total is reported before invalid cells."""
    columns = {name: frame.iloc[:, index].rename(name) for index, name in names.items()}
    outcome_indices = []
    if options.outcome_patterns is not None:
        outcome_indices = select_outcome_columns(list(frame.columns), set(names), options.outcome_patterns, path)
    outcomes = OutcomeBlock(frame.iloc[:, outcome_indices])
    unused_columns = [frame.iloc[:, index] for index in sorted(set(range(frame.shape[1])) - {*names, *outcome_indices})]
    candidates = {name: column for name, column in columns.items() if name not in options.label_columns}
    dates = {
        name: values
        for name, column in candidates.items()
        if name not in options.number_columns and (values := parse_dates(column, options.date_format)) is not None
    }
    if options.date_format and not dates:
        warn(f"--date-format {options.date_format} matches none of the columns {format_list(map(repr, columns))}.")
    candidates = {name: column for name, column in candidates.items() if name not in dates}
    decimal_mark = options.decimal_mark or infer_decimal_mark(
        [*candidates.values(), outcomes.sample_cells()], unused_columns, separator
    )
    outcome_table = outcomes.convert(decimal_mark, skips_labels=not options.outcome_patterns)
    numbers = {name: parse_numbers(column, decimal_mark) for name, column in candidates.items()}
    if not options.allow_totals:
        unused_numbers = [parse_numbers(column, decimal_mark) for column in unused_columns[:MAX_UNUSED_COLUMN_COUNT]]
        outcome_numbers = [column for _, column in outcome_table.iloc[:, :MAX_UNUSED_COLUMN_COUNT].items()]
        _check_no_total([*numbers.values(), *outcome_numbers, *unused_numbers], path)
    for name, column in columns.items():
        if name in dates:
            columns[name] = check_dates(column, dates[name])
        elif name in numbers:
            columns[name] = convert_column(column, numbers[name], expects_numbers=name in options.number_columns)
        elif is_text(column):
            columns[name] = strip_cells(column)
    return pd.concat([pd.DataFrame(columns), outcome_table], axis=1) if outcome_indices else pd.DataFrame(columns)


def _check_no_total(columns: Sequence[pd.Series], path: Path) -> None:
    if total := find_total_row(columns):
        raise DataError(
            f"Row {total.row} of {path} is a total: it equals the sum of {total.scope} in "
            f"{format_list(map(repr, total.column_names))}. Delete every total, or give --allow-totals if it is an "
            "observation."
        )


def _select_columns(header: Sequence[str], path: Path, options: ReadOptions) -> dict[int, str]:
    """Return the model's name for each selected column, by its index in `header`."""
    names = {}
    if options.include_all_columns:
        names = {index: name.strip() for index, name in enumerate(header) if name.strip()}
        for name in names.values():
            find_column_index(name, [cell.strip() for cell in header], path)  # rejects a duplicate
    normalized_names = set(map(normalize_header, header))
    optional_columns = [name for name in options.optional_columns if normalize_header(name) in normalized_names]
    return names | {find_column_index(name, header, path): name for name in [*options.columns, *optional_columns]}


def _build_table(body: pd.DataFrame, header: Sequence[object]) -> pd.DataFrame:
    """Name the columns of `body`, and drop its empty rows."""
    frame = body.set_axis(["" if pd.isna(cell) else str(cell) for cell in header], axis=1)
    is_empty = np.ones(len(frame), bool)
    for _, column in frame.items():
        is_empty &= (column.isna() | (column.astype(str).str.strip() == "")).to_numpy(dtype=bool)
        if not is_empty.any():
            return frame
    return frame[~is_empty]


def decode_file(path: Path, encoding: str) -> str:
    try:
        is_utf8 = codecs.lookup(encoding).name == "utf-8"
        return path.read_text(encoding="utf-8-sig" if is_utf8 else encoding)
    except LookupError:
        raise DataError(f"--encoding {encoding} is not known. Try utf-8, cp932, cp1252 or utf-16.") from None
    except UnicodeError:
        raise DataError(
            f"{path} is not {encoding} text. Name its encoding with --encoding, such as cp932 (Japanese "
            "Windows), cp1252 or utf-16."
        ) from None


def _read_delimited_text(path: Path, options: ReadOptions) -> tuple[pd.DataFrame, str]:
    """Return the table and the separator under which a row best matches `options.columns`."""
    text = decode_file(path, options.encoding)
    if not text.strip():
        raise DataError(f"{path} is empty. Check the file.")
    lines = list(islice(io.StringIO(text[:MAX_HEADER_SEARCH_CHARACTERS]), MAX_HEADER_SEARCH_ROWS))
    try:
        rows = {separator: [_split_line(line, separator) for line in lines] for separator in SEPARATORS}
    except csv.Error as error:
        raise _build_parse_error(path, str(error)) from None
    matches = {separator: find_header_row(rows[separator], options.columns) for separator in SEPARATORS}
    separator = max(SEPARATORS, key=lambda candidate: matches[candidate].score)
    header_index = matches[separator].row_index
    header = rows[separator][header_index]
    for name in options.columns:  # a missing column is a more useful error than a parse error
        find_column_index(name, header, path)
    placeholder_header = separator * (len(header) + EXTRA_COLUMN_COUNT - 1)  # fixes the number of columns
    body_start = sum(map(len, lines[: header_index + 1]))
    try:
        frame = pd.read_csv(
            io.StringIO(f"{placeholder_header}\n{text[body_start:]}"),
            sep=separator,
            header=None,
            skipinitialspace=True,
            dtype=str,  # the decimal mark is not known yet
            keep_default_na=False,  # "NA" can be a label
            na_values=[""],
            skip_blank_lines=False,
            low_memory=False,
        ).iloc[1:]
    except (pd.errors.ParserError, csv.Error) as error:
        raise _build_parse_error(path, _translate_parser_error(str(error), header_index)) from None
    frame.index += header_index + 1
    overlong_rows = frame.index[frame.iloc[:, len(header) :].notna().any(axis=1)]
    if len(overlong_rows):
        raise DataError(
            f"Row {overlong_rows[0]} of {path} has more cells than the header. Quote cells that hold {separator!r}, "
            "or name every column."
        )
    return _build_table(frame.iloc[:, : len(header)], header), separator


def _split_line(line: str, separator: str) -> list[str]:
    if len(line) > csv.field_size_limit() and max(SEPARATORS, key=line.count) != separator:
        return []  # under another separator than its own, a very wide row exceeds the limit for one cell
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def _translate_parser_error(message: str, header_index: int) -> str:
    """Restate a pandas error with the file's row number: pandas counts lines from the header."""
    if match := re.search(PANDAS_FIELD_COUNT_PATTERN, message):
        return f"row {int(match[1]) + header_index} has more cells than the header"
    return message.split("error: ")[-1].strip()


def _build_parse_error(path: Path, cause: str) -> DataError:
    return DataError(f"Cannot read {path}: {cause}. Check its quotes and separators.")


def _read_workbook(path: Path, options: ReadOptions) -> pd.DataFrame:
    try:
        sheets = pd.read_excel(
            path, sheet_name=None, header=None, dtype=object, engine="openpyxl", keep_default_na=False, na_values=[""]
        )
    except FileNotFoundError, PermissionError, MemoryError:
        raise
    except Exception:  # a damaged workbook raises the errors of zipfile, zlib, the XML parser or openpyxl
        raise DataError(f"{path} is not a valid xlsx workbook. Save it again, or rename it if it is CSV.") from None
    if options.sheet is not None:
        if options.sheet not in sheets:
            raise DataError(f"{path} has no sheet {options.sheet!r}. {format_suggestion(options.sheet, sheets)}")
        sheets = {options.sheet: sheets[options.sheet]}
    matches = {
        name: find_header_row(cells.head(MAX_HEADER_SEARCH_ROWS).to_numpy().tolist(), options.columns)
        for name, cells in sheets.items()
    }
    column_count = len(set(map(normalize_header, options.columns)))
    complete_sheets = [name for name, match in matches.items() if match.score.matched_column_count == column_count]
    if len(complete_sheets) > 1:
        raise DataError(
            f"The sheets {format_list(map(repr, complete_sheets))} of {path} all have the columns. "
            "Select one with --sheet."
        )
    sheet_name = max(matches, key=lambda name: matches[name].score)
    cells = sheets[sheet_name]
    if cells.empty:
        raise DataError(f"{path} is empty. Check the file.")
    cells.index += 1
    header_index = matches[sheet_name].row_index
    return _build_table(cells.iloc[header_index + 1 :], cells.iloc[header_index]).infer_objects()


def _read_parquet(path: Path) -> pd.DataFrame:
    try:
        frame = pd.read_parquet(path)
    except FileNotFoundError, PermissionError, MemoryError:
        raise
    except Exception:  # from PyArrow, or from pandas for damaged metadata
        raise DataError(f"{path} is not a valid Parquet file. Save it again, or rename it if it is CSV.") from None
    index_is_data = any(frame.index.names) and set(frame.index.names).isdisjoint(frame.columns)
    frame = frame.reset_index(drop=not index_is_data)
    frame.index += 1
    return frame.rename(columns=str)
