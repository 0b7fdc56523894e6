"""Simulated surfaces on the unit square. The prior was chosen on `TUNING_SURFACES`, and is scored on `SURFACES`."""

from collections.abc import Callable

import numpy as np
import pandas as pd

type Surface = Callable[[np.ndarray, np.ndarray], np.ndarray]

GRID_AXIS = np.linspace(0.02, 0.98, 30)
GRID = pd.DataFrame({"u": np.repeat(GRID_AXIS, len(GRID_AXIS)), "v": np.tile(GRID_AXIS, len(GRID_AXIS))})

SURFACES: dict[str, Surface] = {
    "smooth": lambda u, v: 1 + np.sin(np.pi * u) * np.cos(1.5 * np.pi * v),
    "hot spot": lambda u, v: 0.5 + 2 * np.exp(-((u - 0.65) ** 2 + (v - 0.35) ** 2) / (2 * 0.08**2)),
    "ridge": lambda u, v: 1.5 * np.exp(-((u - v) ** 2) / (2 * 0.1**2)),
    "one direction": lambda u, v: np.sin(2 * np.pi * u) + 0 * v,
    "constant": lambda u, v: np.ones_like(u + v),
}

TUNING_SURFACES: dict[str, Surface] = {
    "bowl": lambda u, v: 3 * (u - 0.3) ** 2 + 2 * (v - 0.6) ** 2 - u * v,
    "waves": lambda u, v: 0.7 * np.sin(5 * u + 1) * np.sin(7 * v),
    "two peaks": lambda u, v: (
        1.2 * np.exp(-((u - 0.2) ** 2) / 0.09 - (v - 0.3) ** 2 / 0.16)
        + 0.8 * np.exp(-((u - 0.7) ** 2) / 0.09 - (v - 0.8) ** 2 / 0.16)
    ),
    "cusp": lambda u, v: 2 * np.exp(-np.hypot(u - 0.3, v - 0.7) / 0.12),
    "spike": lambda u, v: 1.5 * np.exp(-((u - 0.25) ** 2 + (v - 0.55) ** 2) / 0.02),
    "arc": lambda u, v: np.exp(-((np.hypot(u, v) - 0.7) ** 2) / 0.02),
    "front": lambda u, v: 0.6 * np.tanh(10 * (u + 0.4 * v - 0.7)),
    "sigmoid in v": lambda u, v: np.tanh(8 * (v - 0.4)) + 0 * u,
    "additive": lambda u, v: np.cos(4 * u) / 2 + np.exp(2 * v) / 5,
    "plane": lambda u, v: u - 0.6 * v,
    "zero": lambda u, v: np.zeros_like(u + v),
}
TUNING_SURFACES["weak peaks"] = lambda u, v: 0.12 * TUNING_SURFACES["two peaks"](u, v)
TUNING_SURFACES["weak waves"] = lambda u, v: 0.2 * TUNING_SURFACES["waves"](u, v)

TESTED_SURFACES = {
    "constant": SURFACES["constant"],
    "curve in u": SURFACES["one direction"],
    "plane": TUNING_SURFACES["plane"],
}


def compute_main_effect(u: np.ndarray, v: np.ndarray) -> np.ndarray:
    return np.cos(3 * u) + u * v


def simulate_data(
    surface: Surface, row_count: int, sigma: float, seed: object, is_dependent: bool = False
) -> pd.DataFrame:
    """With `is_dependent`, the modifiers are correlated, and the covariate's mean depends on them."""
    rng = np.random.default_rng(seed)
    u, v = rng.uniform(size=(2, row_count))
    x = rng.normal(size=row_count)
    if is_dependent:
        v = (u + 2 * v) / 3
        x = x + 1 + 2 * u * v
    y = compute_main_effect(u, v) + surface(u, v) * x + sigma * rng.normal(size=row_count)
    return pd.DataFrame({"y": y, "x": x, "u": u, "v": v})
