"""A scale model with a learned scale for each of several sets of a block's innovations."""

from typing import Self

import numpyro.distributions as dist

from jaxvcm.core.arrays import Array, Values, get_namespace, pytree, static
from jaxvcm.core.scale_models import LearnedScale


@pytree
class ComponentScales(LearnedScale):
    """Innovation i has the scale `<name>.<suffixes[suffix_index[i]]>`. Each has the prior `scale_prior`."""

    scale_prior: dist.Distribution
    suffix_index: Array
    suffixes: tuple[str, ...] = static()
    inverse_bound = None
    loadings = None

    def get_hyperpriors(self, name: str) -> dict[str, dist.Distribution]:
        return {f"{name}.{suffix}": self.scale_prior for suffix in self.suffixes}

    def get_initial_values(self, name: str, scale: float) -> Values:
        return dict.fromkeys(self.get_hyperpriors(name), scale)

    def compute_unbounded_multiplier(self, name: str, learned: Array, hyperparameters: Values) -> Array:
        scales = [hyperparameters[site] for site in self.get_hyperpriors(name)]
        return get_namespace(scales, self.suffix_index).stack(scales)[self.suffix_index]

    def replace_for_reml(self, flat_prior: dist.Distribution) -> Self:
        return self.replace_scale_prior(flat_prior)
