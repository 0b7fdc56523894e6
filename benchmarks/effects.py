"""Marginal effects: `coverage` of their intervals in simulation, and `timing` of effects and of predictions."""

import argparse
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit

import jaxvcm as vcm
from benchmarks.curves import CURVES, simulate_data
from benchmarks.timing import time_call, time_warm_call

POINTS = np.linspace(0.25, 4.75, 10)
CLUSTER_COUNT = 40
TIMED_POINTS = np.linspace(0.05, 4.95, 50)
EFFECT_ROW_COUNT = 100_000
PREDICTION_ROW_COUNT = 1_000_000


class Case(NamedTuple):
    """With `is_binary` the effect is a difference, and otherwise a slope."""

    family: str
    row_count: int
    is_binary: bool
    design: str = "independent"
    is_logged: bool = False


CASES = {
    "gaussian": Case("gaussian", 500, False),
    "bernoulli": Case("bernoulli", 2000, True),
    "bernoulli slope": Case("bernoulli", 2000, False),
    "poisson": Case("poisson", 500, False),
    "negative binomial": Case("negative_binomial", 1000, True),
    "clusters": Case("gaussian", 1000, True, "clusters"),
    "sampling weights": Case("bernoulli", 2000, True, "weights"),
    "log outcome": Case("gaussian", 1000, True, is_logged=True),
    "log outcome, unequal variance": Case("gaussian", 1000, True, "unequal variance", is_logged=True),
}
RESULTS: dict[str, Callable[[vcm.Model], vcm.Estimate | vcm.Fit | vcm.Sweep]] = {
    "optimize": lambda model: model.optimize(),
    "laplace": lambda model: model.fit(method="laplace", chains=1),
    "nuts": lambda model: model.fit(chains=1, draws=500, warmup=100),
    "sweep": lambda model: model.sweep(range(1, 7), method="laplace", chains=1),
}


def compute_coefficient(z: np.ndarray) -> np.ndarray:
    return 0.3 + 0.5 * np.sin(z)


def compute_predictor(x: np.ndarray, z: np.ndarray, u: np.ndarray) -> np.ndarray:
    return 0.1 * (z - 2) ** 2 - 0.3 + compute_coefficient(z) * x + 0.5 * u


def compute_noise_sd(case: Case, x: np.ndarray) -> np.ndarray:
    return 0.6 + 0.4 * x * (case.design == "unequal variance")


def compute_mean(case: Case, x: np.ndarray, z: np.ndarray, u: np.ndarray) -> np.ndarray:
    eta = compute_predictor(x, z, u)
    if case.is_logged:
        return np.exp(eta + compute_noise_sd(case, x) ** 2 / 2)
    return {"gaussian": np.positive, "bernoulli": expit}.get(case.family, np.exp)(eta)


def simulate_case(case: Case, seed: int) -> tuple[vcm.Model, np.ndarray]:
    """Return a model, and the true effect of x at `POINTS`, averaged over its rows."""
    rng = np.random.default_rng(seed)
    z = np.append([0, 5], rng.uniform(0, 5, case.row_count - 2))
    u = rng.normal(size=case.row_count)
    x = rng.binomial(1, 0.5, case.row_count) if case.is_binary else rng.normal(0.5, 0.7, case.row_count)
    cluster = np.arange(case.row_count) % CLUSTER_COUNT
    weights = rng.lognormal(0.3 * u, 0.5) if case.design == "weights" else np.ones(case.row_count)
    mean = compute_mean(case, x, z, u)
    if case.family == "gaussian":
        y = rng.normal(compute_predictor(x, z, u), compute_noise_sd(case, x))
        if case.design == "clusters":
            y += rng.normal(0, 0.5, CLUSTER_COUNT)[cluster] + x * rng.normal(0, 0.4, CLUSTER_COUNT)[cluster]
    elif case.family == "bernoulli":
        y = rng.binomial(1, mean)
    else:
        y = rng.poisson(mean * (1 if case.family == "poisson" else rng.gamma(3, 1 / 3, case.row_count)))
    data = {"x": x, "z": z, "u": u, "c": cluster, "w": weights, "y": np.exp(y) if case.is_logged else y}
    options = {"clusters": {"cluster": "c"}, "weights": {"weights": "w", "weight_type": "sampling"}}
    formula = f"{'log(y)' if case.is_logged else 'y'} ~ vc(x, along=z) + u"
    model = vcm.Model(formula, data, family=case.family, **options.get(case.design, {}))
    lower, upper, step = (0, 1, 1) if case.is_binary else (x - 1e-6, x + 1e-6, 2e-6)
    changes = compute_mean(case, upper, POINTS[:, None], u) - compute_mean(case, lower, POINTS[:, None], u)
    return model, np.average(changes, axis=1, weights=weights) / step


def measure_coverage(case: Case, result_name: str, set_count: int) -> float:
    """Return the share of the 95% intervals, over all points and data sets, that contain the true effect."""
    is_covered = []
    for seed in range(set_count):
        model, expected = simulate_case(case, seed)
        scale = "original" if case.is_logged else "response"
        effect = RESULTS[result_name](model).estimate_effect("x", at={"z": POINTS}, scale=scale)
        is_covered.append((effect["lower"] <= expected) & (expected <= effect["upper"]))
    return float(np.mean(is_covered))


def time_effects() -> dict[str, float]:
    """Return the seconds of a later call for 50 points."""
    seconds = {}
    for family in "gaussian", "bernoulli":
        data = simulate_data(CURVES["quadratic"], family, EFFECT_ROW_COUNT, sigma=0.5, seed=4)
        model = vcm.Model("y ~ x1 + vc(x2, along=x1)", data, family=family)
        for name, result in {"Estimate": model.optimize(), "Fit": model.fit(method="laplace")}.items():
            seconds[f"estimate_effect, {family}, {name}"] = time_warm_call(
                lambda result=result: result.estimate_effect("x2", at={"x1": TIMED_POINTS}), repeat_count=1
            )
    return seconds


def time_predictions() -> dict[str, float]:
    """Return the seconds of the `predict` step of `benchmarks.features gaussian adaptive 1000000`."""
    data = simulate_data(CURVES["quadratic"], "gaussian", PREDICTION_ROW_COUNT, sigma=0.5, seed=4)
    fit = vcm.Model("y ~ x1 + vc(x2, along=x1, smooth='adaptive')", data).fit()
    return {"predict, gaussian, NUTS": time_call(lambda: fit.predict(data))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["coverage", "timing"])
    parser.add_argument("--sets", type=int, default=200)
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=list(CASES))
    parser.add_argument("--results", nargs="+", default=["optimize"], choices=list(RESULTS))
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    if options.part == "timing":
        print(pd.Series(time_effects() | time_predictions(), name="seconds").round(2).to_string())
        return
    for case_name in options.cases:
        for result_name in options.results:
            coverage = measure_coverage(CASES[case_name], result_name, options.sets)
            print(f"{case_name}, {result_name}, {options.sets} data sets: {coverage:.3f}", flush=True)


if __name__ == "__main__":
    main()
