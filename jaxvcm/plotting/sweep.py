"""Figures of a sweep."""

import math
from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from jaxvcm.design.spec import Term
from jaxvcm.errors import DataError
from jaxvcm.options import CriterionName
from jaxvcm.plotting.curves import TrueCurve, draw_curve
from jaxvcm.plotting.figures import BLUE, GRAY, ORANGE, AxesArgument, add_legend, draw_reference_line, open_panels
from jaxvcm.plotting.group_intervals import GroupLayout, draw_groups
from jaxvcm.plotting.labels import format_effect_label, format_title
from jaxvcm.plotting.modifier_axis import build_modifier_axis
from jaxvcm.plotting.surfaces import build_surface_map, draw_estimate, select_colors
from jaxvcm.plotting.text_fitting import wrap_text
from jaxvcm.records import CurveRecord, FitRecord
from jaxvcm.statistics.class_curves import select_class, split_record
from jaxvcm.statistics.level_comparison import find_level_comparison

MAX_LINEAR_BIN_RATIO = 4  # Of the largest number of bins to the median.
LOGARITHMIC_BIN_TICKS = (1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 2000, 5000)
FAILURE_MARKER_HEIGHT = 0.03  # A fraction of the panel's height.
LINEAR_WIDTH_STANDARD_ERRORS = 4
MIN_LINEAR_WIDTH = 10.0  # On the deviance scale.
MAX_LINEAR_RANGE = 15  # In linear widths.
MAX_DEVIANCE_DECADES = 12
MAX_DEVIANCE_TICKS = 10
GRID_ASPECT_RATIO = 1.4  # Columns to rows.
MAX_GRID_COLUMNS = 5
GRID_PANEL_SIZE = (2.1, 1.6)
GRID_MAP_SIZE = (2.3, 2.0)
GRID_MAP_SIDE = 60
BAND_QUANTILES = (0.01, 0.99)
GRID_MARGIN = 0.3  # A fraction of the y range.


def plot_criterion(
    table: pd.DataFrame, criterion: CriterionName, best_bins: int | None, failed_bins: list[int], ax: AxesArgument
) -> Axes:
    """Plot the deviance column of a sweep's summary `table` against its index, the number of bins."""
    converged = table.drop(failed_bins)
    top_deviance = float((table["deviance"] + 2 * table["elpd_diff"]).dropna().iloc[0])
    with open_panels(1, ax) as (panel,):
        panel.errorbar(
            converged.index,
            converged["deviance"],
            2 * converged["se_diff"],
            label="± 1 se of the difference from the top",
            color=BLUE,
            marker="o",
            markersize=4,
            linewidth=1,
            capsize=2,
        )
        draw_reference_line(panel, top_deviance)
        if best_bins is not None:
            style = {"color": ORANGE, "markersize": 11, "markerfacecolor": "none", "markeredgewidth": 1.6}
            panel.plot(best_bins, table.loc[best_bins, "deviance"], "o", label=f"best: {best_bins} bins", **style)
        if failed_bins:
            heights = np.full(len(failed_bins), FAILURE_MARKER_HEIGHT)
            transform = panel.get_xaxis_transform()
            panel.plot(failed_bins, heights, "x", color=GRAY, transform=transform, label="failed or not converged")
        _configure_bin_axis(panel, table.index)
        panel.set_ylabel(f"{criterion.upper()} (deviance scale; lower is better)")
        linear_width = max(LINEAR_WIDTH_STANDARD_ERRORS * float(table["se_diff"].median()), MIN_LINEAR_WIDTH)
        deviance_range = float(table["deviance"].max()) - top_deviance
        if deviance_range >= MAX_LINEAR_RANGE * linear_width:
            _set_asinh_scale(panel, top_deviance, deviance_range, linear_width)
        panel.legend()
    return panel


def _configure_bin_axis(ax: Axes, bin_counts: pd.Index) -> None:
    ax.set_xlabel("Number of bins")
    if bin_counts[-1] > MAX_LINEAR_BIN_RATIO * np.median(bin_counts):
        ticks = [tick for tick in LOGARITHMIC_BIN_TICKS if bin_counts[0] <= tick <= bin_counts[-1]]
        ax.set_xscale("log")
        ax.set_xticks(ticks, map(str, ticks))
        ax.set_xticks([], minor=True)
    elif isinstance(locator := ax.xaxis.get_major_locator(), MaxNLocator):
        locator.set_params(integer=True)


def _set_asinh_scale(ax: Axes, top_deviance: float, deviance_range: float, linear_width: float) -> None:
    """Make the y axis linear near `top_deviance` and logarithmic beyond, so that outliers do not hide differences."""
    functions = (
        lambda deviance: np.arcsinh((deviance - top_deviance) / linear_width),
        lambda position: top_deviance + linear_width * np.sinh(position),
    )
    ax.set_yscale("function", functions=functions)
    ax.set_ylabel(ax.get_ylabel() + "\naxis stretched near the top fit")
    unit = 10 ** np.floor(np.log10(linear_width))
    candidates = [unit * mantissa * 10**power for power in range(MAX_DEVIANCE_DECADES) for mantissa in (2, 5, 10)]
    offsets = [0, *(offset for offset in candidates if linear_width / 2 < offset < 1.3 * deviance_range)]
    stride = 1 + len(offsets) // MAX_DEVIANCE_TICKS
    ticks = [np.round(top_deviance / unit) * unit + offset for offset in offsets[::stride]]
    ax.set_yticks(ticks, [f"{tick:,.0f}".replace("-", "\N{MINUS SIGN}") for tick in ticks])
    ax.set_ylim(top_deviance - 0.8 * linear_width, top_deviance + 1.4 * deviance_range)


