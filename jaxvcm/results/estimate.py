"""The result of `Model.optimize`."""

from __future__ import annotations  # lets inspect.signature work without the TYPE_CHECKING imports

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from jaxvcm.options import EffectScale, OptimizationMethod
from jaxvcm.records import EstimateRecord
from jaxvcm.results.base import ModelResult, Truth
from jaxvcm.results.display import Display, build_parameter_display
from jaxvcm.statistics.boundary import compute_decision_boundary, compute_probability_curve, is_simple_logistic
from jaxvcm.statistics.summaries import summarize_estimate

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from jaxvcm.plotting.figures import AxesArgument


class Estimate(ModelResult[EstimateRecord]):
    """A point estimate with standard errors, from `Model.optimize`.

    - `method` (str): `"mle"`, `"map"` or `"firth"`.
    - `converged` (bool): whether the optimizer met its tolerance.
    - `log_likelihood` (float): its value at the estimate.
    - `aic` (float): counts every parameter, sigma included, and penalized ones by their effective number.
    - `loss_trace` (array of shape `(steps + 1,)`): the penalized negative log-likelihood at each step.
    """

    @property
    def method(self) -> OptimizationMethod:
        return self.record.optimization_info.method

    @property
    def converged(self) -> bool:
        return self.record.optimization_info.converged

    @property
    def log_likelihood(self) -> float:
        return self.record.optimization_info.log_likelihood

    @property
    def aic(self) -> float:
        return 2 * (self.record.optimization_info.parameter_count - self.log_likelihood)

    @property
    def loss_trace(self) -> np.ndarray:
        return self.record.loss_trace

    def summary(self, prob: float = 0.95) -> pd.DataFrame:
        """Return a DataFrame with a row for each parameter: `estimate`, `se`, `lower`, `upper`, `z` and `p_value`.

        `prob` (float) is the confidence level. Intervals and p-values use Student's t under clusters, and for a
        Gaussian model unless `cov="HC0"`. Otherwise they use the normal distribution.
        """
        return summarize_estimate(self.record, prob)

    def get_covariance(self) -> pd.DataFrame:
        """Return the covariance matrix of the coefficients, labeled as in `summary`, whose `se` it has squared.

        It follows `cov`, clusters and weights. It omits sigma and the scales. Unidentified coefficients are NaN.
        """
        structure = self.record.structure
        matrix = structure.reported_matrix
        covariance = matrix @ (matrix @ self.record.posterior.covariance).T
        is_estimable = np.outer(structure.estimable_mask, structure.estimable_mask)
        names = pd.Index(structure.reported_names, name="parameter")
        return pd.DataFrame(np.where(is_estimable, (covariance + covariance.T) / 2, np.nan), names, names)

    def decision_boundary(
        self, column: str | None = None, prob: float = 0.95, at: Mapping[str, object] | None = None
    ) -> pd.Series:
        """Find the value of `column` at which the probability is one half.

        - `column` (str): a numeric column in which the predictor is linear. It may be omitted if there is only one.
        - `prob` (float): the confidence level.
        - `at` (mapping from column names to single values): columns to hold constant. The others are averaged over
          the training rows, on the link scale.

        Returns a Series of `estimate`, `se`, `lower` and `upper`.
        """
        return compute_decision_boundary(self.record, column, prob, at)

    def plot(
        self,
        term: str | None = None,
        *,
        truth: Truth = None,
        prob: float = 0.95,
        scale: EffectScale = "link",
        ax: AxesArgument = None,
    ) -> Axes | np.ndarray:
        """As `Fit.plot`, but a logistic regression on one numeric column shows `plot_boundary(term)`.

        `truth` and `scale` apply only to varying terms.
        """
        if is_simple_logistic(self.record.structure):
            return self.plot_boundary(term, prob=prob, ax=ax)
        return super().plot(term, truth=truth, prob=prob, scale=scale, ax=ax)

    def plot_boundary(self, column: str | None = None, *, prob: float = 0.95, ax: AxesArgument = None) -> Axes:
        """Plot the data, the fitted sigmoid with its band, and the decision boundary.

        `column` and `prob` are as in `decision_boundary`. Draws on the Matplotlib axes `ax`, or on new axes, and
        returns them.
        """
        from jaxvcm.plotting.diagnostics import plot_boundary

        curve = compute_probability_curve(self.record, column, prob)
        boundary = self.decision_boundary(column, prob)["estimate"]
        return plot_boundary(self.record, curve.source, curve.x, curve.table, boundary, prob, ax)

    def _build_display(self) -> Display:
        heading = (
            f"Estimate: {self.formula}\n{self._describe_data()}, {self.method}; "
            f"log-likelihood {self.log_likelihood:.6g}, AIC {self.aic:.6g}\nErrors: {self.error_model}"
        )
        notes = [] if self.converged else ["The optimizer has not converged."]
        return build_parameter_display(heading, self.record, self.summary(), notes)
