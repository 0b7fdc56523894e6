"""The input and the output of sampling one model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from scipy import sparse

from jaxvcm.core.arrays import Values
from jaxvcm.core.families import ResponseFamily
from jaxvcm.core.priors import ModelPrior
from jaxvcm.core.problem import Problem
from jaxvcm.inference.laplace.scale_uncertainty import ScaleUncertainty
from jaxvcm.inference.likelihood import Likelihood
from jaxvcm.inference.targets import PreparedTarget
from jaxvcm.linalg.gram import Gram
from jaxvcm.posterior.containers import ImportanceDiagnostics, PosteriorDraws
from jaxvcm.posterior.convergence import Convergence, assess_convergence


class ProblemSource(Protocol):
    """A model whose rows are built on demand, so that a Gaussian sweep never holds those of every model."""

    @property
    def family(self) -> ResponseFamily: ...

    @property
    def prior(self) -> ModelPrior: ...

    @property
    def gram(self) -> Gram: ...

    @property
    def row_count(self) -> int: ...

    def build_problem(self, row_index: slice | np.ndarray | None = None) -> Problem: ...


class SamplingTask(NamedTuple):
    source: ProblemSource
    estimable_matrix: sparse.csr_array  # maps coefficients to those whose convergence is checked
    rng_stream_id: int  # with the seed, it selects the random numbers


class SamplingResult(NamedTuple):
    posterior: PosteriorDraws
    convergence: Convergence


class Subsample(NamedTuple):
    """The likelihood that stands for all rows, and a function that returns the exact one of a chunk of rows."""

    likelihood: Likelihood
    load_rows: Callable[[slice], Likelihood]

    @property
    def coefficient_count(self) -> int:
        """The number of padded coefficients."""
        variate = self.likelihood.control_variate
        assert variate is not None
        return len(variate.gradient) - len(variate.transform)


@dataclass(frozen=True, eq=False, kw_only=True)
class PreparedTask:
    """`fixed_hyperparameters` are the scales that the target does not sample. `scale_uncertainty` describes them."""

    task: SamplingTask
    prepared_target: PreparedTarget
    fixed_hyperparameters: Values
    scale_uncertainty: ScaleUncertainty | None = None
    row_count: int
    subsample: Subsample | None = None

    def build_result(
        self,
        coefficients: np.ndarray,
        hyperparameters: Values,
        sample_stats: Values,
        importance: ImportanceDiagnostics | None = None,
    ) -> SamplingResult:
        """Keep the scalar scales and the family's parameters. Arrays have leading axes `(chains, draws)`."""
        prior = self.task.source.prior.drop_non_gaussian_priors()
        shape = coefficients.shape[:2]
        fixed_values = self.fixed_hyperparameters.items()
        fixed_draws = {name: np.broadcast_to(value, shape + np.shape(value)) for name, value in fixed_values}
        hyperparameters = fixed_draws | hyperparameters
        medians = {
            name: np.median(hyperparameters[name], axis=(0, 1))[tuple(map(slice, site.shape()))]  # drops the padding
            for name, site in prior.get_hyperpriors().items()
        }
        names = [*prior.parameters, *(name for name, median in medians.items() if np.ndim(median) == 0)]
        posterior = PosteriorDraws(
            coefficients=np.ascontiguousarray(coefficients),
            hyperparameters=prior.report_correlations({name: hyperparameters[name].astype(float) for name in names}),
            prior_sd=prior.compute_moments(medians).effective_sd,
            sample_stats=sample_stats,
            importance=importance,
            row_count=self.row_count,
        )
        return SamplingResult(posterior, assess_convergence(posterior, self.task.estimable_matrix))
