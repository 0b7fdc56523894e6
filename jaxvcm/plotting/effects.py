"""The figure of a marginal effect along another column."""

from collections.abc import Sequence
from itertools import product
from typing import cast

import numpy as np
from matplotlib.axes import Axes

from jaxvcm.design.data.frames import Table
from jaxvcm.design.spec import Factor
from jaxvcm.design.structure import ModelStructure
from jaxvcm.options import GroupPolicy, MarginalEffectScale
from jaxvcm.plotting.effect_axis import configure_effect_axis
from jaxvcm.plotting.effect_grid import EffectGrid, build_effect_grid
from jaxvcm.plotting.figures import (
    BLUE,
    GRAY,
    AxesArgument,
    configure_x_axis,
    open_panels,
    to_axis_values,
)
from jaxvcm.plotting.modifier_axis import MARGIN
from jaxvcm.records import CurveRecord
from jaxvcm.statistics.effects import compute_effect_table, get_effect_classes
from jaxvcm.statistics.retransformation import find_log_outcome

BAND_OPACITY = 0.27
MAX_HORIZONTAL_LABEL_CHARACTERS = 30
MAX_LABELED_LEVELS = 40
MAX_TICK_INTERVALS = 5
RUG_QUANTILE_COUNT = 100


def plot_effect(
    record: CurveRecord,
    name: str,
    along: str | None,
    values: Sequence[object] | None,
    data: Table | None,
    scale: MarginalEffectScale,
    prob: float,
    groups: GroupPolicy,
    ax: AxesArgument,
) -> Axes | np.ndarray:
    """Draw a panel for each pair of values that is compared, and each class of the outcome."""
    grid = build_effect_grid(record, name, along, data, groups)
    at = {grid.factor.name: grid.factor.decode_values(grid.points)}
    query, table = compute_effect_table(record, name, at, values, data, scale, prob, groups)
    tables = table.reshape(len(table), len(grid.points), -1).transpose(2, 0, 1)
    outcome_name = record.structure.describe_outcome()
    class_notes = [f"\n{outcome_name} = {label}" for label in get_effect_classes(record, scale)] or [""]
    label = f"{_describe_effect(record.structure, scale)}, with {100 * prob:g}% intervals"
    with open_panels(len(tables), ax, sharey=True) as axes:
        for panel, panel_table, (value_pair, note) in zip(axes, tables, product(query.value_pairs, class_notes)):
            draw = _draw_levels if grid.factor.is_categorical else _draw_curve
            draw(panel, grid, panel_table)
            panel.set_title(_describe_change(query.variable.factor, value_pair) + note, fontsize="medium")
            is_labeled = ax is not None or panel.get_subplotspec().is_first_col()
            configure_effect_axis(panel, table[2:].ravel(), label * is_labeled, "ratio" if scale == "ratio" else "link")
    return cast(Axes, axes[0]) if len(axes) == 1 else axes


def _draw_curve(ax: Axes, grid: EffectGrid, table: np.ndarray) -> None:
    """Leave the gaps in the data blank, and mark the percentiles of the rows on the x axis."""
    estimate, _, lower, upper = np.insert(table, grid.gap_indices, np.nan, axis=1)
    x = to_axis_values(grid.factor, np.insert(grid.points, grid.gap_indices, grid.points[grid.gap_indices]))
    configure_x_axis(ax, grid.factor)
    ax.fill_between(x, lower, upper, color=BLUE, alpha=BAND_OPACITY, linewidth=0)
    ax.plot(x, estimate, color=BLUE, linewidth=1.6)
    is_drawn = np.pad(np.isfinite(estimate), 1)
    is_isolated = is_drawn[1:-1] & ~is_drawn[:-2] & ~is_drawn[2:]
    if is_isolated.any():
        _draw_intervals(ax, x[is_isolated], estimate[is_isolated], lower[is_isolated], upper[is_isolated])
    if grid.warped_axis is not None:
        grid.warped_axis.configure(ax)
        if is_isolated[[0, -1]].any():  # The spine would hide the interval of a point at the limit.
            transform = ax.xaxis.get_transform()
            limits = transform.transform(np.array(ax.get_xlim()))
            ax.set_xlim(*transform.inverted().transform(limits + MARGIN * np.ptp(limits) * np.array([-1, 1])))
    elif grid.factor.kind != "date":
        ax.locator_params(axis="x", nbins=MAX_TICK_INTERVALS)
        if is_isolated.sum() == len(grid.points):
            ax.set_xticks(grid.points)
            ax.margins(x=0.3)
    if grid.observed is not None:
        levels = (np.arange(RUG_QUANTILE_COUNT) + 0.5) / RUG_QUANTILE_COUNT
        quantiles = np.quantile(grid.observed, levels, method="nearest")
        rug = to_axis_values(grid.factor, quantiles[(quantiles >= grid.points[0]) & (quantiles <= grid.points[-1])])
        ax.vlines(rug, 0, 0.025, transform=ax.get_xaxis_transform(), color=GRAY, alpha=0.4, linewidth=0.8)


def _draw_levels(ax: Axes, grid: EffectGrid, table: np.ndarray) -> None:
    is_labeled = len(grid.points) <= MAX_LABELED_LEVELS
    estimate, _, lower, upper = table if is_labeled else table[:, np.argsort(table[0])]
    _draw_intervals(ax, grid.points, estimate, lower, upper)
    labels = [str(level) for level in grid.factor.levels] if is_labeled else []
    rotation = 90 if sum(map(len, labels)) > MAX_HORIZONTAL_LABEL_CHARACTERS else 0
    ax.set_xticks(grid.points[: len(labels)], labels, rotation=rotation, parse_math=False)
    ax.set_xlim(-0.5, len(grid.points) - 0.5)
    ax.set_xlabel(grid.factor.name if is_labeled else f"{grid.factor.name}, in order of estimate")


def _draw_intervals(ax: Axes, x: np.ndarray, estimate: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> None:
    ax.vlines(x, lower, upper, color=BLUE, alpha=2 * BAND_OPACITY, linewidth=2)
    ax.plot(x, estimate, "o", color=BLUE, markersize=4)


def _describe_change(factor: Factor, value_pair: tuple[object, object] | None) -> str:
    if value_pair is None:
        return f"Per {'unit' if factor.kind == 'number' else 'day'} of {factor.name}"
    first, second = (f"{value:g}" if isinstance(value, float) else str(value) for value in value_pair)
    return f"{factor.name}: {second} versus {first}"


def _describe_effect(structure: ModelStructure, scale: MarginalEffectScale) -> str:
    outcome = structure.spec.factors[structure.spec.outcome]
    link = structure.family.link
    name = f"{outcome.name} = {outcome.levels[-1]}" if outcome.is_categorical else outcome.name
    if structure.family.has_classes:
        return {"link": "Change in log odds", "ratio": "Ratio of probabilities"}.get(scale, "Change in probability")
    if scale == "link":
        return f"Change in {name}{link.unit_label}"
    if scale != "response" and (log_outcome := find_log_outcome(structure)) is not None:
        name = log_outcome.name
    quantity = f"probability of {name}" if link.is_probability else f"mean {name}"
    return f"Ratio of {quantity}" if scale == "ratio" else f"Change in {quantity}"
