"""The `"auto"` options: from the residuals of the textbook model to a fitted error model.

Cheap tests screen those residuals. What they flag is tested again on a flexible pilot model, so that a misfit of the
mean is not taken for noise: correlation by a restricted likelihood ratio, and then dispersion by Levene's test.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from jaxvcm.core.arrays import Values
from jaxvcm.design.build import Design
from jaxvcm.design.data.observations import get_input_sources
from jaxvcm.error_models.components import Component
from jaxvcm.error_models.correlation_selection import SCREENING_Z_SCORE, SELECTION_ALPHA, select_correlation
from jaxvcm.error_models.correlation_tests import (
    find_correlation_patterns,
    find_site_patterns,
    has_time_axis,
    run_correlation_tests,
)
from jaxvcm.error_models.dispersion import build_dispersion_design
from jaxvcm.error_models.estimation import (
    ErrorFit,
    compute_fitted_root,
    compute_innovations,
    fit_errors,
)
from jaxvcm.error_models.options import AUTO
from jaxvcm.error_models.pilot import Pilot, build_pilot
from jaxvcm.error_models.request import ErrorRequest, has_dispersion
from jaxvcm.error_models.variance_tests import (
    MAX_TERMS,
    TERM_ALPHA,
    find_variance_patterns,
    run_pearson_test,
    screen_variances,
)
from jaxvcm.errors import DataError
from jaxvcm.inference.laplace.derivatives import compute_derivatives

MIN_ROWS = 30
MIN_TABLE_FREQUENCY = 5
SCREENING_ALPHA = 0.03
MAX_SCREENING_LEVERAGE = 0.25  # a model with more absorbs what the tests look for
MAX_SCREENED_ROWS = 100_000  # of the variance, evenly spaced; the selection itself uses all rows
MAX_UNPOOLED_LEVELS = 4
MAX_POOLED_LEVELS = 5000  # the dispersion's covariance is dense
EXACT_FIT_TOLERANCE = 1e-7  # on the residuals' sd, relative to the outcome's
MAX_LEVERAGE = 0.99


class Baseline(NamedTuple):
    """The textbook model's linear predictor, family parameters, edf and learned scales."""

    eta: np.ndarray
    parameters: Values
    edf: float
    scales: Values


@dataclass(frozen=True, eq=False, kw_only=True)
class Selection:
    """`fit` is the state of `pilot`, if one was needed. `notes` describe what was found but cannot be modeled."""

    dispersion_terms: str | None = None
    dispersion_design: Design | None = None
    components: tuple[Component, ...] = ()
    pilot: Pilot | None = None
    fit: ErrorFit | None = None
    notes: tuple[str, ...] = ()


def get_automatic_options(request: ErrorRequest, design: Design) -> tuple[str, ...]:
    """Return the `"auto"` options that can choose anything. Clusters and sampling weights allow for correlation."""
    options = request.options
    if count_observations(request, design) < MIN_ROWS or options.weight_type == "sampling":
        return ()
    if design.family.has_classes:  # it has neither model; `check_assumptions` reports correlated residuals
        return ()
    applies = {
        "dispersion": options.dispersion == AUTO and has_dispersion(design),
        "correlation": options.correlation == AUTO and not options.cluster and has_time_axis(design),
    }
    return tuple(name for name, is_applicable in applies.items() if is_applicable)


def count_observations(request: ErrorRequest, design: Design) -> float:
    """Return the total weight of a frequency table of counts, and otherwise the number of rows."""
    data = design.data
    is_table = request.options.weight_type == "frequency" and data.total_weight > MIN_TABLE_FREQUENCY * len(data)
    return data.total_weight if is_table and design.family.is_discrete else len(data)


def _sample_observations(request: ErrorRequest, design: Design, max_count: float = np.inf) -> slice | np.ndarray:
    """Return evenly spaced rows, with those of a frequency table repeated."""
    count = count_observations(request, design)
    if count == len(design.data):
        return slice(None, None, max(1, math.ceil(count / max_count)))
    sample_count = int(min(count, MAX_SCREENED_ROWS))
    return np.searchsorted(np.cumsum(design.data.weights), (np.arange(sample_count) + 0.5) * count / sample_count)


