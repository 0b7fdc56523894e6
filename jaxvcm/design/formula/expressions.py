"""The expressions in a formula. They are interpreted from an allowlist, and never passed to `eval`."""

import ast
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import numpy as np

from jaxvcm.core.arrays import Array, get_namespace
from jaxvcm.design.formula.remedies import get_function_remedy
from jaxvcm.design.formula.tokens import Token, quote_name, tokenize_formula
from jaxvcm.errors import FormulaError

type Statistic = Literal["mean", "sd"]

MAX_TOKEN_COUNT = 200  # In one expression, excluding literals and commas.
MAX_QUOTED_LENGTH = 200  # Of a formula in an error message.

FUNCTIONS = ("abs", "sqrt", "exp", "log", "log2", "log10", "log1p", "sin", "cos", "tanh", "floor", "ceil", "I")
STATEFUL_FUNCTIONS = ("center", "scale", "standardize")
TERM_FUNCTIONS = ("vc", "s", "C", "offset")
OPERATORS: dict[type[ast.AST], np.ufunc] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.Pow: np.power,
    ast.Mod: np.mod,
    ast.USub: np.negative,
    ast.UAdd: np.positive,
    ast.Lt: np.less,
    ast.LtE: np.less_equal,
    ast.Gt: np.greater,
    ast.GtE: np.greater_equal,
    ast.Eq: np.equal,
    ast.NotEq: np.not_equal,
}
# An interaction a:b is parsed as Python's a @ b. A written @ becomes a symbol that Python rejects.
_PYTHON_SYMBOLS = {":": "@", "@": "?"}
_STRING_OR_PLACEHOLDER = re.compile(r"""'[^']*'|"[^"]*"|(?P<interaction> @ )|\b(?P<placeholder>_\d+)\b""")


@dataclass(frozen=True)
class Expression:
    """A syntax tree whose identifiers `_0`, `_1`, ... index `names`, so that Python never parses a user's name."""

    node: ast.expr
    names: tuple[str, ...]

    @property
    def function(self) -> str | None:
        """The name of the function, if the expression is a call."""
        if isinstance(self.node, ast.Call) and isinstance(self.node.func, ast.Name):
            return self._get_name(self.node.func.id).removeprefix("np.")
        return None

    @property
    def column(self) -> str | None:
        """The name of the column, if the expression is a bare name."""
        return self._get_name(self.node.id) if isinstance(self.node, ast.Name) else None

    @property
    def source(self) -> str:
        """The canonical text, which `parse_expression` accepts."""

        def restore_name(match: re.Match[str]) -> str:
            if match["interaction"]:
                return ":"
            return quote_name(self._get_name(match[0])) if match["placeholder"] else match[0]

        return _STRING_OR_PLACEHOLDER.sub(restore_name, ast.unparse(self.node).replace("\\\\", "\\"))

    def split_interaction(self) -> list[Expression]:
        """Return the factors of `a:b:...`, or the expression itself if it is not an interaction."""
        if isinstance(self.node, ast.BinOp) and isinstance(self.node.op, ast.MatMult):
            return [*self._wrap_node(self.node.left).split_interaction(), self._wrap_node(self.node.right)]
        return [self]

    def split_tuple(self) -> list[Expression]:
        """Return the items of `(a, b, ...)` or `[a, b, ...]`, or the expression itself if it is neither."""
        return list(map(self._wrap_node, self.node.elts)) if isinstance(self.node, ast.Tuple | ast.List) else [self]

    def is_boolean(self, is_boolean_column: Callable[[str], bool]) -> bool:
        """Return whether the expression is a comparison or a Boolean column, possibly inside `I()`."""
        if self.function == "I":
            return self._get_operands()[0].is_boolean(is_boolean_column)
        return isinstance(self.node, ast.Compare) if self.column is None else is_boolean_column(self.column)

    def get_arguments(self) -> tuple[list[Expression], dict[str, Expression]]:
        """Return the positional and keyword arguments of a call."""
        assert isinstance(self.node, ast.Call)
        keywords = {
            self._get_name(keyword.arg): self._wrap_node(keyword.value) for keyword in self.node.keywords if keyword.arg
        }
        if len(keywords) != len(self.node.keywords):
            raise FormulaError(f"{self.source} repeats an option or unpacks one. Name each option once.")
        return [self._wrap_node(node) for node in self.node.args], keywords

    def split_sum(self) -> list[Expression]:
        """Return the summands, or the expression itself if it is not a sum."""
        if isinstance(self.node, ast.BinOp) and isinstance(self.node.op, ast.Add):
            return [*self._wrap_node(self.node.left).split_sum(), self._wrap_node(self.node.right)]
        return [self]

    def evaluate_literal(self) -> object:
        try:
            return ast.literal_eval(self.node)
        except ValueError, TypeError:
            raise FormulaError(
                f"{self.source} must be written out as a number, a quoted word or a list; a formula cannot see "
                "Python variables. Use an f-string to put a value in."
            ) from None

    def find_columns(self) -> list[str]:
        """Return the names of the columns used, and validate the whole tree against the allowlist."""
        if self.column is not None:
            return [self.column]
        return list(dict.fromkeys(name for operand in self._get_operands() for name in operand.find_columns()))

    def evaluate(
        self, read_column: Callable[[str], np.ndarray], get_constant: Callable[[Statistic, np.ndarray], float]
    ) -> Array:
        """Evaluate the tree in post-order. `get_constant` supplies the means and sds of `STATEFUL_FUNCTIONS`."""
        operands = [operand.evaluate(read_column, get_constant) for operand in self._get_operands()]
        if self.column is not None:
            return read_column(self.column)
        xp = get_namespace(operands)
        match self.node:
            case ast.Constant(value):
                return np.float64(str(value))  # An integer beyond the float64 range becomes inf, without raising.
            case ast.BinOp(op=operator) | ast.UnaryOp(op=operator) | ast.Compare(ops=[operator]):
                return xp.asarray(getattr(xp, OPERATORS[type(operator)].__name__)(*operands), dtype=float)
        (argument,) = operands
        if self.function in FUNCTIONS:
            return argument if self.function == "I" else getattr(xp, self.function)(argument)
        centered = argument - get_constant("mean", argument)
        return centered if self.function == "center" else centered / get_constant("sd", argument)

    def _get_operands(self) -> list[Expression]:
        """Return the child expressions, or raise a `FormulaError` if this node is not in the allowlist."""
        match self.node:
            case ast.Name():
                return []
            case ast.Constant(value) if type(value) in (int, float):
                return []
            case ast.BinOp(left, operator, right) | ast.Compare(left, [operator], [right]) if (
                type(operator) in OPERATORS
            ):
                return [self._wrap_node(left), self._wrap_node(right)]
            case ast.UnaryOp(unary_operator, operand) if type(unary_operator) in OPERATORS:
                return [self._wrap_node(operand)]
        if self.function in (*FUNCTIONS, *STATEFUL_FUNCTIONS):
            positional, keywords = self.get_arguments()
            if len(positional) != 1 or keywords:
                raise FormulaError(f"{self.function}() takes one argument; got {self.source}.")
            return positional
        if self.function in TERM_FUNCTIONS:
            raise FormulaError(f"{self.source} cannot stand inside another expression. Make it a term.")
        if self.function is not None:
            arguments = [argument.source for argument in self.get_arguments()[0]]
            remedy = get_function_remedy(self.function, arguments, [*TERM_FUNCTIONS, *FUNCTIONS, *STATEFUL_FUNCTIONS])
            raise FormulaError(f"The function {self.function}() is not allowed in a formula. {remedy}")
        if len(factors := self.split_interaction()) > 1:
            raise FormulaError(
                f"The interaction {self.source} can only be a term, or the first argument of vc(). Multiply numbers "
                f"as in I({' * '.join(factor.source for factor in factors)}), and combine labels in a new column."
            )
        raise FormulaError(
            f"{self.source} is not allowed in a formula, which may hold columns, numbers and arithmetic. "
            "Compute it as a column first."
        )

    def _get_name(self, placeholder: str) -> str:
        return self.names[int(placeholder.removeprefix("_"))]

    def _wrap_node(self, node: ast.expr) -> Expression:
        return Expression(node, self.names)


