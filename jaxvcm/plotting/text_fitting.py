"""Wrapping labels and thinning ticks, so that they fit their panel at its final size."""

import re
import textwrap
from itertools import pairwise

import numpy as np
from matplotlib.axes import Axes
from matplotlib.text import Text
from matplotlib.ticker import AutoLocator

PREFERRED_BREAK = re.compile(r" (?=vs\. |\([^()]*\)$)")
MAX_LINE_COUNT = 4
OVERHANG = 1.1  # The length that a y label may have, relative to its axis.
MIN_TICK_GAP_POINTS = 5
POINTS_PER_INCH = 72


def fit_text(axes: np.ndarray) -> None:
    if not any(panel.get_xlabel() for panel in axes):  # A grid with shared labels, whose layout is slow.
        return
    figure = axes[0].get_figure(root=True)
    labels = [text for panel in axes for text in (panel.xaxis.label, panel.yaxis.label, panel.title)]
    originals = [text.get_text() for text in labels]
    for _ in range(2):  # Wrapped labels take space from the panels.
        if (engine := figure.get_layout_engine()) is not None:
            engine.execute(figure)
        for text, original in zip(labels, originals):
            text.set_text(original)
        for panel in axes:
            wrap_text(panel.xaxis.label, panel.bbox.width)
            wrap_text(panel.title, panel.bbox.width)
            wrap_text(panel.yaxis.label, OVERHANG * panel.bbox.height)
        if [text.get_text() for text in labels] == originals:
            break
    for panel in axes:
        _thin_x_ticks(panel)


def wrap_text(text: Text, max_length: float) -> None:
    """Break `text` before "vs." or a final parenthesis, and then at spaces, until it is at most `max_length` pixels."""
    if _measure_length(text) <= max_length:
        return
    paragraphs = PREFERRED_BREAK.sub("\n", text.get_text()).split("\n")
    text.set_text("\n".join(paragraphs))
    while _measure_length(text) > max_length and (width := max(map(len, text.get_text().split("\n"))) - 1):
        lines = [line for each in paragraphs for line in textwrap.wrap(each, width, break_long_words=False)]
        if len(lines) > MAX_LINE_COUNT or max(map(len, lines)) > width:
            return
        text.set_text("\n".join(lines))


def _measure_length(text: Text) -> float:
    extent = text.get_window_extent()
    return float(extent.height if text.get_rotation() == 90 else extent.width)


def _thin_x_ticks(ax: Axes) -> None:
    """Request fewer automatic ticks, or remove some of a warped axis, until their labels are apart."""
    locator = ax.xaxis.get_major_locator()
    min_gap = MIN_TICK_GAP_POINTS * ax.figure.dpi / POINTS_PER_INCH
    if ax.get_xscale() == "function":
        _remove_overlapping_x_ticks(ax, min_gap)
    if not isinstance(locator, AutoLocator):
        return
    for bin_count in range(len(ax.get_xticks()) - 2, 1, -1):
        extents = [label.get_window_extent() for label in ax.get_xticklabels()]
        if all(right.x0 - left.x1 >= min_gap for left, right in pairwise(extents)):
            return
        locator.set_params(nbins=bin_count)


def _remove_overlapping_x_ticks(ax: Axes, min_gap: float) -> None:
    labels: dict[float, str] = {}
    previous_end = -np.inf
    for tick, label in zip(ax.get_xticks(), ax.get_xticklabels()):
        if (extent := label.get_window_extent()).x0 - previous_end >= min_gap:
            labels[tick] = label.get_text()
            previous_end = extent.x1
    if len(labels) < len(ax.xaxis.get_majorticklocs()) and labels:
        ax.set_xticks(list(labels), list(labels.values()))
