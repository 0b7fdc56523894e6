"""The panel of a term whose modifier is a factor: a point and two intervals for each group."""

import textwrap
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes

from jaxvcm.design.spec import Factor, Term
from jaxvcm.options import BandType, EffectScale
from jaxvcm.plotting.figures import BLUE
from jaxvcm.records import CurveRecord
from jaxvcm.statistics.curves import compute_curve_table
from jaxvcm.statistics.main_effects import center_main_effect

BAND_STYLES: dict[BandType, tuple[float, float]] = {  # (line width, opacity)
    "simultaneous": (1.0, 0.35),
    "pointwise": (3.0, 0.5),
}
MAX_LABELED_GROUPS = 60
MAX_UNSORTED_GROUPS = 8
MAX_X_AXIS_CHARACTERS = 30  # In all labels together.
MAX_LABEL_CHARACTERS = 24
MAX_WRAPPED_GROUPS = 15
MAX_NUMERIC_TICKS = 6
INCHES_PER_GROUP = 0.15
FRAME_INCHES = 1.1  # The title, the effect's axis and its label.


@dataclass(frozen=True)
class GroupLayout:
    """Numbered groups, such as years, keep their order along the x axis. Long or many labels go on the y axis."""

    factor: Factor
    allows_labels_on_y: bool = True

    @property
    def group_count(self) -> int:
        return len(self.factor.levels)

    @property
    def is_labeled(self) -> bool:
        return self.group_count <= MAX_LABELED_GROUPS and (self.allows_labels_on_y or self.fits_on_x_axis)

    @property
    def fits_on_x_axis(self) -> bool:
        return self.is_sequence or sum(len(str(level)) + 1 for level in self.factor.levels) <= MAX_X_AXIS_CHARACTERS

    @property
    def is_sequence(self) -> bool:
        """Whether the levels are equally spaced numbers."""
        is_numeric = all(type(level) in (int, float) for level in self.factor.levels)
        return is_numeric and len(set(np.diff(np.array(self.factor.levels, float)).round(9))) == 1

    @property
    def is_sorted(self) -> bool:
        return not self.is_labeled or (self.group_count > MAX_UNSORTED_GROUPS and not self.is_sequence)

    @property
    def is_horizontal(self) -> bool:
        """Whether the effect is on the x axis."""
        return self.is_labeled and not self.fits_on_x_axis

    @property
    def min_height(self) -> float:
        """The height of the panel in inches at which the labels do not overlap."""
        if not self.is_horizontal:
            return 0.0
        line_count = max(label.count("\n") + 1 for label in self.format_labels())
        return FRAME_INCHES + INCHES_PER_GROUP * self.group_count * line_count

    def format_labels(self) -> list[str]:
        """Wrap long labels. Among many groups, omit their middle instead, if they remain distinct."""
        labels = list(map(str, self.factor.levels))
        half = MAX_LABEL_CHARACTERS // 2
        elided = [label if len(label) <= 2 * half else f"{label[:half]}…{label[1 - half :]}" for label in labels]
        if self.group_count > MAX_WRAPPED_GROUPS and len(set(elided)) == len(labels):
            return elided
        return [textwrap.fill(label, MAX_LABEL_CHARACTERS) for label in labels]


def draw_groups(
    record: CurveRecord, term: Term, layout: GroupLayout, ax: Axes, prob: float, scale: EffectScale
) -> np.ndarray:
    """Return the bounds of the intervals, which the effect's axis must show."""
    record = center_main_effect(record, term)
    positions = term.basis.build_grid()
    tables = {band: compute_curve_table(record, term, positions, prob, band, scale) for band in BAND_STYLES}
    estimate = tables["pointwise"][0]
    order = np.argsort(-estimate if layout.is_horizontal else estimate) if layout.is_sorted else positions
    draw_intervals = ax.hlines if layout.is_horizontal else ax.vlines
    for band, (line_width, opacity) in BAND_STYLES.items():
        _, _, lower, upper = tables[band][:, order]
        line_width *= min(1, MAX_LABELED_GROUPS / layout.group_count)
        label = f"{100 * prob:g}% {band}"
        draw_intervals(positions, lower, upper, color=BLUE, alpha=opacity, linewidth=line_width, label=label)
    points = (estimate[order], positions) if layout.is_horizontal else (positions, estimate[order])
    ax.plot(*points, "o", color=BLUE, markersize=4 if layout.is_labeled else 1.5, label="estimate")
    _label_groups(ax, layout, order)
    return tables["simultaneous"][2:].ravel()


def _label_groups(ax: Axes, layout: GroupLayout, order: np.ndarray) -> None:
    name = layout.factor.name
    if not layout.is_labeled:
        ax.set_xlabel(f"{name} ({layout.group_count:,} groups, in order of estimate)")
        ax.set_xticks([])
        return
    labels = np.array(layout.format_labels())[order]
    positions = np.arange(len(labels))
    if layout.is_horizontal:
        ax.set_yticks(positions, labels, fontsize="small", parse_math=False)
        ax.tick_params(axis="y", length=0)
        ax.set_ylim(len(labels) - 0.5, -0.5)
        ax.set_title(f"By {name}", fontsize="medium")
        ax.grid(axis="y", linewidth=0.3, alpha=0.5)
        return
    stride = -(-len(labels) // MAX_NUMERIC_TICKS) if layout.is_sequence else 1
    ax.set_xticks(positions[::stride], labels[::stride], parse_math=False)
    ax.set_xlim(-0.5, len(labels) - 0.5)
    ax.set_xlabel(name)
