"""The ordinary (fixed-effect) columns: their selection, names, centers and scales."""

from collections.abc import Collection
from math import prod

from jaxvcm.core.families import ResponseFamily
from jaxvcm.design.data.observations import Observations, Summary
from jaxvcm.design.formula.algebra import expand_contrasts
from jaxvcm.design.formula.expressions import split_modifier
from jaxvcm.design.formula.terms import ExpandedCall, Formula
from jaxvcm.design.limits import MAX_COEFFICIENT_COUNT
from jaxvcm.design.spec import Column, Factor, Product
from jaxvcm.design.term_options import includes_linear_trend
from jaxvcm.errors import DataError, FormulaError
from jaxvcm.runtime.memory import FLOAT64_BYTES, check_memory
from jaxvcm.runtime.threads import parallel_map

INTERCEPT_NAME = "Intercept"
CONSTANT_TOLERANCE = 1e-15  # On a column's sd, relative to its mean.
TWO_VALUED_TOLERANCE = 1e-6


def select_ordinary_terms(
    formula: Formula, calls: list[ExpandedCall], factors: dict[str, Factor]
) -> list[tuple[str, ...]]:
    """Return the written terms and the mean of each varying coefficient, except those that an s(z) spans."""
    mean_terms = [call.covariate for call, _ in calls if call.covariate and not call.is_group_effect]
    covariates = {call.covariate for call, _ in calls}
    # In a formula without an intercept, the constant is the level of a curve s(z), unless a factor's columns span it.
    if any(call.replaces_intercept and not factors[call.modifier].is_categorical for call, _ in calls) and not any(
        all(factors[source].levels for source in term) for term in formula.ordinary_terms if term not in covariates
    ):
        mean_terms.append(())
    spanned_terms = [
        (source,)
        for call, _ in calls
        for source, options in zip(split_modifier(call.modifier), call.options.margins)
        if not call.covariate
        and not factors[call.modifier].is_categorical
        and (source,) not in covariates
        and includes_linear_trend(options)
    ]
    terms: dict[frozenset[str], tuple[str, ...]] = {}
    for term in (*formula.ordinary_terms, *mean_terms):
        terms.setdefault(frozenset(term), term)
    if not terms:
        raise FormulaError("The formula has only group effects, whose mean is 0. Keep the intercept, or add a term.")
    return sorted((term for term in terms.values() if term not in spanned_terms), key=len)


def build_columns(
    terms: list[tuple[str, ...]],
    factors: dict[str, Factor],
    data: Observations,
    family: ResponseFamily,
    center_columns: bool,
) -> tuple[Column, ...]:
    """Return the columns of `terms`. They are centered if `center_columns` is true and there is an intercept."""
    level_counts = {source: len(factor.levels) for source, factor in factors.items()}
    for source in (source for term in terms for source in term):
        if level_counts[source] == 1:
            raise DataError(f"{factors[source].name!r} has one level, {factors[source].levels[0]!r}. Remove it.")
    _check_column_count(terms, level_counts)
    products = _simplify_boolean_factors(expand_contrasts(terms, level_counts), factors)
    check_memory(FLOAT64_BYTES * len(data) * len(products), "The design", "Pool a factor's levels with (1 | g).")

    has_intercept = () in products
    summaries = parallel_map(data.summarize_product, products)
    used_names = {INTERCEPT_NAME, *family.parameter_specs}
    columns = []
    for product, name, summary in zip(products, _format_column_names(products, factors), summaries):
        if not product:
            columns.append(Column(name, product, center=0.0, scale=1.0))
            continue
        scale = _compute_column_scale(name, summary, has_intercept, family)
        while name in used_names:
            name = f"`{name}`"
        used_names.add(name)
        center = summary.mean if center_columns and has_intercept else 0.0
        columns.append(Column(name, product, center=center, scale=scale))
    return tuple(columns)


def expand_group_slopes(terms: list[tuple[str, ...]], factors: dict[str, Factor]) -> dict[Product, str]:
    """Return the columns of the left-hand side of a group effect, with their names."""
    level_counts = {source: len(factor.levels) for source, factor in factors.items()}
    _check_column_count(terms, level_counts)
    products = _simplify_boolean_factors(expand_contrasts(terms, level_counts), factors)
    return dict(zip(products, _format_column_names(products, factors)))


def _check_column_count(terms: list[tuple[str, ...]], level_counts: dict[str, int]) -> None:
    max_column_count = sum(prod(max(level_counts[source], 1) for source in term) for term in terms)
    if max_column_count > MAX_COEFFICIENT_COUNT:
        largest = max(level_counts, key=lambda source: level_counts[source])
        raise DataError(
            f"The ordinary terms need {max_column_count:,} columns ({largest} has {level_counts[largest]:,} levels); "
            f"the limit is {MAX_COEFFICIENT_COUNT:,}. Pool many levels with (1 | {largest})."
        )


def _find_treatment_coded_sources(products: list[Product]) -> list[set[str]]:
    """Return, for each product, the sources whose first level has no column in that term."""
    terms = [tuple(source for source, _ in product) for product in products]
    fully_coded = {
        (source, term) for product, term in zip(products, terms) for source, level_index in product if level_index == 0
    }
    return [{source for source in term if (source, term) not in fully_coded} for term in terms]


def _simplify_boolean_factors(products: list[Product], factors: dict[str, Factor]) -> list[Product]:
    """Replace the indicator of True by the Boolean itself, where False has no column."""
    return [
        tuple(
            (source, None if source in treatment_coded and not factors[source].is_categorical else level_index)
            for source, level_index in product
        )
        for product, treatment_coded in zip(products, _find_treatment_coded_sources(products))
    ]


def _format_column_names(products: list[Product], factors: dict[str, Factor]) -> list[str]:
    """Return names such as `x:g[T.b]`, where `T.` marks treatment coding."""
    return [
        format_product(product, factors, treatment_coded)
        for product, treatment_coded in zip(products, _find_treatment_coded_sources(products))
    ]


def format_product(product: Product, factors: dict[str, Factor], treatment_coded: Collection[str] = ()) -> str:
    parts = []
    for source, level_index in product:
        factor = factors[source]
        prefix = "T." if source in treatment_coded else ""
        parts.append(factor.name if level_index is None else f"{factor.name}[{prefix}{factor.levels[level_index]}]")
    return ":".join(parts) or INTERCEPT_NAME


def _compute_column_scale(name: str, summary: Summary, has_intercept: bool, family: ResponseFamily) -> float:
    is_constant = summary.sd <= CONSTANT_TOLERANCE * abs(summary.mean)
    if is_constant and (has_intercept or summary.mean == 0):
        raise DataError(
            f"{name!r} is constant ({summary.minimum:g}) in these rows, so it is collinear with the intercept "
            "and has no effect to estimate. Remove it, or merge its level with another."
        )
    scale = abs(summary.mean) if is_constant else summary.sd
    if not family.link.is_identity and _is_two_valued(summary):
        # The indicator of a rare level has a small sd, which would make its prior far too wide on the link scale.
        return max(scale, (summary.maximum - summary.minimum) / 2)
    return scale


def _is_two_valued(summary: Summary) -> bool:
    """Test for equality in the Bhatia-Davis inequality, variance <= (maximum - mean) (mean - minimum)."""
    factor = 1 - TWO_VALUED_TOLERANCE
    return summary.sd**2 >= factor * (summary.maximum - summary.mean) * (summary.mean - summary.minimum)
