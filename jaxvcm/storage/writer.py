"""Writing a record as one netCDF file of arrays and JSON."""

import os

from jaxvcm.errors import DataError
from jaxvcm.records import AverageRecord, BinChoice, EstimateRecord, FitRecord, Record, SweepRecord
from jaxvcm.statistics.hypotheses import compute_all_p_values
from jaxvcm.statistics.selection import find_best_bins, get_eligible_bins, select_bins
from jaxvcm.storage.absorption import encode_effects
from jaxvcm.storage.calls import encode_call
from jaxvcm.storage.container import (
    CALL_GROUP,
    DATA_GROUP,
    ERRORS_GROUP,
    Arrays,
    Container,
    Json,
    get_model_group,
    write_container,
)
from jaxvcm.storage.error_models import encode_errors
from jaxvcm.storage.inference_data import build_observed_data, build_sample_groups
from jaxvcm.storage.posteriors import encode_optimization_info, encode_posterior
from jaxvcm.storage.priors import encode_priors
from jaxvcm.storage.redaction import remove_lone_rows
from jaxvcm.storage.schema import encode_null_space, encode_observations, encode_selection, encode_spec, encode_weights


def write_record(record: Record, path: str | os.PathLike[str], include_data: bool = True) -> None:
    """A record that was loaded without its rows is written without them, whatever `include_data` is."""
    main_model = _get_main_model(record)
    if not main_model.structure.family.is_builtin:
        raise DataError("A model with its own Family holds code, which is never saved. Keep fit.to_arviz() instead.")
    design = main_model.design if include_data else None
    include_data = design is not None
    header, models = _encode_result(record, include_data)
    groups: dict[str, Arrays] = {}
    main_model = main_model if include_data else remove_lone_rows(main_model)
    arviz_groups = build_sample_groups(main_model) if isinstance(main_model, FitRecord) else {}
    header["data"] = None
    if design is not None:
        header["data"], groups[DATA_GROUP] = encode_observations(design.data)
        header["call"], groups[CALL_GROUP] = encode_call(main_model.call, design)
        arviz_groups["observed_data"] = build_observed_data(design)
    header["errors"], groups[ERRORS_GROUP] = encode_errors(main_model.errors, include_data)
    header["models"] = []
    for model_index, model in enumerate(models):
        metadata, groups[get_model_group(model_index)] = encode_model(model, include_data)
        header["models"].append(metadata)
    write_container(Container(header, groups), arviz_groups, path)


def encode_model(record: FitRecord | EstimateRecord, include_data: bool) -> tuple[Json, Arrays]:
    """Without `include_data`, add what the reader would otherwise compute from the rows."""
    if not include_data:
        record = remove_lone_rows(record)
    structure = record.structure
    metadata: Json = {"spec": encode_spec(structure.spec), "priors": encode_priors(structure.priors)}
    metadata["posterior"], arrays = encode_posterior(record.posterior, include_data)
    if family_options := structure.family.get_options():
        metadata["family_options"] = family_options
    if isinstance(record, FitRecord):
        metadata["bins"] = record.bins
    else:
        metadata["optimization"] = encode_optimization_info(record.optimization_info)
        arrays["loss_trace"] = record.loss_trace
    if not include_data:
        metadata["row_count"] = structure.row_count
        arrays |= encode_null_space(structure.null_space)
        metadata["effects"], effect_arrays = encode_effects(structure.spec.absorbed_effects)
        arrays |= effect_arrays
    return metadata, arrays


def _get_main_model(record: Record) -> FitRecord | EstimateRecord:
    """Return the model that the ArviZ groups show: a sweep's best fit, or an average's with the largest weight."""
    if isinstance(record, SweepRecord):
        return record.fits[find_best_bins(record) if get_eligible_bins(record) else min(record.fits)]
    if isinstance(record, AverageRecord):
        return next(iter(record.weighted_fits.values()))
    return record


def _encode_result(record: Record, include_data: bool) -> tuple[Json, list[FitRecord | EstimateRecord]]:
    """Return the header's keys for this kind of record, and the distinct models."""
    if isinstance(record, FitRecord):
        return (
            ({"kind": "fit"}, [record])
            if record.choice is None
            else _encode_chosen_fit(record, record.choice, include_data)
        )
    if isinstance(record, EstimateRecord):
        return {"kind": "estimate"}, [record]
    header: Json
    if isinstance(record, SweepRecord):
        fits = record.fits
        header = {
            "kind": "sweep",
            "criterion": record.criterion,
            "failures": [[int(bin_count), reason] for bin_count, reason in record.failures.items()],
            "selection": None if include_data else encode_selection(select_bins(record)),
        }
    else:
        fits = record.weighted_fits
        header = {"kind": "average", "weights": encode_weights(record.weights)}
    distinct_fits = {fit.bins: fit for fit in fits.values()}
    model_indices = {bin_count: model_index for model_index, bin_count in enumerate(distinct_fits)}
    header["model_indices"] = [[int(bin_count), model_indices[fit.bins]] for bin_count, fit in fits.items()]
    return header, list(distinct_fits.values())


def _encode_chosen_fit(
    record: FitRecord, choice: BinChoice, include_data: bool
) -> tuple[Json, list[FitRecord | EstimateRecord]]:
    """Store the stack, and then the fit unless the stack has it."""
    header, models = _encode_result(choice.stack, include_data)
    model_index = dict(header["model_indices"]).get(record.bins, len(models))
    p_values = compute_all_p_values(record) if include_data else {}
    header["kind"] = "chosen_fit"
    header["choice"] = {"model_index": model_index, "candidate_count": choice.candidate_count, "p_values": p_values}
    return header, models if model_index < len(models) else [*models, record]
