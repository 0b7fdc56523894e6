"""Input warping: the coordinate u(z) in which a default curve is smoothed, for a modifier that is far from uniform.

    u = arcsinh((z - center) / width)

is Johnson's SU transformation, fitted by maximum likelihood so that u is near normal. It is linear within `width` of
`center` and logarithmic beyond, so it shortens either tail or both. A gap is a long interval of u with no rows.
"""

from typing import NamedTuple

import numpy as np

MIN_LOG_LIKELIHOOD_GAIN = 0.1  # For each value; a lognormal with a sigma of 0.36 gains this much.
CHANCE_LOG_LIKELIHOOD_GAIN = 4.0  # In total; a normal sample seldom gains more.
LOG_LIKELIHOOD_TOLERANCE = 0.0005  # For each value; the mildest warp within it of the best is selected.
TWO_TAILED_TOLERANCE = 0.015  # The same, for a center among the values, where a narrow width would put a kink.
MAX_FITTED_VALUES = 200
CENTER_COUNT = 21
WIDTH_COUNT = 40
TIE_TOLERANCE = 1e-12  # Relative; closer values differ only by rounding error.
MIN_JACOBIAN = 1e-300
MIN_GAP_FRACTION = 0.06  # About three bins.
MIN_GAP_RATIO = 15.0
MIN_GAP_FRACTION_TIMES_RATIO = 4.0
NEIGHBOR_COUNT = 7
MIN_NEIGHBOR_COUNT = 2
MIN_VALUES_PER_GAP = 4
MAX_GAP_COUNT = 8
# Relative to the length of u outside the gaps. No trend is extrapolated over a longer gap, as to a code such as 999.
MAX_GAP_LENGTH = 4.0
SHORTENED_GAP_LENGTH = 0.2
BORDER_BIN_WIDTH = 1 / 16  # Relative to the other bins.


class Warp(NamedTuple):
    """The map from z to u. An infinite `width` is the identity."""

    center: float = 0.0
    width: float = np.inf

    @property
    def is_identity(self) -> bool:
        return self.width == np.inf

    def apply(self, z: np.ndarray) -> np.ndarray:
        return z if self.is_identity else np.arcsinh((z - self.center) / self.width)

    def invert(self, u: np.ndarray) -> np.ndarray:
        return u if self.is_identity else self.center + self.width * np.sinh(u)


def find_tie_starts(values: np.ndarray) -> np.ndarray:
    """Return the indices of the sorted `values` that exceed the previous one by more than rounding error."""
    magnitudes = np.abs(values)
    tolerance = TIE_TOLERANCE * np.maximum(magnitudes, np.median(magnitudes))
    return np.flatnonzero(np.diff(values, prepend=-np.inf) > tolerance)


def select_warp(values: np.ndarray, counts: np.ndarray) -> Warp:
    """Return the warp for increasing distinct `values`: the identity if, without their gaps, they have no long tail."""
    starts = find_tie_starts(values)
    values = values[starts]
    counts = np.add.reduceat(counts, starts)
    weights = np.sqrt(counts)  # A point mass needs more resolution than one row does, but not its share of the range.
    spacings = np.diff(values)
    is_gap = find_gaps(values)
    closed_values = values
    if is_gap.any() and len(values) > MIN_VALUES_PER_GAP * is_gap.sum():
        closed_values = np.cumulative_sum(np.where(is_gap, spacings[~is_gap].mean(), spacings), include_initial=True)
    warp, gain = _fit_warp(closed_values, weights)
    if gain < MIN_LOG_LIKELIHOOD_GAIN + CHANCE_LOG_LIKELIHOOD_GAIN / max(len(values), counts.sum()):
        return Warp()
    return warp if closed_values is values else _fit_warp(values, weights)[0]


