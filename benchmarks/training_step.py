"""Time one gradient of the marginal likelihood in a five-column index: python -m benchmarks.training_step"""

import time

import jax
import jax.numpy as jnp
import numpy as np

import jaxvcm as vcm
from jaxvcm import core

CURVE = "y ~ vc(x, along=z)"
CASES = [
    (CURVE, "gaussian", 1_000),
    (CURVE, "gaussian", 100_000),
    (CURVE, "gaussian", 1_000_000),
    (CURVE, "poisson", 1_000),
    (CURVE, "poisson", 100_000),
    (f"{CURVE} + (1 + x | g)", "gaussian", 100_000),
]
DIRECTION = np.array([0.6, -0.5, 0.5, 0, -0.37])
ROWS_PER_GROUP = 100
STEP_COUNT = 3


def simulate_problem(formula, family, row_count):
    rng = np.random.default_rng(0)
    features, x = rng.normal(size=(row_count, len(DIRECTION))), rng.normal(1, 1, row_count)
    g = np.arange(row_count) // ROWS_PER_GROUP
    eta = 0.5 * np.sin(1.5 * features @ DIRECTION) * x
    if "| g" in formula:
        effects = rng.normal(0, 0.3, (2, g.max() + 1))[:, g]
        eta += effects[0] + effects[1] * x
    y = rng.normal(eta, 0.5) if family == "gaussian" else rng.poisson(np.exp(eta))
    data = {"y": y, "x": x, "z": features @ DIRECTION, "g": g}
    return vcm.Model(formula, data, family=family, dispersion="none", correlation="none").problem(), features


@jax.jit
@jax.value_and_grad
def compute_loss_and_gradient(learned, problem, features):
    params, log_prior = core.constrain_hyperparameters(problem, learned[1])
    return -log_prior - core.log_marginal_likelihood(core.replace_inputs(problem, {"z": features @ learned[0]}), params)


def main():
    print(
        f"{jnp.zeros(()).dtype} on {jax.default_backend()}\nformula, family, rows, first call s, step ms, CPU ms, loss"
    )
    for formula, family, row_count in CASES:
        problem, features = jax.device_put(simulate_problem(formula, family, row_count))
        learned = (DIRECTION + 0.05, core.unconstrain_hyperparameters(problem))
        times = [(time.perf_counter(), time.process_time())]
        for _ in range(1 + STEP_COUNT):
            loss, _ = jax.block_until_ready(compute_loss_and_gradient(learned, problem, features))
            times.append((time.perf_counter(), time.process_time()))
        durations = np.diff(times, axis=0)
        wall, cpu = 1000 * np.median(durations[1:], axis=0)
        print(f"{formula}, {family}, {row_count}, {durations[0, 0]:.1f}, {wall:.1f}, {cpu:.1f}, {loss:.2f}", flush=True)


if __name__ == "__main__":
    main()
