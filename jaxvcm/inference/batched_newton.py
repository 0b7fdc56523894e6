"""The posterior modes of several models with fixed normal priors, by damped Newton steps that share each pass."""

from collections.abc import Generator, Sequence

import numpy as np

from jaxvcm.core.priors import ModelPrior
from jaxvcm.core.problem import Problem
from jaxvcm.inference.hyperparameters import build_transform
from jaxvcm.inference.laplace.derivatives import Derivatives
from jaxvcm.inference.laplace.initialization import MAX_NEWTON_ITERATIONS
from jaxvcm.inference.laplace.quadratic import Quadratic
from jaxvcm.inference.laplace.state import LaplaceState, ParameterState, build_laplace_state
from jaxvcm.inference.laplace.steps import MAX_STEP_HALVINGS, OBJECTIVE_RELATIVE_TOLERANCE
from jaxvcm.inference.row_batches import Expansion, ExpansionPoint, RowBatch
from jaxvcm.linalg.gram import Gram

type Search = Generator[ExpansionPoint, Expansion, LaplaceState | None]


def is_supported(problem: Problem) -> bool:
    """Other models have scales to learn, or a likelihood that needs the safeguards of `laplace.solver`."""
    family, prior = problem.family, problem.prior
    has_fixed_prior = not (prior.get_hyperpriors() or prior.block_diagonal_term_count)
    return has_fixed_prior and family.is_builtin and family.is_smooth and not family.is_quadratic


def find_modes(
    rows: RowBatch,
    priors: Sequence[ModelPrior],
    starts: Sequence[ParameterState],
    total_weight: float,
    tolerance_sd: float,
) -> list[LaplaceState | None]:
    """Return the state at each mode, or None where the density is not finite. `priors` have padded coefficients."""
    searches = [_search(prior, start, total_weight, tolerance_sd) for prior, start in zip(priors, starts)]
    points = [next(search) for search in searches]
    states: dict[int, LaplaceState | None] = {}
    while len(states) < len(searches):
        for index, expansion in enumerate(rows.expand(points, uses_working_weights=True)):
            try:
                if index not in states:
                    points[index] = searches[index].send(expansion)
            except StopIteration as stop:
                states[index] = stop.value
            except np.linalg.LinAlgError:
                states[index] = None
    return [states[index] for index in range(len(searches))]


def _search(prior: ModelPrior, start: ParameterState, total_weight: float, tolerance_sd: float) -> Search:
    """Yield each point at which the likelihood is needed, and receive its expansion there."""
    transform = build_transform(prior.parameters, start.hyperparameters)
    innovations = np.where(_get_fixed_mask(prior), prior.loc, start.innovations)
    position = np.zeros(len(transform))
    expansion = yield ExpansionPoint(prior.coefficients(innovations), transform, position)
    if not np.isfinite(expansion.value):
        return None
    for _ in range(MAX_NEWTON_ITERATIONS):
        state = _build_state(prior, innovations, expansion, total_weight)
        if state.newton_decrement * total_weight**0.5 < tolerance_sd:
            break
        objective = expansion.value - state.compute_penalty(innovations)
        parameter_step = state.parameter_step / max(1.0, np.abs(state.parameter_step).max(initial=0))
        for fraction in 0.5 ** np.arange(MAX_STEP_HALVINGS):
            trial = innovations + fraction * state.conditional.shift
            trial_position = position + fraction * parameter_step
            expansion = yield ExpansionPoint(prior.coefficients(trial), transform, trial_position)
            if expansion.value - state.compute_penalty(trial) >= objective - OBJECTIVE_RELATIVE_TOLERANCE * abs(
                objective
            ):
                innovations, position = trial, trial_position
                break
        else:
            break
    return state


def _get_fixed_mask(prior: ModelPrior) -> np.ndarray | bool:
    is_fixed = prior.compute_moments({}).is_fixed
    return False if is_fixed is None else is_fixed


def _build_state(prior: ModelPrior, innovations: np.ndarray, expansion: Expansion, total_weight: float) -> LaplaceState:
    size = sum(prior.sizes)
    gram = Gram(expansion.information[:size, :size], np.zeros((0, 0, size)), np.zeros((0, 0, 0)))
    quadratic = Quadratic(gram.pull_back(prior), prior.pull_back(expansion.gradient[:size]), innovations, total_weight)
    derivatives = Derivatives(*(np.zeros(0) for _ in Derivatives._fields))._replace(
        parameter_gradient=expansion.gradient[size:], parameter_information=expansion.information[size:, size:]
    )
    parameters = ParameterState(innovations, expansion.parameters)
    return build_laplace_state(parameters, quadratic, derivatives, prior.compute_moments({}))
