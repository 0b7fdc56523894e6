"""The data of `OutcomeFits`."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from jaxvcm.design.structure import ModelStructure
from jaxvcm.outcomes.inputs import OutcomeInputs
from jaxvcm.records import EstimateRecord

type OutcomeStatus = Literal["ok", "gaps", "constant", "failed"]

FITTED_STATUSES = ("ok", "gaps")


@dataclass(frozen=True, eq=False, kw_only=True)
class OutcomeRecord:
    """Each array and list has a leading axis of outcomes. Numbers are NaN for an outcome that was not fitted.

    `statistics` has shape `(outcomes, terms, len(statistic_names))`. An outcome that was fitted alone has its own
    record in `estimates`. The others share `structure`, and have `means`, and `covariances` at the `(2, entries)`
    indices `covariance_index` that curves need. `inputs` is None if the data were not saved. `checksums` detect a
    later change of its matrix, which is not copied.
    """

    formula: str
    names: pd.Index
    structure: ModelStructure
    statuses: list[OutcomeStatus]
    messages: list[str]
    error_models: list[str]
    statistic_names: list[str]
    statistics: np.ndarray
    means: np.ndarray
    covariance_index: np.ndarray
    covariances: np.ndarray
    degrees_of_freedom: np.ndarray
    estimates: dict[int, EstimateRecord]
    checksums: np.ndarray
    inputs: OutcomeInputs | None
