"""Simulated matrices of outcomes, of which a known fraction have a curve that is not constant."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse, special

RW2_FORMULA = '~ vc(x, along=t, bins=20, smooth="rw2")'
CHUNK_SIZE = 500
CASES = {
    # name: (formula, family, noise)
    "gaussian": (RW2_FORMULA, "gaussian", "normal"),
    "negative_binomial": (RW2_FORMULA, "negative_binomial", "counts"),
    "heteroscedastic": (RW2_FORMULA, "gaussian", "heteroscedastic"),
    "overdispersed": (RW2_FORMULA, "poisson", "counts"),
    "bernoulli": (RW2_FORMULA, "bernoulli", "binary"),
    "adaptive": ("~ s(t)", "gaussian", "normal"),
    "genes": ("~ s(t)", "negative_binomial", "genes"),
    "genes_poisson": ("~ s(t)", "poisson", "genes"),
}


class Case(NamedTuple):
    """`options` are keywords of `fit_outcomes`."""

    formula: str
    data: pd.DataFrame
    outcomes: np.ndarray | sparse.csc_array
    options: dict
    is_varying: np.ndarray


def simulate_case(name, row_count, outcome_count, varying_fraction=0.2, seed=0):
    """Genes have a library-size offset, means from 0.02 to 20, their own dispersions, and a sparse matrix."""
    formula, family, noise = CASES[name]
    rng = np.random.default_rng(seed)
    t, x, log_size = (
        rng.uniform(size=(row_count, 1)),
        rng.normal(size=(row_count, 1)),
        rng.normal(0, 0.4, (row_count, 1)),
    )
    is_varying = rng.random(outcome_count) < varying_fraction
    outcomes = np.empty((row_count, outcome_count))
    for start in range(0, outcome_count, CHUNK_SIZE):
        count = len(mask := is_varying[start : start + CHUNK_SIZE])
        amplitude = mask * rng.uniform(0.05, 1.0 if noise == "genes" else 0.5, count)
        curve = amplitude * np.sin(t * rng.uniform(2, 12, count) + rng.uniform(0, 2 * np.pi, count))
        eta = (0.2 + curve) * x + 0.3 * np.cos(4 * t) if "vc(" in formula else curve
        match noise:
            case "normal":
                y = eta + rng.normal(size=eta.shape)
            case "heteroscedastic":
                y = eta + rng.normal(size=eta.shape) * (0.5 + np.abs(x)) * np.exp(t - 0.5)
            case "binary":
                y = rng.random(eta.shape) < special.expit(2 * eta)
            case "counts":
                y = rng.poisson(rng.gamma(3, np.exp(1 + eta) / 3))
            case _:
                shape = rng.uniform(0.5, 5, count)
                y = rng.poisson(rng.gamma(shape, np.exp(rng.uniform(-4, 3, count) + eta + log_size) / shape))
        outcomes[:, start : start + count] = y
    data = pd.DataFrame(np.hstack([t, x, log_size]), columns=["t", "x", "log_size"])
    if noise == "genes":
        return Case(formula, data, sparse.csc_array(outcomes), {"family": family, "offset": "log_size"}, is_varying)
    return Case(formula, data, outcomes, {"family": family}, is_varying)
