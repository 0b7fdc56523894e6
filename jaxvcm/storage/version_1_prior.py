"""The adaptive prior of format version 1, on third differences, to which a file's `prior_sd` refers."""

from dataclasses import dataclass

import numpy as np
import numpyro.distributions as dist

from jaxvcm.core.priors import Prior
from jaxvcm.core.scale_models import AdaptiveScale
from jaxvcm.core.smoothing import UNPENALIZED_TREND_SCALE, build_loadings, build_random_walk, build_trend
from jaxvcm.design.term_bases import SplineBasis
from jaxvcm.options import SmoothingKind

DIFFERENCE_ORDER = 3
GLOBAL_SCALE = 0.5
TREND_SCALE = 0.05
TREND_TO_WALK_RATIO = 2.0


@dataclass(frozen=True)
class Version1SplineBasis(SplineBasis):
    def build_smoothing_prior(self, smooth: SmoothingKind, unit: float, name: str) -> Prior:
        locations = self.compute_locations()
        if smooth != "adaptive" or len(locations) == 1:
            return super().build_smoothing_prior(smooth, unit, name)
        order = min(DIFFERENCE_ORDER, len(locations))
        trend = build_trend(locations, 1 if self.is_periodic else order)
        walk = build_random_walk(locations, order, self.is_periodic)
        sizes = [1, trend.shape[1] - 1, walk.shape[1] + trend.shape[1] - 1]
        return Prior(
            transform=unit * np.hstack([trend, walk, TREND_TO_WALK_RATIO * trend[:, 1:]]),
            loc=np.zeros(sum(sizes)),
            scale=np.repeat([UNPENALIZED_TREND_SCALE, TREND_SCALE, 1 / unit], sizes),
            learned=np.repeat([False, False, True], sizes),
            name=name,
            scale_model=AdaptiveScale(
                dist.HalfCauchy(unit * GLOBAL_SCALE, validate_args=False),
                build_loadings(trend.shape[1], walk.shape[1], sizes[1], self.is_periodic),
            ),
        )
