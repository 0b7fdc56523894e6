"""The x axis of a term with a numeric modifier: its limits, its scale, and where rows support the curve."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from jaxvcm.design.data.observations import Observations
from jaxvcm.design.spec import Factor, Term
from jaxvcm.plotting.figures import configure_axis, to_axis_values
from jaxvcm.plotting.support import MIN_GAP_FRACTION, find_supported_intervals, intersect_intervals
from jaxvcm.plotting.warped_axis import needs_warped_axis, set_warped_axis
from jaxvcm.records import CurveRecord
from jaxvcm.statistics.level_comparison import LevelComparison, find_level_comparison

# Fractions of the axis.
MAX_TAIL_FRACTION = 0.15  # A longer unsupported tail is cut off, and a shorter one is faded.
MIN_FADED_TAIL_FRACTION = 0.04
SUPPORT_PADDING = 0.01
MIN_EVEN_FRACTION = 0.25  # For any half of the curve.
MARGIN = 0.03
ROUNDING_TOLERANCE = 1e-9


@dataclass(frozen=True, eq=False, kw_only=True)
class ModifierAxis:
    """The two `limits`, and `supported_intervals` of shape `(intervals, 2)`, are encoded values of the modifier.

    `data` is None without the training rows. `row_counts` has shape `(rows,)`.
    """

    term: Term
    factor: Factor
    is_warped: bool
    limits: np.ndarray
    supported_intervals: np.ndarray
    data: Observations | None
    row_counts: np.ndarray
    comparison: LevelComparison | None

    def get_coordinates(self) -> tuple[np.ndarray, np.ndarray]:
        """Return values of the modifier and their positions on the axis, between which it is linear."""
        edges = np.array(self.term.basis.edges)
        if self.is_warped:
            return edges, np.array(self.term.basis.get_positions())
        return edges[[0, -1]], edges[[0, -1]]

    def build_grid(self, point_count: int) -> np.ndarray:
        """Return values that are equally spaced on the axis, from limit to limit."""
        nodes, positions = self.get_coordinates()
        bounds = np.interp(self.limits, nodes, positions)
        return np.interp(np.linspace(*bounds, point_count), positions, nodes).clip(*self.limits)

    def format_label(self) -> str:
        """Return the modifier's name, with a note of a nonlinear scale and of any rows beyond the limits."""
        notes = ["days"] if self.factor.kind == "duration" else []
        if self.is_warped:
            notes.append("nonlinear axis")
        if self.data is not None:
            z = self.data.values[self.term.modifier]
            if hidden_count := round(self.row_counts[(z < self.limits[0]) | (z > self.limits[1])].sum()):
                notes.append(f"{hidden_count:,} {'row' if hidden_count == 1 else 'rows'} beyond the axis")
        return f"{self.factor.name} ({'; '.join(notes)})" if notes else self.factor.name

    def configure(self, ax: Axes, direction: Literal["x", "y"] = "x") -> None:
        """Set the label, scale and limits of one axis of `ax`, after the curve is drawn."""
        axis = ax.xaxis if direction == "x" else ax.yaxis
        configure_axis(axis, self.factor)
        axis.set_label_text(self.format_label())
        if self.is_warped:
            set_warped_axis(ax, self.term, self.limits, direction)
        else:
            margins = MARGIN * np.ptp(self.limits) * np.array([-1, 1])
            ax.set(**{f"{direction}lim": tuple(to_axis_values(self.factor, self.limits + margins))})
        if self.data is not None and isinstance(locator := axis.get_major_locator(), MaxNLocator):
            locator.set_params(integer=bool(np.all(self.data.values[self.term.modifier] % 1 == 0)))


def build_modifier_axis(record: CurveRecord, term: Term, data: Observations | None) -> ModifierAxis:
    """Without `data`, the axis spans the term's edges, and only the gaps that its basis knows are unsupported."""
    spec = record.structure.spec
    edges = np.array(term.basis.edges)
    gap_bins = np.array(term.basis.get_gap_bins(), int)
    axis = ModifierAxis(
        term=term,
        factor=spec.factors[term.modifier],
        is_warped=needs_warped_axis(term, spec.factors[term.modifier], edges[[0, -1]]),
        limits=edges[[0, -1]],
        supported_intervals=np.column_stack([edges[np.append(0, gap_bins + 1)], edges[np.append(gap_bins, -1)]]),
        data=data,
        row_counts=np.zeros(0) if data is None else np.broadcast_to(record.errors.get_row_counts(data), len(data)),
        comparison=find_level_comparison(spec, term, data),
    )
    if data is None:
        return axis
    fitted_axis = _fit_to_rows(axis, data)
    if axis.is_warped and not needs_warped_axis(term, axis.factor, fitted_axis.limits, MIN_EVEN_FRACTION):
        return _fit_to_rows(replace(axis, is_warped=False), data)  # Only outliers made the rows uneven.
    return fitted_axis


def _fit_to_rows(axis: ModifierAxis, data: Observations) -> ModifierAxis:
    """Set the limits from all rows. A comparison is supported only where both of its groups have rows."""
    nodes, positions = axis.get_coordinates()
    row_positions = np.interp(data.values[axis.term.modifier], nodes, positions)
    intervals = find_supported_intervals(row_positions, axis.row_counts)
    limits = _extend_ends(intervals, positions[[0, -1]], MAX_TAIL_FRACTION)[[0, -1], [0, 1]]
    if limits[0] == limits[1]:
        limits = positions[[0, -1]]
    intervals = _pad_intervals(intervals, limits)
    if axis.is_warped:  # The axis shortens a long gap, as that before a code of 999.
        gap_bins = np.array(axis.term.basis.get_gap_bins(), int)
        gap_bins = gap_bins[np.diff(nodes)[gap_bins] > MIN_GAP_FRACTION * np.ptp(nodes)]
        starts, ends = np.append(-np.inf, positions[gap_bins + 1]), np.append(positions[gap_bins], np.inf)
        padding = min(SUPPORT_PADDING * np.ptp(limits), np.diff(positions)[gap_bins].min(initial=np.inf) / 4)
        intervals = intersect_intervals(intervals, np.column_stack([starts - padding, ends + padding]))
    if axis.comparison is not None:
        for value in axis.comparison.get_values():
            if (is_level := data.values[axis.comparison.source] == value).any():
                level_intervals = find_supported_intervals(row_positions[is_level], axis.row_counts[is_level])
                intervals = intersect_intervals(intervals, _pad_intervals(level_intervals, limits))
    limits = limits + ROUNDING_TOLERANCE * np.ptp(limits) * np.array([-1, 1])
    return replace(
        axis, limits=np.interp(limits, positions, nodes), supported_intervals=np.interp(intervals, positions, nodes)
    )


def _pad_intervals(intervals: np.ndarray, limits: np.ndarray) -> np.ndarray:
    padding = SUPPORT_PADDING * np.ptp(limits) * np.array([-1, 1])
    return _extend_ends(intervals, limits, MIN_FADED_TAIL_FRACTION) + padding


def _extend_ends(intervals: np.ndarray, limits: np.ndarray, max_fraction: float) -> np.ndarray:
    """Move each outer end of `intervals` to its limit, if that is within `max_fraction` of their span."""
    ends = intervals[[0, -1], [0, 1]]
    extended = intervals.copy()
    extended[[0, -1], [0, 1]] = np.where(np.abs(limits - ends) <= max_fraction * np.ptp(ends), limits, ends)
    return extended
