"""Every feature's first and second call on one case: `python -m benchmarks.features FAMILY BASIS ROWS [STEP ...]`."""

import json
import os
import sys
import tempfile
import time
import warnings
from pathlib import Path

from benchmarks.curves import CURVES, simulate_data

# The adaptive prior is named, because a sweep of a plain vc() fits segments.
TERMS = {"segments": "vc(x2, along=x1, bins=10)", "adaptive": "vc(x2, along=x1, smooth='adaptive')"}


def time_features(family: str, basis: str, row_count: int, selected_steps: list[str]) -> dict[str, list[float]]:
    """Return the seconds of two calls of each step in `selected_steps`, or of every step if it is empty."""
    os.environ["MPLBACKEND"] = "agg"
    from matplotlib import pyplot

    import jaxvcm as vcm

    data = simulate_data(CURVES["quadratic"], family, row_count, sigma=0.5, seed=4)
    formula = f"y ~ x1 + {TERMS[basis]}"
    results = {}
    timings = {}

    def render_plot() -> None:
        results["fit"].plot().figure.canvas.draw()
        pyplot.close("all")

    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "fit.nc")
        steps = {
            "Model": lambda: vcm.Model(formula, data, family=family),
            "fit": lambda: results["Model"].fit(),
            "optimize": lambda: results["Model"].optimize(),
            "loo": lambda: results["fit"].loo(),
            "predict": lambda: results["fit"].predict(data),
            "curve": lambda: results["fit"].curve("x2", band="simultaneous"),
            "plot": render_plot,
            "save": lambda: results["fit"].save(path),
            "load": lambda: vcm.load(path),
            "sweep": lambda: vcm.Model(formula, data, family=family).sweep(range(1, 21)).summary(),
        }
        for _ in range(2):
            for name, step in steps.items():
                if not selected_steps or name in selected_steps:
                    start_time = time.perf_counter()
                    results[name] = step()
                    timings.setdefault(name, []).append(time.perf_counter() - start_time)
    return timings


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(json.dumps(time_features(sys.argv[1], sys.argv[2], int(sys.argv[3]), sys.argv[4:])))
