"""The mean of y under a model of log(y): E[y] = exp(eta) E[exp(e)], for the noise e.

The second factor is the smearing estimate (Duan 1983), mean_j exp(s r_j). The r_j are the training residuals, divided
by their rows' relative sds, and s is the relative sd of the row to predict. It does not assume normal noise.
"""

import ast
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp, softmax

from jaxvcm.core.arrays import Array
from jaxvcm.core.design_matrix import DesignMatrix
from jaxvcm.core.links import ShiftedLogLink
from jaxvcm.design.formula.expressions import Expression, parse_expression
from jaxvcm.design.structure import ModelStructure
from jaxvcm.error_models.model import DispersionModel
from jaxvcm.errors import DataError, warn
from jaxvcm.linalg.products import compute_transposed_product
from jaxvcm.posterior.marginals import draw_standard_normal
from jaxvcm.records import CurveRecord, ModelRecord
from jaxvcm.statistics.cache import cache_per_record
from jaxvcm.statistics.residuals import compute_residuals

LOG_OF_BASE = {"log": 1.0, "log1p": 1.0, "log2": float(np.log(2)), "log10": float(np.log(10))}
RELATIVE_SD_GRID = np.append(0, np.geomspace(2.0**-10, 2.0**10, 321))
RESIDUAL_BIN_COUNT = 4096


class LogOutcome(NamedTuple):
    """An outcome that is `link` applied to the quantity `name`."""

    name: str
    link: ShiftedLogLink


def find_log_outcome(structure: ModelStructure) -> LogOutcome | None:
    """Recognize `log(y)`, `log2(y)`, `log10(y)`, `log1p(y)` and `log(y + c)` under the identity link."""
    expression = parse_expression(structure.spec.outcome)
    if not structure.family.link.is_identity or expression.function not in LOG_OF_BASE:
        return None
    (argument,), _ = expression.get_arguments()
    shift = float(expression.function == "log1p")
    match argument.node:
        case ast.BinOp(operand, ast.Add(), ast.Constant(value)) | ast.BinOp(ast.Constant(value), ast.Add(), operand):
            argument = Expression(operand, argument.names)
            shift += float(str(value))
    return LogOutcome(argument.column or argument.source, ShiftedLogLink(LOG_OF_BASE[expression.function], shift))


def require_log_outcome(structure: ModelStructure) -> LogOutcome:
    if (outcome := find_log_outcome(structure)) is None:
        raise DataError(
            f"scale='original' undoes the logarithm of an outcome such as log(y), log10(y) or log1p(y); this model's "
            f"is {structure.spec.outcome}. Use scale='response'."
        )
    return outcome


def get_ratio_log_base(structure: ModelStructure) -> float:
    """Return the factor that turns a difference of the predictor into the natural logarithm of a ratio."""
    if structure.family.link.ratio_label is not None:
        return 1.0
    if (outcome := find_log_outcome(structure)) is None:
        raise DataError(
            f"scale='ratio' needs a log or logit link, or an outcome written log(y); family "
            f"{structure.family.name!r} has differences."
        )
    if outcome.link.shift:
        raise DataError(
            f"Under {structure.spec.outcome}, a coefficient is not a ratio of {outcome.name}. Use "
            "estimate_effect(scale='original') for differences, or family='poisson' for ratios."
        )
    return outcome.link.log_base


def describe_ratio(structure: ModelStructure) -> str:
    """Return what an exponentiated coefficient is, such as "Odds ratio of y"."""
    if (outcome := find_log_outcome(structure)) is not None:
        return f"Ratio of {outcome.name}"
    return f"{structure.family.link.ratio_label} ratio of {structure.describe_outcome()}"


