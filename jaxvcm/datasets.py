"""The two worked examples."""

from collections.abc import Callable

import numpy as np
import pandas as pd


def quadratic_effect(x1: np.ndarray) -> np.ndarray:
    """The true coefficient of `x2` in `quadratic`: (x1 - 2.5)^2 / 5."""
    return (x1 - 2.5) ** 2 / 5


def quadratic(
    n: int = 1000,
    seed: int = 0,
    *,
    sigma: float = 0.1,
    effect: Callable[[np.ndarray], np.ndarray] = quadratic_effect,
) -> pd.DataFrame:
    """The reference experiment: y ~ Normal(1 + 2 x1 + effect(x1) x2, sigma), x1 ~ U(0, 5), x2 ~ U(1, 5)."""
    rng = np.random.default_rng(seed)
    x1 = rng.uniform(0, 5, n)
    x2 = rng.uniform(1, 5, n)
    return pd.DataFrame({"x1": x1, "x2": x2, "y": rng.normal(1 + 2 * x1 + effect(x1) * x2, sigma)})


def ice_cream() -> pd.DataFrame:
    """The logistic example: the `temperature` in °C on eight days, and whether a person `bought`."""
    return pd.DataFrame({"temperature": [25.0, 26, 28, 29, 31, 33, 35, 37], "bought": [0, 0, 1, 0, 0, 1, 1, 1]})
