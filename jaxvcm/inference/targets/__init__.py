"""The forms of the posterior that the samplers run on. In each it is close to a standard normal."""

from jaxvcm.core.families import ResponseFamily
from jaxvcm.core.priors import ModelPrior
from jaxvcm.inference.targets.base import ExactTarget, PreparedTarget, SurrogateTarget, Target
from jaxvcm.inference.targets.collapsed import CollapsedTarget
from jaxvcm.inference.targets.joint import JointTarget
from jaxvcm.inference.targets.spectral import SpectralTarget

__all__ = ["ExactTarget", "PreparedTarget", "SurrogateTarget", "Target", "select_target_type"]


def select_target_type(family: ResponseFamily, prior: ModelPrior) -> type[ExactTarget]:
    if not family.is_quadratic:
        return JointTarget
    return CollapsedTarget if prior.get_hyperpriors() or prior.block_diagonal_term_count else SpectralTarget
