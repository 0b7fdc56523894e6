"""Reading a saved record. No code from the file is run."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from jaxvcm.core.families import FAMILIES
from jaxvcm.design.build import build_design
from jaxvcm.design.data.observations import Observations
from jaxvcm.design.structure import ModelStructure
from jaxvcm.error_models.model import ErrorModel
from jaxvcm.errors import DataError, FormulaError, warn
from jaxvcm.records import AverageRecord, BinChoice, EstimateRecord, FitRecord, Record, SweepRecord
from jaxvcm.runtime.threads import parallel_map
from jaxvcm.storage.absorption import decode_effects
from jaxvcm.storage.calls import decode_call
from jaxvcm.storage.container import (
    CALL_GROUP,
    DATA_GROUP,
    ERRORS_GROUP,
    Arrays,
    Container,
    Json,
    get_model_group,
    read_container,
)
from jaxvcm.storage.error_models import decode_errors
from jaxvcm.storage.migrations import migrate_container, restore_default_prior_sd
from jaxvcm.storage.posteriors import decode_draws, decode_gaussian, decode_optimization_info
from jaxvcm.storage.priors import decode_priors
from jaxvcm.storage.schema import decode_null_space, decode_observations, decode_selection, decode_spec, decode_weights


def read_record[Other](
    path: str | os.PathLike[str], decoders: Mapping[str, Callable[[Container], Other]]
) -> Record | Other:
    """`decoders` read the kinds of result that a higher layer defines."""
    with Path(path).open("rb") as file:
        try:
            container = migrate_container(read_container(path, file))
            if (decode := decoders.get(container.header["kind"])) is not None:
                return decode(container)
            models = _decode_models(container)
            record = _decode_result(container.header, models)
        except DataError, FormulaError:
            raise
        except (OSError, ValueError, LookupError, TypeError, AttributeError, RuntimeError) as error:
            raise DataError(
                f"{path} is not a whole jaxvcm file: it is truncated, damaged or of another kind. Save it again."
            ) from error
    stored_sds = [container.groups[get_model_group(model_index)]["prior_sd"] for model_index in range(len(models))]
    if not all(np.array_equal(model.posterior.prior_sd, sd, equal_nan=True) for model, sd in zip(models, stored_sds)):
        warn(
            f"{path} was fitted with priors=, which format version 1 does not store. Estimates and predictions are "
            "unaffected, but test(), terms() and check() use the default priors. Fit the model again to use yours."
        )
    return record


def decode_model(
    metadata: Json, arrays: Arrays, data: Observations | None, errors: ErrorModel
) -> FitRecord | EstimateRecord:
    spec = decode_spec(metadata["spec"])
    family = FAMILIES[spec.family_name]
    family = family.replace_options(metadata.get("family_options", {}))
    priors = decode_priors(metadata["priors"] or {})
    if data is None:
        design = None
        family = family.bind_outcome(len(spec.factors[spec.outcome].levels), 1.0)
        spec = spec.replace_effects(decode_effects(metadata.get("effects"), arrays))
        structure = ModelStructure(spec, family, priors, decode_null_space(arrays), row_count=metadata["row_count"])
    else:
        design = build_design(spec, data, family, priors, cache_design_matrix=False)
        structure = design.structure
        if metadata["priors"] is None:
            arrays = arrays | {"prior_sd": restore_default_prior_sd(arrays["prior_sd"], design.prior)}
    if "optimization" in metadata:
        return EstimateRecord(
            structure=structure,
            design=design,
            errors=errors,
            posterior=decode_gaussian(metadata["posterior"], arrays),
            optimization_info=decode_optimization_info(metadata["optimization"]),
            loss_trace=arrays["loss_trace"],
        )
    posterior = decode_draws(metadata["posterior"], arrays, structure.row_count)
    return FitRecord(structure=structure, design=design, posterior=posterior, errors=errors, bins=metadata["bins"])


def _decode_models(container: Container) -> list[FitRecord | EstimateRecord]:
    models = container.header["models"]
    data = None
    if container.header["data"] is not None:
        weights_source = models[0]["spec"]["weights"]
        weight_type = container.header["errors"]["options"]["weight_type"]
        data = decode_observations(container.header["data"], container.groups[DATA_GROUP], weights_source, weight_type)
    errors = decode_errors(container.header["errors"], container.groups.get(ERRORS_GROUP, {}))
    records = parallel_map(
        lambda model_index: decode_model(
            models[model_index], container.groups[get_model_group(model_index)], data, errors
        ),
        range(len(models)),
    )
    if (call := container.header.get("call")) is None:
        return records
    (record,) = records
    return [
        replace(record, call=decode_call(call, container.groups.get(CALL_GROUP, {}), record.require_design("load")))
    ]


def _decode_result(header: Json, models: list[FitRecord | EstimateRecord]) -> Record:
    if header["kind"] in ("fit", "estimate"):
        return models[0]
    fit_records = [model for model in models if isinstance(model, FitRecord)]
    fits = {bin_count: fit_records[model_index] for bin_count, model_index in header["model_indices"]}
    if header["kind"] == "average":
        return AverageRecord(fits=fits, weights=decode_weights(header["weights"]))
    if header["kind"] == "chosen_fit":
        stack = AverageRecord(fits=fits, weights=decode_weights(header["weights"]))
        encoded = header["choice"]
        choice = BinChoice(stack=stack, candidate_count=encoded["candidate_count"], p_values=encoded["p_values"])
        return replace(fit_records[encoded["model_index"]], choice=choice)
    selection = None if header["selection"] is None else decode_selection(header["selection"])
    return SweepRecord(fits=fits, failures=dict(header["failures"]), criterion=header["criterion"], selection=selection)
