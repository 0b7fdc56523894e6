"""Conversion of earlier format versions to the current one."""

import numpy as np

from jaxvcm.core.priors import ModelPrior
from jaxvcm.storage.container import DATA_GROUP, ERRORS_GROUP, FORMAT_VERSION, Arrays, Container, Json, get_model_group

# Keys of version 1 that version 2 renames.
SPEC_KEYS = {"outcome_centre": "outcome_center", "grouped": "block_diagonal_term_count", "dropped": "dropped_row_count"}
COLUMN_KEYS = {"centre": "center"}
TERM_KEYS = {
    "mean_column": "mean_column_index",
    "follows": "parent_term_name",
    "size": "coefficient_count",
    "merged_edges": "merged_edge_count",
    "centre": "center",
    "spread": "covariate_rms",
}
HEADER_KEYS = {"fits": "model_indices"}
COVARIANCE_KINDS = {"model": "model", "robust": "HC0", "cluster": "CR1"}
IMPORTANCE_KEYS = ("pareto_k", "relative_ess", "max_mean_shift")

VERSION_1_FLAT_PRIOR_SD = 1e4  # What an estimate stores for an innovation that it does not penalize.
PRIOR_SD_TOLERANCE = 1e-6


def migrate_container(container: Container) -> Container:
    while container.version < FORMAT_VERSION:
        container = MIGRATIONS[container.version](container)
    return container


def migrate_version_1(container: Container) -> Container:
    """Version 1 holds no priors, so each model's `priors` is null, which the reader treats as unknown."""
    header = _rename_keys(container.header, HEADER_KEYS)
    header["kind"] = header["kind"].lower()
    header["models"] = []
    if header["kind"] == "sweep":
        header["selection"] = None
    groups = {DATA_GROUP: container.groups[DATA_GROUP]}
    for model_index, model in enumerate(container.header["models"]):
        group_name = get_model_group(model_index)
        migrate_model = _migrate_estimate if "how" in model else _migrate_fit
        metadata, groups[group_name] = migrate_model(model, container.groups[group_name])
        header["models"].append({"spec": _migrate_spec(model["spec"]), "priors": None, **metadata})
    header["errors"], groups[ERRORS_GROUP] = _migrate_errors(container)
    return Container(header, groups, version=2)


def _migrate_errors(container: Container) -> tuple[Json, Arrays]:
    """Version 1 has the textbook error model with frequency weights, and does not name its cluster column."""
    cov = container.header["models"][0].get("how", {}).get("cov", "model")
    arrays = {"cluster_ids": container.groups[get_model_group(0)]["clusters"][None]} if cov == "cluster" else {}
    metadata = {
        "options": {"dispersion": "none", "correlation": "none", "cluster": [], "weight_type": "frequency"},
        "covariance": COVARIANCE_KINDS[cov],
        "automatic_options": [],
        "dispersion": None,
        "parameters": {},
        "family_parameters": {},
        "is_dispersion_weighted": True,
        "sigma": 1.0,
        "weight_scale": 1.0,
        "cluster_counts": [int(ids.max()) + 1 for ids in arrays.values()],
        "rows": None,
    }
    return metadata, arrays


def restore_default_prior_sd(stored_sd: np.ndarray, default_prior: ModelPrior) -> np.ndarray:
    """Return `stored_sd`, of shape (innovation_count,), with the user's fixed sds replaced by the default ones.

    Version 1 holds the sds of the user's priors but not their means. Those sds with the default means would be a prior
    that nobody chose, and would give wrong tests. Learned and flat sds do not depend on a mean, and are kept.
    """
    default_sd = np.concatenate([block.scale for block in default_prior.blocks])
    is_learned = np.concatenate([block.penalized_mask for block in default_prior.blocks])
    is_default = np.isclose(stored_sd, default_sd, rtol=PRIOR_SD_TOLERANCE, atol=0)
    return np.where(is_learned | is_default | (stored_sd == VERSION_1_FLAT_PRIOR_SD), stored_sd, default_sd)


def _rename_keys(mapping: Json, new_keys: dict[str, str]) -> Json:
    return {new_keys.get(key, key): value for key, value in mapping.items()}


def _migrate_spec(spec: Json) -> Json:
    return _rename_keys(spec, SPEC_KEYS) | {
        "columns": [_rename_keys(column, COLUMN_KEYS) for column in spec["columns"]],
        "terms": [
            _rename_keys(term, TERM_KEYS) | {"has_version_1_prior": term["smooth"] == "adaptive"}
            for term in spec["terms"]
        ],
    }


def _migrate_fit(model: Json, arrays: Arrays) -> tuple[Json, Arrays]:
    posterior = {
        "hyperparameters": model["hyper"],
        "sampler_statistics": model["statistics"],
        "surrogate_checks": [],
        "importance": None if model["importance"] is None else dict(zip(IMPORTANCE_KEYS, model["importance"])),
    }
    migrated = {"coefficients": arrays["coefficients"], "prior_sd": arrays["prior_sd"]}
    migrated |= {f"hyperparameter_{index}": arrays[f"hyper_{index}"] for index in range(len(model["hyper"]))}
    migrated |= {f"statistic_{name}": arrays[name] for name in model["statistics"]}
    return {"posterior": posterior, "bins": model["bins"]}, migrated


def _migrate_estimate(model: Json, arrays: Arrays) -> tuple[Json, Arrays]:
    info = model["how"]
    posterior = {
        "hyperparameters": {name: float(arrays[f"hyper_{index}"]) for index, name in enumerate(model["hyper"])},
        "degrees_of_freedom": model["freedom"],
        "group_scales": [],
    }
    optimization = {
        "method": info["method"],
        "converged": info["converged"],
        "log_likelihood": info["log_likelihood"],
        "parameter_count": info["parameter_count"],
        "parameter_standard_errors": info["parameter_errors"],
    }
    migrated = {name: arrays[name] for name in ("mean", "covariance", "prior_sd", "loss_trace")}
    return {"posterior": posterior, "optimization": optimization}, migrated


MIGRATIONS = {1: migrate_version_1}
