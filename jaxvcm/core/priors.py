"""Priors on coefficients. Given its hyperparameters, each block is b = T u, with independent u ~ Normal(loc, sd)."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from jaxvcm.core.arrays import Array, Values, get_block_slices, get_namespace, pytree, static
from jaxvcm.core.group_correlations import CorrelatedBlocks, GroupMatrix
from jaxvcm.core.scale_models import FixedScale, ScaleModel, expand_distribution
from jaxvcm.core.transform_products import multiply_by_transform


class PriorMoments(NamedTuple):
    """Each has shape `(innovations,)`. An innovation in the mask `is_fixed` equals `loc`, whatever its `sd`.

    `correlations` are the correlation matrices of groups' effects. Every other innovation is independent.
    """

    loc: Array
    sd: Array
    is_fixed: Array = None
    correlations: tuple[GroupMatrix, ...] = ()

    @property
    def effective_sd(self) -> Array:
        """`sd`, with 0 for the fixed innovations."""
        return self.sd if self.is_fixed is None else self.sd * ~self.is_fixed


@pytree
class NonGaussianPrior:
    """Innovations `index` are sampled as hyperparameters: each is a draw from `distribution`, divided by `unit`."""

    distribution: dist.Distribution
    index: Array
    unit: Array


@pytree
class Prior:
    """One block of coefficients: `transform @ u`, with independent innovations u ~ Normal(loc, sd).

    `transform` has shape `(coefficients, innovations)`, or is the diagonal of such a matrix. `loc`, `scale` and the
    mask `learned` have shape `(innovations,)`. `sd` is `scale`, times the learned `<name>.scale` where `learned` is
    true, times `exp(loadings @ <name>.local)` for the adaptive prior.
    """

    transform: Array
    loc: Array
    scale: Array
    learned: Array
    name: str = static(default="curve")
    scale_model: ScaleModel = FixedScale()
    non_gaussian: Mapping[str, NonGaussianPrior] | None = None
    constrained: Array = None  # a mask of innovations that equal `loc`

    @property
    def loadings(self) -> Array:
        return self.scale_model.loadings

    @property
    def penalized_mask(self) -> Array:
        """The innovations whose sd is learned."""
        return self.scale_model.get_penalized_mask(self.learned)

    @property
    def innovation_site(self) -> str:
        return f"{self.name}.z"

    def get_hyperpriors(self) -> dict[str, dist.Distribution]:
        """Return the prior of each site that `compute_moments` depends on."""
        sites = {
            name: expand_distribution(prior.distribution, np.shape(prior.index))
            for name, prior in (self.non_gaussian or {}).items()
        }
        return sites | self.scale_model.get_hyperpriors(self.name)

    def get_sites(self) -> dict[str, dist.Distribution]:
        standard_normal = expand_distribution(dist.Normal(0.0, 1.0, validate_args=False), np.shape(self.scale))
        return self.get_hyperpriors() | {self.innovation_site: standard_normal}

    def compute_moments(self, hyperparameters: Values) -> PriorMoments:
        loc = self.loc
        sd = self.scale * self.scale_model.compute_multiplier(self.name, self.learned, hyperparameters)
        is_fixed = self.constrained
        for name, prior in (self.non_gaussian or {}).items():
            loc = jnp.asarray(loc).at[prior.index].set(hyperparameters[name] / prior.unit, mode="drop")
            is_fixed = jnp.zeros(len(loc), bool) if is_fixed is None else jnp.asarray(is_fixed)
            is_fixed = is_fixed.at[prior.index].set(True, mode="drop")
        return PriorMoments(loc, sd, is_fixed)

    def coefficients(self, innovations: Array) -> Array:
        """Apply `transform` along the last axis."""
        if np.ndim(self.transform) < 2:
            return innovations * self.transform
        return multiply_by_transform(innovations, self.transform, is_transposed=True)

    def pull_back(self, gradient: Array) -> Array:
        """Apply the transpose of `transform` along the last axis."""
        return (
            multiply_by_transform(gradient, self.transform)
            if np.ndim(self.transform) == 2
            else gradient * self.transform
        )

    def compute_coefficients(self, sites: Values) -> Array:
        """Return the coefficients, given a value for each of `get_sites`."""
        moments = self.compute_moments(sites)
        return self.coefficients(moments.loc + moments.effective_sd * sites[self.innovation_site])

    def drop_first_innovation(self) -> Prior:
        return replace(
            self,
            transform=self.transform[:, 1:],
            loc=self.loc[1:],
            scale=self.scale[1:],
            learned=self.learned[1:],
            scale_model=self.scale_model.drop_first_innovation(),
        )


def sample_coefficients(prior: Prior) -> Array:
    """Inside a NumPyro model, sample the prior's sites, non-centered, and return the coefficients."""
    return prior.compute_coefficients({name: numpyro.sample(name, site) for name, site in prior.get_sites().items()})