def compute_pearson_residuals(design: Design, eta: np.ndarray, parameters: Values) -> np.ndarray:
    """Return residuals of equal variance under the family. A location family's are in the outcome's units."""
    y = design.data.values[design.spec.outcome]
    family = design.family
    if family.is_location_family or family.loss is not None:
        return y - eta
    if family.is_builtin:
        trials = design.data.get_values(design.spec.trials, 1.0)
        sd = np.sqrt(family.compute_variance(eta, trials, parameters))
        return np.divide(y - family.compute_mean(eta, trials), sd, out=np.zeros(len(y)), where=sd > 0)
    derivatives = compute_derivatives(design.build_problem(), eta, parameters)
    weights = derivatives.working_weights
    return np.divide(derivatives.score, np.sqrt(weights), out=np.zeros(len(y)), where=weights > 0)


def select_errors(request: ErrorRequest, design: Design, baseline: Baseline, allows_latent: bool) -> Selection:
    """Resolve the `"auto"` options. The result includes what `request` names itself."""
    automatic_options = get_automatic_options(request, design)
    selection = Selection(dispersion_design=request.dispersion_design, components=request.components)
    if not automatic_options:
        return selection
    precision = request.get_precision(design)
    residuals = compute_pearson_residuals(design, baseline.eta, baseline.parameters)
    if np.ndim(precision):
        residuals = residuals * np.sqrt(precision)
    observation_count = count_observations(request, design)
    leverage = baseline.edf / observation_count
    is_screened = leverage - design.spec.absorbed_count / observation_count < MAX_SCREENING_LEVERAGE
    has_curves = any(term.basis.is_numeric for term in design.spec.terms)
    if (is_screened or not has_curves) and _is_exact_fit(design, residuals):
        return selection
    is_screened = is_screened or not has_curves
    may_correlate = "correlation" in automatic_options and design.spec.absorption is None  # see `panel_clusters`
    patterns = find_correlation_patterns(design, residuals, leverage) if may_correlate else []
    # A surface can interpolate the means of few sites, and the residuals then hide the effect that their rows share.
    site_patterns = [
        pattern
        for pattern, site_count in (find_site_patterns(design, residuals, leverage) if may_correlate else [])
        if pattern.z_score > SCREENING_Z_SCORE or baseline.edf > MAX_SCREENING_LEVERAGE * site_count
    ]
    tests_correlation = bool(site_patterns) or any(
        pattern.z_score > SCREENING_Z_SCORE or not is_screened for pattern in patterns
    )
    sampled_rows = _sample_observations(request, design, MAX_SCREENED_ROWS)
    tests_dispersion = "dispersion" in automatic_options and (
        not is_screened
        or select_dispersion_sources(
            design,
            get_dispersion_sources(design, not request.options.cluster),
            residuals,
            baseline,
            SCREENING_ALPHA,
            row_index=sampled_rows,
        )
        is not None
    )
    if not (tests_correlation or tests_dispersion):
        return selection
    pilot = build_pilot(design, precision, is_flexible=True, scales=baseline.scales)
    fit = fit_errors(pilot, ErrorFit(eta=baseline.eta, parameters=baseline.parameters, components=request.components))
    assert fit.mean_fit is not None
    if (
        _is_exact_fit(design, pilot.problem.y - fit.eta)
        or fit.mean_fit.edf > observation_count - design.spec.absorbed_count - MIN_ROWS / 2
    ):
        return selection
    notes: list[str] = []
    if tests_correlation:
        fit, notes = select_correlation(
            request, pilot, fit, patterns if is_screened else None, site_patterns, allows_latent
        )
    selection = replace(selection, components=fit.components, pilot=pilot, fit=fit, notes=tuple(notes))
    if "dispersion" in automatic_options and (tests_dispersion or fit.components):
        selection = _select_dispersion(request, selection)
    return selection


def screen_outcomes(request: ErrorRequest, design: Design, residuals: np.ndarray, edf: np.ndarray) -> np.ndarray:
    """Return a mask of the outcomes for which `select_errors` could select anything.

    `residuals`, of shape `(outcomes, rows)`, are those of an unweighted location family with curves and no surface.
    """
    automatic_options = get_automatic_options(request, design)
    leverage = edf / len(design.data)
    mask = leverage >= MAX_SCREENING_LEVERAGE
    if "correlation" in automatic_options:
        for pattern in run_correlation_tests(design, residuals, leverage):
            mask |= pattern.z_score > SCREENING_Z_SCORE
    if "dispersion" in automatic_options:
        sampled_rows = _sample_observations(request, design, MAX_SCREENED_ROWS)
        mask |= screen_variances(design, residuals, get_dispersion_sources(design, True), sampled_rows)
    return mask


