"""The axis of an effect: its scale, limits and label."""

from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis

from jaxvcm.options import EffectScale

MARGIN = 0.05
MAX_NULL_DISTANCE = 1.0  # In ranges of the values. A more distant line of no effect would flatten the curve.
MAX_FULLY_LABELED_DECADES = 0.7
MAX_MANTISSA_LABELED_DECADES = 2.5
MAX_LOG_RATIO = 100


def configure_effect_axis(
    ax: Axes,
    values: np.ndarray,
    label: str,
    scale: EffectScale,
    *,
    is_horizontal: bool = False,
    reserved_fraction: float = 0.0,
) -> None:
    """Show all finite `values`, and leave the lowest `reserved_fraction` of the axis empty for a histogram."""
    axis = ax.xaxis if is_horizontal else ax.yaxis
    axis.set_label_text(label)
    is_ratio = scale == "ratio"
    if is_ratio:
        (ax.set_xscale if is_horizontal else ax.set_yscale)("log")
        axis.set_major_formatter(partial(_format_ratio_tick, axis))
        axis.set_minor_formatter(partial(_format_ratio_tick, axis))
        values = np.log(values[values > 0]).clip(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    values = values[np.isfinite(values)]
    lower, upper = (values.min(), values.max()) if len(values) else (0.0, 0.0)
    if max(lower, -upper) <= MAX_NULL_DISTANCE * (upper - lower) or np.isclose(lower, upper, rtol=1e-6, atol=0):
        lower, upper = min(lower, 0), max(upper, 0)
    margin = MARGIN * ((upper - lower) or 1)
    limits = np.array([lower - margin, upper + margin])
    limits[0] -= np.ptp(limits) * reserved_fraction / (1 - reserved_fraction)
    (ax.set_xlim if is_horizontal else ax.set_ylim)(*(np.exp(limits) if is_ratio else limits))


def _format_ratio_tick(axis: Axis, value: float, tick_index: int | None) -> str:
    """Label every tick of a short axis, 1, 2 and 5 times a power of ten on a longer one, and then only the powers."""
    decade_count = np.ptp(np.log10(axis.get_view_interval()))
    mantissas = "125" if decade_count < MAX_MANTISSA_LABELED_DECADES else "1"
    return f"{value:g}" if decade_count < MAX_FULLY_LABELED_DECADES or f"{value:e}"[0] in mantissas else ""
