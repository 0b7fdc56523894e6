"""The differentiable toolkit that the library is built from.

Every function works under `jit`, `vmap` and `grad`, in the caller's precision.
"""

from jaxvcm.core.bases import Basis, basis, basis_size, evaluate
from jaxvcm.core.density import coefficients, log_density, log_likelihood, numpyro_model, predictor
from jaxvcm.core.evidence import constrain_hyperparameters, log_marginal_likelihood, unconstrain_hyperparameters
from jaxvcm.core.families import Family
from jaxvcm.core.implicit_mode import mode
from jaxvcm.core.inputs import replace_inputs
from jaxvcm.core.priors import Prior, sample_coefficients
from jaxvcm.core.problem import Problem
from jaxvcm.core.smoothing import smoothing_prior

__all__ = [
    "Basis",
    "Family",
    "Prior",
    "Problem",
    "basis",
    "basis_size",
    "coefficients",
    "constrain_hyperparameters",
    "evaluate",
    "log_density",
    "log_likelihood",
    "log_marginal_likelihood",
    "mode",
    "numpyro_model",
    "predictor",
    "replace_inputs",
    "sample_coefficients",
    "smoothing_prior",
    "unconstrain_hyperparameters",
]
