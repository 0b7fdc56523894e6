"""The prior of a tensor-product surface: independent innovations on products of one-dimensional modes.

The modes of a direction are the eigenvectors of its difference penalty. With angular frequencies w_i and w_j, the sd of
a product follows the spectral density of an anisotropic Matern process,

    sd_ij ~ (1 + ((l_u w_i)^2 + (l_v w_j)^2) / (2 nu))^(-(nu + 1) / 2) * (a learned factor below 1 if i, j > 0),

normalized so that the surface's root mean square is `<name>.scale`. A large length scale l_u leaves a curve in v, two
large ones leave a plane, a small factor leaves a sum of two curves, and a small scale leaves a constant.
"""

from dataclasses import replace
from functools import cache
from typing import NamedTuple, Self

import numpy as np
import numpyro.distributions as dist

from jaxvcm.core.arrays import Array, Values, get_namespace, pad_array, pytree, static
from jaxvcm.core.priors import Prior
from jaxvcm.core.scale_models import GlobalScale, LearnedScale, expand_distribution, get_local_site, get_scale_site
from jaxvcm.core.smoothing import DIFFERENCE_ORDERS

# Chosen on `TUNING_SURFACES` of benchmarks/surface_cases.py. Lengths are fractions of the modifier's range.
MATERN_SMOOTHNESS = 3.0
LINEAR_FREQUENCY = 2.0
TYPICAL_LENGTH_SCALE = 0.15
SURFACE_SCALE = 0.15
INTERACTION_EXPONENT = 2.0
MODE_PENALTY_ORDER = 3


class Modes(NamedTuple):
    """`vectors` has shape `(coefficients, modes)`, with columns of root mean square near 1. The first is constant."""

    vectors: np.ndarray
    frequencies: np.ndarray


def get_length_scale_site(name: str, modifier_name: str) -> str:
    return f"{name}.length_scale[{modifier_name}]"


@pytree
class SurfaceScales(LearnedScale):
    """`frequencies` has shape `(innovations, 2)`. The hyperpriors define this prior, so REML keeps them.

    The one local scale is the logit of the factor on the interactions, before `INTERACTION_EXPONENT`.
    """

    scale_prior: dist.Distribution
    frequencies: Array
    modifier_names: tuple[str, ...] = static()
    inverse_bound = None
    loadings = None
    is_spectral = True

    def get_hyperpriors(self, name: str) -> dict[str, dist.Distribution]:
        length_prior = dist.InverseGamma(1.0, TYPICAL_LENGTH_SCALE, validate_args=False)
        local_prior = expand_distribution(dist.SoftLaplace(0.0, 1.0, validate_args=False), (1,))
        sites = super().get_hyperpriors(name) | dict.fromkeys(self._get_length_sites(name), length_prior)
        return sites | {get_local_site(name): local_prior}

    def get_initial_values(self, name: str, scale: float) -> Values:
        values = super().get_initial_values(name, scale) | {get_local_site(name): np.zeros(1)}
        return values | dict.fromkeys(self._get_length_sites(name), TYPICAL_LENGTH_SCALE)

    def compute_unbounded_multiplier(self, name: str, learned: Array, hyperparameters: Values) -> Array:
        xp = get_namespace(self.frequencies, learned, hyperparameters)
        length_scales = xp.stack([hyperparameters[site] for site in self._get_length_sites(name)])
        squared_distance = xp.sum((self.frequencies * length_scales) ** 2, axis=1)
        log_weight = -(MATERN_SMOOTHNESS + 1) / 2 * xp.log1p(squared_distance / (2 * MATERN_SMOOTHNESS))
        log_factor = -INTERACTION_EXPONENT * xp.logaddexp(0, -hyperparameters[get_local_site(name)])
        log_weight += xp.all(self.frequencies > 0, axis=1) * log_factor
        log_weight = xp.where(learned, log_weight, -np.inf)  # padded innovations are not learned
        weight = xp.exp(log_weight - xp.max(log_weight))
        return xp.where(learned, hyperparameters[get_scale_site(name)] * weight / xp.sqrt(xp.sum(weight**2)), 1.0)

    def pad(self, largest: Self) -> Self:
        return replace(self, frequencies=pad_array(self.frequencies, largest.frequencies.shape))

    def _get_length_sites(self, name: str) -> list[str]:
        return [get_length_scale_site(name, modifier_name) for modifier_name in self.modifier_names]


