"""The user's priors as JSON: class names from an allow-list, with numeric arguments."""

from collections.abc import Mapping

import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints, transforms

from jaxvcm.storage.container import Json

UNKNOWN_TYPE = "unknown"

# The arguments of each constructor. Each is read from the attribute of the same name, except in ATTRIBUTE_NAMES.
DISTRIBUTION_ARGUMENTS = {
    "AsymmetricLaplace": ("loc", "scale", "asymmetry"),
    "Beta": ("concentration1", "concentration0"),
    "Cauchy": ("loc", "scale"),
    "Chi2": ("df",),
    "Exponential": ("rate",),
    "FoldedDistribution": ("base_dist",),
    "Gamma": ("concentration", "rate"),
    "Gompertz": ("concentration", "rate"),
    "Gumbel": ("loc", "scale"),
    "HalfCauchy": ("scale",),
    "HalfNormal": ("scale",),
    "InverseGamma": ("concentration", "rate"),
    "Kumaraswamy": ("concentration1", "concentration0"),
    "Laplace": ("loc", "scale"),
    "LeftTruncatedDistribution": ("base_dist", "low"),
    "LeftTruncatedGamma": ("base_dist", "low"),
    "Levy": ("loc", "scale"),
    "LogNormal": ("loc", "scale"),
    "LogUniform": ("low", "high"),
    "Logistic": ("loc", "scale"),
    "Normal": ("loc", "scale"),
    "Pareto": ("scale", "alpha"),
    "RightTruncatedDistribution": ("base_dist", "high"),
    "RightTruncatedGamma": ("base_dist", "high"),
    "SoftLaplace": ("loc", "scale"),
    "StudentT": ("df", "loc", "scale"),
    "TransformedDistribution": ("base_distribution", "transforms"),
    "TwoSidedTruncatedDistribution": ("base_dist", "low", "high"),
    "TwoSidedTruncatedGamma": ("base_dist", "low", "high"),
    "Uniform": ("low", "high"),
    "Weibull": ("scale", "concentration"),
}
TRANSFORM_ARGUMENTS = {
    "AbsTransform": (),
    "AffineTransform": ("loc", "scale", "domain"),
    "ComposeTransform": ("parts",),
    "ExpTransform": ("domain",),
    "PowerTransform": ("exponent",),
    "SigmoidTransform": (),
    "SoftplusTransform": (),
}
ATTRIBUTE_NAMES = {"base_distribution": "base_dist"}
ARGUMENT_NAMES = DISTRIBUTION_ARGUMENTS | TRANSFORM_ARGUMENTS
CLASSES = {name: getattr(dist, name) for name in DISTRIBUTION_ARGUMENTS} | {
    name: getattr(transforms, name) for name in TRANSFORM_ARGUMENTS
}


class UnsupportedPriorError(Exception):
    """A part of a prior is outside the allow-list."""


def encode_priors(priors: Mapping[str, dist.Distribution]) -> dict[str, Json]:
    """Encode each prior, or only its support if it is outside the allow-list."""
    encoded = {}
    for name, prior in priors.items():
        try:
            encoded[name] = _encode_instance(prior)
        except UnsupportedPriorError:
            encoded[name] = {"type": UNKNOWN_TYPE, "support": _encode_bounds(prior.support)}
    return encoded


def decode_priors(encoded: Mapping[str, Json]) -> dict[str, dist.Distribution]:
    return {name: _decode_value(prior) for name, prior in encoded.items()}


def _encode_instance(instance: dist.Distribution | transforms.Transform) -> Json:
    class_name = type(instance).__name__
    if CLASSES.get(class_name) is not type(instance):
        raise UnsupportedPriorError
    arguments = {
        name: _encode_value(getattr(instance, ATTRIBUTE_NAMES.get(name, name))) for name in ARGUMENT_NAMES[class_name]
    }
    return {"type": class_name, "arguments": arguments}


def _encode_value(value: object) -> Json | list[object] | float:
    if isinstance(value, list):
        return [_encode_value(item) for item in value]
    if isinstance(value, constraints.Constraint):
        return _encode_bounds(value)
    if isinstance(value, dist.Distribution | transforms.Transform):
        return _encode_instance(value)
    number = np.asarray(value)
    if number.shape != ():
        raise UnsupportedPriorError
    return float(number)


def _encode_bounds(constraint: constraints.Constraint) -> Json:
    constraint = getattr(constraint, "base_constraint", constraint)
    lower = getattr(constraint, "lower_bound", None)
    upper = getattr(constraint, "upper_bound", None)
    return {
        "type": "bounds",
        "lower": None if lower is None else float(lower),
        "upper": None if upper is None else float(upper),
    }


def _decode_value(encoded: Json | list[Json] | float) -> object:
    if isinstance(encoded, list):
        return [_decode_value(item) for item in encoded]
    if not isinstance(encoded, dict):
        return float(encoded)
    if encoded["type"] == "bounds":
        return _decode_bounds(encoded)
    if encoded["type"] == UNKNOWN_TYPE:
        # Statistics of a fitted model depend on which priors are not normal, never on their densities, so any
        # non-normal placeholder reproduces them.
        return dist.ImproperUniform(_decode_bounds(encoded["support"]), (), ())
    arguments = {name: _decode_value(encoded["arguments"][name]) for name in ARGUMENT_NAMES[encoded["type"]]}
    return CLASSES[encoded["type"]](**arguments)


def _decode_bounds(encoded: Json) -> constraints.Constraint:
    lower = encoded["lower"]
    upper = encoded["upper"]
    if lower is None:
        return constraints.real if upper is None else constraints.less_than(upper)
    if upper is None:
        return constraints.positive if lower == 0 else constraints.greater_than(lower)
    return constraints.interval(lower, upper)
