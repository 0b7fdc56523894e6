"""A nonlinear x axis, in the modifier's units, for a curve that a linear axis would compress into a small interval."""

from functools import partial
from typing import Literal

import numpy as np
from matplotlib.axes import Axes

from jaxvcm.design.spec import Factor, Term
from jaxvcm.design.term_bases.warped import interpolate_linearly

HALF_GRID_SIZE = 10
MIN_LINEAR_AXIS_FRACTION = 0.12  # The part of a linear axis that any half of the curve must have.
TICK_COUNT = 6
TICK_TOLERANCE = 0.04  # A fraction of the axis, by which a tick moves to reach a round number.
MIN_ABBREVIATED_TICK = 1e6
TICK_SUFFIXES = {1e12: "T", 1e9: "B", 1e6: "M", 1e3: "k"}


def needs_warped_axis(
    term: Term, factor: Factor, limits: np.ndarray, min_fraction: float = MIN_LINEAR_AXIS_FRACTION
) -> bool:
    """Return whether the part of the curve between the two `limits` needs it."""
    edges, positions = term.basis.edges, term.basis.get_positions()
    if factor.kind == "date" or not positions:
        return False
    grid = np.interp(np.linspace(*np.interp(limits, edges, positions), 2 * HALF_GRID_SIZE + 1), positions, edges)
    shortest_half = np.min(grid[HALF_GRID_SIZE:] - grid[:-HALF_GRID_SIZE])
    return bool(shortest_half < min_fraction * np.ptp(grid))


def set_warped_axis(ax: Axes, term: Term, limits: np.ndarray, direction: Literal["x", "y"] = "x") -> None:
    """Make an axis linear in the coordinate of the term's prior, with ticks at round values of the modifier."""
    edges = np.array(term.basis.edges)
    positions = np.array(term.basis.get_positions())
    to_position = partial(interpolate_linearly, nodes=edges, values=positions)
    to_value = partial(interpolate_linearly, nodes=positions, values=edges)
    set_scale, set_ticks, set_limits = (
        (ax.set_xscale, ax.set_xticks, ax.set_xlim) if direction == "x" else (ax.set_yscale, ax.set_yticks, ax.set_ylim)
    )
    set_scale("function", functions=(to_position, to_value))
    start, end = to_position(limits)
    fractions = np.clip(np.linspace(0, 1, TICK_COUNT)[:, None] + [-TICK_TOLERANCE, TICK_TOLERANCE], 0, 1)
    intervals = to_value(start + (end - start) * fractions)
    ticks = [_find_round_number(lower, upper) for lower, upper in intervals]
    set_ticks(ticks, _format_ticks(ticks))
    set_limits(*limits)


def _format_ticks(ticks: list[float]) -> list[str]:
    """Abbreviate the labels, as in 500k and 30M, if any tick reaches `MIN_ABBREVIATED_TICK`."""
    suffixes = TICK_SUFFIXES if max(map(abs, ticks)) >= MIN_ABBREVIATED_TICK else {}
    units = [next((unit for unit in suffixes if abs(tick) >= unit), 1) for tick in ticks]
    return [f"{tick / unit:,.12g}{suffixes.get(unit, '')}" for tick, unit in zip(ticks, units)]


def _find_round_number(lower: float, upper: float) -> float:
    """Return a multiple of the largest power of ten that has one between `lower` and `upper`."""
    exponent = int(np.ceil(np.log10(max(abs(lower), abs(upper)))))
    while not lower <= (value := round((lower + upper) / 2, -exponent)) <= upper:
        exponent -= 1
    return float(value) + 0.0  # Adding zero turns -0.0 into 0.0.
