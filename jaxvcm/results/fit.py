"""The result of `Model.fit`."""

from __future__ import annotations  # lets inspect.signature work without the TYPE_CHECKING imports

from typing import TYPE_CHECKING

import pandas as pd

from jaxvcm.options import SamplingMethod
from jaxvcm.posterior.surrogates import SurrogateCheck
from jaxvcm.records import FitRecord
from jaxvcm.results.base import ModelResult
from jaxvcm.results.display import Display, build_parameter_display
from jaxvcm.statistics.summaries import summarize_fit

if TYPE_CHECKING:
    from xarray import DataTree

METHOD_LABELS = {"nuts": "NUTS", "laplace": "Laplace"}


class Fit(ModelResult[FitRecord]):
    """Posterior draws of one model, from `Model.fit` or a `Sweep`.

    - `bins` (int or None): the number of bins swept, or else that of the first numeric term.
    - `method` (str): `"nuts"` or `"laplace"`. It is `"nuts"` where that replaced a poor Laplace approximation.
    - `divergences` (int): the number of divergent transitions in all chains.
    - `surrogate_checks` (tuple): the check of each surrogate density that was tried, with the fields `row_count`,
      `log_ratio_sd`, `acceptance_rate` and `passed`. Unless the last has passed, the draws are from the exact target.
    """

    @property
    def bins(self) -> int | None:
        if self.record.bins is not None:
            return self.record.bins
        return next(
            (term.basis.bin_count for term in self.record.structure.spec.marginal_terms if term.basis.is_numeric), None
        )

    @property
    def method(self) -> SamplingMethod:
        return "nuts" if self.record.posterior.importance is None else "laplace"

    @property
    def divergences(self) -> int:
        return self.record.posterior.divergence_count

    @property
    def surrogate_checks(self) -> tuple[SurrogateCheck, ...]:
        return self.record.posterior.surrogate_checks

    @property
    def converged(self) -> bool:
        """Whether R-hat, the effective sample size and the number of divergences are all acceptable.

        For the Laplace approximation, whether its importance ratios are.
        """
        return self.record.convergence.is_converged

    def summary(self, prob: float = 0.95) -> pd.DataFrame:
        """Return a DataFrame with a row for each parameter.

        Its columns are `mean`, `sd`, the bounds `lower` and `upper` of the central interval of probability `prob`
        (float), `ess_bulk`, `ess_tail` and `r_hat`. Unidentified parameters are NaN.
        """
        return summarize_fit(self.record, prob)

    def to_arviz(self, log_likelihood: bool = False, posterior_predictive: bool = False) -> DataTree:
        """Return the draws as an xarray `DataTree` for ArviZ.

        `log_likelihood` and `posterior_predictive` (bool) add the groups of those names, of shape
        `(chains, draws, rows)`. They also work on a loaded result.
        """
        from jaxvcm.storage.inference_data import build_inference_data

        return build_inference_data(self.record, log_likelihood, posterior_predictive)

    def _build_display(self) -> Display:
        chain_count, draw_count, _ = self.record.posterior.coefficients.shape
        heading = (
            f"Fit: {self.formula}\n{self._describe_data()}, "
            f"{METHOD_LABELS[self.method]}, {chain_count} x {draw_count:,} draws\nErrors: {self.error_model}"
        )
        notes = []
        if self.record.choice is not None:
            notes.append(f"Intervals and tests allow for the choice of bins={self.bins}.")
        notes += [check.describe() for check in self.surrogate_checks if not check.passed or check.log_ratio_sd]
        if message := self.record.convergence.message:
            notes.append(message)
        return build_parameter_display(heading, self.record, self.summary(), notes)
