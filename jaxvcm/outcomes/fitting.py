"""`fit_outcomes`: it splits the outcomes into batches, and runs those on the devices."""

import contextlib
import inspect
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxvcm.core.families import ResponseFamily
from jaxvcm.core.priors import ModelPrior
from jaxvcm.design.data.frames import Table
from jaxvcm.errors import ConvergenceWarning, DataError, ModelWarning, format_suggestion, warn
from jaxvcm.inference.flat_priors import drop_constraints
from jaxvcm.model import Model
from jaxvcm.options import FamilyName
from jaxvcm.outcomes.batches import NUMERICAL_ERRORS, BatchFitter
from jaxvcm.outcomes.inputs import OutcomeInputs, Outcomes, build_inputs
from jaxvcm.outcomes.programs import Programs
from jaxvcm.outcomes.record import FITTED_STATUSES, OutcomeRecord
from jaxvcm.outcomes.result import OutcomeFits, compute_checksums
from jaxvcm.outcomes.shared_design import SharedDesign, can_share_design
from jaxvcm.outcomes.single import fit_single_outcome
from jaxvcm.runtime.backend import Backend, Devices, select_backend
from jaxvcm.runtime.batching import get_batch_size
from jaxvcm.runtime.limits import get_cpu_count, get_host_memory
from jaxvcm.runtime.memory import FLOAT64_BYTES
from jaxvcm.runtime.precision import use_host_precision
from jaxvcm.runtime.progress import open_progress_bar
from jaxvcm.runtime.threads import limit_blas_threads, parallel_map
from jaxvcm.statistics.hypotheses import get_nulls

MAX_TEMPLATE_CANDIDATES = 50
ARRAY_COPIES = 16  # of an outcome's rows and of its Gram matrix, at the peak
CPU_BATCH_BYTES = 2**27
HOST_MEMORY_FRACTION = 0.25
MAX_ACCELERATOR_BATCH_SIZE = 1024
MIN_BATCH_SIZE = 16  # for splitting few outcomes over the workers


def fit_outcomes(
    formula: str,
    data: Table,
    outcomes: Outcomes,
    *,
    family: FamilyName | ResponseFamily = "gaussian",
    offset: str | None = None,
    devices: Devices = None,
    names: Sequence[Hashable] | None = None,
    progress: bool | None = None,
    **options: Any,
) -> OutcomeFits:
    """Fit one formula to many outcomes. Each gets the result of its own `Model(...).optimize()`.

    - `formula` (str): a right-hand side with at least one varying term, such as `"~ s(time)"`.
    - `data` (frame or mapping): the predictors.
    - `outcomes`: a frame, an array or SciPy sparse matrix of shape `(rows, outcomes)`, or names of columns of `data`.
      NaN marks a missing value.
    - `names` (list): the outcomes' names. Those of a matrix default to 0, 1 and so on.
    - `family`, `offset` and further `options`: as for `Model`. `missing` applies to the predictors.
    - `devices` (count or list): the devices that share the batches.
    - `progress` (bool): whether to show a bar. By default it appears on long runs in a terminal or notebook.

    An outcome that is constant or cannot be fitted gets a status, and does not affect the others.
    """
    known_options = [name for name in inspect.signature(Model).parameters if name not in ("formula", "data")]
    for name in options.keys() - known_options:
        raise DataError(f"fit_outcomes has no option {name!r}. {format_suggestion(name, known_options)}")
    backend = select_backend(devices)
    if backend.is_multi_process:
        raise DataError("fit_outcomes runs in one process. Pass jax.local_devices(), and split the outcomes by host.")
    inputs = build_inputs(formula, data, outcomes, names, options | {"family": family, "offset": offset})
    with limit_blas_threads(), use_host_precision():
        template = _build_template(inputs)
        shared = None
        if len(template.design.data) == len(inputs.frame) and can_share_design(template.design, template.error_request):
            shared = SharedDesign(template.design, template.error_request)
        record = _allocate_record(inputs, template, shared)
        with warnings.catch_warnings(), open_progress_bar(len(inputs.names), "Fitting", "outcome", progress) as bar:
            for category in ModelWarning, ConvergenceWarning:  # a status reports each outcome's problems
                warnings.simplefilter("ignore", category)
            backend = backend.select_for_job(inputs.matrix.shape[0] * len(inputs.names))
            _fit_batches(record, shared, drop_constraints(template.design.prior), backend, bar.update)
    counts = Counter(status for status in record.statuses if status not in FITTED_STATUSES)
    if counts.total() == len(inputs.names):
        raise DataError(f"No outcome could be fitted. For {inputs.names[0]!r}: {record.messages[0]}")
    if counts["failed"]:
        index = record.statuses.index("failed")
        warn(
            f"{counts['failed']:,} of {len(inputs.names):,} outcomes could not be fitted; summary() has the reason for "
            f"each. For {inputs.names[index]!r}: {record.messages[index]}"
        )
    return OutcomeFits(record)


