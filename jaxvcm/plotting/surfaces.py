"""Maps of a surface: its estimate and its sd, with the rows' positions, blank where no row is near."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import QuadMesh
from matplotlib.colors import Colormap, FuncNorm, ListedColormap, Normalize
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike
from scipy.spatial import KDTree

from jaxvcm.design.data.observations import Observations
from jaxvcm.design.spec import Term
from jaxvcm.design.term_bases.surfaces import build_product_grid
from jaxvcm.options import EffectScale
from jaxvcm.plotting.figures import ORANGE, to_axis_values
from jaxvcm.plotting.labels import format_effect_label, format_title
from jaxvcm.plotting.modifier_axis import ModifierAxis, build_modifier_axis
from jaxvcm.plotting.support import is_inside
from jaxvcm.records import CurveRecord
from jaxvcm.statistics.curves import compute_curve_table
from jaxvcm.statistics.level_comparison import find_level_comparison
from jaxvcm.statistics.main_effects import center_main_effect

type Colors = tuple[str | Colormap, Normalize]

MAP_GRID_SIDE = 90
MAP_PANEL_SIZE = (4.2, 3.4)
MAX_DRAWN_ROWS = 3000
MAX_MASKING_ROWS = 100_000
# A point is drawn within a radius of a row, which is a fraction of the axes and follows the distances between rows.
MASK_RADIUS_LIMITS = (0.045, 0.2)
MASK_NEIGHBOR_RANK = 5
MASK_DISTANCE_QUANTILE = 0.9
MASK_SPACING_FRACTION = 0.75  # of the median spacing of a modifier with few values
MIN_OPPOSITE_SIGN_FRACTION = 0.05  # of the estimate's range, for a diverging color map
COLOR_QUANTILES = (0.005, 0.995)
MAX_SD_QUANTILE = 0.98
CONTOUR_COUNT = 6
HATCH_COLOR = "#00000080"
# Without its darkest part, on which rows and hatching would be invisible.
SEQUENTIAL_COLORS = ListedColormap(colormaps["viridis"](np.linspace(0.2, 1, 256)))


@dataclass(frozen=True, eq=False, kw_only=True)
class SurfaceMap:
    """`table` has shape `(4, len(sides[1]), len(sides[0]))`: estimate, sd, lower and upper, with NaN where masked.

    `sides` are the encoded values along each of `axes`. `rows`, of shape `(rows, 2)`, is None without the data.
    """

    axes: list[ModifierAxis]
    sides: list[np.ndarray]
    table: np.ndarray
    rows: np.ndarray | None
    is_continuous: bool

    @property
    def coordinates(self) -> list[np.ndarray]:
        return [to_axis_values(axis.factor, side) for axis, side in zip(self.axes, self.sides)]


def build_surface_map(
    record: CurveRecord,
    term: Term,
    data: Observations | None,
    prob: float,
    scale: EffectScale,
    side: int = MAP_GRID_SIDE,
) -> SurfaceMap:
    axes = [build_modifier_axis(record, margin, data) for margin in term.margins]
    sides = [axis.build_grid(side) for axis in axes]
    points = build_product_grid(*sides)
    rows = None
    if data is None:
        is_shown = np.all([is_inside(z, axis.supported_intervals) for axis, z in zip(axes, points.T)], axis=0)
    else:
        rows = _select_rows(term, data, axes[0])
        is_shown = _find_points_near_rows(_to_axis_fractions(axes, points), _to_axis_fractions(axes, rows))
    table = np.full((4, len(points)), np.nan)
    record = center_main_effect(record, term)
    table[:, is_shown] = compute_curve_table(record, term, points[is_shown], prob, "pointwise", scale)
    is_continuous = term.basis.is_continuous
    return SurfaceMap(
        axes=axes, sides=sides, table=table.reshape(4, side, side).mT, rows=rows, is_continuous=is_continuous
    )


def _select_rows(term: Term, data: Observations, axis: ModifierAxis) -> np.ndarray:
    """Return the distinct positions of a sample of rows, in random order. A factor's level has only its own rows."""
    row_index = np.arange(len(data))
    if axis.comparison is not None and axis.comparison.source in data.values:
        is_level = data.values[axis.comparison.source] == axis.comparison.value
        row_index = row_index[is_level] if is_level.any() else row_index
    rng = np.random.default_rng(0)
    if len(row_index) > MAX_MASKING_ROWS:
        row_index = rng.choice(row_index, MAX_MASKING_ROWS, replace=False)
    return rng.permutation(np.unique(data.get_modifier_values(term.modifier, row_index), axis=0))


def _to_axis_fractions(axes: Sequence[ModifierAxis], points: np.ndarray) -> np.ndarray:
    columns = []
    for axis, z in zip(axes, points.T):
        start, end = np.interp(axis.limits, *axis.get_coordinates())
        columns.append((np.interp(z, *axis.get_coordinates()) - start) / (end - start))
    return np.column_stack(columns)


def _find_points_near_rows(points: np.ndarray, rows: np.ndarray) -> np.ndarray:
    distances = KDTree(rows).query(rows[:MAX_DRAWN_ROWS], [min(MASK_NEIGHBOR_RANK + 1, len(rows))])[0]
    radius = np.clip(np.quantile(distances, MASK_DISTANCE_QUANTILE), *MASK_RADIUS_LIMITS)
    spacings = [np.median(np.diff(values)) if len(values) > 1 else 0.0 for values in map(np.unique, rows.T)]
    radii = np.maximum(radius, MASK_SPACING_FRACTION * np.array(spacings))
    return KDTree(rows / radii).query(points / radii)[0] <= 1


