"""The two groups of rows that a term compares, if its covariate is binary or a level of a factor."""

from typing import NamedTuple

import numpy as np

from jaxvcm.design.data.observations import Observations
from jaxvcm.design.spec import Spec, Term


class LevelComparison(NamedTuple):
    """`value` and `reference` are encoded values of `source`. `reference` is None if every level has its own term."""

    source: str
    value: float
    reference: float | None

    def get_values(self) -> list[float]:
        return [self.value] if self.reference is None else [self.value, self.reference]

    def format_level(self, spec: Spec, value: float) -> str:
        factor = spec.factors[self.source]
        return str(factor.levels[int(value)]) if factor.levels else factor.format_value(value)

    def format_condition(self, spec: Spec, value: float) -> str:
        return f"{spec.factors[self.source].name} = {self.format_level(spec, value)}"


def find_level_comparison(spec: Spec, term: Term, data: Observations | None) -> LevelComparison | None:
    """Return None for any other covariate. Only `data` can show that a numeric column has two values."""
    for source, level_index in term.covariate:
        if level_index is not None:
            first_level = tuple((name, 0 if name == source else index) for name, index in term.covariate)
            has_own_column = any(column.product == first_level for column in spec.columns)
            return LevelComparison(source, level_index, None if has_own_column else 0)
    if len(term.covariate) != 1 or data is None:
        return None
    ((source, _),) = term.covariate
    values = data.values[source]
    lower, upper = float(values.min()), float(values.max())
    is_binary = lower < upper and np.all((values == lower) | (values == upper))
    return LevelComparison(source, upper, lower) if is_binary else None