@dataclass(frozen=True, eq=False)
class Smearing:
    """`log_factor` is log E[exp(s r)] as a function of s, in natural logarithms.

    Its uncertainty is that of the coefficients of `dispersion`, or if that is None, the standard error `log_error`.
    """

    link: ShiftedLogLink
    log_factor: Callable[..., np.ndarray]
    log_error: float
    dispersion: DispersionModel | None

    def compute_offset(self, variance_ratio: Array) -> Array:
        """Return what to add to the predictor, so that its inverse `link` is the mean."""
        return self.log_factor(np.sqrt(variance_ratio)) / self.link.log_base

    def compute_squared_variation(self, variance_ratio: Array) -> Array:
        """Return the variance of exp(e) over its squared mean."""
        sd = np.sqrt(variance_ratio)
        return np.expm1(self.log_factor(2 * sd) - 2 * self.log_factor(sd))

    def compute_offset_error(self, variance_ratio: Array, dispersion_rows: DesignMatrix | None) -> Array:
        """Return the standard error of `compute_offset`."""
        if self.dispersion is None or dispersion_rows is None:
            return self.log_error / self.link.log_base
        sd = np.sqrt(dispersion_rows.compute_row_variance(self.dispersion.posterior.covariance))
        return self._compute_elasticity(variance_ratio) * sd

    def draw_offsets(self, variance_ratio: Array, dispersion_rows: DesignMatrix | None, draw_count: int) -> np.ndarray:
        """Return joint draws of `compute_offset`, which broadcast to shape `(rows, draw_count)`."""
        offset = np.reshape(self.compute_offset(variance_ratio), (-1, 1))
        eigenvalues, eigenvectors = np.linalg.eigh(self.covariance)
        root = eigenvectors * np.sqrt(np.maximum(eigenvalues, 0))
        deviations = root @ draw_standard_normal("smearing", len(root), draw_count)
        if dispersion_rows is None:
            return offset + deviations / self.link.log_base
        return offset + self._compute_elasticity(variance_ratio)[:, None] * dispersion_rows.matvec(deviations)

    def compute_offset_gradient(
        self, variance_ratio: Array, dispersion_rows: DesignMatrix | None, weights: np.ndarray
    ) -> np.ndarray:
        """Return the gradient of the weighted sum of `compute_offset`, in parameters of covariance `covariance`."""
        if dispersion_rows is None:
            return np.array([weights.sum() / self.link.log_base])
        values = weights * self._compute_elasticity(variance_ratio)
        return compute_transposed_product(dispersion_rows, values, len(self.covariance))

    @property
    def covariance(self) -> np.ndarray:
        return np.array([[self.log_error**2]]) if self.dispersion is None else self.dispersion.posterior.covariance

    def _compute_elasticity(self, variance_ratio: Array) -> Array:
        """Return the derivative of the offset in the logarithm of the sd."""
        sd = np.sqrt(variance_ratio)
        return sd * self.log_factor(sd, 1) / self.link.log_base


def get_smearing(record: CurveRecord) -> Smearing:
    """Return the smearing estimate. A mixture has that of its mean residuals."""
    outcome = require_log_outcome(record.structure)
    if record.structure.family.loss is not None:  # a quantile commutes with the logarithm
        zeros = np.zeros(len(RELATIVE_SD_GRID))
        return Smearing(
            outcome.link, _build_hermite_spline(RELATIVE_SD_GRID, zeros, zeros), 0.0, record.errors.dispersion
        )
    if record.design is None and record.structure.family.is_quadratic:
        warn(
            f"This result was saved with include_data=False, so the mean of {outcome.name} assumes normal noise "
            "instead of using the residuals. Load a file that includes the training rows to avoid that."
        )
        variance = (outcome.link.log_base * record.components[0].get_family_parameters()["sigma"]) ** 2
        log_factor = _build_hermite_spline(
            RELATIVE_SD_GRID, variance * RELATIVE_SD_GRID**2 / 2, variance * RELATIVE_SD_GRID
        )
        log_error = variance / np.sqrt(2 * record.structure.row_count)
        return Smearing(outcome.link, log_factor, log_error, record.errors.dispersion)
    return _estimate_smearing(record, outcome.link)


@cache_per_record
def _estimate_smearing(record: CurveRecord, link: ShiftedLogLink) -> Smearing:
    data = record.require_design(f"The mean of the outcome under {record.structure.spec.outcome}").data
    errors = record.errors
    residuals = link.log_base * np.average(
        [compute_residuals(component, "response").to_numpy() for component in record.components],
        axis=0,
        weights=[_count_draws(component) for component in record.components],
    )
    residuals = residuals / np.sqrt(errors.rows.get_marginal_variance_ratio(record.structure.family))
    weights = np.ones(len(data)) * (1.0 if errors.options.weight_type == "precision" else data.weights)
    shares = weights / weights.sum()

    bin_index = ((residuals - residuals.min()) * (RESIDUAL_BIN_COUNT / (np.ptp(residuals) or 1))).astype(int)
    bin_shares = np.bincount(bin_index, shares)
    bin_means = np.bincount(bin_index, shares * residuals)[bin_shares > 0] / bin_shares[bin_shares > 0]
    exponents = np.outer(RELATIVE_SD_GRID, bin_means) + np.log(bin_shares[bin_shares > 0])
    log_factor = _build_hermite_spline(
        RELATIVE_SD_GRID, logsumexp(exponents, axis=1), softmax(exponents, axis=1) @ bin_means
    )

    def compute_variance_of_mean(values: np.ndarray) -> float:
        contributions = shares * (values - shares @ values)
        if errors.cluster_ids is not None:
            return max(float(np.sum(np.bincount(ids, contributions) ** 2)) for ids in errors.cluster_ids)
        return float(np.sum(contributions**2 / errors.get_row_counts(data)))

    # The variance of the mean residual is already in the coefficients' covariance.
    variance = compute_variance_of_mean(np.exp(residuals - log_factor(1))) - compute_variance_of_mean(residuals)
    return Smearing(link, log_factor, float(np.sqrt(max(variance, 0))), errors.dispersion)


def _build_hermite_spline(x: np.ndarray, values: np.ndarray, slopes: np.ndarray) -> Callable[..., np.ndarray]:
    from scipy.interpolate import CubicHermiteSpline  # slow to import

    return CubicHermiteSpline(x, values, slopes)


def _count_draws(component: ModelRecord) -> int:
    return getattr(component.posterior, "draw_count", 1)
