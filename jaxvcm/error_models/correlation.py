"""Newton steps on the restricted likelihood, in atanh(rho) and log(scale) of the correlation's components."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from jaxvcm.error_models.components import Component
from jaxvcm.error_models.model import ErrorParameter

DIFFERENCE_STEP = 0.01
MAX_STEP = 1.0
MAX_STEP_HALVINGS = 4
MIN_CURVATURE = 0.05
MAX_ATANH_RHO = 4.0
MIN_ATANH_RHO_FOR_UNEVEN_STEPS = 0.02
LOG_SCALE_BOUNDS = (-4.0, 4.0)
# Beyond both, the likelihood is too asymmetric in atanh(rho) for its curvature to give an interval.
MIN_PROFILED_RHO = 0.9
MIN_PROFILED_STANDARD_ERROR = 0.5
PROFILE_CRITICAL_VALUE = ndtri(0.975)
PROFILE_TOLERANCE = 0.01


class NewtonStep(NamedTuple):
    """`gain` is the rise of the objective. `standard_errors` follow the order of `get_parameters`."""

    components: tuple[Component, ...]
    gain: float
    standard_errors: np.ndarray


def get_parameters(components: Sequence[Component], standard_errors: np.ndarray) -> dict[str, ErrorParameter]:
    values = {}
    for component in components:
        if component.series is not None:
            values[f"{component.name}.rho"] = (component.rho, True)
        if component.scale is not None:
            values[f"{component.name}.scale"] = (component.scale, False)
    return {
        name: ErrorParameter(float(value), float(error), is_correlation)
        for (name, (value, is_correlation)), error in zip(values.items(), standard_errors, strict=True)
    }


def unconstrain_components(components: Sequence[Component]) -> np.ndarray:
    """Return the position and its lower and upper bounds, in shape `(3, parameters)`."""
    columns = []
    for component in components:
        if component.series is not None:
            may_be_negative = component.series.has_whole_steps and not component.is_latent
            lower = -MAX_ATANH_RHO if may_be_negative else MIN_ATANH_RHO_FOR_UNEVEN_STEPS
            columns.append(
                (np.arctanh(component.rho), lower, np.arctanh(min(component.max_rho, np.tanh(MAX_ATANH_RHO))))
            )
        if component.scale is not None:
            columns.append((np.log(component.scale), *LOG_SCALE_BOUNDS))
    return np.array(columns).T


def constrain_components(components: Sequence[Component], position: np.ndarray) -> tuple[Component, ...]:
    values = iter(position.tolist())
    result = []
    for component in components:
        rho = 0.0 if component.series is None else float(np.tanh(next(values)))
        scale = None if component.scale is None else float(np.exp(next(values)))
        result.append(replace(component, rho=rho, scale=scale))
    return tuple(result)


def take_newton_step(components: Sequence[Component], objective: Callable[[Sequence[Component]], float]) -> NewtonStep:
    """Raise `objective`, with derivatives by finite differences, since it is computed in NumPy and SciPy."""
    position, lower, upper = unconstrain_components(components)

    def evaluate(shift: np.ndarray) -> float:
        return objective(constrain_components(components, position + shift))

    shifts = DIFFERENCE_STEP * np.eye(len(position))
    value = objective(components)
    forward = np.array([evaluate(shift) for shift in shifts])
    backward = np.array([evaluate(-shift) for shift in shifts])
    gradient = (forward - backward) / (2 * DIFFERENCE_STEP)
    curvature = np.diag(2 * value - forward - backward)
    is_free = ~(
        ((position <= lower + DIFFERENCE_STEP) & (gradient < 0))
        | ((position >= upper - DIFFERENCE_STEP) & (gradient > 0))
    )
    for row, column in combinations(np.flatnonzero(is_free), 2):
        mixed = forward[row] + forward[column] - value - evaluate(shifts[row] + shifts[column])
        curvature[row, column] = mixed
        curvature[column, row] = mixed
    eigenvalues, eigenvectors = np.linalg.eigh(curvature / DIFFERENCE_STEP**2)
    covariance = (eigenvectors / np.maximum(np.abs(eigenvalues), MIN_CURVATURE)) @ eigenvectors.T
    step = covariance @ (gradient * is_free)
    step /= max(1, np.abs(step).max() / MAX_STEP)
    standard_errors = np.sqrt(np.diagonal(covariance))
    for fraction in 0.5 ** np.arange(MAX_STEP_HALVINGS):
        shift = np.clip(position + fraction * step, lower, upper) - position
        if (gain := evaluate(shift) - value) > 0:
            return NewtonStep(constrain_components(components, position + shift), gain, standard_errors)
    return NewtonStep(tuple(components), 0.0, standard_errors)


def profile_standard_errors(
    components: Sequence[Component], standard_errors: np.ndarray, objective: Callable[[Sequence[Component]], float]
) -> np.ndarray:
    """Return `standard_errors`, with that of a rho near 1 or -1 matched to its 95% profile-likelihood bound.

    `objective` is flat in atanh(rho) toward a random walk, but may fall steeply toward zero.
    """
    standard_errors = standard_errors.copy()
    for index, (value, error, is_correlation) in enumerate(get_parameters(components, standard_errors).values()):
        if not (is_correlation and abs(value) > MIN_PROFILED_RHO):
            continue
        is_at_bound = np.arctanh(abs(value)) > MAX_ATANH_RHO - DIFFERENCE_STEP  # its error then holds the others fixed
        if is_at_bound or error > MIN_PROFILED_STANDARD_ERROR:
            distance = _find_profile_distance(components, index, objective)
            standard_errors[index] = error if distance is None else distance / PROFILE_CRITICAL_VALUE
    return standard_errors


def _find_profile_distance(
    components: Sequence[Component], index: int, objective: Callable[[Sequence[Component]], float]
) -> float | None:
    """Return the distance in atanh(rho) from parameter `index` to its bound toward zero, or None if there is none."""
    from scipy.optimize import brentq, minimize  # slow to import

    position, lower, upper = unconstrain_components(components)
    threshold = objective(components) - PROFILE_CRITICAL_VALUE**2 / 2
    start = np.delete(position, index)
    bounds = np.delete(np.column_stack([lower, upper]), index, axis=0)

    def compute_deficit(distance: float) -> float:
        atanh_rho = position[index] - np.sign(position[index]) * distance

        def compute_loss(others: np.ndarray) -> float:
            return threshold - objective(constrain_components(components, np.insert(others, index, atanh_rho)))

        if not len(start):
            return compute_loss(start)
        options = {"eps": DIFFERENCE_STEP**2, "gtol": PROFILE_TOLERANCE, "ftol": PROFILE_TOLERANCE**2}
        return minimize(compute_loss, start, method="L-BFGS-B", bounds=bounds, options=options).fun

    max_distance = abs(position[index]) - MIN_ATANH_RHO_FOR_UNEVEN_STEPS
    if not compute_deficit(0) < 0 < compute_deficit(max_distance):
        return None
    return brentq(compute_deficit, 0, max_distance, xtol=PROFILE_TOLERANCE)
