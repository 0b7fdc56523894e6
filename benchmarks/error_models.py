"""Coverage of pointwise 95% intervals, and the size of the 5% test of constancy, under noise that is not textbook.

    python -m benchmarks.error_models optimize --count 300
    python -m benchmarks.error_models fit --count 60 --strong
    python -m benchmarks.error_models mgcv --count 60 --strong

Coverage uses `count` data sets with a varying coefficient, and size `count` others with a constant one.
"""

import argparse
import multiprocessing
import subprocess
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import jaxvcm
from benchmarks.noise_cases import CASES, compute_true_curve, simulate_data

GRID = np.linspace(0.025, 0.975, 20)
ALPHA = 0.05
TEXTBOOK_OPTIONS = "dispersion='none', correlation='none'"


def fit_data(method: str, draws: int, name: str, frame: pd.DataFrame) -> jaxvcm.Fit | jaxvcm.Estimate:
    case = CASES[name]
    with warnings.catch_warnings(action="ignore"):
        model = jaxvcm.Model(case.formula, frame, **case.options)
        if method == "fit":
            return model.fit(draws=draws, warmup=draws // 2, chains=1, progress=False)
        return model.optimize(cov="model" if method == "textbook" else "auto")


def evaluate_jaxvcm(method: str, draws: int, count: int, name: str, level: float) -> pd.DataFrame:
    truth = compute_true_curve(GRID, is_constant=False)
    rows = []
    for seed in range(count):
        varying = fit_data(method, draws, name, simulate_data(name, level, False, seed))
        constant = fit_data(method, draws, name, simulate_data(name, level, True, seed))
        curve = varying.curve("x", at=GRID)
        rows.append(
            {
                "coverage": np.mean((curve.lower <= truth) & (truth <= curve.upper)),
                "size": constant.test("x").p_value < ALPHA,
                "rmse": np.sqrt(np.mean((curve.estimate - truth) ** 2)),
                "textbook": np.mean([each.error_model.startswith(TEXTBOOK_OPTIONS) for each in (varying, constant)]),
            }
        )
    return pd.DataFrame(rows)


def evaluate_mgcv(count: int, name: str, level: float) -> pd.DataFrame:
    frames = [
        simulate_data(name, level, is_constant, seed).assign(seed=seed, constant=int(is_constant), level=level)
        for seed in range(count)
        for is_constant in (False, True)
    ]
    with tempfile.TemporaryDirectory() as directory:
        paths = [Path(directory) / filename for filename in ("data.csv", "grid.csv", "result.csv")]
        pd.concat(frames).to_csv(paths[0], index=False)
        pd.DataFrame({"z": GRID, "truth": compute_true_curve(GRID, is_constant=False)}).to_csv(paths[1], index=False)
        subprocess.run(["Rscript", Path(__file__).with_suffix(".R"), name, *paths], check=True)
        return pd.read_csv(paths[2])


def evaluate_cell(arguments: argparse.Namespace, cell: tuple[str, float]) -> str:
    if arguments.method == "mgcv":
        table = evaluate_mgcv(arguments.count, *cell)
    else:
        table = evaluate_jaxvcm(arguments.method, arguments.draws, arguments.count, *cell)
    figures = "  ".join(f"{name} {value:.3f}" for name, value in table.mean().items())
    return f"{cell[0]:<17}{cell[1]:<5g}{figures}  (se of coverage {table.coverage.sem():.3f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("method", choices=["optimize", "fit", "textbook", "mgcv"])
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument("--draws", type=int, default=200, help="of one chain, after half as many for warmup")
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--strong", action="store_true", help="only each case's strong level")
    parser.add_argument("--workers", type=int, default=1)
    arguments = parser.parse_args()
    cells = [(name, level) for name in arguments.cases for level in CASES[name].levels[-1 if arguments.strong else 0 :]]
    with ProcessPoolExecutor(arguments.workers, multiprocessing.get_context("spawn")) as executor:
        for line in executor.map(partial(evaluate_cell, arguments), cells):
            print(line, flush=True)


if __name__ == "__main__":
    main()
