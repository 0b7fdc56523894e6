"""The basis of a varying coefficient, f(z) = sum_j B_j(z) b_j, and the default prior of b."""

from collections.abc import Sequence

import numpy as np

from jaxvcm.design.term_bases.base import TermBasis
from jaxvcm.design.term_bases.binned import SegmentBasis, SplineBasis
from jaxvcm.design.term_bases.group_curves import GroupCurveBasis
from jaxvcm.design.term_bases.groups import NEW_GROUP, GroupBasis
from jaxvcm.design.term_bases.surfaces import PlaneBasis, TensorProductBasis
from jaxvcm.design.term_bases.warped import WarpedSplineBasis
from jaxvcm.errors import DataError

__all__ = [
    "NEW_GROUP",
    "GroupBasis",
    "GroupCurveBasis",
    "SegmentBasis",
    "SplineBasis",
    "TermBasis",
    "build_term_basis",
    "combine_margins",
]


def build_term_basis(
    kind: str,
    smooth: str,
    edges: Sequence[float],
    coefficient_count: int | None = None,
    *,
    positions: Sequence[float] = (),
    gap_bins: Sequence[int] = (),
) -> TermBasis:
    """Return the basis with these attributes. `coefficient_count` is required for groups, and otherwise checked."""
    if kind == GroupBasis.kind:
        if coefficient_count is None:
            raise DataError(f"The basis {kind!r} requires coefficient_count.")
        return GroupBasis(coefficient_count)
    if len(edges) < 2 or not np.all(np.diff(edges) > 0):
        raise DataError(f"The basis {kind!r} requires at least two increasing edges; got {edges!r}.")
    edges = tuple(edges)
    # A spline basis validates its other attributes.
    basis: TermBasis
    if positions:
        basis = WarpedSplineBasis(kind, smooth, edges, tuple(positions), tuple(gap_bins))  # type: ignore[arg-type]
    else:
        basis = SegmentBasis(edges) if kind == "segments" else SplineBasis(kind, smooth, edges)  # type: ignore[arg-type]
    if coefficient_count not in (None, basis.coefficient_count):
        raise DataError(f"The basis {kind!r} has {basis.coefficient_count} coefficients; got {coefficient_count}.")
    return basis


def combine_margins(margins: Sequence[TermBasis], modifier_names: Sequence[str]) -> TermBasis:
    """Return the basis that has these `margins`: a surface for two, and otherwise the only one."""
    if len(margins) == 1:
        return margins[0]
    first, second = margins
    surface_type = PlaneBasis if first.kind == SegmentBasis.kind else TensorProductBasis
    return surface_type(first, second, tuple(modifier_names))
