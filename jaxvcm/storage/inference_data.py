"""Draws as labeled xarray groups, in the layout of ArviZ."""

from collections.abc import Collection

import numpy as np
import xarray as xr

from jaxvcm.design.build import Design
from jaxvcm.error_models.working_design import WorkingDesign
from jaxvcm.records import FitRecord
from jaxvcm.runtime.memory import FLOAT64_BYTES, check_memory
from jaxvcm.runtime.precision import use_host_precision
from jaxvcm.statistics.criteria import has_pointwise_likelihood
from jaxvcm.statistics.marginal_criteria import get_row_family
from jaxvcm.statistics.pointwise import compute_log_likelihood_matrix, get_family_parameter_draws
from jaxvcm.statistics.simulation import simulate_outcomes

SAMPLE_DIMENSIONS = ("chain", "draw")
ROW_DIMENSION = "row"
RESERVED_NAMES = (*SAMPLE_DIMENSIONS, ROW_DIMENSION)
DIMENSION_SUFFIXES = {"level": "bin", "slope": "bin"}
LOG_LIKELIHOOD_COPIES = 3  # The linear predictor, the log-likelihood and its transpose.


def build_inference_data(record: FitRecord, pointwise_log_likelihood: bool, posterior_predictive: bool) -> xr.DataTree:
    groups = build_sample_groups(record)
    if record.design is not None:
        groups["observed_data"] = build_observed_data(record.design)
    if pointwise_log_likelihood:
        groups["log_likelihood"] = _build_log_likelihood(record)
    if posterior_predictive:
        groups["posterior_predictive"] = _build_posterior_predictive(record)
    return xr.DataTree.from_dict(groups)


def build_sample_groups(record: FitRecord) -> dict[str, xr.Dataset]:
    """Return the `posterior` group, and `sample_stats` if the sampler recorded any."""
    groups = {"posterior": _build_posterior(record)}
    if record.posterior.sample_stats:
        variables = {name: (SAMPLE_DIMENSIONS, values) for name, values in record.posterior.sample_stats.items()}
        groups["sample_stats"] = xr.Dataset(variables, _build_sample_coordinates(record))
    return groups


def build_observed_data(design: Design) -> xr.Dataset:
    return xr.Dataset({_get_outcome_name(design): (ROW_DIMENSION, design.data.values[design.spec.outcome])})


def _build_posterior(record: FitRecord) -> xr.Dataset:
    """Parameters that are not estimable are NaN."""
    structure = record.structure
    posterior = record.posterior
    sample_shape = posterior.coefficients.shape[:2]
    coordinates = _build_sample_coordinates(record)
    variables: dict[str, xr.Variable] = {}
    for name, values in posterior.hyperparameters.items():
        variables[_make_unique_name(name, variables)] = xr.Variable(SAMPLE_DIMENSIONS, values)
    # The maps of ordinary columns come first, so their names take precedence over those of dimensions.
    for name, (matrix, labels) in structure.reported_maps.items():
        draws = np.where(structure.null_space.is_estimable(matrix), posterior.flat_coefficients @ matrix.T, np.nan)
        if labels is None:
            variable = xr.Variable(SAMPLE_DIMENSIONS, draws.reshape(sample_shape))
        else:
            term_name, _, suffix = name.rpartition(".")
            dimension = _make_unique_name(f"{term_name}_{DIMENSION_SUFFIXES.get(suffix, suffix)}", variables)
            coordinates[dimension] = np.array(labels)
            variable = xr.Variable((*SAMPLE_DIMENSIONS, dimension), draws.reshape(*sample_shape, -1))
        variables[_make_unique_name(name, variables)] = variable
    return xr.Dataset(variables, coordinates)


def _build_log_likelihood(record: FitRecord) -> xr.Dataset:
    """As in `loo()`, each value is that of one observation: it is not multiplied by the row's frequency weight."""
    design = record.require_design("to_arviz(log_likelihood=True)")
    posterior = record.posterior
    byte_count = LOG_LIKELIHOOD_COPIES * FLOAT64_BYTES * posterior.draw_count * len(design.data)
    check_memory(byte_count, "The log-likelihood of every draw and row", "Use loo().")
    parameters = get_family_parameter_draws(design.family, posterior)
    with use_host_precision():
        if has_pointwise_likelihood(record):
            working = WorkingDesign(design, record.errors.rows)
            data = working.build_problem().data
            matrix = np.asarray(compute_log_likelihood_matrix(data, posterior.flat_coefficients.T, parameters)).T
            matrix = matrix + working.log_jacobian
        else:
            problem = design.build_problem()
            eta = problem.rows.compute_predictor(posterior.flat_coefficients.T).mT
            parameters = {name: values[:, None] for name, values in parameters.items()}
            family, parameters = get_row_family(record, eta, problem.trials, parameters)
            matrix = family.log_prob(problem.y, eta, problem.trials, parameters)
        values = np.array(matrix, order="C").reshape(*posterior.coefficients.shape[:2], -1)
    variables = {_get_outcome_name(design): ((*SAMPLE_DIMENSIONS, ROW_DIMENSION), values)}
    return xr.Dataset(variables, _build_sample_coordinates(record))


def _build_posterior_predictive(record: FitRecord) -> xr.Dataset:
    """Each row is simulated from its marginal distribution, without the error model's correlation."""
    design = record.require_design("to_arviz(posterior_predictive=True)")
    design.family.require_distribution("to_arviz(posterior_predictive=True)")
    posterior = record.posterior
    byte_count = LOG_LIKELIHOOD_COPIES * FLOAT64_BYTES * posterior.draw_count * len(design.data)
    check_memory(byte_count, "An outcome for every draw and row", "Use plot_predictive().")
    problem = design.build_problem()
    eta = problem.rows.compute_predictor(posterior.flat_coefficients.T)
    ratio = record.errors.rows.get_marginal_variance_ratio(design.family)
    parameters = record.get_family_parameter_draws()
    outcomes = simulate_outcomes(
        design.family, eta, problem.trials, parameters, variance_ratio=ratio if np.ndim(ratio) else None
    )
    values = outcomes.T.reshape(*posterior.coefficients.shape[:2], -1)
    variables = {_get_outcome_name(design): ((*SAMPLE_DIMENSIONS, ROW_DIMENSION), values)}
    return xr.Dataset(variables, _build_sample_coordinates(record))


def _build_sample_coordinates(record: FitRecord) -> dict[str, np.ndarray]:
    return {name: np.arange(size) for name, size in zip(SAMPLE_DIMENSIONS, record.posterior.coefficients.shape)}


def _get_outcome_name(design: Design) -> str:
    return _make_unique_name(design.spec.factors[design.spec.outcome].name, ())


def _make_unique_name(name: str, used_names: Collection[str]) -> str:
    """Replace slashes, which separate netCDF groups, and append underscores until the name is not in use."""
    name = name.replace("/", "\N{DIVISION SLASH}")
    while name in used_names or name in RESERVED_NAMES:
        name += "_"
    return name
