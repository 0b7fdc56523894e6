"""Rao's score test, with weighted components.

With efficient score s ~ Normal(0, I) under the null hypothesis, and axes a_j that satisfy a_j' I a_k = [j = k],

    T = sum_j w_j (a_j' s)^2.

The distribution of T is approximated by the chi-square with the same first three cumulants (Pearson's method).
"""

from typing import NamedTuple

import numpy as np
from scipy.special import betaincc, chdtrc, chdtri, fdtrc

from jaxvcm.core.arrays import Array

RELATIVE_EIGENVALUE_TOLERANCE = 1e-10
MIN_COVARIANCE_EIGENVALUE = 1e-8
MAX_SIGN_FLIP_DF = 100  # few clusters can give no skewness
MIN_INFORMATION = 1e-300  # avoids division by zero


class TestResult(NamedTuple):
    statistic: float
    df: float
    p_value: float


class ScoreStatistic(NamedTuple):
    """A `score` of shape `(k,)` and its `information` of shape `(k, k)`.

    `covariance` is an optional sandwich estimate of the score's covariance, from `cluster_count` independent units.
    `cluster_scores`, of shape `(clusters, k)`, are their terms of `score`. `covariance_df` is set if the covariance
    comes from an estimated scale instead.
    """

    score: np.ndarray
    information: np.ndarray
    covariance: np.ndarray | None = None
    cluster_count: float = np.inf
    cluster_scores: np.ndarray | None = None
    is_two_way: bool = False
    covariance_df: float | None = None

    def compute_information_along(self, direction: np.ndarray) -> float:
        return max(float(direction @ self.information @ direction), MIN_INFORMATION)

    def build_projection(self, direction: np.ndarray) -> np.ndarray:
        """Return the `(k, k)` matrix that makes a score uncorrelated with its component along `direction`."""
        outer_product = np.outer(self.information @ direction, direction)
        return np.eye(len(direction)) - outer_product / self.compute_information_along(direction)

    def project_out(self, direction: np.ndarray) -> ScoreStatistic:
        """Return the efficient score when the coefficient along `direction` is a nuisance parameter."""
        projection = self.build_projection(direction)
        return self._replace(
            score=projection @ self.score,
            information=projection @ self.information @ projection.T,
            covariance=None if self.covariance is None else projection @ self.covariance @ projection.T,
            cluster_scores=None if self.cluster_scores is None else self.cluster_scores @ projection.T,
        )


def run_score_test(
    score: ScoreStatistic,
    root: np.ndarray,
    *,
    is_ordered: bool,
    residual_df: float | None,
    min_information: float,
    curve_count: int = 1,
    inflation: float = 1.0,
) -> TestResult:
    """Test v = 0 for the coefficients `root @ v`, in the components whose information exceeds `min_information`.

    If `is_ordered`, `root` ranks components from smooth to rough and the j-th has weight 1/j, which preserves power
    against smooth alternatives. `residual_df` is given if the noise variance is estimated, and yields an F test.
    In a joint test, `curve_count` consecutive components share each weight. The statistic is divided by `inflation`.
    """
    eigenvalues, eigenvectors = np.linalg.eigh(root.T @ score.information @ root)
    threshold = max(min_information, RELATIVE_EIGENVALUE_TOLERANCE * eigenvalues[-1])
    kept = np.flatnonzero(eigenvalues > threshold)[::-1]
    component_count = len(kept)
    if not component_count:
        return TestResult(statistic=0.0, df=0.0, p_value=np.nan)
    axes = root @ eigenvectors[:, kept] / np.sqrt(eigenvalues[kept])
    weights = 1 / (1 + np.arange(component_count) // curve_count) if is_ordered else np.ones(component_count)
    components = score.score @ axes / np.sqrt(inflation)
    weighted_sum = float(weights @ components**2)
    if score.covariance is None:
        return _match_chi_square(weighted_sum, weights, residual_df)
    covariance = axes.T @ score.covariance @ axes
    cluster_count = score.cluster_count
    if (
        not (is_ordered or score.is_two_way or score.covariance_df)
        and cluster_count > component_count + 1
        and np.linalg.eigvalsh(covariance)[0] > MIN_COVARIANCE_EIGENVALUE
    ):
        # Standardized by its own uncentered covariance, the statistic is `cluster_count` times a beta variable.
        statistic = float(components @ np.linalg.solve(covariance, components))
        fraction = min(statistic / cluster_count, 1)
        p_value = betaincc(component_count / 2, (cluster_count - component_count) / 2, fraction)
        return TestResult(statistic, component_count, float(p_value))
    covariance *= np.sqrt(np.outer(weights, weights))
    sandwich_df = cluster_count - 1 if score.is_two_way else score.covariance_df or residual_df
    result = _match_chi_square(weighted_sum, np.linalg.eigvalsh(covariance), sandwich_df)
    if score.cluster_scores is None:
        return result
    p_value = _compute_sign_flip_p_value(weighted_sum, covariance, score.cluster_scores @ axes * np.sqrt(weights))
    return TestResult(float(chdtri(result.df, p_value)), result.df, p_value) if p_value != 0 else result


def _compute_sign_flip_p_value(weighted_sum: float, covariance: np.ndarray, cluster_scores: np.ndarray) -> float:
    """Match the cumulants of |sum_g s_g c_g|^2 over random signs s: the score bootstrap of Kline and Santos (2012).

    They are those of a Gaussian quadratic form, without the terms that pair a cluster with itself.
    """
    norms = np.vecdot(cluster_scores, cluster_scores)
    second = np.sum(covariance**2) - norms @ norms
    if second <= RELATIVE_EIGENVALUE_TOLERANCE * np.sum(covariance**2):
        return np.nan  # one cluster has all the information
    third = np.sum(covariance @ covariance * covariance) + 2 * np.sum(norms**3)
    third -= 3 * norms @ np.vecdot(cluster_scores @ covariance, cluster_scores)
    df = second**3 / max(third, np.sqrt(second**3 / MAX_SIGN_FLIP_DF)) ** 2
    # Residuals lose a fraction of about 1 / clusters of their variance to the fitted null model.
    shrinkage = 1 - 1 / len(cluster_scores)
    return float(chdtrc(df, max(df + (shrinkage * weighted_sum - np.trace(covariance)) * np.sqrt(df / second), 0)))


def _match_chi_square(weighted_sum: float, weights: np.ndarray, residual_df: float | None) -> TestResult:
    """Map a weighted sum of squared standard normals to the chi-square with the same first three cumulants."""
    cumulants = (np.sum(weights**power) for power in (1, 2, 3))
    return TestResult(*map(float, match_cumulants(weighted_sum, *cumulants, residual_df=residual_df)))


def match_cumulants(
    weighted_sum: Array, first: Array, second: Array, third: Array, *, residual_df: Array
) -> tuple[Array, Array, Array]:
    """Return the fields of `TestResult`, elementwise, given the sums of the first three powers of the weights."""
    df = second**3 / third**2
    statistic = np.maximum((weighted_sum - first) * second / third + df, 0.0)
    if residual_df is None:
        return statistic, df, chdtrc(df, statistic)
    return statistic, df, fdtrc(df, np.maximum(residual_df, 1), statistic / df)
