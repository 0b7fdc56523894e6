"""From the design of the formula's one predictor to that of all predictors of a family of classes."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import numpyro.distributions as dist
from scipy import sparse

from jaxvcm.core.arrays import pad_array
from jaxvcm.core.families import ResponseFamily
from jaxvcm.core.families.classes import ClassFamily
from jaxvcm.core.priors import ModelPrior
from jaxvcm.core.repeated_priors import repeat_prior
from jaxvcm.design.coefficient_maps import NamedLinearMap
from jaxvcm.design.columns import INTERCEPT_NAME
from jaxvcm.design.data.observations import Observations
from jaxvcm.design.spec import Spec
from jaxvcm.errors import DataError, format_list

MIN_CLASS_ROWS = 5
MIN_TESTED_CLASS_ROWS = 10


def check_class_spec(spec: Spec, family: ClassFamily) -> None:
    if family.is_ordered and find_intercept(spec) is None:
        raise DataError(
            "The cutpoints of family='ordinal' include the intercept. Remove '0 +' or '- 1' from the formula."
        )
    if spec.offset and spec.layout.copy_count > 1:
        raise DataError(
            "family='categorical' has a predictor for each class, so an offset is ambiguous. Make it an ordinary term."
        )


def find_intercept(spec: Spec) -> int | None:
    return next((index for index, column in enumerate(spec.columns) if not column.product), None)


def compute_class_weights(spec: Spec, data: Observations) -> np.ndarray:
    """Return the total weight of each class."""
    return np.bincount(data.values[spec.outcome], np.broadcast_to(data.weights, len(data)))


def find_testable_classes(spec: Spec, data: Observations) -> np.ndarray:
    """Return the mask of the classes with enough observations for their scores to be near normal."""
    return _count_observations(spec, data) >= MIN_TESTED_CLASS_ROWS


def build_tested_directions(spec: Spec, family: ResponseFamily, data: Observations) -> np.ndarray:
    """Return orthonormal combinations of the copies of the predictor that compare the testable classes.

    The shape is `(directions, copies)`. With fewer than two such classes, it has every direction.
    """
    copy_count = spec.layout.copy_count
    if not isinstance(family, ClassFamily) or copy_count == 1:
        return np.eye(1)
    is_testable = find_testable_classes(spec, data)
    if is_testable.sum() < 2:
        return np.eye(copy_count)
    vertices = np.pad(family.log_odds_matrix, ((1, 0), (0, 0)))[is_testable]
    return np.linalg.qr((vertices[1:] - vertices[0]).T)[0].T


def _count_observations(spec: Spec, data: Observations) -> np.ndarray:
    return np.maximum(np.bincount(data.values[spec.outcome]), compute_class_weights(spec, data))


def get_rare_class_warnings(spec: Spec, data: Observations) -> list[str]:
    outcome = spec.factors[spec.outcome]
    counts = _count_observations(spec, data)
    rare = [f"{label!r} ({count:.0f})" for label, count in zip(outcome.levels, counts) if count < MIN_CLASS_ROWS]
    if not rare:
        return []
    return [
        f"{outcome.name!r} has fewer than {MIN_CLASS_ROWS} rows in the class {format_list(rare)}, so the probability "
        "of that class is poorly determined. Merge it with another, or prefer fit() to optimize()."
    ]


def expand_prior(
    prior: ModelPrior, spec: Spec, family: ClassFamily, data: Observations, priors: Mapping[str, dist.Distribution]
) -> ModelPrior:
    """Give every log odds the `prior` of one predictor. Default intercepts are centered at the classes' shares."""
    copy_count, constant_count = spec.layout
    if constant_count and INTERCEPT_NAME in priors:
        raise DataError("family='ordinal' has cutpoints instead of an intercept. Remove 'Intercept' from priors=.")
    if copy_count > 1 and (names := [name for block in prior.blocks for name in block.non_gaussian or ()]):
        raise DataError(
            f"Under family='categorical' the prior of {names[0]!r} must be Normal: no other treats every pair of "
            "classes alike."
        )
    inverse = np.linalg.inv(family.log_odds_matrix)
    columns, *terms = (repeat_prior(block, inverse[:copy_count].sum(axis=1)) for block in prior.blocks)
    shape = (len(columns.loc) + constant_count,)
    loc = pad_array(columns.loc, shape).copy()
    intercept_index = find_intercept(spec)
    if intercept_index is not None and INTERCEPT_NAME not in priors:
        offset = np.average(
            data.get_values(spec.offset, 0.0) * np.ones(len(data)), weights=data.weights * np.ones(len(data))
        )
        centers = inverse @ (family.compute_marginal_log_odds(compute_class_weights(spec, data)) - offset)
        loc[intercept_index + len(spec.columns) * np.arange(copy_count)] = centers[:copy_count]
        loc[spec.layout.get_constant_slice(len(spec.columns))] = centers[copy_count:]
    columns = replace(
        columns,
        transform=pad_array(columns.transform, shape, 1),
        loc=loc,
        scale=pad_array(columns.scale, shape, family.link.column_prior_scale),
        learned=pad_array(columns.learned, shape),
        constrained=None if columns.constrained is None else pad_array(columns.constrained, shape),
    )
    return replace(prior, blocks=(columns, *terms))


