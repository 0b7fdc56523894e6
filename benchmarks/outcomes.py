"""Many outcomes: `python -m benchmarks.outcomes [speed] [scaling] [cases] [agreement] [discoveries]`.

`speed` and `scaling` time whole processes, from the imports and the simulation to `summary()`, with no compilation
cache. `speed` needs `Rscript` with mgcv; it times `bam` on `BAM_OUTCOME_COUNT` outcomes, and scales that to all.
"""

import json
import os
import shutil
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.outcome_cases import CASES, simulate_case
from benchmarks.timing import measure_command, measure_module

ROW_COUNT = 2000
OUTCOME_COUNT = 2000
BAM_OUTCOME_COUNT = 40
DISCOVERY_RATE = 0.05
R_SCRIPT_PATH = Path(__file__).with_suffix(".R")


def fit_case(case):
    import jaxvcm as vcm

    return vcm.fit_outcomes(case.formula, case.data, case.outcomes, **case.options)


def measure_case(name: str, outcome_count: int) -> dict:
    os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
    return measure_module("benchmarks.outcomes", "run", name, outcome_count)


def measure_bam(name: str) -> dict:
    case = simulate_case(name, ROW_COUNT, BAM_OUTCOME_COUNT)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "outcomes.csv"
        case.data.join(pd.DataFrame(case.outcomes).add_prefix("y")).to_csv(path, index=False)
        return measure_command(["Rscript", R_SCRIPT_PATH, path, name])


def report_speed() -> None:
    for name in "gaussian", "negative_binomial":
        seconds = measure_case(name, OUTCOME_COUNT)["seconds"]
        print(f"{name}: {seconds:.1f} s")
        peer = measure_bam(name) if shutil.which("Rscript") else {}
        for basis in peer.keys() & {"same", "default"}:
            total = peer[basis] * OUTCOME_COUNT
            print(f"  bam with the {basis} basis: {total:.0f} s, which is {total / seconds:.1f} times as long")


def report_scaling() -> None:
    for count in OUTCOME_COUNT, 10 * OUTCOME_COUNT:
        result = measure_case("gaussian", count)
        input_gib = ROW_COUNT * count * 8 / 2**30
        print(f"{count:,} outcomes: {result['seconds']:.1f} s, {result['peak_gib']:.2f} GiB ({input_gib:.2f} of input)")


def report_cases() -> None:
    for name in CASES:
        print(f"{name}: {measure_case(name, OUTCOME_COUNT)['seconds']:.1f} s", flush=True)


def report_agreement(outcome_count: int = 100) -> None:
    """Print the largest differences from each outcome's own `optimize()`, over all curves and points."""
    for name in CASES:
        fits = fit_case(simulate_case(name, ROW_COUNT, outcome_count, varying_fraction=0.5))
        errors = []
        for outcome in fits:
            estimate = fits[outcome]
            for term in estimate.terms().index:
                expected, actual = estimate.curve(term), fits.curve(term, outcomes=[outcome])
                errors.append((actual - expected)[["estimate", "sd"]].abs().div(expected["sd"], axis=0).max())
        shift, sd_change = np.max(errors, axis=0)
        print(f"{name}: estimates within {shift:.2%} of a standard error, and sds within {sd_change:.2%}", flush=True)


def report_discoveries(row_count: int = 500) -> None:
    for name in CASES:
        case = simulate_case(name, row_count, OUTCOME_COUNT)
        is_found = (fit_case(case).summary()["q_constant"] < DISCOVERY_RATE).to_numpy()
        false_count = np.sum(is_found & ~case.is_varying)
        print(
            f"{name}: {false_count} of {is_found.sum()} discoveries are false ({false_count / is_found.sum():.1%}); "
            f"power {is_found[case.is_varying].mean():.0%}",
            flush=True,
        )


REPORTS = {
    "speed": report_speed,
    "scaling": report_scaling,
    "cases": report_cases,
    "agreement": report_agreement,
    "discoveries": report_discoveries,
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if sys.argv[1:2] == ["run"]:
        summary = fit_case(simulate_case(sys.argv[2], ROW_COUNT, int(sys.argv[3]))).summary()
        print(json.dumps({"fitted": int(summary["edf"].count())}))
    else:
        for report_name in sys.argv[1:] or ["speed"]:
            REPORTS[report_name]()