def _is_exact_fit(design: Design, residuals: np.ndarray) -> bool:
    sample = residuals[:: -(-len(residuals) // MAX_SCREENED_ROWS)]
    return design.family.is_location_family and sample.std() < EXACT_FIT_TOLERANCE * design.spec.outcome_scale


def _select_dispersion(request: ErrorRequest, selection: Selection) -> Selection:
    pilot = selection.pilot
    fit = selection.fit
    assert pilot is not None
    assert fit is not None
    assert fit.mean_fit is not None
    design = pilot.design
    residuals = compute_pearson_residuals(design, fit.eta, fit.parameters) * np.sqrt(pilot.precision)
    edf = fit.mean_fit.edf + design.spec.absorbed_count
    innovations = None
    if fit.components:
        innovations = compute_innovations(pilot, fit)
    elif (root := compute_fitted_root(pilot, fit)) is not None:
        residuals = residuals / np.sqrt(1 - np.minimum(np.vecdot(root, root), MAX_LEVERAGE))
        edf = design.spec.absorbed_count
    allows_groups = not (request.options.cluster or any(component.is_latent for component in fit.components))
    sources = select_dispersion_sources(
        design,
        get_dispersion_sources(design, allows_groups),
        residuals,
        Baseline(fit.eta, fit.parameters, edf, {}),
        SELECTION_ALPHA,
        innovations,
        _sample_observations(request, design),
    )
    if (selected := build_selected_dispersion(request, design, sources)) is None:
        return selection
    return replace(selection, dispersion_terms=selected[0], dispersion_design=selected[1])


def build_selected_dispersion(
    request: ErrorRequest, design: Design, sources: list[str] | None
) -> tuple[str, Design] | None:
    """Return the terms and the design of as many of `sources` as can be fitted together."""
    while sources is not None:
        terms = " + ".join(format_dispersion_term(design, source) for source in sources) or "1"
        try:
            if terms not in request.selected_designs:
                request.selected_designs[terms] = build_dispersion_design(terms, request.frame)
        except DataError:  # collinear predictors
            sources = sources[:-1] if len(sources) > 1 else None
        else:
            return terms, request.selected_designs[terms]
    return None


def select_dispersion_sources(
    design: Design,
    sources: list[str],
    residuals: np.ndarray,
    baseline: Baseline,
    alpha: float,
    innovations: np.ndarray | None = None,
    row_index: slice | np.ndarray = slice(None),
) -> list[str] | None:
    """Return the predictors of the dispersion, which may be none for overdispersed counts, or None if it is absent.

    Under correlation, the variance is compared between groups of `innovations`, which are almost independent.
    """
    family = design.family
    if family.has_fixed_dispersion:
        variance = family.compute_variance(baseline.eta, design.data.get_values(design.spec.trials, 1.0), {})
        if run_pearson_test(residuals[row_index], variance[row_index], baseline.edf).p_value >= alpha:
            return None
    patterns = find_variance_patterns(
        design, residuals if innovations is None else innovations, baseline.eta, [*sources, None], row_index
    )
    if patterns[0].p_value * len(patterns) >= alpha:
        return [] if family.has_fixed_dispersion else None
    selected = [source for source, _, p_value in patterns[:MAX_TERMS] if source and p_value < TERM_ALPHA]
    return selected if selected or family.has_fixed_dispersion else None


def get_dispersion_sources(design: Design, allows_groups: bool) -> list[str]:
    """Return the predictors that the dispersion may depend on. A factor of many levels would be a group term."""
    factors = design.spec.factors
    sources = get_input_sources(design.spec)
    max_level_count = MAX_POOLED_LEVELS if allows_groups else MAX_UNPOOLED_LEVELS
    return [source for source in sources if len(factors[source].levels) <= max_level_count]


def format_dispersion_term(design: Design, source: str) -> str:
    factor = design.spec.factors[source]
    if factor.is_categorical:
        return source if len(factor.levels) <= MAX_UNPOOLED_LEVELS else f"s({source})"
    summary = design.data.summarize_factor(source)
    values = design.data.values[source]
    return source if np.all((values == summary.minimum) | (values == summary.maximum)) else f"s({source})"
