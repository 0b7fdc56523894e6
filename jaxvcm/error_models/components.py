"""The components of the correlation matrix (R + sum_k scale_k^2 Z_k R_k Z_k') / (1 + sum_k scale_k^2).

R correlates the rows' own noise. Each Z_k maps rows to the levels of a latent effect. R and each R_k is the identity,
or a continuous-time AR(1) correlation: rho^(time difference / step) within a series.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
from scipy import sparse

from jaxvcm.core.arrays import Array
from jaxvcm.core.design_matrix import take_rows
from jaxvcm.core.noise import Noise
from jaxvcm.design.data.factors import learn_factor
from jaxvcm.design.formula.terms import get_source_columns, parse_categorical_call
from jaxvcm.design.spec import Factor, Spec
from jaxvcm.error_models.options import CorrelationTerm
from jaxvcm.errors import DataError
from jaxvcm.linalg.latent import LatentEffects

INITIAL_RHO = 0.4
INITIAL_SCALE = 0.5
MAX_LAG_CORRELATION = 1 - 1e-8
WHOLE_STEP_TOLERANCE = 1e-6
MIN_LAG_PAIRS = 2
MIN_DECAYS_PER_SERIES = 2.0  # by a factor e each
MIN_RHO_LIMIT = 0.7
MIN_SERIES_UNITS = 10  # fewer series are cut into blocks


@dataclass(frozen=True, eq=False, kw_only=True)
class Series:
    """`times` and `groups` have one value for each level. Levels are sorted by group, and then by time."""

    time_source: str
    time_factor: Factor
    group_source: str | None
    group_factor: Factor | None
    times: np.ndarray
    groups: np.ndarray

    @cached_property
    def is_first(self) -> np.ndarray:
        return np.append(True, self.groups[1:] != self.groups[:-1])

    @cached_property
    def step(self) -> float:
        """The unit of time: the median gap."""
        return float(np.quantile(np.diff(self.times)[~self.is_first[1:]], 0.5, method="lower"))

    @cached_property
    def gaps(self) -> np.ndarray:
        """The number of steps since the previous level; 1 at the start of a series."""
        return np.where(self.is_first, 1, np.diff(self.times, prepend=0) / self.step)

    @cached_property
    def has_whole_steps(self) -> bool:
        """Only then is a negative rho defined."""
        return bool(np.allclose(self.gaps, np.round(self.gaps), rtol=0, atol=WHOLE_STEP_TOLERANCE))


def compute_decay(rho: float, step_count: np.ndarray) -> np.ndarray:
    """Return rho^step_count, continued to fractional steps."""
    decay = abs(rho) ** step_count
    return decay if rho >= 0 else decay * np.cos(np.pi * step_count)


@dataclass(frozen=True, eq=False, kw_only=True)
class Component:
    """`level_index` and `loading` have one value for each row. `scale` is None for the rows' own noise."""

    name: str
    level_index: np.ndarray
    loading: Array = 1.0
    scale: float | None = INITIAL_SCALE
    series: Series | None = None
    rho: float = 0.0
    max_rho: float = 1.0

    @property
    def is_latent(self) -> bool:
        return self.scale is not None

    @property
    def level_count(self) -> int:
        return int(self.level_index.max()) + 1

    def compute_lag_correlation(self) -> np.ndarray:
        """Return each level's correlation with the level before it."""
        if self.series is None:
            return np.zeros(self.level_count)
        decay = np.clip(compute_decay(self.rho, self.series.gaps), -MAX_LAG_CORRELATION, MAX_LAG_CORRELATION)
        return np.where(self.series.is_first, 0, decay)

    def build_inverse_root(self) -> sparse.csr_array:
        """Return the bidiagonal matrix that maps the levels' values to innovations of unit variance."""
        correlation = self.compute_lag_correlation()
        diagonal = 1 / (np.sqrt(1 - correlation**2) * (self.scale or 1.0))
        return sparse.diags_array([diagonal, -(correlation * diagonal)[1:]], offsets=[0, -1], format="csr")

    def build_loadings(self) -> sparse.csr_array:
        """Return Z, of shape `(rows, levels)`."""
        row_count = len(self.level_index)
        return sparse.csr_array((self.loading * np.ones(row_count), self.level_index, np.arange(row_count + 1)))

    def take(self, row_index: np.ndarray) -> Component:
        """Return the component on some rows, without the levels that have none of them."""
        levels, level_index = np.unique(self.level_index[row_index], return_inverse=True)
        series = self.series and replace(
            self.series, times=self.series.times[levels], groups=self.series.groups[levels]
        )
        return replace(self, level_index=level_index, loading=take_rows(self.loading, row_index), series=series)

    def find_previous_rows(self) -> np.ndarray:
        """Return each row's predecessor, or itself at the start of a series. Each level must have one row."""
        assert self.series is not None
        rows_by_level = np.empty_like(self.level_index)
        rows_by_level[self.level_index] = np.arange(len(self.level_index))
        return rows_by_level[self.level_index - ~self.series.is_first[self.level_index]]


