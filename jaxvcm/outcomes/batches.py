"""Fitting a batch of outcomes on the shared design, with the error model that `optimize` would select for each."""

from collections.abc import Callable

import numpy as np

from jaxvcm.error_models.model import ErrorModel
from jaxvcm.error_models.resolution import build_textbook_errors
from jaxvcm.error_models.selection import Baseline, screen_outcomes
from jaxvcm.errors import DataError
from jaxvcm.fitting.optimization import resolve_planned_errors
from jaxvcm.inference.covariance import compute_bread
from jaxvcm.inference.sandwich import ScoreSample, compute_meat
from jaxvcm.linalg.precision import PriorPrecision
from jaxvcm.outcomes.programs import Programs
from jaxvcm.outcomes.record import OutcomeRecord
from jaxvcm.outcomes.shared_design import SharedDesign
from jaxvcm.outcomes.solver import BatchSolver
from jaxvcm.outcomes.uncertainty import BatchUncertainty
from jaxvcm.posterior.containers import GaussianPosterior
from jaxvcm.records import ModelRecord
from jaxvcm.runtime.threads import raise_if_cancelled
from jaxvcm.statistics.hypotheses import compute_weight_inflation, needs_quasi_likelihood_sandwich, summarize_terms
from jaxvcm.statistics.working_model import linearize_record

NUMERICAL_ERRORS = (DataError, ArithmeticError, AssertionError, ValueError)


def describe_errors(errors: ErrorModel) -> str:
    """Return the options that would pin the error model, with any sandwich, or "" for the textbook model."""
    return "" if errors.is_textbook and errors.covariance_kind == "model" else errors.describe().partition(";")[0]


