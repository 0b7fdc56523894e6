"""Each group's deviation from a population curve: a level, a trend and a shape, with a pooled scale for each.

The shape is a sum of the first eigenfunctions of the cubic smoothing spline's penalty (Demmler and Reinsch 1975), or
of sines and cosines if it is periodic, with the decreasing sds that this penalty gives them.
"""

from dataclasses import dataclass, field, replace

import jax
import numpy as np

from jaxvcm.core.arrays import get_namespace
from jaxvcm.core.component_scales import ComponentScales
from jaxvcm.core.links import Link
from jaxvcm.core.priors import Prior
from jaxvcm.design.term_bases.base import BasisColumns, CoefficientSubset, Modifier
from jaxvcm.design.term_bases.groups import NEW_GROUP, GroupBasis
from jaxvcm.design.term_bases.warped import interpolate_linearly
from jaxvcm.errors import DataError
from jaxvcm.options import Extrapolation


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class GroupCurveBasis(GroupBasis):
    """`function_count` blocks of `group_count` coefficients. As a function of the group alone, it is the level.

    The functions' argument runs from 0 to 1, and is linear between the values `positions` at `knots`.
    """

    function_count: int = field(metadata={"static": True})
    knots: tuple[float, ...]
    positions: tuple[float, ...]
    has_period: bool = field(metadata={"static": True})
    kind = "group curves"

    def __post_init__(self) -> None:
        if not isinstance(self.knots, tuple):  # the leaves of a pytree may be traced
            return
        if self.function_count < 2 or len(self.knots) != len(self.positions) or not np.all(np.diff(self.knots) > 0):
            raise DataError(f"Curves of groups need two functions and a position for each increasing knot; got {self}.")

    @property
    def nonzero_count(self) -> int:
        return self.function_count

    def _evaluate_functions(self, along: np.ndarray, extrapolate: Extrapolation) -> list[np.ndarray]:
        """The level and the trend each have a root mean square near 1, and so does the sum of the others."""
        xp = get_namespace(along, self.knots[0])
        position = interpolate_linearly(along, xp.array(self.knots), xp.array(self.positions))
        if self.has_period:
            order = np.arange(1, self.function_count)[:, None]
            frequency = (order + 1) // 2
            shapes = np.sqrt(2) * xp.cos(2 * np.pi * frequency * position - np.pi / 2 * (order % 2 == 0))
            return [np.ones(len(along)), *_apply_spectrum(shapes, frequency)]
        clipped = xp.clip(position, 0, 1)
        order = np.arange(2, self.function_count)[:, None]
        frequency = np.pi * (order - 0.5)
        shapes = np.sqrt(2) * xp.cos(frequency * clipped + np.pi / 4)
        shapes += xp.exp(-frequency * clipped) + (-1) ** order * xp.exp(-frequency * (1 - clipped))
        trend = np.sqrt(12) * ((position if extrapolate == "linear" else clipped) - 0.5)
        return [np.ones(len(along)), trend, *_apply_spectrum(shapes, frequency)]

    def evaluate_rows(self, z: np.ndarray, along: np.ndarray | None, extrapolate: Extrapolation) -> BasisColumns:
        assert along is not None
        indices = [get_namespace(z).maximum(z, 0) + index * self.group_count for index in range(self.function_count)]
        return indices, [values * (z != NEW_GROUP) for values in self._evaluate_functions(along, extrapolate)]

    def get_scale_suffixes(self) -> list[str]:
        suffixes = ["scale"] if self.has_period else ["scale", "trend_scale"]
        return suffixes + ["shape_scale" for _ in range(len(suffixes), self.function_count)]

    def build_prior(self, name: str, outcome_scale: float, covariate_rms: float, link: Link) -> Prior:
        prior = super().build_prior(name, outcome_scale, covariate_rms, link)
        suffixes = tuple(dict.fromkeys(self.get_scale_suffixes()))
        suffix_index = np.repeat(list(map(suffixes.index, self.get_scale_suffixes())), self.group_count)
        return replace(prior, scale_model=ComponentScales(prior.scale_model.scale_prior, suffix_index, suffixes))

    def compute_test_root(self) -> np.ndarray:
        """The level, trend and shape have equal root mean squares, so decreasing sds are needed to rank them."""
        sd = 1 / np.arange(1, self.function_count + 1)
        return np.diag(self.compute_units() * np.repeat(sd, self.group_count))

    def get_reported_subsets(self, modifier: Modifier) -> list[CoefficientSubset]:
        suffixes = ["group"] if self.has_period else ["group", "trend"]
        suffixes += [f"shape{index + 1}" for index in range(self.function_count - len(suffixes))]
        return [
            CoefficientSubset(
                suffix, slice(index * self.group_count, (index + 1) * self.group_count), [*modifier.levels]
            )
            for index, suffix in enumerate(suffixes)
        ]

    def describe(self) -> str:
        return f"curves of {self.function_count} coefficients for {super().describe()}"


def _apply_spectrum(shapes: np.ndarray, frequency: np.ndarray) -> np.ndarray:
    sd = frequency**-2.0
    return shapes * sd / (np.linalg.norm(sd) or 1.0)
