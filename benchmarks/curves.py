"""True coefficient curves on (0, 5), and data simulated from them."""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd
from scipy.special import expit

STANDARD_CURVES = {
    "quadratic": lambda x: (x - 2.5) ** 2 / 5,
    "exponential": lambda x: np.exp(0.8 * x) / 25,
    "sine": lambda x: np.sin(2.5 * x),
    "jumps": lambda x: (x > 1.73) - 0.6 * (x > 3.61),
    "spike": lambda x: 0.1 * x + 1.5 * np.exp(-(((x - 3.1) / 0.12) ** 2)),
    "doppler": lambda x: 2 * np.sqrt(x / 5 * (1 - x / 5)) * np.sin(2.1 * np.pi / (x / 5 + 0.2)),
    "constant": lambda x: 0.7 + 0 * x,
}
FURTHER_CURVES = {
    "line": lambda x: 0.3 * x - 0.5,
    "kink": lambda x: 0.6 * np.maximum(x - 2.2, 0),
    "threshold": lambda x: expit(6 * (x - 3.3)),
    "saturation": lambda x: x / (0.3 + x),
    "two bumps": lambda x: np.exp(-(((x - 1.2) / 0.6) ** 2)) - 0.8 * np.exp(-(((x - 3.9) / 0.25) ** 2)),
    "damped": lambda x: np.exp(-0.7 * x) * np.cos(5 * x),
    "plateau": lambda x: np.clip(1.5 - np.abs(x - 2.7), 0, 0.7),
}
CURVES = STANDARD_CURVES | FURTHER_CURVES
GRID = np.linspace(0.05, 4.95, 200)


def simulate_data(
    curve: Callable[[np.ndarray], np.ndarray], family: str, row_count: int, sigma: float, seed: int | Sequence[int]
) -> pd.DataFrame:
    """Simulate the reference design. For Bernoulli, x2 is centered on zero to keep probabilities away from 0 and 1."""
    rng = np.random.default_rng(seed)
    x1 = rng.uniform(0, 5, row_count)
    x2 = rng.uniform(1, 5, row_count)
    if family == "gaussian":
        y = rng.normal(1 + 2 * x1 + curve(x1) * x2, sigma)
    else:
        x2 = 1.5 * (x2 - 3)
        y = rng.binomial(1, expit(0.2 * x1 - 0.5 + curve(x1) * x2))
    return pd.DataFrame({"x1": x1, "x2": x2, "y": y})
