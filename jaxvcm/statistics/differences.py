"""Central differences along a modifier that never span a discontinuity of a basis."""

import ast
from collections.abc import Sequence

import numpy as np

from jaxvcm.design.formula.expressions import Expression
from jaxvcm.design.spec import Spec, Term
from jaxvcm.errors import DataError

RELATIVE_STEP = 1e-5  # of a bin's width or a column's sd
STEP_FUNCTIONS = ("floor", "ceil")


def find_terms_along(spec: Spec, source: str) -> list[Term]:
    return [term for term in spec.marginal_terms if term.modifier == source and term.basis.is_numeric]


def has_jumps(expression: Expression) -> bool:
    """Return whether the expression has a comparison, a remainder or a rounding function."""
    return any(
        isinstance(node, ast.Compare | ast.Mod)
        or (isinstance(node, ast.Call) and Expression(node, expression.names).function in STEP_FUNCTIONS)
        for node in ast.walk(expression.node)
    )


def require_slope(term: Term, remedy: str) -> None:
    """Raise a `DataError` that ends with `remedy` if the term's curve is constant between jumps."""
    if not term.basis.is_numeric:
        raise DataError(f"{term.name!r} varies by group, so it has no slope. {remedy}")
    if term.basis.nonzero_count == 1:
        raise DataError(f"{term.name!r} is a step function of {term.modifier}, so it has no slope. {remedy}")


def compute_modifier_step(terms: Sequence[Term], z: np.ndarray) -> np.ndarray:
    """Return a step for each of `z` that is small within the bins of all `terms`."""
    widths = [np.diff(term.basis.edges)[term.basis.find_bin_index(z)] for term in terms]
    return RELATIVE_STEP * np.min(widths, axis=0)


def find_jumps(terms: Sequence[Term], z: np.ndarray, shifted_z: np.ndarray) -> np.ndarray:
    """Return a mask of the values at which a curve or its slope may jump between `z` and `shifted_z`."""
    has_jump = np.zeros(len(z), bool)
    for term in terms:
        has_jump |= term.basis.find_bin_index(z) != term.basis.find_bin_index(shifted_z)
    return has_jump
