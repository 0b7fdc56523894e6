"""Paired comparison of models on the same rows: elpd_diff = sum_i w_i (elpd_i - reference elpd_i)."""

from collections.abc import Hashable, Mapping

import numpy as np
import pandas as pd

from jaxvcm.design.build import Design
from jaxvcm.errors import DataError, format_list, warn
from jaxvcm.options import CriterionName
from jaxvcm.records import ModelRecord
from jaxvcm.statistics.criteria import (
    Criterion,
    ScoreUnits,
    compute_criterion,
    compute_marginal_criterion,
    compute_weighted_total,
    get_score_units,
    has_pointwise_likelihood,
)

MAX_UNRELIABLE_FRACTION = 0.01  # fewer rows have a negligible effect on the total
SAME_ROWS_REMEDY = "Fit both to the same rows, in the same order"


def compare_models[Name: Hashable](records: Mapping[Name, ModelRecord], criterion: CriterionName) -> pd.DataFrame:
    """Return a row for each model, by decreasing elpd."""
    designs = {name: record.require_design("compare()") for name, record in records.items()}
    first_name, *other_names = designs
    for name in other_names:
        if reason := _get_comparison_error(designs[first_name], designs[name]):
            raise DataError(f"{first_name!r} and {name!r} cannot be compared: {reason}.")
    # All models are scored in one way, under the widest dependence that any of them allows for.
    reference = max(records.values(), key=_rank_dependence)
    is_marginal = not all(map(has_pointwise_likelihood, records.values()))
    units = get_score_units(reference, is_marginal)
    criteria = {
        name: compute_marginal_criterion(record, criterion, reference.errors, units)
        if is_marginal
        else compute_criterion(record, criterion)
        for name, record in records.items()
    }
    warn_if_loo_unreliable(criteria)
    best = max(criteria.values(), key=lambda value: value.elpd)
    table = build_paired_table(criteria, best, units)
    table.insert(2, "se", [value.se for value in criteria.values()])
    return table.sort_values("elpd", ascending=False).rename_axis("model")


def build_paired_table[Name: Hashable](
    criteria: Mapping[Name, Criterion], reference: Criterion, units: ScoreUnits
) -> pd.DataFrame:
    rows = []
    for criterion in criteria.values():
        elpd_diff, se_diff = compute_weighted_total(criterion.pointwise - reference.pointwise, units)
        rows.append([criterion.deviance, criterion.elpd, elpd_diff, se_diff, criterion.p_eff])
    return pd.DataFrame(rows, index=list(criteria), columns=["deviance", "elpd", "elpd_diff", "se_diff", "p_eff"])


def warn_if_loo_unreliable[Name: Hashable](criteria: Mapping[Name, Criterion]) -> None:
    unreliable_models = [
        repr(name)
        for name, criterion in criteria.items()
        if len(criterion.unreliable_rows) > MAX_UNRELIABLE_FRACTION * len(criterion.pointwise)
    ]
    if unreliable_models:
        warn(
            f"Leave-one-out is optimistic for {format_list(unreliable_models)}: Pareto k is high in over "
            f"{MAX_UNRELIABLE_FRACTION:.0%} of the rows. Prefer a simpler model where the comparison is close."
        )


def _rank_dependence(record: ModelRecord) -> tuple[int, ...]:
    errors = record.errors
    cluster_counts = errors.cluster_counts
    return len(cluster_counts), -min(cluster_counts, default=0), errors.has_sandwich, len(errors.rows.components)


def _have_same_outcome(first: Design, second: Design) -> bool:
    """Class indices depend on each model's order of the classes, so they are renumbered by first appearance."""
    outcomes = [design.data.values[design.spec.outcome] for design in (first, second)]
    if first.family.has_classes and second.family.has_classes:
        outcomes = [pd.factorize(outcome)[0] for outcome in outcomes]
    return np.array_equal(*outcomes)


def _get_comparison_error(first: Design, second: Design) -> str | None:
    if len(first.data) != len(second.data):
        return f"they were fitted to different rows ({len(first.data):,} and {len(second.data):,}). {SAME_ROWS_REMEDY}"
    if not _have_same_outcome(first, second):
        return f"they were fitted to different rows or outcomes. {SAME_ROWS_REMEDY}, with the outcome on one scale"
    if np.any(first.data.weights != second.data.weights):
        return "their rows have different weights. Use the same weights"
    if first.family.loss != second.family.loss:
        return "a quantile is scored by its own loss. Compare it with other fits of family='quantile' at the same tau"
    if first.family.is_discrete != second.family.is_discrete:
        return "one gives probabilities of counts and the other a density. Use families of one kind"
    return None
