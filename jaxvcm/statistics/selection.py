"""Selection among a sweep's fits, by the one-standard-error rule or by stacking.

The rule selects the fewest bins with elpd_diff >= -se_diff, where differences are paired with the top fit.
"""

from dataclasses import replace

import pandas as pd

from jaxvcm.errors import DataError, check_choice
from jaxvcm.options import SelectionRule
from jaxvcm.records import AverageRecord, BinChoice, FitRecord, SweepRecord, SweepSelection
from jaxvcm.runtime.threads import parallel_map
from jaxvcm.statistics.cache import cache_per_record
from jaxvcm.statistics.comparison import build_paired_table
from jaxvcm.statistics.criteria import Criterion, compute_criteria, compute_criterion, get_score_units
from jaxvcm.statistics.stacking import compute_stacking_weights

MAX_UNSTABLE_FRACTION = 0.2


def select_bins(record: SweepRecord) -> SweepSelection:
    """Return all results that need the training rows."""
    return SweepSelection(
        table=get_sweep_table(record), weights=get_stacking_weights(record), unreliable=find_unreliable_bins(record)
    )


def get_bin_counts(record: SweepRecord) -> list[int]:
    return sorted([*record.fits, *record.failures])


def get_problems(record: SweepRecord) -> dict[int, str]:
    """Return the reason for each number of bins that failed, has not converged, or has an unreliable criterion."""
    problems = record.failures | find_unreliable_bins(record)
    for bin_count, fit in record.fits.items():
        if message := fit.convergence.message:
            problems[bin_count] = message
    return dict(sorted(problems.items()))


@cache_per_record
def find_unreliable_bins(record: SweepRecord) -> dict[int, str]:
    """Return the reason for each fit that follows too many of its rows for them to estimate its error.

    The smallest fit is exempt, since no fit could replace it.
    """
    if record.selection is not None:
        return record.selection.unreliable
    smallest_fit = record.fits[min(record.fits)]
    fractions = {count: criterion.unstable_fraction for count, criterion in _compute_criteria(record).items()}
    return {
        bin_count: f"Its {record.criterion.upper()} is unreliable: {fraction:.0%} of the rows each influence the fit "
        "strongly. Use fewer bins."
        for bin_count, fraction in fractions.items()
        if fraction > MAX_UNSTABLE_FRACTION and record.fits[bin_count] is not smallest_fit
    }


def get_eligible_bins(record: SweepRecord) -> list[int]:
    """Return the numbers of bins of the distinct fits that have no problem, in increasing order."""
    problems = get_problems(record)
    return [bin_count for bin_count in record.distinct_fits if bin_count not in problems]


@cache_per_record
def build_chosen_fit(record: SweepRecord, rule: SelectionRule) -> FitRecord:
    """Return the best fit, with what its intervals and tests need to allow for the choice."""
    best_bins = find_best_bins(record, rule)
    fit = record.fits[best_bins]
    eligible_bins = get_eligible_bins(record)
    if len(eligible_bins) == 1:
        return fit
    tested_fits = tuple(record.fits[bin_count] for bin_count in eligible_bins if bin_count >= best_bins)
    choice = BinChoice(stack=build_average(record), candidate_count=len(eligible_bins), tested_fits=tested_fits)
    return replace(fit, choice=choice, known_convergence=fit.convergence)


def _compute_criteria(record: SweepRecord) -> dict[int, Criterion]:
    # Starting with the largest fits balances the threads. The results are cached.
    largest_first = sorted(record.distinct_fits.values(), key=lambda fit: -fit.structure.coefficient_count)
    parallel_map(lambda fit: fit.convergence, largest_first)
    compute_criteria(largest_first, record.criterion)
    return {bin_count: compute_criterion(fit, record.criterion) for bin_count, fit in record.fits.items()}


def find_best_bins(record: SweepRecord, rule: SelectionRule = "one_se") -> int:
    check_choice("rule", rule, SelectionRule)
    eligible_bins = get_eligible_bins(record)
    if not eligible_bins:
        raise _build_convergence_error(record)
    table = get_sweep_table(record).loc[eligible_bins]
    if rule == "max":
        return int(table["elpd"].idxmax())
    return int(table.index[table["elpd_diff"] >= -table["se_diff"]][0])


def build_average(record: SweepRecord) -> AverageRecord:
    weights = get_stacking_weights(record)
    if weights is None:
        raise _build_convergence_error(record)
    fits = {bin_count: record.fits[bin_count] for bin_count in weights.index[weights > 0]}
    return AverageRecord(fits=fits, weights=weights.copy())


@cache_per_record
def get_sweep_table(record: SweepRecord) -> pd.DataFrame:
    """Return the criterion and diagnostics by number of bins. Rows of failed fits are NaN."""
    if record.selection is not None:
        return record.selection.table
    criteria = _compute_criteria(record)
    top_bins = max(get_eligible_bins(record) or criteria, key=lambda bin_count: criteria[bin_count].elpd)
    table = build_paired_table(criteria, criteria[top_bins], get_score_units(record.fits[top_bins]))
    table["ess_min"] = [fit.convergence.ess.min() for fit in record.fits.values()]
    table["r_hat_max"] = [fit.convergence.r_hat.max() for fit in record.fits.values()]
    table["divergences"] = [fit.posterior.divergence_count for fit in record.fits.values()]
    return table.reindex(get_bin_counts(record)).rename_axis("bins")


@cache_per_record
def get_stacking_weights(record: SweepRecord) -> pd.Series | None:
    """Return a weight for each number of bins, or None if no fit has converged."""
    if record.selection is not None:
        return record.selection.weights
    fits = {bin_count: record.fits[bin_count] for bin_count in get_eligible_bins(record)}
    if not fits:
        return None
    # A fit with unidentified bins would make the average NaN there too.
    fits = {bin_count: fit for bin_count, fit in fits.items() if not fit.structure.null_space.dimension} or fits
    pointwise_elpds = [compute_criterion(fit, record.criterion).pointwise for fit in fits.values()]
    row_weights = get_score_units(next(iter(fits.values()))).weights
    weights = pd.Series(compute_stacking_weights(pointwise_elpds, row_weights), index=list(fits), name="weight")
    return weights.reindex(get_bin_counts(record), fill_value=0.0).rename_axis("bins")


def _build_convergence_error(record: SweepRecord) -> DataError:
    bin_count, reason = next(iter(get_problems(record).items()))
    return DataError(f"No fit in the sweep has converged. For bins={bin_count}: {reason}")
