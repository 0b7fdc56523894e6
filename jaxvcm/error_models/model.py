"""A fitted error model: Cov(y) = D C D, with D the rows' sds and C the correlation matrix of `components`."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxvcm.core.arrays import Array
from jaxvcm.core.design_matrix import RowIndex, take_rows
from jaxvcm.core.families import ResponseFamily
from jaxvcm.core.noise import Noise
from jaxvcm.core.problem import Problem
from jaxvcm.design.data.observations import Observations
from jaxvcm.design.structure import ModelStructure
from jaxvcm.error_models.components import Component, build_noise
from jaxvcm.error_models.options import NONE, ErrorOptions
from jaxvcm.options import CovarianceKind
from jaxvcm.posterior.containers import GaussianPosterior

COVARIANCE_OPTIONS = {
    "model": "model covariance",
    "kernel": "kernel sandwich",
    "HC3": "cov='robust' (HC3)",
    "CR2": "cov='robust' (CR2)",
}


class ErrorParameter(NamedTuple):
    """A REML estimate. Its `standard_error` is on the scale of atanh for a correlation, and of log for a scale."""

    value: float
    standard_error: float
    is_correlation: bool = False

    def summarize(self, critical_value: float) -> list[float]:
        """Return the estimate, its delta-method standard error, and the bounds of its interval."""
        offsets = critical_value * self.standard_error * np.array([-1, 1])
        if self.is_correlation:
            bounds = np.tanh(np.arctanh(self.value) + offsets)
            return [self.value, (1 - self.value**2) * self.standard_error, *bounds]
        return [self.value, self.value * self.standard_error, *(self.value * np.exp(offsets))]


@dataclass(frozen=True, eq=False, kw_only=True)
class DispersionModel:
    """A linear predictor for the log of the family's dispersion parameter, or of a count's variance multiplier.

    A row's variance, relative to the one that the family gives it, is exp(power * predictor - log_normalizer).
    """

    structure: ModelStructure
    posterior: GaussianPosterior
    power: float
    log_normalizer: float
    edf: float


class Linearization(NamedTuple):
    """The working response of iteratively reweighted least squares, and its variance over `ErrorModel.sigma`^2."""

    response: np.ndarray
    variance: np.ndarray


@dataclass(frozen=True, eq=False, kw_only=True)
class RowErrors:
    """The error model on the training rows. Each array has shape `(rows,)`, or is the scalar 1.

    `precision` holds precision weights. A family other than the Gaussian gets its correlation through a
    `linearization`. `likelihood_power` tempers the likelihood, so that sampling weights do not undersmooth.
    `variance_ratio` weights the fit. `predictive_ratio` is set if the dispersion does not, and only describes the rows.
    """

    variance_ratio: Array = 1.0
    precision: Array = 1.0
    components: tuple[Component, ...] = ()
    linearization: Linearization | None = None
    likelihood_power: float = 1.0
    predictive_ratio: np.ndarray | None = None

    @property
    def has_latent_effects(self) -> bool:
        return any(component.is_latent for component in self.components)

    @property
    def dispersion_ratio(self) -> Array:
        """The rows' variance ratios under the dispersion model, whether or not they weight the fit."""
        return self.variance_ratio if self.predictive_ratio is None else self.predictive_ratio

    def get_marginal_variance_ratio(self, family: ResponseFamily) -> Array:
        """Return each row's variance relative to its family's. Precision weights do not change a count's."""
        return self.dispersion_ratio / (self.precision if family.has_row_dispersion else 1.0)

    def take(self, row_index: np.ndarray) -> RowErrors:
        return replace(
            self,
            variance_ratio=take_rows(self.variance_ratio, row_index),
            precision=take_rows(self.precision, row_index),
            components=tuple(component.take(row_index) for component in self.components),
            linearization=self.linearization and Linearization(*(each[row_index] for each in self.linearization)),
            predictive_ratio=take_rows(self.predictive_ratio, row_index),
        )

    def weight_problem(self, problem: Problem, row_index: RowIndex = slice(None)) -> Problem:
        """Return `problem`, which has the rows at `row_index` and no location family, under `variance_ratio`."""
        weights, ratio = problem.weights, take_rows(self.variance_ratio, row_index)
        has_precision = problem.family.has_row_dispersion and np.ndim(self.precision)
        weights = 1.0 if has_precision else weights
        if problem.family.loss is not None and self.predictive_ratio is not None:  # it sets only the rows' bandwidths
            weights, ratio = (
                weights * np.sqrt(self.predictive_ratio[row_index] / ratio),
                self.predictive_ratio[row_index],
            )
        if has_precision:
            ratio = ratio / self.precision[row_index]
        weights, trials = problem.family.weight_rows(weights, problem.trials, ratio)
        return replace(problem, weights=weights, trials=trials)

    @cached_property
    def noise(self) -> Noise | None:
        """The rows' own noise, as a location family or the linearization has it. None if it is uniform."""
        variance = self.variance_ratio / self.precision if self.linearization is None else self.linearization.variance
        if self.components:
            variance = variance * np.ones(len(self.components[0].level_index))
        return build_noise(variance, self.components) if np.ndim(variance) else None

    @cached_property
    def noise_filter(self) -> tuple[np.ndarray, np.ndarray | None]:
        assert self.noise is not None
        return self.noise.get_filter()