@lru_cache(maxsize=1024)
def parse_expression(source: str) -> Expression:
    return parse_tokens(tokenize_formula(source))


def split_modifier(source: str) -> list[str]:
    """Return the two sources in the modifier `(u, v)` of a surface, or else `source` alone."""
    return [part.source for part in parse_expression(source).split_tuple()] if source.startswith("(") else [source]


def parse_tokens(tokens: list[Token]) -> Expression:
    if sum(token.kind not in ("number", "string") and token.text != "," for token in tokens) > MAX_TOKEN_COUNT:
        raise FormulaError(f"One expression is longer than the limit of {MAX_TOKEN_COUNT} symbols. Compute it first.")
    names: list[str] = []
    python_source = " ".join(_translate_tokens(tokens, names))
    try:
        return Expression(ast.parse(python_source, mode="eval").body, tuple(names))
    except SyntaxError, ValueError:
        text = " ".join(token.text for token in tokens)[:MAX_QUOTED_LENGTH]
        raise FormulaError(
            f"Cannot read {text!r}. Put names with spaces or symbols in backticks, as in `unit price`."
        ) from None


def _translate_tokens(tokens: list[Token], names: list[str]) -> Iterator[str]:
    """Yield Python tokens. Each name is appended to `names` and replaced by a placeholder."""
    previous_text = ""
    for token in tokens:
        is_constant = token.text in ("True", "False", "None") and previous_text in ("=", "[", ",", "=(")
        if token.is_name and not is_constant:
            names.append(token.unquoted_name)
            yield f"_{len(names) - 1}"
        elif token.kind == "string":
            yield repr(token.text[1:-1])
        else:
            yield _PYTHON_SYMBOLS.get(token.text, token.text)
        previous_text = "=(" if (previous_text, token.text) == ("=", "(") else token.text
