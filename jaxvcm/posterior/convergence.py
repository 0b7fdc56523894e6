"""The one convergence check, which both the sampler's retries and the results use."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from jaxvcm.posterior.containers import ImportanceDiagnostics, PosteriorDraws
from jaxvcm.posterior.diagnostics import compute_ess_and_rhat, compute_tail_ess

__all__ = ["Convergence", "assess_convergence", "compute_tail_ess", "get_parameter_draws"]

MIN_ESS = 100
MAX_RHAT_EXCESS = 0.01
MAX_SHORT_RUN_RHAT_EXCESS = 0.05
RHAT_NOISE_DRAWS = 30  # over the draw count, the excess that Monte Carlo noise alone can give

MAX_IMPORTANCE_PARETO_K = 0.7
MIN_IMPORTANCE_RELATIVE_ESS = 0.1
SUFFICIENT_IMPORTANCE_RELATIVE_ESS = 0.9  # nearly equal ratios have no tail to fit
MAX_IMPORTANCE_MEAN_SHIFT = 0.25


@dataclass(frozen=True, eq=False)
class Convergence:
    """`ess` and `r_hat` have one value for each row of `get_parameter_draws`."""

    ess: np.ndarray
    r_hat: np.ndarray
    draw_count: int
    divergence_count: int
    importance: ImportanceDiagnostics | None

    @property
    def r_hat_limit(self) -> float:
        return 1 + float(np.clip(RHAT_NOISE_DRAWS / self.draw_count, MAX_RHAT_EXCESS, MAX_SHORT_RUN_RHAT_EXCESS))

    @property
    def is_mixed(self) -> bool:
        return bool(self.r_hat.max() <= self.r_hat_limit)

    @property
    def relative_ess(self) -> float:
        return float(self.ess.mean() / self.draw_count)

    @property
    def is_converged(self) -> bool:
        return self.message is None

    @property
    def sampler_message(self) -> str | None:
        """Why NUTS has not converged, or None."""
        if self.importance is not None:
            return None
        failures = []
        if not self.is_mixed:
            failures.append(f"R-hat is {self.r_hat.max():.3f}, above {self.r_hat_limit:.3g}")
        if not self.ess.min() >= MIN_ESS:
            failures.append(f"the smallest effective sample size is {self.ess.min():.0f}, below {MIN_ESS}")
        if self.divergence_count:
            failures.append(f"{self.divergence_count} transitions diverged")
        if not failures:
            return None
        return f"NUTS has not converged: {'; '.join(failures)}. Raise draws and warmup, or simplify the model."

    @property
    def message(self) -> str | None:
        """`sampler_message`, or why the Laplace approximation is poor, or None."""
        if self.importance is None:
            return self.sampler_message
        pareto_k, relative_ess, shift = self.importance
        is_shifted = not shift < MAX_IMPORTANCE_MEAN_SHIFT
        is_stable = pareto_k <= MAX_IMPORTANCE_PARETO_K and relative_ess > MIN_IMPORTANCE_RELATIVE_ESS
        if relative_ess > SUFFICIENT_IMPORTANCE_RELATIVE_ESS or (is_stable and not is_shifted):
            return None
        shift_text = f", and move a mean by {shift:.1f} sd" if is_shifted else ""
        return (
            f"The Laplace approximation is poor: its importance ratios have Pareto k = {pareto_k:.2f} and a relative "
            f"effective sample size of {relative_ess:.0%}{shift_text}. Use method='nuts'."
        )


def get_parameter_draws(posterior: PosteriorDraws, estimable_matrix: sparse.csr_array) -> np.ndarray:
    """Return the printed coefficients and then the hyperparameters, in shape `(parameters, chains, draws)`."""
    draws = np.vstack([estimable_matrix @ posterior.flat_coefficients.T, *posterior.flat_hyperparameters.values()])
    return draws.reshape(-1, *posterior.coefficients.shape[:2])


def assess_convergence(posterior: PosteriorDraws, estimable_matrix: sparse.csr_array) -> Convergence:
    """`estimable_matrix` maps the coefficient vector to the printed coefficients that the data identify."""
    ess, r_hat = compute_ess_and_rhat(get_parameter_draws(posterior, estimable_matrix))
    return Convergence(
        ess=ess,
        r_hat=r_hat,
        draw_count=posterior.draw_count,
        divergence_count=posterior.divergence_count,
        importance=posterior.importance,
    )
