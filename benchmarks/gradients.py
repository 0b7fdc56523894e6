"""Check the marginal likelihood's gradient for every family: python -m benchmarks.gradients

It prints the largest relative error of the derivatives in the modifier, a covariate, the weights and the
hyperparameters: of float64 against central differences, and of float32 against float64.
"""

from dataclasses import replace

import jax
import numpy as np
import numpyro.distributions as dist
from jax.flatten_util import ravel_pytree
from scipy.special import expit

import jaxvcm as vcm
from jaxvcm import core

ROW_COUNT = 500
STEP = 1e-5
TRIAL_COUNT = 6
LOGISTIC_NOISE = core.Family("logistic", lambda eta, scale: dist.Logistic(eta, scale), {"scale": dist.HalfNormal(2)})


def simulate_outcomes(rng, eta):
    classes = np.digitize(rng.logistic(eta), [-0.5, 0.8])
    return {
        "gaussian": rng.normal(eta, 0.5),
        "student_t": eta + 0.5 * rng.standard_t(3, len(eta)),
        "bernoulli": rng.binomial(1, expit(eta)),
        "binomial": rng.binomial(TRIAL_COUNT, expit(eta)),
        "poisson": rng.poisson(np.exp(eta)),
        "negative_binomial": rng.poisson(np.exp(eta) * rng.gamma(2, 0.5, len(eta))),
        "gamma": rng.gamma(3, np.exp(eta) / 3),
        "beta": rng.beta(10 * expit(eta), 10 * expit(-eta)),
        "ordinal": classes,
        "categorical": classes,
        "quantile": rng.normal(eta, 0.5),
        LOGISTIC_NOISE: rng.logistic(eta, 0.3),
    }


@jax.jit
@jax.value_and_grad
def compute_evidence(steps, problem, x, z, directions):
    position, unravel = ravel_pytree(core.unconstrain_hyperparameters(problem))
    params, _ = core.constrain_hyperparameters(problem, unravel(position + 0.2 + steps[0]))
    problem = core.replace_inputs(problem, {"z": z + steps[1] * directions[0], "x": x + steps[2] * directions[1]})
    return core.log_marginal_likelihood(replace(problem, weights=problem.weights + steps[3] * directions[2]), params)


def main():
    rng = np.random.default_rng(0)
    x, z, *directions = rng.normal(size=(5, ROW_COUNT))
    print("family, float64 against differences, float32 against float64")
    for family, y in simulate_outcomes(rng, np.sin(1.5 * z) * x / 2).items():
        data = {"y": y, "x": x, "z": z, "t": np.full(ROW_COUNT, TRIAL_COUNT)}
        model = vcm.Model("y ~ vc(x, along=z)", data, family=family, trials="t" if family == "binomial" else None)
        arguments = (model.problem(), x, z, directions)
        with jax.enable_x64(True):
            gradient = np.asarray(compute_evidence(np.zeros(4), *arguments)[1])
            steps = STEP * np.array([np.eye(4), -np.eye(4)])
            forward, backward = np.array([[compute_evidence(step, *arguments)[0] for step in side] for side in steps])
        differences = (forward - backward) / (2 * STEP)
        single = np.asarray(compute_evidence(np.zeros(4), *arguments)[1])
        errors = (np.abs(each / gradient - 1).max() for each in (differences, single))
        print(model.design.family.name, *(f"{error:.0e}" for error in errors), sep=", ", flush=True)


if __name__ == "__main__":
    main()
