"""Simulated data whose noise breaks the textbook model: y = 0.8 sin(3 z) + f(z) x + noise, on 480 rows."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pandas as pd

ROW_COUNT = 480
CONSTANT = 0.5
FORMULA = "y ~ vc(x, along=z)"

type Generator = np.random.Generator


@dataclass(frozen=True)
class NoiseCase:
    """`simulate(rng, level)` returns z, x, the noise and any further columns. `levels` are the mild and strong one."""

    simulate: Callable[[Generator, float], pd.DataFrame]
    levels: tuple[float, ...]
    formula: str = FORMULA
    options: dict[str, str] = field(default_factory=dict)


def compute_true_curve(z: np.ndarray, is_constant: bool) -> np.ndarray:
    return CONSTANT + (not is_constant) * 0.5 * np.sin(2 * np.pi * z)


def simulate_data(name: str, level: float, is_constant: bool, seed: int) -> pd.DataFrame:
    case = CASES[name]
    rng = np.random.default_rng([seed, is_constant, int(100 * level), *name.encode()])
    frame = case.simulate(rng, level)
    eta = 0.8 * np.sin(3 * frame.z) + compute_true_curve(frame.z, is_constant) * frame.x
    is_count = case.options.get("family") == "poisson"
    frame["y"] = rng.poisson(np.exp(1 + eta) * frame.noise) if is_count else eta + frame.noise
    return frame.drop(columns="noise").iloc[rng.permutation(ROW_COUNT)]


def simulate_autoregression(rng: Generator, rho: float, *shape: int) -> np.ndarray:
    values = rng.normal(size=shape)
    for index in range(1, shape[-1]):
        values[..., index] = rho * values[..., index - 1] + np.sqrt(1 - rho**2) * values[..., index]
    return values.ravel()


def simulate_independent(rng: Generator, level: float) -> pd.DataFrame:
    z = np.append([0, 1], rng.uniform(size=ROW_COUNT - 2))
    return pd.DataFrame({"z": z, "x": rng.normal(size=ROW_COUNT), "noise": rng.normal(size=ROW_COUNT)})


def simulate_variance_in_x(rng: Generator, slope: float) -> pd.DataFrame:
    frame = simulate_independent(rng, 0)
    sd = 1 + slope * frame.x.abs()
    return frame.assign(noise=frame.noise * sd / np.sqrt(np.mean(sd**2)))


def simulate_noisy_treatment(rng: Generator, sd_ratio: float) -> pd.DataFrame:
    frame = simulate_independent(rng, 0)
    x = rng.binomial(1, 0.3, ROW_COUNT)
    return frame.assign(x=x, noise=frame.noise * np.where(x, 1, 1 / sd_ratio))


def simulate_variance_in_z(rng: Generator, sd_ratio: float) -> pd.DataFrame:
    frame = simulate_independent(rng, 0)
    return frame.assign(noise=frame.noise * sd_ratio ** (frame.z - 0.7))


def simulate_series(rng: Generator, rho: float) -> pd.DataFrame:
    x = simulate_autoregression(rng, 0.8, ROW_COUNT)
    return pd.DataFrame(
        {"z": np.linspace(0, 1, ROW_COUNT), "x": x, "noise": simulate_autoregression(rng, rho, ROW_COUNT)}
    )


def simulate_shared_shock(rng: Generator, share: float) -> pd.DataFrame:
    day = np.arange(ROW_COUNT) // 8
    x = np.sqrt(0.7) * rng.normal(size=60)[day] + np.sqrt(0.3) * rng.normal(size=ROW_COUNT)
    noise = np.sqrt(share) * rng.normal(size=60)[day] + np.sqrt(1 - share) * rng.normal(size=ROW_COUNT)
    return pd.DataFrame({"z": day / 59, "x": x, "noise": noise})


def simulate_panel(rng: Generator, rho: float) -> pd.DataFrame:
    unit, time = np.divmod(np.arange(ROW_COUNT), 12)
    noise = rng.normal(size=40)[unit] + simulate_autoregression(rng, rho, 40, 12)
    return pd.DataFrame({"z": time / 11, "x": rng.normal(size=40)[unit], "noise": noise, "unit": unit})


def simulate_overdispersion(rng: Generator, variance: float) -> pd.DataFrame:
    return simulate_independent(rng, 0).assign(noise=rng.gamma(1 / variance, variance, ROW_COUNT))


def simulate_weighted_sample(rng: Generator, strength: float) -> pd.DataFrame:
    """Rows are sampled with a probability that depends on their noise, so unweighted estimates are biased."""
    population = pd.concat([simulate_independent(rng, 0) for _ in range(40)], ignore_index=True)
    selection = 0.5 * np.tanh(population.noise * population.x) + rng.normal(size=len(population))
    probability = np.exp(strength * np.clip(selection, -2, 2))
    index = rng.choice(len(population), ROW_COUNT, p=probability / probability.sum())
    sample = population.assign(weight=2000 / probability).iloc[index].reset_index(drop=True)
    sample.loc[:1, "z"] = [0, 1]
    return sample


def simulate_clusters(cluster_count: int, rng: Generator, share: float) -> pd.DataFrame:
    """Each cluster has its own intercept, slope in x, and trend of that slope along z."""
    frame = simulate_independent(rng, 0)
    unit = np.arange(ROW_COUNT) % cluster_count
    x_mean, intercept, slope, trend = rng.normal(size=(4, cluster_count))[:, unit]
    x = (frame.x + x_mean) / np.sqrt(2)
    effect = (intercept + (slope + trend * np.sqrt(3) * (2 * frame.z - 1)) * x) / np.sqrt(3)
    return frame.assign(x=x, unit=unit, noise=np.sqrt(share) * effect + np.sqrt(1 - share) * frame.noise)


CASES = {
    "independent": NoiseCase(simulate_independent, (0,)),
    "variance in x": NoiseCase(simulate_variance_in_x, (0.5, 3)),
    "noisy treatment": NoiseCase(simulate_noisy_treatment, (1.5, 4)),
    "variance in z": NoiseCase(simulate_variance_in_z, (2, 8)),
    "series": NoiseCase(simulate_series, (0.3, 0.8)),
    "shared shock": NoiseCase(simulate_shared_shock, (0.1, 0.5)),
    "panel": NoiseCase(simulate_panel, (0.3, 0.8), f"{FORMULA} + vc(1, along=C(unit))"),
    "overdispersion": NoiseCase(simulate_overdispersion, (0.1, 0.7), options={"family": "poisson"}),
    "sampling weights": NoiseCase(
        simulate_weighted_sample, (0.4, 0.9), options={"weights": "weight", "weight_type": "sampling"}
    ),
    **{
        f"{count} clusters": NoiseCase(partial(simulate_clusters, count), (0.1, 0.5), options={"cluster": "unit"})
        for count in (8, 20, 50)
    },
}
