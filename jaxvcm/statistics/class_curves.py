"""The curves of each class of a categorical outcome, as views of a record that select one log odds."""

from collections.abc import Callable
from dataclasses import replace
from typing import overload

import numpy as np
import pandas as pd

from jaxvcm.design.structure import ModelStructure
from jaxvcm.records import AverageRecord, CurveRecord, FitRecord

CLASS_COLUMN = "class"


def split_record(record: CurveRecord) -> dict[str, CurveRecord]:
    """Return a view for each log odds that has its own curves, by the prefix of their names. Only curves are valid."""
    structures = record.structure.split_classes()
    return {prefix: _select_log_odds(record, each.log_odds_index) for prefix, each in structures.items()}


def select_class(record: CurveRecord, name: str | None) -> tuple[CurveRecord, str | None]:
    """Return the view that a `name` such as `"y[b]:x"` selects, and the term's name. Other names select nothing."""
    for prefix, structure in record.structure.split_classes().items():
        if prefix and isinstance(name, str) and name.startswith(prefix):
            return _select_log_odds(record, structure.log_odds_index), name.removeprefix(prefix)
    return record, name


def summarize_by_class[Output: pd.DataFrame | pd.Series | np.ndarray](
    record: CurveRecord, name: str | None, summarize: Callable[[CurveRecord, str | None], Output]
) -> Output:
    """Return what `summarize` does for the term `name`, with an axis of classes if each has that curve."""
    record, name = select_class(record, name)
    if not record.structure.has_class_curves:
        return summarize(record, name)
    spec = record.structure.spec
    labels = list(spec.factors[spec.outcome].levels[1:])
    parts = [summarize(view, name) for view in split_record(record).values()]
    if isinstance(parts[0], np.ndarray):
        return np.stack(parts, axis=-1)  # type: ignore[return-value]
    if isinstance(parts[0], pd.Series):
        return pd.DataFrame(parts, pd.Index(labels, name=CLASS_COLUMN))  # type: ignore[return-value]
    table = pd.concat(parts, ignore_index=True).rename(columns={CLASS_COLUMN: f"`{CLASS_COLUMN}`"})  # type: ignore[call-overload]
    table.insert(0, CLASS_COLUMN, [label for label in labels for _ in range(len(parts[0]))])
    return table


@overload
def _select_log_odds(record: AverageRecord, index: int | None) -> AverageRecord: ...
@overload
def _select_log_odds[Record: CurveRecord](record: Record, index: int | None) -> Record: ...
def _select_log_odds(record: CurveRecord, index: int | None) -> CurveRecord:
    if index == record.structure.log_odds_index:
        return record
    if isinstance(record, AverageRecord):
        return replace(record, fits={bins: _select_log_odds(fit, index) for bins, fit in record.weighted_fits.items()})
    if isinstance(record, FitRecord) and record.choice is not None:
        record = replace(record, choice=replace(record.choice, stack=_select_log_odds(record.choice.stack, index)))
    structure: ModelStructure = replace(record.structure, log_odds_index=index)
    return replace(record, structure=structure)
