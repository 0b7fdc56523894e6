"""Size and power of the tests, coverage of the bands, and the false-positive rate of check().

Each replicate has three data sets: a zero, a constant and a smooth coefficient, beside a curved main effect.
"""

import argparse
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit, gammaincinv

import jaxvcm as vcm
from jaxvcm.options import BandType, SamplingMethod, get_choices

TERMS = {"segments": "vc(x, along=z, bins=4)", "adaptive": "vc(x, along=z)"}
BETA_PRECISION = 8.0
GAMMA_SHAPE = 2.0
CUTPOINTS = (-1.5, -0.3, 0.5, 2.5)


class Case(NamedTuple):
    """`draw_outcome(rng, eta, z)` returns y. `options` are those of `Model`, and `term_name` is the curve of x."""

    row_count: int
    draw_outcome: Callable[[np.random.Generator, np.ndarray, np.ndarray], object]
    options: dict[str, object]
    term_name: str = "x"


def build_quantile_case(tau: float, row_count: int) -> Case:
    """The noise is skewed, its scale triples along z, and its quantile at `tau` is zero."""

    def draw_outcome(rng: np.random.Generator, eta: np.ndarray, z: np.ndarray) -> np.ndarray:
        return eta + (0.2 + 0.08 * z) * (rng.gamma(3, size=len(z)) - gammaincinv(3, tau))

    return Case(row_count, draw_outcome, {"family": "quantile", "tau": tau})


def draw_class(rng: np.random.Generator, eta: np.ndarray, z: np.ndarray) -> np.ndarray:
    """Against class 0, the log odds of class 1 are `eta`, and those of class 2 have a curve of half the size."""
    return np.argmax(np.array([0 * z, eta, 0.1 * z - eta / 2 - 0.5]) + rng.gumbel(size=(3, len(z))), axis=0)


CASES = {
    "gaussian": Case(400, lambda rng, eta, z: rng.normal(eta), {"family": "gaussian"}),
    "bernoulli": Case(1000, lambda rng, eta, z: rng.binomial(1, expit(eta)), {"family": "bernoulli"}),
    "gamma": Case(400, lambda rng, eta, z: rng.gamma(GAMMA_SHAPE, np.exp(eta) / GAMMA_SHAPE), {"family": "gamma"}),
    "beta": Case(
        400, lambda rng, eta, z: rng.beta(BETA_PRECISION * expit(eta), BETA_PRECISION * expit(-eta)), {"family": "beta"}
    ),
    "median": build_quantile_case(0.5, 400),
    "quantile": build_quantile_case(0.9, 1000),
    "ordinal": Case(
        600, lambda rng, eta, z: np.digitize(eta + rng.logistic(size=len(z)), CUTPOINTS), {"family": "ordinal"}
    ),
    "categorical": Case(1000, draw_class, {"family": "categorical"}, "y[1]:x"),
}
TRUE_CURVES = {
    "zero": lambda z: 0 * z,
    "constant": lambda z: 0.5 + 0 * z,
    "smooth": lambda z: 0.3 + 0.5 * np.sin(z),
}
SIGNIFICANCE_LEVEL = 0.05
# One short chain for the adaptive prior keeps 500 replicates within an hour.
NUTS_OPTIONS = {"segments": {"chains": 2}, "adaptive": {"chains": 1, "draws": 400, "warmup": 80}}
LAPLACE_OPTIONS = {"chains": 2}


def build_model(case: Case, basis: str, curve_name: str, seed: int) -> vcm.Model:
    rng = np.random.default_rng([seed, list(TRUE_CURVES).index(curve_name)])
    z = rng.uniform(0, 5, case.row_count)
    x = rng.normal(0.5, 1, case.row_count)
    eta = 0.1 * (z - 2) ** 2 - 0.5 + TRUE_CURVES[curve_name](z) * x
    y = case.draw_outcome(rng, eta, z)
    return vcm.Model(f"y ~ {TERMS[basis]}", {"x": x, "z": z, "y": y}, **case.options)


def find_covered_points(fit: vcm.Fit, term_name: str, band_type: BandType) -> pd.Series:
    band = fit.curve(term_name, band=band_type)
    return TRUE_CURVES["smooth"](band.z).between(band.lower, band.upper)


def rejects_null(fit: vcm.Fit, null: str) -> bool:
    return fit.test("x", null=null).p_value < SIGNIFICANCE_LEVEL


def run_replicate(case: Case, basis: str, seed: int, null_method: SamplingMethod | None) -> dict[str, float]:
    smooth_fit = build_model(case, basis, "smooth", seed).fit(seed=seed, **NUTS_OPTIONS[basis])
    coverage = {
        "pointwise coverage": find_covered_points(smooth_fit, case.term_name, "pointwise").mean(),
        "simultaneous coverage": find_covered_points(smooth_fit, case.term_name, "simultaneous").all(),
    }
    if null_method is None:
        return coverage
    null_options = NUTS_OPTIONS[basis] if null_method == "nuts" else LAPLACE_OPTIONS
    zero_fit = build_model(case, basis, "zero", seed).fit(method=null_method, seed=seed, **null_options)
    constant_fit = build_model(case, basis, "constant", seed).fit(method=null_method, seed=seed, **null_options)
    return {
        "size: zero": rejects_null(zero_fit, "zero"),
        "size: constant": rejects_null(constant_fit, "constant"),
        "size: linear": rejects_null(constant_fit, "linear"),
        "power: zero": rejects_null(constant_fit, "zero"),
        "power: constant": rejects_null(smooth_fit, "constant"),
        "power: linear": rejects_null(smooth_fit, "linear"),
        **coverage,
        "check() false positives": not constant_fit.check().ok,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", type=int, default=500)
    parser.add_argument("--families", nargs="+", default=list(CASES), choices=list(CASES))
    parser.add_argument("--bases", nargs="+", default=list(TERMS), choices=list(TERMS))
    parser.add_argument(
        "--null-method", default="laplace", choices=get_choices(SamplingMethod), help="for the zero and constant sets"
    )
    parser.add_argument("--coverage-only", action="store_true", help="fit only the smooth set")
    options = parser.parse_args()
    null_method = None if options.coverage_only else options.null_method
    warnings.simplefilter("ignore")
    for basis in options.bases:
        for family in options.families:
            outcomes = [run_replicate(CASES[family], basis, seed, null_method) for seed in range(options.sets)]
            rates = pd.DataFrame(outcomes).mean()
            print(f"{family}, {basis}, {options.sets} replicates\n{rates.round(3).to_string()}\n", flush=True)


if __name__ == "__main__":
    main()
