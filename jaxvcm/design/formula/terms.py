"""The outcome, ordinary terms and varying terms of a formula, and the columns that they use."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from jaxvcm.design.data.frames import Label
from jaxvcm.design.formula.algebra import expand_terms
from jaxvcm.design.formula.expressions import (
    FUNCTIONS,
    MAX_QUOTED_LENGTH,
    Expression,
    parse_expression,
    parse_tokens,
    split_modifier,
)
from jaxvcm.design.formula.groups import GroupEffect, extract_absorbed_sources, extract_group_effects, to_group_source
from jaxvcm.design.formula.remedies import OPTION_REMEDIES
from jaxvcm.design.formula.surfaces import parse_surface_options
from jaxvcm.design.formula.tokens import quote_name, tokenize_formula
from jaxvcm.design.spec import TermOptions
from jaxvcm.design.term_options import parse_term_options
from jaxvcm.errors import FormulaError, format_suggestion

OPTION_NAMES = ("along", "bins", "edges", "range", "basis", "smooth", "intercept", "groups")
EXAMPLE_FORMULA = "'y ~ vc(x, along=z)'"


@dataclass(frozen=True)
class VaryingCall:
    """A `vc` or `s` call, or a group effect. `covariate` holds the sources of a product; it is empty for an intercept.

    `declares_curve` is true for `s(z)` and for a call with options. A group effect, as in lme4, neither adds its
    covariate's mean coefficient nor centers the covariate. `replaces_intercept` is true in a formula without one.
    `groups` is the source of the factor whose levels each have a curve.
    """

    covariate: tuple[str, ...]
    modifier: str
    options: TermOptions
    adds_intercept: bool = True
    declares_curve: bool = False
    group_effect: GroupEffect | None = None
    replaces_intercept: bool = False
    groups: str | None = None

    @property
    def is_group_effect(self) -> bool:
        return self.group_effect is not None


class ExpandedCall(NamedTuple):
    """`parent` is None for a written call. For an automatic intercept, it is the call that caused it."""

    call: VaryingCall
    parent: VaryingCall | None = None


@dataclass(frozen=True)
class Formula:
    """Each ordinary term is a tuple of the sources of its factors. The empty tuple is the intercept."""

    outcome: str
    ordinary_terms: tuple[tuple[str, ...], ...]
    calls: tuple[VaryingCall, ...]
    absorbed_sources: tuple[str, ...] = ()

    @property
    def predictor_sources(self) -> list[str]:
        call_sources = [
            source
            for call in self.calls
            for source in (*call.covariate, *split_modifier(call.modifier), call.groups)
            if source
        ]
        return [*(source for term in self.ordinary_terms for source in term), *call_sources, *self.absorbed_sources]

    @property
    def sources(self) -> list[str]:
        return [self.outcome, *self.predictor_sources]


class CategoricalCall(NamedTuple):
    """A call `C(argument, levels=...)`."""

    argument: Expression
    levels: list[Label] | None


class UsedColumns(NamedTuple):
    """`label_names` are the columns in a `C()` call with text levels. `has_dot` is true if the formula has a `.`."""

    names: list[str]
    label_names: list[str]
    has_dot: bool


def parse_formula(text: str, available_columns: list[str]) -> Formula:
    """Parse a formula, in which `.` expands to the `available_columns` that the outcome does not use."""
    if not isinstance(text, str):
        raise FormulaError(f"The formula must be text, such as {EXAMPLE_FORMULA}; got {type(text).__name__}.")
    tokens = tokenize_formula(text)
    tilde_indices = [index for index, token in enumerate(tokens) if token.text == "~"]
    if len(tilde_indices) != 1 or tilde_indices[0] in (0, len(tokens) - 1):
        raise FormulaError(
            f"A formula has an outcome, one ~ and its terms, as in {EXAMPLE_FORMULA}; got {text[:MAX_QUOTED_LENGTH]!r}."
        )
    outcome = parse_tokens(tokens[: tilde_indices[0]])
    if outcome.column is None and outcome.function is None:
        raise FormulaError(f"Name one outcome before the ~, or write I({outcome.source}) for arithmetic.")
    term_tokens, absorbed_sources = extract_absorbed_sources(tokens[tilde_indices[0] + 1 :], text)
    term_tokens, group_effects = extract_group_effects(term_tokens, text)
    excluded_columns = [name for source in (outcome.source, *absorbed_sources) for name in get_source_columns(source)]
    terms = expand_terms(term_tokens, [name for name in available_columns if name not in excluded_columns], text)
    if offsets := [offset for term in terms if (offset := _parse_offset(term))]:
        excluded_columns += [name for offset in offsets for name in get_source_columns(offset)]
        terms = expand_terms(term_tokens, [name for name in available_columns if name not in excluded_columns], text)
    ordinary_terms = []
    calls = []
    for term in terms:
        varying_sources = [source for source in term if parse_expression(source).function in ("vc", "s")]
        if not varying_sources:
            ordinary_terms.append(term)
        elif len(term) == 1:
            calls.append(_parse_varying_call(parse_expression(term[0])))
        else:
            raise FormulaError(
                f"{varying_sources[0]} cannot be part of an interaction. Put the product inside it, as in "
                "vc(a:b, along=z)."
            )
    calls += [
        VaryingCall(each.covariate, each.group, TermOptions(), adds_intercept=not each.covariate, group_effect=each)
        for each in group_effects
    ]
    if absorbed_sources:  # they span a constant, however the formula is written
        ordinary_terms = [(), *filter(None, ordinary_terms)]
    if len(ordinary_terms) == len(offsets) + bool(absorbed_sources) and not calls:
        raise FormulaError(f"The formula has no terms. Write one, as in {EXAMPLE_FORMULA}.")
    formula = Formula(outcome.source, tuple(ordinary_terms), tuple(calls), tuple(absorbed_sources))
    if formula.outcome in formula.predictor_sources:
        raise FormulaError(f"The outcome {formula.outcome} is also a term. Take it off the right-hand side.")
    return formula


def extract_offset(formula: Formula, offset: str | None) -> tuple[Formula, str | None]:
    """Return `formula` without its `offset()` terms, and the source of the sum of those and the source `offset`."""
    summands = [source for source in (*map(_parse_offset, formula.ordinary_terms), offset) if source]
    if summands.count(offset or "") > 1:
        raise FormulaError(f"The offset {offset} is given both in the formula and as offset=. Remove one.")
    total = parse_expression(" + ".join(f"({source})" for source in summands)).source if summands else None
    ordinary_terms = tuple(term for term in formula.ordinary_terms if not _parse_offset(term))
    return replace(formula, ordinary_terms=ordinary_terms), total


def find_used_columns(text: str, roles: Iterable[str | None] = ()) -> UsedColumns:
    """Return the columns that a formula uses, with those of `roles`: the values of weights, offset and trials."""
    dot_marker = "\N{OBJECT REPLACEMENT CHARACTER}"
    formula, offset = extract_offset(parse_formula(text, [dot_marker]), None)
    sources = [*formula.sources, *filter(None, [offset]), *(get_role_source(name, ()) for name in roles if name)]
    names = dict.fromkeys(name for source in sources for name in get_source_columns(source))
    label_names = [
        call.argument.column
        for call in map(parse_categorical_call, sources)
        if call and call.argument.column and any(isinstance(level, str) for level in call.levels or ())
    ]
    return UsedColumns([name for name in names if name != dot_marker], label_names, has_dot=dot_marker in names)


def get_right_hand_side(formula: str, outcome_argument: str) -> str:
    """Return the terms of a formula that must have no outcome, since the argument `outcome_argument` gives it."""
    if not isinstance(formula, str):
        raise FormulaError(f"formula must be text, such as '~ vc(x, along=z)'; got {formula!r}.")
    terms = formula.strip().removeprefix("~").strip()
    if any(token.text == "~" for token in tokenize_formula(terms)):
        raise FormulaError(
            f"The outcome is the argument {outcome_argument}, so formula has only a right-hand side, such as "
            f"'~ vc(x, along=z)'; got {formula!r}."
        )
    return terms


def get_role_source(name: str, columns: Collection[str]) -> str:
    """Return the source for weights, offset or trials: a column's name, or a call such as `log(exposure)`."""
    call = re.fullmatch(r"(?:np\.)?(\w+)\(.*\)", name)
    if call and call[1] in FUNCTIONS and name not in columns:
        return parse_expression(name).source
    return quote_name(name)