@pytree
class ModelPrior:
    """The ordinary columns' block, one block for each term, and the priors of the family's `parameters`.

    The last `block_diagonal_term_count` blocks share one grouping factor, so their cost is linear in its size.
    `dense_sizes` are the blocks' sizes if a sampler reads dense rows, whose shape models of other sizes cannot share.
    """

    blocks: tuple[Prior, ...]
    parameters: dict[str, dist.Distribution]
    block_diagonal_term_count: int = static(default=0)
    dense_sizes: tuple[int, ...] = static(default=())
    correlated_blocks: tuple[CorrelatedBlocks, ...] = ()

    @property
    def sizes(self) -> list[int]:
        """The number of coefficients in each block."""
        return [len(block.transform) for block in self.blocks]

    @property
    def innovation_sizes(self) -> list[int]:
        return [len(block.scale) for block in self.blocks]

    @property
    def outcome_scale(self) -> float:
        return float(self.blocks[0].transform[0])

    @property
    def loc(self) -> np.ndarray:
        """The innovations' prior mean, ignoring non-Gaussian priors."""
        return np.concatenate([block.loc for block in self.blocks])

    @property
    def has_non_gaussian_priors(self) -> bool:
        return any(block.non_gaussian for block in self.blocks)

    def get_innovation_blocks(self) -> list[tuple[Prior, slice]]:
        """Return each block with its slice of the innovation vector."""
        return list(zip(self.blocks, get_block_slices(self.innovation_sizes)))

    def get_hyperpriors(self) -> dict[str, dist.Distribution]:
        sites = {name: site for block in self.blocks for name, site in block.get_hyperpriors().items()}
        return sites | self.get_correlation_priors()

    def get_correlation_priors(self) -> dict[str, dist.Distribution]:
        return {name: blocks.priors[name] for blocks in self.correlated_blocks for name in blocks.site_names}

    def get_sites(self) -> dict[str, dist.Distribution]:
        """Return the prior of each site that `compute_coefficients` depends on."""
        sites = {name: site for block in self.blocks for name, site in block.get_sites().items()}
        return sites | self.get_correlation_priors()

    def compute_coefficients(self, sites: Values) -> Array:
        """Return the coefficient vector, given a value for each of `get_sites`."""
        sites = dict(sites)
        for correlated in self.correlated_blocks:
            names = [block.innovation_site for block in self.blocks[correlated.block_index :][: len(correlated.labels)]]
            sites |= zip(names, correlated.compute_root(sites) @ jnp.stack([sites[name] for name in names]))
        return jnp.concatenate([block.compute_coefficients(sites) for block in self.blocks])

    def locate_matrices(self, get_matrix: Callable[[CorrelatedBlocks], Array]) -> tuple[GroupMatrix, ...]:
        """Return a matrix for each of `correlated_blocks`, with its position among the innovations."""
        sizes = self.innovation_sizes
        return tuple(
            GroupMatrix(get_matrix(blocks), sum(sizes[: blocks.block_index]), sizes[blocks.block_index])
            for blocks in self.correlated_blocks
        )

    def report_correlations(self, hyperparameters: Values) -> Values:
        """Return `hyperparameters` with correlations instead of the sites of partial correlations."""
        sites = self.get_correlation_priors()
        reported = {name: value for name, value in hyperparameters.items() if name not in sites}
        for blocks in self.correlated_blocks:
            reported |= blocks.compute_correlations(hyperparameters)
        return reported

    def drop_non_gaussian_priors(self) -> ModelPrior:
        """Return the prior with the default normal in place of each non-Gaussian prior."""
        return replace(self, blocks=tuple(replace(block, non_gaussian=None) for block in self.blocks))

    def compute_moments(self, hyperparameters: Values) -> PriorMoments:
        parts = [block.compute_moments(hyperparameters) for block in self.blocks]
        xp = get_namespace(parts)
        moments = PriorMoments(*(xp.concatenate(arrays) for arrays in zip(*((part.loc, part.sd) for part in parts))))
        moments = moments._replace(correlations=self.locate_matrices(lambda each: each.compute_matrix(hyperparameters)))
        if all(part.is_fixed is None for part in parts):
            return moments
        masks = [np.zeros(len(part.loc), bool) if part.is_fixed is None else part.is_fixed for part in parts]
        return moments._replace(is_fixed=xp.concatenate(masks))

    def coefficients(self, innovations: Array) -> Array:
        """Map innovations to coefficients, along the last axis."""
        parts = [block.coefficients(innovations[..., span]) for block, span in self.get_innovation_blocks()]
        return get_namespace(parts).concatenate(parts, axis=-1)

    def pull_back(self, gradient: Array) -> Array:
        """Map a gradient in the coefficients, or in their leading blocks, to the innovations, along the last axis."""
        parts = [
            block.pull_back(gradient[..., span])
            for block, span in zip(self.blocks, get_block_slices(self.sizes))
            if span.stop <= gradient.shape[-1]
        ]
        return get_namespace(parts).concatenate(parts, axis=-1)

    def transform_covariance(self, covariance: np.ndarray) -> np.ndarray:
        """Return T V T', the covariance of the coefficients, from the `covariance` V of the innovations."""
        return np.ascontiguousarray(self.coefficients(self.coefficients(covariance).T))
