"""Estimates of the expected log predictive density, elpd = sum_i w_i elpd_i, with row weights w."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from jaxvcm.core.arrays import Array
from jaxvcm.error_models.components import find_independent_units
from jaxvcm.error_models.model import ErrorModel
from jaxvcm.error_models.working_design import WorkingDesign
from jaxvcm.options import CriterionName
from jaxvcm.posterior.psis import MAX_PARETO_K, get_pareto_k_limit
from jaxvcm.records import FitRecord, ModelRecord
from jaxvcm.runtime.threads import parallel_map
from jaxvcm.statistics.cache import cache_per_record
from jaxvcm.statistics.cutpoints import order_cutpoints
from jaxvcm.statistics.marginal_criteria import compute_held_out_shift, compute_marginal_pointwise
from jaxvcm.statistics.pointwise import Pointwise, ScoredModel, stream_pointwise
from jaxvcm.statistics.sandwich import compute_sandwich

MAX_STABLE_VARIANCE = 0.4  # Vehtari, Gelman and Gabry (2017)


class ScoreUnits(NamedTuple):
    """The rows' `weights`, and what is independent: each way of `unit_ids`, or else `row_counts` of each row."""

    weights: Array
    row_counts: Array
    unit_ids: tuple[np.ndarray, ...] = ()


@dataclass(frozen=True, eq=False, kw_only=True)
class Criterion:
    """The result of `waic()` or `loo()`: an estimate of the expected log predictive density of new rows.

    - `name` (str): `"waic"` or `"loo"`.
    - `elpd` (float): the estimate, summed over rows; higher is better. `deviance` is -2 `elpd`.
    - `se` (float): the standard error of `elpd`.
    - `p_eff` (float): the effective number of parameters.
    - `pointwise` (array of shape `(rows,)`): each row's unweighted term of `elpd`.
    - `pareto_k` (array of shape `(rows,)`, or None for WAIC): each row's Pareto shape diagnostic.
    - `unreliable_rows` (integer array): the positions of the rows whose `pareto_k` exceeds `k_limit`.
    - `unstable_fraction` (float): the fraction of rows whose log-likelihood has a posterior variance above 0.4.
    """

    name: CriterionName
    elpd: float
    se: float
    p_eff: float
    pointwise: np.ndarray
    pareto_k: np.ndarray | None
    k_limit: float
    unstable_fraction: float = 0.0

    @property
    def deviance(self) -> float:
        return -2 * self.elpd

    @property
    def unreliable_rows(self) -> np.ndarray:
        return np.zeros(0, int) if self.pareto_k is None else np.flatnonzero(self.pareto_k > self.k_limit)

    def __repr__(self) -> str:
        text = (
            f"{self.name.upper()}: elpd {self.elpd:.1f} (se {self.se:.1f}), deviance {self.deviance:.1f}, "
            f"p_eff {self.p_eff:.1f}"
        )
        if row_count := len(self.unreliable_rows):
            text += f"; Pareto k is above {self.k_limit:.2g} in {row_count:,} rows"
        return text


def has_pointwise_likelihood(record: ModelRecord) -> bool:
    """Return whether the posterior is that of a product of densities, of rows or of their one-step innovations."""
    errors = record.errors
    if record.structure.spec.absorption is not None:  # each row's density depends on the other rows of its levels
        return False
    if record.structure.family.loss is not None:
        return False
    is_quasi = errors.dispersion is not None and not (
        record.structure.family.is_location_family and errors.is_dispersion_weighted
    )
    return errors.covariance_kind == "model" and not (is_quasi or errors.rows.has_latent_effects)


def compute_criterion(record: ModelRecord, name: CriterionName) -> Criterion:
    return compute_criteria([record], name)[0]


def compute_criteria(records: Sequence[ModelRecord], name: CriterionName) -> list[Criterion]:
    """Score models of the same rows together. Each result is cached."""
    pending = [record for record in dict.fromkeys(records) if name not in _get_criterion_cache(record)]
    scored = {record: _build_scored_model(record, name) for record in pending if has_pointwise_likelihood(record)}

    def score_rows(record: ModelRecord, pointwise: Pointwise) -> None:
        working, draws, _ = scored[record]
        if working.is_whitened:
            optimism = record.errors.parameter_count / working.design.data.total_weight  # of the fixed parameters
            pointwise = pointwise._replace(
                lppd=pointwise.lppd + working.log_jacobian, elpd=pointwise.elpd + working.log_jacobian - optimism
            )
        k_limit = get_pareto_k_limit(draws.draw_count)
        _get_criterion_cache(record)[name] = _build_criterion(name, pointwise, get_score_units(record), k_limit)

    def score_marginally(record: ModelRecord) -> None:
        record.require_design(f"{name}()")
        _get_criterion_cache(record)[name] = compute_marginal_criterion(
            record, name, record.errors, get_score_units(record)
        )

    scored_records = list(scored)
    stream_pointwise(list(scored.values()), name, lambda index, pointwise: score_rows(scored_records[index], pointwise))
    parallel_map(score_marginally, [record for record in pending if record not in scored])
    return [_get_criterion_cache(record)[name] for record in records]


