"""A Gaussian marginal whose joint draws need no dense covariance."""

from functools import cached_property

import numpy as np

from jaxvcm.posterior.marginals import GAUSSIAN_DRAW_COUNT, GaussianMarginal, draw_student_t_scales

MAX_DRAWN_VALUES = 4 * 10**7
MIN_DRAW_COUNT = 400


class GroupedMarginal(GaussianMarginal):
    """`compute_covariance` returns a `GroupedCovariance`. Very many quantities get fewer draws."""

    @cached_property
    def draws(self) -> np.ndarray:
        if self.compute_covariance is None:
            return super().draws
        draw_count = max(MIN_DRAW_COUNT, min(GAUSSIAN_DRAW_COUNT, MAX_DRAWN_VALUES // len(self.mean)))
        draws = self.compute_covariance().draw(np.random.default_rng(0), draw_count)
        draws *= draw_student_t_scales(float(np.median(self.degrees_of_freedom)), draw_count)
        draws += self.mean[:, None]
        return draws
