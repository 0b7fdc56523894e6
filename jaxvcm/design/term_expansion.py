"""Expansion of a formula's `vc` and `s` calls into named terms, including the automatic intercepts."""

from collections import Counter
from dataclasses import dataclass, replace

from jaxvcm.design.columns import expand_group_slopes
from jaxvcm.design.formula.terms import ExpandedCall, Formula, VaryingCall, get_group_name, get_source_columns
from jaxvcm.design.spec import Column, Factor, Product, TermOptions
from jaxvcm.errors import FormulaError


@dataclass(frozen=True, kw_only=True)
class UnresolvedTerm:
    """The fields of a `Term` that are known before its basis is selected and its covariate is centered."""

    name: str
    covariate: Product
    modifier: str
    options: TermOptions
    mean_column: int | None = None
    parent_term: str | None = None
    may_center: bool = True
    along: str | None = None
    correlation_set: int | None = None


def add_automatic_intercepts(formula: Formula) -> list[ExpandedCall]:
    """Return the written calls, followed by s(z) for each modifier z that has no main effect."""
    if () not in formula.ordinary_terms:
        return [ExpandedCall(replace(call, replaces_intercept=not call.covariate)) for call in formula.calls]
    calls = [ExpandedCall(call) for call in formula.calls]
    excluded = [
        (1, {name for source in term for name in get_source_columns(source)}) for term in formula.ordinary_terms
    ]
    excluded += [_get_main_effect_key(call) for call in formula.calls if not call.covariate or not call.adds_intercept]
    for call in formula.calls:
        if (key := _get_main_effect_key(call)) not in excluded:
            calls.append(ExpandedCall(VaryingCall((), call.modifier, call.options), parent=call))
            excluded.append(key)
    return calls


def _get_main_effect_key(call: VaryingCall) -> tuple[int, set[str]]:
    """Return the number of modifiers and their columns. No ordinary term, such as u:v, stands for a surface."""
    return len(call.options.margins), set(get_source_columns(call.modifier))


def expand_calls(
    calls: list[ExpandedCall], columns: tuple[Column, ...], factors: dict[str, Factor]
) -> list[UnresolvedTerm]:
    """Return a term for each varying intercept, and for each ordinary column of each call's covariate."""
    _reject_repeated_calls([call for call, _ in calls])
    modifier_counts = Counter(frozenset(call.covariate) for call, _ in calls)
    terms: list[UnresolvedTerm] = []
    first_term_names: dict[VaryingCall, str] = {}
    constant_columns = (column_index for column_index, column in enumerate(columns) if not column.product)
    correlation_sets: dict[object, int] = {}
    group_terms: list[UnresolvedTerm] = []
    for call, parent in calls:
        modifier_name = factors[call.modifier].name
        correlation_set = None
        if (effect := call.group_effect) is not None and effect.is_correlated:
            correlation_set = correlation_sets.setdefault((effect.group, effect.left_terms), len(correlation_sets))
        if not call.covariate:
            includes_level = call.replaces_intercept and not factors[call.modifier].is_categorical
            intercept = UnresolvedTerm(
                name=factors[call.modifier].main_effect_name,
                covariate=(),
                modifier=call.modifier,
                options=call.options,
                mean_column=next(constant_columns, None) if includes_level else None,
                parent_term=first_term_names[parent] if parent else None,
                correlation_set=correlation_set,
            )
            terms.append(intercept)
            group_terms += _expand_groups(call, intercept, factors)
            continue
        for name, product, column_index in _find_covariate_columns(call, columns, factors):
            has_one_modifier = modifier_counts[frozenset(call.covariate)] == 1
            is_mean_assigned = any(term.mean_column == column_index for term in terms)
            term = UnresolvedTerm(
                name=name if has_one_modifier else f"vc({name}, along={modifier_name})",
                covariate=product,
                modifier=call.modifier,
                options=call.options,
                mean_column=None if is_mean_assigned else column_index,
                may_center=not call.is_group_effect,
                correlation_set=correlation_set,
            )
            terms.append(term)
            group_terms += _expand_groups(call, term, factors)
            first_term_names.setdefault(call, term.name)
    set_sizes = Counter(term.correlation_set for term in terms)
    terms = [term if set_sizes[term.correlation_set] > 1 else replace(term, correlation_set=None) for term in terms]
    return [*terms, *group_terms, *_build_group_intercepts(calls, columns, factors)]


