"""The change of one reported coefficient when each row or cluster is left out."""

import warnings
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from jaxvcm.core.design_matrix import take_rows
from jaxvcm.core.problem import Problem
from jaxvcm.design.build import Design, build_design
from jaxvcm.design.data.observations import evaluate_new_data, get_input_sources
from jaxvcm.design.encoding import encode_rows
from jaxvcm.design.spec import Term
from jaxvcm.design.structure import ModelStructure
from jaxvcm.design.terms import reselect_bases
from jaxvcm.error_models.model import ErrorModel, RowErrors
from jaxvcm.error_models.working_design import WorkingDesign
from jaxvcm.errors import (
    ConvergenceWarning,
    DataError,
    FormulaError,
    ModelWarning,
    check_choice,
    format_suggestion,
    warn,
)
from jaxvcm.inference.laplace.initialization import get_initial_state
from jaxvcm.inference.laplace.state import LaplaceState, ParameterState, update_laplace_state
from jaxvcm.inference.point_estimation import MAX_ITERATIONS, PointEstimate, compute_point_estimate
from jaxvcm.inference.quantile_correction import compute_quantile_derivatives, select_bandwidth
from jaxvcm.inference.separation import add_firth_pseudodata
from jaxvcm.inference.status import Status
from jaxvcm.linalg.grouped_covariance import to_dense_covariance
from jaxvcm.linalg.products import compute_predictor, compute_transposed_product
from jaxvcm.options import OptimizationMethod
from jaxvcm.records import AverageRecord, CurveRecord, EstimateRecord, FitCall, FitRecord, ModelRecord
from jaxvcm.runtime.precision import use_host_precision
from jaxvcm.runtime.threads import limit_blas_threads
from jaxvcm.statistics.curves import resolve_points
from jaxvcm.statistics.sensitivity import Sensitivity, UnitChanges

ROW_UNITS = "row"
MAX_VARIANCE_RATIO = 1e5  # a unit whose removal inflates the variance more is all that identifies the coefficient
# The units whose linear approximation seems the least accurate are solved exactly. Errors are in sds of the estimate.
MAX_SOLVED_UNITS = 2
MIN_EXPECTED_ERROR = 0.02
MIN_REFIT_ERROR = 0.075
MIN_ERROR_MODEL_REFIT_ERROR = 0.004
RELATIVE_ERROR_PER_SD = 0.15  # of a change of 1 sd
OTHER_MODIFIER_WEIGHT = 0.1


@dataclass(frozen=True)
class Coefficient:
    """The row `name` of the summary or, with a point `at`, the curve `name` there. It applies to any refit."""

    name: str | None
    at: Any = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str | None):
            raise DataError(f"term must be the name of one coefficient; got {self.name!r}.")

    def build_map(self, structure: ModelStructure) -> sparse.csr_array:
        """Return its map from the coefficients, of shape `(1, coefficients)`."""
        if self.at is None:
            matrix = structure.reported_matrix[[self._find_reported_index(structure)]]
        else:
            view, term, z = self._find_point(structure)
            matrix = view.build_curve_map(term, z)
        if not structure.null_space.is_estimable(matrix)[0]:
            raise DataError(f"The data do not identify {self.describe(structure)}. Use fewer bins, or another point.")
        return matrix

    def locate(self, structure: ModelStructure) -> tuple[Term | None, np.ndarray | None]:
        """Return its term and the encoded point, of shape `(1,)` or `(1, 2)`, if it varies."""
        return (None, None) if self.at is None else self._find_point(structure)[1:]

    def describe(self, structure: ModelStructure) -> str:
        if self.at is None:
            return f"the coefficient of {self.name}"
        _, term, z = self._find_point(structure)
        factor = structure.spec.factors[term.modifier]
        return f"the coefficient of {self.name or term.name} at {factor.name} = {factor.format_value(z[0])}"

    def _find_reported_index(self, structure: ModelStructure) -> int:
        if self.name in structure.reported_names:
            return structure.reported_names.index(self.name)
        try:
            term = self._find_term(structure)[1]
        except DataError:
            names = [
                *structure.reported_names[: structure.reported_column_count],
                *(t.name for t in structure.spec.terms),
            ]
            raise DataError(
                f"The model has no coefficient {self.name!r}. {format_suggestion(self.name, names)}"
            ) from None
        raise DataError(f"{term.name} varies along {term.modifier}. Pass at=, one value of {term.modifier}.")

    def _find_term(self, structure: ModelStructure) -> tuple[ModelStructure, Term]:
        views = structure.split_classes()
        for prefix, view in views.items():
            if str(self.name).startswith(prefix):
                return view, view.find_term(self.name.removeprefix(prefix) if prefix and self.name else self.name)
        example = next(iter(views)) + structure.find_term(self.name).name
        raise DataError(f"Each class has its own coefficient. Name one, as in {example!r}.")

    def _find_point(self, structure: ModelStructure) -> tuple[ModelStructure, Term, np.ndarray]:
        try:
            view, term = self._find_term(structure)
        except DataError:
            if self.name in structure.reported_names:
                raise DataError(f"The coefficient of {self.name} does not vary. Leave at= out.") from None
            raise
        is_pair = term.is_surface and isinstance(self.at, tuple | list) and np.ndim(self.at) == 1
        z = resolve_points(view, term, [self.at] if is_pair else self.at)
        if len(z) != 1:
            raise DataError(f"at must be a single point of {term.modifier}; got {len(z)} points.")
        return view, term, z


