"""The text of a term's panel."""

from jaxvcm.design.spec import Spec, Term
from jaxvcm.options import EffectScale
from jaxvcm.records import CurveRecord
from jaxvcm.statistics.level_comparison import LevelComparison
from jaxvcm.statistics.main_effects import get_covariate_means
from jaxvcm.statistics.retransformation import describe_ratio

GENERIC_GROUP_LABELS = ["rows: the panel's level", "rows: its reference"]


def format_effect_label(record: CurveRecord, term: Term, scale: EffectScale) -> str:
    """Return the label of the effect's axis. A factor's level is left to `format_title`."""
    spec = record.structure.spec
    link = record.structure.family.link
    outcome_name = record.structure.describe_outcome()
    subject = _format_covariate(spec, term) or spec.factors[term.along or term.modifier].name
    if scale == "ratio":
        return f"{describe_ratio(record.structure)} for {subject}"
    return f"{'Effect' if term.covariate else 'Main effect'} of {subject} on {outcome_name}{link.unit_label}"


def format_title(record: CurveRecord, term: Term, comparison: LevelComparison | None) -> str:
    """Return the levels that the term compares, or the covariates at whose means a main effect is drawn."""
    spec = record.structure.spec
    if comparison is not None and comparison.reference is None:
        return comparison.format_condition(spec, comparison.value)
    if comparison is not None and spec.factors[comparison.source].levels:
        level, reference = (comparison.format_level(spec, value) for value in comparison.get_values())
        return f"{level} vs. {reference}"
    if term.covariate:
        return ""
    means = get_covariate_means(record, term.modifier)
    others = [other for other in spec.terms if other.name in means]
    names = dict.fromkeys(_format_covariate(spec, other) for other in others)
    if others and all(spec.factors[source].levels for other in others for source, _ in other.covariate):
        return f"Mean over the levels of {', '.join(names)}"
    return f"At the {'means' if len(names) > 1 else 'mean'} of {', '.join(names)}" if names else ""


def format_group_labels(spec: Spec, comparisons: list[LevelComparison | None]) -> list[str]:
    """Return the legend's names for the two halves of a split histogram, which all panels share."""
    distinct = {comparison for comparison in comparisons if comparison is not None}
    labels = []
    for index, generic_label in enumerate(GENERIC_GROUP_LABELS):
        conditions = {
            _format_group(spec, each, values[index]) for each in distinct if index < len(values := each.get_values())
        }
        labels.append(f"rows: {conditions.pop()}" if len(conditions) == 1 else generic_label)
    return labels


def _format_group(spec: Spec, comparison: LevelComparison, value: float) -> str:
    """A number needs its column's name. A label does not, since the panel's title has it too."""
    has_labels = spec.factors[comparison.source].levels
    return comparison.format_level(spec, value) if has_labels else comparison.format_condition(spec, value)


def _format_covariate(spec: Spec, term: Term) -> str:
    return ":".join(spec.factors[source].name for source, _ in term.covariate)
