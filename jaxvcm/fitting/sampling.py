"""Fitting by NUTS or the Laplace approximation."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from jaxvcm.core.arrays import Values
from jaxvcm.design.build import Design
from jaxvcm.design.description import get_unused_prior_warnings
from jaxvcm.design.spec import Spec
from jaxvcm.error_models.model import ErrorModel
from jaxvcm.error_models.request import ErrorRequest
from jaxvcm.error_models.resolution import resolve_errors
from jaxvcm.error_models.working_design import WorkingDesign
from jaxvcm.errors import DataError, warn
from jaxvcm.fitting.limits import check_sandwich_size
from jaxvcm.fitting.quantiles import correct_draws
from jaxvcm.inference.config import SamplingConfig
from jaxvcm.inference.sampling import sample_posteriors
from jaxvcm.inference.status import Status
from jaxvcm.inference.tasks import SamplingResult, SamplingTask
from jaxvcm.posterior.containers import PosteriorDraws
from jaxvcm.posterior.marginals import draw_standard_normal
from jaxvcm.records import FitRecord
from jaxvcm.results.fit import Fit
from jaxvcm.results.warnings import emit_result_warnings
from jaxvcm.runtime.memory import FLOAT64_BYTES, check_memory
from jaxvcm.statistics.sandwich import adjust_draws
from jaxvcm.statistics.working_model import flatten_mean_priors

NOT_FINITE_MESSAGE = "Its density is not finite where sampling starts. Check the priors, or use dtype='float64'."
DRAW_COPIES = 4  # the trace, its concatenation, the coefficients and their printed form
VALUES_PER_DRAW = 8  # besides the coefficients: hyperparameters and sample statistics


def fit_model(design: Design, request: ErrorRequest, config: SamplingConfig) -> Fit:
    check_draw_memory([design.spec], config)
    for message in get_unused_prior_warnings(design):
        warn(message)
    (record,) = sample_designs([design], [None], resolve_errors(request, design), config)
    if record is None:
        raise DataError(f"The model could not be fitted. {NOT_FINITE_MESSAGE}")
    fit = Fit(record)
    emit_result_warnings(fit)
    return fit


def check_draw_memory(specs: Iterable[Spec], config: SamplingConfig) -> None:
    value_count = sum(sum(spec.expanded_block_sizes) + VALUES_PER_DRAW for spec in specs)
    byte_count = DRAW_COPIES * FLOAT64_BYTES * value_count * config.chains * config.draws
    subject = f"{config.chains} x {config.draws:,} draws of {value_count:,} parameters"
    check_memory(byte_count, subject, "Ask for fewer draws or bins.")


def sample_designs(
    designs: Sequence[Design], bin_counts: Sequence[int | None], errors: ErrorModel, config: SamplingConfig
) -> list[FitRecord | None]:
    """Return a record for each design, or None where its density is not finite."""
    if errors.has_sandwich:
        check_sandwich_size(max(designs, key=lambda design: design.spec.coefficient_count), "Leave cluster= out.")
    tasks = [
        SamplingTask(
            WorkingDesign(design, errors.rows), design.structure.estimable_matrix, design.spec.coefficient_count
        )
        for design in designs
    ]
    return [
        None if isinstance(result, Status) else _build_record(design, bin_count, errors, result)
        for design, bin_count, result in zip(designs, bin_counts, sample_posteriors(tasks, config))
    ]


def _build_record(design: Design, bin_count: int | None, errors: ErrorModel, result: SamplingResult) -> FitRecord:
    posterior = result.posterior
    if design.family.loss is not None:
        posterior = correct_draws(WorkingDesign(design, errors.rows), posterior)
    posterior = replace(posterior, prior_sd=flatten_mean_priors(design.spec, posterior.prior_sd))
    is_linearized = errors.rows.linearization is not None
    if is_linearized:
        scales = {name: draws for name, draws in posterior.hyperparameters.items() if name != "sigma"}
        posterior = replace(posterior, hyperparameters=_draw_family_parameters(design, errors, posterior) | scales)
    record = FitRecord(structure=design.structure, design=design, posterior=posterior, errors=errors, bins=bin_count)
    if errors.has_sandwich:
        return replace(record, posterior=adjust_draws(record))
    return record if is_linearized else replace(record, known_convergence=result.convergence)


def _draw_family_parameters(design: Design, errors: ErrorModel, posterior: PosteriorDraws) -> Values:
    """The working Gaussian model does not sample them, so draw from the normal approximation of their REML fit."""
    draws = {}
    for name, (value, standard_error, _) in errors.family_parameters.items():
        noise = standard_error * draw_standard_normal(name, *posterior.coefficients.shape[:2])
        draws[name] = value * np.exp(noise) if design.family.parameter_specs[name].is_positive else value + noise
    return draws
