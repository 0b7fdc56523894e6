"""The search for a small set of rows or clusters whose removal reverses a finding.

Each step ranks the units by their influence at the last refit, removes half of those that seem necessary, and refits.
Once the finding is reversed, units are restored for as long as it stays so. Only refits decide.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxvcm.errors import DataError, check_choice, check_probability
from jaxvcm.options import InfluenceTarget
from jaxvcm.records import CurveRecord, EstimateRecord, FitCall, FitRecord, ModelRecord
from jaxvcm.statistics.influence import Coefficient, Units, compute_influence, refit_rows, select_units
from jaxvcm.statistics.sensitivity import UnitChanges

MAX_REMOVED_FRACTION = 0.5
MIN_PREDICTED_FRACTION = 0.1  # of the margin; influence grows as rows are removed, so its sum is far too small
MAX_STEP_FRACTION = 0.7  # of the summed influence
MAX_FAILED_UNITS = 10
MAX_STEPS = 40
MAX_PRUNING_STEPS = 12
MAX_EXCHANGE_SIZE = 30  # in a larger set, one unit fewer is not worth the refits
NO_CALL_MESSAGE = (
    "find_influential_set() repeats the call to Model.fit() or Model.optimize(). This result has none: it is "
    "part of a sweep, or its file has format version 1 or lacks a prior's density. Fit the model again, with "
    "any chosen bins= in its formula."
)


class Interval(NamedTuple):
    estimate: float
    sd: float
    lower: float
    upper: float


class Refit(NamedTuple):
    """The fit without the units `removed`. `unit_ids` has the unit of each of its training rows."""

    removed: tuple[int, ...]
    record: FitRecord | EstimateRecord
    interval: Interval
    unit_ids: np.ndarray


class Reversal(NamedTuple):
    """`positions` are those of the removed rows in the data."""

    units: Units
    original: Interval
    refit: Refit
    positions: np.ndarray


@dataclass(frozen=True, eq=False, kw_only=True)
class Search:
    """The margin is `sign` times the interval's `field_name`, plus `offset`. A negative one reverses the finding.

    `unit_ids` has the unit of each row of the call's frame.
    """

    call: FitCall
    coefficient: Coefficient
    prob: float
    unit_ids: np.ndarray
    original: Refit
    field_name: str
    sign: float
    offset: float = 0.0
    rejected_sets: set[frozenset[int]] = field(default_factory=set)

    def compute_margin(self, refit: Refit) -> float:
        return self.sign * getattr(refit.interval, self.field_name) + self.offset

    def refit_without(self, units: Iterable[int]) -> Refit | None:
        """Return None if the model cannot be fitted without `units`, or no longer has the same coefficient."""
        removed = tuple(map(int, units))
        refit = self._run_refit(removed)
        if refit is None or self.compute_margin(refit) >= 0:
            self.rejected_sets.add(frozenset(removed))
        return refit

    def try_reversal(self, units: Iterable[int]) -> Refit | None:
        """Return the refit without `units` if it reverses the finding."""
        refit = None if frozenset(units) in self.rejected_sets else self.refit_without(units)
        return refit if refit is not None and self.compute_margin(refit) < 0 else None

    def _run_refit(self, removed: tuple[int, ...]) -> Refit | None:
        record = refit_rows(self.call, ~np.isin(self.unit_ids, removed), self.coefficient)
        if record is None:
            return None
        interval = summarize_coefficient(record, self.coefficient, self.prob)
        if _has_other_reference(record, self.original.record, self.coefficient) or not np.isfinite(interval).all():
            return None
        return Refit(
            removed, record, interval, self.unit_ids[record.require_design("find_influential_set()").data.index]
        )

    def predict_changes(self, refit: Refit) -> np.ndarray:
        """Return the change of the margin without each unit, or NaN for one that cannot be removed."""
        units, unit_ids = np.unique(refit.unit_ids, return_inverse=True)
        estimate, derivatives = compute_influence(
            refit.record, self.coefficient, unit_ids, pd.Index(units), is_additive=True
        )
        log_sd = _estimate_log_sd_change(refit.record, derivatives, unit_ids)
        distance = getattr(refit.interval, self.field_name) - refit.interval.estimate
        changes = np.full(self.unit_ids.max() + 1, np.nan)
        changes[units] = self.sign * (estimate + distance * np.expm1(log_sd))
        return changes

    def rank_units(self, changes: np.ndarray, refit: Refit) -> tuple[np.ndarray, int]:
        """Return the units that lower the margin, best first, and how many seem necessary; 0 if all are too few."""
        limit = int(MAX_REMOVED_FRACTION * len(changes)) - len(refit.removed)
        ranked = np.argsort(changes)[: min(limit, np.count_nonzero(changes < 0))]
        decreases, margin = -np.cumsum(changes[ranked]), self.compute_margin(refit)
        if not len(ranked) or decreases[-1] < MIN_PREDICTED_FRACTION * margin:
            return ranked, 0
        return ranked, int(np.searchsorted(decreases, min(margin, MAX_STEP_FRACTION * decreases[-1]))) + 1

    def remove_units(self, refit: Refit, changes: np.ndarray | None = None) -> tuple[Refit, int] | None:
        """Continue from `refit` until the finding is reversed. Return that fit, and the size of the set before it."""
        failed: list[int] = []
        previous_count = 0
        for _ in range(MAX_STEPS):
            if self.compute_margin(refit) < 0:
                return refit, previous_count
            changes = self.predict_changes(refit) if changes is None else changes.copy()
            changes[failed] = np.nan
            ranked, count = self.rank_units(changes, refit)
            if not count or len(failed) >= MAX_FAILED_UNITS:
                return None
            count = max(count // 2, 1)
            while (candidate := self.refit_without((*refit.removed, *ranked[:count]))) is None and count > 1:
                count //= 2
            if candidate is None:
                failed.append(ranked[0])
            else:
                previous_count, refit, changes = len(refit.removed), candidate, None
        return None

    def shorten(self, refit: Refit, min_count: int) -> Refit:
        """Return the shortest prefix of the set that bisection finds. One of `min_count` units is too short."""
        removed = refit.removed
        while len(refit.removed) - min_count > 1:
            count = (len(refit.removed) + min_count) // 2
            if candidate := self.try_reversal(removed[:count]):
                refit = candidate
            else:
                min_count = count
        return refit

    def prune(self, refit: Refit, initial_changes: np.ndarray) -> Refit:
        """Try sets of one unit fewer, which start from the ranking on all rows or restore one unit."""
        ranked = np.argsort(initial_changes)
        for _ in range(MAX_PRUNING_STEPS):
            removed = np.array(refit.removed)
            if len(removed) == 1:
                break
            restored = np.argsort(-initial_changes[removed])[
                : MAX_PRUNING_STEPS if len(removed) < MAX_EXCHANGE_SIZE else 1
            ]
            subsets = [ranked[: len(removed) - 1], *(np.delete(removed, index) for index in restored)]
            if (smaller := next(filter(None, map(self.try_reversal, subsets)), None)) is None:
                break
            refit = smaller
        return refit

    def run(self) -> Refit | None:
        changes = self.predict_changes(self.original)
        found = self.remove_units(self.original, changes)
        return found and self.prune(self.shorten(*found), changes)

    def confirm(self, removed: tuple[int, ...]) -> Refit | None:
        """Extend or shorten a set that a cheaper fit has found, until this search's fits just reverse the finding."""
        refit = self.refit_without(removed)
        if refit is None or self.compute_margin(refit) >= 0:
            found = self.remove_units(refit or self.original)
            return found and self.shorten(*found)
        step = 1
        while step < len(refit.removed) and (candidate := self.try_reversal(refit.removed[:-step])):
            refit, step = candidate, 2 * step
        return self.shorten(refit, max(len(refit.removed) - step, 0))


