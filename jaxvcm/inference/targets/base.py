"""The interface of a sampling target: a potential energy U(x) = -log p(x), and a map from x to the parameters."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from jaxvcm.core.arrays import Array, Values
from jaxvcm.core.priors import ModelPrior
from jaxvcm.core.problem import Problem
from jaxvcm.inference.hyperparameters import HyperparameterTransform
from jaxvcm.inference.laplace import reml
from jaxvcm.inference.laplace.state import LaplaceState
from jaxvcm.runtime.backend import Backend

type Draw = tuple[Values, Array]  # the hyperparameters, and the coefficients' deviation from the center


class Target(ABC):
    """A subclass is a pytree. The first `len(transform)` entries of a position are the hyperparameters."""

    transform: HyperparameterTransform

    thinning: ClassVar[int] = 1

    @property
    def is_small(self) -> bool:
        """Whether dispatching the potential's operations costs more than computing them. None may call LAPACK."""
        return False

    @property
    def dimension(self) -> int:
        return len(self.transform)

    @property
    def row_count(self) -> int:
        """The number of rows that `compute_potential` reads."""
        return 0

    @property
    def noise_size(self) -> int:
        """The number of standard normal variables that a draw needs besides the position."""
        return 0

    @abstractmethod
    def compute_potential(self, position: Array) -> Array: ...


class ExactTarget(Target):
    """A target whose potential is the posterior's."""

    needs_padded_innovations: ClassVar[bool] = True
    cpu_padding_slack: ClassVar[int] = 64  # innovations whose cost is about that of one compilation

    @classmethod
    @abstractmethod
    def prepare(
        cls, problem: Problem, state: LaplaceState, group_priors: Sequence[ModelPrior], backend: Backend
    ) -> PreparedTarget:
        """Build the target about `state`, in the shape that it shares with the models of `group_priors`."""

    @abstractmethod
    def decode(self, position: Array, noise: Array) -> Draw: ...


class SurrogateTarget[Conditional](Target):
    """A target whose potential is a cheap approximation. Each draw is a proposal for a Metropolis-Hastings step."""

    # For each that a chain stays under during warmup, it makes one more draw between two transitions.
    max_rejection_rates: ClassVar[tuple[float, ...]] = ()

    @property
    def has_small_potential(self) -> bool:
        """Whether `is_small` holds for `compute_potential`, though it may not for the proposals."""
        return False

    @abstractmethod
    def condition(self, position: Array, potential: Array) -> Conditional:
        """Return what all proposals at `position` share. `potential` is the value of `compute_potential` there."""

    @abstractmethod
    def propose(self, conditional: Conditional, noise: Array) -> tuple[Draw, Array]:
        """Return a draw, and the log ratio of its posterior density to its density under the surrogate."""


@dataclass(frozen=True, eq=False, kw_only=True)
class PreparedTarget:
    """A target and its host-side decoder. `center` has shape `(coefficients,)`, unpadded, in float64."""

    target: Target
    center: np.ndarray
    unpadded_index: np.ndarray | slice

    def compute_coefficients(
        self, hyperparameters: Values, deviations: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Return shape `(chains, draws, coefficients)`, from the draws with those leading axes."""
        return self.center + deviations[..., self.unpadded_index]


def build_whitened_transform(prior: ModelPrior, state: LaplaceState) -> HyperparameterTransform:
    transform = reml.build_marginal_transform(
        state.quadratic, prior, state.hyperparameters, state.parameters.posterior_sd
    )
    return reml.whiten_hyperparameters(state.quadratic, prior, transform)
