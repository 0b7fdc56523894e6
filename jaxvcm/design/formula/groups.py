"""The uses of `|`: group effects in the notation of lme4, and absorbed effects in that of fixest."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from jaxvcm.design.formula.algebra import expand_terms
from jaxvcm.design.formula.expressions import parse_expression
from jaxvcm.design.formula.tokens import Token, find_closing_index
from jaxvcm.errors import FormulaError

BAR_SYMBOLS = ("|", "||")


class GroupEffect(NamedTuple):
    """`covariate` holds the sources of a product, which is empty for an intercept. `group` is a source `C(...)`.

    `left_terms` are all the covariates before the same bar. Their effects are correlated unless that is `||`.
    """

    covariate: tuple[str, ...]
    group: str
    left_terms: tuple[tuple[str, ...], ...]
    is_correlated: bool


def extract_absorbed_sources(tokens: list[Token], formula_text: str) -> tuple[list[Token], list[str]]:
    """Return a right-hand side up to its `|`, and the factors after it."""
    bar_index = _find_bar_index(tokens)
    if bar_index is None:
        return tokens, []
    factor_tokens = tokens[bar_index + 1 :]
    if not bar_index or tokens[bar_index].text != "|" or any(token.text in BAR_SYMBOLS for token in factor_tokens):
        raise FormulaError(
            "Absorbed effects follow the terms and one |, as in y ~ x + (1 | g) | firm + year. There are no "
            "instrumental variables."
        )
    return tokens[:bar_index], _parse_factors(factor_tokens, formula_text)


def extract_group_effects(tokens: list[Token], formula_text: str) -> tuple[list[Token], list[GroupEffect]]:
    """Return a right-hand side without its group effects, and those effects."""
    remaining: list[Token] = []
    effects: list[GroupEffect] = []
    start = 0
    while start < len(tokens):
        end = find_closing_index(tokens, start) + 1
        inner = tokens[start + 1 : end - 1]
        bar_index = _find_bar_index(inner)
        is_summand = (start == 0 or tokens[start - 1].text == "+") and all(
            token.text in ("+", "-") for token in tokens[end : end + 1]
        )
        if tokens[start].text == "(" and is_summand and bar_index is not None:
            effects += _parse_group_effects(inner, bar_index, formula_text)
            remaining = remaining[:-1] or [Token("number", "1")]  # Removes the + before the effect.
        else:
            remaining += tokens[start:end]
        start = end
    if any(token.text in BAR_SYMBOLS for token in remaining):
        raise FormulaError(
            "A | belongs in a group effect, which is added as a term of its own, as in y ~ x + (1 | g). For a "
            "logical or, write I(a + b > 0)."
        )
    return remaining, effects


def _find_bar_index(tokens: list[Token]) -> int | None:
    """Return the index of the first bar outside parentheses."""
    index = 0
    while index < len(tokens):
        if tokens[index].text in BAR_SYMBOLS:
            return index
        index = find_closing_index(tokens, index) + 1
    return None


def _parse_group_effects(tokens: list[Token], bar_index: int, formula_text: str) -> list[GroupEffect]:
    effect_tokens, group_tokens = tokens[:bar_index], tokens[bar_index + 1 :]
    covariates = expand_terms(effect_tokens, [], formula_text) if effect_tokens else []
    if not covariates or not group_tokens or any(token.text in BAR_SYMBOLS for token in group_tokens):
        raise FormulaError("A group effect has terms, one | and a column of groups, as in (1 | g).")
    return [
        GroupEffect(covariate, group, tuple(covariates), is_correlated=tokens[bar_index].text == "|")
        for group in _parse_factors(group_tokens, formula_text)
        for covariate in covariates
    ]


def _parse_factors(tokens: list[Token], formula_text: str) -> list[str]:
    """Return a source `C(...)` for each term of an expression such as `a + b`, `a:b` or `a/b`."""
    if any(token.text == "[" and previous.is_name for previous, token in pairwise(tokens)):
        raise FormulaError("Varying slopes, as in g[x], cannot be absorbed. Write (0 + x | g), or x:C(g).")
    terms = [] if any(token.text == "." for token in tokens) else expand_terms(tokens, [], formula_text)
    if not any(terms):
        raise FormulaError("A | must be followed by columns of groups, as in (1 | g) or y ~ x | firm + year.")
    return [to_group_source(term) for term in terms if term]


def to_group_source(sources: Sequence[str]) -> str:
    """Return the source of the factor that has a level for each combination of `sources`."""
    parts = [parse_expression(source) for source in sources]
    if len(parts) == 1 and parts[0].function == "C":
        return parts[0].source
    arguments = [part.get_arguments()[0][:1] if part.function == "C" else [part] for part in parts]
    return f"C({':'.join(argument.source for each in arguments for argument in each)})"
