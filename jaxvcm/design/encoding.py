"""Encoding of rows as a `DesignMatrix`. Fitting, prediction and loading all use `encode_rows`."""

import numpy as np

from jaxvcm.core.arrays import get_block_slices
from jaxvcm.core.bases import Basis
from jaxvcm.core.design_matrix import DesignMatrix
from jaxvcm.core.predictors import PredictorMatrix
from jaxvcm.design.absorption.projection import project_rows
from jaxvcm.design.data.observations import Observations
from jaxvcm.design.spec import Spec
from jaxvcm.errors import DataError
from jaxvcm.options import Extrapolation
from jaxvcm.runtime.memory import allocate_aligned
from jaxvcm.runtime.threads import map_row_chunks


def encode_rows(spec: Spec, data: Observations, extrapolate: Extrapolation = "error") -> DesignMatrix:
    """Return the design matrix of `data`. With `extrapolate="error"`, the caller has validated the ranges."""
    rows = encode_unprojected_rows(spec, data, extrapolate)
    if spec.class_layout is not None:
        return PredictorMatrix.expand(rows, spec.class_layout, spec.block_sizes)
    return rows if spec.absorbed_effects is None else project_rows(spec, spec.absorbed_effects, data, rows)


def encode_unprojected_rows(spec: Spec, data: Observations, extrapolate: Extrapolation = "error") -> DesignMatrix:
    """Return the design matrix of one predictor, without any absorbed effects."""
    _validate_boolean_factors(spec, data)
    row_count = len(data)
    columns = allocate_aligned((len(spec.columns), row_count))
    bases = tuple(_allocate_basis(row_count, term.basis.nonzero_count) for term in spec.terms)
    term_blocks = get_block_slices(spec.block_sizes)[1:]

    def encode_chunk(rows: slice) -> None:
        for output, column in zip(columns, spec.columns):
            np.subtract(data.compute_product(column.product, rows), column.center, out=output[rows])
            output[rows] *= 1 / column.scale
        evaluated_bases = {}
        for basis, term, block in zip(bases, spec.terms, term_blocks):
            if term.basis_key not in evaluated_bases:
                along = None if term.along is None else data.values[term.along][rows]
                evaluated_bases[term.basis_key] = term.basis.evaluate_rows(
                    data.get_modifier_values(term.modifier, rows), along, extrapolate
                )
            covariate = data.compute_product(term.covariate, rows) - term.center
            for column_index, (index, weight) in enumerate(zip(*evaluated_bases[term.basis_key])):
                np.add(index, block.start, out=basis.index[rows, column_index], casting="unsafe")
                np.multiply(weight, covariate, out=basis.weight[rows, column_index])

    map_row_chunks(encode_chunk, row_count)
    return DesignMatrix(columns, bases, data.get_values(spec.offset, 0.0))


def _validate_boolean_factors(spec: Spec, data: Observations) -> None:
    """Require 0 or 1 in each Boolean that has a column for each level."""
    products = [*(column.product for column in spec.columns), *(term.covariate for term in spec.terms)]
    sources = {source for product in products for source, level_index in product if level_index is not None}
    for source in sources:
        factor = spec.factors[source]
        if not factor.is_categorical and not np.isin(data.values[source], (0, 1)).all():
            raise DataError(f"{factor.name!r} was fitted as a Boolean factor. Give it only True or False (1 or 0).")


def _allocate_basis(row_count: int, nonzero_count: int) -> Basis:
    shape = (row_count, nonzero_count)
    return Basis(np.empty(shape, np.int32, order="F"), np.empty(shape, order="F"))
