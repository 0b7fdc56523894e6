"""Fitting one formula with many numbers of bins."""

from collections.abc import Iterable
from itertools import islice

from jaxvcm.design.build import Design, build_design
from jaxvcm.design.description import get_design_warnings, get_unused_prior_warnings
from jaxvcm.design.limits import MAX_SWEEP_SIZE, check_bin_count
from jaxvcm.design.spec import Spec
from jaxvcm.design.terms import resolve_terms
from jaxvcm.error_models.request import ErrorRequest
from jaxvcm.error_models.resolution import resolve_errors
from jaxvcm.errors import DataError, FormulaError, check_choice
from jaxvcm.fitting.sampling import NOT_FINITE_MESSAGE, check_draw_memory, sample_designs
from jaxvcm.inference.config import SamplingConfig
from jaxvcm.options import CriterionName
from jaxvcm.records import FitRecord, SweepRecord
from jaxvcm.results.sweep import Sweep
from jaxvcm.results.warnings import emit_result_warnings, warn_by_bins
from jaxvcm.runtime.memory import FLOAT64_BYTES, check_memory
from jaxvcm.runtime.threads import parallel_map

MAX_CACHED_ROWS = 50_000  # beyond it, each model's design matrix is encoded again on use
CRITERION_VALUES_PER_ROW = 2


def sweep_bins(
    base: Design,
    request: ErrorRequest,
    bins: Iterable[int],
    criterion: CriterionName,
    terms: Iterable[str] | None,
    config: SamplingConfig,
) -> Sweep:
    check_choice("criterion", criterion, CriterionName)
    bin_counts = _validate_bin_counts(bins)
    swept_names = _get_swept_names(base, terms)
    byte_count = CRITERION_VALUES_PER_ROW * FLOAT64_BYTES * len(bin_counts) * len(base.data)
    check_memory(byte_count, f"Criteria for {len(bin_counts)} fits", "Sweep fewer bins.")
    specs = parallel_map(lambda bin_count: resolve_terms(base.spec, base.data, bin_count, swept_names), bin_counts)
    fitted_counts = _deduplicate_specs(dict(zip(bin_counts, specs)))
    distinct_specs = {count: spec for count, spec in zip(bin_counts, specs) if fitted_counts[count] == count}
    check_draw_memory(distinct_specs.values(), config)
    designs, failures = _build_designs(base, distinct_specs)
    warn_by_bins(
        {
            bin_count: " ".join(get_design_warnings(design) + get_unused_prior_warnings(design))
            for bin_count, design in designs.items()
        }
    )
    fits: dict[int, FitRecord] = {}
    records = []
    if designs:
        errors = resolve_errors(request, designs[max(designs)], is_shared_by_sweep=True)
        records = sample_designs(list(designs.values()), list(designs), errors, config)
    for bin_count, record in zip(designs, records):
        if record is None:
            failures[bin_count] = NOT_FINITE_MESSAGE
        else:
            fits[bin_count] = record
    if not fits:
        raise DataError(f"No number of bins could be fitted. For bins={bin_counts[0]}: {failures[bin_counts[0]]}")
    sweep_record = SweepRecord(
        fits={count: fits[fitted] for count, fitted in fitted_counts.items() if fitted in fits},
        failures={count: failures[fitted] for count, fitted in fitted_counts.items() if fitted in failures},
        criterion=criterion,
    )
    sweep = Sweep(sweep_record)
    emit_result_warnings(sweep)
    return sweep


def _deduplicate_specs(specs: dict[int, Spec]) -> dict[int, int]:
    """Map each bin count to the smallest one that gives the same edges."""
    first_counts: dict[tuple[tuple[float, ...], ...], int] = {}
    return {
        bin_count: first_counts.setdefault(tuple(term.basis.edges for term in spec.marginal_terms), bin_count)
        for bin_count, spec in specs.items()
    }


def _build_designs(base: Design, specs: dict[int, Spec]) -> tuple[dict[int, Design], dict[int, str]]:
    """Return the designs, and the error message for each spec that the data cannot identify."""
    caches_rows = len(base.data) <= MAX_CACHED_ROWS

    def try_build_design(spec: Spec) -> Design | DataError:
        try:
            return build_design(spec, base.data, base.family, base.structure.priors, cache_design_matrix=caches_rows)
        except DataError as error:
            return error

    outcomes = dict(zip(specs, parallel_map(try_build_design, specs.values())))
    designs = {bin_count: outcome for bin_count, outcome in outcomes.items() if isinstance(outcome, Design)}
    return designs, {bin_count: str(outcome) for bin_count, outcome in outcomes.items() if bin_count not in designs}


def _validate_bin_counts(bins: Iterable[int]) -> list[int]:
    if isinstance(bins, str) or not isinstance(bins, Iterable):
        raise DataError(f"bins must list the numbers of bins to try, such as range(1, 21); got {bins!r}.")
    bin_counts = [check_bin_count(bin_count) for bin_count in islice(bins, MAX_SWEEP_SIZE + 1)]
    if not 1 <= len(bin_counts) <= MAX_SWEEP_SIZE:
        raise DataError(f"bins must list from 1 number to the limit of {MAX_SWEEP_SIZE:,}, such as range(1, 21).")
    return sorted(set(bin_counts))


def _get_swept_names(design: Design, names: Iterable[str] | None) -> set[str]:
    if names is None:
        terms = [term for term in design.spec.terms if term.basis.is_numeric]
    else:
        terms = [design.structure.find_term(name) for name in ([names] if isinstance(names, str) else names)]
    if not terms or not all(term.basis.is_numeric for term in terms):
        raise FormulaError("A sweep needs terms with a numeric modifier, as in vc(x, along=z); groups have no bins.")
    return {term.name for term in terms}
