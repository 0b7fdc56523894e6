"""Accuracy and speed of the default surface against mgcv's, on the same simulated data. Needs Rscript with mgcv.

Each tool's accuracy scores are cached in --out, and are not computed again if they are there.
"""

import argparse
import subprocess
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.surface_cases import GRID, SURFACES, TESTED_SURFACES, TUNING_SURFACES, Surface, simulate_data
from benchmarks.timing import measure_command, measure_module, time_warm_call

FORMULA = "y ~ vc(x, along=(u, v))"
R_SCRIPT = Path(__file__).with_suffix(".R")
ROW_COUNT = 3000
LARGE_ROW_COUNT = 1_000_000
TESTED_ROW_COUNT = 300
SIGMA = 0.5
BASE_SEED = 17
NORMAL_QUANTILE = 1.959964

type DataSets = list[tuple[str, Surface, pd.DataFrame]]


def simulate_data_sets(surfaces: dict[str, Surface], replicate_count: int) -> DataSets:
    return [
        (name, surface, simulate_data(surface, ROW_COUNT, SIGMA, [BASE_SEED, len(surfaces), index, replicate]))
        for index, (name, surface) in enumerate(surfaces.items())
        for replicate in range(replicate_count)
    ]


def score_surface(name: str, surface: Surface, tool: str, table: pd.DataFrame) -> dict:
    """`table` has `estimate`, `lower` and `upper` for each row of `GRID`."""
    truth = surface(GRID.u.to_numpy(), GRID.v.to_numpy())
    rmse = np.sqrt(np.mean((table.estimate - truth) ** 2))
    coverage = np.mean((table.lower <= truth) & (truth <= table.upper))
    return {"surface": name, "tool": tool, "rmse": rmse, "coverage": coverage}


def run_mgcv(data_sets: DataSets) -> list[dict]:
    with tempfile.TemporaryDirectory() as directory:
        input_path, grid_path, output_path = (Path(directory, f"{name}.csv") for name in ("input", "grid", "output"))
        pd.concat(data.assign(set=index) for index, (*_, data) in enumerate(data_sets)).to_csv(input_path, index=False)
        GRID.to_csv(grid_path, index=False)
        subprocess.run(["Rscript", R_SCRIPT, "accuracy", input_path, grid_path, output_path], check=True)
        results = pd.read_csv(output_path)
    half_width = NORMAL_QUANTILE * results.se
    results = results.assign(lower=results.estimate - half_width, upper=results.estimate + half_width)
    return [
        score_surface(*data_sets[index][:2], smoother, table)
        for (index, smoother), table in results.groupby(["set", "smoother"])
    ]


def run_jaxvcm(data_sets: DataSets, method: str) -> list[dict]:
    import jaxvcm as vcm

    scores = []
    for seed, (name, surface, data) in enumerate(data_sets):
        model = vcm.Model(FORMULA, data)
        result = model.optimize() if method == "optimize" else model.fit(method=method, seed=seed, progress=False)
        scores.append(score_surface(name, surface, "jaxvcm", result.curve("x", at=GRID)))
    return scores


def report_accuracy(options: argparse.Namespace) -> None:
    options.out.mkdir(parents=True, exist_ok=True)
    prefix = f"{'tuning' if options.tuning else 'scored'}-{options.sets}"
    tools = {"mgcv": ("mgcv", run_mgcv), "jaxvcm": (options.method, partial(run_jaxvcm, method=options.method))}
    paths = {tool: options.out / f"{prefix}-{suffix}.csv" for tool, (suffix, _) in tools.items()}
    for tool, (_, run_tool) in tools.items():
        if tool in options.tools and not paths[tool].exists():
            data_sets = simulate_data_sets(TUNING_SURFACES if options.tuning else SURFACES, options.sets)
            pd.DataFrame(run_tool(data_sets)).to_csv(paths[tool], index=False)
    if not all(path.exists() for path in paths.values()):
        return
    scores = pd.concat(map(pd.read_csv, paths.values()))
    table, coverage = (scores.pivot_table(name, "surface", "tool", sort=False) for name in ("rmse", "coverage"))
    table["to s"] = table.jaxvcm / table.s
    table["to te"] = table.jaxvcm / table.te
    print(table.join(coverage.add_prefix("coverage ")).round(4).to_string())
    ratios = np.exp(np.log(table[["to s", "to te"]]).mean()).round(3).to_dict()
    print(f"geometric means {ratios}, coverage {coverage.jaxvcm.mean():.3f}")


def simulate_timed_data(row_count: int) -> pd.DataFrame:
    return simulate_data(SURFACES["hot spot"], row_count, SIGMA, BASE_SEED)


def report_speed() -> None:
    import jaxvcm as vcm

    for peer, row_count in ("gam", ROW_COUNT), ("bam", LARGE_ROW_COUNT):
        data = simulate_timed_data(row_count)
        seconds = time_warm_call(lambda data=data: vcm.Model(FORMULA, data).optimize(), 2)
        with tempfile.TemporaryDirectory() as directory:
            data.to_csv(path := Path(directory, "data.csv"), index=False, float_format="%.6f")
            peer_seconds = measure_command(["Rscript", R_SCRIPT, peer, path])["fit"]
        ratio = peer_seconds / seconds
        print(f"{row_count:,} rows: optimize {seconds:.2f} s, {peer} {peer_seconds:.2f} s, {ratio:.1f} times faster")
    seconds = measure_module("benchmarks.surfaces", "fit")["seconds"]
    print(f"{ROW_COUNT:,} rows: fit {seconds:.1f} s in a new process, with imports and compilation")


def run_timed_fit() -> None:
    import jaxvcm as vcm

    warnings.simplefilter("error", vcm.ConvergenceWarning)
    vcm.Model(FORMULA, simulate_timed_data(ROW_COUNT)).fit(progress=False)


def report_test_sizes(replicate_count: int) -> None:
    """Print how often each test rejects at 5%, with correlated modifiers and a covariate that depends on them."""
    import jaxvcm as vcm

    rates = {}
    for index, (name, surface) in enumerate(TESTED_SURFACES.items()):
        p_values = []
        for replicate in range(replicate_count):
            data = simulate_data(surface, TESTED_ROW_COUNT, SIGMA, [BASE_SEED, index, replicate], is_dependent=True)
            p_values.append(vcm.Model(FORMULA, data).optimize().terms().filter(like="p_").loc["x"])
        rates[name] = (pd.DataFrame(p_values) < 0.05).mean()
    print(pd.DataFrame(rates).T.drop(columns="p_zero").to_string())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["accuracy", "tests", "speed", "fit"])
    parser.add_argument("--tools", nargs="+", default=["mgcv", "jaxvcm"], choices=["mgcv", "jaxvcm"])
    parser.add_argument("--method", default="optimize", choices=["optimize", "laplace", "nuts"])
    parser.add_argument("--sets", type=int, default=20, help="data sets for each surface")
    parser.add_argument("--tuning", action="store_true", help="use the surfaces on which the prior was chosen")
    parser.add_argument("--out", type=Path, default=Path("results/surfaces"))
    options = parser.parse_args()
    tasks = {"accuracy": partial(report_accuracy, options), "tests": partial(report_test_sizes, options.sets)}
    (tasks | {"speed": report_speed, "fit": run_timed_fit})[options.task]()


if __name__ == "__main__":
    main()