def _build_template(inputs: OutcomeInputs) -> Model:
    """Return the model of one valid outcome, on all rows. It raises what every outcome's model would."""
    first_error = None
    # The golden ratio spreads the candidates, so that a run of invalid outcomes does not exhaust them.
    order = np.argsort(np.arange(len(inputs.names)) * (5**0.5 - 1) / 2 % 1)
    candidate_count = 0
    for index in order:
        (y,) = inputs.read_outcomes(index[None])
        if not len(y):
            raise DataError("The data have no rows. Check the filter or the file that they came from.")
        if not np.nanmin(y, initial=np.inf) < np.nanmax(y, initial=-np.inf):
            continue
        filled = np.where(np.isnan(y), np.nanmin(y), y)
        try:
            model = replace(inputs, matrix=filled[:, None], names=inputs.names[[index]]).build_model(0)
        except DataError as error:
            first_error = first_error or error
            if (candidate_count := candidate_count + 1) == MAX_TEMPLATE_CANDIDATES:
                break
        else:
            if not model.design.spec.terms:
                raise DataError("fit_outcomes needs a varying term. Add one, as in s(time) or vc(x, along=z).")
            return model
    raise first_error or DataError("Every outcome is constant or missing, so there is nothing to explain.")


def _allocate_record(inputs: OutcomeInputs, template: Model, shared: SharedDesign | None) -> OutcomeRecord:
    count = len(inputs.names)
    structure = template.design.structure
    terms = structure.spec.terms
    nulls = dict.fromkeys(null for term in terms for null in get_nulls(structure, term))
    statistic_names = ["edf", *(f"p_{null.replace(' along ', '_along_', 1)}" for null in nulls)]
    covariance_index = np.zeros((2, 0), int) if shared is None else shared.find_curve_entries()
    return OutcomeRecord(
        formula=f"~ {inputs.terms}",
        names=inputs.names,
        structure=structure,
        statuses=["failed"] * count,
        messages=[""] * count,
        error_models=[""] * count,
        statistic_names=statistic_names,
        statistics=np.full((count, len(terms), len(statistic_names)), np.nan),
        means=np.full((count, 0 if shared is None else structure.coefficient_count), np.nan),
        covariance_index=covariance_index,
        covariances=np.full((count, covariance_index.shape[1]), np.nan),
        degrees_of_freedom=np.full(count, np.nan),
        estimates={},
        checksums=np.zeros(count, np.uint32),
        inputs=inputs,
    )


def _select_batch_size(shared: SharedDesign | None, backend: Backend, outcome_count: int) -> int:
    if shared is None:
        return 1
    outcome_bytes = ARRAY_COPIES * FLOAT64_BYTES * (shared.row_count + shared.innovation_gram.size)
    size = int(HOST_MEMORY_FRACTION * get_host_memory() / get_cpu_count() / outcome_bytes)
    if backend.is_cpu:
        size = min(size, max(CPU_BATCH_BYTES // outcome_bytes, MIN_BATCH_SIZE))
    else:
        size = min(size, get_batch_size(backend, outcome_bytes * get_cpu_count()), MAX_ACCELERATOR_BATCH_SIZE)
    worker_count = max(get_cpu_count(), len(backend.devices))
    batch_count = worker_count * -(-outcome_count // (max(size, 1) * worker_count))
    return max(1, min(size, max(-(-outcome_count // batch_count), MIN_BATCH_SIZE)))


def _fit_batches(
    record: OutcomeRecord,
    shared: SharedDesign | None,
    template_prior: ModelPrior,
    backend: Backend,
    update_progress: Callable[[int], object],
) -> None:
    """Deal the batches to the devices in turn. Each task writes its own entries of `record`."""
    count = len(record.names)
    size = _select_batch_size(shared, backend, count)
    backends = [Backend((device,), backend.dtype).to_float64() for device in backend.devices]
    programs = [None if shared is None else Programs(shared, each, size) for each in backends]

    def fit_batch(start: int) -> None:
        index = np.arange(start, min(start + size, count))
        reported: list[None] = []

        def report_progress() -> None:
            if len(reported) < len(index) - 1:
                reported.append(None)
                update_progress(1)

        with use_host_precision(), np.errstate(all="ignore"):  # trial steps can overflow; results are checked
            _fit_batch(record, index, shared, template_prior, programs[start // size % len(programs)], report_progress)
        update_progress(len(index) - len(reported))

    parallel_map(fit_batch, range(0, count, size))


def _fit_batch(
    record: OutcomeRecord,
    index: np.ndarray,
    shared: SharedDesign | None,
    template_prior: ModelPrior,
    programs: Programs | None,
    report_progress: Callable[[], None],
) -> None:
    assert record.inputs is not None
    y = record.inputs.read_outcomes(index)
    record.checksums[index] = compute_checksums(y)
    gap_counts = np.isnan(y).sum(axis=1)
    minimum, maximum = np.fmin.reduce(y, axis=1), np.fmax.reduce(y, axis=1)
    is_constant = ~(minimum < maximum) & ~((maximum > 0) & record.structure.family.uses_trials)
    if shared is not None and programs is not None:
        is_batched = np.isfinite(y).all(axis=1) & ~is_constant
        for rule in shared.family.get_support_rules(shared.problem.trials, "", ""):
            is_batched &= rule.contains(y).all(axis=1)
        if is_batched.any():
            with contextlib.suppress(*NUMERICAL_ERRORS):  # as from a singular matrix; the loop below then takes over
                BatchFitter(shared, programs, y[is_batched], record, index[is_batched]).fit(report_progress)
    for member, gap_count, value, is_skipped in zip(index.tolist(), gap_counts, maximum, is_constant):
        if is_skipped:
            record.statuses[member] = "constant"
            record.messages[member] = "It has no values." if np.isnan(value) else f"Every value is {value:g}."
        elif record.statuses[member] != "ok":
            fit_single_outcome(record, member, gap_count, template_prior)
            report_progress()
