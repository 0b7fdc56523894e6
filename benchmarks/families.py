"""Coverage of 95% intervals under the gamma, beta and quantile families, with default options and irregular noise.

`line` fits `y ~ x + z` and scores its three coefficients. `curve` and `sweep` fit `y ~ vc(x, along=z)` and score the
coefficient of x and the fitted values. A case is `FAMILY:NOISE` or `quantile:NOISE:TAU`.
"""

import argparse
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats
from scipy.special import expit

import jaxvcm as vcm

CLUSTER_COUNT = 50
SWEPT_BINS = range(1, 7)
DEFAULT_CASES = [
    *("gamma:plain", "gamma:along z", "gamma:along x", "gamma:lognormal", "beta:plain", "beta:along z"),
    *("quantile:plain:0.5", "quantile:along x:0.5", "quantile:cauchy:0.5", "quantile:shape:0.5"),
    *("quantile:along z:0.9", "quantile:lognormal:0.05", "quantile:lognormal:0.95", "quantile:plain:0.99"),
    *("quantile:clusters:0.75", "quantile:series:0.5"),
]


class Sample(NamedTuple):
    """`eta` is the true linear predictor."""

    data: pd.DataFrame
    eta: np.ndarray
    options: dict[str, object]


def draw_normal_scores(rng: np.random.Generator, noise: str, data: pd.DataFrame) -> np.ndarray:
    scores = rng.normal(size=len(data))
    if noise == "clusters":
        return (scores + rng.normal(size=CLUSTER_COUNT)[data.cluster]) / np.sqrt(2)
    for index in range(1, len(data)) if noise == "series" else ():
        scores[index] = 0.6 * scores[index - 1] + 0.8 * scores[index]
    return scores


def simulate_sample(case: str, effect: Callable[[np.ndarray], np.ndarray], row_count: int, seed: int) -> Sample:
    family, noise, *tau = case.split(":")
    rng = np.random.default_rng(seed)
    cluster = np.arange(row_count) % CLUSTER_COUNT
    z = np.linspace(0, 5, row_count) if noise == "series" else rng.uniform(0, 5, row_count)
    x = rng.normal(0.5, 1, row_count)
    if noise == "clusters":
        z = np.clip(rng.uniform(0, 5, CLUSTER_COUNT)[cluster] + rng.normal(0, 0.5, row_count), 0, 5)
    data = pd.DataFrame({"x": x, "z": z, "cluster": cluster})
    eta = 0.2 * z - 1 + effect(z) * x
    scale = {"along z": np.exp(0.3 * (z - 2.5)), "along x": 0.3 + 0.7 * np.abs(x)}.get(noise, 1.0)
    uniform = stats.norm.cdf(draw_normal_scores(rng, noise, data))
    options: dict[str, object] = {"family": family, "cluster": "cluster" if noise == "clusters" else None}
    if family == "gamma":
        dispersion = 0.4 * scale**2
        distribution = stats.lognorm(1) if noise == "lognormal" else stats.gamma(1 / dispersion)
        y = np.exp(eta) * distribution.ppf(uniform) / distribution.mean()
    elif family == "beta":
        precision = 15 / scale**2
        y = stats.beta(precision * expit(eta), precision * expit(-eta)).ppf(uniform)
    else:
        options["tau"] = float(tau[0])
        shapes = {"cauchy": stats.cauchy(), "lognormal": stats.lognorm(1), "shape": stats.t(1.5 + z**2 / 2)}
        distribution = shapes.get(noise, stats.norm())
        y = eta + 0.7 * scale * (distribution.ppf(uniform) - distribution.ppf(options["tau"]))
    return Sample(data.assign(y=y), eta, options)


def compute_smooth_effect(z: np.ndarray) -> np.ndarray:
    return 0.3 + 0.5 * np.sin(z)


def score_replicate(case: str, model_kind: str, method: str, row_count: int, seed: int) -> dict[str, float]:
    effect = (lambda z: 0.5 + 0 * z) if model_kind == "line" else compute_smooth_effect
    data, eta, options = simulate_sample(case, effect, row_count, seed)
    if model_kind == "line" and ":series" in case:  # "auto" tests only modifiers, dates and whole numbers
        options["correlation"] = "ar1(z)"
    model = vcm.Model("y ~ x + z" if model_kind == "line" else "y ~ vc(x, along=z)", data, **options)
    sampling_options = {"method": method, "chains": 1, "draws": 500, "seed": seed}
    if model_kind == "sweep":
        result = model.sweep(SWEPT_BINS, **sampling_options).best()
    else:
        result = model.optimize() if method == "optimize" else model.fit(**sampling_options)
    if model_kind == "line":
        table = result.summary().loc[["Intercept", "x", "z"]]
        return dict(((table.lower <= [-1, 0.5, 0.2]) & (table.upper >= [-1, 0.5, 0.2])).astype(float))
    curve = result.curve("x", at=np.quantile(data.z, np.linspace(0.02, 0.98, 25)))
    fitted = result.predict(kind="link")
    return {
        "curve": effect(curve.z).between(curve.lower, curve.upper).mean(),
        "fitted": np.mean((fitted.lower <= eta) & (eta <= fitted.upper)),
        "rmse": np.sqrt(np.mean((curve.estimate - effect(curve.z)) ** 2)),
        "sd": np.sqrt(np.mean(curve.sd**2)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=DEFAULT_CASES)
    parser.add_argument("--model", default="curve", choices=["line", "curve", "sweep"])
    parser.add_argument("--method", default="optimize", choices=["optimize", "nuts", "laplace"])
    parser.add_argument("--rows", type=int, default=600)
    parser.add_argument("--sets", type=int, default=100)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    for case in options.cases:
        scores = [
            score_replicate(case, options.model, options.method, options.rows, seed) for seed in range(options.sets)
        ]
        means = pd.DataFrame(scores).mean()
        print(f"{case:26}", *(f"{name} {value:.3f}" for name, value in means.items()), sep="  ", flush=True)


if __name__ == "__main__":
    main()
