"""Recovery of a column of the training rows, of which a model keeps only its factors, such as `log(x)`."""

import ast
from collections.abc import Callable

import numpy as np

from jaxvcm.design.data.observations import Observations
from jaxvcm.design.formula.expressions import STATEFUL_FUNCTIONS, Expression, parse_expression
from jaxvcm.design.formula.terms import get_source_columns, parse_categorical_call
from jaxvcm.design.spec import Spec

INVERSE_FUNCTIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "I": lambda values: values,
    "exp": np.log,
    "log": np.exp,
    "log2": np.exp2,
    "log10": lambda values: 10.0**values,
    "log1p": np.expm1,
    "sqrt": np.square,
}
# For `operand <operator> constant` and `constant <operator> operand`, the operand from the result and the constant.
INVERSE_OPERATORS: dict[type[ast.AST], tuple[Callable, Callable]] = {
    ast.Add: (np.subtract, np.subtract),
    ast.Sub: (np.add, lambda result, constant: constant - result),
    ast.Mult: (np.divide, np.divide),
    ast.Div: (np.multiply, lambda result, constant: constant / result),
}


def get_plain_column(source: str) -> str | None:
    """Return the name of the column if `source` is `name` or `C(name)`."""
    call = parse_categorical_call(source)
    return (call.argument if call else parse_expression(source)).column


def recover_column(spec: Spec, data: Observations, name: str) -> np.ndarray | None:
    """Return the numeric column `name`, or None if no factor is an invertible function of it alone."""
    sources = [source for source in data.values if get_source_columns(source) == [name]]
    for source in sorted(sources, key=len):
        factor = spec.factors[source]
        values = data.values[source]
        if factor.is_categorical:
            if any(isinstance(level, str) for level in factor.levels):
                continue
            values = np.array(factor.levels, float)[values]
        call = parse_categorical_call(source)
        column = _invert_expression(call.argument if call else parse_expression(source), values, factor.constants)
        if column is not None:
            return column
    return None


def _invert_expression(expression: Expression, values: np.ndarray, constants: tuple[float, ...]) -> np.ndarray | None:
    """`constants` are in evaluation order, so those of the outermost call are last."""
    if expression.column is not None:
        return values
    if expression.function is not None:
        (argument,), _ = expression.get_arguments()
        if expression.function == "center":
            return _invert_expression(argument, values + constants[-1], constants[:-1])
        if expression.function in STATEFUL_FUNCTIONS:
            return _invert_expression(argument, values * constants[-1] + constants[-2], constants[:-2])
        inverse = INVERSE_FUNCTIONS.get(expression.function)
        return None if inverse is None else _invert_expression(argument, inverse(values), constants)
    node = expression.node
    if isinstance(node, ast.BinOp) and type(node.op) in INVERSE_OPERATORS:
        for invert, operand, other in zip(
            INVERSE_OPERATORS[type(node.op)], (node.left, node.right), (node.right, node.left)
        ):
            if isinstance(other, ast.Constant) and other.value:
                return _invert_expression(Expression(operand, expression.names), invert(values, other.value), constants)
    return None
