"""Padding models of different sizes to one shape, so that one compiled program fits them all.

A padded innovation has a standard normal prior and multiplies no row, so the other posteriors are unchanged.
"""

from collections.abc import Sequence
from dataclasses import replace

import jax
import numpy as np

from jaxvcm.core.arrays import get_block_slices, pad_array
from jaxvcm.core.priors import ModelPrior, NonGaussianPrior, Prior
from jaxvcm.core.problem import RowData

OUT_OF_RANGE_INDEX = 2**30  # a scatter drops it


def group_by_size(priors: Sequence[ModelPrior], slack: int | None) -> list[list[int]]:
    """Return the indices of the models that share each shape.

    A group ends where padding would cost more than another compilation: beyond twice its smallest size plus `slack`.
    With None, as on an accelerator, only a different structure starts a group.
    """
    groups: list[list[int]] = []
    sizes = [sum(prior.innovation_sizes) for prior in priors]
    structures: list[object] = [jax.tree.structure(prior) for prior in priors]
    for index in np.argsort(sizes, kind="stable").tolist():
        smallest = groups[-1][0] if groups else index
        has_similar_size = slack is None or sizes[index] <= 2 * sizes[smallest] + slack
        if groups and structures[smallest] == structures[index] and has_similar_size:
            groups[-1].append(index)
        else:
            groups.append([index])
    return groups


def pad_innovations(prior: ModelPrior, group_priors: Sequence[ModelPrior]) -> ModelPrior:
    """Return `prior` with as many innovations and local scales in each block as any of `group_priors`."""
    largest_blocks = [
        max(blocks, key=lambda block: len(block.scale)) for blocks in zip(*(other.blocks for other in group_priors))
    ]
    return replace(prior, blocks=tuple(_pad_block(*pair) for pair in zip(prior.blocks, largest_blocks)))


def _pad_block(block: Prior, largest: Prior) -> Prior:
    shape = largest.scale.shape
    non_gaussian = {}
    for name, prior in (block.non_gaussian or {}).items():
        index_shape = (largest.non_gaussian or {})[name].index.shape
        index = pad_array(prior.index, index_shape, OUT_OF_RANGE_INDEX)
        unit = pad_array(prior.unit, index_shape, prior.unit.max())
        non_gaussian[name] = NonGaussianPrior(prior.distribution, index, unit)
    return replace(
        block,
        transform=pad_array(block.transform, block.transform.shape[:-1] + shape),
        loc=pad_array(block.loc, shape),
        scale=pad_array(block.scale, shape, 1),
        learned=pad_array(block.learned, shape),
        scale_model=block.scale_model.pad(largest.scale_model),
        non_gaussian=non_gaussian or None,
        constrained=None if block.constrained is None else pad_array(block.constrained, shape),
    )


def pad_coefficients(prior: ModelPrior, group_priors: Sequence[ModelPrior]) -> tuple[ModelPrior, np.ndarray]:
    """Return `prior` with as many coefficients in each block as any of `group_priors`, and where its own now lie."""
    sizes = np.max([other.sizes for other in group_priors], axis=0).tolist()
    starts = [span.start for span in get_block_slices(sizes)]
    unpadded_index = np.concatenate([start + np.arange(size) for start, size in zip(starts, prior.sizes)])
    blocks = tuple(
        replace(block, transform=pad_array(block.transform, (size, *block.transform.shape[1:])))
        for block, size in zip(prior.blocks, sizes)
    )
    return replace(prior, blocks=blocks), unpadded_index


def pad_rows(data: RowData, prior: ModelPrior, group_priors: Sequence[ModelPrior]) -> RowData:
    """Return `data` with bases that index the coefficients of `pad_coefficients`."""
    padded_sizes = np.max([other.sizes for other in group_priors], axis=0)
    return replace(data, rows=data.rows.pad_blocks(prior.sizes, padded_sizes.tolist()))
