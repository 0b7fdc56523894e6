"""Response residuals, y - E[y], and randomized quantile residuals (Dunn and Smyth 1996),

    r = Phi^-1(P(Y < y) + u P(Y = y)),  u ~ Uniform(0, 1),

which are standard normal under the model. Both are evaluated at the posterior mean of the coefficients.
"""

import numpy as np
import pandas as pd

from jaxvcm.core.families.classes import ClassFamily
from jaxvcm.errors import check_choice
from jaxvcm.linalg.products import compute_predictor
from jaxvcm.options import ResidualKind
from jaxvcm.records import ModelRecord
from jaxvcm.runtime.precision import use_host_precision
from jaxvcm.statistics.class_curves import CLASS_COLUMN
from jaxvcm.statistics.marginal_criteria import get_row_family

RESIDUAL_STREAM_ID = 1996  # makes the uniform draws independent of data simulated with the same seed


def compute_residuals(record: ModelRecord, kind: ResidualKind | None = None, seed: int = 0) -> pd.Series:
    design = record.require_design("residuals()")
    if kind is None:
        kind = "quantile" if design.family.is_discrete else "response"
    check_choice("kind", kind, ResidualKind)
    problem = design.build_problem()
    eta = compute_predictor(problem.rows, record.posterior.mean)
    if kind == "quantile":
        design.family.require_distribution("residuals(kind='quantile')")
        uniform = np.random.default_rng([seed, RESIDUAL_STREAM_ID]).uniform(size=len(problem.y))
        with use_host_precision():
            family, parameters = get_row_family(record, eta, problem.trials, record.get_family_parameters())
            residuals = family.compute_quantile_residuals(problem.y, eta, problem.trials, parameters, uniform)
    elif isinstance(design.family, ClassFamily):  # each class's indicator minus its probability
        labels = pd.Index(design.spec.factors[design.spec.outcome].levels, name=CLASS_COLUMN)
        residuals = (problem.y == np.arange(len(labels))[:, None]) - design.family.compute_probabilities(eta)
        return pd.DataFrame(residuals.T, index=design.data.index, columns=labels)  # type: ignore[return-value]
    else:
        residuals = problem.y - problem.family.compute_mean(eta, problem.trials)
    return pd.Series(residuals, index=design.data.index, name="residual")
