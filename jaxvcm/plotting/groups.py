"""The groups' curves about the population's."""

import numpy as np
from matplotlib.axes import Axes

from jaxvcm.design.coefficient_maps import build_deviation_map
from jaxvcm.design.spec import Term
from jaxvcm.options import EffectScale
from jaxvcm.plotting.figures import GRAY, to_axis_values
from jaxvcm.plotting.modifier_axis import ModifierAxis
from jaxvcm.records import CurveRecord
from jaxvcm.statistics.curves import compute_curve_table
from jaxvcm.statistics.main_effects import center_main_effect

GRID_SIZE = 100
MAX_DRAWN_GROUPS = 300
MAX_OPAQUE_GROUPS = 20
MAX_OPACITY = 0.7


def draw_group_curves(record: CurveRecord, term: Term, axis: ModifierAxis, ax: Axes, scale: EffectScale) -> np.ndarray:
    """Draw each group's estimate about the population's curve `axis.term`. Return the values that must be in view.

    Of more than `MAX_DRAWN_GROUPS`, evenly spaced ones in the order of the levels are drawn.
    """
    record = center_main_effect(record, axis.term)
    z = axis.build_grid(GRID_SIZE)
    group_count = term.basis.bin_count
    levels = np.linspace(0, group_count - 1, min(group_count, MAX_DRAWN_GROUPS)).round().astype(int)
    weights = [getattr(component.posterior, "draw_count", 1) for component in record.components]
    deviations = [
        component.structure.expand_map(
            build_deviation_map(component.structure.spec, term, np.repeat(levels, len(z)), np.tile(z, len(levels)))
        )
        @ component.posterior.mean
        for component in record.components
    ]
    curves = np.average(deviations, axis=0, weights=weights).reshape(len(levels), len(z))
    curves += compute_curve_table(record, axis.term, z, 0.5, "pointwise", "link")[0]
    opacity = MAX_OPACITY * min(1, np.sqrt(MAX_OPAQUE_GROUPS / len(levels)))
    values = np.exp(curves.T) if scale == "ratio" else curves.T
    lines = ax.plot(to_axis_values(axis.factor, z), values, color=GRAY, linewidth=0.6, alpha=opacity, zorder=0.5)
    lines[0].set_label("groups" if len(levels) == group_count else f"{len(levels)} of {group_count:,} groups")
    return values.ravel()
