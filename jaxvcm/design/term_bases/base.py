"""The interface of a term's basis."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple, Protocol

import jax
import numpy as np

from jaxvcm.core.bases import CONTINUOUS_KINDS
from jaxvcm.core.links import Link
from jaxvcm.core.priors import Prior
from jaxvcm.core.smoothing import DIFFERENCE_ORDERS
from jaxvcm.design.data.frames import Label
from jaxvcm.options import Extrapolation

DEFAULT_GRID_SIZE = 200
BIN_GRID_INSET = 1e-4  # A fraction of the bin width; bins are open on the left.

# Coefficient indices and weights: `nonzero_count` arrays of each, of the shape of the modifier's values.
type BasisColumns = tuple[list[np.ndarray], list[np.ndarray]]


class Modifier(Protocol):
    """The part of a `Factor` that a basis needs for labels and messages."""

    @property
    def name(self) -> str: ...

    @property
    def levels(self) -> tuple[Label, ...]: ...

    @property
    def components(self) -> Sequence[Modifier]: ...

    def format_value(self, value: float, digit_count: int | None = None) -> str: ...


class CoefficientSubset(NamedTuple):
    """The `rows` of a term's block, printed as `<term>.<suffix>[<label>]`."""

    suffix: str
    rows: slice
    labels: list[Label]


class TermBasis(ABC):
    """An immutable basis, compared by value. `kind` and `smooth` are for display and storage, not for dispatch."""

    kind: str
    smooth: str
    edges: tuple[float, ...]  # Empty unless the basis is along one numeric modifier.
    is_numeric: ClassVar[bool]

    @property
    @abstractmethod
    def coefficient_count(self) -> int: ...

    @property
    @abstractmethod
    def bin_count(self) -> int:
        """The number of bins, or of groups."""

    @property
    @abstractmethod
    def nonzero_count(self) -> int:
        """The number of coefficients that one row uses."""

    @property
    def margins(self) -> tuple[TermBasis, ...]:
        """The one-dimensional basis along each modifier."""
        return (self,)

    @property
    def is_continuous(self) -> bool:
        """Whether the curve is continuous at the edges."""
        return self.kind in CONTINUOUS_KINDS

    @property
    def is_periodic(self) -> bool:
        return self.kind == "cyclic"

    @property
    def is_penalized(self) -> bool:
        """Whether the prior has a learned scale."""
        return self.smooth != "none"

    @property
    def is_smoothed(self) -> bool:
        """Whether the prior penalizes differences between adjacent coefficients."""
        return self.smooth in DIFFERENCE_ORDERS

    @property
    def has_unpenalized_trend(self) -> bool:
        return self.smooth in ("none", "rw2")

    @property
    def can_be_linear(self) -> bool:
        """Whether `compute_linear_directions` is defined."""
        return self.is_numeric and not self.is_periodic

    def get_positions(self) -> tuple[float, ...]:
        """Return the edges in the coordinate of the smoothing prior, or nothing if that is the modifier itself."""
        return ()

    def get_gap_bins(self) -> tuple[int, ...]:
        """Return the indices of the bins over which the curve is interpolated, because they hold no rows."""
        return ()

    @abstractmethod
    def evaluate(self, z: np.ndarray, extrapolate: Extrapolation = "error") -> BasisColumns:
        """Evaluate the basis at `z`. With `extrapolate="error"`, the caller has called `validate_range`."""

    def evaluate_rows(self, z: np.ndarray, along: np.ndarray | None, extrapolate: Extrapolation) -> BasisColumns:
        """Evaluate the basis for the design matrix. `along` is the argument of a curve for each group."""
        return self.evaluate(z, extrapolate)

    def to_pytree(self) -> TermBasis:
        """Return a copy whose edges are arrays, so that `evaluate_rows` can be traced in them and in its arguments."""
        return jax.tree.map(np.array, self, is_leaf=lambda node: isinstance(node, tuple))

    def get_scale_suffixes(self) -> list[str]:
        """Return, for each of a group's coefficients, the suffix of its scale's name."""
        return ["scale"]

    @abstractmethod
    def find_bin_index(self, z: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def validate_range(self, z: np.ndarray, modifier: Modifier, remedy: str) -> None:
        """Raise a `DataError` that ends with `remedy` if a value of `z` is outside the edges."""

    def build_prior(self, name: str, outcome_scale: float, covariate_rms: float, link: Link) -> Prior:
        """Return the default prior, before any centering constraint. A penalized basis overrides this."""
        return Prior(
            transform=np.diag(outcome_scale * (self.compute_units() / covariate_rms)),
            loc=np.zeros(self.coefficient_count),
            scale=np.full(self.coefficient_count, link.bin_prior_scale),
            learned=np.zeros(self.coefficient_count, bool),
            name=name,
        )

    @abstractmethod
    def build_grid(self, point_count: int = DEFAULT_GRID_SIZE) -> np.ndarray:
        """Return `point_count` values that are equally spaced in the prior's coordinate, or every level index."""

    @abstractmethod
    def build_band_grid(self) -> np.ndarray:
        """Return the values over which a simultaneous band is calibrated."""

    @abstractmethod
    def get_reported_subsets(self, modifier: Modifier) -> list[CoefficientSubset]: ...

    @abstractmethod
    def describe(self) -> str: ...

    def build_bin_grid(self, point_count: int) -> np.ndarray:
        """Return values of shape (bin_count, point_count), from just inside each left edge to the right edge."""
        return self.build_bin_points(np.linspace(BIN_GRID_INSET, 1, point_count))

    def build_bin_points(self, fractions: np.ndarray) -> np.ndarray:
        """Return the points at these `fractions` of each bin's width, in shape (bin_count, points per bin, ...)."""
        edges = np.array(self.edges)
        return edges[:-1, None] + np.diff(edges)[:, None] * fractions

    def format_bin(self, modifier: Modifier, bin_index: int) -> str:
        lower, upper = map(modifier.format_value, self.edges[bin_index : bin_index + 2])
        return f"bin {bin_index + 1} ({lower} to {upper})"

    def compute_constant_direction(self) -> np.ndarray:
        """Return the coefficients of f(z) = 1."""
        return np.ones(self.coefficient_count)

    def compute_linear_direction(self) -> np.ndarray:
        """Return the coefficients of f(z) = z - mean(edges). Requires `can_be_linear`."""
        raise NotImplementedError(f"The basis {self.kind!r} cannot represent a linear function.")

    def compute_linear_directions(self) -> np.ndarray:
        """Return the coefficients of a line in each modifier, of shape (lines, coefficient_count)."""
        return self.compute_linear_direction()[None]

    def embed_margin(self, axis: int) -> np.ndarray:
        """Return the matrix that maps the coefficients of `margins[axis]` to those of the same function."""
        return np.eye(self.coefficient_count)

    def compute_units(self) -> np.ndarray:
        """Return, for each coefficient, the value that changes f by about 1."""
        return np.ones(self.coefficient_count)

    def compute_test_root(self) -> np.ndarray:
        """Return a square root of the coefficients' covariance under the alternative hypothesis of a score test.

        It is for a covariate of unit root mean square: divide it by `Term.covariate_rms`.
        """
        return np.diag(self.compute_units())

    def get_prior_indices(self) -> dict[str, np.ndarray]:
        """Return the innovation indices for each suffix that `priors=` accepts, as in `"x.level"`."""
        return {} if self.is_penalized else {"level": np.arange(self.coefficient_count)}
