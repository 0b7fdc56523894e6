"""Score tests of the null hypotheses f(z) = 0, f(z) = a and f(z) = a + b z for a varying coefficient f.

For a surface f(u, v), "linear" is a plane, and "constant along u" is f(u, v) = g(v) for any curve g.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import numpy as np
import pandas as pd
from scipy.linalg import block_diag
from scipy.special import chdtri

from jaxvcm.core.arrays import get_block_slices
from jaxvcm.design.class_predictors import build_tested_directions
from jaxvcm.design.spec import Term
from jaxvcm.design.structure import ModelStructure
from jaxvcm.design.term_bases import GroupCurveBasis
from jaxvcm.error_models.model import ErrorModel
from jaxvcm.error_models.tempering import MAX_SANDWICH_COEFFICIENTS
from jaxvcm.errors import DataError, check_choice, format_suggestion
from jaxvcm.options import NullHypothesis, get_choices
from jaxvcm.records import BinChoice, FitRecord, ModelRecord
from jaxvcm.runtime.precision import use_host_precision
from jaxvcm.statistics.cache import cache_per_record
from jaxvcm.statistics.score_tests import TestResult, run_score_test
from jaxvcm.statistics.working_model import (
    SandwichUnits,
    WorkingLinearModel,
    get_working_parameters,
    linearize_record,
    needs_expected_information,
)

NULL_HYPOTHESES = cast(tuple[NullHypothesis, ...], get_choices(NullHypothesis))
DIRECTIONAL_NULL = "constant along {}"
MIN_P_VALUE = 1e-300
MAX_COMBINED_P_VALUE = 0.95  # one p-value near 1 would cancel any evidence
MAX_TESTED_GROUPS = 3000
MAX_LINEARIZED_RANGE = 4.0  # of a curve on the link scale; a wider one is also tested at the null model
EXACT_FIT_TOLERANCE = 1e-9  # on the noise sd, relative to the outcome's scale
INFORMATION_TOLERANCE = 1e-6  # relative to the information of one row; less is rounding error


@dataclass(frozen=True)
class TermTest:
    """The result of `test()`.

    - `term` (str) and `null` (str): the term's name and the null hypothesis.
    - `statistic` (float): on the scale of a chi-square with `df` (float) degrees of freedom.
    - `p_value` (float): NaN if the data have no information about the alternative.
    """

    term: str
    null: str
    statistic: float
    df: float
    p_value: float

    def __repr__(self) -> str:
        return f"Is {self.term} {self.null}? Statistic {self.statistic:.2f} on {self.df:.1f} df, p = {self.p_value:.3g}"


def is_exact_fit(record: ModelRecord) -> bool:
    """Return whether the residuals are only rounding error."""
    structure = record.structure
    if not structure.family.is_quadratic:
        return False
    return bool(record.get_family_parameters()["sigma"] < EXACT_FIT_TOLERANCE * structure.spec.outcome_scale)


def run_named_test(record: ModelRecord, name: str | None, null: NullHypothesis, along: str | None = None) -> TermTest:
    """Test the term `name`, or jointly the curves of all levels of the factor covariate `name`."""
    terms = record.structure.find_tested_terms(name)
    check_choice("null", null, NullHypothesis)
    hypothesis = null if along is None else _select_directional_null(record, terms[0], null, along)
    return _run_joint_test(record, terms, terms[0].name if len(terms) == 1 else str(name), hypothesis)


def _select_directional_null(record: ModelRecord, term: Term, null: NullHypothesis, along: str) -> str:
    names = _get_modifier_names(record.structure, term)
    if along not in names:
        raise DataError(f"{term.name} does not vary along {along!r}. {format_suggestion(along, names)}")
    if not term.is_surface:
        return null
    if null != "constant":
        raise DataError(f"along= applies to null='constant'; got null={null!r}. Leave along= out.")
    return DIRECTIONAL_NULL.format(along)


def _get_modifier_names(structure: ModelStructure, term: Term) -> list[str]:
    return [structure.spec.factors[margin.modifier].name for margin in term.margins]


def get_nulls(structure: ModelStructure, term: Term) -> list[str]:
    """Return `NULL_HYPOTHESES`, followed for a surface by constancy along each of its modifiers."""
    names = _get_modifier_names(structure, term) if term.is_surface else []
    return [*NULL_HYPOTHESES, *map(DIRECTIONAL_NULL.format, names)]


def _get_nuisance_directions(record: ModelRecord, term: Term, null: str) -> np.ndarray:
    """Return the variation that `null` allows, of shape `(directions, coefficients)`."""
    if null == "linear":
        return term.basis.compute_linear_directions()
    if null in NULL_HYPOTHESES:
        return np.zeros((0, term.coefficient_count))
    other_axis = 1 - get_nulls(record.structure, term)[len(NULL_HYPOTHESES) :].index(null)
    return term.basis.embed_margin(other_axis).T


def run_term_test(record: ModelRecord, term: Term, null: str) -> TermTest:
    return _run_joint_test(record, [term], term.name, null)


def _run_joint_test(record: ModelRecord, terms: list[Term], name: str, null: str) -> TermTest:
    record.require_design("test()")
    if message := _get_test_error(record, terms, null):
        raise DataError(message)
    result = replace(_run_conditional_test(record, _get_working_model(record), terms, null), term=name)
    if not isinstance(record, FitRecord) or record.choice is None:
        return result
    p_value = _combine_candidates(record.choice, _get_test_key(terms), null)
    statistic = float(chdtri(result.df, p_value)) if result.df and p_value > 0 else result.statistic
    return replace(result, statistic=statistic, p_value=p_value)


def _combine_candidates(choice: BinChoice, term_name: str, null: str) -> float:
    """Return the Cauchy combination of the candidates' p-values (Liu and Xie 2020), which needs no independence.

    A candidate with fewer bins than the chosen one may misfit the other terms, so it counts as no evidence.
    """
    if choice.p_values is not None:
        return choice.p_values[term_name][null]
    p_values = np.array([_test_candidate(fit)[term_name, null] for fit in choice.tested_fits])
    p_values = np.clip(p_values[~np.isnan(p_values)], MIN_P_VALUE, MAX_COMBINED_P_VALUE)
    if not len(p_values):
        return np.nan
    return float(np.arctan2(1, np.sum(1 / np.tan(np.pi * p_values)) / choice.candidate_count) / np.pi)


@cache_per_record
def _test_candidate(record: FitRecord) -> dict[tuple[str, str], float]:
    """Run every test at once, so that the rows of all of a sweep's fits are not kept in memory."""
    with use_host_precision():
        model = linearize_record(record, record.errors.rows)
    return {
        (_get_test_key(terms), null): np.nan
        if _get_test_error(record, terms, null)
        else _run_conditional_test(record, model, terms, null).p_value
        for terms in _get_tested_sets(record)
        for null in get_nulls(record.structure, terms[0])
    }


