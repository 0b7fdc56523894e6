"""Rank-normalized split R-hat and effective sample sizes (Vehtari et al. 2021), for many parameters at once.

`draws` has shape `(parameters, chains, draws)`. The values equal those of ArviZ, which loops over parameters.
"""

from functools import cache

import numpy as np
from scipy import fft
from scipy.special import ndtri

PARAMETERS_PER_CHUNK = 32  # to stay in cache
TAIL_PROBABILITIES = (0.05, 0.95)
MIN_VARIANCE = 1e-30


def compute_ess_and_rhat(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the bulk effective sample size and R-hat of each parameter; NaN if it has a draw that is not finite."""
    ess = np.empty(len(draws))
    r_hat = np.empty(len(draws))
    for start in range(0, len(draws), PARAMETERS_PER_CHUNK):
        chunk = slice(start, start + PARAMETERS_PER_CHUNK)
        is_finite = np.isfinite(draws[chunk]).all(axis=(1, 2))
        halves = _split_chains(draws[chunk])
        halves[~is_finite] = 0
        bulk_scores, medians = _rank_normalize(halves)
        folded_scores = _rank_normalize(np.abs(halves - medians[:, None, None]))[0]
        ess[chunk] = np.where(is_finite, _compute_ess(bulk_scores), np.nan)
        r_hat[chunk] = np.where(is_finite, np.maximum(_compute_rhat(bulk_scores), _compute_rhat(folded_scores)), np.nan)
    return ess, r_hat


def compute_tail_ess(draws: np.ndarray) -> np.ndarray:
    parts = []
    for start in range(0, len(draws), PARAMETERS_PER_CHUNK):
        chunk = draws[start : start + PARAMETERS_PER_CHUNK]
        quantiles = np.quantile(chunk, TAIL_PROBABILITIES, axis=(1, 2), keepdims=True)
        sizes = [_compute_ess(_split_chains(chunk <= quantile).astype(np.float32)) for quantile in quantiles]
        parts.append(np.minimum(*sizes))
    return np.concatenate(parts)


def _split_chains(draws: np.ndarray) -> np.ndarray:
    half = draws.shape[-1] // 2
    return np.concatenate([draws[..., :half], draws[..., -half:]], axis=1)


@cache
def _build_score_table(draw_count: int) -> np.ndarray:
    """Return Blom's normal score for the ranks 1, 1.5, 2, ..., `draw_count`."""
    return ndtri((np.arange(2, 2 * draw_count + 1) / 2 - 3 / 8) / (draw_count + 1 / 4)).astype(np.float32)


def _rank_normalize(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the normal scores of the ranks, with ties averaged, and each parameter's median."""
    flat = draws.reshape(len(draws), -1)
    draw_count = flat.shape[1]
    table = _build_score_table(draw_count)
    scores = np.empty(flat.shape, np.float32)
    medians = np.empty(len(flat))
    for index, (values, order) in enumerate(zip(flat, np.argsort(flat, axis=1))):
        sorted_values = values[order]
        medians[index] = (sorted_values[draw_count // 2] + sorted_values[(draw_count - 1) // 2]) / 2
        is_increase = sorted_values[1:] != sorted_values[:-1]
        if np.count_nonzero(is_increase) >= draw_count - 2:  # folding always ties the two middle draws
            scores[index, order] = table[::2]
        else:
            bounds = np.concatenate([[0], np.flatnonzero(is_increase) + 1, [draw_count]])
            scores[index, order] = np.repeat(table[bounds[:-1] + bounds[1:] - 1], np.diff(bounds))
    return scores.reshape(draws.shape), medians


def _compute_rhat(draws: np.ndarray) -> np.ndarray:
    length = draws.shape[-1]
    within = draws.var(-1, ddof=1).mean(-1)
    between = draws.mean(-1).var(-1, ddof=1)
    ratio = np.where(between > 0, between / np.maximum(within, MIN_VARIANCE), 1 / length)
    return np.sqrt((length - 1) / length + ratio)


def _compute_ess(draws: np.ndarray) -> np.ndarray:
    """Use Geyer's initial monotone sequence estimator."""
    parameter_count, chain_count, length = draws.shape
    means = draws.mean(-1, keepdims=True)
    fft_size = fft.next_fast_len(2 * length, real=True)
    spectrum = fft.rfft(draws - means, fft_size)
    power = (spectrum.real**2 + spectrum.imag**2).mean(1)
    autocovariance = fft.irfft(power, fft_size)[:, :length].astype(float) / length
    variance = autocovariance[:, :1] + means.var(1, ddof=1)
    within = autocovariance[:, :1] * length / (length - 1)
    autocorrelation = 1 - (within - autocovariance) / np.maximum(variance, MIN_VARIANCE)
    autocorrelation[:, 0] = 1
    pair_count = max((length - 1) // 2, 1)
    pairs = autocorrelation[:, : 2 * pair_count].reshape(parameter_count, pair_count, 2).sum(-1)
    cutoff = np.where((pairs <= 0).any(1), np.argmax(pairs <= 0, axis=1), pair_count - 1)
    pair_sum = np.sum(np.minimum.accumulate(pairs, axis=1), axis=1, where=np.arange(pair_count) < cutoff[:, None])
    correlation_time = 2 * pair_sum - 1 + np.maximum(autocorrelation[np.arange(parameter_count), 2 * cutoff], 0)
    correlation_time = np.maximum(correlation_time, 1 / np.log10(chain_count * length))
    return chain_count * length / np.where(variance[:, 0] > 0, correlation_time, 1)
