"""Methods that several result classes share.

Matplotlib and xarray are slow to import, so the methods that need them import `plotting` and `storage` locally.
"""

from __future__ import annotations  # lets inspect.signature work without the TYPE_CHECKING imports

import os
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from jaxvcm.core.families.classes import ClassFamily
from jaxvcm.design.data.frames import Table
from jaxvcm.design.description import describe_classes
from jaxvcm.options import (
    BandType,
    EffectScale,
    Extrapolation,
    GroupPolicy,
    InfluenceTarget,
    MarginalEffectScale,
    NullHypothesis,
    PredictionKind,
    PredictionScale,
    ResidualKind,
)
from jaxvcm.records import AverageRecord, EstimateRecord, FitRecord, Record
from jaxvcm.results.display import TableDisplayMixin
from jaxvcm.results.influential_set import InfluentialSet, build_influential_set
from jaxvcm.statistics import checks, curves, effects, hypotheses, prediction, prediction_request
from jaxvcm.statistics.class_curves import summarize_by_class
from jaxvcm.statistics.class_predictions import draw_class_predictions, predict_classes
from jaxvcm.statistics.criteria import Criterion, compute_criterion
from jaxvcm.statistics.findings import CheckReport
from jaxvcm.statistics.hypotheses import TermTest
from jaxvcm.statistics.influence import Coefficient, summarize_influence
from jaxvcm.statistics.influential_sets import find_reversal
from jaxvcm.statistics.prediction_draws import draw_predictions
from jaxvcm.statistics.residuals import compute_residuals

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from jaxvcm.plotting.figures import AxesArgument

type TrueCurve = Callable[[np.ndarray], ArrayLike]
type Truth = TrueCurve | Mapping[str, TrueCurve] | None


class Result[RecordType: Record](TableDisplayMixin):
    """A wrapper of an immutable `record`, which is its only state."""

    def __init__(self, record: RecordType):
        self.record = record

    def save(self, path: str | os.PathLike[str], include_data: bool = True) -> None:
        """Write one netCDF file that `jaxvcm.load` and ArviZ can open.

        - `path` (str or path): the file, which is replaced atomically.
        - `include_data` (bool): whether to store the training columns that the model uses, and their index. Without
          them, the loaded result still has its summary, curves, contrasts, plots of curves and predictions for new
          rows; methods that need the training rows raise a `DataError`.
        """
        from jaxvcm.storage.writer import write_record

        write_record(self.record, path, include_data)