def _get_tested_sets(record: ModelRecord) -> list[list[Term]]:
    return [*([term] for term in record.structure.spec.terms), *record.structure.get_factor_curves()]


def _get_test_key(terms: list[Term]) -> str:
    return " + ".join(term.name for term in terms)


def compute_all_p_values(record: ModelRecord) -> dict[str, dict[str, float]]:
    """Return the `p_values` of a `BinChoice`."""
    return {
        _get_test_key(terms): {
            null: np.nan if _get_test_error(record, terms, null) else _run_joint_test(record, terms, "", null).p_value
            for null in get_nulls(record.structure, terms[0])
        }
        for terms in _get_tested_sets(record)
    }


def needs_quasi_likelihood_sandwich(structure: ModelStructure, errors: ErrorModel) -> bool:
    """Return whether the tests of smoothed terms use the rows' own scores, since a count's dispersion is approximate.

    Extra variance usually grows with the mean, often by too little to be selected but enough to inflate the tests.
    """
    spec = structure.spec
    has_independent_rows = not (errors.rows.components or errors.cluster_counts or spec.absorption)
    is_quasi_likelihood = structure.family.has_fixed_dispersion and errors.dispersion is not None
    return is_quasi_likelihood and has_independent_rows and spec.coefficient_count <= MAX_SANDWICH_COEFFICIENTS


def compute_weight_inflation(structure: ModelStructure, errors: ErrorModel, row_count: float) -> float:
    """Return the factor by which estimated weights inflate the statistic of a smoothed term.

    The rows that agree with the fitted curve have smaller residuals, and so get larger weights. To first order that
    multiplies the score by 1 + 2 h, where h is the rows' mean leverage in the model of the dispersion.
    """
    if errors.dispersion is None or not errors.is_dispersion_weighted or not structure.family.is_location_family:
        return 1.0
    return 1 + 4 * max(errors.dispersion.edf - 1, 0) / row_count


def _has_steep_curve(record: ModelRecord, model: WorkingLinearModel, terms: list[Term]) -> bool:
    """Return whether a smoothed term of a discrete outcome spans more than `MAX_LINEARIZED_RANGE`."""
    family, basis = model.problem.family, terms[0].basis
    if not (family.is_discrete and basis.is_smoothed) or family.has_classes or record.structure.spec.absorption:
        return False
    coefficients = np.zeros(len(model.deviations))
    for term in terms:
        block = get_block_slices(model.problem.prior.sizes)[record.structure.get_block_index(term)]
        coefficients[block] = model.deviations[block]
    return bool(np.ptp(model.problem.rows.matvec(coefficients)) > MAX_LINEARIZED_RANGE)


