"""All the timings, with the peers in the same run. Name parts to run only those."""

import argparse
import itertools
import os
import sys
import tempfile
from pathlib import Path

import pandas as pd

from benchmarks.curves import CURVES, simulate_data
from benchmarks.features import TERMS
from benchmarks.sampler_cases import REFERENCE_PATH, SWEEP_FORMULA
from benchmarks.timing import measure_command, measure_module

PEERS = {
    "reference": ["nutpie", "numpyro", "cmdstan"],
    "bernoulli": ["nutpie", "numpyro"],
    "smooth": ["nutpie"],
    "large": ["numpyro"],
}
ROW_COUNTS = (10**3, 10**5, 10**6)
DEFAULT_PARTS = ["reference", "bernoulli", "smooth", "optimizers", "scale", "features"]


def measure_cli(*arguments: object) -> list[dict]:
    """Run the jaxvcm command with an empty compilation cache, and again with a warm one."""
    with tempfile.TemporaryDirectory() as cache_directory:
        command = ["env", f"XDG_CACHE_HOME={cache_directory}", sys.executable, "-m", "jaxvcm", *arguments]
        return [measure_command(command) for _ in range(2)]


def measure_sampling(case: str, peers: list[str]) -> pd.DataFrame:
    runs = {"jaxvcm": measure_module("benchmarks.samplers", "jaxvcm", case)}
    if case == "reference":
        repeated_run = measure_module("benchmarks.samplers", "jaxvcm", case, "--repeat")
        runs["jaxvcm, second sweep"] = repeated_run | {"seconds": repeated_run["second_call"]}
        _, warm_run = measure_cli("sweep", REFERENCE_PATH, SWEEP_FORMULA, "--bins", "1-20,100", "--draws", 1500)
        runs["jaxvcm command, warm cache"] = runs["jaxvcm"] | warm_run
    for peer in PEERS[case]:
        if peer in peers:
            if peer == "nutpie" and not os.environ.get("PEER_CACHE_IS_WARM"):
                measure_module("benchmarks.samplers", peer, case)  # fills its disk cache, as in normal use
            runs[peer] = measure_module("benchmarks.samplers", peer, case)
    table = pd.DataFrame(runs).T
    table["seconds"] += table["adjustment"]
    table["ess_per_second"] = table.ess / table.seconds
    return table[["seconds", "ess", "median_ess", "ess_per_second", "peak_gib", "best_waic"]]


def measure_features() -> pd.DataFrame:
    """Return the seconds of the first and second call of each step, for each case."""
    records = []
    for family, basis, row_count in itertools.product(("gaussian", "bernoulli"), TERMS, ROW_COUNTS):
        run = measure_module("benchmarks.features", family, basis, row_count)
        timings = {step: seconds for step, seconds in run.items() if isinstance(seconds, list)}
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "data.csv")
            data = simulate_data(CURVES["quadratic"], family, row_count, sigma=0.5, seed=4)
            data.to_csv(path, index=False, float_format="%.7g")
            cli_runs = measure_cli("fit", path, f"y ~ x1 + {TERMS[basis]}", "--family", family, "--method", "laplace")
        timings["command"] = [cli_run["seconds"] for cli_run in cli_runs]
        records += [[family, basis, row_count, step, *seconds, run["peak_gib"]] for step, seconds in timings.items()]
    columns = ["family", "basis", "rows", "step", "first_seconds", "second_seconds", "process_peak_gib"]
    return pd.DataFrame(records, columns=columns).set_index(columns[:4])


def measure_scaling() -> pd.DataFrame:
    rows = {}
    for row_count in (*ROW_COUNTS, 10**7):
        run = measure_module("benchmarks.features", "gaussian", "segments", row_count, "sweep")
        rows[row_count] = [*run["sweep"], run["peak_gib"]]
    return pd.DataFrame.from_dict(rows, orient="index", columns=["first_seconds", "second_seconds", "peak_gib"])


def measure_optimizers() -> pd.DataFrame:
    from benchmarks.optimizers import run_comparisons  # imports JAX

    return run_comparisons()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="*", default=DEFAULT_PARTS, help=f"of {', '.join(DEFAULT_PARTS)}; and large, for a GPU"
    )
    parser.add_argument("--peers", nargs="*", default=PEERS["reference"], help="the sampling peers to run")
    parser.add_argument("--out", type=Path, help="a directory in which to write each table as <part>.csv")
    options = parser.parse_args()
    other_parts = {"optimizers": measure_optimizers, "scale": measure_scaling, "features": measure_features}
    for part in options.parts:
        table = measure_sampling(part, options.peers) if part in PEERS else other_parts[part]()
        print(f"\n{part}\n{table.round(3).to_string()}", flush=True)
        if options.out:
            options.out.mkdir(parents=True, exist_ok=True)
            table.round(3).to_csv(options.out / f"{part}.csv")


if __name__ == "__main__":
    main()
