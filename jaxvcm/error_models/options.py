"""The options `dispersion`, `correlation`, `cluster` and `weight_type`, as text."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from jaxvcm.design.formula.expressions import Expression, parse_expression
from jaxvcm.design.formula.terms import find_used_columns, get_source_columns, parse_formula
from jaxvcm.design.formula.tokens import quote_name
from jaxvcm.errors import DataError, FormulaError, check_choice
from jaxvcm.options import WeightType

AUTO = "auto"
NONE = "none"
MAX_CLUSTER_WAYS = 2
DISPERSION_OUTCOME = "log dispersion"
CORRELATION_SYNTAX = "'auto', 'none', 'ar1(time)', 'ar1(time, groups=unit)', 'shared(day)', or a sum of the last two"


@dataclass(frozen=True)
class CorrelationTerm:
    """One summand of `correlation`. `source` and `groups` are columns or expressions."""

    kind: Literal["ar1", "shared"]
    source: str
    groups: str | None = None
    has_nugget: bool = False

    def __str__(self) -> str:
        groups = f", groups={self.groups}" if self.groups else ""
        return f"{self.kind}({self.source}{groups}{', nugget=True' if self.has_nugget else ''})"


@dataclass(frozen=True, kw_only=True)
class ErrorOptions:
    dispersion: str = NONE
    correlation: str = NONE
    cluster: tuple[str, ...] = ()
    weight_type: WeightType = "frequency"

    def __str__(self) -> str:
        parts = [f"dispersion={self.dispersion!r}", f"correlation={self.correlation!r}"]
        if self.weight_type != "frequency":
            parts.append(f"weight_type={self.weight_type!r}")
        if self.cluster:
            parts.append(f"cluster={self.cluster[0] if len(self.cluster) == 1 else list(self.cluster)!r}")
        return ", ".join(parts)

    @property
    def dispersion_formula(self) -> str | None:
        """The formula of the dispersion model, if it is named."""
        return None if self.dispersion in (AUTO, NONE) else build_dispersion_formula(self.dispersion)

    @property
    def correlation_terms(self) -> list[CorrelationTerm]:
        return [] if self.correlation in (AUTO, NONE) else parse_correlation(self.correlation)

    def find_columns(self) -> list[str]:
        """Return the columns of the data that these options name."""
        sources = [source for term in self.correlation_terms for source in (term.source, term.groups) if source]
        names = [name for source in sources for name in get_source_columns(source)]
        if formula := self.dispersion_formula:
            names += find_used_columns(formula).names[1:]
        return list(dict.fromkeys([*names, *self.cluster]))


def build_error_options(
    dispersion: str, correlation: str, cluster: str | Sequence[str] | None, weight_type: WeightType | None
) -> ErrorOptions:
    """Validate the options' syntax."""
    if not isinstance(dispersion, str):
        raise DataError(f"dispersion must be 'auto', 'none' or terms such as 's(z) + x'; got {dispersion!r}.")
    if not isinstance(correlation, str):
        raise DataError(f"correlation must be {CORRELATION_SYNTAX}; got {correlation!r}.")
    if weight_type is not None:
        check_choice("weight_type", weight_type, WeightType)
    options = ErrorOptions(
        dispersion=dispersion.strip().removeprefix("~").strip(),
        correlation=correlation.strip(),
        cluster=parse_cluster(cluster),
        weight_type=weight_type or "frequency",
    )
    formula = options.dispersion_formula
    if formula and (find_used_columns(formula).has_dot or () not in parse_formula(formula, []).ordinary_terms):
        raise FormulaError(f"dispersion={dispersion!r} must name its columns and keep its intercept.")
    options.find_columns()
    return options


def build_dispersion_formula(terms: str) -> str:
    return f"{quote_name(DISPERSION_OUTCOME)} ~ {terms}"


def parse_cluster(cluster: str | Sequence[str] | None) -> tuple[str, ...]:
    names = [] if cluster is None else [cluster] if isinstance(cluster, str) else cluster
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise DataError(f"cluster= names a column or two; got a {type(cluster).__name__}. Add it to the data first.")
    if len(set(names)) > MAX_CLUSTER_WAYS:
        raise DataError(f"cluster= names one column, or two for two-way clustering; got {cluster!r}.")
    return tuple(dict.fromkeys(names))


def parse_correlation(text: str) -> list[CorrelationTerm]:
    error = FormulaError(f"correlation must be {CORRELATION_SYNTAX}; got {text!r}.")
    terms = []
    for call in parse_expression(text).split_sum():
        if call.function not in ("ar1", "shared"):
            raise error
        positional, keywords = call.get_arguments()
        allowed_keywords = {"groups", "nugget"} if call.function == "ar1" else set()
        if len(positional) != 1 or not allowed_keywords.issuperset(keywords):
            raise error
        terms.append(_build_term(call, positional[0], keywords))
    if len({term.kind for term in terms}) < len(terms):
        raise error
    return terms


def _build_term(call: Expression, argument: Expression, keywords: dict[str, Expression]) -> CorrelationTerm:
    has_nugget = keywords["nugget"].evaluate_literal() if "nugget" in keywords else False
    if not isinstance(has_nugget, bool):
        raise FormulaError(f"nugget must be True or False; got {has_nugget!r}.")
    return CorrelationTerm(
        kind="ar1" if call.function == "ar1" else "shared",
        source=argument.source,
        groups=keywords["groups"].source if "groups" in keywords else None,
        has_nugget=has_nugget,
    )
