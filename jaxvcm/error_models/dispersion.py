"""A linear predictor for log sd, fitted by Fisher scoring on the restricted likelihood (Smyth 2002).

With standardized residuals e, correlation matrix R and fitted values of covariance F, the score for the log sd of
row i is u_i - 1, where u_i = e_i (R^-1 e)_i + (F R^-1)_ii. Without correlation, u_i is e_i^2 plus the leverage.
"""

from dataclasses import dataclass, replace

import jax
import numpy as np
import pandas as pd

from jaxvcm.core.arrays import Array
from jaxvcm.core.families import FAMILIES, ResponseFamily
from jaxvcm.core.noise import Noise, combine_rows
from jaxvcm.design.build import Design, build_design
from jaxvcm.design.formula.terms import find_used_columns
from jaxvcm.design.specification import build_spec
from jaxvcm.error_models.model import DispersionModel
from jaxvcm.error_models.options import DISPERSION_OUTCOME, build_dispersion_formula
from jaxvcm.error_models.penalized import PenalizedFit, fit_penalized, get_initial_prior_sd
from jaxvcm.error_models.pilot import simplify_basis
from jaxvcm.errors import FormulaError
from jaxvcm.inference.laplace.quadratic import Quadratic
from jaxvcm.linalg.gram import Gram, compute_gram
from jaxvcm.linalg.products import compute_predictor, compute_transposed_product
from jaxvcm.posterior.containers import GaussianPosterior

MAX_BINS = 16
MAX_DENSE_COEFFICIENTS = 300
MAX_LOG_SD_STEP = 1.0
MAX_LOG_SD = 7.0  # from the average; a group of exactly equal outcomes would send it to minus infinity
GAUSSIAN_INFORMATION = 2.0  # of one row, for its log sd


def build_dispersion_design(terms: str, frame: pd.DataFrame) -> Design:
    """Return the design of the right-hand side `terms`, on the rows of `frame`."""
    formula = build_dispersion_formula(terms)
    frame = frame[find_used_columns(formula).names[1:]].assign(**{DISPERSION_OUTCOME: np.arange(len(frame))})
    family = FAMILIES["gaussian"]
    spec, data, _ = build_spec(formula, frame, family, {}, "raise", True)
    if spec.absorption is not None:
        raise FormulaError(f"dispersion={terms!r} cannot have absorbed effects. For a variance by group write (1 | g).")
    if spec.offset:
        raise FormulaError(
            f"dispersion={terms!r} cannot have an offset. Use weight_type='precision' for known variances."
        )
    simple_terms = tuple(replace(term, basis=simplify_basis(term.basis, MAX_BINS)) for term in spec.terms)
    spec = replace(spec, terms=simple_terms, outcome_center=0.0, outcome_scale=1.0)
    if spec.coefficient_count <= MAX_DENSE_COEFFICIENTS:
        spec = replace(spec, block_diagonal_term_count=0)
    return build_design(spec, data, family, {})


def has_group_terms(design: Design | None) -> bool:
    """A variance for each group cannot be told from a latent effect, so the two are never combined."""
    return design is not None and any(not term.basis.is_numeric for term in design.spec.terms)