class PredictiveResult[RecordType: FitRecord | EstimateRecord | AverageRecord](Result[RecordType]):
    """Curves, contrasts, effects and predictions."""

    @property
    def error_model(self) -> str:
        """The dispersion, correlation, weights, clusters and covariance, as the options that would select them."""
        return self.record.errors.describe()

    def curve(
        self,
        term: str | None = None,
        at: curves.Points | None = None,
        prob: float = 0.95,
        band: BandType = "pointwise",
        scale: EffectScale = "link",
        derivative: curves.Derivative = 0,
    ) -> pd.DataFrame:
        """Summarize a varying coefficient.

        - `term` (str): the covariate's name, or `"s(z)"`. It may be omitted if the formula has one varying term.
          `"sigma:s(z)"`, or `"dispersion:s(z)"` for counts, is a term of `dispersion`, on the log scale.
        - `at` (array-like of shape `(points,)`): values of the modifier. The default is 200 points, or every group.
          For a surface it is a frame or mapping of both modifiers, and the default is a grid of 40 x 40.
        - `prob` (float): the probability of the band.
        - `band`: `"pointwise"`, or `"simultaneous"` to contain the whole curve with probability `prob`.
        - `scale`: `"link"`, or `"ratio"` for odds or rate ratios, or for ratios of y under an outcome `log(y)`.
        - `derivative` (int): 1 for the curve's slope, per unit of the modifier or per day. For a surface, `(1, 0)` or
          `(0, 1)`.

        Returns a DataFrame with a row for each point: the modifier, `estimate`, `sd`, `lower` and `upper`. Points in
        unidentified bins are NaN. A categorical outcome has these rows for each `class` after the first, unless `term`
        names one, as `"y[b]:x"` does. `curve_draws` and `contrast` then have an axis of classes too.
        """
        return self._summarize_curves(curves.summarize_curve, term, at, prob, band, scale, derivative)

    def curve_draws(
        self, term: str | None = None, at: curves.Points | None = None, derivative: curves.Derivative = 0
    ) -> np.ndarray:
        """Return draws of a varying coefficient, as an array of shape `(draws, points)`.

        The arguments are as in `curve`. An `Estimate` draws from its normal approximation.
        """
        return self._summarize_curves(curves.compute_curve_draws, term, at, derivative)

    def contrast(
        self, term: str | None, a: object, b: object, prob: float = 0.95, scale: EffectScale = "link"
    ) -> pd.Series:
        """Summarize a varying coefficient at `b` minus the same coefficient at `a`.

        `a` and `b` are single values of the modifier, or pairs for a surface; `term`, `prob` and `scale` are as in
        `curve`. Returns a Series of `estimate`, `sd`, `lower` and `upper`.
        """
        return self._summarize_curves(curves.compute_contrast, term, [a, b], prob, scale)

    def _summarize_curves[Output: pd.DataFrame | pd.Series | np.ndarray](
        self, summarize: Callable[..., Output], term: str | None, *arguments: object
    ) -> Output:
        return summarize_by_class(
            self.record, term, lambda record, name: summarize(*curves.find_curve(record, name), *arguments)
        )

    def compute_influence(self, term: str | None = None, at: object = None, by: str | None = None) -> pd.Series:
        """Compute how much a coefficient changes if each row is left out, from derivatives of the fit.

        - `term` (str): a varying term as in `curve`, or without `at` a coefficient as `summary` names it.
        - `at`: one value of the modifier, or a pair for a surface.
        - `by` (str): what to leave out: each `"row"`, or each cluster of one of the model's cluster columns. The
          default is the first cluster column if there is one.

        Returns a Series of the estimate without the row minus the estimate with it, on the link scale, with the index
        of the training rows or of the clusters. It is NaN for a row that alone identifies the coefficient.
        """
        return summarize_influence(self.record, Coefficient(term, at), by)

    def find_influential_set(
        self,
        term: str | None = None,
        at: object = None,
        target: InfluenceTarget = "sign",
        by: str | None = None,
        prob: float = 0.95,
    ) -> InfluentialSet | None:
        """Search for the fewest rows or clusters whose removal reverses a finding, and confirm them by a refit.

        - `term`, `at` and `by`: as in `compute_influence`.
        - `target`: to change the estimate's `"sign"`, or its `"significance"`: whether its interval excludes zero.
        - `prob` (float): the probability of that interval.

        Returns an `InfluentialSet`, or None if it finds none within half of the rows or clusters. A smaller set may
        exist. It repeats the call to `Model.fit` or `Model.optimize` several times, so a sweep does not support it.
        """
        coefficient = Coefficient(term, at)
        reversal = find_reversal(self.record, coefficient, target, by, prob)
        return reversal and build_influential_set(self.record, coefficient, target, prob, reversal)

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
        """Estimate the effect of a column on the outcome's mean, averaged over rows (the average marginal effect).

        - `column` (str): a column of the data, which changes in every term that uses it, or a term such as `"log(x)"`.
        - `at` (mapping from columns to values, or a frame): points, at each of which every row gets these values.
          Lists are paired, and a single value holds at all points. By default the rows keep their own values.
        - `values` (pair): the effect is the change from the first value to the second. The default is the two values
          of a binary column, each level against the first for a categorical one, and otherwise the slope.
        - `data` (as in `predict`): the rows to average over, with their frequency or sampling weights if they have
          that column. The default is the training rows.
        - `scale`: differences of the `"response"` as the formula has it (a probability for Bernoulli and binomial) or
          of the `"link"`; a `"ratio"` of means; or differences in the `"original"` units of y under `log(y)`.
        - `prob` (float) and `groups`: as in `predict`.

        Returns a DataFrame with a row for each point: the columns of `at`, `estimate`, `sd`, `lower` and `upper`. With
        more than two levels, each point has a row for each `contrast`. An ordinal or categorical outcome has a row for
        each `class`, with the effect on its probability.
        """
        return effects.summarize_effect(self.record, column, at, values, data, scale, prob, groups)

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
        """Plot `estimate_effect` along a column, with its pointwise band and a rug of that column's percentiles.

        `along` (str) defaults to the modifier of `column`. `ax` is as in `plot`, and the other arguments as in
        `estimate_effect`. Returns the axes, as an array with one for each contrast if there are several.
        """
        from jaxvcm.plotting.effects import plot_effect

        return plot_effect(self.record, column, along, values, data, scale, prob, groups, ax)

    def predict(
        self,
        data: Table | None = None,
        kind: PredictionKind = "mean",
        prob: float = 0.95,
        extrapolate: Extrapolation = "error",
        groups: GroupPolicy = "include",
        scale: PredictionScale = "response",
    ) -> pd.DataFrame:
        """Predict each row of `data`. A new group is predicted as a draw from the population of groups.

        Under autoregressive errors, a row that is later than the end of its series is forecast from the last residuals.

        - `data` (pandas or Polars frame, or mapping of arrays): has the columns of `inputs(kind)`. The default is the
          training rows.
        - `kind`: the `"mean"` (a probability for Bernoulli and binomial), the `"link"`, or a new `"observation"`.
          Under `family="quantile"` the first two are the quantile, and the last is refused.
        - `prob` (float): the probability of the central interval.
        - `extrapolate`: outside a modifier's range, raise an `"error"`, hold curves `"constant"` or continue them
          `"linear"`. The last two wrap a cyclic curve.
        - `groups`: `"include"` the effects of the rows' groups, or `"exclude"` them, which needs no group column.
        - `scale`: the `"response"` as the formula has it, or the `"original"` units of y under an outcome `log(y)`.

        Returns a DataFrame of `estimate`, `sd`, `lower` and `upper`, with the index of `data`. For an ordinal or
        categorical outcome, each of these has a column for each class, or for each log odds with `kind="link"`.
        """
        request = prediction_request.build_request(self.record, data, kind, extrapolate, groups, scale)
        if self.record.structure.family.has_classes:
            return predict_classes(self.record, request, prob)
        return prediction.predict_rows(self.record, request, prob)

    def predict_draws(
        self,
        data: Table | None = None,
        kind: PredictionKind = "mean",
        extrapolate: Extrapolation = "error",
        groups: GroupPolicy = "include",
        scale: PredictionScale = "response",
    ) -> np.ndarray:
        """Return joint draws of the predictions, as an array of shape `(draws, rows)`.

        The arguments are as in `predict`. An `Estimate` draws from its normal approximation. Rows of one new group
        share its effects. The noise of an `"observation"` is independent between rows, even under `correlation`.
        An outcome with classes adds a last axis of classes or log odds, and its observations are labels.
        """
        draw = draw_class_predictions if self.record.structure.family.has_classes else draw_predictions
        return draw(self.record, prediction_request.build_request(self.record, data, kind, extrapolate, groups, scale))

    def inputs(
        self, kind: PredictionKind = "mean", groups: GroupPolicy = "include", scale: PredictionScale = "response"
    ) -> dict[str, str]:
        """Return a dict from each column that `predict` reads with these arguments to its type.

        The types are `"number"`, `"text"`, `"date"` and `"duration"`.
        """
        return prediction_request.get_input_types(self.record, kind, groups, scale)

    def plot(
        self,
        term: str | None = None,
        *,
        truth: Truth = None,
        prob: float = 0.95,
        scale: EffectScale = "link",
        ax: AxesArgument = None,
    ) -> Axes | np.ndarray:
        """Plot varying coefficients, with both bands and the modifier's histogram. Main effects are at mean covariates.

        - `term` (str): the term to plot. The default is a panel for each term.
        - `truth` (function, or mapping from term names to functions): the true curve, as a function of the modifier.
        - `prob` and `scale`: as in `curve`.
        - `ax` (Matplotlib axes, or a sequence with one for each panel): where to draw. The default is a new figure.

        Returns the axes, as an array of shape `(panels,)` if there are several. A model with no varying term shows
        `plot_predictions`. A surface has two panels, which are maps of its estimate and of its sd.
        """
        if term is None and not self.record.structure.spec.terms:
            return self.plot_predictions(ax=ax)
        from jaxvcm.plotting.curves import plot_terms

        return plot_terms(self.record, term, truth, prob, scale, ax)

    def plot_predictions(self, *, ax: AxesArgument = None) -> Axes:
        """Plot predicted against observed outcomes on the Matplotlib axes `ax`, or on new axes, and return them."""
        from jaxvcm.plotting.diagnostics import plot_predictions

        return plot_predictions(self.record, ax)


