"""Joint draws of the predictions of several rows."""

import re
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from jaxvcm.core.arrays import Array
from jaxvcm.design.formula.terms import get_source_columns
from jaxvcm.design.spec import Spec
from jaxvcm.posterior.containers import Posterior, PosteriorDraws
from jaxvcm.posterior.marginals import (
    GAUSSIAN_DRAW_COUNT,
    EmpiricalMarginal,
    draw_standard_normal,
    draw_student_t_scales,
)
from jaxvcm.records import CurveRecord, ModelRecord, get_stack
from jaxvcm.runtime.memory import FLOAT64_BYTES, check_memory
from jaxvcm.statistics.forecasts import Forecast, build_forecast, compute_series_states
from jaxvcm.statistics.level_effects import add_level_effects
from jaxvcm.statistics.prediction import build_predictor_map, simulate_observations, warn_of_unidentified_rows
from jaxvcm.statistics.prediction_request import PredictionRequest
from jaxvcm.statistics.prediction_rows import encode_inputs, mask_undefined_offsets

DRAW_MATRIX_COPIES = 4  # the predictors, the result and two temporaries


@dataclass(frozen=True, eq=False)
class GroupedDraws(EmpiricalMarginal):
    """Draws for the rows of `frame`, in which the noise of a term is independent between its groups."""

    spec: Spec
    frame: pd.DataFrame | None
    stream_prefix: str = ""  # makes the noise of several predictors independent

    def add_noise(self, loading: Array, scale: np.ndarray, stream_name: str) -> GroupedDraws:
        """The stream of a term is named after it, with an index in brackets if it has several."""
        group_index = np.zeros(len(self.draws), int)
        for term in self.spec.terms:
            if self.frame is not None and re.fullmatch(rf"{re.escape(term.name)}(\[\d+\])?", stream_name):
                groups = self.frame.groupby(get_source_columns(term.modifier), observed=True, sort=False)
                group_index = groups.ngroup().to_numpy()
        noise = scale * draw_standard_normal(
            self.stream_prefix + stream_name, group_index.max() + 1, self.draws.shape[1]
        )
        return replace(self, draws=self.draws + np.reshape(loading, (-1, 1)) * noise[group_index])


def count_draws(record: CurveRecord) -> int:
    return sum(getattr(each.posterior, "draw_count", GAUSSIAN_DRAW_COUNT) for each in record.components)


def draw_predictions(record: CurveRecord, request: PredictionRequest) -> np.ndarray:
    """Return draws of shape `(draws, rows)`. Rows that are not estimable are NaN."""
    record = get_stack(record) or record
    rows, horizon, smearing = request.rows, request.horizon, request.smearing
    draw_count = count_draws(record)
    byte_count = DRAW_MATRIX_COPIES * FLOAT64_BYTES * len(rows) * draw_count
    check_memory(byte_count, f"Draws for {len(rows):,} rows", "Pass fewer rows at a time, or use predict().")
    if not len(rows):
        return np.zeros((draw_count, 0))
    ratio = request.variance_ratio
    forecasts = [
        None if horizon is None else build_forecast(record.errors, compute_series_states(each, horizon), horizon, ratio)
        for each in record.components
    ]
    if forecasts[0] is not None:
        ratio = ratio * forecasts[0].variance_factor
    parts = [_draw_predictors(each, request, forecast) for each, forecast in zip(record.components, forecasts)]
    draws = np.hstack([eta for eta, _ in parts])
    if request.kind == "observation":
        trials = rows.get_values(record.structure.spec.trials, 1.0)
        draws = simulate_observations(record, draws, trials, ratio, share_noise=False)
    elif smearing is not None:
        draws += smearing.draw_offsets(ratio, request.dispersion_rows, draw_count)
    elif request.kind == "mean":
        draws = record.structure.family.link.inverse(draws)
    if smearing is not None:
        draws = smearing.link.inverse(draws)
    estimable_mask = np.logical_and.reduce([mask for _, mask in parts])
    warn_of_unidentified_rows(record, request, ~estimable_mask)
    return np.where(estimable_mask, draws.T, np.nan)


def _draw_predictors(
    component: ModelRecord, request: PredictionRequest, forecast: Forecast | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return draws of shape `(rows, draws)`, and a mask of the estimable rows. Each new group has its own effects."""
    structure = component.structure
    rows = encode_inputs(structure.spec, request.rows, request.extrapolate, request.groups)
    rows, is_defined = mask_undefined_offsets(rows)
    matrix, offset = build_predictor_map(rows, structure.coefficient_count, forecast)
    eta = matrix @ draw_coefficients(component.posterior) + np.reshape(offset, (-1, 1))
    if request.groups == "include":
        eta = add_level_effects(GroupedDraws(eta, structure.spec, request.frame), component, request.rows).draws
    return eta, structure.null_space.is_estimable(matrix) & is_defined


def draw_coefficients(posterior: Posterior) -> np.ndarray:
    """Return draws of shape `(coefficients, draws)`. Those of a point estimate follow its Student t distribution."""
    draws = posterior.to_draws().flat_coefficients.T
    if isinstance(posterior, PosteriorDraws):
        return draws
    scales = draw_student_t_scales(float(np.median(posterior.degrees_of_freedom)), draws.shape[1])
    return posterior.mean[:, None] + scales * (draws - posterior.mean[:, None])
