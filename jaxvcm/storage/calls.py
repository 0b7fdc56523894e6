"""Conversion of the call that gave a result to and from JSON and arrays, so that a loaded result can be refitted."""

import numpy as np
import pandas as pd

from jaxvcm.core.families import FAMILIES
from jaxvcm.design.build import Design
from jaxvcm.design.data.frames import infer_column_kind
from jaxvcm.design.formula.tokens import quote_name
from jaxvcm.records import FitCall
from jaxvcm.storage.container import Arrays, Json
from jaxvcm.storage.priors import UNKNOWN_TYPE, encode_priors
from jaxvcm.storage.schema import decode_index_level, encode_index_level

STORED_ELSEWHERE = ("family", "priors")
CONVERTED_TYPES = ("decimal", "datetime", "time", "timedelta")  # Python objects that would be stored as text


def encode_call(call: FitCall | None, design: Design) -> tuple[Json | None, Arrays]:
    """Store the columns that the design's factors do not give. Without a prior's density, nothing can be refitted."""
    if call is None or any(each["type"] == UNKNOWN_TYPE for each in encode_priors(design.structure.priors).values()):
        return None, {}
    arrays: Arrays = {} if call.kept_mask is None else {"kept_mask": call.kept_mask.astype(np.int8)}
    columns: Json = {}
    for index, (name, column) in enumerate(call.frame.items()):
        factor = design.spec.factors.get(quote_name(str(name)))
        if factor is not None and not factor.is_categorical:
            columns[str(name)] = None
            continue
        if factor is None and column.dtype == object and pd.api.types.infer_dtype(column) in CONVERTED_TYPES:
            kind, column = infer_column_kind(column)
            column = column.astype(float) if kind == "number" else column
        is_categorical = isinstance(column.dtype, pd.CategoricalDtype)
        codes, labels = (column.cat.codes, column.cat.categories) if is_categorical else pd.factorize(column)
        metadata, values = encode_index_level(labels)
        columns[str(name)] = metadata | {"is_ordered": column.cat.ordered if is_categorical else None}
        arrays[f"column_{index}"] = np.asarray(codes, np.int32)
        if values is not None:
            arrays[f"labels_{index}"] = values
    model_options = {name: value for name, value in call.model_options.items() if name not in STORED_ELSEWHERE}
    return {"columns": columns, "model": model_options, "method": call.method_name, "options": call.options}, arrays


def decode_call(metadata: Json, arrays: Arrays, design: Design) -> FitCall:
    """Its `build_model` is not set."""
    columns = {}
    for index, (name, encoded) in enumerate(metadata["columns"].items()):
        if encoded is None:
            source = quote_name(name)
            columns[name] = design.spec.factors[source].decode_values(design.data.values[source])
            continue
        codes, labels = arrays[f"column_{index}"], decode_index_level(encoded, arrays, f"labels_{index}")
        is_ordered = encoded["is_ordered"]
        columns[name] = labels[codes] if is_ordered is None else pd.Categorical.from_codes(codes, labels, is_ordered)
    family = FAMILIES[design.spec.family_name].replace_options(design.family.get_options())
    return FitCall(
        frame=pd.DataFrame(columns, copy=False),
        kept_mask=arrays["kept_mask"].astype(bool) if "kept_mask" in arrays else None,
        model_options=metadata["model"] | {"family": family, "priors": design.structure.priors},
        method_name=metadata["method"],
        options=metadata["options"],
    )