def _expand_groups(call: VaryingCall, term: UnresolvedTerm, factors: dict[str, Factor]) -> list[UnresolvedTerm]:
    """Return the term of the groups' deviations from the curve `term`, if `call` has `groups=`."""
    if call.groups is None:
        return []
    group_name = get_group_name(call.groups)
    if factors[call.modifier].is_categorical:
        raise FormulaError(
            f"groups={group_name} needs a numeric modifier, but {factors[call.modifier].name!r} is categorical. For "
            f"nested effects write ({':'.join(call.covariate) or 1} | {get_group_name(call.modifier)}/{group_name})."
        )
    name = f"{term.name}|{group_name}"
    return [
        UnresolvedTerm(
            name=name,
            covariate=term.covariate,
            modifier=call.groups,
            options=TermOptions(),
            parent_term=term.name,
            along=call.modifier,
        )
    ]


def _build_group_intercepts(
    calls: list[ExpandedCall], columns: tuple[Column, ...], factors: dict[str, Factor]
) -> list[UnresolvedTerm]:
    """Return a main effect for each group of a `vc`, unless the formula has an intercept of its own for them."""
    if all(column.product for column in columns):
        return []
    group_sources = [source for column in columns if len(column.product) == 1 for source, _ in column.product]
    group_sources += [call.groups or call.modifier for call, _ in calls if not call.covariate]
    group_names = set(map(get_group_name, group_sources))
    terms = []
    for call, _ in calls:
        if call.groups and call.adds_intercept and get_group_name(call.groups) not in group_names:
            group_names.add(get_group_name(call.groups))
            name = f"s({factors[call.modifier].name})"
            intercept = UnresolvedTerm(name=name, covariate=(), modifier=call.modifier, options=call.options)
            terms += _expand_groups(call, intercept, factors)
    return terms


def _reject_repeated_calls(calls: list[VaryingCall]) -> None:
    call_counts = Counter((tuple(sorted(call.covariate)), call.modifier) for call in calls)
    for (covariate, modifier), call_count in call_counts.items():
        if call_count > 1:
            raise FormulaError(
                f"vc({':'.join(covariate) or 1}, along={modifier}) is written {call_count} times. Keep one."
            )


def _find_covariate_columns(
    call: VaryingCall, columns: tuple[Column, ...], factors: dict[str, Factor]
) -> list[tuple[str, Product, int | None]]:
    """Return the name, product and index of each column of the covariate. A group effect need not have a column."""
    covariate = ":".join(call.covariate)
    factor_count = sum(bool(factors[source].levels) for source in call.covariate)
    if call.group_effect is not None:
        column_indices = {frozenset(column.product): index for index, column in enumerate(columns)}
        return [
            (name, product, column_indices.get(frozenset(product)))
            for product, name in expand_group_slopes(list(call.group_effect.left_terms), factors).items()
            if product and _find_owning_term(product, call.group_effect.left_terms) == call.covariate
        ]
    if factor_count > 1:
        raise FormulaError(f"The covariate {covariate} has {factor_count} factors. Combine them in one column.")
    return [
        (column.name, column.product, column_index)
        for column_index, column in enumerate(columns)
        if {source for source, _ in column.product} == set(call.covariate)
    ]


def _find_owning_term(product: Product, terms: tuple[tuple[str, ...], ...]) -> tuple[str, ...]:
    """Return the smallest of `terms` that has every factor of `product`."""
    return min((term for term in terms if {source for source, _ in product} <= set(term)), key=len)
