"""Figures that compare a model with its training rows."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from scipy.special import ndtri

from jaxvcm.design.build import Design
from jaxvcm.plotting.classes import draw_class_calibration, label_class_axis
from jaxvcm.plotting.figures import (
    BLUE,
    GRAY,
    ORANGE,
    AxesArgument,
    add_legend,
    draw_reference_line,
    open_panels,
    to_axis_values,
)
from jaxvcm.plotting.modifier_axis import build_modifier_axis
from jaxvcm.records import CurveRecord, EstimateRecord, ModelRecord
from jaxvcm.runtime.precision import use_host_precision
from jaxvcm.statistics.autocorrelation import Autocorrelation, RowOrder, compute_autocorrelation, find_row_order
from jaxvcm.statistics.class_predictions import predict_classes
from jaxvcm.statistics.noise_checks import build_residual_sample
from jaxvcm.statistics.prediction import compute_predictor_marginal
from jaxvcm.statistics.prediction_request import build_request
from jaxvcm.statistics.simulation import simulate_outcomes

MAX_PLOTTED_ROWS = 3000
MIN_DENSE_SCATTER_POINTS = 200
ROWS_PER_BINNED_MEAN = 30
MIN_BINNED_MEANS = 4
MAX_BINNED_MEANS = 15
REPLICATE_COUNT = 40
HISTOGRAM_QUANTILES = (0.001, 0.999)
MIN_HISTOGRAM_EDGES = 6
MAX_HISTOGRAM_EDGES = 30
LEGEND_ROOM = 0.3  # A fraction of the y range.


def plot_predictions(record: CurveRecord, ax: AxesArgument) -> Axes:
    design = record.require_design("plot_predictions()")
    spec = design.spec
    data = design.data.take(_sample_row_index(design))
    outcome_name = spec.factors[spec.outcome].name
    y = data.values[spec.outcome].astype(float)
    if design.family.has_classes:
        request = build_request(record, None, "mean", "error", "include", "response")._replace(rows=data)
        probabilities = predict_classes(record, request, 0.5)["estimate"].to_numpy().T
        with open_panels(1, ax) as axes:
            draw_class_calibration(axes[0], record, y, probabilities, _compute_binned_means)
            _add_sample_note(axes[0], design)
            add_legend(axes, is_outside=ax is None)
        return axes[0]
    eta, _ = compute_predictor_marginal(record, data)
    predicted = eta.summarize(0.5, design.family.link)[0] * data.get_values(spec.trials, 1.0)
    with open_panels(1, ax) as (panel,):
        if design.family.is_binary:  # A calibration plot, since a scatter of zeros and ones shows little.
            panel.plot(*_compute_binned_means(predicted, y), "o", color=BLUE)
            panel.set(xlabel=f"Predicted probability of {outcome_name}", ylabel="Observed share, in groups of rows")
        else:
            _draw_points(panel, y, predicted)
            panel.set(xlabel=f"Observed {outcome_name}", ylabel=f"Predicted {outcome_name}")
        panel.axline((y.mean(), y.mean()), slope=1, color=GRAY, linewidth=0.8)
        _add_sample_note(panel, design)
    return panel


def plot_residuals(record: ModelRecord, residuals: np.ndarray) -> np.ndarray:
    """Plot quantile `residuals`, of shape (row_count,), against fitted values, modifiers, normal quantiles and lags."""
    design = record.require_design("plot_residuals()")
    spec = design.spec
    order = find_row_order(record, residuals)
    autocorrelations = {} if order is None else _compute_autocorrelations(record, residuals, order)
    row_index = _sample_row_index(design)
    problem = design.build_problem(row_index)
    residuals = residuals[row_index]
    fitted = design.family.compute_mean(problem.rows.compute_predictor(record.posterior.mean), problem.trials)
    modifier_terms = {term.modifier: term for term in spec.marginal_terms if term.basis.is_numeric}
    with open_panels(len(modifier_terms) + 2 + bool(autocorrelations)) as axes:
        fitted_panel = axes[0]
        fitted_panel.set_xlabel(f"Fitted {spec.factors[spec.outcome].name}")
        if design.family.has_classes:
            fitted_panel.set_xlabel(f"{fitted_panel.get_xlabel()}, as the mean index of its class")
        _draw_residuals(fitted_panel, fitted, residuals, *_compute_binned_means(fitted, residuals))
        for panel, (source, term) in zip(axes[1:], modifier_terms.items()):
            factor = spec.factors[source]
            z = design.data.values[source][row_index]
            mean_z, mean_residuals = _compute_binned_means(z, residuals)
            _draw_residuals(panel, to_axis_values(factor, z), residuals, to_axis_values(factor, mean_z), mean_residuals)
            build_modifier_axis(record, term, design.data).configure(panel)
        quantile_panel = axes[len(modifier_terms) + 1]
        normal_quantiles = ndtri((np.arange(len(residuals)) + 0.5) / len(residuals))
        _draw_points(quantile_panel, normal_quantiles, np.sort(residuals))
        quantile_panel.axline((0, 0), slope=1, color=GRAY, linewidth=0.8)
        quantile_panel.set(xlabel="Normal quantile", ylabel="Quantile residual")
        if order is not None and autocorrelations:
            _draw_autocorrelations(axes[-1], autocorrelations, order.name)
        if note := _format_sample_note(design):
            suffix = "; the autocorrelation uses all rows" if autocorrelations else ""
            fitted_panel.figure.suptitle(note + suffix, fontsize="small", color=GRAY)
    return axes


def _compute_autocorrelations(
    record: ModelRecord, residuals: np.ndarray, order: RowOrder
) -> dict[str, Autocorrelation]:
    """Return that of `residuals` and, under AR(1) noise, that of its innovations. It is empty if no lag has pairs."""
    autocorrelations = {"residuals": compute_autocorrelation(residuals, order)}
    rows = record.errors.rows
    if rows.noise is not None and rows.noise.previous_index is not None and not rows.has_latent_effects:
        with use_host_precision():
            innovations = build_residual_sample(record).residuals
        autocorrelations["after the AR(1) model"] = compute_autocorrelation(innovations, order)
    return autocorrelations if len(autocorrelations["residuals"].values) else {}


def _draw_autocorrelations(ax: Axes, autocorrelations: dict[str, Autocorrelation], order_name: str) -> None:
    pair_counts = autocorrelations["residuals"].pair_counts
    lags = np.arange(1, len(pair_counts) + 1)
    bounds = np.pad(ndtri(0.975) / np.sqrt(pair_counts), 1, "edge")
    band_lags = np.concatenate([[0.5], lags, [lags[-1] + 0.5]])
    ax.fill_between(band_lags, -bounds, bounds, color=GRAY, alpha=0.2, linewidth=0, label="95% if independent")
    for (label, autocorrelation), color, offset in zip(autocorrelations.items(), (BLUE, ORANGE), (0, 0.3)):
        ax.vlines(lags + offset, 0, autocorrelation.values, color=color, linewidth=1)
        ax.plot(lags + offset, autocorrelation.values, "o", color=color, markersize=3, label=label)
    draw_reference_line(ax, 0)
    ax.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    bottom, top = ax.get_ylim()
    ax.set(
        xlabel=f"Lag along {order_name}", ylabel="Autocorrelation", ylim=(bottom, top + LEGEND_ROOM * (top - bottom))
    )
    ax.legend(loc="upper right", fontsize="x-small", labelspacing=0.2, borderaxespad=0)


def plot_predictive(record: ModelRecord, ax: AxesArgument) -> Axes:
    """Plot a posterior predictive check: histograms of the outcome and of simulated replicates."""
    design = record.require_design("plot_predictive()")
    design.family.require_distribution("plot_predictive()")
    family = design.family
    row_index = _sample_row_index(design)
    problem = design.build_problem(row_index)
    draws = record.posterior.to_draws().thin_draws(REPLICATE_COUNT)
    eta = problem.rows.compute_predictor(draws.flat_coefficients.T)
    parameters = {
        name: np.resize(values[:: -(-len(values) // REPLICATE_COUNT)], REPLICATE_COUNT)
        for name, values in record.get_family_parameter_draws().items()
    }
    ratio = record.errors.rows.get_marginal_variance_ratio(family)
    replicates = simulate_outcomes(
        family, eta, problem.trials, parameters, variance_ratio=ratio[row_index] if np.ndim(ratio) else None
    )
    edges = _compute_histogram_edges(problem.y, replicates, family.is_discrete)
    with open_panels(1, ax) as (panel,):
        for replicate_index, replicate in enumerate(replicates.T):
            label = "simulated from the fit" if replicate_index == 0 else None
            panel.stairs(np.histogram(replicate, edges)[0], edges, color=BLUE, alpha=0.2, baseline=None, label=label)
        observed_counts, _ = np.histogram(problem.y, edges)
        panel.stairs(observed_counts, edges, color="black", linewidth=1.8, baseline=None, label="observed")
        panel.set(xlabel=design.spec.factors[design.spec.outcome].name, ylabel="Rows", ylim=(0, None))
        panel.xaxis.get_major_locator().set_params(integer=family.is_discrete)
        if family.has_classes:
            label_class_axis(panel, record)
        _add_sample_note(panel, design)
        add_legend(np.array([panel]), is_outside=ax is None)
    return panel


def plot_boundary(
    record: EstimateRecord,
    source: str,
    x: np.ndarray,
    table: np.ndarray,
    boundary: float,
    prob: float,
    ax: AxesArgument,
) -> Axes:
    """Plot the probability along the factor `source`. `table` has shape (4, len(x)): estimate, sd, lower, upper."""
    design = record.require_design("plot_boundary()")
    spec = design.spec
    data = design.data.take(_sample_row_index(design))
    outcome = spec.factors[spec.outcome]
    estimate, _, lower, upper = table
    proportions = data.values[spec.outcome] / np.maximum(data.get_values(spec.trials, 1.0), 1)
    with open_panels(1, ax) as (panel,):
        panel.fill_between(x, lower, upper, color=BLUE, alpha=0.15, linewidth=0, label=f"{100 * prob:g}% interval")
        panel.plot(x, estimate, color=BLUE, label="fitted probability")
        _draw_points(panel, data.values[source], proportions, label="data")
        panel.axvline(boundary, color=ORANGE, linestyle="--", linewidth=1.2, label=f"boundary {boundary:.4g}")
        draw_reference_line(panel, 0.5)
        event = f" = {outcome.levels[-1]}" if outcome.levels else ""
        panel.set(xlabel=spec.factors[source].name, ylabel=f"P({outcome.name}{event})", xlim=(x[0], x[-1]))
        _add_sample_note(panel, design)
        add_legend(np.array([panel]), is_outside=ax is None)
    return panel


def _sample_row_index(design: Design) -> np.ndarray:
    """Return the sorted indices of at most `MAX_PLOTTED_ROWS` rows, sampled with a fixed seed."""
    row_count = len(design.data)
    if row_count <= MAX_PLOTTED_ROWS:
        return np.arange(row_count)
    return np.sort(np.random.default_rng(0).choice(row_count, MAX_PLOTTED_ROWS, replace=False))


def _format_sample_note(design: Design) -> str:
    row_count = len(design.data)
    return f"A random sample of {MAX_PLOTTED_ROWS:,} of {row_count:,} rows" if row_count > MAX_PLOTTED_ROWS else ""


def _add_sample_note(ax: Axes, design: Design) -> None:
    if note := _format_sample_note(design):
        ax.set_title(note, fontsize="small", color=GRAY)


def _draw_points(ax: Axes, x: np.ndarray, y: np.ndarray, label: str | None = None) -> None:
    is_dense = len(y) >= MIN_DENSE_SCATTER_POINTS
    ax.scatter(x, y, s=7 if is_dense else 22, color=BLUE, alpha=0.35 if is_dense else 0.8, linewidths=0, label=label)


def _draw_residuals(
    ax: Axes, x: np.ndarray, residuals: np.ndarray, mean_x: np.ndarray, mean_residuals: np.ndarray
) -> None:
    _draw_points(ax, x, residuals)
    ax.plot(mean_x, mean_residuals, color=ORANGE, linewidth=1.4)
    draw_reference_line(ax, 0)
    ax.set_ylabel("Quantile residual")


def _compute_binned_means(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the means of `x` and of `y` in quantile bins of `x`."""
    bin_count = int(np.clip(len(x) // ROWS_PER_BINNED_MEAN, min(MIN_BINNED_MEANS, len(x)), MAX_BINNED_MEANS))
    bins = np.array_split(np.argsort(x), bin_count)
    return np.array([x[index].mean() for index in bins]), np.array([y[index].mean() for index in bins])


def _compute_histogram_edges(y: np.ndarray, replicates: np.ndarray, is_discrete: bool) -> np.ndarray:
    """Span the central values, with equal weight on `y` and on the (len(y), REPLICATE_COUNT) `replicates`."""
    lower, upper = np.quantile(np.append(replicates, np.repeat(y, REPLICATE_COUNT)), HISTOGRAM_QUANTILES)
    if not is_discrete:
        return np.linspace(lower, upper, int(np.clip(np.sqrt(len(y)), MIN_HISTOGRAM_EDGES, MAX_HISTOGRAM_EDGES)))
    width = max(1, (upper - lower) // MAX_HISTOGRAM_EDGES)
    return np.arange(np.floor(lower) - 0.5, upper + width + 0.5, width)
