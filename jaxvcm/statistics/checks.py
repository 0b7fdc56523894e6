"""Runs the checks of a model's assumptions, and the check for gross outliers."""

from collections.abc import Iterator

import numpy as np

from jaxvcm.errors import format_list
from jaxvcm.linalg.products import compute_predictor
from jaxvcm.records import ModelRecord
from jaxvcm.runtime.precision import use_host_precision
from jaxvcm.statistics.cache import cache_per_record
from jaxvcm.statistics.class_checks import check_proportional_odds
from jaxvcm.statistics.curvature_check import build_check_sample, check_curvature, check_linear_covariates
from jaxvcm.statistics.findings import CheckReport, Finding
from jaxvcm.statistics.hypotheses import is_exact_fit
from jaxvcm.statistics.influence_check import check_influence
from jaxvcm.statistics.noise_checks import build_residual_sample, check_correlation, check_dispersion
from jaxvcm.statistics.overlap_check import check_overlap
from jaxvcm.statistics.surface_checks import check_surfaces

MIN_CHECKED_ROWS = 20
MAX_LISTED_ROWS = 5
MAX_QUANTILE_ROWS = 20_000
OUTLIER_QUANTILES = (0.05, 0.5, 0.95)
MIN_OUTLIER_SPANS = 8  # of the central 90% of the rows
MIN_OUTLIER_SHARE = 0.5


def check_model(record: ModelRecord) -> CheckReport:
    if not _can_be_checked(record):
        return CheckReport(())
    design = record.require_design("check()")
    with use_host_precision():
        curvature = list(check_linear_covariates(build_check_sample(record)))
    overlap = check_overlap(design.spec, design.data)
    findings = (*check_assumptions(record, False), *curvature, *overlap, *check_influence(record))
    return CheckReport((*findings, *check_surfaces(record)))


def _can_be_checked(record: ModelRecord) -> bool:
    return len(record.require_design("check()").data) >= MIN_CHECKED_ROWS and not is_exact_fit(record)


@cache_per_record
def check_assumptions(record: ModelRecord, skips_automatic_options: bool) -> tuple[Finding, ...]:
    """Run the checks whose findings can be serious, which follow every fit."""
    if not _can_be_checked(record):
        return ()
    with use_host_precision():
        sample = build_check_sample(record)
        curvature = list(check_curvature(sample))
        odds = list(check_proportional_odds(sample))
        # An automatic option has already run these tests, and acted on them.
        skipped_options = record.errors.automatic_options if skips_automatic_options else ()
        residuals = None if len(skipped_options) == 2 else build_residual_sample(record)
        dispersion = [] if residuals is None or "dispersion" in skipped_options else list(check_dispersion(residuals))
        correlation = (
            [] if residuals is None or "correlation" in skipped_options else list(check_correlation(residuals))
        )
    if curvature:  # it also causes autocorrelation
        correlation = [finding._replace(serious=False) for finding in correlation]
    return (*_check_outliers(record), *curvature, *odds, *dispersion, *correlation)


def _check_outliers(record: ModelRecord) -> Iterator[Finding]:
    """Find a few rows that hold most of a Gaussian model's squared residuals, or of its outcome's variance."""
    design = record.require_design("check()")
    if not design.family.is_quadratic:
        return
    y = design.data.values[design.spec.outcome]
    candidates = [y]  # a flexible curve or dispersion can follow such a row, which then has no large residual
    if len(y) <= MAX_QUANTILE_ROWS:
        candidates.insert(0, y - compute_predictor(design.build_design_matrix(), record.posterior.mean))
    for values in candidates:
        lower, center, upper = np.quantile(values[:: -(-len(values) // MAX_QUANTILE_ROWS)], OUTLIER_QUANTILES)
        if max(values.max() - center, center - values.min()) <= MIN_OUTLIER_SPANS * (upper - lower):
            continue
        distances = np.abs(values - center)
        rows = np.flatnonzero(distances > MIN_OUTLIER_SPANS * (upper - lower))
        if (
            upper > lower
            and len(rows)
            and distances[rows] @ distances[rows] > MIN_OUTLIER_SHARE * (distances @ distances)
        ):
            rows = rows[np.argsort(-distances[rows])]
            cells = format_list(
                (f"{y[row]:g} at row {design.data.index[row]}" for row in rows[: MAX_LISTED_ROWS + 1]), MAX_LISTED_ROWS
            )
            yield Finding(
                kind="outliers",
                message=f"{design.spec.factors[design.spec.outcome].name} is {cells}, far from the other rows, which "
                "dominates the fit.",
                remedy="Correct a wrong value or a code for missing, or use family='student_t'.",
                serious=True,
            )
            return
