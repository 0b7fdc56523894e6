"""Piecewise polynomial bases along a numeric modifier: separate line segments, and B-splines or P-splines."""

from dataclasses import dataclass, field
from typing import Literal

import jax
import numpy as np

from jaxvcm.core.arrays import get_namespace
from jaxvcm.core.bases import (
    DEGREES,
    EDGE_TOLERANCE,
    basis_size,
    compute_basis_columns,
    compute_bin_limits,
    compute_greville_abscissae,
)
from jaxvcm.core.links import Link
from jaxvcm.core.priors import Prior
from jaxvcm.core.smoothing import DIFFERENCE_ORDERS, smoothing_prior
from jaxvcm.design.data.frames import Label
from jaxvcm.design.term_bases.base import DEFAULT_GRID_SIZE, BasisColumns, CoefficientSubset, Modifier, TermBasis
from jaxvcm.errors import DataError, check_choice
from jaxvcm.options import BasisKind, Extrapolation, SmoothingKind, SplineKind

BAND_GRID_SIZE = 400
UNIFORM_WIDTH_TOLERANCE = 1e-11
COMPLEX_STEP = 1e-20  # A fraction of the bin width.
TEST_ROOT_LEVEL = 3.0  # The sd of the constant, relative to that of a random walk over the whole range.


