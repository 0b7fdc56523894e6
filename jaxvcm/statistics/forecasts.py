"""Forecasts under autoregressive errors: the best linear prediction of a later row, given the training residuals.

The state a of a series at its last time is linear in the coefficients b, a = c - D b. After h steps, a row with noise
sd s has the predictor x'b + s rho^h a, and its variance falls by s^2 rho^2h times what the data explain of Var(a).
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from jaxvcm.core.arrays import Array
from jaxvcm.design.data.factors import evaluate_factor
from jaxvcm.design.data.frames import find_complete_rows
from jaxvcm.design.formula.terms import get_source_columns
from jaxvcm.design.term_bases import NEW_GROUP
from jaxvcm.error_models.components import Component, compute_decay, compute_total_variance
from jaxvcm.error_models.model import ErrorModel
from jaxvcm.error_models.working_design import WorkingDesign
from jaxvcm.linalg.latent import LatentEffects
from jaxvcm.linalg.products import to_sparse
from jaxvcm.options import GroupPolicy
from jaxvcm.records import ModelRecord

MAX_CHUNK_VALUES = 2**23


class Horizon(NamedTuple):
    """For each new row, the last level of its series, and rho^h. `decay` is 0 unless the row is later than that."""

    component: Component
    level_index: np.ndarray
    decay: np.ndarray

    def take(self, rows: slice) -> Horizon:
        return Horizon(self.component, self.level_index[rows], self.decay[rows])


class SeriesStates(NamedTuple):
    """c and D for the sorted `level_index`. `sd` is the noise sd of a row at each level, relative to sigma."""

    level_index: np.ndarray
    constant: np.ndarray
    matrix: sparse.csr_array
    explained_variance: np.ndarray
    sd: np.ndarray


class Forecast(NamedTuple):
    """The rows' predictor gains `offset + matrix @ b`, and their variance is multiplied by `variance_factor`."""

    offset: np.ndarray
    matrix: sparse.csr_array
    variance_factor: np.ndarray


def find_horizon(errors: ErrorModel, frame: pd.DataFrame, group_policy: GroupPolicy) -> Horizon | None:
    """Return None if the model has no autoregression, `frame` lacks its columns, or no row continues a series.

    The state of one group's series is a group effect, so `group_policy` can exclude it.
    """
    component = next((each for each in errors.rows.components if each.series is not None), None)
    if component is None or (series := component.series) is None:
        return None
    if series.group_source and group_policy == "exclude":
        return None
    names = [
        name for source in (series.time_source, series.group_source) if source for name in get_source_columns(source)
    ]
    if not set(names) <= set(frame.columns):
        return None
    find_complete_rows(frame, names, None)
    times = evaluate_factor(series.time_source, series.time_factor, frame)
    groups = np.zeros(len(frame), int)
    if series.group_source and series.group_factor:
        groups = evaluate_factor(series.group_source, series.group_factor, frame, allow_new_groups=True)
    level_index = np.searchsorted(series.groups, np.maximum(groups, 0), side="right") - 1
    step_count = (times - series.times[level_index]) / series.step
    is_later = (step_count > 0) & (groups != NEW_GROUP)
    decay = is_later * compute_decay(component.rho, np.maximum(step_count, 0))
    return Horizon(component, level_index, decay) if is_later.any() else None


def compute_series_states(record: ModelRecord, horizon: Horizon) -> SeriesStates:
    design = record.require_design("A forecast")
    rows = record.errors.rows
    assert rows.noise is not None
    component = horizon.component
    size = design.spec.coefficient_count
    level_index = np.unique(horizon.level_index)
    row_index = np.empty(component.level_count, int)
    row_index[component.level_index] = np.arange(len(design.data))
    row_index = row_index[level_index]
    sd = rows.noise.sd[row_index]
    if not rows.has_latent_effects:
        problem = design.build_problem(row_index)
        matrix = sparse.csr_array(to_sparse(problem.rows, size) / sd[:, None])
        return SeriesStates(level_index, (problem.y - problem.rows.offset) / sd, matrix, np.ones(len(sd)), sd)
    problem = WorkingDesign(design, rows).build_problem()
    latent = problem.latent
    assert isinstance(latent, LatentEffects)
    values = sparse.hstack(
        [sparse.csr_array((problem.y - problem.rows.offset)[:, None]), to_sparse(problem.rows, size)]
    )
    effects = latent.predict(sparse.csr_array(values))
    if component.is_latent:
        earlier = rows.components[: rows.components.index(component)]
        index = level_index + sum(each.level_count for each in earlier if each.is_latent)
        selector = sparse.eye_array(len(effects), format="csr")[index]
        states = effects[index]
    else:  # the row's own noise is what the latent effects leave of its residual
        selector = sparse.hstack([each.build_loadings() for each in rows.components if each.is_latent], "csr")[
            row_index
        ]
        last = design.build_problem(row_index)
        states = np.column_stack([last.y - last.rows.offset, to_sparse(last.rows, size).toarray()]) / sd[:, None]
        states -= selector @ effects
    chunk_size = max(1, MAX_CHUNK_VALUES // len(effects))
    chunks = [selector[start : start + chunk_size].toarray().T for start in range(0, len(sd), chunk_size)]
    unexplained = np.concatenate([np.vecdot(chunk, latent.factor.solve(chunk), axis=0) for chunk in chunks])
    explained = np.maximum((component.scale or 1) ** 2 - unexplained, 0)
    return SeriesStates(level_index, states[:, 0], sparse.csr_array(states[:, 1:]), explained, sd)


def build_forecast(errors: ErrorModel, states: SeriesStates, horizon: Horizon, variance_ratio: Array) -> Forecast:
    """A linearized family keeps the last row's sd, since its sd on the link scale depends on the mean."""
    index = np.searchsorted(states.level_index, horizon.level_index)
    total_variance = compute_total_variance(errors.rows.components)
    has_own_sd = errors.rows.linearization is None and errors.is_dispersion_weighted
    sd = np.sqrt(variance_ratio / total_variance) if has_own_sd else states.sd[index]
    loading = sd * horizon.decay
    return Forecast(
        offset=loading * states.constant[index],
        matrix=sparse.csr_array(states.matrix[index] * -loading[:, None]),
        variance_factor=1 - horizon.decay**2 * states.explained_variance[index] / total_variance,
    )
