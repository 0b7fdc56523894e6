"""Bayesian P-spline priors: coefficients = polynomial trend + random walk on their k-th divided differences.

`"rw1"` and `"rw2"` have k = 1 and 2, and one scale. `"adaptive"` has k = 2 and a scale that varies along the curve. It
adds a smooth component with a scale of its own, so that a curve with no local feature needs no random walk.
"""

from functools import cache

import numpy as np
import numpyro.distributions as dist
from scipy.linalg import block_diag

from jaxvcm.core.arrays import Array, get_namespace
from jaxvcm.core.bases import compute_greville_abscissae
from jaxvcm.core.priors import Prior
from jaxvcm.core.scale_models import AdaptiveScale, GlobalScale, ScaleModel
from jaxvcm.errors import check_choice
from jaxvcm.options import SmoothingKind, SplineKind

DIFFERENCE_ORDERS = {"rw1": 1, "rw2": 2, "adaptive": 2}
UNPENALIZED_TREND_SCALE = 10.0
TREND_DOMAIN_WIDTH = 3.5  # gives the linear trend a root mean square near 1
# The adaptive prior's constants, chosen on simulated curves (benchmarks/accuracy.py, with other seeds).
ADAPTIVE_GLOBAL_SCALE = 0.3
ADAPTIVE_TREND_SCALE = 0.05
TREND_LOCAL_EXPONENT = 1.5
TREND_TO_WALK_RATIO = 1.0
SMOOTH_COMPONENT_SIZE = 8
SMOOTH_COMPONENT_SCALE = 0.1
SMOOTH_LOCAL_EXPONENT = 2.0
SMOOTH_GRID_SIZE = 200
DIFFERENCES_PER_LOCAL_SCALE = 3


def smoothing_prior(
    edges: Array,
    kind: SplineKind = "cubic",
    smooth: SmoothingKind = "adaptive",
    *,
    unit: Array = 1.0,
    name: str = "curve",
) -> Prior:
    """The `"rw1"`, `"rw2"` or `"adaptive"` prior for the coefficients of `basis(z, edges, kind)`.

    `unit` is the size of a large effect. `<name>.scale` is the root mean square of the curve's deviation
    from a polynomial, whatever the number of bins. The first innovation is the curve's level.
    """
    check_choice("smooth", smooth, SmoothingKind)
    check_choice("kind", kind, SplineKind)
    xp = get_namespace(edges)
    edges = xp.asarray(edges, dtype=float)
    locations = compute_greville_abscissae((edges - edges[0]) / (edges[-1] - edges[0]), kind)
    return build_difference_prior(locations, smooth, kind == "cyclic", unit, name)


def build_difference_prior(locations: Array, smooth: SmoothingKind, is_cyclic: bool, unit: Array, name: str) -> Prior:
    """Return the prior of coefficients at increasing `locations`, in a coordinate whose range is about 0 to 1."""
    xp = get_namespace(locations)
    order = min(DIFFERENCE_ORDERS[smooth], len(locations))
    is_adaptive = smooth == "adaptive" and len(locations) > 1
    trend = build_trend(locations, 1 if is_cyclic else min(order + is_adaptive, len(locations)))
    walk = build_random_walk(locations, order, is_cyclic)
    trend_count, difference_count = trend.shape[1], walk.shape[1]
    trend_scale = np.full(trend_count, UNPENALIZED_TREND_SCALE)
    smooth_component = xp.zeros((len(locations), 0))
    scale_prior = dist.HalfCauchy(unit * (ADAPTIVE_GLOBAL_SCALE if smooth == "adaptive" else 1.0), validate_args=False)
    scale_model: ScaleModel = GlobalScale(scale_prior)
    if is_adaptive:
        trend_scale[1:] = ADAPTIVE_TREND_SCALE
        # A rough curve has a slope of comparable size, so the line is repeated under the walk's scale.
        walk = xp.concatenate([walk, TREND_TO_WALK_RATIO * trend[:, 1:2]], axis=1)
        smooth_component = build_smooth_component(locations, is_cyclic)
        loadings = build_loadings(trend_count, difference_count, walk.shape[1] - difference_count, is_cyclic)
        if size := smooth_component.shape[1]:
            loadings = block_diag(loadings, np.full((size, 1), SMOOTH_LOCAL_EXPONENT))
        scale_model = AdaptiveScale(scale_prior, loadings)
    sizes = [trend_count, walk.shape[1], smooth_component.shape[1]]
    scales = [trend_scale, np.ones(sizes[1]) / unit, np.full(sizes[2], SMOOTH_COMPONENT_SCALE)]
    return Prior(
        transform=unit * xp.concatenate([trend, walk, smooth_component], axis=1),
        loc=np.zeros(sum(sizes)),
        scale=get_namespace(unit).concatenate(scales),
        learned=np.repeat([False, True, False], sizes),
        name=name,
        scale_model=scale_model,
    )