def build_modes(locations: np.ndarray, mode_count: int, is_cyclic: bool) -> Modes:
    """Return modes for coefficients at increasing `locations`, whose period is 1 if `is_cyclic`."""
    index = np.arange(mode_count)
    if is_cyclic:
        frequencies = 2 * np.pi * ((index + 1) // 2)
        vectors = np.cos(np.outer(locations - locations[0], frequencies) - np.pi / 2 * ((index % 2 == 0) & (index > 0)))
        return Modes(vectors / np.sqrt(np.mean(vectors**2, axis=0)), frequencies)
    vectors = _compute_penalty_eigenvectors(mode_count)
    if mode_count > 1:
        from scipy.interpolate import CubicSpline

        vectors = CubicSpline(np.linspace(locations[0], locations[-1], mode_count), vectors)(locations)
    return Modes(vectors, np.where(index < 2, LINEAR_FREQUENCY * index, np.pi * (index - 0.5)))


@cache
def _compute_penalty_eigenvectors(size: int) -> np.ndarray:
    """Return the eigenvectors by increasing roughness. Orthogonal polynomials span the penalty's null space."""
    order = min(MODE_PENALTY_ORDER, size)
    differences = np.diff(np.eye(size), order, axis=0)
    vectors = np.linalg.svd(differences)[2][::-1].T.copy() if len(differences) else np.eye(size)
    vectors[:, :order] = np.linalg.qr(np.vander(np.linspace(-1, 1, size), order, increasing=True))[0]
    return vectors * np.sqrt(size) * np.sign(vectors[-1])


def multiply_modes(first: Modes, second: Modes) -> Modes:
    """Return the products other than the constant, with `frequencies` of shape `(products, 2)`.

    Products outside the ellipse through each direction's highest frequency are omitted: their variance is negligible.
    """
    frequencies = np.stack(np.meshgrid(first.frequencies, second.frequencies, indexing="ij"), axis=-1).reshape(-1, 2)
    radius = np.hypot(*(frequencies / (frequencies.max(axis=0) + np.pi)).T)
    is_kept = (radius > 0) & (radius <= 1)
    return Modes(np.kron(first.vectors, second.vectors)[:, is_kept], frequencies[is_kept])


def compute_power_law(frequencies: np.ndarray, order: int) -> np.ndarray:
    """Return the sds of an isotropic random walk of this `order`, with a sum of squares of 1."""
    weights = np.hypot(*frequencies.T) ** -order
    return weights / np.linalg.norm(weights)


def build_surface_prior(modes: Modes, smooth: str, unit: float, name: str, modifier_names: tuple[str, ...]) -> Prior:
    """Return the prior of a surface without its level. `"rw1"` and `"rw2"` are isotropic, and have one scale."""
    count = len(modes.frequencies)
    prior = Prior(unit * modes.vectors, np.zeros(count), np.full(count, 1 / unit), np.ones(count, bool), name=name)
    if smooth == "adaptive":
        scale_prior = dist.HalfCauchy(unit * SURFACE_SCALE, validate_args=False)
        return replace(prior, scale_model=SurfaceScales(scale_prior, modes.frequencies, modifier_names))
    transform = prior.transform * compute_power_law(modes.frequencies, DIFFERENCE_ORDERS[smooth])
    return replace(prior, transform=transform, scale_model=GlobalScale(dist.HalfCauchy(unit, validate_args=False)))