def find_gaps(values: np.ndarray) -> np.ndarray:
    """Return a mask of the spacings of increasing `values` that are gaps.

    A gap is long in relation to the sum of all shorter spacings, and to the spacings on one of its sides. The second
    condition distinguishes it from the sparse end of a tail.
    """
    spacings = np.diff(values)
    is_gap = np.zeros(len(spacings), bool)
    order = np.argsort(spacings)
    shorter_sums = np.cumulative_sum(spacings[order], include_initial=True)
    for rank in range(max(len(spacings) - MAX_GAP_COUNT, MIN_NEIGHBOR_COUNT), len(spacings)):
        index = order[rank]
        sides = spacings[max(index - NEIGHBOR_COUNT, 0) : index], spacings[index + 1 : index + 1 + NEIGHBOR_COUNT]
        neighbor_spacing = min((np.median(side) for side in sides if len(side) >= MIN_NEIGHBOR_COUNT), default=np.inf)
        # Gaps are left out of the sum, so that one does not hide another of a similar length.
        fraction = spacings[index] / (shorter_sums[rank] - spacings[is_gap].sum())
        ratio = spacings[index] / neighbor_spacing
        is_gap[index] = (
            fraction > MIN_GAP_FRACTION and ratio > MIN_GAP_RATIO and fraction * ratio > MIN_GAP_FRACTION_TIMES_RATIO
        )
    return is_gap


def compute_warped_edges(
    u: np.ndarray, is_gap: np.ndarray, bin_count: int, degree: int
) -> tuple[np.ndarray, np.ndarray, list[int]]:
    """Return edges over the increasing values `u`, their positions for the prior, and the indices of the gaps' bins.

    A gap is one bin, with `degree - 1` narrow bins on each side. The B-splines that peak in it are then zero at every
    row, so the rows cannot drive them to large values. Positions run from 0 to 1, with long gaps shortened.
    """
    covered_length = np.diff(u)[~is_gap].sum()
    border_count = max(degree - 1, 0)
    bin_width = covered_length / max(bin_count - (2 * border_count + 1) * is_gap.sum(), bin_count // 2)
    border_width = BORDER_BIN_WIDTH * min(bin_width, np.diff(u)[is_gap].min(initial=np.inf))
    border = border_width * np.arange(1, border_count + 1)
    starts = np.append(u[0], u[1:][is_gap] - border_width)
    stops = np.append(u[:-1][is_gap] + border_width, u[-1])
    runs = []
    for start, stop in zip(starts, stops):
        inner_edges = np.linspace(start, stop, max(1, round((stop - start) / bin_width)) + 1)
        run = np.concatenate([start - border[::-1], inner_edges, stop + border])
        runs.append(run[(run >= u[0]) & (run <= u[-1])])
    edges = np.concatenate(runs)
    gap_bins = np.cumsum([len(run) for run in runs])[:-1] - 1
    widths = np.diff(edges)
    widths[widths > MAX_GAP_LENGTH * covered_length] = SHORTENED_GAP_LENGTH * covered_length
    positions = np.cumulative_sum(widths, include_initial=True)
    return edges, positions / positions[-1], gap_bins.tolist()


def _fit_warp(values: np.ndarray, weights: np.ndarray) -> tuple[Warp, float]:
    """Return the best warp on a grid, and its gain over the identity in log-likelihood for each value."""
    if len(values) > MAX_FITTED_VALUES:
        cumulative_weights = np.cumsum(weights)
        levels = (np.arange(MAX_FITTED_VALUES) + 0.5) / MAX_FITTED_VALUES * cumulative_weights[-1]
        index, weights = np.unique(np.searchsorted(cumulative_weights, levels), return_counts=True)
        values = values[index]
    if len(values) < 3:
        return Warp(), 0.0
    weights = weights / weights.sum()

    def compute_log_likelihood(u: np.ndarray) -> np.ndarray:
        # The Jacobian is a finite difference, which keeps the likelihood of a point mass bounded.
        variance = (u - (u @ weights)[..., None]) ** 2 @ weights
        return np.log(np.maximum(np.gradient(u, axis=-1), MIN_JACOBIAN)) @ weights - np.log(variance) / 2

    centers = np.quantile(values, np.linspace(0, 1, CENTER_COUNT))
    widths = np.geomspace(np.diff(values).min(), np.ptp(values), WIDTH_COUNT)
    log_likelihood = compute_log_likelihood(np.arcsinh((values - centers[:, None, None]) / widths[:, None]))
    center_level = np.argmax(log_likelihood.max(axis=1)) / (CENTER_COUNT - 1)
    tolerance = TWO_TAILED_TOLERANCE if 0.25 < center_level < 0.75 else LOG_LIKELIHOOD_TOLERANCE
    width_index = np.flatnonzero(log_likelihood.max(axis=0) >= log_likelihood.max() - tolerance)[-1]
    center_index = np.argmax(log_likelihood[:, width_index])
    warp = Warp(float(centers[center_index]), float(widths[width_index]))
    return warp, float(log_likelihood.max() - compute_log_likelihood(values))
