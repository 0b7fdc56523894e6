"""The modifier's histogram, in a strip below a curve. Two compared groups of rows are drawn back to back."""

import numpy as np
from matplotlib.axes import Axes

from jaxvcm.plotting.figures import GRAY, ORANGE, to_axis_values
from jaxvcm.plotting.modifier_axis import ModifierAxis

STRIP_HEIGHT = 0.16  # A fraction of the panel's height.
SINGLE_BAR_HEIGHT = 0.7  # A fraction of the strip, as are the next two.
SPLIT_BAR_HEIGHT = 0.45
MIN_BAR_HEIGHT = 0.04  # So that a bin with few rows differs from an empty one.
MIN_BIN_COUNT = 10
MAX_BIN_COUNT = 40
BINS_PER_ROOT_ROW = 1.5
MAX_DISCRETE_VALUES = 5000
COMMON_SHARE = 0.9  # Of the rows. The others may lie between the values of a grid.
MIN_COMMON_VALUES = 5
MAX_ISOLATED_VALUES = 12
DAYS_PER_WEEK = 7
MAX_DAILY_BIN_WIDTH = 2


def draw_histogram(ax: Axes, axis: ModifierAxis, labels: list[str]) -> None:
    """Draw it at the bottom of `ax`. `labels` name the groups of `axis.comparison`; each has its own vertical scale."""
    assert axis.data is not None
    z = axis.data.values[axis.term.modifier]
    spacing = _find_spacing(z)
    edges = _build_edges(axis, spacing, len(z))
    x = to_axis_values(axis.factor, edges)

    def draw_bars(rows: np.ndarray | slice, baseline: float, height: float, color: str, label: str | None) -> None:
        counts = count_rows(z[rows], axis.row_counts[rows], edges, spacing)
        counts = counts if axis.is_warped else counts / np.diff(edges)
        heights = np.where(counts > 0, np.maximum(abs(height) * counts / (counts.max() or 1), MIN_BAR_HEIGHT), 0)
        tops = STRIP_HEIGHT * (baseline + np.sign(height) * np.append(heights, 0))
        style = {"step": "post", "color": color, "alpha": 0.45, "linewidth": 0, "label": label}
        ax.fill_between(x, STRIP_HEIGHT * baseline, tops, transform=ax.get_xaxis_transform(), **style)  # type: ignore[arg-type]

    comparison = axis.comparison
    if comparison is None:
        draw_bars(slice(None), 0, SINGLE_BAR_HEIGHT, GRAY, None)
        return
    values = axis.data.values[comparison.source]
    if comparison.reference is None:
        draw_bars(values == comparison.value, 0, SINGLE_BAR_HEIGHT, ORANGE, labels[0])
        return
    draw_bars(values == comparison.value, 0.5, SPLIT_BAR_HEIGHT, ORANGE, labels[0])
    draw_bars(values == comparison.reference, 0.5, -SPLIT_BAR_HEIGHT, GRAY, labels[1])


def count_rows(z: np.ndarray, row_counts: np.ndarray, edges: np.ndarray, spacing: float) -> np.ndarray:
    """Return each bin's count, with each row spread evenly over a cell of width `spacing` around its value.

    Otherwise bins would alternate between holding k and k + 1 of the values of a grid.
    """
    if not spacing:
        return np.histogram(z, edges, weights=row_counts)[0]
    values, inverse = np.unique(z, return_inverse=True)
    shares_below = np.clip((edges[:, None] - values) / spacing + 0.5, 0, 1)
    return np.diff(shares_below, axis=0).round(9) @ np.bincount(inverse, row_counts)


def _find_spacing(z: np.ndarray) -> float:
    """Return the typical distance between adjacent common values, or 0 if they are continuous, or few and uneven."""
    values, counts = np.unique(z, return_counts=True)
    if len(values) < 2 or len(values) > MAX_DISCRETE_VALUES:
        return 0.0
    if len(values) <= MAX_ISOLATED_VALUES and np.ptp(np.diff(values)) > np.diff(values).min():
        return 0.0
    order = np.argsort(-counts, kind="stable")
    common_count = max(MIN_COMMON_VALUES, np.searchsorted(np.cumsum(counts[order]), COMMON_SHARE * len(z)) + 1)
    return float(np.quantile(np.diff(np.sort(values[order[:common_count]])), 0.5, method="lower"))


def _build_edges(axis: ModifierAxis, spacing: float, row_count: int) -> np.ndarray:
    bin_count = int(np.clip(BINS_PER_ROOT_ROW * np.sqrt(row_count), MIN_BIN_COUNT, MAX_BIN_COUNT))
    edges = axis.build_grid(bin_count + 1)
    lower, upper = edges[0] - spacing / 2, edges[-1] + spacing / 2
    width = np.ptp(edges) / bin_count
    if axis.is_warped:
        return np.concatenate([[lower], edges[1:-1], [upper]])
    if axis.factor.kind == "date" and spacing < DAYS_PER_WEEK and width > MAX_DAILY_BIN_WIDTH:
        # Whole weeks hold equal numbers of working days.
        width = DAYS_PER_WEEK * np.ceil(width / DAYS_PER_WEEK)
        return np.append(np.arange(lower, upper - width / 2, width), upper)
    return np.linspace(lower, upper, bin_count + 1)
