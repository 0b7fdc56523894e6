"""The equivalents of functions and options of other formula languages, for error messages."""

import difflib
from collections.abc import Collection, Sequence

MIN_NAME_SIMILARITY = 0.8

# In a remedy, {0} and {1} are the call's first two positional arguments.
_FUNCTION_REMEDIES = {
    ("te", "ti", "t2"): (
        "For a surface write s({0}, {1}), for an effect of {0} that varies with {1} vc({0}, along={1}), and for "
        "additive curves s({0}) + s({1})."
    ),
    ("lag", "lead", "shift", "diff", "L", "d"): (
        "A formula does not know the order of the rows. Sort them, compute the column with Series.shift() or "
        "Series.diff() (after groupby() in a panel), and pass missing='drop'."
    ),
    ("factor", "as.factor", "as.character", "ordered", "strata"): "For a factor write C({0}).",
    ("relevel",): "Write C({0}, levels=['b', 'a']), with the reference level first.",
    ("bs", "ns", "cr", "rcs", "lo", "pspline"): "For a spline write s({0}).",
    ("cc",): "For a periodic spline write s({0}, basis='cyclic', range=(0, 24)), with its period as the range.",
    ("poly",): "Write {0} + I({0}**2) for a polynomial, or s({0}) for a spline.",
    ("cut",): "For a step function write s({0}, basis='step', bins=5).",
    ("pow", "power", "square"): "Write a power as I({0}**2).",
    ("ln",): "The natural logarithm is log({0}).",
    ("ifelse", "where"): "A comparison is 0 or 1 in arithmetic, as in I((x > 0) * x).",
    ("interaction",): "Write an interaction as {0}:{1}.",
    ("Q",): "Put a name with spaces or symbols in backticks, as in `unit price`.",
    ("cbind",): "For successes out of trials write {0} as the outcome, and pass family='binomial' and trials=.",
    ("weights",): "Pass weights='{0}' to Model.",
    ("cluster",): "Pass cluster='{0}' to optimize().",
}
OPTION_REMEDIES = {
    "k": "The size of the basis is bins=, as in s(z, bins=10, smooth='adaptive').",
    "df": "The smoothness is learned. For a fixed spline write s(z, bins=5, basis='cubic', smooth='none').",
    "bs": "Use basis='cubic' or basis='cyclic'; for bs='re' write (1 | g).",
    "knots": "List the knots as edges=[...], with basis='cubic'.",
}


def get_function_remedy(name: str, arguments: Sequence[str], known_names: Collection[str]) -> str:
    """Return what to write in place of a call of the unknown function `name`."""
    for names, remedy in _FUNCTION_REMEDIES.items():
        if name in names:
            return remedy.format(*arguments, *("x", "z")[len(arguments) :])
    names_by_lowercase = {known_name.lower(): known_name for known_name in known_names}
    if matches := difflib.get_close_matches(name.lower(), names_by_lowercase, 1, MIN_NAME_SIMILARITY):
        return f"Did you mean {names_by_lowercase[matches[0]]!r}?"
    return f"Compute the column first, or for a curve write s(x). The functions are {', '.join(known_names)}."
