"""Many independent minimizations in lockstep, so that each step evaluates all of their losses in one batch.

Each follows the iterates of SciPy's L-BFGS-B without bounds, which `optimize` uses for the scales: the two-loop
recursion (Nocedal 1980) and the line search of More and Thuente (1994). The marginal likelihood often has several
modes, and another method would end in a different one for some outcomes.
"""

import math
from collections.abc import Callable, Generator
from typing import NamedTuple

import numpy as np

from jaxvcm.inference.laplace.reml import LBFGS_OPTIONS, Candidate

DECREASE_TOLERANCE = 1e-3
CURVATURE_TOLERANCE = 0.9
INTERVAL_TOLERANCE = 0.1
MAX_LINE_SEARCH_STEPS = 20
MAX_STEP = 1e10
MIN_EXTRAPOLATION = 1.1
MAX_EXTRAPOLATION = 4.0
MAX_INTERVAL_RATIO = 0.66

type BatchLoss = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]


class _Point(NamedTuple):
    step: float
    loss: float
    slope: float

    def tilt(self, slope: float) -> _Point:
        return _Point(self.step, self.loss - self.step * slope, self.slope - slope)


def minimize_batch(evaluate: BatchLoss, starts: np.ndarray, gradient_tolerances: np.ndarray) -> list[Candidate]:
    """`evaluate(index, positions)` returns the losses and gradients of the problems at `index` in `starts`."""
    count, dimension = starts.shape
    position = starts.copy()
    loss, gradient = evaluate(np.arange(count), position)
    initial_loss = loss.copy()
    # The history is newest first. An empty slot has an inverse curvature of 0, which makes it inert.
    steps, changes = np.zeros((2, count, int(LBFGS_OPTIONS["maxcor"]), dimension))
    inverse_curvatures = np.zeros(steps.shape[:2])
    iteration_counts = np.zeros(count, int)
    direction = np.zeros_like(position)
    step_size = np.zeros(count)
    searches: dict[int, Generator[float, _Point, bool]] = {}
    starting = np.flatnonzero(np.abs(gradient).max(axis=1) > gradient_tolerances)
    while len(starting) or searches:
        history = (steps[starting], changes[starting], inverse_curvatures[starting])
        direction[starting] = -_multiply_inverse_hessian(gradient[starting], *history)
        slopes = np.vecdot(direction[starting], gradient[starting])
        for member, value, slope in zip(starting.tolist(), loss[starting].tolist(), slopes.tolist()):
            if slope < 0:
                searches[member] = _search_line(value, slope, 1.0 if iteration_counts[member] else (-slope) ** -0.5)
                step_size[member] = next(searches[member])
        if not searches:
            break
        active = np.array(list(searches))
        step = step_size[active, None] * direction[active]
        trial_loss, trial_gradient = evaluate(active, position[active] + step)
        slopes = np.vecdot(direction[active], trial_gradient)
        is_accepted = np.zeros(len(active), bool)
        points = map(_Point, step_size[active].tolist(), trial_loss.tolist(), slopes.tolist(), strict=True)
        for index, (member, point) in enumerate(zip(active.tolist(), points)):
            try:
                step_size[member] = searches[member].send(point)
            except StopIteration as stop:
                is_accepted[index] = stop.value
                del searches[member]
        moved, step, new_loss, new_gradient = (each[is_accepted] for each in (active, step, trial_loss, trial_gradient))
        change = new_gradient - gradient[moved]
        curvature = np.vecdot(step, change)
        is_convex = curvature > -np.finfo(float).eps * np.vecdot(step, gradient[moved])
        updated = moved[is_convex]
        for array, newest in (steps, step), (changes, change), (inverse_curvatures, 1 / curvature):
            array[updated, 1:] = array[updated, :-1]
            array[updated, 0] = newest[is_convex]
        magnitude = np.maximum(np.maximum(np.abs(loss[moved]), np.abs(new_loss)), 1)
        is_unfinished = loss[moved] - new_loss > LBFGS_OPTIONS["ftol"] * magnitude
        is_unfinished &= np.abs(new_gradient).max(axis=1) > gradient_tolerances[moved]
        position[moved] += step
        loss[moved], gradient[moved] = new_loss, new_gradient
        iteration_counts[moved] += 1
        starting = moved[is_unfinished & (iteration_counts[moved] < LBFGS_OPTIONS["maxiter"])]
    return list(map(Candidate, loss.tolist(), position, (initial_loss - loss).tolist(), strict=True))


