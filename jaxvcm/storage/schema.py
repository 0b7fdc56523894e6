"""Conversion of specs, rows and sweep selections to and from JSON and arrays.

Every key of the file format is a literal in this package, so renaming a class or a field never changes the format.
Changing a key requires a new format version and a migration.
"""

import datetime
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import sparse

from jaxvcm.core.predictors import PredictorLayout
from jaxvcm.design.data.frames import get_zone_name, to_label
from jaxvcm.design.data.observations import Observations
from jaxvcm.design.data.validation import normalize_weights
from jaxvcm.design.formula.terms import get_source_columns
from jaxvcm.design.spec import Column, Factor, Product, Spec, Term, TermOptions
from jaxvcm.design.structure import NullSpace
from jaxvcm.design.term_bases import GroupCurveBasis, TermBasis, build_term_basis, combine_margins
from jaxvcm.design.term_bases.surfaces import SurfaceBasis
from jaxvcm.options import WeightType
from jaxvcm.records import SweepSelection
from jaxvcm.storage.absorption import decode_absorption, encode_absorption
from jaxvcm.storage.container import Arrays, Json
from jaxvcm.storage.version_1_prior import Version1SplineBasis

SELECTION_COLUMNS = ("deviance", "elpd", "elpd_diff", "se_diff", "p_eff", "ess_min", "r_hat_max", "divergences")


def encode_spec(spec: Spec) -> Json:
    return {
        "formula": spec.formula,
        "family": spec.family_name,
        "outcome": spec.outcome,
        "factors": {source: encode_factor(factor) for source, factor in spec.factors.items()},
        "columns": [_encode_column(column) for column in spec.columns],
        "terms": [_encode_term(term) for term in spec.terms],
        "outcome_center": spec.outcome_center,
        "outcome_scale": spec.outcome_scale,
        "weights": spec.weights,
        "offset": spec.offset,
        "trials": spec.trials,
        "block_diagonal_term_count": spec.block_diagonal_term_count,
        "dropped_row_count": spec.dropped_row_count,
        "absorption": encode_absorption(spec.absorption),
        "class_layout": spec.class_layout,
    }


def decode_spec(encoded: Json) -> Spec:
    for source in encoded["factors"]:
        get_source_columns(source)  # Raises a FormulaError for an expression outside the allow-list.
    return Spec(
        formula=encoded["formula"],
        family_name=encoded["family"],
        outcome=encoded["outcome"],
        factors={source: decode_factor(factor) for source, factor in encoded["factors"].items()},
        columns=tuple(map(_decode_column, encoded["columns"])),
        terms=tuple(map(_decode_term, encoded["terms"])),
        outcome_center=encoded["outcome_center"],
        outcome_scale=encoded["outcome_scale"],
        weights=encoded["weights"],
        offset=encoded["offset"],
        trials=encoded["trials"],
        block_diagonal_term_count=encoded["block_diagonal_term_count"],
        dropped_row_count=encoded["dropped_row_count"],
        absorption=decode_absorption(encoded.get("absorption")),  # Format version 1 has no such key.
        class_layout=PredictorLayout(*layout) if (layout := encoded.get("class_layout")) else None,
    )


def encode_factor(factor: Factor) -> Json:
    return {
        "name": factor.name,
        "kind": factor.kind,
        "levels": factor.levels,
        "constants": factor.constants,
        "timezone": factor.timezone,
        "components": list(map(encode_factor, factor.components)),
    }


def decode_factor(encoded: Json) -> Factor:
    return Factor(
        name=encoded["name"],
        kind=encoded["kind"],
        levels=tuple(encoded["levels"]),
        constants=tuple(encoded["constants"]),
        timezone=encoded["timezone"],
        components=tuple(map(decode_factor, encoded.get("components", ()))),
    )


def _decode_product(encoded: list[tuple[str, int | None]]) -> Product:
    return tuple((source, level_index) for source, level_index in encoded)


def _encode_column(column: Column) -> Json:
    return {"name": column.name, "product": column.product, "center": column.center, "scale": column.scale}


def _decode_column(encoded: Json) -> Column:
    return Column(
        name=encoded["name"],
        product=_decode_product(encoded["product"]),
        center=encoded["center"],
        scale=encoded["scale"],
    )


