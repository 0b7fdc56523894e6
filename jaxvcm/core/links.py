"""Link functions g, with mean = g^-1(eta). They are evaluated on the host, in NumPy."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from scipy.special import expit, logit

from jaxvcm.core.arrays import Array
from jaxvcm.options import LinkName

CONTINUITY_CORRECTION = 0.5  # events added to the total, so that an intercept is finite


@dataclass(frozen=True)
class Link(ABC):
    """`column_prior_scale` and `bin_prior_scale` are default prior sds, for one sd of the covariate.

    Their unit is the outcome's sd under the identity link, and one unit of the predictor otherwise.
    """

    name: ClassVar[LinkName]
    column_prior_scale: ClassVar[float] = 5.0
    bin_prior_scale: ClassVar[float] = 2.5
    unit_label: ClassVar[str] = ""
    ratio_label: ClassVar[str | None] = None
    is_identity: ClassVar[bool] = False
    is_probability: ClassVar[bool] = False

    @abstractmethod
    def inverse(self, eta: Array) -> Array: ...

    @abstractmethod
    def compute_inverse_derivative(self, mean: Array) -> Array:
        """Return d mean / d eta, as a function of the mean."""

    @abstractmethod
    def compute_intercept(self, y: np.ndarray, trials: Array, offset: Array, weights: Array) -> float:
        """Return an estimate of the intercept of the model that has only an intercept and `offset`."""


class IdentityLink(Link):
    name = "identity"
    column_prior_scale = 10.0
    bin_prior_scale = 10.0
    is_identity = True

    def inverse(self, eta: Array) -> Array:
        return eta

    def compute_inverse_derivative(self, mean: Array) -> Array:
        return np.ones_like(mean)

    def compute_intercept(self, y: np.ndarray, trials: Array, offset: Array, weights: Array) -> float:
        return _compute_mean(y - offset, weights)


class LogLink(Link):
    name = "log"
    unit_label = " (log scale)"
    ratio_label = "Rate"

    def inverse(self, eta: Array) -> Array:
        return np.exp(eta)

    def compute_inverse_derivative(self, mean: Array) -> Array:
        return mean

    def compute_intercept(self, y: np.ndarray, trials: Array, offset: Array, weights: Array) -> float:
        mean = _compute_mean(y, weights)
        if mean <= 0:
            mean = _compute_correction(y, weights)
        mean_offset = _compute_mean(offset, weights)
        mean_exposure = _compute_mean(np.exp(offset - mean_offset), weights)
        return float(np.log(mean / mean_exposure) - mean_offset)


class MeanLogLink(LogLink):
    """The log link of an outcome that is not a count."""

    ratio_label = "Mean"


@dataclass(frozen=True)
class ShiftedLogLink(LogLink):
    """The transformation log(y + shift) / log_base of an outcome. No family has it."""

    log_base: float
    shift: float

    def inverse(self, eta: Array) -> Array:
        return np.exp(self.log_base * eta) - self.shift

    def compute_inverse_derivative(self, mean: Array) -> Array:
        return self.log_base * (mean + self.shift)


class LogitLink(Link):
    name = "logit"
    unit_label = " (log odds)"
    ratio_label = "Odds"
    is_probability = True

    def inverse(self, eta: Array) -> Array:
        return expit(eta)

    def compute_inverse_derivative(self, mean: Array) -> Array:
        return mean * (1 - mean)

    def compute_intercept(self, y: np.ndarray, trials: Array, offset: Array, weights: Array) -> float:
        successes = _compute_mean(y, weights)
        failures = _compute_mean(trials, weights) - successes
        correction = _compute_correction(y, weights)
        return float(np.log((successes + correction) / (failures + correction)) - _compute_mean(offset, weights))


class ProportionLogitLink(LogitLink):
    """The logit link of a continuous proportion, which is not the probability of an event."""

    is_probability = False

    def compute_intercept(self, y: np.ndarray, trials: Array, offset: Array, weights: Array) -> float:
        return float(logit(_compute_mean(y, weights)) - _compute_mean(offset, weights))


LINKS: dict[str, Link] = {link.name: link for link in (IdentityLink(), LogLink(), LogitLink())}
IDENTITY_LINK = LINKS["identity"]


def _compute_mean(values: Array, weights: Array) -> float:
    if not np.ndim(values):
        return float(values)
    return float(np.average(values, weights=weights if np.ndim(weights) else None))


def _compute_correction(y: np.ndarray, weights: Array) -> float:
    return CONTINUITY_CORRECTION / float(np.sum(weights) if np.ndim(weights) else len(y))
