"""Independent copies of a block's prior that share its learned scales."""

from dataclasses import replace
from typing import Self

import numpy as np
import numpyro.distributions as dist

from jaxvcm.core.arrays import Array, Values, get_namespace, pad_array, pytree
from jaxvcm.core.priors import Prior
from jaxvcm.core.scale_models import ScaleModel


@pytree
class RepeatedScale(ScaleModel):
    """Innovation i has the multiplier of innovation `source_index[i]` under `inner`, whose mask is `inner_learned`."""

    inner: ScaleModel
    inner_learned: Array
    source_index: Array

    @property
    def scale_prior(self) -> dist.Distribution | None:  # type: ignore[override]
        return self.inner.scale_prior

    @property
    def loadings(self) -> Array:
        return None if self.inner.loadings is None else self.inner.loadings[self.source_index]

    @property
    def is_spectral(self) -> bool:  # type: ignore[override]
        return self.inner.is_spectral

    def get_hyperpriors(self, name: str) -> dict[str, dist.Distribution]:
        return self.inner.get_hyperpriors(name)

    def get_initial_values(self, name: str, scale: float) -> Values:
        return self.inner.get_initial_values(name, scale)

    def compute_multiplier(self, name: str, learned: Array, hyperparameters: Values) -> Array:
        multiplier = self.inner.compute_multiplier(name, self.inner_learned, hyperparameters)
        return get_namespace(multiplier, self.source_index).append(multiplier, 1.0)[self.source_index]

    def get_penalized_mask(self, learned: Array) -> Array:
        return np.append(self.inner.get_penalized_mask(self.inner_learned), False)[self.source_index]

    def replace_scale_prior(self, scale_prior: dist.Distribution) -> Self:
        return replace(self, inner=self.inner.replace_scale_prior(scale_prior))

    def replace_for_reml(self, flat_prior: dist.Distribution) -> Self:
        return replace(self, inner=self.inner.replace_for_reml(flat_prior))

    def pad(self, largest: Self) -> Self:
        """A padded innovation has the index -1, and so the multiplier 1."""
        return replace(
            self,
            inner=self.inner.pad(largest.inner),
            inner_learned=pad_array(self.inner_learned, largest.inner_learned.shape),
            source_index=pad_array(self.source_index, largest.source_index.shape, -1),
        )


def repeat_prior(block: Prior, loc_multipliers: np.ndarray) -> Prior:
    """Return a copy of the Gaussian `block` for each of `loc_multipliers`, by which that copy's mean is multiplied."""
    copy_count = len(loc_multipliers)
    if copy_count == 1:
        return block
    source_index = np.tile(np.arange(len(block.scale)), copy_count)
    scale_model = block.scale_model
    if scale_model.get_hyperpriors(block.name):
        scale_model = RepeatedScale(scale_model, block.learned, source_index)
    is_diagonal = np.ndim(block.transform) == 1
    return replace(
        block,
        transform=block.transform[source_index] if is_diagonal else np.kron(np.eye(copy_count), block.transform),
        loc=np.kron(loc_multipliers, block.loc),
        scale=block.scale[source_index],
        learned=block.learned[source_index],
        scale_model=scale_model,
        constrained=None if block.constrained is None else block.constrained[source_index],
    )
