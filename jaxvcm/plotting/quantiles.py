"""The residual plot of a quantile: the share of rows below the fit, which should be tau everywhere."""

import numpy as np
from matplotlib.axes import Axes
from scipy.stats import binom

from jaxvcm.core.arrays import Array
from jaxvcm.linalg.products import compute_predictor
from jaxvcm.plotting.figures import BLUE, GRAY, add_legend, draw_reference_line, open_panels, to_axis_values
from jaxvcm.plotting.modifier_axis import build_modifier_axis
from jaxvcm.records import ModelRecord

TAIL_ROWS_PER_GROUP = 5
MIN_GROUPS = 2
MAX_GROUPS = 15
TIE_TOLERANCE = 1e-2  # in scales


def plot_quantile_shares(record: ModelRecord) -> np.ndarray:
    """Plot the share in groups of rows against the fitted quantile and each numeric modifier."""
    design = record.require_design("plot_residuals()")
    spec = design.spec
    assert design.family.loss is not None
    tau = design.family.loss.tau
    fitted = compute_predictor(design.build_design_matrix(), record.posterior.mean)
    scales = np.sqrt(record.errors.rows.get_marginal_variance_ratio(design.family))
    residuals = (design.data.values[spec.outcome] - fitted) / scales
    is_below = np.where(np.abs(residuals) < TIE_TOLERANCE, tau, residuals < 0)
    weights = record.errors.get_row_counts(design.data)
    modifier_terms = {term.modifier: term for term in spec.terms if term.basis.is_numeric}
    with open_panels(len(modifier_terms) + 1) as axes:
        positions, shares, counts = _compute_shares(fitted, is_below, weights, tau)
        _draw_shares(axes[0], positions, shares, counts, tau)
        axes[0].set_xlabel(f"Fitted {tau:g} quantile of {spec.factors[spec.outcome].name}")
        for panel, (source, term) in zip(axes[1:], modifier_terms.items()):
            z, shares, counts = _compute_shares(design.data.values[source], is_below, weights, tau)
            _draw_shares(panel, to_axis_values(spec.factors[source], z), shares, counts, tau)
            build_modifier_axis(record, term, design.data).configure(panel)
        add_legend(axes[:1], is_outside=True)
    return axes


def _compute_shares(values: np.ndarray, is_below: np.ndarray, weights: Array, tau: float) -> tuple[np.ndarray, ...]:
    """Return the mean value, the share and the row count of each quantile group of `values`."""
    group_count = int(np.clip(len(values) * min(tau, 1 - tau) / TAIL_ROWS_PER_GROUP, MIN_GROUPS, MAX_GROUPS))
    edges = np.quantile(values, np.arange(1, group_count) / group_count)
    group_index = np.unique(np.searchsorted(edges, values), return_inverse=True)[1]
    weights = weights * np.ones(len(values))
    counts = np.bincount(group_index, weights)
    return *(np.bincount(group_index, weights * each) / counts for each in (values, is_below)), counts


def _draw_shares(ax: Axes, positions: np.ndarray, shares: np.ndarray, counts: np.ndarray, tau: float) -> None:
    counts = np.ceil(counts)
    lower, upper = np.divide(binom.interval(0.95, counts, tau), counts)
    ax.vlines(positions, lower, upper, color=GRAY, alpha=0.35, linewidth=5, label="95% if the fit is right")
    draw_reference_line(ax, tau)
    ax.plot(positions, shares, "o", color=BLUE, markersize=4)
    ax.set_ylabel("Share of rows below the fit")
