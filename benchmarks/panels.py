"""Panels, side by side with pyfixest and lme4: `python -m benchmarks.panels [absorbed] [crossed] [sizes]`.

Each case runs in its own process, and times a second call, from the data frame to the standard errors. `crossed` needs
`Rscript` with lme4.
"""

import json
import shutil
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.timing import measure_command, measure_module

BIN_COUNT = 5
R_SCRIPT_PATH = Path(__file__).with_name("panels.R")


def simulate_panel(row_count: int = 1_000_000, firm_count: int = 100_000, year_count: int = 20) -> pd.DataFrame:
    """Each firm is observed in a random subset of the years."""
    rng = np.random.default_rng(0)
    firm, year = np.divmod(np.sort(rng.choice(firm_count * year_count, row_count, replace=False)), year_count)
    firm_effect = rng.normal(size=firm_count)[firm]
    x = firm_effect + rng.normal(size=row_count)
    z = rng.uniform(size=row_count)
    y = np.sin(3 * z) * x + z + firm_effect + np.cos(year) + rng.normal(size=row_count)
    return pd.DataFrame({"y": y, "x": x, "z": z, "firm": firm, "year": year})


def simulate_crossed(row_count: int = 100_000) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    a = rng.integers(3000, size=row_count)
    b = rng.integers(1000, size=row_count)
    x = rng.normal(size=row_count)
    y = x + rng.normal(size=3000)[a] + 0.5 * rng.normal(size=1000)[b] + rng.normal(size=row_count)
    return pd.DataFrame({"y": y, "x": x, "a": a, "b": b})


def prepare_jaxvcm(formula: str, data: pd.DataFrame, name: str, cov: str = "auto", **options: str):
    import jaxvcm as vcm

    return lambda: vcm.Model(formula, data, **options).optimize(cov=cov).summary().loc[name, ["estimate", "se"]]


def prepare_pyfixest():
    """The binned columns are built before timing starts."""
    import pyfixest

    data = simulate_panel()
    bin_index = np.minimum((data.z * BIN_COUNT).astype(int), BIN_COUNT - 1)
    columns = {}
    for index in range(BIN_COUNT):
        indicator = (bin_index == index).astype(float)
        slope = indicator * (data.z - (index + 0.5) / BIN_COUNT)
        columns |= {f"level{index}": indicator * data.x, f"slope{index}": slope * data.x, f"main_slope{index}": slope}
        if index:
            columns[f"main_level{index}"] = indicator
    data = data.assign(**columns)
    formula = f"y ~ {' + '.join(columns)} | firm + year"
    return lambda: pyfixest.feols(formula, data, vcov={"CRV1": "firm"}).tidy().loc["level0"].iloc[:2]


def prepare_segments(bin_count: int):
    data = simulate_panel(100_000, 10_000)
    return prepare_jaxvcm(f"y ~ z + vc(x, along=z, bins={bin_count})", data, "x.level[1]", "model")


CASES = {
    "pyfixest": prepare_pyfixest,
    "binned": lambda: prepare_jaxvcm(
        f"y ~ vc(x, along=z, bins={BIN_COUNT}, range=(0, 1)) | firm + year",
        simulate_panel(),
        "x.level[1]",
        "CR1",
        cluster="firm",
    ),
    "smooth": lambda: prepare_jaxvcm(
        "y ~ vc(x, along=z) | firm + year", simulate_panel(), "x.spline[1]", cluster="firm"
    ),
    "crossed": lambda: prepare_jaxvcm("y ~ x + (1 | a) + (1 | b)", simulate_crossed(), "x"),
    "100,000 groups": lambda: prepare_jaxvcm("y ~ x + z + (1 | firm)", simulate_panel(), "x"),
    "100 bins": lambda: prepare_segments(100),
    "1,000 bins": lambda: prepare_segments(1000),
}
SECTIONS = {
    "absorbed": ["pyfixest", "binned", "smooth"],
    "crossed": ["lme4", "crossed"],
    "sizes": ["100,000 groups", "100 bins", "1,000 bins"],
}


def run_case(name: str) -> None:
    warnings.simplefilter("ignore")
    fit = CASES[name]()
    fit()
    start_time = time.perf_counter()
    start_cpu_time = time.process_time()
    estimate, standard_error = fit()
    seconds = {"call_seconds": time.perf_counter() - start_time, "cpu_seconds": time.process_time() - start_cpu_time}
    print(json.dumps(seconds | {"estimate": estimate, "se": standard_error}))


def measure_lme4() -> dict:
    if shutil.which("Rscript") is None:
        sys.exit("The section 'crossed' needs Rscript, with lme4, on the PATH.")
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "crossed.csv"
        simulate_crossed().to_csv(path, index=False)
        return measure_command(["Rscript", R_SCRIPT_PATH, path])


def main(arguments: list[str]) -> None:
    if arguments[:1] == ["--case"]:
        run_case(arguments[1])
        return
    for section in arguments or SECTIONS:
        rows = {
            name: measure_lme4() if name == "lme4" else measure_module("benchmarks.panels", "--case", name)
            for name in SECTIONS[section]
        }
        table = pd.DataFrame.from_dict(rows, orient="index").rename(columns={"seconds": "process_seconds"})
        print(f"{section}\n{table.to_string(float_format='{:.5g}'.format)}\n", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
