"""The quantities whose effects are estimated for an outcome with classes: one probability, or one log odds."""

from dataclasses import dataclass
from itertools import product

import numpy as np

from jaxvcm.core.families.classes import ClassFamily
from jaxvcm.core.predictors import factorize_rows
from jaxvcm.posterior.marginals import get_quadrature_rule

NODE_COUNTS = {1: 25, 2: 9, 3: 5, 4: 3}  # in each dimension, by the number of predictors that have group effects


@dataclass(frozen=True)
class ClassResponse:
    """The probability of the class `index`, or with `is_log_odds` that log odds, as a function of the predictors."""

    family: ClassFamily
    index: int
    is_log_odds: bool

    def evaluate(self, eta: np.ndarray) -> np.ndarray:
        """`eta` has the predictors on its first axis."""
        values = self.family.compute_log_odds(eta) if self.is_log_odds else self.family.compute_probabilities(eta)
        return values[self.index]

    def compute_mean_and_slope(self, eta: np.ndarray, covariance: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """Return the expected value and gradient, if each row's predictors are normal with `covariance`."""
        if self.is_log_odds:
            return self.evaluate(eta), self.family.log_odds_matrix[self.index, :, None] * np.ones_like(eta)
        if covariance is None:
            return self.evaluate(eta), self.family.compute_probability_slopes(eta)[self.index]
        axes = factorize_rows(covariance)[: self.family.layout.copy_count]
        mean, slope = np.zeros(eta.shape[1:]), np.zeros(eta.shape)
        for node, weight in zip(*_build_cubature_rule(len(axes))):
            node_mean, node_slope = self.compute_mean_and_slope(eta + np.tensordot(node, axes, 1), None)
            mean += weight * node_mean
            slope += weight * node_slope
        return mean, slope


def _build_cubature_rule(dimension: int) -> tuple[np.ndarray, np.ndarray]:
    """Return nodes and weights for a standard normal: a Gauss-Hermite grid, or in many dimensions two on each axis."""
    if dimension not in NODE_COUNTS:
        nodes = np.sqrt(dimension) * np.vstack([np.eye(dimension), -np.eye(dimension)])
        return nodes, np.full(len(nodes), 1 / len(nodes))
    rule = zip(*get_quadrature_rule(NODE_COUNTS[dimension]))
    nodes, weights = np.array(list(product(rule, repeat=dimension))).transpose(2, 0, 1)
    return nodes, weights.prod(axis=1)
