"""What `optimize(cov=)` means for a model's error options."""

from typing import NamedTuple

from jaxvcm.design.build import Design
from jaxvcm.error_models.request import ErrorRequest
from jaxvcm.errors import DataError
from jaxvcm.options import CovarianceKind, CovarianceType


class CovariancePlan(NamedTuple):
    """With `keeps_coefficients`, the error model must not change the textbook estimate."""

    request: ErrorRequest
    kind: CovarianceKind
    keeps_coefficients: bool


def resolve_covariance(design: Design, request: ErrorRequest, cov: CovarianceType) -> CovariancePlan:
    """Without a smoothed or pooled term, automatic options change only the covariance and the predictions."""
    kind = _select_kind(request, cov)
    if kind.startswith("HC") and any(component.is_latent for component in request.components):
        raise DataError(
            f"cov={cov!r} treats rows as independent, but correlation={request.options.correlation!r} has a latent "
            "effect. Leave cov out, or name the independent units with cluster=."
        )
    if cov == "model":
        return CovariancePlan(request.disable_automatic_options("dispersion", "correlation"), kind, False)
    if design.prior.drop_non_gaussian_priors().get_hyperpriors() or request.names_error_model:
        return CovariancePlan(request, kind, kind == "error_model")
    if design.family.is_biased_by_dispersion and cov == "auto":
        return CovariancePlan(request, kind, False)
    if kind in ("model", "error_model"):
        return CovariancePlan(request, "error_model", True)
    return CovariancePlan(request.disable_automatic_options("correlation"), kind, True)


def _select_kind(request: ErrorRequest, cov: CovarianceType) -> CovarianceKind:
    cluster = request.options.cluster
    if cluster and cov in ("HC0", "HC1", "error_model"):
        raise DataError(f"cov={cov!r} ignores the clusters {list(cluster)}. Use cov='robust' or 'CR1' with cluster=.")
    if cov == "CR1" and not cluster:
        raise DataError("cov='CR1' needs cluster=, the column of independent units. For rows use cov='HC1'.")
    if cov == "auto" or (cov == "model" and cluster):
        return request.get_default_covariance()
    if cov == "robust":
        return "CR2" if cluster else "HC3"
    return cov
