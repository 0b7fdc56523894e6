"""Correlation among the effects of one group, under the LKJ prior (Lewandowski, Kurowicka and Joe 2009).

The sites are the partial correlations of a C-vine: of effects i and j > i, given those before i. They are scalars that
vary independently, and under LKJ(c) each has a symmetric beta distribution with concentration c + (K - 2 - i) / 2.
"""

from dataclasses import replace
from itertools import combinations

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.special import gammaln

from jaxvcm.core.arrays import Array, Values, get_namespace, pytree, static


class SymmetricBeta(dist.Distribution):
    """The distribution on (-1, 1) whose density is proportional to (1 - x^2)^(concentration - 1)."""

    arg_constraints = {"concentration": dist.constraints.positive}  # noqa: RUF012
    support = dist.constraints.interval(-1.0, 1.0)
    pytree_data_fields = ("concentration",)

    def __init__(self, concentration: float):
        self.concentration = concentration
        super().__init__(validate_args=False)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        return 2 * jax.random.beta(key, self.concentration, self.concentration, sample_shape) - 1

    def log_prob(self, value: Array, intermediates: object = None) -> Array:
        log_normalizer = gammaln(self.concentration + 0.5) - gammaln(self.concentration) - np.log(np.pi) / 2
        return (self.concentration - 1) * (jnp.log1p(value) + jnp.log1p(-value)) + log_normalizer


@pytree
class GroupMatrix:
    """A `(K, K)` matrix on each group's entries of K consecutive blocks of `group_count` entries, from `start`."""

    matrix: Array
    start: int = static()
    group_count: int = static()

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + len(self.matrix) * self.group_count)

    def get_block_values(self, vector: Array) -> Array:
        """Return the K values of a `vector` that is constant within each block."""
        return vector[self.span][:: self.group_count]

    def multiply(self, vector: Array) -> Array:
        """Multiply along the last axis. The entries of other blocks are unchanged."""
        xp = get_namespace(self, vector)
        blocks = vector[..., self.span].reshape(*vector.shape[:-1], len(self.matrix), self.group_count)
        product = (self.matrix @ blocks).reshape(*vector.shape[:-1], -1)
        return xp.concatenate([vector[..., : self.start], product, vector[..., self.span.stop :]], axis=-1)


@pytree
class CorrelatedBlocks:
    """The blocks from `block_index`, which have an effect named `labels[k]` for each level of `group_name`.

    `priors` maps each of `site_names` to its prior.
    """

    priors: dict[str, dist.Distribution]
    block_index: int = static()
    labels: tuple[str, ...] = static()
    group_name: str = static()

    @property
    def pairs(self) -> list[tuple[int, int]]:
        return list(combinations(range(len(self.labels)), 2))

    @property
    def names(self) -> list[str]:
        """The name of each pair's correlation."""
        return [f"cor({self.labels[left]}, {self.labels[right]} | {self.group_name})" for left, right in self.pairs]

    @property
    def site_names(self) -> list[str]:
        return [f"partial_{name}" if left else name for name, (left, _) in zip(self.names, self.pairs)]

    def replace_concentration(self, concentration: float) -> CorrelatedBlocks:
        """Return these blocks under the prior LKJ(`concentration`)."""
        priors = {
            name: SymmetricBeta(concentration + (len(self.labels) - 2 - left) / 2)
            for name, (left, _) in zip(self.site_names, self.pairs)
        }
        return replace(self, priors=priors)

    def compute_root(self, sites: Values) -> Array:
        """Return the Cholesky factor of the correlation matrix, in shape `(*shape of a site, K, K)`."""
        partials = dict(zip(self.pairs, (sites[name] for name in self.site_names)))
        xp = get_namespace(partials)
        zeros = xp.zeros_like(partials[0, 1])
        rows = []
        for row in range(len(self.labels)):
            entries = []
            remainder = zeros + 1
            for column in range(row):
                partial = partials[column, row]
                entries.append(partial * remainder)
                remainder = remainder * xp.sqrt((1 - partial) * (1 + partial))
            rows.append(xp.stack([*entries, remainder, *(zeros for _ in self.labels[row + 1 :])], axis=-1))
        return xp.stack(rows, axis=-2)

    def compute_matrix(self, sites: Values) -> Array:
        root = self.compute_root(sites)
        return root @ root.mT

    def compute_correlations(self, sites: Values) -> Values:
        """Return the value of each of `names`."""
        matrix = self.compute_matrix(sites)
        return {name: matrix[..., left, right] for name, (left, right) in zip(self.names, self.pairs)}

    def build_matrix(self, correlations: Values) -> np.ndarray:
        """Invert `compute_correlations`."""
        shape = np.shape(correlations[self.names[0]])
        matrix = np.tile(np.eye(len(self.labels)), (*shape, 1, 1))
        for name, (left, right) in zip(self.names, self.pairs):
            matrix[..., left, right] = matrix[..., right, left] = correlations[name]
        return matrix