def summarize_coefficient(record: ModelRecord, coefficient: Coefficient, prob: float) -> Interval:
    return Interval(*record.posterior.project(coefficient.build_map(record.structure)).summarize(prob)[:, 0].tolist())


def _estimate_log_sd_change(record: ModelRecord, changes: UnitChanges, unit_ids: np.ndarray) -> np.ndarray:
    """A unit's removal loses its information, and its term of the sandwich's meat or of the residual variance."""
    log_ratio = np.log1p(np.maximum(changes.variance, 0))
    errors, design = record.errors, record.require_design("find_influential_set()")
    if errors.has_sandwich:
        return log_ratio - changes.total**2 / (changes.total @ changes.total or 1.0) / 2
    if design.family.has_fixed_dispersion or not changes.squares.any():
        return log_ratio / 2
    counts = errors.get_row_counts(design.data) * np.ones(len(unit_ids))
    shares = np.bincount(unit_ids, counts * changes.squares) / (counts @ changes.squares)
    return (log_ratio - shares + np.bincount(unit_ids, counts) / counts.sum()) / 2


def _has_other_reference(record: ModelRecord, original: ModelRecord, coefficient: Coefficient) -> bool:
    """Without the rows of a reference level, a coefficient of the same name is another contrast."""
    spec, name = original.structure.spec, coefficient.name or ""
    sources = {spec.outcome, *(source for column in spec.columns for source, _ in column.product)}
    return any(
        factor.levels[:1] != record.structure.spec.factors[source].levels[:1]
        for source, factor in spec.factors.items()
        if source in sources and (source == spec.outcome or factor.name in name or "Intercept" in name)
    )


