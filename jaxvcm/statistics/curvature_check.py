"""The checks for a curved effect of a modifier or a covariate: score tests for added Legendre polynomials."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from jaxvcm.design.build import Design
from jaxvcm.design.class_predictors import build_tested_directions
from jaxvcm.design.data.observations import Observations
from jaxvcm.design.formula.terms import get_source_columns
from jaxvcm.design.spec import Spec
from jaxvcm.error_models.components import find_independent_units
from jaxvcm.error_models.working_design import WorkingDesign
from jaxvcm.records import ModelRecord
from jaxvcm.statistics.findings import REPORT_ALPHA, WARNING_ALPHA, Finding
from jaxvcm.statistics.hypotheses import INFORMATION_TOLERANCE, MIN_P_VALUE
from jaxvcm.statistics.score_tests import ScoreStatistic, run_score_test
from jaxvcm.statistics.working_model import WorkingLinearModel, build_working_model, get_working_parameters

MAX_CHECKED_ROWS = 16_000  # more rows would only detect negligible effects
TESTED_DEGREE = 4
NUISANCE_DEGREE = 6
MIN_DISTINCT_VALUES = 3
MIN_CLUSTERS = 50
MAX_BETWEEN_CLUSTER_SHARE = 0.25
MIN_LOG_RANGE_RATIO = 10
MIN_EXPLAINED_SHARE = 0.01  # of the residual variance
MIN_UNCLUSTERED_SHARE = 0.05


@dataclass(frozen=True, eq=False, kw_only=True)
class CheckSample:
    """The training rows at `row_index`: all of them, or a random sample."""

    record: ModelRecord
    design: Design
    row_index: np.ndarray
    data: Observations

    @property
    def tested_directions(self) -> np.ndarray:
        return build_tested_directions(self.design.spec, self.design.family, self.design.data)

    def build_working_model(self) -> WorkingLinearModel:
        record = self.record
        rows = record.errors.rows
        problem = WorkingDesign(self.design, rows).build_problem(self.row_index)
        # A repeated row is no further evidence about its residual, so frequencies are normalized to mean 1.
        problem = replace(problem, weights=problem.weights / np.mean(record.errors.get_row_counts(self.data)))
        posterior = record.posterior
        parameters = get_working_parameters(record, rows)
        return build_working_model(problem, posterior.mean, parameters, posterior.prior_sd, len(self.data))

    def find_cluster_ids(self) -> np.ndarray | None:
        """Return the independent units, if the working model's rows are not."""
        errors = self.record.errors
        ways = [find_independent_units(component) for component in errors.rows.components if component.is_latent]
        if errors.cluster_ids is not None:
            ways = list(errors.cluster_ids)
        if ways:
            return np.unique(min(ways, key=np.max)[self.row_index], return_inverse=True)[1]
        return np.arange(len(self.data)) if errors.has_sandwich else None


def build_check_sample(record: ModelRecord) -> CheckSample:
    design = record.require_design("check()")
    row_count = len(design.data)
    if row_count <= MAX_CHECKED_ROWS:
        return CheckSample(record=record, design=design, row_index=np.arange(row_count), data=design.data)
    row_index = np.unique(np.random.default_rng(0).integers(row_count, size=MAX_CHECKED_ROWS))
    return CheckSample(record=record, design=design, row_index=row_index, data=design.data.take(row_index))


def check_curvature(sample: CheckSample) -> Iterator[Finding]:
    """Test each numeric modifier that has no varying intercept, with a Bonferroni correction."""
    spec = sample.design.spec
    smoothed_modifiers = {term.modifier for term in spec.marginal_terms if not term.covariate}
    modifiers = dict.fromkeys(term.modifier for term in spec.marginal_terms if term.basis.is_numeric)
    tested_modifiers = [
        source for source in modifiers if source not in smoothed_modifiers and not spec.absorbs_main_effect(source)
    ]
    if not tested_modifiers:
        return
    model = sample.build_working_model()
    for source in tested_modifiers:
        p_value = _test_curvature(sample, model, source)
        if p_value < REPORT_ALPHA / len(tested_modifiers):
            yield Finding(
                kind="curved main effect",
                message=f"the residuals curve along {spec.factors[source].name} ({format_p_value(p_value)}), which is "
                "linear or absent in the formula, so the curvature is attributed to a varying coefficient.",
                remedy=f"Write s({source}) in place of {source}.",
                serious=p_value < WARNING_ALPHA,
            )


