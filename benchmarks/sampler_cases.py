"""The cases of the sampling benchmark, and the scores that every tool computes from its draws."""

from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import numpy as np
import pandas as pd

REFERENCE_PATH = Path(__file__).parents[1] / "tests/data/quadratic.csv"
SWEEP_FORMULA = "y ~ x1 + vc(x2, along=x1, bins=1, range=(0, 5))"
SMOOTH_FORMULA = "y ~ vc(x2, along=x1)"
MODIFIER_MAX = 5
CHAIN_COUNT = 4
WAIC_CHUNK_ROWS = 1000

type Draws = dict[str, np.ndarray]  # each array has leading axes (chain, draw)


class Case(NamedTuple):
    """A sweep of segments over `bin_counts`, or one adaptive fit if `bin_counts` is empty."""

    family: str
    row_count: int
    bin_counts: list[int]
    draw_count: int
    peer_stride: int = 1  # NumPyro fits one bin count in every `peer_stride`, and its time is scaled up


class FitScore(NamedTuple):
    waic_deviance: float
    min_ess: float


class ToolResult(NamedTuple):
    scores: list[FitScore]
    adjustment_seconds: float = 0.0  # added to the time of the process


CASES = {
    "reference": Case("gaussian", row_count=1000, bin_counts=[*range(1, 21), 100], draw_count=1500),
    "bernoulli": Case("bernoulli", row_count=2000, bin_counts=list(range(1, 21)), draw_count=1000),
    "large": Case("bernoulli", row_count=100_000, bin_counts=list(range(1, 101)), draw_count=1000, peer_stride=25),
    "smooth": Case("gaussian", row_count=1000, bin_counts=[], draw_count=1000),
}


def load_data(case_name: str) -> pd.DataFrame:
    if case_name == "reference":
        return pd.read_csv(REFERENCE_PATH)
    from benchmarks.curves import CURVES, simulate_data  # imports SciPy, which would add to the reference timings

    case = CASES[case_name]
    curve = CURVES["sine" if case_name == "smooth" else "quadratic"]
    return simulate_data(curve, case.family, case.row_count, sigma=0.5, seed=1)


def build_columns(data: pd.DataFrame, bin_count: int) -> dict[str, np.ndarray]:
    """Return the (rows,) columns of the segment model, for the peers."""
    x1 = data.x1.to_numpy()
    x2 = data.x2.to_numpy()
    bin_index = np.clip(np.ceil(x1 * bin_count / MODIFIER_MAX).astype(int) - 1, 0, bin_count - 1)
    midpoint = (bin_index + 0.5) * MODIFIER_MAX / bin_count
    return {"x1": x1 - x1.mean(), "x2": x2, "bin_index": bin_index, "slope_column": (x1 - midpoint) * x2}


def compute_min_ess(draws: np.ndarray) -> float:
    """Return the smallest bulk effective sample size of (chain, draw, parameter) draws."""
    from arviz_stats.base import array_stats

    return float(array_stats.ess(draws, chain_axis=0, draw_axis=1, method="bulk").min())


def score_draws(case: Case, data: pd.DataFrame, bin_count: int, draws: Draws, xp: ModuleType = np) -> FitScore:
    """Compute WAIC with the array namespace `xp`, and the smallest ESS of the coefficients."""
    pooled = {name: xp.asarray(values.reshape(-1, *values.shape[2:])) for name, values in draws.items()}
    columns = build_columns(data, bin_count) | {"y": data.y.to_numpy()}
    deviance = 0.0
    for start in range(0, len(data), WAIC_CHUNK_ROWS):
        chunk = {name: values[start : start + WAIC_CHUNK_ROWS] for name, values in columns.items()}
        eta = (
            pooled["b"][:, :1]
            + pooled["b"][:, 1:] * chunk["x1"]
            + pooled["level"][:, chunk["bin_index"]] * chunk["x2"]
            + pooled["slope"][:, chunk["bin_index"]] * chunk["slope_column"]
        )
        if case.family == "gaussian":
            sigma = pooled["sigma"][:, None]
            log_likelihood = -0.5 * ((chunk["y"] - eta) / sigma) ** 2 - xp.log(sigma * np.sqrt(2 * np.pi))
        else:
            log_likelihood = chunk["y"] * eta - xp.log1p(xp.exp(eta))
        deviance -= 2 * float(xp.sum(xp.log(xp.exp(log_likelihood).mean(0)) - log_likelihood.var(0, ddof=1)))
    coefficients = np.concatenate([draws[name] for name in ("b", "level", "slope")], axis=-1)
    return FitScore(deviance, compute_min_ess(coefficients))
