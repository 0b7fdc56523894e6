"""Bases along two modifiers: a plane in each cell, and tensor products of splines.

Points have shape `(points, 2)`. Cells and tensor-product coefficients are in row-major order: the second modifier
varies fastest.
"""

from abc import abstractmethod
from dataclasses import dataclass, field, replace
from itertools import product

import jax
import numpy as np

from jaxvcm.core.bases import DEGREES
from jaxvcm.core.links import Link
from jaxvcm.core.priors import Prior
from jaxvcm.core.surface_smoothing import (
    LINEAR_FREQUENCY,
    Modes,
    build_modes,
    build_surface_prior,
    compute_power_law,
    multiply_modes,
)
from jaxvcm.design.data.frames import Label
from jaxvcm.design.term_bases.base import BasisColumns, CoefficientSubset, Modifier, TermBasis
from jaxvcm.design.term_bases.binned import TEST_ROOT_LEVEL, SplineBasis
from jaxvcm.options import Extrapolation

GRID_SIDE = 40
BAND_GRID_SIDE = 36
PLANE_COEFFICIENT_COUNT = 3


def build_product_grid(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return every pair of values along the last axes, in shape `(..., len(first) * len(second), 2)`."""
    pairs = np.stack(np.broadcast_arrays(first[..., :, None], second[..., None, :]), axis=-1)
    return pairs.reshape(*pairs.shape[:-3], -1, 2)


@dataclass(frozen=True)
class SurfaceBasis(TermBasis):
    """`first` and `second` are the bases along the modifiers that are named in `modifier_names`."""

    first: TermBasis
    second: TermBasis
    modifier_names: tuple[str, ...] = field(metadata={"static": True})
    edges = ()
    is_numeric = True

    @property
    def margins(self) -> tuple[TermBasis, ...]:
        return self.first, self.second

    @property
    def kind(self) -> str:  # type: ignore[override]
        return " x ".join(dict.fromkeys(margin.kind for margin in self.margins))

    @property
    def smooth(self) -> str:  # type: ignore[override]
        return self.first.smooth

    @property
    def bin_count(self) -> int:
        return self.first.bin_count * self.second.bin_count

    @property
    def is_continuous(self) -> bool:
        return self.first.is_continuous and self.second.is_continuous

    @property
    def has_unpenalized_trend(self) -> bool:
        return not self.is_penalized

    @property
    def can_be_linear(self) -> bool:
        return self.first.can_be_linear or self.second.can_be_linear

    @abstractmethod
    def embed_margin(self, axis: int) -> np.ndarray: ...

    def to_pytree(self) -> TermBasis:
        return replace(self, first=self.first.to_pytree(), second=self.second.to_pytree())

    def find_bin_index(self, z: np.ndarray) -> np.ndarray:
        return self.first.find_bin_index(z[:, 0]) * self.second.bin_count + self.second.find_bin_index(z[:, 1])

    def validate_range(self, z: np.ndarray, modifier: Modifier, remedy: str) -> None:
        for margin, values, component in zip(self.margins, z.T, modifier.components):
            margin.validate_range(values, component, remedy)

    def build_grid(self, point_count: int = GRID_SIDE) -> np.ndarray:
        """`point_count` is for each direction."""
        return build_product_grid(*(margin.build_grid(point_count) for margin in self.margins))

    def build_band_grid(self) -> np.ndarray:
        sides = (margin.build_bin_grid(max(2, BAND_GRID_SIDE // margin.bin_count)).ravel() for margin in self.margins)
        return build_product_grid(*sides)

    def build_bin_points(self, fractions: np.ndarray) -> np.ndarray:
        first, second = (margin.build_bin_points(fractions) for margin in self.margins)
        return build_product_grid(first[:, None], second[None]).reshape(self.bin_count, -1, 2)

    def compute_linear_directions(self) -> np.ndarray:
        axes = [axis for axis, margin in enumerate(self.margins) if margin.can_be_linear]
        return np.array([self.embed_margin(axis) @ self.margins[axis].compute_linear_direction() for axis in axes])

    def format_bin(self, modifier: Modifier, bin_index: int) -> str:
        indices = divmod(bin_index, self.second.bin_count)
        intervals = (
            f"{component.name} {' to '.join(map(component.format_value, margin.edges[index : index + 2]))}"
            for margin, component, index in zip(self.margins, modifier.components, indices)
        )
        return f"cell {indices[0] + 1},{indices[1] + 1} ({', '.join(intervals)})"

    def describe(self) -> str:
        note = " spaced to follow the rows" if any(margin.get_positions() for margin in self.margins) else ""
        return f"basis {self.kind}, smooth {self.smooth}, {self.first.bin_count} x {self.second.bin_count} cells{note}"


@jax.tree_util.register_dataclass
class PlaneBasis(SurfaceBasis):
    """An unpenalized plane in each cell, whose coefficients are the level at its midpoint and the two slopes."""

    @property
    def coefficient_count(self) -> int:
        return PLANE_COEFFICIENT_COUNT * self.bin_count

    @property
    def nonzero_count(self) -> int:
        return PLANE_COEFFICIENT_COUNT

    def evaluate(self, z: np.ndarray, extrapolate: Extrapolation = "error") -> BasisColumns:
        weights = [margin.evaluate(values, extrapolate)[1] for margin, values in zip(self.margins, z.T)]
        start = PLANE_COEFFICIENT_COUNT * self.find_bin_index(z)
        return [start, start + 1, start + 2], [np.ones(len(z)), weights[0][1], weights[1][1]]

    def embed_margin(self, axis: int) -> np.ndarray:
        cell_index = np.arange(self.bin_count)
        bin_index = np.divmod(cell_index, self.second.bin_count)[axis]
        matrix = np.zeros((self.bin_count, PLANE_COEFFICIENT_COUNT, self.margins[axis].coefficient_count))
        matrix[cell_index, 0, 2 * bin_index] = matrix[cell_index, 1 + axis, 2 * bin_index + 1] = 1
        return matrix.reshape(self.coefficient_count, -1)

    def compute_constant_direction(self) -> np.ndarray:
        return np.tile([1.0, 0.0, 0.0], self.bin_count)

    def compute_units(self) -> np.ndarray:
        slope_units = build_product_grid(*(margin.compute_units()[1::2] for margin in self.margins))
        return np.column_stack([np.ones(self.bin_count), slope_units]).ravel()

    def get_reported_subsets(self, modifier: Modifier) -> list[CoefficientSubset]:
        labels = _build_labels(self.first.bin_count, self.second.bin_count)
        suffixes = ["level", *(f"slope_{name}" for name in self.modifier_names)]
        return [
            CoefficientSubset(suffix, slice(start, None, PLANE_COEFFICIENT_COUNT), labels)
            for start, suffix in enumerate(suffixes)
        ]

    def get_prior_indices(self) -> dict[str, np.ndarray]:
        index = np.arange(self.coefficient_count).reshape(self.bin_count, -1)
        return {"level": index[:, 0], "slope": index[:, 1:].ravel()}


@jax.tree_util.register_dataclass
class TensorProductBasis(SurfaceBasis):
    """The products of two sets of B-splines."""

    first: SplineBasis
    second: SplineBasis

    @property
    def coefficient_count(self) -> int:
        return self.first.coefficient_count * self.second.coefficient_count

    @property
    def nonzero_count(self) -> int:
        return self.first.nonzero_count * self.second.nonzero_count

    def evaluate(self, z: np.ndarray, extrapolate: Extrapolation = "error") -> BasisColumns:
        first_indices, first_weights = self.first.evaluate(z[:, 0], extrapolate)
        second_indices, second_weights = self.second.evaluate(z[:, 1], extrapolate)
        starts = [(index * self.second.coefficient_count).astype(np.int32) for index in first_indices]
        offsets = [index.astype(np.int32) for index in second_indices]
        return (
            [start + offset for start, offset in product(starts, offsets)],
            [left * right for left, right in product(first_weights, second_weights)],
        )

    def embed_margin(self, axis: int) -> np.ndarray:
        index = np.divmod(np.arange(self.coefficient_count), self.second.coefficient_count)[axis]
        return np.eye(self.margins[axis].coefficient_count)[index]

    def get_reported_subsets(self, modifier: Modifier) -> list[CoefficientSubset]:
        labels = _build_labels(self.first.coefficient_count, self.second.coefficient_count)
        return [CoefficientSubset("level" if self.nonzero_count == 1 else "spline", slice(None), labels)]

    def build_prior(self, name: str, outcome_scale: float, covariate_rms: float, link: Link) -> Prior:
        if not self.is_penalized:
            return super().build_prior(name, outcome_scale, covariate_rms, link)
        unit = outcome_scale / covariate_rms
        return build_surface_prior(self._build_modes(), self.smooth, unit, name, self.modifier_names)

    def compute_test_root(self) -> np.ndarray:
        """With a penalty, return a constant column and a first-order random walk."""
        if not self.is_penalized:
            return super().compute_test_root()
        vectors, frequencies = self._build_modes()
        return np.column_stack([np.full(len(vectors), TEST_ROOT_LEVEL), vectors * compute_power_law(frequencies, 1)])

    def _build_modes(self) -> Modes:
        return multiply_modes(_build_margin_modes(self.first), _build_margin_modes(self.second))


def _build_margin_modes(margin: SplineBasis) -> Modes:
    """The narrow bins around a gap add no modes. A warped margin has one more, which is a line in the modifier."""
    gap_coefficient_count = len(margin.get_gap_bins()) * count_bins_per_gap(margin.kind)
    mode_count = max(margin.coefficient_count - gap_coefficient_count, min(margin.coefficient_count, 3))
    modes = build_modes(margin.compute_locations(), mode_count, margin.is_periodic)
    if not margin.get_positions():
        return modes
    line = margin.compute_linear_direction()
    vectors = np.column_stack([modes.vectors, (line - line.mean()) / line.std()])
    return Modes(vectors, np.append(modes.frequencies, LINEAR_FREQUENCY))


def count_bins_per_gap(kind: str) -> int:
    """Return the number of narrow bins that `compute_warped_edges` puts around a gap."""
    return 2 * max(DEGREES[kind] - 1, 0)


def _build_labels(first_count: int, second_count: int) -> list[Label]:
    return [f"{row + 1},{column + 1}" for row, column in np.ndindex(first_count, second_count)]
