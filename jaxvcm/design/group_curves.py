"""The terms that `groups=` adds to a curve, and the curve of one group."""

from dataclasses import dataclass, fields, replace

import numpy as np

from jaxvcm.design.data.observations import Observations
from jaxvcm.design.formula.terms import get_group_name
from jaxvcm.design.spec import Factor, Spec, Term
from jaxvcm.design.term_bases import GroupCurveBasis, TermBasis
from jaxvcm.errors import DataError, format_suggestion

MIN_FUNCTION_COUNT = 4
MAX_FUNCTION_COUNT = 8
ROWS_PER_FUNCTION = 2


@dataclass(frozen=True, kw_only=True)
class SingleGroupTerm(Term):
    """The `population` curve plus the `deviations` of one group. It is a view for curves, and is not in a `Spec`."""

    population: Term
    deviations: Term
    level_index: int


def build_group_curve_basis(curve: TermBasis, factor: Factor, groups: np.ndarray, z: np.ndarray) -> GroupCurveBasis:
    """Return a basis in the coordinate of the population's `curve`, of a size that a typical group supports."""
    function_count = int(np.median(np.bincount(groups))) // ROWS_PER_FUNCTION + 1
    function_count = min(max(function_count, MIN_FUNCTION_COUNT), MAX_FUNCTION_COUNT, len(np.unique(z)))
    if curve.is_periodic:
        function_count |= 1  # a sine for each cosine
    positions = curve.get_positions()
    knots = curve.edges if positions else (curve.edges[0], curve.edges[-1])
    return GroupCurveBasis(len(factor.levels), function_count, knots, positions or (0.0, 1.0), curve.is_periodic)


def find_population_term(spec: Spec, term: Term) -> Term | None:
    """Return the curve that the groups' curves of `term` deviate from, if the model has one."""
    matches = (other for other in spec.terms if (other.covariate, other.modifier) == (term.covariate, term.along))
    return next(matches, None)


def find_single_group_term(spec: Spec, name: str) -> SingleGroupTerm | None:
    """Return the curve of a `name` such as `x[g=a]`, or None if it does not have that form."""
    for term in spec.terms:
        population = None if term.along is None else find_population_term(spec, term)
        if population is None:
            continue
        prefix = f"{population.name}[{get_group_name(term.modifier)}="
        if name.startswith(prefix) and name.endswith("]"):
            label = name[len(prefix) : -1]
            labels = list(map(str, spec.factors[term.modifier].levels))
            if label not in labels:
                raise DataError(f"{term.name} has no group {label!r}. {format_suggestion(label, labels)}")
            view = SingleGroupTerm(
                **{field.name: getattr(population, field.name) for field in fields(Term)},
                population=population,
                deviations=term,
                level_index=labels.index(label),
            )
            return replace(view, name=name)
    return None


def compute_group_loadings(term: Term, data: Observations) -> list[np.ndarray]:
    """Return what multiplies each of a group's coefficients, in each row."""
    along = None if term.along is None else data.values[term.along]
    covariate = data.compute_product(term.covariate) - term.center
    weights = term.basis.evaluate_rows(np.zeros(len(data), int), along, "constant")[1]
    return [weight * covariate for weight in weights]