class BinnedBasis(TermBasis):
    """A piecewise polynomial basis on the bins of a numeric modifier."""

    kind: BasisKind
    is_numeric = True

    @property
    def coefficient_count(self) -> int:
        return basis_size(self.bin_count, self.kind)

    @property
    def bin_count(self) -> int:
        return len(self.edges) - 1

    def evaluate(self, z: np.ndarray, extrapolate: Extrapolation = "error") -> BasisColumns:
        xp = get_namespace(z, self.edges[0])
        edges = xp.array(self.edges)
        if extrapolate == "error":
            return compute_basis_columns(z, edges, self.find_bin_index(z), self.kind)
        if self.is_periodic:
            return self.evaluate(edges[0] + (z - edges[0]) % (edges[-1] - edges[0]))
        clipped = xp.clip(z, edges[0], edges[-1])
        bin_index = self.find_bin_index(clipped)
        indices, weights = compute_basis_columns(clipped, edges, bin_index, self.kind)
        if extrapolate == "linear":
            slopes = self._compute_slopes(clipped, edges, bin_index)
            weights = [weight + (z - clipped) * slope for weight, slope in zip(weights, slopes)]
        return indices, weights

    def _compute_slopes(self, z: np.ndarray, edges: np.ndarray, bin_index: np.ndarray) -> list[np.ndarray]:
        def compute_weights(z: np.ndarray) -> list[np.ndarray]:
            return compute_basis_columns(z, edges, bin_index, self.kind)[1]

        if isinstance(z, jax.Array):
            return jax.jvp(compute_weights, (z,), (jax.numpy.ones_like(z),))[1]
        # Complex-step differentiation is exact to rounding for a polynomial and, unlike JAX, compiles nothing.
        step = COMPLEX_STEP * np.diff(edges)[bin_index]
        return [np.imag(weight) / step for weight in compute_weights(z + 1j * step)]

    def find_bin_index(self, z: np.ndarray) -> np.ndarray:
        """Return each value's bin, which is closed on the right. A value outside the edges gets the nearest bin."""
        xp = get_namespace(z, self.edges[0])
        edges = xp.array(self.edges)
        widths = xp.diff(edges)
        if xp is not np or np.ptp(widths) > UNIFORM_WIDTH_TOLERANCE * widths[0]:
            return xp.searchsorted(compute_bin_limits(edges)[1:-1], z)
        # For uniform bins, arithmetic is much faster than a binary search.
        position = (z - edges[0]) * (self.bin_count / (edges[-1] - edges[0])) - EDGE_TOLERANCE
        return np.clip(position, 0, self.bin_count - 1, out=position).astype(np.intp)

    def validate_range(self, z: np.ndarray, modifier: Modifier, remedy: str) -> None:
        limits = compute_bin_limits(np.array(self.edges))
        outside = z[(z < limits[0]) | (z > limits[-1])]
        if len(outside):
            value, lower, upper = (modifier.format_value(x, 10) for x in (outside[0], self.edges[0], self.edges[-1]))
            raise DataError(f"{modifier.name!r} has the value {value}, outside the range {lower} to {upper}. {remedy}")

    def build_grid(self, point_count: int = DEFAULT_GRID_SIZE) -> np.ndarray:
        return np.linspace(self.edges[0], self.edges[-1], point_count)

    def build_band_grid(self) -> np.ndarray:
        return self.build_bin_grid(max(2, BAND_GRID_SIZE // self.bin_count)).ravel()

    def compute_linear_direction(self) -> np.ndarray:
        edges = np.array(self.edges)
        return compute_greville_abscissae(edges - edges.mean(), self.kind)

    def describe(self) -> str:
        return f"basis {self.kind}, smooth {self.smooth}, {self.bin_count} bins"


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SegmentBasis(BinnedBasis):
    """An unpenalized line in each bin. Coefficients alternate between the level at the midpoint and the slope."""

    edges: tuple[float, ...]
    kind = "segments"
    smooth = "none"

    @property
    def nonzero_count(self) -> int:
        return 2

    def get_reported_subsets(self, modifier: Modifier) -> list[CoefficientSubset]:
        labels: list[Label] = list(range(1, self.bin_count + 1))
        return [
            CoefficientSubset("level", slice(0, None, 2), labels),
            CoefficientSubset("slope", slice(1, None, 2), labels),
        ]

    def compute_constant_direction(self) -> np.ndarray:
        return np.tile([1.0, 0.0], self.bin_count)

    def compute_units(self) -> np.ndarray:
        return np.column_stack([np.ones(self.bin_count), 2 / np.diff(self.edges)]).ravel()

    def get_prior_indices(self) -> dict[str, np.ndarray]:
        level_index = np.arange(0, self.coefficient_count, 2)
        return {"level": level_index, "slope": level_index + 1}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SplineBasis(BinnedBasis):
    """B-splines of a `kind` in `DEGREES`, with a difference penalty unless `smooth` is `"none"`."""

    kind: SplineKind = field(metadata={"static": True})
    smooth: SmoothingKind | Literal["none"] = field(metadata={"static": True})
    edges: tuple[float, ...]

    def __post_init__(self) -> None:
        check_choice("basis", self.kind, DEGREES)
        check_choice("smooth", self.smooth, ("none", *DIFFERENCE_ORDERS))

    @property
    def nonzero_count(self) -> int:
        return DEGREES[self.kind] + 1

    def build_prior(self, name: str, outcome_scale: float, covariate_rms: float, link: Link) -> Prior:
        if self.smooth == "none":
            return super().build_prior(name, outcome_scale, covariate_rms, link)
        prior = self.build_smoothing_prior(self.smooth, outcome_scale / covariate_rms, name)
        return prior.drop_first_innovation()  # That is the level, which is an ordinary column.

    def build_smoothing_prior(self, smooth: SmoothingKind, unit: float, name: str) -> Prior:
        return smoothing_prior(np.array(self.edges), self.kind, smooth, unit=unit, name=name)

    def compute_locations(self) -> np.ndarray:
        """Return each coefficient's location in the prior's coordinate, in which the range is 0 to 1."""
        edges = np.array(self.edges)
        return compute_greville_abscissae((edges - edges[0]) / np.ptp(edges), self.kind)

    def get_reported_subsets(self, modifier: Modifier) -> list[CoefficientSubset]:
        suffix = "spline" if self.is_continuous else "level"
        return [CoefficientSubset(suffix, slice(None), list(range(1, self.coefficient_count + 1)))]

    def compute_test_root(self) -> np.ndarray:
        """With a penalty, return a constant column and a first-order random walk (Fourier terms if periodic)."""
        if not self.is_penalized:
            return super().compute_test_root()
        abscissae = self.compute_locations()
        step_index = np.arange(1, len(abscissae))
        if self.is_periodic:
            frequency = (step_index + 1) // 2
            phase = np.pi / 2 * (step_index % 2 == 0)
            walk = np.cos(2 * np.pi * np.outer(abscissae, frequency) - phase) / frequency
        else:
            walk = (np.arange(len(abscissae))[:, None] >= step_index) * np.sqrt(np.diff(abscissae))
        return np.column_stack([np.full(len(abscissae), TEST_ROOT_LEVEL), walk - walk.mean(axis=0)])
