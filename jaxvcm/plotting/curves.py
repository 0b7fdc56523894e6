"""Figures of varying coefficients."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import cast

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from jaxvcm.design.data.observations import Observations
from jaxvcm.design.group_curves import find_population_term
from jaxvcm.design.spec import Term
from jaxvcm.options import BandType, EffectScale
from jaxvcm.plotting.effect_axis import configure_effect_axis
from jaxvcm.plotting.figures import (
    BLUE,
    ORANGE,
    PANEL_SIZE,
    AxesArgument,
    add_legend,
    draw_reference_line,
    open_panels,
    to_axis_values,
)
from jaxvcm.plotting.group_intervals import GroupLayout, draw_groups
from jaxvcm.plotting.groups import draw_group_curves
from jaxvcm.plotting.histogram import STRIP_HEIGHT, draw_histogram
from jaxvcm.plotting.labels import format_effect_label, format_group_labels, format_title
from jaxvcm.plotting.modifier_axis import ModifierAxis, build_modifier_axis
from jaxvcm.plotting.support import is_inside
from jaxvcm.plotting.surfaces import MAP_PANEL_SIZE, draw_surface
from jaxvcm.records import CurveRecord
from jaxvcm.statistics.class_curves import select_class, split_record
from jaxvcm.statistics.curves import compute_curve_table, find_curve
from jaxvcm.statistics.level_comparison import find_level_comparison
from jaxvcm.statistics.main_effects import center_main_effect

type TrueCurve = Callable[..., ArrayLike]

CONTINUOUS_GRID_SIZE = 300
BAND_OPACITIES: dict[BandType, float] = {"simultaneous": 0.13, "pointwise": 0.27}
FADED_OPACITY = 0.25  # Relative to that of a supported band.


def plot_terms(
    record: CurveRecord,
    term_name: str | None,
    truth: TrueCurve | Mapping[str, TrueCurve] | None,
    prob: float,
    scale: EffectScale,
    ax: AxesArgument,
) -> Axes | np.ndarray:
    """Draw a panel for each term, covariates first, or one panel if `term_name` or a single `ax` is given.

    Surfaces come first. Each has two panels, unless `ax` has only one for each term.
    """
    record, term_name = select_class(record, term_name)
    data = None if record.design is None else record.design.data
    terms = sorted(record.structure.spec.terms, key=lambda term: not term.covariate)
    axes_count = None if ax is None else np.array(ax, dtype=object).size
    if term_name is not None or axes_count == 1:
        record, term = find_curve(record, term_name)
        terms = [term]
        # A term of the dispersion can use columns that the mean's model lacks, or encode them differently.
        if record.design is None and (term.covariate or not term.basis.is_numeric):
            data = None
        data = data if data is not None and all(each.modifier in data.values for each in term.margins) else None
    structure = record.structure
    true_curves: dict[str, TrueCurve | None]
    if isinstance(truth, Mapping):
        true_curves = {structure.find_term(name).name: curve for name, curve in truth.items()}
    else:
        true_curves = {terms[0].name: truth}
    surfaces = [term for term in terms if term.is_surface]
    terms = [term for term in terms if not term.is_surface]
    views = split_record(record).values()  # one for each class that has its own curves
    panels_per_surface = 1 if axes_count == len(views) * (len(surfaces) + len(terms)) else 2
    map_count = panels_per_surface * len(surfaces)
    min_heights = [0.0] * map_count + [GroupLayout(structure.spec.factors[term.modifier]).min_height for term in terms]
    min_heights *= len(views)
    column_count, panel_size = (2, MAP_PANEL_SIZE) if surfaces else (None, PANEL_SIZE)
    with open_panels(len(min_heights), ax, column_count, panel_size, min_heights=min_heights) as axes:
        for view, view_axes in zip(views, np.split(axes, len(views))):
            for term, panels in zip(surfaces, view_axes[:map_count].reshape(-1, panels_per_surface)):
                draw_surface(view, term, panels, data, true_curves.get(term.name), prob, scale)
            _draw_panels(view, terms, view_axes[map_count:], data, true_curves, prob, scale)
        add_legend(axes, is_outside=ax is None)
    return cast(Axes, axes[0]) if len(axes) == 1 else axes


def _draw_panels(
    record: CurveRecord,
    terms: list[Term],
    axes: np.ndarray,
    data: Observations | None,
    true_curves: Mapping[str, TrueCurve | None],
    prob: float,
    scale: EffectScale,
) -> None:
    spec = record.structure.spec
    group_curves = [term if term.along is not None else None for term in terms]
    terms = [find_population_term(spec, term) or term for term in terms]
    comparisons = [find_level_comparison(spec, term, data) for term in terms]
    group_labels = format_group_labels(spec, [each for each, term in zip(comparisons, terms) if term.basis.is_numeric])
    shown_values = defaultdict(list)
    for term, panel, comparison, deviations in zip(terms, axes, comparisons, group_curves):
        layout = GroupLayout(spec.factors[term.modifier])
        if panel.has_data():  # An earlier curve on the caller's axes stays in view.
            shown_values[_get_scale_key(term)].append(panel.get_xlim() if layout.is_horizontal else panel.get_ylim())
        draw_reference_line(panel, 1.0 if scale == "ratio" else 0.0, is_vertical=layout.is_horizontal)
        if term.basis.is_numeric:
            axis = build_modifier_axis(record, term, data)
            group_values = [] if deviations is None else draw_group_curves(record, deviations, axis, panel, scale)
            values = np.append(group_values, draw_curve(record, axis, panel, true_curves.get(term.name), prob, scale))
            if data is not None:
                draw_histogram(panel, axis, group_labels)
        else:
            values = draw_groups(record, term, layout, panel, prob, scale)
        shown_values[_get_scale_key(term)].append(values)
        if title := format_title(record, term, comparison):
            panel.set_title(title, fontsize="medium")
    for term, panel in zip(terms, axes):
        configure_effect_axis(
            panel,
            np.concatenate(shown_values[_get_scale_key(term)]),
            format_effect_label(record, term, scale),
            scale,
            is_horizontal=GroupLayout(spec.factors[term.modifier]).is_horizontal,
            reserved_fraction=STRIP_HEIGHT if term.basis.is_numeric and data is not None else 0.0,
        )


def _get_scale_key(term: Term) -> tuple[str, ...]:
    """Return a key that is equal for the terms of one factor's levels, whose panels share a scale."""
    return term.modifier, *(source for source, _ in term.covariate)


