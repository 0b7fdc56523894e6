"""An `OutcomeRecord` in the netCDF container. Every key is a literal, as in `storage.schema`."""

import io
import json
import math
import os

import numpy as np
import pandas as pd
from scipy import sparse

from jaxvcm.core.families import FAMILIES
from jaxvcm.design.data.frames import to_label
from jaxvcm.design.structure import ModelStructure, NullSpace
from jaxvcm.error_models.model import ErrorModel
from jaxvcm.errors import DataError
from jaxvcm.outcomes.inputs import OutcomeInputs
from jaxvcm.outcomes.record import OutcomeRecord
from jaxvcm.records import EstimateRecord
from jaxvcm.storage.container import DATA_GROUP, GROUP_PREFIX, Arrays, Container, Json, write_container
from jaxvcm.storage.posteriors import encode_posterior
from jaxvcm.storage.priors import decode_priors, encode_priors
from jaxvcm.storage.reader import decode_model
from jaxvcm.storage.schema import decode_spec, encode_spec
from jaxvcm.storage.writer import encode_model

OUTCOMES_KIND = "outcomes"
OUTCOMES_GROUP = f"{GROUP_PREFIX}outcomes"
ESTIMATES_GROUP = f"{GROUP_PREFIX}estimates"


def write_outcomes(record: OutcomeRecord, path: str | os.PathLike[str], include_data: bool) -> None:
    family = record.structure.family
    if not family.is_builtin:
        raise DataError("A model with its own Family holds code, which is never saved. Keep summary() and curve().")
    header: Json = {
        "kind": OUTCOMES_KIND,
        "formula": record.formula,
        "names": [list(map(to_label, name)) if isinstance(name, tuple) else to_label(name) for name in record.names],
        "spec": encode_spec(record.structure.spec),
        "family_options": family.get_options(),
        "row_count": record.structure.row_count,
        "statuses": record.statuses,
        "messages": record.messages,
        "error_models": record.error_models,
        "statistic_names": record.statistic_names,
        "inputs": None,
    }
    arrays = {
        "statistics": record.statistics,
        "means": record.means,
        "covariance_index": record.covariance_index,
        "covariances": record.covariances,
        "degrees_of_freedom": record.degrees_of_freedom,
        "checksums": record.checksums,
    }
    groups = {OUTCOMES_GROUP: arrays, ESTIMATES_GROUP: _encode_estimates(record.estimates, include_data)}
    if include_data and record.inputs is not None:
        header["inputs"], groups[DATA_GROUP] = _encode_inputs(record.inputs, family.name)
    write_container(Container(header, groups), {}, path)


def decode_outcomes(container: Container) -> OutcomeRecord:
    header, arrays = container.header, container.groups[OUTCOMES_GROUP]
    labels = [tuple(name) if isinstance(name, list) else name for name in header["names"]]
    names = pd.Index(labels, name="outcome", tupleize_cols=False)
    spec = decode_spec(header["spec"])
    family = FAMILIES[spec.family_name].replace_options(header["family_options"])
    family = family.bind_outcome(len(spec.factors[spec.outcome].levels), 1.0)
    # Outcomes share a structure only if it has no null space.
    size = sum(spec.expanded_block_sizes)
    null_space = NullSpace(sparse.csc_array((size, 0)), np.ones(size))
    return OutcomeRecord(
        formula=header["formula"],
        names=names,
        structure=ModelStructure(spec, family, {}, null_space, header["row_count"]),
        statuses=header["statuses"],
        messages=header["messages"],
        error_models=header["error_models"],
        statistic_names=header["statistic_names"],
        statistics=arrays["statistics"],
        means=arrays["means"],
        covariance_index=arrays["covariance_index"],
        covariances=arrays["covariances"],
        degrees_of_freedom=arrays["degrees_of_freedom"],
        estimates=_decode_estimates(container.groups[ESTIMATES_GROUP]),
        checksums=arrays["checksums"],
        inputs=header["inputs"] and _decode_inputs(header["inputs"], container.groups[DATA_GROUP], names),
    )


def _encode_estimates(estimates: dict[int, EstimateRecord], include_data: bool) -> Arrays:
    """Concatenate the arrays of each name, since thousands of netCDF groups would take minutes to write."""
    entries = []
    parts: dict[str, list[np.ndarray]] = {}
    for index, estimate in estimates.items():
        metadata, arrays = encode_model(estimate, include_data=False)
        arrays |= encode_posterior(estimate.posterior, include_data)[1]  # with data, the clusters' leverages
        shapes = {name: np.shape(array) for name, array in arrays.items()}
        entries.append({"index": index, "model": metadata, "shapes": shapes})
        for name, array in arrays.items():
            parts.setdefault(name, []).append(np.ravel(array))
    text = np.frombuffer(json.dumps(entries).encode(), np.uint8)
    return {name: np.concatenate(arrays) for name, arrays in parts.items()} | {"entries": text}


def _decode_estimates(flat_arrays: Arrays) -> dict[int, EstimateRecord]:
    estimates = {}
    remaining = dict(flat_arrays)
    for entry in json.loads(flat_arrays["entries"].tobytes()):
        arrays = {}
        for name, shape in entry["shapes"].items():
            values, remaining[name] = np.split(remaining[name], [math.prod(shape)])
            arrays[name] = values.reshape(shape)
        estimate = decode_model(entry["model"], arrays, None, ErrorModel())
        assert isinstance(estimate, EstimateRecord)
        estimates[entry["index"]] = estimate
    return estimates


def _encode_inputs(inputs: OutcomeInputs, family_name: str) -> tuple[Json, Arrays]:
    options = inputs.options | {"family": family_name, "priors": encode_priors(inputs.options.get("priors") or {})}
    options |= inputs.options["family"].get_options() if not isinstance(inputs.options["family"], str) else {}
    try:
        frame_bytes = inputs.frame.to_parquet()
    except (TypeError, ValueError, NotImplementedError) as error:
        raise DataError(
            f"The predictors cannot be saved: {error}. Give each column one type, or pass include_data=False."
        ) from error
    arrays = {"predictors": np.frombuffer(frame_bytes, np.uint8)}
    matrix = inputs.matrix
    values = matrix.data if sparse.issparse(matrix) else matrix
    arrays["values"] = values.astype(np.float32) if values.dtype.itemsize < 4 and values.dtype.kind != "u" else values
    if isinstance(matrix, sparse.csc_array):
        arrays |= {"row_indices": matrix.indices, "column_pointers": matrix.indptr}
    return {"terms": inputs.terms, "options": options}, arrays


def _decode_inputs(encoded: Json, arrays: Arrays, names: pd.Index) -> OutcomeInputs:
    frame = pd.read_parquet(io.BytesIO(arrays["predictors"].tobytes()))
    matrix = arrays["values"]
    if "row_indices" in arrays:
        matrix = sparse.csc_array((matrix, arrays["row_indices"], arrays["column_pointers"]), (len(frame), len(names)))
        matrix.check_format()  # Sparse indexing does not check that indices are within bounds.
    options = encoded["options"] | {"priors": decode_priors(encoded["options"]["priors"])}
    return OutcomeInputs(terms=encoded["terms"], frame=frame, matrix=matrix, names=names, options=options)
