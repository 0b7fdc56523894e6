"""Construction of a `Spec` from a formula and the training rows."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxvcm.core.arrays import Array
from jaxvcm.core.families import ResponseFamily
from jaxvcm.core.families.classes import ClassFamily
from jaxvcm.design.absorption.rows import check_absorbing_family, find_informative_rows
from jaxvcm.design.class_predictors import check_class_spec
from jaxvcm.design.columns import build_columns, select_ordinary_terms
from jaxvcm.design.data.classes import encode_classes
from jaxvcm.design.data.factors import learn_factor
from jaxvcm.design.data.frames import convert_to_floats, find_complete_rows, infer_column_kind, require_columns
from jaxvcm.design.data.observations import Observations
from jaxvcm.design.data.validation import normalize_weights, validate_outcome, validate_weights
from jaxvcm.design.formula.expressions import parse_expression
from jaxvcm.design.formula.terms import (
    Formula,
    VaryingCall,
    extract_offset,
    get_role_source,
    get_source_columns,
    parse_formula,
)
from jaxvcm.design.group_ids import check_numeric_modifiers
from jaxvcm.design.limits import MAX_ABSORBED_LEVEL_COUNT, MAX_LEVEL_COUNT, check_design_size
from jaxvcm.design.spec import Absorption, Factor, Spec
from jaxvcm.design.surfaces import build_pair_factors
from jaxvcm.design.term_expansion import add_automatic_intercepts, expand_calls
from jaxvcm.design.terms import build_terms, find_block_diagonal_terms
from jaxvcm.errors import DataError
from jaxvcm.options import MissingPolicy, WeightType
from jaxvcm.runtime.threads import parallel_map

MAX_OFFSET_RANGE = 100  # On a log or logit scale.


class RoleSources(NamedTuple):
    weights: str | None = None
    offset: str | None = None
    trials: str | None = None


def build_spec(
    formula: str,
    frame: pd.DataFrame,
    family: ResponseFamily,
    roles: Mapping[str, str | None],
    missing: MissingPolicy,
    center_columns: bool,
    *,
    weight_type: WeightType | None = None,
    extra_columns: Sequence[str] = (),
) -> tuple[Spec, Observations, np.ndarray | None]:
    """Return the spec, the training observations, and the mask of the rows kept (None if all are).

    `roles` maps `"weights"`, `"offset"` and `"trials"` to a column's name, an expression or None. Weights other than
    frequencies are scaled to a mean of 1. A kept row also has a value in each of `extra_columns`.
    """
    sources = RoleSources(**{role: _parse_role(role, name, frame) for role, name in roles.items()})
    role_columns = [name for source in sources if source for name in get_source_columns(source)]
    parsed = parse_formula(formula, [name for name in frame.columns if name not in role_columns])
    parsed, offset = extract_offset(parsed, sources.offset)
    sources = sources._replace(offset=offset)
    role_columns += get_source_columns(offset) if offset else []
    formula_columns = list(dict.fromkeys(name for source in parsed.sources for name in get_source_columns(source)))
    require_columns(frame, formula_columns)
    require_columns(frame, [*role_columns, *extra_columns], DataError)
    if len(frame) == 0:
        raise DataError("The data have no rows. Check the filter or the file that they came from.")

    used_columns = list(dict.fromkeys([*formula_columns, *role_columns, *extra_columns]))
    kept_mask = find_complete_rows(frame, used_columns, missing)
    dropped_row_count = 0 if kept_mask is None else int((~kept_mask).sum())
    if sources.weights:
        kept_mask = _exclude_zero_weights(sources.weights, frame[used_columns], kept_mask)
    if kept_mask is not None:
        frame = frame.loc[kept_mask, used_columns]
    parsed = replace(parsed, calls=tuple(_convert_boolean_modifier(call, frame) for call in parsed.calls))

    if parsed.absorbed_sources:
        check_absorbing_family(family, get_source_columns(parsed.absorbed_sources[0]))

    def learn_rows(frame: pd.DataFrame) -> tuple[dict[str, Factor], Observations]:
        factors, data = _learn_factors(parsed, sources, frame, weight_type)
        if isinstance(family, ClassFamily):
            outcome = parsed.outcome
            factors[outcome], data.values[outcome] = encode_classes(
                family, outcome, factors[outcome], data.values[outcome], frame
            )
        validate_outcome(family, factors, data.values, data.index, outcome=parsed.outcome, trials=sources.trials)
        return factors, data

    factors, data = learn_rows(frame)
    absorption = None
    if parsed.absorbed_sources:
        mask, singleton_count, zero_count = find_informative_rows(
            [data.values[source] for source in parsed.absorbed_sources],
            data.weights if weight_type in (None, "frequency") else 1.0,
            None if family.link.is_identity else data.values[parsed.outcome],
        )
        absorption = Absorption(sources=parsed.absorbed_sources, singleton_count=singleton_count, zero_count=zero_count)
        if not mask.all():
            factors, data = learn_rows(frame.loc[mask, used_columns])
            kept_mask = np.ones(len(mask), bool) if kept_mask is None else kept_mask
            kept_mask[np.flatnonzero(kept_mask)] = mask
    if sources.offset and factors[sources.offset].kind != "number":
        raise DataError(f"The offset {factors[sources.offset].name!r} must be numeric. Convert the column.")

    factors |= build_pair_factors(parsed, factors, data)
    check_numeric_modifiers(parsed, factors, data)
    calls = add_automatic_intercepts(parsed)
    columns = build_columns(select_ordinary_terms(parsed, calls, factors), factors, data, family, center_columns)
    outcome_center, outcome_scale = compute_outcome_center_and_scale(family, data, parsed.outcome, sources)
    bound_family = family.bind_outcome(len(factors[parsed.outcome].levels), 1.0)
    layout = bound_family.layout if isinstance(bound_family, ClassFamily) else None
    terms = build_terms(expand_calls(calls, columns, factors), factors, data, layout.copy_count if layout else 1)
    block_diagonal_terms = [] if absorption else find_block_diagonal_terms(terms)
    spec = Spec(
        formula=formula,
        family_name=family.name,
        outcome=parsed.outcome,
        factors=factors,
        columns=columns,
        terms=(*(term for term in terms if term not in block_diagonal_terms), *block_diagonal_terms),
        outcome_center=outcome_center,
        outcome_scale=outcome_scale,
        weights=sources.weights,
        offset=sources.offset,
        trials=sources.trials,
        block_diagonal_term_count=len(block_diagonal_terms),
        dropped_row_count=dropped_row_count,
        absorption=absorption,
        class_layout=layout,
    )
    if isinstance(family, ClassFamily):
        check_class_spec(spec, family)
    check_design_size(spec, len(data))
    return spec, data, kept_mask


def _parse_role(role: str, name: str | None, frame: pd.DataFrame) -> str | None:
    if name is None:
        return None
    if not isinstance(name, str):
        raise DataError(f"{role}= names a column; got a {type(name).__name__}. Add it to the data first.")
    return get_role_source(name, frame.columns)


def _exclude_zero_weights(source: str, frame: pd.DataFrame, kept_mask: np.ndarray | None) -> np.ndarray | None:
    """Remove the rows of weight 0 from `kept_mask`, so that they affect no edges, levels or scales."""
    mask = np.ones(len(frame), bool) if kept_mask is None else kept_mask.copy()
    factor, weights = learn_factor(source, frame[mask])
    validate_weights(factor, weights, frame.index[mask])
    mask[mask] = weights > 0
    return None if mask.all() else mask


def _convert_boolean_modifier(call: VaryingCall, frame: pd.DataFrame) -> VaryingCall:
    """Treat a Boolean modifier as categorical."""
    column = parse_expression(call.modifier).column
    is_boolean = column is not None and infer_column_kind(frame[column])[0] == "boolean"
    return replace(call, modifier=f"C({call.modifier})") if is_boolean else call


def _learn_factors(
    formula: Formula, role_sources: RoleSources, frame: pd.DataFrame, weight_type: WeightType | None
) -> tuple[dict[str, Factor], Observations]:
    weights: Array = learn_factor(role_sources.weights, frame)[1] if role_sources.weights else 1.0
    if role_sources.weights:
        weights = normalize_weights(role_sources.weights, weights, weight_type)
    sources = list(dict.fromkeys([*formula.sources, *filter(None, role_sources)]))
    limits = dict.fromkeys(formula.absorbed_sources, MAX_ABSORBED_LEVEL_COUNT)
    results = parallel_map(
        lambda source: learn_factor(source, frame, weights, limits.get(source, MAX_LEVEL_COUNT)), sources
    )
    factors = {source: factor for source, (factor, _) in zip(sources, results)}
    values = {source: column for source, (_, column) in zip(sources, results)}
    numeric_columns = [get_source_columns(source) for source in sources if not factors[source].is_categorical]
    operand_names = {name for names in numeric_columns if len(names) > 1 for name in names}
    operands = {name: convert_to_floats(*infer_column_kind(frame[name])) for name in sorted(operand_names)}
    return factors, Observations(values, frame.index, weights, operands)


def compute_outcome_center_and_scale(
    family: ResponseFamily, data: Observations, outcome: str, sources: RoleSources
) -> tuple[float, float]:
    """Return a typical value of the linear predictor, and the size of a large change in it."""
    y = data.values[outcome]
    offset = data.get_values(sources.offset, 0.0)
    if family.link.is_identity:
        summary = data.summarize_values(y - offset if sources.offset else y)
        return summary.mean, summary.sd or 1.0
    if np.ptp(offset) > MAX_OFFSET_RANGE:
        raise DataError(
            f"The offset {sources.offset} spans {np.ptp(offset):.4g} on the {family.link.name} scale, which no data "
            f"can support. If it is an exposure, write offset='log({sources.offset})'."
        )
    if family.has_classes:  # each log odds has its own center
        return 0.0, 1.0
    return float(family.link.compute_intercept(y, data.get_values(sources.trials, 1.0), offset, data.weights)), 1.0