def _encode_term(term: Term) -> Json:
    return {
        "name": term.name,
        "covariate": term.covariate,
        "modifier": term.modifier,
        "options": _encode_options(term.options),
        **_encode_basis(term.basis),
        "has_version_1_prior": isinstance(term.basis, Version1SplineBasis),
        "mean_column_index": term.mean_column,
        "parent_term_name": term.parent_term,
        "merged_edge_count": term.merged_edge_count,
        "center": term.center,
        "covariate_rms": term.covariate_rms,
        "correlation_set": term.correlation_set,
        "group_curves": _encode_group_curves(term),
    }


def _encode_options(options: TermOptions) -> Json:
    return {
        "bins": options.bins,
        "edges": options.edges,
        "range": options.range,
        "basis": options.basis,
        "smooth": options.smooth,
        "second": options.second and _encode_options(options.second),
    }


def _decode_options(encoded: Json) -> TermOptions:
    options: Json = {key: tuple(value) if isinstance(value, list) else value for key, value in encoded.items()}
    return TermOptions(
        bins=options["bins"],
        edges=options["edges"],
        range=options["range"],
        basis=options["basis"],
        smooth=options["smooth"],
        second=_decode_options(options["second"]) if options.get("second") else None,
    )


def _encode_basis(basis: TermBasis) -> Json:
    encoded = {
        "basis": basis.kind,
        "smooth": basis.smooth,
        "edges": basis.edges,
        "positions": basis.get_positions(),
        "gap_bins": basis.get_gap_bins(),
        "coefficient_count": basis.coefficient_count,
    }
    if isinstance(basis, SurfaceBasis):
        return encoded | {"margins": list(map(_encode_basis, basis.margins)), "modifier_names": basis.modifier_names}
    return encoded


def _encode_group_curves(term: Term) -> Json | None:
    basis = term.basis
    if not isinstance(basis, GroupCurveBasis):
        return None
    return {
        "along": term.along,
        "group_count": basis.group_count,
        "function_count": basis.function_count,
        "knots": basis.knots,
        "positions": basis.positions,
        "has_period": basis.has_period,
    }


def _decode_basis(encoded: Json) -> TermBasis:
    """Format version 1 has no warped bases, no surfaces and no curves of groups."""
    if margins := encoded.get("margins"):
        return combine_margins(list(map(_decode_basis, margins)), encoded["modifier_names"])
    if curves := encoded.get("group_curves"):
        knots, positions = tuple(curves["knots"]), tuple(curves["positions"])
        return GroupCurveBasis(curves["group_count"], curves["function_count"], knots, positions, curves["has_period"])
    return build_term_basis(
        encoded["basis"],
        encoded["smooth"],
        encoded["edges"],
        encoded["coefficient_count"],
        positions=encoded.get("positions", ()),
        gap_bins=encoded.get("gap_bins", ()),
    )


def _decode_term(encoded: Json) -> Term:
    term = Term(
        name=encoded["name"],
        covariate=_decode_product(encoded["covariate"]),
        modifier=encoded["modifier"],
        options=_decode_options(encoded["options"]),
        basis=_decode_basis(encoded),
        mean_column=encoded["mean_column_index"],
        parent_term=encoded["parent_term_name"],
        merged_edge_count=encoded["merged_edge_count"],
        center=encoded["center"],
        covariate_rms=encoded["covariate_rms"],
        along=(encoded.get("group_curves") or {}).get("along"),
        correlation_set=encoded.get("correlation_set"),
    )
    return replace(term, basis=Version1SplineBasis(**vars(term.basis))) if encoded["has_version_1_prior"] else term


def encode_null_space(null_space: NullSpace) -> Arrays:
    """Encode the directions in compressed sparse column format."""
    return {
        "null_space_values": null_space.directions.data,
        "null_space_row_indices": null_space.directions.indices,
        "null_space_column_pointers": null_space.directions.indptr,
        "null_space_units": null_space.units,
    }


def decode_null_space(arrays: Arrays) -> NullSpace:
    units = arrays["null_space_units"]
    column_pointers = arrays["null_space_column_pointers"]
    directions = sparse.csc_array(
        (arrays["null_space_values"], arrays["null_space_row_indices"], column_pointers),
        shape=(len(units), len(column_pointers) - 1),
    )
    directions.check_format()  # Sparse products do not check that indices are within bounds.
    return NullSpace(directions, units)


