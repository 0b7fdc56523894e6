"""A P-spline for a modifier with long tails or gaps: B-splines in z, whose prior is smooth in a warped coordinate u(z).

    f(z) = the usual prior in u + slope * z + a smooth curve in a milder coordinate

The second term keeps a line in z as probable as it is without warping. The third suits a curve that is smooth in z
where the rows are dense, as one in log(1 + z) is. Across a gap, the curve is replaced by the chord between its values
at the two ends, plus independent noise that no row informs.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import block_diag

from jaxvcm.core.arrays import get_namespace
from jaxvcm.core.bases import DEGREES, compute_greville_abscissae
from jaxvcm.core.priors import Prior
from jaxvcm.core.scale_models import AdaptiveScale
from jaxvcm.core.smoothing import (
    ADAPTIVE_TREND_SCALE,
    SMOOTH_LOCAL_EXPONENT,
    TREND_LOCAL_EXPONENT,
    build_difference_prior,
    build_smooth_component,
    build_trend,
)
from jaxvcm.design.term_bases.base import DEFAULT_GRID_SIZE, TermBasis
from jaxvcm.design.term_bases.binned import SplineBasis
from jaxvcm.errors import DataError
from jaxvcm.options import SmoothingKind

# Over a fraction w of the range, the coefficients of a random walk of unit scale leave their chord by about 30 w^2.
GAP_NOISE_PER_SQUARED_LENGTH = 30.0
MAX_GAP_NOISE_PER_LENGTH = 8.0  # In large effects. Short wiggles imply a large scale, but no large excursion.
MIN_WARPED_SLOPE_RATIO = 10.0
MILD_COMPONENT_SCALE = 0.02
MILD_TREND_RATIO = 0.5


@dataclass(frozen=True)
class WarpedSplineBasis(SplineBasis):
    """`positions` are the edges in u, from 0 to 1. `gap_bins` are the indices of the bins that span a gap."""

    positions: tuple[float, ...]
    gap_bins: tuple[int, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.positions) != len(self.edges) or not np.all(np.diff(self.positions) > 0):
            raise DataError(f"positions must increase, with one for each edge; got {self.positions!r}.")
        if not set(self.gap_bins) <= set(range(1, self.bin_count - 1)):
            raise DataError(f"gap_bins must be indices of inner bins; got {self.gap_bins!r}.")

    def get_positions(self) -> tuple[float, ...]:
        return self.positions

    def get_gap_bins(self) -> tuple[int, ...]:
        return self.gap_bins

    def to_pytree(self) -> TermBasis:
        """The warp changes only the prior."""
        return SplineBasis(self.kind, self.smooth, self.edges).to_pytree()

    def build_grid(self, point_count: int = DEFAULT_GRID_SIZE) -> np.ndarray:
        return np.interp(np.linspace(0, 1, point_count), self.positions, self.edges)

    def describe(self) -> str:
        gap_note = f", {len(self.gap_bins)} of them across a gap" if self.gap_bins else ""
        return f"{super().describe()} spaced to follow the rows{gap_note}"

    def compute_locations(self) -> np.ndarray:
        centered_edges = np.array(self.edges) - self._get_origin()
        return interpolate_linearly(self.compute_linear_direction(), centered_edges, np.array(self.positions))

    def compute_linear_direction(self) -> np.ndarray:
        return compute_greville_abscissae(np.array(self.edges) - self._get_origin(), self.kind)

    def build_smoothing_prior(self, smooth: SmoothingKind, unit: float, name: str) -> Prior:
        locations = self.compute_locations()
        line = self.compute_linear_direction()
        gap_indices = [self._get_gap_coefficients(bin_index) for bin_index in self.gap_bins]
        is_supported = ~np.isin(np.arange(len(line)), gap_indices)
        prior = build_difference_prior(locations[is_supported], smooth, False, unit, name)
        prior = replace(prior, transform=_interpolate_gaps(prior.transform, line, locations, is_supported))
        prior = _add_line(prior, smooth, unit * (line - line.mean()) / line.std(), unit)
        if self._is_warped() and isinstance(prior.scale_model, AdaptiveScale):
            columns = _interpolate_gaps(self._build_mild_component(line[is_supported]), line, locations, is_supported)
            prior = _append_local_innovations(prior, unit * columns, MILD_COMPONENT_SCALE, SMOOTH_LOCAL_EXPONENT)
        lengths = np.repeat(np.diff(self.positions)[list(self.gap_bins)], list(map(len, gap_indices)))
        return _add_gap_noise(prior, np.eye(len(line))[:, ~is_supported], lengths, unit)

    def _is_warped(self) -> bool:
        """Return whether u is far from linear in z outside the gaps."""
        slopes = np.delete(np.diff(self.positions) / np.diff(self.edges), self.gap_bins)
        return bool(slopes.max() > MIN_WARPED_SLOPE_RATIO * slopes.min())

    def _build_mild_component(self, z: np.ndarray) -> np.ndarray:
        """Return smooth curves in a coordinate that is linear over the half of the bins whose `z` is nearest 0."""
        mild = np.arcsinh(z / np.median(np.abs(z)))
        mild = (mild - mild[0]) / np.ptp(mild)
        return np.hstack([MILD_TREND_RATIO * build_trend(mild, 3)[:, 1:], build_smooth_component(mild, False)])

    def _get_origin(self) -> float:
        """Return the edge of the narrowest bin, since any other origin could cancel the digits of its width."""
        return self.edges[int(np.argmin(np.diff(self.edges)))]

    def _get_gap_coefficients(self, bin_index: int) -> list[int]:
        """Return the indices of the B-splines that are zero outside the gap's bin and its narrow neighbors."""
        degree = DEGREES[self.kind]
        return list(range(bin_index + 1, bin_index + degree)) if degree else [bin_index]


