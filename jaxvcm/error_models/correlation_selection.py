"""The choice among the correlation patterns that screening flagged, by restricted likelihood ratios."""

from dataclasses import replace

import numpy as np
from scipy.special import ndtri

from jaxvcm.error_models.components import build_component, limit_memory
from jaxvcm.error_models.correlation_tests import CorrelationPattern, find_correlation_patterns
from jaxvcm.error_models.estimation import (
    ErrorFit,
    fit_errors,
    standardize_residuals,
)
from jaxvcm.error_models.pilot import Pilot
from jaxvcm.error_models.request import ErrorRequest, get_component_error

SELECTION_ALPHA = 0.015  # for each of dispersion and correlation, over all that is tested
SCREENING_Z_SCORE = 2.0
MAX_TRIED_PATTERNS = 3
MAX_DENSE_COEFFICIENTS = 1000
MIN_EXTENSION_LOG_RATIO = 3.0  # of the evidence, for a nugget or for serial correlation of a shared effect
NUGGET_LAGS = (2, 3, 4, 5)
NUGGET_Z_SCORE = 1.5


def select_correlation(
    request: ErrorRequest,
    pilot: Pilot,
    fit: ErrorFit,
    patterns: list[CorrelationPattern] | None,
    site_patterns: list[CorrelationPattern],
    allows_latent: bool,
) -> tuple[ErrorFit, list[str]]:
    """Add at most one component within groups and one across all rows, in the order of the evidence for them.

    `site_patterns` are tried last, without screening. Sites have no order, so their effect never becomes a series.
    """
    assert fit.mean_fit is not None
    design = pilot.design
    pilot_patterns = find_correlation_patterns(
        design, standardize_residuals(pilot, fit), fit.mean_fit.edf / len(fit.eta)
    )
    flagged_terms = {pattern.term for pattern in patterns or pilot_patterns if pattern.z_score > SCREENING_Z_SCORE}
    candidates = [pattern for pattern in pilot_patterns if pattern.term in flagged_terms and pattern.z_score > 1]
    min_log_ratio = ndtri(SELECTION_ALPHA / max(len(pilot_patterns), 1)) ** 2 / 2
    selected: list[CorrelationPattern] = []
    notes = []
    for pattern in [*candidates[:MAX_TRIED_PATTERNS], *site_patterns]:
        if selected and not (len(selected) == 1 and _can_combine(selected[0], pattern)):
            continue
        if pattern.term.kind == "ar1" and any(component.series is not None for component in fit.components):
            continue  # the shared effect became a series
        is_latent = not design.family.is_quadratic
        # Irregular times can be so close that rows would have to be equal without a nugget.
        has_counts = request.options.weight_type == "frequency" and np.ndim(design.data.weights) > 0
        has_nugget = pattern.term.kind == "ar1" and not is_latent and (has_counts or not pattern.is_regular)
        component = build_component(replace(pattern.term, has_nugget=has_nugget), request.frame, is_latent)
        component = limit_memory(component, design.spec)
        components = (*fit.components, component)
        error = get_component_error(design, request.options, components, MAX_DENSE_COEFFICIENTS)
        if error or (component.is_latent and not allows_latent):
            if _get_conservative_z_score(pilot, fit, pattern) ** 2 / 2 > 2 * min_log_ratio:
                notes.append(
                    f"Autocorrelation: the residuals have correlation {pattern.correlation:.2f}, which this model "
                    f"does not allow for. Pass correlation={str(pattern.term)!r}, or name the units with cluster=."
                )
            continue
        extended = fit_errors(pilot, replace(fit, components=components), relinearizes=False)
        if allows_latent and not selected and pattern not in site_patterns:
            extended = _extend_component(request, pilot, extended, pattern)
        if extended.log_evidence - fit.log_evidence > min_log_ratio:
            fit = extended
            selected.append(pattern)
    return fit, notes


def _get_conservative_z_score(pilot: Pilot, fit: ErrorFit, pattern: CorrelationPattern) -> float:
    """The allowance for leverage overstates a shared effect where that leverage comes from groups that cross it."""
    if pattern.term.kind != "shared":
        return pattern.z_score
    patterns = find_correlation_patterns(pilot.design, standardize_residuals(pilot, fit), 0.0)
    return max((each.z_score for each in patterns if each.term == pattern.term and each.z_score > 0), default=0.0)


def _can_combine(first: CorrelationPattern, second: CorrelationPattern) -> bool:
    return {(each.term.kind, each.term.groups is None) for each in (first, second)} == {
        ("ar1", False),
        ("shared", True),
    }


def _extend_component(request: ErrorRequest, pilot: Pilot, fit: ErrorFit, pattern: CorrelationPattern) -> ErrorFit:
    """Try a latent autoregression in place of a shared effect, or of an autoregression of the rows' own noise."""
    (component,) = fit.components
    if component.is_latent and component.series is not None:
        return fit
    values = standardize_residuals(pilot, fit)
    series = np.bincount(component.level_index, values) / np.sqrt(np.bincount(component.level_index))
    lags = (1,) if component.is_latent else NUGGET_LAGS
    lag_sum = sum(series[lag:] @ series[:-lag] for lag in lags) / np.mean(series**2)
    assert fit.mean_fit is not None
    if lag_sum + len(lags) * fit.mean_fit.edf / 2 < NUGGET_Z_SCORE * np.sqrt(len(lags) * len(series)):
        return fit
    term = replace(pattern.term, kind="ar1", has_nugget=not component.is_latent)
    extension = build_component(term, request.frame, is_latent=True)
    extension = replace(extension, rho=max(np.sqrt(abs(component.rho)), extension.rho), scale=component.scale or 1.0)
    if get_component_error(pilot.design, request.options, [extension], MAX_DENSE_COEFFICIENTS):
        return fit
    extended = fit_errors(
        pilot, replace(fit, components=(limit_memory(extension, pilot.design.spec),)), relinearizes=False
    )
    return extended if extended.log_evidence - fit.log_evidence > MIN_EXTENSION_LOG_RATIO else fit
