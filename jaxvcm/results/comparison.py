"""The public `compare` function."""

from collections.abc import Hashable, Mapping

import pandas as pd

from jaxvcm.errors import DataError, check_choice
from jaxvcm.options import CriterionName
from jaxvcm.results.estimate import Estimate
from jaxvcm.results.fit import Fit
from jaxvcm.statistics.comparison import compare_models


def compare[Name: Hashable](fits: Mapping[Name, Fit | Estimate], criterion: CriterionName = "loo") -> pd.DataFrame:
    """Rank models by their expected log predictive density.

    - `fits` (mapping from names to `Fit` or `Estimate`): models of the same rows, outcome and weights.
    - `criterion`: `"loo"` or `"waic"`.

    Returns a DataFrame with a row for each model, best first: `deviance`, `elpd`, `se`, `elpd_diff`, `se_diff` and
    `p_eff`. `elpd_diff` is `elpd` minus that of the best, and `se_diff` the standard error of this paired difference.
    """
    check_choice("criterion", criterion, CriterionName)
    if not isinstance(fits, Mapping) or not fits or not all(isinstance(fit, Fit | Estimate) for fit in fits.values()):
        raise DataError("compare takes a mapping from names to fits, as in compare({'a': fit, 'b': sweep.best()}).")
    return compare_models({name: fit.record for name, fit in fits.items()}, criterion)
