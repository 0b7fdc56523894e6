"""The warnings that follow fitting."""

from collections.abc import Mapping

from jaxvcm.errors import ConvergenceWarning, ModelWarning, format_list, warn
from jaxvcm.records import ModelRecord, SweepRecord
from jaxvcm.results.estimate import Estimate
from jaxvcm.results.fit import Fit
from jaxvcm.results.sweep import MAX_LISTED_BINS, Sweep
from jaxvcm.statistics.checks import check_assumptions
from jaxvcm.statistics.comparison import warn_if_loo_unreliable
from jaxvcm.statistics.criteria import compute_criterion
from jaxvcm.statistics.selection import find_best_bins, get_eligible_bins, get_sweep_table

MAX_QUOTED_MESSAGES = 3


def emit_result_warnings(result: Fit | Estimate | Sweep) -> None:
    """Warn of failed diagnostics and serious findings. The caller warns of an optimizer that has not converged."""
    if isinstance(result, Sweep):
        _emit_sweep_warnings(result.record)
        return
    if isinstance(result, Fit) and (message := result.record.convergence.message):
        warn(message, ConvergenceWarning)
    _warn_of_findings(result.record)


def warn_by_bins(messages: Mapping[int, str | None], category: type[Warning] = ModelWarning) -> None:
    """Combine the nonempty `messages` of a sweep's fits, keyed by number of bins, into one warning."""
    bin_counts = [bin_count for bin_count, message in messages.items() if message]
    lines = [f"With bins={bin_count}: {messages[bin_count]}" for bin_count in bin_counts[:MAX_QUOTED_MESSAGES]]
    if remainder := bin_counts[MAX_QUOTED_MESSAGES:]:
        lines.append(f"Likewise with bins={format_list(remainder, MAX_LISTED_BINS)}.")
    if lines:
        warn("\n".join(lines), category)


def _emit_sweep_warnings(record: SweepRecord) -> None:
    get_sweep_table(record)  # computes and caches all fits' diagnostics in parallel
    warn_by_bins({bin_count: f"It is left out. {reason}" for bin_count, reason in record.failures.items()})
    warn_by_bins({bin_count: fit.convergence.message for bin_count, fit in record.fits.items()}, ConvergenceWarning)
    if get_eligible_bins(record):
        best_bins = find_best_bins(record)
        best_fit = record.fits[best_bins]
        warn_if_loo_unreliable({f"bins={best_bins}": compute_criterion(best_fit, record.criterion)})
        _warn_of_findings(best_fit, f"With the best number of bins, {best_bins}. ")


def _warn_of_findings(record: ModelRecord, prefix: str = "") -> None:
    for finding in check_assumptions(record, True):
        if finding.serious:
            warn(f"{prefix}{finding}")