@cache_per_record
def _get_criterion_cache(record: ModelRecord) -> dict[CriterionName, Criterion]:
    return {}


def _build_scored_model(record: ModelRecord, name: CriterionName) -> ScoredModel:
    working = WorkingDesign(record.require_design(f"{name}()"), record.errors.rows)
    relative_ess = record.convergence.relative_ess if name == "loo" and isinstance(record, FitRecord) else 1.0
    draws = record.posterior.to_draws()
    if record.structure.spec.layout.constant_count:
        draws = replace(draws, coefficients=order_cutpoints(record, draws.coefficients))
    return ScoredModel(working, draws, relative_ess)


def compute_marginal_criterion(
    record: ModelRecord, name: CriterionName, reference: ErrorModel, units: ScoreUnits
) -> Criterion:
    """Score the rows' marginal densities, with the sandwich of `reference` if it has one.

    Under one-way clusters, each row is predicted without its cluster, except in what that cluster alone determines.
    """
    covariance = record.posterior.covariance
    eta_shift: Array = 0.0
    # A quantile's covariance is already its sandwich over rows.
    if reference.has_sandwich and reference.covariance_kind != "kernel":
        cluster_ids = reference.cluster_ids
        bread, meat = compute_sandwich(record, "HC3" if cluster_ids is None else "CR2", cluster_ids)
        whitened = meat.worst_case + np.zeros_like(meat.matrix)
        if cluster_ids is None or meat.jackknife_shifts is None:
            whitened += meat.matrix + bread.penalty
        else:
            eta_shift = compute_held_out_shift(record, meat.jackknife_shifts @ bread.root.T, cluster_ids[0])
        covariance = bread.root @ whitened @ bread.root.T
    pointwise = compute_marginal_pointwise(record, covariance, eta_shift)
    if record.structure.family.loss is not None and reference is not record.errors:  # losses need a common scale
        ratio = np.sqrt(record.errors.rows.dispersion_ratio / reference.rows.dispersion_ratio)
        pointwise = pointwise._replace(lppd=ratio * pointwise.lppd, elpd=ratio * pointwise.elpd)
    return _build_criterion(name, pointwise, units, MAX_PARETO_K)


def get_score_units(record: ModelRecord, is_marginal: bool = False) -> ScoreUnits:
    """One-step innovations are independent, but marginal scores are as dependent as the rows."""
    errors = record.errors
    design = record.require_design("The criterion")
    is_whitened = design.family.has_row_dispersion and errors.options.weight_type == "precision"
    unit_ids: tuple[np.ndarray, ...] = ()
    if errors.cluster_ids is not None:
        unit_ids = tuple(errors.cluster_ids)
    elif is_marginal or not has_pointwise_likelihood(record):
        unit_ids = tuple(map(find_independent_units, errors.rows.components))
    return ScoreUnits(1.0 if is_whitened else design.data.weights, errors.get_row_counts(design.data), unit_ids)


def compute_weighted_total(values: np.ndarray, units: ScoreUnits) -> tuple[float, float]:
    """Return the weighted sum of `values`, and its standard error: with several ways of units, the largest."""
    weights = units.weights
    total = float(np.dot(values, weights) if np.ndim(weights) else values.sum())
    deviations = values - total / (np.sum(weights) if np.ndim(weights) else len(values))
    if np.ndim(weights):
        deviations *= weights
    sums = [np.bincount(ids, deviations) for ids in units.unit_ids]
    variances = [way @ way * len(way) / max(len(way) - 1, 1) for way in sums]
    variances = variances or [deviations @ (deviations / units.row_counts if np.ndim(units.row_counts) else deviations)]
    return total, float(np.sqrt(max(variances)))


def _build_criterion(name: CriterionName, pointwise: Pointwise, units: ScoreUnits, k_limit: float) -> Criterion:
    elpd, se = compute_weighted_total(pointwise.elpd, units)
    lppd, _ = compute_weighted_total(pointwise.lppd, units)
    # The fields of `pointwise` are views of one array, which the copies release.
    return Criterion(
        name=name,
        elpd=elpd,
        se=se,
        p_eff=lppd - elpd,
        pointwise=pointwise.elpd.copy(),
        pareto_k=pointwise.pareto_k.copy() if name == "loo" else None,
        k_limit=k_limit,
        unstable_fraction=float(np.mean(pointwise.variance > MAX_STABLE_VARIANCE)),
    )
