"""The points at which a curve or surface is reported: encoding of `at=`, decoding for tables, and typical points."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxvcm.design.data.factors import encode_argument_values, evaluate_factor
from jaxvcm.design.data.frames import to_frame
from jaxvcm.design.data.observations import Observations
from jaxvcm.design.formula.expressions import split_modifier
from jaxvcm.design.formula.terms import get_source_columns
from jaxvcm.design.spec import Factor, Spec, Term
from jaxvcm.errors import DataError

MAX_SEARCHED_ROWS = 20_000


def encode_points(spec: Spec, term: Term, at: Any) -> np.ndarray:
    """Return the encoded values of `at`, which for a surface is a frame or mapping of both modifiers, or pairs."""
    factor = spec.factors[term.modifier]
    if not term.is_surface:
        return encode_argument_values(factor, at)
    names = [component.name for component in factor.components]
    usage = f"For {term.name}, give both modifiers, as in at={{{names[0]!r}: [...], {names[1]!r}: [...]}}."
    if isinstance(at, Mapping | pd.Series):
        table = dict(at.items())
    elif hasattr(at, "columns"):
        table = dict(to_frame(at).items())
    elif (pairs := np.array(at, dtype=object)).ndim == 2 and pairs.shape[1] == 2:
        table = dict(zip(names, pairs.T))
    else:
        raise DataError(f"at must be a frame, a mapping or a list of pairs. {usage}")
    columns = [
        _encode_component(source, spec.factors[source], table, usage) for source in split_modifier(term.modifier)
    ]
    if len({len(column) for column in columns} - {1}) > 1:
        raise DataError(
            f"at has {len(columns[0])} values of {names[0]!r} and {len(columns[1])} of {names[1]!r}. Lists are paired, "
            "so give equally many, or a single value of one."
        )
    return np.column_stack(np.broadcast_arrays(*columns))


def _encode_component(source: str, factor: Factor, table: dict[Any, Any], usage: str) -> np.ndarray:
    """Read the factor under its own name, such as `log(u)`, or else evaluate it from its columns."""
    if factor.name in table:
        return encode_argument_values(factor, table[factor.name])
    names = get_source_columns(source)
    if not set(names) <= set(table):
        raise DataError(f"at lacks {factor.name!r}. {usage}")
    return evaluate_factor(source, factor, pd.DataFrame({name: np.atleast_1d(table[name]) for name in names}))


def decode_points(factor: Factor, z: np.ndarray) -> dict[str, Any]:
    """Return the values of each modifier, by name."""
    if not factor.components:
        return {factor.name: factor.decode_values(z)}
    return {component.name: component.decode_values(values) for component, values in zip(factor.components, z.T)}


def select_typical_points(term: Term, data: Observations, quantiles: Sequence[float]) -> np.ndarray:
    """Return observed values near `quantiles`. For a surface they are near the center and four corners of those."""
    z = data.get_modifier_values(term.modifier)
    if not term.is_surface:
        return np.unique(np.quantile(z, quantiles, method="nearest"))
    z = z[:: 1 + len(z) // MAX_SEARCHED_ROWS]
    ranks = pd.DataFrame(z).rank(pct=True).to_numpy()
    lower, upper = min(quantiles), max(quantiles)
    targets = np.array([(lower, lower), (lower, upper), (0.5, 0.5), (upper, lower), (upper, upper)])
    return z[pd.unique(np.linalg.norm(ranks - targets[:, None], axis=-1).argmin(axis=1))]