def build_trend(locations: Array, count: int) -> Array:
    """Return the first `count` powers of the centered locations, of shape `(coefficients, count)`."""
    powers = [(TREND_DOMAIN_WIDTH * (locations - 0.5)) ** power for power in range(count)]
    return get_namespace(locations).stack(powers, axis=1)


def build_smooth_component(locations: Array, is_cyclic: bool) -> Array:
    """Return the leading principal components of a third-order random walk, of shape `(coefficients, components)`."""
    xp = get_namespace(locations)
    size = int(np.clip(len(locations) - 3, 0, SMOOTH_COMPONENT_SIZE))
    if not size:
        return xp.zeros((len(locations), 0))
    grid, components = _compute_smooth_components(is_cyclic)
    points = locations % 1 if is_cyclic else (locations - locations[0]) / (locations[-1] - locations[0])
    return xp.stack([xp.interp(points, grid, component) for component in components[:size]], axis=1)


@cache
def _compute_smooth_components(is_cyclic: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return a grid from 0 to 1, and all components on it, of shape `(components, points)`."""
    grid = np.linspace(0, 1, SMOOTH_GRID_SIZE + 1)
    walk = build_random_walk(grid[:-1] if is_cyclic else grid, 3, is_cyclic)
    vectors, values, _ = np.linalg.svd(walk, full_matrices=False)
    return grid, (vectors * values)[np.arange(len(grid)) % len(walk)].T


def build_loadings(trend_count: int, difference_count: int, repeated_count: int, is_cyclic: bool) -> np.ndarray:
    """Return the map from log local scales to log sds, of shape `(innovations, local scales)`.

    The linear and quadratic trends have a local scale each. The log scale of the differences is interpolated linearly
    between knots, which is more accurate and faster than a scale for each difference. The last `repeated_count`
    innovations have the mean over the knots.
    """
    knot_count = -(-difference_count // DIFFERENCES_PER_LOCAL_SCALE) + int(not is_cyclic)
    locations = np.linspace(0, knot_count if is_cyclic else knot_count - 1, difference_count, endpoint=not is_cyclic)
    distance = np.abs(locations[:, None] - np.arange(knot_count))
    if is_cyclic:
        distance = np.minimum(distance, knot_count - distance)
    interpolation = np.maximum(1 - distance, 0)
    average = np.full((repeated_count, knot_count), 1 / knot_count)
    return block_diag(TREND_LOCAL_EXPONENT * np.eye(trend_count), np.vstack([interpolation, average]))[:, 1:]


def build_random_walk(locations: Array, order: int, is_cyclic: bool) -> Array:
    """Return the pseudo-inverse of the difference matrix, of shape `(coefficients, differences)`, at unit RMS."""
    xp = get_namespace(locations)
    size = len(locations)
    if size - (1 if is_cyclic else order) < 1:
        return xp.zeros((size, 0))
    index = np.arange(size + order if is_cyclic else size)
    differences = xp.eye(size)[index % size]
    locations = locations[index % size] + index // size
    for _ in range(order):
        spacing = xp.diff(locations)[:, None]
        differences = xp.diff(differences, axis=0) / spacing
        locations = (locations[:-1] + locations[1:]) / 2
    differences = differences * xp.sqrt(spacing)  # the variance of an increment is proportional to its spacing
    if is_cyclic:  # a constant row makes the least-squares inverse unique
        constant = xp.full((1, size), xp.max(xp.abs(differences)))
        orthogonal, triangular = xp.linalg.qr(xp.concatenate([differences, constant]))
        walk = xp.linalg.solve(triangular, orthogonal.T)[:, :-1]
    else:
        orthogonal, triangular = xp.linalg.qr(differences.T)
        walk = xp.linalg.solve(triangular, orthogonal.T).T
    return walk / xp.sqrt(xp.sum(walk**2) / size)
