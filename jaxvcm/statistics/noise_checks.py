"""Checks of what the fitted error model leaves in the residuals, by the tests that the `"auto"` options use."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr

from jaxvcm.core.families.classes import ClassFamily
from jaxvcm.design.build import Design
from jaxvcm.error_models.components import build_latent_effects
from jaxvcm.error_models.correlation_tests import CorrelationPattern, find_correlation_patterns
from jaxvcm.error_models.model import ErrorModel
from jaxvcm.error_models.request import has_dispersion
from jaxvcm.error_models.selection import compute_pearson_residuals, format_dispersion_term, get_dispersion_sources
from jaxvcm.error_models.variance_tests import find_variance_patterns, run_pearson_test
from jaxvcm.linalg.products import compute_predictor
from jaxvcm.records import ModelRecord
from jaxvcm.statistics.findings import REPORT_ALPHA, WARNING_ALPHA, Finding

ASSUMED_TERM_EDF = 5
MIN_CLASS_VARIANCE = 0.01  # keeps two rows of an improbable class from deciding a test
MAX_ASSUMED_LEVERAGE = 0.5
MAX_VARIANCE_ROWS = 100_000
MIN_SERIOUS_DISPERSION = 1.25
MIN_SERIOUS_SD_RATIO = 1.5
AUTOCORRELATION_WARNING_ALPHA = 1e-3
MIN_SERIOUS_TIME_CORRELATION = 0.1
MIN_SERIOUS_CORRELATION = 0.3
SANDWICH_NOTE = "which the sandwich covariance allows for"


@dataclass(frozen=True, eq=False, kw_only=True)
class ResidualSample:
    """`residuals` have equal variance under the error model, and as little of its correlation as possible.

    Their shape is `(rows,)`, or `(series, rows)` for an outcome with classes.
    """

    design: Design
    errors: ErrorModel
    eta: np.ndarray
    residuals: np.ndarray
    edf: float


def build_residual_sample(record: ModelRecord) -> ResidualSample:
    design = record.require_design("check()")
    rows = record.errors.rows
    eta = compute_predictor(design.build_design_matrix(), record.posterior.mean)
    if isinstance(design.family, ClassFamily):
        residuals = _compute_class_residuals(design.family, design.data.values[design.spec.outcome], eta)
        edf = design.unpenalized_mask.sum() / design.spec.layout.copy_count + ASSUMED_TERM_EDF * len(design.spec.terms)
        return ResidualSample(design=design, errors=record.errors, eta=eta[0], residuals=residuals, edf=float(edf))
    residuals = compute_pearson_residuals(design, eta, record.get_family_parameters())
    if rows.noise is not None and rows.noise.previous_index is not None:
        residuals = rows.noise.whiten(residuals)
    elif rows.noise is not None:
        residuals = residuals * np.sqrt(rows.precision / rows.variance_ratio)
    if rows.noise is not None and rows.has_latent_effects and design.family.is_location_family:
        latent = build_latent_effects(rows.noise, rows.components, record.errors.get_row_counts(design.data))
        residuals = residuals if latent is None else latent.solve(residuals)
    if rows.predictive_ratio is not None:
        residuals = residuals * np.sqrt(rows.variance_ratio / rows.predictive_ratio)
    if design.family.loss is not None:
        residuals = residuals - np.median(residuals)
    edf = min(design.spec.coefficient_count, design.unpenalized_mask.sum() + ASSUMED_TERM_EDF * len(design.spec.terms))
    return ResidualSample(design=design, errors=record.errors, eta=eta, residuals=residuals, edf=float(edf))


def _compute_class_residuals(family: ClassFamily, y: np.ndarray, eta: np.ndarray) -> np.ndarray:
    """Return Pearson residuals of shape `(series, rows)`: of the class index, or of each unordered class."""
    probabilities = family.compute_probabilities(eta)
    values = np.arange(family.class_count)[None] if family.is_ordered else np.eye(family.class_count)
    mean = values @ probabilities
    return (values[:, y] - mean) / np.sqrt(np.maximum(values**2 @ probabilities - mean**2, MIN_CLASS_VARIANCE))


def check_dispersion(sample: ResidualSample) -> Iterator[Finding]:
    design = sample.design
    if design.family.has_row_dispersion:
        yield from _check_equal_variance(sample)
    elif design.family.has_fixed_dispersion and has_dispersion(design) and sample.errors.is_textbook:
        yield from _check_overdispersion(sample)


def _check_overdispersion(sample: ResidualSample) -> Iterator[Finding]:
    design = sample.design
    variance = design.family.compute_variance(sample.eta, design.data.get_values(design.spec.trials, 1.0), {})
    dispersion, p_value = run_pearson_test(sample.residuals, variance, sample.edf)
    has_sandwich = sample.errors.has_sandwich
    if p_value < REPORT_ALPHA:
        yield Finding(
            kind="overdispersion",
            message=f"the outcome varies {dispersion:.3g} times as much as the {design.family.name} family allows, "
            f"{SANDWICH_NOTE if has_sandwich else 'so intervals are too narrow'}.",
            remedy=f"Pass dispersion='1' to Model{', for intervals of new observations' if has_sandwich else ''}.",
            serious=p_value < WARNING_ALPHA and dispersion > MIN_SERIOUS_DISPERSION and not has_sandwich,
        )


def _check_equal_variance(sample: ResidualSample) -> Iterator[Finding]:
    """Report the most significant predictor that the dispersion model lacks, with a Bonferroni correction."""
    design = sample.design
    errors = sample.errors
    row_index = slice(None, None, -(-len(sample.eta) // MAX_VARIANCE_ROWS))
    sources = get_dispersion_sources(design, not (errors.cluster_counts or errors.rows.has_latent_effects))
    patterns = find_variance_patterns(design, sample.residuals, sample.eta, [*sources, None], row_index)
    modeled_sources = set() if errors.dispersion is None else set(errors.dispersion.structure.spec.factors)
    significant = [
        pattern
        for pattern in patterns
        if pattern.p_value * len(patterns) < REPORT_ALPHA and pattern.source not in modeled_sources
    ]
    if not significant:
        return
    source, sd_ratio, p_value = next((pattern for pattern in significant if pattern.source), significant[0])
    if source is None:
        is_transformed = design.spec.outcome.endswith(")") or not design.family.link.is_identity
        remedy = (
            "Add the predictors that drive it to dispersion=."
            if is_transformed
            else "Transform the outcome, as in log(y)."
        )
    else:
        terms = [] if errors.dispersion is None else [errors.options.dispersion]
        remedy = f"Pass dispersion={' + '.join([*terms, format_dispersion_term(design, source)])!r} to Model."
    yield Finding(
        kind="unequal variance",
        message=f"the residuals' spread changes by a factor of {sd_ratio:.1f} along "
        f"{design.spec.factors[source].name if source else 'the fitted value'}, "
        f"{SANDWICH_NOTE if errors.has_sandwich else 'so intervals are too narrow where it is large'}.",
        remedy=remedy,
        serious=p_value * len(patterns) < WARNING_ALPHA and sd_ratio > MIN_SERIOUS_SD_RATIO and not errors.has_sandwich,
    )


def check_correlation(sample: ResidualSample) -> Iterator[Finding]:
    """Report the strongest pattern. Removing latent effects distorts the correlation, so those are not tested."""
    errors = sample.errors
    if errors.rows.has_latent_effects or errors.cluster_counts:
        return
    leverage = min(sample.edf / len(sample.eta), MAX_ASSUMED_LEVERAGE)
    patterns = [
        pattern
        for residuals in np.atleast_2d(sample.residuals)
        for pattern in find_correlation_patterns(
            sample.design, residuals, 0.0 if errors.rows.components else leverage / 2
        )
    ]
    patterns.sort(key=lambda pattern: -pattern.z_score)
    if not patterns or (p_value := ndtr(-patterns[0].z_score) * len(patterns)) >= REPORT_ALPHA:
        return
    term, correlation, _, is_regular = patterns[0]
    if term.kind == "shared":
        pairs = f"residuals with the same {term.source}"
    else:
        pairs = f"neighboring residuals along {term.source}{f' within {term.groups}' if term.groups else ''}"
    remainder_note = " beyond that of the error model" if errors.rows.components else ""
    threshold = MIN_SERIOUS_TIME_CORRELATION if is_regular else MIN_SERIOUS_CORRELATION
    yield Finding(
        kind="autocorrelation",
        message=f"{pairs} have correlation {correlation:.2f}{remainder_note}, "
        "so curves are rougher and intervals narrower than they should be.",
        remedy=_get_correlation_remedy(sample, patterns[0]),
        serious=bool(
            p_value < AUTOCORRELATION_WARNING_ALPHA and correlation > threshold and not errors.rows.components
        ),
    )


def _get_correlation_remedy(sample: ResidualSample, pattern: CorrelationPattern) -> str:
    options = sample.errors.options
    has_few_bins = any(term.basis.is_numeric and not term.basis.is_penalized for term in sample.design.spec.terms)
    if pattern.term.kind in {term.kind for term in options.correlation_terms}:
        return "Add a lag of the outcome, or a term for the pattern, such as a season."
    if "correlation" in sample.errors.automatic_options and has_few_bins:
        return "Give the curves more bins."
    design = sample.design  # each of these refuses correlation=
    if options.weight_type == "sampling" or design.spec.absorption is not None or design.family.has_classes:
        return "Name the independent units with cluster=."
    terms = " + ".join(map(str, [*options.correlation_terms, pattern.term]))
    return f"Pass correlation={terms!r} to Model{', or give the curves more bins' if has_few_bins else ''}."