@dataclass(frozen=True, eq=False, kw_only=True)
class DispersionFit:
    """`log_sd`, of shape `(rows,)`, is determined up to a constant. `step_size` is the last step, in sds."""

    design: Design
    innovations: np.ndarray
    prior_sd: np.ndarray
    log_sd: np.ndarray
    step_size: float = np.inf
    last_fit: PenalizedFit | None = None

    @property
    def variance_ratio(self) -> np.ndarray:
        """The rows' variances, at a mean of 1."""
        variance = np.exp(2 * self.log_sd)
        return variance / variance.mean()

    def take_step(self, squares: np.ndarray, weights: Array, noise: Noise) -> DispersionFit:
        """`squares` is u. `weights` count rows. `noise` gives the autocorrelation of the rows."""
        prior = self.design.prior
        rows = self.design.build_design_matrix()
        weights = weights * np.ones(len(squares))
        scores = squares / np.average(squares, weights=weights) - 1
        gram, row_information = self._compute_information(weights, noise)
        # Noise with heavier tails than the normal has less information, so its dispersion is smoothed more.
        excess = max(1.0, np.average(scores**2, weights=weights) / row_information)
        quadratic = Quadratic(
            gram=gram.scale(1 / excess).pull_back(prior),
            score=prior.pull_back(compute_transposed_product(rows, weights * scores, sum(prior.sizes))) / excess,
            expansion_point=self.innovations,
            total_weight=weights.sum(),
        )
        fit = fit_penalized(quadratic, prior, self.prior_sd, None)
        step = fit.innovations - self.innovations
        step *= min(1, MAX_LOG_SD_STEP / (np.abs(rows.matvec(prior.coefficients(step))).max() or 1))
        log_sd = compute_predictor(rows, prior.coefficients(self.innovations + step))
        log_sd = np.clip(log_sd, log_sd.mean() - MAX_LOG_SD, log_sd.mean() + MAX_LOG_SD)
        return replace(
            self,
            innovations=self.innovations + step,
            prior_sd=fit.prior_sd,
            log_sd=log_sd,
            step_size=float(np.sqrt(weights @ (log_sd - self.log_sd) ** 2 * GAUSSIAN_INFORMATION / excess)),
            last_fit=fit,
        )

    def _compute_information(self, weights: np.ndarray, noise: Noise) -> tuple[Gram, float]:
        """Autoregression adds information about changes of the sd: phi^2 / (1 - phi^2) for each squared difference."""
        prior = self.design.prior
        rows = self.design.build_design_matrix()
        gram = compute_gram(rows, GAUSSIAN_INFORMATION * weights, prior.sizes, prior.block_diagonal_term_count)
        if noise.previous_index is None:
            return gram, GAUSSIAN_INFORMATION
        odds = noise.lag_correlation**2 / (1 - noise.lag_correlation**2)
        row_information = GAUSSIAN_INFORMATION + 2 * odds.mean()
        if prior.block_diagonal_term_count:
            groups = self.design.data.values[self.design.spec.terms[-1].modifier]
            if not np.array_equal(groups, groups[noise.previous_index]):  # differences couple the groups
                return gram.scale(row_information / GAUSSIAN_INFORMATION), row_information
        differences = combine_rows(rows, np.ones(len(odds)), rows.take(noise.previous_index), -np.ones(len(odds)))
        difference_gram = compute_gram(differences, odds, prior.sizes, prior.block_diagonal_term_count)
        return jax.tree.map(np.add, gram, difference_gram), row_information

    def build_model(self, family: ResponseFamily, sigma: float) -> DispersionModel:
        """`sigma` is the root of the mean variance multiplier: for a location family, an sd in the outcome's units."""
        assert self.last_fit is not None
        prior = self.design.prior
        spec = self.design.spec
        power = family.dispersion_power
        mean = prior.coefficients(self.innovations)
        intercept_index = next(index for index, column in enumerate(spec.columns) if not column.product)
        mean[intercept_index] += np.log(sigma) - np.log(np.mean(np.exp(2 * self.log_sd))) / 2
        root = prior.coefficients(self.last_fit.conditional.factor.solve_upper(np.eye(len(self.innovations))))
        posterior = GaussianPosterior(
            mean=mean * 2 / power,
            covariance=root.T @ root * (2 / power) ** 2,
            hyperparameters={},
            prior_sd=self.prior_sd,
        )
        return DispersionModel(
            structure=self.design.structure,
            posterior=posterior,
            power=power,
            log_normalizer=0.0 if family.has_fixed_dispersion else float(2 * np.log(sigma)),
            edf=self.last_fit.edf,
        )


def start_dispersion_fit(design: Design) -> DispersionFit:
    prior = design.prior
    log_sd = np.zeros(len(design.data))
    return DispersionFit(design=design, innovations=prior.loc, prior_sd=get_initial_prior_sd(prior), log_sd=log_sd)
