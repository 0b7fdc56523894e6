"""A model and its data as one pytree."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Protocol, Self

import jax
import numpy as np
from scipy import sparse

from jaxvcm.core.arrays import Array, Values, pytree, static
from jaxvcm.core.design_matrix import DesignMatrix, RowIndex, take_rows
from jaxvcm.core.families import ResponseFamily
from jaxvcm.core.noise import Noise
from jaxvcm.core.priors import ModelPrior


@pytree
class CoefficientMap:
    """A sparse matrix in coordinate format, from the coefficient vector to the printed coefficients of `shapes`."""

    row: Array
    column: Array
    value: Array
    shapes: tuple[tuple[str, tuple[int, ...]], ...] = static()


class LatentCovariance(Protocol):
    """Gaussian effects that are integrated out of the residuals, on the host. See `linalg.latent`."""

    loadings: sparse.csr_array

    @property
    def log_determinant(self) -> float: ...

    def predict(self, values: np.ndarray | sparse.csr_array) -> np.ndarray: ...

    def solve(self, values: np.ndarray) -> np.ndarray: ...

    def compute_gram_correction(self, design_matrix: np.ndarray | sparse.csr_array) -> np.ndarray: ...


class InputEncoder(Protocol):
    """A pytree that maps the data's columns to the design matrix. See `design.input_encoder`."""

    def replace_inputs(self, rows: DesignMatrix, inputs: Mapping[str, Array]) -> tuple[Self, DesignMatrix]: ...

    def take(self, row_index: RowIndex) -> Self | None: ...


@pytree
class UniformErrors:
    """What replaces an automatic error model: factors for `weights` and `trials`, and the sd of precision weights.

    Each is of shape `(rows,)` or a scalar. The formula has the first `block_count` blocks of the prior.
    """

    weight_factor: Array
    trial_factor: Array
    sd: Array | None
    block_count: int = static()
    block_diagonal_term_count: int = static()


@pytree
class RowData:
    """What the likelihood needs. `y` has shape `(rows,)`; `weights` and `trials` have that shape or are scalars."""

    y: Array
    weights: Array
    trials: Array
    rows: DesignMatrix
    family: ResponseFamily = static()

    @property
    def total_weight(self) -> float:
        return float(np.sum(self.weights) if np.ndim(self.weights) else self.weights * len(self.y))

    def take(self, row_index: RowIndex) -> Self:
        return replace(
            self,
            y=take_rows(self.y, row_index),
            weights=take_rows(self.weights, row_index),
            trials=take_rows(self.trials, row_index),
            rows=self.rows.take(row_index),
        )


@pytree
class Problem(RowData):
    """Everything a density needs. Get one from `Model.problem()`; vary it with `dataclasses.replace`.

    `y` and `weights` have shape `(rows,)`, in the data's order and units. `prior.blocks` holds a `Prior` for
    the ordinary columns and one for each term. `start` is a value for each site near the optimum. `noise` holds
    the estimated row sds and autocorrelations of the error model, if it has any. `absorbed_count` fixed effects have
    been projected out of `rows`, and are integrated out of the density. `encoder` and `uniform_errors` serve
    `replace_inputs`.
    """

    prior: ModelPrior
    coefficient_map: CoefficientMap | None = None
    start: Values | None = None
    noise: Noise | None = None
    absorbed_count: float = static(default=0)
    latent: LatentCovariance | None = static(default=None)  # only within the library's own solvers
    encoder: InputEncoder | None = None
    uniform_errors: UniformErrors | None = None
    has_latent_effects: bool = static(default=False)  # the error model's, as the last blocks of `prior`

    def take(self, row_index: RowIndex) -> Self:
        return replace(
            super().take(row_index),
            encoder=self.encoder and self.encoder.take(row_index),
            uniform_errors=jax.tree.map(lambda values: take_rows(values, row_index), self.uniform_errors),
        )

    @property
    def unabsorbed_weight(self) -> float:
        """The number of observations, less those that the absorbed effects use."""
        return self.total_weight - self.absorbed_count

    @property
    def data(self) -> RowData:
        """The problem without its prior, so that models with different priors share compiled programs."""
        return RowData(y=self.y, weights=self.weights, trials=self.trials, rows=self.rows, family=self.family)
