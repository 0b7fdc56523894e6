"""The `Problem` that `Model.problem()` returns."""

from dataclasses import replace

import numpy as np

from jaxvcm.core.bases import Basis
from jaxvcm.core.priors import Prior
from jaxvcm.core.problem import CoefficientMap, Problem, UniformErrors
from jaxvcm.design.build import Design
from jaxvcm.design.input_encoder import build_input_encoder
from jaxvcm.error_models.components import Component, compute_total_variance
from jaxvcm.error_models.model import ErrorModel, RowErrors
from jaxvcm.error_models.request import ErrorRequest
from jaxvcm.error_models.resolution import resolve_errors
from jaxvcm.error_models.working_design import WorkingDesign
from jaxvcm.inference.laplace.initialization import find_posterior_mode
from jaxvcm.runtime.memory import FLOAT64_BYTES, check_memory
from jaxvcm.runtime.precision import use_host_precision

LATENT_ROOT_COPIES = 3


def build_public_problem(design: Design, request: ErrorRequest, kept_mask: np.ndarray | None) -> Problem:
    """Return the problem with coefficient names, a weight for each row, and initial values at the mode.

    `kept_mask` marks the design's rows among those of the user's data, if any were dropped.
    """
    errors = resolve_errors(request, design)
    errors = replace(errors, rows=replace(errors.rows, likelihood_power=1.0))
    working = WorkingDesign(design, errors.rows)
    with use_host_precision():
        state = find_posterior_mode(working.build_problem(), working.gram)
    prior = replace(design.prior, block_diagonal_term_count=working.prior.block_diagonal_term_count)
    problem = _attach_errors(replace(design.build_problem(), prior=prior), errors)
    start = {name: np.asarray(value) for name, value in state.hyperparameters.items()}
    standardized = state.conditional.mask((state.newton_iterate - state.moments.loc) / state.conditional.sd)
    for inverse_root in design.prior.locate_matrices(lambda blocks: np.linalg.inv(blocks.compute_root(start))):
        standardized = inverse_root.multiply(standardized)
    standardized = np.pad(standardized, (0, len(problem.prior.loc) - len(standardized)))  # the latent effects
    for block, span in problem.prior.get_innovation_blocks():
        start[block.innovation_site] = standardized[span]
    if errors.rows.linearization is not None:
        del start["sigma"]
        start |= {name: np.asarray(parameter.value) for name, parameter in errors.family_parameters.items()}
    matrix = design.structure.reported_matrix.tocoo()
    shapes = tuple(
        (name, () if labels is None else (len(labels),)) for name, (_, labels) in design.structure.reported_maps.items()
    )
    return replace(
        problem,
        y=problem.y.copy(),
        weights=np.array(np.broadcast_to(problem.weights, problem.y.shape)),
        coefficient_map=CoefficientMap(matrix.row, matrix.col, matrix.data, shapes),
        start=start,
        encoder=build_input_encoder(design, kept_mask),
        uniform_errors=None if request.names_error_model else _build_uniform_errors(design, problem, errors),
    )


def _build_uniform_errors(design: Design, problem: Problem, errors: ErrorModel) -> UniformErrors | None:
    """Return None if the `errors` of `problem` are uniform, or set the bandwidths of a quantile's loss."""
    rows, family = errors.rows, problem.family
    if family.loss is not None or not (np.ndim(rows.variance_ratio) or rows.components):
        return None
    weight_factor = trial_factor = 1.0
    sd = None
    if family.is_location_family:
        sd = rows.precision**-0.5 if np.ndim(rows.precision) else None
    else:
        # Counts keep their mean overdispersion, since no hyperparameter could learn it.
        ratio = float(np.mean(rows.variance_ratio)) if family.is_discrete else 1.0
        uniform = RowErrors(variance_ratio=ratio, precision=rows.precision).weight_problem(design.build_problem())
        weight_factor = uniform.weights / np.where(problem.weights, problem.weights, 1.0)
        trial_factor = uniform.trials / np.where(problem.trials, problem.trials, 1.0)
    prior = design.prior
    return UniformErrors(weight_factor, trial_factor, sd, len(prior.blocks), prior.block_diagonal_term_count)


def _attach_errors(problem: Problem, errors: ErrorModel) -> Problem:
    """The rows' own noise becomes `noise`, or divides the weights. Each latent component becomes a further block."""
    rows = errors.rows
    if rows.noise is None:
        return problem
    if problem.family.is_location_family:
        weights = 1.0 if np.ndim(rows.precision) else problem.weights
        problem = replace(problem, weights=weights, noise=replace(rows, linearization=None).noise)
    elif np.ndim(rows.variance_ratio):
        ratio = rows.variance_ratio / compute_total_variance(rows.components)
        problem = replace(rows, variance_ratio=ratio).weight_problem(problem)
    else:
        problem = rows.weight_problem(problem)
    for component in rows.components:
        if component.is_latent:
            problem = _add_latent_block(problem, component, errors.sigma * rows.noise.sd * component.loading)
    return problem


def _add_latent_block(problem: Problem, component: Component, loading: np.ndarray) -> Problem:
    size = component.level_count
    inverse_root = component.build_inverse_root()
    if component.series is None:
        transform = 1 / inverse_root.diagonal()
    else:
        byte_count = LATENT_ROOT_COPIES * FLOAT64_BYTES * size**2
        check_memory(byte_count, f"The latent effect of {component.name}", "Pass correlation='none'.")
        transform = np.linalg.inv(inverse_root.toarray())
    block = Prior(transform, np.zeros(size), np.ones(size), np.zeros(size, bool), name=component.name)
    basis = Basis(sum(problem.prior.sizes) + component.level_index[:, None], loading[:, None])
    return replace(
        problem,
        rows=replace(problem.rows, bases=(*problem.rows.bases, basis)),
        prior=replace(problem.prior, blocks=(*problem.prior.blocks, block), block_diagonal_term_count=0),
        has_latent_effects=True,
    )