@dataclass(frozen=True, eq=False, kw_only=True)
class ErrorModel:
    """`options` are resolved: neither is `"auto"`. `rows` and `cluster_ids` are dropped with the training rows.

    With `covariance_kind="error_model"`, the coefficients are those of the textbook model. `sigma` is the marginal sd
    of the working Gaussian model, and `family_parameters` are the family's own. `parameters` are those of the
    correlation. Unless `is_dispersion_weighted`, the dispersion is used only for predictions and residuals.
    `cluster_ids` has shape `(ways, rows)`, and indexes `cluster_labels`. `weight_scale` is the mean of the weights.
    """

    options: ErrorOptions = ErrorOptions()
    covariance_kind: CovarianceKind = "model"
    automatic_options: tuple[str, ...] = ()
    dispersion: DispersionModel | None = None
    parameters: dict[str, ErrorParameter] = field(default_factory=dict)
    family_parameters: dict[str, ErrorParameter] = field(default_factory=dict)
    is_dispersion_weighted: bool = True
    sigma: float = 1.0
    weight_scale: float = 1.0
    cluster_counts: tuple[int, ...] = ()
    rows: RowErrors = field(default_factory=RowErrors)
    cluster_ids: np.ndarray | None = None
    cluster_labels: tuple[pd.Index, ...] = ()

    @property
    def is_textbook(self) -> bool:
        return self.dispersion is None and not self.rows.components

    @property
    def has_sandwich(self) -> bool:
        return self.covariance_kind != "model" and not self.has_parametric_meat

    @property
    def has_parametric_meat(self) -> bool:
        """Whether textbook coefficients have the covariance that the fitted correlation implies."""
        return self.covariance_kind == "error_model" and bool(self.parameters)

    @property
    def sandwich_kind(self) -> CovarianceKind:
        return "HC3" if self.covariance_kind == "error_model" else self.covariance_kind

    @property
    def parameter_count(self) -> float:
        """The effective number of parameters, beyond those of the family."""
        dispersion_count = 0 if self.dispersion is None else self.dispersion.edf - bool(self.family_parameters)
        return len(self.parameters) + dispersion_count

    @property
    def fitted_rows(self) -> RowErrors:
        """The part of `rows` that the coefficients were fitted under."""
        return RowErrors(precision=self.rows.precision) if self.has_parametric_meat else self.rows

    def get_row_counts(self, data: Observations) -> Array:
        """Return how many identical observations each row stands for."""
        return data.weights if self.options.weight_type == "frequency" else 1.0

    def describe(self) -> str:
        """Return the options that give this error model."""
        text = str(self.options)
        if self.cluster_counts:
            text += f" ({' and '.join(f'{count:,}' for count in self.cluster_counts)} clusters)"
        text += f", {COVARIANCE_OPTIONS.get(self.covariance_kind, f'cov={self.covariance_kind!r}')}"
        if not self.is_dispersion_weighted and self.covariance_kind != "error_model":
            text += "; the dispersion does not weight the fit"
        chosen = [name for name in self.automatic_options if getattr(self.options, name) != NONE]
        if self.options.cluster and "correlation" in self.automatic_options:
            chosen.append("cluster")
        return f"{text}; {' and '.join(chosen)} chosen from the data" if chosen else text