def _multiply_inverse_hessian(
    vector: np.ndarray, steps: np.ndarray, changes: np.ndarray, inverse_curvatures: np.ndarray
) -> np.ndarray:
    weights = []
    for slot in range(np.count_nonzero(inverse_curvatures.any(axis=0))):
        weights.append(inverse_curvatures[:, slot] * np.vecdot(steps[:, slot], vector))
        vector = vector - weights[-1][:, None] * changes[:, slot]
    scale = inverse_curvatures[:, 0] * np.vecdot(changes[:, 0], changes[:, 0])
    vector = vector / np.where(scale > 0, scale, 1)[:, None]
    for slot, weight in reversed(list(enumerate(weights))):
        correction = weight - inverse_curvatures[:, slot] * np.vecdot(changes[:, slot], vector)
        vector += correction[:, None] * steps[:, slot]
    return vector


def _search_line(loss: float, slope: float, step: float) -> Generator[float, _Point, bool]:
    """Yield step sizes until one meets the strong Wolfe conditions. Return whether to accept the last."""
    best = other = _Point(0.0, loss, slope)
    is_bracketed = False
    tilt = DECREASE_TOLERANCE * slope
    lower, upper = 0.0, (1 + MAX_EXTRAPOLATION) * step
    width, previous_width = MAX_STEP, 2 * MAX_STEP

    def is_exhausted() -> bool:
        return is_bracketed and (not lower < step < upper or upper - lower <= INTERVAL_TOLERANCE * upper)

    for _ in range(MAX_LINE_SEARCH_STEPS):
        trial = yield step
        has_decreased = trial.loss <= loss + step * DECREASE_TOLERANCE * slope
        if (has_decreased and abs(trial.slope) <= -CURVATURE_TOLERANCE * slope) or is_exhausted():
            return True
        if has_decreased and trial.slope >= 0:
            tilt = 0.0
        shift = tilt if trial.loss <= best.loss and not has_decreased else 0.0
        first, second, third = (point.tilt(shift) for point in (best, other, trial))
        try:
            step = _interpolate_step(first, second, third, is_bracketed, upper if step > best.step else lower)
        except ArithmeticError:
            return False
        if third.loss > first.loss:
            other, is_bracketed = trial, True
        elif third.slope * first.slope < 0:
            best, other, is_bracketed = trial, best, True
        else:
            best = trial
        if is_bracketed:
            lower, upper = sorted((best.step, other.step))
            if upper - lower >= MAX_INTERVAL_RATIO * previous_width:
                step = (lower + upper) / 2
            width, previous_width = upper - lower, width
        else:
            step = min(max(step, lower), upper) if abs(third.slope) < abs(first.slope) else step
            lower, upper = (step + factor * (step - best.step) for factor in (MIN_EXTRAPOLATION, MAX_EXTRAPOLATION))
        step = best.step if is_exhausted() else min(max(step, 0.0), MAX_STEP)
    return False


def _interpolate_step(best: _Point, other: _Point, trial: _Point, is_bracketed: bool, limit: float) -> float:
    """Return the next step size, by the four cases of More and Thuente. `limit` bounds an extrapolation."""
    distance = trial.step - best.step
    if trial.loss > best.loss:
        cubic = best.step + _minimize_cubic(best, trial)[0] * distance
        quadratic = best.step + best.slope / ((best.loss - trial.loss) / distance + best.slope) / 2 * distance
        return cubic if abs(cubic - best.step) <= abs(quadratic - best.step) else (cubic + quadratic) / 2
    is_reversed = trial.slope * best.slope < 0
    if not is_reversed and abs(trial.slope) >= abs(best.slope):
        return trial.step + _minimize_cubic(trial, other)[0] * (other.step - trial.step) if is_bracketed else limit
    fraction, has_minimum = _minimize_cubic(trial, best)
    cubic = -fraction * distance if is_reversed or (fraction < 0 and has_minimum) else limit - trial.step
    secant = -trial.slope / (trial.slope - best.slope) * distance
    if is_reversed or not is_bracketed:
        return trial.step + max(secant, cubic, key=abs)
    bound = MAX_INTERVAL_RATIO * (other.step - trial.step)
    return trial.step + (min if distance > 0 else max)(bound, min(secant, cubic, key=abs))


def _minimize_cubic(start: _Point, end: _Point) -> tuple[float, bool]:
    """Return the minimizer of the interpolating cubic as a fraction of the way to `end`, and whether it has one."""
    theta = 3 * (start.loss - end.loss) / (end.step - start.step) + start.slope + end.slope
    gamma = math.copysign(math.sqrt(max(theta * theta - start.slope * end.slope, 0.0)), end.step - start.step)
    return (gamma - start.slope + theta) / (2 * gamma - start.slope + end.slope), gamma != 0
