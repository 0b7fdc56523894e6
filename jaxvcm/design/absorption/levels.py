"""Values of the absorbed effects' levels, by row."""

from collections.abc import Mapping

import numpy as np

from jaxvcm.core.arrays import Array, get_block_slices
from jaxvcm.design.spec import EffectMap, Spec
from jaxvcm.design.term_bases import NEW_GROUP

ESTIMABILITY_TOLERANCE = 1e-5

type FactorValues = Mapping[str, np.ndarray]  # by source


def gather_level_values(spec: Spec, effects: EffectMap, rows: FactorValues, values: np.ndarray) -> list[np.ndarray]:
    """Return each row's entry of `values`, of shape `(levels,)`, for each factor."""
    spans = get_block_slices([len(spec.factors[source].levels) for source in effects.sources])
    return [values[span][rows[source]] for source, span in zip(effects.sources, spans)]


def find_fitted_rows(effects: EffectMap, rows: FactorValues) -> np.ndarray:
    return np.logical_and.reduce([rows[source] != NEW_GROUP for source in effects.sources])


def find_estimable_rows(spec: Spec, rows: FactorValues) -> Array:
    """Return the mask of the rows whose levels were fitted, and are connected to each other by the training rows."""
    effects = spec.absorbed_effects
    if effects is None:
        return True
    null_component = sum(gather_level_values(spec, effects, rows, effects.null_vector))
    return find_fitted_rows(effects, rows) & (np.abs(null_component) < ESTIMABILITY_TOLERANCE)
