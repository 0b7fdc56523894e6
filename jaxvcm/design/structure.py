"""The part of a model that does not depend on the training rows: enough for curves, summaries and predictions."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import numpyro.distributions as dist
from scipy import sparse

from jaxvcm.core.families import ResponseFamily
from jaxvcm.core.families.classes import ClassFamily
from jaxvcm.design import coefficient_maps
from jaxvcm.design.class_predictors import build_log_odds_selector, expand_reported_maps, get_class_prefixes
from jaxvcm.design.coefficient_maps import NamedLinearMap
from jaxvcm.design.formula.terms import get_group_name, parse_categorical_call
from jaxvcm.design.group_curves import SingleGroupTerm, find_single_group_term
from jaxvcm.design.spec import Spec, Term
from jaxvcm.errors import DataError, format_list, format_suggestion

ESTIMABILITY_TOLERANCE = 1e-4  # On a linear map's null-space component, relative to its norm.


@dataclass(frozen=True, eq=False)
class NullSpace:
    """The directions of the coefficient vector that change no fitted value.

    `directions` has shape (coefficient_count, dimension), and is measured in `units`, of shape (coefficient_count,).
    """

    directions: sparse.csc_array
    units: np.ndarray

    @property
    def dimension(self) -> int:
        return self.directions.shape[1]

    def is_estimable(self, matrix: sparse.csr_array) -> np.ndarray:
        """Return whether each row of `matrix`, a linear map of the coefficients, is orthogonal to the null space."""
        if not self.dimension or not matrix.shape[0]:
            return np.ones(matrix.shape[0], bool)
        scaled = sparse.csr_array(matrix * self.units)
        null_space_component = abs(scaled @ self.directions).max(axis=1).toarray().ravel()
        return null_space_component <= ESTIMABILITY_TOLERANCE * np.sqrt((scaled * scaled).sum(axis=1))


@dataclass(frozen=True, eq=False)
class ModelStructure:
    """`priors` holds the user's priors only. `row_count` is the number of training rows.

    If each class has its own curves, `log_odds_index` selects those that `build_curve_map` returns.
    """

    spec: Spec
    family: ResponseFamily
    priors: Mapping[str, dist.Distribution]
    null_space: NullSpace
    row_count: int
    log_odds_index: int | None = None

    @property
    def coefficient_count(self) -> int:
        return sum(self.spec.expanded_block_sizes)

    @property
    def has_class_curves(self) -> bool:
        """Whether each class has its own curves, and none is selected."""
        return isinstance(self.family, ClassFamily) and not self.family.is_ordered and self.log_odds_index is None

    def describe_outcome(self) -> str:
        """Return the outcome's name, with the classes that the selected log odds compares."""
        outcome = self.spec.factors[self.spec.outcome]
        if self.log_odds_index is None:
            return outcome.name
        return f"{outcome.name} = {outcome.levels[self.log_odds_index + 1]} vs. {outcome.levels[0]}"

    def split_classes(self) -> dict[str, ModelStructure]:
        """Return a structure for each log odds that has its own curves, by the prefix of its coefficients' names."""
        if not (isinstance(self.family, ClassFamily) and self.has_class_curves):
            return {"": self}
        prefixes = get_class_prefixes(self.spec, self.family)
        return {prefix: replace(self, log_odds_index=index) for index, prefix in enumerate(prefixes)}

    def expand_map(self, matrix: sparse.csr_array) -> sparse.csr_array:
        """Return `matrix`, a map of the coefficients of one predictor, as a map of the coefficient vector."""
        if not isinstance(self.family, ClassFamily):
            return matrix
        return matrix @ build_log_odds_selector(self.spec, self.family, self.log_odds_index or 0)

    def find_term(self, name: str | None) -> Term:
        """Return the term with this name or alias. For None, return the only term that the formula names."""
        terms = self.spec.terms
        if not terms:
            raise DataError("This model has no varying term. Add one, as in vc(x, along=z).")
        if name is None:
            matches = [term for term in terms if term.parent_term is None]
        else:
            matches = [term for term in terms if term.name == name]
            matches = matches or [term for term in terms if name in self._get_aliases(term)]
            matches = matches or [term for term in terms if term.is_surface and name == term.name.replace(", ", ",")]
            if not matches and isinstance(name, str) and (view := find_single_group_term(self.spec, name)):
                return view
        if len(matches) > 1:
            raise DataError(f"Name one of the terms {format_list(repr(term.name) for term in matches)}.")
        if not matches:
            suggestion = format_suggestion(name, [term.name for term in terms])
            raise DataError(f"The model has no varying term {name!r}. {suggestion}")
        return matches[0]

    def get_factor_curves(self) -> list[list[Term]]:
        """Return each set of two or more terms that differ only in the level of their covariate's factor."""
        sets: dict[object, list[Term]] = {}
        for term in self.spec.terms:
            sources = frozenset(source for source, _ in term.covariate)
            sets.setdefault((sources, term.modifier, term.along), []).append(term)
        return [terms for terms in sets.values() if len(terms) > 1]

    def find_tested_terms(self, name: str | None) -> list[Term]:
        """Return the curves of all levels if `name` is their factor covariate, and otherwise the one term."""
        if prefix := next((each for each in self.split_classes() if each and str(name).startswith(each)), None):
            raise DataError(
                f"A test covers the curves of all classes, so that it does not depend on the reference. Name the term "
                f"{str(name).removeprefix(prefix)!r}, or read the simultaneous band of curve({name!r})."
            )
        sets = [terms for terms in self.get_factor_curves() if all(name in self._get_aliases(term) for term in terms)]
        if len(sets) == 1:
            return sets[0]
        term = self.find_term(name)
        if isinstance(term, SingleGroupTerm):
            raise DataError(
                f"The curve of one pooled group has no test. Test whether the groups differ with "
                f"test({term.deviations.name!r}), or read the band of curve({name!r})."
            )
        return [term]

    def get_block_index(self, term: Term) -> int:
        return self.spec.get_block_index(term)

    def build_curve_map(self, term: Term, z: np.ndarray) -> sparse.csr_array:
        """Return the map, of shape (len(z), coefficient_count), from the coefficients to the term's curve at `z`."""
        return self.expand_map(coefficient_maps.build_curve_map(self.spec, term, z))

    @cached_property
    def reported_maps(self) -> dict[str, NamedLinearMap]:
        """The printed coefficients by name: the ordinary columns, and then those of the terms."""
        maps = coefficient_maps.build_reported_maps(self.spec)
        return expand_reported_maps(self.spec, self.family, maps) if isinstance(self.family, ClassFamily) else maps

    @cached_property
    def reported_matrix(self) -> sparse.csr_array:
        """The matrices of `reported_maps`, stacked."""
        return sparse.vstack([linear_map.matrix for linear_map in self.reported_maps.values()], format="csr")

    @cached_property
    def reported_names(self) -> list[str]:
        """The name of each row of `reported_matrix`, such as `x.level[3]`."""
        names: list[str] = []
        for name, (_, labels) in self.reported_maps.items():
            names += [name] if labels is None else [f"{name}[{label}]" for label in labels]
        return names

    @property
    def reported_column_count(self) -> int:
        """The number of leading rows of `reported_matrix` that are ordinary columns."""
        return sum(linear_map.labels is None for linear_map in self.reported_maps.values())

    @cached_property
    def estimable_mask(self) -> np.ndarray:
        """Whether each row of `reported_matrix` is estimable."""
        return self.null_space.is_estimable(self.reported_matrix)

    @property
    def estimable_matrix(self) -> sparse.csr_array:
        return self.reported_matrix[self.estimable_mask]

    def _get_aliases(self, term: Term) -> set[str]:
        if term.along is not None:
            curve_name, group_name = term.name.rsplit("|", 1)
            curve_names = {curve_name, *(self._get_covariate_aliases(term) if term.covariate else ())}
            return {f"{name}{separator}{group_name}" for name in curve_names for separator in ("|", " | ")}
        modifier_name = self.spec.factors[term.modifier].name
        modifier_names = {modifier_name}
        if call := parse_categorical_call(term.modifier):
            modifier_names.add(call.argument.column or call.argument.source)
        if not term.covariate:
            patterns: tuple[str, ...] = ("{}", "s({})", "vc(1, along={})", "(1 | {})", "(1|{})")
            patterns += ("s{}",) if term.is_surface else ()
            return {"Intercept", "1", *(pattern.format(name) for pattern in patterns for name in modifier_names)}
        names = self._get_covariate_aliases(term)
        return names | {f"vc({name}, along={modifier})" for name in names for modifier in modifier_names}

    def _get_covariate_aliases(self, term: Term) -> set[str]:
        return set(map(":".join, itertools.product(*(self._get_factor_aliases(*part) for part in term.covariate))))

    def _get_factor_aliases(self, source: str, level_index: int | None) -> set[str]:
        factor = self.spec.factors[source]
        level_names = [] if level_index is None else [f"{factor.name}[{factor.levels[level_index]}]"]
        return {factor.name, source, get_group_name(source), *level_names}
