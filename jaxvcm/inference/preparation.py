"""From each model's mode to its sampling target, in the form of the posterior that a `Plan` names."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from jaxvcm.core.priors import ModelPrior
from jaxvcm.inference.likelihood import ControlVariate, Likelihood
from jaxvcm.inference.modes import BYTES_PER_ROW, Mode, build_row_batch
from jaxvcm.inference.row_batches import take_chunk
from jaxvcm.inference.targets import Target, select_target_type
from jaxvcm.inference.targets.collapsed import CollapsedTarget
from jaxvcm.inference.targets.joint import JointTarget, build_centered_likelihood
from jaxvcm.inference.targets.separable import SeparableTarget
from jaxvcm.inference.targets.subsampled import SubsampledTarget
from jaxvcm.inference.tasks import PreparedTask, Subsample
from jaxvcm.runtime.backend import Backend
from jaxvcm.runtime.batching import map_batches
from jaxvcm.runtime.precision import use_host_precision
from jaxvcm.runtime.threads import parallel_map, select_chunk_size


class Plan(NamedTuple):
    """The draws follow the density of `subsample_size` rows, or with None the exact one.

    NUTS runs on the separable surrogate if `is_separable`, on `surrogate_size` rows if that is not None, and otherwise
    on that density itself. With `joins_terms` the separable surrogate has one factor for all terms.
    """

    subsample_size: int | None = None
    surrogate_size: int | None = None
    is_separable: bool = False
    joins_terms: bool = False


def prepare_tasks(
    modes: Sequence[Mode], plan: Plan, group_priors: Sequence[ModelPrior], backend: Backend
) -> list[PreparedTask | None]:
    """Return None where the density is not finite."""

    def build_likelihoods(size: int | None) -> Sequence[Likelihood | None]:
        if size is None:
            return [None for _ in modes]
        build_batch = partial(_build_subsample_likelihoods, size, group_priors, backend)
        return map_batches(build_batch, modes, backend, BYTES_PER_ROW * select_chunk_size(modes[0].row_count))

    def try_prepare(items: tuple[Mode, Likelihood | None, Likelihood | None]) -> PreparedTask | None:
        try:
            with use_host_precision():
                return _prepare_task(*items, plan, group_priors, backend)
        except np.linalg.LinAlgError:
            return None

    return parallel_map(try_prepare, zip(modes, *map(build_likelihoods, (plan.subsample_size, plan.surrogate_size))))


def _prepare_task(
    mode: Mode,
    subsample_likelihood: Likelihood | None,
    surrogate_likelihood: Likelihood | None,
    plan: Plan,
    group_priors: Sequence[ModelPrior],
    backend: Backend,
) -> PreparedTask:
    problem = mode.empty_problem
    if not problem.family.is_quadratic:  # a subsample's likelihood replaces that of the first row
        problem = mode.load_rows(None if subsample_likelihood is None else slice(1))
    prepared_target = select_target_type(problem.family, problem.prior).prepare(
        problem, mode.state, group_priors, backend
    )
    target: Target = prepared_target.target
    subsample = None
    if isinstance(target, JointTarget) and subsample_likelihood is not None:
        target = replace(target, likelihood=subsample_likelihood)
        subsample = Subsample(subsample_likelihood, partial(_load_likelihood, mode, group_priors, backend))
    if isinstance(target, JointTarget) and surrogate_likelihood is not None:
        target = SubsampledTarget(replace(target, likelihood=surrogate_likelihood), target.likelihood)
    if isinstance(target, JointTarget | CollapsedTarget) and plan.is_separable:
        target = SeparableTarget.approximate(target, mode.state, backend, len(group_priors) == 1, plan.joins_terms)
    return PreparedTask(
        task=mode.task,
        prepared_target=replace(prepared_target, target=target),
        fixed_hyperparameters=mode.fixed_scales,
        scale_uncertainty=mode.scale_uncertainty,
        row_count=mode.row_count,
        subsample=subsample,
    )


def _build_subsample_likelihoods(
    size: int, group_priors: Sequence[ModelPrior], backend: Backend, modes: list[Mode]
) -> list[Likelihood]:
    """Return the likelihood of `size` rows of each model, with the derivatives of all rows at its mode."""
    subsamples = [mode.load_subsample(size) for mode in modes]
    points = [mode.get_expansion_point(group_priors) for mode in modes]
    rows = build_row_batch(subsamples, group_priors, select_chunk_size(modes[0].row_count), backend.to_float64())
    likelihoods = []
    for mode, subsample, point, expansion in zip(modes, subsamples, points, rows.expand(points)):
        assert mode.ranking is not None
        exact = mode.ranking.expansion
        variate = ControlVariate(
            exact.gradient - expansion.gradient, exact.information - expansion.information, point.transform
        )
        with use_host_precision():
            likelihood = build_centered_likelihood(subsample, mode.state, group_priors, backend)
        likelihoods.append(replace(likelihood, control_variate=variate))
    return likelihoods


def _load_likelihood(mode: Mode, group_priors: Sequence[ModelPrior], backend: Backend, chunk: slice) -> Likelihood:
    """Return the likelihood of the rows in `chunk`, which may extend beyond the last row."""
    problem = take_chunk(mode.load_rows(chunk), slice(None), chunk.stop - chunk.start)
    with use_host_precision():
        return build_centered_likelihood(problem, mode.state, group_priors, backend)
