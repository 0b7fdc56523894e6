"""Counterfactual rows: those of the data, with some columns set to other values."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import pandas as pd

from jaxvcm.design.data.factors import encode_argument_values, evaluate_factor
from jaxvcm.design.data.observations import Observations, get_input_sources
from jaxvcm.design.data.recovery import get_plain_column, recover_column
from jaxvcm.design.formula.terms import get_source_columns
from jaxvcm.design.spec import Factor, Spec
from jaxvcm.errors import DataError, format_list, format_suggestion
from jaxvcm.options import GroupPolicy
from jaxvcm.records import CurveRecord
from jaxvcm.statistics.prediction_rows import evaluate_inputs, get_input_spec

# By name, one value as the user gave it, or an array of encoded numbers with one entry or one for each row.
type Settings = Mapping[str, object]


@dataclass(frozen=True, eq=False)
class Variable:
    """A column of the data, or a whole factor such as `log(x)`. `sources` are the factors that depend on it.

    `plain_source` is the one of them that is the variable itself, if any, and `factor` encodes the variable's values.
    """

    name: str
    sources: tuple[str, ...]
    plain_source: str | None
    factor: Factor


def find_variable(spec: Spec, name: object, groups: GroupPolicy) -> Variable:
    sources = get_input_sources(get_input_spec(spec, groups))
    columns = {column: None for source in sources for column in get_source_columns(source)}
    if isinstance(name, str) and name in columns:
        dependent = tuple(source for source in sources if name in get_source_columns(source))
        plain = sorted(
            (source for source in dependent if get_plain_column(source) == name),
            key=lambda source: not spec.factors[source].is_categorical,
        )
        factor = replace(spec.factors[plain[0]], name=name) if plain else Factor(name, "number")
        return Variable(name, dependent, plain[0] if plain else None, factor)
    source = next((source for source in sources if spec.factors[source].name == name), None)
    if source is None:
        raise DataError(f"{name!r} is not among the model's predictors. {format_suggestion(name, columns)}")
    require_separate_source(source, sources)
    return Variable(str(name), (source,), source, spec.factors[source])


def require_separate_source(source: str, sources: Collection[str]) -> None:
    """Raise a `DataError` if another of `sources` would have to change with `source`."""
    columns = get_source_columns(source)
    if others := [other for other in sources if other != source and set(columns) & set(get_source_columns(other))]:
        raise DataError(
            f"{source} cannot change while {format_list(others)} is held constant. Name the column {columns[0]!r}."
        )


@dataclass(frozen=True, eq=False)
class BaseRows:
    """The encoded rows `data` of `spec`. `read_column` returns a numeric column of the same rows."""

    spec: Spec
    data: Observations
    read_column: Callable[[str], np.ndarray]

    def apply_settings(self, settings: Settings) -> Observations:
        changed = {
            source: np.broadcast_to(values, len(self.data))
            for source in get_input_sources(self.spec)
            if (values := self.evaluate_source(source, settings)) is not None
        }
        return Observations(self.data.values | changed, self.data.index)

    def evaluate_source(self, source: str, settings: Settings) -> np.ndarray | None:
        """Return one encoded value or one for each row, or None if `settings` do not affect `source`."""
        factor = self.spec.factors[source]
        for name in factor.name, get_plain_column(source):
            if name is not None and name in settings:
                value = settings[name]
                return value if isinstance(value, np.ndarray) else encode_argument_values(factor, [value])  # type: ignore[arg-type]
        names = get_source_columns(source)
        if not any(name in settings for name in names):
            return None
        columns = [np.atleast_1d(settings[name]) if name in settings else self.read_column(name) for name in names]
        return evaluate_factor(source, factor, pd.DataFrame(dict(zip(names, np.broadcast_arrays(*columns)))))


def build_training_rows(record: CurveRecord, spec: Spec, operation: str) -> BaseRows:
    """Return the training rows under `spec`, which is that of the mean or of the dispersion."""
    design = record.require_design(operation)

    @cache
    def read_column(name: str) -> np.ndarray:
        if (column := recover_column(design.spec, design.data, name)) is None:
            raise DataError(
                f"{operation} needs the column {name!r}, which cannot be recovered from the terms of the formula. "
                "Pass the rows as data=."
            )
        return column

    def find_values(source: str) -> np.ndarray:
        factor = spec.factors[source]
        for known_source, known_factor in design.spec.factors.items():
            is_same_column = get_plain_column(source) and get_plain_column(source) == get_plain_column(known_source)
            if (source == known_source or is_same_column) and replace(known_factor, name=factor.name) == factor:
                return design.data.values[known_source]
        columns = {name: read_column(name) for name in get_source_columns(source)}
        return evaluate_factor(source, factor, pd.DataFrame(columns))

    values = {source: find_values(source) for source in get_input_sources(spec)}
    return BaseRows(spec, Observations(values, design.data.index), read_column)


def build_new_rows(spec: Spec, frame: pd.DataFrame, groups: GroupPolicy) -> BaseRows:
    return BaseRows(spec, evaluate_inputs(spec, frame, groups), lambda name: frame[name].to_numpy(dtype=float))
