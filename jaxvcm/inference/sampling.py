"""Posterior draws for one or many models: group them by size, find each mode, and run NUTS or Laplace.

Sampling starts with the cheapest plan that is predicted to be accurate. Models that fail its check are sampled again
under a more exact plan, whose limit is the exact posterior.
"""

from collections.abc import Sequence
from dataclasses import replace
from statistics import median_high

from jaxvcm.core.priors import ModelPrior
from jaxvcm.inference.approximate import sample_with_laplace
from jaxvcm.inference.config import SamplingConfig
from jaxvcm.inference.mcmc.correction import MIN_ACCEPTANCE_RATE
from jaxvcm.inference.mcmc.retry import sample_with_nuts
from jaxvcm.inference.modes import Mode, find_modes
from jaxvcm.inference.padding import group_by_size
from jaxvcm.inference.preparation import Plan, prepare_tasks
from jaxvcm.inference.status import Status
from jaxvcm.inference.surrogate_checks import MAX_LOG_RATIO_SD, check_surrogates
from jaxvcm.inference.targets import select_target_type
from jaxvcm.inference.targets.separable import SeparableTarget
from jaxvcm.inference.tasks import PreparedTask, SamplingResult, SamplingTask
from jaxvcm.posterior.surrogates import SurrogateCheck

MAX_CORRECTED_ROWS = 20_000
SUBSAMPLE_ERROR_SDS = (0.04, 0.01, 0.01, 0.0)  # the predicted error of the log-likelihood, in each attempt
SUBSAMPLE_GROWTH_FACTOR = 8  # at least, after a failed check has shown the prediction to be wrong
SURROGATE_ERROR_SD = 0.25  # about 86% of proposals are then accepted
MAX_SURROGATE_ERROR_SD = 0.4  # for the worst of the models that share a size
MIN_ROWS_WITH_SURROGATE = 1025
MIN_ROW_REDUCTION = 3  # a larger surrogate would not repay its correction


def sample_posteriors(tasks: Sequence[SamplingTask], config: SamplingConfig) -> list[SamplingResult | Status]:
    results: list[SamplingResult | Status] = [Status.NOT_FINITE for _ in tasks]
    config = replace(config, backend=config.backend.select_for_job(sum(task.source.row_count for task in tasks)))
    priors = [task.source.prior for task in tasks]
    slacks = [select_target_type(task.source.family, task.source.prior).cpu_padding_slack for task in tasks]
    poor_indices = []
    for group in group_by_size(priors, min(slacks, default=0) if config.backend.is_cpu else None):
        group_priors = [priors[index] for index in group]
        outcomes = find_modes([tasks[index] for index in group], config)
        modes = {index: mode for index, mode in zip(group, outcomes) if mode is not None}
        for index, result in _sample_group(modes, group_priors, config).items():
            results[index] = result
            if _needs_nuts(result, modes[index]):
                poor_indices.append(index)
    if poor_indices:
        corrections = sample_posteriors([tasks[index] for index in poor_indices], replace(config, method="nuts"))
        for index, correction in zip(poor_indices, corrections):
            if isinstance(correction, SamplingResult) and correction.convergence.is_converged:
                results[index] = correction
    return results


def _needs_nuts(result: SamplingResult, mode: Mode) -> bool:
    """Return whether a Laplace approximation fails its diagnostic, in a model of which NUTS would read few rows."""
    if result.posterior.importance is None or result.convergence.is_converged:
        return False
    plan = select_plan([mode], SUBSAMPLE_ERROR_SDS[0], may_correct=False)
    return (plan.subsample_size or mode.row_count) <= MAX_CORRECTED_ROWS


def select_plan(modes: Sequence[Mode], error_sd: float, may_correct: bool, min_size: int = 0) -> Plan:
    """Return one plan for models that share a compiled program. A subsample has at least `min_size` rows."""
    prior = modes[0].empty_problem.prior
    is_separable = may_correct and SeparableTarget.supports(prior)
    rankings = [mode.ranking for mode in modes if mode.ranking is not None]
    if len(rankings) < len(modes) or not error_sd:
        return Plan(is_separable=is_separable)
    # The prediction holds learned scales fixed, which understates the error.
    error_sd /= 2 if prior.get_hyperpriors() else 1
    size = max(ranking.select_count(error_sd, min_size) for ranking in rankings)
    surrogate_size = max(
        median_high(ranking.select_count(SURROGATE_ERROR_SD) for ranking in rankings),
        *(ranking.select_count(MAX_SURROGATE_ERROR_SD) for ranking in rankings),
    )
    has_surrogate = may_correct and size >= max(MIN_ROWS_WITH_SURROGATE, MIN_ROW_REDUCTION * surrogate_size)
    return Plan(
        subsample_size=size if size < modes[0].row_count else None,
        surrogate_size=surrogate_size if has_surrogate and not prior.get_hyperpriors() else None,
        is_separable=is_separable,
    )


def _sample_group(
    modes: dict[int, Mode], group_priors: Sequence[ModelPrior], config: SamplingConfig
) -> dict[int, SamplingResult]:
    results = {}
    history: dict[int, tuple[SurrogateCheck, ...]] = dict.fromkeys(modes, ())
    error_sds = list(SUBSAMPLE_ERROR_SDS)
    may_correct = config.method == "nuts"
    joins_terms = False
    min_size = 0
    while modes:
        plan = select_plan(list(modes.values()), error_sds[0], may_correct, min_size)
        plan = plan._replace(joins_terms=joins_terms and plan.is_separable)
        outcomes = prepare_tasks(list(modes.values()), plan, group_priors, config.backend)
        prepared = {index: task for index, task in zip(modes, outcomes) if task is not None}
        tasks = list(prepared.values())
        attempts = (
            (sample_with_nuts if config.method == "nuts" else sample_with_laplace)(tasks, config) if tasks else []
        )
        checks = [None for _ in tasks] if plan == Plan() else check_surrogates(tasks, attempts, config)
        failures = {}
        for index, attempt, check in zip(prepared, attempts, checks):
            history[index] += () if check is None else (check,)
            if check is not None and not check.passed:
                failures[index] = check
            elif isinstance(attempt, SamplingResult):
                results[index] = attempt._replace(posterior=replace(attempt.posterior, surrogate_checks=history[index]))
        modes = {index: modes[index] for index in failures}
        is_inaccurate = any(not check.log_ratio_sd <= MAX_LOG_RATIO_SD for check in failures.values())
        if plan.subsample_size is not None and (is_inaccurate or not may_correct):
            error_sds.pop(0)
            min_size = SUBSAMPLE_GROWTH_FACTOR * plan.subsample_size
        elif not joins_terms and any(_has_coupled_terms(prepared[index], check) for index, check in failures.items()):
            joins_terms = True
        else:
            may_correct = False
    return results


def _has_coupled_terms(task: PreparedTask, check: SurrogateCheck) -> bool:
    """Return whether the separation of terms, rather than the Laplace approximation, explains a failed `check`."""
    target = task.prepared_target.target
    if not isinstance(target, SeparableTarget) or len(target.term_index) == 1:
        return False
    return target.likelihood is None or check.acceptance_rate >= MIN_ACCEPTANCE_RATE