def get_source_columns(source: str) -> list[str]:
    """Return the columns that `source` uses, or raise a `FormulaError` if it is not an allowed expression."""
    call = parse_categorical_call(source)
    parts = call.argument.split_interaction() if call else map(parse_expression, split_modifier(source))
    columns = list(dict.fromkeys(name for part in parts for name in part.find_columns()))
    if not columns:
        raise FormulaError(f"{source} uses no column. Name a column of the data, without quotes.")
    return columns


def get_group_name(source: str) -> str:
    """Return the source inside `C()`, or else `source` itself."""
    call = parse_categorical_call(source)
    return source if call is None else call.argument.source


def is_combination(source: str) -> bool:
    """Return whether `source` is a factor such as `C(a:b)`."""
    call = parse_categorical_call(source)
    return call is not None and len(call.argument.split_interaction()) > 1


def parse_categorical_call(source: str) -> CategoricalCall | None:
    """Return the arguments of `C(...)`, or None for any other expression."""
    expression = parse_expression(source)
    if expression.function != "C":
        return None
    positional, keywords = expression.get_arguments()
    levels = keywords.pop("levels").evaluate_literal() if "levels" in keywords else None
    if len(positional) == 1 and not keywords:
        if levels is None:
            return CategoricalCall(positional[0], None)
        if isinstance(levels, list | tuple) and all(isinstance(level, str | int | float) for level in levels):
            return CategoricalCall(positional[0], list(dict.fromkeys(levels)))
    raise FormulaError(f"Write C(g), or C(g, levels=['b', 'a']) with the reference first; got {source}.")


