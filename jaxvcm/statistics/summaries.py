"""Parameter tables: the ordinary columns, the hyperparameters, the error model, and then the terms' coefficients."""

import numpy as np
import pandas as pd
from scipy.special import ndtr, stdtr

from jaxvcm.design.correlated_terms import get_correlation_names
from jaxvcm.errors import check_probability
from jaxvcm.posterior.convergence import get_parameter_draws
from jaxvcm.posterior.diagnostics import compute_tail_ess
from jaxvcm.posterior.marginals import SUMMARY_COLUMNS, EmpiricalMarginal, compute_critical_value
from jaxvcm.records import EstimateRecord, FitRecord, ModelRecord, get_stack
from jaxvcm.statistics.chosen_parameters import allow_for_choice

FIT_COLUMNS = ["mean", "sd", "lower", "upper", "ess_bulk", "ess_tail", "r_hat"]
ESTIMATE_COLUMNS = ["estimate", "se", "lower", "upper", "z", "p_value"]
MAX_EXPONENT = 700  # exp overflows float64 at 709


def summarize_fit(record: FitRecord, prob: float) -> pd.DataFrame:
    check_probability(prob)
    draws = get_parameter_draws(record.posterior, record.structure.estimable_matrix)
    convergence = record.convergence
    moments = EmpiricalMarginal(draws.reshape(len(draws), -1)).summarize(prob)
    estimable_mask = np.append(record.structure.estimable_mask, np.ones(len(record.posterior.hyperparameters), bool))
    values = np.full((len(estimable_mask), len(FIT_COLUMNS)), np.nan)
    values[estimable_mask] = np.vstack([moments, convergence.ess, compute_tail_ess(draws), convergence.r_hat]).T
    if (stack := get_stack(record)) is not None:
        moments = values[: len(record.structure.estimable_mask), : len(SUMMARY_COLUMNS)]
        moments[:] = allow_for_choice(record, stack, moments.T, prob).T
    return _build_table(record, values, FIT_COLUMNS, prob)


def summarize_estimate(record: EstimateRecord, prob: float) -> pd.DataFrame:
    """Return Wald intervals and tests. A positive hyperparameter's interval is symmetric on the log scale."""
    check_probability(prob)
    structure = record.structure
    posterior = record.posterior
    marginal = posterior.project(structure.reported_matrix)
    table = np.where(structure.estimable_mask, marginal.summarize(prob), np.nan)
    estimate, se, _, _ = table
    z = estimate / np.where(se > 0, se, np.nan)
    df = marginal.degrees_of_freedom
    tail_probability = ndtr(-np.abs(z)) if np.all(np.isinf(df)) else stdtr(df, -np.abs(z))
    rows = np.vstack([table, z, 2 * tail_probability]).T.tolist()
    for name, value in posterior.hyperparameters.items():
        standard_error = record.optimization_info.parameter_errors.get(name, np.nan)
        offsets = compute_critical_value(prob) * standard_error * np.array([-1, 1])
        parameter_spec = structure.family.parameter_specs.get(name)  # None for a term's scale
        if name in get_correlation_names(structure.spec):
            interval = np.tanh(np.arctanh(value) + offsets / (1 - value**2))
        elif parameter_spec is None or parameter_spec.is_positive:
            interval = value * np.exp(np.minimum(offsets / value, MAX_EXPONENT))
        else:
            interval = value + offsets
        rows.append([float(value), standard_error, *interval, np.nan, np.nan])
    return _build_table(record, np.array(rows), ESTIMATE_COLUMNS, prob)


def _summarize_errors(record: ModelRecord, prob: float) -> dict[str, list[float]]:
    """Return the estimate, standard error and interval of the correlation's parameters and the dispersion's columns."""
    errors = record.errors
    rows = {name: parameter.summarize(compute_critical_value(prob)) for name, parameter in errors.parameters.items()}
    if errors.dispersion is not None:
        structure = errors.dispersion.structure
        column_count = structure.reported_column_count
        table = errors.dispersion.posterior.project(structure.reported_matrix[:column_count]).summarize(prob)
        prefix = record.structure.family.dispersion_name
        rows |= {f"{prefix}:{name}": list(row) for name, row in zip(structure.reported_names, table.T)}
    return rows


def _build_table(record: ModelRecord, values: np.ndarray, columns: list[str], prob: float) -> pd.DataFrame:
    """Label and reorder `values`, whose rows are the reported coefficients and then the hyperparameters."""
    names = record.structure.reported_names
    column_count = record.structure.reported_column_count
    error_rows = _summarize_errors(record, prob)
    values = np.vstack(
        [values, *(np.pad(row, (0, len(columns) - len(row)), constant_values=np.nan) for row in error_rows.values())]
    )
    table = pd.DataFrame(values, index=[*names, *record.posterior.hyperparameters, *error_rows], columns=columns)
    order = np.r_[:column_count, len(names) : len(table), column_count : len(names)]
    return table.iloc[order].rename_axis("parameter")