def check_linear_covariates(sample: CheckSample) -> Iterator[Finding]:
    """Test each numeric column that enters the model only linearly, with a Bonferroni correction.

    The polynomials are of its ranks, and the test has a sandwich, so that outliers and unequal variance do not decide.
    """
    spec = sample.design.spec
    sorted_values = {source: np.sort(sample.data.values[source]) for source in _find_linear_covariates(spec)}
    sources = [source for source, values in sorted_values.items() if len(np.unique(values)) >= MIN_DISTINCT_VALUES]
    if not sources:
        return

    def build_columns(data: Observations) -> np.ndarray:
        ranks = (np.searchsorted(sorted_values[source], data.values[source]) for source in sources)
        return np.vstack([_evaluate_legendre(rank / len(sample.data), TESTED_DEGREE) for rank in ranks])

    model = sample.build_working_model()
    cluster_ids = sample.find_cluster_ids()
    row_score, min_information = _compute_added_score(sample, model, build_columns, np.arange(len(sample.data)))
    score = row_score if cluster_ids is None else _compute_added_score(sample, model, build_columns, cluster_ids)[0]
    run_test = partial(run_score_test, is_ordered=False, residual_df=None, min_information=min_information)
    for source, root in zip(sources, np.split(np.eye(len(score.score)), len(sources), axis=1)):
        share = run_test(ScoreStatistic(score.score, score.information), root).statistic / len(sample.data)
        # Few clusters give no power. They cannot explain a large curvature of a column that varies within them.
        uses_rows = (
            cluster_ids is not None
            and score.cluster_count < MIN_CLUSTERS
            and share > MIN_UNCLUSTERED_SHARE
            and _varies_within_clusters(sample.data.values[source], cluster_ids)
        )
        p_value = run_test(row_score if uses_rows else score, root).p_value
        if p_value < REPORT_ALPHA / len(sources) and share > MIN_EXPLAINED_SHARE:
            name = spec.factors[source].name
            lowest, highest = sorted_values[source][[0, -1]]
            can_take_log = not source.endswith(")") and 0 < MIN_LOG_RANGE_RATIO * lowest < highest
            yield Finding(
                kind="curved covariate",
                message=f"the residuals curve along {name} ({format_p_value(p_value)}), which the formula holds "
                "linear, so estimates that depend on it can be biased.",
                remedy=f"Add s({source}){f', or use log({source})' if can_take_log else ''}.",
                serious=False,
            )


def _find_linear_covariates(spec: Spec) -> list[str]:
    """Return the numeric sources of ordinary columns that are no modifier, and share no data column with another."""
    column_sources = dict.fromkeys(source for column in spec.columns for source, _ in column.product)
    modifiers = {term.modifier for term in spec.marginal_terms}
    use_counts = Counter(name for source in {*column_sources, *modifiers} for name in get_source_columns(source))
    return [
        source
        for source in column_sources
        if source not in modifiers
        and not spec.factors[source].is_categorical
        and any(use_counts[name] == 1 for name in get_source_columns(source))
    ]


def _varies_within_clusters(values: np.ndarray, cluster_ids: np.ndarray) -> bool:
    cluster_means = np.bincount(cluster_ids, values) / np.bincount(cluster_ids)
    return bool(cluster_means[cluster_ids].var() < MAX_BETWEEN_CLUSTER_SHARE * values.var())


def format_p_value(p_value: float) -> str:
    return f"p = {p_value:.1g}" if p_value >= MIN_P_VALUE else f"p < {MIN_P_VALUE:g}"


def _evaluate_legendre(fractions: np.ndarray, degree: int) -> np.ndarray:
    """Return the polynomials of degree 1 to `degree` on [0, 1], of shape `(degree, rows)`."""
    return np.polynomial.legendre.legvander(2 * fractions - 1, degree).T[1:]


def _compute_added_score(
    sample: CheckSample,
    model: WorkingLinearModel,
    build_columns: Callable[[Observations], np.ndarray],
    cluster_ids: np.ndarray | None,
) -> tuple[ScoreStatistic, float]:
    """Return the score of the columns, whitened like the model's own, and the information that is rounding error."""
    columns = build_columns(sample.data)
    rows = sample.record.errors.rows
    row_information = model.row_information
    if rows.noise is not None and model.problem.family.is_location_family:
        own_weight, previous_weight = rows.noise_filter
        columns *= own_weight[sample.row_index]
        row_information = row_information * own_weight[sample.row_index] ** 2
        if previous_weight is not None:
            previous_data = sample.design.data.take(rows.noise.previous_index[sample.row_index])
            columns += previous_weight[sample.row_index] * build_columns(previous_data)
    if (layout := sample.design.spec.class_layout) is not None:  # each column enters each tested direction in turn
        directions = np.pad(sample.tested_directions, ((0, 0), (0, layout.constant_count)))
        columns = np.kron(columns[:, None], directions[:, :, None])
    min_information = INFORMATION_TOLERANCE * len(sample.data) * float(np.mean(row_information))
    return model.compute_added_column_score(columns, cluster_ids), min_information


def _test_curvature(sample: CheckSample, model: WorkingLinearModel, source: str) -> float:
    z = sample.data.values[source]
    terms = [term for term in sample.design.spec.marginal_terms if term.modifier == source]

    def build_columns(data: Observations) -> np.ndarray:
        polynomials = _evaluate_legendre((data.values[source] - z.min()) / (np.ptp(z) or 1), NUISANCE_DEGREE)
        # Too few bins also leave a pattern along z. Polynomials times each covariate absorb it.
        nuisance_columns = [polynomials * data.compute_product(term.covariate) / term.covariate_rms for term in terms]
        return np.vstack([polynomials[:TESTED_DEGREE], *nuisance_columns])

    score, min_information = _compute_added_score(sample, model, build_columns, sample.find_cluster_ids())
    directions = np.eye(len(score.score))
    tested_count = TESTED_DEGREE * len(sample.tested_directions)
    for direction in directions[tested_count:]:
        if score.compute_information_along(direction) > min_information:
            score = score.project_out(direction)
    result = run_score_test(
        score,
        directions[:, :tested_count],
        is_ordered=False,
        residual_df=model.residual_df if model.problem.family.is_quadratic else None,
        min_information=min_information,
    )
    return result.p_value
