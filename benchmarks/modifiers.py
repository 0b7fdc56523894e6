"""Modifiers with long tails, point masses, stray codes and gaps, and data simulated along them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

type Function = Callable[[np.ndarray], np.ndarray]

ROW_COUNT = 1000
SIGMA = 0.5
DOSES = (0, 1, 2, 5, 10, 100, 1000)


class ModifierCase(NamedTuple):
    """`transforms` are those that a user might apply to the modifier before fitting."""

    draw_modifier: Callable[[np.random.Generator, int], np.ndarray]
    curve: Function
    transforms: dict[str, Function]


def draw_lognormal(rng: np.random.Generator, row_count: int) -> np.ndarray:
    return rng.lognormal(0, 2, row_count)


def draw_with_zeros(rng: np.random.Generator, row_count: int) -> np.ndarray:
    return draw_lognormal(rng, row_count) * (rng.random(row_count) > 0.3)


def draw_with_stray_code(rng: np.random.Generator, row_count: int) -> np.ndarray:
    return np.append(rng.uniform(0, 5, row_count - 1), 999)


def compute_saturation(z: np.ndarray) -> np.ndarray:
    return z / (1 + z)


LOGARITHMS: dict[str, Function] = {"log": np.log, "log1p": np.log1p}
SHIFTED_LOGARITHMS: dict[str, Function] = {"log1p": np.log1p, "log(z + 0.1)": lambda z: np.log(z + 0.1)}
MODIFIER_CASES = {
    "lognormal, saturation": ModifierCase(draw_lognormal, compute_saturation, LOGARITHMS),
    "lognormal, sine of log": ModifierCase(draw_lognormal, lambda z: np.sin(np.log(z)), LOGARITHMS),
    "lognormal, sine of log1p": ModifierCase(draw_lognormal, lambda z: np.sin(np.log1p(z)), LOGARITHMS),
    "lognormal, line": ModifierCase(draw_lognormal, lambda z: 0.5 + 0.01 * z, LOGARITHMS | {"none": np.positive}),
    "30% zeros, saturation": ModifierCase(draw_with_zeros, compute_saturation, SHIFTED_LOGARITHMS),
    "30% zeros, sine of log1p": ModifierCase(draw_with_zeros, lambda z: np.sin(np.log1p(z)), SHIFTED_LOGARITHMS),
    "one 999": ModifierCase(
        draw_with_stray_code, lambda z: np.sin(1.5 * np.minimum(z, 5)), {"clip": lambda z: np.minimum(z, 5)}
    ),
    "doses": ModifierCase(lambda rng, size: rng.choice(DOSES, size) * 1.0, lambda z: z / (3 + z), SHIFTED_LOGARITHMS),
    "counts": ModifierCase(
        lambda rng, size: rng.poisson(rng.lognormal(1, 1.5, size)) * 1.0, lambda z: np.log1p(z) / 3, SHIFTED_LOGARITHMS
    ),
    "both tails": ModifierCase(
        lambda rng, size: rng.standard_cauchy(size), lambda z: np.sin(np.arcsinh(z)), {"arcsinh": np.arcsinh}
    ),
    "uniform": ModifierCase(
        lambda rng, size: rng.uniform(0, 5, size), lambda z: np.sin(1.5 * z), {"none": np.positive}
    ),
}


def simulate_modifier_data(case: ModifierCase, seed: int | Sequence[int]) -> pd.DataFrame:
    """Return columns y, x and z, and the true coefficient of x at each row as `truth`."""
    rng = np.random.default_rng(seed)
    z = case.draw_modifier(rng, ROW_COUNT)
    x = rng.normal(size=ROW_COUNT)
    truth = case.curve(z)
    return pd.DataFrame({"y": rng.normal(1 + truth * x, SIGMA), "x": x, "z": z, "truth": truth})
