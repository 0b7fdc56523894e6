"""The values that each string option accepts. It imports nothing heavy, so the argument parser can use it."""

from typing import Literal, TypeAliasType, get_args

type FamilyName = Literal[
    "gaussian",
    "bernoulli",
    "binomial",
    "poisson",
    "negative_binomial",
    "student_t",
    "gamma",
    "beta",
    "quantile",
    "ordinal",
    "categorical",
]
type LinkName = Literal["identity", "log", "logit"]
type MissingPolicy = Literal["raise", "drop"]

type SplineKind = Literal["step", "linear", "cubic", "cyclic"]
type BasisKind = Literal["segments", "step", "linear", "cubic", "cyclic"]
type SmoothingKind = Literal["rw1", "rw2", "adaptive"]
type EdgeRule = Literal["uniform", "quantile"]

type SamplingMethod = Literal["nuts", "laplace"]
type InfluenceTarget = Literal["sign", "significance"]
type OptimizationMethod = Literal["mle", "map", "firth"]
type CovarianceType = Literal["auto", "model", "robust", "HC0", "HC1", "CR1", "error_model"]
# What `cov` resolves to. "kernel" is the sandwich of a quantile.
type CovarianceKind = Literal["model", "HC0", "HC1", "HC3", "CR1", "CR2", "error_model", "kernel"]
type WeightType = Literal["frequency", "precision", "sampling"]
type FloatType = Literal["float32", "float64"]

type CriterionName = Literal["waic", "loo"]
type SelectionRule = Literal["one_se", "max"]
type NullHypothesis = Literal["zero", "constant", "linear"]
type BandType = Literal["pointwise", "simultaneous"]
type EffectScale = Literal["link", "ratio"]
type MarginalEffectScale = Literal["response", "link", "ratio", "original"]
type PredictionScale = Literal["response", "original"]
type GroupPolicy = Literal["include", "exclude"]
type PredictionKind = Literal["mean", "link", "observation"]
type Extrapolation = Literal["error", "constant", "linear"]
type ResidualKind = Literal["response", "quantile"]


def get_choices(option_type: TypeAliasType) -> tuple[str, ...]:
    """Return the strings that one of the aliases above accepts."""
    return get_args(option_type.__value__)
