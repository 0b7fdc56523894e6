"""Conversion of posteriors and optimization results to and from JSON and arrays, with literal keys as in `schema`."""

import numpy as np
from scipy import sparse

from jaxvcm.linalg.grouped_covariance import Covariance, GroupedCovariance
from jaxvcm.posterior.containers import GaussianPosterior, ImportanceDiagnostics, Posterior, PosteriorDraws
from jaxvcm.posterior.satterthwaite import ClusterLeverages, GroupScale
from jaxvcm.posterior.surrogates import SurrogateCheck
from jaxvcm.records import OptimizationInfo
from jaxvcm.storage.container import Arrays, Json


def encode_posterior(posterior: Posterior, include_data: bool) -> tuple[Json, Arrays]:
    """Without `include_data`, omit the clusters' leverages, which can reveal the rows of a small cluster."""
    if isinstance(posterior, PosteriorDraws):
        return _encode_draws(posterior)
    return _encode_gaussian(posterior, include_data)


def decode_draws(metadata: Json, arrays: Arrays, row_count: int) -> PosteriorDraws:
    importance = metadata["importance"]
    if importance is not None:
        importance = ImportanceDiagnostics(
            pareto_k=importance["pareto_k"],
            relative_ess=importance["relative_ess"],
            max_mean_shift=importance["max_mean_shift"],
        )
    return PosteriorDraws(
        coefficients=arrays["coefficients"],
        hyperparameters={
            name: arrays[f"hyperparameter_{index}"] for index, name in enumerate(metadata["hyperparameters"])
        },
        prior_sd=arrays["prior_sd"],
        sample_stats={name: arrays[f"statistic_{name}"] for name in metadata["sampler_statistics"]},
        importance=importance,
        row_count=row_count,
        surrogate_checks=tuple(
            SurrogateCheck(
                row_count=check["row_count"],
                log_ratio_sd=check["log_ratio_sd"],
                acceptance_rate=check["acceptance_rate"],
                passed=check["passed"],
            )
            for check in metadata["surrogate_checks"]
        ),
    )


def decode_gaussian(metadata: Json, arrays: Arrays) -> GaussianPosterior:
    degrees_of_freedom = metadata["degrees_of_freedom"]
    leverages = None
    if "leverage_root" in arrays:
        leverages = ClusterLeverages(
            root=arrays["leverage_root"],
            penalty=arrays["leverage_penalty"],
            leverage=arrays["leverage_values"],
            directions=arrays["leverage_directions"],
            direction_counts=arrays["leverage_direction_counts"],
        )
    return GaussianPosterior(
        mean=arrays["mean"],
        covariance=_decode_covariance(arrays),
        hyperparameters={name: np.float64(value) for name, value in metadata["hyperparameters"].items()},
        prior_sd=arrays["prior_sd"],
        degrees_of_freedom=arrays.get(
            "degrees_of_freedom", np.inf if degrees_of_freedom is None else degrees_of_freedom
        ),
        leverages=leverages,
        scale_root=arrays.get("scale_root"),
        group_scales=tuple(
            GroupScale(start, stop, value, log_error, tuple(map(tuple, row)))
            for start, stop, value, log_error, row in metadata["group_scales"]
        ),
    )


def _encode_draws(posterior: PosteriorDraws) -> tuple[Json, Arrays]:
    metadata: Json = {
        "hyperparameters": list(posterior.hyperparameters),
        "sampler_statistics": list(posterior.sample_stats),
        "importance": None,
        "surrogate_checks": [
            {
                "row_count": check.row_count,
                "log_ratio_sd": check.log_ratio_sd,
                "acceptance_rate": check.acceptance_rate,
                "passed": check.passed,
            }
            for check in posterior.surrogate_checks
        ],
    }
    if posterior.importance is not None:
        metadata["importance"] = {
            "pareto_k": float(posterior.importance.pareto_k),
            "relative_ess": float(posterior.importance.relative_ess),
            "max_mean_shift": float(posterior.importance.max_mean_shift),
        }
    arrays = {"coefficients": posterior.coefficients, "prior_sd": posterior.prior_sd}
    # Arrays are numbered because a hyperparameter's name contains a column's, which may not be valid in netCDF.
    arrays |= {f"hyperparameter_{index}": values for index, values in enumerate(posterior.hyperparameters.values())}
    arrays |= {f"statistic_{name}": values for name, values in posterior.sample_stats.items()}
    return metadata, arrays


def _encode_gaussian(posterior: GaussianPosterior, include_data: bool) -> tuple[Json, Arrays]:
    metadata: Json = {
        # HDF5 cannot checksum a scalar array, so these are in the header.
        "hyperparameters": {name: float(value) for name, value in posterior.hyperparameters.items()},
        "degrees_of_freedom": None,
        "group_scales": [
            [each.start, each.stop, each.value, each.log_error, each.precision_row] for each in posterior.group_scales
        ],
    }
    arrays = {"mean": posterior.mean, "prior_sd": posterior.prior_sd} | _encode_covariance(posterior.covariance)
    if posterior.scale_root is not None:
        arrays["scale_root"] = posterior.scale_root
    if np.ndim(posterior.degrees_of_freedom):
        arrays["degrees_of_freedom"] = posterior.degrees_of_freedom
    elif np.isfinite(posterior.degrees_of_freedom):
        metadata["degrees_of_freedom"] = float(posterior.degrees_of_freedom)
    if include_data and (leverages := posterior.leverages) is not None:
        arrays |= {
            "leverage_root": leverages.root,
            "leverage_penalty": leverages.penalty,
            "leverage_values": leverages.leverage,
            "leverage_directions": leverages.directions,
            "leverage_direction_counts": leverages.direction_counts,
        }
    return metadata, arrays


def _encode_covariance(covariance: Covariance) -> Arrays:
    """The groups' root is in compressed sparse row format."""
    if not isinstance(covariance, GroupedCovariance):
        return {"covariance": covariance}
    return {
        "covariance_root": covariance.root,
        "group_root_values": covariance.group_root.data,
        "group_root_column_indices": covariance.group_root.indices,
        "group_root_row_pointers": covariance.group_root.indptr,
    }


def _decode_covariance(arrays: Arrays) -> Covariance:
    if "covariance" in arrays:
        return arrays["covariance"]
    root = arrays["covariance_root"]
    parts = (arrays["group_root_values"], arrays["group_root_column_indices"], arrays["group_root_row_pointers"])
    group_root = sparse.csr_array(parts, shape=(len(root), len(root)))
    group_root.check_format()  # Sparse products do not check that indices are within bounds.
    return GroupedCovariance(root, group_root)


def encode_optimization_info(info: OptimizationInfo) -> Json:
    return {
        "method": info.method,
        "converged": bool(info.converged),
        "log_likelihood": float(info.log_likelihood),
        "parameter_count": float(info.parameter_count),
        "parameter_standard_errors": {name: float(error) for name, error in info.parameter_errors.items()},
    }


def decode_optimization_info(encoded: Json) -> OptimizationInfo:
    return OptimizationInfo(
        method=encoded["method"],
        converged=encoded["converged"],
        log_likelihood=encoded["log_likelihood"],
        parameter_count=encoded["parameter_count"],
        parameter_errors=encoded["parameter_standard_errors"],
    )
