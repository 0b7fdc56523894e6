"""The curves of many outcomes: a panel for each of a few, or a row of a heat map for each."""

import math

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm

from jaxvcm.design.spec import Term
from jaxvcm.design.structure import ModelStructure
from jaxvcm.errors import DataError
from jaxvcm.plotting.figures import (
    BLUE,
    AxesArgument,
    configure_x_axis,
    draw_reference_line,
    open_panels,
    to_axis_values,
)
from jaxvcm.plotting.warped_axis import needs_warped_axis, set_warped_axis

MAX_PANEL_COUNT = 64
MAX_LABELED_ROWS = 60
MAX_NAME_LENGTH = 28
MIN_PRINTED_Q_VALUE = 1e-300
BAND_OPACITY = 0.2
DATE_LABEL_ROTATION = 45  # in degrees
COLOR_LIMIT_QUANTILE = 0.99
# In inches.
PANEL_SIZE = (2.6, 2.2)
ROW_HEIGHT = 0.12
HEATMAP_MARGIN = 0.8


def plot_outcome_curves(
    structure: ModelStructure, term: Term, z: np.ndarray, tables: np.ndarray, q_values: pd.Series, ax: AxesArgument
) -> np.ndarray:
    """`tables` has shape `(4, outcomes, points)`, and `q_values` is indexed by the outcomes' names."""
    count = len(q_values)
    if count > MAX_PANEL_COUNT:
        raise DataError(f"{count:,} outcomes exceed the limit of {MAX_PANEL_COUNT} panels. Use plot_heatmap().")
    x = to_axis_values(structure.spec.factors[term.modifier], z)
    column_count = math.ceil(math.sqrt(count))
    with open_panels(count, ax, column_count, PANEL_SIZE) as axes:
        for index, (panel, (name, q_value)) in enumerate(zip(axes, q_values.items())):
            estimate, _, lower, upper = tables[:, index]
            panel.fill_between(x, lower, upper, color=BLUE, alpha=BAND_OPACITY, linewidth=0)
            panel.plot(x, estimate, color=BLUE)
            _limit_y_axis(panel, estimate, upper - lower)
            draw_reference_line(panel, 0)
            _configure_modifier_axis(panel, structure, term)
            if structure.spec.factors[term.modifier].kind == "date":
                panel.tick_params(axis="x", labelrotation=DATE_LABEL_ROTATION)
            evidence = f"q < {MIN_PRINTED_Q_VALUE:g}" if q_value < MIN_PRINTED_Q_VALUE else f"q = {q_value:.2g}"
            panel.set_title(_format_name(name) + ("" if np.isnan(q_value) else f"\n{evidence}"), fontsize="medium")
            if ax is None and index + column_count < count:
                panel.set_xlabel("")
            if ax is not None or not index % column_count:
                panel.set_ylabel(_format_effect(structure, term))
    return axes


def plot_outcome_heatmap(
    structure: ModelStructure,
    term: Term,
    z: np.ndarray,
    curves: np.ndarray,
    names: pd.Index,
    standardize: bool,
    ax: AxesArgument,
) -> Axes:
    """`curves` has shape `(outcomes, points)`."""
    values = np.ma.masked_invalid(curves)
    if standardize:
        values = (values - values.mean(axis=1, keepdims=True)) / values.std(axis=1, keepdims=True)
    order = np.lexsort([values.argmin(axis=1), values.argmax(axis=1)])
    is_labeled = len(names) <= MAX_LABELED_ROWS
    height = HEATMAP_MARGIN + ROW_HEIGHT * (len(names) if is_labeled else MAX_LABELED_ROWS / 2)
    limit = np.quantile(np.abs(values.compressed()), COLOR_LIMIT_QUANTILE) if values.count() else 1.0
    x = to_axis_values(structure.spec.factors[term.modifier], np.concatenate([z[:1], (z[1:] + z[:-1]) / 2, z[-1:]]))
    with open_panels(1, ax, min_heights=[height]) as (panel,):
        style = {"cmap": "RdBu_r", "norm": CenteredNorm(halfrange=limit or 1.0), "rasterized": True}
        mesh = panel.pcolormesh(x, np.arange(len(names) + 1) - 0.5, values[order], **style)
        panel.set_ylim(len(names) - 0.5, -0.5)
        _configure_modifier_axis(panel, structure, term)
        if is_labeled:
            panel.set_yticks(range(len(names)), list(map(_format_name, names[order])), fontsize="x-small")
        else:
            panel.set(yticks=[], ylabel=f"{len(names):,} outcomes")
        label = _format_effect(structure, term)
        panel.figure.colorbar(mesh, ax=panel, label=f"{label}, standardized" if standardize else label, aspect=30)
    return panel


def _limit_y_axis(panel: Axes, estimate: np.ndarray, width: np.ndarray) -> None:
    """Where counts are all zero the band is far wider than elsewhere, so the limits follow its typical width."""
    if np.isfinite(estimate).any():
        margin = 2 * np.nanmedian(width) + (np.nanmax(estimate) - np.nanmin(estimate)) / 10
        lower, upper = panel.get_ylim()
        panel.set_ylim(max(lower, np.nanmin(estimate) - margin), min(upper, np.nanmax(estimate) + margin))


def _configure_modifier_axis(panel: Axes, structure: ModelStructure, term: Term) -> None:
    factor = structure.spec.factors[term.modifier]
    limits = np.array(term.basis.edges)[[0, -1]]
    configure_x_axis(panel, factor)
    panel.set_xlim(*to_axis_values(factor, limits))
    if needs_warped_axis(term, factor, limits):
        set_warped_axis(panel, term, limits)
        panel.set_xlabel(f"{panel.get_xlabel()} (nonlinear axis)")


def _format_effect(structure: ModelStructure, term: Term) -> str:
    return f"{f'Effect of {term.name}' if term.covariate else term.name}{structure.family.link.unit_label}"


def _format_name(name: object) -> str:
    text = str(name)
    return text if len(text) <= MAX_NAME_LENGTH else f"{text[: MAX_NAME_LENGTH - 1]}…"