class Units(NamedTuple):
    """What is left out. `ids` has the index in `labels` of each training row. `cluster` is None for rows."""

    ids: np.ndarray
    labels: pd.Index
    cluster: str | None


def select_units(record: CurveRecord, by: str | None, operation: str) -> Units:
    index = record.require_design(operation).data.index
    errors = record.errors
    names = errors.options.cluster
    by = (*names, ROW_UNITS)[0] if by is None else by
    check_choice("by", by, (*names, ROW_UNITS))
    if by not in names:
        return Units(np.arange(len(index)), index, None)
    assert errors.cluster_ids is not None
    way = names.index(by)
    labels = errors.cluster_labels[way] if errors.cluster_labels else pd.RangeIndex(errors.cluster_counts[way], name=by)
    return Units(errors.cluster_ids[way], labels, by)


def summarize_influence(record: CurveRecord, coefficient: Coefficient, by: str | None) -> pd.Series:
    """A stack's weights are held fixed."""
    units = select_units(record, by, "compute_influence()")
    fits: list[tuple[float, ModelRecord]]
    if isinstance(record, AverageRecord):
        fits = [(record.weights[bins], fit) for bins, fit in record.weighted_fits.items()]
    else:
        fits = [(1.0, record)]
    changes = sum(weight * compute_influence(fit, coefficient, units.ids, units.labels)[0] for weight, fit in fits)
    return pd.Series(changes, units.labels, name="influence")


@use_host_precision()
def compute_influence(
    record: ModelRecord, coefficient: Coefficient, unit_ids: np.ndarray, labels: pd.Index, is_additive: bool = False
) -> tuple[np.ndarray, UnitChanges]:
    """Return the change of the estimate without each unit, and the derivatives that it is based on.

    `unit_ids` has the index in `labels` of each training row. Draws are represented by their posterior's mode. If
    `is_additive`, it makes no refit and omits the moves of quantile edges, whose effects do not add up over units.
    """
    design = record.require_design("compute_influence()")
    matrix = coefficient.build_map(record.structure)
    with limit_blas_threads():
        working = WorkingDesign(design, record.errors.fitted_rows)
        point = _find_mode(record, working, record.mode if isinstance(record, EstimateRecord) else None)
        problem, state = _linearize(record, point)
        gradient = problem.prior.pull_back(matrix.toarray()[0])
        sensitivity = Sensitivity(working=working, problem=problem, state=state, gradient=gradient, unit_ids=unit_ids)
        changes = sensitivity.compute_changes()
        start = replace(state.parameters, innovations=point.solution.innovations)

        def compute_error(unit: int) -> float:
            """Return the change on solving the model without `unit`, less its approximation."""
            solved = _solve_without(record, working.errors, start, coefficient, np.flatnonzero(unit_ids != unit))
            approximation = changes.total[unit] - take_rows(changes.correlation, unit)
            return 0.0 if solved is None else solved - gradient @ start.innovations - approximation

        estimate = changes.total + _compute_dispersion_response(record, changes, unit_ids)
        term, z = coefficient.locate(record.structure)
        groups = [] if is_additive or len(estimate) < len(unit_ids) else _split_at_quantile_edges(design, term, z)
        for row_index in groups:  # its least influential row stands for the moves of the edges
            estimate[row_index] += compute_error(row_index[np.abs(changes.total[row_index]).argmin()])
        edge_errors = _estimate_edge_errors(design, term, unit_ids)
        linear_errors = _estimate_linearization_errors(record, estimate)
        errors, count = edge_errors + linear_errors, 0 if groups else MAX_SOLVED_UNITS
        worst = linear_errors.argmax()
        needs_refit = count and not is_additive and _needs_refit(record, linear_errors[worst])
        if needs_refit and (refit := refit_rows(record.call, unit_ids != worst, coefficient)):
            refitted = coefficient.build_map(refit.structure) @ refit.posterior.mean
            estimate[worst] = (refitted - matrix @ record.posterior.mean)[0]
            errors, count = np.where(np.arange(len(errors)) == worst, 0, edge_errors), count - 1
            if has_other_errors(refit.errors, record.errors) and (
                _has_fitted_errors(refit) or _has_fitted_errors(record)
            ):
                warn(
                    f"Without {labels.name or 'row'} {labels[worst]}, 'auto' selects another error model "
                    f"({refit.errors.describe()}). Only that influence includes such a change, so the other "
                    "values may differ from refits. Pass dispersion= and correlation= to fix the error model."
                )
        candidates = np.flatnonzero(errors > MIN_EXPECTED_ERROR)
        for unit in candidates[np.argsort(-errors[candidates])[:count]]:
            estimate[unit] += compute_error(unit)
    estimate[changes.variance > MAX_VARIANCE_RATIO] = np.nan
    return estimate, changes


