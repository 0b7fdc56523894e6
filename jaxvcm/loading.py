"""The public `load` function."""

import os
from dataclasses import replace
from typing import assert_never

from jaxvcm.model import Model
from jaxvcm.outcomes.record import OutcomeRecord
from jaxvcm.outcomes.result import OutcomeFits
from jaxvcm.outcomes.storage import OUTCOMES_KIND, decode_outcomes
from jaxvcm.records import AverageRecord, EstimateRecord, FitRecord, SweepRecord
from jaxvcm.results.average import Average
from jaxvcm.results.estimate import Estimate
from jaxvcm.results.fit import Fit
from jaxvcm.results.sweep import Sweep
from jaxvcm.storage.reader import read_record


def load(path: str | os.PathLike[str]) -> Fit | Estimate | Sweep | Average | OutcomeFits:
    """Return the `Fit`, `Estimate`, `Sweep`, `Average` or `OutcomeFits` that `save` wrote to `path` (str or path).

    Loading runs no code from the file. A damaged file, or one of a newer format, raises a `DataError`.
    """
    record = read_record(path, {OUTCOMES_KIND: decode_outcomes})
    match record:
        case FitRecord():
            return Fit(_bind_call(record))
        case EstimateRecord():
            return Estimate(_bind_call(record))
        case SweepRecord():
            return Sweep(record)
        case AverageRecord():
            return Average(record)
        case OutcomeRecord():
            return OutcomeFits(record)
        case _:
            assert_never(record)


def _bind_call[RecordType: FitRecord | EstimateRecord](record: RecordType) -> RecordType:
    return record if record.call is None else replace(record, call=replace(record.call, build_model=Model))
