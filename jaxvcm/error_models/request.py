"""The error options of a `Model`, validated against its data before anything is fitted."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from jaxvcm.core.arrays import Array
from jaxvcm.design.build import Design
from jaxvcm.design.data.factors import learn_factor
from jaxvcm.design.data.frames import find_complete_rows, require_columns
from jaxvcm.design.limits import MAX_COEFFICIENT_COUNT
from jaxvcm.error_models.components import Component, build_component
from jaxvcm.error_models.dispersion import build_dispersion_design, has_group_terms
from jaxvcm.error_models.options import AUTO, NONE, ErrorOptions
from jaxvcm.error_models.working_design import needs_dense_gram
from jaxvcm.errors import DataError
from jaxvcm.options import CovarianceKind


@dataclass(frozen=True, eq=False, kw_only=True)
class ErrorRequest:
    """`frame` has the training rows. `dispersion_design` and `components` are those that `options` name.

    `selected_designs` caches the dispersion designs that `"auto"` has built, by their terms, for further outcomes.
    """

    options: ErrorOptions
    frame: pd.DataFrame
    dispersion_design: Design | None
    components: tuple[Component, ...]
    cluster_ids: np.ndarray | None
    weight_scale: float
    selected_designs: dict[str, Design] = field(default_factory=dict)

    @property
    def names_error_model(self) -> bool:
        return self.dispersion_design is not None or bool(self.components)

    def get_precision(self, design: Design) -> Array:
        return design.data.weights if self.options.weight_type == "precision" else 1.0

    def get_default_covariance(self) -> CovarianceKind:
        if self.options.cluster:
            return "CR2"
        return "HC3" if self.options.weight_type == "sampling" else "model"

    def replace_cluster(self, names: tuple[str, ...]) -> ErrorRequest:
        options = replace(self.options, cluster=names)
        return replace(self, options=options, cluster_ids=encode_clusters(self.frame, names))

    def disable_automatic_options(self, *option_names: str) -> ErrorRequest:
        options = self.options
        names = [name for name in option_names if getattr(options, name) == AUTO]
        return replace(self, options=replace(options, **dict.fromkeys(names, NONE)))  # type: ignore[arg-type]


def build_error_request(options: ErrorOptions, design: Design, frame: pd.DataFrame) -> ErrorRequest:
    dispersion_design = None
    if options.dispersion_formula:
        if not has_dispersion(design):
            raise DataError(
                f"dispersion= does not apply to family={design.family.name!r} on these data, where the mean determines "
                "the variance or the family defines it. Leave it out."
            )
        dispersion_design = build_dispersion_design(options.dispersion, frame)
    is_latent = not design.family.is_quadratic
    components = tuple(build_component(term, frame, is_latent) for term in options.correlation_terms)
    if has_group_terms(dispersion_design) and any(component.is_latent for component in components):
        raise DataError(
            f"dispersion={options.dispersion!r} gives each group a variance, which cannot be told from the latent "
            f"effect of correlation={options.correlation!r}. Remove the group term, or use cluster= instead."
        )
    if message := get_component_error(design, options, components, MAX_COEFFICIENT_COUNT):
        raise DataError(f"correlation={options.correlation!r} cannot be used: {message}.")
    return ErrorRequest(
        options=options,
        frame=frame,
        dispersion_design=dispersion_design,
        components=components,
        cluster_ids=encode_clusters(frame, options.cluster),
        weight_scale=float(learn_factor(design.spec.weights, frame)[1].mean()) if design.spec.weights else 1.0,
    )


def has_dispersion(design: Design) -> bool:
    """Return whether the outcome's variance can differ from its family's, which that of one trial cannot."""
    is_single_trial = design.family.uses_trials and np.max(design.data.get_values(design.spec.trials, 1.0)) < 2
    return design.family.dispersion_name is not None and not is_single_trial


def get_component_error(
    design: Design, options: ErrorOptions, components: Sequence[Component], max_dense_size: int
) -> str | None:
    """Return why the design cannot have these components, or None."""
    if components and design.family.has_classes:
        return f"family={design.family.name!r} has no correlation model. Use cluster=, or a group effect (1 | g)"
    if components and design.spec.absorption is not None:
        return "the formula has absorbed effects. Name the independent units with cluster=, or write the factor as C(g)"
    has_counts = options.weight_type == "frequency" and np.any(design.data.weights != 1)
    if has_counts and not all(component.is_latent for component in components):
        return "frequency weights repeat a row at one time. Add nugget=True, or pass weight_type='precision'"
    if components and options.weight_type == "sampling" and not options.cluster:
        return "sampling weights need a design-based covariance. Name the independent units with cluster= instead"
    if needs_dense_gram(design, components) and design.spec.coefficient_count > max_dense_size:
        return (
            f"it couples the model's groups, which needs a dense matrix of {design.spec.coefficient_count:,} "
            f"coefficients; the limit is {max_dense_size:,}. Use cluster= instead"
        )
    return None


def encode_clusters(frame: pd.DataFrame, names: tuple[str, ...]) -> np.ndarray | None:
    """Return ids from 0, in shape `(ways, rows)`, or None without `names`."""
    require_columns(frame, names, DataError)
    find_complete_rows(frame, list(names), None)
    ways = []
    for name in names:
        cluster_ids, labels = pd.factorize(frame[name])
        if len(labels) < 2:
            raise DataError(f"Clustering needs at least two clusters, but {name!r} is constant. Use cov='robust'.")
        ways.append(cluster_ids)
    return np.array(ways) if ways else None
