"""A surrogate for a likelihood with no learned scales: NUTS reads a small subsample, and the correction more rows."""

from jaxvcm.core.arrays import Array, pytree
from jaxvcm.inference.hyperparameters import HyperparameterTransform
from jaxvcm.inference.likelihood import Likelihood
from jaxvcm.inference.targets.base import Draw, SurrogateTarget
from jaxvcm.inference.targets.joint import JointTarget


@pytree
class SubsampledTarget(SurrogateTarget[Array]):
    """`surrogate` has the small subsample's likelihood, and `likelihood` is that of the posterior."""

    surrogate: JointTarget
    likelihood: Likelihood

    @property
    def transform(self) -> HyperparameterTransform:  # type: ignore[override]
        return self.surrogate.transform

    @property
    def dimension(self) -> int:
        return self.surrogate.dimension

    @property
    def is_small(self) -> bool:
        return self.surrogate.is_small

    def compute_potential(self, position: Array) -> Array:
        return self.surrogate.compute_potential(position)

    def condition(self, position: Array, potential: Array) -> Array:
        return position

    def propose(self, conditional: Array, noise: Array) -> tuple[Draw, Array]:
        hyperparameters, deviation = draw = self.surrogate.decode(conditional, noise)
        surrogate_value = self.surrogate.likelihood.log_prob(deviation, hyperparameters)
        return draw, self.likelihood.log_prob(deviation, hyperparameters) - surrogate_value