def select_colors(values: np.ndarray, scale: EffectScale) -> Colors:
    """Return a sequential color map or, if `values` lie on both sides of no effect, one that diverges from it."""
    values = values[np.isfinite(values)]
    values = np.log(values[values > 0]) if scale == "ratio" else values
    lower, upper = np.quantile(values, COLOR_QUANTILES) if len(values) else (-1.0, 1.0)
    is_diverging = min(-lower, upper) > MIN_OPPOSITE_SIGN_FRACTION * (upper - lower)
    if is_diverging:
        lower, upper = -max(-lower, upper), max(-lower, upper)
    norm = FuncNorm((np.log, np.exp), np.exp(lower), np.exp(upper)) if scale == "ratio" else Normalize(lower, upper)
    return "RdBu_r" if is_diverging else SEQUENTIAL_COLORS, norm


def draw_surface(
    record: CurveRecord,
    term: Term,
    panels: Sequence[Axes] | np.ndarray,
    data: Observations | None,
    truth: Callable[..., ArrayLike] | None,
    prob: float,
    scale: EffectScale,
) -> None:
    """Draw the estimate on the first of `panels`, and its sd on the second if there is one."""
    surface = build_surface_map(record, term, data, prob, scale)
    estimate, sd, _, _ = surface.table
    panel = panels[0]
    _add_colorbar(panel, draw_estimate(panel, surface, select_colors(estimate, scale), truth), "both")
    _hatch_uncertain_sign(panel, surface, 1.0 if scale == "ratio" else 0.0, prob)
    _draw_rows(panel, surface, opacity=0.3 if len(panels) > 1 else 0.5)
    subtitle = format_title(record, term, find_level_comparison(record.structure.spec, term, data))
    panel.set_title("\n".join(filter(None, [format_effect_label(record, term, scale), subtitle])), fontsize="medium")
    for panel in panels[1:]:
        finite_sd = sd[np.isfinite(sd)]
        norm = Normalize(*np.quantile(finite_sd, [0, MAX_SD_QUANTILE])) if len(finite_sd) else Normalize(0, 1)
        _add_colorbar(panel, _draw_mesh(panel, surface, sd, ("YlOrBr", norm)), "max")
        _draw_rows(panel, surface, opacity=0.6)
        panel.set_title("Its standard deviation", fontsize="medium")


def draw_estimate(ax: Axes, surface: SurfaceMap, colors: Colors, truth: Callable[..., ArrayLike] | None) -> QuadMesh:
    """`truth` is a function of both modifiers, and is drawn as contours at the levels of the estimate's."""
    estimate = surface.table[0]
    mesh = _draw_mesh(ax, surface, estimate, colors)
    levels = MaxNLocator(CONTOUR_COUNT).tick_values(colors[1].vmin or 0.0, colors[1].vmax or 0.0)
    if surface.is_continuous and np.isfinite(estimate).any():
        ax.contour(*surface.coordinates, estimate, levels, colors="white", linewidths=0.5, linestyles="solid")
    if truth is not None:
        points = build_product_grid(*surface.sides)
        values = truth(*(axis.factor.decode_values(z) for axis, z in zip(surface.axes, points.T)))
        values = np.broadcast_to(values, len(points)).reshape(estimate.T.shape).T
        values = np.where(np.isnan(estimate), np.nan, values)
        ax.contour(*surface.coordinates, values, levels, colors=ORANGE, linewidths=0.8, linestyles="dashed")
        ax.plot([], [], color=ORANGE, linewidth=0.8, linestyle="--", label="true surface")
    return mesh


def _draw_mesh(ax: Axes, surface: SurfaceMap, values: np.ndarray, colors: Colors) -> QuadMesh:
    mesh = ax.pcolormesh(*surface.coordinates, values, cmap=colors[0], norm=colors[1], rasterized=True)
    surface.axes[0].configure(ax)
    surface.axes[1].configure(ax, "y")
    return mesh


def _add_colorbar(ax: Axes, mesh: QuadMesh, extend: str) -> None:
    colorbar = ax.figure.colorbar(mesh, ax=ax, extend=extend, pad=0.02, aspect=25, ticks=MaxNLocator(CONTOUR_COUNT))
    colorbar.ax.tick_params(labelsize="small")


def _hatch_uncertain_sign(ax: Axes, surface: SurfaceMap, reference: float, prob: float) -> None:
    _, _, lower, upper = surface.table
    margin = np.minimum(upper - reference, reference - lower)
    if not np.any(margin > 0):
        return
    hatched = ax.contourf(*surface.coordinates, margin, [0, np.inf], colors="none", hatches=["////"])
    hatched.set(hatchcolor=HATCH_COLOR, hatch_linewidth=0.4, linewidth=0)
    label = f"{100 * prob:g}% interval includes {reference:g}"
    ax.fill([], [], facecolor="none", edgecolor=HATCH_COLOR, linewidth=0.4, hatch="////", label=label)


def _draw_rows(ax: Axes, surface: SurfaceMap, opacity: float) -> None:
    if surface.rows is None:
        return
    rows = surface.rows[:MAX_DRAWN_ROWS]
    label = "rows" if len(rows) == len(surface.rows) else f"rows (a sample of {len(rows):,})"
    x, y = (to_axis_values(axis.factor, z) for axis, z in zip(surface.axes, rows.T))
    size = float(np.clip(50 / np.sqrt(len(rows)), 1.2, 3))
    style = {"color": "black", "markersize": size, "markeredgewidth": 0, "alpha": opacity}
    ax.plot(x, y, "o", label=label, rasterized=True, scalex=False, scaley=False, **style)  # type: ignore[arg-type]
