"""The options of a `vc` or `s` call: their validation, and the defaults of `basis=` and `smooth=`."""

from typing import Any

from jaxvcm.core.bases import CONTINUOUS_KINDS
from jaxvcm.design.limits import check_bin_count
from jaxvcm.design.spec import TermOptions
from jaxvcm.errors import FormulaError, check_choice
from jaxvcm.options import BasisKind, EdgeRule, SmoothingKind, get_choices


def parse_term_options(
    bins: Any = None, edges: Any = None, range: Any = None, basis: Any = None, smooth: Any = None
) -> TermOptions:
    """Validate the options, each of which is an arbitrary Python literal."""
    if basis is not None:
        check_choice("basis", basis, BasisKind, FormulaError)
    if smooth is not None:
        check_choice("smooth", smooth, ("none", *get_choices(SmoothingKind)), FormulaError)
    if basis == "segments" and smooth not in (None, "none"):
        raise FormulaError("basis='segments' cannot be smoothed. Use basis='linear' for joined lines.")
    if range is not None and not (_is_value_list(range) and len(range) == 2):
        raise FormulaError(f"range must be a pair, such as range=(0, 5); got {range!r}.")
    if _is_value_list(edges):
        if len(edges) < 2 or range is not None or bins not in (None, len(edges) - 1):
            raise FormulaError("Listed edges need at least two values, and replace bins and range.")
        bins = len(edges) - 1
        edges = tuple(edges)
    elif edges is not None:
        check_choice("edges", edges, EdgeRule, FormulaError)
    if basis == "cyclic" and range is None and not isinstance(edges, tuple):
        raise FormulaError("basis='cyclic' needs its period, as in range=(0, 24).")
    return TermOptions(
        bins=None if bins is None else check_bin_count(bins, FormulaError),
        edges=edges,
        range=None if range is None else (range[0], range[1]),
        basis=basis,
        smooth=smooth,
    )


def select_basis_kind(options: TermOptions) -> str:
    if options.basis is not None:
        return options.basis
    return "segments" if options.is_binned and options.smooth in (None, "none") else "cubic"


def select_smoothing(options: TermOptions) -> str:
    if options.smooth is not None:
        return options.smooth
    return "adaptive" if select_basis_kind(options) in CONTINUOUS_KINDS else "none"


def requests_penalty(options: TermOptions) -> bool:
    return select_smoothing(options) != "none"


def requests_periodic_basis(options: TermOptions) -> bool:
    return options.basis == "cyclic"


def includes_linear_trend(options: TermOptions) -> bool:
    """Return whether s(z) with these options contains the line f(z) = z, which makes a column for z redundant."""
    return options.basis not in ("step", "cyclic") and options.smooth != "rw1"


def _is_value_list(value: object) -> bool:
    return isinstance(value, list | tuple) and all(type(item) in (int, float, str) for item in value)
