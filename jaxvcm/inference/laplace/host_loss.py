"""The marginal likelihood and its analytic gradient in NumPy, for a grouping factor crossed with another large one.

With standardized innovations e, the derivative in a log prior sd is e^2 - edf, and that in the log of the noise
variance is (RSS / variance - n + sum of edf) / 2. This takes a third of the products of automatic differentiation.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jaxvcm.core.arrays import Array, Values
from jaxvcm.core.priors import ModelPrior, PriorMoments
from jaxvcm.inference.hyperparameters import HyperparameterTransform
from jaxvcm.inference.laplace.quadratic import MIN_PRIOR_SD, Quadratic, condition
from jaxvcm.runtime.xla import jit_with_options

MIN_HOST_OPERATIONS = 2e8  # of the Schur complement

type LossAndGradient = tuple[tuple[Array, tuple[Values, PriorMoments]], Array]


def prefers_host(quadratic: Quadratic, prior: ModelPrior) -> bool:
    is_independent = not (prior.correlated_blocks or prior.has_non_gaussian_priors)
    return is_independent and quadratic.gram.cross.size * len(quadratic.gram.dense) >= MIN_HOST_OPERATIONS


@jit_with_options
def _pull_back_slopes(
    position: Array, transform: HyperparameterTransform, prior: ModelPrior, sd_slopes: Array, sigma_slope: Array
) -> tuple[tuple[Array, Values, PriorMoments], Array]:
    """Return the log prior, the values and the moments, and the gradient given the slopes in the log sds."""

    def compute_linear_objective(position: Array) -> tuple[Array, tuple[Array, Values, PriorMoments]]:
        values, log_prior = transform.constrain(position)
        moments = prior.compute_moments(values)
        objective = log_prior + sd_slopes @ jnp.log(jnp.maximum(moments.sd, MIN_PRIOR_SD))
        return objective + sigma_slope * jnp.log(values.get("sigma", 1.0)), (log_prior, values, moments)

    gradient, outputs = jax.grad(compute_linear_objective, has_aux=True)(position)
    return outputs, gradient


class HostLoss:
    """It keeps the last result, since callers often evaluate a point twice."""

    def __init__(self, transform: HyperparameterTransform, quadratic: Quadratic, prior: ModelPrior):
        self._transform, self._prior = jax.device_put((transform, prior))
        self._quadratic = quadratic
        self._last_result: dict[bytes, LossAndGradient] = {}

    def evaluate(self, position: np.ndarray) -> LossAndGradient:
        key = position.tobytes()
        if key not in self._last_result:
            self._last_result = {key: self._compute_loss_and_gradient(position)}
        return self._last_result[key]

    def _compute_loss_and_gradient(self, position: np.ndarray) -> LossAndGradient:
        quadratic = self._quadratic
        pull_back = partial(_pull_back_slopes, position, self._transform, self._prior)
        no_slopes = np.zeros(len(quadratic.score))
        log_prior, values, moments = jax.device_get(pull_back(no_slopes, 0.0)[0])
        with np.errstate(all="ignore"):  # a line search can try values that overflow
            ratio = float(quadratic.compute_variance_ratio(values))
            try:
                conditional = condition(quadratic, moments, ratio)
            except np.linalg.LinAlgError:
                return (np.nan, (values, moments)), position
            rss = quadratic.compute_scaled_rss(conditional.shift) / ratio
            variance_term = quadratic.total_weight * np.log(ratio) + rss - quadratic.scaled_rss
            loss = variance_term / 2 - conditional.compute_log_prior(conditional.free_shift) - log_prior
            edf = conditional.mask(conditional.compute_edf())
            sd_slopes = ((conditional.free_shift - conditional.prior_mean_offset) / conditional.sd) ** 2 - edf
        sigma_slope = float(rss - quadratic.total_weight + edf.sum())
        gradient = pull_back(sd_slopes, sigma_slope)[1]
        return (loss, (values, moments)), -np.asarray(gradient)