def refit_rows(
    call: FitCall | None, kept_mask: np.ndarray, coefficient: Coefficient
) -> FitRecord | EstimateRecord | None:
    """Repeat `call` on some training rows, labeled by position. Return None if that does not give the coefficient."""
    if call is None:
        return None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ModelWarning)
            warnings.simplefilter("ignore", ConvergenceWarning)
            record = call.refit(call.frame.reset_index(drop=True)[kept_mask])
        coefficient.build_map(record.structure)
    except DataError, FormulaError:
        return None
    return None if isinstance(record, EstimateRecord) and not record.optimization_info.converged else record


def has_other_errors(refitted: ErrorModel, original: ErrorModel) -> bool:
    """Return whether `"auto"` selected another error model. The order of its terms does not matter."""

    def get_choices(errors: ErrorModel) -> tuple[object, ...]:
        terms = (set(text.split(" + ")) for text in (errors.options.dispersion, errors.options.correlation))
        return *terms, errors.options.cluster, errors.is_dispersion_weighted

    return get_choices(refitted) != get_choices(original)


def _has_fitted_errors(record: ModelRecord) -> bool:
    rows = record.errors.fitted_rows
    return bool(rows.components or np.ndim(rows.variance_ratio))


def _needs_refit(record: ModelRecord, expected_error: float) -> bool:
    """An outlier can change the error model far more than its derivative says. A Gaussian refit compiles nothing."""
    min_error = MIN_ERROR_MODEL_REFIT_ERROR if _has_fitted_errors(record) else MIN_REFIT_ERROR
    return expected_error > min_error and isinstance(record, EstimateRecord) and record.structure.family.is_quadratic


def _estimate_linearization_errors(record: ModelRecord, changes: np.ndarray) -> np.ndarray:
    """Return the rough error of each of `changes`, in jackknife sds, that an exact solution would remove."""
    family = record.structure.family
    is_linear = family.is_quadratic and not record.require_design("compute_influence()").prior.get_hyperpriors()
    if family.loss is not None or (is_linear and not _has_fitted_errors(record)):
        return np.zeros(len(changes))
    return RELATIVE_ERROR_PER_SD * changes**2 / (changes @ changes or 1.0)


def _get_method(record: ModelRecord) -> OptimizationMethod:
    return record.optimization_info.method if isinstance(record, EstimateRecord) else "map"


def _find_mode(
    record: ModelRecord, working: WorkingDesign, start: ParameterState | None, max_iterations: int = MAX_ITERATIONS
) -> PointEstimate:
    problem = working.build_problem()
    method = _get_method(record)
    method = "mle" if method == "firth" and working.family.is_quadratic else method
    if start is None or len(start.innovations) != len(problem.prior.loc):
        start = get_initial_state(problem, working.gram)
    return compute_point_estimate(
        problem, working.gram, working.design.unpenalized_mask, method, None, start, max_iterations
    )


def _linearize(record: ModelRecord, point: PointEstimate) -> tuple[Problem, LaplaceState]:
    """Return the problem that the estimate solves, and the state at its mode."""
    problem, state = point.problem, point.solution.state
    if _get_method(record) == "firth" and not problem.family.is_quadratic:
        problem = add_firth_pseudodata(problem, state)
        state = update_laplace_state(problem, None, state.parameters, np.inf, False)
    elif problem.family.loss is not None:  # the reported estimate has a narrower bandwidth than the solver's
        eta = compute_predictor(problem.rows, record.posterior.mean)
        row_count = record.require_design("compute_influence()").data.total_weight
        narrow = compute_quantile_derivatives(problem, eta, row_count)
        if problem.prior.get_hyperpriors():  # otherwise the loss is exact, and only its expected curvature is a guide
            bandwidth = select_bandwidth(problem.family.loss, row_count)
            curvature = problem.family.loss.compute_curvature(problem.trials * (problem.y - eta), bandwidth)
            narrow = narrow._replace(observed_information=problem.trials**2 * curvature)
        state = replace(state, derivatives=narrow._replace(working_weights=state.derivatives.working_weights))
    return problem, state


