"""Main effects at the means of the varying covariates.

`curve("s(z)")` is the main effect where every covariate x_j is zero, which can be far outside the data. At their means
it is s(z) + sum_j mean(x_j) (beta_j(z) - mean(beta_j)), the profile along z of a typical row.
"""

from dataclasses import replace
from typing import overload

from jaxvcm.design.spec import Term
from jaxvcm.records import AverageRecord, CurveRecord, FitRecord, ModelRecord


def get_covariate_means(record: CurveRecord, modifier: str) -> dict[str, float]:
    """Return the mean covariate of each term along `modifier`, by term name, if the record holds it."""
    spec = record.structure.spec
    column_means = {column.product: column.center for column in spec.columns}
    means = {}
    for term in spec.terms:
        if not term.covariate or (term.along or term.modifier) != modifier:
            continue
        if stored_mean := term.center or column_means.get(term.covariate):
            means[term.name] = stored_mean
        elif record.design is not None:
            means[term.name] = record.design.data.summarize_product(term.covariate).mean
    return means


def center_main_effect(record: CurveRecord, term: Term) -> CurveRecord:
    """Return a record in which the curve of `term`, if it is a main effect, is at the covariates' means.

    Only that curve is valid: the returned record must not be used for predictions.
    """
    means = {} if term.covariate else get_covariate_means(record, term.modifier)
    return _shift_origins(record, means) if means else record


@overload
def _shift_origins[Record: ModelRecord](record: Record, origins: dict[str, float]) -> Record: ...
@overload
def _shift_origins(record: AverageRecord, origins: dict[str, float]) -> AverageRecord: ...
def _shift_origins(record: CurveRecord, origins: dict[str, float]) -> CurveRecord:
    if isinstance(record, AverageRecord):
        return replace(record, fits={bins: _shift_origins(fit, origins) for bins, fit in record.weighted_fits.items()})
    if isinstance(record, FitRecord) and record.choice is not None:
        record = replace(record, choice=replace(record.choice, stack=_shift_origins(record.choice.stack, origins)))
    spec = record.structure.spec
    terms = tuple(replace(term, center=term.center - origins.get(term.name, 0.0)) for term in spec.terms)
    return replace(record, structure=replace(record.structure, spec=replace(spec, terms=terms)))
