"""Simulation-based calibration: a prior draw's rank among the draws of the posterior that it leads to is uniform.

The default priors are scaled by the data, so each case builds them once and changes only the outcome.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import jax
import numpy as np
import numpyro.distributions as dist
from numpyro.infer import Predictive
from scipy import stats

import jaxvcm as vcm
from jaxvcm.core.arrays import Values
from jaxvcm.core.families import ResponseFamily
from jaxvcm.core.priors import ModelPrior
from jaxvcm.core.problem import Problem
from jaxvcm.design.structure import ModelStructure
from jaxvcm.fitting.config import build_sampling_config
from jaxvcm.inference.sampling import sample_posteriors
from jaxvcm.inference.status import Status
from jaxvcm.inference.tasks import SamplingTask
from jaxvcm.linalg.gram import Gram
from jaxvcm.posterior.containers import PosteriorDraws

CASES = {
    "segments": ("vc(x, along=z, bins=3)", {"x.level": dist.Normal(0, 0.7), "x.slope": dist.Normal(0, 1)}),
    "adaptive": ("vc(x, along=z, bins=10, basis='cubic')", {"x": dist.Normal(0, 1), "x.scale": dist.HalfNormal(0.3)}),
}
CASES["subsampled"] = CASES["segments"]
ROW_COUNTS = {"segments": 120, "adaptive": 120, "subsampled": 10_000}
THINNING = 5
RANK_COUNT = 80
HISTOGRAM_BIN_COUNT = 10


@dataclass(frozen=True, kw_only=True)
class SimulatedProblem:
    """A `ProblemSource` with one model's design and a simulated outcome."""

    family: ResponseFamily
    prior: ModelPrior
    gram: Gram
    template: Problem
    y: np.ndarray

    @property
    def row_count(self) -> int:
        return len(self.y)

    def build_problem(self, row_index: slice | np.ndarray | None = None) -> Problem:
        problem = replace(self.template, y=self.y, start=None, coefficient_map=None)
        return problem if row_index is None else problem.take(row_index)


def build_model(family: str, case: str) -> vcm.Model:
    rng = np.random.default_rng(0)
    row_count = ROW_COUNTS[case]
    data = {"z": rng.uniform(-1, 1, row_count), "x": rng.normal(size=row_count), "y": rng.integers(2, size=row_count)}
    term, term_priors = CASES[case]
    priors = term_priors | {name: dist.Normal(0, 1) for name in ("Intercept", "z")}
    return vcm.Model(f"y ~ z + {term}", data, family=family, priors=priors)


def compute_ranks(structure: ModelStructure, posterior: PosteriorDraws, truth: Values) -> Iterator[tuple[str, int]]:
    """Yield the rank of each hyperparameter, and of the middle element of each reported coefficient vector."""
    for name, draws in posterior.hyperparameters.items():
        yield name, int(np.sum(draws[0, ::THINNING] < truth[name]))
    for name, linear_map in structure.reported_maps.items():
        middle_index = linear_map.matrix.shape[0] // 2
        draws = (posterior.coefficients[0, ::THINNING] @ linear_map.matrix.T)[:, middle_index]
        yield name, int(np.sum(draws < np.ravel(truth[f"coefficient:{name}"])[middle_index]))


def compute_uniformity_p_values(family: str, case: str, replicate_count: int) -> dict[str, float]:
    model = build_model(family, case)
    design = model.design
    problem = model.problem()
    with jax.enable_x64(True):
        predictive = Predictive(vcm.core.numpyro_model, num_samples=replicate_count)
        prior_draws = jax.device_get(predictive(jax.random.key(1), replace(problem, y=None)))
    sources = [
        SimulatedProblem(family=design.family, prior=design.prior, gram=design.gram, template=problem, y=y)
        for y in prior_draws["y"].astype(float)
    ]
    tasks = [SamplingTask(source, design.structure.estimable_matrix, index) for index, source in enumerate(sources)]
    config = build_sampling_config(draws=THINNING * (RANK_COUNT - 1), warmup=150, chains=1, progress=False)
    histograms = defaultdict(lambda: np.zeros(HISTOGRAM_BIN_COUNT, int))
    for index, result in enumerate(sample_posteriors(tasks, config)):
        if isinstance(result, Status):
            raise RuntimeError(f"Replicate {index} of {family} {case} failed with {result}.")
        truth = {name: values[index] for name, values in prior_draws.items()}
        for name, rank in compute_ranks(design.structure, result.posterior, truth):
            histograms[name][rank * HISTOGRAM_BIN_COUNT // RANK_COUNT] += 1
    return {name: float(stats.chisquare(histogram).pvalue) for name, histogram in histograms.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", type=int, default=500)
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=CASES)
    options = parser.parse_args()
    print("p-values of a chi-square test that the ranks are uniform")
    for family in "gaussian", "bernoulli":
        for case in options.cases:
            if (family, case) == ("gaussian", "subsampled"):  # its likelihood never reads the rows
                continue
            p_values = compute_uniformity_p_values(family, case, options.sets)
            print(family, case, {name: round(p_value, 3) for name, p_value in p_values.items()}, flush=True)


if __name__ == "__main__":
    main()
