"""The result of `Sweep.average`."""

import pandas as pd

from jaxvcm.records import AverageRecord
from jaxvcm.results.base import PredictiveResult
from jaxvcm.results.curve_display import Section
from jaxvcm.results.display import Display


class Average(PredictiveResult[AverageRecord]):
    """A stacked mixture of a sweep's fits, from `Sweep.average`.

    `weights` (Series indexed by the number of bins) has the mixture weights, which sum to 1. The methods `curve`,
    `curve_draws`, `contrast`, `estimate_effect`, `predict`, `predict_draws`, `inputs`, `plot`, `plot_effect`,
    `plot_predictions`, `compute_influence` and `save` are those of `Fit`.
    """

    @property
    def weights(self) -> pd.Series:
        return self.record.weights.copy()

    def _build_display(self) -> Display:
        weights = self.weights
        heading = f"Average: {self.record.structure.spec.formula}\nErrors: {self.error_model}"
        return Display(heading, Section("Stacking weights", weights[weights > 0].to_frame()), [], self.record)
