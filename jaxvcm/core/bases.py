"""Bases as gathers: f(z) = sum_k weight_k(z) * coefficients[index_k(z)].

B-spline weights come from the Cox-de Boor recursion.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxvcm.core.arrays import Array, get_namespace
from jaxvcm.errors import check_choice
from jaxvcm.options import BasisKind

DEGREES = {"step": 0, "linear": 1, "cubic": 3, "cyclic": 3}
CONTINUOUS_KINDS = ("linear", "cubic", "cyclic")
EDGE_TOLERANCE = 1e-6  # relative to the width of a bin


class Basis(NamedTuple):
    """For each value, the `index` of the coefficients it uses and their `weight`, along the last axis."""

    index: Array  # type: ignore[assignment]
    weight: Array


def basis_size(bins: int, kind: BasisKind) -> int:
    """The number of coefficients of a basis on `bins` bins."""
    check_choice("kind", kind, BasisKind)
    if kind == "segments":
        return 2 * bins
    return bins if kind == "cyclic" else bins + DEGREES[kind]


def basis(z: Array, edges: Array, kind: BasisKind = "segments") -> Basis:
    """The basis at `z`, of any shape, for increasing `edges`. Weights are NaN where `z` lies outside the edges.

    Bins are closed on the right. `"segments"` has coefficients (level, slope) for each bin in turn, about
    the bin's midpoint. `"linear"`, `"cubic"` and `"cyclic"` are B-splines, differentiable in `z` and `edges`.
    """
    check_choice("kind", kind, BasisKind)
    z = jnp.asarray(z)
    edges = jnp.asarray(edges)
    limits = compute_bin_limits(edges)
    is_inside = (z >= limits[0]) & (z <= limits[-1]) & jnp.all(jnp.diff(edges) > 0)
    z = jnp.where(is_inside, z, edges[0])  # keeps the gradients of the other values finite
    indices, weights = compute_basis_columns(z, edges, jnp.searchsorted(limits[1:-1], z), kind)
    return Basis(jnp.stack(indices, -1), jnp.where(is_inside[..., None], jnp.stack(weights, -1), jnp.nan))


def evaluate(basis: Basis, coefficients: Array) -> Array:
    """The curve at the basis's values: a gather and a sum. Too few `coefficients` give NaN.

    Leading axes of `coefficients`, such as draws, are a batch: the result has shape `(*batch, *z.shape)`.
    """
    gathered = jnp.asarray(coefficients).at[..., basis.index].get(mode="fill", fill_value=jnp.nan)
    return jnp.sum(gathered * basis.weight, axis=-1)


def compute_bin_limits(edges: Array) -> Array:
    """Return `edges` with the first moved left, and the others right, by `EDGE_TOLERANCE` of a bin."""
    xp = get_namespace(edges)
    widths = xp.diff(edges)
    return edges + EDGE_TOLERANCE * xp.concatenate([-widths[:1], widths])


def compute_knots(edges: Array, kind: BasisKind) -> Array:
    """Return `edges`, extended on each side by as many knots as the degree."""
    degree = DEGREES[kind]
    bin_count = len(edges) - 1
    index = np.arange(-degree, bin_count + degree + 1)
    if kind == "cyclic":
        return edges[index % bin_count] + (index // bin_count) * (edges[-1] - edges[0])
    clipped_index = np.clip(index, 0, bin_count)
    outer_width = get_namespace(edges).where(index < 0, edges[1] - edges[0], edges[-1] - edges[-2])
    return edges[clipped_index] + (index - clipped_index) * outer_width


def compute_basis_columns(z: Array, edges: Array, bin_index: Array, kind: BasisKind) -> tuple[list[Array], list[Array]]:
    """Return indices and weights, one array shaped like `z` for each nonzero basis function of bin `bin_index`."""
    ones = get_namespace(z, edges).ones_like(z, dtype=float)
    if kind == "segments":
        midpoints = (edges[:-1] + edges[1:]) / 2
        return [2 * bin_index, 2 * bin_index + 1], [ones, z - midpoints[bin_index]]
    degree = DEGREES[kind]
    knots = compute_knots(edges, kind)
    left_distances = [z - knots[degree - step :][bin_index] for step in range(degree)]
    right_distances = [knots[degree + 1 + step :][bin_index] - z for step in range(degree)]
    weights = [ones]
    for order in range(degree):
        next_weights = []
        carry = 0.0
        for index, weight in enumerate(weights):
            ratio = weight / (right_distances[index] + left_distances[order - index])
            next_weights.append(carry + right_distances[index] * ratio)
            carry = left_distances[order - index] * ratio
        weights = [*next_weights, carry]
    indices = [bin_index + step for step in range(degree + 1)]
    if kind == "cyclic":
        indices = [index % (len(edges) - 1) for index in indices]
    return indices, weights


def compute_greville_abscissae(edges: Array, kind: BasisKind) -> Array:
    """Return the coefficients of f(z) = z, which for a spline are the locations of its coefficients."""
    xp = get_namespace(edges)
    midpoints = (edges[:-1] + edges[1:]) / 2
    if kind == "segments":
        return xp.stack([midpoints, xp.ones_like(midpoints)], axis=-1).ravel()
    if kind == "step":
        return midpoints
    knots = compute_knots(edges, kind)
    coefficient_count = basis_size(len(edges) - 1, kind)
    return sum(knots[step : step + coefficient_count] for step in range(1, DEGREES[kind] + 1)) / DEGREES[kind]
