"""Accuracy of the default curve against mgcv's, on the same simulated data. Needs Rscript with mgcv.

The setting "modifiers" compares it instead with a uniform basis on each of several transforms of a skewed modifier.
Each tool's scores are cached in --out, and a setting that is already there is not run again.
"""

import argparse
import subprocess
import tempfile
import warnings
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from benchmarks.curves import CURVES, GRID, STANDARD_CURVES, simulate_data
from benchmarks.modifiers import MODIFIER_CASES, simulate_modifier_data


class Setting(NamedTuple):
    family: str
    row_count: int
    sigma: float


class DataSet(NamedTuple):
    curve_name: str
    data: pd.DataFrame


SETTINGS = {
    "reference": Setting("gaussian", row_count=1000, sigma=0.5),
    "small": Setting("gaussian", row_count=250, sigma=1.0),
    "precise": Setting("gaussian", row_count=2000, sigma=0.25),
    "bernoulli": Setting("bernoulli", row_count=1500, sigma=0.0),
}
BASE_SEED = 2027
NORMAL_QUANTILE_975 = 1.96
METHODS = ("nuts", "laplace", "optimize")
SCORED_QUANTILES = np.linspace(0.01, 0.99, 200)


def simulate_data_sets(setting_name: str, replicate_count: int) -> list[DataSet]:
    setting = SETTINGS[setting_name]
    setting_index = list(SETTINGS).index(setting_name)
    return [
        DataSet(name, simulate_data(curve, *setting, seed=[BASE_SEED, setting_index, curve_index, replicate]))
        for curve_index, (name, curve) in enumerate(CURVES.items())
        for replicate in range(replicate_count)
    ]


def score_curve(curve_name: str, tool: str, curve: pd.DataFrame, truth: np.ndarray | None = None) -> dict:
    """Score a table of `estimate`, `lower` and `upper` against `truth`, by default the named curve on `GRID`."""
    truth = CURVES[curve_name](GRID) if truth is None else truth
    return {
        "curve": curve_name,
        "tool": tool,
        "rmse": np.sqrt(np.mean((curve.estimate - truth) ** 2)),
        "coverage": np.mean((curve.lower <= truth) & (truth <= curve.upper)),
    }


def run_mgcv(data_sets: list[DataSet], family: str) -> list[dict]:
    with tempfile.TemporaryDirectory() as directory:
        input_path = Path(directory, "data.csv")
        output_path = Path(directory, "curves.csv")
        stacked_data = pd.concat(data_set.data.assign(set=index) for index, data_set in enumerate(data_sets))
        stacked_data.to_csv(input_path, index=False)
        subprocess.run(["Rscript", Path(__file__).with_suffix(".R"), input_path, output_path, family], check=True)
        curves = pd.read_csv(output_path)
    half_width = NORMAL_QUANTILE_975 * curves.se
    curves = curves.assign(lower=curves.estimate - half_width, upper=curves.estimate + half_width)
    return [
        score_curve(data_sets[index].curve_name, smoother, curve)
        for (index, smoother), curve in curves.groupby(["set", "smoother"])
    ]


def fit_model(formula: str, data: pd.DataFrame, family: str, method: str, seed: int):
    import jaxvcm as vcm

    with warnings.catch_warnings(action="ignore"):  # a short chain, whose Monte Carlo error adds to the RMSE
        model = vcm.Model(formula, data, family=family)
        if method == "optimize":
            return model.optimize()
        if method == "laplace":
            return model.fit(method="laplace", seed=seed, progress=False)
        return model.fit(chains=1, draws=480, seed=seed, progress=False)


def run_jaxvcm(data_sets: list[DataSet], family: str, method: str) -> list[dict]:
    scores = []
    for index, (curve_name, data) in enumerate(data_sets):
        result = fit_model("y ~ x1 + vc(x2, along=x1)", data, family, method, seed=index)
        curve = result.curve("x2", at=np.clip(GRID, data.x1.min(), data.x1.max()))
        scores.append(score_curve(curve_name, "jaxvcm", curve))
    return scores


