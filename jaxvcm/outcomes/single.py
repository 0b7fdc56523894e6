"""Fitting one outcome alone, by the code of `optimize`. It covers every model, and the outcomes that leave a batch."""

from dataclasses import replace

import numpy as np

from jaxvcm.core.priors import ModelPrior
from jaxvcm.core.problem import Problem
from jaxvcm.error_models.model import ErrorModel
from jaxvcm.fitting.optimization import compute_estimate_record
from jaxvcm.inference.laplace.initialization import MAX_NEWTON_ITERATIONS
from jaxvcm.inference.laplace.padded_loss import pad_losses_to
from jaxvcm.inference.laplace.state import (
    LaplaceState,
    ParameterState,
    build_laplace_state,
    differentiate_at,
    expand_likelihood,
)
from jaxvcm.inference.laplace.steps import DampedNewtonStep, ExactStep, Step, StepFactory
from jaxvcm.outcomes.batches import NUMERICAL_ERRORS, describe_errors
from jaxvcm.outcomes.record import OutcomeRecord
from jaxvcm.outcomes.solver import MIN_STEP_INFORMATION
from jaxvcm.statistics.hypotheses import summarize_terms
from jaxvcm.storage.redaction import remove_lone_rows


class ConditionalModeStep(DampedNewtonStep):
    """Newton steps to the mode given the scales. Unlike optax's loop, they are not compiled for each set of rows."""

    is_partial = False

    def __init__(self, tolerance: float):
        super().__init__()
        self._tolerance = tolerance

    def __call__(self, problem: Problem, state: LaplaceState) -> ParameterState:
        for _ in range(MAX_NEWTON_ITERATIONS):
            eigenvalues, eigenvectors = np.linalg.eigh(state.derivatives.parameter_information)
            root = eigenvectors / np.sqrt(np.maximum(np.abs(eigenvalues), MIN_STEP_INFORMATION))
            parameters = super().__call__(problem, replace(state, parameter_root=root))
            derivatives = differentiate_at(problem, parameters.innovations, parameters.hyperparameters)
            quadratic = expand_likelihood(problem, None, parameters, derivatives)
            state = build_laplace_state(parameters, quadratic, derivatives, state.moments)
            if state.newton_decrement < self._tolerance:
                break
        return parameters


def _build_step(problem: Problem, tolerance: float) -> Step:
    return ExactStep() if problem.family.is_quadratic else ConditionalModeStep(tolerance)


def fit_single_outcome(record: OutcomeRecord, index: int, gap_count: int, template_prior: ModelPrior) -> None:
    """Write the result of the outcome at `index` into `record`, or the reason why it has none.

    Gaps can leave fewer bins than `template_prior` has. Padding to it avoids a compilation for each number of bins.
    """
    assert record.inputs is not None
    try:
        model = record.inputs.build_model(index)
        family = model.design.family
        optimizer = StepFactory(_build_step) if family.is_smooth and family.loss is None else None
        with pad_losses_to(template_prior):
            estimate = compute_estimate_record(model.design, model.error_request, "mle", optimizer, "auto")
        if not estimate.optimization_info.converged:
            record.messages[index] = "The optimizer has not converged. Use fewer bins or another family."
            return
        table = summarize_terms(estimate)
    except NUMERICAL_ERRORS as error:
        record.messages[index] = str(error) or type(error).__name__
        return
    term_names = [term.name for term in record.structure.spec.terms]
    record.statistics[index] = table.reindex(index=term_names, columns=record.statistic_names).to_numpy(float)
    record.estimates[index] = replace(remove_lone_rows(estimate), design=None, errors=ErrorModel())
    record.error_models[index] = describe_errors(estimate.errors)
    record.statuses[index] = "gaps" if gap_count else "ok"
    if gap_count:
        record.messages[index] = f"Fitted without the {gap_count:,} rows where it is missing."
