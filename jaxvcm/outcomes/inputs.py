"""The arguments of `fit_outcomes`: a matrix of outcomes, and the `Model` of each of its columns."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from jaxvcm.design.data.frames import Table, find_complete_rows, require_columns, to_frame
from jaxvcm.design.formula.terms import find_used_columns, get_right_hand_side
from jaxvcm.design.formula.tokens import quote_name
from jaxvcm.error_models.options import build_error_options
from jaxvcm.errors import DataError, format_list
from jaxvcm.model import Model

type Matrix = np.ndarray | sparse.csc_array
type Outcomes = Table | np.ndarray | sparse.sparray | sparse.spmatrix | Sequence[str]

ROLE_OPTIONS = ("weights", "offset", "trials")
ERROR_DEFAULTS = {"dispersion": "auto", "correlation": "auto", "cluster": None, "weight_type": None}


@dataclass(frozen=True, eq=False, kw_only=True)
class OutcomeInputs:
    """`frame` has the predictors. `matrix` has shape `(rows, outcomes)`. `options` are keywords of `Model`."""

    terms: str
    frame: pd.DataFrame
    matrix: Matrix
    names: pd.Index
    options: dict[str, Any]

    def read_outcomes(self, index: np.ndarray) -> np.ndarray:
        """Return a dense copy of the outcomes at `index`, of shape `(outcomes, rows)`."""
        columns = self.matrix[:, index]
        return np.array((columns.toarray() if sparse.issparse(columns) else columns).T, float, order="C")

    def build_model(self, index: int) -> Model:
        """Return the model of one outcome, on the rows where it has a value."""
        name = str(self.names[index]) or "y"
        while name in self.frame.columns:
            name += "_"
        frame = self.frame.copy(deep=False)
        frame[name] = self.read_outcomes(np.array([index]))[0]
        return Model(f"{quote_name(name)} ~ {self.terms}", frame, missing="drop", **self.options)


def find_predictor_columns(formula: str, options: Mapping[str, Any]) -> tuple[list[str], list[str], bool]:
    """Return the columns that the formula and the options of `Model` name, those that hold labels, and `has_dot`."""
    placeholder = "\N{ZERO WIDTH SPACE}outcome"
    terms = get_right_hand_side(formula, "outcomes")
    roles = [options.get(role) for role in ROLE_OPTIONS]
    for role, name in zip(ROLE_OPTIONS, roles):
        if not isinstance(name, str | None):
            raise DataError(f"{role}= names a column; got a {type(name).__name__}. Add it to the data first.")
    used = find_used_columns(f"{quote_name(placeholder)} ~ {terms}", roles)
    errors = build_error_options(**{name: options.get(name, default) for name, default in ERROR_DEFAULTS.items()})
    names = [name for name in dict.fromkeys([*used.names, *errors.find_columns()]) if name != placeholder]
    return names, [*used.label_names, *(name for name in errors.cluster if name not in used.names)], used.has_dot


def build_inputs(
    formula: str, data: Table, outcomes: Outcomes, names: Sequence[Hashable] | None, options: dict[str, Any]
) -> OutcomeInputs:
    """Validate the arguments. With `missing="drop"` in `options`, omit the rows that lack a predictor."""
    frame = to_frame(data)
    options = dict(options)
    missing = options.pop("missing", "raise")
    columns, _, has_dot = find_predictor_columns(formula, options)
    if isinstance(outcomes, str):
        outcomes = [outcomes]
    outcome_columns: list[str] = []
    if isinstance(outcomes, list | tuple | pd.Index | np.ndarray) and np.ndim(outcomes) == 1:
        if isinstance(outcomes, np.ndarray) and outcomes.dtype.kind in "biuf":
            outcomes = outcomes[:, None]
        else:
            outcome_columns = [str(name) for name in outcomes]
            require_columns(frame, [name for name in outcome_columns if name not in frame.columns][:1], DataError)
            if overlap := set(outcome_columns) & set(columns):
                raise DataError(f"{format_list(map(repr, sorted(overlap)))} cannot be both outcome and predictor.")
            outcomes = frame[outcome_columns]
    matrix, labels = _convert_outcomes(outcomes, frame.index)
    labels = labels if names is None else pd.Index(names, tupleize_cols=False)
    if len(labels) != matrix.shape[1]:
        raise DataError(f"There are {len(labels):,} names for {matrix.shape[1]:,} outcomes. Give one for each.")
    if labels.has_duplicates:
        repeated = format_list(map(repr, labels[labels.duplicated()].unique()))
        raise DataError(f"Several outcomes have the same name: {repeated}. Rename all but one of each.")
    require_columns(frame, columns)
    frame = frame.drop(columns=outcome_columns) if has_dot else frame[columns]
    if (kept_mask := find_complete_rows(frame, list(frame.columns), missing)) is not None:
        frame, matrix = frame[kept_mask], matrix[np.flatnonzero(kept_mask)]
    terms = get_right_hand_side(formula, "outcomes")
    return OutcomeInputs(terms=terms, frame=frame, matrix=matrix, names=labels.rename("outcome"), options=options)


def _convert_outcomes(outcomes: Any, row_labels: pd.Index) -> tuple[Matrix, pd.Index]:
    names = None
    if isinstance(outcomes, pd.Series):
        outcomes = outcomes.to_frame()
    if isinstance(outcomes, Mapping) or hasattr(outcomes, "columns"):
        table = outcomes if isinstance(outcomes, pd.DataFrame) else to_frame(outcomes)
        names = table.columns.to_flat_index()
        outcomes = _convert_table(_align_rows(table, row_labels))
    elif isinstance(outcomes, np.ma.MaskedArray):
        outcomes = outcomes.astype(float).filled(np.nan)
    matrix = outcomes if sparse.issparse(outcomes) else np.asarray(outcomes)
    if matrix.ndim != 2 or matrix.dtype.kind not in "biuf":
        raise DataError(
            "outcomes must be a frame, a list of column names, or a dense or sparse matrix of numbers; got an array of "
            f"dtype {matrix.dtype} and shape {matrix.shape}."
        )
    if matrix.shape[0] != len(row_labels):
        remedy = "Transpose it" if matrix.shape[1] == len(row_labels) else "Give each outcome a value for each row"
        raise DataError(f"outcomes has shape {matrix.shape}, but data has {len(row_labels):,} rows. {remedy}.")
    if not matrix.shape[1]:
        raise DataError("outcomes has no columns. Give at least one.")
    names = pd.RangeIndex(matrix.shape[1]) if names is None else names
    return sparse.csc_array(matrix) if sparse.issparse(matrix) else matrix, names


def _convert_table(table: pd.DataFrame) -> Matrix:
    dtypes = set(table.dtypes)
    if any(dtype.kind not in "biuf" for dtype in dtypes):
        names = format_list(repr(name) for name, dtype in table.dtypes.items() if dtype.kind not in "biuf")
        raise DataError(f"Outcomes must be numbers, but these are not: {names}. Leave them out, or convert them.")
    if dtypes and all(isinstance(dtype, pd.SparseDtype) and dtype.fill_value == 0 for dtype in dtypes):
        return table.sparse.to_coo()
    if len(dtypes) == 1 and isinstance(dtypes.pop(), np.dtype):
        return table.to_numpy()
    return table.to_numpy(float, na_value=np.nan)


def _align_rows(table: pd.DataFrame, row_labels: pd.Index) -> pd.DataFrame:
    """Match rows by label if both tables have labels, and by position if one has only the default index."""
    index = table.index
    if len(index) != len(row_labels) or index.equals(row_labels):
        return table
    is_permutation = index.is_unique and row_labels.is_unique and index.isin(row_labels).all()
    has_default_index = any(each.equals(pd.RangeIndex(len(each))) for each in (index, row_labels))
    if is_permutation == has_default_index:
        raise DataError(
            "outcomes and data have different indexes, so the pairing of their rows is ambiguous. To pair by label "
            "pass outcomes.loc[data.index]; to pair by position pass outcomes.set_axis(data.index)."
        )
    return table.loc[row_labels] if is_permutation else table
