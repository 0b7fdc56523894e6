"""Predictions of an outcome with K classes: the probability of each, or the K - 1 log odds.

Posterior draws are transformed one by one. A normal posterior gives each probability a normal distribution on the
logit scale, by the delta method, so that its interval lies within (0, 1).
"""

from dataclasses import replace
from typing import cast

import numpy as np
import pandas as pd
from scipy.special import logit

from jaxvcm.core.families.classes import ClassFamily
from jaxvcm.core.links import IDENTITY_LINK, Link
from jaxvcm.core.predictors import PredictorMatrix
from jaxvcm.design.term_bases import NEW_GROUP
from jaxvcm.errors import check_probability
from jaxvcm.linalg.products import combine_predictors, split_predictors
from jaxvcm.posterior.containers import GaussianPosterior
from jaxvcm.posterior.marginals import (
    DRAW_CHUNK_ROWS,
    SUMMARY_COLUMNS,
    EmpiricalMarginal,
    GaussianMarginal,
    adopt_uncertainty,
    mix_moments,
)
from jaxvcm.records import AverageRecord, CurveRecord, ModelRecord, get_stack
from jaxvcm.runtime.memory import FLOAT64_BYTES, check_memory
from jaxvcm.runtime.threads import map_row_chunks
from jaxvcm.statistics.cache import cache_per_record
from jaxvcm.statistics.class_curves import CLASS_COLUMN
from jaxvcm.statistics.cutpoints import order_cutpoints
from jaxvcm.statistics.level_effects import add_level_effects
from jaxvcm.statistics.prediction import warn_of_unidentified_rows
from jaxvcm.statistics.prediction_draws import DRAW_MATRIX_COPIES, GroupedDraws, count_draws, draw_coefficients
from jaxvcm.statistics.prediction_request import PredictionRequest
from jaxvcm.statistics.prediction_rows import encode_inputs, is_group_term

GAUSSIAN_CHUNK_ROWS = 4096
MIN_PROBABILITY = 1e-300


def get_class_family(record: CurveRecord) -> ClassFamily:
    return cast(ClassFamily, record.structure.family)


def get_class_labels(record: CurveRecord, is_link: bool = False) -> list[object]:
    """Return the labels of the classes, or with `is_link` those of the log odds."""
    spec = record.structure.spec
    labels = spec.factors[spec.outcome].levels
    return get_class_family(record).label_log_odds(labels) if is_link else list(labels)


def predict_classes(record: CurveRecord, request: PredictionRequest, prob: float) -> pd.DataFrame:
    """Return a row for each row of the request, and a column for each pair of a summary and a class."""
    check_probability(prob)
    table = _predict_table(record, request, prob)
    if (stack := get_stack(record)) is not None:
        table = adopt_uncertainty(table, _predict_table(stack, request, prob))
    warn_of_unidentified_rows(record, request, np.isnan(table[0, 0]))
    if request.kind == "observation":  # the indicator of each class, as for a Bernoulli outcome
        mean = table[0]
        bounds = [np.where(np.isnan(mean), np.nan, mean > level) for level in ((1 + prob) / 2, (1 - prob) / 2)]
        table = np.array([mean, np.sqrt(mean * (1 - mean)), *bounds])
    labels = pd.Index(get_class_labels(record, request.kind == "link"))
    codes = np.indices(table.shape[:2]).reshape(2, -1)  # sorted codes keep both orders, and make look-ups efficient
    columns = pd.MultiIndex([SUMMARY_COLUMNS, labels], codes.tolist(), names=[None, CLASS_COLUMN])
    return pd.DataFrame(table.reshape(len(columns), -1).T, index=request.rows.index, columns=columns)


def draw_class_predictions(record: CurveRecord, request: PredictionRequest) -> np.ndarray:
    """Return shape `(draws, rows, classes)`, or `(draws, rows)` labels for new observations."""
    record = get_stack(record) or record
    family = get_class_family(record)
    byte_count = DRAW_MATRIX_COPIES * FLOAT64_BYTES * len(request.rows) * family.class_count * count_draws(record)
    check_memory(byte_count, f"Draws for {len(request.rows):,} rows", "Pass fewer rows at a time, or use predict().")
    eta = _draw_predictors(record, request)
    estimable_mask = _find_estimable_rows(record.components, request)
    warn_of_unidentified_rows(record, request, ~estimable_mask)
    if request.kind != "observation":
        return np.where(estimable_mask[:, None], _transform(family, eta, request).T, np.nan)
    labels = pd.Index(get_class_labels(record)).to_numpy()[family.sample_classes(np.random.default_rng(0), eta).T]
    return labels if estimable_mask.all() else np.where(estimable_mask, labels, np.nan)


