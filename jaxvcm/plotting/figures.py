"""Axes, colors and fonts that all figures share."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib import dates, font_manager
from matplotlib import pyplot as plt
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.layout_engine import ConstrainedLayoutEngine

from jaxvcm.design.spec import Factor
from jaxvcm.errors import DataError
from jaxvcm.plotting.text_fitting import POINTS_PER_INCH, fit_text

type AxesArgument = Axes | Sequence[Axes] | np.ndarray | None

BLUE = "#1f5fa8"
ORANGE = "#d1600a"
GRAY = "#6b6b6b"
# In inches. Two panels span a journal's page, and a single one is still legible when reduced to a column.
SINGLE_PANEL_SIZE = (4.6, 3.2)
PANEL_SIZE = (3.6, 2.8)
LEGEND_HEIGHT = 0.3
PADDING = 0.07
MAX_FIGURE_LEGEND_WIDTH = 0.97  # Relative to that of the figure.
MAX_PANEL_LEGEND_WIDTH = 1.2  # Relative to that of the panel; it can extend over the y label.
LEGEND_SPACING = {"columnspacing": 1.0, "handlelength": 1.5, "labelspacing": 0.3}
MAX_TWO_COLUMN_PANELS = 6
MIN_DATE_TICKS = 3  # With these two, AutoDateLocator has an interval for every range.
MAX_DATE_TICKS = 8
JAPANESE_FONT_PATH_KEYWORDS = ("cjk", "jp", "ipa", "gothic", "hiragino", "meiryo")
JAPANESE_FONTS = (
    "Noto Sans CJK JP",
    "Noto Sans JP",
    "Hiragino Sans",
    "Yu Gothic",
    "Meiryo",
    "IPAexGothic",
    "IPAPGothic",
    "IPAGothic",
    "TakaoPGothic",
    "VL PGothic",
    "Source Han Sans JP",
    "MS Gothic",
)


@cache
def find_japanese_fonts() -> list[str]:
    """Return the first installed font of `JAPANESE_FONTS` in a list, which is empty if there is none."""
    manager = font_manager.fontManager
    # Matplotlib never refreshes its font cache, so the cache lacks fonts installed after its first run.
    for path in set(font_manager.findSystemFonts()) - {font.fname for font in manager.ttflist}:
        if any(keyword in path.lower() for keyword in JAPANESE_FONT_PATH_KEYWORDS):
            manager.addfont(path)
    return [name for name in JAPANESE_FONTS if name in manager.get_font_names()][:1]


@contextmanager
def open_panels(
    panel_count: int,
    ax: AxesArgument = None,
    column_count: int | None = None,
    panel_size: tuple[float, float] = PANEL_SIZE,
    sharey: bool = False,
    min_heights: Sequence[float] = (),
) -> Iterator[np.ndarray]:
    """Yield a (panel_count,) array of axes, new or from `ax`, with mathtext off and a Japanese fallback font.

    `min_heights` has a height in inches for each panel. Labels and titles are wrapped to fit when the block ends.
    """
    # Start the backend first: Jupyter's turns on interactive mode, which leaving rc_context would turn off again.
    plt.draw_if_interactive()
    fonts = [*mpl.rcParams["font.family"], *find_japanese_fonts()]
    with mpl.rc_context(
        {"font.family": fonts, "text.parse_math": False, "legend.frameon": False, "legend.fontsize": "small"}
    ):
        if ax is None:
            axes = _create_axes(panel_count, column_count, panel_size, sharey, min_heights)
        else:
            axes = np.ravel(np.array(ax, dtype=object))
            if len(axes) != panel_count:
                raise DataError(
                    f"This figure has {panel_count} panels, but ax has {len(axes)}. "
                    f"Name one term, or pass {panel_count}."
                )
        yield axes
        for panel in axes:
            panel.spines[["top", "right"]].set_visible(False)
            panel.tick_params(labelfontfamily=fonts)
            for text in (panel.xaxis.label, panel.yaxis.label, panel.title):
                text.set(fontfamily=fonts, parse_math=False)
        fit_text(axes)


def _create_axes(
    panel_count: int,
    column_count: int | None,
    panel_size: tuple[float, float],
    sharey: bool,
    min_heights: Sequence[float],
) -> np.ndarray:
    column_count = min(column_count or (2 if panel_count <= MAX_TWO_COLUMN_PANELS else 3), panel_count)
    row_count = math.ceil(panel_count / column_count)
    width, height = SINGLE_PANEL_SIZE if panel_count == 1 else panel_size
    row_heights = [
        max([height, *min_heights[start : start + column_count]]) for start in range(0, panel_count, column_count)
    ]
    _, grid = plt.subplots(
        row_count,
        column_count,
        figsize=(width * column_count, sum(row_heights) + LEGEND_HEIGHT),
        height_ratios=row_heights,
        layout=ConstrainedLayoutEngine(w_pad=PADDING, h_pad=PADDING),
        squeeze=False,
        sharey=sharey,
    )
    axes = grid.ravel()
    for unused in axes[panel_count:]:
        unused.remove()
    return axes[:panel_count]


def add_legend(axes: np.ndarray, *, is_outside: bool) -> None:
    """Add one legend for all of `axes`, in as few rows as fit: above the figure, or else above the first panel."""
    handles: dict[str, Artist] = {}
    for panel in axes:
        for handle, label in zip(*panel.get_legend_handles_labels()):
            handles.setdefault(label, handle)
    if not handles:
        return
    panel = axes[0]
    parent = panel.figure if is_outside else panel
    style: dict[str, Any] = {"loc": "outside upper center"}
    if not is_outside:
        style = {"loc": "lower right", "bbox_to_anchor": (1, 1), "fontsize": "x-small", "borderaxespad": 0}
    max_width = parent.bbox.width * (MAX_FIGURE_LEGEND_WIDTH if is_outside else MAX_PANEL_LEGEND_WIDTH)
    for column_count in dict.fromkeys(math.ceil(len(handles) / row_count) for row_count in range(1, len(handles) + 1)):
        legend = parent.legend(handles.values(), handles, ncols=column_count, **LEGEND_SPACING, **style)
        extent = legend.get_window_extent()
        if column_count == 1 or extent.width <= max_width:
            break
        legend.remove()
    if not is_outside:
        title = panel.title
        pad = POINTS_PER_INCH * extent.height / panel.figure.dpi + title.get_fontsize() / 2
        panel.set_title(title.get_text(), fontsize=title.get_fontsize(), color=title.get_color(), pad=pad)


def draw_reference_line(ax: Axes, value: float, *, is_vertical: bool = False) -> None:
    (ax.axvline if is_vertical else ax.axhline)(value, color=GRAY, linewidth=0.7, linestyle=":")


def configure_x_axis(ax: Axes, factor: Factor) -> None:
    configure_axis(ax.xaxis, factor)


def configure_axis(axis: Axis, factor: Factor) -> None:
    axis.set_label_text(f"{factor.name} (days)" if factor.kind == "duration" else factor.name)
    if factor.kind == "date":
        locator = dates.AutoDateLocator(minticks=MIN_DATE_TICKS, maxticks=MAX_DATE_TICKS)
        axis.set_major_locator(locator)
        axis.set_major_formatter(dates.ConciseDateFormatter(locator))


def to_axis_values(factor: Factor, values: np.ndarray) -> np.ndarray:
    """Convert a modifier's internal values to x coordinates: dates in local time, and durations in days."""
    if factor.kind != "date":
        return values
    return pd.DatetimeIndex(factor.decode_values(values)).tz_localize(None).to_numpy()
