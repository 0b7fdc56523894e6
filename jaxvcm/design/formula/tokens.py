"""The tokenizer for formulas and expressions."""

import re
from itertools import accumulate
from typing import NamedTuple

from jaxvcm.errors import FormulaError

MAX_FORMULA_LENGTH = 50_000
MAX_NESTING_DEPTH = 20

_PUNCTUATION = r"\s!-\-/:-@\[-^`{-~"  # White space, and all ASCII punctuation except _ and .
_NAME = rf"[^{_PUNCTUATION}0-9.][^{_PUNCTUATION}]*"
_TOKEN = re.compile(
    rf"""\s*(?:
        (?P<quoted_name>`(?:[^`]|``)+`)
        | (?P<string>"[^"]*"|'[^']*')
        | (?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)
        | (?P<name>{_NAME})
        | (?P<symbol>\*\*|\|\||[<>=!]=|\S)
    )""",
    re.VERBOSE,
)


class Token(NamedTuple):
    """`kind` is the name of the group of `_TOKEN` that matched `text`."""

    kind: str
    text: str

    @property
    def is_name(self) -> bool:
        return self.kind in ("name", "quoted_name")

    @property
    def unquoted_name(self) -> str:
        return self.text[1:-1].replace("``", "`") if self.kind == "quoted_name" else self.text

    @property
    def depth_change(self) -> int:
        if self.text in ("(", "["):
            return 1
        return -1 if self.text in (")", "]") else 0


def quote_name(name: str) -> str:
    """Return a column name as it is written in a formula: in backticks, unless it is an identifier."""
    return name if re.fullmatch(_NAME, name) else "`" + name.replace("`", "``") + "`"


def tokenize_formula(text: str) -> list[Token]:
    if len(text) > MAX_FORMULA_LENGTH:
        raise FormulaError(f"The formula has {len(text):,} characters; the limit is {MAX_FORMULA_LENGTH:,}.")
    tokens = [Token(str(match.lastgroup), match[str(match.lastgroup)]) for match in _TOKEN.finditer(text)]
    _validate_nesting(tokens)
    tokens = _replace_combination_operator(tokens)
    _reject_unsupported_operators(tokens)
    return tokens


def find_closing_index(tokens: list[Token], start: int) -> int:
    """Return the index of the bracket that closes the one at `start`, or `start` for any other token."""
    depths = accumulate(tokens[index].depth_change for index in range(start, len(tokens)))
    return start + next(offset for offset, depth in enumerate(depths) if depth <= 0)


def _validate_nesting(tokens: list[Token]) -> None:
    depths = list(accumulate((token.depth_change for token in tokens), initial=0))
    if max(depths) > MAX_NESTING_DEPTH:
        raise FormulaError(f"The formula is nested {max(depths):,} deep; the limit is {MAX_NESTING_DEPTH}.")
    if min(depths) < 0 or depths[-1] != 0:
        raise FormulaError("The formula's parentheses do not match. Close each one that it opens.")


def _replace_combination_operator(tokens: list[Token]) -> list[Token]:
    """Replace fixest's `a^b` by `a:b` among the absorbed effects, which follow a `|` outside parentheses."""
    depths = list(accumulate(token.depth_change for token in tokens))
    bar_index = next(
        (index for index, token in enumerate(tokens) if token.text == "|" and not depths[index]), len(tokens)
    )
    return [
        Token("symbol", ":") if token.text == "^" and index > bar_index and not depths[index] else token
        for index, token in enumerate(tokens)
    ]


def _reject_unsupported_operators(tokens: list[Token]) -> None:
    """Reject R's `^` and `%in%`, with a message that gives the equivalent syntax."""
    for index, token in enumerate(tokens):
        if token.text == "^":
            base = tokens[index - 1].text if index and tokens[index - 1].is_name else "x"
            exponent = tokens[index + 1].text if index + 1 < len(tokens) else "2"
            raise FormulaError(f"^ is not a power in a formula. Write I({base}**{exponent}).")
        if [other.text for other in tokens[index : index + 3]] == ["%", "in", "%"]:
            raise FormulaError("%in% is not an operator in a formula. For b %in% a write a:b.")