def encode_observations(data: Observations) -> tuple[Json, Arrays]:
    arrays = {f"factor_{index}": values for index, values in enumerate(data.values.values())}
    levels = []
    for level_index in range(data.index.nlevels):
        metadata, values = encode_index_level(data.index.get_level_values(level_index))
        levels.append(metadata)
        if values is not None:
            arrays[f"index_{level_index}"] = values
    return {"sources": list(data.values), "index": levels}, arrays


def decode_observations(
    metadata: Json, arrays: Arrays, weights_source: str | None, weight_type: WeightType
) -> Observations:
    values = {source: arrays[f"factor_{index}"] for index, source in enumerate(metadata["sources"])}
    levels = [decode_index_level(level, arrays, f"index_{index}") for index, level in enumerate(metadata["index"])]
    row_labels = levels[0] if len(levels) == 1 else pd.MultiIndex.from_arrays(levels)
    weights = normalize_weights(weights_source, values[weights_source], weight_type) if weights_source else 1.0
    return Observations(values, row_labels, weights)


def encode_index_level(level: pd.Index) -> tuple[Json, np.ndarray | None]:
    metadata: Json = {"name": None if level.name is None else to_label(level.name)}
    if isinstance(level, pd.RangeIndex):
        return metadata | {"range": [level.start, level.stop, level.step]}, None
    if isinstance(level, pd.DatetimeIndex):
        instants = level if level.tz is None else level.tz_convert(None)
        return metadata | {"unit": level.unit, "timezone": get_zone_name(level.tz)}, instants.to_numpy().view(np.int64)
    if isinstance(level, pd.PeriodIndex):
        return metadata | {"frequency": level.freqstr}, level.asi8
    if isinstance(level, pd.TimedeltaIndex) or (level.dtype == object and set(map(type, level)) == {datetime.date}):
        times = level.to_numpy("datetime64[D]" if level.dtype == object else None)
        return metadata | {"dtype": times.dtype.name}, times.view(np.int64)
    if isinstance(level.dtype, np.dtype) and level.dtype.kind in "iuf":
        return metadata, level.to_numpy()
    return metadata | {"labels": [to_label(value) for value in level]}, None


def decode_index_level(metadata: Json, arrays: Arrays, array_name: str) -> pd.Index:
    name = metadata["name"]
    if "range" in metadata:
        start, stop, step = metadata["range"]
        return pd.RangeIndex(start, stop, step, name=name)
    if "labels" in metadata:
        return pd.Index(metadata["labels"], name=name)
    if "frequency" in metadata:
        return pd.PeriodIndex.from_ordinals(arrays[array_name], freq=metadata["frequency"], name=name)
    if "dtype" in metadata:
        times = arrays[array_name].view(metadata["dtype"])
        return pd.Index(times.astype(object) if times.dtype.kind == "M" else times, name=name)
    if "unit" in metadata:
        dates = pd.DatetimeIndex(arrays[array_name].view(f"datetime64[{metadata['unit']}]"), name=name)
        return dates.tz_localize("UTC").tz_convert(metadata["timezone"]) if metadata["timezone"] else dates
    return pd.Index(arrays[array_name], name=name)


def encode_weights(weights: pd.Series) -> list[tuple[int, float]]:
    return list(zip(weights.index.tolist(), weights.tolist()))


def decode_weights(encoded: list[tuple[int, float]]) -> pd.Series:
    return pd.Series(dict(encoded), name="weight").rename_axis("bins")


def encode_selection(selection: SweepSelection) -> Json:
    return {
        "bins": selection.table.index.tolist(),
        "columns": {name: selection.table[name].tolist() for name in SELECTION_COLUMNS},
        "weights": None if selection.weights is None else encode_weights(selection.weights),
        "unreliable": [[int(bin_count), reason] for bin_count, reason in selection.unreliable.items()],
    }


def decode_selection(encoded: Json) -> SweepSelection:
    columns = {name: encoded["columns"][name] for name in SELECTION_COLUMNS}
    return SweepSelection(
        table=pd.DataFrame(columns, index=pd.Index(encoded["bins"], name="bins")),
        weights=None if encoded["weights"] is None else decode_weights(encoded["weights"]),
        unreliable=dict(encoded["unreliable"]),
    )
