"""The encoded values of a model's factors on a set of rows."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from jaxvcm.core.arrays import Array, get_namespace
from jaxvcm.design.absorption.levels import find_estimable_rows, find_fitted_rows
from jaxvcm.design.data.factors import evaluate_factor
from jaxvcm.design.data.frames import Table, find_complete_rows, require_columns, to_frame
from jaxvcm.design.data.validation import validate_trials
from jaxvcm.design.formula.expressions import split_modifier
from jaxvcm.design.formula.terms import get_source_columns, is_combination
from jaxvcm.design.spec import Product, Spec
from jaxvcm.design.term_bases import NEW_GROUP
from jaxvcm.errors import DataError, format_list, warn

type RowIndex = slice | np.ndarray

SUMMARY_CHUNK_ROWS = 2**16  # A chunk's temporary arrays fit in the CPU cache.


@dataclass(frozen=True)
class Summary:
    """Summary statistics under frequency weights."""

    mean: float
    sd: float
    minimum: float
    maximum: float


@dataclass(frozen=True, eq=False)
class Observations:
    """`values` maps each source to an array of shape (row_count,). `weights` has that shape, or is the scalar 1.

    The training rows also have `operands`: the columns of each expression that combines several, by name.
    """

    values: dict[str, np.ndarray]
    index: pd.Index
    weights: Array = 1.0
    operands: dict[str, np.ndarray] = field(default_factory=dict)
    _summary_cache: dict[Product, Summary] = field(default_factory=dict, init=False, repr=False)

    def __len__(self) -> int:
        return len(self.index)

    @property
    def total_weight(self) -> float:
        return float(np.sum(self.weights)) if np.ndim(self.weights) else float(len(self))

    def take(self, row_index: RowIndex) -> Observations:
        values = {source: column[row_index] for source, column in self.values.items()}
        weights = self.weights[row_index] if np.ndim(self.weights) else self.weights
        return Observations(values, self.index[row_index], weights)

    def get_values(self, source: str | None, default: float) -> Array:
        """Return the values of `source`, or the scalar `default` if it is None or absent."""
        return default if source is None else self.values.get(source, default)

    def get_modifier_values(self, modifier: str, row_index: RowIndex = slice(None)) -> np.ndarray:
        """Return the values of a term's modifier, of shape (row_count, 2) for a surface."""
        columns = [self.values[source][row_index] for source in split_modifier(modifier)]
        return columns[0] if len(columns) == 1 else get_namespace(columns).stack(columns).T

    def compute_product(self, product: Product, row_index: RowIndex = slice(None)) -> Array:
        """Return the value of `product` on each row. The empty product is the scalar 1."""
        result = None
        for source, level_index in product:
            column = self.values[source][row_index]
            if level_index is not None:
                column = (column == level_index).astype(float)
            result = column if result is None else result * column
        return 1.0 if result is None else result

    def summarize_factor(self, source: str) -> Summary:
        return self.summarize_product(((source, None),))

    def summarize_product(self, product: Product) -> Summary:
        if product not in self._summary_cache:
            self._summary_cache[product] = self.summarize_values(self.compute_product(product))
        return self._summary_cache[product]

    def summarize_values(self, values: Array) -> Summary:
        """Summarize a scalar, or an array with a value for each row."""
        if not np.ndim(values):
            return Summary(mean=values, sd=0.0, minimum=values, maximum=values)
        weights = self.weights if np.ndim(self.weights) else None
        mean = float(np.average(values, weights=weights))
        sum_of_squares = 0.0
        for start in range(0, len(values), SUMMARY_CHUNK_ROWS):
            chunk = slice(start, start + SUMMARY_CHUNK_ROWS)
            centered = values[chunk] - mean
            sum_of_squares += centered @ (centered if weights is None else centered * weights[chunk])
        sd = float(np.sqrt(sum_of_squares / self.total_weight))
        return Summary(mean=mean, sd=sd, minimum=float(values.min()), maximum=float(values.max()))


def get_input_sources(spec: Spec, with_trials: bool = False) -> list[str]:
    """Return the sources that a prediction reads."""
    required = {*_get_column_sources(spec), *(term.modifier for term in spec.marginal_terms), spec.offset}
    required |= set(spec.absorbed_sources) | {term.along for term in spec.terms}
    if with_trials:
        required.add(spec.trials)
    # A combination a:b has text labels. It comes first, so that a column's own type takes precedence over that.
    return sorted((source for source in spec.factors if source in required), key=is_combination, reverse=True)


def evaluate_new_data(spec: Spec, data: Table, with_trials: bool = False) -> Observations:
    """Evaluate the factors of a fitted model on new rows, with the levels and constants of the training rows."""
    frame = to_frame(data)
    sources = get_input_sources(spec, with_trials)
    names = list(dict.fromkeys(name for source in sources for name in get_source_columns(source)))
    require_columns(frame, names, DataError)
    find_complete_rows(frame, names, None)
    column_sources = _get_column_sources(spec)
    values = {
        source: evaluate_factor(source, spec.factors[source], frame, allow_new_groups=source not in column_sources)
        for source in sources
    }
    for source in sources:
        factor = spec.factors[source]
        if factor.is_categorical and (is_new := values[source] == NEW_GROUP).any():
            new_rows = frame.loc[is_new, get_source_columns(source)].drop_duplicates()
            new_groups = [":".join(map(repr, row)) for row in new_rows.itertuples(index=False)]
            treatment = "are predicted as new draws from the population of groups"
            if spec.absorbed_effects is not None and source in spec.absorbed_sources:
                if source not in spec.absorbed_effects.sources:
                    continue
                treatment = "have no fixed effect, so their rows are predicted as NaN"
            warn(f"{factor.name!r} has groups that were not fitted ({format_list(new_groups)}). They {treatment}.")
    if spec.absorbed_effects is not None:
        is_disconnected = find_fitted_rows(spec.absorbed_effects, values) & ~find_estimable_rows(spec, values)
        if is_disconnected.any():
            warn(
                f"{is_disconnected.sum():,} rows combine absorbed levels that no training rows connect, first at row "
                f"{frame.index[is_disconnected.argmax()]}. They are predicted as NaN."
            )
    if with_trials and spec.trials:
        validate_trials(spec.factors[spec.trials], values[spec.trials], frame.index)
    return Observations(values, frame.index)


def _get_column_sources(spec: Spec) -> set[str]:
    """Return the sources of the ordinary columns and the covariates, for which a new level is an error."""
    products = [*(column.product for column in spec.columns), *(term.covariate for term in spec.terms)]
    return {source for product in products for source, _ in product}
