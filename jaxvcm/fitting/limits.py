"""Checks that a dense covariance can be computed, before anything is fitted."""

from jaxvcm.design.build import Design
from jaxvcm.errors import DataError
from jaxvcm.runtime.memory import FLOAT64_BYTES, check_memory

COVARIANCE_COPIES = 6


def check_covariance_memory(design: Design, remedy: str) -> None:
    coefficient_count = design.structure.coefficient_count
    byte_count = COVARIANCE_COPIES * FLOAT64_BYTES * coefficient_count**2
    check_memory(byte_count, f"The covariance of {coefficient_count:,} coefficients", remedy)


def check_sandwich_size(design: Design, remedy: str) -> None:
    """A sandwich needs more observations than unpenalized coefficients."""
    check_covariance_memory(design, remedy)
    total_weight = design.data.total_weight
    if total_weight < len(design.data) and total_weight <= design.unpenalized_mask.sum() + 1:
        raise DataError(
            f"The frequency weights count only {total_weight:g} observations, too few for a sandwich covariance. "
            "Pass weight_type='sampling' or 'precision' if they do not count rows."
        )