def find_reversal(
    record: CurveRecord, coefficient: Coefficient, target: InfluenceTarget, by: str | None, prob: float
) -> Reversal | None:
    check_choice("target", target, InfluenceTarget)
    check_probability(prob)
    units = select_units(record, by, "find_influential_set()")
    if not isinstance(record, FitRecord | EstimateRecord) or (call := record.call) is None:
        raise DataError(NO_CALL_MESSAGE)
    interval = summarize_coefficient(record, coefficient, prob)
    original = Refit((), record, interval, units.ids)
    searches = [
        Search(
            call=call,
            coefficient=coefficient,
            prob=prob,
            unit_ids=units.ids,
            original=original,
            field_name=name,
            sign=sign,
        )
        for name, sign in _select_margins(interval, target)
    ]
    refit = next(filter(None, map(_run_search, searches)), None)
    if refit is None:
        return None
    positions = np.arange(len(units.ids)) if call.kept_mask is None else np.flatnonzero(call.kept_mask)
    return Reversal(units, interval, refit, positions[np.isin(units.ids, refit.removed)])


def _select_margins(interval: Interval, target: InfluenceTarget) -> list[tuple[str, float]]:
    """Return the field and sign of each way to reverse the finding, the nearer one first."""
    sign = 1.0 if interval.estimate >= 0 else -1.0
    near, far = ("lower", "upper") if sign > 0 else ("upper", "lower")
    if target == "sign":
        return [("estimate", sign)]
    return [(near, sign)] if interval.lower > 0 or interval.upper < 0 else [(near, -sign), (far, sign)]


def _run_search(search: Search) -> Refit | None:
    """Sampling is slow, so a sampled fit is searched with point estimates, and then confirmed with draws."""
    if isinstance(search.original.record, EstimateRecord):
        return search.run()
    call = replace(search.call, method_name="optimize", options={"method": "map"})
    proxy = replace(search, call=call, rejected_sets=set())
    if (start := proxy.refit_without(())) is None:
        return search.run()
    offset = search.compute_margin(search.original) - proxy.compute_margin(start)
    found = replace(proxy, original=start, offset=offset).run()
    return found and search.confirm(found.removed)
