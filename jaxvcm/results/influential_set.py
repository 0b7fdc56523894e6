"""The result of `find_influential_set`."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from jaxvcm.errors import format_list
from jaxvcm.options import InfluenceTarget
from jaxvcm.records import CurveRecord
from jaxvcm.results.display import format_number, render_paragraph
from jaxvcm.statistics.influence import Coefficient, has_other_errors
from jaxvcm.statistics.influential_sets import Reversal

MAX_LISTED_LABELS = 12


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class InfluentialSet:
    """Rows or clusters whose removal reverses a finding, from `find_influential_set`. `len` counts them.

    - `index` (Index): the labels of the rows, or of the clusters, in the order in which the search removed them.
    - `positions` (array): the position in the data of each removed row, which is unique even if its label is not.
    - `estimate`, `sd`, `lower`, `upper` (float): the coefficient in the refit without them.
    - `message` (str): what printing it shows.
    """

    index: pd.Index
    positions: np.ndarray
    estimate: float
    sd: float
    lower: float
    upper: float
    message: str

    def __len__(self) -> int:
        return len(self.index)

    def __repr__(self) -> str:
        return self.message

    def _repr_html_(self) -> str:
        return render_paragraph(self.message)


def build_influential_set(
    record: CurveRecord, coefficient: Coefficient, target: InfluenceTarget, prob: float, reversal: Reversal
) -> InfluentialSet:
    units, original, refit, positions = reversal
    index = units.labels[list(refit.removed)]
    name = coefficient.describe(record.structure)
    if target == "sign":
        effect = f"flips the sign of {name}"
    elif refit.interval.lower <= 0 <= refit.interval.upper:
        effect = f"makes {name} not significant"
    else:
        effect = f"makes {name} significantly {'positive' if refit.interval.lower > 0 else 'negative'}"
    noun = "rows" if units.cluster is None else f"clusters of {units.cluster}"
    subject = f"{'this' if len(index) == 1 else 'these'} {len(index):,} of {len(units.labels):,} {noun}"
    lines = [f"Dropping {subject} ({100 * len(index) / len(units.labels):.2g}%) {effect}."]
    for title, (estimate, _, lower, upper) in ("With all:", original), ("Refitted:", refit.interval):
        bounds = f"{format_number(lower)} to {format_number(upper)}"
        lines.append(f"{title} {format_number(estimate)} ({100 * prob:g}% interval {bounds})")
    lines.append(f"Dropped:  {format_list(index, MAX_LISTED_LABELS)}")
    if units.cluster is None and not units.labels.is_unique:
        lines.append("The index has duplicate labels, so select the rows by .positions.")
    if has_other_errors(refit.record.errors, record.errors):
        lines.append(f"The refit selects another error model: {refit.record.errors.describe()}.")
    return InfluentialSet(index=index, positions=positions, message="\n".join(lines), **refit.interval._asdict())