def plot_grid(
    fit_records: Mapping[int, FitRecord],
    term_name: str | None,
    truth: TrueCurve | None,
    prob: float,
    best_bins: int | None,
) -> np.ndarray:
    """Draw one term's curve in a panel for each number of bins, which is the key of `fit_records`."""
    column_count = min(math.ceil(math.sqrt(GRID_ASPECT_RATIO * len(fit_records))), MAX_GRID_COLUMNS)
    if _find_class_term(next(iter(fit_records.values())), term_name)[1].is_surface:
        return _plot_map_grid(fit_records, term_name, truth, prob, best_bins, column_count)
    with open_panels(len(fit_records), column_count=column_count, panel_size=GRID_PANEL_SIZE, sharey=True) as axes:
        band_ranges = []
        for panel, (bin_count, fit_record) in zip(axes, sorted(fit_records.items())):
            record, term = _find_class_term(fit_record, term_name)
            data = None if record.design is None else record.design.data
            draw_reference_line(panel, 0)
            if term.basis.is_numeric:
                axis = build_modifier_axis(record, term, data)
                values = draw_curve(record, axis, panel, truth, prob, "link", bands=("pointwise",))
            else:
                layout = GroupLayout(record.structure.spec.factors[term.modifier], allows_labels_on_y=False)
                values = draw_groups(record, term, layout, panel, prob, "link")
            x_label = panel.get_xlabel()
            _set_grid_title(panel, bin_count, fit_record, best_bins)
            panel.set_xlabel("")
            panel.tick_params(labelsize="small")
            values = values[np.isfinite(values)]
            band_ranges.append(np.quantile(values, BAND_QUANTILES) if len(values) else np.zeros(2))
        bottom, top = np.median(band_ranges, axis=0)  # The median is robust to one fit with very wide bands.
        margin = GRID_MARGIN * (top - bottom)
        axes[0].set_ylim(bottom - margin, top + margin)
        figure = axes[0].figure
        figure.supxlabel(x_label, fontsize="medium")
        label = format_effect_label(record, term, "link")
        title = format_title(record, term, find_level_comparison(record.structure.spec, term, data))
        y_label = figure.supylabel(f"{label}\n{title}" if title else label, fontsize="medium", ma="center")
        wrap_text(y_label, figure.bbox.height)
        add_legend(axes, is_outside=True)
    return axes


def _find_class_term(record: CurveRecord, name: str | None) -> tuple[CurveRecord, Term]:
    """A grid has one curve, so `name` must select a class if several have their own."""
    record, name = select_class(record, name)
    term = record.structure.find_term(name)
    views = split_record(record)
    if len(views) > 1:
        raise DataError(f"Each class has this curve. Name one, as in {next(iter(views)) + term.name!r}.")
    return next(iter(views.values())), term


def _set_grid_title(ax: Axes, bin_count: int, record: FitRecord, best_bins: int | None) -> None:
    if bin_count == best_bins:
        ax.set_title(f"L = {bin_count} (best)", fontsize="medium", color=ORANGE)
    else:
        note = "" if record.convergence.is_converged else " (not converged)"
        ax.set_title(f"L = {bin_count}{note}", fontsize="medium", color="black")


def _plot_map_grid(
    fit_records: Mapping[int, FitRecord],
    term_name: str | None,
    truth: TrueCurve | None,
    prob: float,
    best_bins: int | None,
    column_count: int,
) -> np.ndarray:
    """Draw a surface's estimate for each number of bins, on one color scale."""
    maps = {}
    for bin_count, fit_record in sorted(fit_records.items()):
        record, term = _find_class_term(fit_record, term_name)
        data = None if record.design is None else record.design.data
        maps[bin_count] = build_surface_map(record, term, data, prob, "link", GRID_MAP_SIDE)
    estimates = np.array([surface.table[0] for surface in maps.values()])
    colors = select_colors(estimates, "link")
    with open_panels(len(maps), column_count=column_count, panel_size=GRID_MAP_SIZE, sharey=True) as axes:
        for panel, (bin_count, surface) in zip(axes, maps.items()):
            mesh = draw_estimate(panel, surface, colors, truth)
            _set_grid_title(panel, bin_count, fit_records[bin_count], best_bins)
            panel.set(xlabel="", ylabel="")
            panel.tick_params(labelsize="small")
            if isinstance(locator := panel.xaxis.get_major_locator(), MaxNLocator):
                locator.set_params(nbins=3)
        figure = axes[0].figure
        figure.supxlabel(surface.axes[0].format_label(), fontsize="medium")
        figure.supylabel(surface.axes[1].format_label(), fontsize="medium")
        colorbar = figure.colorbar(mesh, ax=list(axes), extend="both", label=format_effect_label(record, term, "link"))
        wrap_text(colorbar.ax.yaxis.label, figure.bbox.height)
        add_legend(axes, is_outside=True)
    return axes
