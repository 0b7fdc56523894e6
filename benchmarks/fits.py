"""Whole-process times of default fits and of large sweeps, beside an earlier release and a loop of mgcv's `bam`."""

import argparse
import itertools
import os
import sys
import tempfile
from pathlib import Path

from benchmarks.fit_cases import FIT_CASES, simulate_data
from benchmarks.timing import measure_command

FAMILIES = ("bernoulli", "poisson", "negative_binomial", "student_t")
PARTS = {
    "defaults": [case for case in FIT_CASES if case != "hongkong" or "HONGKONG_CSV" in os.environ],
    "sweeps": ["adaptive sweep", "bernoulli:2000:uniform"],
    "rows": [":".join(case) for case in itertools.product(FAMILIES, ("1e5", "1e6"), ("uniform", "skewed"))],
    "memory": ["many shapes"],
    "bam": ["bam"],
}
BASELINE_CASES = [
    case for case in PARTS["defaults"] + PARTS["sweeps"] if case != "ten terms"
]  # the others take minutes
DIRECTORY = Path(__file__).parent


def measure_case(case: str, checkout: Path) -> dict:
    return measure_command(["env", f"PYTHONPATH={checkout}", sys.executable, "-P", DIRECTORY / "fit_cases.py", case])


def measure_bam_loop() -> dict:
    """`seconds` leaves out starting R and reading the file."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "data.csv")
        simulate_data("bernoulli", 10**6).to_csv(path, index=False, float_format="%.7g")
        return measure_command(["Rscript", DIRECTORY / "bam_sweep.R", path])


def print_run(case: str, tool: str, run: dict) -> None:
    print(f"{case:30} {tool:9}", *(f"{name} {value:.4g}" for name, value in run.items()), sep="  ", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(PARTS), help=f"cases, or parts: {', '.join(PARTS)}")
    parser.add_argument("--baseline", type=Path, help="a checkout of the release to compare with")
    options = parser.parse_args()
    for case in itertools.chain.from_iterable(PARTS.get(name, [name]) for name in options.names):
        if case == "bam":
            print_run("bernoulli:1e6:uniform", "bam", measure_bam_loop())
            continue
        print_run(case, "jaxvcm", measure_case(case, DIRECTORY.parent))
        if options.baseline and case in BASELINE_CASES:
            print_run(case, "baseline", measure_case(case, options.baseline))


if __name__ == "__main__":
    main()
