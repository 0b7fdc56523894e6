"""Figures that compare a model of classes with its training rows."""

from collections.abc import Callable

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes

from jaxvcm.plotting.figures import GRAY
from jaxvcm.records import CurveRecord
from jaxvcm.statistics.class_predictions import get_class_family, get_class_labels

MAX_DISTINCT_COLORS = 10
MAX_HORIZONTAL_LABEL_CHARACTERS = 40

type BinnedMeans = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]


def draw_class_calibration(
    ax: Axes, record: CurveRecord, y: np.ndarray, probabilities: np.ndarray, compute_binned_means: BinnedMeans
) -> None:
    """Draw each class's observed share against its probability. `probabilities` has shape `(classes, rows)`."""
    family = get_class_family(record)
    is_sequential = family.is_ordered or family.class_count > MAX_DISTINCT_COLORS
    palette = colormaps["viridis" if is_sequential else "tab10"]
    colors = palette(np.linspace(0, 0.9, family.class_count) if is_sequential else np.arange(family.class_count))
    is_estimable = np.isfinite(probabilities[0])
    for index, (label, color) in enumerate(zip(get_class_labels(record), colors)):
        means = compute_binned_means(probabilities[index, is_estimable], y[is_estimable] == index)
        ax.plot(*means, "o", color=color, markersize=4, label=f" {label}")  # a leading underscore would hide it
    ax.axline((0, 0), slope=1, color=GRAY, linewidth=0.8)
    spec = record.structure.spec
    name = spec.factors[spec.outcome].name
    ax.set(xlabel=f"Predicted probability of each class of {name}", ylabel="Observed share, in groups of rows")


def label_class_axis(ax: Axes, record: CurveRecord) -> None:
    """Replace the class indices on the x axis by their labels."""
    labels = list(map(str, get_class_labels(record)))
    rotation = 90 if sum(map(len, labels)) > MAX_HORIZONTAL_LABEL_CHARACTERS else 0
    ax.set_xticks(np.arange(len(labels)), labels, rotation=rotation, parse_math=False)