def draw_curve(
    record: CurveRecord,
    axis: ModifierAxis,
    ax: Axes,
    truth: TrueCurve | None,
    prob: float,
    scale: EffectScale,
    bands: tuple[BandType, ...] = ("simultaneous", "pointwise"),
) -> np.ndarray:
    """Draw the estimate and `bands`, faded where rows do not support them. Return the values that must be in view."""
    term = axis.term
    record = center_main_effect(record, term)
    z, break_indices = _build_plot_grid(record, axis)
    gapped_z = np.insert(z, break_indices, z[break_indices])
    x = to_axis_values(axis.factor, gapped_z)
    is_supported = is_inside(gapped_z, axis.supported_intervals)
    is_faded = np.convolve(~is_supported, np.ones(3), "same") > 0  # It overlaps by one point, so that the parts join.
    is_in_view = is_supported if is_supported.any() else is_faded
    shown_values = []
    for band in bands:
        table = compute_curve_table(record, term, z, prob, band, scale)
        estimate, _, lower, upper = np.insert(table, break_indices, np.nan, axis=1)
        label = f"{100 * prob:g}% {band}"
        opacity = BAND_OPACITIES[band]
        ax.fill_between(x, lower, upper, where=is_supported, color=BLUE, alpha=opacity, linewidth=0, label=label)
        if is_faded.any():
            ax.fill_between(x, lower, upper, where=is_faded, color=BLUE, alpha=FADED_OPACITY * opacity, linewidth=0)
        shown_values += [lower[is_in_view], upper[is_in_view]]
    ax.plot(x, np.where(is_supported, estimate, np.nan), color=BLUE, linewidth=1.6, label="estimate")
    if is_faded.any():
        faded_estimate = np.where(is_faded, estimate, np.nan)
        ax.plot(x, faded_estimate, color=BLUE, linewidth=1, linestyle=(0, (2, 2)), alpha=0.6, label="few or no rows")
    if truth is not None:
        values = np.broadcast_to(truth(axis.factor.decode_values(z)), z.shape)
        true_x = to_axis_values(axis.factor, z)
        ax.plot(true_x, values, color=ORANGE, linewidth=1.2, linestyle="--", label="true curve")
        shown_values.append(values[is_inside(z, axis.supported_intervals)])
    axis.configure(ax)
    return np.concatenate(shown_values)


def _build_plot_grid(record: CurveRecord, axis: ModifierAxis) -> tuple[np.ndarray, np.ndarray]:
    """Return modifier values, and the indices before which the line is interrupted at a discontinuity."""
    basis = axis.term.basis
    is_continuous = basis.is_continuous or len(record.components) > 1
    basis_grid = basis.build_grid(CONTINUOUS_GRID_SIZE) if is_continuous else basis.build_bin_grid(2).ravel()
    z = np.concatenate([basis_grid, axis.build_grid(CONTINUOUS_GRID_SIZE), axis.supported_intervals.ravel()])
    z = np.unique(z.clip(*axis.limits))
    return z, np.zeros(0, int) if is_continuous else np.flatnonzero(np.diff(basis.find_bin_index(z))) + 1
