"""A log-likelihood from few rows: its quadratic expansion on all rows, plus the remainder on a weighted subsample.

The remainder is of third order, so the subsample can shrink as the rows increase (Quiroz et al. 2019). Rows are
selected by priority sampling (Duffield, Lund and Thorup 2007) in proportion to the size of their remainder. That
keeps, with weight 1, every row that the expansion describes badly, such as those of a nearly empty bin.
"""

from dataclasses import dataclass

import numpy as np

from jaxvcm.inference.row_batches import REMAINDER_DISTANCE, Expansion
from jaxvcm.runtime.threads import CHUNK_ROWS

MIN_SUBSAMPLE_ROWS = 256
MAX_SUBSAMPLE_ROWS = 2**15
REMAINDER_SD_PER_SIZE = 15**0.5 / REMAINDER_DISTANCE**3  # that of the cube of a standard normal variable
UNIFORM_SIZE_FRACTION = 0.25  # of the median size; it is added to each, for the remainder in the family's parameters
MAX_SIZE = 1e6
MIN_SIZE = 1e-30


@dataclass(frozen=True, eq=False, kw_only=True)
class RowRanking:
    """The rows of highest priority, in decreasing order, and the `expansion` on all `row_count` rows."""

    row_index: np.ndarray
    sizes: np.ndarray
    priorities: np.ndarray
    expansion: Expansion
    row_count: int

    def get_weights(self, count: int) -> np.ndarray:
        """Return the inverse inclusion probabilities of the first `count` rows."""
        threshold = self.priorities[count] if count < len(self.priorities) else 0.0
        return np.maximum(1, threshold / self.sizes[:count])

    def select_count(self, max_error_sd: float, min_count: int = 0) -> int:
        """Return the size of a subsample whose log-likelihood has at most this predicted error, or `row_count`."""
        count = max(min_count, MIN_SUBSAMPLE_ROWS)
        while count <= min(MAX_SUBSAMPLE_ROWS, self.row_count // 2):
            weights = self.get_weights(count)
            variance = np.sum(weights * (weights - 1) * self.sizes[:count] ** 2)
            if REMAINDER_SD_PER_SIZE * np.sqrt(variance) <= max_error_sd:
                return count
            count *= 2
        return self.row_count


def rank_rows(sizes: np.ndarray, expansion: Expansion, rng: np.random.Generator) -> RowRanking:
    """`sizes` has each row's remainder."""
    sizes = np.fmin(sizes, MAX_SIZE)
    sizes += UNIFORM_SIZE_FRACTION * np.median(sizes[:: -(-len(sizes) // CHUNK_ROWS)]) + MIN_SIZE
    priorities = sizes / (1 - rng.random(len(sizes)))
    kept_count = min(MAX_SUBSAMPLE_ROWS + 1, len(sizes))
    row_index = np.argpartition(priorities, -kept_count)[-kept_count:]
    row_index = row_index[np.argsort(-priorities[row_index])]
    return RowRanking(
        row_index=row_index,
        sizes=sizes[row_index],
        priorities=priorities[row_index],
        expansion=expansion,
        row_count=len(sizes),
    )
