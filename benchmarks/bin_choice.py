"""Coverage and test size after a sweep has chosen the number of bins: `python -m benchmarks.bin_choice`."""

import warnings

import numpy as np
import pandas as pd

import jaxvcm as vcm

DATA_SET_COUNT = 150
ROW_COUNT = 400
GRID = np.linspace(0.025, 0.975, 20)


def sweep_data(seed: int, amplitude: float) -> vcm.Sweep:
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({"z": rng.uniform(size=ROW_COUNT), "x": rng.normal(size=ROW_COUNT)})
    data["y"] = amplitude * np.sin(2 * np.pi * data.z) * data.x + rng.normal(size=ROW_COUNT)
    with warnings.catch_warnings(action="ignore"):
        return vcm.Model("y ~ vc(x, along=z, range=(0, 1))", data).sweep(range(1, 9), method="laplace", chains=1)


def evaluate_seed(seed: int) -> dict[str, float]:
    truth = 0.5 * np.sin(2 * np.pi * GRID)
    varying = sweep_data(seed, 0.5)
    constant = sweep_data(DATA_SET_COUNT + seed, 0)
    row = {}
    for name, select in {"best()": vcm.Sweep.best, "sweep[L]": lambda sweep: sweep[sweep.best().bins]}.items():
        curve = select(varying).curve("x", GRID)
        row[f"{name} coverage"] = np.mean((curve.lower <= truth) & (truth <= curve.upper))
        row[f"{name} size"] = select(constant).test("x").p_value < 0.05
        row[f"{name} power"] = select(varying).test("x").p_value < 0.05
    return row


if __name__ == "__main__":
    print(pd.DataFrame(map(evaluate_seed, range(DATA_SET_COUNT))).mean())
