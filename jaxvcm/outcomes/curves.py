"""The curves of many outcomes at common points."""

import numpy as np
import pandas as pd

from jaxvcm.core.bases import compute_bin_limits
from jaxvcm.design.spec import Spec, Term
from jaxvcm.design.structure import ModelStructure
from jaxvcm.errors import DataError, check_probability
from jaxvcm.options import EffectScale
from jaxvcm.outcomes.record import OutcomeRecord
from jaxvcm.posterior.marginals import SUMMARY_COLUMNS, GaussianMarginal
from jaxvcm.records import EstimateRecord
from jaxvcm.runtime.memory import FLOAT64_BYTES, check_memory
from jaxvcm.statistics.class_curves import select_class
from jaxvcm.statistics.curves import compute_curve_table, convert_scale

TABLE_COPIES = 4


def format_class_term(prefix: str, term: Term) -> str:
    """Return a name such as `y[b]:x` for the class of `prefix`, where `y` stands for every outcome."""
    return f"y[{prefix.rpartition('[')[2]}{term.name}" if prefix else term.name


def find_curve_term(structure: ModelStructure, name: str | None) -> tuple[str, Term]:
    """Return the prefix that selects a class, which is empty unless each class has its own curves, and the term."""
    prefixes = list(structure.split_classes())
    if not structure.has_class_curves:
        return "", structure.find_term(name)
    label = str(name).partition("]:")[0].rpartition("[")[2]
    for prefix in prefixes:
        if prefix.endswith(f"[{label}]:"):
            return f"[{label}]:", structure.find_term(str(name).partition("]:")[2])
    example = format_class_term(prefixes[0], structure.spec.terms[0])
    raise DataError(f"Each class has its own curves, so term must name one, as in {example!r}; got {name!r}.")


def compute_curve_tables(
    record: OutcomeRecord, name: str | None, z: np.ndarray, index: np.ndarray, prob: float, scale: EffectScale
) -> np.ndarray:
    """Return the `SUMMARY_COLUMNS` of the outcomes at `index`, in shape `(4, outcomes, points)`."""
    check_probability(prob)
    shape = (len(SUMMARY_COLUMNS), len(index), len(z))
    subject = f"Curves of {len(index):,} outcomes at {len(z):,} points"
    check_memory(TABLE_COPIES * FLOAT64_BYTES * np.prod(shape), subject, "Pass fewer points in at=, or outcomes=.")
    class_suffix, term = find_curve_term(record.structure, name)
    tables = np.full(shape, np.nan)
    if record.means.shape[1]:
        matrix = record.structure.build_curve_map(term, z).toarray()
        left, right = record.covariance_index
        products = matrix[:, left] * matrix[:, right] * np.where(left == right, 1, 2)
        sd = np.sqrt(np.maximum(record.covariances[index] @ products.T, 0))
        tables = GaussianMarginal(record.means[index] @ matrix.T, sd, record.degrees_of_freedom[index, None]).summarize(
            prob
        )
    for position, member in enumerate(index.tolist()):
        if member in record.estimates:
            tables[:, position] = _compute_own_table(
                record.estimates[member], record.structure.spec, class_suffix, term, z, prob
            )
    return convert_scale(record.structure, tables, scale)


def _compute_own_table(
    estimate: EstimateRecord, spec: Spec, class_suffix: str, term: Term, z: np.ndarray, prob: float
) -> np.ndarray:
    """An outcome with gaps can have a shorter range, or fewer groups or classes, than `spec`. The rest is NaN."""
    table = np.full((len(SUMMARY_COLUMNS), len(z)), np.nan)
    structure = estimate.structure
    prefixes = [prefix for prefix in structure.split_classes() if prefix.endswith(class_suffix)]
    references = {each.factors[each.outcome].levels[:1] for each in (spec, structure.spec)}
    if not prefixes or (class_suffix and len(references) > 1):
        return table
    try:
        own_term = structure.find_term(term.name)
    except DataError:
        return table
    is_inside = np.ones(len(z), bool)
    if levels := spec.factors[term.modifier].levels:
        z = pd.Index(structure.spec.factors[own_term.modifier].levels).get_indexer(pd.Index(levels))[z]
        is_inside = z >= 0
    for values, margin in zip(z.reshape(len(z), -1).T, own_term.margins):
        if margin.basis.is_numeric:
            lower, *_, upper = compute_bin_limits(np.array(margin.basis.edges))
            is_inside &= (values >= lower) & (values <= upper)
    if is_inside.any():
        view = select_class(estimate, prefixes[0])[0]
        table[:, is_inside] = compute_curve_table(view, own_term, z[is_inside], prob, "pointwise", "link")
    return table
