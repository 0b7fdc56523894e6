"""How the prior sd of a block's innovations depends on learned hyperparameters.

sd = scale * multiplier, where the multiplier is 1 (fixed), `<name>.scale` on the learned innovations (global), or
that times exp(loadings @ `<name>.local`) (adaptive: a global-local shrinkage prior). A learned multiplier m can be
bounded, as m / (1 + m * inverse_bound).
"""

from dataclasses import replace
from typing import Self

import numpy as np
import numpyro.distributions as dist

from jaxvcm.core.arrays import Array, Values, get_namespace, pad_array, pytree


def get_scale_site(name: str) -> str:
    return f"{name}.scale"


def get_local_site(name: str) -> str:
    return f"{name}.local"


def expand_distribution(distribution: dist.Distribution, shape: tuple[int, ...]) -> dist.Distribution:
    """Return independent copies of a scalar `distribution`, as one event of `shape`."""
    return distribution.expand(shape).to_event(len(shape))


class ScaleModel:
    """The interface, whose defaults learn nothing. `name` is the name of the block."""

    scale_prior: dist.Distribution | None
    loadings: Array
    is_spectral = False  # whether the innovations multiply functions that are orthogonal over evenly spread rows

    def get_hyperpriors(self, name: str) -> dict[str, dist.Distribution]:
        return {}

    def get_initial_values(self, name: str, scale: float) -> Values:
        return {}

    def compute_multiplier(self, name: str, learned: Array, hyperparameters: Values) -> Array:
        """Return the factor on each innovation's `scale`."""
        return 1.0

    def get_penalized_mask(self, learned: Array) -> Array:
        return learned

    def replace_scale_prior(self, scale_prior: dist.Distribution) -> Self:
        return self

    def replace_for_reml(self, flat_prior: dist.Distribution) -> Self:
        """Return the model under REML, where `flat_prior` stands for no prior on the scale."""
        return self

    def drop_first_innovation(self) -> Self:
        return self

    def can_pad_to(self, largest: Self) -> bool:
        """Return whether `pad` gives a valid model for a block with more innovations."""
        return False

    def pad(self, largest: Self) -> Self:
        """Return the model with the array shapes of `largest`."""
        return self


@pytree
class FixedScale(ScaleModel):
    scale_prior = None
    loadings = None

    def can_pad_to(self, largest: Self) -> bool:
        return True


class LearnedScale(ScaleModel):
    """`inverse_bound` has shape `(innovations,)` and is 0 where there is no bound, or is None."""

    scale_prior: dist.Distribution
    inverse_bound: Array

    def get_hyperpriors(self, name: str) -> dict[str, dist.Distribution]:
        return {get_scale_site(name): self.scale_prior}

    def get_initial_values(self, name: str, scale: float) -> Values:
        return {get_scale_site(name): scale}

    def compute_multiplier(self, name: str, learned: Array, hyperparameters: Values) -> Array:
        multiplier = self.compute_unbounded_multiplier(name, learned, hyperparameters)
        return multiplier if self.inverse_bound is None else multiplier / (1 + multiplier * self.inverse_bound)

    def compute_unbounded_multiplier(self, name: str, learned: Array, hyperparameters: Values) -> Array:
        return get_namespace(learned, hyperparameters).where(learned, hyperparameters[get_scale_site(name)], 1.0)

    def drop_first_innovation(self) -> Self:
        if self.inverse_bound is None:
            return self
        return replace(self, inverse_bound=self.inverse_bound[1:])  # type: ignore[type-var]

    def replace_scale_prior(self, scale_prior: dist.Distribution) -> Self:
        return replace(self, scale_prior=scale_prior)  # type: ignore[type-var]


@pytree
class GlobalScale(LearnedScale):
    scale_prior: dist.Distribution
    inverse_bound: Array = None
    loadings = None

    def replace_for_reml(self, flat_prior: dist.Distribution) -> Self:
        return self.replace_scale_prior(flat_prior)

    def can_pad_to(self, largest: Self) -> bool:
        return self.inverse_bound is None


@pytree
class AdaptiveScale(LearnedScale):
    """`loadings` has shape `(innovations, local scales)`. The hyperpriors define this prior, so REML keeps them."""

    scale_prior: dist.Distribution
    loadings: Array
    inverse_bound: Array = None

    def get_hyperpriors(self, name: str) -> dict[str, dist.Distribution]:
        log_half_cauchy = dist.SoftLaplace(0.0, 1.0, validate_args=False)
        local_prior = expand_distribution(log_half_cauchy, np.shape(self.loadings)[1:])
        return super().get_hyperpriors(name) | {get_local_site(name): local_prior}

    def get_initial_values(self, name: str, scale: float) -> Values:
        return super().get_initial_values(name, scale) | {get_local_site(name): np.zeros(self.loadings.shape[1])}

    def compute_unbounded_multiplier(self, name: str, learned: Array, hyperparameters: Values) -> Array:
        log_local = self.loadings @ hyperparameters[get_local_site(name)]
        global_multiplier = super().compute_unbounded_multiplier(name, learned, hyperparameters)
        return global_multiplier * get_namespace(log_local).exp(log_local)

    def get_penalized_mask(self, learned: Array) -> Array:
        return learned | self.loadings.any(axis=1)

    def drop_first_innovation(self) -> Self:
        return replace(super().drop_first_innovation(), loadings=self.loadings[1:])

    def can_pad_to(self, largest: Self) -> bool:
        return self.inverse_bound is None and self.loadings.shape[1] <= largest.loadings.shape[1]

    def pad(self, largest: Self) -> Self:
        return replace(self, loadings=pad_array(self.loadings, largest.loadings.shape))
