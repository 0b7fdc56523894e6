"""Scales and family parameters as one unconstrained, roughly standardized vector x.

value = constrain(unconstrain(origin) + scale_matrix @ x), with NumPyro's bijector for each prior's support.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from scipy.linalg import block_diag

from jaxvcm.core.arrays import Array, Values, get_block_slices, pytree
from jaxvcm.runtime.xla import jit_with_options

MAX_MARGIN_FRACTION = 0.1  # of a bounded support's width


@pytree
class HyperparameterTransform:
    """Sites are ordered by name. `scale_matrix` has shape `(dimension, dimension)`."""

    priors: dict[str, dist.Distribution]
    origin: Values
    scale_matrix: Array

    def __len__(self) -> int:
        return self.scale_matrix.shape[-1]

    def get_site_slices(self) -> dict[str, slice]:
        names = sorted(self.priors)
        return dict(zip(names, get_block_slices([math.prod(self.priors[name].shape()) for name in names])))

    def constrain(self, position: Array) -> tuple[Values, Array]:
        """Return the values, and their log prior density on the unconstrained scale."""
        shift = jnp.sum(self.scale_matrix * position, axis=-1)
        values = {}
        log_density = 0.0
        for name, span in self.get_site_slices().items():
            prior = self.priors[name]
            bijector = dist.biject_to(prior.support)
            unconstrained = bijector.inv(self.origin[name]) + shift[span].reshape(prior.shape())
            values[name] = bijector(unconstrained)
            log_jacobian = jnp.sum(bijector.log_abs_det_jacobian(unconstrained, values[name]))
            log_density += prior.log_prob(values[name]) + log_jacobian
        return values, log_density

    def constrain_on_host(self, position: np.ndarray) -> Values:
        return jax.device_get(_constrain(self, position)) if len(self) else {}

    def compute_derivatives(self) -> Values:
        """Return d value / d x at the origin, for scalar sites with a diagonal `scale_matrix`."""
        return jax.device_get(_compute_derivatives(self)) if len(self) else {}

    def concatenate(self, other: HyperparameterTransform) -> HyperparameterTransform:
        """Return the transform of both sets of sites, with a block-diagonal `scale_matrix`."""
        size = len(self) + len(other)
        joint = HyperparameterTransform(self.priors | other.priors, self.origin | other.origin, np.zeros((size, size)))
        slices = joint.get_site_slices()
        order = [index for part in (self, other) for name in sorted(part.priors) for index in np.r_[slices[name]]]
        if order:
            blocks = [part.scale_matrix for part in (self, other) if len(part)]
            joint.scale_matrix[np.ix_(order, order)] = block_diag(*blocks)
        return joint


@jit_with_options
def _constrain(transform: HyperparameterTransform, position: Array) -> Values:
    return transform.constrain(position)[0]


@jit_with_options
def _compute_derivatives(transform: HyperparameterTransform) -> Values:
    origin = jnp.zeros(len(transform))
    return jax.jvp(lambda position: transform.constrain(position)[0], (origin,), (jnp.ones_like(origin),))[1]


def build_transform(
    priors: dict[str, dist.Distribution], values: Values, scales: Values | None = None
) -> HyperparameterTransform:
    """Return the transform with its origin at `values`. A site that is not in `scales` has scale 1."""
    diagonal = [np.broadcast_to((scales or {}).get(name, 1.0), priors[name].shape()).ravel() for name in sorted(priors)]
    origin = {name: np.asarray(values[name], dtype=float) for name in priors}
    return HyperparameterTransform(priors, origin, np.diag(np.concatenate([np.zeros(0), *diagonal])))


def get_bounds(prior: dist.Distribution) -> tuple[float, float]:
    support = getattr(prior.support, "base_constraint", prior.support)
    return float(getattr(support, "lower_bound", -np.inf)), float(getattr(support, "upper_bound", np.inf))


def clip_to_support(prior: dist.Distribution, value: Array, margin: Array) -> np.ndarray:
    """Return `value`, or the point `margin` inside the prior's support if `value` lies outside."""
    lower, upper = get_bounds(prior)
    margin = np.minimum(margin, MAX_MARGIN_FRACTION * (upper - lower))
    return np.where(value <= lower, lower + margin, np.where(value >= upper, upper - margin, value))