def build_component(term: CorrelationTerm, frame: pd.DataFrame, is_latent: bool = False) -> Component:
    """Return `term` on the rows of `frame`, with initial parameters. Rows with equal times share a latent level."""
    if term.kind == "shared":
        level_index = learn_factor(to_categorical_source(term.source), frame)[1]
        if not 1 < level_index.max() + 1 < len(frame):
            raise DataError(f"correlation={str(term)!r} needs several values of {term.source}, some of them repeated.")
        return Component(name=str(term), level_index=level_index)
    time_factor, times = learn_factor(term.source, frame)
    if time_factor.is_categorical:
        raise DataError(f"The time in correlation={str(term)!r} must hold numbers, dates or durations. Convert it.")
    group_source = term.groups and to_categorical_source(term.groups)
    group_factor, groups = learn_factor(group_source, frame) if group_source else (None, np.zeros(len(frame), int))
    order = np.lexsort([times, groups])
    is_new_level = np.append(True, (np.diff(times[order]) != 0) | (np.diff(groups[order]) != 0))
    level_index = np.empty(len(frame), int)
    level_index[order] = np.cumsum(is_new_level) - 1
    series = Series(
        time_source=term.source,
        time_factor=time_factor,
        group_source=group_source,
        group_factor=group_factor,
        times=times[order][is_new_level],
        groups=groups[order][is_new_level],
    )
    if np.count_nonzero(~series.is_first) < MIN_LAG_PAIRS:
        raise DataError(f"correlation={str(term)!r} needs series with several times each. Check its columns.")
    is_latent = is_latent or term.has_nugget or not is_new_level.all()
    scale = INITIAL_SCALE if is_latent else None
    return Component(name=str(term), level_index=level_index, scale=scale, series=series, rho=INITIAL_RHO)


def limit_memory(component: Component, spec: Spec) -> Component:
    """Bound rho within groups, where a series that outlasts its rows cannot be told from its group's own effect.

    A latent series beside pooled effects is left free: it describes smooth trajectories, whose tests need its memory.
    """
    series = component.series
    if series is None or series.group_source is None:
        return component
    dummy_columns = {
        name for column in spec.columns for source, _ in column.product for name in get_source_columns(source)
    }
    if component.is_latent and dummy_columns.isdisjoint(get_source_columns(series.group_source)):
        return component
    lengths = np.add.reduceat(series.gaps, np.flatnonzero(series.is_first))
    max_rho = max(float(np.exp(-MIN_DECAYS_PER_SERIES / np.median(lengths))), MIN_RHO_LIMIT)
    return replace(component, rho=min(component.rho, max_rho), max_rho=max_rho)


def find_independent_units(component: Component) -> np.ndarray:
    """Return each row's level, series, or block of consecutive times."""
    if component.series is None:
        return component.level_index
    series_index = np.cumsum(component.series.is_first) - 1
    if series_index[-1] + 1 >= MIN_SERIES_UNITS:
        return series_index[component.level_index]
    return component.level_index // int(np.sqrt(component.level_count))


def to_categorical_source(source: str) -> str:
    return source if parse_categorical_call(source) else f"C({source})"


def compute_total_variance(components: Sequence[Component]) -> float:
    """Return the variance of a typical row, relative to that of its own noise."""
    return 1 + sum((component.scale or 0) ** 2 for component in components)


def build_noise(variance: np.ndarray, components: Sequence[Component]) -> Noise:
    """Return the rows' own noise, given their total `variance`."""
    noise = Noise(np.sqrt(variance / compute_total_variance(components)))
    for component in components:
        if not component.is_latent:
            correlation = component.compute_lag_correlation()[component.level_index]
            noise = replace(noise, previous_index=component.find_previous_rows(), lag_correlation=correlation)
    return noise


def build_inverse_root(noise: Noise) -> sparse.csr_array:
    """Return the matrix that maps the rows' standardized noise to its innovations."""
    own_weight, previous_weight = replace(noise, sd=np.ones(len(noise.sd))).get_filter()
    matrix = sparse.diags_array(own_weight, format="csr")
    if previous_weight is None:
        return matrix
    row_starts = np.arange(len(own_weight) + 1)
    return matrix + sparse.csr_array((previous_weight, noise.previous_index, row_starts), shape=matrix.shape)


def build_latent_effects(noise: Noise, components: Sequence[Component], weights: Array) -> LatentEffects | None:
    """Return the latent effects of the whitened rows, or None if there are none."""
    latent = [component for component in components if component.is_latent]
    if not latent:
        return None
    loadings = latent[0].build_loadings()
    precision_root = latent[0].build_inverse_root()
    if len(latent) > 1:
        loadings = sparse.hstack([component.build_loadings() for component in latent], format="csr")
        precision_root = sparse.block_diag([component.build_inverse_root() for component in latent], format="csr")
    if noise.previous_index is not None:
        loadings = build_inverse_root(noise) @ loadings
    return LatentEffects(loadings, precision_root, weights)
