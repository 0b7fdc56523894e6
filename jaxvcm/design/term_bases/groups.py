"""The indicator basis along a categorical modifier, with the random-effect prior b_g ~ Normal(0, scale)."""

from dataclasses import dataclass, field

import jax
import numpy as np
import numpyro.distributions as dist

from jaxvcm.core.arrays import get_namespace
from jaxvcm.core.links import Link
from jaxvcm.core.priors import Prior
from jaxvcm.core.scale_models import GlobalScale
from jaxvcm.design.term_bases.base import DEFAULT_GRID_SIZE, BasisColumns, CoefficientSubset, Modifier, TermBasis
from jaxvcm.options import Extrapolation

NEW_GROUP = -1  # The level index of a group that is absent from the training rows.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class GroupBasis(TermBasis):
    """A partially pooled coefficient for each level. The modifier's values are level indices, or `NEW_GROUP`."""

    group_count: int = field(metadata={"static": True})
    kind = "groups"
    smooth = "pooled"
    edges = ()
    is_numeric = False

    @property
    def coefficient_count(self) -> int:
        return self.group_count * self.nonzero_count

    @property
    def bin_count(self) -> int:
        return self.group_count

    @property
    def nonzero_count(self) -> int:
        return 1

    def evaluate(self, z: np.ndarray, extrapolate: Extrapolation = "error") -> BasisColumns:
        return [get_namespace(z).maximum(z, 0)], [(z != NEW_GROUP).astype(float)]

    def find_bin_index(self, z: np.ndarray) -> np.ndarray:
        return z

    def validate_range(self, z: np.ndarray, modifier: Modifier, remedy: str) -> None:
        """Accept all values: levels are validated when they are encoded."""

    def build_prior(self, name: str, outcome_scale: float, covariate_rms: float, link: Link) -> Prior:
        unit = outcome_scale / covariate_rms
        return Prior(
            transform=np.full(self.coefficient_count, unit),
            loc=np.zeros(self.coefficient_count),
            scale=np.full(self.coefficient_count, 1 / unit),
            learned=np.ones(self.coefficient_count, bool),
            name=name,
            scale_model=GlobalScale(dist.HalfCauchy(unit, validate_args=False)),
        )

    def build_grid(self, point_count: int = DEFAULT_GRID_SIZE) -> np.ndarray:
        return np.arange(self.group_count)

    def build_band_grid(self) -> np.ndarray:
        return self.build_grid()

    def get_reported_subsets(self, modifier: Modifier) -> list[CoefficientSubset]:
        return [CoefficientSubset("group", slice(None), list(modifier.levels))]

    def describe(self) -> str:
        return f"{self.group_count:,} partially pooled groups"
