"""What each kind of result consists of, as plain data. Statistics, plots and storage are functions of these."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxvcm.core.arrays import Values
from jaxvcm.design.build import Design
from jaxvcm.design.structure import ModelStructure
from jaxvcm.error_models.model import ErrorModel
from jaxvcm.errors import DataError
from jaxvcm.inference.laplace.state import ParameterState
from jaxvcm.options import CriterionName, OptimizationMethod
from jaxvcm.posterior.containers import GaussianPosterior, Posterior, PosteriorDraws
from jaxvcm.posterior.convergence import Convergence, assess_convergence

MIN_COMPONENT_DRAWS = 2


@dataclass(frozen=True, eq=False, kw_only=True)
class FitCall:
    """The call that gave a result, which `refit` repeats on other rows.

    `frame` has the used columns of the training rows, which `kept_mask` marks in the data unless all rows are.
    `build_model` is `Model`, which a higher layer supplies.
    """

    frame: pd.DataFrame
    kept_mask: np.ndarray | None
    model_options: dict[str, Any]
    method_name: str
    options: dict[str, Any]
    build_model: Callable[..., Any] | None = None

    def refit(self, frame: pd.DataFrame) -> FitRecord | EstimateRecord:
        assert self.build_model is not None
        return getattr(self.build_model(data=frame, **self.model_options), self.method_name)(**self.options).record


@dataclass(frozen=True, eq=False, kw_only=True)
class ModelRecord[PosteriorType: Posterior]:
    """One fitted model. `design` holds the training rows; it is None if they were not saved."""

    structure: ModelStructure
    design: Design | None
    posterior: PosteriorType
    errors: ErrorModel = field(default_factory=ErrorModel)
    call: FitCall | None = None

    @property
    def components(self) -> tuple[ModelRecord[Posterior], ...]:
        """The models whose draws are pooled for curves and predictions."""
        return (self,)

    def require_design(self, operation: str) -> Design:
        if self.design is None:
            raise DataError(
                f"{operation} needs the training rows, but this result was saved with include_data=False. Load a "
                "file that includes them, or fit the model again."
            )
        return self.design

    def get_family_parameter_draws(self) -> Values:
        """Return the draws of each of the family's parameters under the error model, of shape `(draws,)`."""
        if self.errors.has_parametric_meat or not self.errors.is_dispersion_weighted:
            return {name: np.array([parameter.value]) for name, parameter in self.errors.family_parameters.items()}
        return {name: self.posterior.flat_hyperparameters[name] for name in self.structure.family.parameter_specs}

    def get_family_parameters(self) -> Values:
        """Return the median of each of the family's parameters."""
        return {name: np.median(draws) for name, draws in self.get_family_parameter_draws().items()}


@dataclass(frozen=True, eq=False, kw_only=True)
class FitRecord(ModelRecord[PosteriorDraws]):
    """`bins` is the bin count of a sweep. `known_convergence` spares `convergence` its computation.

    `choice` is set if the bin count was chosen from the data.
    """

    bins: int | None = None
    choice: BinChoice | None = None
    known_convergence: Convergence | None = None

    @cached_property
    def convergence(self) -> Convergence:
        return self.known_convergence or assess_convergence(self.posterior, self.structure.estimable_matrix)


@dataclass(frozen=True)
class OptimizationInfo:
    """`parameter_count` counts penalized coefficients by their effective number."""

    method: OptimizationMethod
    converged: bool
    log_likelihood: float
    parameter_count: float
    parameter_errors: dict[str, float]


@dataclass(frozen=True, eq=False, kw_only=True)
class EstimateRecord(ModelRecord[GaussianPosterior]):
    """`mode` is where the solver ended, with every hyperparameter. It is not saved."""

    optimization_info: OptimizationInfo
    loss_trace: np.ndarray
    mode: ParameterState | None = None


class SweepSelection(NamedTuple):
    """A sweep's summary `table` and its stacking `weights`, by bin count. `weights` is None if no fit converged.

    `unreliable` has the reason for each bin count whose criterion is unreliable.
    """

    table: pd.DataFrame
    weights: pd.Series | None
    unreliable: dict[int, str]


@dataclass(frozen=True, eq=False, kw_only=True)
class SweepRecord:
    """Bin counts that give the same edges share one record, whose `bins` is the smallest of them.

    `failures` has the reason for each bin count that could not be fitted. `selection` is set if it cannot be
    computed, because the rows were not saved.
    """

    fits: dict[int, FitRecord]
    failures: dict[int, str]
    criterion: CriterionName
    selection: SweepSelection | None = None

    @property
    def distinct_fits(self) -> dict[int, FitRecord]:
        return {bins: fit for bins, fit in sorted(self.fits.items()) if fit.bins == bins}


@dataclass(frozen=True, eq=False, kw_only=True)
class AverageRecord:
    """A mixture of `fits`. `weights` is indexed by bin count, and each positive weight has a fit."""

    fits: dict[int, FitRecord]
    weights: pd.Series

    @cached_property
    def weighted_fits(self) -> dict[int, FitRecord]:
        """The fits with a positive weight, largest weight first."""
        ranked = self.weights.sort_values(ascending=False)
        return {int(bins): self.fits[bins] for bins in ranked.index[ranked > 0]}

    @cached_property
    def components(self) -> tuple[ModelRecord[Posterior], ...]:
        """Each fit, thinned to a number of draws in proportion to its weight."""
        components: list[ModelRecord[Posterior]] = []
        for bins, fit in self.weighted_fits.items():
            draw_count = max(MIN_COMPONENT_DRAWS, round(self.weights[bins] * fit.posterior.draw_count))
            posterior = fit.posterior.thin_draws(draw_count)
            components.append(
                ModelRecord(structure=fit.structure, design=fit.design, posterior=posterior, errors=fit.errors)
            )
        return tuple(components)

    @property
    def structure(self) -> ModelStructure:
        return self.components[0].structure

    @property
    def design(self) -> Design | None:
        return self.components[0].design

    @property
    def errors(self) -> ErrorModel:
        return self.components[0].errors

    def require_design(self, operation: str) -> Design:
        return self.components[0].require_design(operation)


@dataclass(frozen=True, eq=False, kw_only=True)
class BinChoice:
    """What lets a chosen fit allow for the choice: the `stack` for intervals, and `tested_fits` for tests.

    `tested_fits` are the candidates with at least the chosen number of bins. A saved result has `p_values` instead, by
    term and then null hypothesis.
    """

    stack: AverageRecord
    candidate_count: int
    tested_fits: tuple[FitRecord, ...] = ()
    p_values: dict[str, dict[str, float]] | None = None


def get_stack(record: CurveRecord) -> AverageRecord | None:
    """Return the stack that the record takes its uncertainty from, if any."""
    return record.choice.stack if isinstance(record, FitRecord) and record.choice is not None else None


type CurveRecord = ModelRecord[Posterior] | AverageRecord
type Record = FitRecord | EstimateRecord | SweepRecord | AverageRecord
