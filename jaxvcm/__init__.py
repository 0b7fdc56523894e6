"""Varying-coefficient models on JAX."""

from importlib import import_module
from typing import TYPE_CHECKING

from jaxvcm.errors import ConvergenceWarning, DataError, FormulaError, ModelWarning

if TYPE_CHECKING:
    from jaxvcm import core, datasets, energy
    from jaxvcm.loading import load
    from jaxvcm.model import Model
    from jaxvcm.outcomes.fitting import fit_outcomes
    from jaxvcm.outcomes.result import OutcomeFits
    from jaxvcm.results.average import Average
    from jaxvcm.results.comparison import compare
    from jaxvcm.results.estimate import Estimate
    from jaxvcm.results.fit import Fit
    from jaxvcm.results.influential_set import InfluentialSet
    from jaxvcm.results.sweep import Sweep
    from jaxvcm.statistics.criteria import Criterion
    from jaxvcm.statistics.findings import CheckReport, Finding
    from jaxvcm.statistics.hypotheses import TermTest

__version__ = "0.1.0"
__all__ = [
    "Average",
    "CheckReport",
    "ConvergenceWarning",
    "Criterion",
    "DataError",
    "Estimate",
    "Finding",
    "Fit",
    "FormulaError",
    "InfluentialSet",
    "Model",
    "ModelWarning",
    "OutcomeFits",
    "Sweep",
    "TermTest",
    "compare",
    "core",
    "datasets",
    "energy",
    "fit_outcomes",
    "load",
]

# The module of each export. It is imported on first access, so that `jaxvcm --help` does not import JAX.
_LAZY_EXPORTS = {
    "Model": "model",
    "Fit": "results.fit",
    "Estimate": "results.estimate",
    "Sweep": "results.sweep",
    "Average": "results.average",
    "InfluentialSet": "results.influential_set",
    "Criterion": "statistics.criteria",
    "TermTest": "statistics.hypotheses",
    "CheckReport": "statistics.findings",
    "Finding": "statistics.findings",
    "compare": "results.comparison",
    "load": "loading",
    "fit_outcomes": "outcomes.fitting",
    "OutcomeFits": "outcomes.result",
}


def __getattr__(name: str) -> object:
    if name in _LAZY_EXPORTS:
        return getattr(import_module(f"jaxvcm.{_LAZY_EXPORTS[name]}"), name)
    if name in __all__ or name == "sklearn":  # not in __all__, since a star import must not need scikit-learn
        return import_module(f"jaxvcm.{name}")
    raise AttributeError(f"module 'jaxvcm' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
