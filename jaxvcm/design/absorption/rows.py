"""The rows that absorbed effects fit exactly, which have no information about the coefficients."""

from typing import NamedTuple

import numpy as np

from jaxvcm.core.arrays import Array
from jaxvcm.core.families import ResponseFamily
from jaxvcm.errors import DataError


class InformativeRows(NamedTuple):
    mask: np.ndarray
    singleton_count: int
    zero_count: int


def check_absorbing_family(family: ResponseFamily, names: list[str]) -> None:
    """For the other families, the estimates of many effects bias the coefficients (incidental parameters)."""
    if not (family.is_quadratic or (family.has_fixed_dispersion and not family.link.is_probability)):
        raise DataError(
            f"Absorbed fixed effects need family='gaussian' or 'poisson'; got {family.name!r}. Write "
            f"(1 | {names[0]}) for pooled effects, or C({names[0]}) if each level has many rows."
        )


def find_informative_rows(
    level_indices: list[np.ndarray], row_counts: Array, counts: np.ndarray | None
) -> InformativeRows:
    """Remove the levels in which all `counts` are zero, and then, repeatedly, those with a single observation.

    `row_counts` are frequency weights, or 1. `counts` is the outcome if its link is the logarithm, and otherwise None.
    """
    mask = np.ones(len(level_indices[0]), bool)
    if counts is not None:
        for level_index in level_indices:
            mask &= (np.bincount(level_index, counts) > 0)[level_index]
    is_single = np.asarray(row_counts) <= 1
    zero_count = 0 if counts is None else int((~mask).sum())
    has_changed = True
    while has_changed:
        has_changed = False
        for level_index in level_indices:
            is_singleton_level = np.bincount(level_index, mask) == 1
            is_removed = is_singleton_level.any() and mask & is_single & is_singleton_level[level_index]
            if counts is not None:  # a level's only positive count may have been a singleton of another factor
                is_zero = mask & (np.bincount(level_index, counts * mask) == 0)[level_index]
                zero_count += int(is_zero.sum())
                is_removed = is_removed | is_zero
            if np.any(is_removed):
                mask &= ~is_removed
                has_changed = True
    if not mask.any():
        raise DataError(
            "The absorbed effects fit every row exactly: each row is alone in a level, or in a level of zero counts. "
            "Absorb factors with fewer levels."
        )
    return InformativeRows(mask, int((~mask).sum()) - zero_count, zero_count)