def expand_null_directions(spec: Spec, directions: sparse.csc_array) -> sparse.csc_array:
    """Return each direction in each copy of the predictor."""
    copies = [_build_selector(spec, weights).T @ directions for weights in np.eye(spec.layout.copy_count)]
    return sparse.csc_array(sparse.hstack(copies))


def build_log_odds_selector(spec: Spec, family: ClassFamily, log_odds_index: int) -> sparse.csr_array:
    """Return the map from the coefficient vector to the formula's coefficients for one log odds, constants apart."""
    return _build_selector(spec, family.log_odds_matrix[log_odds_index, : spec.layout.copy_count])


def _build_selector(spec: Spec, weights: np.ndarray) -> sparse.csr_array:
    index = spec.layout.build_index(spec.block_sizes)[weights != 0]
    rows = np.broadcast_to(np.arange(spec.coefficient_count), index.shape)
    values = np.repeat(weights[weights != 0], spec.coefficient_count)
    shape = (spec.coefficient_count, sum(spec.expanded_block_sizes))
    return sparse.csr_array((values, (rows.ravel(), index.ravel())), shape=shape)


def get_class_prefixes(spec: Spec, family: ClassFamily) -> list[str]:
    """Return what precedes the names of the coefficients of each log odds that has its own."""
    outcome = spec.factors[spec.outcome]
    return [""] if family.is_ordered else [f"{outcome.name}[{label}]:" for label in outcome.levels[1:]]


def expand_reported_maps(spec: Spec, family: ClassFamily, maps: dict[str, NamedLinearMap]) -> dict[str, NamedLinearMap]:
    """Return the printed coefficients of all log odds, with those of the ordinary columns first."""
    expanded: dict[str, NamedLinearMap] = {}
    for index, prefix in enumerate(get_class_prefixes(spec, family)):
        selector = build_log_odds_selector(spec, family, index)
        expanded |= {prefix + name: each._replace(matrix=each.matrix @ selector) for name, each in maps.items()}
    if family.is_ordered:
        intercept = expanded.pop(INTERCEPT_NAME).matrix.toarray()
        labels = family.label_log_odds(spec.factors[spec.outcome].levels)
        for label, row in zip(labels, family.log_odds_matrix):
            intercept[0, spec.layout.get_constant_slice(len(spec.columns))] = row[1:]
            expanded[f"cutpoint[{label}]"] = NamedLinearMap(sparse.csr_array(-intercept))
    return dict(sorted(expanded.items(), key=lambda item: item[1].labels is not None))
