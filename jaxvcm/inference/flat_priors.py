"""The improper priors that turn the posterior mode into the (restricted) maximum-likelihood estimate."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from jaxvcm.core.arrays import Array, Values
from jaxvcm.core.group_correlations import SymmetricBeta
from jaxvcm.core.priors import ModelPrior
from jaxvcm.core.problem import Problem
from jaxvcm.core.scale_models import get_scale_site

FLAT_PRIOR_SD = 1e8  # negligible beside any data, yet it keeps the Hessian invertible under separation
SCALE_LOG_RADIUS = 10.0
SCALE_LOG_SLOPE = 0.005
FLAT_CORRELATION_CONCENTRATION = 0.002  # almost flat in atanh; it keeps a correlation at the boundary below 1


class SoftLogUniform(dist.Distribution):
    """Improper prior, uniform in log(value) within `half_width` of log(`center`), with a quadratic penalty outside.

    `log_slope` > 0 keeps the gradient nonzero as the value approaches 0, where the likelihood is flat.
    """

    support = dist.constraints.positive
    pytree_data_fields = ("center", "half_width", "log_slope")

    def __init__(self, center: Array, half_width: float, log_slope: float = 0.0):
        self.center = center
        self.half_width = half_width
        self.log_slope = log_slope
        super().__init__(validate_args=False)

    def log_prob(self, value: Array, intermediates: object = None) -> Array:
        distance = jnp.log(value / self.center)
        return self.log_slope * distance - jnp.log(value) - jnp.maximum(jnp.abs(distance) - self.half_width, 0) ** 2

    def is_at_boundary(self, value: Array) -> bool:
        """Whether `value` is within a factor e of the penalty, so that the likelihood does not determine it."""
        return bool(abs(np.log(value / self.center)) > self.half_width - 1)


def build_flat_prior(problem: Problem, unpenalized_mask: np.ndarray, initial_values: Values) -> ModelPrior:
    """Return the prior that is flat in the unpenalized innovations, the log scales and the family's parameters."""
    blocks = []
    for block, span in problem.prior.get_innovation_blocks():
        center = initial_values.get(get_scale_site(block.name), 1.0)
        scale_model = block.scale_model.replace_for_reml(SoftLogUniform(center, SCALE_LOG_RADIUS, SCALE_LOG_SLOPE))
        scale = np.where(unpenalized_mask[span], FLAT_PRIOR_SD, block.scale)
        blocks.append(replace(block, scale=scale, scale_model=scale_model))
    parameters = dict(problem.prior.parameters)
    for name, spec in problem.family.parameter_specs.items():
        if spec.log_search_radius is not None:
            extension = np.log(max(np.mean(problem.y), 1.0)) / 2 if spec.is_relative_to_count else 0.0
            center = initial_values[name] * np.exp(-extension)
            parameters[name] = SoftLogUniform(center, spec.log_search_radius + extension)
    correlated_blocks = tuple(
        replace(each, priors=dict.fromkeys(each.site_names, SymmetricBeta(FLAT_CORRELATION_CONCENTRATION)))
        for each in problem.prior.correlated_blocks
    )
    return replace(problem.prior, blocks=tuple(blocks), parameters=parameters, correlated_blocks=correlated_blocks)


def drop_constraints(prior: ModelPrior) -> ModelPrior:
    """Return the prior with no fixed innovations."""
    return replace(prior, blocks=tuple(replace(block, non_gaussian=None, constrained=None) for block in prior.blocks))
