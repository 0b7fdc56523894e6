"""The adapter to formulaic, which expands Wilkinson notation and chooses contrasts.

formulaic evaluates its factors with `eval`, so it receives only the placeholders `f0`, `f1`, ...
"""

import itertools
from collections.abc import Iterator, Mapping
from math import prod
from typing import Any

import formulaic
import numpy as np
import pandas as pd
from formulaic.errors import FormulaicError

from jaxvcm.design.formula.expressions import MAX_QUOTED_LENGTH, parse_tokens
from jaxvcm.design.formula.tokens import Token, find_closing_index, quote_name
from jaxvcm.design.limits import MAX_TERM_COUNT
from jaxvcm.design.spec import Product
from jaxvcm.errors import FormulaError

ALGEBRA_SYMBOLS = ("+", "-", "*", ":", "/", "(", ")", "**", "0", "1")
MAX_POWER_BASE = 1e9  # Prevents overflow in the bound on the number of terms.


def expand_terms(tokens: list[Token], dot_columns: list[str], formula_text: str) -> list[tuple[str, ...]]:
    """Expand a right-hand side into terms, each a tuple of sources. `.` expands to `dot_columns`."""
    placeholders: dict[str, str] = {}
    symbols = list(_replace_factors(tokens, dot_columns, placeholders))
    if _bound_term_count(symbols[::-1]) > MAX_TERM_COUNT:
        raise FormulaError(f"The formula may expand to more than the limit of {MAX_TERM_COUNT:,} terms. Use fewer.")
    try:
        terms: Any = formulaic.Formula(" ".join(symbols))
    except FormulaicError:
        raise FormulaError(
            f"Cannot read the formula {formula_text[:MAX_QUOTED_LENGTH]!r}. Join terms with +, and put names with "
            "spaces or symbols in backticks, as in `unit price`."
        ) from None
    sources = {placeholder: source for source, placeholder in placeholders.items()}
    return [tuple(sources[factor.expr] for factor in term.factors if factor.expr != "1") for term in terms]


def expand_contrasts(terms: list[tuple[str, ...]], level_counts: Mapping[str, int]) -> list[Product]:
    """Return the full-rank columns of `terms` under treatment coding. A numeric factor has a level count of 0."""
    unique_sources = dict.fromkeys(source for term in terms for source in term)
    if not any(level_counts[source] for source in unique_sources):
        return [tuple((source, None) for source in term) for term in terms]
    placeholders = {source: f"f{index}" for index, source in enumerate(unique_sources)}
    sources = {placeholder: source for source, placeholder in placeholders.items()}
    frame = pd.DataFrame(
        {
            placeholder: pd.Categorical([0], np.arange(level_counts[source])) if level_counts[source] else [1.0]
            for source, placeholder in placeholders.items()
        }
    )
    algebra = " + ".join(["0", *(":".join(placeholders[source] for source in term) or "1" for term in terms)])
    model_spec: Any = formulaic.Formula(algebra).get_model_matrix(frame, context={}, output="numpy").model_spec

    def list_components(source: str, is_reduced: bool) -> list[tuple[str, int | None]]:
        if not level_counts[source]:
            return [(source, None)]
        return [(source, level_index) for level_index in range(1 if is_reduced else 0, level_counts[source])]

    products: list[Product] = []
    for encoded_term in model_spec.structure:
        for scoped_term in encoded_term.scoped_terms:
            components = [list_components(sources[each.factor.expr], each.reduced) for each in scoped_term.factors]
            # The first factor varies fastest, as in R.
            products += [product[::-1] for product in itertools.product(*components[::-1])]
    return products


def _replace_factors(tokens: list[Token], dot_columns: list[str], placeholders: dict[str, str]) -> Iterator[str]:
    """Yield the symbols of the term algebra, and record the placeholder of each source in `placeholders`."""

    def get_placeholder(source: str) -> str:
        return placeholders.setdefault(source, f"f{len(placeholders)}")

    start = 0
    while start < len(tokens):
        token = tokens[start]
        end = _find_factor_end(tokens, start)
        if token.is_name:
            expression = parse_tokens(tokens[start:end])
            source = expression.source
            if expression.function == "offset" and start and tokens[start - 1].text == "-":
                raise FormulaError(f"{source} cannot be subtracted. Put the sign inside it, as in + offset(-x).")
            if end < len(tokens) and tokens[end].text == "**":
                exponent = tokens[end + 1].text if end + 1 < len(tokens) else "2"
                raise FormulaError(f"A power needs I(). Write I({source}**{exponent}).")
            yield get_placeholder(source)
        elif token.text == ".":
            yield from ["(", *" + ".join(get_placeholder(quote_name(name)) for name in dot_columns).split(), ")"]
        elif token.text in ALGEBRA_SYMBOLS or tokens[start - 1].text == "**":
            yield token.text
        else:
            raise FormulaError(
                f"{token.text} cannot stand between terms. Put arithmetic in I(), as in I(2 * x), and names with "
                "spaces or symbols in backticks."
            )
        start = end


def _find_factor_end(tokens: list[Token], start: int) -> int:
    """Return the index after the call that begins at `start`, or `start + 1` if there is no call."""
    end = start + 1
    if tokens[start].kind != "name" or end == len(tokens) or tokens[end].text != "(":
        return end
    return find_closing_index(tokens, end) + 1


def _bound_term_count(stack: list[str]) -> float:
    """Return an upper bound on the number of terms, without expanding them. Pops symbols up to an unmatched `)`."""
    total = 0.0
    operand_counts: list[float] = []
    while stack and (symbol := stack.pop()) != ")":
        if symbol == "(":
            operand_counts.append(_bound_term_count(stack))
            if stack[-1:] == ["**"] and operand_counts[-1] == 1:
                raise FormulaError("A power needs I(), as in I(x**2).")
        elif symbol == "**" and operand_counts and stack:
            exponent = stack.pop()
            if exponent not in ("2", "3", "4"):
                raise FormulaError(f"(a + b)**n takes n = 2, 3 or 4; got {exponent}. Write a power as I(x**n).")
            operand_counts[-1] = min(operand_counts[-1], MAX_POWER_BASE) ** int(exponent)
        elif symbol in ("+", "-"):
            total += prod(operand_counts) if operand_counts else 0
            operand_counts = []
        elif symbol in ("*", "/"):
            operand_counts = [prod(operand_counts), 2.0]
        elif symbol != ":":
            operand_counts.append(1.0)
    return total + (prod(operand_counts) if operand_counts else 0)