def _predict_table(record: CurveRecord, request: PredictionRequest, prob: float) -> np.ndarray:
    """Return shape `(4, classes, rows)`."""
    family = get_class_family(record)
    models: list[ModelRecord] = list(record.weighted_fits.values()) if isinstance(record, AverageRecord) else [record]
    table = np.empty((len(SUMMARY_COLUMNS), family.class_count - (request.kind == "link"), len(request.rows)))
    uses_draws = np.full(len(request.rows), not all(model.posterior.is_gaussian for model in models))
    for term in record.structure.spec.terms if request.groups == "include" else ():
        if is_group_term(term):
            uses_draws |= request.rows.values[term.modifier] == NEW_GROUP

    def summarize_draws(chunk_request: PredictionRequest) -> np.ndarray:
        draws = _transform(family, _draw_predictors(record, chunk_request), request)
        return np.stack([EmpiricalMarginal(each).summarize(prob) for each in draws], axis=1)

    def summarize_moments(chunk_request: PredictionRequest) -> np.ndarray:
        link: Link = IDENTITY_LINK if request.kind == "link" else family.link
        by_model = [_linearize(model, chunk_request) for model in models]
        marginals = by_model[0]
        if isinstance(record, AverageRecord):
            weights = record.weights[list(record.weighted_fits)].to_numpy()
            marginals = [mix_moments(each, weights) for each in zip(*by_model)]
        summary = np.stack([marginal.summarize(prob, link) for marginal in marginals], axis=1)
        summary[0] /= 1 if link.is_identity else summary[0].sum(axis=0)
        return summary

    for mask, summarize, chunk_size in (
        (uses_draws, summarize_draws, DRAW_CHUNK_ROWS),
        (~uses_draws, summarize_moments, GAUSSIAN_CHUNK_ROWS),
    ):
        row_index = np.flatnonzero(mask)

        def predict_chunk(chunk: slice, row_index: np.ndarray = row_index, summarize=summarize) -> None:  # type: ignore[no-untyped-def]
            chunk_request = request._replace(rows=request.rows.take(row_index[chunk]), frame=None)
            estimable_mask = _find_estimable_rows(models, chunk_request)
            table[:, :, row_index[chunk]] = np.where(estimable_mask, summarize(chunk_request), np.nan)

        if len(row_index):
            map_row_chunks(predict_chunk, len(row_index), chunk_size)
    return table


def _transform(family: ClassFamily, eta: np.ndarray, request: PredictionRequest) -> np.ndarray:
    return family.compute_log_odds(eta) if request.kind == "link" else family.compute_probabilities(eta)


def _encode_request(model: ModelRecord, request: PredictionRequest) -> PredictorMatrix:
    return cast(PredictorMatrix, encode_inputs(model.structure.spec, request.rows, request.extrapolate, request.groups))


def _find_estimable_rows(models: list[ModelRecord] | tuple[ModelRecord, ...], request: PredictionRequest) -> np.ndarray:
    """All copies of the predictor have the same null space, so the first decides."""
    mask = np.ones(len(request.rows), bool)
    for model in models:
        if (structure := model.structure).null_space.dimension:
            matrix = split_predictors(_encode_request(model, request), structure.coefficient_count)[0]
            mask &= structure.null_space.is_estimable(matrix)
    return mask


@cache_per_record
def _get_coefficient_draws(model: ModelRecord) -> np.ndarray:
    return np.ascontiguousarray(order_cutpoints(model, draw_coefficients(model.posterior).T).T)


def _draw_predictors(record: CurveRecord, request: PredictionRequest) -> np.ndarray:
    """Return shape `(predictors, rows, draws)`. A new group has independent effects on the copies of the predictor."""
    parts = []
    for model in record.components:
        spec = model.structure.spec
        rows = _encode_request(model, request)
        draws = _get_coefficient_draws(model)
        eta = np.stack([matrix @ draws for matrix in split_predictors(rows, len(draws))])
        eta += np.asarray(rows.offset)[..., None]
        for index in range(spec.layout.copy_count if request.groups == "include" and len(rows) else 0):
            marginal = GroupedDraws(eta[index], spec, request.frame, stream_prefix=f"{index}:")
            eta[index] = add_level_effects(marginal, model, request.rows).draws
        parts.append(eta)
    return np.concatenate(parts, axis=2)


def _linearize(model: ModelRecord, request: PredictionRequest) -> list[GaussianMarginal]:
    """Return the marginal of the logit of each probability, or of each log odds."""
    family = get_class_family(model)
    posterior = model.posterior
    is_plug_in = isinstance(posterior, GaussianPosterior)
    if not isinstance(posterior, GaussianPosterior):
        posterior = GaussianPosterior(posterior.mean, posterior.covariance, {}, posterior.prior_sd)
    rows = _encode_request(model, request)
    eta = rows.compute_predictor(posterior.mean)
    if request.kind == "link":
        values, slopes = family.compute_log_odds(eta), family.log_odds_matrix[:, :, None] * np.ones(len(rows))
    else:
        probabilities = np.maximum(family.compute_probabilities(eta), MIN_PROBABILITY)
        complements = (1 - np.eye(family.class_count)) @ probabilities  # unlike 1 - p, it is accurate near zero
        values = np.where(probabilities < 0.5, logit(np.minimum(probabilities, 1)), -logit(np.minimum(complements, 1)))
        slopes = family.compute_probability_slopes(eta) / (probabilities * complements)[:, None]
    matrices = split_predictors(rows, len(posterior.mean))
    marginals = (posterior.project(combine_predictors(matrices, each)) for each in slopes)
    return [replace(marginal, mean=value, is_plug_in=is_plug_in) for marginal, value in zip(marginals, values)]