def interpolate_linearly(x: np.ndarray, nodes: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Interpolate along the last axis of `values`, like `np.interp`, but extend the first and last segments."""
    index = get_namespace(x, nodes).searchsorted(nodes[1:-1], x)
    fraction = (x - nodes[index]) / (nodes[index + 1] - nodes[index])
    return (1 - fraction) * values[..., index] + fraction * values[..., index + 1]


def _interpolate_gaps(
    transform: np.ndarray, line: np.ndarray, locations: np.ndarray, is_supported: np.ndarray
) -> np.ndarray:
    """Extend the columns of `transform` to all coefficients: by chords in z, plus the curvature of their parabola."""
    chords = interpolate_linearly(line, line[is_supported], np.eye(len(transform))).T
    curvature = np.polynomial.polynomial.polyfit(locations[is_supported], transform, 2)[2]
    return chords @ transform + np.outer(locations**2 - chords @ locations[is_supported] ** 2, curvature)


def _append_learned_innovations(prior: Prior, columns: np.ndarray, unit: float) -> Prior:
    """Return `prior` with an innovation for each of `columns`, whose sd is the random walk's typical scale."""
    count = columns.shape[1]
    scale_model = prior.scale_model
    if isinstance(scale_model, AdaptiveScale):
        typical_loadings = np.tile(scale_model.loadings[prior.learned].mean(axis=0), (count, 1))
        scale_model = replace(scale_model, loadings=np.vstack([scale_model.loadings, typical_loadings]))
    return replace(
        prior,
        transform=np.hstack([prior.transform, columns]),
        loc=np.append(prior.loc, np.zeros(count)),
        scale=np.append(prior.scale, np.full(count, 1 / unit)),
        learned=np.append(prior.learned, np.ones(count, bool)),
        scale_model=scale_model,
    )


def _add_gap_noise(prior: Prior, selector: np.ndarray, lengths: np.ndarray, unit: float) -> Prior:
    """Return `prior` with noise on each coefficient in `selector`, whose gap is the fraction `lengths` of the range."""
    noise = GAP_NOISE_PER_SQUARED_LENGTH * lengths**2
    inverse_bound = np.append(np.zeros(len(prior.scale)), noise / (unit * MAX_GAP_NOISE_PER_LENGTH * lengths))
    prior = _append_learned_innovations(prior, unit * noise * selector, unit)
    return replace(prior, scale_model=replace(prior.scale_model, inverse_bound=inverse_bound))  # type: ignore[type-var]


def _add_line(prior: Prior, smooth: SmoothingKind, line: np.ndarray, unit: float) -> Prior:
    """Return `prior` with the coefficients `line`, of a line in z, as probable as its own line in u."""
    if smooth == "rw2":  # The unpenalized trend is the line in z, and the line in u is penalized.
        transform = prior.transform.copy()
        transform[:, 1] = line
        return _append_learned_innovations(replace(prior, transform=transform), prior.transform[:, 1:2], unit)
    if not isinstance(prior.scale_model, AdaptiveScale):
        return prior
    return _append_local_innovations(prior, line[:, None], ADAPTIVE_TREND_SCALE, TREND_LOCAL_EXPONENT)


def _append_local_innovations(prior: Prior, columns: np.ndarray, scale: float, exponent: float) -> Prior:
    """Return the adaptive `prior` with an innovation for each of `columns`, which share a new local scale."""
    count = columns.shape[1]
    loadings = block_diag(prior.loadings, np.full((count, 1), exponent))
    return replace(
        prior,
        transform=np.hstack([prior.transform, columns]),
        loc=np.append(prior.loc, np.zeros(count)),
        scale=np.append(prior.scale, np.full(count, scale)),
        learned=np.append(prior.learned, np.zeros(count, bool)),
        scale_model=replace(prior.scale_model, loadings=loadings),  # type: ignore[type-var]
    )
