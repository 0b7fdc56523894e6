"""Conversion of an error model to and from JSON and arrays, with literal keys as in `schema`."""

import numpy as np

from jaxvcm.core.families import FAMILIES
from jaxvcm.design.structure import ModelStructure
from jaxvcm.error_models.components import Component, Series
from jaxvcm.error_models.model import DispersionModel, ErrorModel, ErrorParameter, Linearization, RowErrors
from jaxvcm.error_models.options import ErrorOptions
from jaxvcm.storage.container import Arrays, Json
from jaxvcm.storage.posteriors import decode_gaussian, encode_posterior
from jaxvcm.storage.schema import (
    decode_factor,
    decode_index_level,
    decode_null_space,
    decode_spec,
    encode_factor,
    encode_index_level,
    encode_null_space,
    encode_spec,
)


def encode_errors(errors: ErrorModel, include_data: bool) -> tuple[Json, Arrays]:
    """Without `include_data`, omit everything that has a value for each row."""
    options = errors.options
    arrays: Arrays = {}
    metadata: Json = {
        "options": {
            "dispersion": options.dispersion,
            "correlation": options.correlation,
            "cluster": options.cluster,
            "weight_type": options.weight_type,
        },
        "covariance": errors.covariance_kind,
        "automatic_options": errors.automatic_options,
        "dispersion": None if errors.dispersion is None else _encode_dispersion(errors.dispersion, arrays),
        "parameters": _encode_parameters(errors.parameters),
        "family_parameters": _encode_parameters(errors.family_parameters),
        "is_dispersion_weighted": errors.is_dispersion_weighted,
        "sigma": float(errors.sigma),
        "weight_scale": float(errors.weight_scale),
        "cluster_counts": errors.cluster_counts,
        "rows": _encode_rows(errors.rows, arrays) if include_data else None,
    }
    if include_data and errors.cluster_ids is not None:
        arrays["cluster_ids"] = errors.cluster_ids
        encoded_labels = [encode_index_level(labels) for labels in errors.cluster_labels]
        metadata["cluster_labels"] = [encoded for encoded, _ in encoded_labels]
        arrays |= {f"cluster_labels_{way}": each for way, (_, each) in enumerate(encoded_labels) if each is not None}
    return metadata, arrays


def decode_errors(metadata: Json, arrays: Arrays) -> ErrorModel:
    options = metadata["options"]
    return ErrorModel(
        options=ErrorOptions(
            dispersion=options["dispersion"],
            correlation=options["correlation"],
            cluster=tuple(options["cluster"]),
            weight_type=options["weight_type"],
        ),
        covariance_kind=metadata["covariance"],
        automatic_options=tuple(metadata["automatic_options"]),
        dispersion=metadata["dispersion"] and _decode_dispersion(metadata["dispersion"], arrays),
        parameters=_decode_parameters(metadata["parameters"]),
        family_parameters=_decode_parameters(metadata["family_parameters"]),
        is_dispersion_weighted=metadata["is_dispersion_weighted"],
        sigma=metadata["sigma"],
        weight_scale=metadata["weight_scale"],
        cluster_counts=tuple(metadata["cluster_counts"]),
        rows=RowErrors() if metadata["rows"] is None else _decode_rows(metadata["rows"], arrays),
        cluster_ids=arrays.get("cluster_ids"),
        cluster_labels=tuple(
            decode_index_level(encoded, arrays, f"cluster_labels_{way}")
            for way, encoded in enumerate(metadata.get("cluster_labels", ()))
        ),
    )


def _encode_parameters(parameters: dict[str, ErrorParameter]) -> Json:
    return {
        name: {"value": float(value), "standard_error": float(standard_error), "is_correlation": is_correlation}
        for name, (value, standard_error, is_correlation) in parameters.items()
    }


def _decode_parameters(encoded: Json) -> dict[str, ErrorParameter]:
    return {
        name: ErrorParameter(each["value"], each["standard_error"], each["is_correlation"])
        for name, each in encoded.items()
    }


def _encode_dispersion(dispersion: DispersionModel, arrays: Arrays) -> Json:
    """Add its arrays to `arrays`, under the names that a model's own group would have."""
    posterior, posterior_arrays = encode_posterior(dispersion.posterior, include_data=False)
    arrays |= posterior_arrays | encode_null_space(dispersion.structure.null_space)
    return {
        "spec": encode_spec(dispersion.structure.spec),
        "row_count": dispersion.structure.row_count,
        "posterior": posterior,
        "power": dispersion.power,
        "log_normalizer": dispersion.log_normalizer,
        "edf": dispersion.edf,
    }


def _decode_dispersion(encoded: Json, arrays: Arrays) -> DispersionModel:
    spec = decode_spec(encoded["spec"])
    return DispersionModel(
        structure=ModelStructure(spec, FAMILIES[spec.family_name], {}, decode_null_space(arrays), encoded["row_count"]),
        posterior=decode_gaussian(encoded["posterior"], arrays),
        power=encoded["power"],
        log_normalizer=encoded["log_normalizer"],
        edf=encoded["edf"],
    )


def _encode_rows(rows: RowErrors, arrays: Arrays) -> Json:
    row_values = {
        "variance_ratio": rows.variance_ratio,
        "precision": rows.precision,
        "predictive_ratio": rows.predictive_ratio,
    }
    if rows.linearization is not None:
        row_values |= {"working_response": rows.linearization.response, "working_variance": rows.linearization.variance}
    components = []
    for index, component in enumerate(rows.components):
        row_values |= {f"level_index_{index}": component.level_index, f"loading_{index}": component.loading}
        encoded: Json = {"name": component.name, "scale": component.scale, "rho": component.rho, "series": None}
        if (series := component.series) is not None:
            row_values |= {f"times_{index}": series.times, f"groups_{index}": series.groups}
            encoded["series"] = {
                "time_source": series.time_source,
                "time_factor": encode_factor(series.time_factor),
                "group_source": series.group_source,
                "group_factor": series.group_factor and encode_factor(series.group_factor),
            }
        components.append(encoded)
    arrays |= {name: values for name, values in row_values.items() if np.ndim(values)}  # a scalar is 1
    return {"components": components, "likelihood_power": rows.likelihood_power}


def _decode_rows(encoded: Json, arrays: Arrays) -> RowErrors:
    is_linearized = "working_response" in arrays
    return RowErrors(
        variance_ratio=arrays.get("variance_ratio", 1.0),
        precision=arrays.get("precision", 1.0),
        components=tuple(_decode_component(each, arrays, index) for index, each in enumerate(encoded["components"])),
        linearization=Linearization(arrays["working_response"], arrays["working_variance"]) if is_linearized else None,
        predictive_ratio=arrays.get("predictive_ratio"),
        likelihood_power=encoded["likelihood_power"],
    )


def _decode_component(encoded: Json, arrays: Arrays, index: int) -> Component:
    series = encoded["series"]
    if series is not None:
        series = Series(
            time_source=series["time_source"],
            time_factor=decode_factor(series["time_factor"]),
            group_source=series["group_source"],
            group_factor=series["group_factor"] and decode_factor(series["group_factor"]),
            times=arrays[f"times_{index}"],
            groups=arrays[f"groups_{index}"],
        )
    level_index = arrays[f"level_index_{index}"]
    if not 0 <= level_index.min() <= level_index.max() < len(level_index):  # sparse products do not check bounds
        raise ValueError("level_index is out of range")
    return Component(
        name=encoded["name"],
        level_index=level_index,
        loading=arrays.get(f"loading_{index}", 1.0),
        scale=encoded["scale"],
        series=series,
        rho=encoded["rho"],
    )
