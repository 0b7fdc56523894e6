"""Size limits, which are checked before any large allocation."""

from jaxvcm.design.spec import Spec
from jaxvcm.errors import DataError, check_count
from jaxvcm.runtime.memory import FLOAT64_BYTES, check_memory

MAX_TERM_COUNT = 2_000
MAX_BIN_COUNT = 1_000
MAX_COEFFICIENT_COUNT = 4_100  # Outside the largest grouping factor; the cost is cubic in this number.
MAX_LEVEL_COUNT = 100_000
MAX_ABSORBED_LEVEL_COUNT = 10_000_000
MAX_SWEEP_SIZE = 1_000

WORDS_PER_TERM_AND_ROW = 6  # A cubic basis has four float64 weights and four int32 indices.
GRAM_COPY_COUNT = 4


def check_bin_count(bins: object, error_type: type[ValueError] = DataError) -> int:
    bin_count = check_count("bins", bins, error_type=error_type)
    if bin_count > MAX_BIN_COUNT:
        raise error_type(f"bins={bin_count:,} is above the limit of {MAX_BIN_COUNT:,}. Use fewer, or leave bins out.")
    return bin_count


def check_design_size(spec: Spec, row_count: int) -> None:
    """Raise a `DataError` if the model has too many coefficients, or if its matrices would not fit in memory."""
    dense_count = sum(spec.expanded_block_sizes[: len(spec.block_sizes) - spec.block_diagonal_term_count])
    if dense_count > MAX_COEFFICIENT_COUNT:
        raise DataError(
            f"The model has {dense_count:,} coefficients outside its largest grouping factor; the limit is "
            f"{MAX_COEFFICIENT_COUNT:,}. Use fewer bins or levels."
        )
    design_matrix_words = row_count * (len(spec.columns) + WORDS_PER_TERM_AND_ROW * _count_cubic_bases(spec))
    if spec.absorption is not None:  # the projected rows are dense
        level_count = sum(len(spec.factors[source].levels) for source in spec.absorbed_sources)
        design_matrix_words += (row_count + GRAM_COPY_COUNT * level_count) * spec.coefficient_count
    gram_words = GRAM_COPY_COUNT * dense_count * sum(spec.expanded_block_sizes)
    check_memory(FLOAT64_BYTES * (design_matrix_words + gram_words), "The design", "Use fewer terms or rows.")


def _count_cubic_bases(spec: Spec) -> int:
    """Return the number of one-dimensional cubic bases that take as much memory as the terms."""
    return sum(-(-term.basis.nonzero_count // 4) if term.is_surface else 1 for term in spec.terms)
