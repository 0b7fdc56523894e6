"""The printed description of a design, and its warnings."""

import textwrap

import numpy as np
import numpyro.distributions as dist

from jaxvcm.core.families.classes import ClassFamily
from jaxvcm.core.scale_models import get_scale_site
from jaxvcm.design.absorption.redundancy import MEAN_PREFIX
from jaxvcm.design.build import Design
from jaxvcm.design.columns import INTERCEPT_NAME
from jaxvcm.design.correlated_terms import LKJ_CONCENTRATION
from jaxvcm.design.formula.terms import get_group_name
from jaxvcm.design.identification import find_unidentified_bins
from jaxvcm.design.priors import get_prior_names, get_prior_targets
from jaxvcm.design.spec import Spec, Term
from jaxvcm.errors import format_list

LINE_WIDTH = 110
CONTINUATION_INDENT = " " * 6
MAX_PRINTED_EDGES = 21
MAX_PRINTED_COLUMNS = 50


def describe_design(design: Design) -> str:
    spec = design.spec
    dropped_note = f" ({spec.dropped_row_count:,} dropped as incomplete)" if spec.dropped_row_count else ""
    lines = [f"Model: {spec.formula}", _describe_family(design), f"Rows: {len(design.data):,}{dropped_note}"]
    roles = {"Weights": spec.weights, "Offset": spec.offset, "Trials": spec.trials}
    lines += [f"{role}: {spec.factors[source].name}" for role, source in roles.items() if source]
    lines += describe_absorption(spec)

    lines.append("Terms:")
    column_names = [name for name, linear_map in design.structure.reported_maps.items() if linear_map.labels is None]
    if column_names:
        lines.append(f"  {format_list(column_names, MAX_PRINTED_COLUMNS)}")
    for term in spec.terms:
        lines += _describe_term(design, term)

    lines.append("Priors:")
    priors = _describe_priors(design)
    name_width = max(map(len, priors))
    lines += [f"  {name:<{name_width}} ~ {text}" for name, text in priors.items()]
    return "\n".join(textwrap.fill(line, LINE_WIDTH, subsequent_indent=CONTINUATION_INDENT) for line in lines)


def describe_absorption(spec: Spec) -> list[str]:
    """Return a line about the absorbed effects, and one each about any rows and terms that they removed."""
    absorption = spec.absorption
    if absorption is None:
        return []
    factors = [
        f"{get_group_name(source)} ({len(spec.factors[source].levels):,} levels)" for source in absorption.sources
    ]
    lines = [f"Absorbed: {', '.join(factors)}; {spec.absorbed_count + 1:,} degrees of freedom"]
    counts = {"singletons": absorption.singleton_count, "in groups of zeros": absorption.zero_count}
    if any(counts.values()):
        lines.append(f"Dropped rows: {', '.join(f'{count:,} {label}' for label, count in counts.items() if count)}")
    if names := [*absorption.removed_terms, *absorption.removed_automatic_terms]:
        lines.append(f"Left out as absorbed: {format_list(names, MAX_PRINTED_COLUMNS)}")
    return lines


def get_design_warnings(design: Design) -> list[str]:
    """Return messages about merged quantile edges and unidentified bins."""
    messages = []
    for term in design.spec.terms:
        if term.parent_term:  # An automatic intercept would repeat its parent's warnings.
            continue
        if term.merged_edge_count:
            messages.append(
                f"Tied values of {design.spec.factors[term.modifier].name!r} merged {term.merged_edge_count} quantile "
                f"edges, so {term.name} has {term.basis.bin_count} bins."
            )
        if bin_indices := find_unidentified_bins(design.structure, term):
            messages.append(_describe_unidentified_bins(design, term, bin_indices))
    return messages


def get_absorbed_term_warnings(spec: Spec) -> list[str]:
    if spec.absorption is None or not spec.absorption.removed_terms:
        return []
    names = spec.absorption.removed_terms
    remedy = "Remove what is absorbed from the formula, or pool the levels with (1 | g)."
    if any(name.startswith(MEAN_PREFIX) for name in names):
        remedy = "A curve whose mean is absorbed is centered; read it with contrast()."
    return [f"The fixed effects absorb {format_list(names, MAX_PRINTED_COLUMNS)}, which the model leaves out. {remedy}"]


def get_unused_prior_warnings(design: Design) -> list[str]:
    unused_names = set(design.structure.priors) - set(get_prior_names(design.spec, design.family))
    return [
        f"The prior on {name!r} is not used: with this basis the model has no such parameter. Remove it, or set basis=."
        for name in sorted(unused_names)
    ]


def describe_classes(spec: Spec, family: ClassFamily) -> str:
    labels = [str(label) for label in spec.factors[spec.outcome].levels]
    if family.is_ordered:
        return f"the classes are {' < '.join(labels)}"
    return f"log odds of {', '.join(labels[1:])} against {labels[0]}"