def _estimate_edge_errors(design: Design, target: Term | None, unit_ids: np.ndarray) -> np.ndarray:
    """Return, by unit, the rough effect in sds of the new bin edges if its removal narrows a modifier's range."""
    errors = np.zeros(unit_ids.max() + 1)
    for term in design.spec.terms:
        weight = 1.0 if target is not None and target.modifier == term.modifier else OTHER_MODIFIER_WEIGHT
        for margin, options in zip(term.margins, term.options.margins * 2) if term.basis.is_numeric else ():
            if options.range is not None or isinstance(options.edges, tuple):
                continue
            z = design.data.values[margin.modifier]
            if positions := margin.basis.get_positions():  # a warp stretches one tail and shortens the other
                z = np.interp(z, margin.basis.edges, positions)
            # Unless a penalty ties the bins together, each row that crosses an edge moves the estimate.
            sensitivity = 1.0 if term.basis.is_penalized else np.sqrt(len(z) * margin.basis.bin_count)
            for unit in {unit_ids[z.argmin()], unit_ids[z.argmax()]}:
                remaining = z[unit_ids != unit]
                errors[unit] = max(errors[unit], weight * sensitivity * (1 - np.ptp(remaining) / np.ptp(z)))
    return errors


def _split_at_quantile_edges(design: Design, term: Term | None, point: np.ndarray | None) -> list[np.ndarray]:
    """Return the rows below, in and above the point's bin, if the removal of any row moves that bin's edges."""
    if term is None or term.is_surface or term.options.edges != "quantile" or term.basis.is_penalized:
        return []
    sides = np.sign(term.basis.find_bin_index(design.data.values[term.modifier]) - term.basis.find_bin_index(point))
    return [index for side in (-1, 0, 1) if len(index := np.flatnonzero(sides == side))]


def _solve_without(
    record: ModelRecord, errors: RowErrors, start: ParameterState, coefficient: Coefficient, row_index: np.ndarray
) -> float | None:
    """Return the estimate on the rows at `row_index`, with their own bin edges and scales, or None if there is none."""
    design = record.require_design("compute_influence()")
    spec, data = design.spec, design.data.take(row_index)
    for source in spec.absorbed_sources:  # every absorbed level must have a row
        levels, data.values[source] = np.unique(data.values[source], return_inverse=True)
        factor = replace(spec.factors[source], levels=tuple(spec.factors[source].levels[level] for level in levels))
        spec = replace(spec, factors=spec.factors | {source: factor})
    try:
        spec = reselect_bases(spec, data, record.bins if isinstance(record, FitRecord) else None)
        reduced = build_design(spec, data, design.family, design.structure.priors)
        matrix = coefficient.build_map(reduced.structure)
        working = WorkingDesign(reduced, errors.take(row_index))
        is_quadratic = working.family.is_quadratic  # one iteration then solves it, and a second would only confirm that
        point = _find_mode(record, working, start, 1 if is_quadratic else MAX_ITERATIONS)
    except DataError:
        return None
    solution = point.solution
    if not is_quadratic and solution.status is not Status.CONVERGED:
        return None
    innovations = solution.state.newton_iterate if is_quadratic else solution.innovations
    return float((matrix @ point.problem.prior.coefficients(innovations))[0])


def _compute_dispersion_response(record: ModelRecord, changes: UnitChanges, unit_ids: np.ndarray) -> np.ndarray | float:
    """Return the change due to the rows' estimated variances, whose coefficients take one step of Fisher scoring."""
    errors, design = record.errors, record.require_design("compute_influence()")
    dispersion = errors.dispersion
    if dispersion is None or not errors.is_dispersion_weighted or errors.has_parametric_meat:
        return 0.0
    spec, data = dispersion.structure.spec, design.data
    if not set(get_input_sources(spec)) <= set(data.values):
        if record.call is None:
            return 0.0
        data = evaluate_new_data(spec, record.call.frame)
    rows = encode_rows(spec, data)
    counts = errors.get_row_counts(design.data) * np.ones(len(unit_ids))
    scores = changes.squares / np.average(changes.squares, weights=counts) - 1
    excess = max(1.0, np.average(scores**2, weights=counts) / 2)
    slopes = -2 * changes.weight_slopes  # in the rows' log sds
    if not design.family.has_fixed_dispersion:  # the family's own parameter compensates a common factor
        slopes = slopes - counts * slopes.sum() / counts.sum()
    gradient = compute_transposed_product(rows, slopes, spec.coefficient_count)
    adjoint = (gradient @ to_dense_covariance(dispersion.posterior.covariance)) * (dispersion.power / 2) ** 2
    return -np.bincount(unit_ids, counts * scores * rows.matvec(adjoint)) / excess
