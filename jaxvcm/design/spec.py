"""The model specification: immutable plain data, learned from the training rows, that prediction needs."""

from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
import pandas as pd

from jaxvcm.core.predictors import PredictorLayout
from jaxvcm.design.data.frames import Label, convert_from_days
from jaxvcm.design.formula.expressions import split_modifier
from jaxvcm.design.term_bases import TermBasis
from jaxvcm.options import BasisKind, EdgeRule, SmoothingKind

type FactorKind = Literal["number", "category", "date", "duration", "pair"]

# A product of factors. Each is a source (the canonical text of a column or expression) and a level index,
# which is None unless the factor is categorical. The empty product is the constant 1.
type Product = tuple[tuple[str, int | None], ...]

MIN_FULLY_PRINTED_MAGNITUDE = 1e4


@dataclass(frozen=True)
class Factor:
    """A column or expression. `constants` are the means and sds inside `center` and `scale`, in evaluation order.

    Encoded values are level indices for a category, days for a date or duration, and float64 numbers otherwise.
    The modifier of a surface is a `"pair"` of `components`, whose encoded values have shape (points, 2).
    """

    name: str
    kind: FactorKind
    levels: tuple[Label, ...] = ()
    constants: tuple[float, ...] = ()
    timezone: str | None = None
    components: tuple[Factor, ...] = ()

    @property
    def is_categorical(self) -> bool:
        return self.kind == "category"

    @property
    def main_effect_name(self) -> str:
        """The name of the varying intercept along this factor: `s(z)` or `s(u, v)`."""
        return f"s{self.name}" if self.components else f"s({self.name})"

    def decode_values(self, values: np.ndarray) -> np.ndarray | pd.Index | list[Label]:
        """Convert encoded `values` to the labels, dates, durations or numbers of the input table."""
        if self.is_categorical:
            return [self.levels[level_index] for level_index in values]
        if self.kind == "number":
            return values
        assert self.kind != "pair", "Decode each of the components."
        return convert_from_days(self.kind, values, self.timezone)

    def format_value(self, value: float, digit_count: int | None = None) -> str:
        """Format one encoded value. `digit_count` overrides the significant digits of a number."""
        if self.components:
            return (
                f"({', '.join(each.format_value(x, digit_count) for each, x in zip(self.components, np.ravel(value)))})"
            )
        if self.kind != "number":
            return str(self.decode_values(np.array([value]))[0]).removesuffix(" 00:00:00")
        if digit_count is None:
            digit_count = 5 if abs(value) < MIN_FULLY_PRINTED_MAGNITUDE else 12
        return f"{value:.{digit_count}g}"


@dataclass(frozen=True)
class Column:
    """An ordinary (fixed-effect) column, which enters the design matrix as (product - center) / scale."""

    name: str
    product: Product
    center: float
    scale: float


@dataclass(frozen=True)
class TermOptions:
    """The options of a `vc` or `s` call as written. None selects the default.

    For a surface these are the options along its first modifier, and `second` holds those along the other.
    """

    bins: int | None = None
    edges: EdgeRule | tuple[float | str, ...] | None = None
    range: tuple[float | str, float | str] | None = None
    basis: BasisKind | None = None
    smooth: SmoothingKind | Literal["none"] | None = None
    second: TermOptions | None = None

    @property
    def margins(self) -> list[TermOptions]:
        return [self] if self.second is None else [replace(self, second=None), self.second]

    @property
    def is_binned(self) -> bool:
        return self.bins is not None or self.edges is not None

    def replace_bin_count(self, bin_count: int) -> TermOptions:
        """Return these options with `bin_count` bins. Listed edges are reduced to their range."""
        options = replace(self, bins=bin_count, second=self.second and self.second.replace_bin_count(bin_count))
        if isinstance(self.edges, tuple):
            return replace(options, edges=None, range=(self.edges[0], self.edges[-1]))
        return options


