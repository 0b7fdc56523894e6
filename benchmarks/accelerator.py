"""The device tests and timings on an accelerator, in under 8 minutes. It prints the table of docs/benchmarks.md."""

import argparse
import subprocess
import sys

import pandas as pd

from benchmarks.timing import measure_command

SMALL_CASES = ("reference", "bernoulli", "smooth")
TEST_FILES = ("tests/test_devices.py", "tests/test_surrogates.py", "tests/test_targets.py")
TEST_WORKER_COUNT = 6
PARTS = ("tests", "small", "large")


def measure_sampler(tool: str, case: str, platform: str = "") -> dict:
    """With no `platform`, JAX selects the accelerator."""
    run = measure_command(["env", f"JAX_PLATFORMS={platform}", sys.executable, "-m", "benchmarks.samplers", tool, case])
    row = {"case": case, "tool": tool, "device": platform or "default", "seconds": run["seconds"] + run["adjustment"]}
    print(row, file=sys.stderr, flush=True)
    return row | {"ess": run["ess"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=f"of {', '.join(PARTS)}")
    parts = parser.parse_args().parts
    subprocess.run([sys.executable, "-c", "import jax; print(jax.devices()[0].device_kind)"], check=True)
    exit_code = 0
    if "tests" in parts:
        command = [sys.executable, "-m", "pytest", "-q", "-n", str(TEST_WORKER_COUNT), *TEST_FILES]
        exit_code = subprocess.run(command, check=False).returncode
    cases = [*(SMALL_CASES if "small" in parts else ()), *(["large"] if "large" in parts else [])]
    rows = [measure_sampler("jaxvcm", case, platform) for case in cases for platform in ("", "cpu")]
    if "large" in parts:
        rows.append(measure_sampler("numpyro", "large"))
    print("| Case | Tool | Device | Seconds | ESS |\n|---|---|---|--:|--:|")
    for row in pd.DataFrame(rows).itertuples():
        print(f"| {row.case} | {row.tool} | {row.device} | {row.seconds:.1f} | {row.ess:,.0f} |")
    sys.exit(exit_code)


if __name__ == "__main__":
    main()