def run_modifier_cases(replicate_count: int, method: str, with_transforms: bool = True) -> list[dict]:
    """Score each case at quantiles of its modifier, as it is, mirrored, and transformed on a uniform basis."""
    scores = []
    for case_index, (case_name, case) in enumerate(MODIFIER_CASES.items()):
        variants = {"default": ("", np.positive)}
        if with_transforms:
            variants["mirrored"] = ("", np.negative)
            uniform_options = ", edges='uniform', smooth='adaptive'"
            variants |= {name: (uniform_options, transform) for name, transform in case.transforms.items()}
        for replicate in range(replicate_count):
            data = simulate_modifier_data(case, [BASE_SEED, len(SETTINGS), case_index, replicate])
            z = np.quantile(data.z, SCORED_QUANTILES, method="inverted_cdf")
            for name, (options, transform) in variants.items():
                formula = f"y ~ vc(x, along=z{options})"
                result = fit_model(formula, data.assign(z=transform(data.z)), "gaussian", method, seed=replicate)
                scores.append(score_curve(case_name, name, result.curve("x", at=transform(z)), case.curve(z)))
    return scores


def print_modifier_report(scores: pd.DataFrame) -> None:
    rmse, coverage = (scores.pivot_table(name, "curve", "tool", sort=False) for name in ("rmse", "coverage"))
    table = pd.DataFrame({"coverage": coverage.default, "rmse": rmse.default})
    if "mirrored" in rmse:
        transforms = rmse.drop(columns=["default", "mirrored"])
        table["mirrored coverage"] = coverage.mirrored
        table["mirrored rmse"] = rmse.mirrored
        table["best transform"] = transforms.idxmin(axis=1)
        table["to best"] = rmse.default / transforms.min(axis=1)
    print(f"\nmodifiers\n{table.round(4).to_string()}")


def print_report(setting_name: str, scores: pd.DataFrame) -> None:
    table = scores.pivot_table("rmse", "curve", "tool", sort=False)
    table["to default"] = table.jaxvcm / table.default
    table["to adaptive"] = table.jaxvcm / table.adaptive
    table["coverage"] = scores[scores.tool == "jaxvcm"].groupby("curve").coverage.mean()
    print(f"\n{setting_name}: {SETTINGS[setting_name]}\n{table.round(4).to_string()}")
    is_standard = table.index.isin(list(STANDARD_CURVES))
    for name, rows in ("standard", table[is_standard]), ("further", table[~is_standard]):
        ratios = np.exp(np.log(rows[["to default", "to adaptive"]]).mean()).round(3).to_dict()
        print(f"{name}: {ratios}, worst to default {rows['to default'].max():.2f}, coverage {rows.coverage.mean():.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    setting_names = [*SETTINGS, "modifiers"]
    tool_names = ["mgcv", "jaxvcm", "transforms"]
    parser.add_argument("--settings", nargs="+", default=setting_names, choices=setting_names)
    parser.add_argument("--tools", nargs="+", default=tool_names, choices=tool_names)
    parser.add_argument("--method", default="nuts", choices=METHODS)
    parser.add_argument("--sets", type=int, default=20, help="data sets for each curve")
    parser.add_argument("--out", type=Path, default=Path("results/accuracy"))
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    tools = {"mgcv": ("mgcv", run_mgcv), "jaxvcm": (options.method, partial(run_jaxvcm, method=options.method))}
    for setting_name in options.settings:
        prefix = f"{setting_name}-{options.sets}"
        if setting_name == "modifiers":
            with_transforms = "transforms" in options.tools
            path = options.out / f"{prefix}-{options.method}{'-transforms' if with_transforms else ''}.csv"
            if not path.exists():
                scores = run_modifier_cases(options.sets, options.method, with_transforms)
                pd.DataFrame(scores).to_csv(path, index=False)
            print_modifier_report(pd.read_csv(path))
            continue
        paths = {tool: options.out / f"{prefix}-{suffix}.csv" for tool, (suffix, _) in tools.items()}
        for tool, (_, run_tool) in tools.items():
            if tool in options.tools and not paths[tool].exists():
                scores = run_tool(simulate_data_sets(setting_name, options.sets), SETTINGS[setting_name].family)
                pd.DataFrame(scores).to_csv(paths[tool], index=False)
        if all(path.exists() for path in paths.values()):
            print_report(setting_name, pd.concat(map(pd.read_csv, paths.values())))


if __name__ == "__main__":
    main()