@dataclass(frozen=True, kw_only=True)
class Term:
    """The deviation of a varying coefficient from its mean, which is the ordinary column of index `mean_column`.

    The covariate enters as (covariate - center), with root mean square `covariate_rms`. For an automatic
    intercept, `parent_term` names the term whose basis it shares. `merged_edge_count` counts tied quantile edges.
    If each group of the modifier has a curve, `along` is the source of its argument. The effects of terms with the same
    `correlation_set` are correlated within each group.
    """

    name: str
    covariate: Product
    modifier: str
    options: TermOptions
    basis: TermBasis
    mean_column: int | None = None
    parent_term: str | None = None
    merged_edge_count: int = 0
    center: float = 0.0
    covariate_rms: float = 1.0
    along: str | None = None
    correlation_set: int | None = None

    @property
    def coefficient_count(self) -> int:
        return self.basis.coefficient_count

    @property
    def basis_key(self) -> tuple[object, ...]:
        """A key that is equal for terms that span the same functions of the same modifier."""
        edges = tuple(margin.edges for margin in self.basis.margins)
        return self.modifier, self.basis.kind, edges, self.along, self.coefficient_count

    @property
    def is_surface(self) -> bool:
        return len(self.basis.margins) > 1

    @property
    def margins(self) -> list[Term]:
        """A view of the term along each of its modifiers, for code that reads one modifier's values and bins."""
        if not self.is_surface:
            return [self]
        pairs = zip(split_modifier(self.modifier), self.basis.margins)
        return [replace(self, modifier=source, basis=basis) for source, basis in pairs]

    def compute_units(self) -> np.ndarray:
        """Return, for each coefficient, the value that changes a typical row's linear predictor by about 1."""
        return self.basis.compute_units() / self.covariate_rms


@dataclass(frozen=True, eq=False, kw_only=True)
class EffectMap:
    """Given the coefficients b, the absorbed effects are `intercepts - slopes @ b`.

    Each array has a row for each level of each of `sources`, which omit redundant factors. The sum of `null_vector`
    over a row's levels is zero if their total effect is estimable. `rank` includes the intercept.
    """

    sources: tuple[str, ...]
    intercepts: np.ndarray
    slopes: np.ndarray
    level_weights: np.ndarray
    null_vector: np.ndarray
    rank: int


@dataclass(frozen=True, kw_only=True)
class Absorption:
    """The factors after a formula's `|`, and the rows and terms that they remove. A design sets `effects`."""

    sources: tuple[str, ...]
    singleton_count: int = 0
    zero_count: int = 0
    removed_terms: tuple[str, ...] = ()
    removed_automatic_terms: tuple[str, ...] = ()
    effects: EffectMap | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True, kw_only=True)
class Spec:
    """The factors, columns and terms of a model.

    `outcome`, `weights`, `offset` and `trials` are sources, and so keys of `factors`. `outcome_center` and
    `outcome_scale` are a typical value of the linear predictor and a large change in it. The last
    `block_diagonal_term_count` terms share the largest grouping factor.
    """

    formula: str
    family_name: str
    outcome: str
    factors: dict[str, Factor]
    columns: tuple[Column, ...]
    terms: tuple[Term, ...]
    outcome_center: float
    outcome_scale: float
    weights: str | None = None
    offset: str | None = None
    trials: str | None = None
    block_diagonal_term_count: int = 0
    dropped_row_count: int = 0
    absorption: Absorption | None = None
    class_layout: PredictorLayout | None = None  # the predictors of a family of classes

    @property
    def layout(self) -> PredictorLayout:
        return self.class_layout or PredictorLayout()

    @property
    def expanded_block_sizes(self) -> list[int]:
        """The `block_sizes` of the coefficient vector, which holds those of every predictor."""
        return self.layout.expand_sizes(self.block_sizes)

    @property
    def absorbed_sources(self) -> tuple[str, ...]:
        return () if self.absorption is None else self.absorption.sources

    @property
    def absorbed_effects(self) -> EffectMap | None:
        return None if self.absorption is None else self.absorption.effects

    @property
    def absorbed_count(self) -> int:
        """The number of linearly independent absorbed effects, beyond the intercept."""
        return 0 if self.absorbed_effects is None else self.absorbed_effects.rank - 1

    @property
    def marginal_terms(self) -> list[Term]:
        """The terms, with each surface replaced by its two `margins`."""
        return [margin for term in self.terms for margin in term.margins]

    def absorbs_main_effect(self, modifier: str) -> bool:
        """Return whether s(`modifier`) was left out because the absorbed effects span it."""
        absorption = self.absorption
        names = () if absorption is None else (*absorption.removed_terms, *absorption.removed_automatic_terms)
        return self.factors[modifier].main_effect_name in names

    def replace_effects(self, effects: EffectMap | None) -> Spec:
        return self if self.absorption is None else replace(self, absorption=replace(self.absorption, effects=effects))

    @property
    def block_sizes(self) -> list[int]:
        """The number of coefficients in each block of one predictor: the ordinary columns, and then each term."""
        return [len(self.columns), *(term.coefficient_count for term in self.terms)]

    @property
    def coefficient_count(self) -> int:
        return sum(self.block_sizes)

    def get_block_index(self, term: Term) -> int:
        return 1 + [other.name for other in self.terms].index(term.name)
