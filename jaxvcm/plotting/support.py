"""The intervals of a modifier that hold enough rows for a curve to be read there.

Intervals are arrays of shape `(intervals, 2)`, sorted and disjoint.
"""

import numpy as np

WINDOW_FRACTION = 0.1  # Of the range of the supported values.
MIN_WINDOW_SHARE = 0.004  # Of the rows. Uniform values have 0.1.
MIN_WINDOW_ROWS = 3
MAX_WINDOW_SHARE = 0.01  # Takes precedence over MIN_WINDOW_ROWS in a small sample.
PASS_COUNT = 3
MIN_GAP_FRACTION = 0.15
MIN_GAP_SPACINGS = 4  # In median spacings, so that a modifier with few values has no gaps between them.


def find_supported_intervals(values: np.ndarray, row_counts: np.ndarray) -> np.ndarray:
    """Return the intervals that remain without sparse tails and gaps. Both arguments have shape `(rows,)`."""
    distinct_values, inverse = np.unique(values, return_inverse=True)
    cumulative_counts = np.append(0, np.cumsum(np.bincount(inverse, row_counts)))
    total = cumulative_counts[-1]
    min_count = np.clip(MIN_WINDOW_ROWS, MIN_WINDOW_SHARE * total, MAX_WINDOW_SHARE * total)
    supported = distinct_values
    for _ in range(PASS_COUNT):  # An outlier widens the window of the first pass.
        half_width = WINDOW_FRACTION * np.ptp(supported) / 2
        window_counts = cumulative_counts[np.searchsorted(distinct_values, supported + half_width, "right")]
        window_counts -= cumulative_counts[np.searchsorted(distinct_values, supported - half_width)]
        if np.count_nonzero(window_counts >= min_count) > 1:
            supported = supported[window_counts >= min_count]
    spacings = np.diff(supported)
    median_spacing = np.median(spacings) if len(spacings) else 0.0
    is_gap = spacings > max(MIN_GAP_FRACTION * np.ptp(supported), MIN_GAP_SPACINGS * median_spacing)
    return np.column_stack([supported[np.append(True, is_gap)], supported[np.append(is_gap, True)]])


def intersect_intervals(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    lower = np.maximum.outer(first[:, 0], second[:, 0]).ravel()
    upper = np.minimum.outer(first[:, 1], second[:, 1]).ravel()
    return np.column_stack([lower, upper])[lower <= upper]


def is_inside(values: np.ndarray, intervals: np.ndarray) -> np.ndarray:
    return ((values[:, None] >= intervals[:, 0]) & (values[:, None] <= intervals[:, 1])).any(axis=1)