class BatchFitter:
    """Writes the results of the outcomes `y`, of shape `(outcomes, rows)`, into `record` at `record_index`.

    An outcome that it cannot fit keeps its status there.
    """

    def __init__(
        self, shared: SharedDesign, programs: Programs, y: np.ndarray, record: OutcomeRecord, record_index: np.ndarray
    ):
        self._shared = shared
        self._programs = programs
        self._y = y
        self._record = record
        self._record_index = record_index
        self._units = shared.compute_units(y)
        self._errors = [build_textbook_errors(shared.plan.request, shared.design)] * len(y)

    def fit(self, report_progress: Callable[[], object]) -> None:
        """Fit the textbook model, and then refit the outcomes for which a dispersion is selected."""
        shared = self._shared
        solver = BatchSolver(shared, self._programs, shared.standardize_rows(self._y, self._units))
        solver.solve()
        if not len(members := np.flatnonzero(solver.is_converged)):
            return
        uncertainty = BatchUncertainty(solver, members)
        is_final = np.ones(len(members), bool)
        weighted = []
        for index, baseline in self._screen_outcomes(solver, members, uncertainty.edf.sum(axis=1)).items():
            raise_if_cancelled()
            member = members[index]
            design = shared.replace_outcome(self._y[member])
            try:
                errors = resolve_planned_errors(design, shared.plan, "auto", lambda baseline=baseline: baseline)  # type: ignore[misc]
            except NUMERICAL_ERRORS:
                is_final[index] = False
                continue
            self._errors[member] = errors
            is_weighted = np.ndim(errors.rows.variance_ratio) or errors.rows.likelihood_power != 1
            is_final[index] = not is_weighted and self._is_supported(errors)
            if is_weighted and self._is_supported(errors) and not shared.plan.keeps_coefficients:
                weighted.append(member)
            report_progress()
        if is_final.any():
            self._write_results(solver, members, uncertainty, members, is_final)
        if weighted:
            members = np.array(weighted)
            row_errors = [self._errors[member].rows for member in members]
            rows = shared.standardize_rows(self._y[members], self._units[:, members], row_errors)
            solver = BatchSolver(shared, self._programs, rows)
            solver.solve()
            if len(index := np.flatnonzero(solver.is_converged)):
                self._write_results(solver, index, BatchUncertainty(solver, index), members[index], index >= 0)

    def _is_supported(self, errors: ErrorModel) -> bool:
        has_sandwich = errors.covariance_kind != "model"
        return not (errors.rows.components or (has_sandwich and self._shared.family.is_location_family))

    def _screen_outcomes(self, solver: BatchSolver, members: np.ndarray, edf: np.ndarray) -> dict[int, Baseline]:
        """Return the textbook fit of each outcome that may need an error model, by its index in `members`."""
        shared = self._shared
        request = shared.plan.request
        if not (self._errors[0].automatic_options or request.names_error_model):
            return {}
        center, scale = self._units[:, members]
        eta = shared.compute_predictors(solver.innovations[members] * scale) + (center + shared.problem.rows.offset)
        is_flagged = np.ones(len(members), bool)
        if shared.family.is_location_family and not request.names_error_model:
            is_flagged = screen_outcomes(request, shared.design, self._y[members] - eta, edf)
        return {
            index: Baseline(eta[index], self._get_parameters(solver, members[index], scale[index, 0]), edf[index], {})
            for index in np.flatnonzero(is_flagged).tolist()
        }

    def _get_parameters(self, solver: BatchSolver, index: int, scale: float) -> dict[str, np.ndarray]:
        """Return the family's parameters in the outcome's units."""
        values = {"sigma": solver.sigma[index]} | dict(zip(solver.parameter_names, solver.parameters[index]))
        values["sigma"] *= scale
        return {name: np.asarray(values[name]) for name in self._shared.family.parameter_specs}

    def _write_results(
        self,
        solver: BatchSolver,
        solver_index: np.ndarray,
        uncertainty: BatchUncertainty,
        members: np.ndarray,
        is_final: np.ndarray,
    ) -> None:
        shared, record = self._shared, self._record
        center, scale = self._units[:, members]
        means = uncertainty.coefficients * scale
        means[:, shared.intercept_index] += center[:, 0]
        structure = shared.design.structure
        errors = [self._errors[member] for member in members]
        inflation = np.array([compute_weight_inflation(structure, each, shared.row_count) for each in errors])
        statistics = np.stack(
            [uncertainty.summarize_term(term, (center / scale)[:, 0], inflation) for term in structure.spec.terms], 1
        )
        covariances = uncertainty.compute_model_covariance()
        needs_own_tests = uncertainty.find_steep_curves() | [
            each.has_sandwich or needs_quasi_likelihood_sandwich(structure, each) for each in errors
        ]
        for index in np.flatnonzero(is_final & needs_own_tests):
            # These families have no scale, so the shared prior is each outcome's own.
            design = shared.replace_outcome(self._y[members[index]])
            parameters = self._get_parameters(solver, solver_index[index], 1.0)
            posterior = GaussianPosterior(means[index], covariances[index], parameters, uncertainty.test_sd[index])
            model = ModelRecord(structure=design.structure, design=design, posterior=posterior, errors=errors[index])
            statistics[index] = summarize_terms(model)[record.statistic_names].to_numpy()
            if errors[index].has_sandwich:
                covariances[index] = _compute_sandwich_covariance(model, uncertainty.precision[index])
        covariances += uncertainty.compute_scale_covariance()
        is_final = is_final & (np.einsum("bii->bi", covariances) >= 0).all(axis=1)
        residual_df = np.maximum(shared.row_count - uncertainty.edf.sum(axis=1), 1)
        target = self._record_index[members[is_final]]
        record.means[target] = means[is_final]
        record.covariances[target] = (covariances[:, *record.covariance_index] * scale**2)[is_final]
        record.statistics[target] = statistics[is_final]
        record.degrees_of_freedom[target] = residual_df[is_final] if shared.family.is_quadratic else np.inf
        for index, member in zip(target, members[is_final]):
            record.statuses[index] = "ok"
            record.error_models[index] = describe_errors(self._errors[member])


def _compute_sandwich_covariance(record: ModelRecord, precision: np.ndarray) -> np.ndarray:
    model = linearize_record(record, record.errors.rows)
    gram = model.gram.pull_back(record.require_design("A sandwich covariance").prior)
    bread = compute_bread(model.problem, model.derivatives, gram, PriorPrecision(precision, ()))
    sample = ScoreSample(problem=model.problem, derivatives=model.derivatives, row_counts=1.0)
    meat = compute_meat(sample, bread, record.errors.sandwich_kind, None)
    return bread.root @ (meat.matrix + bread.penalty) @ bread.root.T
