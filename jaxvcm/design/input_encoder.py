"""The `InputEncoder` of a formula, which encodes traced columns with the functions that `encode_rows` uses.

Everything that was learned from the rows is a leaf of the pytree. Problems with the same formula and shapes therefore
share compiled programs, and can be stacked.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from jaxvcm.core.arrays import Array, Values, get_block_slices, get_namespace, pytree, static
from jaxvcm.core.bases import Basis
from jaxvcm.core.design_matrix import DesignMatrix, RowIndex, take_rows
from jaxvcm.design.absorption.traced_projection import TracedProjection, build_traced_projection
from jaxvcm.design.build import Design
from jaxvcm.design.data.observations import Observations, get_input_sources
from jaxvcm.design.formula.expressions import parse_expression, split_modifier
from jaxvcm.design.formula.terms import get_source_columns
from jaxvcm.design.spec import Product, Term
from jaxvcm.design.term_bases import TermBasis
from jaxvcm.errors import DataError, format_suggestion, warn

MIN_ANCHORED_SLOPE_RATIO = 10.0  # of the warp's largest slope to its mean slope
MIN_DISTANCE_ULPS = 100


@pytree
class Anchor:
    """The quantile `level` of a warped modifier at which its bins are narrowest, and its `initial_values`.

    Those bins can be far narrower than one training step moves the rows, and the slope beyond them is as steep. So the
    edges are translated with this quantile.
    """

    level: Array
    initial_values: Array

    def remove_translation(self, z: Array) -> Array:
        quantile = jnp.quantile(z, self.level)
        distance = z - quantile
        # The narrowest bins would amplify the gradient of a distance that is only rounding error.
        is_resolved = jnp.abs(distance) > MIN_DISTANCE_ULPS * jnp.finfo(distance.dtype).eps * jnp.abs(quantile)
        distance = jnp.where(is_resolved, distance, jax.lax.stop_gradient(distance))
        return distance + jnp.quantile(self.initial_values, self.level)


@pytree
class TermEncoder:
    """The fields of a `Term` that encoding needs. Its coefficients begin at index `start`.

    `peer_index` is the index of the first term with the same `basis_key`. `anchors` is keyed by warped source.
    """

    basis: TermBasis
    center: Array
    anchors: dict[str, Anchor]
    start: int = static()
    peer_index: int = static()
    covariate: Product = static()
    modifier: str = static()
    along: str | None = static()

    @property
    def sources(self) -> set[str | None]:
        return {*dict(self.covariate), *split_modifier(self.modifier), self.along}

    def take(self, row_index: RowIndex) -> Self:
        anchors = {
            source: replace(anchor, initial_values=take_rows(anchor.initial_values, row_index))
            for source, anchor in self.anchors.items()
        }
        return replace(self, anchors=anchors)

    def evaluate_basis(self, data: Observations) -> Basis:
        anchored = {source: anchor.remove_translation(data.values[source]) for source, anchor in self.anchors.items()}
        data = Observations(data.values | anchored, pd.RangeIndex(len(data)))
        z = data.get_modifier_values(self.modifier)
        indices, weights = self.basis.evaluate_rows(z, data.get_values(self.along, 0.0), "linear")
        return Basis(jnp.stack(indices, axis=1).astype(jnp.int32), jnp.stack(weights, axis=1))

    def apply_covariate(self, basis: Basis, data: Observations) -> Basis:
        covariate = data.compute_product(self.covariate) - self.center
        return Basis(basis.index + self.start, basis.weight * covariate[..., None])


@pytree
class FormulaEncoder:
    """`values` and `operands` are those of `Observations`, and `constants` those of each source's `Factor`.

    `products`, `centers` and `scales` describe the ordinary columns. `refusals` pairs each column that cannot be
    replaced with the reason. If the model dropped rows, `kept_index` has its rows among the data's `data_row_count`.
    """

    values: Values
    operands: Values
    constants: Values
    centers: Array
    scales: Array
    terms: tuple[TermEncoder, ...]
    projection: TracedProjection | None
    kept_index: Array | None
    data_row_count: int | None = static()
    products: tuple[Product, ...] = static()
    offset: str | None = static()
    refusals: tuple[tuple[str, str], ...] = static()

    def take(self, row_index: RowIndex) -> Self | None:
        if self.projection is not None:  # it depends on all rows
            return None
        values, operands = jax.tree.map(lambda column: take_rows(column, row_index), (self.values, self.operands))
        terms = tuple(term.take(row_index) for term in self.terms)
        return replace(self, values=values, operands=operands, terms=terms, kept_index=None, data_row_count=None)

    def replace_inputs(self, rows: DesignMatrix, inputs: Mapping[str, Array]) -> tuple[Self, DesignMatrix]:
        if not isinstance(inputs, Mapping):
            raise DataError(f"inputs must map names to arrays, as in {{'z': values}}; got a {type(inputs).__name__}.")
        return _encode_inputs(self, rows, {name: self._validate(name, inputs[name], len(rows)) for name in inputs})

    def _validate(self, name: str, values: Array, row_count: int) -> Array:
        refusals = dict(self.refusals)
        if name in refusals:
            raise DataError(f"{name!r} cannot be replaced, because {refusals[name]}.")
        known_names = {column for source in self.values for column in get_source_columns(source)} - set(refusals)
        if name not in known_names:
            raise DataError(f"The formula has no input column {name!r}. {format_suggestion(name, sorted(known_names))}")
        values = values if isinstance(values, jax.Array) else np.asarray(values)
        if values.dtype.kind in "biuf" and values.shape == (self.data_row_count,):
            values = get_namespace(values, self.kept_index).take(values, self.kept_index)
        if isinstance(values, np.ndarray) and not (values.dtype.kind in "biuf" and np.isfinite(values).all()):
            raise DataError(f"The values of {name!r} must be finite numbers. Give dates as days since 1970-01-01.")
        if values.shape != (row_count,):
            alternative = f" or, with the dropped rows, ({self.data_row_count},)" if self.data_row_count else ""
            raise DataError(
                f"The values of {name!r} must have shape ({row_count},){alternative}; got {values.shape}. "
                "Use vmap for a batch."
            )
        return jnp.asarray(values, float)


@jax.jit
def _encode_inputs(encoder: FormulaEncoder, rows: DesignMatrix, inputs: Values) -> tuple[FormulaEncoder, DesignMatrix]:
    """Encode again only the columns and terms that depend on `inputs`."""
    operands = encoder.operands | inputs
    changed = {
        source: _evaluate_source(source, operands, iter(encoder.constants[source]))
        for source in encoder.values
        if not inputs.keys().isdisjoint(get_source_columns(source))
    }
    for term in encoder.terms:
        for source, margin in zip(split_modifier(term.modifier), term.basis.margins):
            if source in changed and margin.nonzero_count == 1:
                changed[source] = _warn_if_differentiated(source, changed[source])
    data = Observations(encoder.values | changed, pd.RangeIndex(len(rows)))
    projection = encoder.projection
    columns, bases, offset = rows.columns, list(rows.bases), rows.offset
    for index, product in enumerate(encoder.products):
        if any(source in changed for source, _ in product):
            column = (data.compute_product(product) - encoder.centers[index]) / encoder.scales[index]
            columns = columns.at[index].set(column if projection is None else projection.project(column))
    evaluate_basis = cache(lambda index: encoder.terms[index].evaluate_basis(data))
    for index, term in enumerate(encoder.terms):
        if not term.sources.isdisjoint(changed):
            basis = term.apply_covariate(evaluate_basis(term.peer_index), data)
            bases[index] = basis if projection is None else projection.project_basis(basis, bases[index].index)
    if encoder.offset in changed:
        values = changed[encoder.offset]
        if projection is not None:
            values = projection.project_offset(values)
        offset = offset.at[0].set(values) if offset.ndim > 1 else values
    encoder = replace(encoder, values=data.values, operands={name: operands[name] for name in encoder.operands})
    return encoder, replace(rows, columns=columns, bases=tuple(bases), offset=offset)


def _evaluate_source(source: str, operands: Values, constants: Iterator[Array]) -> Array:
    return parse_expression(source).evaluate(operands.__getitem__, lambda *_: next(constants))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _warn_if_differentiated(source: str, z: Array) -> Array:
    return z


@_warn_if_differentiated.defjvp
def _warn_of_zero_gradient(source: str, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    warn(f"A curve with basis='step' has a zero gradient in its modifier {source!r}. To learn it, use basis='cubic'.")
    return primals[0], tangents[0]


def build_input_encoder(design: Design, kept_mask: np.ndarray | None = None) -> FormulaEncoder:
    spec, data = design.spec, design.data
    sources = get_input_sources(spec)
    keys = [term.basis_key for term in spec.terms]
    anchors = {source: anchor for term in spec.terms for source, anchor in _find_anchors(term, data).items()}
    terms = tuple(
        _center_on_anchor(
            TermEncoder(
                basis=term.basis.to_pytree(),
                center=term.center,
                anchors={term.along: anchors[term.along]} if term.along in anchors else _find_anchors(term, data),
                start=span.start,
                peer_index=keys.index(key),
                covariate=term.covariate,
                modifier=term.modifier,
                along=term.along,
            )
        )
        for term, span, key in zip(spec.terms, get_block_slices(spec.block_sizes)[1:], keys)
    )
    return FormulaEncoder(
        values={source: data.values[source] for source in sources},
        operands=data.operands,
        constants={source: spec.factors[source].constants for source in sources},
        centers=np.array([column.center for column in spec.columns]),
        scales=np.array([column.scale for column in spec.columns]),
        terms=terms,
        projection=build_traced_projection(spec, data),
        kept_index=None if kept_mask is None else np.flatnonzero(kept_mask),
        data_row_count=None if kept_mask is None else len(kept_mask),
        products=tuple(column.product for column in spec.columns),
        offset=spec.offset,
        refusals=tuple(_find_refusals(design).items()),
    )


def _center_on_anchor(term: TermEncoder) -> TermEncoder:
    """Move the origin of a curve's modifier to its anchor, where float32 can then resolve the edges."""
    if (anchor := term.anchors.get(term.modifier)) is None:
        return term
    origin = np.quantile(anchor.initial_values, anchor.level)
    return replace(
        term,
        basis=replace(term.basis, edges=term.basis.edges - origin),  # type: ignore[type-var]
        anchors={term.modifier: replace(anchor, initial_values=anchor.initial_values - origin)},
    )


