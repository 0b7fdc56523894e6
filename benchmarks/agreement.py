"""Default draws against NUTS on the exact density, on data that strain a surrogate: `python -m benchmarks.agreement`.

For each case it prints the number of parameters, the largest difference of their means in Monte Carlo standard errors
and in posterior sds, and the range of the ratios of their sds and of their interval widths.
"""

import argparse
import warnings
from unittest.mock import patch

import numpy as np
import pandas as pd
from scipy.special import expit

import jaxvcm as vcm
from benchmarks.fit_cases import simulate_data
from jaxvcm.inference import sampling
from jaxvcm.inference.preparation import Plan

SEGMENTS = "y ~ z + vc(x, along=z, bins=4)"
DRAW_COUNT = 4000  # for each chain; the Monte Carlo error of an sd ratio is then about 1.3%


def simulate_rare_events(rng: np.random.Generator) -> pd.DataFrame:
    data = pd.DataFrame({"z": rng.uniform(0, 4, 20_000), "x": rng.normal(size=20_000)})
    return data.assign(y=rng.binomial(1, expit(-5.4 + 0.4 * np.sin(data.z) * data.x)))


def simulate_nearly_empty_bin(rng: np.random.Generator) -> pd.DataFrame:
    z = np.append(rng.uniform(0, 3, 9994), rng.uniform(3, 4, 6))
    x = rng.normal(size=len(z))
    return pd.DataFrame({"z": z, "x": x, "y": rng.poisson(np.exp(0.4 * np.sin(z) * x - 1))})


def simulate_outliers(rng: np.random.Generator) -> pd.DataFrame:
    data = simulate_data("student_t", 10_000)
    data.loc[:19, "x"] *= 30
    data.loc[20:119, "y"] += rng.normal(100, 30, 100)
    return data


def simulate_small_groups(rng: np.random.Generator) -> pd.DataFrame:
    data = pd.DataFrame({"g": np.repeat(np.arange(60), 4), "x": rng.normal(size=240)})
    return data.assign(y=rng.binomial(1, expit(0.5 * data.x + rng.normal(0, 2.5, 60)[data.g])))


# Each has the formula, the family and a function of a generator that returns the data.
CASES = {
    "rare events": (SEGMENTS, "bernoulli", simulate_rare_events),
    "nearly empty bin": (SEGMENTS, "poisson", simulate_nearly_empty_bin),
    "outliers": (SEGMENTS, "student_t", simulate_outliers),
    "small groups": ("y ~ x + (1 | g)", "bernoulli", simulate_small_groups),
    "adaptive": ("y ~ z + vc(x, along=z)", "gaussian", lambda rng: simulate_data("gaussian", 1000)),
}


def compare_with_exact(case: str) -> str:
    formula, family, simulate = CASES[case]
    model = vcm.Model(formula, simulate(np.random.default_rng(0)), family=family)
    fit = model.fit(draws=DRAW_COUNT)
    with patch.object(sampling, "select_plan", return_value=Plan()):
        exact_fit = model.fit(draws=DRAW_COUNT, seed=1)
    # A learned scale has a heavy tail, so its sample sd does not converge at this length.
    actual, expected = (each.summary().filter(regex=r"^(?!.*\.scale)", axis=0) for each in (fit, exact_fit))
    differences = (actual["mean"] - expected["mean"]).abs() / expected.sd
    scores = differences / np.sqrt(1 / actual.ess_bulk + 1 / expected.ess_bulk)
    ratios = actual.sd / expected.sd, (actual.upper - actual.lower) / (expected.upper - expected.lower)
    ranges = " | ".join(f"{each.min():.2f} to {each.max():.2f}" for each in ratios)
    checks = ", ".join("passed" if check.passed else "failed" for check in fit.surrogate_checks)
    return f"{len(scores)} | {scores.max():.1f}; {differences.max():.2f} | {ranges} | {checks}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    warnings.simplefilter("ignore")
    for case in parser.parse_args().cases:
        print(f"| {case} | {compare_with_exact(case)} |", flush=True)


if __name__ == "__main__":
    main()