def _describe_family(design: Design) -> str:
    text = f"Family: {design.family.label} ({design.family.link.name} link)"
    if isinstance(design.family, ClassFamily):
        return f"{text}; {describe_classes(design.spec, design.family)}"
    if not design.family.is_binary:
        return text
    outcome = design.spec.factors[design.spec.outcome]
    event = outcome.levels[-1] if outcome.is_categorical else 1
    return f"{text}; the event is {outcome.name} = {event!r}"


def _describe_term(design: Design, term: Term) -> list[str]:
    factor = design.spec.factors[term.modifier]
    row_counts = design.count_rows_per_bin(term)
    automatic_note = " (added automatically)" if term.parent_term and term.along is None else ""
    along_name = design.spec.factors[term.along or term.modifier].name
    title = f"  {term.name} along {along_name}{automatic_note}: {term.basis.describe()}"
    if not term.basis.is_numeric or term.is_surface:
        connector = ", each with" if any(margin.get_positions() for margin in term.basis.margins) else " of"
        return [f"{title}{connector} {row_counts.min():,} to {row_counts.max():,} rows"]
    if term.merged_edge_count:
        title += f" ({term.merged_edge_count} tied quantile edges merged)"
    edges = [factor.format_value(edge) for edge in term.basis.edges]
    if len(edges) > MAX_PRINTED_EDGES:
        edges = [*edges[:3], "...", *edges[-2:]]
        row_count_text = f"{row_counts.min()} to {row_counts.max()}"
    else:
        row_count_text = format_list(row_counts, MAX_PRINTED_EDGES)
    return [title, f"    edges: {', '.join(edges)}", f"    rows per bin: {row_count_text}"]


def _describe_priors(design: Design) -> dict[str, str]:
    """Return each prior in the units of the data, under the name that `priors=` accepts."""
    user_priors = design.structure.priors
    descriptions = {}
    for name, target in get_prior_targets(design.spec).items():
        block = design.prior.blocks[target.block_index]
        if name in user_priors:
            descriptions[name] = _format_distribution(user_priors[name]) + _get_prior_note(design.spec, name)
        elif block.constrained is None or not block.constrained[target.innovation_index].all():
            loc = np.mean(block.loc[target.innovation_index] * target.unit)
            sd = np.mean(block.scale[target.innovation_index] * target.unit)
            is_centered = name.endswith(".level")
            note = ", each bin's departure from the mean" if is_centered else _get_prior_note(design.spec, name)
            descriptions[name] = f"Normal({loc:.4g}, {sd:.4g}){note}"
    if design.family.has_classes and INTERCEPT_NAME in descriptions.keys() - user_priors.keys():
        del descriptions[INTERCEPT_NAME]
        name = "cutpoints" if design.spec.layout.constant_count else INTERCEPT_NAME
        descriptions[name] = f"Normal(the classes' marginal log odds, {design.family.link.column_prior_scale:g})"
    for block in design.prior.blocks:
        if block.scale_model.scale_prior is not None:
            descriptions[get_scale_site(block.name)] = _format_distribution(block.scale_model.scale_prior)
    for name, prior in design.prior.get_correlation_priors().items():
        descriptions[name] = _format_distribution(prior) if name in user_priors else f"LKJ({LKJ_CONCENTRATION:g})"
    return descriptions | {name: _format_distribution(prior) for name, prior in design.prior.parameters.items()}


def _get_prior_note(spec: Spec, name: str) -> str:
    if any(term.mean_column is not None and spec.columns[term.mean_column].name == name for term in spec.terms):
        return ", the mean coefficient"
    if name == INTERCEPT_NAME and any(column.center for column in spec.columns):
        return ", at the columns' means"
    return ""


def _format_distribution(distribution: dist.Distribution) -> str:
    arguments = [getattr(distribution, name, np.zeros(0)) for name in distribution.arg_constraints]
    scalars = ", ".join(f"{float(argument):.4g}" for argument in arguments if np.size(argument) == 1)
    return f"{type(distribution).__name__}({scalars})"


def _describe_unidentified_bins(design: Design, term: Term, bin_indices: list[int]) -> str:
    factor = design.spec.factors[term.modifier]
    row_counts = design.count_rows_per_bin(term)
    bins = format_list(
        term.basis.format_bin(factor, index) + (f" with {row_counts[index]} rows" if row_counts[index] else ", empty")
        for index in bin_indices
    )
    message = (
        f"{term.name} along {factor.name} is not identified in {bins}; it is left blank (NaN) there. Use fewer bins, "
        "edges='quantile', or leave bins out to learn a smooth curve."
    )
    if any(level_index is not None for _, level_index in term.covariate):
        message += " If the reference level is rare, choose another with C(g, levels=[...])."
    return message