def _run_conditional_test(record: ModelRecord, model: WorkingLinearModel, terms: list[Term], null: str) -> TermTest:
    """The curves of a factor's levels have one kind of basis."""
    errors, structure = record.errors, record.structure
    data = record.require_design("test()").data
    basis = terms[0].basis
    row_counts = errors.get_row_counts(data)
    units = None
    if basis.is_smoothed and needs_quasi_likelihood_sandwich(structure, errors):
        units = SandwichUnits(row_counts)
    elif errors.has_sandwich:
        units = SandwichUnits(row_counts, errors.cluster_ids, flips_signs=errors.covariance_kind == "CR2")
    spec = structure.spec
    copies = [term for term in terms for _ in range(spec.layout.copy_count)]  # the curves of all classes
    mean_columns = [term.mean_column for term in terms if null == "zero" and term.mean_column is not None]
    compute_score = partial(
        WorkingLinearModel.compute_block_score,
        block_indices=[structure.get_block_index(term) for term in terms],
        column_indices=spec.layout.build_index(spec.block_sizes)[:, mean_columns].ravel().tolist(),
        nuisance_directions=block_diag(*(_get_nuisance_directions(record, term, null) for term in copies)),
    )
    directions = build_tested_directions(spec, structure.family, data)
    # The groups' levels, trends and shapes are ordered like the components of one curve.
    group_count = basis.group_count if isinstance(basis, GroupCurveBasis) else 0
    root = block_diag(*(np.kron(directions.T, term.basis.compute_test_root() / term.covariate_rms) for term in terms))

    def run_test(model: WorkingLinearModel, units: SandwichUnits | None) -> TestResult:
        if basis.is_smoothed and needs_expected_information(model.problem.family):
            model = model.use_expected_information(get_working_parameters(record, errors.rows))
        return run_score_test(
            compute_score(model, units=units)[0],
            root,
            is_ordered=basis.is_smoothed or group_count > 0,
            curve_count=len(terms) * len(directions) * max(group_count, 1),
            residual_df=model.residual_df if model.problem.family.is_quadratic and units is None else None,
            min_information=INFORMATION_TOLERANCE * float(np.mean(model.row_information)),
            inflation=compute_weight_inflation(structure, errors, data.total_weight) if basis.is_smoothed else 1.0,
        )

    result = run_test(model, units)
    if _has_steep_curve(record, model, terms):
        # Rows whose fitted mean is near its bound have no weight, so the evidence vanishes as the effect grows (the
        # Hauck-Donner effect). At the null they count. The sandwich keeps a few large counts from being a discovery.
        parameters = get_working_parameters(record, errors.rows)
        null_model = model.linearize_at_null(lambda each: compute_score(each, units=None)[1], parameters)
        if null_model is not None:
            null_result = run_test(null_model, SandwichUnits(row_counts, errors.cluster_ids, flips_signs=False))
            result = result if result.p_value <= null_result.p_value else null_result
    return TermTest(term=terms[0].name, null=null, statistic=result.statistic, df=result.df, p_value=result.p_value)


def compute_term_edf(record: ModelRecord, term: Term) -> float:
    """Return the effective degrees of freedom of the term's variation about its mean."""
    return _get_working_model(record).block_edfs[record.structure.get_block_index(term)]


def summarize_terms(record: ModelRecord) -> pd.DataFrame:
    """Return a row for each term. The p-value of a test that does not apply is NaN."""
    record.require_design("terms()")
    spec = record.structure.spec
    rows = {}
    for term in spec.terms:
        edf = compute_term_edf(record, term)
        if term.mean_column is not None:
            edf += spec.layout.copy_count
        bin_count = max(margin.bin_count for margin in term.basis.margins)
        row = {"along": spec.factors[term.modifier].name, "basis": term.basis.kind, "bins": bin_count, "edf": edf}
        for null in get_nulls(record.structure, term):
            p_value = np.nan if _get_test_error(record, [term], null) else run_term_test(record, term, null).p_value
            row[f"p_{null.replace(' along ', '_along_', 1)}"] = p_value
        rows[term.name] = row
    columns = ["along", "basis", "bins", "edf", *(f"p_{null}" for null in NULL_HYPOTHESES)]
    columns = list(dict.fromkeys([*columns, *(name for row in rows.values() for name in row)]))
    return pd.DataFrame(list(rows.values()), index=list(rows), columns=columns).rename_axis("term")


def _get_test_error(record: ModelRecord, terms: list[Term], null: str) -> str | None:
    term = terms[0]
    if is_exact_fit(record):
        return "The model fits the outcome exactly, so there is no noise to test against. Read the curve itself."
    if null == "linear" and not term.basis.can_be_linear:
        return f"{term.name} has the basis {term.basis.kind!r}, so it cannot be linear. Test null='constant'."
    copy_count = record.structure.spec.layout.copy_count
    if (coefficient_count := copy_count * sum(each.coefficient_count for each in terms)) > MAX_TESTED_GROUPS:
        return (
            f"{term.name} has {coefficient_count:,} coefficients of groups; tests allow {MAX_TESTED_GROUPS:,}. "
            "Read its scale in summary()."
        )
    return None


@cache_per_record
def _get_working_model(record: ModelRecord) -> WorkingLinearModel:
    with use_host_precision():
        return linearize_record(record, record.errors.rows)
