"""`correlation="auto"` with absorbed effects: correlated residuals select clusters instead of a parametric model."""

import numpy as np
from scipy.special import ndtri

from jaxvcm.design.build import Design
from jaxvcm.design.formula.expressions import parse_expression
from jaxvcm.error_models.correlation_selection import SELECTION_ALPHA
from jaxvcm.error_models.correlation_tests import find_correlation_patterns
from jaxvcm.error_models.options import MAX_CLUSTER_WAYS
from jaxvcm.error_models.request import ErrorRequest
from jaxvcm.error_models.selection import Baseline, compute_pearson_residuals
from jaxvcm.errors import warn

MIN_CLUSTERS = 5


def select_clusters(request: ErrorRequest, design: Design, baseline: Baseline, may_cluster: bool) -> tuple[str, ...]:
    """Return the columns of the groups with serial correlation and of the times with a shared shock, if any."""
    residuals = compute_pearson_residuals(design, baseline.eta, baseline.parameters)
    residuals = residuals * np.sqrt(request.get_precision(design))
    absorbed_count = design.spec.absorbed_count
    leverage = (baseline.edf - absorbed_count) / (design.data.total_weight - absorbed_count)
    patterns = find_correlation_patterns(design, residuals, leverage)
    min_z_score = -ndtri(SELECTION_ALPHA / max(len(patterns), 1))
    patterns = [pattern for pattern in patterns if pattern.z_score > min_z_score]
    names: dict[str, str] = {}
    for term in (pattern.term for pattern in patterns if may_cluster):
        source = term.source if term.kind == "shared" else term.groups
        name = None if source is None else parse_expression(source).column
        if name is not None and request.frame[name].nunique() >= MIN_CLUSTERS:
            names.setdefault(term.kind, name)
    if patterns and not names:
        warn(
            f"Autocorrelation: the residuals have correlation {patterns[0].correlation:.2f} along "
            f"{patterns[0].term.source}, which this model does not allow for. Name the independent units with cluster=."
        )
    return tuple(dict.fromkeys(names.values()))[:MAX_CLUSTER_WAYS]
