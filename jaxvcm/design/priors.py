"""The prior of a model: defaults, which are invariant to the units of the data, and the user's replacements."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import numpyro.distributions as dist

from jaxvcm.core.families import ResponseFamily
from jaxvcm.core.priors import ModelPrior, NonGaussianPrior, Prior
from jaxvcm.core.scale_models import get_scale_site
from jaxvcm.design.correlated_terms import find_correlated_blocks
from jaxvcm.design.spec import Spec, Term
from jaxvcm.errors import DataError, format_suggestion


class PriorTarget(NamedTuple):
    """The innovations to which a name in `priors=` refers. In the units of the data, each is multiplied by `unit`."""

    block_index: int
    innovation_index: np.ndarray
    unit: np.ndarray


def get_prior_targets(spec: Spec) -> dict[str, PriorTarget]:
    """Return the target of each name that accepts a prior on coefficients."""
    targets = {
        column.name: PriorTarget(0, np.array(column_index), np.array(spec.outcome_scale / column.scale))
        for column_index, column in enumerate(spec.columns)
        if column.product or spec.absorption is None
    }
    for block_index, term in enumerate(spec.terms, 1):
        for suffix, index in term.basis.get_prior_indices().items():
            unit = spec.outcome_scale * term.compute_units()[index]
            targets[f"{term.name}.{suffix}"] = PriorTarget(block_index, index, unit)
    return targets


def get_prior_names(spec: Spec, family: ResponseFamily) -> list[str]:
    return [*get_prior_targets(spec), *_get_scale_names(spec), *_get_correlation_sites(spec), *family.parameter_specs]


def check_priors(priors: Mapping[str, dist.Distribution], spec: Spec, family: ResponseFamily) -> None:
    known_names = get_prior_names(spec, family)
    # A sweep can replace a penalized basis by segments, so priors on levels and slopes are accepted in advance.
    sweep_names = [
        f"{term.name}.{suffix}" for term in spec.terms if term.basis.is_numeric for suffix in ("level", "slope")
    ]
    positive_names = _get_scale_names(spec)
    positive_names += [name for name, parameter in family.parameter_specs.items() if parameter.is_positive]
    for name, prior in priors.items():
        if name not in known_names + sweep_names:
            suggestion = format_suggestion(name, known_names)
            raise DataError(f"priors= names {name!r}, which this model does not have. {suggestion}")
        if not isinstance(prior, dist.Distribution) or prior.shape() != () or prior.is_discrete:
            raise DataError(
                f"The prior of {name!r} must be a continuous NumPyro distribution of one number, such as "
                f"numpyro.distributions.Normal(0, 1); got {prior!r}."
            )
        if name in positive_names and not getattr(prior.support, "lower_bound", -np.inf) >= 0:
            raise DataError(f"{name!r} is positive, but its prior is not. Use one such as HalfNormal or LogNormal.")
        lower, upper = getattr(prior.support, "lower_bound", -np.inf), getattr(prior.support, "upper_bound", np.inf)
        if name in _get_correlation_sites(spec) and not -1 <= lower < upper <= 1:
            raise DataError(f"{name!r} lies in (-1, 1), but its prior does not. Use one such as Uniform(-1, 1).")


def build_model_prior(
    spec: Spec,
    family: ResponseFamily,
    centering_constraints: list[np.ndarray | None],
    priors: Mapping[str, dist.Distribution],
) -> ModelPrior:
    blocks = [_build_column_prior(spec, family, priors)]
    for term, constraint in zip(spec.terms, centering_constraints):
        block = term.basis.build_prior(term.name, spec.outcome_scale, term.covariate_rms, family.link)
        if constraint is not None and not _absorbs_mean(term, priors):
            mean_component = np.outer(term.basis.compute_constant_direction(), constraint @ block.transform)
            block = replace(block, transform=block.transform - mean_component)
        scale_name = get_scale_site(term.name)
        if term.basis.is_penalized and scale_name in priors:
            block = replace(block, scale_model=block.scale_model.replace_scale_prior(priors[scale_name]))
        blocks.append(block)
    for name, target in get_prior_targets(spec).items():
        if name in priors:
            blocks[target.block_index] = _apply_user_prior(blocks[target.block_index], name, target, priors[name])
    defaults = family.build_default_priors(spec.outcome_scale)
    parameters = {name: priors.get(name, default) for name, default in defaults.items()}
    correlated_blocks = tuple(
        replace(each, priors={name: priors.get(name, default) for name, default in each.priors.items()})
        for each in find_correlated_blocks(spec)
    )
    return ModelPrior(tuple(blocks), parameters, spec.block_diagonal_term_count, correlated_blocks=correlated_blocks)


def _get_correlation_sites(spec: Spec) -> list[str]:
    return [name for blocks in find_correlated_blocks(spec) for name in blocks.site_names]


def _get_scale_names(spec: Spec) -> list[str]:
    return [get_scale_site(term.name) for term in spec.terms if term.basis.is_penalized]


def _absorbs_mean(term: Term, priors: Mapping[str, dist.Distribution]) -> bool:
    """Return whether the user's prior is on the term's levels, which then include the mean and are not centered."""
    return term.mean_column is not None and not term.basis.is_penalized and f"{term.name}.level" in priors


def _build_column_prior(spec: Spec, family: ResponseFamily, priors: Mapping[str, dist.Distribution]) -> Prior:
    column_count = len(spec.columns)
    is_intercept = np.array([not column.product for column in spec.columns])
    scale = np.full(column_count, family.link.column_prior_scale)
    if not is_intercept.any():  # The other columns must then account for the outcome's mean.
        scale = scale + 2 * abs(spec.outcome_center) / spec.outcome_scale
    # An absorbed mean is fixed at 0, unless it has a prior of its own.
    absorbed_columns = {term.mean_column for term in spec.terms if _absorbs_mean(term, priors)}
    constrained = np.array(
        [index in absorbed_columns and column.name not in priors for index, column in enumerate(spec.columns)]
    )
    return Prior(
        transform=np.full(column_count, spec.outcome_scale),
        loc=np.where(is_intercept, spec.outcome_center / spec.outcome_scale, 0.0),
        scale=scale,
        learned=np.zeros(column_count, bool),
        name="columns",
        constrained=constrained if constrained.any() else None,
    )


def _apply_user_prior(block: Prior, name: str, target: PriorTarget, prior: dist.Distribution) -> Prior:
    if type(prior) is not dist.Normal:
        non_gaussian = {
            **(block.non_gaussian or {}),
            name: NonGaussianPrior(prior, target.innovation_index, target.unit),
        }
        return replace(block, non_gaussian=non_gaussian)
    loc = block.loc.copy()
    scale = block.scale.copy()
    loc[target.innovation_index] = float(prior.loc) / target.unit
    scale[target.innovation_index] = float(prior.scale) / target.unit
    return replace(block, loc=loc, scale=scale)