class ModelResult[RecordType: FitRecord | EstimateRecord](PredictiveResult[RecordType]):
    """Tests, residuals, checks and criteria of a single model."""

    @property
    def formula(self) -> str:
        return self.record.structure.spec.formula

    @abstractmethod
    def summary(self, prob: float = 0.95) -> pd.DataFrame: ...

    def test(self, term: str | None = None, null: NullHypothesis = "constant", along: str | None = None) -> TermTest:
        """Test a hypothesis about a varying coefficient, and return a `TermTest`.

        `term` is as in `curve`. A factor covariate, such as `"g"` or `"x:g"`, tests the curves of all its levels
        jointly. `null` is `"zero"`, `"constant"` or `"linear"` (a plane, for a surface). With `along` (str), one
        modifier of a surface, the null hypothesis is that it is constant in that direction alone.
        """
        return hypotheses.run_named_test(self.record, term, null, along)

    def terms(self) -> pd.DataFrame:
        """Return a DataFrame with a row for each varying term.

        Its columns are `along`, `basis`, `bins`, the effective degrees of freedom `edf`, and the p-values of `test`:
        `p_zero`, `p_constant` and `p_linear`, which are NaN where the test does not apply. A surface along (u, v) adds
        `p_constant_along_u` and `p_constant_along_v`.
        """
        return hypotheses.summarize_terms(self.record)

    def residuals(self, kind: ResidualKind | None = None, seed: int = 0) -> pd.Series:
        """Return a Series of residuals, with the index of the training rows.

        - `kind`: `"response"` for observed minus fitted, or `"quantile"` for residuals that are standard normal under
          the model. The default is `"quantile"` for discrete families, and otherwise `"response"`. Response
          residuals of an outcome with classes are a DataFrame: each class's indicator minus its probability.
        - `seed` (int): randomizes the quantile residuals of a discrete family.
        """
        return compute_residuals(self.record, kind, seed)

    def check(self) -> CheckReport:
        """Check the model's assumptions, and return a `CheckReport` with a remedy for each finding."""
        return checks.check_model(self.record)

    def waic(self) -> Criterion:
        """Return the widely applicable information criterion, as a `Criterion`."""
        return compute_criterion(self.record, "waic")

    def loo(self) -> Criterion:
        """Return leave-one-out cross-validation by Pareto-smoothed importance sampling, as a `Criterion`."""
        return compute_criterion(self.record, "loo")

    def plot_residuals(self) -> np.ndarray:
        """Plot quantile residuals against the fitted value, each numeric modifier and normal quantiles.

        A last panel has their autocorrelation, if a modifier or a time orders the rows. Returns an array of Matplotlib
        axes. Under `family="quantile"` the panels show the share of rows below the fit instead.
        """
        from jaxvcm.plotting.diagnostics import plot_residuals
        from jaxvcm.plotting.quantiles import plot_quantile_shares

        if self.record.structure.family.loss is not None:
            return plot_quantile_shares(self.record)
        return plot_residuals(self.record, self.residuals("quantile").to_numpy())

    def plot_predictive(self, *, ax: AxesArgument = None) -> Axes:
        """Plot histograms of the outcome and of outcomes simulated from the fit, and return the Matplotlib axes.

        `ax` is the axes to draw on. The default is a new figure.
        """
        from jaxvcm.plotting.diagnostics import plot_predictive

        return plot_predictive(self.record, ax)

    def _describe_data(self) -> str:
        structure = self.record.structure
        family = structure.family
        classes = f" ({describe_classes(structure.spec, family)})" if isinstance(family, ClassFamily) else ""
        return f"{family.label}{classes}, {structure.row_count:,} rows"
