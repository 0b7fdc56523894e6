"""The options of a surface, each of which holds in both directions or is a pair with a value for each."""

from dataclasses import replace
from typing import Any

from jaxvcm.design.spec import TermOptions
from jaxvcm.design.term_options import parse_term_options, select_basis_kind, select_smoothing
from jaxvcm.errors import FormulaError


def parse_surface_options(**options: Any) -> TermOptions:
    """Return the options of the first direction, whose `second` holds those of the other."""
    pairs = {name: _split_option(name, value) for name, value in options.items()}
    first, second = (parse_term_options(**{name: pair[axis] for name, pair in pairs.items()}) for axis in (0, 1))
    if (select_basis_kind(first) == "segments") != (select_basis_kind(second) == "segments"):
        raise FormulaError(
            "A plane in each cell needs bins or edges in both directions, as in bins=(4, 6). For a smooth surface add "
            "smooth='adaptive' or basis='cubic'."
        )
    if select_smoothing(first) != select_smoothing(second):
        raise FormulaError("Both directions of a surface share one smooth=. Write it, as in smooth='adaptive'.")
    return replace(first, second=second)


def _split_option(name: str, value: object) -> tuple[object, object]:
    if not isinstance(value, list | tuple):
        return value, value
    is_interval = name == "range" and not any(item is None or isinstance(item, list | tuple) for item in value)
    is_edge_list = name == "edges" and any(type(item) in (int, float) for item in value)
    if len(value) != 2 or is_interval or is_edge_list:
        raise FormulaError(
            f"{name}={value!r} must have one entry for each modifier of the surface, as in bins=(4, 6), "
            "range=((0, 24), None) or edges=([0, 1, 5], 'quantile')."
        )
    return value[0], value[1]
