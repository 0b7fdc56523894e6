"""The result of `Model.sweep`."""

from __future__ import annotations  # lets inspect.signature work without the TYPE_CHECKING imports

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NoReturn

import numpy as np
import pandas as pd

from jaxvcm.design.data.frames import Table
from jaxvcm.errors import DataError, check_choice, format_list
from jaxvcm.options import (
    BandType,
    CriterionName,
    EffectScale,
    Extrapolation,
    GroupPolicy,
    MarginalEffectScale,
    PredictionKind,
    PredictionScale,
    SelectionRule,
)
from jaxvcm.records import SweepRecord
from jaxvcm.results.average import Average
from jaxvcm.results.base import Result, TrueCurve
from jaxvcm.results.curve_display import Section
from jaxvcm.results.display import Display
from jaxvcm.results.fit import Fit
from jaxvcm.statistics import selection
from jaxvcm.statistics.curves import Derivative, Points
from jaxvcm.statistics.influential_sets import NO_CALL_MESSAGE

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from jaxvcm.plotting.figures import AxesArgument

MAX_LISTED_BINS = 30


class Sweep(Result[SweepRecord]):
    """Fits for several numbers of bins, from `Model.sweep`.

    `sweep[L]` is the `Fit` with L bins. It raises a `KeyError` if L was not swept, and a `DataError` if its fit
    failed. Iteration yields each L.

    - `bins` (list of int): the numbers of bins, in increasing order.
    - `criterion` (str): `"waic"` or `"loo"`.
    - `problems` (dict from int to str): the reason for each L that failed, has not converged or has an unreliable
      criterion. `best()` and `average()` never use those.
    """

    def __init__(self, record: SweepRecord):
        super().__init__(record)
        # Numbers of bins with equal edges share one Fit.
        distinct_fits = {fit.bins: Fit(fit) for fit in record.fits.values()}
        self._fits = {bin_count: distinct_fits[fit.bins] for bin_count, fit in record.fits.items()}

    def __iter__(self) -> Iterator[int]:
        return iter(self.bins)

    def __len__(self) -> int:
        return len(self.bins)

    def __getitem__(self, bins: int) -> Fit:
        if bins in self.record.failures:
            raise DataError(f"bins={bins} could not be fitted. {self.record.failures[bins]}")
        if bins not in self._fits:
            raise KeyError(
                f"The sweep has no fit with bins={bins!r}. It has {format_list(self.bins, MAX_LISTED_BINS)}."
            )
        return self._fits[bins]

    @property
    def bins(self) -> list[int]:
        return selection.get_bin_counts(self.record)

    @property
    def criterion(self) -> CriterionName:
        return self.record.criterion

    @property
    def problems(self) -> dict[int, str]:
        return selection.get_problems(self.record)

    def summary(self) -> pd.DataFrame:
        """Return a DataFrame with a row for each number of bins, which is NaN if the fit failed.

        Its columns are the criterion's `deviance`, `elpd` and `p_eff`; the paired difference from the top fit,
        `elpd_diff`, and its standard error `se_diff`; and the diagnostics `ess_min`, `r_hat_max` and `divergences`.
        """
        return selection.get_sweep_table(self.record).copy()

    def best(self, rule: SelectionRule = "one_se") -> Fit:
        """Return the best `Fit` that has no problem, or raise a `DataError` if there is none.

        `rule` is `"one_se"` for the fewest bins within one paired standard error of the top `elpd`, or `"max"` for
        the top itself. The estimates are those of `sweep[L]`. Its curves, contrasts and predictions take their
        uncertainty from `average()`, and its tests allow for the choice.
        """
        check_choice("rule", rule, SelectionRule)
        return Fit(selection.build_chosen_fit(self.record, rule))

    def average(self) -> Average:
        """Return the `Average` of the fits that have no problem, with stacking weights."""
        return Average(selection.build_average(self.record))

    def curve(
        self,
        term: str | None = None,
        at: Points | None = None,
        prob: float = 0.95,
        band: BandType = "pointwise",
        scale: EffectScale = "link",
        derivative: Derivative = 0,
    ) -> pd.DataFrame:
        """Return `average().curve(...)`."""
        return self.average().curve(term, at, prob, band, scale, derivative)

    def compute_influence(self, term: str | None = None, at: object = None, by: str | None = None) -> pd.Series:
        """Return `average().compute_influence(...)`."""
        return self.average().compute_influence(term, at, by)

    def find_influential_set(self, *arguments: object, **options: object) -> NoReturn:
        """Raise a `DataError`: each refit would repeat the sweep. Fit the chosen number of bins instead."""
        raise DataError(NO_CALL_MESSAGE)

    def estimate_effect(
        self,
        column: str,
        at: Table | None = None,
        values: Sequence[object] | None = None,
        data: Table | None = None,
        scale: MarginalEffectScale = "response",
        prob: float = 0.95,
        groups: GroupPolicy = "include",
    ) -> pd.DataFrame:
        """Return `average().estimate_effect(...)`."""
        return self.average().estimate_effect(column, at, values, data, scale, prob, groups)

    def plot_effect(
        self,
        column: str,
        along: str | None = None,
        *,
        values: Sequence[object] | None = None,
        data: Table | None = None,
        scale: MarginalEffectScale = "response",
        prob: float = 0.95,
        groups: GroupPolicy = "include",
        ax: AxesArgument = None,
    ) -> Axes | np.ndarray:
        """Return `average().plot_effect(...)`."""
        return self.average().plot_effect(
            column, along, values=values, data=data, scale=scale, prob=prob, groups=groups, ax=ax
        )

    def predict(
        self,
        data: Table | None = None,
        kind: PredictionKind = "mean",
        prob: float = 0.95,
        extrapolate: Extrapolation = "error",
        groups: GroupPolicy = "include",
        scale: PredictionScale = "response",
    ) -> pd.DataFrame:
        """Return `average().predict(...)`."""
        return self.average().predict(data, kind, prob, extrapolate, groups, scale)

    def predict_draws(
        self,
        data: Table | None = None,
        kind: PredictionKind = "mean",
        extrapolate: Extrapolation = "error",
        groups: GroupPolicy = "include",
        scale: PredictionScale = "response",
    ) -> np.ndarray:
        """Return `average().predict_draws(...)`."""
        return self.average().predict_draws(data, kind, extrapolate, groups, scale)

    def plot(self, *, ax: AxesArgument = None) -> Axes:
        """Plot the criterion against the number of bins, with the standard error of each difference from the top.

        Draws on the Matplotlib axes `ax`, or on new axes, and returns them.
        """
        from jaxvcm.plotting.sweep import plot_criterion

        return plot_criterion(self.summary(), self.criterion, self._find_best_bins(), list(self.problems), ax)

    def plot_curves(
        self,
        term: str | None = None,
        *,
        bins: Iterable[int] | None = None,
        truth: TrueCurve | None = None,
        prob: float = 0.95,
    ) -> np.ndarray:
        """Plot one term's curve, in a panel for each number of bins.

        - `term` (str) and `prob` (float): as in `Fit.curve`.
        - `bins` (iterable of int): the numbers of bins to show. The default is all that were fitted.
        - `truth` (function): the true curve, as a function of the modifier.

        Returns an array of Matplotlib axes, of shape `(panels,)`.
        """
        from jaxvcm.plotting.sweep import plot_grid

        fits = self.record.fits if bins is None else {bin_count: self[bin_count].record for bin_count in bins}
        return plot_grid(fits, term, truth, prob, self._find_best_bins())

    def _find_best_bins(self) -> int | None:
        return selection.find_best_bins(self.record) if selection.get_eligible_bins(self.record) else None

    def _build_display(self) -> Display:
        table = self.summary().round({"ess_min": 0})
        notes = [f"bins={bin_count}: {reason}" for bin_count, reason in self.problems.items()]
        notes += [
            f"bins={bin_count} has the same edges as bins={fit.bins}."
            for bin_count, fit in self._fits.items()
            if fit.bins != bin_count
        ]
        if (best_bins := self._find_best_bins()) is not None:
            top_bins = selection.find_best_bins(self.record, "max")
            notes.append(f"Best: bins={best_bins}, the fewest within one se of the top, bins={top_bins}.")
        fit = next(iter(self._fits.values()))
        heading = f"Sweep: {fit.formula}\nby {self.criterion.upper()}\nErrors: {fit.error_model}"
        if best_bins is None:
            return Display(heading, Section("Fits", table), notes)
        heading += f"\nThe curves are those of best(), with bins={best_bins}."
        return Display(heading, Section("Fits", table), notes, self.best().record)