def _parse_offset(term: tuple[str, ...]) -> str | None:
    """Return the source inside a term `offset(...)`, or None for any other term."""
    calls = [call for call in map(parse_expression, term) if call.function == "offset"]
    if not calls:
        return None
    positional, keywords = calls[0].get_arguments()
    if len(term) > 1 or len(positional) != 1 or keywords:
        raise FormulaError(f"offset() takes one argument, and is added as a term of its own; got {':'.join(term)}.")
    return positional[0].source


def _format_modifier(parts: list[Expression]) -> str:
    return parts[0].source if len(parts) == 1 else f"({', '.join(part.source for part in parts)})"


def _validate_modifiers(modifiers: list[Expression], call: Expression, has_groups: bool) -> None:
    if not 1 <= len(modifiers) <= 2 or any(part.split_tuple() != [part] for part in modifiers):
        raise FormulaError(
            f"A term has one modifier, or two for a surface, as in vc(x, along=(u, v)); got {call.source}. Write a "
            "term for each further modifier."
        )
    if len(modifiers) == 2 and modifiers[0].source == modifiers[1].source:
        raise FormulaError(f"{call.source} names {modifiers[0].source} twice. A surface needs two different modifiers.")
    if len(modifiers) == 2 and has_groups:
        raise FormulaError(
            f"A surface cannot have groups=; got {call.source}. For a surface by level write vc(x:g, along=(u, v)), "
            "and for pooled constants add (x | g)."
        )


def _parse_varying_call(call: Expression) -> VaryingCall:
    positional, keywords = call.get_arguments()
    if "by" in keywords:  # The syntax of mgcv.
        first_argument = _format_modifier(positional) if positional else "z"
        covariate = keywords["by"].source if call.function == "s" else first_argument
        modifier = first_argument if call.function == "s" else keywords["by"].source
        raise FormulaError(
            f"There is no by=. For the coefficient of {covariate} along {modifier}, write "
            f"vc({covariate}, along={modifier})."
        )
    for name in keywords:
        if name not in OPTION_NAMES:
            remedy = OPTION_REMEDIES.get(name) or format_suggestion(name, OPTION_NAMES)
            raise FormulaError(f"{call.function}() has no option {name!r}. {remedy}")
    is_surface_intercept = (
        call.function == "s"
        and len(positional) > 1
        and all(each.function or each.find_columns() for each in positional)
    )
    if not (len(positional) == 1 or is_surface_intercept) or ("along" in keywords) != (call.function == "vc"):
        raise FormulaError(f"Write vc(x, along=z) or s(z), with any options by name; got {call.source}.")
    factors = positional[0].split_interaction() if call.function == "vc" else []
    modifiers = positional if is_surface_intercept else keywords.pop("along", positional[0]).split_tuple()
    _validate_modifiers(modifiers, call, has_groups="groups" in keywords)
    groups = keywords.pop("groups").split_interaction() if "groups" in keywords else None
    options = {name: value.evaluate_literal() for name, value in keywords.items()}
    adds_intercept = options.pop("intercept", True)
    if not isinstance(adds_intercept, bool):
        raise FormulaError(f"intercept must be True or False; got {adds_intercept!r}.")
    return VaryingCall(
        covariate=tuple(dict.fromkeys(factor.source for factor in factors if factor.source != "1")),
        modifier=_format_modifier(modifiers),
        options=(parse_term_options if len(modifiers) == 1 else parse_surface_options)(**options),
        adds_intercept=adds_intercept,
        declares_curve=call.function == "s" or bool(options) or groups is not None,
        groups=None if groups is None else to_group_source([part.source for part in groups]),
    )
