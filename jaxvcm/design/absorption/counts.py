"""What absorbed effects contribute to leverages and to the degrees of freedom of sandwich covariances."""

import numpy as np

from jaxvcm.core.arrays import Array
from jaxvcm.design.absorption.levels import gather_level_values
from jaxvcm.design.build import Design
from jaxvcm.linalg.factors import is_nested


def compute_absorbed_leverage(design: Design, row_counts: Array) -> Array:
    """Return the effects' part of each observation's leverage. `row_counts` are frequency weights, or 1.

    It is exact for one factor and for two balanced ones. The intercept's part is not included.
    """
    spec = design.spec
    effects = spec.absorbed_effects
    if effects is None or design.response is None:
        return 0.0
    weights = design.response.weights * np.ones(len(design.data))
    unit_weights = weights / row_counts
    level_weights = gather_level_values(spec, effects, design.data.values, effects.level_weights)
    fractions = [1 - unit_weights / total for total in level_weights]
    return 1 - np.prod(fractions, axis=0) - unit_weights / weights.sum()


def count_unnested_effects(design: Design, cluster_ids: np.ndarray | None, is_exact: bool) -> int:
    """Return the number of effects, beyond the intercept, of the factors that are not nested in any way of clusters.

    Unless `is_exact`, redundant levels count too, as they do in fixest.
    """
    spec = design.spec
    effects = spec.absorbed_effects
    if effects is None:
        return 0
    ways = () if cluster_ids is None else cluster_ids
    count = sum(
        len(spec.factors[source].levels) - 1
        for source in (effects.sources if is_exact else spec.absorbed_sources)
        if not any(is_nested(design.data.values[source], ids) for ids in ways)
    )
    return min(count, spec.absorbed_count) if is_exact else count