def _find_anchors(term: Term, data: Observations) -> dict[str, Anchor]:
    anchors = {}
    for source, margin in zip(split_modifier(term.modifier), term.basis.margins):
        if not (positions := margin.get_positions()):
            continue
        edges, z = np.array(margin.edges), data.values[source]
        slopes = np.diff(positions) / np.diff(edges) * np.ptp(edges)
        if slopes.max() > MIN_ANCHORED_SLOPE_RATIO:
            bin_index = np.argmax(slopes)
            level = 1.0 if bin_index == len(slopes) - 1 else np.mean(z < edges[bin_index])
            anchors[source] = Anchor(np.float64(level), z)
    return anchors


def _find_refusals(design: Design) -> dict[str, str]:
    """Return the reason for each column that cannot be replaced."""
    spec = design.spec
    reasons = {}
    if spec.absorption is not None and not design.family.is_quadratic:
        reason = "the absorbed effects of counts hold only near the fit. Write C(g) or (1 | g) for them"
        reasons = dict.fromkeys(get_input_sources(spec), reason)
    for product in (*(column.product for column in spec.columns), *(term.covariate for term in spec.terms)):
        for source, level_index in product:
            if level_index is not None and parse_expression(source).column is not None:
                reasons[source] = "it has a column for each level. Convert it to numbers in the data"
    for source, factor in spec.factors.items():
        if factor.is_categorical:
            reasons[source] = f"{factor.name} is categorical. Use a numeric copy of the column for what is learned"
    for field, role_source in ("y", spec.outcome), ("weights", spec.weights), ("trials", spec.trials):
        if role_source is not None:
            reasons[role_source] = f"it is part of problem.{field}. Use dataclasses.replace(problem, {field}=...)"
    return {name: reason for source, reason in reasons.items() for name in get_source_columns(source)}
